"""ACT, action chunking with transformers (Zhao et al., 2023). Tokens are [B, N, D].

It is a variational autoencoder of chunks. One transformer sums up the style of a recorded chunk in
a latent, and another rebuilds the chunk from that and from what was seen. To act, the latent is 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from rlplatform.algorithms.imitation.head import Head, Seen, Sizes
from rlplatform.supervised.draws import ShardedNoise

if TYPE_CHECKING:
    from rlplatform.algorithms.imitation.config import ACTConfig

Dropout = Callable[[Tensor], Tensor]


def no_dropout(x: Tensor) -> Tensor:
    return x


class ACTHead(Head):
    cell_places: Tensor

    def __init__(self, sizes: Sizes, config: ACTConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.style = StyleEncoder(sizes, config)
        self.latent = nn.Linear(config.latent, width)
        self.state = nn.Linear(sizes.history * sizes.state, width) if sizes.state else None
        self.cells = nn.Linear(sizes.maps[0][0], width) if sizes.maps else None
        # Not in the paper: it tells pictures apart, by their camera and their age. It starts at 0.
        self.pictures = nn.ParameterList(torch.zeros(sizes.history, 1, width) for _ in sizes.maps)
        self.places = nn.Parameter(torch.randn(2 if sizes.state else 1, width))
        grids = [grid_places(h, w, width).repeat(sizes.history, 1) for _, h, w in sizes.maps]
        cell_places = torch.cat([torch.zeros(0, width), *grids])
        self.register_buffer("cell_places", cell_places, persistent=False)
        self.encoder = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))
        self.queries = nn.Parameter(torch.randn(sizes.chunk, width))
        self.decoder = nn.ModuleList(DecoderLayer(config) for _ in range(config.decoder_layers))
        self.last = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, sizes.action))
        for layer in (*self.encoder.modules(), *self.decoder.modules()):
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)

    def loss(self, seen: Seen, chunk: Tensor, real: Tensor, draws: ShardedNoise) -> Tensor:
        """As in the paper's code, padding counts as an error of 0."""
        drop = draws.dropout(self.config.dropout) if self.config.dropout else no_dropout
        mean, log_variance = self.style(seen.state, chunk, real, drop).float().chunk(2, 1)
        latent = mean + (log_variance / 2).exp() * draws.normal(self.config.latent)
        error = (self._decode(seen, latent, drop) - chunk).abs() * real[:, :, None]
        kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2
        return error.mean((1, 2)) + self.config.kl_weight * kl

    def sample(self, seen: Seen, noise: Tensor) -> Tensor:
        latent = seen.state.new_zeros(seen.state.shape[0], self.config.latent)
        return self._decode(seen, latent, no_dropout)

    def _decode(self, seen: Seen, latent: Tensor, drop: Dropout) -> Tensor:
        tokens = [self.latent(latent)[:, None]]
        if self.state:
            tokens.append(self.state(seen.state.flatten(1))[:, None])
        if self.cells:
            for maps, picture in zip(seen.maps, self.pictures, strict=True):
                cells = self.cells(maps.flatten(3).transpose(2, 3))  # [B, T, h·w, D]
                tokens.append((cells + picture).flatten(1, 2))
        memory, places = torch.cat(tokens, 1), torch.cat([self.places, self.cell_places])
        for layer in self.encoder:
            memory = layer(memory, places, drop)
        x = memory.new_zeros(memory.shape[0], *self.queries.shape)
        for layer in self.decoder:
            x = layer(x, self.queries, memory, places, drop)
        return self.last(x)


