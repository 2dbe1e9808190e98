"""The policy keeps its own history and chunk, and sees what training saw."""

import math

import numpy as np
import pytest
import torch

import rlplatform
from rlplatform.algorithms.imitation.config import ImitationModelConfig
from rlplatform.algorithms.imitation.network import Network
from rlplatform.algorithms.imitation.windows import Windows
from tests.algorithms.classifier.samples import backbone
from tests.algorithms.imitation.samples import LEARNING, dataset, observation, train, two_tasks


def numbered(policy, **model):
    """The nth chunk becomes (10n, 10n + 1, ...)/1000, and the states that it saw are kept."""
    seen, policy._model = [], ImitationModelConfig(chunk=4, history=2, **model)

    def sample(states, cameras, task, noise):
        seen.append(states[0, :, 0].tolist())
        chunk = (10 * (len(seen) - 1) + torch.arange(4.0)) / 1000
        return torch.stack([chunk, torch.full((4,), 0.5)], 1).expand(len(states), -1, -1)

    policy.network.sample = sample
    policy.reset()
    return seen


def thousandths(policy, steps):
    return [1000 * policy.act(observation(step))[0] for step in steps]


def test_part_of_each_chunk_is_carried_out_and_overlapping_ones_can_be_averaged():
    dataset()
    policy = rlplatform.load(train(steps=0))
    seen = numbered(policy, execute=3)
    assert thousandths(policy, range(5, 12)) == pytest.approx([0, 1, 2, 10, 11, 12, 20], abs=1e-3)
    policy.reset()
    assert thousandths(policy, [40]) == pytest.approx([30], abs=1e-3)
    assert seen == [[5, 5], [7, 8], [10, 11], [40, 40]]

    numbered(policy, execute=1, ensemble=0.5)
    expected = []
    for step in range(6):
        guesses = [10 * n + step - n for n in range(max(0, step - 3), step + 1)]
        expected.append(np.average(guesses, weights=np.exp(-0.5 * np.arange(len(guesses)))))
    assert thousandths(policy, range(6)) == pytest.approx(expected, abs=1e-3)

    # In a batch, an episode that starts late gets its chunk without disturbing the other.
    numbered(policy, execute=3)
    both = {"observation.state": torch.zeros(2, 2)}
    _, state = policy(both)
    action, _ = policy(both, state * torch.tensor([[1], [0]]))
    assert (1000 * action[:, 0]).tolist() == pytest.approx([1, 10], abs=1e-3)


@pytest.mark.parametrize("frozen", [False, True])
def test_acting_gives_the_network_what_training_gave_it(frozen, monkeypatch):
    dataset(camera="binary")
    batches, batch = [], Windows.batch
    monkeypatch.setattr(Windows, "batch", lambda *a, **k: batches.append(a[0]) or batch(*a, **k))
    settings = {"model.execute": 1} | ({"model.backbone": backbone()} if frozen else {})
    policy, calls, sample = rlplatform.load(train(settings, steps=2)), [], Network.sample
    monkeypatch.setattr(Network, "sample", lambda *a: calls.append(a) or sample(*a))
    for step in range(3):
        policy.act(observation(64 + step))
    trained = batches[0].batch(np.arange(5, 8))  # The second episode starts at row 5.
    torch.testing.assert_close(torch.cat([call[1] for call in calls]), trained["states"])
    seen = torch.cat([call[2][0] for call in calls])
    torch.testing.assert_close(seen, trained["camera0"].float(), atol=1e-4, rtol=1e-4)


def test_each_task_is_done_in_its_own_way():
    two_tasks()
    policy = rlplatform.load(train(LEARNING, {"model.head": "mse"}, steps=60))
    assert policy.tasks == ("go left", "go/right")
    assert policy.for_task("go left").act(observation())[0] < -0.9
    assert policy.for_task(1).act(observation())[0] > 0.9
    with pytest.raises(rlplatform.InputError, match="Choose one first"):
        policy.act(observation())
    with pytest.raises(rlplatform.InputError, match="0: 'go left', 1: 'go/right'"):
        policy.for_task("go up")


def test_an_angle_is_learned_across_its_wrap():
    def turning(row):
        angle = 1.7 * row["episode_index"] + 0.3 * row["frame_index"]
        wrapped = [math.remainder(x, math.tau) for x in (angle, angle + 0.3)]
        return {"observation.state": [wrapped[0], 0.0], "action": [wrapped[1], 0.5]}

    dataset(lengths=[30] * 4, change=turning)
    settings = {"dataset.angles": ["state[0:1]", "action[0:1]"], "dataset.holdout": 0.25}
    settings |= {"dataset.relative_to": "state[0:1]", "model.head": "mse", "model.chunk": 1}
    result = train(settings, steps=0)  # The scales alone hold a turn that is always the same.
    assert result.metrics["eval/action_error"] < 0.01
    assert result.metrics["eval/action_error_baseline"] == pytest.approx(0.3 * 29 / 30 / 2, 1e-3)
    action = rlplatform.load(result).act({"observation.state": [3.1, 0]})
    assert action[0] == pytest.approx(3.4 - math.tau, abs=0.01)
