"""All that a sweep knows, and its decisions. It does no work, and is stored whole.

A configuration has a trial for each seed and task. A trial is run in legs: up to its
configuration's next milestone, where the scheduler judges the configuration on all its trials.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from random import Random
from statistics import fmean
from typing import Any, Literal

from rlplatform.analysis.statistics import iqm
from rlplatform.config.settings import Settings
from rlplatform.core.seeding import derive_seed
from rlplatform.sweeps import search
from rlplatform.sweeps.config import MOST_SEEDS, MOST_TRIALS
from rlplatform.sweeps.definition import Definition

SweepStage = Literal["search", "confirm", "final"]
STAGES: tuple[SweepStage, ...] = ("search", "confirm", "final")
OPEN = ("pending", "running")
MOST_DEATHS = 3  # of a trial's process, before the trial is given up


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
    passed: int = 0  # milestones that it has reached
    deaths: int = 0
    donor: str | None = None  # the trial whose checkpoint it has yet to copy
    since: int = -1  # Evaluations up to this step were of weights that it no longer has.


@dataclass
class Configuration:
    params: Settings
    rung: int = 0  # milestones that it has been let past
    earlier: list[dict[str, Any]] = field(default_factory=list)  # what PBT has replaced


@dataclass(frozen=True)
class SegmentResult:
    """Of a leg."""

    end: Literal["finished", "paused", "interrupted", "failed", "died"]
    step: int = 0
    score: float | None = None
    error: str | None = None


class SweepState:
    def __init__(
        self, definition: Definition, milestones: list[int], record: Mapping[str, Any] | None = None
    ) -> None:
        """`definition` has its metric's mode filled in."""
        self.definition, self.config, self.milestones = definition, definition.config, milestones
        self.sign = 1 if self.config.metric.mode == "max" else -1
        record = record or {"configurations": [], "trials": [], "rungs": []}
        self.configurations = [Configuration(**each) for each in record["configurations"]]
        self.rungs: list[tuple[int, int, float]] = record["rungs"]  # ASHA's reports, in order
        self.trials: list[Trial] = []
        self._of: dict[int, list[Trial]] = defaultdict(list)
        for each in record["trials"]:
            self._add(Trial(**each))
        self.searching = True  # until the time is up
        self._halving: Any = None

    def as_record(self) -> dict[str, Any]:
        listed = {
            name: list(map(vars, getattr(self, name))) for name in ("configurations", "trials")
        }
        return listed | {"rungs": self.rungs, "milestones": self.milestones}

    @property
    def most_configurations(self) -> int:
        trials = self.config.budget.trials or MOST_TRIALS
        return int(min(trials // self.definition.cells, search.size(self.definition.space)))

    def next(self) -> Trial | None:
        """The trial whose leg should start now. None if that depends on legs under way, or if the
        sweep is over."""
        trial = self._next_of_the_search() if self.searching else None
        if not trial and not any(
            t.status == "running" and t.stage == "search" for t in self.trials
        ):
            trial = next((t for t in self._confirming() if t.status == "pending"), None)
        if trial:
            trial.status = "running"
        return trial

    def has_work(self) -> bool:
        copy = SweepState(self.definition, self.milestones, deepcopy(self.as_record()))
        copy.searching = self.searching
        return copy.next() is not None

    def pause_of(self, trial: Trial) -> int | None:
        ahead = self.milestones[trial.passed :] if trial.stage == "search" else []
        return ahead[0] if ahead else None

    def record(self, trial: Trial, outcome: SegmentResult) -> None:
        trial.deaths += outcome.end == "died"
        trial.step = max(trial.step, outcome.step)
        if outcome.end == "failed" or (outcome.end == "died" and trial.deaths >= MOST_DEATHS):
            trial.status, trial.score, trial.error = "failed", None, outcome.error
        elif outcome.end in ("finished", "paused"):
            trial.status = "finished" if outcome.end == "finished" else "pending"
            trial.score, trial.error, trial.passed = outcome.score, None, trial.passed + 1
        else:
            trial.status = "pending"
        if self.config.scheduler and trial.stage == "search":
            self._judge(trial.configuration)

    def add_configuration(self) -> None:
        tried, number = [each.params for each in self.configurations], len(self.configurations)
        utilities = self._for_the_search() if self.definition.search == "optuna" else []
        self.configurations.append(Configuration(search.propose(self.definition, tried, utilities)))
        self._trials_of(number, "search")

    def scores(self, *stages: SweepStage) -> dict[int, float]:
        """Of the configurations whose trials of those stages all have a score so far."""
        ranges, aggregate = self._ranges(), iqm if self.config.aggregate == "iqm" else fmean
        found = {}
        for number in range(len(self.configurations)):
            values = [
                None if t.score is None else (t.score - ranges[t.task][0]) / ranges[t.task][1]
                for t in self.counted(number, *stages)
            ]
            if values and None not in values:
                found[number] = float(aggregate(values))  # type: ignore[arg-type]
        return found

    def counted(self, number: int, *stages: SweepStage) -> list[Trial]:
        """Its trials of those stages, less any that a lowered `confirm.seeds` leaves over."""
        seeds = {stage: self._seeds(stage) for stage in stages}
        return [t for t in self._of[number] if t.seed in seeds.get(t.stage, ())]

    def status(self, number: int, stage: SweepStage = "search") -> str:
        statuses = {trial.status for trial in self.counted(number, stage)} or {"pending"}
        order = ("failed", "stopped", "running", "pending", "finished")
        return next(status for status in order if status in statuses)

    def ranked(self) -> list[int]:
        """The configurations that ran to the end, and failed on no seed, the best first."""
        scores = self.scores("search")
        sound = (n for n in scores if all(trial.status != "failed" for trial in self._of[n]))
        finished = (number for number in sound if self.status(number) == "finished")
        return sorted(finished, key=lambda number: -self.sign * scores[number])

    def winner(self) -> int | None:
        """If the top few have been rerun, the best of them over both their sets of seeds."""
        top = self.ranked()[: max(1, self.config.confirm.top)]
        if len(top) > 1 and all(self.status(n, "confirm") not in OPEN for n in top):
            scores = self.scores("search", "confirm")
            top.sort(key=lambda number: -self.sign * scores[number])
        return top[0] if top else None

    def _next_of_the_search(self) -> Trial | None:
        open_trials = [t for t in self.trials if t.stage == "search" and t.status in OPEN]
        for trial in open_trials:
            if trial.status == "pending" and not self._waits(trial):
                return trial
        if len(self.configurations) < self.most_configurations:
            self.add_configuration()
        elif self.config.scheduler == "pbt" and open_trials and all(map(self._waits, open_trials)):
            self._evolve({trial.configuration for trial in open_trials})
        else:
            return None
        return self._next_of_the_search()

    def _waits(self, trial: Trial) -> bool:
        return trial.passed > self.configurations[trial.configuration].rung

    def _confirming(self) -> list[Trial]:
        """The best of several is still partly lucky, so it is scored on further seeds."""
        top = self.ranked()[: self.config.confirm.top]
        trials = [t for number in top if len(top) > 1 for t in self._trials_of(number, "confirm")]
        if any(trial.status in OPEN for trial in trials) or not top:
            return trials
        winner = self.winner()
        assert winner is not None
        return self._trials_of(winner, "final")

    def _judge(self, number: int) -> None:
        configuration, trials = self.configurations[number], self.counted(number, "search")
        waiting = [trial for trial in trials if trial.status in OPEN]
        if not waiting or not all(map(self._waits, waiting)):
            return
        score = self.scores("search").get(number)
        if score is not None and self.config.scheduler == "pbt":
            return
        if score is not None and self._survives(number, configuration.rung, self.sign * score):
            configuration.rung += 1
            return
        for trial in waiting:
            trial.status = "stopped"

    def _survives(self, number: int, rung: int, utility: float) -> bool:
        from rlplatform.runtime.halving import Halving

        if not self._halving:
            self._halving = Halving(self.config.asha.factor, len(self.milestones))
            for report in self.rungs:
                self._halving.survives(*report)
        self.rungs.append((number, rung, utility))
        return self._halving.survives(number, rung, utility)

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
        step = self.milestones[ours.rung]
        ours.earlier.append({"until": step, "params": ours.params, "then_copied": better})
        for _ in range(20):  # A value at the edge of its range may be perturbed into itself.
            space = self.definition.space
            ours.params = {key: space[key].perturb(theirs.params[key], random) for key in space}
            if ours.params != theirs.params:
                break
        for trial, donor in zip(self._of[number], self._of[better], strict=True):
            if trial.status == donor.status == "pending":
                trial.donor, trial.score = donor.name, donor.score
                trial.step = trial.since = donor.step

    def _for_the_search(self) -> list[float | None]:
        """One that was stopped early counts with the score that it had then."""
        scores, found = self.scores("search"), []
        for number in range(len(self.configurations)):
            utility = self.sign * scores[number] if number in scores else -math.inf
            found.append(None if self.status(number) in OPEN else utility)
        return found

    def _ranges(self) -> list[tuple[float, float]]:
        """Each task's zero and unit: its `range`, or among several, the span of its scores."""
        tasks, seen = self.definition.tasks, defaultdict(list)
        for trial in self.trials if len(tasks) > 1 else ():
            if trial.stage == "search" and trial.score is not None:
                seen[trial.task].append(trial.score)
        ends = [task.range or seen[index] or [0, 1] for index, task in enumerate(tasks)]
        return [(min(each), max(each) - min(each) or 1) for each in ends]

    def _seeds(self, stage: SweepStage) -> range:
        first = int(self.definition.base.get("seed", 0)) + MOST_SEEDS * STAGES.index(stage)
        return range(
            first, first + (self.config if stage == "search" else self.config.confirm).seeds
        )

    def _trials_of(self, number: int, stage: SweepStage) -> list[Trial]:
        """Any that are missing are made."""
        tasks, have = self.definition.tasks, {(t.task, t.seed) for t in self._of[number]}
        for seed in self._seeds(stage):
            for task in range(len(tasks)):
                if (task, seed) not in have:
                    name = f"c{number:03d}" + f"-task{task}" * (len(tasks) > 1) + f"-seed{seed}"
                    self._add(Trial(name, number, task, seed, stage))
        return self.counted(number, stage)

    def _add(self, trial: Trial) -> None:
        self.trials.append(trial)
        self._of[trial.configuration].append(trial)
