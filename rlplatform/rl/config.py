"""The settings that every off-policy agent has."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, Self

from pydantic import BeforeValidator, TypeAdapter, ValidationError, model_validator

from rlplatform.config.base import Config, Section, setting
from rlplatform.data.config import DatasetConfig, join_keys
from rlplatform.envs.config import EnvConfig
from rlplatform.rl.replay_config import ReplayConfig

if TYPE_CHECKING:
    from rlplatform.core.spaces import Spaces


ASSUMED_DECISIONS = 1000  # in an episode, for `auto` settings where there is no time limit
SHORTEST_WARMUP = 1000  # decisions, with warmup_steps=auto


def _warmup_steps(value: object) -> object:
    with suppress(ValidationError):
        if value == "auto" or (value := TypeAdapter(int).validate_python(value)) >= 0:
            return value
    raise ValueError("use a whole number from 0 up, or auto")


def _round_length(value: object) -> object:
    if value in ("auto", "episode"):
        return value
    with suppress(ValidationError):  # As for any other count, "16" and 1e3 are whole numbers.
        if 1 <= (number := TypeAdapter(int).validate_python(value)) <= 100_000:
            return number
    raise ValueError("use auto, episode, or a whole number from 1 to 100000")


RoundLength = Annotated[int | Literal["auto", "episode"], BeforeValidator(_round_length)]
WarmupSteps = Annotated[int | Literal["auto"], BeforeValidator(_warmup_steps)]


class ModelConfig(Section):
    image_size: int | None = setting(
        None, "Shrink images until their longer side has this many pixels.", ge=8
    )


class RewardModelConfig(Section):
    run: str | None = setting(
        None,
        "A classifier's run. Its verdict on the frames after each decision is then the only "
        "reward, in the dataset too. The run's folder may move, but its weights may not change.",
        resume="operational",
        path=True,
        min_length=1,
    )
    reward: float = setting(1.0, "The reward for a success. Otherwise it is 0.", gt=0)
    terminate: bool = setting(True, "A success ends the episode.")
    cameras: Annotated[dict[str, str], BeforeValidator(join_keys)] = setting(
        {}, "For a camera of the classifier: its key in the observation, if their names differ."
    )


class Reading(NamedTuple):
    """What an agent makes of a recorded frame."""

    spaces: "Spaces"
    shapes: dict[str, tuple[int, ...]]
    action_repeat: int
    classifier: RewardModelConfig | None


class OffPolicyConfig(Config):
    """Subclass it to add your agent's own settings."""

    env: EnvConfig = EnvConfig()
    dataset: DatasetConfig = DatasetConfig()
    classifier: RewardModelConfig = RewardModelConfig()
    offline_steps: int = setting(
        0,
        "Updates on the dataset, before `steps` begin. It can be raised until the run goes online.",
        resume="operational",
        ge=0,
    )
    envs_per_worker: int = setting(
        1,
        "Environments that each collector steps side by side, for each task. It is the size of a "
        "batched simulator.",
        resume="tunable",
        ge=1,
        le=16_384,
    )
    round_length: RoundLength = setting(
        "auto",
        "Decisions that each environment makes between two turns of the learner, or `episode` for "
        "whole episodes. `auto` is 16 for a batched simulator, for `env.tasks`, and for episodes "
        "of over 2,000 steps, and is `episode` otherwise.",
        resume="tunable",
    )
    asynchronous: bool = setting(
        False,
        "Collectors go on acting while the learner trains. The run can then not be repeated or "
        "resumed bit for bit.",
        resume="tunable",
    )
    max_weight_age: int = setting(
        2,
        "With `asynchronous`, the most rounds by which the learner may be ahead of the weights "
        "that an episode was played with.",
        resume="tunable",
        ge=1,
        le=1000,
    )
    collector_device: Literal["learner", "cpu"] = setting(
        "learner", "Whether collectors act on `device` or on the CPU.", resume="operational"
    )
    eval_episodes: int = setting(
        20,
        "Episodes in each evaluation. With 0 there is none, and the last checkpoint is the best.",
        resume="operational",
        ge=0,
        le=100_000,
    )
    eval_video: bool = setting(
        True, "Save a video of one episode of each evaluation.", resume="operational"
    )
    diagnostics: bool = setting(
        True,
        "At each evaluation, also measure how well the agent's model predicts, if it has one.",
        resume="operational",
    )
    horizon: int = setting(1, "Decisions H in a training window.", ge=1, le=100)
    reward_shift: float = setting(
        0.0, "A number added to each decision's reward, in the dataset and online alike."
    )
    warmup_steps: WarmupSteps = setting(
        0,
        "Steps to collect before the first online update. Their actions are random, unless the "
        "agent has been trained. The updates that they earn are then all made at once. `auto` "
        "is five episodes of each task, and at least 1,000 decisions.",
    )
    utd: float = setting(
        1.0, "The update-to-data ratio: updates for each decision.", resume="tunable", ge=0
    )
    batch_size: int = setting(256, "Windows in each batch.", resume="tunable", ge=1, le=65_536)
    learners: int = setting(
        1,
        "Processes that share each batch equally, and average their gradients. Their number "
        "changes the result only by rounding.",
        resume="operational",
        ge=1,
        le=1024,
    )
    model: ModelConfig = ModelConfig()
    replay: ReplayConfig = ReplayConfig()

    @model_validator(mode="after")
    def _something_to_learn_from(self) -> Self:
        if not (self.dataset.path or self.env._has_datasets):
            if self.offline_steps:
                raise ValueError(
                    f"dataset.path is not set, and offline_steps is {self.offline_steps}. Add "
                    "dataset.path=FOLDER, or train online alone with offline_steps=0"
                )
            if not self.env._is_set:
                raise ValueError("env.id is not set. Add env.id=NAME, such as Pendulum-v1")
        elif not (self.env._is_set or self.offline_steps):
            raise ValueError(
                "With no env.id and offline_steps=0 there is nothing to do. Set either, or start "
                "from the preset fowm"
            )
        if self.env.realtime and not self.env.record and "://" in self.storage:
            raise ValueError(
                "storage is a bucket, and a robot records to a disk. Add env.record=FOLDER"
            )
        if self.env.exclusive and self.workers * self.envs_per_worker > 1:
            raise ValueError(
                "env.exclusive allows one instance. Set workers=1 and envs_per_worker=1"
            )
        if self.env.exclusive and isinstance(self.round_length, int):
            raise ValueError(
                "env.exclusive would leave the robot waiting in the middle of an episode. Set "
                "round_length=episode"
            )
        if self.env.realtime and self.asynchronous:
            raise ValueError("env.realtime already learns while it acts. Set asynchronous=false")
        if self.env.exclusive and self.asynchronous:
            raise ValueError(
                "env.exclusive keeps the robot in the learner's process, so the two take turns. "
                "Set asynchronous=false"
            )
        return self

    @property
    def steps_per_decision(self) -> int:
        return self.env.action_repeat if self.env._is_set else self.dataset.stride

    @property
    def largest_image_side(self) -> int | None:
        return self.model.image_size

    def _settled(self, spaces: "Spaces") -> Self:
        """The config that an agent is given, in which what follows from the task is a number."""
        if self.warmup_steps != "auto":
            return self
        episodes = [(task.decisions, task.action_repeat) for task in spaces.tasks]
        steps = sum(
            max(SHORTEST_WARMUP, 5 * (decisions or ASSUMED_DECISIONS)) * repeat
            for decisions, repeat in episodes or [(spaces.decisions, self.steps_per_decision)]
        )
        return self.model_copy(update={"warmup_steps": steps})

    @property
    def _warmup(self) -> int:
        """`warmup_steps` or, until that is settled, the least that it can become."""
        least = SHORTEST_WARMUP * self.steps_per_decision
        return least if self.warmup_steps == "auto" else self.warmup_steps

    def _acts_at_random(self, step: int) -> bool:
        return step < self._warmup and not (self.init_from or self.offline_steps)

    def _is_trained_at(self, step: int) -> bool:
        return bool(self.init_from or (step and self.offline_steps) or self._is_past_warmup(step))

    def _is_past_warmup(self, step: int) -> bool:
        """Whether the updates on collected episodes have begun, once a run has reached `step`."""
        return step > self.offline_steps and step - self.offline_steps >= self._warmup

    def phase_end_steps(self) -> tuple[int, ...]:
        return self.offline_steps, self.offline_steps + (self.steps if self.env._is_set else 0)
