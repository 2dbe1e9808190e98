"""The policy as a robot uses it. It keeps its own history and the rest of its chunk."""

from __future__ import annotations

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from inspect import unwrap
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from rlplatform.algorithms.imitation.coordinates import nearest_turn
from rlplatform.algorithms.imitation.layout import Layout
from rlplatform.algorithms.imitation.network import Network
from rlplatform.core.errors import InputError
from rlplatform.nn.backbones import Pretrained
from rlplatform.nn.portable import Call, exporting
from rlplatform.nn.prepare import Observation
from rlplatform.rl.policy import Decision, Policy, bounded

if TYPE_CHECKING:
    from rlplatform.algorithms.imitation.config import ImitationConfig


class ChunkPolicy(Policy):
    """Most decisions only take the next action of a chunk, and cost almost nothing."""

    bounds: Tensor
    _remedy_for_slowness = (
        "Or use a faster device, fewer model.sampling_steps, a longer model.chunk or a smaller "
        "model.image_size."
    )

    def __init__(
        self, config: ImitationConfig, layout: Layout, network: Network, frozen: Pretrained | None
    ) -> None:
        """`frozen` gives the features that `network` was trained on, if it has no backbone."""
        super().__init__(config, layout.spaces)
        self.network, self.frozen, self._layout, self._model = network, frozen, layout, config.model
        self.register_buffer("bounds", torch.tensor(layout.bounds), persistent=False)
        self.tasks, self.joints = layout.tasks, layout.joints
        self._doing: Tensor | int | None = None if layout.tasks else 0
        self.noise_size = network.head.noise_size
        self.frames, self._replan_every = config.model.history, config.model.executed
        H, past = config.model.chunk, config.model.history - 1
        self._memory = {  # the parts of the state
            "started": (1,),
            "left": (1,),  # the actions to carry out before the next chunk
            "plan": (H, layout.spaces.action_size),  # the actions to come, in [-1, 1]
            "weight": (H, 1),  # with `model.ensemble`, the total of the chunks in each of those
            "count": (H, 1),  # and their number
            **{key: (past, *shape) for key, shape in self.shapes.items() if past},
        }
        self.state_size = sum(math.prod(shape) for shape in self._memory.values())

    def for_task(self, name: str | int) -> Self:
        """A policy that shares these weights, and does the task with that text or number."""
        return self._told(self._layout.task_number(name))

    def forward(self, observation: Any, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        # Under a `no_grad`, torch.export loses a loop inside `torch.cond`, such as diffusion's.
        forward = unwrap(Policy.forward) if exporting() else Policy.forward
        return forward(self, observation, state)

    def decide(
        self, observation: Observation, state: Tensor, noise: Tensor, explore: bool
    ) -> Decision:
        memory = self._unpacked(state)
        history = self._history(observation, memory)

        due = memory["left"] < 0.5
        chunk = self._chunk_if(due.any(), history, noise)
        weight, count = memory["weight"].clamp(min=0), memory["count"].clamp(min=0)
        if (decay := self._model.ensemble) is not None:
            added = (-decay * count).exp() * due[:, :, None]
            weight, count = weight + added, count + due[:, :, None]
            chunk = torch.lerp(memory["plan"], chunk, added / weight.clamp(min=1e-30))
        plan = torch.where(due[:, :, None], chunk, memory["plan"])

        left = torch.where(due, float(self._model.executed), memory["left"]) - 1
        ahead = [F.pad(x[:, 1:], (0, 0, 0, 1)) for x in (plan, weight, count)]
        past = [history[key][:, 1:] for key in self.shapes if key in memory]
        kept = [torch.ones_like(left), left, *ahead, *past]
        return Decision(plan[:, 0], torch.cat([x.flatten(1) for x in kept], 1))

    def _plan(
        self, seen: Sequence[Observation], skipped: int, state: Tensor, noise: Tensor, explore: bool
    ) -> tuple[Tensor, Tensor]:
        memory = self._unpacked(state)
        for key in ("plan", "weight", "count"):
            memory[key] = F.pad(memory[key], (0, 0, 0, skipped))[:, skipped:]
        for key in (key for key in self.shapes if key in memory):
            memory[key] = torch.stack([each[key].float() for each in seen[:-1]], 1)
        memory |= {"started": torch.ones_like(state[:, :1]), "left": torch.zeros_like(state[:, :1])}
        state = torch.cat([x.flatten(1) for x in memory.values()], 1)
        action, state, _ = self.decide(seen[-1], state, noise, explore)
        return torch.cat([action, self._unpacked(state)["plan"][0, :-1]]), state

    def _joint_names(self) -> dict[str, list[str]]:
        state = self._layout.state_joints.get("observation.state", ())
        names = {"joints": self.joints, "state_joints": state}
        # Where a dataset names nothing, a value is called after its column, as in `action[0]`.
        return {key: list(x) for key, x in names.items() if x and not x[0].endswith("]")}

    def _unpacked(self, state: Tensor) -> dict[str, Tensor]:
        sizes = [math.prod(shape) for shape in self._memory.values()]
        parts = zip(self._memory.items(), state.split(sizes, 1), strict=True)
        return {key: x.unflatten(1, shape) for (key, shape), x in parts}

    def _history(self, observation: Observation, memory: dict[str, Tensor]) -> Observation:
        """Each input as [B, T, ...]. An episode's first observation stands for those before it."""
        history = {key: x.float()[:, None] for key, x in observation.items()}
        for key in (key for key in history if key in memory):
            started = memory["started"].view(-1, *[1] * (history[key].ndim - 1)) > 0.5
            history[key] = torch.cat([memory[key].where(started, history[key]), history[key]], 1)
        return history

    def _chunk_if(self, due: Tensor, history: Observation, noise: Tensor) -> Tensor:
        """A new chunk [B, H, A] if one is due, and otherwise zeros."""
        if self._doing is None:
            raise InputError(
                f"This policy has the tasks {self._layout.listed_tasks}. Choose one first, as in "
                "policy = policy.for_task(0)."
            )
        cameras = [x for key, x in history.items() if key != "state"]
        states = history["state"] if "state" in history else cameras[0].flatten(2)[:, :, :0].clone()
        task = torch.zeros(states.shape[0], dtype=torch.int64, device=states.device) + self._doing

        def predict(states: Tensor, task: Tensor, noise: Tensor, *cameras: Tensor) -> Tensor:
            return self._chunk(states, cameras, task, noise).contiguous()

        def skip(states: Tensor, task: Tensor, noise: Tensor, *cameras: Tensor) -> Tensor:
            return states.new_zeros(states.shape[0], *self._memory["plan"])

        if exporting():
            return torch.cond(due, predict, skip, (states, task, noise, *cameras))
        return (predict if due else skip)(states, task, noise, *cameras)

    def _chunk(
        self, states: Tensor, cameras: Sequence[Tensor], task: Tensor, noise: Tensor
    ) -> Tensor:
        if self.frozen:
            features = [self.frozen(x.flatten(0, 1).expand(-1, 3, -1, -1)) for x in cameras]
            cameras = [x.unflatten(0, (-1, self._model.history)) for x in features]
        low, high = self.bounds[0], self.bounds[1]
        chunk = self.network.sample(states, cameras, task, noise)
        chunk = nearest_turn(chunk, (low + high) / 2, self._layout.conventions.action_angles)
        return bounded((2 * chunk - low - high) / (high - low).where(high > low, torch.inf))

    def _told(self, task: Tensor | int) -> Self:
        policy = copy(self)
        policy._doing = task
        policy.reset()
        return policy

    def _exported_call(self) -> Call:
        call, model = super()._exported_call(), self._model
        about = {
            "joints": self.joints,
            "state_joints": self._layout.state_joints,
            "history": model.history,
            "chunk": model.chunk,
            "execute": model.executed,
        }
        call = replace(call, about={**call.about, **about})
        if self._doing is not None:
            return call

        def act(observation: Any, state: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
            return self._told(task)(observation, state)

        return replace(
            call,
            arguments={**call.arguments, "task": torch.zeros(2, dtype=torch.int64)},
            traced=act,
            source=act,
            ranges={**call.ranges, "task": (0, len(self.tasks) - 1)},
            about={**call.about, "tasks": self.tasks},
        )
