"""The settings that every experiment has."""

import re
import unicodedata
from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator
from pydantic.fields import FieldInfo

OnResume = Literal["fixed", "tunable", "operational"]
RESERVED_NAMES = ("mlflow.db", "mlartifacts")  # MLflow's files in STORAGE
# Lets a choice of words be typed in any case, as in `Annotated[Literal[...], AnyCase]`.
AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


def setting(
    default: Any, description: str, *, resume: OnResume = "fixed", path: bool = False, **limits: Any
) -> Any:
    """Declare a field of a config.

    Args:
        default: The default value, or `...` if the user has to give one.
        description: What it sets, with its unit.
        resume: What a continued run does if the value has changed. A `fixed` setting is
            refused, a `tunable` one is recorded with its step, an `operational` one just applies.
        path: The value is a path. In a file, it is relative to that file.
        limits: Pydantic's constraints, such as `gt=0`.
    """
    extra: dict[str, Any] = {"resume": resume, "path": path}
    return Field(default, description=description, json_schema_extra=extra, **limits)


# Declares a setting that may change freely when a run is continued.
operational = partial(setting, resume="operational")


class Section(BaseModel):
    """A group of settings."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True
    )


class Entry(Section):
    """A group of settings in a list. Its paths and its rules on resume count as a group's do."""

    @property
    def label(self) -> str:
        """What tells it from the other entries."""
        raise NotImplementedError


class Tracking(Section):
    uri: str | None = operational(
        None,
        "Where MLflow keeps its copy of the run: a server's `http(s)://` address, "
        "`sqlite:///FILE`, or `off`. The default is `mlflow.db` in `storage`, or `off` if "
        "`storage` is a bucket.",
    )
    experiment: str = operational(
        "rlplatform", "The MLflow experiment that a new run goes in.", min_length=1, max_length=200
    )
    wandb: str | None = operational(
        None,
        "Also copy the run to this project in Weights & Biases: `PROJECT` or `ENTITY/PROJECT`.",
    )
    tensorboard: bool = operational(
        False, "Also write TensorBoard's events, in the folder `tensorboard` of the run."
    )

    @field_validator("wandb", mode="before")
    @classmethod
    def _project(cls, name: object) -> object:
        if str(name).lower() in ("off", "false"):
            return None
        named = re.fullmatch(r"([\w.-]+/)?[^/\\#?%:]{1,128}", str(name))
        if name is not None and (not named or str(name).lower() == "true"):
            raise ValueError("give a project's name, without \\ # ? % or :, or off")
        return name

    @field_validator("uri", mode="before")
    @classmethod
    def _known_scheme(cls, uri: object) -> object:
        if uri is False or str(uri).lower() in ("off", "false"):
            return "off"
        if isinstance(uri, str) and re.match(r"\w+://[^/]*@", uri):
            raise ValueError(
                "a password here would be stored with the run. "
                "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD instead"
            )
        if isinstance(uri, str) and not re.match(r"https?://[^/\s]|sqlite:///.", uri):
            raise ValueError("use http://HOST:PORT, https://HOST, sqlite:///FILE or off")
        return uri


Amounts = dict[str, Annotated[float, Field(ge=1e-4)]]


class PlacementConfig(Section):
    learner: Amounts = operational(
        {},
        "The Ray resources that the learner, or each rank, reserves on a cluster of several "
        "nodes, such as `{GPU: 0.25}` or `{accelerator_type:A10G: 0.001}`.",
    )
    collectors: Amounts = operational(
        {}, "The Ray resources that each collector reserves, in addition to its CPUs and GPUs."
    )
    wait_seconds: float = operational(
        900.0, "How many seconds to wait for an autoscaler to start or replace nodes.", ge=0
    )

    @field_validator("collectors")
    @classmethod
    def _no_cpus_or_gpus(cls, amounts: dict[str, float]) -> dict[str, float]:
        if {"CPU", "GPU"} & {name.upper() for name in amounts}:
            raise ValueError("their CPUs follow from `threads`, and GPUs from `collector_device`")
        return amounts

    @field_validator("learner")
    @classmethod
    def _valid_for_ray(cls, amounts: dict[str, float]) -> dict[str, float]:
        if any(amount > 1 and amount % 1 for amount in amounts.values()):
            raise ValueError("an amount above 1 has to be whole")
        return {k.upper() if k.upper() in ("CPU", "GPU") else k: x for k, x in amounts.items()}


