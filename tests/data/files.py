"""Small synthetic datasets in other people's formats. Every value says where it belongs.

Frame f of episode e has the number 64e + f. It is the state's first value, and the picture's bits.
"""

import io
import json
from pathlib import Path

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from rlplatform.data.config import DatasetConfig
from rlplatform.data.formats.detect import open_dataset
from rlplatform.data.inspection import inspect
from rlplatform.rl.transitions import prepare_transitions

CAMERA = "observation.images.top"
V2 = {
    "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
}
V3 = {
    "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}
V3_VIDEO = f"videos/{CAMERA}/chunk-000/file-000.mp4"
V3_EPISODES = "meta/episodes/chunk-000/file-000.parquet"


def numbers(episode, length):
    return list(range(64 * episode, 64 * episode + length))


def picture(number):
    """[48, 64, 3], as twelve blocks that survive any codec."""
    bits = (number >> np.arange(12)).reshape(3, 4) & 1
    return (30 + 190 * bits).astype(np.uint8).repeat(16, 0).repeat(16, 1)[..., None].repeat(3, 2)


def number_in(image):
    bits = image.reshape(3, image.shape[0] // 3, 4, -1).mean((1, 3)) > 125
    return int((bits.ravel() << np.arange(12)).sum())


def encoded(image, format="PNG"):
    Image.fromarray(image).save(file := io.BytesIO(), format)
    return file.getvalue()


def write_video(path, shown, fps=30, codec="libx264", ticks=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, fps, {"g": "12"})
        stream.height, stream.width, stream.pix_fmt = 48, 64, "yuv420p"
        for position, number in enumerate(shown):
            frame = av.VideoFrame.from_ndarray(picture(number), format="rgb24")
            frame.pts = ticks[position] if ticks else position
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def lerobot(root, version="v3.0", camera="video", lengths=(5, 7, 6), fps=30, codec="libx264"):
    """The first action is the frame's index over 100, and the last frame alone has a reward."""
    root, shared = Path(root), version == "v3.0"
    templates = V3 if shared else V2
    tables, listing, start = [], [], 0
    for episode, length in enumerate(lengths):
        ids, frame = numbers(episode, length), np.arange(length)
        columns = {
            "observation.state": pa.array([[n, -n] for n in ids], pa.list_(pa.float32(), 2)),
            "action": pa.array([[f / 100, 0.5] for f in frame], pa.list_(pa.float32())),
            "next.reward": (frame == length - 1).astype(np.float32),
            "next.done": frame == length - 1,
            "timestamp": (frame / fps).astype(np.float32),
            "frame_index": frame,
            "episode_index": np.full(length, episode),
            "index": start + frame,
            "task_index": np.zeros(length, int),
        }
        if camera == "png":
            columns[CAMERA] = [{"bytes": encoded(picture(n)), "path": "x.png"} for n in ids]
        elif camera == "binary":
            columns[CAMERA] = [encoded(picture(n)) for n in ids]
        elif camera == "array":
            kind = pa.list_(pa.list_(pa.list_(pa.uint8())))
            columns[CAMERA] = pa.array([picture(n).tolist() for n in ids], kind)
        tables.append(pa.table(columns))
        listing.append({"episode_index": episode, "tasks": ["count"], "length": length})
        if shared:
            for prefix in ("data", f"videos/{CAMERA}"):
                listing[-1] |= {f"{prefix}/chunk_index": 0, f"{prefix}/file_index": 0}
            listing[-1][f"videos/{CAMERA}/from_timestamp"] = start / fps
            listing[-1][f"videos/{CAMERA}/to_timestamp"] = (start + length) / fps
        else:
            place = {"episode_chunk": episode // 2, "episode_index": episode, "video_key": CAMERA}
            write_table(root / V2["data_path"].format(**place), tables[-1])
            if camera == "video":
                write_video(root / V2["video_path"].format(**place), ids, fps, codec)
        start += length

    (root / "meta").mkdir(parents=True, exist_ok=True)
    if shared:
        write_table(root / "data/chunk-000/file-000.parquet", pa.concat_tables(tables))
        write_table(root / V3_EPISODES, pa.Table.from_pylist(listing))
        write_table(root / "meta/tasks.parquet", pa.table({"task_index": [0], "task": ["count"]}))
        if camera == "video":
            shown = [n for episode, length in enumerate(lengths) for n in numbers(episode, length)]
            write_video(root / V3_VIDEO, shown, fps, codec)
    else:
        (root / "meta/episodes.jsonl").write_text("".join(json.dumps(e) + "\n" for e in listing))
        (root / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "count"}\n')
    scalars = {"next.reward": "float32", "next.done": "bool", "timestamp": "float32"}
    scalars |= dict.fromkeys(["frame_index", "episode_index", "index", "task_index"], "int64")
    features = {name: {"dtype": dtype, "shape": [1]} for name, dtype in scalars.items()}
    features |= {
        name: {"dtype": "float32", "shape": [2]} for name in ("observation.state", "action")
    }
    if camera:
        dtype = {"video": "video", "array": "uint8"}.get(camera, "image")
        features[CAMERA] = {"dtype": dtype, "shape": [48, 64, 3]}
    info = {"codebase_version": version, "fps": fps, "chunks_size": 2, "features": features}
    info |= templates | {"total_episodes": len(lengths), "total_frames": start}
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def write_table(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=11)


def edit_rows(path, change):
    """`change` alters the list of rows in place."""
    rows = pq.read_table(path).to_pylist()
    change(rows)
    write_table(path, pa.Table.from_pylist(rows))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def minari(root, format="hdf5", jpeg=True, lengths=(4, 6, 3) + (2,) * 8):
    """A dict of a matrix, a picture and a tuple. Even episodes terminate."""

    def box(shape, dtype="float32", bound=np.inf):
        low, high = (np.full(shape, each).tolist() for each in (-bound, bound))
        return {"type": "Box", "dtype": dtype, "shape": shape, "low": low, "high": high}

    pair = {"type": "Tuple", "subspaces": [box([1]), {"type": "Discrete", "start": 0, "n": 3}]}
    parts = {"matrix": box([2, 2]), "image": box([48, 64, 3], "uint8", 255), "pair": pair}
    (data := Path(root, "data")).mkdir(parents=True)
    meta = {
        "data_format": format,
        "total_episodes": len(lengths),
        "total_steps": sum(lengths),
        "observation_space": json.dumps({"type": "Dict", "subspaces": parts}),
        "action_space": json.dumps(box([2], bound=2)),
    }
    (data / "metadata.json").write_text(json.dumps(meta))
    for episode, length in enumerate(lengths):
        ids = np.array(numbers(episode, length + 1))
        images = [encoded(picture(n), "JPEG") if jpeg else picture(n) for n in ids]
        matrix = (ids[:, None, None] * np.ones((2, 2))).astype(np.float32)
        last = np.arange(length) == length - 1
        steps = {
            "actions": np.ones((length, 2), np.float32),
            "rewards": np.arange(length, dtype=float),
            "terminations": last & (episode % 2 == 0),
            "truncations": last & (episode % 2 == 1),
        }
        if format == "hdf5":
            with h5py.File(data / "main_data.hdf5", "a") as file:
                group = file.create_group(f"episode_{episode}")
                group.update(steps)
                group["observations/matrix"] = matrix
                group["observations/pair/_index_0"] = matrix[:, 0, :1]
                group["observations/pair/_index_1"] = ids % 3
                if jpeg:
                    kind = h5py.vlen_dtype(np.uint8)
                    stored = group.create_dataset("observations/image", (length + 1,), kind)
                    for row, image in enumerate(images):
                        stored[row] = np.frombuffer(image, np.uint8)
                else:
                    group["observations/image"] = np.stack(images)
            continue

        def flat(x):
            return pa.FixedSizeListArray.from_arrays(x.ravel(), x[0].size)

        pair = pa.StructArray.from_arrays([flat(matrix[:, 0, :1]), ids % 3], ["0", "1"])
        seen = [flat(matrix), pa.array(images) if jpeg else flat(np.stack(images)), pair]
        padded = {name: np.concatenate([x, 0 * x[:1]]).astype(x.dtype) for name, x in steps.items()}
        observations = pa.StructArray.from_arrays(seen, list(parts))
        table = pa.table(
            padded | {"actions": flat(padded["actions"]), "observations": observations}
        )
        (folder := data / str(episode)).mkdir()
        if format == "parquet":
            pq.write_table(table, folder / "part-0.parquet")
        else:
            with pa.ipc.new_file(folder / "part-0.arrow", table.schema) as writer:
                writer.write_table(table)
    return Path(root)


def d4rl(path, rows=10, **arrays):
    """Row r has the observation r and the reward 1. A list of rows stands for their flags."""
    with h5py.File(path, "w") as file:
        usual = {
            "observations": np.arange(rows, dtype=np.float32)[:, None],
            "actions": np.linspace(-1, 1, rows, dtype=np.float32)[:, None],
            "rewards": np.ones(rows),
            "terminals": [],
        }
        for name, value in (usual | arrays).items():
            if value is not None:
                file[name] = np.isin(np.arange(rows), value) if isinstance(value, list) else value
    return Path(path)


def report(path, **settings):
    return inspect(DatasetConfig(path=str(path), **settings))


def shown(path, camera=CAMERA, **settings):
    """The numbers in each episode's pictures."""
    config = DatasetConfig(path=str(path), **settings)
    with open_dataset(config) as dataset:
        episodes = [episode for episode in dataset.episodes if config.takes(episode.index)]
        return {e.index: list(map(number_in, e.clip(camera).decode())) for e in episodes}


def prepared(path, target=None, image_size=None, **settings):
    config = DatasetConfig(path=str(path), **{"holdout": 0} | settings)
    return prepare_transitions(config, target, image_size, 0)


def assert_aligned(rows):
    """Each row that training would see has the picture that belongs with its state."""
    pictures = [number_in(image.transpose(1, 2, 0)) for image in rows["observation/image0"]]
    assert pictures == rows["observation/state"][:, 0].tolist()
