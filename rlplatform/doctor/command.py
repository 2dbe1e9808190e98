"""The command. Each check has a process of its own, so one that crashes or hangs ends alone."""

import json
import logging
import os
import signal
import subprocess
import textwrap
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from tempfile import TemporaryFile
from typing import Any

from rlplatform.core import helper_process
from rlplatform.doctor.finding import Finding

log = logging.getLogger(__name__)
PATIENCE = 120  # seconds, for all the checks together
_REINSTALL = "Install rlplatform again, with the versions in constraints.txt."
# Each check's function, and the remedy if it raises an error, crashes or hangs.
CHECKS = {
    "versions": ("rlplatform.doctor.software:versions", _REINSTALL),
    "gpu": ("rlplatform.doctor.gpu:gpu", "Check the card with nvidia-smi, or set device=cpu."),
    "training": ("rlplatform.doctor.running:training", "Mend the versions and the GPU first."),
    "compiler": ("rlplatform.doctor.software:compiler", "Check the variable CXX."),
    "video": ("rlplatform.doctor.pictures:video", "Install PyAV from its wheel: pip install av"),
    "rendering": ("rlplatform.doctor.pictures:rendering", "Check MUJOCO_GL, or try it as osmesa."),
    "ray": (
        "rlplatform.doctor.running:ray",
        "Check RAY_ADDRESS and the space in /tmp and /dev/shm. runtime=local runs without Ray.",
    ),
    "storage": ("rlplatform.doctor.storage:storage", "Check that the disk or the bucket answers."),
}


def doctor(
    storage: str, checks: Mapping[str, tuple[str, str]] = CHECKS
) -> tuple[dict[str, Any], str, int]:
    """Return the findings as JSON and as text, and the exit status, which is 1 for any problem."""
    log.info("Checking this machine. That usually takes less than a minute.")
    deadline = time.monotonic() + PATIENCE
    with ExitStack() as stack:
        running = {name: _Check(stack, *check, storage) for name, check in checks.items()}
        found = [(name, x) for name, check in running.items() for x in check.findings(deadline)]

    lines = []
    for name, (status, message, remedy) in found:
        margin = f"{status:9}{name:11}"
        for text in filter(None, [message, remedy]):
            lines += textwrap.wrap(
                text,
                100,
                initial_indent=margin,
                subsequent_indent=" " * 20,
                break_long_words=False,
                break_on_hyphens=False,
            )
            margin = " " * 20
    problems = sum(each.status == "problem" for _, each in found)
    lines += ["", f"There are {problems} problem(s) to mend." if problems else "All is in order."]
    answer = {"ok": not problems, "checks": [{"name": name} | x._asdict() for name, x in found]}
    return answer, "\n".join(lines), int(problems > 0)


class _Check:
    def __init__(self, stack: ExitStack, function: str, remedy: str, storage: str) -> None:
        self._remedy, self._errors = remedy, stack.enter_context(TemporaryFile())  # noqa: SIM115
        arguments = [function, remedy, storage]
        self._process = helper_process.start(
            "rlplatform.doctor.process", arguments, os.environ, self._errors.fileno()
        )
        stack.callback(self._end)

    def findings(self, deadline: float) -> list[Finding]:
        """What it has reported, and then how it ended, unless that was as it should."""
        try:
            status = self._process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            status = None
        assert self._process.stdout
        # A process that is stuck in a driver or on a network disk may not even die.
        os.set_blocking(pipe := self._process.stdout.fileno(), False)
        found = []
        with suppress(BlockingIOError):
            found = [Finding(*json.loads(line)) for line in os.read(pipe, 2**16).splitlines()]
        if status == 0 and found:
            return found
        ending = f"had not ended after {PATIENCE} seconds"
        if status is not None:
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            ending = f"crashed ({cause})"
        self._errors.seek(0)
        last = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2][:300]
        said = f" Its last output was: {last}" if last else ""
        return [*found, Finding("problem", f"The check {ending}.{said}", self._remedy)]

    def _end(self) -> None:
        assert self._process.stdin and self._process.stdout
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
        self._process.stdin.close()
        self._process.stdout.close()
