"""A PBT sweep of two tiny TD-MPC trials, which can be examined at the moment of its one copy."""

import rlplatform
from tests.helpers import TINY, summary
from tests.sweeps.plain_loop import run_in_turn, without_tune

SWEEP = {"name": "td", "base": TINY, "space": {"lr": {"log_uniform": [1e-5, 1e-2]}}}
SWEEP |= {"scheduler": "pbt", "pbt.every": 100, "budget": {"trials": 2, "concurrency": 1}}


def run_until_the_copy():
    """Return the trial that has just copied the other's checkpoint, and the other."""

    def run_jobs(source, *ignored):
        run_in_turn(source, limit=2)
        source.next()  # It makes the copy before it hands out the next segment.

    with without_tune(run_jobs):
        trials = rlplatform.tune(SWEEP).trials
    donor, recipient = sorted(trials, key=lambda trial: len(summary(trial["run"])["changes"]))
    return recipient, donor
