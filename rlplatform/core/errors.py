"""The errors that users see without a traceback, and help with wording them."""

import difflib
import reprlib
import unicodedata
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake that the user can mend. The message names the cause and the remedy.

    The command line prints it with no traceback and exits with status 2.
    """


class Failure(RuntimeError):
    """The run failed for a cause outside its code, and the message says what to do.

    The command line prints it with no traceback and exits with status 1.
    """


class Outage(Failure, OSError):
    """The storage takes no more."""


def fold(name: str) -> str:
    """What two typings of one name have in common."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".")


def suggest(word: str, options: Iterable[str]) -> str:
    """' Did you mean ...?' for the option nearest to `word`, or nothing if none is near."""
    by_lower = {option.lower(): option for option in options}
    near = difflib.get_close_matches(word.lower()[:200], by_lower, n=1)
    return f" Did you mean {by_lower[near[0]]}?" if near else ""


def brief(value: object) -> str:
    """A repr that is short enough for a message."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 80
    return shortener.repr(value)


def printable(text: str) -> str:
    """Text from a file, with what a terminal would obey written out instead."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def first_line(error: BaseException, longest: int = 200) -> str:
    """Of a library's error, whose text can run to a page."""
    return (str(error).strip() or repr(error)).splitlines()[0][:longest]
