"""Data-parallel runs: Ray Train places the ranks and watches them.

Train's checkpoints and retries are not used. When a rank dies, the run's next attempt starts new
ranks from the last checkpoint in the run's folder.
"""

import logging
import os
import secrets
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray
import torch
from ray.exceptions import RayActorError, RayError
from ray.train import FailureConfig, LoggingConfig, RunConfig, ScalingConfig, get_context
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, get_device
from torch import distributed

from rlplatform.core.faults import WorkerDied
from rlplatform.core.stopping import leave_signals_to_the_driver
from rlplatform.runtime import ray_compat
from rlplatform.runtime.placement import Placement
from rlplatform.runtime.ray_context import RankContext
from rlplatform.runtime.relay import DriverLink, Job
from rlplatform.runtime.temporary import quieten_for_now, set_for_now

RENDEZVOUS = "RLPLATFORM_RENDEZVOUS"  # the variable that says where the ranks meet


@contextmanager
def start_ranks(job: Job, placement: Placement) -> Iterator[Callable[[], bool]]:
    assert placement.learner
    with ExitStack() as stack:
        set_for_now(stack, os.environ, "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.2")
        set_for_now(stack, os.environ, "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")
        quieten_for_now(stack, logging.ERROR, "ray.train", "ray.data")
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        watch = partial(_abort_with_driver, job.mailbox)
        trainer = ray_compat.torch_trainer_class(
            watch, placement.workers if placement.gang else []
        )(
            run_rank,
            train_loop_config={"job": job},
            torch_config=_RendezvousConfig(folder=None if placement.remote else folder),
            scaling_config=ScalingConfig(
                num_workers=placement.resources.ranks,
                use_gpu="GPU" in placement.learner,
                resources_per_worker=placement.learner,
            ),
            run_config=RunConfig(  # type: ignore[call-arg]
                name=secrets.token_hex(8),
                storage_path=folder,
                logging_config=LoggingConfig(log_level="ERROR"),
                failure_config=FailureConfig(max_failures=0),
            ),
        )
        failures: list[BaseException] = []

        def fit() -> None:
            try:
                trainer.fit()
            except BaseException as error:
                failures.append(error)

        # In the main thread, `fit` would install its own handler for Ctrl-C.
        (thread := threading.Thread(target=fit, name="fit", daemon=True)).start()
        try:
            yield thread.is_alive
        except WorkerDied as death:
            raise death from (failures[0] if failures else None)
        finally:
            if job.has_outcome():
                thread.join(15)


def run_rank(given: dict[str, Any]) -> None:
    """Errors go to the driver through the mailbox, except one that another rank's death caused."""
    job, rank, size = given["job"], get_context().get_world_rank(), get_context().get_world_size()
    try:
        if job.has_outcome():
            return
    except RayError:  # The driver is gone.
        return
    with DriverLink(job.mailbox, reports=rank == 0) as link:
        try:
            function, placement, device = job.open()
            if device.type == "cuda":
                torch.cuda.set_device(device := get_device())
            backend = "nccl" if device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, os.environ[RENDEZVOUS], None, size, rank)
            with closing(RankContext(device, link, placement)) as context:
                result = function(context, link.report)
            if rank == 0:
                link.succeed(result)
        except Exception as error:
            if _lost_a_peer(error) and not job.has_outcome():
                time.sleep(10)  # Train will soon end this rank, which avoids printing a traceback.
                raise
            link.fail(error, f"rank {rank}")
        finally:
            with suppress(Exception):  # This releases any rank that waits for this one.
                distributed.destroy_process_group()


def _lost_a_peer(error: Exception) -> bool:
    from_gloo = isinstance(error, RuntimeError) and "gloo/transport" in str(error)
    return from_gloo or isinstance(error, distributed.DistError)


def _abort_with_driver(mailbox: Any) -> None:
    """Runs in Train's controller, which would go on asking for nodes after the driver gave up."""
    with suppress(RayActorError):
        while True:
            ray.get(mailbox.has_outcome.remote())
            time.sleep(1)
    ray.get_runtime_context().current_actor.abort.remote()


class _Rendezvous(Backend):
    """Only tells the ranks where to meet. They choose gloo or NCCL by the device that they find."""

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        if backend_config.folder:  # Torch's rendezvous over TCP would listen on every interface.
            url = Path(backend_config.folder, secrets.token_hex(8)).as_uri()
        else:
            url = worker_group.execute_single(0, ray_compat.free_tcp_address)
        variables = {RENDEZVOUS: url}
        worker_group.execute(lambda: os.environ.update(variables))
        worker_group.execute(leave_signals_to_the_driver)  # `run_rank` is not in the main thread.


@dataclass
class _RendezvousConfig(TorchConfig):
    backend_cls = _Rendezvous
    folder: str | None = None  # given if all the ranks are on this machine