class Recovery(Section):
    restarts: int = operational(
        3,
        "How many times a run restarts after a process dies, without reaching a new checkpoint. "
        "It also limits how many times a collector is replaced during one episode.",
        ge=0,
    )
    storage_seconds: float = operational(
        600.0, "How many seconds a failing bucket is retried before the run fails.", gt=0
    )


class Config(Section):
    """The settings that every experiment has. Subclass it to add your own."""

    experiment: str = setting(
        ...,
        "The experiment to train: `tdmpc`, `imitation`, `classifier`, `diffusion`, `sac`, `ppo`, "
        "or your own as `package.module:Class`.",
    )
    name: str | None = operational(
        None,
        "The name of the run's folder in `storage`. Using a name again continues that run. "
        "Without a name, each call starts a new run.",
    )
    storage: str = operational(
        "runs",
        "The folder that holds runs. It may be `s3://BUCKET/PREFIX` or `gs://BUCKET/PREFIX`.",
        path=True,
        min_length=1,
    )
    seed: int = setting(0, "The seed from which every random draw is derived.", ge=0)
    steps: int = operational(
        10_000,
        "How long to train. In RL it counts calls of the environment's own `step`, and in other "
        "experiments it counts updates.",
        ge=0,
    )
    init_from: str | None = setting(
        None, "Another run, whose best weights this one starts from.", path=True, min_length=1
    )
    runtime: Literal["ray", "local"] = operational(
        "ray", "Whether workers are Ray actors (`ray`) or objects in this process (`local`)."
    )
    workers: int = operational(
        1, "The number of collector actors in RL, or else of data-parallel ranks.", ge=1, le=1024
    )
    device: str = operational(
        "auto", "Where to train: `cpu`, `cuda`, `cuda:N` or `mps`. `auto` is CUDA or else the CPU."
    )
    threads: int = operational(1, "How many CPU threads torch uses in each process.", ge=1, le=1024)
    log_every: int = operational(100, "The number of steps between rows of metrics.", ge=1)
    eval_every: int = operational(1000, "The number of steps between evaluations.", ge=1)
    checkpoint_every: int = operational(1000, "The number of steps between checkpoints.", ge=1)
    checkpoint_seconds: float = operational(
        600.0, "A checkpoint is also saved after this many seconds without one.", gt=0
    )
    keep_checkpoints: int = operational(
        3, "How many of the latest checkpoints are kept, in addition to the best one.", ge=2
    )
    tracking: Tracking = Tracking()
    placement: PlacementConfig = PlacementConfig()
    recovery: Recovery = Recovery()

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        """Keep each setting's rule on resume when a subclass gives it another default."""
        for name, field in Config.model_fields.items():
            if not section_of(field):
                cls.model_fields[name].json_schema_extra = field.json_schema_extra

    # A user's older config class may have its own field called `placement` or `recovery`.
    def _placement(self) -> PlacementConfig:
        return self.placement if isinstance(self.placement, PlacementConfig) else PlacementConfig()

    def _recovery(self) -> Recovery:
        return self.recovery if isinstance(self.recovery, Recovery) else Recovery()

    def keys_free_in_evaluation(self) -> tuple[str, ...]:
        """Return the fixed settings, or groups of them, that `rlplatform eval` may override.

        Override this to add settings that only affect how a trained model is evaluated.
        """
        return "seed", "env"

    def phase_end_steps(self) -> tuple[int, ...]:
        """Return the step at which each phase of training ends, in ascending order.

        A run always logs, evaluates and saves at these steps, and it finishes at the last one.
        """
        return (self.steps,)

    @field_validator("name")
    @classmethod
    def _one_folder(cls, name: str | None) -> str | None:
        if name is None:
            return None
        if not name or name != name.strip() or len(name.encode(errors="replace")) > 200:
            raise ValueError("use 1 to 200 bytes, with no space at either end")
        controls = any(unicodedata.category(letter) in ("Cc", "Cs", "Zl", "Zp") for letter in name)
        if name.startswith(".") or "/" in name or "\\" in name or controls:
            raise ValueError(
                "it names one folder, so leave out slashes, control characters and a leading dot. "
                "`storage` sets where that folder goes"
            )
        if name.startswith(RESERVED_NAMES):
            raise ValueError("MLflow's files have that name. Choose another")
        return unicodedata.normalize("NFC", name)  # Two spellings of é must find the same run.

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]{1,2})?", device.lower()):
            raise ValueError("use auto, cpu, cuda, cuda:N or mps")
        return device.lower()


