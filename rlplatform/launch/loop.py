"""What a learner does, in whichever process it runs: advance, log, evaluate and checkpoint."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from rlplatform.config.base import Config, budget
from rlplatform.config.settings import validate
from rlplatform.core import stopping
from rlplatform.core.errors import InputError, first_line
from rlplatform.core.faults import exits_as_errors, is_intact
from rlplatform.core.importing import define
from rlplatform.core.means import Means, as_numbers
from rlplatform.core.seeding import (
    derive_seed,
    global_generators,
    restore_global_generators,
    seeded,
)
from rlplatform.experiment.changes import settings_of
from rlplatform.experiment.interface import Checkpoint, Experiment, LedExperiment, Metric, Setup
from rlplatform.experiment.networks import refuse_diverged
from rlplatform.launch.spec import initial_weights, open_inputs
from rlplatform.runs import checkpoint_manager
from rlplatform.runs.attempts import require_ownership
from rlplatform.runs.checkpoint import StoredCheckpoint
from rlplatform.runs.metrics import MetricsLog, finite_or_none
from rlplatform.storage.store import ReadOnlyStore, Store
from rlplatform.storage.uploads import uploading

if TYPE_CHECKING:
    from rlplatform.runtime.local_context import LocalContext

log = logging.getLogger(__name__)
BACKLOG_BYTES = 2**30  # A checkpoint waits while more than this is in memory, yet to be uploaded.
Outcome = tuple[str, dict[str, Any]]  # the run's status, and fields for the attempt's record


@dataclass(frozen=True)
class Started:
    step: int
    parameters: dict[str, int]  # the size of each network
    device: str


@dataclass(frozen=True)
class Advanced:
    step: int


@dataclass(frozen=True)
class Logged:
    row: dict[str, Any]


@dataclass(frozen=True)
class Saved:
    checkpoint: str


Event = Started | Advanced | Logged | Saved  # what the learner reports to the driver


@dataclass(frozen=True)
class Work:
    """All that a learner needs. It is pickled if the learner is in another process."""

    config: Config
    run: Store
    attempt: str
    start: StoredCheckpoint | None
    pause: int | None  # Training stops after the first evaluation at or beyond this step.
    setup: Setup | None  # None for a learner on another node, which opens the inputs itself
    defined: dict[str, Any]  # what a script or a notebook defines, which no import would find
    handed_over: Any = None  # how a learner on another node reaches what only the driver's has
    imported: Checkpoint | None = None  # see `RunSpec`


@exits_as_errors()
def train(work: Work, context: "LocalContext", report: Callable[[Event], None]) -> Outcome:
    """Build the experiment, train it, and score its best checkpoint."""
    with ExitStack() as stack:
        config, setup = work.config, work.setup
        if not setup:
            config = _config_on_this_node(work)
            inputs = open_inputs(config, "train", work.start, work.handed_over, work.imported)
            setup = stack.enter_context(inputs)
            context.gather(None)  # Every rank waits until all have their data.
        run: Store = ReadOnlyStore(work.run)
        if context.rank == 0:
            check_ownership = partial(require_ownership, work.run, work.attempt)
            run = context.run = stack.enter_context(uploading(work.run, check_ownership))
        rank_label = [context.rank] if context.rank and context.in_step else []
        stack.enter_context(seeded(derive_seed(config.seed, "experiment", *rank_label)))
        experiment = stack.enter_context(closing(setup.build(context)))
        if not work.start and (weights := work.imported or initial_weights(config)):
            experiment.load_weights(weights)
        if context.rank and isinstance(experiment, LedExperiment):
            experiment.follow_rank_0()
            return "followed", {}  # Only the outcome of rank 0 counts.

        work = replace(work, config=config, run=run)
        loop = Loop(experiment, setup.metric, context, work, report)
        report(Started(loop.state.step, dict(experiment.parameter_counts()), str(context.device)))
        if not loop.run_to_end():
            return "stopped", {}

        context.step = loop.state.step
        run.wait()
        context.gather(None)  # The other ranks wait until rank 0's last checkpoint is stored.
        with seeded(derive_seed(config.seed, "test")):
            test = as_numbers(experiment.finish(checkpoint_manager.best(run)), "finish")
        return "finished", {"test": finite_or_none(test)}


def _config_on_this_node(work: Work) -> Config:
    from rlplatform.runtime.shared_storage import unshared
    from rlplatform.runtime.worker_environment import relocate

    define(work.defined)
    # This node may have joined the cluster after the driver checked the storage.
    if not work.run.exists(f"attempts/{work.attempt}.json"):
        raise unshared("storage", work.config.storage)
    return validate(type(work.config), relocate(settings_of(work.config)))


@dataclass
class LoopState:
    """Stored in each checkpoint. The last three fields are the steps when each was last done."""

    step: int = 0
    seconds: float = 0.0
    unlogged: dict[str, list[float]] = field(default_factory=dict)
    logged: int = -1
    evaluated: int = -1
    saved: int = -1


def is_complete(checkpoint: StoredCheckpoint, steps: int) -> bool:
    """Whether a run with a budget of `steps` ends at this checkpoint."""
    return checkpoint.manifest["position"]["evaluated"] == checkpoint.step >= steps


class Loop:
    def __init__(
        self,
        experiment: Experiment,
        metric: Metric,
        context: "LocalContext",
        work: Work,
        report: Callable[[Event], None],
    ) -> None:
        self.experiment, self.metric, self.context = experiment, metric, context
        self.config, self.run, self.work, self.report = work.config, work.run, work, report
        self.check_ownership()
        start = work.start
        manifest = start.manifest if start else {"position": {}, "best": None, "metrics": {}}
        self.state = LoopState(**manifest["position"])
        self.best: dict[str, Any] | None = manifest["best"]
        if metric.ranked and self.best and not (self.state.step or self.best["metrics"]):
            self.state.evaluated = -1  # Imported weights must be scored, or any would beat them.
        self.means = Means(self.state.unlogged)
        self.metrics = MetricsLog(self.run, manifest["metrics"], self.state.step)
        self.checkpoints = checkpoint_manager.CheckpointWriter(
            self.run, work.attempt, start, self.config.keep_checkpoints
        )
        if start:
            experiment.load(start)
            if (file := start.file(_generators_file(context.rank))) in start.manifest["files"]:
                restore_global_generators(start.read_file(file))
        self.unsaved = False
        self.saved_at = time.monotonic()
        self.began = self.saved_at - self.state.seconds

    def run_to_end(self) -> bool:
        """Train to the end of the budget and return True, or save and return False if stopped."""
        try:
            if self.train_until_stopped():
                return True
        except BaseException as error:
            if self.unsaved and is_intact(error) and not self.context.in_step:
                self.save_before_failing()
            raise
        with stopping.saving():
            if self.unsaved:
                self.save()
            self.run.wait()
        return False

    def save_before_failing(self) -> None:
        try:
            self.save()
            self.run.wait()
            log.info("Saved step %d, from which the run can be continued.", self.state.step)
        except Exception as error:  # The first error is the one to show.
            log.warning("Step %d was not saved: %s", self.state.step, first_line(error))

    def train_until_stopped(self) -> bool:
        while not self.context.stopping:
            self.do_what_is_due()
            if self.state.evaluated == self.state.step >= budget(self.config):
                return True
            if self.work.pause is not None and self.state.evaluated >= self.work.pause:
                break
            if not self.context.stopping:
                target = self.next_target()
                self.record_progress(target, self.experiment.advance(target))
        return False

    def next_target(self) -> int:
        """The next step at which something is due."""
        config, step = self.config, self.state.step
        periods = (config.log_every, config.eval_every, config.checkpoint_every)
        ends = (end for end in config.phase_end_steps() if end > step)
        return min(*ends, *((step // period + 1) * period for period in periods))

    def record_progress(self, target: int, answer: object) -> None:
        if not (isinstance(answer, tuple) and len(answer) == 2):
            raise TypeError(f"advance must return (step, metrics), and returned {answer!r}.")
        step, (reached, metrics) = self.state.step, answer
        if reached < step or (reached == step and not self.context.stopping):
            raise RuntimeError(f"advance({target}) went from step {step} to step {reached}.")
        self.state.step, self.unsaved = int(reached), True
        self.means.add(as_numbers(metrics, "advance"))
        self.report(Advanced(self.state.step))

    def do_what_is_due(self) -> None:
        config, state = self.config, self.state
        ending = state.step >= budget(config) or state.step in config.phase_end_steps()

        def due(period: int, last: int) -> bool:
            return state.step // period > last // period or (ending and last != state.step)

        began = time.monotonic()
        scores = self.evaluate() if due(config.eval_every, state.evaluated) else {}
        if scores is None:
            return
        if scores or due(config.log_every, state.logged):
            self.check_ownership()
            seconds = round(time.monotonic() - self.began, 3)
            row = {"step": state.step, "phase": self.experiment.phase, "seconds": seconds}
            taken = {"time/evaluation": time.monotonic() - began} if scores else {}
            figures = finite_or_none(self.means.pop() | scores | taken)
            row |= {name: value for name, value in figures.items() if name not in row}
            self.metrics.write(row)
            self.report(Logged(row))
            state.logged = state.step
        improved = bool(scores) and self.beats_best(scores)
        unsaved_seconds = time.monotonic() - self.saved_at
        overdue = self.context.any_rank(unsaved_seconds > config.checkpoint_seconds)
        wanted = improved or overdue or ending or due(config.checkpoint_every, state.saved)
        if wanted and self.unsaved:
            self.save(scores if improved else None)

    def evaluate(self) -> dict[str, float] | None:
        """None if a stop interrupted it. The resumed run then evaluates this step again."""
        self.context.step = self.state.step
        # The seed is the same every time, so that checkpoints are compared on the same episodes.
        seed = derive_seed(self.config.seed, "evaluation")
        try:
            scores = evaluate(self.experiment, self.metric, seed)
        except Exception:
            if self.context.stopping:  # The same signal may have ended a simulator's process.
                return None
            raise
        self.state.evaluated, self.unsaved = self.state.step, True
        # All ranks use rank 0's scores, so that they agree on when to save a best checkpoint.
        return self.context.gather(scores)[0]

    def beats_best(self, scores: Mapping[str, float]) -> bool:
        """A tie goes to the later checkpoint, which has trained for longer."""
        metric = self.metric
        if not metric.ranked:
            return True
        if not math.isfinite(scores[metric.name]):
            return False
        names = [metric.name, metric.tie_breaker] if metric.tie_breaker else [metric.name]
        score, before = [scores[name] for name in names], self.best["metrics"] if self.best else {}
        best = [before.get(name, scores[name]) for name in names]
        return score >= best if metric.mode == "max" else score <= best

    def check_ownership(self) -> None:
        if not self.run.remote:  # For a bucket, the upload thread checks without delaying training.
            self.run.then(lambda run: require_ownership(run, self.work.attempt))

    @stopping.saving()
    def save(self, best_scores: Mapping[str, float] | None = None) -> None:
        refuse_diverged(self.experiment, self.state.step)
        self.check_ownership()
        self.run.wait(BACKLOG_BYTES)
        checkpoint = self.checkpoints.begin(self.state.step)
        for rank, generators in enumerate(self.context.gather(global_generators())):
            checkpoint.write_file(checkpoint.file(_generators_file(rank)), generators)
        self.experiment.save(checkpoint)
        if best_scores or not self.metric.ranked:
            scores = finite_or_none(best_scores or {})
            deciding = self.metric.name, self.metric.tie_breaker
            scores = {
                k: x for k, x in scores.items() if k in deciding or not k.startswith("diagnostics/")
            }
            self.best = {"checkpoint": checkpoint.name, "step": self.state.step, "metrics": scores}
        self.state.saved, self.state.unlogged = self.state.step, self.means.sums
        self.state.seconds = time.monotonic() - self.began
        segments = self.metrics.commit(checkpoint.name)
        fields = {"position": asdict(self.state), "best": self.best, "metrics": segments}
        self.checkpoints.commit(checkpoint, fields)
        self.unsaved, self.saved_at = False, time.monotonic()
        self.run.then(lambda _: self.report(Saved(checkpoint.name)))


def _generators_file(rank: int) -> str:
    return f"_generators-{rank}" if rank else "_generators"


def evaluate(experiment: Experiment, metric: Metric, seed: int) -> dict[str, float]:
    """Evaluate with separate random generators, so that evaluating cannot change training."""
    with seeded(seed):
        scores = as_numbers(experiment.evaluate(seed), "evaluate")
    if metric.name not in scores and metric.ranked:
        raise InputError(
            f"The experiment's metric is {metric.name!r}, but evaluate returned "
            f"{sorted(scores)}. Make the names agree."
        )
    return scores
