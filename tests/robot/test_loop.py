"""The control loop, in this process. `benchmarks/realtime.py` measures how well it keeps time."""

import os
import pty
import sys
import termios
import threading
import time
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rlplatform
from rlplatform import InputError
from rlplatform.rl.realtime import keyboard, lookahead
from rlplatform.rl.realtime.clock import Clock
from rlplatform.rl.realtime.planners import PolicyPlanner
from tests.algorithms.imitation import samples as imitation
from tests.helpers import LIGHT, record, wait_until
from tests.robot.samples import SERVO, Scripted, Servo, events, looping, saved

STILL = Scripted(lambda observation: [[0, 0]])


@pytest.fixture(autouse=True)
def any_speed_will_do(monkeypatch, request):
    if "too_slow" not in request.node.name:
        monkeypatch.setattr(lookahead, "MARGIN", 1e-6)


def after_each_step(monkeypatch, function):
    step = Servo.step
    monkeypatch.setattr(Servo, "step", lambda self, x: (step(self, x), function(self))[0])


def test_steps_are_never_hurried_and_a_late_one_is_logged(monkeypatch, caplog):
    times = []

    def note(arm):
        times.append(time.monotonic())
        time.sleep(0.2 if arm.time == 4 else 0)

    after_each_step(monkeypatch, note)
    with looping(STILL, fps=20) as loop:
        late = loop.play(0, "Episode 0")["control.late_seconds"]
    assert times[-1] - times[4] > 0.15  # It does not catch up in a burst.
    assert late[4] > 0.14
    assert "late step(s), by up to" in caplog.text


def test_waiting_for_a_plan_at_every_step_does_not_lower_the_rate():
    clock, sent = Clock(period=1, start=0), []
    for step in range(100):
        sent.append(max(clock.due, clock.deadline) + (0.6 if step == 20 else 0))
        clock.advance(sent[-1])
    assert sent[-1] - sent[0] == pytest.approx(99)
    assert np.diff(sent).min() == pytest.approx(0.9)


def test_a_policy_that_is_too_slow_is_refused_before_anything_moves():
    slow = Scripted(lambda observation: time.sleep(0.1) or [[0, 0]])
    with pytest.raises(InputError, match=r"too slow.* env.fps=[1-7], or env.action_repeat=.*Hurry"):  # noqa: SIM117
        with looping(slow):
            pass
    assert events()[1:] == ["closed"]


def test_the_next_chunk_is_computed_while_the_last_is_carried_out(monkeypatch):
    """Each plan takes three steps, and says at which step each action is meant to be sent."""
    arm = SimpleNamespace(time=None)

    def plan(observation):
        if start := int(observation["count"][1]) if arm.time else 0:
            wait_until(lambda: arm.time >= min(start + 3, 30))
        return [[step / 100, start / 100] for step in range(start, start + 40)]

    after_each_step(monkeypatch, lambda servo: vars(arm).update(time=servo.time))
    (planner := Scripted(plan)).replan_every = 8
    with looping(planner, limit=10, max_episode_steps=30) as loop:
        meant, start = (100 * loop.play(0, "Episode")["action"]).round().T
    assert meant.tolist() == list(range(30))
    firsts = [step for step, (a, b) in enumerate(pairwise(start), 1) if a != b]
    assert firsts and all(step - start[step] >= 3 for step in firsts)


@pytest.mark.parametrize("ensemble", [None, 0.01])
def test_a_chunk_planned_ahead_is_the_one_that_act_carries_out(ensemble):
    imitation.dataset()
    model = {"model.head": "mse", "model.ensemble": ensemble, "model.execute": 1 if ensemble else 4}
    policy = rlplatform.load(imitation.train(model))
    seen = [{"observation.state": np.float32([step, -step])} for step in range(8)]
    acted = [policy.act(each) for each in seen]
    (planner := PolicyPlanner(policy, "evaluate")).begin(0)
    every, planned = planner.replan_every, []
    for step in range(0, 8, every):
        history = [seen[max(0, step - 1)], seen[step]]
        planned += list(planner.plan(history, every - 1 if step else 0)[:every])
    assert np.allclose(planned, acted, atol=1e-5)


@pytest.mark.parametrize("settings", [{}, {"planner.trust_region": 0.01, "model.frames": 2}])
def test_tdmpc_plans_its_whole_horizon_and_takes_new_weights_between_plans(settings):
    config = LIGHT | {"env": SERVO | {"kwargs": {"camera": [16, 16]}}, "steps": 0}
    settings |= {"dataset.path": record("set", 2, config), "offline_steps": 2, "eval_episodes": 0}
    policy, arm = rlplatform.load(rlplatform.run(config, **settings)), Servo([16, 16])
    seen, planner = [arm.reset(seed=0)[0]] * policy.frames, PolicyPlanner(policy, "evaluate")
    planner.begin(0)
    plan = planner.plan(seen, 0)
    assert plan.shape == (2, 2)
    planner.begin(1)  # In a narrow trust region, other noise finds nearly the same actions.
    assert np.allclose(planner.plan(seen, 0), plan, atol=0.06) == ("model.frames" in settings)
    weights = {key: x.numpy().copy() for key, x in policy.state_dict().items()}
    planner.offer(weights | {"step": np.array(77)}, "explore")
    assert policy.step != 77
    planner.plan(seen, 5)
    assert policy.step == torch.tensor(77)


