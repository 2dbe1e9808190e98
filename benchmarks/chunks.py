"""How long an exported imitation policy takes for a chunk: `python -m benchmarks.chunks FOLDER`.

FOLDER is what `rlplatform export` wrote. Pictures are random, and everything runs on one thread.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import torch

CALLS = 20


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    about = json.loads((folder / "model.json").read_text())
    program = torch.export.load(folder / "model.pt2")
    (example, state), _ = program.example_inputs
    observation = {key: (255 * torch.rand(x[:1].shape)).to(x.dtype) for key, x in example.items()}
    policy, state, seconds = program.module(), torch.zeros_like(state[:1]), []
    for _ in range(CALLS * about["execute"]):
        began = time.process_time()
        _, state = policy(observation, state)
        seconds.append(time.process_time() - began)
    chunk, other = (statistics.median(seconds[first :: about["execute"]]) for first in (0, 1))
    lasts = about["execute"] / about["dataset_fps"]
    print(
        f"A chunk takes {1e3 * chunk:.0f} ms, and its {about['execute']} actions last "
        f"{1e3 * lasts:.0f} ms, which is a ratio of {chunk / lasts:.2f}. Each other call takes "
        f"{1e3 * other:.1f} ms."
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
