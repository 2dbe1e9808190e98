"""One rank of a data-parallel run, inside a Ray Train worker."""

import os
import time
from contextlib import closing, suppress
from datetime import timedelta
from typing import Any, TypeVar

import ray
import torch
from ray.exceptions import RayError
from torch import distributed

from rlplatform.config.base import Config
from rlplatform.runtime import relay
from rlplatform.runtime.learner import device_here
from rlplatform.runtime.placement import Placement
from rlplatform.runtime.session import RayContext

T = TypeVar("T")
RENDEZVOUS = "RLPLATFORM_RENDEZVOUS"
# A rank may wait for another's download or embedding. One that dies is noticed by Ray.
_PATIENCE = timedelta(days=1)


class RankContext(RayContext):
    def __init__(
        self, device: torch.device, link: relay.Link, config: Config, placed: Placement
    ) -> None:
        self.rank, self.world_size = distributed.get_rank(), distributed.get_world_size()
        super().__init__(device, link, config, placed)
        self._stopping = False
        # Small messages go over the CPU, where they do not wait for a GPU's queue.
        self._group = distributed.new_group(backend="gloo", timeout=_PATIENCE)

    @property
    def stopping(self) -> bool:
        return self._stopping

    def agree(self, wish: bool) -> bool:
        flags = torch.tensor([wish, self._stop.requested], dtype=torch.int32)
        distributed.all_reduce(flags, group=self._group)
        self._stopping = bool(flags[1])
        return bool(flags[0])

    def gather(self, value: T) -> list[T]:
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value, group=self._group)
        return values

    def wrap(self, module: torch.nn.Module) -> torch.nn.Module:
        module = module.to(self.device)
        if self.world_size == 1:
            return module
        # Otherwise DDP regroups gradients after its first step, which changes the order of a sum
        # over three ranks or more, and so the last bits of a resumed run.
        return torch.nn.parallel.DistributedDataParallel(
            module, find_unused_parameters=self.world_size > 2
        )


def run_rank(given: dict[str, Any]) -> None:
    """An error goes to the driver by the mailbox. Only one that a lost peer caused is raised."""
    from ray.train import get_context
    from ray.train.torch import get_device

    job, rank, size = given["job"], get_context().get_world_rank(), get_context().get_world_size()
    try:
        if ray.get(job.mailbox.is_concluded.remote()):
            return
    except RayError:
        return
    with relay.Link(job.mailbox, speaks=rank == 0) as link:
        try:
            work, config, placed = job.open()
            torch.set_num_threads(config.threads)
            if (device := device_here(config, placed)).type == "cuda":
                torch.cuda.set_device(device := get_device())
            backend = "nccl" if device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, os.environ[RENDEZVOUS], None, size, rank)
            with closing(RankContext(device, link, config, placed)) as context:
                result = work(context, link.send)
            if rank == 0:
                link.succeed(result)
        except Exception as error:
            if _lost_a_peer(error) and not ray.get(job.mailbox.is_concluded.remote()):
                time.sleep(
                    10
                )  # Train will soon end this rank itself, and then prints no traceback.
                raise
            link.fail(error, f"rank {rank}")
        finally:
            with suppress(Exception):  # A peer that waits in a collective is then released.
                distributed.destroy_process_group()


def _lost_a_peer(error: Exception) -> bool:
    named = isinstance(error, RuntimeError) and "gloo/transport" in str(error)
    return named or isinstance(error, distributed.DistError)
