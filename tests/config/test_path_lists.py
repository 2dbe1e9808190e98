"""A list in `dataset.path`, as people type it."""

from pathlib import Path
from random import Random

import pytest

from rlplatform.analysis.comparison import as_label
from rlplatform.config.base import every_setting
from rlplatform.config.text import dump, parse_override
from rlplatform.core.errors import InputError
from rlplatform.experiment.changes import after_a_move, differences
from rlplatform.experiment.request import resolve


def typed(text):
    return resolve("classifier", dict([parse_override(f"dataset.path={text}")])).config


def stored(config):
    return config.model_dump(mode="json")["dataset"]["path"]


def here(name):
    return str(Path(name).absolute())


@pytest.mark.parametrize("name", ["set", "a,b", "a, b", "007", "yes", "a: 3", "[set]"])
def test_a_single_path_stays_text(name):
    assert stored(typed(name)) == here(name.strip("[]"))


@pytest.mark.parametrize(
    "text",
    [
        "[old,new: 3]",
        "[old: 1, new: 3.0]",
        "{old: 1, new: 3}",
        "[old, {path: new, weight: 3}]",
        "[{path: old}, new: {weight: 3e0}]",
    ],
)
def test_weights_may_be_spelled_in_several_ways(text):
    assert stored(typed(text)) == [here("old"), {"path": here("new"), "weight": 3}]


def test_python_may_give_paths_in_a_tuple():
    config = resolve("classifier", {"dataset.path": (Path("old"), {Path("new"): 3})}).config
    assert config == typed("[old, new: 3]")


def test_a_files_paths_lie_beside_it_and_addresses_stay():
    Path("lab").mkdir()
    Path("lab/run.yaml").write_text(
        "preset: classifier\ndataset:\n  path:\n"
        "    - day 1, morning\n    - 2024: 2\n    - hf://lab/cups@v2.1: 0.5\n"
        "    - path: s3://lab/cups?region=eu-west-1\n      episodes: [0, 1, 2]\n"
    )
    assert stored(resolve("lab/run.yaml", {}).config) == [
        here("lab/day 1, morning"),
        {"path": here("lab/2024"), "weight": 2},
        {"path": "hf://lab/cups@v2.1", "weight": 0.5},
        {"path": "s3://lab/cups?region=eu-west-1", "episodes": "0-2"},
    ]


@pytest.mark.parametrize("seed", range(10))
def test_a_stored_list_is_read_back_as_it_was(seed):
    random = Random(seed)
    names = ["".join(random.choices("ab ,:#[{'é3", k=5)) for _ in range(random.randint(1, 4))]
    entries = [{"path": f"x{name}", "weight": random.choice([1, 1e-5, 2.5])} for name in names]
    config = resolve("classifier", {"dataset.path": entries}).config
    Path("config.yaml").write_text(dump(config.model_dump(mode="json")), encoding="utf-8")
    assert resolve("config.yaml", {}).config == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "list 1 to 1000 datasets"),
        ("''", "at least 1 character"),
        ("[a, b: 0]", "entry 2: weight is 0: it should be greater"),
        ("[a, b: .nan]", "entry 2: weight is nan"),
        ("[a, b: much]", "entry 2: weight is 'much'"),
        ("[a, {path: b, wieght: 2}]", "Did you mean weight"),
        ("[a, {weight: 2}]", "entry 2: path is not set"),
        ("[a, [b, 2]]", "`PATH: WEIGHT`"),
        ("[a, 's3://key:secret@lab/b']", "entry 2: path has credentials"),
    ],
)
def test_a_bad_entry_is_named(text, message):
    with pytest.raises(InputError, match=message) as error:
        typed(text)
    assert "dataset.path" in str(error.value)
    assert "secret@" not in str(error.value)


def test_entries_may_move_and_a_new_weight_is_recorded():
    before, after = typed("[a, b: 2]"), typed("[moved/a, moved/b: 3]")
    assert not differences(after_a_move(before, before.storage, after), after, "fixed")
    assert differences(before, after, "tunable") == {"dataset.path.2.weight": (2, 3)}
    assert every_setting(after)["dataset.path.2.path"][1] == here("moved/b")


def test_a_comparison_labels_a_list_briefly():
    value = stored(typed("[old, new: 3]"))
    assert as_label(value, [value]) == "old+new(weight=3.0)"
