"""The settings of an environment."""

import re
import unicodedata
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    field_serializer,
    field_validator,
    model_validator,
)

from rlplatform.config.base import Entry, Section, operational, setting
from rlplatform.data.config import DatasetConfig, Sides

LEROBOT = "lerobot:"  # starts the id of a robot from LeRobot
_NAME = r"\w([\w.-]{0,98}\w)?"  # It becomes part of metrics' names, and an export's folder.
# A task called `return` would put the metric `eval/return/success` inside the metric `eval/return`.
_TAKEN = (
    r"(classifier_)?(return|success)|return_std|max_reward|length|overridden|corrected|q|value"
    r"|reward|entropy|(\w+_)?(loss|action_error)|attempts|model\.(json|pt2|onnx)"
)


def _one_or_a_list(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


Limit = Annotated[
    Annotated[list[Annotated[float, Field(gt=0)]], Field(min_length=1)] | None,
    BeforeValidator(_one_or_a_list),
]


class Wrapper(Section):
    id: str = setting(..., "A name in `gymnasium.wrappers`, or `module:Class`.", min_length=1)
    kwargs: dict[str, JsonValue] = setting({}, "The wrapper's keyword arguments.")

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"id": value} if isinstance(value, str) else value


class TaskConfig(Entry):
    """One entry of `env.tasks`. What it leaves out is taken from `env` and from `dataset`."""

    id: str | None = setting(None, "The task's environment, as in `env.id`.", min_length=1)
    name: str | None = setting(None, "What the task is called. The default is the end of its id.")
    kwargs: dict[str, JsonValue] = setting({}, "Keyword arguments, added to `env.kwargs`.")
    wrappers: list[Wrapper] | None = setting(None, "Replaces `env.wrappers`.")
    max_episode_steps: int | None = setting(None, "Replaces `env.max_episode_steps`.", ge=1)
    action_repeat: int | None = setting(None, "Replaces `env.action_repeat`.", ge=1)
    camera: Sides | None = setting(None, "Replaces `env.camera`.")
    camera_only: bool | None = setting(None, "Replaces `env.camera_only`.")
    fps: float | None = operational(None, "Replaces `env.fps`.", gt=0)
    dataset: DatasetConfig = DatasetConfig()

    @model_validator(mode="before")
    @classmethod
    def _id_alone(cls, value: Any) -> Any:
        return {"id": value} if isinstance(value, str) else value

    @field_validator("name")
    @classmethod
    def _one_spelling(cls, name: str | None) -> str | None:
        return name and unicodedata.normalize("NFC", name)  # There are two ways to write é.

    @field_serializer("dataset")
    def _only_what_is_set(self, dataset: DatasetConfig) -> dict[str, Any]:
        return dataset.model_dump(mode="json", exclude_unset=True)

    @property
    def label(self) -> str:
        return self.name or re.split("[:/]", self.id or "")[-1]

    def dataset_over(self, shared: DatasetConfig) -> DatasetConfig:
        own = {key: getattr(self.dataset, key) for key in self.dataset.model_fields_set}
        return shared.model_copy(update=own)


