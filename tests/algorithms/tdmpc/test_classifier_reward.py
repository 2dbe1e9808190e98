"""TD-MPC with a classifier in the place of the reward."""

from pathlib import Path

import numpy as np
import pytest

import rlplatform
from rlplatform import InputError
from rlplatform.experiment.interface import StartInfo
from rlplatform.experiment.request import resolve
from rlplatform.rl.inputs import open_task
from rlplatform.runs import checkpoint_manager
from rlplatform.storage.store import Store
from tests.algorithms.classifier import samples
from tests.data import files
from tests.helpers import LIGHT, assert_same_run, rows, summary

ENV = {"env.id": "tests.envs.samples:Numbered", "env.kwargs": {}, "env.max_episode_steps": 11}


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """It sees a success from frame 8 on."""
    folder = tmp_path_factory.mktemp("classifier")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RLPLATFORM_CACHE", str(folder / "cache"))
        data = samples.dataset(folder / "set")
        return samples.train(steps=80, storage=folder, **{"dataset.path": data}).run


def collected(run):
    last = checkpoint_manager.last(Store.open(run))
    return last.read_shard(last.read("replay")["shards"][0][2])


@pytest.mark.parametrize(("terminate", "rewards"), [(True, [5, 0]), (False, [5, 5, 5, 5, 0])])
def test_collectors_take_reward_and_termination_from_it(classifier, terminate, rewards):
    settings = {"classifier": {"run": classifier, "reward": 5, "terminate": terminate}, "steps": 1}
    result = rlplatform.run(LIGHT, **ENV, **settings)
    stored, row = collected(result), rows(result)[-1]
    assert stored["reward"].tolist() == [0] * 7 + rewards
    assert stored["terminated"].sum() == terminate
    # The environment truly succeeds a step later, and pays -1 a step.
    assert (row["train/classifier_success"], row["train/success"]) == (1, not terminate)
    assert (row["eval/classifier_fooled"], row["eval/return"]) == (
        terminate,
        -8 if terminate else -11,
    )
    assert summary(result)["metric"]["name"] == "eval/classifier_return"


@pytest.mark.parametrize("has_rewards", [True, False])
def test_a_dataset_is_relabelled_as_the_environment_would_be(classifier, has_rewards):
    root = samples.dataset(episodes=2, label=lambda frame: -7)
    if not has_rewards:
        files.edit_rows(root / samples.DATA, lambda x: [row.pop("next.reward") for row in x])
    settings = {
        "classifier.run": classifier,
        "dataset.path": "set",
        "dataset.observations.top": None,
    }
    with open_task(resolve(LIGHT, ENV | settings).config, StartInfo("train", None)) as inputs:
        stored = inputs.dataset.load()
    assert stored["reward"].tolist() == ([0] * 7 + [1, 0]) * 2
    assert np.flatnonzero(stored["terminated"]).tolist() == [7, 16]
    assert "observation/image0" not in stored


@pytest.mark.integration
def test_a_resume_is_exact_and_refuses_another_classifier(classifier):
    samples.dataset()
    settings = ENV | {"classifier.run": classifier, "dataset.path": "set", "offline_steps": 5}
    settings |= {"eval_episodes": 1, "planner.enabled": False}
    whole = rlplatform.run(LIGHT, name="whole", steps=80, **settings | {"eval_every": 45})
    rlplatform.run(LIGHT, steps=40, **settings | {"eval_every": 45})
    assert_same_run(rlplatform.run(LIGHT, steps=80, **settings | {"eval_every": 45}), whole)
    with pytest.raises(InputError, match="learned from another classifier"):
        rlplatform.run(LIGHT, **settings | {"classifier.run": samples.train(steps=0).run})


def test_an_environment_without_the_camera_is_refused(classifier):
    with pytest.raises(
        InputError, match=r"looks through .*top.*Reach-v0 has no camera.*env\.camera"
    ):
        rlplatform.run(LIGHT, classifier={"run": classifier})
    assert not Path("runs").exists()


def test_a_camera_of_another_name_can_be_chosen_in_a_dataset(classifier, call):
    root = samples.dataset(episodes=1)
    blank = files.encoded(files.picture(0))
    files.edit_rows(
        root / samples.DATA, lambda x: [r.update(a=blank, b=r.pop(files.CAMERA)) for r in x]
    )
    assert "first at frame 8" in call("predict", classifier, "set", "top=b")[1]
    settings = {"classifier": {"run": classifier, "cameras": {"top": "b"}}, "dataset.path": "set"}
    with open_task(resolve("fowm", settings).config, StartInfo("train", None)) as inputs:
        assert inputs.dataset.load()["reward"].tolist() == [0] * 7 + [1, 0]
