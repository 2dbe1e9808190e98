"""The worker that holds environments and acts in them: for whole episodes, or for some steps."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, groupby
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from rlplatform.core.errors import InputError
from rlplatform.core.seeding import derive_seed, seeded
from rlplatform.envs.factory import EnvFactory
from rlplatform.envs.single import SingleEnv
from rlplatform.rl.batched_policy import BatchedPolicy, Mode
from rlplatform.rl.filming import Film
from rlplatform.rl.policy import Policy
from rlplatform.rl.replay import Episode
from rlplatform.rl.rollout import EpisodeResult, Rollout
from rlplatform.rl.simulation import Begin, Sight, Simulation

if TYPE_CHECKING:
    from rlplatform.rl.recorder import RecordedEnv
    from rlplatform.rl.reward_model import RewardModel

LONGEST_EPISODE = 100_000  # steps of a whole episode, where no time limit says otherwise
Position = dict[str, Any]  # where a collector's environments and its policy's memory stand


@dataclass
class Round:
    """What one collector did between two turns of the learner."""

    episodes: list[Episode] = field(default_factory=list)  # whole, or in pieces
    results: list[EpisodeResult] = field(default_factory=list)  # of those that ended
    steps: int = 0
    latencies: list[float] = field(default_factory=list)  # seconds, for each decision
    position: Position | None = None  # afterwards, in collection by steps
    inexact: bool = False  # It could not go back to an earlier position, and began afresh.


class Collector:
    def __init__(
        self,
        factories: Sequence[EnvFactory],
        make_policy: Callable[[], Policy],
        device: str,
        threads: int,
        reward_model: RewardModel | None = None,
        robot: gym.Env[Any, Any] | None = None,
        recorded: RecordedEnv | None = None,
    ) -> None:
        """Each task has a factory. Environments are built as needed, unless there is a robot."""
        torch.set_num_threads(threads)
        self._factories, self._reward_model, self._robot = factories, reward_model, robot
        self._recorded = recorded
        if reward_model:
            reward_model.model.to(device)
        with seeded(0):  # These weights are always replaced.
            self._policy = make_policy().to(device).eval()
        self._built: dict[tuple[str, int, int], Simulation] = {}
        self._ongoing: BatchedPolicy | None = None  # in collection by steps
        self._inexact = False

    def set_weights(self, weights: dict[str, np.ndarray]) -> None:
        self._policy.load_state_dict({key: torch.tensor(value) for key, value in weights.items()})

    def play(
        self,
        seeds: Sequence[int],
        mode: Mode,
        record_video: bool = False,
        cut: int | None = None,
        keep: bool = False,
    ) -> Round:
        """Play one whole episode of each task for each seed, side by side.

        A video shows each task's first. An episode that goes on for over `cut` steps is ended
        there, except in an evaluation that has a time limit. An evaluation returns only how its
        episodes went, unless it is told to `keep` them.
        """
        assert len(seeds) == 1 or not self._robot
        role, keep = ("evaluation", keep) if mode == "evaluate" else ("collection", True)
        policy, sights, films = self._batched(role, len(seeds), record_video), [], []

        def draw(function: Callable[..., Tensor], size: int, rollouts: list[Rollout]) -> Tensor:
            return torch.stack([function(size, generator=generators[x]) for x in rollouts])

        # Seeding the global generators too makes an environment that uses them repeatable.
        with seeded(seeds[0]):
            for task, simulations in groupby(policy.simulations, lambda each: each.task):
                begin = partial(self._new_rollout, task, iter(seeds))
                first = [x.reset(seed, begin) for x, seed in zip(simulations, seeds, strict=False)]
                films += [Film(first[0].places[0])] if record_video else []
                sights += first
            rollouts = []
            for simulation, _, rollout in (place for sight in sights for place in sight.places):
                rollout.result.seed = None if simulation.factory.batched else rollout.number
                rollouts.append(rollout)
            generators = {x: _generator(x.number, "policy") for x in rollouts}
            began = time.perf_counter()
            policy.observe(sights, keep)
            while policy.waiting:
                policy.decide(mode, draw, began)
                sights = [sight for x in policy.simulations for sight in _advance(x, None)]
                for film in films:
                    film.follow(sights)
                began = time.perf_counter()  # A robot waits for the classifier too.
                self._judge(sights)
                _limit_length(sights, cut, mode)
                policy.observe(sights, keep)
        if self._recorded:
            repeat = self._factories[0].config.action_repeat
            self._recorded.end_rollout(rollouts[0], repeat, mode == "evaluate")
        for film in films:
            film.finish()
        done = _round_of(rollouts, keep)
        done.episodes = [replace(episode, number=None) for episode in done.episodes]
        return done

    def play_without_planner(self, seeds: Sequence[int], cut: int | None) -> Round:
        with self._policy._without_planner():
            return self.play(seeds, "evaluate", cut=cut)

    def collect(self, seed: int, number: int, mode: Mode, envs: int, length: int) -> Round:
        """Make round `number`: go on for `length` decisions in `envs` environments of each task."""
        policy = self._ongoing or self._start_afresh(envs)
        numbers, generator = count(number << 32), _generator(seed, "policy", number)
        rollouts = [x for each in policy.simulations for x in each.rollouts if x and not x.done]
        steps_before = sum(each.result.steps for each in rollouts)

        def draw(function: Callable[..., Tensor], size: int, rollouts: list[Rollout]) -> Tensor:
            return function(len(rollouts), size, generator=generator)

        def begin(task: int) -> Rollout:
            rollouts.append(self._new_rollout(task, numbers))
            return rollouts[-1]

        def reset(simulation: Simulation) -> Sight:
            with seeded(own := derive_seed(seed, "episode", next(numbers))):
                return simulation.reset(own, partial(begin, simulation.task))

        with seeded(derive_seed(seed, "round", number)):
            if sights := [reset(each) for each in policy.simulations if not each.under_way]:
                policy.observe(sights, keep=True)
            policy.look_again()
            began = time.perf_counter()
            for _ in range(length):
                policy.decide(mode, draw, began)
                sights = []
                for each in policy.simulations:
                    sights += (reached := _advance(each, partial(begin, each.task)))
                    self._judge(reached)
                    sights += [reset(each)] if each.needs_reset else []
                began = time.perf_counter()
                policy.observe(sights, keep=True)

        done = _round_of(rollouts, keep=True)
        done.steps -= steps_before
        states = [each.take_state() for each in policy.simulations]
        done.position = {"simulations": states, "state": policy.state.cpu().numpy().copy()}
        done.inexact, self._inexact = self._inexact, False
        return done

    def restore(self, position: Position, envs: int) -> None:
        """Go back to where an earlier round ended, in each simulation that repeats itself."""
        policy, restored = self._start_afresh(envs), [False]
        if position["state"].shape == policy.state.shape:
            policy.state.copy_(torch.tensor(position["state"]))
            pairs = zip(policy.simulations, position["simulations"], strict=True)
            restored = [each.restore(state) for each, state in pairs]
        self._inexact = not all(restored)

    def close(self) -> None:
        while self._built and not self._robot:
            self._built.popitem()[1].envs.close()

    def _start_afresh(self, envs: int) -> BatchedPolicy:
        """Forget any episodes that a cancelled call left under way."""
        self._ongoing = self._batched("collection", envs)
        for each in self._ongoing.simulations:
            each.rollouts = [None] * each.envs.size
        return self._ongoing

    def _batched(self, role: str, envs: int, render: bool = False) -> BatchedPolicy:
        """The policy in `envs` environments of each task. Only a task's first one can `render`."""
        simulations = []
        for task, factory in enumerate(self._factories):
            size, batches = (envs, 1) if factory.batched else (1, envs)
            for index in range(batches):
                if (key := (f"{role} {index}", task, size)) not in self._built:
                    self._built[key] = self._build(task, size, render and index == 0)
                simulations.append(self._built[key])
        return BatchedPolicy(self._policy, simulations)

    def _build(self, task: int, size: int, render: bool) -> Simulation:
        factory, spaces = self._factories[task], self._policy.spaces.of_task(task)
        if self._reward_model:  # It may look at a camera that the policy does not use.
            inputs = {each.name: each for each in (*self._reward_model.inputs, *spaces.inputs)}
            spaces = replace(spaces, inputs=tuple(inputs.values()))
        if self._robot:
            robot = SingleEnv(self._robot, factory.id, spaces, self._recorded)
            return Simulation(robot, factory, spaces, task)
        with seeded(0):  # Every instance is built alike, whenever and wherever it is built.
            envs = factory.make_batch(size, spaces, render=render)
        return Simulation(envs, factory, spaces, task)

    def _new_rollout(self, task: int, numbers: Iterator[int]) -> Rollout:
        tasks = self._policy.spaces.tasks
        return Rollout(next(numbers), EpisodeResult(tasks[task].name if tasks else None))

    def _judge(self, sights: list[Sight]) -> None:
        """Have the classifier, if there is one, reward the decisions that have just ended."""
        if not (model := self._reward_model):
            return
        seen = {
            rollout: {key: x[row] for key, x in sight.observations.items()}
            for sight in sights
            for _, row, rollout in sight.places
            if rollout.result.steps
        }
        verdicts = model.sees_success(list(seen.values())) if seen else []
        for rollout, verdict in zip(seen, verdicts, strict=True):
            rollout.take_verdict(verdict, model.settings)


