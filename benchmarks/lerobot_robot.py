"""Checks with LeRobot itself. Run it with the Python of an environment that has both packages.

PYTHON -m benchmarks.lerobot_robot drive FOLDER    # Train on a subclass of LeRobot's `Robot`.
PYTHON -m benchmarks.lerobot_robot open DATASET    # Read every frame of a recording.
"""

import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.robots import Robot, RobotConfig
from lerobot.robots.utils import ensure_safe_goal_position

JOINTS = ["shoulder_pan.pos", "elbow_flex.pos", "gripper.pos"]  # in the dataset's order
START = dict(zip(JOINTS, [10.0, 50.0, 90.0], strict=True))
PICTURE = (48, 64, 3)


@dataclass
class SimulatedConfig(RobotConfig):
    max_relative_target: float = 0.8


class Simulated(Robot):
    """Its joints are in another order than the dataset's, and each keeps to a range of its own."""

    config_class, name = SimulatedConfig, "simulated"
    action_features = dict.fromkeys(reversed(JOINTS), float)
    observation_features = action_features | {"front": PICTURE}
    is_connected, is_calibrated = False, True

    def __init__(self, config):
        super().__init__(config)
        self.config, self.position = config, dict(START)

    def connect(self, calibrate=True):
        self.is_connected = True

    def disconnect(self):
        self.is_connected = False

    def calibrate(self):
        pass

    def configure(self):
        pass

    def get_observation(self):
        return self.position | {"front": np.full(PICTURE, self.position[JOINTS[0]] * 5, np.uint8)}

    def send_action(self, action):
        assert self.is_connected
        pairs = {joint: (action[joint], self.position[joint]) for joint in JOINTS}
        self.position = ensure_safe_goal_position(pairs, self.config.max_relative_target)
        return self.position


def make():
    return Simulated(SimulatedConfig(calibration_dir=Path(tempfile.gettempdir())))


def demonstrate(root: Path) -> None:
    """With LeRobot's own writer."""
    numbers = {"dtype": "float32", "shape": (3,), "names": JOINTS}
    camera = {"dtype": "video", "shape": PICTURE, "names": ["height", "width", "channels"]}
    features = {"action": numbers, "observation.state": numbers, "observation.images.front": camera}
    dataset = LeRobotDataset.create("local/shown", 30, features, root)
    for _ in range(2):
        for step in range(20):
            state = np.float32(list(START.values())) + step
            frame = {"observation.images.front": np.full(PICTURE, state[0] * 5, np.uint8)}
            dataset.add_frame(
                frame | {"observation.state": state, "action": state + 1, "task": "go"}
            )
        dataset.save_episode()
    dataset.finalize()


def read(root: Path) -> list[dict]:
    dataset = LeRobotDataset("local/recording", root=root, video_backend="pyav")
    frames = [dataset[index] for index in range(len(dataset))]
    print(f"LeRobot reads {dataset.num_episodes} episodes and {len(frames)} frames from {root}.")
    return frames


def drive(folder: Path) -> None:
    demonstrate(shown := folder / "shown")
    robot = ["env.id=lerobot:benchmarks.lerobot_robot:make", "env.max_episode_steps=15"]
    training = [f"storage={folder}", f"dataset.path={shown}", "runtime=local", "tracking.uri=off"]
    agent = ["dataset.reward=success", "offline_steps=50", "steps=45", "name=agent"]
    for words in (
        ["run", "imitation", *training, "name=mimic", "model.backbone=cnn", "steps=30"],
        ["deploy", f"{folder}/mimic", *robot, "--episodes=2", f"env.record={folder}/deployed"],
        ["run", "fowm-robot", *training, *robot, *agent],
    ):
        command = [sys.executable, "-m", "rlplatform", *words]
        subprocess.run(command, check=True, stdin=subprocess.DEVNULL)
    for root in (folder / "deployed", folder / "agent/recording"):
        frames = read(root)
        states, actions = (
            np.array([x[key] for x in frames]) for key in ("observation.state", "action")
        )
        offsets = actions - list(START.values())
        assert offsets.min() > -0.01 and offsets.max() < 20.01, "The joints are mixed up."
        assert np.abs(actions - states).max() < 0.801, "It is not what the robot sent."
    print("Each joint kept to its range, and the recordings hold what the robot really sent.")


if __name__ == "__main__":
    {"drive": drive, "open": read}[sys.argv[1]](Path(sys.argv[2]).absolute())
