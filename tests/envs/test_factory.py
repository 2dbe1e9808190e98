import gymnasium as gym
import pytest

from rlplatform import InputError
from rlplatform.envs.config import EnvConfig
from rlplatform.envs.factory import EnvFactory


def factory(id, **settings):
    return EnvFactory.resolve(EnvConfig(id=id, **settings))


def test_arguments_wrappers_and_time_limit_apply():
    stack = {"id": "FrameStackObservation", "kwargs": {"stack_size": 2}}
    wrappers = [stack, "FlattenObservation"]
    env = factory("Pendulum", kwargs={"g": 3}, wrappers=wrappers, max_episode_steps=2).make()
    assert env.unwrapped.g == 3
    assert env.reset(seed=0)[0].shape == (6,)
    assert [env.step([0.0])[3] for _ in range(2)] == [False, True]


@pytest.mark.parametrize(
    ("id", "settings", "message"),
    [
        ("Pendulm-v1", {}, "Did you mean Pendulum-v1?"),
        ("Pendulum-v0", {}, "Did you mean Pendulum-v1?"),
        ("not an id", {}, "no environment 'not an id'"),
        ("nowhere:Arm-v0", {}, "no module 'nowhere'"),
        ("tasks/arm.py:Arm", {}, "as tasks.arm"),
        ("HalfCheetah-v3", {}, "lacks a package"),
        ("gymnasium.wrappers:ClipAction", {}, "is a wrapper. List it in env.wrappers"),
        ("gymnasium:Env", {}, "has no observation_space"),
        ("CartPole-v1", {}, r"discrete actions, Discrete\(2\)"),
        ("Pendulum-v1", {"kwargs": {"gg": 1}}, "env.kwargs: .*'gg'.*Did you mean g?"),
        ("Pendulum-v1", {"wrappers": ["ClipActions"]}, "Did you mean ClipAction?"),
        ("Pendulum-v1", {"wrappers": ["FrameStackObservation"]}, "stack_size"),
        ("Pendulum-v1", {"wrappers": ["AddRenderObservation"]}, "does not fit.*render_mode"),
        ("tests.envs.samples:Unbounded", {}, "unbounded actions"),
        ("tests.envs.samples:Talks", {}, "neither numbers nor an image"),
        ("tests.envs.samples:WrongShape", {}, r"shape \(2,\), but gave \(1,\)"),
    ],
)
def test_an_environment_that_cannot_work_is_refused(id, settings, message):
    with pytest.raises(InputError, match=message):
        factory(id, **settings).check()


def test_doubtful_environments_get_a_warning_and_sound_ones_none(caplog):
    factory("Pendulum-v1").check()
    assert not caplog.text
    factory("tests.envs.samples:IgnoresSeed").check()
    assert "cannot be repeated" in caplog.text


def test_a_users_class_comes_before_a_registered_id_of_that_name():
    assert type(factory("tests.envs.samples:Pendulum").make().unwrapped).__name__ == "Pendulum"


def test_a_wrapper_that_builds_its_own_environment_is_one():
    env = factory("tests.envs.samples:Halved", kwargs={"end": 1}).make()
    env.reset(seed=0)
    assert env.step(12.0)[1:3] == (6, True)


def test_a_list_becomes_the_tuple_that_a_wrapper_asks_for():
    reshape = {"id": "ReshapeObservation", "kwargs": {"shape": [3, 1]}}
    assert factory("Pendulum-v1", wrappers=[reshape]).check().spaces.inputs[0].shape == (3, 1)


@pytest.mark.parametrize("wrapper", ["NormalizeReward", "NormalizeObservation"])
def test_running_statistics_get_a_warning_by_name(wrapper, caplog):
    factory("Pendulum-v1", wrappers=[wrapper]).check()
    assert [wrapper in message for message in caplog.messages] == [True]


class HasASize(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs=1):
        pass


def test_an_ordinary_environment_may_have_a_parameter_num_envs():
    assert not EnvFactory.resolve(EnvConfig(id="tests.envs.test_factory:HasASize")).batched
