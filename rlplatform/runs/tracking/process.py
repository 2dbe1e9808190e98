"""The mirror process of one run or sweep, for one tracker: `FOLDER ATTEMPT TRACKER TARGET`.

It syncs every few seconds, and once more when it is asked to exit or training is killed.
"""

import json
import logging
import os
import select
import signal
import sys
import threading
import time
from contextlib import suppress

from rlplatform.core.console import log
from rlplatform.runs import attempts, sweep
from rlplatform.runs.tracking import trackers
from rlplatform.runs.tracking.handle import FINAL_SYNC_SECONDS
from rlplatform.runs.tracking.interface import Mirror, lock_on
from rlplatform.storage.store import Store

PERIOD_SECONDS = 3.0
BUCKET_SECONDS = 15.0  # Longer, because each request to a bucket costs money.


def main(location: str, attempt: str, tracker: str, target: str) -> int:
    warnings = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The clients print links there.

    class Relay(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            with suppress(BrokenPipeError):
                warnings.write(json.dumps(record.getMessage()) + "\n")

    def wait_for_close() -> None:
        select.select([sys.stdin], [], [])
        closed.set()
        signal.alarm(FINAL_SYNC_SECONDS)  # The parent may be dead, and the server may hang.

    log.addHandler(Relay(logging.WARNING))
    closed = threading.Event()
    threading.Thread(target=wait_for_close, daemon=True).start()
    source = Store.open(location)
    # A client may hold its run open between syncs, so the next attempt's mirror waits for the end.
    with lock_on(source, tracker, target):
        return 0 if _follow(source, attempt, tracker, target, closed) else 1


def _follow(
    source: Store, attempt: str, tracker: str, target: str, closed: threading.Event
) -> bool:
    """Returns whether the tracker ends up to date, or has become a later attempt's concern."""
    owner = sweep.owner(source) if sweep.is_sweep(source) else source
    period, healthy = BUCKET_SECONDS if source.remote else PERIOD_SECONDS, True
    mirror: Mirror | None = None
    while True:
        final, began, fresh = closed.is_set(), time.monotonic(), mirror is None
        try:
            records = attempts.records(owner)
            if not records or attempts.first_id(records[-1]) != attempt:
                _close(mirror)
                return True
            if final and attempts.is_live(owner, records[-1]):
                time.sleep(0.5)  # It was killed, and takes a moment to go.
            mirror = mirror or trackers.open_mirror(source, tracker, target)
            for _ in mirror.sync():
                if closed.is_set():
                    signal.alarm(FINAL_SYNC_SECONDS)  # Each trial sent restarts the time limit.
            if final:
                mirror.close()
            healthy = True
        except Exception as error:
            _close(mirror)
            mirror = None  # Start afresh, as part of a batch may have been stored.
            if not fresh:
                continue  # Its run may have been deleted, which the fresh start mends at once.
            if healthy:
                name, reason = trackers.NAMES[tracker], " ".join(str(error).split())[:200]
                log.warning(f"{name} at {target} is not taking updates. The run goes on. {reason}")
            healthy = False
        if final:
            return healthy
        rest = min(10 * (time.monotonic() - began), 60)
        closed.wait(max(period, rest) if healthy else 10)


def _close(mirror: Mirror | None) -> None:
    if mirror:
        with suppress(Exception):
            mirror.close()


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))  # Tearing a client down takes a second, and saves nothing.
