"""The planner as the papers compute it, over whole rows of [task, action, observation].

It is what the tests and benchmarks/planner.py compare the real one with.
"""

import math

import torch
from torch import nn
from torch.nn import functional as F


def unit(inputs, outputs, kernel=3):
    convolution = nn.Conv1d(inputs, outputs, kernel, padding=1)
    return nn.Sequential(convolution, nn.GroupNorm(32, outputs), nn.Mish())


class Block(nn.Module):
    def __init__(self, inputs, outputs, d):
        super().__init__()
        self.first, self.second = unit(inputs, outputs), unit(outputs, outputs)
        self.level = nn.Linear(d, outputs)
        self.shortcut = nn.Conv1d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x, level, drop):
        h = self.first(x) + self.level(F.mish(level))[:, :, None]
        return self.second(h) + self.shortcut(drop(x))


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm = heads, nn.GroupNorm(32, width)
        self.qkv, self.out = unit(width, 3 * width, 2), unit(width, width, 4)

    def forward(self, x):
        batch, width, length = x.shape
        q, k, v = self.qkv(self.norm(x)).reshape(batch * self.heads, -1, length + 1).chunk(3, 1)
        weights = (q.transpose(1, 2) @ k / math.sqrt(q.shape[1])).softmax(2)
        return x + self.out((v @ weights.transpose(1, 2)).reshape(batch, width, length + 1))


class Stage(nn.Module):
    def __init__(self, inputs, outputs, d, heads):
        super().__init__()
        self.first, self.second = Block(inputs, outputs, d), Block(outputs, outputs, d)
        self.attention = Attention(outputs, heads) if heads else nn.Identity()

    def forward(self, x, level, drop):
        return self.second(self.attention(self.first(x, level, drop)), level, drop)


class PlainUNet(nn.Module):
    def __init__(self, sizes, d, multipliers, resampling, attention):
        super().__init__()
        row, w, heads = sum(sizes[1:]), [d * m for m in multipliers], 4 * attention
        self.d, deeper = d, range(1, len(w))
        self.level = nn.Sequential(nn.Linear(d, 4 * d), nn.Mish(), nn.Linear(4 * d, d))
        self.first = Stage(row, d, d, heads)
        self.shorten = nn.ModuleList(nn.Conv1d(w[i - 1], w[i - 1], resampling) for i in deeper)
        self.down = nn.ModuleList(Stage(w[i - 1], w[i], d, heads) for i in deeper)
        self.middle = Stage(w[-1], w[-1], d, 4 * heads)
        self.up = nn.ModuleList(Stage(2 * w[i], w[i - 1], d, heads) for i in reversed(deeper))
        self.lengthen = nn.ModuleList(
            nn.ConvTranspose1d(w[i - 1], w[i - 1], resampling) for i in reversed(deeper)
        )
        self.head = nn.Sequential(unit(d, d), nn.Conv1d(d, row, 1))

    def forward(self, x, level, drop=lambda x: x):
        frequencies = 10_000 ** -(torch.arange(self.d // 2).to(x) / (self.d // 2 - 1))
        angles = level[:, None] * frequencies
        level = self.level(torch.cat([angles.sin(), angles.cos()], 1))
        h, skips = self.first(x.transpose(1, 2), level, drop), []
        for shorten, down in zip(self.shorten, self.down, strict=True):
            h = down(shorten(h), level, drop)
            skips.append(h)
        h = self.middle(h, level, drop)
        for up, lengthen in zip(self.up, self.lengthen, strict=True):
            h = lengthen(up(torch.cat([h, skips.pop()], 1), level, drop))
        return self.head(h).transpose(1, 2)


def in_plain_layout(tensors, sizes, rest=torch.zeros):
    """The real U-Net's weights or gradients, by name, as `PlainUNet` has them.

    `rest` makes the head's rows for the task and the observation, which the real one lacks.
    """
    tensors = {key.replace("level.layers.", "level."): x for key, x in tensors.items()}
    for name, known in (("first.0", "first_known"), ("shortcut", "shortcut_known")):
        task, observation = tensors.pop(f"first.first.{known}.weight").split(sizes[2:], 1)
        key = f"first.first.{name}.weight"
        tensors[key] = torch.cat([task, tensors[key], observation], 1)
    for key in ("head.1.weight", "head.1.bias"):
        task, observation = (rest(n, *tensors[key].shape[1:]).to(tensors[key]) for n in sizes[2:])
        tensors[key] = torch.cat([task, tensors[key], observation])
    return tensors


def project(x, task, start, goal):
    x, tasks, width = x.clone(), task.shape[1], start.shape[1]
    x[:, :, :tasks], x[:, :, -width:] = task[:, None], 0
    x[:, 0, -width:], x[:, -1, -width:] = start, goal
    return x


def schedule(levels):
    """β and ᾱ, the second with ᾱ₋₁ = 1 at its end."""
    k = torch.arange(levels + 1, dtype=torch.float64)
    g = torch.cos(math.pi / 2 * (k / levels + 0.008) / 1.008) ** 2
    beta = (1 - g[1:] / g[:-1]).clamp(max=0.999)
    return beta.tolist(), [*(1 - beta).cumprod(0).tolist(), 1.0]


def loss(network, x0, level, noise, condition, levels, drop=lambda x: x):
    alpha_bar = torch.tensor(schedule(levels)[1]).to(x0)[level, None, None]
    x = project(alpha_bar.sqrt() * x0 + (1 - alpha_bar).sqrt() * noise, *condition)
    weights = torch.ones_like(x0[0])
    weights[[0, -1], condition[0].shape[1] : -condition[1].shape[1]] = 10
    return (weights * (project(network(x, level, drop), *condition) - x0) ** 2).sum()


@torch.no_grad()
def sample(network, normal, condition, levels, method, clamp=False):
    (beta, alpha_bar), x = schedule(levels), project(normal(), *condition)
    stride = 1 if method == "ddpm" else levels // 10
    for n in reversed(range(levels) if method == "ddpm" else range(0, 10 * stride, stride)):
        x0 = network(x, torch.full((len(x),), n, device=x.device))
        x0 = x0.clamp(-1, 1) if clamp else x0
        now, before = alpha_bar[n], alpha_bar[n - stride if n else -1]
        if method == "ddpm":
            x = (beta[n] * before**0.5 * x0 + (1 - before) * (1 - beta[n]) ** 0.5 * x) / (1 - now)
            x = x + (beta[n] * (1 - before) / (1 - now)) ** 0.5 * normal() if n else x
        else:
            x = before**0.5 * x0 + (1 - before) ** 0.5 * (x - now**0.5 * x0) / (1 - now) ** 0.5
        x = project(x, *condition)
    return x
