"""A user's own CSV, features and videos."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import rlplatform
from rlplatform import InputError
from rlplatform.algorithms.diffusion.planner import PictureEncoder
from tests.algorithms.classifier.samples import backbone
from tests.algorithms.diffusion.samples import data, own, own_videos, picture, sheet, train, write

CLEAN = sheet(6)
HEADER, *ROWS = CLEAN.splitlines()


def times(form):
    return re.sub(r"(\d+)\.(\d)", lambda m: form.format(int(m[1]), m[2]), CLEAN)


def merged():
    rows = [",," + row.split(",", 2)[2] if i % 4 else row for i, row in enumerate(ROWS)]
    return "\n".join([HEADER, *rows])


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
        "Kitchen, take 2,,,,\n,,,,\n" + CLEAN.replace("\nclip3", "\n,,,,\n\nclip3"),
        CLEAN.upper(),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(HEADER, "Video ID,Task name,Action,Start (s),End time [mm:ss]"),
        "\n".join([HEADER, *sorted(ROWS, key=lambda row: row.split(",")[2])]),
        "\n".join([HEADER, *ROWS, ROWS[3]]),
        re.sub(r"(clip\d)", r"C:\\videos\\\1.MP4", CLEAN),
        CLEAN.replace(",pour,", ", Pour.\u00a0,", 1),
        times("0:{:02d}.{}"),
        times('"00:00:{:02d},{}"'),
        times("{}.{} s"),
        merged(),
        CLEAN.replace("clip1,Toast", "clip1,", 1),
        re.sub(r"(?m)^(\w+,\w+),", r"\1,1,", CLEAN).replace("task,1,step", "Task,Step #,Step"),
    ],
    ids=range(15),
)
def test_a_sheet_as_people_save_it_reads_like_a_clean_one(saved):
    clean = data(root := own(count=6))
    write(root / "steps.csv", saved)
    found = data(root)
    assert found.fingerprint == clean.fingerprint
    assert [name.lower().strip(".") for name in found.steps] == clean.steps == sorted(clean.steps)


def test_minutes_that_a_spreadsheet_took_for_hours_are_told_by_the_videos_length():
    root, rows = Path("own"), "video,task,step,start,end\n007,t,a,{},{}\n8,t,b,1,2"
    write(root / "steps.csv", rows.format("01:23:00", "1:30:00 AM").replace("007", "7"))
    np.save(root / "8.npy", np.ones((5, 2)))
    for length, expected in ((100, [83, 90]), (6000, [4980, 5400])):
        np.save(root / "007.npy", np.ones((length, 2)))
        found = data(root, **{"dataset.test": 0, "dataset.validation": 0})
        assert found.windows.spans[0, 0].tolist() == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.4,2.6", "0.4,soon", "line 2, has the time 'soon'"),
        ("0.4,2.6", "-1,2.6", "line 2, has the time '-1'"),
        ("0.4,2.6", "3,2.6", "line 2, ends at 2.6, before it starts at 3"),
        ("0.4,2.6", "0.4,", "line 2, has no end"),
        ("0.4,2.6", "12,78", "clip0.npy is 16 s long.*not frames"),
        ("0.4,2.6", "0,4,2,6", "line 2, has more cells"),
        ("clip0,Tea", "clip0,Toast", "lines 2 and 3, give the video 'clip0' two tasks"),
        ("clip0", "clp0", "1 video.* such as 'clp0'. Did you mean clip0"),
        ("clip0", "../../x", "not under"),
        (
            "start",
            "begun",
            "no header with the columns video, task, step, start and end. It lacks start",
        ),
        (CLEAN, HEADER, "a header and no steps"),
        (CLEAN, f"{HEADER}\n{ROWS[0]}", "none is left to train on"),
    ],
    ids=range(12),
)
def test_a_mistake_is_refused_with_its_place(old, new, message):
    write(own(count=6) / "steps.csv", CLEAN.replace(old, new, 1))
    with pytest.raises(InputError, match=message):
        data("own")


@pytest.mark.learning
def test_videos_go_through_embed_run_and_predict(call, monkeypatch):
    own_videos()
    model = {"model.backbone": backbone(), "model.image_size": 32}
    words = [f"{key}={value}" for key, value in model.items()]
    assert call("run", "diffusion", "dataset.path=own", *words, "--dry-run")[0] == 0
    status, out, _ = call("data", "embed", "own", *words, "--json")
    assert (status, json.loads(out)["videos"], json.loads(out)["seconds"]) == (0, 8, 128)
    with monkeypatch.context() as patch:
        patch.setattr(PictureEncoder, "forward", None)
        settings = {"dataset.path": "own/steps.csv", "steps": 200, "eval_every": 200}
        result = train(**model | settings | {"classifier_lr": 0.01, "lr": 0.01})
    assert result.metrics["test/success_rate"] == 100 and not result.caveats

    for folder in ("backbone", "own"):
        shutil.rmtree(folder)
    status, out, _ = call("predict", result.run, "heat.png", "goal=eat.png", "--json")
    answer = json.loads(out)
    assert (status, answer["task"]) == (0, "Toast")
    assert answer["plans"][0]["steps"] == ["heat", "butter", "eat"]
    plans = rlplatform.load(result).plans(picture(5), picture(7))
    assert [vars(plan) for plan in plans[:5]] == answer["plans"]
    assert sum(plan.share for plan in plans) == pytest.approx(1)
    assert "%  heat > butter > eat" in call("predict", result.run, "heat.png", "eat.png")[1]


def test_features_at_a_frame_rate_get_a_warning(caplog):
    for file in own(count=6).glob("features/*"):
        np.save(file, np.load(file).repeat(30, 0))
    data("own")
    assert "one row a second" in caplog.text


def test_a_damaged_video_is_named(call):
    (own_videos(count=3) / "clip1.mp4").write_bytes(b"nothing")
    status, _, error = call("data", "embed", "own", f"model.backbone={backbone()}")
    assert status == 2 and "clip1.mp4" in error
