"""Processes that serve a run, and end with it.

A helper ends when its standard input has anything to read, which includes the end of file that
the run's death causes. It has a session of its own, so signals to the run's group pass it by.
"""

import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path


def start(
    module: str, arguments: list[str], environment: Mapping[str, str], stderr: int | None = None
) -> "subprocess.Popen[str]":
    environment, root = dict(environment), Path(__file__).parents[2]
    if not root.name.endswith("-packages"):  # This copy may not be an installed one.
        paths = [*filter(None, [environment.get("PYTHONPATH")]), str(root)]
        environment["PYTHONPATH"] = os.pathsep.join(paths)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
        env=environment,
        start_new_session=True,
    )


def dismiss(process: "subprocess.Popen[str]") -> None:
    """Closing the pipe would not do: a process that users' code forked may hold it open."""
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin:
        process.stdin.write("\n")
