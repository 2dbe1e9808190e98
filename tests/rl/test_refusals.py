"""Settings that an off-policy run cannot work with."""

import pytest

import rlplatform
from rlplatform import InputError
from rlplatform.launch.evaluation import evaluate
from tests.helpers import LIGHT, SINE, record


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward_scale": "return_range"}, "needs a dataset"),
        ({"replay.demo_share": [1]}, "use a number, or a schedule"),
        ({"replay.demo_share": "linear(a, b, 3)"}, r"linear\(from, to, steps\)"),
        ({"replay.demo_share": "linear(0, 1, 9, 3)"}, "has to end after it starts"),
        ({"dataset.path": "set", "env.id": None}, "nothing to do"),
        ({"dataset.action": []}, "at least one value"),
        ({"dataset.crop.top": [1, 2]}, "four numbers"),
        ({"dataset.action_low": 0}, "go together"),
        ({"env.camera": [8, 8, 8]}, "one number for a square"),
        ({"env.camera_only": True}, "needs the picture's size"),
        ({"placement.collectors": {"GPU": 1}}, "collector_device"),
        ({"placement.learner": {"GPU": 1.5}}, "has to be whole"),
        ({"classifier.run": "nowhere"}, r"classifier\.run: There is no run"),
    ],
)
def test_it_is_refused_with_a_remedy(settings, message):
    with pytest.raises(InputError, match=message):
        rlplatform.run(LIGHT, **settings)


@pytest.mark.parametrize(
    ("key", "message"), [("classifier.run", "Give a classifier's"), ("init_from", "one of tdmpc")]
)
def test_a_run_of_another_experiment_is_refused(key, message):
    with pytest.raises(InputError, match=message):
        rlplatform.run(LIGHT, **{key: rlplatform.run(SINE, steps=0).run})


def test_a_run_cannot_gain_a_dataset_or_be_evaluated_on_no_episodes():
    run = rlplatform.run(LIGHT, steps=1, eval_episodes=0)
    with pytest.raises(InputError, match="cannot gain or lose its dataset"):
        rlplatform.run(LIGHT, **{"dataset.path": record("set", 1)})
    with pytest.raises(InputError, match="--episodes N"):
        evaluate(run, {})
