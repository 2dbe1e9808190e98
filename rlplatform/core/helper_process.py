"""Helper processes, such as the MLflow mirror, which end when the run that started them ends.

A helper exits when its standard input becomes readable, which also happens when the run's process
dies. It has its own session, so signals sent to the run's process group do not reach it. Slurm and
systemd signal each process by its id, so it also starts with those signals blocked. All that it
starts inherits this, whatever handlers they install, and only SIGKILL ends them.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlplatform.core.stopping import SIGNALS


def start(
    module: str, arguments: list[str], environment: Mapping[str, str], stderr: int | None = None
) -> "subprocess.Popen[str]":
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
    return _start(module, arguments, environment, start_new_session=True, **pipes)


def start_in_the_foreground(module: str, descriptor: int) -> "subprocess.Popen[str]":
    """One that shares the terminal, and unblocks the signals once it is ready for them.

    It is given a connection's `descriptor`, and has to end when that is closed.
    """
    return _start(module, [str(descriptor)], os.environ, pass_fds=[descriptor])


def _start(
    module: str, arguments: list[str], environment: Mapping[str, str], **options: Any
) -> "subprocess.Popen[str]":
    environment, root = dict(environment), Path(__file__).parents[2]
    if not root.name.endswith("-packages"):  # A source checkout may not be on the helper's path.
        paths = [*filter(None, [environment.get("PYTHONPATH")]), str(root)]
        environment["PYTHONPATH"] = os.pathsep.join(paths)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        command = [sys.executable, "-P", "-m", module, *arguments]
        return subprocess.Popen(command, text=True, env=environment, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def dismiss(process: "subprocess.Popen[str]") -> None:
    """Ask a helper to exit. Closing the pipe is not enough, as a forked child may hold it open."""
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin:
        process.stdin.write("\n")
