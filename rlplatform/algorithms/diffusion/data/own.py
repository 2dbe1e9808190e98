"""A user's own procedures: one CSV of steps, beside features or videos."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rlplatform.algorithms.diffusion.data.procedures import (
    MOST_NAMES,
    AnnotatedVideo,
    Procedures,
    Step,
)
from rlplatform.core.errors import InputError, brief, fold, suggest
from rlplatform.data.formats.video import VIDEO_SUFFIXES
from rlplatform.data.pictures import files_under, is_system_file, natural_order
from rlplatform.data.sheets import NoHeader, read_sheet, seconds, whole_number

log = logging.getLogger(__name__)
SHEET_SUFFIXES = (".csv", ".tsv")
_UNIT = r"( time| ?timestamp| at)?( in)?( s| secs?| seconds?| m{1,2} ss| h{1,2} mm ss)?"
_COLUMNS = {
    "video": r"(video|clip|file ?name|file)s?( id| number| name| file)?",
    "task": r"(task|procedure)s?( name)?",
    "step": r"(step|action)s?( name| label| description)?",
    "start": rf"(start|begin|from){_UNIT}",
    "end": rf"(end|stop|to){_UNIT}",
}
_AS_HOURS = re.compile(r"[0-9]+:[0-9]{2}:00([.,]0+)?( ?[ap]m)?", re.IGNORECASE)


class _Row(NamedTuple):
    line: int
    video: str
    task: str
    step: str
    start: str
    end: str


def sheets_in(folder: Path) -> list[Path]:
    found = (each for each in folder.iterdir() if each.suffix.lower() in SHEET_SUFFIXES)
    return sorted(each for each in found if not is_system_file(each.name) and each.is_file())


def has_the_columns(sheet: Path) -> bool:
    with suppress(NoHeader):
        return read_sheet(sheet, "dataset.path", _COLUMNS) is not None
    return False


def read_own(sheet: Path, features: str | None, labels_only: bool) -> Procedures:
    rows, folder = _rows(sheet), sheet.parent / Path(features or "").expanduser()
    tasks = _numbered((row.task for row in rows), sheet)
    actions = _numbered((row.step for row in rows), sheet)
    files = {} if labels_only else _files((row.video for row in rows), folder, sheet)
    stems = Counter(fold(file.stem) for file in set(files.values()))
    by_video = defaultdict(list)
    for row in rows:
        name = file.stem if (file := files.get(row.video)) else _stem(row.video)
        if file and stems[fold(name)] > 1:
            name = file.relative_to(folder).with_suffix("").as_posix()
        by_video[name].append(row)

    times = " ".join(f"{row.start} {row.end}" for row in rows)
    decimal_marks = "".join(set(re.findall(r"([.,])[0-9]{1,2}\b", times)))
    thousands, videos = {".": ",", ",": "."}.get(decimal_marks, ""), []
    for name in sorted(by_video, key=natural_order):
        first, *others = own = by_video[name]
        if other := next((row for row in others if fold(row.task) != fold(first.task)), None):
            raise InputError(
                f"{sheet}, lines {first.line} and {other.line}, give the video {brief(name)} two "
                f"tasks, {brief(first.task)} and {brief(other.task)}. Give it one, or cut it up."
            )
        steps, in_minutes = _steps(own, actions, thousands, sheet)
        if len(steps) < len(own):
            log.warning("%s repeats a row of %s, which counts once.", sheet.name, brief(name))
        task, file = tasks[fold(first.task)][0], files.get(first.video)
        videos.append(AnnotatedVideo(name, task, steps, file=file, in_minutes=in_minutes))
    names = ([spelling for _, spelling in each.values()] for each in (tasks, actions))
    return Procedures("own", next(names), next(names), videos, folder)


def _rows(sheet: Path) -> list[_Row]:
    """Read the rows. An empty video or task repeats the one above, as merged cells are saved."""
    table, video, task, rows = [], "", "", []
    for line, cells in read_sheet(sheet, "dataset.path", _COLUMNS):
        video = (cells := [" ".join(cell.split()) for cell in cells])[0] or video
        table.append(_Row(line, video, *cells[1:]))
    task_of = {row.video: row.task for row in reversed(table) if row.task}
    if inheriting := [row.video for row in table if row.step and row.video not in task_of]:
        message = "%d video(s) have no task and take the one above, such as %s."
        log.warning(message, len(set(inheriting)), brief(inheriting[0]))
    for row in table:
        task = row.task or task_of.get(row.video, task)
        if not any(row[3:]):
            continue  # a heading or a note
        rows.append(row := row._replace(task=task))
        if empty := [name for name, cell in zip(_COLUMNS, row[1:], strict=True) if not cell]:
            raise InputError(f"{sheet}, line {row.line}, has no {empty[0]}. Add it, or delete it.")
    if not rows:
        raise InputError(f"{sheet} has a header and no steps. Add a row for each step of a video.")
    return rows


def _numbered(names: Iterable[str], sheet: Path) -> dict[str, tuple[int, str]]:
    """Each name's number and first spelling. The numbers do not depend on the rows' order."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(fold(name), name)
    if len(spellings) > MOST_NAMES:
        raise InputError(f"{sheet} names over {MOST_NAMES} steps or tasks, the limit. Merge some.")
    return {key: (number, spellings[key]) for number, key in enumerate(sorted(spellings))}