@pytest.mark.parametrize("terminate", [True, False])
def test_a_classifiers_verdict_goes_to_the_step_that_earned_it(terminate):
    model = SimpleNamespace(
        settings=SimpleNamespace(terminate=terminate),
        sees_success=lambda seen: [bool(seen[0]["count"][1] >= 4)],
    )
    with looping(STILL, classifier=model, max_episode_steps=60) as loop:
        frames = loop.play(0, "Episode")
    verdicts = frames["next.classifier_success"]
    assert not verdicts[:3].any() and verdicts[verdicts.argmax() :].all() and verdicts[-1]
    assert (len(verdicts) < 60, frames["next.terminated"][-1]) == (terminate, terminate)


@pytest.fixture
def operator(monkeypatch, caplog):
    """Types on a real terminal: `keys[episode, step]` after that step, and a space at a prompt."""
    caplog.set_level("INFO", "rlplatform")
    ours, theirs = pty.openpty()
    keys, done, mode = {}, threading.Event(), termios.tcgetattr(theirs)
    monkeypatch.setattr(keyboard, "terminal", lambda: theirs)

    def press(arm):
        if typed := keys.get((arm.episode, arm.time)):
            os.write(ours, typed.encode())
            keyboard.select.select([theirs], [], [], 10)

    def answer_prompts():
        answered = 0
        while not done.wait(0.01):
            if sum("ress the space bar" in text for text in caplog.messages) > answered:
                answered += os.write(ours, b" ")

    after_each_step(monkeypatch, press)
    threading.Thread(target=answer_prompts, daemon=True).start()
    yield keys
    done.set()
    assert termios.tcgetattr(theirs) == mode


def test_the_operator_marks_discards_and_pauses(operator, caplog):
    operator |= {(0, 3): "S", (1, 2): "\x1b[D", (1, 4): "f", (2, 5): "d", (3, 6): " "}
    with looping(STILL) as loop:
        for number in range(4):
            loop.play(number, "Episode")
    endings = [
        (*each["observation.count"][-1], each["next.success"][-1], each["next.terminated"][-1])
        for each in saved()
    ]
    # Episode 2 is discarded, and 4 is the reset before the pause.
    assert endings == [(0, 2, 1, 1), (1, 3, 0, 1), (3, 5, 0, 0), (5, 9, 0, 0)]
    assert saved()[0]["next.reward"][-1] == 1
    assert caplog.text.count("Set up the scene") == 1


def test_env_pause_waits_before_every_episode(operator, caplog):
    with looping(STILL, pause=True, max_episode_steps=2) as loop:
        for number in range(2):
            loop.play(number, "Episode")
    assert caplog.text.count("Set up the scene") == 2


def test_env_pause_needs_a_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    with pytest.raises(InputError, match="there is no terminal"), looping(STILL, pause=True):
        pass


def test_the_buttons_of_gym_hils_gamepad_count_too(monkeypatch):
    step = Servo.step

    def pressing(arm, action):
        observation, reward, *_, info = step(arm, action)
        buttons = {"rerecord_episode": arm.episode == 0, "next.success": arm.episode == 1}
        ended = arm.time == 2
        return (
            observation,
            reward,
            ended,
            False,
            info | {"succeed": False} | (buttons if ended else {}),
        )

    monkeypatch.setattr(Servo, "step", pressing)
    with looping(STILL) as loop:
        loop.play(0, "Episode")
    (episode,) = saved()
    assert episode["observation.count"][0, 0] == 1
    assert episode["next.success"].tolist() == [False, True]


def test_after_a_correction_the_old_chunk_is_not_taken_up_again():
    (planner := Scripted(lambda seen: [[seen["count"][1] / 100, 0]] * 50)).replan_every = 50
    with looping(planner, limit=10, kwargs={"corrected": [3, 4]}) as loop:
        frames = loop.play(0, "Episode")
    planned_at = (100 * frames["action"][:, 0]).round()[5:][~frames["control.stalled"][5:]]
    assert len(planned_at) and (planned_at >= 5).all()


def test_a_loop_that_is_a_little_slow_at_every_step_says_so(monkeypatch, caplog):
    after_each_step(monkeypatch, lambda arm: time.sleep(0.025))
    with looping(STILL) as loop:
        loop.play(0, "Episode")
    assert "and is recorded as 50" in caplog.text
