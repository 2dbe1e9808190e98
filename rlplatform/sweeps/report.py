"""How a sweep stands, for a program and for a person."""

import json
from dataclasses import dataclass, field
from typing import Any

from rlplatform.config.settings import Settings
from rlplatform.config.text import dump
from rlplatform.core.console import number, table
from rlplatform.core.errors import printable
from rlplatform.storage.store import Store
from rlplatform.sweeps.state import STAGES, SweepState, Trial

SHOWN = 10  # configurations


@dataclass(frozen=True)
class SweepResult:
    """It can be given wherever a sweep's folder is expected."""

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
    ledger: SweepState, folder: Store, status: str, caveats: dict[str, str]
) -> SweepResult:
    scores = ledger.scores("search")
    configurations = [
        {
            "configuration": n,
            "params": c.params,
            "status": _status(ledger, n),
            "score": scores.get(n),
        }
        for n, c in enumerate(ledger.configurations)
    ]
    trials = [
        {key: getattr(trial, key) for key in ("name", "status", "score", "step", "error")}
        | {"params": ledger.configurations[trial.configuration].params}
        | {key: getattr(trial, key) for key in ("configuration", "seed", "stage")}
        | {"task": ledger.definition.tasks[trial.task].name or None, "run": folder.path(trial.name)}
        for trial in ledger.trials
    ]
    tasks, best = ledger.definition.tasks, best_of(ledger, folder)
    scaled = len(tasks) > 1 or bool(tasks[0].range)
    metric = ledger.config.metric.model_dump() | {"normalised": scaled}
    return SweepResult(folder.root, status, metric, trials, configurations, best, caveats)


def _status(ledger: SweepState, number: int) -> str:
    failed = any(ledger.status(number, stage) == "failed" for stage in STAGES)
    return "failed" if failed else ledger.status(number)


def best_of(ledger: SweepState, folder: Store) -> dict[str, Any] | None:
    if (winner := ledger.winner()) is None:
        return None
    confirmed = ledger.status(winner, "final") == "finished"
    return {
        "configuration": winner,
        "params": ledger.configurations[winner].params,
        "score": ledger.scores("search")[winner],
        "unbiased_score": ledger.scores("final")[winner] if confirmed else None,
        "run": folder.path(ledger.counted(winner, "search")[0].name),
        "config": folder.path("best.yaml"),
    }


def best_yaml(ledger: SweepState, winner: int) -> str:
    definition, configuration = ledger.definition, ledger.configurations[winner]
    settings = definition.run_config(configuration.params).model_dump(mode="json")
    notes = [f"Configuration {winner}, the best of its sweep: {words(configuration.params)}"]
    if len(definition.tasks) > 1:
        notes.append(f"This is for the first task, {words(definition.tasks[0].settings)}")
    if ledger.config.scheduler == "pbt":
        notes.append("These are PBT's last values. A fresh run does not repeat its schedule.")
    del settings["name"], settings["storage"]
    return "".join(f"# {note}\n" for note in notes) + dump(settings)


def words(params: Settings) -> str:
    """As they would be typed on the command line."""
    values = (x if isinstance(x, str) else json.dumps(x) for x in params.values())
    return printable(" ".join(f"{key}={x}" for key, x in zip(params, values, strict=True)))


def line_of(ledger: SweepState, trial: Trial) -> str:
    what = {"finished": "finished", "pending": f"reached step {trial.step}"}.get(trial.status)
    what = what or f"{trial.status} at step {trial.step}"
    outcome = trial.error if trial.status == "failed" else f"score {number(trial.score)}"
    params = words(ledger.configurations[trial.configuration].params)
    return printable(f"{trial.name} {what}: {outcome}  {params}".replace("\n", " "))


def planned(result: SweepResult) -> str:
    rows = [["TRIAL", "STATUS", "SEED", "TASK", "PARAMETERS"]]
    for trial in result.trials:
        about = (trial["name"], trial["status"], str(trial["seed"]), trial["task"] or "")
        rows.append([*map(printable, about), words(trial["params"])])
    return table(rows if any(row[3] for row in rows[1:]) else [r[:3] + r[4:] for r in rows])


def as_text(result: SweepResult) -> str:
    sign = -1 if result.metric["mode"] == "max" else 1
    ranked = sorted(
        result.configurations,
        key=lambda c: (c["status"] != "finished", c["score"] is None, sign * (c["score"] or 0)),
    )
    rows = [
        [f"c{c['configuration']:03d}", c["status"], number(c["score"]), words(c["params"])]
        for c in ranked[:SHOWN]
    ]
    heading = printable(result.metric["name"]) + " (normalised)" * result.metric["normalised"]
    lines = [table([["", "STATUS", heading, "PARAMETERS"], *rows])]
    lines += [f"... and {len(ranked) - SHOWN} more."] * (len(ranked) > SHOWN)
    statuses = [trial["status"] for trial in result.trials]
    counts = ", ".join(f"{statuses.count(each)} {each}" for each in dict.fromkeys(statuses))
    lines.append(f"{len(statuses)} trial(s): {counts or 'none has started'}.")
    if failed := [trial for trial in result.trials if trial["status"] == "failed"]:
        lines.append(printable(f"The first to fail, {failed[0]['name']}: {failed[0]['error']}"))
    if best := result.best:
        lines.append(f"Best: c{best['configuration']:03d}, {words(best['params'])}")
        if best["unbiased_score"] is not None:
            lines.append(f"On fresh seeds it scores {number(best['unbiased_score'])}. Report that.")
        elif len(ranked) > 1:
            lines.append("It was chosen for its score, which flatters it. Report fresh seeds.")
        lines.append(f"Its config:   {best['config']}")
    else:
        lines.append("No configuration has finished without a failure, so none is the best.")
    lines += [*result.caveats.values(), f"Sweep folder: {result.sweep}"]
    if "pending" in statuses or result.status == "stopped":
        more = ", with a larger budget" * (result.status != "stopped")
        lines.append(f"To go on, repeat the command{more}.")
    return "\n".join(lines)


def outline(ledger: SweepState) -> str:
    config, definition = ledger.config, ledger.definition
    goal, count = config.metric, ledger.most_configurations
    timed = config.budget.time and not config.budget.trials
    text = f"{definition.search.capitalize()} search"
    text += f" for {config.budget.time:g} s" if timed else f" of {count} configuration(s)"
    text += f", each on {config.seeds} seed(s) and {len(definition.tasks)} task(s), for the "
    text += f"{'highest' if goal.mode == 'max' else 'lowest'} {goal.name}"
    text += f" over a trial's last {goal.last} evaluation(s)." if goal.last else "."
    if ledger.milestones:
        steps = ", ".join(map(str, ledger.milestones[:6])) + ", ..." * (len(ledger.milestones) > 6)
        text += f" {str(config.scheduler).upper()} acts at step {steps}."
    if config.confirm.top:
        text += (
            f" The top {config.confirm.top} are then rerun on {config.confirm.seeds} fresh seed(s)."
        )
    return text
