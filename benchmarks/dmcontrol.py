"""Presets beside the papers: `python -m benchmarks.dmcontrol train|plot|film ...`.

`train` writes one curve for each task and seed, and adds the last checkpoint's scores, with the
planner and without, to a table. `plot` draws them beside the published returns.
`film` makes the README's picture from runs that `train --storage` has kept.
"""

import argparse
import csv
import json
import resource
import statistics
import tempfile
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from matplotlib.figure import Figure
from PIL import Image

import rlplatform
from benchmarks.learning import command
from rlplatform.core import machine
from rlplatform.envs.factory import EnvFactory

DOCS = Path(__file__).parents[1] / "docs"
# The papers' names for the tasks, and Shimmy's.
TASKS = {
    "cartpole-swingup": "cartpole-swingup",
    "reacher-easy": "reacher-easy",
    "cup-catch": "ball_in_cup-catch",
    "finger-spin": "finger-spin",
    "walker-walk": "walker-walk",
    "cheetah-run": "cheetah-run",
}
PUBLISHED = {
    "tdmpc-2022": ("TD-MPC, 2022", ""),
    "tdmpc": ("TD-MPC", "s"),
    "tdmpc2": ("TD-MPC2", "^"),
    "bmpc": ("BMPC", "P"),
    "sac": ("SAC", "v"),
    "dreamerv3": ("DreamerV3", "D"),
    "mrq": ("MR.Q", ""),
}
CREDIT = "Published means, from the result files of the authors of TD-MPC, TD-MPC2, BMPC and MR.Q."
LAST_STEP, PENDULUM_STEPS = 100_000, 30_000


def cpu_minutes() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (used.ru_utime + used.ru_stime) / 60


def train(preset: str, task: str, seed: int, storage: str, curves: Path) -> None:
    """The curve is that of the training episodes, so that no time goes to evaluations."""
    name = f"dm_control/{TASKS[task]}-v0" if task in TASKS else task
    settings = [f"env.id={name}", f"seed={seed}", f"name={task}-{seed}", f"storage={storage}"]
    settings += ["runtime=local", "tracking.uri=off", "eval_video=false", "eval_episodes=0"]
    settings += [] if task in TASKS else [f"steps={PENDULUM_STEPS}"]
    before = cpu_minutes()
    run = command("run", preset, *settings)["run"]
    spent = cpu_minutes() - before
    rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    points = [(row["step"], round(row["train/return"], 1)) for row in rows if "train/return" in row]
    (curves := curves / preset).mkdir(parents=True, exist_ok=True)
    write(curves / f"{task}-seed{seed}.csv", [("step", "return"), *points])

    scores = {"task": task, "seed": seed}
    episodes = "--episodes", "10" if task in TASKS else "100"
    for column, plans in (("planner", "true"), ("policy", "false")):
        found = command("eval", run, *episodes, f"planner.enabled={plans}", "compile=false")
        scores[column] = round(found["metrics"]["eval/return"], 1)
    scores |= {"cpu_minutes": round(spent, 1), "processor": machine.processor()}
    with FileLock(Path(storage, "scores.lock")):  # Another core may be training too.
        earlier = read(table) if (table := curves / "scores.csv").exists() else []
        kept = [row for row in earlier if (row["task"], row["seed"]) != (task, str(seed))]
        ordered = sorted([*kept, scores], key=lambda row: (row["task"], int(row["seed"])))
        write(table, [list(scores), *(row.values() for row in ordered)])
    print(scores, flush=True)


