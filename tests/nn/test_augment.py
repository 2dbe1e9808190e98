import torch
from torch.nn import functional as F

from rlplatform.nn.augment import random_shift


def test_a_shift_is_a_crop_of_the_edge_padded_image_and_every_offset_occurs():
    generator = torch.Generator().manual_seed(0)
    image = torch.randint(256, (3, 9, 11), generator=generator, dtype=torch.uint8)
    padded = F.pad(image.float(), (2, 2, 2, 2), mode="replicate").byte()
    crops = {padded[:, i : i + 9, j : j + 11].numpy().tobytes() for i in range(5) for j in range(5)}

    shifted = random_shift(image.expand(4, 100, -1, -1, -1), 2, generator)
    assert {each.numpy().tobytes() for each in shifted.flatten(0, 1)} == crops
    assert not torch.equal(shifted[0], shifted[1])  # Each time step has its own offsets.
