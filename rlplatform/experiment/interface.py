"""The one interface that every experiment implements, and the context that it is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, TypeVar

from rlplatform.config import base
from rlplatform.core.errors import InputError
from rlplatform.experiment.networks import modules_of

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


@dataclass(frozen=True)
class Metric:
    """The figure from `evaluate` that picks the best checkpoint, and which way is better."""

    name: str
    mode: Literal["max", "min"]
    _: KW_ONLY
    tie_breaker: str | None = None  # another figure, which decides between equal scores
    ranked: bool = True  # If False, the figure is only shown, and the latest checkpoint is best.

    def __post_init__(self) -> None:
        if self.mode not in ("max", "min"):
            raise ValueError(f'A metric\'s mode is "max" or "min", not {self.mode!r}.')


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What an experiment's workers reserve in Ray, all together."""

    cpus: float = 0
    gpus: float = 0
    workers: int | None = None  # how many share those equally, if they do
    ranks: int = 0  # data-parallel processes, each of which builds and runs the experiment


class Checkpoint(Protocol):
    """A folder of named states that an experiment writes in `save` and reads in `load`."""

    @property
    def step(self) -> int:
        """The step at which it is taken."""

    def write(self, name: str, state: Any) -> None:
        """Store tensors, arrays, numbers and text, nested in any dicts, lists and tuples."""

    def read(self, name: str) -> Any:
        """What `write` stored under `name`, with tensors on the CPU."""

    def write_shard(self, name: str, state: Any) -> str:
        """Store a state that never changes, and return the key by which checkpoints share it."""

    def keep_shard(self, key: str) -> None:
        """Keep a shard of the previous checkpoint. One that no checkpoint keeps is deleted."""

    def read_shard(self, key: str) -> Any:
        """The state of a shard that this checkpoint wrote or kept."""


class Future(Protocol):
    def done(self) -> bool:
        """Whether the call has ended, so that `result` will not wait."""

    def result(self) -> Any:
        """Wait for the call, and return its value or raise its error."""

    def cancel(self) -> None:
        """Give the call up. If it has not begun, the worker skips it."""


class Worker(Protocol):
    def call(self, method: str, *args: Any) -> Future:
        """Start a method. One worker runs its calls in the order in which they were made."""

    def restart(self) -> None:
        """Replace the worker with a new one, built as `spawn` built the first."""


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

    def wait(self, futures: Sequence[Future]) -> list[Future]:
        """Wait until at least one of the calls has ended, and return those that have."""

    def save_media(self, name: str, data: bytes) -> None:
        """Store a picture or a video with the run, under the current step."""


@dataclass(frozen=True)
class StartInfo:
    """Why an experiment's inputs are being opened, and which checkpoint it will start from."""

    purpose: Literal["check", "train", "evaluate"]  # `check` builds nothing, as in a dry run.
    checkpoint: Checkpoint | None
    resumed: bool = False  # True if the checkpoint is this run's own, and not from `init_from`
    _handed_over: Any = None  # on a learner's own node, what the driver's `Setup` has handed over


@dataclass(frozen=True)
class Setup:
    """What `open_inputs` found, and how to build the experiment from it."""

    build: Callable[[Context], Experiment]
    metric: Metric
    data_fingerprint: str | None = None
    # Warnings that every output repeats beside the figures, each under a word such as `oracle`.
    caveats: Mapping[str, str] = field(default_factory=dict)
    # Serves what only this machine has, such as a robot, at the given host. See `StartInfo`.
    _hand_over: Callable[[str], AbstractContextManager[Any]] | None = None
    # Settings that were chosen for this machine. The run stores them with the user's own.
    _measured: Mapping[str, Any] = field(default_factory=dict)


class Experiment(ABC):
    """Implement this, and running, resuming and tracking come with it."""

    Config: ClassVar[type[base.Config]] = base.Config
    metric: ClassVar[Metric]
    phase: str = "train"  # labels the rows of metrics

    @classmethod  # noqa: B027
    def check(cls, config: Any) -> None:
        """Raise `InputError` for what cannot work. Called before Ray starts."""

    @classmethod
    @contextmanager
    def open_inputs(cls, config: Any, start: StartInfo) -> Iterator[Setup]:
        """Open and check the data before Ray starts. What it opens stays open until the end."""
        cls.check(config)
        yield Setup(partial(cls, config), cls.metric)

    @classmethod
    def predict_files(cls, model: Any, paths: Sequence[str]) -> tuple[dict[str, Any], str]:
        """Answer `rlplatform predict`, both as JSON and as text."""
        raise InputError(
            "predict takes a classifier's or a planner's run, or one whose experiment defines "
            "predict_files. For this one, use rlplatform.load."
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
        """Metrics named `eval/...`. Even if it raises, it must not change training's state."""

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
        return {
            name: sum(parameter.numel() for parameter in module.parameters())
            for name, module in modules_of(self).items()
        }

    def close(self) -> None:  # noqa: B027
        """Release what it holds. Called however the run ends, short of being killed."""


class LedExperiment(Experiment):
    """Every rank builds it, but only rank 0 advances, evaluates and saves it, as if it were alone.

    So a stop or an error needs no agreement among the ranks, and `gather` reaches no other rank.
    """

    @abstractmethod
    def follow_rank_0(self) -> None:
        """In any other rank, do what rank 0 asks for until it closes."""
