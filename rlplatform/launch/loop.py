"""The one schedule: advance, log, evaluate, checkpoint."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from rlplatform.config.base import Config, budget
from rlplatform.core.errors import InputError
from rlplatform.core.means import Means
from rlplatform.core.seeding import (
    derive_seed,
    global_generators,
    restore_global_generators,
    seeded,
)
from rlplatform.experiment.interface import Experiment, Metric
from rlplatform.runs import checkpoint_manager
from rlplatform.runs.attempts import require_ownership
from rlplatform.runs.checkpoint import StoredCheckpoint
from rlplatform.runs.metrics import MetricsLog, finite_or_none
from rlplatform.runtime.local import LocalContext
from rlplatform.storage.store import Store

BACKLOG_BYTES = 2**30  # of uploads held in memory, beyond which the next checkpoint waits


@dataclass
class LoopState:
    """Where the schedule stands. The last three are the steps at which each was last done."""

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
        config: Config,
        context: LocalContext,
        run: Store,
        attempt: str,
        start: StoredCheckpoint | None,
        tell: Callable[..., None],
    ) -> None:
        """`tell` calls a method of the run's `Reporter`, which may be in another process."""
        self.experiment, self.config, self.context = experiment, config, context
        self.metric, self.tell = metric, tell
        self.run, self.attempt = run, attempt
        self.check_ownership()
        manifest = start.manifest if start else {"position": {}, "best": None, "metrics": {}}
        self.at = LoopState(**manifest["position"])
        self.best: dict[str, Any] | None = manifest["best"]
        self.means = Means(self.at.unlogged)
        self.metrics = MetricsLog(run, manifest["metrics"], self.at.step)
        self.checkpoints = checkpoint_manager.CheckpointWriter(
            run, attempt, start, config.keep_checkpoints
        )
        if start:
            experiment.load(start)
            if (file := start.file(_generators(context.rank))) in start.manifest["files"]:
                restore_global_generators(start.read_file(file))
        self.unsaved = False
        self.saved_at = time.monotonic()
        self.began = self.saved_at - self.at.seconds

    def train(self, pause: int | None = None) -> bool:
        """Run to the end of the budget and return True, or save and return False if stopped.

        An evaluation at the step `pause`, or after it, stops it too.
        """
        while not self.context.stopping:
            self.do_what_is_due()
            if self.at.evaluated == self.at.step >= budget(self.config):
                return True
            if pause is not None and self.at.evaluated >= pause:
                break
            if not self.context.stopping:
                self.advance()
                self.tell("reach", self.at.step)
        if self.unsaved:
            self.save()
        return False

    def advance(self) -> None:
        config, step = self.config, self.at.step
        periods = (config.log_every, config.eval_every, config.checkpoint_every)
        ends = (end for end in config.phase_end_steps() if end > step)
        target = min(*ends, *((step // period + 1) * period for period in periods))
        answer = self.experiment.advance(target)
        if not (isinstance(answer, tuple) and len(answer) == 2):
            raise TypeError(f"advance must return (step, metrics), and returned {answer!r}.")
        reached, metrics = answer
        if reached < step or (reached == step and not self.context.stopping):
            raise RuntimeError(f"advance({target}) went from step {step} to step {reached}.")
        self.at.step, self.unsaved = int(reached), True
        self.means.add(as_numbers(metrics, "advance"))

    def do_what_is_due(self) -> None:
        config, at = self.config, self.at
        ending = at.step >= budget(config) or at.step in config.phase_end_steps()

        def due(period: int, last: int) -> bool:
            return at.step // period > last // period or (ending and last != at.step)

        scores = self.evaluate() if due(config.eval_every, at.evaluated) else {}
        if scores is None:
            return
        if scores or due(config.log_every, at.logged):
            self.check_ownership()
            seconds = round(time.monotonic() - self.began, 3)
            row = {"step": at.step, "phase": self.experiment.phase, "seconds": seconds}
            row |= {
                k: v for k, v in finite_or_none(self.means.pop() | scores).items() if k not in row
            }
            self.metrics.write(row)
            self.tell("show", row)
            at.logged = at.step
        improved = bool(scores) and self.beats_best(scores)
        overdue = self.context.agree(time.monotonic() - self.saved_at > config.checkpoint_seconds)
        wanted = improved or overdue or ending or due(config.checkpoint_every, at.saved)
        if wanted and self.unsaved:
            self.save(scores if improved else None)

    def evaluate(self) -> dict[str, float] | None:
        """None if a stop cut it short, which leaves it owed."""
        self.context.step = self.at.step
        # The same seed every time, so that checkpoints are compared on the same episodes.
        try:
            scores = evaluate(
                self.experiment, self.metric, derive_seed(self.config.seed, "evaluation")
            )
        except Exception:
            if self.context.stopping:  # The same signal may have ended a simulator's process.
                return None
            raise
        self.at.evaluated, self.unsaved = self.at.step, True
        # Ranks that disagreed on the best would not all save.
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
        if not self.run.remote:  # Uploads make this check themselves, where it holds nothing up.
            self.run.then(lambda run: require_ownership(run, self.attempt))

    def save(self, best_scores: Mapping[str, float] | None = None) -> None:
        self.check_ownership()
        self.run.wait(BACKLOG_BYTES)
        checkpoint = self.checkpoints.begin(self.at.step)
        for rank, generators in enumerate(self.context.gather(global_generators())):
            checkpoint.write_file(checkpoint.file(_generators(rank)), generators)
        self.experiment.save(checkpoint)
        if best_scores or not self.metric.ranked:
            scores = finite_or_none(best_scores or {})
            self.best = {"checkpoint": checkpoint.name, "step": self.at.step, "metrics": scores}
        self.at.saved, self.at.unlogged = self.at.step, self.means.sums
        self.at.seconds = time.monotonic() - self.began
        segments = self.metrics.commit(checkpoint.name)
        fields = {"position": asdict(self.at), "best": self.best, "metrics": segments}
        self.checkpoints.commit(checkpoint, fields)
        self.unsaved, self.saved_at = False, time.monotonic()
        self.run.then(lambda _: self.tell("saved", checkpoint.name))


def _generators(rank: int) -> str:
    return f"_generators-{rank}" if rank else "_generators"


def evaluate(experiment: Experiment, metric: Metric, seed: int) -> dict[str, float]:
    """Evaluate on generators of its own, so that how often it is done cannot change training."""
    with seeded(seed):
        scores = as_numbers(experiment.evaluate(seed), "evaluate")
    if metric.name not in scores and metric.ranked:
        raise InputError(
            f"The experiment's metric is {metric.name!r}, but evaluate returned "
            f"{sorted(scores)}. Make the names agree."
        )
    return scores


def as_numbers(metrics: Mapping[str, Any], method: str) -> dict[str, float]:
    """Plain numbers, from the tensors and NumPy scalars that metrics may be."""
    try:
        values = {k: v.item() if hasattr(v, "item") else v for k, v in metrics.items()}
        return {str(k): v if type(v) is int else float(v) for k, v in values.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise TypeError(f"{method} must give a dict of single numbers: {metrics!r}") from None
