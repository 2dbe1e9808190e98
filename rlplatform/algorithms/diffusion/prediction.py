"""`rlplatform predict` for a planner: from a start and a goal to the likeliest plans."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlplatform.algorithms.diffusion.data.features import read_features
from rlplatform.algorithms.diffusion.planner import Planner
from rlplatform.core.console import table
from rlplatform.core.errors import InputError, brief, printable
from rlplatform.data import pictures
from rlplatform.data.dataset import Unreadable
from rlplatform.supervised.experiment import explain_unreadable

_NUMBERS = {"samples": 1000, "top": 5, "seed": 0}
_KEYS = ("start", "goal", "task", *_NUMBERS)


def predict(planner: Planner, inputs: Sequence[str]) -> tuple[dict[str, Any], str]:
    given = _parse(planner, inputs)
    samples, top, seed = (_number(given, key) for key in _NUMBERS)
    start, goal = (given[k] if planner._given_ends else _read(given[k]) for k in ("start", "goal"))
    plans = planner.plans(start, goal, task=given.get("task"), samples=samples, seed=seed)
    answer = {"task": plans[0].task, "samples": samples, "distinct": len(plans)}
    rows = [[f"{plan.share:.1%}", printable(" > ".join(plan.steps))] for plan in plans[:top]]
    lines = [
        f"Task: {printable(plans[0].task)}",
        table([["SHARE", "PLAN"], *rows]),
        f"{samples} samples gave {len(plans)} distinct plan(s).",
        *planner.caveats.values(),
    ]
    answer |= {"plans": list(map(asdict, plans[:top])), "caveats": planner.caveats}
    return answer, "\n".join(lines)


def _parse(planner: Planner, inputs: Sequence[str]) -> dict[str, str]:
    given, bare = {}, []
    for word in inputs:
        key, sign, value = word.partition("=")
        if sign and key in _KEYS:
            given[key] = value
        else:
            bare.append(word)
    if len(bare) != len(open_keys := [key for key in _KEYS[:2] if key not in given]):
        kind = "steps' names" if planner._given_ends else ".npy files of features, or pictures"
        raise InputError(
            f"A planner takes START and GOAL, which are {kind}, and was given {brief(bare)}. "
            "After them may come task=NAME, samples=N, top=N and seed=N."
        )
    return given | dict(zip(open_keys, bare, strict=True))


def _number(given: dict[str, str], key: str) -> int:
    text, least = given.get(key, str(_NUMBERS[key])), int(key != "seed")
    if not (text.isdecimal() and len(text) < 19 and int(text) >= least):
        raise InputError(f"{key} is {brief(text)}. Give a whole number, from {least}.")
    return int(text)


def _read(word: str) -> Any:
    path = Path(os.path.expanduser(word))  # noqa: PTH111 (never raises)
    with explain_unreadable("Give one moment's features, or its picture."):
        if path.suffix.lower() in pictures.SUFFIXES:
            return pictures.read_picture(path)
        if path.suffix.lower() != ".npy":
            raise Unreadable(path, "is named as neither a picture nor a .npy file")
        return read_features(path)
