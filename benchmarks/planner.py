"""The procedure planner's figures: `python -m benchmarks.planner WHAT [KEY=VALUE ...]`.

speed     Sampling with PDPP's U-Net at NIV's sizes, against the plain computation.
oracle    `diffusion-oracle` beside the lookup baseline. Needs dataset.path, which holds all three.
full      One update of each full-size U-Net, on NIV's labels with generated features. Likewise.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch.nn import functional as F

from benchmarks import plain_planner as plain
from rlplatform.algorithms.diffusion.building import build_networks
from rlplatform.algorithms.diffusion.denoiser import Sizes
from rlplatform.algorithms.diffusion.planner import Planner
from rlplatform.config.text import parse_override
from rlplatform.core.devices import choose_device
from rlplatform.experiment.request import resolve
from rlplatform.runs import checkpoint_manager
from rlplatform.storage.store import Store


@torch.no_grad()
def speed(overrides: list[str], repeats: int = 5) -> None:
    config = resolve(
        "pdpp-niv", {"dataset.path": "-", **dict(map(parse_override, overrides))}
    ).config
    sizes, device = Sizes(3, 48, 5, 1536), choose_device(config.device)
    torch.set_num_threads(config.threads)
    networks = build_networks(config, sizes)
    for parameter in networks.parameters():
        parameter += 0.01 * torch.randn_like(parameter)
    ours = Planner(config, networks, sizes, [], [], {}).to(device).eval()
    theirs = plain.PlainUNet(sizes, 256, [1, 2, 4], 2, False).to(device).eval()
    theirs.load_state_dict(plain.in_plain_layout(networks.denoiser.state_dict(), sizes))

    def compare(batch: int) -> None:
        task, (start, goal) = torch.randint(5, (batch,)).to(device), torch.randn(2, batch, 1536)
        start, goal = start.to(device), goal.to(device)
        noise = torch.randn(batch, 3, sum(sizes[1:]), device=device)
        condition, levels = (F.one_hot(task, 5).float(), start, goal), config.noise.levels
        ways = {
            "plain": lambda: plain.sample(theirs, lambda: noise, condition, levels, "ddim")[
                ..., 5:53
            ],
            "ours": lambda: ours._sample(task, start, goal, lambda: noise[..., 5:53]),
        }
        apart = float((ways["plain"]() - ways["ours"]()).abs().max())
        seconds = {name: [] for name in ways}
        for _ in range(repeats):
            for name, way in ways.items():
                began = time.perf_counter()
                way().cpu()
                seconds[name].append(time.perf_counter() - began)
        ratios = [a / b for a, b in zip(*seconds.values(), strict=True)]
        times = ", ".join(f"{k} {1000 * statistics.median(v):.0f} ms" for k, v in seconds.items())
        print(
            f"{device}, batch {batch}: {times}; {statistics.median(ratios):.2f} times faster "
            f"({min(ratios):.2f} to {max(ratios):.2f}); samples at most {apart:.0e} apart",
            flush=True,
        )

    for batch in (1, 32, 256):
        compare(batch)


def oracle(overrides: list[str], cases: list[str]) -> None:
    from benchmarks.learning import command

    for case in cases:
        name, horizon = case.split(":")
        with tempfile.TemporaryDirectory() as storage:
            settings = [f"dataset.name={name}", f"horizon={horizon}", f"storage={storage}"]
            began = time.monotonic()
            metrics = command("run", "diffusion-oracle", "workers=2", *settings, *overrides)[
                "metrics"
            ]
        rate, low, high = (metrics[f"test/success_rate{end}"] for end in ("", "_low", "_high"))
        print(
            f"oracle, {name}, T={horizon}: {rate:.1f} ({low:.1f} to {high:.1f}), lookup "
            f"{metrics['test/baseline/oracle_lookup']:.1f}, {time.monotonic() - began:.0f} s",
            flush=True,
        )


def full(overrides: list[str]) -> None:
    import rlplatform
    from tests.algorithms.diffusion.samples import with_generated_features
    from tests.helpers import rows, summary

    settings = {"steps": 1, "runtime": "local", "tracking.uri": "off", "ema.every": 1}
    settings |= {"train_windows": 8, "uncertainty.samples": 0, "dataset.validation": 0}
    settings |= dict(map(parse_override, overrides))
    for preset, attention in [
        ("pdpp", False),
        ("actiondiffusion", False),
        ("actiondiffusion", True),
    ]:
        with tempfile.TemporaryDirectory() as storage:
            labels = Path(settings["dataset.path"], "NIV").absolute()
            root = with_generated_features(labels, Path(storage, "NIV"), width=512)
            own = {"dataset.path": root, "model.attention": attention, "storage": storage}
            run = rlplatform.run(f"{preset}-niv", **settings | own)
            last, *_, first = (
                each.read("planner") for each in checkpoint_manager.readable(Store.open(run))
            )
            moved = max(
                float((last[key] - first[key]).abs().max()) for key in last if "denoi" in key
            )
            row = rows(run, timings=True)[-1]
            print(
                f"{preset}{' with attention' * attention}: {summary(run)['parameters']}, loss "
                f"{row['train/loss']:.1f}, an update in {row['time/update']:.3g} s, which moved a "
                f"weight by up to {moved:.1e}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["speed", "oracle", "full"])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    every = [
        f"{name}:{horizon}" for horizon in (3, 4, 5, 6) for name in ("niv", "crosstask", "coin")
    ]
    parser.add_argument("--cases", nargs="+", default=every, metavar="DATASET:HORIZON")
    arguments = parser.parse_args()
    if arguments.what == "oracle":
        oracle(arguments.overrides, arguments.cases)
    else:
        {"speed": speed, "full": full}[arguments.what](arguments.overrides)


if __name__ == "__main__":
    main()
