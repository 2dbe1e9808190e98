"""Batched simulators give the transitions that the same environments give one by one."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from rlplatform.envs.config import EnvConfig
from rlplatform.envs.conventions import to_numpy
from rlplatform.envs.factory import EnvFactory
from tests.envs.batched_samples import BATCHES, FINAL_UNSEEN, Walk

SIZE, SEED = 4, 11
TENSORS = [name for name in BATCHES if "vector" not in BATCHES[name]["id"]]


def build(size=SIZE, render=False, **settings):
    factory = EnvFactory.resolve(EnvConfig(**settings))
    assert factory.batched
    return factory.make_batch(size, factory.check().spaces, render=render)


def same(batch, index, observation):
    return all(np.array_equal(to_numpy(batch[key])[index], x) for key, x in observation.items())


def compare_with_twins(batch, unseen=False, limit=100):
    """Everything is compared after the last step, so that a reused buffer would show."""
    actions = torch.rand(30, SIZE, 2, generator=torch.Generator().manual_seed(0))
    batch.reset(SEED + 100)
    for each in actions[:7]:  # A reset has to forget these.
        batch.step(each)
    first, played = batch.reset(SEED), [batch.step(each) for each in actions]
    endings = set()
    for index in range(SIZE):
        twin = gym.wrappers.TimeLimit(Walk(), limit)
        assert same(first, index, twin.reset(seed=SEED + index)[0])
        waiting = False
        for action, steps in zip(actions.numpy(), played, strict=True):
            found = [steps.reward, steps.terminated, steps.truncated, steps.success]
            found = [each[index] for each in found]
            assert steps.only_reset[index] == waiting
            if waiting:
                assert same(steps.observations, index, twin.reset()[0])
                assert found == [0, False, False, None]
                waiting = False
                continue
            observation, reward, terminated, truncated, info = twin.step(action[index])
            assert found == [reward, terminated, truncated, info["success"]]
            if ended := terminated or truncated:
                endings.add((terminated, info["success"]))
                assert steps.final_unseen == unseen
                waiting = steps.restarted is None
                assert waiting or same(steps.restarted, index, twin.reset()[0])
            assert (ended and unseen) or same(steps.observations, index, observation)
    assert len(endings) == 4


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_gives_what_its_environments_give_one_by_one(name):
    compare_with_twins(build(**BATCHES[name]), unseen=name in FINAL_UNSEEN)


@pytest.mark.parametrize("name", ["NextStep", "SameStep", "Disabled", "ManiSkill"])
def test_a_time_limit_ends_each_episode_on_its_own(name):
    compare_with_twins(build(**BATCHES[name], max_episode_steps=4), limit=4)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", TENSORS)
def test_tensors_stay_on_the_simulators_device(name, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    batch = build(id=BATCHES[name]["id"], kwargs=BATCHES[name]["kwargs"] | {"device": device})
    seen = [batch.reset(0)]
    for _ in range(8):
        steps = batch.step(torch.zeros(SIZE, 2))
        seen += [steps.observations, steps.restarted or {}]
    assert {x.device.type for each in seen for x in each.values()} == {device}
    if device == "cuda":
        compare_with_twins(batch, unseen=name in FINAL_UNSEEN)


def test_an_ordinary_environment_is_a_batch_of_one_that_copies_and_never_resets():
    factory = EnvFactory.resolve(EnvConfig(id="tests.envs.test_vector:InPlace"))
    batch = factory.make_batch(1, factory.check().spaces)
    first, steps = batch.reset(0), batch.step(torch.ones(1, 1))
    assert not factory.batched
    assert (first["observation"].tolist(), steps.observations["observation"].tolist()) == (
        [[0]],
        [[1]],
    )
    assert (steps.terminated, steps.restarted, batch.frame_rate) == ([True], None, None)


class InPlace(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.state = np.zeros(1, np.float32)
        return self.state, {}

    def step(self, action):
        self.state += action
        return self.state, 0, True, False, {}


@pytest.mark.parametrize("name", ["NextStep", "SameStep", "ManiSkill's wrapper"])
def test_a_batch_of_one_serves_as_an_ordinary_environment(name):
    env, twin = EnvFactory.resolve(EnvConfig(**BATCHES[name])).make(), Walk()
    assert env.observation_space == twin.observation_space
    for seed in range(4):
        np.testing.assert_equal(env.reset(seed=seed)[0], twin.reset(seed=seed)[0])
        ended, action = False, np.float32([0.5, 1])
        while not ended:
            found, expected = env.step(action), twin.step(action)
            np.testing.assert_equal(found[:4], expected[:4])
            assert found[4]["success"] == expected[4]["success"]
            ended = any(expected[2:4])


def test_a_video_shows_the_first_environment():
    assert build(**BATCHES["NextStep"]).frame_rate is None
    batch = build(render=True, **BATCHES["NextStep"])
    batch.reset(0)
    batch.step(torch.zeros(SIZE, 2))
    assert batch.frame_rate == 10
    np.testing.assert_array_equal(batch.render(), np.full((16, 16, 3), 10))
