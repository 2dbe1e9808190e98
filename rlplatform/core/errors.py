"""The errors that users see without a traceback, and help with wording them."""

import difflib
import reprlib
import unicodedata
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake that the user can correct. The message names the cause and the remedy.

    The command line prints it with no traceback and exits with status 2.
    """


class Failure(RuntimeError):
    """The run failed for a cause outside its code, and the message says what to do.

    The command line prints it with no traceback and exits with status 1.
    """


class Diverged(Failure, FloatingPointError):
    """Training has produced numbers that are not finite. The run does not save such a state."""


class Outage(Failure, OSError):
    """The storage no longer accepts writes, because it is full or cannot be reached."""


def fold(name: str) -> str:
    """Normalise a name's case, spacing and final dot, so that two spellings compare equal."""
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
    """Escape control characters, so that text from a file cannot act on the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def first_line(error: BaseException, longest: int = 200) -> str:
    """Return the first line of an error's text, which for some libraries fills a page."""
    return (str(error).strip() or repr(error)).splitlines()[0][:longest]
