"""No action breaks `env.max_action_change`, or is not finite."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rlplatform
from rlplatform import InputError
from rlplatform.core.errors import Diverged
from rlplatform.envs.config import EnvConfig
from rlplatform.envs.factory import EnvFactory
from rlplatform.rl.realtime import lookahead
from rlplatform.tdmpc import FOWMAgent
from tests.helpers import LIGHT
from tests.robot.samples import SERVO, Scripted, Servo, looping, replay_of

ANY = st.floats(-2, 2) | st.sampled_from([2, -2, 1e30, np.nan, np.inf])
KINDS = [{}, {"position": None, "relative_actions": True}]


@pytest.fixture
def arrived(monkeypatch):
    """For each step: the arm's position, the action that reached it, and the one that it ran."""
    steps, step = [], Servo.step

    def noting(self, action):
        before, answer = self.angles, step(self, action)
        ran = answer[-1]["teleop_action"] if answer[-1]["is_intervention"] else action
        steps.append((before, action, np.array(ran)))
        return answer

    monkeypatch.setattr(Servo, "step", noting)
    return steps


@pytest.mark.integration
def test_whatever_the_policy_and_the_person_do_no_action_breaks_the_limit(arrived, monkeypatch):
    monkeypatch.setattr(lookahead, "MARGIN", 1e-6)  # At this rate, any policy is too slow.

    @settings(max_examples=40)
    @given(
        st.lists(st.tuples(ANY, ANY), min_size=12, max_size=12),
        st.sampled_from(KINDS),
        st.floats(0.01, 1),
        st.lists(st.integers(0, 11), max_size=5),
        st.integers(1, 15),
    )
    def check(wishes, kind, limit, corrected, stalls_at):
        arrived.clear()
        released, begun = threading.Event(), False

        def plan(observation):
            time = int(observation["count"][1]) if begun else 0
            if time >= stalls_at:
                released.wait()
            return [wishes[time]]

        arm = {"kwargs": {"corrected": corrected}, "max_episode_steps": 12, "fps": 1000} | kind
        with looping(Scripted(plan), limit, **arm) as loop:
            begun = True
            try:
                loop.play(0, "Episode")
            except Diverged:
                assert not np.isfinite(wishes).all()
            finally:
                released.set()

        last = np.zeros(2) if kind else arrived and arrived[0][0]
        for position, action, ran in arrived:
            assert np.isfinite(action).all()
            if not kind:
                assert np.abs(action - position).max() <= limit + 1e-6
            # A person may have led the command away from the arm, and then the position counts.
            reachable = np.abs(last - position) <= limit if not kind else np.ones(2, bool)
            assert (np.abs(action - last)[reachable] <= limit + 1e-6).all()
            last = ran

    check()


@pytest.mark.parametrize("kind", KINDS)
def test_when_the_policy_stalls_the_arm_holds_still(arrived, kind):
    released = threading.Event()

    def plan(observation):
        if observation["count"].tolist() == [0, 3]:
            released.wait()
        return [[2, 2]]

    with looping(Scripted(plan), max_episode_steps=14, **kind) as loop:
        frames = loop.play(0, "Episode")
        released.set()
    assert frames["control.stalled"][4:].all()
    held = np.zeros(2) if kind else frames["action"][3]
    assert np.allclose(frames["action"][9:], held)
    assert np.array_equal(frames["action"], [action for _, action, _ in arrived])


def test_a_fresh_agents_replay_holds_what_was_sent_and_each_joint_has_its_own_limit(arrived):
    env = SERVO | {"max_action_change": [0.05, 0.3]}
    stored = replay_of(rlplatform.run(LIGHT | {"env": env}, steps=50, eval_episodes=0))
    positions, actions, _ = map(np.array, zip(*arrived, strict=True))
    assert np.abs(actions - positions).max(0) == pytest.approx([0.05, 0.3], abs=1e-6)
    assert np.allclose(2 * stored["action"][stored["remaining"] > 0], actions, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "position", "doubt"),
    [
        ({"position": None}, "angles", "confirm that with env.position=angles"),
        ({"position": "count[0:2]"}, "count", None),
        (KINDS[1], None, None),
        ({"id": "Pendulum-v1", "position": None}, None, "not known what holds"),
    ],
)
def test_a_guess_at_the_position_is_told(settings, position, doubt):
    env = EnvFactory.resolve(EnvConfig(**SERVO | settings, max_action_change=1)).make().env
    assert (env.position and env.position.state.name) == position
    assert doubt in env.doubt() if doubt else env.doubt() is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_action_change": [1, 1, 1]}, "has 3 numbers"),
        ({"max_action_change": 0}, "greater than 0"),
        ({"position": "angle"}, "Did you mean angles"),
        ({"position": "angles[0:1]"}, "which has 1 value"),
        ({"relative_actions": True}, "Keep one of the two"),
        ({"id": "CartPole-v1"}, "need continuous actions"),
        ({"id": "envpool:Pendulum-v1"}, "is for one robot"),
    ],
)
def test_a_mistake_is_explained(settings, message):
    with pytest.raises(InputError, match=message):
        rlplatform.run(LIGHT | {"env": SERVO | {"max_action_change": 1} | settings})


@pytest.mark.parametrize("position", ["auto", "angles"])
def test_an_agent_that_learns_in_steps_asks_for_no_more_than_the_limit(monkeypatch, position):
    learned, model_loss = [], FOWMAgent.model_loss

    def noting(agent, batch, draws):
        learned.append(batch.action[batch.mask])
        return model_loss(agent, batch, draws)

    monkeypatch.setattr(FOWMAgent, "model_loss", noting)
    config = LIGHT | {"env": SERVO | {"max_action_change": [0.05, 0.3]}, "eval_episodes": 0}
    result = rlplatform.run(config, steps=40, **{"model.relative_to": position})
    assert (torch.cat(learned).abs() > 0.99).float().mean() > 0.3  # The warm-up's steps are full.
    policy, arm = rlplatform.load(result), Servo()
    seen = [arm.reset(seed=seed)[0] for seed in range(30)]
    asked = np.abs([policy.act(each) - each["angles"] for each in seen]).max(0)
    assert (asked <= np.array([0.05, 0.3]) + 1e-5).all() and asked[1] > 0.05
    with pytest.raises(InputError, match="needs the size of a step"):
        rlplatform.run(config | {"env": SERVO}, name="free", **{"model.relative_to": position})


def test_a_wrong_reading_of_the_position_causes_no_jump():
    env = EnvFactory.resolve(EnvConfig(**SERVO, max_action_change=0.1)).make()
    start = env.reset(seed=0)[0]["angles"]
    env.unwrapped.angles += 1000
    sent = [env.step(start)[-1]["executed_action"] for _ in range(3)]
    assert np.abs(np.diff([start, *sent], axis=0)).max() <= 0.1 + 1e-6


def test_a_position_in_other_units_is_refused_before_any_action(arrived):
    rescaled = {"id": "RescaleAction", "kwargs": {"min_action": -0.01, "max_action": 0.01}}
    with pytest.raises(InputError, match="far outside its actions' range"):
        rlplatform.run(LIGHT | {"env": SERVO | {"wrappers": [rescaled], "max_action_change": 1}})
    assert not arrived
