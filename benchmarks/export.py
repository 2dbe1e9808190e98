"""How the exported demo does on its own: `python -m benchmarks.export [RUN]`.

Trains the demo unless it is given a run, and exports it. A process that cannot import rlplatform
then plays fresh episodes of Pendulum-v1 with each file.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

FIRST_SEED = 1_000_000
BLOCKED = ("rlplatform", "ray", "mlflow", "einops")


def play(name: str, decide: Callable, about: dict, episodes: int) -> None:
    import gymnasium as gym
    import numpy as np
    import torch

    env, returns, times = gym.make("Pendulum-v1"), [], []
    for seed in range(FIRST_SEED, FIRST_SEED + episodes):
        torch.manual_seed(seed)
        observation, _ = env.reset(seed=seed)
        state, total = np.zeros(about["state_shape"], np.float32), 0.0
        for step in range(env.spec.max_episode_steps):
            if step % about["action_repeat"] == 0:
                began = time.perf_counter()
                action, state = decide(observation.reshape(1, -1), state)
                times.append(time.perf_counter() - began)
            observation, reward, *_ = env.step(action[0])
            total += reward
        returns.append(total)
    error = statistics.stdev(returns) / episodes**0.5
    print(
        f"{name}: return {statistics.fmean(returns):.1f} ± {error:.1f} over {episodes} episodes, "
        f"{1000 * statistics.median(times):.2f} ms a decision"
    )


def score(folder: Path, episodes: int) -> None:
    sys.modules.update(dict.fromkeys(BLOCKED))  # Importing any of them now raises.
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "AOTI_RUNTIME_CHECK_INPUTS": "1"}
    import onnxruntime
    import torch

    torch.set_num_threads(1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    about = json.loads((folder / "model.json").read_text())
    module = torch.export.load(folder / "model.pt2").module()
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)

    def with_torch(module, observation, state):
        return [x.numpy() for x in module(torch.from_numpy(observation), torch.from_numpy(state))]

    def with_onnx(observation, state):
        noise = torch.randn(about["onnx"]["noise_shape"]).numpy()
        return session.run(None, {"observation": observation, "state": state, "noise": noise})

    play("model.pt2", partial(with_torch, module), about, episodes)
    package = torch._inductor.aoti_load_package(folder / "compiled.pt2")
    play("compiled.pt2", partial(with_torch, package), about, episodes)
    play("model.onnx", with_onnx, about, episodes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", help="a run on Pendulum-v1; by default, a new demo")
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--score", type=Path, help="only score this folder of exported files")
    arguments = parser.parse_args()
    if arguments.score:
        return score(arguments.score, arguments.episodes)

    command = [sys.executable, "-m", "rlplatform"]
    with tempfile.TemporaryDirectory() as folder:
        if not arguments.run:
            settings = ["runtime=local", "tracking.uri=off", "name=demo", f"storage={folder}"]
            subprocess.run([*command, "run", "tdmpc-pendulum", *settings], check=True)
        run, out, began = arguments.run or f"{folder}/demo", f"{folder}/export", time.monotonic()
        subprocess.run([*command, "export", run, "--onnx", "--compiled", "--out", out], check=True)
        sizes = (f"{path.name} {path.stat().st_size / 1e3:.0f} kB" for path in Path(out).iterdir())
        print(f"export: {time.monotonic() - began:.0f} s; {', '.join(sorted(sizes))}", flush=True)
        alone = [sys.executable, "-I", __file__, f"--score={out}"]
        subprocess.run([*alone, f"--episodes={arguments.episodes}"], check=True)


if __name__ == "__main__":
    main()
