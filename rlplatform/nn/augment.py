"""Image augmentation."""

import torch
from torch import Tensor


def random_shift(images: Tensor, pad: int, generator: torch.Generator) -> Tensor:
    """Move each of [..., C, h, w] by up to `pad` whole pixels each way, repeating its edge.

    This equals padding and then cropping at random (Kostrikov et al., 2020), without the padding.
    """
    *batch, _, height, width = images.shape
    offsets = torch.randint(-pad, pad + 1, (2, *batch, 1, 1, 1), generator=generator)
    down, across = offsets.to(images.device)
    rows = (torch.arange(height, device=images.device)[:, None] + down).clamp(0, height - 1)
    columns = (torch.arange(width, device=images.device) + across).clamp(0, width - 1)
    return images.gather(-2, rows.expand_as(images)).gather(-1, columns.expand_as(images))
