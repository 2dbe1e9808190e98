"""Diffusion Policy (Chi et al., 2023): a denoiser learns which noise was added to a chunk."""

import math

import torch
from einops import rearrange
from torch import Tensor, nn

from rlplatform.algorithms.imitation.head import LEVELS, Head, Seen, Sizes
from rlplatform.nn.diffusion import add_noise, cosine_schedule
from rlplatform.nn.portable import exporting
from rlplatform.supervised.draws import ShardedNoise


class DiffusionHead(Head):
    """Chunks lie within ±1. It samples by DDPM if it visits every level, and otherwise by DDIM."""

    alpha_bar: Tensor
    schedule: Tensor

    def __init__(self, condition: nn.Module, denoiser: nn.Module, sizes: Sizes, steps: int) -> None:
        super().__init__()
        self.condition, self.denoiser = condition, denoiser
        self._shape = sizes.chunk, sizes.action
        # DDPM draws noise to start from, and again after each step but the last.
        self._draws = LEVELS if steps == LEVELS else 1
        self.noise_size = self._draws * sizes.chunk * sizes.action
        self.register_buffer("alpha_bar", torch.tensor(cosine_schedule(LEVELS)), persistent=False)
        self.register_buffer("schedule", _schedule(steps), persistent=False)

    def loss(self, seen: Seen, chunk: Tensor, real: Tensor, draws: ShardedNoise) -> Tensor:
        level, noise = draws.integers(LEVELS), draws.normal(*self._shape)
        x = add_noise(chunk, self.alpha_bar[level], noise)
        return (self.denoiser(x, level.float(), self.condition(seen)) - noise).square().mean((1, 2))

    def sample(self, seen: Seen, noise: Tensor) -> Tensor:
        condition, steps = self.condition(seen), len(self.schedule)
        draws = rearrange(noise, "b (n h a) -> n b h a", n=self._draws, h=self._shape[0])

        def step(i: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            row = self.schedule.index_select(0, i[None])[0]
            level, signal, spread, of_x, of_x0, of_epsilon, of_draw = row.unbind()
            epsilon = self.denoiser(x, level.expand(x.shape[0]), condition)
            x0 = ((x - spread * epsilon) / signal).clamp(-1, 1)
            draw = draws.index_select(0, (i[None] + 1) % self._draws)[0]
            return i + 1, of_x * x + of_x0 * x0 + of_epsilon * epsilon + of_draw * draw

        i, x = noise.new_zeros((), dtype=torch.int64), draws[0].clone()
        if exporting():  # Unrolled, the graph would hold up to 100 copies of the denoiser.
            return torch.while_loop(lambda i, x: i < steps, step, (i, x))[1]
        for _ in range(steps):
            i, x = step(i, x)
        return x


def _schedule(steps: int) -> Tensor:
    """For each step: the level n, √ᾱₙ, √(1−ᾱₙ), and the weights of x, x̂₀, ε̂ and fresh noise."""
    alpha_bar, rows, following = cosine_schedule(LEVELS), [], 1.0
    for level in (step * LEVELS // steps for step in range(steps)):
        now = alpha_bar[level]
        if steps == LEVELS:  # DDPM's equations 6 and 7 (Ho et al., 2020)
            beta, rest = 1 - now / following, (1 - following) / (1 - now)
            of_x0 = beta * math.sqrt(following) / (1 - now)
            weights = rest * math.sqrt(1 - beta), of_x0, 0.0, math.sqrt(beta * rest)
        else:  # DDIM's equation 12, with no fresh noise (Song et al., 2021)
            weights = 0.0, math.sqrt(following), math.sqrt(1 - following), 0.0
        rows.append((level, math.sqrt(now), math.sqrt(1 - now), *weights))
        following = now
    return torch.tensor(rows[::-1])
