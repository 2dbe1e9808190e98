"""The arithmetic of an update that several processes make together, each on part of the batch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

Array = TypeVar("Array", Tensor, np.ndarray)


@dataclass(frozen=True)
class Learners:
    """This is learner `rank` of `count`. For one learner, each method changes nothing.

    Apart from `share`, the methods wait for the other learners, so all must make the same calls.
    """

    rank: int = 0
    count: int = 1

    def share(self, whole: Array, axis: int) -> Array:
        """This learner's windows, out of those of the whole batch along `axis`."""
        size = whole.shape[axis] // self.count
        return whole[(*[slice(None)] * axis, slice(self.rank * size, (self.rank + 1) * size))]

    def gather(self, share: Tensor) -> Tensor:
        """All the learners' shares, joined along the first axis. No gradient passes through."""
        share = share.detach()
        if self.count == 1:
            return share
        shares = [share.new_empty(share.shape) for _ in range(self.count)]
        distributed.all_gather(shares, share.contiguous())
        return torch.cat(shares)

    def mean(self, x: Tensor) -> Tensor:
        """The mean of `x` over the learners. No gradient passes through."""
        if self.count == 1:
            return x.detach()
        distributed.all_reduce(mean := x.detach() / self.count)
        return mean

    @torch.no_grad()
    def average_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Give each parameter the mean of its gradients. Call it after `backward`.

        The whole batch's loss is the mean of the losses of N equal shares, so its gradient is the
        mean of theirs. They travel as one flat tensor, which is always summed in the same order.
        """
        if self.count == 1:
            return
        trained = [p for p in parameters if p.requires_grad]
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in trained]
        used = [p.new_full((1,), p.grad is not None) for p in trained]
        flat = torch.cat([x.flatten() for x in (*gradients, *used)]).div_(self.count)
        distributed.all_reduce(flat)
        *means, users = flat.split([*(p.numel() for p in trained), len(trained)])
        for index, p in enumerate(trained):
            # A parameter that no learner has used keeps None, since an optimiser then skips it.
            if p.grad is not None or users[index]:
                p.grad = gradients[index].copy_(means[index].view(p.shape))


ALONE = Learners()
