"""The procedure planner's settings."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from rlplatform.config.base import AnyCase, Section, setting
from rlplatform.supervised.config import EMAConfig, SupervisedConfig

DENOISERS = ("mlp", "pdpp", "actiondiffusion")
GROUPS = 32  # of the U-Nets' group norm


class ProceduresConfig(Section):
    path: str | None = setting(
        None,
        "The folder of NIV, CrossTask or COIN, or a CSV of your own procedures or its folder. "
        "With none, a small synthetic set.",
        resume="operational",
        path=True,
        min_length=1,
    )
    name: Annotated[Literal["niv", "crosstask", "coin"] | None, AnyCase] = setting(
        None, "The dataset that `dataset.path` has to be, or to hold."
    )
    features: str | None = setting(
        None,
        "The folder of features or videos, relative to the dataset. By default, the usual one.",
        resume="operational",
        min_length=1,
    )
    windows: Literal["annotations", "released"] = setting(
        "annotations", "Build windows from the annotations, or read `*_split_T*.json`."
    )
    validation: float = setting(
        0.1,
        "Share of the training videos that pick the best checkpoint. With 0, it is the last.",
        ge=0,
        lt=1,
    )
    test: float = setting(
        0.2, "Share of your own videos that are scored once, at the end.", ge=0, lt=1
    )
    split_seed: int = setting(0, "Picks the videos that are held out.", ge=0)
    standardise: bool = setting(True, "Give each feature mean 0 and deviation 1 in training.")


class DiffusionModelConfig(Section):
    denoiser: str = setting(
        "mlp", "`mlp`, the U-Net `pdpp` or `actiondiffusion`, or your own as `module:Class`."
    )
    width: int = setting(256, "Width of the MLP, or of a U-Net's first level.", ge=4, le=8192)
    blocks: int = setting(2, "The MLP's residual blocks.", ge=1, le=64)
    multipliers: list[Annotated[int, Field(ge=1, le=64)]] = setting(
        [1, 2, 4],
        "Each U-Net level's width, as a multiple of the first.",
        min_length=1,
        max_length=8,
    )
    attention: bool = setting(False, "Put attention into ActionDiffusion's U-Net.")
    kwargs: dict[str, JsonValue] = setting({}, "Further arguments of your own denoiser.")
    classifier_width: int | None = setting(
        64,
        "Width of the task classifier's narrow layers. Its wide layer is 12 times as wide. With "
        "null, it is a third of an observation's size, as in the papers.",
        ge=1,
        le=8192,
    )
    backbone: str = setting(
        "microsoft/resnet-18",
        "The ResNet, ConvNeXt, ViT or DINOv2 that embeds your own videos, by name or folder.",
        min_length=1,
    )
    image_size: int = setting(224, "Frames are resized to a square of this side.", ge=16, le=2048)

    @field_validator("denoiser")
    @classmethod
    def _known(cls, name: str) -> str:
        if ":" not in name and name.lower() not in DENOISERS:
            raise ValueError(f"use {', '.join(DENOISERS)}, or name your own as module:Class")
        return name if ":" in name else name.lower()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.attention and self.denoiser != "actiondiffusion":
            raise ValueError(
                f"{self.denoiser} has no attention. Set model.denoiser=actiondiffusion, or "
                "model.attention=false"
            )
        if self.kwargs and self.denoiser in DENOISERS:
            raise ValueError(f"model.kwargs is for a denoiser of your own, not {self.denoiser}")
        if self.denoiser in DENOISERS[1:] and (self.width % GROUPS or self.multipliers[0] != 1):
            raise ValueError(
                f"A U-Net needs a model.width that is a multiple of {GROUPS}, and "
                f"model.multipliers that start with 1. They are {self.width} and {self.multipliers}"
            )
        return self


class NoiseConfig(Section):
    levels: int = setting(50, "Noise levels in the cosine schedule.", ge=2, le=10_000)
    mask: Literal["none", "single", "multi"] = setting(
        "none", "Action-aware noise: a step's own embedding, or the sum of those up to it."
    )
    form: Literal["additive", "released"] = setting(
        "additive",
        "Add the mask to Gaussian noise, or overwrite it as ActionDiffusion's released code does.",
    )
    normalise: Literal["minmax", "zscore"] = setting(
        "minmax", "Scale the whole table of embeddings to [-1, 1], or standardise each column."
    )
    embeddings: str | None = setting(
        None,
        "A `.npy` table or a pickled dict with an embedding for each step. By default, the "
        "dataset's own.",
        resume="operational",
        path=True,
        min_length=1,
    )


class SamplerConfig(Section):
    method: Annotated[Literal["ddim", "ddpm"], AnyCase] = setting(
        "ddim", "DDPM visits every noise level, and DDIM only some.", resume="tunable"
    )
    steps: int = setting(10, "How many noise levels DDIM visits.", resume="tunable", ge=1)
    clamp: bool = setting(False, "Clamp each denoised plan to [-1, 1].", resume="tunable")
    deterministic: bool = setting(
        False,
        "Replace the sampler's noise with its mean, which tends to give the likeliest plan. The "
        "papers score a random plan.",
        resume="tunable",
    )


class UncertaintyConfig(Section):
    samples: int = setting(
        100,
        "Plans drawn for a window's uncertainty metrics, at the end. 0 leaves them out.",
        resume="operational",
        ge=0,
        le=100_000,
    )
    windows: int | None = setting(
        64,
        "How many evenly spaced windows of each split get those metrics. With null, all.",
        resume="operational",
        ge=1,
    )


class DiffusionConfig(SupervisedConfig):
    dataset: ProceduresConfig = ProceduresConfig()
    horizon: int = setting(3, "Steps in a plan, the first and the last included.", ge=2, le=64)
    oracle: Literal["none", "task", "ends"] = setting(
        "none",
        "`task` gives the planner the true task. `ends` also gives it the true first and last "
        "steps, instead of features.",
    )
    model: DiffusionModelConfig = DiffusionModelConfig()
    noise: NoiseConfig = NoiseConfig()
    sampler: SamplerConfig = SamplerConfig()
    ema: EMAConfig = EMAConfig()
    uncertainty: UncertaintyConfig = UncertaintyConfig()
    end_weight: float = setting(
        10.0, "The loss's weight on the first and last steps.", resume="tunable", gt=0
    )
    warmup: int = setting(0, "Updates over which the rate rises to `lr`.", resume="tunable", ge=0)
    halve_every: int | None = setting(
        None, "After warm-up, the rate halves every this many updates.", resume="tunable", ge=1
    )
    classifier_lr: float = setting(
        1e-4, "The task classifier's learning rate, which is constant.", resume="tunable", gt=0
    )
    train_windows: int = setting(
        512,
        "How many training windows an evaluation scores, evenly spaced.",
        resume="operational",
        ge=1,
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        levels = len(self.model.multipliers)
        if self.model.denoiser == "pdpp" and self.horizon < levels:
            raise ValueError(
                f"PDPP's U-Net shortens a plan by one at each level, so {levels} "
                f"model.multipliers need a horizon of {levels}, and it is {self.horizon}. Give "
                "fewer, or use another model.denoiser"
            )
        if self.sampler.method == "ddim" and self.sampler.steps > self.noise.levels:
            raise ValueError(
                f"sampler.steps is {self.sampler.steps}, and noise.levels only "
                f"{self.noise.levels}. Lower the first, or raise the second"
            )
        if self.dataset.name and not self.dataset.path:
            raise ValueError(
                f"dataset.path is not set. Add dataset.path=FOLDER, where {self.dataset.name} is"
            )
        return self

    def keys_free_in_evaluation(self) -> tuple[str, ...]:
        return "seed", "dataset.name", "dataset.windows"
