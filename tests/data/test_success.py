"""`dataset.reward=success`, for an agent and for the classifier."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlplatform import InputError
from rlplatform.data.outline import outline
from tests.algorithms.classifier import samples
from tests.algorithms.classifier.test_examples import read
from tests.data import files
from tests.data.files import prepared
from tests.helpers import tdmpc_config


def unrewarded(**columns):
    """Two episodes of five frames, which both ran out of time."""
    return files.d4rl("set.h5", rewards=None, timeouts=[4, 9], **columns)


def flag_frames(name, flagged):
    def add(rows):
        for row in rows:
            row[name] = row["frame_index"] in flagged

    files.edit_rows(samples.dataset(episodes=3) / samples.DATA, add)


@pytest.mark.parametrize("word", ["success", "Success"])
def test_the_last_action_of_every_episode_is_rewarded_and_terminates(word, caplog):
    with caplog.at_level("INFO", "rlplatform"):
        rows = prepared(unrewarded(), reward=word).load()
    assert rows["reward"].tolist() == [0, 0, 0, 0, 1, 0] * 2
    assert (rows["terminated"] == rows["reward"]).all() and (rows["unseen"] == rows["reward"]).all()
    assert "taken to end in success" in caplog.text and "classifier" not in caplog.text


def test_an_episode_is_cut_at_the_first_of_several_successful_frames():
    root = files.lerobot("set", camera="png")
    rows = prepared(root, episodes="1", reward="success", success_frames=3).load()
    files.assert_aligned(rows)
    assert rows["reward"].tolist() == [0, 0, 0, 0, 1, 0]  # of seven frames
    assert rows["terminated"][4] and not rows["unseen"].any()


def test_other_settings_of_the_same_data_do_not_share_cached_rewards():
    root, units = unrewarded(), {"reward_scale": 10, "reward_shift": -1}
    for settings, expected in [
        ({"stride": 2}, [0, 0, 1, 0]),
        ({"stride": 2, "success_frames": 2}, [0, 1, 0]),
        ({"stride": 2, **units}, [-2, -2, 9, 0]),
    ]:
        assert (
            prepared(root, reward="success", **settings).load()["reward"].tolist() == expected * 2
        )


@given(st.integers(1, 40), st.integers(1, 8), st.integers(-2, 2))
def test_a_stride_changes_no_return(frames, stride, shift):
    rewards = outline(frames, frames, True, stride).succeeding(3, shift).rewards
    assert rewards.sum() == 3 + shift * frames
    assert (rewards[:-1] == shift * stride).all()


@pytest.mark.parametrize("name", ["success", "infos/success"])
def test_a_column_of_that_name_still_gives_the_rewards_unless_frames_are_given(name):
    root = unrewarded(**{name: [1, 2]})
    rows = prepared(root, reward="success").load()
    assert rows["reward"].tolist() == [0, 1, 1, 0, 0] + [0] * 5
    assert not rows["terminated"].any()
    rows = prepared(root, reward="success", success_frames=1).load()
    assert rows["reward"].tolist() == [0, 0, 0, 0, 1, 0] * 2


def test_a_column_that_never_shows_a_success_says_how_to_overrule_it(caplog):
    prepared(unrewarded(success=[]), reward="success")
    assert "dataset.success_frames=1" in caplog.text
    flag_frames("next.success", ())
    with pytest.raises(InputError, match=r"one class.*dataset.success_frames=1"):
        read(reward="success")


def test_what_contradicts_it_is_refused():
    root = unrewarded()
    with pytest.raises(InputError, match=r"nothing comes before them in episodes 0-1.*lower"):
        prepared(root, reward="success", success_frames=5)
    with pytest.raises(InputError, match=r"Leave dataset.terminal out"):
        prepared(root, reward="success", terminal="terminals")
    with pytest.raises(InputError, match=r"needs dataset.reward=success"):
        tdmpc_config(**{"dataset.success_frames": 2})


@pytest.mark.parametrize(
    ("settings", "failures", "successes"),
    [
        ({}, range(8), [10]),
        ({"unlabelled_share": 0}, range(10), [10]),
        ({"unlabelled_share": 0.99}, [0], [10]),
        ({"success_frames": 3, "unlabelled_share": 0.5}, range(4), [8, 9, 10]),
        ({"success_frames": 3, "stride": 2}, [0, 2, 4], [8, 10]),
    ],
)
def test_the_classifier_leaves_out_the_frames_before_the_last(settings, failures, successes):
    samples.dataset(episodes=3, label=lambda frame: 0)
    examples = read(reward="success", **settings)
    assert examples.frame.tolist() == [*failures, *successes] * 3
    assert (examples.label == np.isin(examples.frame, successes)).all()
    assert examples.classes[examples.success] == "1"


def test_the_classifier_too_reads_a_column_of_that_name():
    flag_frames("next.success", (5, 6))
    examples = read(reward="success")
    assert examples.frame[examples.label == 1].tolist() == [5, 6] * 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward": "next.reward"}, "as dataset.label"),
        ({"reward": "success", "label": "next.done"}, "Leave those out"),
        ({"reward": "success", "label_shift": 1}, "Leave those out"),
        ({"success_frames": 2}, "needs dataset.reward=success"),
    ],
)
def test_the_classifier_takes_its_labels_from_one_place(settings, message):
    with pytest.raises(InputError, match=message):
        read(**settings)
