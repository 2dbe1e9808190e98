"""The worker that holds environments and plays whole episodes in them, several at a time."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import gymnasium as gym
import numpy as np
import torch

from rlplatform.core import stopping
from rlplatform.core.errors import InputError, brief
from rlplatform.core.seeding import derive_seed, seeded
from rlplatform.core.spaces import Spaces, to_unit_range
from rlplatform.envs.checked import CheckedEnv
from rlplatform.envs.factory import EnvFactory
from rlplatform.rl.policy import Decision, Policy, bounded
from rlplatform.rl.replay import Episode

if TYPE_CHECKING:
    from rlplatform.envs.video import VideoRecorder
    from rlplatform.rl.config import RewardModelConfig
    from rlplatform.rl.reward_model import RewardModel

Mode = Literal["random", "explore", "evaluate"]
LONGEST_EPISODE = 100_000  # steps, where no time limit says otherwise


@dataclass
class EpisodeResult:
    """How one episode went."""

    steps: int = 0
    total_reward: float = 0.0
    max_reward: float = -math.inf
    success: bool | None = None  # at any step; None if the environment never says
    classifier_return: float | None = None  # None unless a classifier gives the rewards
    overridden: int | None = None  # steps that ran another action; None if it never says
    latencies: list[float] = field(default_factory=list)  # seconds, for each decision of the policy
    episode: Episode | None = None  # left out in evaluation
    video: bytes | None = None
    video_error: str | None = None


class Collector:
    def __init__(
        self,
        factory: EnvFactory,
        make_policy: Callable[[], Policy],
        device: str,
        threads: int,
        reward_model: RewardModel | None = None,
        robot: gym.Env[Any, Any] | None = None,
    ) -> None:
        """It builds environments as it needs them, unless it is given a robot."""
        torch.set_num_threads(threads)
        self._factory, self._reward_model, self._robot = factory, reward_model, robot
        self._device = torch.device(device)
        if reward_model:
            reward_model.model.to(self._device)
        with seeded(0):  # These weights are always replaced.
            self._policy = make_policy().to(self._device).eval()
        self._envs: dict[str, gym.Env[Any, Any]] = {}

    def set_weights(self, weights: dict[str, np.ndarray]) -> None:
        self._policy.load_state_dict({key: torch.tensor(value) for key, value in weights.items()})

    def play(
        self, seeds: Sequence[int], mode: Mode, record_video: bool = False
    ) -> list[EpisodeResult]:
        """Play one episode for each seed, side by side. A video shows only the first."""
        assert len(seeds) == 1 or not self._robot
        role = "evaluation" if mode == "evaluate" else "collection"
        envs = [self._env(f"{role} {i}", render=record_video and i == 0) for i in range(len(seeds))]
        # Seeding the global generators too makes an environment that uses them repeatable.
        with seeded(seeds[0]):
            rollouts = [
                _Rollout(env, seed, self._factory, self._policy.spaces)
                for env, seed in zip(envs, seeds, strict=True)
            ]
            if record_video:
                rollouts[0].start_video()
            self._run(rollouts, mode)
        return [rollout.finish(keep=mode != "evaluate") for rollout in rollouts]

    def close(self) -> None:
        while self._envs:
            self._envs.popitem()[1].close()

    def _env(self, name: str, render: bool) -> gym.Env[Any, Any]:
        if self._robot:
            return self._robot
        if name not in self._envs:
            with seeded(0):  # Every instance is built alike, whenever and wherever it is built.
                self._envs[name] = self._factory.make(render=render)
        return self._envs[name]

    @torch.no_grad()
    def _run(self, rollouts: list[_Rollout], mode: Mode) -> None:
        policy, device = self._policy, self._device
        state = torch.zeros(len(rollouts), policy.state_size, device=device)
        classifying = 0.0
        while rollouts:
            began = time.perf_counter() - classifying  # A robot waits for that time too.
            prepared = policy.prepare(self._stack(rollouts))
            if mode != "evaluate":
                for index, rollout in enumerate(rollouts):
                    rollout.observations.append(_row(prepared, index))
            if any(rollout.done for rollout in rollouts):
                going = [index for index, rollout in enumerate(rollouts) if not rollout.done]
                rollouts, state = [rollouts[index] for index in going], state[going]
                prepared = {key: value[going] for key, value in prepared.items()}
                if not rollouts:
                    break
            stopping.check()
            if mode == "random":
                size = policy.spaces.action_size
                draws = [torch.rand(size, generator=each.generator) for each in rollouts]
                actions = 2 * torch.stack(draws).to(device) - 1
            else:
                size = policy.noise_size
                draws = [torch.randn(size, generator=each.generator) for each in rollouts]
                noise = torch.stack(draws).to(device)
                decision = policy.decide(prepared, state, noise, explore=mode == "explore")
                actions, state, extras = _checked(decision, policy, len(rollouts))
                for index, rollout in enumerate(rollouts):
                    rollout.extras.append(_row(extras, index))
            commands = policy.to_environment(actions.cpu())
            latency = time.perf_counter() - began
            for rollout, action, command in zip(rollouts, actions.cpu(), commands, strict=True):
                if mode != "random":
                    rollout.result.latencies.append(latency)
                rollout.step(action.numpy(), command.numpy())
            if self._reward_model:
                began = time.perf_counter()
                verdicts = self._reward_model.sees_success([each.observation for each in rollouts])
                for rollout, verdict in zip(rollouts, verdicts, strict=True):
                    rollout.take_verdict(verdict, self._reward_model.settings)
                classifying = time.perf_counter() - began

    def _stack(self, rollouts: list[_Rollout]) -> dict[str, np.ndarray]:
        return {
            each.name: np.stack([each.pick(rollout.observation) for rollout in rollouts])
            for each in self._policy.spaces.inputs
        }


@dataclass
class _Rollout:
    """An episode in progress."""

    env: gym.Env[Any, Any]
    seed: int
    factory: EnvFactory
    spaces: Spaces
    result: EpisodeResult = field(default_factory=EpisodeResult)
    extras: list[dict[str, np.ndarray]] = field(default_factory=list)
    observations: list[dict[str, np.ndarray]] = field(default_factory=list)
    actions: list[np.ndarray] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminated: bool = False
    done: bool = False
    video: VideoRecorder | None = None

    def __post_init__(self) -> None:
        self.checked = CheckedEnv(self.env, self.factory.id, self.spaces)
        self.observation = self.checked.reset(self.seed)
        self.generator = torch.Generator().manual_seed(derive_seed(self.seed, "policy"))

    def step(self, action: np.ndarray, command: np.ndarray) -> None:
        """Hold one decision. `action` is in [-1, 1], and `command` in the environment's units."""
        result, total, executed = self.result, 0.0, []
        for _ in range(self.factory.config.action_repeat):
            step = self.checked.step(command)
            self.observation = step.observation
            result.steps += 1
            total += step.reward
            result.max_reward = max(result.max_reward, step.reward)
            if step.success is not None:
                result.success = result.success or step.success
            executed.append(self._executed(step.executed_action, action, command))
            self.terminated, self.done = step.terminated, step.terminated or step.truncated
            if self.done:
                break
        result.total_reward += total
        unchanged = all(each is action for each in executed)
        self.actions.append(action if unchanged else np.array(executed, np.float32).mean(0))
        self.rewards.append(total)
        self._add_frame()
        if result.steps > LONGEST_EPISODE and not self.factory.time_limit:
            raise InputError(
                f"An episode of {self.factory.config.id} has not ended after {LONGEST_EPISODE} "
                "steps. Set env.max_episode_steps."
            )

    def take_verdict(self, success: bool, settings: RewardModelConfig) -> None:
        """Replace the last decision's reward. The reported return stays the environment's own."""
        self.rewards[-1] = settings.reward * success
        self.result.classifier_return = (self.result.classifier_return or 0) + self.rewards[-1]
        if success and settings.terminate:
            self.terminated = self.done = True

    def _executed(
        self, reported: np.ndarray | None, action: np.ndarray, command: np.ndarray
    ) -> np.ndarray:
        """What a person or a safety limit made of `action`, in [-1, 1]."""
        if reported is None:
            return action
        overridden = not np.array_equal(reported, command)
        self.result.overridden = (self.result.overridden or 0) + overridden
        low, high = np.array([self.spaces.action_low, self.spaces.action_high])
        return to_unit_range(reported.ravel(), low, high) if overridden else action

    def start_video(self) -> None:
        from rlplatform.envs.video import VideoRecorder

        if self.env.render_mode == "rgb_array":
            fps = self.env.metadata.get("render_fps") or 30
            self.video = VideoRecorder(fps / self.factory.config.action_repeat)
            self._add_frame()

    def _add_frame(self) -> None:
        try:
            if self.video:
                self.video.add(np.asarray(self.env.render()))
        except Exception as error:  # The score still counts if there is nothing to render with.
            self.video, self.result.video_error = None, f"{type(error).__name__}: {error}"

    def finish(self, keep: bool) -> EpisodeResult:
        if self.video:
            self.result.video = self.video.finish()
        if keep:
            actions, rewards = np.stack(self.actions), np.array(self.rewards, np.float32)
            observations, extras = _stacked(self.observations), _stacked(self.extras)
            self.result.episode = Episode(observations, actions, rewards, self.terminated, extras)
        return self.result


def _row(batch: Mapping[str, torch.Tensor], index: int) -> dict[str, np.ndarray]:
    return {key: x[index].cpu().numpy() for key, x in batch.items()}


def _stacked(steps: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {key: np.stack([step[key] for step in steps]) for key in steps[0]} if steps else {}


def _checked(decision: Decision, policy: Policy, count: int) -> Decision:
    """A mistake in a user's policy is named here."""
    name = f"{type(policy).__name__}.decide"
    if not isinstance(decision, Decision):
        raise TypeError(f"{name} must return rl.Decision(action, state), not {brief(decision)}.")
    shapes = {"action": (policy.spaces.action_size,), "state": (policy.state_size,)}
    expected = {key: [count, *shape] for key, shape in {**shapes, **policy.extra_shapes}.items()}
    tensors = {"action": decision.action, "state": decision.state, **decision.extras}
    if (found := {key: list(x.shape) for key, x in tensors.items()}) != expected:
        raise ValueError(
            f"{name} returned the shapes {found}. By the action space, `state_size` and "
            f"`extra_shapes`, they have to be {expected}."
        )
    return decision._replace(action=bounded(decision.action))
