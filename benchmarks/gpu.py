"""TD-MPC's plan and update on a GPU, eager and tuned: `python benchmarks/gpu.py [--json]`.

It needs only torch, einops and numpy. The modes take turns, on synthetic inputs and random weights.
A ratio is the eager median time over the mode's. Times include copying each batch from the host.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))  # The project need not be installed.

from rlplatform.algorithms.tdmpc.fowm_agent import FOWMAgent
from rlplatform.algorithms.tdmpc.policy import PlanningPolicy
from rlplatform.algorithms.tdmpc.tdmpc2_agent import TDMPC2Agent
from rlplatform.core.spaces import Input, Spaces
from rlplatform.nn.graphs import WARM_UP_CALLS
from rlplatform.nn.transfer import Upload
from rlplatform.rl.agent import Batch

# Reading a preset takes pydantic and YAML, so these repeat them. A test keeps the two equal.
FOWM = {
    **{"variant": "fowm", "horizon": 5, "discount": 0.9, "absorbing": False, "batch_size": 256},
    **{"lr": 3e-4, "grad_clip": 10, "ema_rate": 0.01, "ema_every": 2, "policy_std": 0.05},
    **{"shift": True, "model.latent": 50, "model.hidden": 512, "model.encoder_hidden": 256},
    **{"model.encoder_layers": 2, "model.q_count": 5, "model.layer_norm": True, "model.frames": 1},
    **{"model.termination": False, "planner.enabled": True, "planner.horizon": None},
    **{"planner.iterations": 6, "planner.samples": 512, "planner.policy_samples": 51},
    **{"planner.elites": 50, "planner.temperature": 0.5, "planner.momentum": 0.1},
    **{"planner.min_std": 0.05, "planner.uncertainty": 1, "planner.int8": False},
    **{"loss.consistency": 20, "loss.reward": 0.5, "loss.value": 0.1, "loss.rho": 0.5},
    **{"loss.expectile": 0.9, "loss.entropy": 1e-4, "loss.advantage_scale": 3},
}
TDMPC2 = FOWM | {
    **{"variant": "tdmpc2", "horizon": 3, "discount": 0.99, "grad_clip": 20, "ema_every": 1},
    **{"model.latent": 512, "model.frames": 3, "loss.reward": 0.1, "planner.samples": 488},
    **{"planner.policy_samples": 24, "planner.elites": 64, "planner.momentum": 0},
    "planner.uncertainty": 0,
}
PRESETS = {"fowm-paper": FOWM, "tdmpc2": TDMPC2}
TINY = {"model.hidden": 64, "model.latent": 8, "batch_size": 2, "planner.iterations": 1}
# The state's and the action's widths, and a camera: xArm, and DMControl's walker.
TASKS = {"fowm-paper": (4, 4, (3, 84, 84)), "tdmpc2": (24, 6, None)}
MODES = {
    "eager": (False, "fp32"),
    "bf16": (False, "bf16"),
    "compiled": (True, "fp32"),
    "compiled_tf32": (True, "tf32"),
    "compiled_bf16": (True, "bf16"),
}


def as_config(settings: dict) -> SimpleNamespace:
    config = SimpleNamespace(steps_per_decision=1, largest_image_side=None)
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        owner = vars(config).setdefault(section, SimpleNamespace()) if section else config
        setattr(owner, name, value)
    return config


def works(preset: str, settings: dict, device: torch.device, calls: int) -> dict[str, Callable]:
    """Each does its work `calls` times as a run does, and returns a number from the last."""
    config, (S, A, image) = as_config(settings), TASKS[preset]
    inputs = [Input(("state",), "state", (S,), "float32")]
    inputs += [Input(("image",), "image", image, "uint8", "c h w", 0, 255)] if image else []
    torch.manual_seed(0)
    kind = {"fowm": FOWMAgent, "tdmpc2": TDMPC2Agent}[config.variant]
    spaces = Spaces(tuple(inputs), (A,), "float32", (-1,) * A, (1,) * A)
    policy = PlanningPolicy(config, spaces, kind.make_model)
    for parameter in policy.parameters():  # so that no head is all zeros
        parameter.data += 0.01 * torch.randn_like(parameter)
    policy.to(device)
    agent = kind(config, policy)

    H, B, random = config.horizon, config.batch_size, np.random.default_rng(0)
    seen = {"state": random.random((1, H + 1, B, S), "f")}
    if image:
        seen["image0"] = random.integers(256, size=(1, H + 1, B, *image), dtype=np.uint8)
    yes = np.ones((1, H, B), bool)
    arrays = seen, random.random((1, H, B, A), "f"), random.random((1, H, B), "f"), ~yes, yes
    arrays += (np.ones((1, B), "f"),)
    observation = {key: torch.tensor(x[0, 0, :1]) for key, x in seen.items()}

    def plan() -> float:
        state, generator = torch.zeros(1, policy.state_size, device=device), torch.Generator()
        for _ in range(calls):
            noise = torch.randn(1, policy.noise_size, generator=generator).to(device)
            there = {key: x.to(device) for key, x in observation.items()}
            action, state, _ = policy.decide(there, state, noise, explore=False)
            first = action[0, 0].item()  # An environment waits for each action.
        return first

    def update() -> float:
        batches = (Batch(*Upload(arrays, device).batch(0)) for _ in range(calls))
        started = [agent.update(batch, 0, seed) for seed, batch in enumerate(batches)]
        return [each.read_metrics() for each in started][-1]["loss"]

    return {"plan": plan, "update": update}


def timed(work: Callable) -> tuple[float, float]:
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--presets", nargs="+", choices=PRESETS, default=list(PRESETS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["compiled", "compiled_bf16"])
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    device, calls = arguments.device, WARM_UP_CALLS + 1 if arguments.tiny else 16
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("Torch sees no CUDA device. Use --device cpu --tiny to see that the script runs.")

    ratios, sides = {}, {}
    for preset in arguments.presets:
        settings = PRESETS[preset] | (TINY if arguments.tiny else {})
        made = {}
        for mode in dict.fromkeys(["eager", *arguments.modes]):
            chosen = dict(zip(("compile", "precision"), MODES[mode], strict=True))
            made[mode] = works(preset, settings | chosen, device, calls)
        for name in ("plan", "update"):
            first = {mode: timed(each[name]) for mode, each in made.items()}
            times = {mode: [] for mode in made}
            for _ in range(1 if arguments.tiny else 7):
                for mode, each in made.items():
                    times[mode].append(1e3 * timed(each[name])[1] / calls)
            for mode, ms in times.items():
                side = sides[key := f"{preset} {name} {mode}"] = {"ms": statistics.median(ms)}
                side |= {"least": min(ms), "most": max(ms), "warm_up_seconds": first[mode][1]}
                side["result"] = first[mode][0]  # Modes in float32 should agree on it.
                if mode != "eager":
                    ratios[key] = round(statistics.median(times["eager"]) / side["ms"], 2)
                line = "{ms:.3g} ms ({least:.3g} to {most:.3g}), result {result:.4g}, "
                line += "after {warm_up_seconds:.1f} s of warm-up and compiling"
                print(f"{key}: ×{ratios.get(key, 1)}, {line.format(**side)}", file=sys.stderr)
    if arguments.json:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        print(json.dumps({"ratios": ratios, "sides": sides, "device": name}))


if __name__ == "__main__":
    main()
