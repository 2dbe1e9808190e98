"""What experiments that train with `Trainer` have in common."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rlplatform import Checkpoint, Experiment, InputError, Resources
from rlplatform.data.dataset import Unreadable
from rlplatform.supervised.config import SupervisedConfig
from rlplatform.supervised.pretrained import Backbone
from rlplatform.supervised.trainer import Trainer


class SupervisedExperiment(Experiment):
    """Every rank builds and runs the whole experiment. A subclass sets `trainer` in `__init__`."""

    trainer: Trainer
    backbone_shard: str | None = None  # A subclass restores this in `load`.

    @classmethod
    def resources(cls, config: SupervisedConfig) -> Resources:
        return Resources(ranks=config.workers)

    def advance(self, target: int) -> tuple[int, Mapping[str, float]]:
        metrics = self.trainer.update()
        return self.trainer.step, metrics

    def save_backbone(self, checkpoint: Checkpoint, backbone: Backbone | None) -> str | None:
        """Write the backbone once, as a shard that later checkpoints share, and return its key."""
        if self.backbone_shard:
            checkpoint.keep_shard(self.backbone_shard)
        elif backbone:
            self.backbone_shard = checkpoint.write_shard("backbone", backbone.state_dict())
        return self.backbone_shard

    def close(self) -> None:
        self.trainer.close()


@contextmanager
def explain_unreadable(remedy: str) -> Iterator[None]:
    """Turn a failure to read an input file into an `InputError` that names the file."""
    try:
        yield
    except Unreadable as error:
        raise InputError(f"{error}. {remedy}") from None
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
