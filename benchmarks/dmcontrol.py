"""`tdmpc-dmcontrol` beside the papers: `python -m benchmarks.dmcontrol train|plot|film ...`.

`train` writes one curve for each task and seed. `plot` draws them beside the published returns.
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
from matplotlib.figure import Figure
from PIL import Image

import rlplatform
from benchmarks.learning import command
from rlplatform.envs.factory import EnvFactory

DOCS = Path(__file__).parents[1] / "docs"
# The papers' names for the tasks, and Shimmy's.
TASKS = {
    "cartpole-swingup": "cartpole-swingup",
    "reacher-easy": "reacher-easy",
    "cup-catch": "ball_in_cup-catch",
}
PUBLISHED = {
    "tdmpc-2022": ("TD-MPC, 2022", ""),
    "tdmpc": ("TD-MPC", "s"),
    "tdmpc2": ("TD-MPC2", "^"),
    "sac": ("SAC", "v"),
    "dreamerv3": ("DreamerV3", "D"),
    "mrq": ("MR.Q", ""),
}
CREDIT = "Published means, from the result files of the authors of TD-MPC, TD-MPC2, BMPC and MR.Q."
LAST_STEP = 100_000


def cpu_minutes() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (used.ru_utime + used.ru_stime) / 60


def train(task: str, seed: int, storage: str, curves: Path) -> None:
    settings = [f"env.id=dm_control/{TASKS[task]}-v0", f"seed={seed}", f"name={task}-{seed}"]
    settings += [f"storage={storage}", "runtime=local", "tracking.uri=off", "eval_video=false"]
    before = cpu_minutes()
    run = command("run", "tdmpc-dmcontrol", *settings)
    rows = map(json.loads, Path(run["run"], "metrics.jsonl").read_text().splitlines())
    points = [(row["step"], round(row["eval/return"], 1)) for row in rows if "eval/return" in row]
    curves.mkdir(parents=True, exist_ok=True)
    with (curves / f"{task}-seed{seed}.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("step", "return"), *points])
    spent = cpu_minutes() - before
    print(f"{task}, seed {seed}: {points[-1][1]} after {spent:.1f} core-minutes", flush=True)


def read(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def plot(curves: Path, published: Path, out: Path) -> None:
    theirs = defaultdict(list)
    for row in read(published):
        if int(row["step"]) <= LAST_STEP:
            theirs[row["task"], row["method"]].append((int(row["step"]) / 1000, float(row["mean"])))
    figure = Figure(figsize=(9, 3.4), dpi=110, layout="constrained")
    for axes, task in zip(figure.subplots(1, 3, sharey=True), TASKS, strict=True):
        seeds = [read(path) for path in sorted(curves.glob(f"{task}-seed*.csv"))]
        steps = [int(row["step"]) / 1000 for row in seeds[0]]
        returns = [[float(row["return"]) for row in rows] for rows in seeds]
        for each in returns:
            axes.plot(steps, each, color="C0", alpha=0.3, linewidth=1)
        mean = list(map(statistics.fmean, zip(*returns, strict=True)))
        axes.plot(steps, mean, color="C0", linewidth=2.5, label="rlplatform")
        for index, (method, (name, marker)) in enumerate(PUBLISHED.items(), 1):
            # A line between two points 100,000 steps apart would be invented.
            points = theirs[task, method][-1:] if marker else theirs[task, method]
            style = {"marker": marker, "linestyle": "" if marker else "--", "color": f"C{index}"}
            axes.plot(*zip(*points, strict=True), label=name, **style)
        axes.set(title=task, xlabel="simulator steps, in thousands", ylim=(0, 1030))
        axes.spines[["top", "right"]].set_visible(False)
        paper = theirs[task, "tdmpc"][-1][1]
        print(f"{task}: {mean[-1]:.0f}, which is {mean[-1] / paper:.0%} of TD-MPC's {paper:.0f}")
    figure.axes[0].set_ylabel("return")
    handles = axes.get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=7, frameon=False)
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
    training.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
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
                train(task, seed, arguments.storage or scratch, arguments.curves)


if __name__ == "__main__":
    main()
