"""The tests' side of `startup/forkserver.py`."""

import atexit
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

from tests.startup import forkserver


@contextmanager
def fork_server(prefix=()):
    """Yields a server's address. `prefix` is a command that the server is run under."""
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        socket.create_server(address := f"{folder}/socket", family=socket.AF_UNIX) as listener,
    ):
        command = [*prefix, sys.executable, "-P", forkserver.__file__, "serve"]
        command.append(str(listener.fileno()))
        environment = {"FORKED": "1"} | {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        options = {"stdin": subprocess.PIPE, "pass_fds": [listener.fileno()], "cwd": folder}
        with subprocess.Popen(command, env=environment, start_new_session=True, **options):
            listener.close()
            yield address


@cache
def shared_server():
    """The address of a server that starts on first use, and lasts as long as this process."""
    atexit.register((stack := ExitStack()).close)
    return stack.enter_context(fork_server())


def forked_workers():
    """The environment in which a new Ray forks its workers."""
    return {forkserver.FOR_RAY_WORKERS: shared_server()}


def forked_python():
    """A command that takes the place of `python`, for a script or `-m MODULE`."""
    return [sys.executable, "-I", "-S", forkserver.__file__, shared_server()]


class Forked:
    """Like `Popen([sys.executable, *arguments], start_new_session=True)`, but forked."""

    def __init__(self, arguments, env=None, **options):
        reader, writer = os.pipe()
        env = (env or os.environ) | {"FORKSERVER_PID_PIPE": str(writer)}
        command = [*forked_python(), *arguments]
        self._proxy = subprocess.Popen(command, env=env, pass_fds=[writer], **options)
        os.close(writer)
        self.pid = int(os.read(reader, 32))
        os.close(reader)

    def __getattr__(self, name):
        return getattr(self._proxy, name)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._proxy.__exit__(*error)

    def send_signal(self, number):
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
