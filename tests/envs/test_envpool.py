"""EnvPool's tasks, in the real library."""

import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch

import rlplatform
from rlplatform import InputError
from rlplatform.envs.config import EnvConfig
from rlplatform.envs.factory import EnvFactory
from tests.helpers import TINY

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(not find_spec("envpool"), reason="the extra `envpool` is not installed"),
]


def factory(task, **settings):
    return EnvFactory.resolve(EnvConfig(id=f"envpool:{task}", **settings))


def play(batch, seed, actions):
    return batch.reset(seed), [batch.step(each) for each in actions]


def test_a_batch_gives_what_pools_of_one_give_and_a_seed_repeats_it(caplog):
    made = factory("CartpoleSwingup-v1", max_episode_steps=3)
    batch = made.make_batch(3, made.check().spaces)
    assert not caplog.text and made.batched and not made.success_at_end
    actions = torch.rand(8, 3, 1, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    play(batch, 99, actions[:3])
    first, played = play(batch, 5, actions)
    assert [steps.truncated[0] for steps in played] == [False, False, True, False] * 2
    assert [steps.only_reset[0] for steps in played] == [False, False, False, True] * 2

    import envpool

    for index in range(3):
        twin = envpool.make_gymnasium("CartpoleSwingup-v1", seed=5 + index)
        assert (twin.reset()[0]["position"][0] == first["position"][index]).all()
        for action, steps in zip(actions.numpy(), played, strict=True):
            if steps.only_reset[index]:
                observation, reward = twin.reset()[0], [0]
            else:
                observation, reward, *_ = twin.step(action[index][None])
            assert (observation["position"][0] == steps.observations["position"][index]).all()
            assert (reward[0], False) == (steps.reward[index], steps.terminated[index])


def test_a_run_that_stops_within_episodes_resumes_exactly(capsys):
    settings = {"env.id": "envpool:Pendulum-v1", "env.max_episode_steps": 25, "envs_per_worker": 2}
    settings |= {"round_length": 10, "warmup_steps": 20, "utd": 0.2, "eval_episodes": 0}
    settings |= {"env.kwargs": {}}
    whole = rlplatform.run(TINY, name="whole", steps=70, **settings)
    rlplatform.run(TINY, steps=40, **settings)
    resumed = rlplatform.run(TINY, steps=70, **settings)
    assert resumed.resumed_from and "could not be restored" not in capsys.readouterr().err
    policies = [rlplatform.load(each).state_dict() for each in (whole, resumed)]
    torch.testing.assert_close(*policies, rtol=0, atol=0)


def test_a_task_is_described_by_one_environments_spaces():
    made = factory("WalkerWalk-v1")
    spaces = made.check().spaces
    shapes = {each.name: each.shape for each in spaces.inputs}
    assert shapes == {"height": (), "orientations": (14,), "velocity": (9,)}
    assert (spaces.action_shape, made.time_limit) == ((6,), 1000)
    assert np.isinf(spaces.limits["velocity"]).all()


def test_its_metaworld_shows_a_new_goal_in_each_episode():
    made = factory("MetaWorld/Reach-v3", max_episode_steps=1)
    _, played = play(made.make_batch(1, made.check().spaces), 0, torch.zeros(6, 1, 4))
    goals = {tuple(steps.observations["observation"][0, -3:]) for steps in played[::2]}
    assert made.success_at_end and len(goals) == 3
    assert [steps.success for steps in played[:2]] == [[False], [None]]


def test_a_vector_wrapper_fits_it():
    made = factory("CartpoleSwingup-v1", wrappers=["FlattenObservation"])
    assert made.make_batch(2, made.check().spaces).reset(0)["observation"].shape == (2, 5)


@pytest.mark.parametrize(
    ("task", "kwargs", "message"),
    [
        ("WalkerWalk-v0", {}, "Did you mean WalkerWalk-v1"),
        ("WalkerWalk-v1", {"frameskip": 2}, "It takes: .*frame_skip"),
        ("WalkerWalk-v1", {"seed": 2}, r"env\.kwargs\.seed: leave it out"),
        ("WalkerWalk-v1", {"num_envs": 2}, "envs_per_worker"),
    ],
)
def test_a_mistake_is_refused(task, kwargs, message):
    with pytest.raises(InputError, match=message):
        factory(task, kwargs=kwargs)


DRAW = """
from tests.envs.test_envpool import factory

made = factory("CartpoleSwingup-v1")
batch = made.make_batch(2, made.check().spaces, render=True)
try:
    for seed in range(2):
        batch.reset(seed)
        print(batch.render().shape, batch.render().std() > 5)
except Exception as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("start", "expected"),
    [("", "(480, 480, 3) True\n" * 2), ("import envpool", "imported before OpenGL")],
    ids=["draws", "imported first"],
)
def test_drawing_never_ends_the_process(start, expected):
    done = subprocess.run([sys.executable, "-c", start + DRAW], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    if "EGL" in done.stdout:
        pytest.skip("EGL is not installed")
    assert expected in done.stdout
