"""rlplatform beside its peers: `python benchmarks/speed.py [--json]`.

The peers are installed once, into the cache. Each side of a row has a process and one thread, and
the two take turns. A ratio is the peer's median CPU time over ours.

The row of walker-walk takes over an hour, so it runs only with `--only walker`. With
`--stop-sac-at`, it is shorter, and its ratio is a lower bound unless SAC arrives in time.

The rows of TD-MPC2's own code need `--tdmpc2`, a clone of github.com/nicklashansen/tdmpc2.

The rows of imitation also need `--dataset`, a LeRobot v3.0 dataset with videos, and `--lerobot`,
the Python of an environment with `lerobot[training,diffusion]==0.6.0`.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import torch

from rlplatform.core import machine
from rlplatform.storage.cache import cache_root, digest

PEERS = {
    "sb3": "stable-baselines3==2.9.2",
    "lerobot": "lerobot==0.3.3 draccus==0.10.0 huggingface-hub==0.35.3 mergedeep toml termcolor "
    "pyyaml-include==1.4.1 typing-inspect mypy-extensions",
    "torchrl": "torchrl==0.15.0 tensordict==0.15.7 pyvers hoptorch orjson hydra-core==1.3.2 "
    "omegaconf==2.3.0 antlr4-python3-runtime==4.9.3",
    "tdmpc2": "tensordict==0.8.3 orjson",  # what the authors' code needs, which is not a package
}
# For each group that takes turns: the peer, its case, the turns, and our case for each row.
GROUPS = [
    ("lerobot", "plan", 7, {"plan_vs_lerobot": "plan", "plan_int8_vs_lerobot": "plan:int8"}),
    ("lerobot", "plan_16", 3, {"plan_16_envs_vs_lerobot": "plan_16"}),
    ("lerobot", "update", 5, {"update_vs_lerobot": "update"}),
    ("torchrl", "plan2", 7, {"plan_vs_torchrl": "plan2"}),
    ("tdmpc2", "plan_small", 15, {"act_vs_tdmpc2": "policy_small"}),
    (
        "tdmpc2",
        "plan2",
        7,
        {
            "plan_vs_tdmpc2": "plan2",
            "plan_int8_vs_tdmpc2": "plan2:int8",
            "plan_bf16_vs_tdmpc2": "plan2:bf16",
            "act_5m_vs_tdmpc2": "policy",
        },
    ),
    (
        "tdmpc2",
        "update2",
        7,
        {"update_vs_tdmpc2": "update2", "update_bf16_vs_tdmpc2": "update2:bf16"},
    ),
    ("sb3", "solve", 3, {"solve_vs_sb3": "solve"}),
    ("sb3", "walker", 3, {"walker_vs_sb3": "walker"}),
    ("lerobot", "act", 5, {"act_step_vs_lerobot": "act"}),
    ("lerobot", "diffusion", 3, {"diffusion_policy_step_vs_lerobot": "diffusion"}),
]
IMITATION, RACES = {"act", "diffusion"}, {"solve", "walker"}
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def installed(peer: str) -> Path:
    folder = cache_root() / "peers" / f"{peer}-{digest([PEERS[peer], sys.version])[:8]}"
    if not (folder / "installed").exists():
        print(f"Installing {peer} into {folder}.", file=sys.stderr)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
        subprocess.run([*pip, "--target", folder, *PEERS[peer].split()], check=True, stdout=2)
        (folder / "installed").touch()
    return folder


class Contestant:
    def __init__(self, stack: ExitStack, who: str, case: str, options: argparse.Namespace) -> None:
        python, script, paths = sys.executable, ["contestants.py", who, case], []
        if case in IMITATION:
            python = options.lerobot if who == "lerobot" else python
            script = ["imitators.py", who, case, options.dataset, str(options.batch)]
        elif case in RACES:
            script = ["races.py", who, case]
        if who in PEERS and case not in IMITATION:
            paths += [installed(who), Path(__file__).parents[1]]
        environment = os.environ | ONE_THREAD | {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "true"}
        environment["TDMPC2"] = options.tdmpc2 or ""
        paths += filter(None, [os.environ.get("PYTHONPATH")])
        environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
        command = [python, "-P", Path(__file__).with_name(script[0]), *script[1:]]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = stack.enter_context(subprocess.Popen(command, env=environment, **pipes))
        self.name, self.times = f"{who} {case}", []
        self.about = self._answer()

    def take_turn(self, most_seconds: float = math.inf) -> None:
        print(most_seconds, file=self.process.stdin, flush=True)
        self.times.append(self._answer())

    def summary(self) -> dict:
        spread = {"least": min(self.times), "most": max(self.times), "each": self.times}
        return {"median": statistics.median_low(self.times), **spread, **self.about}

    def _answer(self):
        return json.loads(self.process.stdout.readline() or sys.exit(f"{self.name} has failed."))


def race_to_a_bound(theirs: Contestant, ours: Contestant, turns: int, ratio: float) -> None:
    """The peer gives up at `ratio` times our median. Once most of its turns have, the rest cannot
    bring its median below that."""
    for _ in range(turns):
        ours.take_turn()
    limit = ratio * statistics.median(ours.times)
    while len(theirs.times) < turns and sum(x > limit for x in theirs.times) <= turns // 2:
        theirs.take_turn(limit)


def matmul_peak() -> float:
    """In GFLOP/s: the best of several large products, by MKL or oneDNN, on one thread."""
    torch.set_num_threads(1)
    x, times = torch.rand(1536, 1536), []
    for matrix in [x, *[x.to_mkldnn()] * torch.backends.mkldnn.is_available()] * 8:
        began = time.process_time()
        torch.nn.functional.linear(matrix, matrix)
        times.append(time.process_time() - began)
    return 2 * len(x) ** 3 / min(times) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", nargs="+", metavar="CASE", choices=[group[1] for group in GROUPS])
    parser.add_argument("--install", action="store_true", help="install the peers, and stop")
    parser.add_argument("--tdmpc2", metavar="CHECKOUT", help="for the rows of TD-MPC2's own code")
    parser.add_argument(
        "--stop-sac-at", type=float, metavar="RATIO", help="on walker-walk, for a lower bound"
    )
    parser.add_argument("--dataset", metavar="FOLDER", help="for the rows of imitation")
    parser.add_argument("--lerobot", metavar="PYTHON", help="for the rows of imitation")
    parser.add_argument("--batch", type=int, default=8, help="for the rows of imitation")
    arguments = parser.parse_args()
    if arguments.install:
        for peer in PEERS:
            installed(peer)
        return
    cases = set(arguments.only or [group[1] for group in GROUPS if group[1] != "walker"])
    if not (arguments.dataset and arguments.lerobot):
        if arguments.only and cases & IMITATION:
            parser.error("act and diffusion need --dataset and --lerobot")
        cases -= IMITATION
    ratios, sides = {}, {}
    for peer, case, turns, rows in GROUPS:
        if case not in cases or (peer == "tdmpc2" and not arguments.tdmpc2):
            continue
        with ExitStack() as stack:
            theirs = Contestant(stack, peer, case, arguments)
            ours = {row: Contestant(stack, "ours", each, arguments) for row, each in rows.items()}
            if case == "walker" and arguments.stop_sac_at:
                race_to_a_bound(theirs, *ours.values(), turns, arguments.stop_sac_at)
            else:
                for _ in range(turns):
                    for each in (theirs, *ours.values()):
                        each.take_turn()
        sides[theirs.name] = theirs.summary()
        for row, each in ours.items():
            sides[row] = each.summary()
            ratios[row] = round(sides[theirs.name]["median"] / sides[row]["median"], 2)
            print(f"{row}: {ratios[row]}", file=sys.stderr if arguments.json else sys.stdout)
    answer = {"ratios": ratios, "seconds": sides, "matmul_peak_gflops": round(matmul_peak(), 1)}
    answer["processor"] = machine.processor()
    if arguments.json:
        print(json.dumps(answer))
        return
    for name, side in sides.items():
        first = {
            mode: round(x["first_call_seconds"], 1) for mode, x in side.get("tried", {}).items()
        }
        print("{}, {mode}: {median:.3g} s ({least:.3g} to {most:.3g})".format(name, **side), end="")
        if "caching_seconds" in side:
            print(f", after {side['caching_seconds']:.1f} s to fill the cache", end="")
        print(f"; first calls, with any compiling: {first}" if first else "")
    print(f"{answer['processor']}: a core's products reach {answer['matmul_peak_gflops']} GFLOP/s.")


if __name__ == "__main__":
    main()
