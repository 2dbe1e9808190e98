"""TD-MPC's policy, which plans. Collectors run it, and `rlplatform.load` returns it."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map

from rlplatform.algorithms.tdmpc import planner
from rlplatform.algorithms.tdmpc.model import LatentModel
from rlplatform.algorithms.tdmpc.relative import Steps
from rlplatform.algorithms.tdmpc.scorer import TOGETHER, Scorer, is_worthwhile
from rlplatform.algorithms.tdmpc.tasks import TaskContext, adapt_weights
from rlplatform.core import schedule
from rlplatform.core.spaces import Spaces
from rlplatform.nn.graphs import Graphs
from rlplatform.nn.int8 import has_int8
from rlplatform.nn.portable import Call, exporting
from rlplatform.nn.precision import NARROWEST, bf16_if, tf32_if
from rlplatform.nn.prepare import Observation
from rlplatform.rl.policy import Decision, Policy

if TYPE_CHECKING:
    from rlplatform.algorithms.tdmpc.config import TDMPCConfig

log = logging.getLogger(__name__)
CHANGE_OF_NOISE = 2 / 3  # the mean distance between two actions that are uniform in [-1, 1]


class PlanningPolicy(Policy):
    """Its state is the last plan's mean and, where needed, the last action and earlier frames."""

    step: Tensor  # where the schedules stand
    _min_std: Tensor  # a tensor, because a number would become a constant of a compiled graph
    _remedy_for_slowness = (
        "Or divide planner.samples or planner.iterations by that much, let planner.budget_ms "
        "choose them, use a faster device, or act from the policy alone with planner.enabled=false."
    )

    def __init__(
        self, config: TDMPCConfig, spaces: Spaces, make_model: Callable[..., LatentModel]
    ) -> None:
        super().__init__(config, spaces)
        self.config, self.frames, A = config, config.model.frames, spaces.action_size
        shapes, tasks = dict(self.shapes), None
        if spaces.tasks:
            tasks = TaskContext(config, spaces)
            shapes |= {"state": (shapes["state"][0] - tasks.count,), "task": (tasks.width,)}
        self.model = make_model(config, shapes, A)
        self.model.tasks = tasks
        if config.planner.trust_region:
            self.model.trust_region_unit = torch.ones(A)  # until the dataset has been measured

        if self.model.imitates_planner:
            self.extra_shapes = {"expert": (2, A)}
        self.relative = Steps(spaces, config._position) if config._position else None

        self._compile, self._precision = config.compile, config.precision
        self._int8 = config.planner.int8 and config.model.hidden >= NARROWEST and has_int8()
        if config.planner.int8 and not self._int8:
            log.warning(
                f"planner.int8 has no effect: it needs a model.hidden of {NARROWEST} or more, and "
                "a build of torch with int8 layers."
            )
        self._horizons = config.planner.horizon or config.horizon
        self._longest = int(max(schedule.parse(self._horizons)[:2]))
        noise = planner.noise_shapes(config, self._longest, A).values()
        self.noise_size = sum(map(math.prod, noise)) if config.planner.enabled else A
        earlier = config.model.frames - 1
        self._stacked = [key for key in self.shapes if key != "state" and earlier]
        # The 1 is a flag, set once the episode has had its first frame.
        frames = [earlier * math.prod(self.shapes[key]) for key in self._stacked]
        last_action = [A] if config.planner.smoothing else []
        self._state_parts = [self._longest * A, 1, *frames, *last_action]
        self.state_size = sum(self._state_parts)

        self.register_buffer("step", torch.zeros((), dtype=torch.int64))
        self.register_buffer("_min_std", torch.zeros(()), persistent=False)
        self._graphs = Graphs()
        self.set_step(0)
        self.register_load_state_dict_post_hook(_follow_step)

    def set_step(self, step: int) -> None:
        self.step.fill_(step)
        self._horizon = int(schedule.value_at(self._horizons, step))
        if self.config.clone_first and not self.config._is_past_warmup(step):
            self._horizon = 0  # There is no model to plan with yet.
        self._min_std.fill_(schedule.value_at(self.config.planner.min_std, step))

    @property
    def device(self) -> torch.device:
        return self.step.device

    @property
    def _plans(self) -> bool:
        return bool(self.config.planner.enabled and self._horizon)

    @contextmanager
    def _without_planner(self) -> Iterator[None]:
        horizon, self._horizon = self._horizon, 0
        try:
            yield
        finally:
            self._horizon = horizon

    def adapt_weights(self, weights: dict[str, Tensor], stored: Spaces) -> dict[str, Tensor]:
        return adapt_weights(weights, stored, self)

    @torch.no_grad()
    def decide(
        self, observation: Observation, state: Tensor, noise: Tensor, explore: bool
    ) -> Decision:
        scorer, B = self._scorer(state), state.shape[0]
        with tf32_if(self._precision, state.device):
            if scorer or not (self._compile and self._plans):
                return self._decide(observation, state, noise, explore, self._horizon, scorer)
            # Episodes end at different times, and each size of batch would be compiled anew. So on
            # a CPU they take turns, and a GPU's batch is filled up to a power of two.
            size = 1 if state.is_cpu else 1 << (B - 1).bit_length()
            turns, key = [], self.model.predicts_termination
            for start in range(0, B, size):
                turn = tree_map(partial(_rows, start, size), (observation, state, noise))
                turns.append(self._graphs.run(self._decide, *turn, explore, self._horizon, key=key))
        return tree_map(lambda *each: torch.cat(each)[:B], *turns)

    def _plan(
        self, seen: Sequence[Observation], skipped: int, state: Tensor, noise: Tensor, explore: bool
    ) -> tuple[Tensor, Tensor]:
        """After the first action come those of the plan's mean."""
        A, now = self.spaces.action_size, dict(seen[-1])
        mean, started, *history = state.split(self._state_parts, dim=1)
        mean = F.pad(mean, (0, skipped * A))[:, skipped * A :]
        for index, key in enumerate(self._stacked):
            history[index] = torch.cat([each[key].flatten(1).float() for each in seen[:-1]], 1)
            now[key] = torch.cat([each[key].float() for each in seen], 1)
        state = torch.cat([mean, started, *history], 1)
        action, state, _ = self.decide(seen[-1], state, noise, explore)
        if not self._plans:
            return action, state
        mean = state[:, : self._horizon * A].unflatten(1, (-1, A))
        if self.config.planner.trust_region:
            region = planner.trust_region(self.model, self.config, self.model.encode(now), mean)
            mean = region.actions(mean[:, :, None])[:, :, 0] if region else mean
        if self.relative:  # They start where the arm is now, so it slows if it has to follow them.
            mean = self.relative.to_actions(mean, now["state"][:, None])
        return torch.cat([action.float(), mean[0, 1:]]), state

    def _decide(
        self,
        observation: Observation,
        state: Tensor,
        noise: Tensor,
        explore: bool,
        horizon: int,
        scorer: Scorer | None = None,
    ) -> Decision:
        mean, started, *history = state.split(self._state_parts, dim=1)
        observation = dict(observation)
        for index, key in enumerate(self._stacked):
            frame = observation[key].flatten(1).float()
            filled = frame.repeat(1, self.config.model.frames - 1)  # The first frame stands in.
            stack = torch.cat([torch.where(started > 0, history[index], filled), frame], 1)
            history[index] = stack[:, frame.shape[1] :]
            observation[key] = stack.unflatten(1, (-1, *self.shapes[key][1:]))

        model, config = self.model, self.config
        expert = state.new_zeros(state.shape[0], 2, model.action_size)  # N(0, 1), unless it plans
        with bf16_if("fp32" if scorer else self._precision):
            z = model.encode(observation)
            if not horizon:  # The noise is the planner's floor, as TD-MPC2's own σ is untrained.
                std = self._min_std if explore else 0.0
                action = (model.mean_action(z) + std * noise[:, : model.action_size]).clamp(-1, 1)
            elif config.planner.enabled:
                start = planner.warm_start(mean.unflatten(1, (self._longest, -1)), horizon)
                action, mean, expert = planner.plan(
                    model, config, z, start, self._min_std, noise, explore, scorer
                )
                mean = F.pad(mean, (0, 0, 0, self._longest - horizon)).flatten(1)
            else:
                action = model.pi(z, noise) if explore else model.mean_action(z)
        if config.planner.smoothing:
            share: Any = config.planner.smoothing
            if model.trust_region_unit is not None:  # Smooth only as far as the data is smooth.
                share = share * (1 - model.trust_region_unit / CHANGE_OF_NOISE).clamp(min=0.0)
            smoothed = action.float().lerp(history[-1], share)
            action = history[-1] = torch.where(started > 0, smoothed, action)
        if self.relative:
            action = self.relative.to_actions(action.float(), observation["state"])
        state = torch.cat([mean, torch.ones_like(started), *history], 1)
        return Decision(action, state, {"expert": expert.float()} if self.extra_shapes else {})

    def _scorer(self, x: Tensor) -> Scorer | None:
        usable = self._plans and x.is_cpu and self._min_std.dtype == torch.float32
        wanted = self._int8 or (is_worthwhile(self.config) and self._precision != "bf16")
        if usable and wanted and not exporting():
            return Scorer(self.model, self.config, self._int8)
        together = self._precision != "bf16" and not exporting()  # Many small plans add up.
        if usable and together and is_worthwhile(self.config, len(x)):
            return Scorer(self.model, self.config, int8=False, together=TOGETHER)
        return None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._graphs = Graphs()  # A graph holds the tensors that this is about to replace.
        return super()._apply(fn, recurse)

    def _exported_call(self) -> Call:
        # An export is the readable planner in float32, and is checked against that.
        self._int8, self._compile, self._precision = False, False, "fp32"
        call, keys = super()._exported_call(), ("enabled", "iterations", "samples")
        sizes = {key: getattr(self.config.planner, key) for key in keys}
        return replace(call, about={**call.about, "planner": sizes})


def _rows(start: int, count: int, x: Tensor) -> Tensor:
    x = x[start : start + count]
    return torch.cat([x, x.new_zeros(count - len(x), *x.shape[1:])])


def _follow_step(policy: PlanningPolicy, incompatible_keys: object) -> None:
    policy.set_step(int(policy.step))
