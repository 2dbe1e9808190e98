"""What cannot fit in memory or on disk is refused before the run starts."""

import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch

import rlplatform
from rlplatform import InputError, StartInfo
from rlplatform.algorithms.tdmpc.experiment import TDMPC
from rlplatform.core import machine
from rlplatform.experiment.request import resolve
from rlplatform.rl import footprint
from rlplatform.rl.inputs import open_task
from tests.helpers import TINY, assert_same_run

IS_IN_MEMORY = machine.is_in_memory
CAMERA = {"env.id": f"{__name__}:Camera", "env.action_repeat": 1, "model.image_size": 64}
PICTURES = CAMERA | {"steps": 10**6, "replay.capacity": 10**6}  # 12.3 GB
LARGE = {"model.hidden": 6144}


class Camera(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, **_):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(np.zeros(1))[0], {}

    def step(self, action):
        picture = self.np_random.integers(256, size=(64, 64, 3), dtype=np.uint8)
        return picture, float(action[0]), False, False, {}


@pytest.fixture(autouse=True)
def laptop(monkeypatch):
    """It has 4 GB of memory, and 20 GB free on its one disk."""
    monkeypatch.setattr(machine, "memory", lambda: 4 * 10**9)
    monkeypatch.setattr(machine, "is_in_memory", lambda folder: folder.name == "shm")
    monkeypatch.setattr(machine, "in_a_cluster", lambda: False)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1e12, free=2e10))


def check(settings, purpose="train", make_policy=TDMPC.make_policy):
    config, start = resolve(TINY, settings).config, StartInfo(purpose, None)
    with open_task(config, start) as inputs:
        footprint.check_footprint(
            config, inputs, partial(make_policy, config, inputs.spaces), start
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": 10**8, "replay.capacity": 10**8}, r"of memory .* 4 GB\. Lower replay\.capacity"),
        (PICTURES | {"replay.memory_gb": 16}, r"12\.3 GB for replay's pictures.*replay\.memory_gb"),
        (PICTURES, r"24\.6 GB of free disk .* has 20 GB\. Set `storage` .* model\.image_size"),
        (PICTURES | {"steps": 500_000, "round_length": 1}, r"24\.6 GB of free disk"),
        (PICTURES | {"replay.folder": "shm"}, r"shm is in memory\. Set replay\.folder"),
        (LARGE, r"GB for the model in training.* under `model`"),
        ({"model.hidden": 2048, "workers": 64}, r"collectors' models.*Lower `workers`"),
        (
            {"model.hidden": 2048, "keep_checkpoints": 100, "steps": 10**5},
            r"model's checkpoints.* lower keep_checkpoints",
        ),
    ],
)
def test_what_cannot_fit_is_refused_with_the_key_to_change(settings, message):
    with pytest.raises(InputError, match=message):
        check(settings)


def test_a_run_and_its_dry_run_are_refused_before_anything_is_written(call):
    for flags in ([], ["--dry-run"]):
        status, _, said = call("run", TINY, "model.hidden=6144", *flags)
        assert status == 2 and "GB of memory" in said
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"replay.capacity": 10**12},  # The run is too short to fill it.
        PICTURES | {"model.image_size": 48},  # They exceed the memory, and go to disk.
        PICTURES | {"env.action_repeat": 2},
        PICTURES | {"steps": 1000, "replay.folder": "shm"},
    ],
)
def test_what_fits_is_not_refused(settings):
    check(settings)


def test_a_continued_run_needs_no_room_for_the_shards_that_it_has_written():
    Path("runs/tiny/replay").mkdir(parents=True)
    with Path("runs/tiny/replay/sparse.safetensors").open("wb") as shard:
        shard.truncate(5 * 10**9)
    check(PICTURES)


def test_on_a_cluster_only_the_learners_node_is_checked(monkeypatch):
    monkeypatch.setattr(machine, "in_a_cluster", lambda: True)
    check(LARGE, "check")
    check({"model.hidden": 2048, "workers": 64})
    with pytest.raises(InputError, match="model in training"):
        check(LARGE)


def test_a_model_on_a_gpu_counts_against_the_gpus_memory(monkeypatch):
    card = SimpleNamespace(total_memory=16 * 10**9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    check(LARGE | {"device": "cuda"})
    with pytest.raises(InputError, match=r"of GPU memory .* cuda has 16 GB"):
        check(LARGE | {"device": "cuda", "collector_device": "learner", "workers": 16})


def test_a_policy_that_cannot_be_built_without_values_is_let_through():
    check({}, make_policy=lambda *_: torch.ones(1).item())


def test_a_run_with_its_pictures_on_disk_resumes_to_the_same_weights():
    short = CAMERA | {"model.image_size": 48, "steps": 60, "utd": 0.05, "eval_episodes": 0}
    short |= {"replay.capacity": 32, "batch_size": 2}
    rlplatform.run(TINY, **short, name="memory")
    rlplatform.run(TINY, **short | {"steps": 40, "replay.memory_gb": 0})
    rlplatform.run(TINY, **short | {"replay.memory_gb": 0, "replay.folder": "scratch"})
    assert Path("scratch").is_dir()
    assert_same_run("runs/memory", "runs/tiny")


def test_a_folder_is_in_memory_if_the_nearest_mount_above_it_is(monkeypatch):
    mounts = {"/": "ext4", "/ram": "tmpfs", "/ram/disk": "xfs"}
    listed = [SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: listed)
    found = [IS_IN_MEMORY(Path(path)) for path in ("/ram/a", "/ram/disk/a", "/rams")]
    assert found == [True, False, False]
