"""One agent for many tasks: training it, using it, and adapting it. The tasks are synthetic."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rlplatform
from rlplatform import InputError
from rlplatform.analysis.comparison import gather
from rlplatform.experiment.interface import StartInfo
from rlplatform.experiment.request import resolve
from rlplatform.rl.inputs import open_task
from rlplatform.sweeps.driver import plan_sweep
from tests.helpers import assert_same_run, rows
from tests.rl.task_samples import LEFT, RIGHT, SLIDE, TWO, WIDE, Slide, task, train, with_dataset

TD3 = {"experiment": "examples.td3:TD3", "hidden": 8}
TD3 |= {k: x for k, x in TWO.items() if k not in ("preset", "model", "planner")}
OFFLINE = {"offline_steps": 4, "log_every": 2, "eval_every": 100, "batch_size": 256}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train("two", storage=str(tmp_path_factory.mktemp("runs")), discount="auto").run


@pytest.fixture(autouse=True)
def few_held_out_windows(monkeypatch):
    monkeypatch.setattr("rlplatform.rl.learner.HELD_OUT_WINDOWS", 16)


def acts(policy, states):
    torch.manual_seed(0)
    return policy(torch.linspace(-1, 1, 2 * states).reshape(2, states))[0]


def test_each_task_is_reported_and_the_usual_figures_are_their_mean(run, call):
    assert "eval/return" in call("ls", Path(run).parent)[1]
    last = rows(run)[-1]
    for figure in ("return", "success"):
        each = [last[f"eval/{name}/{figure}"] for name in ("left", "right")]
        assert last[f"eval/{figure}"] == pytest.approx(np.mean(each))


def test_a_resumed_run_equals_an_uninterrupted_one_and_refuses_other_tasks(run):
    paused = train("paused", steps=24, discount="auto", eval_every=24).run
    with pytest.raises(InputError, match=r"env\.tasks was \['left', 'right'\] and is now"):
        train("paused", [LEFT, WIDE], discount="auto")
    with pytest.raises(InputError, match=r"env\.tasks\.right\.action_repeat was 2 and is now 3"):
        train("paused", [LEFT, RIGHT | {"action_repeat": 3}], discount="auto")
    train("paused", discount="auto", eval_every=24)
    assert_same_run(paused, train("whole", discount="auto", eval_every=24).run)


def test_a_loaded_policy_acts_in_one_task_with_that_tasks_sizes_units_and_repeat(run):
    policy = rlplatform.load(run)
    assert policy.tasks == ("left", "right")
    with pytest.raises(InputError, match=r"Choose one first, as in .*for_task\('left'\)"):
        policy.act(np.zeros(1))
    with pytest.raises(InputError, match=r"no task 'rihgt'.*left, right"):
        policy.for_task("rihgt")
    left, right = map(policy.for_task, policy.tasks)
    first, held, following = (right.act(np.full(3, x)) for x in (0.1, 0.2, 0.3))
    assert (first == held).all() and (first != following).any()
    assert first.shape == (2,) and 1 < np.abs(first).max() <= 50
    assert left.act(np.zeros(1)).shape == (1,) and left.action_repeat == 1
    with pytest.raises(InputError, match=r"expects \['batch', 1\]"):
        left(np.zeros((1, 3)))


@pytest.mark.integration
def test_eval_scores_some_tasks_as_it_scores_them_among_all(run, call):
    def scores(*arguments):
        arguments = "eval", run, "planner.enabled=false", *arguments, "--json"
        return json.loads(call(*arguments)[1])["metrics"]

    every, one = scores(), scores("--task", "right")
    assert "eval/left/return" not in one
    assert one["eval/return"] == pytest.approx(every["eval/right/return"], abs=1e-5)
    assert "Choose from left, right" in call("eval", run, "--task", "up")[2]
    assert "Say which task" in call("eval", run, f"env.id={SLIDE}")[2]


@pytest.mark.integration
def test_a_recording_shows_the_task_that_is_named(run, call):
    assert "--task NAME, from left, right" in call("data", "record", run, "out")[2]
    for name, sizes in (("left", [[1], [1]]), ("right", [[3], [2]])):
        assert not call("data", "record", run, name, "--task", name, "--episodes", 1)[0]
        features = json.loads(Path(name, "meta/info.json").read_text())["features"]
        assert [features[key]["shape"] for key in ("observation.state", "action")] == sizes


def test_compare_sets_each_task_beside_the_runs_of_its_environment(run):
    alone = train("alone", steps=16, **{"env.id": SLIDE, "env.kwargs": LEFT["kwargs"]}).run
    comparison = gather([run, alone], None, None, 1, [])
    runs = {each.name: each for each in comparison.runs}
    assert runs["two:left"].task == runs["alone"].task != runs["two:right"].task
    assert runs["two:left"].method == runs["two:right"].method != runs["alone"].method
    for name, steps in (("left", 16), ("right", 32)):
        assert runs[f"two:{name}"].score == rows(run)[-1][f"eval/{name}/return"]
        assert runs[f"two:{name}"].rows[-1]["step"] == steps
    assert [each.name for each in gather([run], None, None, 1, ["env.tasks"]).runs] == ["two"]


@pytest.mark.integration
def test_a_sweep_can_be_steered_by_one_task_or_average_over_lists_of_them():
    sweep = {"base": TWO, "space": {"lr": [1e-3, 1e-2]}, "metric": "eval/left/return"}
    lists = [{"env.tasks": [LEFT, RIGHT]}, {"env.tasks": [LEFT, WIDE]}]
    definition = plan_sweep(sweep | {"tasks": lists}, {}).checked.definition
    assert definition.config.metric.mode == "max"
    assert [each.name for each in definition.tasks] == ["left+right", "left+wide"]


@pytest.mark.parametrize("config", [TWO | {"planner": {"enabled": False}}, TD3], ids=["own", "td3"])
def test_adapting_keeps_what_the_known_tasks_do_however_large_the_new_one_is(config):
    first = train("first", config=config).run
    new = WIDE if config is not TD3 else task("wide", states=5, actions=2)
    adapted = train("adapted", [new, RIGHT], config, init_from=first, steps=0).run
    before, after = rlplatform.load(first), rlplatform.load(adapted)
    assert after.tasks == ("wide", "right")
    assert_close(acts(after.for_task("right"), 3), acts(before.for_task("right"), 3))
    assert acts(after.for_task("wide"), 5).shape == (2, new["kwargs"]["actions"])
    if config is TD3:
        with pytest.raises(InputError, match=r"up to 2 action.*define TD3Policy\.adapt_weights"):
            train("refused", [WIDE], config, init_from=first)


def test_a_new_env_id_starts_from_the_mean_embedding_and_needs_no_choosing(run):
    settings = {"env.id": SLIDE, "init_from": run, "discount": "auto"}
    policy = rlplatform.load(train("new", steps=0, **settings).run)
    old = rlplatform.load(run).model.tasks(torch.eye(2))[:, :4]
    assert_close(
        policy.model.tasks(torch.eye(3))[:, :4], torch.cat([old, old.mean(0, keepdim=True)])
    )
    assert (policy.tasks, policy.spaces.action_size) == (("Slide",), 2)
    assert policy.act(np.zeros(1)).shape == (1,)
    assert "eval/Slide/return" in train("new", steps=8, **settings).metrics


def test_env_id_can_replace_the_tasks_of_a_config_whose_discount_is_auto():
    policy = rlplatform.load(train("one", steps=0, discount="auto", **{"env.id": SLIDE}))
    assert (policy.tasks, policy.config.discount) == ((), 0.95)


def test_what_cannot_have_tasks_says_so(run):
    single = train("single", steps=0, **{"env.id": SLIDE}).run
    for message, overrides in {
        "learned a single task": {"init_from": single},
        "classifier.run recognises the success of one task": {"classifier.run": "any"},
        "Move it into that task's entry": {"dataset.path": "any"},
        "left has the pictures": {"tasks": [LEFT, task("seen", picture=8)]},
        "Task left: The stored model was": {"init_from": run, "tasks": [WIDE | {"name": "left"}]},
    }.items():
        with pytest.raises(InputError, match=message):
            train("refused", **overrides)


@pytest.mark.integration
def test_datasets_are_padded_and_joined_without_a_copy_of_their_pictures():
    entries = [task("a", picture=8, goal=-1.0), task("b", states=2, actions=3, picture=8)]
    entries = [with_dataset(each, each["name"], episodes=2) for each in entries]
    config = resolve(TWO, {"env.tasks": entries, "dataset.holdout": 0.5}).config
    with open_task(config, StartInfo("train", None)) as inputs:
        joined = inputs.dataset.load()
    assert not any("image" in path.name for path in inputs.dataset.table.iterdir())
    for index, (own, where) in enumerate(inputs.dataset.tasks.values()):
        columns, where = own.load(), np.array(where)
        state, action = columns["observation/state"], columns["action"]
        padded = np.pad(state, ((0, 0), (0, 4 - state.shape[1]))) + np.eye(4)[2 + index]
        assert (joined["observation/state"][where] == padded).all()
        assert (joined["action"][where] == np.pad(action, ((0, 0), (0, 3 - len(action.T))))).all()
        assert (joined["observation/image0"][where] == columns["observation/image0"][:]).all()
        assert (joined["reward"][where] == columns["reward"]).all()
        assert inputs.dataset.held_out[index] == tuple(where[0] + own.held_out[0])


@pytest.mark.integration
def test_datasets_alone_train_an_agent_whose_held_out_scores_are_in_each_tasks_units(call):
    entries = [with_dataset(each, each["name"], environment=False) for each in (LEFT, RIGHT)]
    result = train("offline", entries, **OFFLINE)
    scores = result.metrics
    assert scores["eval/right/recorded_action_change"] > 5
    assert scores["eval/left/recorded_action_change"] < 2
    assert "eval/recorded_action_change" not in scores
    for figure in ("loss", "action_error", "deployed_action_error"):
        each = [scores[f"eval/{name}/{figure}"] for name in ("left", "right")]
        assert scores[f"eval/{figure}"] == pytest.approx(np.mean(each))
    assert rlplatform.load(result.run).for_task("right").action_repeat == 2
    played = call("eval", result.run, "--task", "left", f"env.id={SLIDE}")
    assert "eval/left/return" in played[1], played[2]


@pytest.mark.integration
def test_a_tasks_dataset_may_move_but_not_change_and_others_need_none():
    def entries(path):
        moved = demos["dataset"] | {"path": path}
        return [demos | {"dataset": moved}, LEFT, task("extra") | {"id": None} | only_data]

    demos, only_data = with_dataset(RIGHT, "here"), with_dataset(task("extra"), "extra", False)
    settings = OFFLINE | {"batch_size": 8, "warmup_steps": 0, "eval_every": 16}
    whole = train("whole", entries("here"), steps=24, **settings)
    assert {"eval/left/return", "eval/right/return", "eval/extra/loss"} <= set(whole.metrics)
    assert rows(whole.run)[-1]["train/demo_batch_size"] == 4
    paused = train("paused", entries("here"), steps=12, **settings).run
    shutil.move("here", "there")
    with_dataset(RIGHT, "other", episodes=2)
    with pytest.raises(InputError, match=r"Task right: dataset\.path: the data in .* fingerprint"):
        train("paused", entries("other"), steps=24, **settings)
    with pytest.raises(InputError, match=r"Task right: .* cannot gain or lose its dataset"):
        train("paused", entries(None), steps=24, **settings)
    train("paused", entries("there"), steps=24, **settings)
    assert_same_run(paused, whole.run)


@pytest.mark.integration
def test_each_tasks_export_agrees_with_its_loaded_policy(run, call):
    status, output, errors = call("export", run, "--out", "out", "--json")
    assert not status, errors
    assert len(json.loads(output)["files"]) == 4
    for name, states, repeat in (("left", 1, 1), ("right", 3, 2)):
        about = json.loads(Path("out", name, "model.json").read_text())
        assert (about["task"], about["action_repeat"]) == (name, repeat)
        exported = torch.export.load(f"out/{name}/model.pt2").module()
        state = torch.zeros(2, about["state_shape"][1])
        ours = acts(rlplatform.load(run).for_task(name), states)
        assert_close(acts(lambda x, model=exported, s=state: model(x, s), states), ours)


@pytest.mark.integration
def test_one_task_is_exported_to_onnx(run, call, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    assert "Choose from left, right" in call("export", run, "--task", "up")[2]
    status, output, errors = call("export", run, "--task", "left", "--onnx", "--json")
    assert not status, errors
    assert set(json.loads(output)["checks"]) == {"left/model.pt2", "left/model.onnx"}
    assert [path.name for path in Path("exports/two").iterdir()] == ["left"]


@pytest.mark.integration
def test_ray_gives_the_same_run_and_mlflow_has_each_tasks_metrics(ray):
    from mlflow import MlflowClient

    entries = [with_dataset(RIGHT, "demos"), LEFT | {"name": "à-gauche.v1"}]
    settings = {"offline_steps": 4, "steps": 24, "dataset.holdout": 0.3}
    local = train("local", entries, **settings)
    remote = train("ray", entries, runtime="ray", **settings, **{"tracking.uri": None})
    assert_same_run(local.run, remote.run)
    client = MlflowClient(f"sqlite:///{Path('runs/mlflow.db').absolute()}")
    (copy,) = client.search_runs([client.get_experiment_by_name("rlplatform").experiment_id])
    assert {"eval/à-gauche.v1/return", "eval/right/loss"} <= set(copy.data.metrics)


@pytest.mark.learning
def test_two_tasks_of_different_sizes_and_opposite_goals_are_both_learned():
    settings = {"variant": "tdmpc2", "steps": 960, "warmup_steps": 120, "utd": 1, "batch_size": 32}
    settings |= {"model.hidden": 32, "planner.samples": 32, "replay.capacity": 1000}
    policy = rlplatform.load(train("learned", eval_every=960, **settings).run, "last")
    for entry in (LEFT, RIGHT):
        env, own = Slide(**entry["kwargs"]), policy.for_task(entry["name"])
        for seed in range(3):
            torch.manual_seed(seed)
            own.reset()
            observation, _ = env.reset(seed=seed)
            for _ in range(8):
                observation, *_ = env.step(own.act(observation))
            assert abs(env.x - env.goal) < 0.25
