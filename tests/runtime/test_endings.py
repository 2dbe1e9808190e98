"""A run that cannot go on says so in its status, and first saves what is worth saving."""

import json
from pathlib import Path

import pytest
import torch

import rlplatform
from rlplatform.algorithms.tdmpc.experiment import TDMPC
from rlplatform.core.errors import Diverged
from tests.helpers import LIGHT, SINE, assert_same_run, checkpoints, summary
from tests.runtime.troubled import EVALUATION, TROUBLED, cause, episode
from tests.sweeps.plain_loop import without_tune

AGENT = LIGHT | TROUBLED | {"env": {}, "utd": 0.1}
OWN = SINE | {"experiment": "tests.runtime.troubled:TroubledSine"}


@pytest.fixture(autouse=True)
def no_learning_curve(monkeypatch):
    monkeypatch.setattr("rlplatform.launch.driver.learning_curve", lambda *arguments: b"")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return rlplatform.run(AGENT, storage=tmp_path_factory.mktemp("whole"))


def file(config):
    Path("a.yaml").write_text(json.dumps(config))
    return "a.yaml"


def ending(run):
    return summary(run)["status"], summary(run)["step"]


def test_an_environments_exit_or_error_fails_the_run_after_an_exact_save(call, whole):
    cause("exit", episode(2))
    status, _, said = call("run", file(AGENT))
    assert (status, ending("runs/tiny")) == (1, ("failed", 20))
    assert "sys.exit(0)" in said and "troubled.py" in said
    assert f"reset(seed={episode(2)})" in summary("runs/tiny")["error"]

    cause("pipe", EVALUATION)
    status, _, said = call("resume", "runs/tiny")
    assert (status, ending("runs/tiny")) == (1, ("failed", 60))
    assert "BrokenPipeError: the motor is on fire" in said

    cause("cancel", episode(7))
    with pytest.raises(BaseException, match="the motor is on fire"):
        rlplatform.run(AGENT)
    assert ending("runs/tiny") == ("failed", 70)

    Path("trouble").unlink()
    assert_same_run(rlplatform.run(AGENT), whole)


def test_an_exit_fails_an_evaluation_and_a_recording(call, whole):
    cause("exit", "any")
    Path("quitter.py").write_text("import sys\ndef act(observation):\n    sys.exit()\n")
    for command in [
        ("eval", whole.run),
        ("data", "record", whole.run, "a"),
        ("data", "record", "quitter:act", "b", "env.id=Pendulum-v1"),
    ]:
        status, _, said = call(*command)
        assert status == 1 and "called sys.exit(" in said, said


@pytest.mark.parametrize("key", ["experiment", "env.id", "env.wrappers"])
def test_an_exit_while_a_module_is_imported_is_an_error(call, key):
    Path("script.py").write_text("raise SystemExit\n")
    value = ["script:Mine"] if key == "env.wrappers" else "script:Mine"
    assert call("run", file(AGENT | {key: value}))[0] == 1
    with pytest.raises(RuntimeError, match=r"called sys.exit\(\)"):
        rlplatform.run(AGENT | {key: value})


def test_a_half_updated_or_diverged_experiment_leaves_its_checkpoints_alone(call):
    cause("exit", 15)
    assert call("run", file(OWN))[0] == 1
    assert ending("runs/sine") == ("failed", 10)
    kept = checkpoints("runs/sine")

    cause("nan", 15)
    status, _, said = call("resume", "runs/sine")
    assert status == 1 and "diverged: model.0.weight is NaN at step 20" in said
    assert checkpoints("runs/sine") == kept


@pytest.mark.parametrize("damage", ["the weights", "the actions", "a target network"])
def test_a_diverged_agent_is_not_saved_when_its_episode_fails(monkeypatch, damage):
    advance = TDMPC.advance

    def advancing(self, target):
        if self.step == 40:
            if damage == "a target network":
                self.agent.critic = torch.nn.Linear(1, 1).requires_grad_(False)
                self.agent.critic.bias.fill_(torch.nan)
            else:
                for weights in self.policy.parameters():
                    weights.data.fill_(torch.nan if damage == "the weights" else 1e38)
        return advance(self, target)

    monkeypatch.setattr(TDMPC, "advance", advancing)
    cause("raise", episode(4))
    with pytest.raises((Diverged, ZeroDivisionError)):
        rlplatform.run(AGENT)
    assert ending("runs/tiny") == ("failed", 0) and len(checkpoints("runs/tiny")) == 1


@pytest.mark.parametrize("trouble", ["exit", "interrupt", "cancel"])
def test_a_sweep_whose_trials_exit_fails(call, trouble):
    cause(trouble, 0)
    with without_tune():
        sweep = file({"base": OWN, "space": {"lr": [0.1]}})
        status, out, _ = call("tune", sweep, "--json")
    assert (status, json.loads(out)["status"]) == (1, "failed")
    assert summary(json.loads(out)["trials"][0]["run"])["status"] == "failed"


@pytest.mark.integration
def test_a_collector_that_exits_or_is_lost_for_good_fails_the_run_after_a_save(ray, call, whole):
    config = file(AGENT | {"runtime": "ray", "recovery.restarts": 1})
    for trouble, number, message in [
        ("exit", 2, "called sys.exit(0)"),
        ("interrupt", 4, "raised KeyboardInterrupt"),
        ("vanish", 7, "A collector died 2 time(s)"),
    ]:
        cause(trouble, episode(number))
        status, _, said = call("run", config)
        assert (status, ending("runs/tiny")) == (1, ("failed", 10 * number))
        assert message in said
    Path("trouble").unlink()
    assert_same_run(rlplatform.run(AGENT), whole)


@pytest.mark.integration
def test_an_exit_in_a_rank_fails_the_run_and_is_not_retried(ray, call):
    cause("exit", 15)
    config = file(SINE | {"experiment": "tests.runtime.troubled:SineOnRanks", "runtime": "ray"})
    status, _, said = call("run", config)
    assert (status, ending("runs/sine")) == (1, ("failed", 10))
    assert "called sys.exit(0)" in said and "started again" not in said


@pytest.mark.integration
@pytest.mark.parametrize("workers", [1, 2])
def test_an_exit_in_rllibs_environment_fails_the_run_after_a_save(ray, call, monkeypatch, workers):
    from rlplatform.algorithms.baselines.experiment import PPO

    advance = PPO.advance

    def advancing(self, target):
        cause("exit", "any") if self.step else None
        return advance(self, target)

    monkeypatch.setattr(PPO, "advance", advancing)
    config = TROUBLED | {"preset": "ppo", "name": "a", "tracking.uri": "off", "hidden": [8]}
    config |= {"rollout": 40, "batch_size": 40, "epochs": 1, "workers": workers}
    status, _, said = call("run", file(config))
    assert (status, ending("runs/a")) == (1, ("failed", 40))
    assert "called sys.exit(0)" in summary("runs/a")["error"] and "started again" not in said
