import json
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import rlplatform
from rlplatform.core.seeding import derive_seed
from rlplatform.data.config import DatasetConfig
from rlplatform.data.formats import lerobot_writer
from rlplatform.data.formats.detect import open_dataset
from rlplatform.envs.config import EnvConfig
from rlplatform.envs.factory import EnvFactory
from tests.data import files
from tests.helpers import TINY, record, snapshot


def episodes_in(path):
    with open_dataset(DatasetConfig(path=str(path))) as dataset:
        return [
            e.read() | {name: np.stack(list(e.clip(name).decode())) for name in dataset.cameras}
            for e in dataset.episodes
        ]


def test_inspect_prints_figures_and_problems_and_changes_nothing(call):
    root = files.lerobot("set", "v2.1")
    (root / "data/chunk-001/episode_000002.parquet").write_bytes(b"PAR1 and no more")
    (root / "meta/tasks.jsonl").write_text(json.dumps({"task": "\x1b[2Jcount"}))
    before = snapshot(root)
    status, text, _ = call(
        "data", "inspect", root, "--sheet", "sheet.png", "dataset.crop.top=[0,0,9,9]"
    )
    assert status == 0
    for expected in (
        "12 at 30 fps",
        "1 in 2 (16.7%)",
        "no parquet footer",
        "exclude=2",
        r"\x1b[2J",
    ):
        assert expected in text
    sheet = np.asarray(Image.open("sheet.png"))
    assert files.number_in(sheet[14:131, 641:797]) == 4  # episode 0's last frame
    assert snapshot(root) == before

    found = json.loads(call("data", "inspect", root, "--json")[1])
    assert found["columns"]["observation.state"] == {
        "shape": [2],
        "dtype": "float32",
        "min": -70,
        "mean": 0,
        "max": 70,
    }
    assert found["returns"] == {"column": "next.reward", "min": 1, "mean": 1, "max": 1}


def test_a_recording_replays_exactly_in_its_environment(call):
    settings = {"id": "Pendulum-v1", "camera": 25, "action_repeat": 2, "max_episode_steps": 7}
    words = [f"env.{key}={value}" for key, value in settings.items()]
    status, text, _ = call("data", "record", "random", "set", "--episodes", 2, *words, "--json")
    assert (status, json.loads(text)["frames"], files.report("set").fps) == (0, 14, 30)
    assert not [each for each in files.report("set").warnings if "single class" not in each]
    env = EnvFactory.resolve(EnvConfig(**settings)).make()
    for number, episode in enumerate(episodes_in("set")):
        assert episode["action"][0] == episode["action"][1] != episode["action"][2]
        assert (episode["next.done"].sum(), episode["next.terminated"].sum()) == (1, 0)
        seen = env.reset(seed=derive_seed(0, "recording", number))[0]
        for t, action in enumerate(episode["action"]):
            assert np.array_equal(episode["observation.images.pixels"][t], seen["pixels"])
            assert np.array_equal(episode["observation.state"][t], seen["state"])
            seen, reward, *_ = env.step(action[None])
            assert episode["next.reward"][t] == np.float32(reward)


def test_a_run_is_recorded_with_noise_and_a_camera_that_it_never_saw(call):
    run = rlplatform.run(TINY, steps=40, planner={"enabled": False})
    for out, words in {"a": [], "b": ["env.camera=16"], "c": ["--noise", 0.5]}.items():
        assert call("data", "record", run.run, out, "--episodes", 1, *words)[0] == 0
    (plain,), (with_camera,), (noisy,) = map(episodes_in, "abc")
    first = {key: plain[f"observation.{key}"][0] for key in ("goal", "position", "velocity")}
    np.testing.assert_allclose(plain["action"][0], rlplatform.load(run).act(first))
    assert np.array_equal(plain["action"], with_camera["action"])
    assert with_camera["observation.images.pixels"].shape[1:] == (16, 16, 3)
    assert (noisy["action"][0] != plain["action"][0]).all()


def test_a_stopped_recording_keeps_its_whole_episodes_and_the_executed_actions(call):
    robot = ["env.id=tests.envs.samples:Robot", "env.exclusive=true", "env.max_episode_steps=4"]
    kwargs = f"env.kwargs={{limit: 0, fails_at: 10, signal: {signal.SIGINT.value}}}"
    status, text, _ = call(
        "data", "record", "random", "set", *robot, kwargs, "env.camera=8", "--json"
    )
    assert (status, json.loads(text)["status"]) == (130, "stopped")
    kept = episodes_in("set")
    assert len(kept) == json.loads(text)["episodes"] >= 2
    assert max(episode["action"][:, 0].max() for episode in kept) == 0
    assert Path("robot.log").read_text().count("step\n") == 10
    assert not list(Path("set").rglob(".*"))


def test_a_long_recording_rolls_over_to_new_files_and_chunks(monkeypatch):
    monkeypatch.setattr(lerobot_writer, "FILE_BYTES", 1)
    monkeypatch.setattr(lerobot_writer, "CHUNK_FILES", 2)
    stacked = [
        {"id": "examples.reach:Camera"},
        {"id": "FrameStackObservation", "kwargs": {"stack_size": 2}},
    ]
    record("set", 3, env={"wrappers": stacked, "max_episode_steps": 2})
    assert Path("set/data/chunk-001/file-000.parquet").exists()
    found = files.report("set")
    assert (found.episodes, found.columns["observation.images.camera"]["shape"]) == (3, [32, 32, 6])
    assert not found.bad_episodes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("record random set env.id=Pendulum-v1", "is not empty"),
        ("record random out", "env.id is not set"),
        ("record random env.id=Pendulum-v1", "folder before settings"),
        ("record random out env.id=Pendulum-v1 --episodes 0", "1 or more"),
        ("record nowhere out", "There is no run"),
        ("inspect set dataset.stride=2", "training alone"),
        ("inspect set dataset.episodes=one", "as in 0-9,12"),
        ("inspect set --sheet sheet.pdf", ".png or .jpg"),
    ],
)
def test_a_mistake_is_one_message(call, arguments, message):
    before = snapshot(files.lerobot("set"))
    status, _, error = call("data", *arguments.split())
    assert (status, message in error, snapshot("set")) == (2, True, before)


def test_a_recording_of_a_later_format_is_refused(call):
    files.edit_json(Path(record("set"), "meta/rlplatform.json"), format_version=2)
    assert "Upgrade rlplatform" in call("data", "inspect", "set")[2]
