"""The settings of SAC and PPO."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from rlplatform.config.base import Config, setting
from rlplatform.envs.config import EnvConfig

Widths = list[Annotated[int, Field(ge=1, le=8192)]]


class BaselineConfig(Config):
    env: EnvConfig = EnvConfig()
    eval_episodes: int = setting(
        20, "Episodes in each evaluation.", resume="operational", ge=1, le=100_000
    )
    eval_video: bool = setting(
        True, "Save a video of one episode of each evaluation.", resume="operational"
    )
    hidden: Widths = setting(
        [256, 256],
        "Widths of each network's hidden layers. RLlib adds layers of 256 to SAC's critics.",
        min_length=1,
        max_length=16,
    )
    discount: float = setting(
        0.99, "The discount γ for each decision.", resume="tunable", gt=0, le=1
    )
    lr: float = setting(3e-4, "Adam's learning rate.", resume="tunable", gt=0)
    batch_size: int = setting(256, "Transitions in each batch.", resume="tunable", ge=2, le=65_536)

    @model_validator(mode="after")
    def _has_an_environment(self) -> Self:
        if self.env.tasks:
            raise ValueError(
                f"env.tasks is set, and {self.experiment} learns one task at a time. Set env.id, "
                "or list the environments under a sweep's `tasks`"
            )
        if not self.env.id:
            raise ValueError("env.id is not set. Add env.id=NAME, such as env.id=Pendulum-v1")
        if self.env.exclusive:
            raise ValueError(
                "RLlib makes instances of its own, so it cannot take env.exclusive. Use TD-MPC"
            )
        return self

    @property
    def steps_per_decision(self) -> int:
        return self.env.action_repeat

    largest_image_side: ClassVar[None] = None  # These agents take no images.


class SACConfig(BaselineConfig):
    warmup_steps: int = setting(1000, "Steps before the first update.", resume="tunable", ge=0)
    utd: float = setting(1.0, "Updates for each decision.", resume="tunable", ge=0.125, le=64)
    tau: float = setting(
        0.005, "How far the target critics move in an update.", resume="tunable", gt=0, le=1
    )
    capacity: int = setting(1_000_000, "Transitions in replay.", ge=1000)


class PPOConfig(BaselineConfig):
    rollout: int = setting(
        2048, "Decisions gathered for a round of updates.", resume="tunable", ge=2, le=10_000_000
    )
    epochs: int = setting(10, "Passes over each rollout.", resume="tunable", ge=1, le=1000)
    clip: float = setting(
        0.2, "The clipping range ε of the ratio of probabilities.", resume="tunable", gt=0
    )
    gae_lambda: float = setting(
        0.95, "The λ of advantage estimation.", resume="tunable", ge=0, le=1
    )
    entropy: float = setting(0.0, "Weight of the entropy bonus.", resume="tunable", ge=0)

    @model_validator(mode="after")
    def _a_batch_fits(self) -> Self:
        if self.batch_size > self.rollout:
            raise ValueError(
                f"batch_size is {self.batch_size}, more than the rollout of {self.rollout}. Lower "
                "the first, or raise the second"
            )
        return self
