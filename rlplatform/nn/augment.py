"""Image augmentation."""

import torch
from torch import Tensor
from torch.nn import functional as F


def random_shift(images: Tensor, pad: int, generator: torch.Generator) -> Tensor:
    """Pad each of [..., C, h, w] with its edge, and crop it back to size at a random offset."""
    height, width = images.shape[-2:]
    padded = F.pad(images.flatten(0, -4), (pad, pad, pad, pad), mode="replicate")
    crops = padded.unfold(2, height, 1).unfold(3, width, 1)  # a view: [N, C, 2p+1, 2p+1, h, w]
    down, across = torch.randint(2 * pad + 1, (2, len(padded)), generator=generator)
    return crops[torch.arange(len(padded)), :, down, across].reshape(images.shape)
