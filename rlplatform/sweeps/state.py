"""All that a sweep knows, and the decisions that follow from it. Nothing here trains.

A configuration has one trial for each seed and task. A trial runs in segments, each up to the next
milestone, where the scheduler decides on the whole configuration. The fields of `Trial` and
`Configuration` are keys of sweep.json.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import product
from random import Random
from statistics import fmean
from typing import Any, Literal

import numpy as np

from rlplatform.analysis.statistics import iqm
from rlplatform.config.settings import Settings
from rlplatform.core.seeding import derive_seed
from rlplatform.sweeps import search
from rlplatform.sweeps.config import MAX_SEEDS, MAX_TRIALS
from rlplatform.sweeps.definition import Definition

SweepStage = Literal["search", "confirm", "final"]
STAGES: tuple[SweepStage, ...] = ("search", "confirm", "final")
UNFINISHED = ("pending", "running")
MAX_DEATHS = 3  # A trial fails once its process has died this many times in a row.


@dataclass
class Trial:
    name: str
    configuration: int
    task: int
    seed: int
    stage: SweepStage
    status: str = "pending"
    step: int = 0
    score: float | None = None  # in the metric's own units
    error: str | None = None
    passed: int = 0  # how many milestones it has reached
    deaths: int = 0
    donor: str | None = None  # the trial whose checkpoint PBT has yet to copy into this one
    since: int = -1  # Evaluations up to this step were of weights that PBT has since replaced.


@dataclass
class Configuration:
    params: Settings
    rung: int = 0  # how many milestones the scheduler has let it pass
    earlier: list[dict[str, Any]] = field(default_factory=list)  # the values that PBT replaced


@dataclass(frozen=True)
class SegmentResult:
    end: Literal["finished", "paused", "interrupted", "failed", "died"]
    step: int = 0
    score: float | None = None
    error: str | None = None


class SweepState:
    def __init__(
        self, definition: Definition, milestones: list[int], record: Mapping[str, Any] | None = None
    ) -> None:
        """The definition must have `metric.mode` filled in. `record` comes from `as_record`."""
        self.definition, self.config, self.milestones = definition, definition.config, milestones
        self.sign = 1 if self.config.metric.mode == "max" else -1  # A utility is sign × score.
        record = record or {"configurations": [], "trials": [], "rungs": []}
        self.configurations = [Configuration(**each) for each in record["configurations"]]
        self.rungs: list[tuple[int, int, float]] = record["rungs"]  # configuration, rung, utility
        self.trials: list[Trial] = []
        self._by_configuration: dict[int, list[Trial]] = defaultdict(list)
        for each in record["trials"]:
            self._add(Trial(**each))
        self.out_of_time = False

    def as_record(self) -> dict[str, Any]:
        return {
            "configurations": list(map(vars, self.configurations)),
            "trials": list(map(vars, self.trials)),
            "rungs": self.rungs,
            "milestones": self.milestones,
        }

    @property
    def max_configurations(self) -> int:
        affordable = (self.config.budget.trials or MAX_TRIALS) // self.definition.trials_each
        return int(min(affordable, search.size(self.definition.space)))

    def next(self) -> Trial | None:
        """The trial to start now. None if the sweep is over, or must wait for a running trial."""
        trial = None if self.out_of_time else self._next_to_search()
        if not trial and not self.search_is_running():
            trial = next((t for t in self._confirmation_trials() if t.status == "pending"), None)
        if trial:
            trial.status = "running"
        return trial

    def has_work(self) -> bool:
        copy = SweepState(self.definition, self.milestones, deepcopy(self.as_record()))
        copy.out_of_time = self.out_of_time
        return copy.next() is not None

    def search_is_running(self) -> bool:
        return any(t.status == "running" and t.stage == "search" for t in self.trials)

    def params_of(self, trial: Trial) -> Settings:
        return self.configurations[trial.configuration].params

    def next_milestone(self, trial: Trial) -> int | None:
        ahead = self.milestones[trial.passed :] if trial.stage == "search" else []
        return ahead[0] if ahead else None

    def record(self, trial: Trial, result: SegmentResult) -> None:
        trial.deaths += result.end == "died"
        trial.step = max(trial.step, result.step)
        trial.status = "finished" if result.end == "finished" else "pending"
        if result.end == "failed" or (result.end == "died" and trial.deaths >= MAX_DEATHS):
            trial.status, trial.score, trial.error = "failed", None, result.error
        elif result.end in ("finished", "paused"):
            trial.score, trial.error, trial.passed = result.score, None, trial.passed + 1
        if self.config.scheduler and trial.stage == "search":
            self._decide_at_milestone(trial.configuration)

    def add_configuration(self) -> None:
        tried, definition = [each.params for each in self.configurations], self.definition
        utilities = self._utilities() if definition.search == "optuna" else []
        seed = self.config.search_seed
        params = search.propose(definition.space, definition.search, seed, tried, utilities)
        self.configurations.append(Configuration(params))
        self._ensure_trials(len(tried), "search")

    def scores(self, *stages: SweepStage) -> dict[int, float]:
        """The score of each configuration whose trials in those stages all have a score."""
        scales, aggregate = self._task_scales(), iqm if self.config.aggregate == "iqm" else fmean
        found = {}
        for number in range(len(self.configurations)):
            trials = self.trials_of(number, *stages)
            scored = [(t.score, *scales[t.task]) for t in trials if t.score is not None]
            if trials and len(scored) == len(trials):
                found[number] = float(aggregate([(x - zero) / unit for x, zero, unit in scored]))
        return found

    def trials_of(self, number: int, *stages: SweepStage) -> list[Trial]:
        """A configuration's trials, without any that a lowered `confirm.seeds` leaves over."""
        seeds = {stage: self._seeds(stage) for stage in stages}
        return [t for t in self._by_configuration[number] if t.seed in seeds.get(t.stage, ())]

    def status(self, number: int, stage: SweepStage = "search") -> str:
        statuses = {trial.status for trial in self.trials_of(number, stage)} or {"pending"}
        return min(statuses, key=("failed", "stopped", "running", "pending", "finished").index)

    def ranked(self) -> list[int]:
        """The configurations that ran to the end and failed on no seed, the best first."""
        scores = self.scores("search")
        failed = {trial.configuration for trial in self.trials if trial.status == "failed"}
        finished = (n for n in scores if n not in failed and self.status(n) == "finished")
        return sorted(finished, key=lambda number: -self.sign * scores[number])

    def winner(self) -> int | None:
        """The best configuration. Once the top few have been rerun, both sets of seeds count."""
        top = self.ranked()[: max(1, self.config.confirm.top)]
        if len(top) > 1 and all(self.status(n, "confirm") not in UNFINISHED for n in top):
            scores = self.scores("search", "confirm")
            top.sort(key=lambda number: -self.sign * scores[number])
        return top[0] if top else None

    def _next_to_search(self) -> Trial | None:
        trials = [t for t in self.trials if t.stage == "search" and t.status in UNFINISHED]
        for trial in trials:
            if trial.status == "pending" and not self._is_at_milestone(trial):
                return trial
        if len(self.configurations) < self.max_configurations:
            self.add_configuration()
        elif self.config.scheduler == "pbt" and trials and all(map(self._is_at_milestone, trials)):
            self._evolve({trial.configuration for trial in trials})
        else:
            return None
        return self._next_to_search()

    def _is_at_milestone(self, trial: Trial) -> bool:
        return trial.passed > self.configurations[trial.configuration].rung

    def _confirmation_trials(self) -> list[Trial]:
        """Rerun the top few. Their winner is still partly lucky, so it then gets further seeds."""
        top = self.ranked()[: self.config.confirm.top]
        trials = [t for n in top for t in self._ensure_trials(n, "confirm")] if len(top) > 1 else []
        if not top or any(trial.status in UNFINISHED for trial in trials):
            return trials
        winner = self.winner()
        assert winner is not None
        return self._ensure_trials(winner, "final")

    def _decide_at_milestone(self, number: int) -> None:
        """Once all of a configuration's trials have arrived, let them go on or stop them."""
        waiting = [t for t in self.trials_of(number, "search") if t.status in UNFINISHED]
        if not waiting or not all(map(self._is_at_milestone, waiting)):
            return
        score = self.scores("search").get(number)  # None if one of its trials has failed
        if score is not None and self.config.scheduler == "pbt":
            return  # PBT waits for the whole population, in `_next_to_search`.
        if score is not None and self._passes_rung(number, self.sign * score):
            self.configurations[number].rung += 1
            return
        for trial in waiting:
            trial.status = "stopped"

    def _passes_rung(self, number: int, utility: float) -> bool:
        """ASHA's rule, as in Tune: be in the best `1 / factor` of those that came earlier."""
        rung, percentile = self.configurations[number].rung, (1 - 1 / self.config.asha.factor) * 100
        earlier = [value for _, reached, value in self.rungs if reached == rung]
        self.rungs.append((number, rung, utility))
        return not earlier or bool(utility >= np.percentile(earlier, percentile))

    def _evolve(self, living: set[int]) -> None:
        """One generation of PBT, among the configurations that are furthest behind."""
        rung, scores = min(self.configurations[n].rung for n in living), self.scores("search")
        members = [number for number in sorted(living) if self.configurations[number].rung == rung]
        members.sort(key=lambda number: -self.sign * scores[number])
        few = min(math.ceil(len(members) * self.config.pbt.quantile), len(members) // 2)
        for number in members[len(members) - few :]:
            random = Random(derive_seed(self.config.search_seed, "pbt", number, rung))
            if scores[better := members[int(random.random() * few)]] != scores[number]:
                self._replace(number, better, random)
        for number in members:
            self.configurations[number].rung += 1

    def _replace(self, number: int, better: int, random: Random) -> None:
        ours, theirs = self.configurations[number], self.configurations[better]
        step, space = self.milestones[ours.rung], self.definition.space
        ours.earlier.append({"until": step, "params": ours.params, "then_copied": better})
        for _ in range(20):  # A value at the edge of its range may be perturbed into itself.
            ours.params = {key: space[key].perturb(theirs.params[key], random) for key in space}
            if ours.params != theirs.params:
                break
        trials = self._by_configuration
        for trial, donor in zip(trials[number], trials[better], strict=True):
            if trial.status == donor.status == "pending":
                trial.donor, trial.score = donor.name, donor.score
                trial.step = trial.since = donor.step

    def _utilities(self) -> list[float | None]:
        """What Optuna is told. A configuration that was stopped early keeps its last score."""
        scores, found = self.scores("search"), []
        for number in range(len(self.configurations)):
            utility = self.sign * scores[number] if number in scores else -math.inf
            found.append(None if self.status(number) in UNFINISHED else utility)
        return found

    def _task_scales(self) -> list[tuple[float, float]]:
        """Each task's zero and unit: from its `range`, or with several tasks, from its scores."""
        tasks, seen = self.definition.tasks, defaultdict(list)
        for trial in self.trials:
            if len(tasks) > 1 and trial.stage == "search" and trial.score is not None:
                seen[trial.task].append(trial.score)
        ends = [task.range or seen[index] or [0, 1] for index, task in enumerate(tasks)]
        return [(min(each), max(each) - min(each) or 1) for each in ends]

    def _seeds(self, stage: SweepStage) -> range:
        first = int(self.definition.base.get("seed", 0)) + MAX_SEEDS * STAGES.index(stage)
        count = self.config.seeds if stage == "search" else self.config.confirm.seeds
        return range(first, first + count)

    def _ensure_trials(self, number: int, stage: SweepStage) -> list[Trial]:
        """Add any trials that the configuration lacks for this stage, and return all of them."""
        tasks, existing = self.definition.tasks, self._by_configuration[number]
        have = {(trial.seed, trial.task) for trial in existing}
        for seed, task in product(self._seeds(stage), range(len(tasks))):
            if (seed, task) not in have:
                infix = f"-task{task}" if len(tasks) > 1 else ""
                self._add(Trial(f"c{number:03d}{infix}-seed{seed}", number, task, seed, stage))
        return self.trials_of(number, stage)

    def _add(self, trial: Trial) -> None:
        self.trials.append(trial)
        self._by_configuration[trial.configuration].append(trial)
