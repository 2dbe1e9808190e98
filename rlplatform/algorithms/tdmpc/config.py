"""TD-MPC's settings. The defaults are those of FOWM on xArm."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import BeforeValidator, model_validator

from rlplatform.config.base import Section, setting
from rlplatform.config.schedules import Fraction, schedule_within
from rlplatform.core.schedule import Schedule
from rlplatform.rl.config import ASSUMED_DECISIONS, ModelConfig, OffPolicyConfig

if TYPE_CHECKING:
    from rlplatform.core.spaces import Spaces

# For each variant: the size of the groups that its latents come in, and whether its networks can
# have a termination head. It is stated here so that a config can be checked without torch.
_NETWORKS = {"fowm": (1, False), "original": (1, False), "tdmpc2": (8, True), "bmpc": (8, True)}


def _scale(value: object) -> object:
    if value not in ("auto", "return_range") and not (isinstance(value, int | float) and value > 0):
        raise ValueError("use a number above 0, auto or return_range")
    return value


def _discount(value: object) -> object:
    if value != "auto" and not (isinstance(value, int | float) and 0 <= value <= 1):
        raise ValueError("use a number from 0 to 1, or auto")
    return value


Discount = Annotated[float | Literal["auto"], BeforeValidator(_discount)]
Std = Annotated[Schedule, BeforeValidator(schedule_within(0, 2))]
Horizon = Annotated[Schedule, BeforeValidator(schedule_within(1, 100))]
Scale = Annotated[float | Literal["auto", "return_range"], BeforeValidator(_scale)]


class WorldModelConfig(ModelConfig):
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
    dropout: float = setting(
        0.01,
        "Share of the Q ensemble's first layer that an update drops. TD-MPC2 and BMPC only.",
        resume="tunable",
        ge=0,
        lt=1,
    )
    termination: bool | Literal["auto"] = setting(
        False,
        "Learn where episodes terminate, and plan no reward beyond. `auto` begins to once an "
        "episode has terminated. TD-MPC2 and BMPC only.",
    )
    normalize_states: bool = setting(
        False, "Standardise states by the mean and deviation of the data before the first update."
    )
    task_embedding: int = setting(
        96, "With `env.tasks`, the width of each task's learned vector.", ge=1, le=8192
    )
    relative_to: str | None = setting(
        None,
        "For a robot that takes positions: learn and plan in steps from this part of the "
        "observation, each within `env.max_action_change`. `auto` takes `env.position`, or the "
        "state of a LeRobot robot, and is off if there is neither.",
        min_length=1,
    )
    frames: int = setting(1, "Images are stacked over this many decisions.", ge=1, le=16)


class FittedConfig(Section):
    budget_ms: float | None = setting(
        None, "A run fills this in: the budget that it measured for.", resume="tunable", gt=0
    )
    settings: str | None = setting(
        None,
        "A run fills this in: a hash of the settings that the time depends on.",
        resume="operational",
    )
    processor: str | None = setting(
        None, "A run fills this in: what it measured on.", resume="operational"
    )
    iterations: int = setting(
        0,
        "A run fills this in: the rounds that fit. 0 is the policy alone.",
        resume="tunable",
        ge=0,
    )
    samples: int = setting(
        1, "A run fills this in: the Gaussian sequences that fit.", resume="tunable", ge=1
    )


class PlannerConfig(Section):
    enabled: bool = setting(True, "Plan. Otherwise act from the policy alone.", resume="tunable")
    horizon: Horizon | None = setting(
        None,
        "Decisions planned ahead, rounded down; a schedule. By default, `horizon`.",
        resume="tunable",
    )
    iterations: int = setting(6, "Rounds of refinement.", resume="tunable", ge=1, le=100)
    samples: int = setting(
        512, "Gaussian sequences N in a round.", resume="tunable", ge=1, le=100_000
    )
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
    start: Literal["previous", "policy"] = setting(
        "previous",
        "The first round samples around the last decision's plan, or around the mean of the "
        "policy's sequences. The second needs fewer samples once the policy is good.",
        resume="tunable",
    )
    initial_std: float = setting(
        2.0, "The sampling deviation of the first round.", resume="tunable", gt=0, le=2
    )
    min_std: Std = setting(
        0.05,
        "Floor of the sampling deviation, and so of exploration noise; a schedule.",
        resume="tunable",
    )
    uncertainty: float = setting(
        1.0, "Penalty λ on the deviation of the Q ensemble.", resume="tunable", ge=0
    )
    trust_region: float | None = setting(
        None,
        "Plan only within this distance of the policy's action, counted in the dataset's mean "
        "change of action from one decision to the next. By default, plans may go anywhere.",
        gt=0,
    )
    smoothing: float = setting(
        0.0,
        "Share of the last action that the next one keeps. It damps jitter, and delays a movement "
        "by s/(1-s) decisions. With `trust_region`, it is lower where the data's own actions jump.",
        resume="tunable",
        ge=0,
        lt=1,
    )
    int8: bool = setting(
        False,
        "On a CPU, score plans with 8-bit hidden layers. It is faster, and picks other actions.",
        resume="tunable",
    )
    budget_ms: float | None = setting(
        None,
        "Milliseconds that one action may take. The machine is measured, and `iterations` and "
        "`samples` are lowered until a plan fits. If none does, the policy acts alone.",
        resume="tunable",
        gt=0,
    )
    fitted: FittedConfig = FittedConfig()

    def _within_budget(self) -> Self:
        """With the sizes that were fitted to the budget, once they have been."""
        if not self.budget_ms or self.budget_ms != self.fitted.budget_ms:
            return self
        return self._shrunk(self.fitted.iterations, self.fitted.samples)

    def _shrunk(self, iterations: int, samples: int) -> Self:
        """The policy's sequences and the elites shrink with the samples, down to a few."""
        sizes: dict[str, object] = {"enabled": False}
        if iterations:
            samples = min(samples, self.samples)
            own, elites = (
                max(min(count, 4), round(count * samples / self.samples))
                for count in (self.policy_samples, self.elites)
            )
            sizes = {"iterations": min(iterations, self.iterations), "samples": samples}
            sizes |= {"policy_samples": own, "elites": min(elites, samples + own)}
        return self.model_copy(update=sizes | {"budget_ms": None})

    @model_validator(mode="after")
    def _enough_candidates(self) -> Self:
        if self.elites > self.samples + self.policy_samples:
            raise ValueError(
                f"planner.elites is {self.elites}, more than planner.samples and "
                f"planner.policy_samples together ({self.samples + self.policy_samples}). Lower it"
            )
        if self.start == "policy" and not self.policy_samples:
            raise ValueError("planner.start=policy needs planner.policy_samples of 1 or more")
        return self


