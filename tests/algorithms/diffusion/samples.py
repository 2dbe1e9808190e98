"""Generated features in the public datasets' layouts, and a user's own files."""

import json
import pickle
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import rlplatform
from rlplatform.algorithms.diffusion.config import ProceduresConfig
from rlplatform.algorithms.diffusion.data.reading import read_procedures
from rlplatform.algorithms.diffusion.setup import open_training_data
from rlplatform.experiment.interface import StartInfo
from rlplatform.experiment.request import resolve
from tests.helpers import ROOT

REAL = ROOT.parent / "shared/data/procedures"
needs_real = pytest.mark.skipif(not REAL.exists(), reason="the real labels are absent")
QUICK = {"name": "plan", "runtime": "local", "device": "cpu", "tracking.uri": "off"}
QUICK |= {"steps": 20, "log_every": 5, "eval_every": 10, "checkpoint_every": 10, "batch_size": 16}
QUICK |= {"model.width": 32, "model.classifier_width": 8, "train_windows": 32, "warmup": 8}
QUICK |= {"uncertainty.samples": 10, "uncertainty.windows": 2, "ema.start": 6, "ema.every": 2}
STATES = ("planner", "networks", "trainer")
TASKS = {"Tea": ["boil", "pour", "steep", "stir"], "Toast": ["slice", "heat", "butter", "eat"]}
STEPS = [step for steps in TASKS.values() for step in steps]


def train(preset="diffusion", **overrides):
    return rlplatform.run(preset, **QUICK | overrides)


def config(preset="diffusion", **overrides):
    return resolve(preset, QUICK | overrides).config


def data(path, **overrides):
    settings = config(**{"dataset.path": str(path)} | overrides)
    return open_training_data(settings, StartInfo("train", None))


def predictions(run):
    return pq.read_table(max(Path(run, "media").glob("*predictions.parquet"))).to_pydict()


def annotations(count=24):
    """Each video's task and steps. Every third has two steps swapped, which its ends betray."""
    for video in range(count):
        order = [1, 0, 2, 3] if video % 3 == 0 else [0, 1, 2, 3]
        task = video % 2
        yield video, task, [(4 * i + 0.4, 4 * i + 2.6, 4 * task + a) for i, a in enumerate(order)]


def features(steps, seed, width=16, length=None, noise=0.3):
    """A fixed vector for the step under way, and noise."""
    length = length or int(max(end for _, end, _ in steps)) + 2
    rows = noise * np.random.default_rng(seed).standard_normal((length, width), np.float32)
    for start, end, action in steps:
        rows[int(start) : int(end) + 2] += np.random.default_rng([1, action]).normal(size=width)
    return rows


def write_features(file, steps, seed=0, **options):
    """As the extractor does: a bare pickle, whatever its name says."""
    start, end, action = map(np.array, zip(*steps, strict=True))
    content = {"frames_features": features(steps, seed, **options), "num_steps": len(steps)}
    content |= {"steps_ids": action, "steps_starts": start, "steps_ends": end}
    write(file, pickle.dumps(content | {"cls": np.int64(3), "name": np.array(["a"])}))


def write(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, str | bytes):
        content = json.dumps(content)
    file.write_bytes(content if isinstance(content, bytes) else content.encode())


