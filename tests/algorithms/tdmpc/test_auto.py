"""The settings that follow from the task: the discount, the warm-up and the termination head."""

import pytest
import torch

import rlplatform
from rlplatform import InputError
from rlplatform.experiment.request import resolve
from tests.helpers import TINY, assert_same_run, record, rows

AUTO = {"variant": "tdmpc2", "discount": "auto", "warmup_steps": "auto", "eval_episodes": 0}
HEAD = {"variant": "tdmpc2", "model.termination": "auto", "absorbing": False, "eval_episodes": 0}


@pytest.mark.parametrize(
    ("limit", "repeat", "discount", "warmup"),
    [(1000, 2, 0.99, 5000), (200, 2, 0.95, 2000), (50, 1, 0.95, 1000), (4000, 1, 0.995, 20_000)],
)
def test_they_follow_the_authors_rules_and_a_loaded_policy_keeps_them(
    limit, repeat, discount, warmup
):
    env = {"max_episode_steps": limit, "action_repeat": repeat}
    config = rlplatform.load(rlplatform.run(TINY, **AUTO, steps=0, env=env)).config
    assert (config.discount, config.warmup_steps) == (discount, warmup)


def test_updates_begin_after_the_warm_up_and_a_repeated_command_continues():
    settings = AUTO | {"utd": 0.002, "log_every": 1, "env.kwargs.radius": 0}
    rlplatform.run(TINY, **settings, steps=100)
    updates = {
        x["step"]: x.get("total/updates")
        for x in rows(rlplatform.run(TINY, **settings, steps=1000))
    }
    assert (updates[980], updates[1000] > 0) == (0, True)


def test_fine_tuning_takes_the_new_tasks_length_and_a_dataset_gives_its_own():
    first = rlplatform.run(TINY, **AUTO, steps=0, **{"env.max_episode_steps": 500})
    longer = {"env.max_episode_steps": 250, "init_from": first, "name": "second", "steps": 0}
    assert rlplatform.load(rlplatform.run(TINY, **AUTO, **longer)).config.discount == 0.98
    path = record("long", 2, **{"env.max_episode_steps": 125, "env.kwargs.radius": 0})
    offline = {"env.id": None, "dataset.path": path, "offline_steps": 1, "name": "third"}
    discount = rlplatform.load(rlplatform.run(TINY, **AUTO, **offline)).config.discount
    assert discount == pytest.approx(0.96, abs=1e-3)


def test_the_head_is_unused_where_no_episode_terminates():
    run = rlplatform.run(TINY, **HEAD, steps=60, **{"env.kwargs.radius": 0})
    assert "train/termination_loss" not in rows(run)[-1]
    assert rlplatform.load(run).model.continues(torch.rand(1, 8)) is None


@pytest.mark.integration
@pytest.mark.parametrize("source", ["environment", "dataset"])
def test_the_head_learns_once_one_has_and_the_run_resumes_exactly(source):
    settings = HEAD | {"steps": 100}
    if source == "dataset":
        settings |= {"dataset.path": record("set"), "offline_steps": 3, "env.kwargs.radius": 0}
    whole = rlplatform.run(TINY, name="whole", **settings)
    assert "train/termination_loss" in rows(whole)[-1]
    assert rlplatform.load(whole).model.continues(torch.rand(1, 8)) is not None
    rlplatform.run(TINY, **settings | {"steps": 50})
    assert_same_run(rlplatform.run(TINY, **settings), whole)


def test_the_released_presets_warn_of_a_task_that_their_numbers_do_not_suit(call):
    words = ["env.id=Pendulum-v1", "--dry-run"]
    assert "these have 100, for which its discount is 0.95" in call("run", "tdmpc2-1m", *words)[2]
    assert "discount" not in call("run", "tdmpc2-1m", *words, "env.max_episode_steps=1000")[2]
    assert "discount" not in call("run", "tdmpc2-auto", *words)[2]
    err = call("run", TINY, "variant=tdmpc2", "absorbing=false", "steps=100", "utd=0")[2]
    assert err.count("model.termination=auto") == 1


@pytest.mark.parametrize("value", [-1, 1.5, "soon"])
def test_another_warm_up_is_refused(value):
    with pytest.raises(InputError, match="whole number from 0 up, or auto"):
        resolve(TINY, {"warmup_steps": value})
