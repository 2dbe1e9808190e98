"""TD-MPC's settings. The defaults are those of FOWM on xArm."""

from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, model_validator

from rlplatform.config.base import Config, Section, setting
from rlplatform.core.schedule import Schedule, parse
from rlplatform.data.config import DatasetConfig, join_keys
from rlplatform.envs.config import EnvConfig


def _within(low: float, high: float) -> Callable[[object], object]:
    def check(schedule: object) -> object:
        if not isinstance(schedule, int | float | str):
            raise ValueError("use a number, or a schedule such as linear(0.5, 0.05, 25000)")
        if not all(low <= end <= high for end in parse(schedule)[:2]):
            raise ValueError(f"it should stay between {low} and {high}")
        return schedule

    return check


def _scale(value: object) -> object:
    if value not in ("auto", "return_range") and not (isinstance(value, int | float) and value > 0):
        raise ValueError("use a number above 0, auto or return_range")
    return value


Std = Annotated[Schedule, BeforeValidator(_within(0, 2))]
Horizon = Annotated[Schedule, BeforeValidator(_within(1, 100))]
Fraction = Annotated[Schedule, BeforeValidator(_within(0, 1))]
Scale = Annotated[float | Literal["auto", "return_range"], BeforeValidator(_scale)]


class WorldModelConfig(Section):
    latent: int = setting(50, "Width L of the latent state.", ge=2, le=8192)
    hidden: int = setting(512, "Width M of the hidden layers.", ge=2, le=8192)
    encoder_hidden: int = setting(256, "Width of the state encoder's hidden layers.", ge=1, le=8192)
    encoder_layers: int = setting(2, "Layers of the state encoder, its last included.", ge=2, le=16)
    q_count: int = setting(5, "Members of the Q ensemble.", ge=2, le=64)
    layer_norm: bool = setting(
        True,
        "FOWM's networks, with LayerNorm, Mish and latents in (0, 1). "
        "Otherwise the original's, with ELU and unbounded latents. TD-MPC2 has its own.",
    )
    termination: bool = setting(
        False, "Learn where episodes terminate, and plan no reward beyond. TD-MPC2 only."
    )
    normalize_states: bool = setting(
        False, "Standardise states by the mean and deviation of the data before the first update."
    )
    image_size: int | None = setting(
        None, "Shrink images until their longer side has this many pixels.", ge=8
    )
    frames: int = setting(1, "Images are stacked over this many decisions.", ge=1, le=16)


class PlannerConfig(Section):
    enabled: bool = setting(True, "Plan. Otherwise act from the policy alone.", resume="tunable")
    horizon: Horizon | None = setting(
        None,
        "Decisions planned ahead, rounded down; a schedule. By default, `horizon`.",
        resume="tunable",
    )
    iterations: int = setting(6, "Rounds of refinement.", resume="tunable", ge=1, le=100)
    samples: int = setting(512, "Gaussian sequences N a round.", resume="tunable", ge=1, le=100_000)
    policy_samples: int = setting(
        51, "Sequences from the policy, added to those.", resume="tunable", ge=0, le=100_000
    )
    elites: int = setting(50, "The best K sequences, which are refitted.", resume="tunable", ge=1)
    temperature: float = setting(
        0.5, "Elites are weighted by softmax(temperature × score).", resume="tunable", ge=0
    )
    momentum: float = setting(
        0.1, "Share of the old mean that a round keeps.", resume="tunable", ge=0, lt=1
    )
    min_std: Std = setting(
        0.05,
        "Floor of the sampling deviation, and so of exploration noise; a schedule.",
        resume="tunable",
    )
    uncertainty: float = setting(
        1.0, "Penalty λ on the deviation of the Q ensemble.", resume="tunable", ge=0
    )
    int8: bool = setting(
        False,
        "On a CPU, score plans with 8-bit hidden layers. It is faster, and picks other actions.",
        resume="tunable",
    )

    @model_validator(mode="after")
    def _enough_candidates(self) -> Self:
        if self.elites > self.samples + self.policy_samples:
            raise ValueError(
                f"planner.elites is {self.elites}, more than planner.samples and "
                f"planner.policy_samples together ({self.samples + self.policy_samples}). Lower it"
            )
        return self


