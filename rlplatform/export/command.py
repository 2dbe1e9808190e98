"""The command: find the model, make the files, check them, and only then write them."""

import json
import logging
from collections.abc import Mapping, Sequence
from importlib import metadata
from types import MappingProxyType
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

import rlplatform
from rlplatform.core import machine
from rlplatform.core.devices import torch_threads
from rlplatform.core.errors import InputError
from rlplatform.experiment import registry
from rlplatform.experiment.changes import settings_of
from rlplatform.export import check, compiled, destination, onnx_model, program
from rlplatform.export.failures import explain_failure
from rlplatform.export.signature import call_of, describe_call, named_outputs, rows
from rlplatform.nn.portable import Call
from rlplatform.rl.policy import Policy
from rlplatform.runs import folder, loading

log = logging.getLogger(__name__)
FORMAT_VERSION = 1  # of model.json
_FIX_MODEL = "Change that part of the model, or have predictor return a module without it"


def export(
    run: str,
    out: str | None,
    checkpoint: str,
    onnx: bool,
    tasks: Sequence[str] = (),
    ahead_of_time: bool = False,
    overrides: Mapping[str, Any] = MappingProxyType({}),
) -> tuple[dict[str, Any], str]:
    """Export a run's checkpoint, and return the command's answer as JSON and as text."""
    if onnx:
        onnx_model.require_packages()
    if ahead_of_time:
        compiled.require_compiler()
    store = folder.open_run(run)
    config, chosen = loading.config_of(store, overrides), loading.choose(store, checkpoint)
    target, summary = destination.choose(out, str(config.name)), folder.summarise(store)
    packages = ("torch", *onnx_model.PACKAGES) if onnx else ("torch",)
    versions = {name: metadata.version(name) for name in packages}
    about = {
        "format_version": FORMAT_VERSION,
        "experiment": config.experiment,
        "run": config.name,
        "run_id": summary["id"],
        "checkpoint": checkpoint,
        "step": chosen.step,
        "versions": {"rlplatform": rlplatform.__version__} | versions,
        "caveats": summary["caveats"],
    }
    if overrides:
        about["overrides"] = {key: x for key, x in settings_of(config).items() if key in overrides}

    written, checks = list[str](), dict[str, Any]()
    with torch.random.fork_rng(devices=[]), torch_threads(config.threads):
        whole, examples = registry.experiment_class(config.experiment).predictor(config, chosen)
        models = _by_folder(whole.eval().requires_grad_(False), tasks)
        places = {name: destination.choose(str(target / name), "") for name in models}
        for name, model in models.items():
            torch.default_generator.manual_seed(0)  # This makes the check repeatable.
            with torch.no_grad():
                files, usage, found = _convert(model, call_of(model, examples), onnx, ahead_of_time)
            files["model.json"] = json.dumps(about | usage, indent=1).encode() + b"\n"
            destination.write(places[name], files)
            written += [name + file for file in sorted(files)]
            checks |= {name + file: result for file, result in found.items()}

    answer = {"run": store.root, "step": chosen.step, "out": str(target), "files": written}
    answer |= {"checks": checks} | ({"caveats": summary["caveats"]} if summary["caveats"] else {})
    lines = [
        f"{name} is within {found['largest_difference']:.1g} of the run's model on "
        f"{found['agreed']} of {found['rows']} random inputs. One call takes "
        f"{found['milliseconds']:.3g} ms."
        for name, found in checks.items()
    ]
    lines += [*summary["caveats"].values(), f"Exported step {chosen.step} to {target}"]
    return answer, "\n".join(lines)


def _by_folder(model: nn.Module, tasks: Sequence[str]) -> dict[str, nn.Module]:
    """Each of a policy's several tasks gets a folder of its own, such as `reach/`."""
    if isinstance(model, Policy) and (tasks or len(model.spaces.tasks) > 1):
        names = tasks or [task.name for task in model.spaces.tasks]
        return {f"{name}/": model.for_task(name) for name in names}
    if tasks:
        raise InputError("--task chooses among env.tasks, and this run has none.")
    return {"": model}


def _convert(
    model: nn.Module, call: Call, onnx: bool, ahead_of_time: bool
) -> tuple[dict[str, bytes], dict[str, Any], dict[str, Any]]:
    """Return the files' contents, a description of the call, and the results of the checks."""
    files, checks = {}, {}
    log.info("Making model.pt2.")
    with explain_failure("model.pt2", _FIX_MODEL):
        one = pytree.tree_map(lambda x: rows(x, 1), tuple(call.arguments.values()))
        outputs = named_outputs(call, call.source(*one))
        usage = describe_call(call, outputs)
        draws = onnx_model.noise_size(call) if onnx else 0
        files["model.pt2"] = program.to_bytes(model, call)
        loaded = program.from_bytes(files["model.pt2"])
        checks["model.pt2"] = check.check_module("model.pt2", loaded, call)
    if ahead_of_time:
        log.info("Making compiled.pt2, which takes a minute or more.")
        with explain_failure("compiled.pt2", "Leave out --compiled"):
            files["compiled.pt2"] = compiled.to_bytes(model, call)
            package = compiled.from_bytes(files["compiled.pt2"])
            checks["compiled.pt2"] = check.check_module("compiled.pt2", package, call)
        usage["compiled"] = {"processor": machine.processor(), "threads": torch.get_num_threads()}
    if onnx:
        log.info("Making model.onnx.")
        with explain_failure("model.onnx", "Leave out --onnx, or change that part of the model"):
            files["model.onnx"] = onnx_model.to_bytes(model, call, draws, list(outputs))
            checks["model.onnx"] = check.check_onnx(files["model.onnx"], call, draws)
        usage["onnx"] = {"opset": onnx_model.OPSET, "noise_shape": [1, draws] if draws else None}
    return files, usage, checks
