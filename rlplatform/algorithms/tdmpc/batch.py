"""What an update is given: B windows of H transitions, time first, and every random draw."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from rlplatform.algorithms.tdmpc.tdmpc2_model import DROPOUT
from rlplatform.core.schedule import value_at
from rlplatform.nn.augment import draw_offsets, shift
from rlplatform.nn.transfer import send

if TYPE_CHECKING:
    from rlplatform.algorithms.tdmpc.config import TDMPCConfig


class Batch(NamedTuple):
    observations: dict[str, Tensor]  # state [H+1, B, S]; images [H+frames, B, C, h, w] of uint8
    action: Tensor  # [H, B, A]
    reward: Tensor  # [H, B]
    terminated: Tensor  # [H, B] of bool
    mask: Tensor  # [H, B] of bool, False past the episode's last transition
    weight: Tensor  # [B], from prioritised replay
    unseen: Tensor | None = None  # [H, B] of bool: a termination with no next observation on record

    def absorbed(self, anything: Tensor | None) -> Batch:
        """Go on past a termination: any action there earns nothing, and the state stays."""
        if anything is None:
            return self
        ended = (self.terminated & self.mask).cumsum(0) > 0
        after = ended & ~self.mask
        return self._replace(
            action=torch.where(after[..., None], anything, self.action),
            reward=self.reward * ~after,
            terminated=ended,
            mask=self.mask | after,
        )

    def seen(self, offsets: dict[str, Tensor]) -> dict[str, Tensor]:
        """[H+1, B, ...]: pictures are stacked over their frames, and shifted by any offsets."""
        seen, length = dict(self.observations), len(self.action) + 1
        for key in seen.keys() - {"state"}:
            frames = range(len(seen[key]) - length + 1)
            seen[key] = torch.cat([seen[key][i : i + length] for i in frames], 2)
            if key in offsets:
                seen[key] = shift(seen[key], _pad(seen[key]), offsets[key])
        return seen

    def acting(self) -> Tensor:
        """[H+1, B]: the latents at which the agent could act, which were reached and go on."""
        return torch.cat([self.mask[:1], self.mask & ~self.terminated])


class Choice(NamedTuple):
    """The draws of one loss."""

    eps: Tensor | None  # [H or H+1, B, A], for the policy's actions
    pair: Tensor  # [2], distinct members of the Q ensemble
    kept: Tensor | None  # [E, H·B or (H+1)·B, M] of bool, by dropout


class Draws(NamedTuple):
    """Made before an update, which is then a fixed sequence of operations on tensors."""

    anything: Tensor | None  # [H, B, A], the actions after a termination, if it absorbs
    offsets: dict[str, Tensor]  # [2, (H+1)·B] for each camera
    model: Choice
    policy: Choice
    expectile: Tensor  # κ and 1 − κ, where their schedule stands


def draw(config: TDMPCConfig, batch: Batch, step: int, seed: int, training: bool) -> Draws:
    (H, B, A), device, E = batch.action.shape, batch.action.device, config.model.q_count
    generator = torch.Generator().manual_seed(seed)
    dropout = None
    if training and config.variant == "tdmpc2":  # There are too many of these to send.
        dropout = torch.Generator(device).manual_seed(seed + 1)

    def choice(T: int) -> Choice:
        eps = kept = None
        if config.variant != "fowm":
            eps = send(torch.randn(T, B, A, generator=generator), device)
        if dropout:
            shape = E, T * B, config.model.hidden
            kept = torch.rand(shape, generator=dropout, device=device) >= DROPOUT
        return Choice(eps, send(torch.randperm(E, generator=generator)[:2], device), kept)

    anything = None
    if config.absorbing:
        anything = send(2 * torch.rand(H, B, A, generator=generator) - 1, device)
    offsets = {
        key: send(draw_offsets((H + 1) * B, _pad(x), generator), device)
        for key, x in sorted(batch.observations.items())
        if key != "state" and training and config.shift
    }
    kappa = value_at(config.loss.expectile, step)
    expectile = send(torch.tensor([kappa, 1.0 - kappa]), device)
    return Draws(anything, offsets, choice(H), choice(H + 1), expectile)


def _pad(images: Tensor) -> int:
    return min(images.shape[-2:]) // 21
