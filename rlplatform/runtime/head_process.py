"""The process that owns an embedded Ray: `python -m ...head_process FOLDER CPUS`.

It prints the address, and takes Ray down when it is dismissed or the run is killed, even if Ray is
still starting. `EmbeddedRay` starts it, with the environment variables that keep Ray on loopback.
"""

import logging
import os
import shutil
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from rlplatform.core import machine

# A node aborts unless its agents are up in 15 seconds, which no setting changes. A busy machine or
# a cold network disk can take longer.
TRIES = 3


def main(folder: str, cpus: int) -> None:
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # Ray is started in the main thread, since its processes die with the thread that starts them.
    watcher = threading.Thread(target=_end_when_dismissed, args=[folder])
    watcher.start()
    try:
        print(_start(folder, cpus), file=answer, flush=True)
        watcher.join()
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        _end(folder)


def _end_when_dismissed(folder: str) -> None:
    sys.stdin.readline()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # A start that is cut short would complain.
    _end(folder)


def _end(folder: str) -> None:
    try:
        _kill_descendants()
        shutil.rmtree(Path(folder), ignore_errors=True)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # It includes whatever has been started meanwhile.


def _start(folder: str, cpus: int, tries: int = TRIES) -> str:
    import ray

    from rlplatform.runtime import ray_compat

    ray_compat.disable_dashboard_and_autoscaler()
    try:
        ray.init(
            address="local",
            num_cpus=cpus,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            object_store_memory=min(2**31, max(2**27, machine.memory() // 8)),
            _temp_dir=folder,
        )
    except Exception as error:
        if tries == 1 or "timed out during startup" not in str(error):
            raise
        print("Ray was too slow to start. Trying again.", file=sys.stderr, flush=True)
        _kill_descendants()
        return _start(folder, cpus, tries - 1)
    return str(ray.get_runtime_context().gcs_address)


def _kill_descendants() -> None:
    """Nothing in this Ray needs a graceful exit, and `ray.shutdown` leaves its agents running."""
    me = psutil.Process()
    family = set(me.children(recursive=True))
    for _ in range(200):
        # A process that starts meanwhile may lose its parent, but it keeps its session id.
        for process in psutil.process_iter():
            with suppress(OSError):
                if process != me and os.getsid(process.pid) == me.pid:
                    family.add(process)
        family = set(filter(_is_alive, family))
        if not family:
            return
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(family, timeout=0.05)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
