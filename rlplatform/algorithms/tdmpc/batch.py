"""Getting a batch ready for TD-MPC's update, and making every random draw that the update needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rlplatform.nn.augment import draw_offsets, shift
from rlplatform.nn.learners import Learners
from rlplatform.nn.transfer import send
from rlplatform.rl.agent import Batch

if TYPE_CHECKING:
    from rlplatform.algorithms.tdmpc.config import TDMPCConfig


class LossDraws(NamedTuple):
    eps: Tensor | None  # [H or H+1, B, A], for the policy's actions
    pair: Tensor  # [2], distinct members of the Q ensemble
    kept: Tensor | None  # [E, H·B or (H+1)·B, M] of bool, the units that dropout keeps


class Draws(NamedTuple):
    """Made before an update, which is then a fixed sequence of operations on tensors."""

    absorbing_actions: Tensor | None  # [H, B, A], taken after a termination
    offsets: dict[str, Tensor]  # [2, (H+1)·B] for each camera
    model: LossDraws
    policy: LossDraws
    expectile: Tensor | None = None  # FOWM's κ and 1 − κ, where their schedule stands
    policy_is_due: Tensor | bool = True  # BMPC's policy sits out the updates of the warm-up.


def draw(
    config: TDMPCConfig,
    batch: Batch,
    seed: int,
    *,
    augment: bool,
    policy_noise: bool = True,
    dropout: float = 0,
) -> Draws:
    """The order of the draws decides a run's result, so a new one has to come last."""
    (H, B, A), device, E = batch.action.shape, batch.action.device, config.model.q_count
    generator = torch.Generator().manual_seed(seed)
    # Dropout's draws are too many to send, so they are made on the device.
    on_device = torch.Generator(device).manual_seed(seed + 1) if dropout else None

    def for_a_loss(T: int) -> LossDraws:
        eps = kept = None
        if policy_noise:
            eps = send(torch.randn(T, B, A, generator=generator), device)
        if dropout:
            shape = E, T * B, config.model.hidden
            kept = torch.rand(shape, generator=on_device, device=device) >= dropout
        return LossDraws(eps, send(torch.randperm(E, generator=generator)[:2], device), kept)

    actions = None
    if config.absorbing:
        actions = send(2 * torch.rand(H, B, A, generator=generator) - 1, device)
    offsets = {
        key: send(draw_offsets((H + 1) * B, _pad(x), generator), device)
        for key, x in sorted(batch.observations.items())
        if key != "state" and augment and config.shift
    }
    return Draws(actions, offsets, for_a_loss(H), for_a_loss(H + 1))


def share_of_draws(draw: Callable[[Batch], Draws], batch: Batch, learners: Learners) -> Draws:
    """Draw for the whole batch as one learner would, and keep what is for this one's windows."""
    if learners.count == 1:
        return draw(batch)
    B = len(batch.weight) * learners.count

    def widen(x: Tensor) -> Tensor:
        """Draws depend only on shapes, so a repeated window can stand in for the others'."""
        return x[:1].expand(B) if x.ndim == 1 else x[:, :1].expand(-1, B, *x.shape[2:])

    def share(x: Tensor) -> Tensor:
        """Axis 1 runs over the windows, once or for one step after another."""
        if x.ndim < 2:  # Such a draw, like the pair of Q's members, holds for every window.
            return x
        return learners.share(x.unflatten(1, (-1, B)), 2).flatten(1, 2)

    return tree_map_only(Tensor, share, draw(tree_map_only(Tensor, widen, batch)))


def absorb(batch: Batch, actions: Tensor | None) -> Batch:
    """Go on past a termination with these `actions`. They earn nothing, and the state stays."""
    if actions is None:
        return batch
    ended = (batch.terminated & batch.mask).cumsum(0) > 0
    after = ended & ~batch.mask
    return batch._replace(
        action=torch.where(after[..., None], actions, batch.action),
        reward=batch.reward * ~after,
        terminated=ended,
        mask=batch.mask | after,
    )


def stack_frames(batch: Batch, offsets: dict[str, Tensor]) -> dict[str, Tensor]:
    """Observations [H+1, B, ...], with images stacked over their frames and shifted."""
    stacked, length = dict(batch.observations), len(batch.action) + 1
    for key in stacked.keys() - {"state"}:
        frames = range(len(stacked[key]) - length + 1)
        stacked[key] = torch.cat([stacked[key][i : i + length] for i in frames], 2)
        if key in offsets:
            stacked[key] = shift(stacked[key], _pad(stacked[key]), offsets[key])
    return stacked


def can_act(batch: Batch) -> Tensor:
    """[H+1, B]: the latents that the episode reached, and at which it had not terminated."""
    return torch.cat([batch.mask[:1], batch.mask & ~batch.terminated])


def _pad(images: Tensor) -> int:
    return min(images.shape[-2:]) // 21
