"""The driver's side of a data-parallel run: Ray Train starts the ranks, and restarts them.

Its checkpoints go unused. A rank that starts takes the last one in the run's folder.
"""

import logging
import os
import secrets
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ray
import torch
from ray import cloudpickle
from ray.train import FailureConfig, LoggingConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer

from rlplatform.config.base import Config
from rlplatform.runs.store import Store
from rlplatform.runtime import ranks
from rlplatform.runtime.actors import check_fit
from rlplatform.runtime.session import quieten_for_now, set_for_now
from rlplatform.stopping import Stop

RESTARTS = 3
_SCRATCH = ".ray-train"


class _ThroughAFile(Backend):
    """Torch's usual rendezvous listens on every interface, and one machine needs no network."""

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        file = str(Path(backend_config.folder, secrets.token_hex(8)))
        worker_group.execute(lambda: os.environ.update({ranks.RENDEZVOUS: file}))


class _OneMachine(TorchConfig):
    def __init__(self, folder: str) -> None:
        super().__init__()
        self.folder = folder

    @property
    def backend_cls(self) -> type[Backend]:
        return _ThroughAFile


class _Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Without the cleaner of placement groups, which needs a dashboard.

        A group belongs to the controller and the job, and is freed with them.
        """
        callbacks = super()._create_default_callbacks()  # type: ignore[misc]
        return [each for each in callbacks if "PlacementGroupCleaner" not in type(each).__name__]


def train_on_ranks(
    work: Callable[..., Any],
    count: int,
    config: Config,
    device: torch.device,
    run: Store,
    stop: Stop,
    tell: Callable[..., None],
) -> Any:
    """Call `work(context, run, tell)` in `count` ranks, and return what rank 0 does."""
    on_gpu = device.type == "cuda"
    check_fit(count, config.threads, int(on_gpu))
    with ExitStack() as stack:
        actor: Any = ray.remote(num_cpus=0)(ranks.Mailbox)
        mailbox = actor.remote()
        stack.callback(ray.kill, mailbox)
        stack.callback(run.delete, _SCRATCH)
        set_for_now(stack, os.environ, "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.2")
        set_for_now(stack, os.environ, "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")
        quieten_for_now(stack, logging.ERROR, "ray.train", "ray.data")
        alone = sum(node["Alive"] for node in ray.nodes()) == 1
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        job = {"mailbox": mailbox, "work": ray.put(cloudpickle.dumps(work)), "run": run}
        job |= {"device": device, "threads": config.threads}
        trainer = _Trainer(
            ranks.run_rank,
            train_loop_config=job | {"path": sys.path, "directory": str(Path.cwd())},
            torch_config=_OneMachine(folder) if alone else TorchConfig(),
            scaling_config=ScalingConfig(
                num_workers=count, use_gpu=on_gpu, resources_per_worker={"CPU": config.threads}
            ),
            run_config=RunConfig(  # type: ignore[call-arg]
                name=secrets.token_hex(8),
                storage_path=run.path(_SCRATCH),
                logging_config=LoggingConfig(log_level="ERROR"),
                failure_config=FailureConfig(max_failures=RESTARTS),
            ),
        )
        return _follow(trainer, mailbox, stop, tell)


def _follow(trainer: TorchTrainer, mailbox: Any, stop: Stop, tell: Callable[..., None]) -> Any:
    """`fit` is given a thread, as in the main one it would take Ctrl-C for itself."""
    failures: list[BaseException] = []

    def fit() -> None:
        try:
            trainer.fit()
        except BaseException as error:
            failures.append(error)

    (thread := threading.Thread(target=fit, name="fit", daemon=True)).start()
    started = False
    while True:
        going = thread.is_alive()
        messages, outcome = ray.get(mailbox.collect.remote(stop.requested))
        for method, arguments in messages:
            started = True
            tell(method, *arguments)
        if outcome:
            thread.join(15)
            if outcome[0] == "error":
                raise outcome[1]
            return outcome[1]
        if not going:
            raise RuntimeError(
                f"The workers died, and did again after {RESTARTS} restarts. If memory ran out, "
                "lower batch_size or raise accumulate. Repeat the command to go on."
            ) from (failures[0] if failures else None)
        if stop.requested and not started:
            raise InterruptedError("The workers had not started.")
        time.sleep(ranks.POST_SECONDS)
