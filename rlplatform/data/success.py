"""What `dataset.reward=success` says: that every episode ends in success."""

from rlplatform.core.errors import InputError
from rlplatform.data.dataset import name_episodes
from rlplatform.data.stats import DatasetStats


def final_successes(stats: DatasetStats, reward: str | None, frames: int | None) -> int:
    """How many frames at the end of every episode are a success, or 0 if a column has to say.

    The word may also be a column's name, or the end of one. That column then counts, unless the
    number of `frames` is given.
    """
    if not reward or reward.lower() != "success":
        return 0
    names, endings = {*stats.columns, *stats.dataset.declared}, (f".{reward}", f"/{reward}")
    if not frames and any(name == reward or name.endswith(endings) for name in names):
        return 0
    frames = frames or 1
    if short := [episode.index for episode in stats.episodes if episode.frames <= frames]:
        raise InputError(
            f"dataset.reward=success takes the last {frames} frame(s) of every episode for its "
            f"success, and nothing comes before them in {name_episodes(short)}. Name what is too "
            f"short in dataset.exclude{', or lower dataset.success_frames' if frames > 1 else ''}."
        )
    return frames
