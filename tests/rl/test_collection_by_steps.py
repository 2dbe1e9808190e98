"""Collection by steps, from ordinary environments and from batched simulators."""

from itertools import count
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import rlplatform
from rlplatform import InputError, rl
from rlplatform.core import stopping
from rlplatform.envs.factory import EnvFactory
from rlplatform.rl import collection, simulation
from rlplatform.rl.collector import Collector
from rlplatform.rl.replay import Replay
from rlplatform.runs import checkpoint_manager
from rlplatform.storage.store import Store
from tests.envs.batched_samples import BATCHES, FINAL_UNSEEN, TWIN, Walk, vector
from tests.helpers import LIGHT, rows, tdmpc_config

HERE = "tests.rl.test_collection_by_steps"


class Counting(rl.Policy):
    """Its action depends on what it sees and on how many decisions its episode has had."""

    state_size = 1

    def __init__(self, config, spaces):
        super().__init__(config, spaces)
        self.unused = torch.nn.Parameter(torch.zeros(()))

    def decide(self, observation, state, noise, explore):
        return rl.Decision(chosen(observation["state"], state), state + 1)


def chosen(state, decisions):
    return (state[..., 1:] + decisions).remainder(2) - 1


def collector(env, repeat=1, longest=7):
    env = env | {"kwargs": env["kwargs"] | {"longest": longest}, "action_repeat": repeat}
    config = tdmpc_config(env=env)
    factory = EnvFactory.resolve(config.env)
    return Collector([factory], lambda: Counting(config, factory.check().spaces), "cpu", 1)


def one_by_one(kind, seed, repeat, longest):
    """The transitions of one `Walk`, for ever, as (state, action, reward, next state, ending)."""
    env, final_unseen = Walk(longest), kind in FINAL_UNSEEN
    bound = torch.tensor(1.0 if "mjlab" in kind else 2.0)  # Unbounded actions are kept within 1.

    def flat(observation):
        return torch.tensor(np.r_[observation["clock"], observation["position"]])

    while True:
        state, seed = flat(env.reset(seed=seed)[0]), None
        for decisions in count():
            action, total = chosen(state, decisions), 0.0
            command = torch.lerp(-bound, bound, (action + 1) / 2).numpy()
            for _ in range(repeat):
                observation, reward, terminated, truncated, _ = env.step(command)
                total += reward
                if terminated or truncated:
                    break
            following = state if terminated and final_unseen else flat(observation)
            if not (truncated and final_unseen):
                yield [*state.tolist(), *action.tolist(), total, *following.tolist(), terminated]
            if terminated or truncated:
                break
            state = following


def transitions_in(replay):
    """Every window that replay can draw, by the row at which it starts."""
    batch = replay.sample(0, 1, 4000)
    _, first = np.unique(batch["row"][0], return_index=True)
    state, (action, reward, ended) = (
        batch["observations"]["state"][0],
        (batch[key][0, 0] for key in ("action", "reward", "terminated")),
    )
    return np.column_stack([state[0], action, reward, state[1], ended])[first]


def in_order(transitions):
    transitions = np.array(transitions, np.float32)
    return transitions[np.lexsort(transitions[:, :3].T)]


@pytest.mark.parametrize("kind", BATCHES)
@settings(max_examples=6, deadline=None, derandomize=True, phases=[Phase.generate])
@given(*(st.integers(1, most) for most in (4, 4, 9, 5, 99)))
def test_replay_holds_what_the_environments_give_one_by_one(
    kind, envs, repeat, longest, length, seed
):
    worker, replay = collector(BATCHES[kind], repeat, longest), Replay(4096, 1, 0, 0)
    rounds = [worker.collect(seed, number, "explore", envs, length) for number in range(6)]
    for done in rounds:
        replay.add(done.episodes)
    if not replay.end:  # Every episode was one step, whose final observation was never given.
        assert kind in FINAL_UNSEEN
        return
    found, (position,) = transitions_in(replay), rounds[-1].position["simulations"]

    # Each environment's transitions are a beginning of its twin's, with none left out.
    held, expected = {tuple(each[:3]) for each in found}, []
    for index in range(envs):
        for each in one_by_one(kind, position["seed"] + index, repeat, longest):
            if tuple(np.float32(each[:3])) not in held:
                break
            expected.append(each)
    np.testing.assert_allclose(in_order(found), in_order(expected), rtol=1e-6, atol=1e-6)
    if kind not in FINAL_UNSEEN:
        holding = sum(
            len(x["executed"]) for x in position["rollouts"] if x and x["action"] is not None
        )
        assert (found[:, 6] - found[:, 0]).sum() + holding == sum(done.steps for done in rounds)


