"""The settings of the replay buffer."""

from rlplatform.config.base import Section, setting
from rlplatform.config.schedules import Fraction


class ReplayConfig(Section):
    capacity: int = setting(
        100_000, "Rows held. An episode takes one for each decision, and one more.", ge=32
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
