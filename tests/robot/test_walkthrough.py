"""The commands of the manual's walk-through, without Ray and MLflow."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

from tests.helpers import PATIENCE, ROOT, cli, rows, summary
from tests.robot.samples import saved
from tests.robot.test_labelling import served, status
from tests.test_docs import commands


def label(words):
    """The simulator's own flag stands in for a person's eye. It shows in the frame after it."""
    with served(*words) as (server, address):
        for number, episode in enumerate(saved(words[0])):
            first = int(episode["next.success"].argmax()) + 1
            assert status(f"{address}label", {"episode": number, "label": first}) == 200
        server.send_signal(signal.SIGINT)
        assert server.wait(PATIENCE) == 0


@pytest.mark.learning
def test_it_leads_from_demonstrations_to_a_fine_tuned_agent():
    Path("examples").symlink_to(ROOT / "examples")
    answers = {}
    for words in commands(ROOT / "docs/guides/robot-walkthrough.md"):
        if words[:2] == ["data", "label"]:
            label(words[2:])
            continue
        cheaply = ["runtime=local", "tracking.uri=off"] if words[0] == "run" else []
        done = cli(*words, *cheaply, "--json", stdin=subprocess.DEVNULL)
        assert done.returncode == 0, done.stderr
        answers[words[1]] = json.loads(done.stdout)

    assert answers["runs/mimic"]["corrected"] > 0
    assert answers["runs/dagger"]["success"] >= 0.4
    assert summary("runs/judge")["metrics"]["test/recall"] > 0.8
    last = rows("runs/agent")[-1]
    assert last["total/episodes"] == len(saved("runs/agent/recording"))
    assert last["total/updates"] > 1300
    assert answers["runs/agent"]["episodes"] == len(saved("deployments/agent")) == 10
