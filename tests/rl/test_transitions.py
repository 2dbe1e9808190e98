"""From a dataset's columns to the rows that an agent learns from."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from rlplatform import InputError
from rlplatform.data.matching import adopt, match
from rlplatform.data.outline import outline
from rlplatform.data.sources import Target
from rlplatform.envs.spaces import describe_spaces
from rlplatform.rl.policy import to_environment
from rlplatform.tdmpc import TDMPC
from tests.data import files
from tests.data.files import CAMERA, prepared
from tests.helpers import tdmpc_config

PAIR, PIXELS = spaces.Box(-1, 1, (2,)), spaces.Box(0, 255, (48, 64, 3), np.uint8)
DATA = "data/chunk-000/file-000.parquet"


def arm(observation=PAIR, action=PAIR, rate=30, repeat=1):
    if isinstance(observation, dict):
        observation = spaces.Dict(observation)
    return Target("Arm", describe_spaces(observation, action, "Arm"), False, (rate,), repeat)


@pytest.fixture
def root():
    return files.lerobot("set", camera="png")


@given(st.integers(1, 30), st.booleans(), st.booleans(), st.integers(1, 8))
def test_no_transition_is_invented_and_no_termination_is_lost(frames, final, terminated, stride):
    found = outline(frames, frames + final, terminated, stride)
    lengths = np.diff(found.steps)
    assert found.steps[0] == 0
    assert (lengths[:-1] == stride).all()
    if terminated:
        assert found.steps[-1] == frames
        assert 0 < lengths[-1] <= stride
        assert found.frames.tolist() == [*found.steps[:-1], frames + final - 1]
    else:
        assert (lengths == stride).all()
        assert found.frames.tolist() == found.steps.tolist()
        assert 0 <= frames + final - 1 - found.steps[-1] < stride


def test_a_stride_averages_actions_and_sums_rewards(root):
    settings = {"episodes": "0", "stride": 2, "reward_scale": 10, "reward_shift": -1}
    rows = prepared(root, arm({"joints": PAIR, "eye": PIXELS}, repeat=2), **settings).load()
    files.assert_aligned(rows)
    assert rows["observation/state"][:, 0].tolist() == [0, 2, 4, 4]
    np.testing.assert_allclose(rows["action"][:3, 0], [0.005, 0.025, 0.04], rtol=1e-6)
    assert rows["reward"].tolist() == [-2, -2, 9, 0]
    assert rows["terminated"].tolist() == rows["unseen"].tolist() == [False, False, True, False]


def test_the_held_out_episodes_cannot_be_mistaken_for_their_count(root, caplog):
    with caplog.at_level("INFO", "rlplatform"):
        prepared(root, holdout=0.5)
    assert "Held out: episode(s) " in caplog.text


def test_done_alone_is_not_taken_for_a_termination(root):
    files.edit_rows(root / DATA, lambda rows: [row.update({"next.reward": 0.3}) for row in rows])
    rows = prepared(root).load()
    assert (rows["terminated"].sum(), (rows["remaining"] > 0).sum()) == (0, 15)
    rows = prepared(root, terminal="next.done").load()
    assert (rows["terminated"].sum(), (rows["remaining"] > 0).sum()) == (3, 18)


def test_columns_are_sliced_joined_and_left_out(root):
    target = arm({"a": spaces.Box(-1, 1, (1,)), "b": spaces.Box(-1, 1, (3,)), "eye": PIXELS})
    mapping = {"a": "state[1:]", "b": ["observation.state", "frame_index"], "eye": None}
    found = prepared(root, target, observations=mapping, episodes="1")
    assert [each.name for each in found.spaces.inputs] == ["a", "b"]
    assert found.load()["observation/state"][2].tolist() == [-66, 66, -66, 2]


def test_given_bounds_stand_for_the_environments_and_clip(root, caplog):
    wide = spaces.Box(100, 500, (2,))
    rows = prepared(root, arm(action=wide), action_low=0, action_high=[0.04, 2]).load()
    np.testing.assert_allclose(rows["action"][:3], [[-1, -0.5], [-0.5, -0.5], [0, -0.5]], atol=1e-4)
    assert np.abs(rows["action"]).max() < 1
    assert "clipped" in caplog.text


def test_the_environments_pictures_get_the_treatment_that_the_datasets_got(root):
    channels_first = spaces.Box(0, 1, (3, 48, 64))
    framing = {"crop": {"top": [4, 10, 40, 30]}, "resize": {"eye": [20, 12]}}
    found = prepared(root, arm({"eye": channels_first}), **framing)
    policy = TDMPC.make_policy(tdmpc_config(model={"hidden": 8}), found.spaces)
    live = torch.tensor(files.picture(3).transpose(2, 0, 1) / 255)[None]
    seen = policy.prepare({"eye": live})["image0"][0].numpy()
    assert seen.shape == (3, 20, 12)
    assert np.abs(seen.astype(int) - found.load()["observation/image0"][3]).max() <= 1


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        (arm(spaces.Box(-1, 1, (3,))), {}, r"state is \[2\], and observation is \[3\]"),
        (arm({"a": PAIR, "b": PAIR}), {}, r"clearly stands for a \[2\].*dataset.observations.a="),
        (arm(spaces.Box(0, 255, (24, 32, 3), np.uint8)), {}, r"\[48, 64, 3\].*\[24, 32, 3\]"),
        (arm(action=spaces.Box(-1, 1, (3,))), {}, "have 2 value.*Arm have 3"),
        (arm(action=spaces.Box(-0.1, 0.1, (2,))), {}, r"span \[0, 0.5\] to .* Arm \[-0.1, -0.1\]"),
        (arm(), {"action": ["frame_index", "index"]}, "discrete"),
        (arm(rate=10), {}, "has 30 decisions a second.*Arm has 10. Set dataset.stride=3"),
        (arm(repeat=2), {}, "action_repeat=2, Arm has 15. Set dataset.stride=2"),
        (arm(rate=60), {}, "Set env.action_repeat=2"),
        (arm(PIXELS), {"crop": {CAMERA: [20, 0, 40, 40]}}, "reaches outside"),
    ],
)
def test_a_dataset_that_does_not_fit_is_refused_with_both_sides(root, target, settings, message):
    with pytest.raises(InputError, match=rf"{message}[\s\S]*The dataset has .*\nArm has"):
        prepared(root, target, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"observations": {"observaton": "action"}}, "Did you mean observation?"),
        ({"observations": {"observation": "observation.stat"}}, "Did you mean observation.state?"),
        ({"observations": {"observation": "state[1:5]"}}, "has 2 value"),
        ({"observations": {"observation": "top[0:2]"}}, "slices or joins a camera"),
        ({"reward": "action"}, "one number a frame"),
        ({"resize": {"wrist": 16}}, "dataset.resize names 'wrist'"),
        ({"action_low": [0, 0, 0], "action_high": [1, 1]}, "1 or 2 numbers"),
        ({"action_low": 1, "action_high": 0}, "every low below its high"),
        ({"exclude": "0-9"}, "leave nothing"),
    ],
)
def test_a_wrong_setting_is_named(root, settings, message):
    with pytest.raises(InputError, match=message):
        prepared(root, arm(), **settings)


def test_another_resolution_fits_once_both_are_resized(root):
    found = prepared(
        root, arm(spaces.Box(0, 255, (96, 128, 3), np.uint8)), resize={"top": [12, 16]}
    )
    assert found.load()["observation/image0"].shape[1:] == (3, 12, 16)


def test_a_dataset_with_no_reward_is_refused():
    with pytest.raises(InputError, match=r"no reward.*dataset.reward=success\. .*preset imitation"):
        prepared(files.d4rl("set.h5", rewards=None, timeouts=[4]))


def test_an_override_may_name_a_camera_that_has_dots():
    overrides = {f"dataset.crop.{CAMERA}": [0, 0, 8, 8], "dataset.observations.a.b": "c"}
    dataset = tdmpc_config(**overrides).dataset
    assert (dataset.crop, dataset.observations) == ({CAMERA: (0, 0, 8, 8)}, {"a.b": ["c"]})


def test_names_decide_before_sizes_and_alone_among_cameras():
    def paired(wanted, offered):
        one, other = (
            arm(dict.fromkeys(k, v) if k else v).spaces.inputs for k, v in (wanted, offered)
        )
        return {name: each.name for name, each in match(one, other).items()}

    assert paired((["front", "side"], PIXELS), (["a.front", "a.wrist"], PIXELS)) == {
        "front": "a.front"
    }
    assert paired((["side"], PIXELS), (["a.wrist"], PIXELS)) == {"side": "a.wrist"}
    keys = ["observation.observation", "observation.state"]
    assert paired((["observation"], PAIR), (keys, PAIR)) == {"observation": keys[0]}
    assert paired(([], PAIR), ([keys[1], "observation.goal"], PAIR)) == {"observation": keys[1]}


def test_a_camera_has_one_short_name_on_both_sides(root):
    target = arm({"pixels": spaces.Dict({"top": PIXELS})})
    assert prepared(root, target, resize={"top": 8}).spaces.inputs[0].size == (8, 8)


def test_a_model_with_part_of_the_range_learns_the_actions_that_it_would_send(root):
    stored, env = prepared(root).spaces, arm({"state": PAIR, "top": PIXELS}).spaces
    kept = adopt(stored, env, "Arm", (30,), 1)
    assert kept.action_high == pytest.approx((0.06, 0.5))
    target = Target("Arm", kept, True, (30,), 1, env)
    rows = prepared(root, target, action_low=-1, action_high=1).load()
    sent = to_environment(torch.tensor(rows["action"][:3]), kept)
    np.testing.assert_allclose(sent, [[0, 0.5], [0.01, 0.5], [0.02, 0.5]], atol=1e-5)


def test_a_model_keeps_its_pace_and_given_bounds_stand_for_any_environments(root):
    stored = prepared(root, action_low=-1, action_high=1, stride=2).spaces
    env = arm({"state": PAIR, "top": PIXELS}, spaces.Box(0, 9, (2,))).spaces
    assert adopt(stored, env, "Arm", (15,), 1).action_high == (9, 9)
    with pytest.raises(InputError, match=r"Set env\.action_repeat=2"):
        adopt(stored, env, "Arm", (30,), 1)
