import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rlplatform import InputError
from rlplatform.config import presets
from rlplatform.config.base import leaves
from rlplatform.config.text import dump, parse_override
from rlplatform.experiment import registry
from rlplatform.experiment.request import resolve
from tests.helpers import ROOT


def demo(*words, source="tdmpc-pendulum"):
    return resolve(source, dict(map(parse_override, words))).config


def test_overrides_beat_the_file_and_the_file_beats_its_preset():
    Path("a.yaml").write_text("preset: tdmpc-pendulum\nseed: 1\nlr: 0.5\nenv: {kwargs: {g: 1}}")
    config = demo("seed=2", "env.kwargs.h=[1, two]", source="a.yaml")
    assert (config.seed, config.lr, config.env.id) == (2, 0.5, "Pendulum-v1")
    assert config.env.kwargs == {"g": 1, "h": [1, "two"]}


@pytest.mark.parametrize(
    "name", ["007", "1e3", "no", "true", "a: b #c", "=1+1", "2024-01-01", "👩\u200d🎨"]
)
def test_text_stays_text(name):
    config = demo(f"name={name}")
    assert config.name == name
    Path("a.yaml").write_text(dump(config.model_dump(mode="json")))
    assert demo(source="a.yaml") == config


def test_numbers_are_numbers():
    config = demo("lr=3e-4", "steps=1e5", "replay.capacity=10_000", "shift=no")
    assert (config.lr, config.steps, config.replay.capacity) == (3e-4, 100_000, 10_000)
    assert config.shift is False


def test_python_values_work_as_overrides(tmp_path):
    overrides = {"seed": np.int64(3), "storage": tmp_path, "env": {"kwargs": {"size": (1, 2)}}}
    config = resolve("tdmpc-pendulum", overrides).config
    assert (config.seed, config.storage, config.env.kwargs) == (3, str(tmp_path), {"size": [1, 2]})


def test_paths_in_a_file_are_beside_it_and_others_are_from_here(tmp_path):
    Path("sub").mkdir()
    Path("sub/a.yaml").write_text(
        "preset: tdmpc-pendulum\nstorage: .\\out\\x\ninit_from: ../b\ntracking.uri: sqlite:///c.db"
    )
    config = demo(source="sub/a.yaml")
    assert (config.storage, config.init_from) == (f"{tmp_path}/sub/out/x", f"{tmp_path}/b")
    assert config.tracking.uri == f"sqlite:///{tmp_path}/sub/c.db"
    assert demo("storage=out", source="sub/a.yaml").storage == f"{tmp_path}/out"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stepz=1", "Unknown setting 'stepz'. Did you mean steps?"),
        ("planner.sampels=1", "Did you mean planner.samples?"),
        ("action_repeat=1", "Did you mean env.action_repeat?"),
        ("env.num_envs=8", "Did you mean envs_per_worker?"),
        ("lr=-1", "lr is -1: it should be greater than 0"),
        ("lr=nan", "lr is 'nan': it should be a finite number"),
        ("env.kwargs.limit=.inf", "env.kwargs is inf: .*such as 1e30"),
        ("steps=true", "steps is true, but it has to be a number"),
        ("steps=1.5", "steps is 1.5"),
        ("runtime=cloud", "'ray' or 'local'"),
        ("device=gpu", "use auto, cpu, cuda"),
        ("name=../up", "one folder"),
        ("env=Pendulum-v1", "env is a group of settings.* env.id"),
        ("env.wrappers=[{id: a, kwarg: {}}]", "env.wrappers.0.kwarg is not a setting"),
        ("planner.elites=1000", "planner.elites is 1000, more than"),
        ("planner.min_std=linear(1)", r"linear\(from, to, steps\)"),
        ("planner.horizon=linear(0, 5, 10)", "between 1 and 100"),
        ("reward_scale=0", "above 0, auto or"),
        ("tracking.uri=localhost:5000", "use http://HOST:PORT"),
        ("preset=tdmpc-pendlum", "Did you mean tdmpc-pendulum?"),
        ("experiment=tdmcp", "Did you mean tdmpc?"),
        ("experiment=nowhere:Thing", "no module 'nowhere'"),
        ("experiment=json:JSONDecoder", "subclass of rlplatform.Experiment"),
        ("steps", "KEY=VALUE"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(InputError, match=message):
        demo(override)


def test_a_password_is_neither_stored_nor_shown():
    with pytest.raises(InputError, match="MLFLOW_TRACKING_PASSWORD") as refusal:
        demo("tracking.uri=http://me:hunter2@127.0.0.1")
    assert "hunter2" not in str(refusal.value)


def test_a_missing_setting_is_named():
    with pytest.raises(InputError, match=r"env\.id is not set"):
        demo(source="tdmpc")


@pytest.mark.parametrize("name", presets.names())
def test_every_preset_is_valid_and_described(name):
    kind = presets.layers(name)[0]["experiment"]
    needed = [] if kind in ("sac", "ppo") else ["dataset.path=x"]
    if kind == "tdmpc":
        needed.append("env.id=Pendulum-v1")
    assert demo(*needed, source=name).experiment == kind
    assert presets.summary(name).endswith(".")


def test_every_setting_is_described():
    models = map(registry.config_class, registry.BUILT_IN)
    assert all(field.description for model in models for _, field in leaves(model))


def test_the_reference_page_is_current():
    page = subprocess.check_output([sys.executable, ROOT / "docs/generate_reference.py", "-"])
    assert page == (ROOT / "docs/reference/configuration.md").read_bytes(), "run `make docs`"
