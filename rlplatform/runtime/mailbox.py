"""What the relay keeps between its two ends. It imports nothing, so its actor starts quickly."""

from typing import Any

Message = tuple[str, tuple[Any, ...]]  # a method of the driver's reporter, and its arguments


class Mailbox:
    """An actor beside the driver. It dies with the driver, and the other processes with it."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._stop = False
        self._outcome: tuple[str, Any] | None = None

    def post(self, messages: list[Message]) -> bool:
        self._messages += messages
        return self._stop

    def conclude(self, kind: str, value: Any) -> None:
        self._outcome = self._outcome or (kind, value)

    def is_concluded(self) -> bool:
        return self._outcome is not None

    def collect(self, stop: bool) -> tuple[list[Message], tuple[str, Any] | None]:
        messages, self._messages, self._stop = self._messages, [], stop
        return messages, self._outcome
