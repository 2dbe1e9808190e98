"""Whether fine-tuning pays: `python -m benchmarks.fine_tuning FOLDER`.

Records random actions in DMControl's cartpole-swingup, and compares three ways to a policy. The
runs stay in FOLDER, so repeating the command continues them. The curves go to FOLDER/curves.png.
"""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.learning import command

OFFLINE, STEPS, REPEAT = 3000, 8000, 8
ENV = ["env.id=dm_control/cartpole-swingup-v0", f"env.action_repeat={REPEAT}"]
COMMON = [*ENV, "discount=0.97", "eval_episodes=10", "eval_video=false"]
COMMON += ["runtime=local", "tracking.uri=off"]
ONLINE_UPDATES = STEPS // REPEAT


def methods(dataset: Path) -> dict[str, list[str]]:
    data = ["fowm", f"dataset.path={dataset}", f"dataset.stride={REPEAT}"]
    return {
        "fine-tuned": [*data, f"offline_steps={OFFLINE}", f"steps={STEPS}", "eval_every=1000"],
        # As many updates as fine-tuning makes in all.
        "offline only": [
            *data,
            f"offline_steps={OFFLINE + ONLINE_UPDATES}",
            "steps=0",
            "eval_every=500",
        ],
        "from scratch": ["tdmpc", f"steps={STEPS}", "eval_every=1000"],
    }


def curve(run: str, method: str) -> list[tuple[float, float]]:
    """Returns by updates. Online, an update is a decision, and starts where pretraining ends."""
    rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    points = [(row["step"], row["eval/return"]) for row in rows if "eval/return" in row]
    if method == "from scratch":
        return [(OFFLINE + step / REPEAT, score) for step, score in points]
    if method == "fine-tuned":
        return [(min(s, OFFLINE) + max(s - OFFLINE, 0) / REPEAT, score) for s, score in points]
    return points


def plot(curves: dict[str, list], data_return: float, path: Path) -> None:
    figure = Figure(figsize=(7.5, 4), dpi=110, layout="constrained")
    before, after = figure.subplots(1, 2, sharey=True, width_ratios=[1, 2])
    for axes in (before, after):
        for colour, (method, seeds) in zip(("C0", "C1", "C2"), curves.items(), strict=True):
            for points in seeds:
                axes.plot(*zip(*points, strict=True), color=colour, alpha=0.3, linewidth=1)
            mean = [
                tuple(map(statistics.fmean, zip(*at, strict=True)))
                for at in zip(*seeds, strict=True)
            ]
            axes.plot(*zip(*mean, strict=True), color=colour, linewidth=2, label=method)
        axes.axhline(data_return, color="0.4", linestyle=":", label="the dataset")
        axes.spines[["top", "right"]].set_visible(False)
    before.set(xlim=(0, OFFLINE), xlabel="offline updates", ylabel="return", facecolor="0.95")
    ticks = range(2000, STEPS + 1, 2000)
    after.set(
        xlim=(OFFLINE, OFFLINE + ONLINE_UPDATES),
        xlabel=f"environment steps (an update every {REPEAT})",
    )
    after.set_xticks([OFFLINE + tick / REPEAT for tick in ticks], map(str, ticks))
    figure.legend(
        *after.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    dataset = arguments.folder / "random"
    if not dataset.exists():
        command("data", "record", "random", str(dataset), "--episodes", "30", *ENV)
    data_return = command("data", "inspect", str(dataset))["returns"]["mean"]
    print(f"the dataset: {data_return:.0f}")

    curves = {}
    for method, words in methods(dataset).items():
        curves[method] = []
        for seed in arguments.seeds:
            where = [f"storage={arguments.folder}", f"name={method} {seed}", f"seed={seed}"]
            curves[method].append(curve(command("run", *words, *COMMON, *where)["run"], method))
        ends = [points[-1][1] for points in curves[method]]
        listed = ", ".join(f"{end:.0f}" for end in ends)
        print(f"{method}: ends at {listed}; mean {statistics.fmean(ends):.0f}", flush=True)
    plot(curves, data_return, arguments.folder / "curves.png")


if __name__ == "__main__":
    main()
