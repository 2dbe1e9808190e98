"""What an environment returns, and what it is sent."""

from fractions import Fraction

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import rlplatform
from rlplatform import InputError
from rlplatform.algorithms.baselines.environment import Flattened
from rlplatform.core.errors import Failure
from rlplatform.envs.checked import CheckedEnv
from rlplatform.envs.config import EnvConfig
from rlplatform.envs.factory import EnvFactory
from tests.helpers import LIGHT

GOOD = {"observation": {"arm": np.zeros(2), "gear": 1}, "reward": 0.0}
GOOD |= {"terminated": False, "truncated": False, "info": {}}
RECORD = "data", "record", "random", "set"
ID = f"{__name__}:Scripted"


class Scripted(gym.Env):
    """Its second step returns the values in `odd`, in place of good ones."""

    observation_space = Dict(arm=Box(-1, 1, (2,)), gear=Discrete(2, start=1))
    action_space = Box(-1, 1, (1,))
    odd, sent = {}, []

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return GOOD["observation"], {}

    def step(self, action):
        self.sent.append(action)
        self.time += 1
        return tuple((GOOD | self.odd if self.time == 2 else GOOD).values())


class SumsRewards(gym.RewardWrapper):
    def reward(self, reward):
        return np.sum(reward)


class DropsInfo(gym.Wrapper):
    def step(self, action):
        return self.env.step(action)[:4]


def factory(**settings):
    return EnvFactory.resolve(EnvConfig(id=ID, max_episode_steps=4, **settings))


@pytest.fixture(autouse=True)
def script(monkeypatch):
    monkeypatch.setattr(Scripted, "odd", {})
    monkeypatch.setattr(Scripted, "sent", [])
    return Scripted.odd


def second_step(action=0.0, **settings):
    made = factory(**settings)
    env = CheckedEnv(made.make(), made.id, made.check().spaces)
    env.reset(7)
    env.step(np.zeros(1, np.float32))
    return env.step(np.float32([action]))


@pytest.mark.parametrize(
    ("odd", "field", "value"),
    [
        *(({"reward": x}, "reward", 0.5) for x in ([0.5], np.full((1, 1), 0.5), Fraction(1, 2))),
        ({"reward": torch.tensor([0.5], requires_grad=True)}, "reward", 0.5),
        ({"reward": np.True_}, "reward", 1.0),
        *(({"terminated": x}, "terminated", True) for x in (1, 2, np.array([True]))),
        *(({"truncated": x}, "truncated", False) for x in (None, [False], torch.tensor(0))),
        ({"info": {"is_success": {"task": False, "grasp": True}}}, "success", False),
        ({"info": {"is_success": {"task": np.True_}}}, "success", True),
        ({"info": {"is_success": None, "success": 1.0}}, "success", True),
        ({"info": {"success": [False]}}, "success", False),
        ({"info": {"success": None}}, "success", None),
    ],
)
def test_a_value_with_one_meaning_is_read_in_any_form(script, odd, field, value):
    script |= odd
    found = getattr(second_step(), field)
    assert (found, type(found)) == (value, type(value))


def seen(**parts):
    return {"observation": GOOD["observation"] | parts}


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        *(
            ({"reward": x}, "the reward as")
            for x in (np.zeros(2), None, "1", {}, np.inf, 1e300, [])
        ),
        ({"terminated": np.array([True, False])}, "`terminated` as array"),
        ({"terminated": {"arm": False}}, "`terminated` as {'arm'"),
        ({"truncated": "False"}, "`truncated` as 'False'"),
        ({"truncated": np.nan}, "`truncated` as nan"),
        ({"info": {"is_success": {"grasp": False}}}, 'info["is_success"] as {'),
        ({"info": {"is_success": {"task": "no"}}}, 'info["is_success"]["task"] as \'no\''),
        *(({"info": {"success": x}}, 'info["success"]') for x in ("no", 0.3, -1, np.nan, [0, 0])),
        (seen(arm=np.float16([0, np.inf])), "inf in arm[1]"),
        (seen(arm=[1e300, 0]), "1e+300 in arm[0]"),
        (seen(arm=[0, None]), "arm as [0, None], which is not numbers"),
        (seen(arm=[0, [1, 2]]), "arm in rows of different lengths"),
        (seen(arm=np.zeros((1, 2))), "arm with shape (2,), but gave (1, 2)"),
        *((seen(gear=x), f"gear from 1 to 2, but gave {x}") for x in (0, 3, 1.5)),
        ({"observation": {"arm": np.zeros(2)}}, "no 'gear'"),
        ({"observation": None}, "no 'arm'"),
    ],
)
def test_a_wrong_value_is_named_with_its_step(script, odd, words):
    script |= odd
    with pytest.raises(Failure, match=r"at step 2 of the episode that reset\(seed=7\)") as raised:
        second_step()
    assert words in str(raised.value)


def test_a_wrapper_can_put_a_value_right_and_is_blamed_for_its_own_mistake(script):
    script["reward"] = np.ones(2)
    assert second_step(wrappers=[f"{__name__}:SumsRewards"]).reward == 2
    with pytest.raises(InputError, match=r"env\.wrappers: .*DropsInfo returned 4 values"):
        second_step(wrappers=[f"{__name__}:DropsInfo", f"{__name__}:SumsRewards"])


@pytest.mark.parametrize("action", [np.nan, np.inf])
def test_an_action_that_is_not_finite_is_never_sent(action):
    with pytest.raises(Failure, match=r"was not sent.*diverged"):
        second_step(action)
    assert len(Scripted.sent) == 1


def test_training_recording_and_rllib_all_get_the_check(script, call):
    script["reward"], words = np.zeros(2), (f"env.id={ID}", "env.max_episode_steps=4")
    for command in (("run", "tdmpc", "runtime=local", "tracking.uri=off"), RECORD):
        status, _, said = call(*command, *words)
        assert status == 1 and "Traceback" not in said and "the reward as" in said.splitlines()[-1]
    env = Flattened(factory(action_repeat=2), factory().check().spaces)
    env.reset(seed=0)
    with pytest.raises(Failure, match="was not sent"):
        env.step(np.float32([np.nan]))
    with pytest.raises(Failure, match="the reward as"):
        env.step(np.float32([0]))


def unsure(observation):
    return np.inf


def test_a_script_that_is_recorded_sends_no_infinity(call):
    status, _, said = call("data", "record", f"{__name__}:unsure", "set", f"env.id={ID}")
    assert (status, "was not sent" in said, Scripted.sent) == (2, True, [])


@pytest.mark.parametrize("planning", [True, False])
def test_a_diverged_agent_fails_before_it_moves_a_robot(planning):
    env = {"id": ID, "max_episode_steps": 4, "exclusive": True}
    settings = {"warmup_steps": 4, "utd": 2, "lr": 1e30, "planner.enabled": planning}
    with pytest.raises((Failure, FloatingPointError), match="diverged"):
        rlplatform.run(LIGHT | {"env": env}, eval_episodes=0, **settings)
    assert len(Scripted.sent) == 4  # the random actions of the warm-up
