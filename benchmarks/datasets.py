"""What the cache gains and costs: `python -m benchmarks.datasets PATH`.

PATH is a LeRobot v2 dataset with video, or a D4RL file. It is cached as it is and as ten copies of
itself. With video, random windows from the cache are also timed against seeking for each one.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from rlplatform.data.config import DatasetConfig
from rlplatform.data.formats.lerobot_metadata import Metadata
from rlplatform.data.formats.video import Decoder, index_video
from rlplatform.nn.prepare import as_tensor, prepare_image
from rlplatform.rl.mixed_replay import MixedReplay
from rlplatform.rl.transitions import Transitions, prepare_transitions

HORIZON, BATCH, IMAGE_SIZE = 5, 256, 84


def multiply(source: Path, target: Path, copies: int) -> Path:
    if source.is_file():
        with h5py.File(source) as one, h5py.File(target, "w") as many:
            many.update({k: np.concatenate([v[:]] * copies) for k, v in one.items() if v.shape})
        return target
    meta = Metadata(source)
    (target / "meta").mkdir(parents=True)
    listing = []
    for index, (file, episode) in enumerate(list(meta.data_files()) * copies):
        table = pq.read_table(file).drop_columns("episode_index")
        table = table.append_column("episode_index", pa.array([index] * len(table)))
        if "next.reward" not in table.column_names:  # Its values make no difference to the time.
            table = table.append_column("next.reward", pa.array(np.arange(len(table), dtype="f4")))
        pairs = zip(meta.files_of(episode), meta.files_of(index), strict=True)
        for old, new in pairs:
            (new := target / new.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            if old == file:
                pq.write_table(table, new)
            elif old.exists():
                shutil.copy(old, new)
        listing.append(json.dumps({"episode_index": index, "length": len(table)}))
    (target / "meta/episodes.jsonl").write_text("\n".join(listing))
    shutil.copy(meta.file, target / "meta")
    return target


def own_memory() -> int:
    """Resident bytes that are not mapped from a file. Linux only."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith("RssAnon")).split()[1])


def cache_and_sample(path: Path) -> tuple[float, int, Transitions]:
    """Seconds to check and cache it, and the peak of memory through that and 50 batches."""
    torch.set_num_threads(1)
    peak, done = [own_memory()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            peak[0] = max(peak[0], own_memory())

    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    cached = prepare_transitions(DatasetConfig(path=str(path), holdout=0), None, IMAGE_SIZE, 0)
    seconds = time.perf_counter() - began
    replay = MixedReplay(cached, True, 32, HORIZON, 0.6, 0.4)
    for seed in range(50):
        replay.sample(seed, 1, BATCH, BATCH)
    done.set()
    return seconds, peak[0], cached


def compare_with_seeking(root: Path, cached: Transitions) -> None:
    """The videos are indexed and open beforehand, and one seek serves a whole window."""
    torch.set_num_threads(1)
    replay, generator = MixedReplay(cached, True, 32, HORIZON, 0.6, 0.4), np.random.default_rng(0)
    videos = [(index_video(path), Decoder()) for path in sorted(root.rglob("*.mp4"))]
    image = next(each for each in cached.spaces.inputs if each.kind == "image")
    sides = cached.load()["observation/image0"].shape[2:]

    def from_cache() -> float:
        began = time.perf_counter()
        replay.sample(int(generator.integers(2**31)), 1, BATCH, BATCH)
        return (time.perf_counter() - began) / BATCH / len(cached.images)

    def from_video(windows: int = 32) -> tuple[float, float]:
        decoding = resizing = 0.0
        for _ in range(windows):
            video, decoder = videos[generator.integers(len(videos))]
            first, began = generator.integers(len(video) - HORIZON), time.perf_counter()
            frames = [decoder.picture(video, first + t) for t in range(HORIZON + 1)]
            decoded = time.perf_counter()
            prepare_image(as_tensor(np.stack(frames)), image, sides)
            decoding, resizing = (
                decoding + decoded - began,
                resizing + time.perf_counter() - decoded,
            )
        return decoding / windows, resizing / windows

    rounds = [(from_cache(), *from_video()) for _ in range(6)][1:]
    cache, decoding, resizing = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"a window: {1e3 * cache:.3f} ms from the cache, {1e3 * decoding:.1f} ms to seek and "
        f"decode ({decoding / cache:.0f} times as long), and {1e3 * resizing:.1f} ms more to resize"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    source = parser.parse_args().path.absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["RLPLATFORM_CACHE"] = str(Path(scratch, "cache"))
        figures = []
        for copies in (1, 10):
            path = multiply(source, Path(scratch, f"x{copies}"), copies)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                seconds, memory, cached = fresh.submit(cache_and_sample, path).result()
            arrays = cached.load()
            print(
                f"{len(arrays['reward'])} rows: {seconds:.1f} s, {memory / 1e6:.0f} MB of memory, "
                f"{sum(each.nbytes for each in arrays.values()) / 1e6:.0f} MB of cache"
            )
            figures.append((seconds, memory))
        times, memories = np.divide(*figures[::-1])
        print(f"ten times the data: {times:.1f} times the time, {memories:.2f} times the memory")
        if cached.images:
            compare_with_seeking(path, cached)


if __name__ == "__main__":
    main()
