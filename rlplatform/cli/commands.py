"""One function for each command. Each imports what it needs, so that help is instant."""

from argparse import Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rlplatform.core.console import number
from rlplatform.core.stopping import Stop

if TYPE_CHECKING:
    from rlplatform.launch.spec import RunSpec
    from rlplatform.runs.folder import Result

Answer = tuple[dict[str, Any], str, int]  # a command's output as JSON and as text, and its status


def run(arguments: Namespace) -> Answer:
    """Both `run`, which is given a config, and `resume`, which is given a run's folder."""
    from rlplatform.experiment.request import resolve

    # A mistake in the config is reported before the slower imports.
    request = resolve(arguments.config, arguments.overrides) if "config" in arguments else None
    from rlplatform.launch.spec import spec_for_resume, spec_for_run

    spec = spec_for_run(request) if request else spec_for_resume(arguments.run, arguments.overrides)
    if arguments.dry_run:
        return _dry_run(spec, named=not request or request.config.name is not None)
    return _execute(spec, arguments)


resume = run


def _execute(spec: "RunSpec", arguments: Namespace) -> Answer:
    from rlplatform.launch.driver import execute

    result = execute(spec, stop := Stop(), arguments.log_file)
    return _as_json(result), "", stop.exit_status if result.status == "stopped" else 0


def _as_json(result: "Result") -> dict[str, Any]:
    return {key: value for key, value in asdict(result).items() if value or key != "caveats"}


def _dry_run(spec: "RunSpec", named: bool) -> Answer:
    from rlplatform.config.text import dump
    from rlplatform.core.devices import named_device
    from rlplatform.experiment import registry
    from rlplatform.launch.spec import prepare
    from rlplatform.runs import checkpoint_manager

    with prepare(spec, "check", next(checkpoint_manager.readable(spec.run), None)):
        pass
    config = spec.config.model_dump(mode="json") | ({} if named else {"name": None})
    needed = registry.experiment_class(spec.config.experiment).resources(spec.config)
    device, threads = str(named_device(spec.config.device)), spec.config.threads
    if needed.ranks:
        text = f"{needed.ranks} rank(s) on {device}, each with {threads} CPU thread(s)."
        if needed.cpus or needed.gpus:
            text += f" Workers reserve {needed.cpus:g} CPU(s) and {needed.gpus:g} GPU(s)."
    else:
        text = (
            f"the learner runs on {device}, with {threads} CPU thread(s). "
            f"Workers reserve {needed.cpus:g} CPU(s) and {needed.gpus:g} GPU(s)."
        )
    resources = {"device": device, "threads": threads, **asdict(needed)}
    return {"config": config, "resources": resources}, f"{dump(config)}# Resources: {text}", 0


def tune(arguments: Namespace) -> Answer:
    from rlplatform.sweeps import driver, report

    plan = driver.plan_sweep(arguments.sweep, arguments.overrides)
    if arguments.dry_run:
        result, text = driver.dry_run(plan)
        return asdict(result), text, 0
    result = driver.run_sweep(plan, stop := Stop(), arguments.log_file)
    status = {"stopped": stop.exit_status, "failed": 1}.get(result.status, 0)
    return asdict(result), report.as_text(result), status


def eval(arguments: Namespace) -> Answer:
    from rlplatform.launch import evaluation

    if arguments.episodes is not None:
        arguments.overrides["eval_episodes"] = arguments.episodes
    options = arguments.overrides, arguments.task, arguments.video
    result = evaluation.evaluate(arguments.run, *options)
    lines = [f"{key}: {number(value)}" for key, value in result.metrics.items()]
    lines = [f"Best checkpoint, step {result.step}", *lines, *result.caveats.values()]
    lines = [evaluation.as_table(result.episodes), "", *lines] if result.episodes else lines
    lines += [f"Video: {path}" for path in result.videos]
    return _as_json(result), "\n".join(lines), 0


def deploy(arguments: Namespace) -> Answer:
    from rlplatform.record.deployment import deploy

    options = (getattr(arguments, key) for key in ("overrides", "episodes", "checkpoint", "task"))
    made, text = deploy(arguments.run, *options, stop=(stop := Stop()))
    return made, text, 0 if made["status"] == "finished" else stop.exit_status


def predict(arguments: Namespace) -> Answer:
    from rlplatform.runs import loading

    return *loading.predict(arguments.run, arguments.inputs), 0


def compare(arguments: Namespace) -> Answer:
    from rlplatform.analysis.command import compare

    options = (getattr(arguments, key) for key in ("out", "metric", "mode", "last", "task"))
    return *compare(arguments.runs, *options), 0


def export(arguments: Namespace) -> Answer:
    from rlplatform.export.command import export

    keys = "out", "checkpoint", "onnx", "task", "compiled", "overrides"
    return *export(arguments.run, *(getattr(arguments, key) for key in keys)), 0


def import_checkpoint(arguments: Namespace) -> Answer:
    from rlplatform.launch.importing import spec_for_import

    spec = spec_for_import(arguments.checkpoint, arguments.overrides, arguments.task)
    return _execute(spec, arguments)


def report(arguments: Namespace) -> Answer:
    from rlplatform.analysis.report import report

    return *report(arguments.run, arguments.out), 0


def sync(arguments: Namespace) -> Answer:
    from rlplatform.runs.tracking.sync import sync

    return *sync(arguments.run, arguments.overrides), 0


def data(arguments: Namespace) -> Answer:
    from rlplatform.cli import data_commands

    return getattr(data_commands, arguments.verb)(arguments, vars(arguments).get("overrides", {}))


def doctor(arguments: Namespace) -> Answer:
    from rlplatform.doctor.command import doctor

    return doctor(arguments.storage.removeprefix("storage="))


def ls(arguments: Namespace) -> Answer:
    from rlplatform.runs.listing import as_table, list_runs

    runs = list_runs(arguments.storage.removeprefix("storage="))
    return {"runs": runs}, as_table(runs) if runs else "No runs yet.", 0


def presets(arguments: Namespace) -> Answer:
    from rlplatform.config import presets

    found = {name: presets.summary(name) for name in presets.names()}
    width = max(map(len, found))
    return {"presets": found}, "\n".join(f"{k:{width}}  {v}" for k, v in found.items()), 0


def ui(arguments: Namespace) -> Answer:
    from rlplatform.runs.tracking.ui import serve

    return {}, "", serve(arguments.storage.removeprefix("storage="), arguments.port)
