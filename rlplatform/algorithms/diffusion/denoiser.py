"""The denoiser's interface, and a small MLP denoiser that trains on a laptop."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rlplatform.supervised.draws import ShardedNoise

Condition = Sequence[Tensor]  # each with the batch first


class Sizes(NamedTuple):
    horizon: int  # T
    actions: int  # A
    tasks: int  # C
    observation: int  # O


class Denoiser(nn.Module):
    """Predicts x̂₀ from xₙ. `condition` is separate so that sampling computes it only once."""

    def condition(
        self, task: Tensor, start: Tensor, goal: Tensor, draws: ShardedNoise | None = None
    ) -> Condition:
        """Encode a one-hot task [B, C] and observations [B, O]. Dropout draws from `draws`."""
        return task, start, goal

    def forward(
        self, x: Tensor, level: Tensor, condition: Condition, draws: ShardedNoise | None = None
    ) -> Tensor:
        """Map xₙ to x̂₀, both [B, T, A]. `level` is [B], or [1] if the batch shares it."""
        raise NotImplementedError


class CustomDenoiser(Denoiser):
    """Adapts a user's module, which takes the raw condition in its `forward`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(
        self, x: Tensor, level: Tensor, condition: Condition, draws: ShardedNoise | None = None
    ) -> Tensor:
        return self.network(x, level.expand(x.shape[0]), *condition)


class ResidualMLP(Denoiser):
    """Not in the papers. It is small because a plan's rows share the layers of width A.

    The exact denoiser of a one-hot row is softmax(log prior + xₙ·√ᾱₙ/(1−ᾱₙ)), and this applies
    that formula twice. A first prior, from the condition alone, estimates each noisy row. From
    those estimates, the blocks compute a second prior that makes the rows agree with each other.
    """

    evidence: Tensor

    def __init__(
        self, sizes: Sizes, width: int, blocks: int, alpha_bar: Sequence[float], one_hot: bool
    ) -> None:
        """`one_hot` is True for an oracle, whose observations are one-hot steps."""
        super().__init__()
        row = width // 2
        self.task = nn.Linear(sizes.tasks, width)
        self.start = nn.Linear(sizes.observation, width, bias=False)
        self.goal = nn.Linear(sizes.observation, width, bias=False)
        self.level = nn.Embedding(len(alpha_bar), width)
        self.read = nn.Linear(sizes.actions, row, bias=False)
        self.gather = nn.Linear(sizes.horizon * row, width, bias=False)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width)
            )
            for _ in range(blocks)
        )
        self.spread = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, sizes.horizon * row))
        self.guess = nn.Sequential(nn.SiLU(), nn.Linear(width, sizes.horizon * row))
        self.write = nn.Linear(row, sizes.actions)
        nn.init.zeros_(self.level.weight)
        # A layer with one-hot inputs acts as an embedding, and needs larger initial weights.
        nn.init.normal_(self.read.weight)
        for layer in (self.task, self.start, self.goal) if one_hot else (self.task,):
            nn.init.normal_(layer.weight, std=0.3)
        evidence = torch.tensor([a**0.5 / (1 - a) for a in alpha_bar])
        self.register_buffer("evidence", evidence, persistent=False)

    def condition(
        self, task: Tensor, start: Tensor, goal: Tensor, draws: ShardedNoise | None = None
    ) -> Condition:
        h = self.task(task) + self.start(start) + self.goal(goal)
        return h, self._prior(self.guess(h))

    def forward(
        self, x: Tensor, level: Tensor, condition: Condition, draws: ShardedNoise | None = None
    ) -> Tensor:
        (h, prior), likelihood = condition, self.evidence[level, None, None] * x
        beliefs = (prior + likelihood).softmax(2)
        h = h + self.level(level) + self.gather(self.read(beliefs).flatten(1))
        for block in self.blocks:
            h = h + block(h)
        return (prior + self._prior(self.spread(h)) + likelihood).softmax(2)

    def _prior(self, rows: Tensor) -> Tensor:
        return self.write(rows.unflatten(1, (-1, self.write.in_features)))


class KnownEnds(Denoiser):
    """Wraps the denoiser of an oracle, whose observations are the true first and last steps.

    Those steps are written into the plan both before and after the network.
    """

    def __init__(self, inner: Denoiser) -> None:
        super().__init__()
        self.inner = inner

    def condition(
        self, task: Tensor, start: Tensor, goal: Tensor, draws: ShardedNoise | None = None
    ) -> Condition:
        return start[:, None], goal[:, None], *self.inner.condition(task, start, goal, draws)

    def forward(
        self, x: Tensor, level: Tensor, condition: Condition, draws: ShardedNoise | None = None
    ) -> Tensor:
        first, last, *rest = condition
        x0 = self.inner(torch.cat([first, x[:, 1:-1], last], 1), level, rest, draws)
        return torch.cat([first, x0[:, 1:-1], last], 1)
