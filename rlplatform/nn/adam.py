"""Torch's fused Adam, with the decision to skip a step left on the device."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rlplatform.nn.learners import ALONE, Learners

_FIXED: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0}
_FIXED |= {"amsgrad": False, "maximize": False}


class Adam:
    """Its `state` is laid out like `torch.optim.Adam`'s, and is only ever changed in place."""

    def __init__(self, *groups: tuple[Iterable[nn.Parameter], float], eps: float = 1e-8) -> None:
        """Each group is some parameters, and their learning rate."""
        self.parameters: list[nn.Parameter] = []
        self._eps, self._groups = eps, list[tuple[range, float]]()
        for parameters, lr in groups:
            first = len(self.parameters)
            self.parameters += parameters
            self._groups.append((range(first, len(self.parameters)), lr))
        self.state = {
            index: {
                "step": p.new_zeros(()),
                "exp_avg": torch.zeros_like(p),
                "exp_avg_sq": torch.zeros_like(p),
            }
            for index, p in enumerate(self.parameters)
        }

    def restore(self, state: Mapping[int, Mapping[str, Tensor]]) -> None:
        """Load a stored state. An empty one, as torch has before its first step, gives zeros."""
        for index, own in self.state.items():
            for key, x in own.items():
                x.copy_(state[index][key] if state else torch.zeros(()))

    def minimise(
        self, loss: Tensor, clip: float, only_if: Tensor | bool = True, learners: Learners = ALONE
    ) -> tuple[Tensor, Tensor]:
        """Step if the loss and gradient are finite. Return that flag and the unclipped norm.

        Several learners decide by their mean loss and gradient, so all of them step or none does.
        """
        loss.backward(inputs=self.parameters)
        learners.average_gradients(self.parameters)
        with torch.no_grad():
            norm = nn.utils.clip_grad_norm_(self.parameters, clip, foreach=not loss.is_mps)
            stepped = (learners.mean(loss) + norm).isfinite() & only_if
            if not loss.is_mps or stepped:  # The MPS kernel cannot be relied on to skip a step.
                for group, lr in self._groups:
                    self._step(group, lr, None if loss.is_mps else (~stepped).float())
        for p in self.parameters:
            p.grad = None
        return stepped, norm

    def _step(self, group: range, lr: float, skip: Tensor | None) -> None:
        parameters: list[Any] = [self.parameters[i] for i in group]
        t, m, v = ([self.state[i][key] for i in group] for key in self.state[0])
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        torch.ops.rlplatform.adam_(parameters, gradients, m, v, t, lr, self._eps, skip)


def _adam(
    parameters: list[Tensor],
    gradients: list[Tensor],
    m: list[Tensor],
    v: list[Tensor],
    t: list[Tensor],
    lr: float,
    eps: float,
    skip: Tensor | None,
) -> None:
    torch._foreach_add_(t, 1)
    torch._fused_adam_(parameters, gradients, m, v, [], t, lr=lr, eps=eps, found_inf=skip, **_FIXED)
    if skip is not None:
        torch._foreach_sub_(t, [skip] * len(t))


# As an operator, it stays whole in a compiled graph. Torch's own `adam` and `custom_op` would both
# import the compiler, which takes seconds, and would cost a small network more than the step does.
_schema = torch.library.infer_schema(_adam, mutates_args=("parameters", "m", "v", "t"))
torch.library.define("rlplatform::adam_", _schema)
torch.library.impl("rlplatform::adam_", "default", _adam)
torch.library.register_fake("rlplatform::adam_", lambda *arguments: None)
