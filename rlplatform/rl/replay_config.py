"""The settings of the replay buffer."""

from pydantic import field_validator

from rlplatform.config.base import Section, setting
from rlplatform.config.schedules import Fraction


class ReplayConfig(Section):
    capacity: int = setting(
        100_000,
        "Rows held. An episode takes one for each decision, and one more for each piece that it "
        "arrives in.",
        ge=32,
    )
    memory_gb: float | None = setting(
        None,
        "Gigabytes of pictures to keep in memory. When there are more, they all go to disk. The "
        "default is a quarter of the machine's memory.",
        resume="operational",
        ge=0,
        le=1e9,
    )
    # It is not declared as a path, because every node of a cluster would then have to share it.
    folder: str | None = setting(
        None,
        "A folder on a fast local disk, for pictures beyond `memory_gb`. The default is the "
        "cache's folder.",
        resume="operational",
        min_length=1,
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

    @field_validator("folder")
    @classmethod
    def _on_a_disk(cls, folder: str | None) -> str | None:
        if folder and "://" in folder:
            raise ValueError("pictures are mapped into memory, so give a folder on a disk")
        return folder