class StyleEncoder(nn.Module):
    """The latent's mean and log variance [B, 2·latent], from the states and a recorded chunk."""

    places: Tensor

    def __init__(self, sizes: Sizes, config: ACTConfig) -> None:
        super().__init__()
        width = config.width
        self.summary = nn.Parameter(torch.randn(1, width))  # the paper's [CLS] token
        self.state = nn.Linear(sizes.history * sizes.state, width) if sizes.state else None
        self.action = nn.Linear(sizes.action, width)
        places = sinusoids(torch.arange(sizes.chunk + (2 if sizes.state else 1)), width)
        self.register_buffer("places", places, persistent=False)
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.latent_layers))
        self.last = nn.Linear(width, 2 * config.latent)

    def forward(self, state: Tensor, chunk: Tensor, real: Tensor, drop: Dropout) -> Tensor:
        tokens = [self.summary.expand(len(chunk), 1, -1)]
        if self.state:
            tokens.append(self.state(state.flatten(1))[:, None])
        x, visible = (
            torch.cat([*tokens, self.action(chunk)], 1),
            F.pad(real, (len(tokens), 0), value=1),
        )
        for layer in self.layers:  # Of the last layer's output, only the summary is needed.
            x = layer(x, self.places, drop, visible, wanted=1 if layer is self.layers[-1] else None)
        return self.last(x[:, 0])


class EncoderLayer(nn.Module):
    def __init__(self, config: ACTConfig) -> None:
        super().__init__()
        self.attention, self.feed_forward = Attention(config), FeedForward(config)

    def forward(
        self,
        x: Tensor,
        places: Tensor,
        drop: Dropout,
        visible: Tensor | None = None,
        wanted: int | None = None,
    ) -> Tensor:
        """It attends to the `visible` [B, N] tokens, and returns the first `wanted` ones."""
        placed = x + places
        x = self.attention(x[:, :wanted], placed[:, :wanted], placed, x, drop, visible)
        return self.feed_forward(x, drop)


class DecoderLayer(nn.Module):
    def __init__(self, config: ACTConfig) -> None:
        super().__init__()
        self.attention, self.cross_attention = Attention(config), Attention(config)
        self.feed_forward = FeedForward(config)

    def forward(
        self, x: Tensor, queries: Tensor, memory: Tensor, places: Tensor, drop: Dropout
    ) -> Tensor:
        placed = x + queries
        x = self.attention(x, placed, placed, x, drop)
        x = self.cross_attention(x, x + queries, memory + places, memory, drop)
        return self.feed_forward(x, drop)


class Attention(nn.Module):
    """It adds what it finds to x, and normalises. Torch's own draws its dropout by rank."""

    def __init__(self, config: ACTConfig) -> None:
        super().__init__()
        self.heads, width = config.heads, config.width
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.norm = nn.LayerNorm(width)
        for layer in (self.query, self.key, self.value, self.out):
            nn.init.zeros_(layer.bias)

    def forward(
        self,
        x: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        drop: Dropout,
        visible: Tensor | None = None,
    ) -> Tensor:
        q, k, v = (
            each.unflatten(2, (self.heads, -1)).transpose(1, 2)  # [B, heads, N, D / heads]
            for each in (self.query(query), self.key(key), self.value(value))
        )
        scores = (q / math.sqrt(q.shape[3])) @ k.transpose(2, 3)
        if visible is not None:
            scores = scores + torch.where(visible, 0, -torch.inf)[:, None, None]
        found = (drop(scores.softmax(3)) @ v).transpose(1, 2).flatten(2)
        return self.norm(x + drop(self.out(found)))


class FeedForward(nn.Module):
    def __init__(self, config: ACTConfig) -> None:
        super().__init__()
        self.first = nn.Linear(config.width, config.feed_forward)
        self.second = nn.Linear(config.feed_forward, config.width)
        self.norm = nn.LayerNorm(config.width)

    def forward(self, x: Tensor, drop: Dropout) -> Tensor:
        return self.norm(x + drop(self.second(drop(self.first(x)).relu_())))


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """[N, width]: a sine and a cosine of each position [N], at each of many wavelengths."""
    angles = positions[:, None] / 10_000 ** (torch.arange(0, width, 2).double() / width)
    return rearrange([angles.sin(), angles.cos()], "pair n i -> n (i pair)").float()


def grid_places(height: int, width: int, size: int) -> Tensor:
    """[height·width, size]: each cell's row and column, as angles of up to one turn (DETR)."""
    y, x = (math.tau * torch.arange(1, side + 1) / side for side in (height, width))
    return torch.cat([sinusoids(each, size // 2) for each in torch.cartesian_prod(y, x).T], 1)
