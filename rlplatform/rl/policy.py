"""The acting half of an agent: observations in, bounded actions out."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from rlplatform.core.errors import Diverged, InputError
from rlplatform.core.spaces import Spaces, find_task
from rlplatform.nn.growing import widen, with_means
from rlplatform.nn.portable import Call, Portable, exporting, fail_unless, finite_rows
from rlplatform.nn.prepare import (
    Observation,
    as_tensor,
    prepare_image,
    prepare_state,
    prepared_shapes,
    with_task,
)


class Decision(NamedTuple):
    """What a policy decides for a batch of B environments."""

    action: Tensor  # [B, A], in [-1, 1]
    state: Tensor  # [B, state_size], which the next decision is given
    extras: Mapping[str, Tensor] = MappingProxyType({})  # each [B, ...], stored in replay


class Policy(Portable):
    """A policy as a robot uses it: raw observations in, the environment's actions out.

    A subclass supplies `decide`, a deterministic function of the noise that it is given.
    """

    state_size = 0  # numbers that it remembers from one decision to the next
    frames = 1  # images that it stacks in its state, and that a batch therefore has to reach back
    extra_shapes: Mapping[str, tuple[int, ...]] = {}  # of one decision's extras
    _replan_every = 1  # the decisions of a plan that it carries out
    _remedy_for_slowness = "Or use a faster device, or a smaller policy."

    def __init__(self, config: Any, spaces: Spaces) -> None:
        super().__init__()
        self.spaces, self.action_repeat = spaces, config.steps_per_decision
        self.shapes = prepared_shapes(spaces, config.largest_image_side)
        self.noise_size = spaces.action_size  # standard normal draws that one decision is given
        self.tasks = tuple(task.name for task in spaces.tasks)  # empty without `env.tasks`
        self._task: int | None = None if len(spaces.tasks) > 1 else 0  # the one that it acts in
        if len(spaces.tasks) == 1:
            self.action_repeat = spaces.tasks[0].action_repeat
        self.reset()

    @abstractmethod
    def decide(
        self, observation: Observation, state: Tensor, noise: Tensor, explore: bool
    ) -> Decision:
        """Act on a batch of prepared observations. An episode starts from a state of zeros."""

    def _plan(
        self, seen: Sequence[Observation], skipped: int, state: Tensor, noise: Tensor, explore: bool
    ) -> tuple[Tensor, Tensor]:
        """For a robot in real time: the actions [n, A] that it intends from now on, and its state.

        `seen` has the last `frames` observations. It was not asked at the last `skipped` decisions.
        """
        return self.decide(seen[-1], state, noise, explore)[:2]

    @property
    def _plans(self) -> bool:
        """Whether a planner improves on a policy network that could also act alone."""
        return False

    @contextmanager
    def _without_planner(self) -> Iterator[None]:
        yield

    def set_step(self, step: int) -> None:
        """Follow the run's step. Collectors see only what is kept in parameters and buffers."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def for_task(self, name: str) -> Self:
        """A policy that shares these weights, and sees and acts as that task's environment does."""
        policy = copy(self)
        policy._task = find_task(name, [task.name for task in self.spaces.tasks])
        policy.action_repeat = self.spaces.tasks[policy._task].action_repeat
        policy.reset()
        return policy

    def action_mask(self, state: Tensor) -> Tensor:
        """[..., A] for prepared states: 1 for the actions that their task has, 0 for padding."""
        spaces, sizes = self.spaces, [0] * self.spaces.task_slots
        if not spaces.tasks:
            return state.new_ones(*state.shape[:-1], spaces.action_size)
        for task in spaces.tasks:
            sizes[task.index] = task.spaces.action_size
        size = (state[..., -len(sizes) :] * state.new_tensor(sizes)).sum(-1, keepdim=True)
        return (torch.arange(spaces.action_size, device=state.device) < size).to(state.dtype)

    def adapt_weights(self, weights: dict[str, Tensor], stored: Spaces) -> dict[str, Tensor]:
        """Fit the weights of a many-task run with the spaces `stored` to this policy's tasks.

        A linear layer on the state gets zeros for new values, and a new task the others' mean.
        """
        if stored.action_size != self.spaces.action_size:
            raise InputError(
                f"init_from: that run's tasks have up to {stored.action_size} action(s), and a new "
                f"one has {self.spaces.action_size}. Train from the start with that task in "
                f"env.tasks, or define {type(self).__name__}.adapt_weights."
            )
        old, new = prepared_shapes(stored, None)["state"][0], self.shapes["state"][0]
        known, slots, weights = [x.index for x in stored.tasks], self.spaces.task_slots, {**weights}
        for key, own in self.state_dict().items():
            if key in weights and (weights[key].shape[1:], own.shape[1:]) == ((old,), (new,)):
                states, tasks = weights[key].tensor_split([old - stored.task_slots], 1)
                states = widen(states, 1, [states.shape[1]], [new - slots])
                weights[key] = torch.cat([states, with_means(tasks.T, known, slots).T], 1)
        return weights

    def _joint_names(self) -> dict[str, list[str]]:
        """Its dataset's `joints` and `state_joints`, if it knows them."""
        return {}

    def _action_error(self, observation: Observation, chosen: Tensor, recorded: Tensor) -> Tensor:
        """The mean squared difference of actions [B, A], without their padding."""
        error = (chosen - recorded).square()
        if not self.spaces.tasks:
            return error.mean()
        mask = self.action_mask(observation["state"])
        return (error * mask).sum() / mask.sum()

    @property
    def _chosen(self) -> int:
        if self._task is None:
            names = [task.name for task in self.spaces.tasks]
            raise InputError(
                f"This policy has the tasks {', '.join(names)}. Choose one first, as in "
                f"policy = policy.for_task({names[0]!r})."
            )
        return self._task

    @property
    def _own_spaces(self) -> Spaces:
        """Those of the environment that it acts in."""
        return self.spaces.of_task(self._chosen)

    @torch.no_grad()
    def forward(self, observation: Any, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """One decision for a batch of observations. Hold it for `action_repeat` steps.

        Pass the returned state to the next call; None or zeros start an episode. It raises an
        error rather than act on, or return, a number that is not finite.
        """
        prepared = self.prepare(observation)
        some = next(iter(prepared.values()))
        if state is None:
            state = torch.zeros(some.shape[0], self.state_size, device=some.device)
        noise = torch.randn(some.shape[0], self.noise_size, device=some.device)
        decision = self.decide(prepared, state, noise, explore=False)
        action = self.to_environment(bounded(decision.action))
        given = (as_tensor(each.pick(observation)) for each in self._own_spaces.inputs)
        finite = finite_rows(action, *given)
        if exporting():
            action = fail_unless(finite, action, "The observation or the action is not finite.")
        elif not finite.all():
            raise self._not_finite(observation, state)
        return action, decision.state

    def _not_finite(self, observation: Any, state: Tensor) -> Exception:
        inputs = {x.name: as_tensor(x.pick(observation)) for x in self._own_spaces.inputs}
        for name, x in (*inputs.items(), ("the state that was passed in", state)):
            if not x.isfinite().all():
                return InputError(
                    f"There is NaN or infinity in {name}, so the policy has not acted. Hold the "
                    "robot still, and check where that value came from."
                )
        return Diverged(
            "The policy's action is NaN, so it has not been returned. Either training diverged, "
            "or this observation is far larger than any that the policy was trained on."
        )

    def reset(self) -> None:
        """Start an episode for `act`."""
        self._state: Tensor | None = None
        self._held: list[np.ndarray] = []

    def act(self, observation: Any) -> np.ndarray:
        """The action for one environment's observation. Call it at every step."""
        if not self._held:
            action, self._state = self(self.batch_of_one(observation), self._state)
            self._held = [action[0].cpu().numpy()] * self.action_repeat
        return self._held.pop().copy()[() if self.spaces.choices else ...]

    def batch_of_one(self, observation: Any) -> dict[str, Tensor]:
        return {x.name: as_tensor(x.pick(observation))[None] for x in self._own_spaces.inputs}

    def prepare(self, observation: Any, task: int | None = None) -> Observation:
        """From a batch of one task's raw observations to a state and images, as in `shapes`."""
        device, states, task = self.device, [], self._chosen if task is None else task
        prepared: Observation = {}
        for each in self.spaces.of_task(task).inputs:
            x = as_tensor(each.pick(observation)).to(device)
            if x.ndim != len(each.shape) + 1 or tuple(x.shape[1:]) != each.shape:
                raise InputError(
                    f"A batch of {each.name} has shape {list(x.shape)}, and the model expects "
                    f"{['batch', *each.shape]}. `act` takes one observation, and calling the "
                    "model takes a batch."
                )
            if each.kind == "image":
                key = f"image{len(prepared)}"
                prepared[key] = prepare_image(x, each, self.shapes[key][1:])
            else:
                states.append(prepare_state(x, each))
            if each.kind == "category" and not (exporting() or states[-1].any(1).all()):
                raise InputError(
                    f"{each.name} is not one of the model's categories. Give a whole number from "
                    f"{each.low:g} to {each.high:g}."
                )
        if self.spaces.tasks:
            state = torch.cat(states, 1) if states else torch.zeros(x.shape[0], 0, device=device)
            states = [with_task(state, task, self.spaces)]
        return prepared | ({"state": torch.cat(states, 1)} if states else {})

    def to_environment(self, action: Tensor, task: int | None = None) -> Tensor:
        spaces = self._own_spaces if task is None else self.spaces.of_task(task)
        return to_environment(action[:, : spaces.action_size], spaces)

    def example_inputs(self) -> tuple[Any, Tensor]:
        inputs = self.spaces.of_task(self._task or 0).inputs
        batch = {
            each.name: torch.full((2, *each.shape), each.low, dtype=getattr(torch, each.dtype))
            for each in inputs
        }
        observation = batch if inputs[0].path else batch["observation"]
        return observation, torch.zeros(2, self.state_size)

    def _exported_call(self) -> Call:
        spaces, batch, ranges = self._own_spaces, {}, {}
        for each in spaces.inputs:
            whole = torch.int64 if each.kind == "category" else None
            pixels = torch.uint8 if (each.kind, each.dtype) == ("image", "uint8") else None
            dtype = whole or pixels or torch.float32
            batch[each.name] = torch.full((2, *each.shape), each.low, dtype=dtype)
            if each.kind != "state":
                ranges[f"observation/{each.name}" if each.path else each.name] = each.low, each.high
        observation = batch if spaces.inputs[0].path else batch["observation"]
        low, high = np.reshape([spaces.action_low, spaces.action_high], (2, *spaces.action_shape))
        about = {
            "state_shape": [1, self.state_size],
            "action_repeat": self.action_repeat,
            "action_low": low.tolist(),
            "action_high": high.tolist(),
        }
        if self.spaces.tasks:
            about["task"] = self.spaces.tasks[self._chosen].name
        if spaces.pace and spaces.pace[0]:
            about["dataset_fps"] = spaces.pace[0]
        arguments = {"observation": observation, "state": torch.zeros(2, self.state_size)}
        return Call(arguments, self, self, ("action", "next_state"), ranges, about=about)


@contextmanager
def evaluating(policy: Policy) -> Iterator[None]:
    """Turn dropout and the like off for a while, and then put each module back as it was."""
    modes = {module: module.training for module in policy.modules()}
    policy.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def bounded(action: Tensor) -> Tensor:
    """Clip to [-1, 1]. Infinity becomes NaN, which is refused, and not the largest action."""
    if not action.is_floating_point():
        return action  # the number of a discrete choice
    return torch.where(action.isfinite(), action.clamp(-1.0, 1.0), torch.nan)


def to_environment(action: Tensor, spaces: Spaces) -> Tensor:
    """From [B, A] in [-1, 1], or choices' numbers, to the action space's own values and shape."""
    if spaces.choices:
        return action[:, 0] + int(spaces.action_low[0])
    dtype = torch.float32 if action.is_mps else getattr(torch, spaces.action_dtype)
    low, high = torch.tensor(
        [spaces.action_low, spaces.action_high], dtype=dtype, device=action.device
    )
    scaled = torch.lerp(low, high, (action.to(dtype) + 1) / 2).clamp(low, high)
    return scaled.reshape(action.shape[0], *spaces.action_shape)
