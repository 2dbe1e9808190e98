"""The one interface that every experiment implements, and the context that it is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, TypeVar

from rlplatform.config import base
from rlplatform.errors import InputError

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


@dataclass(frozen=True)
class Metric:
    """The figure from `evaluate` that picks the best checkpoint, and which way is better."""

    name: str
    mode: Literal["max", "min"]

    def __post_init__(self) -> None:
        if self.mode not in ("max", "min"):
            raise ValueError(f'A metric\'s mode is "max" or "min", not {self.mode!r}.')


class Latest(Metric):
    """A figure that is shown but cannot rank checkpoints, so the latest counts as the best."""


@dataclass(frozen=True)
class TieBroken(Metric):
    """Of checkpoints that are level, the best is the one ahead on the figure `then`."""

    then: str


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What an experiment's workers reserve in Ray, all together.

    With `ranks`, the experiment itself is built and run in that many data-parallel processes.
    """

    cpus: float = 0
    gpus: float = 0
    ranks: int = 0


class Checkpoint(Protocol):
    """A folder of named states that an experiment writes in `save` and reads in `load`."""

    @property
    def step(self) -> int:
        """The step at which it is taken."""

    def write(self, name: str, state: Any) -> None:
        """Store tensors, arrays, numbers and text, nested in any dicts, lists and tuples."""

    def read(self, name: str) -> Any:
        """What `write` stored under `name`, with tensors on the CPU."""


class Future(Protocol):
    def result(self) -> Any:
        """Wait for the call, and return its value or raise its error."""


class Worker(Protocol):
    def call(self, method: str, *args: Any) -> Future:
        """Start a method. One worker runs its calls in the order in which they were made."""


class Context(Protocol):
    """What the platform gives an experiment. It behaves the same in both runtimes."""

    device: torch.device
    rank: int
    world_size: int

    @property
    def stopping(self) -> bool:
        """The run has been asked to stop, so a long `advance` should return early."""

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in the order of the ranks."""

    def wrap(self, module: torch.nn.Module) -> torch.nn.Module:
        """The module to call in training: on `device`, with gradients averaged over ranks."""

    def spawn(
        self, factory: Callable[..., Any], *args: Any, cpus: float = 0, gpus: float = 0
    ) -> Worker:
        """Build `factory(*args)` as a worker. Its `close`, if it has one, is called at the end."""

    def save_media(self, name: str, data: bytes) -> None:
        """Store a picture or a video with the run, under the current step."""


@dataclass(frozen=True)
class Occasion:
    """Why an experiment is being prepared, and from which checkpoint it will start."""

    purpose: Literal["check", "train", "evaluate"]
    weights: Checkpoint | None
    resumed: bool = False  # The checkpoint is this run's own.


@dataclass(frozen=True)
class Prepared:
    build: Callable[[Context], Experiment]
    metric: Metric
    data_fingerprint: str | None = None
    # Why its figures are not what they may seem, by a word such as `oracle`. Every output has them.
    caveats: Mapping[str, str] = field(default_factory=dict)


class Experiment(ABC):
    """Implement this, and running, resuming and tracking come with it."""

    Config: ClassVar[type[base.Config]] = base.Config
    metric: ClassVar[Metric]
    phase: str = "train"  # labels the rows of metrics
    _has_alike_workers: ClassVar[bool] = False  # `workers` of them share `resources` equally.

    @classmethod  # noqa: B027
    def check(cls, config: Any) -> None:
        """Raise `InputError` for what cannot work. Called before Ray starts."""

    @classmethod
    @contextmanager
    def _prepare(cls, config: Any, occasion: Occasion) -> Iterator[Prepared]:
        """`check`, for the built-in experiments, which keep what it opens and finds."""
        cls.check(config)
        yield Prepared(partial(cls, config), cls.metric)

    @classmethod
    def _predict(cls, model: Any, inputs: Sequence[str]) -> tuple[dict[str, Any], str]:
        """`rlplatform predict`, as JSON and as text."""
        raise InputError(
            "predict takes a classifier's or a planner's run. For this one, use rlplatform.load."
        )

    @classmethod
    def resources(cls, config: Any) -> Resources:
        """What the workers that it spawns will reserve."""
        return Resources()

    @classmethod
    @abstractmethod
    def predictor(
        cls, config: Any, checkpoint: Checkpoint
    ) -> tuple[torch.nn.Module, tuple[Any, ...]]:
        """The trained model, on the CPU, and example arguments for calling it."""

    @abstractmethod
    def __init__(self, config: Any, context: Context) -> None:
        """Build everything as it is at step 0. The global generators are already seeded."""

    @abstractmethod
    def advance(self, target: int) -> tuple[int, Mapping[str, float]]:
        """Train towards step `target`, and return the step reached with metrics of the way there.

        It may stop short, and is then called again, or go past. It has to gain at least one
        step unless `context.stopping`. A checkpoint can follow any return. Metrics are averaged
        until the next row is logged, except that names starting `total/` keep their last value.
        """

    @abstractmethod
    def evaluate(self, seed: int) -> Mapping[str, float]:
        """Metrics named `eval/...`. It must leave training's state as it found it."""

    @abstractmethod
    def save(self, checkpoint: Checkpoint) -> None:
        """Write all that `load` needs to go on as if there had been no pause."""

    @abstractmethod
    def load(self, checkpoint: Checkpoint) -> None:
        """Restore what `save` wrote."""

    def load_weights(self, checkpoint: Checkpoint) -> None:
        """Restore the model alone. `init_from` needs this; `eval` uses `load` without it."""
        raise NotImplementedError

    def finish(self, best: Checkpoint) -> Mapping[str, float]:
        """Called when the budget is spent, to score the best checkpoint as `test/...`."""
        return {}

    def parameter_counts(self) -> Mapping[str, int]:
        """The sizes of its networks. By default, of each attribute that is a module."""
        import torch

        return {
            name: sum(parameter.numel() for parameter in value.parameters())
            for name, value in vars(self).items()
            if isinstance(value, torch.nn.Module)
        }

    def close(self) -> None:  # noqa: B027
        """Release what it holds. Called however the run ends, short of being killed."""
