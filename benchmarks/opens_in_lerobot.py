"""Whether LeRobot reads a recording as it was made: `python -m benchmarks.opens_in_lerobot PYTHON`.

PYTHON is the interpreter of another environment, which has `lerobot`. What it reads is compared
with a replay of the recorded actions in the simulator.
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.learning import command
from rlplatform.config.text import parse_override
from rlplatform.core.seeding import derive_seed
from rlplatform.envs.factory import EnvFactory
from rlplatform.experiment.request import resolve

READ = """
import sys, lerobot, numpy
from lerobot.datasets.lerobot_dataset import LeRobotDataset
dataset = LeRobotDataset("local/recording", root=sys.argv[1], video_backend="pyav")
frames = [dataset[index] for index in range(len(dataset))]
numpy.savez(sys.argv[2], **{key: numpy.array([each[key] for each in frames]) for key in frames[0]})
print("lerobot", lerobot.__version__, "reads", dataset.num_episodes, "of", frames[0]["task"])
"""
CASES = {  # the settings, and the key of the state
    "agent_pos": ["env.id=gym_pusht/PushT-v0", "env.kwargs.obs_type=pixels_agent_pos"],
    "state": ["env.id=Pendulum-v1", "env.camera=[33,45]", "env.max_episode_steps=20"],
}


def read_in_lerobot(python: str, root: str, scratch: str) -> dict[str, np.ndarray]:
    """Every frame of a dataset, as LeRobot gives it to a policy."""
    arrays = f"{scratch}/read.npz"
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(Path(scratch, "hub"))}
    subprocess.run([python, "-W", "ignore", "-c", READ, root, arrays], env=offline, check=True)
    return dict(np.load(arrays))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    python = parser.parse_args().python
    for state, settings in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            root = f"{scratch}/set"
            made = command("data", "record", "random", root, "--episodes", "3", *settings)
            read = read_in_lerobot(python, root, scratch)
        env = EnvFactory.resolve(
            resolve("tdmpc", dict(map(parse_override, settings))).config.env
        ).make()
        assert len(read["action"]) == made["frames"]
        for row, action in enumerate(read["action"]):
            if read["frame_index"][row] == 0:
                seen, _ = env.reset(
                    seed=derive_seed(0, "recording", int(read["episode_index"][row]))
                )
            picture = (255 * read["observation.images.pixels"][row]).round().transpose(1, 2, 0)
            assert np.array_equal(picture, seen["pixels"])
            assert np.array_equal(read["observation.state"][row], np.float32(seen[state]))
            seen, reward, *_ = env.step(action.reshape(-1))
            assert read["next.reward"][row] == np.float32(reward)
        print(f"all {made['frames']} pictures, states and rewards equal the replay's")


if __name__ == "__main__":
    main()
