"""Saving a replay worker with a checkpoint, so that each row is written once."""

from rlplatform.experiment.interface import Checkpoint, Worker

SHARD_BYTES = 64 * 2**20
Shard = tuple[int, int, str]  # its first row, the row after its last, and its file


def save_replay(
    replay: Worker, checkpoint: Checkpoint, name: str, shards: list[Shard]
) -> list[Shard]:
    """Write the rows that `shards` lack, and return the shards that this checkpoint lists."""
    state = replay.call("state_dict").result()
    shards = [shard for shard in shards if shard[1] > state["first"]]
    for _, _, path in shards:
        checkpoint.keep_shard(path)
    per_shard = max(1, SHARD_BYTES // max(1, state["row_bytes"]))
    for start in range(shards[-1][1] if shards else state["first"], state["end"], per_shard):
        stop = min(start + per_shard, state["end"])
        rows = replay.call("read", start, stop).result()
        shards.append((start, stop, checkpoint.write_shard(f"{name}-{start}", rows)))
    checkpoint.write(name, state | {"shards": shards})
    return shards


def load_replay(replay: Worker, checkpoint: Checkpoint, name: str) -> list[Shard]:
    state = checkpoint.read(name)
    for start, _, path in state["shards"]:
        replay.call("restore_rows", start, checkpoint.read_shard(path)).result()
    replay.call("load_state_dict", state).result()
    return state["shards"]
