"""What the loop reports to the driver, which may be in another process."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Started:
    step: int
    parameters: dict[str, int]  # the size of each network
    device: str


@dataclass(frozen=True)
class Advanced:
    step: int


@dataclass(frozen=True)
class Logged:
    row: dict[str, Any]


@dataclass(frozen=True)
class Saved:
    checkpoint: str


Event = Started | Advanced | Logged | Saved