@pytest.mark.parametrize("kind", BATCHES)
def test_a_batch_is_scored_on_the_first_episode_of_each_environment(kind):
    played = collector(BATCHES[kind], repeat=3).play([5, 6, 7, 8, 9], "evaluate")
    alone = collector(TWIN, repeat=3).play([5, 6, 7, 8, 9], "evaluate")
    for one, other in zip(played.results, alone.results, strict=True):
        assert (one.steps, one.success) == (other.steps, other.success)
        assert one.total_reward == pytest.approx(other.total_reward) or "mjlab" in kind


def test_the_policy_is_called_once_for_a_whole_batch_of_tensors(monkeypatch):
    prepare, seen = Counting.prepare, []
    monkeypatch.setattr(Counting, "prepare", lambda *a: seen.append(a[1]["clock"]) or prepare(*a))
    collector(BATCHES["ManiSkill"], longest=10**6).collect(0, 0, "explore", 5, 3)
    assert [(type(each), len(each)) for each in seen] == [(torch.Tensor, 5)] * 4


class Endless(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))
    built = count()

    def __init__(self, ends_after=None, drifts=False):
        self.ends_after, self.drift = ends_after, drifts * 1e-3 * next(self.built)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.steps = self.np_random.uniform(-1, 1, 1).astype(np.float32), 0
        return self.x, {}

    def step(self, action):
        push = self.np_random.normal(self.drift, 0.1)
        self.x, self.steps = np.float32(self.x + 0.1 * action + push).clip(-1, 1), self.steps + 1
        return self.x, -abs(self.x.item()), False, self.steps == self.ends_after, {}


def train(name, env, **overrides):
    settings = {"env": {"max_episode_steps": None} | env, "eval_every": 1000, "utd": 0.1}
    config = LIGHT | settings | {"replay": {"capacity": 1000}, "eval_episodes": 1}
    return rlplatform.run(config, name=name, **overrides)


def last(run, name):
    return checkpoint_manager.last(Store.open(run)).read(name)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(collection, "LONG_EPISODE", 30)


@pytest.mark.parametrize(
    ("env", "overrides"),
    [
        ({"id": f"{HERE}:Endless", "action_repeat": 2}, {}),
        (TWIN, {"round_length": 3, "workers": 2, "envs_per_worker": 2}),
        (BATCHES["NextStep"] | {"action_repeat": 2}, {"round_length": 3, "envs_per_worker": 3}),
        (BATCHES["Isaac Lab"], {"envs_per_worker": 2}),
    ],
)
def test_a_run_resumed_in_the_middle_of_its_episodes_equals_an_uninterrupted_one(
    env, overrides, impatient
):
    whole = train("whole", env, steps=120, **overrides)
    stopped = train("parts", env, steps=60, **overrides)
    assert last(stopped, "progress")["positions"][0]["simulations"][0]["steps"] > 0
    assert_same_run_but_for_rows(whole, train("parts", env, steps=120, **overrides))
    assert "could not be restored" not in Path(stopped, "log.txt").read_text()


def assert_same_run_but_for_rows(one, other):
    for name in ("policy", "agent"):
        torch.testing.assert_close(
            *(tensors(last(run, name)) for run in (one, other)), rtol=0, atol=0
        )
    np.testing.assert_equal(*(last(run, "progress")["positions"] for run in (one, other)))


def tensors(state):
    return [x for x in torch.utils._pytree.tree_leaves(state) if torch.is_tensor(x)]


def test_a_task_that_never_ends_trains_and_keeps_to_its_budget(impatient):
    result = train("endless", {"id": f"{HERE}:Endless"}, steps=64)
    final, log = rows(result)[-1], Path(result, "log.txt").read_text()
    assert (result.step, final["total/episodes"], final["total/updates"]) == (64, 0, 6)
    assert final["eval/length"] == 30 and -1 < final["train/reward"] < 0
    assert log.count("scores its first 30 steps") == 1


def test_learning_does_not_wait_for_a_long_time_limit_unless_told_to(impatient):
    env = {"id": f"{HERE}:Endless", "max_episode_steps": 90}
    assert train("steps", env, steps=32, eval_episodes=0).step == 32
    assert train("whole", env, steps=32, eval_episodes=0, round_length="episode").step == 90


