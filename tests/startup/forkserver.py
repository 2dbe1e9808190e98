"""Starts Python processes by forking one that has already imported torch and other libraries.

Importing them is most of what a short-lived process costs. `proxy` stands in for such a process:
it hands its arguments, environment, folder and streams to the server, and ends as the fork does.
The project itself and Ray are not imported in advance, since they read the environment.
"""

import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
import threading
from contextlib import suppress

# If a Ray is started with a server's address in this variable, its workers are forked.
FOR_RAY_WORKERS = "FORKSERVER_FOR_RAY_WORKERS"
PRELOADED = """
    torch torch._dynamo einops safetensors.torch gymnasium pandas pyarrow.dataset pyarrow.parquet
    pydantic.main matplotlib.figure matplotlib.backends.backend_agg jsonschema requests tqdm yaml
"""


def proxy(address, arguments, pid_pipe=None):
    """Run `python *arguments` in a fork, and exit with its status."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b"."], [0, 1, 2])
    connection.sendall(json.dumps([arguments, dict(os.environ), os.getcwd()]).encode() + b"\n")  # noqa: PTH109
    answers = connection.makefile()
    pid = int(answers.readline())
    signal.signal(signal.SIGTERM, lambda number, frame: os.kill(pid, number))
    if pid_pipe:
        os.write(pid_pipe, str(pid).encode())
    status = int(answers.readline() or 1)
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


def serve(listener):
    """Serves until standard input closes. It returns only in a fork, with that one's request."""
    for name in PRELOADED.split():
        importlib.import_module(name)
    gc.freeze()
    while 0 not in select.select([listener, 0], [], [])[0]:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                listener.close()
                return _supervise(connection)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def _supervise(connection):
    """Fork again. The parent reports the child's status, or kills it if the proxy dies first."""
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile() as lines:
        request = json.loads(lines.readline())
    if (pid := os.fork()) == 0:
        os.setsid()
        connection.sendall(f"{os.getpid()}\n".encode())
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        return request

    def kill_with_proxy():
        with suppress(OSError):
            connection.recv(1)
        os.kill(pid, signal.SIGKILL)

    threading.Thread(target=kill_with_proxy, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(OSError):
        connection.sendall(f"{status}\n".encode())
    os._exit(0)


def _become(arguments, environment, folder):
    """Do what `python -m MODULE ...` or `python SCRIPT ...` would."""
    import runpy
    import tempfile

    # Ray finds the memory for a process's title from the first variable, so that one is left alone.
    for name in list(os.environ)[1:]:
        del os.environ[name]
    os.environ.update(environment)
    os.chdir(folder)
    tempfile.tempdir = None
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, folder)
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        gc.set_threshold(200_000)
        _become(*serve(socket.socket(fileno=int(sys.argv[2]))))
    else:
        proxy(sys.argv[1], sys.argv[2:], int(os.environ.pop("FORKSERVER_PID_PIPE", 0)))
