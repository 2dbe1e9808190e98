"""Stand-ins for a robot, and settings that drive them for a moment."""

import json
import os
import signal
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict

from rlplatform.data.formats.lerobot_appending import SavedEpisodes
from rlplatform.envs.config import EnvConfig
from rlplatform.envs.factory import EnvFactory
from rlplatform.rl.realtime.loop import ControlLoop, open_robot
from rlplatform.rl.recording import Recording
from rlplatform.runs import checkpoint_manager
from rlplatform.storage.store import Store
from tests.helpers import LIGHT

HERE = "tests.robot.samples"
SERVO = {"id": f"{HERE}:Servo", "max_episode_steps": 10, "fps": 200, "position": "angles"}
LIVE = LIGHT | {"env": SERVO | {"realtime": True, "max_action_change": 0.1}}
LIVE["env"]["allow_untrained"] = True
LIVE |= {"steps": 40, "warmup_steps": 0, "log_every": 10, "replay": {"capacity": 10_000}}


class Servo(gym.Env):
    """Two joints that follow their commands halfway. It notes what happens to it in `robot.log`.

    `count` has the number of its episode among all that were begun there, and of the step. A person
    acts in the `corrected` steps of each episode. Step `fails_at` sends `signal` to its process
    group, or raises. Those two come from `faults.json`, as a resumed run cannot change its kwargs.
    """

    metadata = {"render_modes": [], "joints": ["pan", "tilt"]}  # noqa: RUF012
    action_space = Box(-2, 2, (2,))

    def __init__(self, camera=None, corrected=()):
        faults = Path("faults.json")
        fails_at, signal = json.loads(faults.read_text()) if faults.exists() else (None, None)
        spaces = {"angles": Box(-2, 2, (2,)), "count": Box(0, np.inf, (2,))}
        self.camera, self.corrected, self.fails_at = camera, corrected, fails_at
        pictures = {"top": Box(0, 255, (*camera, 3), np.uint8)} if camera else {}
        self.observation_space, self.signal, self.steps = Dict(spaces | pictures), signal, 0
        self.log = Path("robot.log").open("a", buffering=1)  # noqa: SIM115
        self.log.write(f"built {os.getpid()}\n")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.angles, self.time = self.np_random.uniform(-1.5, 1.5, 2), 0
        self.episode = events().count("reset")
        self.log.write("reset\n")
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        if self.steps == self.fails_at:
            if not self.signal:
                raise ConnectionError("the bus is down")
            os.killpg(0, signal.Signals(self.signal))
        info = {"is_intervention": self.time in self.corrected, "teleop_action": [1.0, -1.0]}
        action = info["teleop_action"] if info["is_intervention"] else action
        self.angles, self.time = (self.angles + action) / 2, self.time + 1
        self.log.write("step\n")
        return self.observe(), -abs(self.angles).sum(), False, False, info

    def observe(self):
        seen = {"angles": self.angles, "count": [self.episode, self.time]}
        seen = {key: np.array(x, np.float32) for key, x in seen.items()}
        if self.camera:
            seen["top"] = np.full((*self.camera, 3), 20 * self.time % 256, np.uint8)
        return seen

    def close(self):
        self.log.write("closed\n")
        self.log.close()


class Follower:
    """Shaped like LeRobot's `Robot`. Its own safety limit keeps `lift` below 30."""

    def __init__(self, order=("lift", "pan"), unit=".pos"):
        self.action_features = {name + unit: float for name in order}
        self.observation_features = self.action_features | {"front": (16, 16, 3)}
        self.at, self.sent = {"pan" + unit: 1.0, "lift" + unit: 20.0}, []
        self.is_connected = False
        Follower.latest = self

    def connect(self):
        self.is_connected = True

    def disconnect(self):
        self.is_connected = False

    def get_observation(self):
        return self.at | {"front": np.full((16, 16, 3), 99, np.uint8)}

    def send_action(self, action):
        assert self.is_connected
        self.at = action | {"lift.pos": min(action["lift.pos"], 30)}
        self.sent.append(self.at)
        return self.at


class Scripted:
    """A planner whose plans come from `plan(observation)`."""

    frames, replan_every, remedy = 1, 1, "Hurry."

    def __init__(self, plan):
        self.function = plan

    def begin(self, seed):
        pass

    def plan(self, seen, skipped):
        return np.array(self.function(seen[-1]), np.float32)


@contextmanager
def looping(planner, limit=0.1, classifier=None, **settings):
    """A control loop in this process, which records into `recording`."""
    config = EnvConfig(**SERVO | {"realtime": True, "fps": 50} | settings)
    with ExitStack() as stack:
        robot, info = open_robot(EnvFactory.resolve(config), stack)
        recording = Recording.of(Path("recording").absolute(), config, info, "deploy", {})
        loop = ControlLoop(robot, config, info, planner, [limit], classifier)
        with closing(loop), loop.playing(recording.continued()):
            yield loop


def fail_at(step, signal=None):
    Path("faults.json").write_text(json.dumps([step, signal]))


def events():
    return Path("robot.log").read_text().splitlines()


def saved(folder="recording"):
    episodes = SavedEpisodes(Path(folder))
    return [episodes.columns(index) for index in range(len(episodes))]


def replay_of(run):
    last = checkpoint_manager.last(Store.open(run))
    shards = [last.read_shard(key) for _, _, key in last.read("replay")["shards"]]
    return {key: np.concatenate([each[key] for each in shards]) for key in shards[0]}
