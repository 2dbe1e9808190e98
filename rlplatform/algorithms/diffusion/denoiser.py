"""What a denoiser is, and the small one for laptops."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rlplatform.algorithms.diffusion.draws import ShardedNoise

Condition = Sequence[Tensor]  # each with the batch first


class Sizes(NamedTuple):
    horizon: int  # T
    actions: int  # A
    tasks: int  # C
    observation: int  # O


class Denoiser(nn.Module):
    """x̂₀ from xₙ, in two stages, so that sampling does the first only once."""

    def condition(
        self, task: Tensor, start: Tensor, goal: Tensor, draws: ShardedNoise | None = None
    ) -> Condition:
        """From a one-hot task [B, C] and observations [B, O]. Dropout comes from `draws`."""
        return task, start, goal

    def forward(
        self, x: Tensor, level: Tensor, condition: Condition, draws: ShardedNoise | None = None
    ) -> Tensor:
        """[B, T, A] from [B, T, A]. `level` is [B], or [1] if the batch shares it."""
        raise NotImplementedError


class Own(Denoiser):
    """A user's module, which has the one stage."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(
        self, x: Tensor, level: Tensor, condition: Condition, draws: ShardedNoise | None = None
    ) -> Tensor:
        return self.network(x, level.expand(x.shape[0]), *condition)


class ResidualMLP(Denoiser):
    """Not in the papers. Rows share the layers that touch all A steps, which keeps it small.

    The exact denoiser of a one-hot row is softmax(log prior + xₙ·√ᾱₙ/(1−ᾱₙ)). That form is built
    in, twice. A first prior, from the condition alone, says what each noisy row probably is. From
    those beliefs, the blocks make a second, in which the rows agree with each other.
    """

    evidence: Tensor

    def __init__(
        self, sizes: Sizes, width: int, blocks: int, alpha_bar: Sequence[float], one_hot: bool
    ) -> None:
        """`one_hot` says whether the observations are, as an oracle's are."""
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
        # A layer that is given one-hot rows is an embedding, and a linear layer starts too small.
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
    """For an oracle, whose observations are the true first and last steps, one-hot.

    Like all that is known, they are projected back into the plan, before and after the network.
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
