"""Data-parallel training, in which N ranks compute the same update that one rank would."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlplatform.experiment.interface import Context
from rlplatform.nn.layers import ema_update
from rlplatform.nn.onednn import fastest_products
from rlplatform.nn.transfer import pin
from rlplatform.supervised.config import EMAConfig, SupervisedConfig

ExampleBatch = dict[str, Tensor]
Rate = float | Callable[[int], float]  # a constant, or a function of the update, counted from 1
PREFETCH = 2  # how many updates ahead the batches are loaded


def choose_precision(setting: str, device: torch.device) -> torch.dtype:
    """Resolve the `precision` setting, for both autocast and the gradient scaler."""
    if setting == "auto" and device.type == "cuda":
        with torch.cuda.device(device):
            setting = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(setting, torch.float32)


def _clip_gradients(parameters: list[nn.Parameter], most: float) -> float:
    """Return their norm before clipping. Small ones are spared a pass that multiplies by 1."""
    norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
    if most / (norm + 1e-6) < 1:  # torch's own factor
        nn.utils.clip_grads_with_norm_(parameters, most, norm)
    return float(norm)


class Trainer:
    def __init__(
        self,
        config: SupervisedConfig,
        context: Context,
        model: nn.Module,
        rates: Sequence[tuple[nn.Module, Rate]],
        load: Callable[[int, slice], ExampleBatch],
        loss: Callable[[nn.Module, ExampleBatch], Tensor],
    ) -> None:
        """
        Args:
            rates: Each part of the model, with its learning rate.
            load: Returns a slice of one step's global batch, from its arguments alone. It runs in
                a thread, so it must not draw from the global generators.
            loss: Returns one value for each example, by calling the module that it is passed.
        """
        self.config, self.context, self.model = config, context, model
        self.step = 0
        self._wrapped, self._load, self._loss = context.wrap(model), load, loss
        self._rates = [rate for _, rate in rates]
        groups = [{"params": list(part.parameters())} for part, _ in rates]
        self._optimizer = torch.optim.AdamW(
            groups, betas=config.betas, weight_decay=config.weight_decay, fused=True
        )
        self._dtype = choose_precision(config.precision, context.device)
        self._products = fastest_products(model)
        self._scaler = torch.GradScaler(context.device.type, enabled=self._dtype == torch.float16)
        if context.device.type == "cuda":
            torch.backends.cudnn.benchmark = config.cudnn_benchmark

        parts = context.world_size * config.accumulate
        edges = (np.arange(parts + 1) * config.batch_size // parts).tolist()
        mine = range(context.rank * config.accumulate, (context.rank + 1) * config.accumulate)
        self._parts = [slice(edges[part], edges[part + 1]) for part in mine]
        self._loader = ThreadPoolExecutor(1, "loader")
        self._loading: dict[int, Future[list[ExampleBatch]]] = {}

    def update(self) -> dict[str, float]:
        config, context, began = self.config, self.context, time.perf_counter()
        batches = self._next_batches()
        arrived, total = time.perf_counter(), torch.zeros((), device=context.device)
        self.model.train()
        self._optimizer.zero_grad()
        for batch in batches:
            no_sync = getattr(self._wrapped, "no_sync", nullcontext)
            with nullcontext() if batch is batches[-1] else no_sync():
                batch = {key: x.to(context.device, non_blocking=True) for key, x in batch.items()}
                lower = self._dtype != torch.float32
                with torch.autocast(context.device.type, self._dtype, lower), self._products():
                    share = self._loss(self._wrapped, batch).float().sum() / config.batch_size
                # DDP averages gradients over the ranks, but these shares must be summed.
                self._scaler.scale(share * context.world_size).backward()
            total += share.detach()
        self._scaler.unscale_(self._optimizer)
        norm = _clip_gradients(list(self.model.parameters()), config.grad_clip)
        loss = sum(context.gather(float(total)))
        # With fp16, an overflowing gradient is normal, and the scaler skips that step.
        if not np.isfinite(loss + (0 if self._scaler.is_enabled() else norm)):
            raise FloatingPointError(
                f"Training has diverged: update {self.step + 1} has a loss of {loss} and a "
                f"gradient of norm {norm}. Lower `lr`, or set precision=fp32."
            )
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate(self.step + 1) if callable(rate) else rate
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self.step += 1
        metrics = {"train/loss": loss}
        if np.isfinite(norm):
            metrics["train/grad_norm"] = norm
        times = {"time/wait": arrived - began, "time/update": time.perf_counter() - arrived}
        return metrics | times

    def state_dict(self) -> dict[str, Any]:
        """The state apart from the model. Batches depend on the step alone, so they add none."""
        optimizer = self._optimizer.state_dict()["state"]
        return {"step": self.step, "optimizer": optimizer, "scaler": self._scaler.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the optimiser's moments, but not its settings, which a resume may change."""
        self.step, current = state["step"], self._optimizer.state_dict()
        self._optimizer.load_state_dict(current | {"state": state["optimizer"]})
        # The fused kernel assumes that each moment has the memory layout of its parameter.
        for parameter, moments in self._optimizer.state.items():
            for key in ("exp_avg", "exp_avg_sq"):
                moments[key] = torch.empty_like(parameter).copy_(moments[key])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    def close(self) -> None:
        self._loader.shutdown(cancel_futures=True)

    def _next_batches(self) -> list[ExampleBatch]:
        for step in range(self.step, self.step + PREFETCH + 1):
            if step not in self._loading:
                self._loading[step] = self._loader.submit(self._load_parts, step)
        return self._loading.pop(self.step).result()

    def _load_parts(self, step: int) -> list[ExampleBatch]:
        batches = [self._load(step, part) for part in self._parts]
        if self.context.device.type == "cuda":
            return [{key: pin(x) for key, x in batch.items()} for batch in batches]
        return batches


@torch.no_grad()
def map_sharded(
    function: Callable[[np.ndarray], Tensor], examples: np.ndarray, size: int, context: Context
) -> Tensor:
    """Apply `function` to the examples in batches of `size`, and give every rank all the results.

    Ranks take whole batches in turn, so the results do not depend on the number of ranks.
    """
    starts = range(0, len(examples), size)
    mine = {
        start: function(examples[start : start + size]).cpu().numpy()
        for start in starts[context.rank :: context.world_size]
    }
    found = {start: values for part in context.gather(mine) for start, values in part.items()}
    return torch.from_numpy(np.concatenate([found[start] for start in starts]))


@torch.no_grad()
def update_average(average: nn.Module, trained: nn.Module, config: EMAConfig, step: int) -> None:
    """Move the weights' moving average on after an update. Buffers are simply copied."""
    if step % config.every == 0:
        ema_update(average, trained, 1.0 if step < config.start else 1 - config.decay)
        for ours, theirs in zip(average.buffers(), trained.buffers(), strict=True):
            ours.copy_(theirs)