class ReanalysisConfig(Section):
    every: int = setting(
        10,
        "BMPC plans again for some of a batch, once in this many updates.",
        resume="tunable",
        ge=1,
    )
    windows: int = setting(
        20,
        "The batch's windows that it then plans for, at each of their decisions. 0 turns it off.",
        resume="tunable",
        ge=0,
    )


class LossConfig(Section):
    consistency: float = setting(20.0, "Weight c of latent consistency.", resume="tunable", ge=0)
    reward: float = setting(0.5, "Weight of the reward loss.", resume="tunable", ge=0)
    value: float = setting(0.1, "Weight of the Q and V losses.", resume="tunable", ge=0)
    policy: float = setting(
        0.0,
        "Weight with which the policy's loss trains the encoder and dynamics too. FOWM only.",
        resume="tunable",
        ge=0,
    )
    rho: float = setting(0.5, "Step t of a window weighs ρᵗ.", resume="tunable", gt=0, le=1)
    expectile: Fraction = setting(
        0.9, "Expectile κ of Q that V learns; a schedule. FOWM only.", resume="tunable"
    )
    entropy: float = setting(
        1e-4, "Weight of the policy's entropy. TD-MPC2 and BMPC only.", resume="tunable", ge=0
    )
    policy_value: float = setting(
        0.0,
        "Weight with which BMPC's policy also climbs the model's value of its action, which the "
        "paper's does not. It makes up for a small planner and for rare reanalysis.",
        resume="tunable",
        ge=0,
    )
    advantage_scale: float = setting(
        3.0, "The policy's data weighs exp(β·advantage). FOWM only.", resume="tunable", ge=0
    )


