"""Image encoders: from uint8 [B, 3, h, w] to features [B, F]."""

from collections.abc import Sequence
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

GRIDS = (4, 2, 1)  # cells a side, for a convolutional network's last three stages


class Pretrained(nn.Module):
    """A network of `transformers`, with the constants that it was trained with.

    The usual pooled vector discards where things are, which often decides success. `forward`
    therefore keeps earlier stages too, pooled on coarse grids.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.network = network.eval().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.register_buffer("mean", 255 * torch.tensor(mean)[:, None, None], persistent=False)
        self.register_buffer("std", 255 * torch.tensor(std)[:, None, None], persistent=False)
        config: Any = network.config
        self._patch = getattr(config, "patch_size", 1)
        self._options = {"interpolate_pos_encoding": True} if config.model_type == "vit" else {}

    def train(self, mode: bool = True) -> "Pretrained":
        """Stay in evaluation mode, so that batch norm does not depend on the batch or the rank."""
        return super().train(False)

    def pooled(self, images: Tensor) -> Tensor:
        """The usual vector: the last stage's mean, or a transformer's first token."""
        last = self._run(images).last_hidden_state
        return last.mean((2, 3)) if last.ndim == 4 else last[:, 0]

    def feature_map(self, images: Tensor) -> Tensor:
        """[B, C, h, w]: the last stage, or a transformer's patches."""
        last = self._run(images).last_hidden_state
        return last if last.ndim == 4 else self._patches(last, images)

    def forward(self, images: Tensor) -> Tensor:
        output = self._run(images)
        if output.last_hidden_state.ndim == 4:
            maps = zip(output.hidden_states[-3:], GRIDS, strict=False)
            return torch.cat([F.adaptive_avg_pool2d(x, side).flatten(1) for x, side in maps], 1)
        tokens = output.last_hidden_state
        pooled = F.adaptive_avg_pool2d(self._patches(tokens, images), 3)
        return torch.cat([tokens[:, 0], pooled.flatten(1)], 1)

    def _patches(self, tokens: Tensor, images: Tensor) -> Tensor:
        h, w = (side // self._patch for side in images.shape[2:])
        return rearrange(tokens[:, -h * w :], "b (h w) c -> b c h w", h=h)

    def _run(self, images: Tensor) -> Any:
        x = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        return self.network(x, output_hidden_states=True, **self._options)


class FoldedConvolution(nn.Module):
    """A convolution and the frozen batch norm after it, which scales its weights, not its output.

    The weights keep their own scale, so they learn just as they would with the two layers.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, convolution: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        assert norm.running_mean is not None and norm.running_var is not None
        self.weight = convolution.weight  # A ResNet's have no bias.
        self._steps: tuple[Any, Any] = convolution.stride, convolution.padding
        scale = norm.weight.detach() / (norm.running_var + norm.eps).sqrt()
        self.register_buffer("scale", scale[:, None, None, None])
        self.register_buffer("shift", norm.bias.detach() - norm.running_mean * scale)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight * self.scale, self.shift, *self._steps)


def fold_batch_norms(backbones: nn.Module) -> None:
    """Freeze the batch norms of any ResNets in there, as ACT does, and spare memory traffic."""
    layers: list[Any] = list(backbones.modules())
    for layer in layers:
        if isinstance(getattr(layer, "normalization", None), nn.BatchNorm2d):
            layer.convolution = FoldedConvolution(layer.convolution, layer.normalization)
            layer.normalization = nn.Identity()
        if isinstance(layer, nn.ReLU):
            layer.inplace = True


class SmallCNN(nn.Module):
    """An encoder to train from scratch. It uses group norm, which ranks do not affect."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
            layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.GroupNorm(4, outputs), nn.ReLU()]
        self.layers = nn.Sequential(*layers)

    def feature_map(self, images: Tensor) -> Tensor:
        """[B, 64, h/8, w/8]."""
        return self.layers((images / 127.5 - 1).contiguous(memory_format=torch.channels_last))

    def forward(self, images: Tensor) -> Tensor:
        """Max pooling shows what is present, and a 4×4 grid shows roughly where."""
        x = self.layers(images / 127.5 - 1)
        return torch.cat([x.amax((2, 3)), F.adaptive_avg_pool2d(x, 4).flatten(1)], 1)
