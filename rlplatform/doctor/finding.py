"""What a check reports."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    status: Literal["ok", "note", "problem"]  # A note is about something optional.
    message: str
    remedy: str | None = None