def test_a_run_warns_when_its_evaluations_may_outlast_its_training(impatient, capsys):
    env = {"id": f"{HERE}:Endless", "max_episode_steps": 40}
    train("unscored", env, steps=0, eval_episodes=0)
    assert "Each evaluation" not in capsys.readouterr().err
    train("scored", env, steps=0)
    assert capsys.readouterr().err.count("plays whole episodes, of up to 40 steps") == 1


def test_collection_by_steps_forgets_the_whole_episodes_of_a_cancelled_call():
    worker, steps = collector(TWIN, longest=10**6), count()
    with pytest.raises(InterruptedError), stopping.abandoning(lambda: next(steps) == 3):
        worker.play([1, 2], "explore")
    found, fresh = (x.collect(0, 0, "explore", 2, 4) for x in (worker, collector(TWIN, 1, 10**6)))
    np.testing.assert_equal(found.position, fresh.position)


def restarts_anywhere(num_envs, longest):
    """Its first episodes follow from the seed, and the later ones do not."""
    env = vector(num_envs, "SameStep", longest)
    for walk in env.envs:
        walk.reset = lambda seed=None, options=None, walk=walk: Walk.reset(
            walk, seed=next(Endless.built) if seed is None else seed
        )
    return env


def test_a_resume_notices_when_only_the_episodes_that_have_just_begun_differ():
    env = {"id": f"{HERE}:restarts_anywhere", "kwargs": {}}
    first, second = collector(env, longest=1), collector(env, longest=1)
    second.restore(first.collect(0, 0, "explore", 2, 1).position, 2)
    assert second.collect(0, 1, "explore", 2, 1).inexact


def test_a_released_run_keeps_to_whole_episodes(impatient, monkeypatch):
    env, state_dict = (
        {"id": f"{HERE}:Endless", "kwargs": {"ends_after": 50}},
        collection.Collection.state_dict,
    )
    with monkeypatch.context() as as_released:
        as_released.setattr(
            collection.Collection,
            "state_dict",
            lambda self: {"episodes": state_dict(self)["episodes"]},
        )
        train("old", env, steps=0)
    for steps in (10, 60):
        assert train("old", env, steps=steps).step == 50 + steps - 10


@pytest.mark.parametrize("cause", ["drift", "too long", "more environments"])
def test_an_inexact_resume_says_so_once_and_loses_no_transition(cause, monkeypatch):
    env = {"id": f"{HERE}:Endless", "kwargs": {"drifts": cause == "drift"}}
    if cause == "too long":
        monkeypatch.setattr(collection, "MOST_COMMAND_BYTES", 8)
    settings = {"round_length": 4, "workers": 2, "eval_episodes": 0}
    train("run", env, steps=24, **settings)
    result = train("run", env, steps=56, envs_per_worker=1 + ("more" in cause), **settings)
    assert Path(result, "log.txt").read_text().count("could not be restored") == 1
    assert np.count_nonzero(last(result, "replay")["priority"]) == result.step == 56


def test_a_batch_whose_episodes_end_together_is_seeded_again_after_a_while(monkeypatch):
    monkeypatch.setattr(simulation, "RESEED_AFTER", 10)
    worker = collector(BATCHES["SameStep"], longest=1)
    done = worker.collect(0, 0, "explore", 2, 23)
    assert (done.steps, done.position["simulations"][0]["steps"]) == (46, 3)
    assert len({each.observations["state"][0, 1] for each in done.episodes}) == 46


@pytest.mark.parametrize(
    ("env", "overrides", "message"),
    [
        (BATCHES["NextStep"], {"round_length": "episode"}, "need not end together"),
        (TWIN | {"exclusive": True}, {"round_length": 5}, "leave the robot waiting"),
        (TWIN, {"round_length": 0}, "auto, episode, or a whole number"),
        (TWIN, {"round_length": 2.5}, "auto, episode, or a whole number"),
    ],
)
def test_rounds_that_cannot_work_are_refused(env, overrides, message):
    with pytest.raises(InputError, match=message):
        train("refused", env, **overrides)


@pytest.mark.parametrize("written", ["1000", 1e3])
def test_round_length_is_read_as_any_other_count_is(written):
    config = tdmpc_config(round_length=written, steps=written)
    assert config.round_length == config.steps == 1000