def write(path: Path, rows: list) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def read(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def draw(axes, files: list[Path], label: str, colour: str) -> None:
    """A thin line for each seed's curve, and a thick one for their mean."""
    curves = np.array(
        [[(int(x["step"]) / 1000, float(x["return"])) for x in read(f)] for f in files]
    )
    for each in curves:
        axes.plot(*each.T, color=colour, alpha=0.3, linewidth=1)
    if files:
        axes.plot(*curves.mean(0).T, color=colour, linewidth=2.2, label=label)


def plot(curves: Path, published: Path, out: Path) -> None:
    theirs = defaultdict(list)
    for row in read(published):
        if int(row["step"]) <= LAST_STEP:
            theirs[row["task"], row["method"]].append((int(row["step"]) / 1000, float(row["mean"])))
    scores, means = read(curves / "bmpc-small/scores.csv"), []
    figure = Figure(figsize=(9.5, 6), dpi=110, layout="constrained")
    for axes, task in zip(figure.subplots(2, 3, sharex=True, sharey=True).flat, TASKS, strict=True):
        draw(axes, sorted(curves.glob(f"tdmpc-dmcontrol/{task}-*")), "tdmpc-dmcontrol", "k")
        draw(axes, sorted(curves.glob(f"bmpc-small/{task}-*")), "bmpc-small, while exploring", "C0")
        if finals := [float(row["planner"]) for row in scores if row["task"] == task]:
            means.append((final := statistics.fmean(finals), theirs[task, "tdmpc2"][-1][1]))
            axes.plot(LAST_STEP / 1000, final, "*C0", markersize=14, label="bmpc-small, evaluated")
            print("{}: {:.0f}, against TD-MPC2's {:.0f}".format(task, *means[-1]))
        for index, (method, (name, marker)) in enumerate(PUBLISHED.items(), 1):
            # A line between two points 100,000 steps apart would be invented.
            points = theirs[task, method][-1:] if marker else theirs[task, method]
            style = {"marker": marker, "linestyle": "" if marker else "--", "color": f"C{index}"}
            axes.plot(*zip(*points, strict=True), label=name, linewidth=1, markersize=5, **style)
        axes.set(
            title=task, xlabel="simulator steps, in thousands", ylabel="return", ylim=(0, 1030)
        )
        axes.spines[["top", "right"]].set_visible(False)
        axes.label_outer()
    ours, paper = np.mean(means, 0)
    print(f"Over {len(means)} tasks: {ours:.0f}, or {ours / paper:.1%} of TD-MPC2's {paper:.0f}.")
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    lines = {label: line for label, line in lines.items() if not label.startswith("_")}
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=5, frameon=False)
    figure.supxlabel(CREDIT, fontsize=8, color="0.4")
    figure.savefig(out)


def film(runs: list[str], out: Path, decisions: int = 75, side: int = 160) -> None:
    """The start of each run's episode from seed 0, side by side."""
    strips = []
    for run in runs:
        torch.manual_seed(0)
        policy, frames = rlplatform.load(run, "last"), []
        settings = policy.config.env.model_copy(update={"camera": (side, side)})
        with closing(EnvFactory.resolve(settings).make()) as env:
            seen = env.reset(seed=0)[0]
            for step in range(decisions * policy.action_repeat):
                if step % policy.action_repeat == 0:
                    frames.append(seen["pixels"])
                seen = env.step(policy.act(seen))[0]
        strips.append(np.stack(frames))
    joined = np.concatenate(strips, 2)
    palette = Image.fromarray(np.concatenate(joined[::10])).quantize(96, Image.Quantize.MAXCOVERAGE)
    first, *rest = (Image.fromarray(x).quantize(palette=palette, dither=0) for x in joined)
    first.save(out, save_all=True, append_images=rest, duration=60, loop=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--curves", type=Path, default=DOCS / "curves")
    commands = parser.add_subparsers(dest="command", required=True)
    training, plotting = commands.add_parser("train"), commands.add_parser("plot")
    training.add_argument(
        "--tasks", nargs="+", choices=[*TASKS, "Pendulum-v1"], default=list(TASKS)
    )
    training.add_argument("--preset", default="bmpc-small")
    training.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    training.add_argument("--storage", help="keep the runs here")
    plotting.add_argument("published", type=Path, help="a CSV of task, method, step and mean")
    plotting.add_argument("--out", type=Path, default=DOCS / "figures/dmcontrol.png")
    filming = commands.add_parser("film")
    filming.add_argument("runs", nargs="+")
    filming.add_argument("--out", type=Path, default=DOCS / "figures/agents.gif")
    arguments = parser.parse_args()
    if arguments.command == "film":
        return film(arguments.runs, arguments.out)
    if arguments.command == "plot":
        return plot(arguments.curves, arguments.published, arguments.out)
    with tempfile.TemporaryDirectory() as scratch:
        for task in arguments.tasks:
            for seed in arguments.seeds:
                train(arguments.preset, task, seed, arguments.storage or scratch, arguments.curves)


if __name__ == "__main__":
    main()
