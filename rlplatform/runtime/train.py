"""The driver's side of a data-parallel run: Ray Train places the ranks, and watches them.

Its checkpoints and its retries go unused. After a loss the run's next attempt starts new ranks,
from the last checkpoint in the run's folder.
"""

import logging
import os
import secrets
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayActorError
from ray.train import FailureConfig, LoggingConfig, RunConfig, ScalingConfig
from ray.train._internal.utils import get_address_and_port
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.v2._internal.execution.callback import ControllerCallback

from rlplatform.config.base import Config
from rlplatform.core.faults import WorkerDied
from rlplatform.core.stopping import Stop
from rlplatform.runtime import ranks, relay
from rlplatform.runtime.cluster import ResourceRequest
from rlplatform.runtime.placement import Placement
from rlplatform.runtime.session import quieten_for_now, set_for_now


class _Meeting(Backend):
    """It only says where the ranks meet, as the backend depends on the device that they find."""

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        if backend_config.folder:  # Torch's rendezvous over TCP listens on every interface.
            place = Path(backend_config.folder, secrets.token_hex(8)).as_uri()
        else:
            host, port = worker_group.execute_single(0, get_address_and_port)
            place = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
        variables = {ranks.RENDEZVOUS: place}
        worker_group.execute(lambda: os.environ.update(variables))


class _MeetingConfig(TorchConfig):
    def __init__(self, folder: str | None) -> None:
        """With a `folder`, the ranks are all on this machine."""
        super().__init__()
        self.folder = folder

    @property
    def backend_cls(self) -> type[Backend]:
        return _Meeting


class _Abandoning(ControllerCallback):
    """Once the driver has given up, the controller would go on asking for nodes."""

    def __init__(self, mailbox: Any) -> None:
        self._mailbox = mailbox

    def after_controller_start(self, train_run_context: Any) -> None:
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        with suppress(RayActorError):
            while True:
                ray.get(self._mailbox.is_concluded.remote())
                time.sleep(1)
        ray.get_runtime_context().current_actor.abort.remote()


class _Trainer(TorchTrainer):
    mailbox: Any

    def _create_default_callbacks(self) -> list[Any]:
        """Without the cleaner of placement groups, which needs a dashboard, nor Ray Data's actor.

        A group belongs to the controller and the job, and is freed with them.
        """
        unused = ("PlacementGroupCleanerCallback", "DatasetsCallback")
        callbacks = super()._create_default_callbacks()  # type: ignore[misc]
        callbacks.append(_Abandoning(self.mailbox))
        return [each for each in callbacks if type(each).__name__ not in unused]


def train_on_ranks(
    work: Callable[..., Any],
    config: Config,
    placed: Placement,
    room: ResourceRequest,
    stop: Stop,
    tell: Callable[..., None],
) -> Any:
    """Call `work(context, tell)` in each rank, and return what rank 0 does."""
    assert placed.learner
    with ExitStack() as stack:
        job = stack.enter_context(relay.posted((work, config, placed)))
        stack.callback(room.withdraw)
        set_for_now(stack, os.environ, "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.2")
        set_for_now(stack, os.environ, "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")
        quieten_for_now(stack, logging.ERROR, "ray.train", "ray.data")
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        trainer = _Trainer(
            ranks.run_rank,
            train_loop_config={"job": job},
            torch_config=_MeetingConfig(None if placed.apart else folder),
            scaling_config=ScalingConfig(
                num_workers=placed.needed.ranks,
                use_gpu="GPU" in placed.learner,
                resources_per_worker=placed.learner,
            ),
            run_config=RunConfig(  # type: ignore[call-arg]
                name=secrets.token_hex(8),
                storage_path=folder,
                logging_config=LoggingConfig(log_level="ERROR"),
                failure_config=FailureConfig(max_failures=0),
            ),
        )
        trainer.mailbox = job.mailbox
        failures: list[BaseException] = []

        def fit() -> None:
            try:
                trainer.fit()
            except BaseException as error:
                failures.append(error)

        # In the main thread, `fit` would take Ctrl-C for itself.
        (thread := threading.Thread(target=fit, name="fit", daemon=True)).start()
        try:
            return relay.follow(job, thread.is_alive, room, stop, tell)
        except WorkerDied as lost:
            raise lost from (failures[0] if failures else None)
        finally:
            if ray.get(job.mailbox.is_concluded.remote()):
                thread.join(15)
