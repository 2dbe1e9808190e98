"""The acting half of the agent. Collectors run it, and `rlplatform.load` returns it."""

from __future__ import annotations

import logging
import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional as F

from rlplatform.algorithms.tdmpc import planner, schedule
from rlplatform.algorithms.tdmpc.model import LatentModel, WorldModel
from rlplatform.algorithms.tdmpc.model2 import WorldModel2
from rlplatform.algorithms.tdmpc.scorer import Scorer, is_worthwhile
from rlplatform.data.spaces import Spaces
from rlplatform.nn.controller import Controller
from rlplatform.nn.frozen import has_int8
from rlplatform.nn.portable import Call, exporting
from rlplatform.nn.prepare import Prepared

if TYPE_CHECKING:
    from rlplatform.algorithms.tdmpc.config import TDMPCConfig

log = logging.getLogger(__name__)


class Policy(Controller):
    """Its state is the last plan's mean and, if images are stacked, the frames before this one."""

    step: Tensor  # where the schedules stand

    def __init__(self, config: TDMPCConfig, spaces: Spaces) -> None:
        repeat = config.env.action_repeat if config.env.id else config.dataset.stride
        super().__init__(spaces, config.model.image_size, repeat)
        self.config = config
        A = spaces.action_size
        self.model: LatentModel = (
            WorldModel2(config.model, self.shapes, A)
            if config.variant == "tdmpc2"
            else WorldModel(config.model, self.shapes, A, with_value=config.variant == "fowm")
        )

        self._int8 = config.planner.int8 and has_int8()
        if config.planner.int8 and not self._int8:
            log.warning("This build of torch has no int8 layers, so the planner uses float32.")
        self._horizons = config.planner.horizon or config.horizon
        self._longest = int(max(schedule.parse(self._horizons)[:2]))
        shapes = planner.noise_shapes(config, self._longest, A).values()
        self.noise_size = sum(map(math.prod, shapes)) if config.planner.enabled else A
        earlier = config.model.frames - 1
        self._stacked = [key for key in self.shapes if key != "state" and earlier]
        # The 1 is a flag, set once the episode has had its first frame.
        frames = [earlier * math.prod(self.shapes[key]) for key in self._stacked]
        self._state_parts = [self._longest * A, 1, *frames]
        self.state_size = sum(self._state_parts)

        self.register_buffer("step", torch.zeros((), dtype=torch.int64))
        self.set_step(0)
        self.register_load_state_dict_post_hook(_follow_step)

    def set_step(self, step: int) -> None:
        self.step.fill_(step)
        self._horizon = int(schedule.value_at(self._horizons, step))
        self._min_std = float(schedule.value_at(self.config.planner.min_std, step))

    @torch.no_grad()
    def decide(
        self, seen: Prepared, state: Tensor, noise: Tensor, explore: bool
    ) -> tuple[Tensor, Tensor]:
        mean, started, *history = state.split(self._state_parts, dim=1)
        seen = dict(seen)
        for index, key in enumerate(self._stacked):
            frame = seen[key].flatten(1).float()
            filled = frame.repeat(1, self.config.model.frames - 1)  # The first frame stands in.
            stack = torch.cat([torch.where(started > 0, history[index], filled), frame], 1)
            history[index] = stack[:, frame.shape[1] :]
            seen[key] = stack.unflatten(1, (-1, *self.shapes[key][1:]))
        z = self.model.encode(seen)

        if self.config.planner.enabled:
            start = planner.warm_start(mean.unflatten(1, (self._longest, -1)), self._horizon)
            action, mean = planner.plan(
                self.model, self.config, z, start, self._min_std, noise, explore, self._scorer(z)
            )
            mean = F.pad(mean, (0, 0, 0, self._longest - self._horizon)).flatten(1)
        else:
            action = self.model.pi(z, (self.config._noise_scale() if explore else 0.0) * noise)
        return action, torch.cat([mean, torch.ones_like(started), *history], 1)

    def _scorer(self, z: Tensor) -> Scorer | None:
        plain = exporting() or (z.device.type, z.dtype) != ("cpu", torch.float32)
        if plain or not (self._int8 or is_worthwhile(self.config)):
            return None
        return Scorer(self.model, self.config, self._int8)

    def _exported_call(self) -> Call:
        self._int8 = False  # An export plans in float32, and is checked against that.
        return super()._exported_call()


def _follow_step(policy: Policy, incompatible_keys: object) -> None:
    policy.set_step(int(policy.step))
