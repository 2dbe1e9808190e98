"""Reading CSV files that people make in spreadsheets, in the many forms that these save."""

import csv
import io
import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path

from rlplatform.config.text import decode, read_start
from rlplatform.core.errors import InputError, brief

MAX_BYTES = 64 * 2**20
_SEARCHED = 20  # rows in which the header may be
Rows = list[tuple[int, list[str]]]  # each row's line number and cells


class NoHeader(InputError):
    """The file does not have the columns that were asked for."""


def read_sheet(path: Path, key: str, columns: Mapping[str, str]) -> Rows:
    """Each row's line, and its cells in the order of `columns`.

    Args:
        key: The setting that names the file.
        columns: Each one's usual name, and a pattern for its heading: lower case, with words
            separated by one space. A file of just those columns may have no header.
    """
    text, fewest = _text_of(path, key), list(columns)
    lines = io.StringIO(text, newline="").readlines()
    for delimiter in ",;\t|":
        try:
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error:
            continue
        rows = [
            (line, row) for line, row in rows if any(row[1:]) or (any(row) and row[0][:2] != "# ")
        ]
        if text.count('"') % 2 and rows and "\n" in "".join(last := rows[-1][1]):
            raise InputError(
                f"{key}: {path} opens a quote and never closes it, at {brief(last)}. Close it."
            )
        for position, (_, row) in enumerate(rows[:_SEARCHED]):
            found = _matches(row, columns)
            fewest = min(fewest, [name for name in columns if not found[name]], key=len)
            if all(found.values()):
                body = [(line, cells) for line, cells in rows[position + 1 :] if cells != row]
                return _select_columns(body, row, found, f"{key}: {path}")
        if rows and rows[0][1][0].isdecimal() and {len(row) for _, row in rows} == {len(columns)}:
            return rows
    names = list(columns)
    nearly = f" It lacks {' and '.join(fewest)}." if len(fewest) < len(names) else ""
    raise NoHeader(
        f"{key}: {path} has no header with the columns {', '.join(names[:-1])} and {names[-1]}."
        f"{nearly} Make its first line `{','.join(names)}`."
    )


def whole_number(cell: str) -> int | None:
    """Parse `12`, `12.0`, `12,00`, `1.2E+01` or `1,234`. The ambiguous `1.000` gives None."""
    cell = unicodedata.normalize("NFKC", cell)
    if re.fullmatch(r"[0-9]([.,][0-9]{1,15})?[eE]\+?0?[0-9]", cell):
        value = Decimal(cell.replace(",", "."))
        return int(value) if value == int(value) else None
    if match := re.fullmatch(r"\+?([0-9]{1,15})(?:[.,](?:0{1,2}|0{4,}))?", cell):
        return int(match[1])
    grouped = re.fullmatch(r"[1-9][0-9]{0,2}([,.'’\s][0-9]{3}){1,4}", cell)
    if grouped and not re.fullmatch(r"\d+[.,]000", cell):
        return int(re.sub(r"\D", "", cell))
    return None


def seconds(cell: str, thousands: str = "") -> float | None:
    """Parse a time such as `83`, `83,5`, `83.5 s`, `1:23`, `0:01:23.5` or `1.234,5`.

    Args:
        thousands: The mark that groups digits in this file, if it is known. Otherwise `1,234` is
            taken to have a decimal comma.
    """
    cell = unicodedata.normalize("NFKC", cell).lower().removeprefix("'")
    cell = re.sub(r"\s*(s|secs?|seconds?)$", "", cell)
    clock = r"(?:([0-9]{1,2}):(?=[0-5]?[0-9]:))?([0-9]{1,4}):([0-5][0-9](?:[.,][0-9]+)?)( ?am)?"
    if match := re.fullmatch(clock, cell):
        units = [float((each or "0").replace(",", ".")) for each in match.groups()[:3]]
        if match[4]:  # A spreadsheet took it for a time of day, in which 0 is written 12.
            units[0 if match[1] else 1] %= 12
        return 3600 * units[0] + 60 * units[1] + units[2]
    grouped = re.fullmatch(r"[1-9][0-9]{0,2}(([,.'’\s])[0-9]{3})+([.,][0-9]+)?", cell)
    if grouped and (grouped[3] or grouped[2] == thousands or grouped[2] not in ".,"):
        cell = cell.replace(grouped[2], "")
    plain = re.fullmatch(r"\+?([0-9]{1,7}([.,][0-9]*)?|[.,][0-9]+)(e[-+]?0?[0-6])?", cell)
    return float(cell.replace(",", ".")) if plain else None


def _text_of(path: Path, key: str) -> str:
    try:
        data = read_start(path, MAX_BYTES + 1)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{key}: {path} is over 64 MB, the limit. Is it the right file?")
    if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{key}: {path} is a workbook. Save its sheet as CSV, and give that.")
    return re.sub(r'\A"?sep=."?\s*?\n', "\n", decode(data).replace("\0", "").rstrip("\x1a"))


def _matches(row: list[str], columns: Mapping[str, str]) -> dict[str, list[int]]:
    spaced = (re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell) for cell in row)
    spaced = (re.sub(r"(?<=\w)\s*#", " number ", cell) for cell in spaced)
    headings = [" ".join(re.findall(r"[^\W_]+", cell.lower())) for cell in spaced]
    return {
        name: [place for place, heading in enumerate(headings) if re.fullmatch(pattern, heading)]
        for name, pattern in columns.items()
    }


def _select_columns(body: Rows, header: list[str], found: dict[str, list[int]], where: str) -> Rows:
    """Keep the cells under the headings that `_matches` found."""
    for name, places in found.items():
        if len(places) > 1:
            both = " and ".join(repr(header[place]) for place in places[:2])
            raise InputError(f"{where} has {both}, and either could be {name}. Rename one.")
    for line, row in body:
        if any(row[len(header) :]):
            raise InputError(
                f"{where}, line {line}, has more cells than the header. Quote any that holds a "
                "separator."
            )
    places = [each[0] for each in found.values()]
    return [(line, [row[i] if i < len(row) else "" for i in places]) for line, row in body]
