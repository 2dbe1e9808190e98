"""BMPC's world model: TD-MPC2's, with state values and a policy that is a plain Gaussian."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from rlplatform.algorithms.tdmpc.model import Shapes
from rlplatform.algorithms.tdmpc.tdmpc2_model import TDMPC2Model

if TYPE_CHECKING:
    from rlplatform.algorithms.tdmpc.config import WorldModelConfig

LOWEST_LOG_STD, HIGHEST_LOG_STD = -3.0, 1.0


class BMPCModel(TDMPC2Model):
    """Its ensemble `q` is given no action, so each member is a V(z)."""

    imitates_planner = True

    def __init__(self, config: WorldModelConfig, shapes: Shapes, actions: int) -> None:
        super().__init__(config, shapes, actions, q_sees_actions=False)

    def gaussian(self, z: Tensor, lowest: float = LOWEST_LOG_STD) -> tuple[Tensor, Tensor]:
        """The policy's μ and log σ, each [..., A]."""
        mean, x = self.policy(z).tanh().chunk(2, -1)
        return mean, lowest + (HIGHEST_LOG_STD - lowest) * (x + 1) / 2

    def pi(self, z: Tensor, eps: Tensor, lowest: float = LOWEST_LOG_STD) -> Tensor:
        mean, log_std = self.gaussian(z, lowest)
        return self.masked(z, (mean + log_std.exp() * eps).clamp(-1.0, 1.0))

    def values(self, z: Tensor, a: Tensor) -> Tensor:
        return self.q(z, no_action(z))

    def final_values(self, z: Tensor, eps: Tensor) -> Tensor:
        return self.q(z, no_action(z))


def no_action(z: Tensor) -> Tensor:
    return z[..., :0]
