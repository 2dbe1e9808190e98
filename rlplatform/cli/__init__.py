"""The `rlplatform` command."""

from rlplatform.cli.commands import main

__all__ = ["main"]
