"""Video at real size: `python -m benchmarks.video encodings VIDEO...`, or `training VIDEO`.

`encodings` compares the compressed cache with JPEG frames, and with seeking in the video itself.
`training` trains on two cameras, for which every episode shows VIDEO beside random states and
actions. The episodes link to one file, but each is decoded and cached as if it were its own.
"""

import argparse
import io
import json
import math
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from rlplatform.data.formats.video import Decoder, index_video
from rlplatform.runs.metrics import read_rows
from rlplatform.storage.parts import PartedEntry
from rlplatform.storage.store import Store
from tests.data.files import V2
from tests.helpers import COMMAND

CAMERAS = "observation.images.top", "observation.images.wrist"
TRAINING = (
    "run imitation name=video runtime=local tracking.uri=off dataset.cache=compressed "
    "dataset.holdout=0 model.backbone=cnn model.image_size=null batch_size=4 threads=1 steps=40 "
    "log_every=5"
)
READS = 64  # random frames that are timed, one at a time


def compare_encodings(path: Path) -> None:
    video, decoder = index_video(path), Decoder()
    pictures = np.stack([decoder.picture(video, row) for row in range(len(video))])
    rows = np.random.default_rng(0).integers(len(video), size=READS).tolist()

    def report(name: str, size: int, read: Callable[[int], np.ndarray]) -> None:
        began = time.process_time()
        found = [read(row) for row in rows]
        seconds = (time.process_time() - began) / READS
        errors = (x.astype(np.float32) - pictures[row] for x, row in zip(found, rows, strict=True))
        squared = np.mean([np.square(each).mean() for each in errors])
        psnr = 10 * math.log10(255**2 / squared) if squared else math.inf
        print(f"  {name}: ×{size / path.stat().st_size:.2f}, {psnr:.1f} dB, {1e3 * seconds:.1f} ms")

    print(
        f"{video.codec} {list(pictures.shape[:3])} with {len(video.keyframes)} keyframes. Raw "
        f"frames take {pictures.nbytes / path.stat().st_size:.0f} times the video's size."
    )
    report("the video itself", path.stat().st_size, lambda row: decoder.picture(video, row))
    jpegs = [io.BytesIO() for _ in pictures]
    for picture, file in zip(pictures, jpegs, strict=True):
        Image.fromarray(picture).save(file, "JPEG", quality=90, optimize=True)
    report("JPEG", sum(x.tell() for x in jpegs), lambda row: np.asarray(Image.open(jpegs[row])))
    frames = pictures.transpose(0, 3, 1, 2)
    layout, parts = {"frames": (frames.shape, "uint8")}, [(str(path), len(frames))]
    entry = PartedEntry({}, layout, None, parts, lambda _: [(0, frames)], "", codec="h264")
    entry.build()
    ((pack, _),), cached = entry.parts.places.values(), entry.parts.load()
    report("the compressed cache", bytes_in(pack), lambda row: cached[row].transpose(1, 2, 0))


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def write_dataset(root: Path, video: Path, episodes: int) -> None:
    seconds, generator = index_video(video).seconds, np.random.default_rng(0)
    length, listing = len(seconds), []
    for episode in range(episodes):
        columns = {
            "observation.state": list(generator.random((length, 6), np.float32)),
            "action": list(generator.random((length, 6), np.float32)),
            "timestamp": seconds,
            "episode_index": [episode] * length,
        }
        place = {"episode_chunk": episode // 1000, "episode_index": episode}
        (file := root / V2["data_path"].format(**place)).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), file)
        for camera in CAMERAS:
            file = root / V2["video_path"].format(**place, video_key=camera)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.hardlink_to(video)
        listing.append(json.dumps({"episode_index": episode, "length": length}))
    shape = Decoder().picture(index_video(video), 0).shape
    features = {camera: {"dtype": "video", "shape": shape} for camera in CAMERAS}
    features |= {x: {"dtype": "float32", "shape": [6]} for x in ("observation.state", "action")}
    info = {"codebase_version": "v2.1", "fps": round(1 / seconds[1]), "chunks_size": 1000}
    (root / "meta").mkdir()
    (root / "meta/info.json").write_text(json.dumps(info | V2 | {"features": features}))
    (root / "meta/episodes.jsonl").write_text("\n".join(listing))


def train(folder: Path, video: Path, episodes: int) -> int:
    """Print one run's figures, from an empty cache. Return its peak of resident memory."""
    write_dataset(folder / "data", video, episodes)
    command = [*COMMAND, *TRAINING.split(), f"dataset.path={folder}/data", f"storage={folder}"]
    environment = os.environ | {"RLPLATFORM_CACHE": str(folder / "cache")}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as run:
        _, status, usage = os.wait4(run.pid, 0)
    assert status == 0
    # Nothing can be loaded ahead of the first update, so the first row is left out.
    rows = [row for row in read_rows(Store.open(str(folder)) / "video") if "time/wait" in row][1:]
    wait, update = (sum(row[key] for row in rows) for key in ("time/wait", "time/update"))
    cache, videos = bytes_in(folder / "cache"), bytes_in(folder / "data/videos")
    print(
        f"{episodes * len(index_video(video))} frames: {videos / 1e6:.0f} MB of video, "
        f"{cache / 1e6:.0f} MB of cache (×{cache / videos:.2f}), {usage.ru_maxrss * 1024 / 1e6:.0f}"
        f" MB of memory, {usage.ru_utime + usage.ru_stime:.0f} s of CPU time. The learner waits "
        f"for {wait / (wait + update):.2%} of a step.",
        flush=True,
    )
    return usage.ru_maxrss  # in KiB on Linux, with the mapped pages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["encodings", "training"])
    parser.add_argument("videos", type=Path, nargs="+")
    parser.add_argument("--frames", type=int, default=20_000, help="of the larger dataset")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.what == "encodings":
            os.environ["RLPLATFORM_CACHE"] = scratch
            for path in arguments.videos:
                compare_encodings(path)
            return
        (video := Path(scratch, "video.mp4")).write_bytes(arguments.videos[0].read_bytes())
        episodes = math.ceil(arguments.frames / 10 / len(index_video(video)))
        small, large = (train(Path(scratch, f"x{n}"), video, n * episodes) for n in (1, 10))
        print(f"Ten times the frames take {large / small:.2f} times the memory.")


if __name__ == "__main__":
    main()
