"""Changes to global settings that are undone when an `ExitStack` closes."""

import logging
from collections.abc import MutableMapping
from contextlib import ExitStack
from typing import Any


def set_for_now(stack: ExitStack, names: MutableMapping[str, Any], name: str, value: Any) -> None:
    if name in names:
        stack.callback(names.__setitem__, name, names[name])
    else:
        stack.callback(names.pop, name, None)
    names[name] = value


def quieten_for_now(stack: ExitStack, level: int, *loggers: str) -> None:
    for logger in map(logging.getLogger, loggers):
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(level)
