"""The commands' arguments and their help."""

import argparse
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from rlplatform import __version__
from rlplatform.core.errors import InputError


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="rlplatform",
        description="Robot-learning experiments on Ray. Try: rlplatform run tdmpc-pendulum",
    )
    parser.add_argument("--version", action="version", version=f"rlplatform {__version__}")
    commands = parser.add_subparsers(
        title="commands", dest="name", metavar="COMMAND", required=True
    )
    add = partial(_add, commands)

    run = add("run", "Train, or continue the run of that name.", "CONFIG: preset or YAML")
    resume = add("resume", "Continue a run.", "RUN: a run's folder")
    for command in (run, resume):
        command.add_argument(
            "--dry-run", action="store_true", help="check and print the config, and train nothing"
        )
    tune = add("tune", "Run a sweep, or continue it.", "SWEEP: a YAML file")
    tune.add_argument("--dry-run", action="store_true", help="check it, and list its trials")
    evaluate = add("eval", "Score the best checkpoint afresh.", "RUN: a run's folder")
    evaluate.add_argument("--episodes", type=int, metavar="N", help="how many episodes to average")
    evaluate.add_argument("--video", action="store_true", help="film one, into evaluations/NAME")
    _add_tasks(evaluate, "score")
    report = add("report", "Write a page that shows a run, and says what looks wrong.")
    report.add_argument("run", metavar="RUN", help="a run's folder")
    report.add_argument("--out", metavar="FILE", help="default: reports/NAME.html, after the run")
    summary = "Send a run or a sweep that has ended to its trackers."
    add("sync", summary, "RUN: its folder", example="tracking.wandb=PROJECT")
    _add_deploy(commands)
    predict = add("predict", "Score pictures with a classifier, or plan with a planner.")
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
    add(
        "import",
        "Make a run from a checkpoint of TD-MPC2's authors.",
        "CHECKPOINT: a .pt file",
        example="env.id=dm_control/walker-walk-v0 name=walker",
    ).add_argument("--task", type=int, metavar="N", help="its number, in a many-task checkpoint")
    _add_data(commands)
    ls = add("ls", "List runs and sweeps, or the trials of a sweep.")
    add("presets", "List the named configs.")
    ui = add("ui", "Serve MLflow's pages for the runs, on this machine only.")
    doctor = add("doctor", "Check this machine, and say what to mend.")
    for command in (ls, ui, doctor):
        command.add_argument(
            "storage", metavar="STORAGE", nargs="?", default="runs", help="default: runs"
        )
    ui.set_defaults(json=False)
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
    if "overrides" in arguments:
        from rlplatform.config.text import parse_override

        words = arguments.overrides + rest
        if "more_paths" in arguments:
            arguments.more_paths = [word for word in words if not _is_setting(word)]
            words = list(filter(_is_setting, words))
        # A key given twice takes its last value, so that a script's arguments can be overridden.
        arguments.overrides = dict(map(parse_override, words))
    return arguments


def _is_setting(word: str) -> bool:
    """Whether it is KEY=VALUE. A path may hold `=` too, but then has a slash before it."""
    return bool(re.match(r"[^/]*=", word))


def _add(
    commands: Any, name: str, summary: str, *targets: str, example: str = "seed=1"
) -> argparse.ArgumentParser:
    command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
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


def _add_deploy(commands: Any) -> None:
    summary = "Drive a robot with a trained policy in real time, and record what it does."
    example = "env.id=my_lab.arm:Arm-v0 env.record=corrections"
    add = _add(commands, "deploy", summary, "RUN: a run's folder", example=example).add_argument
    add("--episodes", type=int, default=10, metavar="N", help="default: 10")
    add("--checkpoint", choices=["best", "last"], default="best", help="default: best")
    add("--task", metavar="TEXT", help="what the episodes show, or which of the policy's tasks")


