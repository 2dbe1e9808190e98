"""A simulated arm with three joints and two cameras, which has to touch a ball. It is synthetic.

rlplatform data record examples.arm:scripted data/demos env.id=examples.arm:Arm-v0
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

JOINTS = ["shoulder", "elbow", "wrist"]
LINKS = np.array([0.45, 0.35, 0.2])  # metres
RANGE = 2.0  # radians, to either side
HOME = np.array([0.2, 0.6, 0.6])
SERVO = 0.6  # the share of the way to its command that a joint covers in one step
NEAR = 0.08  # metres. A fingertip within this distance touches the ball.
SPEED = 0.06  # radians: the most that the script asks of a joint in one step


class Arm(gym.Env):
    """An action is the joints' angles. Like a real task, it goes on after it has succeeded."""

    metadata = {"render_modes": [], "render_fps": 30, "joints": JOINTS}  # noqa: RUF012

    def __init__(self, height=48, width=64):
        self.picture = spaces.Box(0, 255, (height, width, 3), np.uint8)
        self.action_space = spaces.Box(-RANGE, RANGE, (3,))
        self.observation_space = spaces.Dict(
            angles=spaces.Box(-RANGE, RANGE, (3,)),
            ball=spaces.Box(-1, 1, (2,)),  # where a tracker sees it
            top=self.picture,
            wrist=self.picture,
        )
        shade = np.linspace(90, 130, width)[:, None]
        self.table = np.broadcast_to(shade, self.picture.shape).astype(np.uint8, order="C")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.angles = HOME.copy()
        distance, direction = self.np_random.uniform([0.55, -0.5], [0.9, 1.8])
        self.ball = distance * np.array([np.cos(direction), np.sin(direction)])
        return self.observe(), {}

    def step(self, action):
        self.angles += SERVO * (np.clip(action, -RANGE, RANGE) - self.angles)
        touches = bool(np.linalg.norm(joints_of(self.angles)[-1] - self.ball) < NEAR)
        return self.observe(), float(touches), False, False, {"is_success": touches}

    def observe(self):
        numbers = {"angles": self.angles.astype(np.float32), "ball": self.ball.astype(np.float32)}
        tip = joints_of(self.angles)[-1]
        return numbers | {"top": self.draw([0.5, 0.2], 1.6), "wrist": self.draw(tip, 0.5)}

    def draw(self, centre, metres):
        """The view from above `centre`, `metres` high. The ball is red, and the arm is blue."""
        picture = self.table.copy()
        scale, middle = len(picture) / metres, np.array(picture.shape[1::-1]) / 2
        squares = [(self.ball, 0.05, (255, 0, 0))]
        squares += [(joint, 0.03, (0, 0, 255)) for joint in joints_of(self.angles)]
        for place, half, colour in squares:
            corners = middle + scale * (place - centre + [[-half], [half]])
            (left, top), (right, bottom) = corners.round().clip(0).astype(int)
            picture[top:bottom, left:right] = colour
        return picture


def joints_of(angles):
    """Where the elbow, the wrist and the fingertip are."""
    directions = np.cumsum(angles)
    return np.cumsum(LINKS[:, None] * np.stack([np.cos(directions), np.sin(directions)], 1), 0)


def scripted(observation):
    """Stands in for a person. It moves the fingertip straight towards the ball."""
    angles = observation["angles"]
    joints = joints_of(angles)
    levers = joints[-1] - np.vstack([[0, 0], joints[:-1]])
    jacobian = np.stack([-levers[:, 1], levers[:, 0]])
    change = np.linalg.pinv(jacobian) @ (observation["ball"] - joints[-1])
    return angles + change / max(2, np.abs(change).max() / SPEED)


class Operator(gym.Wrapper):
    """Stands in for a person who watches, and takes over for a while when the arm goes astray.

    A real one would ask a leader arm or a gamepad whether it is in use, and for its action.
    """

    def reset(self, **arguments):
        self.seen, info = self.env.reset(**arguments)
        self.nearest, self.astray, self.correcting = np.inf, 0, 0
        return self.seen, info

    def step(self, action):
        distance = np.linalg.norm(joints_of(self.seen["angles"])[-1] - self.seen["ball"])
        self.astray = 0 if distance < max(self.nearest - 0.005, NEAR) else self.astray + 1
        self.nearest = min(self.nearest, distance)
        self.correcting = 10 if self.astray > 3 else max(0, self.correcting - 1)
        human = scripted(self.seen)
        self.seen, *outcome, info = self.env.step(human if self.correcting else action)
        info |= {"is_intervention": self.correcting > 0, "teleop_action": human}
        return self.seen, *outcome, info


gym.register("Arm-v0", entry_point=Arm, max_episode_steps=60)
