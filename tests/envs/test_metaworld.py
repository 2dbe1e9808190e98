"""Meta-World, from its own package. `make test-metaworld` runs these."""

import os
from importlib.util import find_spec

import numpy as np
import pytest

import rlplatform
from rlplatform import InputError
from rlplatform.envs.config import EnvConfig
from rlplatform.envs.factory import EnvFactory
from tests.helpers import TINY, rows

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(not find_spec("metaworld"), reason="the extra `metaworld` is not installed"),
]


def factory(id, **settings):
    return EnvFactory.resolve(EnvConfig(id=id, **settings))


def play(env, seed):
    actions = np.random.default_rng(0).uniform(-1, 1, (5, 4)).astype(np.float32)
    return np.array([env.reset(seed=seed)[0], *(env.step(action)[0] for action in actions)])


@pytest.mark.parametrize(
    ("id", "kwargs"),
    [
        ("metaworld:reach-v3", {}),
        ("metaworld:drawer-open-v3", {}),
        ("metaworld:Meta-World/MT1", {"env_name": "reach-v3"}),
    ],
)
def test_the_seed_alone_decides_an_episode_and_its_goal(id, kwargs):
    used, fresh = (factory(id, kwargs=kwargs).make() for _ in range(2))
    other, episode = play(used, 2), play(used, 1)
    np.testing.assert_array_equal(episode, play(fresh, 1))
    goal = episode[0, -3:]
    assert goal.any() and (episode[:, -3:] == goal).all() and (other[0, -3:] != goal).any()


@pytest.mark.filterwarnings("ignore:Constant")
def test_the_packages_expert_succeeds_at_the_last_step(caplog):
    from metaworld.policies import SawyerReachV3Policy

    made = factory("metaworld:reach-v3", max_episode_steps=510)  # past the package's own limit
    assert made.check().rates[0] == 80
    assert not [record for record in caplog.records if record.name.startswith("rlplatform")]
    assert made.success_at_end and factory("metaworld:reach-v3").time_limit == 500
    env, expert, endings = made.make(), SawyerReachV3Policy(), []
    observation, _ = env.reset(seed=0)
    for _ in range(510):
        observation, _, terminated, truncated, info = env.step(expert.get_action(observation))
        endings.append(terminated or truncated)
    assert (endings.index(True), info["success"]) == (509, 1)


def test_a_resumed_run_equals_an_uninterrupted_one():
    settings = {"env.id": "metaworld:reach-v3", "env.max_episode_steps": 10, "warmup_steps": 10}
    settings |= {"steps": 40, "eval_every": 20, "eval_episodes": 1, "eval_video": False}
    settings |= {"env.kwargs": {}}
    whole = rlplatform.run(TINY, name="whole", **settings)
    rlplatform.run(TINY, **settings | {"steps": 20})
    assert rows(rlplatform.run(TINY, **settings)) == rows(whole)
    assert "eval/success" in rows(whole)[-1]


def test_it_draws_the_right_way_up():
    made = factory("metaworld:reach-v3", camera=[32, 48])
    if os.environ.get("MUJOCO_GL") == "disable":
        pytest.skip("neither EGL nor OSMesa is installed")
    picture = (env := made.make()).reset(seed=0)[0]["pixels"]
    env.close()
    assert picture.shape == (32, 48, 3)
    assert picture[0].std() < 5 < picture[-1].std()  # The sky is plain.


@pytest.mark.parametrize(
    ("id", "message"),
    [
        ("metaworld:Meta-World/MT10", r"env\.tasks=\[metaworld:reach-v3,.*:window-close-v3\]"),
        ("metaworld:Meta-World/ML10-train", r"env\.tasks=\["),
        ("metaworld:reach-v2", "Did you mean reach-v3"),
    ],
)
def test_what_is_not_one_task_is_refused_with_what_to_write(id, message):
    with pytest.raises(InputError, match=message):
        factory(id)
