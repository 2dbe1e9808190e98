"""A sweep's results, as data and as text."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from rlplatform.config.settings import Settings
from rlplatform.config.text import dump
from rlplatform.core.console import number, table
from rlplatform.core.errors import printable
from rlplatform.storage.store import Store
from rlplatform.sweeps.state import STAGES, SweepState, Trial

MAX_ROWS = 10  # how many configurations the summary lists


@dataclass(frozen=True)
class SweepResult:
    """What `rlplatform.tune` returns. It can be given wherever a sweep's folder is expected."""

    sweep: str
    status: str
    metric: dict[str, Any]
    trials: list[dict[str, Any]]
    configurations: list[dict[str, Any]]
    best: dict[str, Any] | None
    caveats: dict[str, str] = field(default_factory=dict)

    def __fspath__(self) -> str:
        return self.sweep


def result_of(
    state: SweepState, folder: Store, status: str, caveats: dict[str, str]
) -> SweepResult:
    scores, configurations = state.scores("search"), []
    for n, configuration in enumerate(state.configurations):
        failed = any(state.status(n, stage) == "failed" for stage in STAGES)
        outcome = {"status": "failed" if failed else state.status(n), "score": scores.get(n)}
        configurations.append({"configuration": n, "params": configuration.params} | outcome)
    trials = [
        {key: getattr(trial, key) for key in ("name", "status", "score", "step", "error")}
        | {"params": state.params_of(trial)}
        | {key: getattr(trial, key) for key in ("configuration", "seed", "stage")}
        | {"task": state.definition.tasks[trial.task].name or None, "run": folder.path(trial.name)}
        for trial in state.trials
    ]
    tasks, best = state.definition.tasks, best_of(state, folder)
    scaled = len(tasks) > 1 or bool(tasks[0].range)
    metric = state.config.metric.model_dump() | {"normalised": scaled}
    return SweepResult(folder.root, status, metric, trials, configurations, best, caveats)


def best_of(state: SweepState, folder: Store) -> dict[str, Any] | None:
    if (winner := state.winner()) is None:
        return None
    confirmed = state.status(winner, "final") == "finished"
    return {
        "configuration": winner,
        "params": state.configurations[winner].params,
        "score": state.scores("search")[winner],
        "unbiased_score": state.scores("final")[winner] if confirmed else None,
        "run": folder.path(state.trials_of(winner, "search")[0].name),
        "config": folder.path("best.yaml"),
    }


def best_yaml(state: SweepState, winner: int) -> str:
    definition, configuration = state.definition, state.configurations[winner]
    settings = definition.run_config(configuration.params).model_dump(mode="json")
    notes = [f"Configuration {winner}, the best of its sweep: {as_overrides(configuration.params)}"]
    if len(definition.tasks) > 1:
        notes.append(f"This is for the first task, {as_overrides(definition.tasks[0].settings)}")
    if state.config.scheduler == "pbt":
        notes.append("These are PBT's last values. A fresh run does not repeat its schedule.")
    del settings["name"], settings["storage"]
    return "".join(f"# {note}\n" for note in notes) + dump(settings)


def as_overrides(params: Settings) -> str:
    """The values as they would be typed on the command line."""
    values = (x if isinstance(x, str) else json.dumps(x) for x in params.values())
    return printable(" ".join(f"{key}={x}" for key, x in zip(params, values, strict=True)))


def progress_line(state: SweepState, trial: Trial) -> str:
    wording = {"finished": "finished", "pending": f"reached step {trial.step}"}
    what = wording.get(trial.status, f"{trial.status} at step {trial.step}")
    outcome = trial.error if trial.status == "failed" else f"score {number(trial.score)}"
    params = as_overrides(state.params_of(trial))
    return printable(f"{trial.name} {what}: {outcome}  {params}".replace("\n", " "))


def trial_table(result: SweepResult) -> str:
    rows = [["TRIAL", "STATUS", "SEED", "TASK", "PARAMETERS"]]
    for trial in result.trials:
        about = (trial["name"], trial["status"], str(trial["seed"]), trial["task"] or "")
        rows.append([*map(printable, about), as_overrides(trial["params"])])
    return table(rows if any(row[3] for row in rows[1:]) else [r[:3] + r[4:] for r in rows])


def as_text(result: SweepResult) -> str:
    sign = -1 if result.metric["mode"] == "max" else 1
    ranked = sorted(
        result.configurations,
        key=lambda c: (c["status"] != "finished", c["score"] is None, sign * (c["score"] or 0)),
    )
    rows = [
        [f"c{c['configuration']:03d}", c["status"], number(c["score"]), as_overrides(c["params"])]
        for c in ranked[:MAX_ROWS]
    ]
    heading = printable(result.metric["name"])
    if result.metric["normalised"]:
        heading += " (normalised)"
    lines = [table([["", "STATUS", heading, "PARAMETERS"], *rows])]
    if len(ranked) > MAX_ROWS:
        lines.append(f"... and {len(ranked) - MAX_ROWS} more.")
    statuses = Counter(trial["status"] for trial in result.trials)
    counts = ", ".join(f"{count} {status}" for status, count in statuses.items())
    lines.append(f"{len(result.trials)} trial(s): {counts or 'none has started'}.")
    if failed := [trial for trial in result.trials if trial["status"] == "failed"]:
        lines.append(printable(f"The first to fail, {failed[0]['name']}: {failed[0]['error']}"))
    if best := result.best:
        lines.append(f"Best: c{best['configuration']:03d}, {as_overrides(best['params'])}")
        if best["unbiased_score"] is not None:
            lines.append(f"On fresh seeds it scores {number(best['unbiased_score'])}. Report that.")
        elif len(ranked) > 1:
            lines.append("The best of several scores is partly luck. Report one from fresh seeds.")
        lines.append(f"Its config:   {best['config']}")
    else:
        lines.append("No configuration has finished without a failure, so none is the best.")
    lines += [*result.caveats.values(), f"Sweep folder: {result.sweep}"]
    if result.status == "stopped":
        lines.append("To go on, repeat the command.")
    elif "pending" in statuses:
        lines.append("To go on, repeat the command, with a larger budget.")
    return "\n".join(lines)


def outline(state: SweepState) -> str:
    """What the sweep is going to do, in a few sentences."""
    config, definition = state.config, state.definition
    metric, budget, confirm = config.metric, config.budget, config.confirm
    extent = f"of {state.max_configurations} configuration(s)"
    if budget.time and not budget.trials:
        extent = f"for {budget.time:g} s"
    text = f"{definition.search.capitalize()} search {extent}, each on {config.seeds} seed(s) and "
    text += f"{len(definition.tasks)} task(s), for the "
    text += f"{'highest' if metric.mode == 'max' else 'lowest'} {metric.name}"
    text += f" over a trial's last {metric.last} evaluation(s)." if metric.last else "."
    if steps := ", ".join(map(str, state.milestones[:6])):
        more = ", ..." if len(state.milestones) > 6 else ""
        text += f" {str(config.scheduler).upper()} acts at step {steps}{more}."
    if confirm.top:
        text += f" The top {confirm.top} are then rerun on {confirm.seeds} fresh seed(s)."
    return text
