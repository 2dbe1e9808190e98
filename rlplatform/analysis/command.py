"""The `rlplatform compare` command."""

from dataclasses import asdict
from typing import Any

from rlplatform.analysis import page, plots, ranking
from rlplatform.analysis.comparison import gather
from rlplatform.core.errors import InputError
from rlplatform.runs import sweep
from rlplatform.storage.store import Store

FILES = ("report.html", "curves.pdf", "summary.csv", "runs.csv")
_MARKER = ".rlplatform-comparison"  # It shows that the folder's files may be overwritten.


def compare(
    locations: list[str],
    out: str,
    metric: str | None,
    mode: str | None,
    last: int | None,
    task: list[str],
) -> tuple[dict[str, Any], str]:
    if last is not None and last < 1:
        raise InputError(f"--last is {last}. Give 1 or more.")
    folder = Store.open(out)
    taken = [name for name in FILES if folder.exists(name) and not folder.exists(_MARKER)]
    if taken or folder.exists("attempts") or sweep.is_sweep(folder):
        holds = f"a {taken[0]} that compare did not write" if taken else "a run or a sweep"
        raise InputError(f"{folder.root} holds {holds}. Give another folder with --out.")
    comparison = gather(locations, metric, mode, last, task)
    found = ranking.rank(comparison)
    order = [each.method for each in found.methods]
    figures = {key: plots.curves(comparison, order, key) for key in ("step", "seconds")}
    figures["parameters"] = plots.parameters(comparison)
    contents = (
        page.render(comparison, found, figures),
        plots.as_file(figures["step"], "pdf") if figures["step"] else None,
        ranking.summary_csv(found),
        ranking.runs_csv(comparison),
    )
    files = {name: data for name, data in zip(FILES, contents, strict=True) if data}
    try:
        folder.write(_MARKER, b"")
        for name in FILES:
            if name in files:
                folder.write(name, files[name])
            else:
                folder.delete(name)
    except OSError as error:
        raise InputError(f"Cannot write to {folder.root} ({error}). Give another --out.") from None
    answer = {
        "metric": {"name": comparison.metric, "mode": comparison.mode, "last": comparison.last},
        "tasks": comparison.tasks,
        "methods": list(map(asdict, found.methods)),
        "improvements": list(map(asdict, found.improvements)),
        "notes": found.notes,
        "files": list(map(folder.path, files)),
    }
    written = f"Wrote {', '.join(files)} in {folder.root}"
    return answer, f"{ranking.as_text(comparison, found)}\n{written}"
