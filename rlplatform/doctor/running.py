"""Checks that do what a run does: training, and calling a worker on Ray."""

import math
from collections.abc import Iterator
from tempfile import TemporaryDirectory

import torch

import rlplatform
from rlplatform.core.devices import cuda_problem, named_device
from rlplatform.core.stopping import Stop
from rlplatform.doctor.finding import Finding
from rlplatform.experiment.request import resolve
from rlplatform.runs.metrics import read_rows
from rlplatform.runtime.executor import open_context
from rlplatform.runtime.session import starts_its_own
from rlplatform.storage.store import Store

PRESET = "tdmpc-pendulum"
SHORT = {"steps": 120, "warmup_steps": 40, "env.max_episode_steps": 40, "utd": 0.25}
SHORT |= {"eval_episodes": 1, "eval_video": False}


def training(storage: str) -> Iterator[Finding]:
    device = named_device("auto").type
    here = {"device": device, "collector_device": "learner", "runtime": "local"}
    with TemporaryDirectory() as folder:
        settings = SHORT | here | {"storage": folder, "tracking.uri": "off"}
        rows = list(read_rows(Store.open(rlplatform.run(PRESET, **settings).run)))
    losses = [row["train/loss"] for row in rows if "train/loss" in row]
    if not (losses and all(map(math.isfinite, losses))):
        raise FloatingPointError(f"The losses on {device} were {losses}.")
    yield Finding("ok", f"TD-MPC updates, plans and saves a checkpoint with device={device}.")


def ray(storage: str) -> Iterator[Finding]:
    """With several GPUs it asks for the last, since a worker knows that one by another number."""
    embedded, last = starts_its_own(), max(0, torch.cuda.device_count() - 1)
    on_gpu = embedded and not cuda_problem(last)
    device = f"cuda:{last}" if on_gpu else "cpu"
    with open_context(resolve(PRESET, {"device": device}).config, Stop()) as context:
        worker = context.spawn(Worker, gpus=0.5 if on_gpu else 0)
        card = worker.call("card", "cuda" if on_gpu else "cpu").result()
    if card != Worker().card(device):
        remedy = "Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or choose the card with CUDA_VISIBLE_DEVICES."
        yield Finding("problem", f"A worker that should use {device} got another GPU.", remedy)
    else:
        which = "Ray starts on this machine" if embedded else "The Ray cluster answers"
        yield Finding("ok", f"{which}, and a worker computes with device={device}.")


class Worker:
    def card(self, device: str) -> str | None:
        """Compute on the device, and return its serial number if it is a GPU."""
        x = torch.ones(2, device=device).sum()
        return str(torch.cuda.get_device_properties(x.device).uuid) if x.is_cuda else None
