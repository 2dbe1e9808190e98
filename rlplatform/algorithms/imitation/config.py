"""The settings of imitation."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from rlplatform.config.base import AnyCase, Section, operational, setting
from rlplatform.data.config import BehaviourConfig, CacheKind, Names
from rlplatform.envs.config import EnvConfig
from rlplatform.supervised.config import SMALL_CNN, EMAConfig, SupervisedConfig


class DemonstrationConfig(BehaviourConfig):
    cache: CacheKind = setting("auto", str(BehaviourConfig.model_fields["cache"].description))
    relative_to: Names = setting(
        None,
        "Predict actions as differences from these values of the present state, such as "
        "`state[0:2]`. If they are fewer than the action's values, the rest stay absolute.",
    )
    angles: Names = setting(
        None,
        "The columns or slices, of states or of actions, that hold angles in radians which wrap "
        "around. The network sees their cosine and sine.",
    )
    corrections_only: bool = setting(
        True,
        "Of a policy's episodes, imitate only the frames in which a person took over, as the "
        "column `is_intervention` says.",
    )


class MLPConfig(Section):
    hidden: int = setting(256, "The width of the MLP.", ge=2, le=8192)
    blocks: int = setting(3, "The number of its residual blocks.", ge=1, le=64)


class UNetConfig(Section):
    widths: tuple[Annotated[int, Field(ge=2, le=8192)], ...] = setting(
        (32, 64, 128),
        "The U-Net's channels at each stage. Each stage after the first halves the chunk's length.",
        min_length=1,
        max_length=8,
    )
    kernel: int = setting(5, "The length of its convolutions, an odd number.", ge=1, le=31)
    groups: int = setting(8, "The groups in which it normalises channels.", ge=1)
    embedding: int = setting(
        128, "The width of its embedding of the noise's level.", ge=4, le=4096, multiple_of=2
    )

    @model_validator(mode="after")
    def _layers_fit(self) -> Self:
        if self.kernel % 2 == 0:
            raise ValueError(f"model.unet.kernel is {self.kernel}. Give an odd number, such as 5")
        if any(width % self.groups or width == self.groups for width in self.widths):
            raise ValueError(
                f"model.unet.widths is {list(self.widths)}, and each has to make {self.groups} "
                "equal groups of at least 2 channels. Change it, or model.unet.groups"
            )
        return self


class ACTConfig(Section):
    width: int = setting(128, "The width of ACT's tokens.", ge=4, le=4096, multiple_of=4)
    heads: int = setting(4, "Its attention heads, which divide that width.", ge=1)
    feed_forward: int = setting(512, "The width of its feed-forward layers.", ge=1, le=32_768)
    encoder_layers: int = setting(2, "The layers that read what it sees.", ge=1, le=64)
    decoder_layers: int = setting(1, "The layers that write the chunk.", ge=1, le=64)
    latent_layers: int = setting(
        2, "The layers that sum up a recorded chunk's style in training.", ge=1, le=64
    )
    latent: int = setting(32, "The size of that summary.", ge=1, le=4096)
    kl_weight: float = setting(
        10.0, "The weight of the loss that keeps the summary near 0.", resume="tunable", ge=0
    )
    dropout: float = setting(
        0.1, "The share of values that are dropped in training.", resume="tunable", ge=0, lt=1
    )

    @model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(
                f"model.act.width is {self.width}, which {self.heads} heads cannot share equally. "
                "Give a multiple of model.act.heads"
            )
        return self


class ImitationModelConfig(Section):
    head: Annotated[Literal["flow", "diffusion", "act", "mse"], AnyCase] = setting(
        "flow",
        "How a chunk is predicted: by flow matching, as in Diffusion Policy, as in ACT, or by "
        "plain regression, which is a baseline.",
    )
    history: int = setting(1, "How many of the latest observations the policy sees.", ge=1, le=64)
    chunk: int = setting(16, "How many actions it predicts at once.", ge=1, le=1000)
    execute: int | None = setting(
        None,
        "How many of those are carried out before it predicts again. The default is half.",
        resume="tunable",
        ge=1,
    )
    ensemble: float | None = setting(
        None,
        "Average the chunks that overlap, and weigh the ith oldest by exp(−ensemble·i). By "
        "default, a new chunk replaces the last.",
        resume="tunable",
        ge=0,
        le=10,
    )
    sampling_steps: int = setting(
        10,
        "The steps in which noise becomes a chunk. Diffusion takes 5 to 100, and samples by DDPM "
        "with 100 and by DDIM with fewer.",
        resume="tunable",
        ge=1,
        le=1000,
    )
    scaling: Literal["deviation", "range"] = setting(
        "deviation",
        "States and actions are scaled to a deviation of 1, or to the range ±1. With "
        "`model.head=diffusion`, it is `range`.",
    )
    use_task: bool = setting(True, "If the dataset has several tasks, tell the policy which it is.")
    backbone: str = setting(
        "microsoft/resnet-18",
        "A ResNet, ConvNeXt, ViT or DINOv2 for `transformers`, by its name on the Hub or its "
        "folder; or `cnn`, a small network that is trained from scratch.",
        min_length=1,
    )
    fine_tune: bool = setting(False, "Train a pretrained backbone too.")
    share_backbone: bool = setting(True, "Train one backbone for all cameras, not one for each.")
    image_size: int | None = setting(
        128, "Pictures are shrunk until their longer side has this many pixels.", ge=16, le=2048
    )
    keypoints: int = setting(
        32, "The points that sum up a camera's picture, except for ACT.", ge=1, le=1024
    )
    denoiser: Annotated[Literal["mlp", "unet"], AnyCase] = setting(
        "mlp", "The network of every head but ACT: a residual MLP, or Diffusion Policy's U-Net."
    )
    mlp: MLPConfig = MLPConfig()
    unet: UNetConfig = UNetConfig()
    act: ACTConfig = ACTConfig()

    @property
    def frozen(self) -> bool:
        return self.backbone != SMALL_CNN and not self.fine_tune

    @property
    def executed(self) -> int:
        return self.execute or max(1, self.chunk // 2)

    @model_validator(mode="after")
    def _executes_what_it_predicts(self) -> Self:
        if self.executed > self.chunk:
            raise ValueError(
                f"model.execute is {self.execute}, and a chunk has {self.chunk} actions. Lower it, "
                "or raise model.chunk"
            )
        return self

    @model_validator(mode="before")
    @classmethod
    def _diffusion_scales_to_a_range(cls, given: Any) -> Any:
        if isinstance(given, dict) and str(given.get("head")).lower() == "diffusion":
            return {"scaling": "range"} | given
        return given

    @model_validator(mode="after")
    def _diffusion_can_sample(self) -> Self:
        if self.head != "diffusion":
            return self
        if self.scaling != "range":
            raise ValueError(
                f"model.scaling is {self.scaling}, but diffusion clips its samples to ±1, which "
                "would cut off many actions. Set model.scaling=range"
            )
        if not 5 <= self.sampling_steps <= 100:
            raise ValueError(
                f"model.sampling_steps is {self.sampling_steps}. With model.head=diffusion, give 5 "
                "to 100"
            )
        return self

    @model_validator(mode="after")
    def _unet_can_halve_the_chunk(self) -> Self:
        halvings = len(self.unet.widths) - 1
        unit = 2**halvings
        if self.denoiser == "unet" and self.head != "act" and self.chunk % unit:
            raise ValueError(
                f"model.chunk is {self.chunk}, which the U-Net cannot halve {halvings} time(s). "
                f"Give a multiple of {unit}, such as {self.chunk + -self.chunk % unit}, or fewer "
                "model.unet.widths"
            )
        return self


class ImitationConfig(SupervisedConfig):
    dataset: DemonstrationConfig = DemonstrationConfig()
    env: EnvConfig = EnvConfig()
    model: ImitationModelConfig = ImitationModelConfig()
    ema: EMAConfig = EMAConfig()
    backbone_lr: float = setting(
        1e-5,
        "Learning rate of a pretrained backbone, with `model.fine_tune`.",
        resume="tunable",
        gt=0,
    )
    warmup: int = setting(
        0, "The updates over which the learning rate rises from 0.", resume="tunable", ge=0
    )
    schedule: Literal["cosine", "constant"] = setting(
        "cosine",
        "With `cosine`, the learning rate falls to 0 at `steps`. Raising `steps` raises it again.",
        resume="tunable",
    )
    shift: int = setting(
        4,
        "In training, move pictures at random by up to this many pixels, unless the backbone is "
        "frozen.",
        ge=0,
        le=64,
    )
    task: str | None = operational(
        None, "Which of the dataset's tasks the environment is, by its text or its number."
    )
    eval_episodes: int = operational(
        20, "Episodes in each evaluation, if there is an `env.id`.", ge=0, le=100_000
    )
    eval_video: bool = operational(True, "Save a video of one episode of each evaluation.")
    rank_by: Literal["max_reward", "success", "return"] = setting(
        "max_reward", "The figure from those episodes that picks the best checkpoint."
    )

    @model_validator(mode="after")
    def _has_data_and_one_simulator(self) -> Self:
        if not self.dataset.path:
            raise ValueError("dataset.path is not set. Add dataset.path=FOLDER, of demonstrations")
        if self.env.tasks:
            raise ValueError(
                "imitation takes its tasks from the dataset, and plays one of them. In place of "
                "env.tasks, set env.id and task"
            )
        if self.env.exclusive:
            raise ValueError(
                "imitation would drive the robot with an untrained policy to evaluate it. Train "
                "without env.id, and then use rlplatform deploy"
            )
        return self

    @property
    def steps_per_decision(self) -> int:
        return self.env.action_repeat if self.env.id else self.dataset.stride

    @property
    def largest_image_side(self) -> int | None:
        return self.model.image_size

    def keys_free_in_evaluation(self) -> tuple[str, ...]:
        return "seed", "env", "dataset.episodes", "dataset.exclude", "dataset.observations"