class LossConfig(Section):
    consistency: float = setting(20.0, "Weight c of latent consistency.", resume="tunable", ge=0)
    reward: float = setting(0.5, "Weight of the reward loss.", resume="tunable", ge=0)
    value: float = setting(0.1, "Weight of the Q and V losses.", resume="tunable", ge=0)
    rho: float = setting(0.5, "Step t of a window weighs ρᵗ.", resume="tunable", gt=0, le=1)
    expectile: Fraction = setting(
        0.9, "Expectile κ of Q that V learns; a schedule. FOWM only.", resume="tunable"
    )
    entropy: float = setting(
        1e-4, "Weight of the policy's entropy. TD-MPC2 only.", resume="tunable", ge=0
    )
    advantage_scale: float = setting(
        3.0, "The policy's data weighs exp(β·advantage). FOWM only.", resume="tunable", ge=0
    )


class ReplayConfig(Section):
    capacity: int = setting(
        100_000, "Observations held: one for each decision, and one more an episode.", ge=32
    )
    alpha: float = setting(
        0.6, "Windows are drawn by priority^α, so 0 is uniform.", resume="tunable", ge=0, le=1
    )
    beta: float = setting(0.4, "Exponent of the importance weights.", resume="tunable", ge=0, le=1)
    balanced: bool = setting(
        True,
        "Online, take `demo_share` of each batch from the dataset. Otherwise the dataset and the "
        "collected episodes are one buffer.",
    )
    demo_share: Fraction = setting(
        0.5, "The dataset's share of an online batch; a schedule.", resume="tunable"
    )


class RewardModelConfig(Section):
    run: str | None = setting(
        None,
        "A classifier's run. Its verdict on the frames after each decision is then the only "
        "reward, "
        "in the dataset too. It may move, but not change.",
        resume="operational",
        path=True,
        min_length=1,
    )
    reward: float = setting(1.0, "The reward for a success. Otherwise it is 0.", gt=0)
    terminate: bool = setting(True, "A success ends the episode.")
    cameras: Annotated[dict[str, str], BeforeValidator(join_keys)] = setting(
        {}, "For a camera of the classifier: its key in the observation, if their names differ."
    )


