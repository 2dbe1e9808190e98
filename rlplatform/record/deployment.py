"""`rlplatform deploy`: a trained policy on a robot, in real time and without learning."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from rlplatform.core.console import number
from rlplatform.core.errors import InputError
from rlplatform.core.stopping import Stop
from rlplatform.record.recording import record
from rlplatform.record.sources import trained_source
from rlplatform.runs import folder

_SHARES = {
    "success": "of the episodes succeeded",
    "classifier_success": "of the episodes looked like a success to the classifier",
    "corrected": "of the steps were corrected by a person",
    "time/late": "of the steps were late",
    "time/stalled": "of the steps waited for the policy",
}


def deploy(
    run: str,
    overrides: Mapping[str, Any],
    episodes: int,
    checkpoint: Literal["best", "last"],
    task: str | None,
    *,
    stop: Stop,
) -> tuple[dict[str, Any], str]:
    """Returns what happened, as JSON and as text."""
    if overrides.get("env.realtime") is False:
        raise InputError("deploy always runs in real time. Otherwise use `rlplatform data record`.")
    source = trained_source(run, checkpoint, overrides, task, realtime=True)
    out = Path(source.config.env.record or Path("deployments", folder.open_run(run).name))
    made = record(source, out.absolute(), episodes, 0, task, stop, "deploy")
    lines = ["Added {episodes} episode(s) and {frames} frames to {dataset}.".format(**made)]
    if made["episodes"]:
        lines[0] += f" Their mean return is {number(made['return'])}."
        lines += [f"{made[key]:6.1%} {words}." for key, words in _SHARES.items() if key in made]
    return made, "\n".join(lines)
