"""A plain loop in place of Tune, which runs a sweep's segments one by one in the sweep's process.

`python -m tests.sweeps.plain_loop tune SWEEP.yaml` is the command with this loop, for killing.
"""

from contextlib import contextmanager
from itertools import islice

import pytest

from rlplatform.cli import main


def run_in_turn(source, *ignored, limit=None):
    for name, job in islice(iter(source.next, None), limit):
        source.record(name, job())


@contextmanager
def without_tune(run_jobs=run_in_turn):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rlplatform.runtime.slots.run_jobs", run_jobs)
        # Drawing a learning curve takes longer than a whole trial of the synthetic objective.
        patch.setattr("rlplatform.launch.driver.learning_curve", lambda *arguments: b"")
        yield


if __name__ == "__main__":
    with without_tune():
        main()