class TDMPCConfig(Config):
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
        1, "Episodes that each collector plays side by side.", resume="tunable", ge=1, le=1024
    )
    asynchronous: bool = setting(
        False,
        "Collectors go on acting while the learner trains. The run can then not be repeated or "
        "resumed bit for bit.",
        resume="tunable",
    )
    max_weight_age: int = setting(
        2,
        "With `asynchronous`: the most rounds, of one play by each collector, that the learner "
        "may be ahead of the weights that an episode was played with.",
        resume="tunable",
        ge=1,
        le=1000,
    )
    collector_device: Literal["learner", "cpu"] = setting(
        "learner", "Whether collectors plan on `device` or on the CPU.", resume="operational"
    )
    eval_episodes: int = setting(
        20,
        "Episodes an evaluation. With 0 there is none, and the last checkpoint counts as the best.",
        resume="operational",
        ge=0,
    )
    eval_video: bool = setting(
        True, "Film one episode of each evaluation, if it can be rendered.", resume="operational"
    )
    variant: Literal["fowm", "original", "tdmpc2"] = setting(
        "fowm", "Whose losses: FOWM's, the original TD-MPC's, or TD-MPC2's, with its networks."
    )
    horizon: int = setting(5, "Decisions H in a training window.", ge=1, le=100)
    discount: float = setting(0.9, "γ, per decision.", resume="tunable", ge=0, le=1)
    absorbing: bool = setting(
        False,
        "Teach the model that a terminal state leads to itself, with no reward, so that plans "
        "account for terminations. The papers leave what follows one untrained.",
        resume="tunable",
    )
    reward_scale: Scale = setting(
        1.0,
        "Rewards are learned times this; reports stay unscaled. `auto` brings those seen before "
        "the first update to a root mean square of 1, with none above 5. A later one above 25 "
        "lowers the scale again. `return_range` makes the dataset's returns span 1,000.",
    )
    reward_shift: float = setting(
        0.0, "Is added to each decision's reward before that, in the dataset and online alike."
    )
    warmup_steps: int = setting(
        0,
        "Steps of random actions first, unless the agent has been trained. The updates that they "
        "earn follow at once.",
        ge=0,
    )
    utd: float = setting(1.0, "Updates for each decision collected.", resume="tunable", ge=0)
    batch_size: int = setting(256, "Windows an update.", resume="tunable", ge=1, le=65_536)
    lr: float = setting(3e-4, "Learning rate of both Adams.", resume="tunable", gt=0)
    grad_clip: float = setting(10.0, "Largest norm of a gradient.", resume="tunable", gt=0)
    ema_rate: float = setting(
        0.01, "How far target networks move to the online ones.", resume="tunable", gt=0, le=1
    )
    ema_every: int = setting(2, "Updates between those moves.", resume="tunable", ge=1)
    policy_std: float = setting(
        0.05,
        "Noise σ on the policy's actions, cut off at ±0.3. TD-MPC2 learns its own.",
        resume="tunable",
        ge=0,
    )
    shift: bool = setting(
        True, "In training, move images at random by up to 1/21 of their side.", resume="tunable"
    )
    compile: bool = setting(
        False,
        "Compile the update and the planner, and on CUDA replay each as one CUDA graph. The first "
        "calls then take a minute or more.",
        resume="tunable",
    )
    precision: Literal["fp32", "tf32", "bf16"] = setting(
        "fp32",
        "Of matrix products, in updates and plans. `tf32` needs CUDA, and is `fp32` elsewhere.",
        resume="tunable",
    )
    model: WorldModelConfig = WorldModelConfig()
    planner: PlannerConfig = PlannerConfig()
    loss: LossConfig = LossConfig()
    replay: ReplayConfig = ReplayConfig()

    @model_validator(mode="after")
    def _something_to_learn_from(self) -> Self:
        if not self.dataset.path:
            if self.offline_steps:
                raise ValueError(
                    f"dataset.path is not set, and offline_steps is {self.offline_steps}. Add "
                    "dataset.path=FOLDER, or train online alone with offline_steps=0"
                )
            if not self.env.id:
                raise ValueError("env.id is not set. Add env.id=NAME, such as Pendulum-v1")
            if self.reward_scale == "return_range":
                raise ValueError("reward_scale=return_range needs a dataset. Use a number, or auto")
        elif not (self.env.id or self.offline_steps):
            raise ValueError(
                "With no env.id and offline_steps=0 there is nothing to do. Set either, or start "
                "from the preset fowm"
            )
        if self.env.exclusive and self.workers * self.envs_per_worker > 1:
            raise ValueError(
                "env.exclusive allows one instance. Set workers=1 and envs_per_worker=1"
            )
        if self.env.exclusive and self.asynchronous:
            raise ValueError(
                "env.exclusive keeps the robot in the learner's process, so the two take turns. "
                "Set asynchronous=false"
            )
        return self

    @model_validator(mode="after")
    def _networks_fit_the_variant(self) -> Self:
        if self.variant == "tdmpc2" and self.model.latent % 8:
            raise ValueError(
                f"model.latent is {self.model.latent}, and TD-MPC2's latents come in groups of 8. "
                f"Use {self.model.latent + 8 - self.model.latent % 8}"
            )
        if self.variant != "tdmpc2" and self.model.termination:
            raise ValueError("model.termination needs variant=tdmpc2. Otherwise use absorbing=true")
        return self

    def _noise_scale(self) -> float:
        """What standard normal noise is multiplied by, on its way to the model's `pi`."""
        return 1.0 if self.variant == "tdmpc2" else self.policy_std

    def phase_end_steps(self) -> tuple[int, ...]:
        return self.offline_steps, self.offline_steps + (self.steps if self.env.id else 0)
