"""Labels, splits, sampling and scores."""

import codecs
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image

from rlplatform import InputError
from rlplatform.algorithms.classifier import experiment
from rlplatform.algorithms.classifier.config import LabelledConfig
from rlplatform.algorithms.classifier.examples import Examples, open_examples
from rlplatform.algorithms.classifier.plots import worst_first
from rlplatform.algorithms.classifier.sampling import (
    BalancedSampler,
    boundary_frames,
    split_by_episode,
)
from rlplatform.algorithms.classifier.scores import choose_threshold, measure
from rlplatform.data.pictures import read_picture
from rlplatform.data.sheets import whole_number
from rlplatform.experiment.request import resolve
from tests.algorithms.classifier.samples import dataset, folders


def read(**settings):
    config = resolve("classifier", {"dataset": {"path": "set", **settings}}).config
    with open_examples(config) as (examples, _):
        return examples


def examples_of(*episodes):
    label = np.concatenate(episodes)
    episode = np.concatenate([[index] * len(each) for index, each in enumerate(episodes)])
    return Examples("", (), (), ("0", "1"), 1, label, episode, np.zeros(len(label), int))


@pytest.mark.parametrize(
    "data",
    [
        b"episode,frame\n0,9\n1,\n2,0\n",
        b"0,9\n1,-\n2,0",
        codecs.BOM_UTF8 + b"Cube, week 3;;\r\n;;\r\nNote;Episode #;First "
        b"Success\r\n;0;9,0\r\ndropped;1;n/a\r\n;;\r\n;2;0\r\n",
        "sep=\t\nEpisodeIndex\tsuccess_frame\nepisode_000000\t9.0\n1\n2\t0\n".encode("utf-16"),
        '"episode", "frame", "née"\r0, 9, "a, b"\r1, never\r2,0\r2,0'.encode("cp1252"),
    ],
)
def test_a_sheet_of_first_successes_reads_however_it_was_saved(data, caplog):
    dataset(episodes=4)
    Path("a.csv").write_bytes(data)
    assert read(labels="a.csv").label.tolist() == [0] * 9 + [1] * 2 + [0] * 11 + [1] * 11
    assert "does not list episode 3" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("episode,frame\n0,11", "line 2, has frame 11, and episode 0 has the frames 0 to 10"),
        ("episode,frame\n\n0,1.5", "line 3, has the frame '1.5'"),
        ("episode,frame\n0,1,5", "more cells than the header"),
        ("episode,frame\nfirst,1", "has the episode 'first'"),
        ("episode,frame\n#REF!,1", "has the episode '#REF!'"),
        ("episode,frame\n0,1\n0,2", "a second, different frame"),
        ("episode,frame\n77,1", "lists none of episodes 0-9"),
        ("episode,frame,success frame\n0,11,1", "either could be frame"),
        ("episode,seconds\n0,1", "no header with the columns"),
        ('episode,frame,note\n0,1,"oh\n1,2,', "never closes it"),
        ("#,Episode,Frame\n" + "".join(f"#{e},{e + 1},2\n" for e in range(10)), "episodes from 1"),
        ("PK\3\4", "is a workbook"),
    ],
)
def test_a_mistake_in_a_sheet_is_named(text, message):
    dataset()
    Path("a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read(labels="a.csv")


@given(st.integers(0, 10**9), st.sampled_from(["{}", "{}.0", "{},00", "{:,}", "{:.12E}"]))
def test_a_whole_number_is_read_right_or_not_at_all(number, form):
    ambiguous = form == "{:,}" and number % 1000 == 0 and 0 < number < 10**6
    assert whole_number(form.format(number)) == (None if ambiguous else number)


def test_a_threshold_a_shift_and_a_stride_apply_within_episodes():
    dataset(episodes=2, label=lambda frame: frame / 10)
    assert read(label_threshold=0.85, label_shift=1).label.tolist() == ([0] * 10 + [1]) * 2
    examples = read(label_threshold=0.95, stride=4)
    assert (examples.frame.tolist(), examples.label.tolist()) == ([2, 6, 10] * 2, [0, 0, 1] * 2)


def test_pictures_are_upright_and_rgb_however_they_were_saved():
    upright = np.zeros((8, 16, 3), np.uint8)
    upright[:, :8] = 255
    (tags := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save("turned.jpg", exif=tags, quality=100)
    Image.fromarray(upright[..., 0]).save("grey.png")
    Image.fromarray(upright[..., 0].astype(np.uint16) * 257).save("deep.png")
    Image.fromarray(np.dstack([0 * upright, 255 - upright[..., 0]])).save("clear.png")
    Image.fromarray(upright).convert("CMYK").save("print.jpg", quality=100)
    Image.fromarray(upright).convert("P").save("palette.png")
    for path in Path().glob("*g"):
        assert np.abs(read_picture(path).astype(int) - upright).max() < 8, path


def test_subfolders_and_copies_stay_on_one_side_of_the_split():
    root = folders(count=3)
    for name in ("success", "trying"):
        (root / name / "monday").mkdir()
        (root / name / "2.png").rename(root / name / "monday/2.png")
    (root / "success/copy.png").write_bytes((root / "success/0.png").read_bytes())
    examples = read()
    groups = dict(zip(examples.files, examples.episode, strict=True))
    assert groups["success/monday/2.png"] == groups["trying/monday/2.png"]
    assert groups["success/copy.png"] == groups["success/0.png"]
    assert len(set(groups.values())) == 5


@given(st.lists(st.booleans(), min_size=8, max_size=20), st.integers(0, 99))
def test_a_split_takes_whole_episodes_and_every_part_has_every_class(succeeds, seed):
    assume(sum(succeeds) >= 3)
    examples = examples_of(*([0, 0, int(each)] for each in succeeds))
    parts = vars(split_by_episode(examples, LabelledConfig(), seed)).values()
    assert sorted(np.concatenate(list(parts))) == list(range(3 * len(succeeds)))
    assert sum(len(set(examples.episode[part])) for part in parts) == len(succeeds)
    assert all(set(examples.label[part]) == {0, 1} for part in parts)


def test_batches_are_balanced_and_a_shift_says_nothing_of_the_label():
    examples = examples_of(*[[0] * 48 + [1] * 2] * 4)
    boundary, train = boundary_frames(examples), np.arange(150)
    assert (boundary % 50).tolist() == [46, 47, 48, 49] * 4
    chosen, view = BalancedSampler(examples.label, train, boundary, 3, 0).draw(0, 20_000)
    label = examples.label[chosen]
    assert (chosen.max(), set(chosen[view > 0]) <= set(boundary)) == (149, True)
    assert label.mean() == pytest.approx(0.5, abs=0.02)
    assert label[view > 0].mean() == pytest.approx(0.5, abs=0.03)


@given(st.lists(st.tuples(st.integers(-9, 9), st.booleans()), min_size=2), st.floats(0, 0.5))
def test_the_threshold_has_the_most_recall_that_the_rate_allows(pairs, rate):
    score, positive = map(np.array, zip(*pairs, strict=True))
    assume(0 < positive.sum() < len(pairs))
    allowed = [
        t for t in np.arange(-9.5, 10) if (score[~positive] > t).sum() <= rate * (~positive).sum()
    ]
    best = max(((score[positive] > t).sum(), -(score[~positive] > t).sum()) for t in allowed)
    flagged = score > choose_threshold(score, positive, rate)
    assert (flagged[positive].sum(), -flagged[~positive].sum()) == best


def test_always_answering_no_scores_98_percent_and_nothing_else():
    examples = examples_of([0] * 49 + [1])
    found = measure(torch.tensor([[1.0, 0]] * 50), examples, np.arange(50), 0)
    assert found["accuracy"] == found["majority_accuracy"] == 0.98
    assert (found["balanced_accuracy"], found["auroc"], found["average_precision"]) == (
        0.5,
        0.5,
        0.02,
    )


def test_only_triggers_before_the_first_success_are_early_and_mistakes_come_first():
    examples, flagged = examples_of([0, 0, 1, 0], [0, 0, 0], [0, 1]), [0, 3, 1, 1, 1, 0, 1, 0, 1]
    logits = torch.tensor([[0.5, x] for x in flagged])
    found = measure(logits, examples, np.arange(9), 0)
    assert (found["early_triggers"], found["early_trigger_episodes"]) == (1, pytest.approx(2 / 3))
    assert worst_first(logits, examples.label, 1 * (np.array(flagged) > 0))[:4].tolist() == [
        1,
        3,
        4,
        6,
    ]


def test_latency_leaves_out_the_warm_up_and_waits_for_the_device(monkeypatch):
    clock = [0.0]
    durations = iter([9.0] * experiment.WARM_UP_CALLS + [0.001] * experiment.TIMED_CALLS)
    monkeypatch.setattr(experiment.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(
        torch.cpu, "synchronize", lambda: clock.__setitem__(0, clock[0] + next(durations))
    )
    found = experiment.measure_latency(lambda: None, torch.device("cpu"))
    assert found == pytest.approx({"mean": 1, "median": 1, "std": 0, "p95": 1}, abs=1e-6)


@pytest.mark.parametrize(
    "classes", [("lifted", "not_lifted"), ("1_success", "2_failure"), ("1", "0"), ("yes", "no")]
)
def test_the_success_is_known_by_a_plain_name_or_not_guessed(classes):
    folders(classes=classes, count=1)
    assert read().classes[read().success] == classes[0]
    folders("unclear", ("inserted", "missed"), 1)
    with pytest.raises(InputError, match="Which of inserted, missed"):
        read(path="unclear")
    assert read(path="unclear", success="inserted").success == 0