def _add_compare(commands: Any) -> None:
    add = _add(commands, "compare", "Compare runs and sweeps, over seeds.").add_argument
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
    target, example = "RUN: a run's folder", "planner.enabled=false"
    add = (command := _add(commands, "export", summary, target, example=example)).add_argument
    add("--out", metavar="DIR", help="a local folder; default: exports/NAME, after the run")
    add("--onnx", action="store_true", help="write model.onnx too")
    add("--compiled", action="store_true", help="write compiled.pt2 too, for this kind of CPU")
    add("--checkpoint", choices=["best", "last"], default="best", help="default: best")
    _add_tasks(command, "export")


def _add_tasks(command: argparse.ArgumentParser, verb: str) -> None:
    meaning = f"one of env.tasks to {verb}, and may be repeated; default: all"
    command.add_argument("--task", action="append", default=[], metavar="NAME", help=meaning)


def _add_data(commands: Any) -> None:
    summary = "Inspect, record, convert, label or embed a dataset, or look after the cache."
    data = commands.add_parser("data", help=summary, description=summary)
    add = partial(_add, data.add_subparsers(dest="verb", metavar="COMMAND", required=True))
    command = add(
        "inspect",
        "Show what a dataset holds, and check it.",
        "PATH: a folder or an HDF5 file, here or at s3:// or gs://, or hf://OWNER/NAME",
        example="dataset.episodes=0-9, or more PATHs, to see them as one dataset",
    )
    command.set_defaults(more_paths=[])
    inspect = command.add_argument
    inspect("--sheet", metavar="FILE", help="save a contact sheet of frames, as PNG or JPEG")
    inspect("--quick", action="store_true", help="check videos without decoding them")
    record = add(
        "record",
        "Save a policy's episodes as a LeRobot v3.0 dataset.",
        "POLICY: a run's folder, module:function, or random",
        "OUT: a new folder",
        example="env.id=Pendulum-v1 env.camera=96",
    ).add_argument
    record("--episodes", type=int, default=10, metavar="N", help="default: 10")
    record("--noise", type=float, default=0, metavar="STD", help="added to actions in [-1, 1]")
    record("--checkpoint", choices=["best", "last"], default="best", help="default: best")
    record("--config", help="unless POLICY is a run: a preset or YAML to take `env` from")
    record("--task", metavar="TEXT", help="what the episodes show, or which of env.tasks to play")
    command = add(
        "convert",
        "Write datasets of any format as one LeRobot v3.0 dataset.",
        "SOURCE: a dataset, which others may follow",
        "OUT: a new folder",
        example="dataset.episodes=0-9",
    )
    command.usage = "%(prog)s [options] SOURCE [SOURCE ...] OUT [KEY=VALUE ...]"
    command.set_defaults(more_paths=[])
    convert = command.add_argument
    convert("--fps", type=float, metavar="RATE", help="if the files omit it or get it wrong")
    convert("--task", metavar="TEXT", help="for episodes that name none; default: OUT's name")
    convert("--lossy", action="store_true", help="far smaller videos, which are not exact")
    label = add(
        "label",
        "Mark each episode's first successful frame, on a page served on this machine only.",
        "PATH: a dataset",
        example="dataset.episodes=0-9",
    ).add_argument
    label("--out", metavar="FILE", help="a CSV file; default: labels.csv in the dataset's folder")
    label("--port", type=int, default=0, help="default: any that is free")
    add(
        "embed",
        "Compute features now, for the classifiers or planners that follow.",
        "PATH: a dataset, a folder of pictures for each class, or a CSV of procedures",
        example="model.backbone=facebook/dinov2-small",
    ).add_argument("--config", help="a preset or YAML; default: classifier, or diffusion for a CSV")
    add("cache", "List what the cache holds, or clear it.").add_argument(
        "--clear",
        nargs="*",
        metavar="NAME",
        help="remove the entries with these names, or all, except those that a run is using",
    )