def budget(config: Config) -> int:
    """The step at which a run ends."""
    return config.phase_end_steps()[-1]


def section_of(field: FieldInfo) -> type[BaseModel] | None:
    """Return the field's model if the field is a group of settings, and otherwise None."""
    kind = field.annotation
    if get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel):
        return kind
    return None


def entry_of(field: FieldInfo) -> type[Entry] | None:
    """Return the entries' model if the field takes a list of them, and otherwise None."""
    for option in (field.annotation, *get_args(field.annotation)):
        kind = next(iter(get_args(option)), None)
        if get_origin(option) is list and isinstance(kind, type) and issubclass(kind, Entry):
            return kind
    return None


def leaves(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting of a model, by dotted key."""
    for name, field in model.model_fields.items():
        if section := section_of(field):
            yield from leaves(section, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def flatten(model: type[BaseModel], tree: dict[str, Any]) -> dict[str, Any]:
    """The values that `tree` has for the model's settings, by dotted key."""
    flat: dict[str, Any] = {}
    for name, field in model.model_fields.items():
        section = section_of(field)
        if section and isinstance(tree.get(name), dict):
            flat |= {f"{name}.{key}": value for key, value in flatten(section, tree[name]).items()}
        elif name in tree:
            flat[name] = tree[name]
    return flat


def every_setting(section: BaseModel) -> dict[str, tuple[FieldInfo, Any]]:
    """Each setting's field and value, by dotted key.

    A list of entries has their labels as its value. Their own settings follow as KEY.LABEL.NAME.
    Paths may move, so the entries of a list of paths go by their numbers, which start at 1.
    """
    found, values = {}, flatten(type(section), section.model_dump(mode="json"))
    for key, field in leaves(type(section)):
        found[key] = field, values.get(key)
        if entry_of(field) and isinstance(entries := attrgetter(key)(section), list):
            found[key] = field, [entry.label for entry in entries]
            for number, entry in enumerate(entries, 1):
                label = number if is_path(field) else entry.label
                found |= {f"{key}.{label}.{k}": x for k, x in every_setting(entry).items()}
    return found


def dotted(tree: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested dicts of any depth into one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        name = f"{prefix}{key}"
        flat |= dotted(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


def accepted_types(annotation: Any) -> set[Any]:
    """The plain types that an annotation admits."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return accepted_types(arguments[0])
    if origin is Literal:
        return {type(argument) for argument in arguments}
    if origin in (Union, UnionType):
        return set().union(*map(accepted_types, arguments))
    return {origin or annotation}


def on_resume(field: FieldInfo) -> OnResume:
    return _extra(field).get("resume", "fixed")


def is_path(field: FieldInfo) -> bool:
    return _extra(field).get("path", False)


def _extra(field: FieldInfo) -> dict[str, Any]:
    return field.json_schema_extra if isinstance(field.json_schema_extra, dict) else {}
