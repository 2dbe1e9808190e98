"""The `rlplatform` command. Each command imports what it needs, so that help is instant."""

import argparse
import json
import os
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from rlplatform import __version__
from rlplatform.core.errors import Failure, InputError

if TYPE_CHECKING:
    from rlplatform.launch.spec import RunSpec
    from rlplatform.runs.folder import Result

# What a command prints: as JSON, as text, and its exit status.
Answer = tuple[dict[str, Any], str, int]


def main(argv: Sequence[str] | None = None) -> NoReturn:
    try:
        arguments = _parse(argv)
        with _stdout_to_stderr():
            data, text, status = arguments.command(arguments)
        if output := json.dumps(data) if arguments.json else text:
            encoding = sys.stdout.encoding or "utf-8"  # It may be ASCII, and names may not.
            print(output.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except (InputError, Failure) as error:
        print(f"error: {error}", file=sys.stderr)
        status = 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        status = 1
    except Exception:
        traceback.print_exc()
        status = 1
    sys.exit(status)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="rlplatform",
        description="Robot-learning experiments on Ray. Try: rlplatform run tdmpc-pendulum",
    )
    parser.add_argument("--version", action="version", version=f"rlplatform {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    add = partial(_add, commands)

    run = add("run", _run, "Train, or continue the run of that name.", "CONFIG: preset or YAML")
    resume = add("resume", _resume, "Continue a run.", "RUN: a run's folder")
    for command in (run, resume):
        command.add_argument(
            "--dry-run", action="store_true", help="check and print the config, and train nothing"
        )
    tune = add("tune", _tune, "Run a sweep, or continue it.", "SWEEP: a YAML file")
    tune.add_argument("--dry-run", action="store_true", help="check it, and list its trials")
    evaluate = add("eval", _eval, "Score the best checkpoint afresh.", "RUN: a run's folder")
    evaluate.add_argument("--episodes", type=int, metavar="N", help="how many episodes to average")
    predict = add("predict", _predict, "Score pictures with a classifier, or plan with a planner.")
    predict.add_argument("run", metavar="RUN", help="a run's folder")
    predict.add_argument(
        "inputs",
        metavar="INPUT",
        nargs="+",
        help="for a classifier, a path, or CAMERA=PATH for each camera; for a planner, START GOAL "
        "[task=NAME] [samples=N] [top=N] [seed=N]",
    )
    _add_compare(commands)
    _add_export(commands)
    _add_data(commands)
    ls = add("ls", _ls, "List runs and sweeps, or the trials of a sweep.")
    add("presets", _presets, "List the named configs.")
    ui = add("ui", _ui, "Serve MLflow's pages for the runs, on this machine only.")
    for command in (ls, ui):
        command.add_argument(
            "storage", metavar="STORAGE", nargs="?", default="runs", help="default: runs"
        )
    ui.add_argument("--port", type=int, default=5000, help="default: 5000")

    # Argparse loses the positional arguments that follow a flag.
    arguments, rest = parser.parse_known_args(argv)
    if "runs" in arguments:
        arguments.runs += [word for word in rest if not word.startswith("-")]
        rest = [word for word in rest if word.startswith("-")]
    if unknown := [word for word in rest if word.startswith("-") or "overrides" not in arguments]:
        raise InputError(
            f"Unknown argument {unknown[0]}. Settings are written KEY=VALUE, as in steps=1000; "
            "--help lists the flags."
        )
    if rest:
        arguments.overrides += rest
    return arguments


def _add(
    commands: Any, name: str, function: Any, summary: str, *targets: str, example: str = "seed=1"
) -> argparse.ArgumentParser:
    command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    command.set_defaults(command=function, json=False)
    for target in targets:
        metavar, _, meaning = target.partition(": ")
        command.add_argument(metavar.lower(), metavar=metavar, help=meaning)
    if targets:
        command.add_argument(
            "overrides", metavar="KEY=VALUE", nargs="*", default=[], help=f"such as {example}"
        )
    if name != "ui":
        command.add_argument("--json", action="store_true", help="print one JSON object")
    return command


def _add_compare(commands: Any) -> None:
    add = _add(commands, "compare", _compare, "Compare runs and sweeps, over seeds.").add_argument
    add("runs", metavar="RUN_OR_SWEEP", nargs="+", help="a folder, or one that holds several")
    add("--out", metavar="DIR", default="comparison", help="for the report; default: comparison")
    add("--metric", metavar="NAME", help="default: the runs' own")
    add("--mode", choices=["max", "min"], help="which way it is better")
    add("--last", type=int, metavar="N", help="score a run by its last N evaluations")
    add(
        "--task",
        action="append",
        default=[],
        metavar="KEY",
        help="a setting that tells tasks apart; default: env.id, or dataset.path",
    )


def _add_export(commands: Any) -> None:
    summary = "Write a run's model as files that need torch alone, or ONNX Runtime."
    add = _add(commands, "export", _export, summary).add_argument
    add("run", metavar="RUN", help="a run's folder")
    add("--out", metavar="DIR", help="a local folder; default: exports/NAME, after the run")
    add("--onnx", action="store_true", help="write model.onnx too")
    add("--checkpoint", choices=["best", "last"], default="best", help="default: best")


def _add_data(commands: Any) -> None:
    summary = "Inspect, record or embed a dataset."
    data = commands.add_parser("data", help=summary, description=summary)
    add = partial(_add, data.add_subparsers(dest="verb", metavar="COMMAND", required=True))
    inspect = add(
        "inspect",
        _data,
        "Show what a dataset holds, and check it.",
        "PATH: a folder or an HDF5 file, here or at s3:// or gs://, or hf://OWNER/NAME",
        example="dataset.episodes=0-9",
    ).add_argument
    inspect("--sheet", metavar="FILE", help="save a contact sheet of frames, as PNG or JPEG")
    inspect("--quick", action="store_true", help="check videos without decoding them")
    record = add(
        "record",
        _data,
        "Save a policy's episodes as a LeRobot v3.0 dataset.",
        "POLICY: a run's folder, module:function, or random",
        "OUT: a new folder",
        example="env.id=Pendulum-v1 env.camera=96",
    ).add_argument
    record("--episodes", type=int, default=10, metavar="N", help="default: 10")
    record("--noise", type=float, default=0, metavar="STD", help="added to actions in [-1, 1]")
    record("--checkpoint", choices=["best", "last"], default="best", help="default: best")
    record("--config", help="unless POLICY is a run: a preset or YAML to take `env` from")
    record("--task", metavar="TEXT", help="what the episodes show; default: env.id")
    add(
        "embed",
        _data,
        "Compute features now, for the classifiers or planners that follow.",
        "PATH: a dataset, a folder of pictures for each class, or a CSV of procedures",
        example="model.backbone=facebook/dinov2-small",
    ).add_argument("--config", help="a preset or YAML; default: classifier, or diffusion for a CSV")


def _overrides(arguments: argparse.Namespace) -> dict[str, Any]:
    """A key given twice takes its last value, so that a script's arguments can be overridden."""
    from rlplatform.config.text import parse_override

    return dict(map(parse_override, arguments.overrides))


def _run(arguments: argparse.Namespace) -> Answer:
    from rlplatform.experiment.request import resolve

    request = resolve(arguments.config, _overrides(arguments))
    from rlplatform.launch.spec import plan_run

    return _carry_out(plan_run(request), arguments.dry_run, named=request.config.name is not None)


def _resume(arguments: argparse.Namespace) -> Answer:
    from rlplatform.launch.spec import plan_resume

    return _carry_out(plan_resume(arguments.run, _overrides(arguments)), arguments.dry_run)


def _carry_out(plan: "RunSpec", dry_run: bool, named: bool = True) -> Answer:
    from rlplatform.core.stopping import Stop
    from rlplatform.runs.logs import logging_to_console

    with logging_to_console() as log_file:
        if dry_run:
            return _dry_run(plan, named)
        from rlplatform.launch.driver import execute

        result = execute(plan, stop := Stop(), log_file)
    return _as_json(result), "", stop.exit_status if result.status == "stopped" else 0


def _as_json(result: "Result") -> dict[str, Any]:
    return {key: x for key, x in asdict(result).items() if x or key != "caveats"}


def _dry_run(plan: "RunSpec", named: bool) -> Answer:
    from rlplatform.config.text import dump
    from rlplatform.core.devices import named_device
    from rlplatform.experiment import registry
    from rlplatform.launch.spec import prepare
    from rlplatform.runs import checkpoint_manager

    with prepare(plan, "check", next(checkpoint_manager.readable(plan.run), None)):
        pass
    config = plan.config.model_dump(mode="json") | ({} if named else {"name": None})
    needed = registry.experiment_class(plan.config.experiment).resources(plan.config)
    device = str(named_device(plan.config.device))
    resources = {"device": device, "threads": plan.config.threads, **asdict(needed)}
    text = dump(config) + (
        f"# Resources: the learner runs on {device}, with {plan.config.threads} CPU thread(s). "
        f"Workers reserve {needed.cpus:g} CPU(s) and {needed.gpus:g} GPU(s)."
    )
    if needed.ranks:
        text = text.rpartition("\n")[0] + (
            f"\n# Resources: {needed.ranks} rank(s) on {device}, each with {plan.config.threads} "
            f"CPU thread(s)."
        )
    return {"config": config, "resources": resources}, text, 0


def _tune(arguments: argparse.Namespace) -> Answer:
    from rlplatform.core.stopping import Stop
    from rlplatform.runs.logs import logging_to_console
    from rlplatform.sweeps import driver, report

    with logging_to_console() as log_file:
        plan = driver.plan_sweep(arguments.sweep, _overrides(arguments))
        if arguments.dry_run:
            result, text = driver.dry_run(plan)
            return asdict(result), text, 0
        result = driver.carry_out(plan, stop := Stop(), log_file)
    status = {"stopped": stop.exit_status, "failed": 1}.get(result.status, 0)
    return asdict(result), report.as_text(result), status


def _eval(arguments: argparse.Namespace) -> Answer:
    from rlplatform.core.console import number
    from rlplatform.launch.evaluation import evaluate
    from rlplatform.runs.logs import logging_to_console

    overrides = _overrides(arguments)
    if arguments.episodes is not None:
        overrides["eval_episodes"] = arguments.episodes
    with logging_to_console():
        result = evaluate(arguments.run, overrides)
    lines = [f"{key}: {number(value)}" for key, value in result.metrics.items()]
    lines = [f"Best checkpoint, step {result.step}", *lines, *result.caveats.values()]
    return _as_json(result), "\n".join(lines), 0


def _predict(arguments: argparse.Namespace) -> Answer:
    from rlplatform.runs.loading import predict
    from rlplatform.runs.logs import logging_to_console

    with logging_to_console():
        return *predict(arguments.run, arguments.inputs), 0


def _compare(arguments: argparse.Namespace) -> Answer:
    from rlplatform.analysis.compare import compare

    options = (getattr(arguments, key) for key in ("out", "metric", "mode", "last", "task"))
    return *compare(arguments.runs, *options), 0


def _export(arguments: argparse.Namespace) -> Answer:
    from rlplatform.export.command import export
    from rlplatform.runs.logs import logging_to_console

    with logging_to_console():
        return *export(arguments.run, arguments.out, arguments.checkpoint, arguments.onnx), 0


def _data(arguments: argparse.Namespace) -> Answer:
    from rlplatform.cli import data_commands

    return getattr(data_commands, arguments.verb)(arguments, _overrides(arguments))


def _ls(arguments: argparse.Namespace) -> Answer:
    from rlplatform.runs.listing import as_table, list_runs

    runs = list_runs(arguments.storage.removeprefix("storage="))
    return {"runs": runs}, as_table(runs) if runs else "No runs yet.", 0


def _presets(arguments: argparse.Namespace) -> Answer:
    from rlplatform.config import presets

    found = {name: presets.summary(name) for name in presets.names()}
    width = max(map(len, found))
    return {"presets": found}, "\n".join(f"{k:{width}}  {v}" for k, v in found.items()), 0


def _ui(arguments: argparse.Namespace) -> Answer:
    from rlplatform.runs.logs import logging_to_console
    from rlplatform.runs.ui import serve

    with logging_to_console():
        return {}, "", serve(arguments.storage.removeprefix("storage="), arguments.port)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep what simulators and users' code print out of the command's own answer."""
    sys.stdout.flush()
    real = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        if "ctypes" in sys.modules:  # Compiled code may have printed into the C library's buffer.
            sys.modules["ctypes"].CDLL(None).fflush(None)
        os.dup2(real, 1)
        os.close(real)
