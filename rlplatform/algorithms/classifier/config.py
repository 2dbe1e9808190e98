"""The classifier's settings."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, model_validator

from rlplatform.config.base import Section, setting
from rlplatform.data.config import SUCCESS_FRAMES, Names, SourceConfig, check_success_frames
from rlplatform.supervised.config import SMALL_CNN, SupervisedConfig


def _as_text(value: object) -> object:
    return str(value).lower() if isinstance(value, bool | int | float) else value


def _only_success(value: object) -> object:
    if value is not None and str(value).lower() != "success":
        raise ValueError("use success, or name a column of labels as dataset.label")
    return value and "success"


class LabelledConfig(SourceConfig):
    cameras: Names = setting(
        None, "The cameras to use, in order. By default, all with 8-bit pictures, or else all."
    )
    stride: int = setting(1, "Keep every nth frame, counted back from an episode's last.", ge=1)
    label: str | None = setting(None, "The column of labels. By default, `next.reward`.")
    label_threshold: float | None = setting(
        None, "A value of that column above this is a success. Dense rewards need it."
    )
    label_shift: int = setting(
        0, "Each frame takes the label from this many rows earlier in its episode.", ge=-100, le=100
    )
    labels: str | None = setting(
        None,
        "A CSV file with each episode's first successful frame, used instead of a column.",
        resume="operational",
        path=True,
        min_length=1,
    )
    reward: Annotated[Literal["success"] | None, BeforeValidator(_only_success)] = setting(
        None,
        "`success` says that every episode ends in success, so that no labels are needed. If a "
        "column is called so, it gives the labels.",
    )
    success_frames: int | None = setting(None, SUCCESS_FRAMES, ge=1, le=10**6)
    unlabelled_share: float = setting(
        0.25,
        "With `dataset.reward=success`, the share of each episode's earlier frames that is left "
        "out, just before those, because the task may already be done.",
        ge=0,
        lt=1,
    )
    success: Annotated[str | None, BeforeValidator(_as_text)] = setting(
        None,
        "The success class. By default, the highest label, or a folder with a name like `success`.",
    )
    validation: float = setting(
        0.2, "Share of the episodes that pick the best checkpoint and the threshold.", gt=0, lt=1
    )
    test: float = setting(
        0.2, "Share of the episodes that are scored once, at the end.", ge=0, lt=1
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.validation + self.test >= 1:
            raise ValueError(
                "dataset.validation and dataset.test leave nothing to train on. Lower one"
            )
        if self.labels and (self.label or self.label_threshold is not None):
            raise ValueError("dataset.labels replaces dataset.label and its threshold. Set one")
        labelled = self.label or self.labels or self.label_threshold is not None or self.label_shift
        if self.reward and labelled:
            raise ValueError(
                "dataset.reward=success replaces dataset.labels and dataset.label, with their "
                "threshold and shift. Leave those out, or set dataset.reward=null"
            )
        check_success_frames(self.reward, self.success_frames)
        return self

    @property
    def _needs_the_files_rate(self) -> bool:
        return False  # A classifier sees one frame at a time.


class ClassifierModelConfig(Section):
    backbone: str = setting(
        "microsoft/resnet-18",
        "A ResNet, ConvNeXt, ViT or DINOv2 for `transformers`, by its name on the Hub or its "
        "folder; or `cnn`, a small network that is trained from scratch.",
        min_length=1,
    )
    fine_tune: bool = setting(False, "Train a pretrained backbone too.")
    image_size: int = setting(
        128, "Pictures are shrunk until their longer side has this many pixels.", ge=16, le=2048
    )
    hidden: int = setting(256, "Width of the head's hidden layer.", ge=2, le=8192)
    dropout: float = setting(0.1, "Dropout rate of the hidden layer.", resume="tunable", ge=0, lt=1)

    @property
    def frozen(self) -> bool:
        return self.backbone != SMALL_CNN and not self.fine_tune


class ClassifierConfig(SupervisedConfig):
    dataset: LabelledConfig = LabelledConfig()
    model: ClassifierModelConfig = ClassifierModelConfig()
    backbone_lr: float = setting(
        1e-5,
        "Learning rate of a pretrained backbone, with `model.fine_tune`.",
        resume="tunable",
        gt=0,
    )
    shift: int = setting(
        4, "In training, move pictures at random by up to this many pixels.", ge=0, le=64
    )
    views: int = setting(
        3,
        "With a frozen backbone, how many shifted copies to embed of frames near a label change.",
        ge=1,
        le=32,
    )
    false_positive_rate: float = setting(
        0.01,
        "The threshold accepts at most this share of the unsuccessful validation frames.",
        ge=0,
        lt=1,
    )
    sample_pictures: int = setting(
        24,
        "How many validation predictions to plot at the end, the worst first.",
        resume="operational",
        ge=0,
        le=240,
    )
    latency: bool = setting(
        False, "At the end, time the model on single frames.", resume="operational"
    )

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if not self.dataset.path:
            raise ValueError(
                "dataset.path is not set. Add dataset.path=FOLDER: a dataset with cameras, or a "
                "folder of pictures for each class"
            )
        return self

    def keys_free_in_evaluation(self) -> tuple[str, ...]:
        return "seed", "dataset"
