"""Which environments are batched, what their settings do, and how their mistakes are named."""

import time

import gymnasium as gym
import numpy as np
import pytest
import torch

from rlplatform import InputError
from rlplatform.core.errors import Diverged, Failure
from rlplatform.core.watchdog import Hung
from rlplatform.envs.config import EnvConfig
from rlplatform.envs.factory import EnvFactory
from tests.envs import batched_samples as samples
from tests.envs.batched_samples import BATCHES, TWIN

HERE, SAMPLES = "tests.envs.test_batched", "tests.envs.batched_samples"
VECTOR = {"vectorization_mode": "vector_entry_point"}


class Task(samples.ManiSkillLike):
    """As ManiSkill's tasks do, it leaves `num_envs` to its base class."""

    def __init__(self, *args, robot="panda", **kwargs):
        super().__init__(*args, **kwargs)


class Undeclared(samples.MjlabLike):
    is_vector_env = False

    def __init__(self, num_envs):
        super().__init__(num_envs)
        del self.cfg


def fixed(num_envs):
    return samples.vector(3)


def sizeless():
    return samples.vector(3)


def limited(num_envs, max_episode_steps=9):
    return samples.MjlabLike(num_envs, longest=max_episode_steps)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Walks-v0", vector_entry_point=f"{SAMPLES}:vector")
    monkeypatch.setitem(gym.registry, spec.id, spec)


def factory(id, **settings):
    return EnvFactory.resolve(EnvConfig(id=id, **settings))


@pytest.mark.parametrize(
    ("id", "kwargs", "batched"),
    [
        ("Walks-v0", {}, True),
        (f"{HERE}:Task", {}, True),
        ("gymnasium.envs.classic_control.cartpole:CartPoleVectorEnv", {}, True),
        ("CartPole-v1", VECTOR, True),
        ("CartPole-v1", {}, False),
        (TWIN["id"], {}, False),
    ],
)
def test_a_batched_environment_is_known_before_it_is_built(id, kwargs, batched):
    made = factory(id, kwargs=kwargs)
    size = 3 if batched else 1
    first = made.make_batch(size, made.check(discrete=True).spaces).reset(0)
    assert made.batched == batched
    assert {len(x) for x in first.values()} == {size}


def test_the_time_limit_goes_to_a_simulator_that_takes_it():
    assert factory("CartPole-v1", kwargs=VECTOR).time_limit == 500
    made = factory("CartPole-v1", kwargs=VECTOR, max_episode_steps=2)
    batch = made.make_batch(2, made.check(discrete=True).spaces)
    batch.reset(0)
    played = [batch.step(torch.zeros(2, dtype=torch.int64)) for _ in range(3)]
    assert [steps.truncated for steps in played] == [[False] * 2, [True] * 2, [False] * 2]
    env = factory(f"{HERE}:limited", max_episode_steps=2).make()
    assert env.unwrapped.batch.env.walks[0].longest == 2


def test_wrappers_are_gymnasiums_vector_ones(caplog):
    clip = {"id": "ClipReward", "kwargs": {"min_reward": 0, "max_reward": 0.5}}
    made = factory("Walks-v0", wrappers=["NormalizeReward", clip])
    batch = made.make_batch(2, made.check().spaces)
    batch.reset(0)
    assert batch.step(torch.tensor([[2.0, 0], [-2, 0]])).reward == [0.5, 0]
    assert "NormalizeReward keeps running statistics" in caplog.text


@pytest.mark.parametrize(
    ("id", "settings", "message"),
    [
        ("Walks-v0", {"camera": 8}, r"env\.camera draws one environment"),
        ("Walks-v0", {"exclusive": True}, r"env\.exclusive is for one robot"),
        ("Walks-v0", {"kwargs": {"num_envs": 2}}, "envs_per_worker"),
        ("Walks-v0", {"kwargs": {"longst": 2}}, "Did you mean longest"),
        ("Pendulum-v1", {"kwargs": VECTOR}, "registered with one"),
        (f"{SAMPLES}:vector", {"kwargs": {"num_envs": 2}}, "leave that out of env.kwargs"),
        (f"{SAMPLES}:ManiSkillLike", {"kwargs": {"num_envs": 2}}, "holds many environments"),
        (f"{SAMPLES}:IsaacLabLike", {}, "cannot be told its size"),
        (f"{SAMPLES}:MjlabLike", {"max_episode_steps": 5}, "only it can end.*env.tasks"),
        (f"{SAMPLES}:MjlabLike", {"wrappers": ["ClipReward"]}, "ClipReward does not fit"),
        (f"{HERE}:fixed", {}, "its attribute num_envs is 3"),
        (f"{HERE}:sizeless", {}, "a parameter `num_envs`"),
    ],
)
def test_what_cannot_work_is_refused(id, settings, message):
    with pytest.raises(InputError, match=message):
        factory(id, **settings).check()


def test_only_what_is_assumed_gets_a_warning(caplog):
    for name in ("NextStep", "ManiSkill", "ManiSkill's wrapper", "Isaac Lab"):
        factory(**BATCHES[name]).check()
    assert not caplog.text
    assert factory(f"{HERE}:Undeclared").check().spaces.action_low == (-1, -1)
    assert "unbounded actions" in caplog.text and "SAME_STEP" in caplog.text


