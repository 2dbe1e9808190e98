"""Real processes, real signals and a real Ray."""

import json
import os
import random
import signal
import time
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

import rlplatform
from rlplatform.runs.listing import list_runs
from tests.helpers import (
    COMMAND,
    TINY,
    alive,
    assert_same_run,
    has_checkpoint,
    record,
    rows,
    started,
    summary,
    wait_until,
)

pytestmark = pytest.mark.integration
STEPS = 440


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Trained in this process, so the Ray runs are also shown to equal a local one."""
    return rlplatform.run(TINY, steps=STEPS, storage=tmp_path_factory.mktemp("whole"))


def command(runtime):
    return [*COMMAND, "run", TINY, f"steps={STEPS}", f"runtime={runtime}", "--json"]


def test_a_run_killed_in_each_runtime_and_repeated_at_once_ends_bit_identical(whole):
    delays = random.Random(0)
    for runtime, step in (("local", 0), ("ray", 200)):
        with started(command(runtime)) as process:
            wait_until(lambda step=step: has_checkpoint("runs/tiny", step))
            time.sleep(delays.uniform(0, 0.2))
            family = psutil.Process(process.pid).children(recursive=True)
            process.kill()
        assert list_runs("runs")[0]["status"] == "stopped"
    result = rlplatform.run(TINY, steps=STEPS)
    assert 200 <= result.resumed_from < STEPS
    assert_same_run(result, whole)
    steps = [row["step"] for row in rows(result)]
    assert steps == sorted(set(steps))
    assert family and not alive(family)


@pytest.mark.parametrize(("runtime", "number"), [("local", signal.SIGINT), ("ray", signal.SIGTERM)])
def test_a_signal_to_the_whole_group_saves_first(runtime, number, whole):
    never = ["checkpoint_every=100000", "eval_every=100000"]
    with started([*command(runtime), *never]) as process:
        wait_until(lambda: has_checkpoint("runs/tiny", 0) and len(rows("runs/tiny")) > 3)
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, number)
        answer = json.loads(process.communicate()[0])
    assert (process.returncode, answer["status"]) == (128 + number, "stopped")
    assert summary("runs/tiny")["status"] == "stopped"
    assert answer["step"] >= rows("runs/tiny")[-1]["step"] > 0
    assert not alive(family)

    result = rlplatform.run(TINY, steps=STEPS)
    assert result.resumed_from == answer["step"]
    ours, theirs = (rlplatform.load(run, "last").state_dict() for run in (result, whole))
    assert all(ours[key].equal(theirs[key]) for key in theirs)


def test_a_second_process_on_a_live_run_is_refused(call):
    with started([*COMMAND, "run", TINY, "steps=1000000"]) as process:
        wait_until(lambda: has_checkpoint("runs/tiny", 0))
        status, _, said = call("resume", "runs/tiny")
        assert (status, f"being trained by process {process.pid}" in said) == (2, True)
        assert process.poll() is None
        assert list_runs("runs")[0]["status"] == "running"


def test_image_and_state_from_pusht_survive_a_kill_in_each_phase(ray):
    if not find_spec("gym_pusht"):
        pytest.skip("the extra `pusht` needs an older Python")
    settings = {"env.id": "gym_pusht/PushT-v0", "env.kwargs": {"obs_type": "pixels_agent_pos"}}
    settings |= {"env.max_episode_steps": 20, "model.image_size": 16, "warmup_steps": 0}
    Path("a.yaml").write_text(Path(TINY).read_text().replace("{radius: 0.4}", "{}"))
    settings |= {"dataset.path": record("set", 3, "a.yaml", **settings)}
    settings |= {"offline_steps": 150, "steps": 160, "planner.horizon": 1}
    words = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
    for runtime, step in (("local", 40), ("ray", 170)):
        with started([*COMMAND, "run", "a.yaml", *words, f"runtime={runtime}"]) as process:
            wait_until(lambda step=step: has_checkpoint("runs/tiny", step))
            process.kill()
        assert has_checkpoint("runs/tiny", 150) == (step > 150)
    result = rlplatform.run("a.yaml", **settings)
    assert 170 <= result.resumed_from < 310
    assert_same_run(result, rlplatform.run("a.yaml", name="whole", **settings))
    assert list(rlplatform.load(result).shapes) == ["state", "image0"]
