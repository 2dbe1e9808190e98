"""Checks every model's results on a GPU against the CPU's, and times it: python benchmarks/gpu.py

It needs only torch, einops and numpy, and takes in a ResNet if transformers is installed. It exits
with status 1 if any result differs. A ratio is the eager median time over the mode's. Times include
copying each batch from the host. Convolutions use float32 here, where a run lets them use TF32.
"""

import argparse
import json
import math
import statistics
import sys
import time
import traceback
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))  # The project need not be installed.

from benchmarks.gpu_models import CHECKED_CALLS, MODELS, PRESETS, Work
from rlplatform.core.devices import choose_device
from rlplatform.core.errors import InputError, first_line

MODES = {
    "eager": (False, "fp32"),
    "bf16": (False, "bf16"),
    "compiled": (True, "fp32"),
    "compiled_tf32": (True, "tf32"),
    "compiled_bf16": (True, "bf16"),
}
TOLERANCES = {"fp32": 0.01, "tf32": 0.05, "bf16": 0.2}  # as a share of the result's norm
SLOWEST_CASE = 180  # seconds that are kept for compiling one model's two graphs


def build(model: str, device: torch.device, mode: str, tiny: bool) -> dict[str, Work]:
    torch.manual_seed(0)
    chosen = dict(zip(("compile", "precision"), MODES[mode], strict=True))
    return MODELS[model](device, chosen, tiny)


def results(work: Work) -> list[list[torch.Tensor]]:
    return [[x.cpu().double() for x in work(seed)] for seed in range(CHECKED_CALLS)]


def difference(found: list, expected: list, spare: int = 0) -> float:
    """The largest relative difference in any call, leaving out the `spare` worst calls."""
    if not all(x.isfinite().all() for call in found for x in call):
        return math.inf
    calls = [
        max(float((x - y).norm() / (y.norm() + 1e-6)) for x, y in zip(*pair, strict=True))
        for pair in zip(found, expected, strict=True)
    ]
    return sorted(calls)[-1 - spare]


def milliseconds(work: Work, rounds: int, calls: int) -> list[float]:
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        last = [work(CHECKED_CALLS + call) for call in range(calls)][-1]
        last[-1].cpu()  # This waits for the device.
        times.append(1e3 * (time.perf_counter() - began) / calls)
    return times


def measure(work: Work, expected: list, searches: bool, precision: str, tiny: bool) -> dict:
    began = time.perf_counter()
    found = results(work)
    warm_up = time.perf_counter() - began
    # Rounding can reorder two elites, and TD-MPC's search then goes another way. That is rare in
    # float32. With fewer bits it is usual, so those plans need only be finite.
    error = difference(found, expected, spare=int(searches))
    agrees = error < (math.inf if searches and precision != "fp32" else TOLERANCES[precision])
    ms = milliseconds(work, *((1, 1) if tiny else (5, 8)))
    times = {"ms": statistics.median(ms), "least": min(ms), "most": max(ms)}
    return times | {"warm_up_seconds": warm_up, "difference": error, "agrees": agrees}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--presets", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["bf16", "compiled"])
    parser.add_argument("--minutes", type=float, default=10, help="leave out what would end later")
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    parser.add_argument("--json", action="store_true")
    return parser.parse_args()


def main() -> int:
    arguments, began = parse(), time.monotonic()
    try:
        device, tiny = choose_device(arguments.device), arguments.tiny
    except InputError as error:
        sys.exit(f"{error} With --device cpu --tiny, the CPU stands in for the GPU.")
    torch.backends.cudnn.allow_tf32 = False

    expected, sides, ratios, failed, left_out = {}, {}, {}, [], []
    # Every model is checked before anything is compiled, which only TD-MPC can be.
    for mode in dict.fromkeys(["eager", *arguments.modes]):
        compiles, precision = MODES[mode]
        for model in (each for each in arguments.presets if each in PRESETS or not compiles):
            if time.monotonic() - began + SLOWEST_CASE > 60 * arguments.minutes:
                left_out.append(f"{model} {mode}")
                continue
            try:
                if model not in expected:
                    on_cpu = build(model, torch.device("cpu"), "eager", tiny)
                    expected[model] = {name: results(work) for name, work in on_cpu.items()}
                for name, work in build(model, device, mode, tiny).items():
                    key, searches = f"{model} {name} {mode}", model in PRESETS and name == "plan"
                    side = measure(work, expected[model][name], searches, precision, tiny)
                    sides[key] = side
                    if mode != "eager" and (eager := sides.get(f"{model} {name} eager")):
                        ratios[key] = round(eager["ms"] / side["ms"], 2)
                    failed += [] if side["agrees"] else [key]
                    print(describe(key, side, ratios.get(key, 1)), file=sys.stderr)
            except Exception as error:  # The other models may still work.
                traceback.print_exc()
                failed.append(f"{model} {mode} ({first_line(error)})")

    if left_out:
        print(f"There was no time for: {', '.join(left_out)}. Raise --minutes.", file=sys.stderr)
    verdict = f"These failed: {', '.join(failed)}" if failed else f"All {len(sides)} results agree."
    print(verdict, file=sys.stderr)
    if arguments.json:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        answer = {"ratios": ratios, "sides": sides, "failed": failed, "left_out": left_out}
        print(json.dumps(answer | {"device": name, "torch": torch.__version__}))
    return int(bool(failed or not sides))


def describe(key: str, side: dict, ratio: float) -> str:
    line = "{ms:.3g} ms ({least:.3g} to {most:.3g}) after {warm_up_seconds:.1f} s of warm-up, "
    line += "and {difference:.1g} from the CPU's results"
    return f"{'ok' if side['agrees'] else 'WRONG':6}{key}: ×{ratio}, {line.format(**side)}"


if __name__ == "__main__":
    sys.exit(main())
