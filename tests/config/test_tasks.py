"""Reading `env.tasks` from files and from the command line."""

from pathlib import Path

import pytest

from rlplatform import InputError
from rlplatform.config.settings import validate
from rlplatform.config.text import parse_override
from rlplatform.experiment.changes import differences, settings_of
from rlplatform.experiment.request import resolve

BASE = {"preset": "tdmpc", "env.tasks": ["A-v0", "B-v0"]}


def config_of(*arguments, base=BASE):
    return resolve(base, dict(map(parse_override, arguments))).config


@pytest.mark.parametrize("text", ["[m:a-v3,m:b/c]", "m:a-v3,m:b/c", "m:a-v3, m:b/c,"])
def test_a_list_may_be_typed_with_or_without_brackets(text):
    tasks = config_of(f"env.tasks={text}").env.tasks
    assert [(task.id, task.label) for task in tasks] == [("m:a-v3", "a-v3"), ("m:b/c", "c")]


def test_two_spellings_of_an_accent_are_one_name():
    env = config_of("env.tasks=[{id: A, name: cafe\u0301}]").env
    assert env._task_named("cafe\u0301").label == "caf\u00e9"


def test_an_id_and_a_list_of_tasks_replace_each_other_unless_they_are_given_together():
    env = config_of("env.id=C-v0").env
    assert (env.id, env.tasks) == ("C-v0", [])
    env = config_of("env.tasks=A-v0", base="tdmpc-pendulum").env
    assert (env.id, len(env.tasks)) == (None, 1)
    with pytest.raises(InputError, match="both set"):
        config_of("env.id=C-v0", "env.tasks=A-v0")


def test_a_tasks_dataset_is_beside_the_file_and_overrides_only_what_it_sets():
    Path("lab").mkdir()
    Path("lab/run.yaml").write_text(
        "preset: fowm\ndataset: {stride: 2, holdout: 0.5}\nenv:\n  tasks:\n"
        "    - {name: 007, dataset.path: demos, dataset.stride: 1}\n"
    )
    config = resolve("lab/run.yaml", {}).config
    stored = validate(type(config), settings_of(config))
    (task,) = stored.env.tasks
    dataset = task.dataset_over(stored.dataset)
    assert (task.name, dataset.stride, dataset.holdout) == ("007", 1, 0.5)
    assert dataset.path == str(Path("lab/demos").absolute())


def test_an_entrys_settings_keep_their_own_rules_on_resume():
    before = config_of("env.tasks=[{id: A, dataset.path: /old}]")
    after = config_of("env.tasks=[{id: A, dataset.path: /new, kwargs.g: 1}]")
    assert list(differences(before, after, "fixed")) == ["env.tasks.A.kwargs"]
    assert list(differences(before, after, "operational")) == ["env.tasks.A.dataset.path"]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("env.tasks=[A, {id: B, action_repat: 2}]", "entry 2: .*Did you mean action_repeat"),
        ("env.tasks=[{id: A, action_repeat: 0}]", "entry 1: action_repeat is 0"),
        ("env.tasks=[{id: A, dataset: demos}]", "entry 1: .*Set one of dataset.path"),
        ("env.tasks=[{name: a}]", "has no id. Give it one, or a name and a dataset.path"),
        ("env.tasks=[one:Reach, two:reach]", "has Reach twice"),
        ("env.tasks=[{id: A, name: ../up}]", "letters and digits"),
        ("env.tasks=[{id: A, name: return}]", "as a metric or a file is"),
        ("env.tasks=[{id: A, camera_only: true}]", "has camera_only, and no size"),
        ("env.tasks={id: A}", "Give a list"),
        ("env.tasks.0.id=A", "can only be set whole"),
    ],
)
def test_a_mistake_in_an_entry_is_named(argument, message):
    with pytest.raises(InputError, match=message):
        config_of(argument)


@pytest.mark.parametrize("preset", ["sac", "ppo"])
def test_the_baselines_refuse_tasks(preset):
    with pytest.raises(InputError, match=f"{preset} learns one task at a time"):
        config_of("env.tasks=A,B", base=preset)