def _steps(
    rows: list[_Row], actions: dict[str, tuple[int, str]], thousands: str, sheet: Path
) -> tuple[list[Step], list[Step] | None]:
    """Return the steps by time, and, if it differs, a second reading with 1:23:00 as 1:23."""
    plain, in_minutes = set(), set()
    for row in rows:
        times = []
        for cell in (row.start, row.end):
            if (value := seconds(cell, thousands)) is None:
                raise InputError(
                    f"{sheet}, line {row.line}, has the time {brief(cell)}. Write seconds from "
                    "the video's start, as 83.5, 1:23.5 or 0:01:23."
                )
            times.append((value, value / 60 if _AS_HOURS.fullmatch(cell) else value))
        (start, short_start), (end, short_end) = times
        if end < start and short_end < short_start:
            raise InputError(
                f"{sheet}, line {row.line}, ends at {row.end}, before it starts at {row.start}. "
                "Correct one of the two."
            )
        plain.add(Step(start, end, actions[fold(row.step)][0]))
        in_minutes.add(Step(short_start, short_end, actions[fold(row.step)][0]))
    return sorted(plain), sorted(in_minutes) if in_minutes != plain else None


def _files(names: Iterable[str], folder: Path, sheet: Path) -> dict[str, Path]:
    """Find each video's feature file, or its video file unless all videos have features."""
    if not folder.is_dir():
        raise InputError(f"dataset.features: there is no folder {folder}. Check the path.")
    names, lacking = list(dict.fromkeys(names)), []
    present = files_under(folder)
    for suffixes in ((".npy",), VIDEO_SUFFIXES):
        index = defaultdict(list)  # by every tail of a path, so a/b.mp4 is under `b` and `a/b`
        for file in (each for each in present if each.suffix.lower() in suffixes):
            parts = _stem(file.relative_to(folder).as_posix()).split("/")
            for first in range(len(parts)):
                index["/".join(parts[first:])].append(file)
        found = {name: _candidates(name, index) for name in names}
        if missing := [name for name in names if not found[name]]:
            lacking.append((len(missing), missing[0], suggest(missing[0], index)))
            continue
        for name, files in found.items():
            if len(files) > 1:
                raise InputError(
                    f"{sheet} names the video {brief(name)}, which could be {files[0]} or "
                    f"{files[1]}. Name it more fully, or set dataset.features to its folder."
                )
        return {name: files[0] for name, files in found.items()}
    count, name, hint = min(lacking, key=lambda each: (each[0], not each[2]))
    raise InputError(
        f"{sheet} names {count} video(s) that are not under {folder}, such as {brief(name)}.{hint} "
        "Every video needs NAME.npy, or every one a file such as NAME.mp4. Add them, correct the "
        "names, or set dataset.features to their folder."
    )


def _candidates(name: str, index: dict[str, list[Path]]) -> list[Path]:
    parts = _stem(name).split("/")
    tails = ("/".join(parts[first:]) for first in range(len(parts)))
    files = next((index[tail] for tail in tails if tail in index), [])
    if not files and (number := whole_number(name)) is not None:  # Spreadsheets make 007 into 7.
        files = [f for key in index if key.isdecimal() and int(key) == number for f in index[key]]
    return [file for file in files if fold(name).endswith(fold(file.name))] or files


def _stem(name: str) -> str:
    suffixes = "|".join(map(re.escape, (".npy", *VIDEO_SUFFIXES)))
    return re.sub(f"({suffixes})$", "", fold(name).replace("\\", "/"))
