"""The `rlplatform` command: its output and its exit status."""

import json
import os
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from rlplatform.cli import commands
from rlplatform.cli.arguments import parse
from rlplatform.core.errors import Failure, InputError
from rlplatform.core.faults import exits_as_errors
from rlplatform.core.stopping import Interrupted
from rlplatform.runs.logs import logging_to_console


def main(argv: Sequence[str] | None = None) -> NoReturn:
    try:
        arguments = parse(argv)
        name = "import_checkpoint" if arguments.name == "import" else arguments.name
        with exits_as_errors(), _stdout_to_stderr(), logging_to_console() as arguments.log_file:
            data, text, status = getattr(commands, name)(arguments)
        if output := json.dumps(data) if arguments.json else text:
            _print(output)
    except (InputError, Failure) as error:
        print(f"error: {error}", file=sys.stderr)
        status = 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as error:
        status = error.exit_status if isinstance(error, Interrupted) else 128 + signal.SIGINT
    except Exception:
        traceback.print_exc()
        status = 1
    sys.exit(status)


def _print(output: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # It may be ASCII, and names may not.
    try:
        print(output.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(1)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep what simulators and users' code print out of the command's own answer."""
    sys.stdout.flush()
    real = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        if "ctypes" in sys.modules:  # Compiled code may have printed into the C library's buffer.
            sys.modules["ctypes"].CDLL(None).fflush(None)
        os.dup2(real, 1)
        os.close(real)
