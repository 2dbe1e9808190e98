"""The CSV file that gives each episode's first successful frame."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

from rlplatform.core.errors import InputError, brief
from rlplatform.data.sheets import read_sheet, whole_number

_NUMBER = "( (index|idx|id|number|no|nr))?"
_COLUMNS = {
    "episode": rf"(episode|ep)s?{_NUMBER}",
    "frame": rf"(first )?(success(ful)? )?frame{_NUMBER}|first success|success at",
}
_NEVER = r"[-–—]?|-1|none|never|no|#?n/?a|nan|null|fail(ed|ure)?"
Firsts = dict[int, int | None]  # by episode, with None for one that never succeeds


def read_first_successes(path: Path, lengths: Mapping[int, int], key: str) -> Firsts:
    """`lengths` are those of the dataset's episodes, and the setting `key` names the file."""
    firsts: Firsts = {}
    for line, (name, cell) in read_sheet(path, key, _COLUMNS):
        where = f"{key}: {path}, line {line},"
        if not (name or cell):
            continue  # The row holds only a note.
        episode = whole_number(re.sub(r"(?i)^ep(isode)?[ _-]*|\.(mp4|parquet)$", "", name))
        first = whole_number(cell)
        if episode is None:
            raise InputError(f"{where} has the episode {brief(name)}. Give its number.")
        if first is None and not re.fullmatch(_NEVER, cell.lower()):
            raise InputError(
                f"{where} has the frame {brief(cell)}. Give a whole number, counted from 0, or "
                "leave it empty if the episode never succeeds."
            )
        if first is not None and first >= lengths.get(episode, math.inf):
            raise InputError(
                f"{where} has frame {first}, and episode {episode} has the frames 0 to "
                f"{lengths[episode] - 1}. Count from 0, within the episode."
            )
        if firsts.setdefault(episode, first) != first:
            raise InputError(
                f"{where} gives episode {episode} a second, different frame. Keep one."
            )
    if 0 in lengths and firsts.keys() == {index + 1 for index in lengths}:
        raise InputError(
            f"{key}: {path} counts episodes from 1, and the dataset from 0. Lower each by one."
        )
    return firsts


def as_csv(firsts: Firsts) -> str:
    rows = (f"{episode},{'' if x is None else x}\n" for episode, x in sorted(firsts.items()))
    return "episode,frame\n" + "".join(rows)