def public(kind, root=None):
    """A small dataset in that layout, of which the last third is the test split."""
    root, lists = Path(root or kind), ([], [])
    table = np.random.default_rng(0).normal(size=(len(STEPS), 12)).astype(np.float32)
    taxonomy = {
        (f"{task}_{700 + task}_{name}" if kind == "crosstask" else f"{task}_{name}"): {
            4 * task + place: step for place, step in enumerate(steps)
        }
        for task, (name, steps) in enumerate(TASKS.items())
    }
    for video, task, steps in annotations():
        if kind == "niv":
            name, entry = f"v{video}", {"feature": f"/far/NIV/v{video}.npy", "task_id": task}
            rows = "".join(f"{STEPS[a].upper()},{start},{end}\n" for start, end, a in steps)
            write(root / f"csvs/{name}.csv", rows)
        elif kind == "crosstask":
            name = f"{700 + task}_-v_{video}"
            entry = {"vid": f"-v_{video}", "task": str(700 + task), "length": 4}
            rows = "".join(f"{a % 4 + 1},{start},{end}\n" for start, end, a in steps)
            write(root / f"crosstask_release/annotations/{name}.csv", rows)
        else:
            name = f"{list(TASKS)[task]}_{task}_v{video}"
            marks = [{"id": str(a + 1), "segment": [s, e], "label": STEPS[a]} for s, e, a in steps]
            about = {"class": list(TASKS)[task], "recipe_type": task, "annotation": marks}
            entry = {f"v{video}": about}
        lists[video >= 16].append(entry)
        folder = "full_npy" if kind == "coin" else "processed_data"
        write_features(root / folder / f"{name}.npy", steps, video)
    names = {
        "niv": "train70.json test30.json niv_taxonomy.json niv_act_embeddings.pickle",
        "crosstask": "crosstask_release/train_list.json crosstask_release/test_list.json "
        "crosstask_taxonomy_105.json act_lang_emb.pkl",
        "coin": "coin_train_70.json coin_test_30.json coin_taxonomy.json steps_info.pickle",
    }
    embeddings = {np.int64(a + (kind != "niv")): table[a] for a in reversed(range(len(STEPS)))}
    if kind == "coin":
        embeddings = {"steps_to_embeddings": {key: x[None] for key, x in embeddings.items()}}
    contents = (*lists, taxonomy, pickle.dumps(embeddings))
    for name, content in zip(names[kind].split(), contents, strict=True):
        write(root / name, content)
    if kind == "crosstask":
        numbers = {f"{700 + a // 4}_{a % 4 + 1}": a for a in range(len(STEPS))}
        np.save(root / "crosstask_release/actions_one_hot.npy", numbers)
    return root.absolute()


def with_generated_features(folder, root, width=16, noise=0.3):
    """The real labels in `REAL / folder`, beside features made from them."""
    (root := Path(root)).mkdir(parents=True)
    for each in (REAL / folder).iterdir():
        (root / each.name).symlink_to(each)
    found = read_procedures(ProceduresConfig(path=str(root)), 3, labels_only=True)
    for seed, video in enumerate(found.videos):
        file = found.features / f"{video.name}.npy"
        write_features(file, video.steps, seed, width=width, noise=noise)
    return root.absolute()


def sheet(count=24):
    rows = [
        f"clip{video},{list(TASKS)[task]},{STEPS[action]},{start},{end}"
        for video, task, steps in annotations(count)
        for start, end, action in steps
    ]
    return "\n".join(["video,task,step,start,end", *rows, ""])


def own(root="own", count=24):
    write(Path(root, "steps.csv"), sheet(count))
    Path(root, "features").mkdir()
    for video, _, steps in annotations(count):
        np.save(Path(root, f"features/clip{video}.npy"), features(steps, video))
    return Path(root).absolute()


def picture(action, seed=0):
    """A colour for each step, in a place of its own."""
    array = np.random.default_rng(seed).integers(40, size=(48, 64, 3), dtype=np.uint8)
    array[:, : 16 * (action % 4 + 1)] += np.array([200 * (action >> i & 1) for i in range(3)], "u1")
    array[:12] += 15 * (action % 4 == 0)
    return array


def own_videos(root="own", count=8, fps=4):
    write(Path(root, "steps.csv"), sheet(count))
    for video, _, steps in annotations(count):
        with av.open(str(Path(root, f"clip{video}.mp4")), "w") as container:
            stream = container.add_stream("libx264", fps)
            stream.height, stream.width, stream.pix_fmt = 48, 64, "yuv420p"
            for frame in range(16 * fps):
                shown = picture(steps[frame // fps // 4][2], 1000 * video + frame)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(shown, format="rgb24")))
            container.mux(stream.encode())
    for action, step in enumerate(STEPS):
        Image.fromarray(picture(action)).save(f"{step}.png")
    return Path(root).absolute()
