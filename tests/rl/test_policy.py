import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlplatform import InputError
from rlplatform.envs.spaces import describe_spaces
from rlplatform.tdmpc import TDMPC
from tests.helpers import tdmpc_config

ACTIONS = spaces.Box(np.float32([[-1, 0], [5, 2]]), np.float32([[3, 0.1], [6, 2]]))
PICTURE = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)


def policy(observation_space, repeat=1, **model):
    config = tdmpc_config(
        model={"latent": 4, "hidden": 8, **model},
        planner={"samples": 8, "policy_samples": 2, "elites": 2, "iterations": 1},
        env={"action_repeat": repeat},
    )
    return TDMPC.make_policy(config, describe_spaces(observation_space, ACTIONS, "Test-v0"))


def test_actions_span_exactly_the_bounds():
    scale = policy(spaces.Box(-1, 1, (3,))).to_environment
    lowest, middle, highest = scale(torch.tensor([-1.0, 0, 1])[:, None].expand(3, 4)).numpy()
    assert (lowest == ACTIONS.low).all() and (highest == ACTIONS.high).all()
    np.testing.assert_allclose(middle, (ACTIONS.low + ACTIONS.high) / 2)


@pytest.mark.parametrize(
    ("space", "picture"),
    [
        (spaces.Box(0, 255, (12, 16, 3), np.uint8), PICTURE),
        (spaces.Box(0, 255, (3, 12, 16), np.uint8), PICTURE.transpose(2, 0, 1)),
        (spaces.Box(0, 255, (3, 12, 16, 1), np.uint8), PICTURE.transpose(2, 0, 1)[..., None]),
        (spaces.Box(0, 1, (12, 16, 3)), PICTURE / 255),
        (spaces.Box(-1, 1, (12, 16, 3)), PICTURE / 127.5 - 1),
    ],
)
def test_any_layout_or_scale_gives_the_same_image(space, picture):
    seen = policy(space).prepare(picture[None])
    assert (seen["image0"][0].numpy() == PICTURE.transpose(2, 0, 1)).all()


def test_large_images_shrink_and_small_ones_do_not_grow():
    cameras = {"a": (400, 600, 3), "b": (10, 10)}
    space = spaces.Dict({k: spaces.Box(0, 255, shape, np.uint8) for k, shape in cameras.items()})
    agent = policy(space, image_size=48)
    seen = agent.prepare(agent.example_inputs()[0])
    assert [x.shape for x in seen.values()] == [(2, 3, 32, 48), (2, 1, 10, 10)]


def test_nested_observations_of_every_kind_give_valid_actions():
    arm = spaces.Tuple([spaces.Box(-1, 1, (2, 2), np.float64), spaces.Discrete(3, start=1)])
    camera = spaces.Box(0, 255, (16, 16, 3), np.uint8)
    space = spaces.Dict({"arm": arm, "on": spaces.MultiBinary(2), "camera": camera}, seed=0)
    agent = policy(space, frames=2)
    assert all(ACTIONS.contains(agent.act(space.sample())) for _ in range(3))
    flat = {"arm/0": np.ones((1, 2, 2)), "arm/1": [3], "on": [[0, 1]], "camera": [camera.sample()]}
    assert agent.prepare(flat)["state"].tolist() == [[1, 1, 1, 1, 0, 0, 1, 0, 1]]


def test_act_holds_each_decision_for_the_action_repeat():
    agent = policy(spaces.Box(-1, 1, (3,)), repeat=2)
    first, second, third = (agent.act(np.zeros(3)) for _ in range(3))
    assert (first == second).all() and (second != third).any()
    agent.reset()
    assert (agent.act(np.zeros(3)) != third).any()


def test_a_wrong_observation_is_explained():
    for value in (0, 1.5, 4):
        with pytest.raises(InputError, match="a whole number from 1 to 3"):
            policy(spaces.Discrete(3, start=1)).act(value)
    with pytest.raises(InputError, match=r"shape \[3\].*`act` takes one"):
        policy(spaces.Box(-1, 1, (3,)))(torch.zeros(3))
    with pytest.raises(InputError, match="would be black"):
        policy(spaces.Box(0, 255, (12, 16, 3), np.uint8)).act(PICTURE / 255)
    with pytest.raises(InputError, match="would be white"):
        policy(spaces.Box(0, 1, (12, 16, 3))).act(PICTURE)
    with pytest.raises(InputError, match="has no 'goal'"):
        policy(spaces.Dict(goal=spaces.Box(-1, 1, (3,)))).act({"gaol": np.zeros(3)})


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("key", ["arm", "depth"])
def test_an_observation_that_is_not_finite_is_refused_and_changes_nothing(key, bad):
    space = spaces.Dict({"arm": spaces.Box(-1, 1, (3,)), "depth": spaces.Box(0, 1, (8, 8, 1))})
    agent, seen = policy(space), space.sample()
    agent.act(seen)
    before, broken = agent._state.clone(), seen[key].copy()
    broken.flat[1] = bad
    with pytest.raises(InputError, match=f"NaN or infinity in {key}"):
        agent.act(seen | {key: broken})
    assert agent._state.equal(before) and ACTIONS.contains(agent.act(seen))


@pytest.mark.parametrize("network", ["encoder", "dynamics", "reward", "q"])
def test_a_diverged_model_gives_an_error_and_not_a_random_action(network):
    agent = policy(spaces.Box(-1, 1, (3,)))
    next(getattr(agent.model, network).parameters()).data.fill_(torch.nan)
    with pytest.raises(RuntimeError, match="diverged"):
        agent.act(np.zeros(3))