class TDMPCConfig(OffPolicyConfig):
    variant: Literal["fowm", "original", "tdmpc2", "bmpc"] = setting(
        "fowm", "Which paper's agent to train: FOWM, the original TD-MPC, TD-MPC2 or BMPC."
    )
    clone_first: bool = setting(
        False,
        "Start as MoDem does. The `offline_steps` updates only teach the encoder and the policy "
        "the dataset's actions, and that policy plays the warm-up without the planner.",
    )
    horizon: int = setting(5, "Decisions H in a training window.", ge=1, le=100)
    discount: Discount = setting(
        0.9,
        "γ, per decision. `auto` gives each task of T decisions 1 − 5/T, kept within 0.95 and "
        "0.995.",
        resume="tunable",
    )
    absorbing: bool = setting(
        False,
        "Teach the model that a terminal state leads to itself, with no reward, so that plans "
        "account for terminations. The papers leave what follows one untrained.",
        resume="tunable",
    )
    reward_scale: Scale = setting(
        1.0,
        "Training multiplies rewards by this, and reports do not. `auto` brings those seen before "
        "the first update to a root mean square of 1, with none above 5. A later one above 25 "
        "lowers the scale again. `return_range` makes the dataset's returns span 1,000.",
    )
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
    reanalysis: ReanalysisConfig = ReanalysisConfig()
    loss: LossConfig = LossConfig()

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        (group, can_terminate), width = _NETWORKS[self.variant], self.model.latent
        if width % group:
            raise ValueError(
                f"model.latent is {width}, and the latents of {self.variant} come in groups of "
                f"{group}. Use {width + group - width % group}"
            )
        if self.model.termination and not can_terminate:
            raise ValueError(
                "model.termination needs variant=tdmpc2 or bmpc. Or use absorbing=true"
            )
        has_dataset = self.dataset.path or self.env._has_datasets
        if self.planner.trust_region and not (has_dataset or self.init_from):
            raise ValueError("planner.trust_region is measured on a dataset. Set dataset.path")
        if self._position and (self.planner.trust_region or self.env.tasks):
            raise ValueError(
                "model.relative_to does not go with planner.trust_region or env.tasks. Set it to "
                "null"
            )
        if self.reward_scale == "return_range" and not has_dataset:
            raise ValueError("reward_scale=return_range needs a dataset. Use a number, or auto")
        return self

    @property
    def _position(self) -> str | None:
        """The part of the observation that actions are learned relative to."""
        if self.model.relative_to != "auto":
            return self.model.relative_to
        return self.env.position or ("state" if self.env._is_lerobot else None)

    def _settled(self, spaces: "Spaces") -> Self:
        """With several tasks, `discount=auto` stays, since each task has its own."""
        config = super()._settled(spaces)
        if not spaces.tasks:
            config = config.model_copy(update={"discount": self._discount_for(spaces.decisions)})
        return config.model_copy(update={"planner": self.planner._within_budget()})

    def _discount_for(self, decisions: int | None) -> float:
        return discount_for(decisions) if self.discount == "auto" else self.discount


def discount_for(decisions: int | None) -> float:
    """TD-MPC2's rule, for episodes of that length."""
    return min(max(1 - 5 / (decisions or ASSUMED_DECISIONS), 0.95), 0.995)
