"""Image augmentation."""

import torch
from torch import Tensor
from torch.nn import functional as F


def random_shift(images: Tensor, pad: int, generator: torch.Generator) -> Tensor:
    """Pad each of [..., C, h, w] with its edge, and crop it back to size at a random offset."""
    return shift(images, pad, draw_offsets(images.shape[:-3].numel(), pad, generator))


def draw_offsets(count: int, pad: int, generator: torch.Generator) -> Tensor:
    return torch.randint(2 * pad + 1, (2, count), generator=generator)


def shift(images: Tensor, pad: int, offsets: Tensor) -> Tensor:
    (height, width), (down, across) = images.shape[-2:], offsets
    padded = F.pad(images.flatten(0, -4), (pad, pad, pad, pad), mode="replicate")
    crops = padded.unfold(2, height, 1).unfold(3, width, 1)  # a view: [N, C, 2p+1, 2p+1, h, w]
    each = torch.arange(len(padded), device=offsets.device)
    return crops[each, :, down, across].reshape(images.shape)
