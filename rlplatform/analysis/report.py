"""`rlplatform report`: one run as one page, which opens with no other file and no network."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from rlplatform.analysis import html, plots
from rlplatform.analysis.findings import Finding, find
from rlplatform.config.base import Config, leaves
from rlplatform.core.console import number
from rlplatform.core.errors import InputError, brief
from rlplatform.experiment.changes import settings_of
from rlplatform.experiment.request import gather
from rlplatform.runs import folder
from rlplatform.runs.metrics import Row, read_rows
from rlplatform.runs.tracking.interface import step_and_name
from rlplatform.storage.store import Store

MOST_MEDIA_BYTES = 30 * 2**20
# For each panel: its title, and the prefix that its diagnostics share or else their names.
_DIAGNOSTICS: dict[str, str | tuple[str, ...]] = {
    "Predicted value, and the return that followed": ("value_predicted", "value_actual"),
    "Reward error, by decisions ahead": "reward_error_",
    "Latent error, by decisions ahead": "latent_error_",
    "Spread of the latents": ("latent_spread",),
    "Share of actions at their bounds": ("actions_at_bounds",),
    "The planner's gain over the policy": ("planner_gain",),
}


def report(run: str, out: str | None) -> tuple[dict[str, Any], str]:
    store = folder.open_run(run)
    file = _destination(out or f"reports/{store.name}.html")
    summary, rows, config = folder.summarise(store), read_rows(store), folder.stored_config(store)
    preset = folder.read_attempts(store)[-1]["origin"]["preset"]
    findings, spent = find(rows, settings_of(config)), time_spent(rows)
    differing = differences(config, preset)

    parts = [*_heading(store, summary), *_findings(findings), *_curves(rows, summary)]
    parts += _media(store, summary["best_step"])
    if total := sum(spent.values()):
        shares: list[list[html.Cell]] = [
            [part, (f"{x:.1f}", x), (f"{x / total:.0%}", x)] for part, x in spent.items()
        ]
        parts += ["<h2>Where the time went</h2>", html.table(["Part", "Seconds", "Share"], shares)]
    parts += _settings(differing, preset, summary["changes"])
    try:
        file.parent.write(file.name, html.page(store.name, parts))
    except OSError as error:
        raise InputError(f"Cannot write {file.root} ({error}). Give another --out.") from None

    answer: dict[str, Any] = {"run": store.root, "report": file.root}
    answer |= {key: summary[key] for key in ("status", "step", "error", "metrics")}
    answer |= {"findings": list(map(asdict, findings)), "seconds": spent, "differences": differing}
    lines = [f"The run has failed: {summary['error']}"] if summary["error"] else []
    lines += [f"{each.evidence} {each.remedy}" for each in findings]
    lines = lines or ["The report's checks found nothing wrong."]
    return answer, "\n".join([*lines, f"Wrote {file.root}"])


def time_spent(rows: Sequence[Row]) -> dict[str, float]:
    """Seconds for each part of the work. A row has the mean times since the row before."""
    spent = dict.fromkeys(("collecting", "updates", "waiting for batches", "evaluating"), 0.0)
    step = updates = 0
    for row in rows:
        new = (row.get("total/updates") or updates) - updates
        spent["collecting"] += (row.get("time/collect") or 0) * (row["step"] - step)
        spent["updates"] += (row.get("time/update") or 0) * new
        spent["waiting for batches"] += (row.get("time/wait") or 0) * new
        spent["evaluating"] += row.get("time/evaluation") or 0
        step, updates = row["step"], updates + new
    rest = "checkpoints and the rest" if updates else "training and the rest"
    spent[rest] = max(0.0, (rows[-1]["seconds"] if rows else 0) - sum(spent.values()))
    return {part: round(seconds, 3) for part, seconds in spent.items() if seconds > 0}


def differences(config: Config, preset: str | None) -> dict[str, dict[str, Any]]:
    """The settings that differ from the preset as it is today, or else from the defaults."""
    source = {"experiment": config.experiment} | ({"preset": preset} if preset else {})
    usual, own, found = gather(source, [])[2], settings_of(config), {}
    for key, field in leaves(type(config)):
        adapter = TypeAdapter[Any](field.annotation or Any)
        value = usual.get(key, _default(type(config), key))
        with suppress(ValidationError):  # A shorthand, which only the whole config can read, stays.
            value = adapter.dump_python(adapter.validate_python(value), mode="json")
        if key not in ("name", "storage", "experiment") and value != own[key]:
            found[key] = {"preset": value, "run": own[key]}
    return found


def _default(model: Any, key: str) -> Any:
    """A group of settings may give its own defaults to the settings in it."""
    first, *rest = key.split(".")
    field = model.model_fields[first]
    if field.is_required():
        return _default(field.annotation, ".".join(rest)) if rest else None
    value = field.get_default(call_default_factory=True)
    for name in rest:
        value = getattr(value, name)
    return value


def _destination(out: str) -> Store:
    file = Store.open(out)
    if Path(file.name).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out is {brief(out)}. Give a file whose name ends in .html.")
    if file.exists() and not (file.is_file() and html.MARK in file.parent.read(file.name)[:1000]):
        raise InputError(f"{file.root} is not a page that rlplatform wrote. Give another --out.")
    return file


def _heading(run: Store, summary: Mapping[str, Any]) -> list[str]:
    metric = summary["metric"]["name"]
    text = f"This run of {summary['experiment']} is {summary['status']}"
    text = text.replace("is failed", "has failed") + f", and has saved step {summary['step']:,}"
    text += f" of {summary['steps']:,}."
    if metric in summary["metrics"]:
        text += f" Its best checkpoint is from step {summary['best_step']:,}, where {metric} is "
        text += f"{number(summary['metrics'][metric])}."
    tested = (
        f"{k} is {number(x)}." for k, x in summary["metrics"].items() if k.startswith("test/")
    )
    notes = [*summary["caveats"].values(), *filter(None, [summary["error"]])]
    heading = f"<h1>{html.escaped(run.name)}</h1><p>{html.escaped(' '.join([text, *tested]))}</p>"
    return [heading, html.notes(notes)]


def _findings(findings: Sequence[Finding]) -> list[str]:
    if not findings:
        return []
    each = (
        f'<p class="finding" id="{x.cause}"><strong>{html.escaped(x.evidence)}</strong><br>'
        f"{html.escaped(x.remedy)}</p>"
        for x in findings
    )
    return ["<h2>What looks wrong</h2>", *each]


def _curves(rows: Sequence[Row], summary: Mapping[str, Any]) -> list[str]:
    names = list({name: None for row in rows for name, x in row.items() if x is not None})
    scores: dict[str, list[str]] = {}
    losses: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: name != summary["metric"]["name"]):
        group, _, rest = name.partition("/")
        if group == "eval" and not rest.endswith("_std"):
            scores[rest] = [x for x in (name, f"train/{rest}") if x in names]
        elif group == "train" and f"eval/{rest}" not in names:
            losses[rest] = [name]

    diagnostics = {}
    for title, wanted in _DIAGNOSTICS.items():
        if isinstance(wanted, str):
            wanted = tuple(f"{wanted}{ahead}" for ahead in range(1, 9))
        if found := [key for name in wanted if (key := f"diagnostics/{name}") in names]:
            diagnostics[title] = found
    parts = []
    for title, panels in {"Scores": scores, "Diagnostics": diagnostics, "Training": losses}.items():
        if panels:
            figure = plots.metrics(rows, panels)
            parts += [f"<h2>{title}</h2>", html.figure(figure, f"{title} against the step")]
    return parts or ["<p>The run has logged nothing yet.</p>"]


def _media(run: Store, best: int | None) -> list[str]:
    """Of each kind of video or plot: the last one, the best checkpoint's and the first."""
    by_name: dict[str, dict[int, str]] = {}
    for file in run.names("media"):
        step, name = step_and_name(file)
        if step is not None and name.endswith((".mp4", ".png")):
            by_name.setdefault(name, {})[step] = file
    parts, room = list[str](), MOST_MEDIA_BYTES
    for name, files in by_name.items():
        for step in (x for x in sorted(files) if x in (min(files), max(files), best)):
            data = run.read(f"media/{files[step]}")
            if (room := room - len(data)) < 0:
                return ["<h2>Videos and plots</h2>", *parts, "<p>The run's media/ has more.</p>"]
            caption = f"{Path(name).stem}, step {step:,}{', the best' if step == best else ''}"
            parts.append(html.medium(data, name, caption))
    return ["<h2>Videos and plots</h2>", *parts] if parts else []


def _settings(
    differing: Mapping[str, Any], preset: str | None, changes: Sequence[Any]
) -> list[str]:
    base = f"the preset {preset}" if preset else "the defaults"
    rows = [[key, html.value(x["preset"]), html.value(x["run"])] for key, x in differing.items()]
    parts = [f"<h2>What differs from {html.escaped(base)}</h2>"]
    parts.append(
        html.table(["Setting", "Usually", "In this run"], rows) if rows else "<p>Nothing.</p>"
    )
    if changes:
        changed: list[list[html.Cell]] = [
            [(f"{x['step']:,}", x["step"]), x["key"], html.value(x["from"]), html.value(x["to"])]
            for x in changes
        ]
        parts += [
            "<h2>What changed on the way</h2>",
            html.table(["Step", "Setting", "From", "To"], changed),
        ]
    return parts