def misdeclared(num_envs, does, says):
    env = samples.vector(num_envs, does)
    if says == "Disabled":  # It knows no mask, and so resets every environment.
        env.reset = lambda seed=None, options=None: type(env).reset(env, seed=seed)
    wrapper = gym.vector.VectorWrapper(env)
    wrapper.autoreset_mode = says
    wrapper.step = lambda actions: (*env.step(actions)[:4], {})
    return wrapper


def warnings_in_play(settings, caplog):
    made = factory(**settings)
    batch = made.make_batch(3, made.check().spaces)
    caplog.clear()
    batch.reset(0)
    for _ in range(20):
        batch.step(torch.ones(3, 2))
    return caplog.messages


@pytest.mark.parametrize(
    ("does", "says", "sign"),
    [
        ("SameStep", "NextStep", "a reward in a step that should only have reset"),
        ("NextStep", "SameStep", "final_obs"),
        ("Disabled", "Disabled", "reset_mask"),
    ],
)
def test_a_simulator_that_does_not_reset_as_it_says_gets_one_warning(does, says, sign, caplog):
    settings = {"id": f"{HERE}:misdeclared", "kwargs": {"does": does, "says": says}}
    (warning,) = warnings_in_play(settings, caplog)
    assert sign in warning


@pytest.mark.parametrize(
    "settings", [*BATCHES.values(), BATCHES["NextStep"] | {"max_episode_steps": 3}]
)
def test_a_simulator_that_resets_as_it_says_gets_no_warning(settings, caplog):
    assert not warnings_in_play(settings, caplog)


def test_an_ordinary_environment_needs_the_final_observation():
    env = factory(**BATCHES["Isaac Lab"]).make()
    with pytest.raises(InputError, match="gives no final observation"):
        for seed in range(10):
            env.reset(seed=seed)
            while not any(env.step(np.zeros(2, np.float32))[2:4]):
                pass


def spoiled(name, spoil, **settings):
    """A batch of three, whose answers from `step` go through `spoil`."""
    made = factory(**BATCHES[name], **settings)
    batch = made.make_batch(3, made.check().spaces)
    batch.reset(4)
    step = batch.env.step
    batch.env.step = lambda actions: spoil(*step(actions))
    return batch


def with_nan(observation, *rest):
    observation["position"][2, 1] = np.nan
    return observation, *rest


@pytest.mark.parametrize("name", ["NextStep", "ManiSkill"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (with_nan, r"nan in position\[1\], in environment 2 of 3, at step 1 after reset\(seed=4\)"),
        (lambda o, *rest: ({"clock": o["clock"]}, *rest), "no 'position'"),
        (lambda o, *rest: (o | {"clock": o["clock"][0]}, *rest), r"\(3, 1\), but gave \(1,\)"),
        (lambda o, r, *rest: (o, [0, np.inf, 0], *rest), "reward as inf, in environment 1"),
        (lambda o, r, *rest: (o, 1.0, *rest), "for each of its 3 environments"),
        (lambda o, r, t, *rest: (o, r, "no", *rest), "`terminated` as 'no'"),
        (lambda *a: (*a[:4], {"success": np.array([0, 0.5, 1])}), "as 0.5, in environment 1"),
        (lambda *a: (*a[:4], {"success": True}), "a value for each of its 3"),
        (lambda *a: (*a[:4], {"executed_action": np.zeros((3, 5))}), r"in the shape \[2\]"),
        (lambda *a: a[:4], "returned 4 values from step"),
    ],
)
def test_a_wrong_value_is_named_with_its_environment_and_step(name, spoil, message):
    with pytest.raises((Failure, InputError), match=message):
        spoiled(name, spoil).step(torch.zeros(3, 2))


def test_only_the_environments_in_a_mask_report():
    info = {"is_success": np.array([1.0, 0, 0]), "_is_success": np.array([True, False, True])}
    info |= {"executed_action": np.ones((3, 2)), "_executed_action": np.array([False, True, False])}
    steps = spoiled("Disabled", lambda *answer: (*answer[:4], info)).step(torch.zeros(3, 2))
    assert steps.success == [True, None, False]
    np.testing.assert_equal(steps.executed_action, [None, [1, 1], None])


def test_an_action_that_is_not_finite_is_never_sent():
    batch = spoiled("ManiSkill", lambda *answer: pytest.fail("It was stepped."))
    with pytest.raises(Diverged, match=r"\[0\.0, nan\] in environment 1 of 3"):
        batch.step(torch.tensor([[0, 0], [0, torch.nan], [0, 0]]))


def test_a_step_that_hangs_or_raises_says_when():
    with pytest.raises(Hung, match=r"from step in 0\.5 s, at step 1 after reset\(seed=4\)"):
        spoiled("NextStep", lambda *answer: time.sleep(60), timeout=0.5).step(torch.zeros(3, 2))
    with pytest.raises(ZeroDivisionError, match="raised this in step, at step 1"):
        spoiled("NextStep", lambda *answer: 1 / 0).step(torch.zeros(3, 2))