class EnvConfig(Section):
    id: str | None = setting(
        None,
        "The environment, as a Gymnasium id such as `Pendulum-v1`. `module:Name-v0` first imports "
        "the module that registers it, and `module:Class` names its class. It may be a batched "
        "simulator, such as `envpool:WalkerWalk-v1`. If it is not set, the "
        "agent learns from `dataset` alone.",
        min_length=1,
    )
    tasks: list[TaskConfig] = setting(
        [],
        "Several tasks for one agent, in place of `env.id`. Each is an id, or its own settings as "
        "`{id: NAME, action_repeat: 4, dataset.path: FOLDER, ...}`.",
        max_length=1000,
    )
    kwargs: dict[str, JsonValue] = setting({}, "The environment's keyword arguments.")
    wrappers: list[Wrapper] = setting(
        [],
        "The wrappers to apply, innermost first. Each is a name in `gymnasium.wrappers` or "
        "`module:Class`, written alone or as `{id: NAME, kwargs: {...}}`.",
    )
    max_episode_steps: int | None = setting(
        None, "An episode's time limit in steps. The default is the environment's own.", ge=1
    )
    action_repeat: int = setting(1, "How many environment steps each action is repeated for.", ge=1)
    camera: Sides | None = setting(
        None, "Adds the rendered picture to the observation, at `[height, width]` or a square size."
    )
    camera_only: bool = setting(False, "Whether the rendered picture is the whole observation.")
    fps: float | None = operational(
        None, "The steps per second. The default is the environment's `render_fps` or `dt`.", gt=0
    )
    timeout: float | None = operational(
        None,
        "How many seconds one reset or step may take. The default is 300, or no limit if the "
        "environment is `exclusive`.",
        ge=0.01,
        le=1e8,
    )
    exclusive: bool = operational(
        False, "Whether only one instance may exist at a time, as with a physical robot."
    )
    realtime: bool = operational(
        False,
        "Drive a robot in a [control loop](../guides/robot.md) with its own clock, while the "
        "learner trains in another process. It implies `exclusive`.",
    )
    max_action_change: Limit = setting(
        None,
        "The most that an action may differ from the last one, and from the arm's position, in the "
        "action's own units. Give one number, or one for each joint. In real time, the default is "
        "the largest change in the demonstrations.",
        resume="tunable",
    )
    position: str | None = setting(
        None,
        "Where the observation has the arm's position, in the action's units, as `KEY` or "
        "`KEY[FROM:TO]`.",
        resume="tunable",
        min_length=1,
    )
    relative_actions: bool = setting(
        False,
        "Actions are velocities, steps or forces, so that zero holds the arm still.",
        resume="tunable",
    )
    allow_untrained: bool = operational(
        False, "In real time, let random actions or an untrained policy move the arm."
    )
    pause: bool = operational(
        False, "In real time, wait for the space bar before every episode, to set up the scene."
    )
    record: str | None = operational(
        None,
        "A folder in which every episode is saved as it ends, as a LeRobot dataset. It implies "
        "`exclusive`. In real time, the default is `recording` in the run's folder.",
        path=True,
        min_length=1,
    )

    @property
    def _is_lerobot(self) -> bool:
        return str(self.id).startswith(LEROBOT)

    @model_validator(mode="after")
    def _a_robot_is_exclusive(self) -> Self:
        if self.position and self.relative_actions:
            raise ValueError(
                "env.position says that actions are positions, and env.relative_actions that they "
                "are not. Keep one of the two"
            )
        if "://" in (self.record or ""):
            raise ValueError("env.record is an address. Record into a folder, and then upload that")
        # The model is frozen, but has not been handed out yet.
        vars(self)["realtime"] |= self._is_lerobot
        vars(self)["exclusive"] |= bool(self.realtime or self.record)
        return self

    @model_validator(mode="after")
    def _camera_has_a_size(self) -> Self:
        sized = self.tasks and all(x.camera or x.camera_only is False for x in self.tasks)
        if self.camera_only and not (self.camera or sized):
            raise ValueError("env.camera_only needs the picture's size. Add env.camera=84")
        return self

    @model_validator(mode="after")
    def _tasks_can_be_told_apart(self) -> Self:
        if self.tasks and self.id:
            raise ValueError("env.id and env.tasks are both set. Keep one of the two")
        if self.tasks and self.exclusive:
            raise ValueError("env.exclusive allows one environment. Name it as env.id")
        names = [task.label.casefold() for task in self.tasks]  # as some file systems see them
        for number, task in enumerate(self.tasks, 1):
            name, entry = task.label, f"entry {number} of env.tasks"
            if not (task.id or (task.name and task.dataset.path)):
                raise ValueError(f"{entry} has no id. Give it one, or a name and a dataset.path")
            if not re.fullmatch(_NAME, name):
                raise ValueError(
                    f"{entry} is called {name[:100]!r}. Give it a `name` of up to 100 letters and "
                    "digits, with only `_`, `-` and `.` in between"
                )
            if re.fullmatch(_TAKEN, name.casefold()):
                raise ValueError(
                    f"{entry} is called {name}, as a metric or a file is. Give it another `name`"
                )
            if names.count(name.casefold()) > 1:
                raise ValueError(f"env.tasks has {name} twice. Give each a `name` of its own")
            if not (task.camera or self.camera) and task.camera_only:
                raise ValueError(f"{entry} has camera_only, and no size. Give it `camera: 84`")
        return self

    @property
    def _is_set(self) -> bool:
        """Whether there is any environment to act in."""
        return bool(self.id or any(task.id for task in self.tasks))

    @property
    def _has_datasets(self) -> bool:
        return any(task.dataset.path for task in self.tasks)

    def _task_named(self, name: str) -> TaskConfig:
        from rlplatform.core.spaces import find_task  # It loads NumPy, which a bad config skips.

        names = [task.label for task in self.tasks]
        return self.tasks[find_task(name, names)]

    def _of_task(self, task: TaskConfig) -> "EnvConfig":
        own = task.model_dump(exclude={"name", "dataset"}, exclude_none=True)
        own["kwargs"] = self.kwargs | task.kwargs
        return EnvConfig(**self.model_dump(exclude={"tasks"}) | own)
