"""The settings of supervised training."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rlplatform.config.base import Config, Section, setting

SMALL_CNN = "cnn"  # as `model.backbone`
Share = Annotated[float, Field(ge=0, lt=1)]


class EMAConfig(Section):
    decay: float = setting(
        0.995, "The share of the moving average kept at each change.", resume="tunable", ge=0, lt=1
    )
    start: int = setting(
        400, "Before this update, the average is a copy of the weights.", resume="tunable", ge=0
    )
    every: int = setting(10, "Updates between changes of the average.", resume="tunable", ge=1)


class SupervisedConfig(Config):
    batch_size: int = setting(
        32, "Examples in one update, over all ranks together.", resume="tunable", ge=1, le=65_536
    )
    accumulate: int = setting(
        1,
        "Each rank takes its share of a batch in this many parts, to save memory.",
        resume="operational",
        ge=1,
    )
    lr: float = setting(1e-4, "AdamW's learning rate.", resume="tunable", gt=0)
    weight_decay: float = setting(0.01, "AdamW's weight decay.", resume="tunable", ge=0)
    betas: tuple[Share, Share] = setting(
        (0.9, 0.999),
        "The shares that AdamW keeps, at each update, of its averages of the gradient and of its "
        "square.",
        resume="tunable",
    )
    grad_clip: float = setting(1.0, "Largest norm of a gradient.", resume="tunable", gt=0)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto",
        "For training. `auto` is bf16 on GPUs that have it, fp16 on other CUDA GPUs, or else fp32.",
        resume="tunable",
    )
    cudnn_benchmark: bool = setting(
        False,
        "Let cuDNN time its kernels, which is faster and less repeatable.",
        resume="operational",
    )

    @model_validator(mode="after")
    def _every_part_has_an_example(self) -> Self:
        if self.batch_size < self.workers * self.accumulate:
            raise ValueError(
                f"batch_size is {self.batch_size}, too few for {self.workers} worker(s) in "
                f"{self.accumulate} part(s) each. Raise it, or lower workers or accumulate"
            )
        return self