def _advance(simulation: Simulation, begin: Begin | None) -> list[Sight]:
    """Step until an episode needs a decision, or until the simulation has none to follow."""
    sights: list[Sight] = []
    while not simulation.waiting():
        if simulation.needs_reset or not (begin or simulation.under_way):
            break
        sights += simulation.step(begin)
    return sights


def _limit_length(sights: list[Sight], cut: int | None, mode: Mode) -> None:
    for simulation, _, rollout in (place for sight in sights for place in sight.places):
        limited = simulation.factory.time_limit
        if rollout.done or (limited and mode == "evaluate"):
            continue
        if cut and rollout.result.steps >= cut:
            rollout.done = rollout.result.cut = True
        elif not limited and rollout.result.steps > LONGEST_EPISODE:
            raise InputError(
                f"An episode of {simulation.factory.id} has not ended after {LONGEST_EPISODE} "
                "steps. Set env.max_episode_steps."
            )


def _round_of(rollouts: list[Rollout], keep: bool) -> Round:
    done = Round(steps=sum(each.result.steps for each in rollouts))
    for each in rollouts:
        if keep and (piece := each.take_piece()):
            done.episodes.append(piece)
        if each.done:
            done.results.append(each.result)
        done.latencies += each.result.latencies
        each.result.latencies = each.result.latencies if each.done else []
    return done


def _generator(*purpose: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*purpose))
