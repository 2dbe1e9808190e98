"""`rlplatform predict` for a classifier: pictures, videos or a dataset."""

import os
from collections.abc import Iterator, Sequence
from itertools import groupby, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from rlplatform.algorithms.classifier.model import Classifier
from rlplatform.core.console import progress_bar, table
from rlplatform.core.errors import InputError, printable
from rlplatform.core.spaces import USUAL_RANGES
from rlplatform.data import pictures
from rlplatform.data.config import SourceConfig
from rlplatform.data.formats.detect import is_dataset, open_dataset
from rlplatform.data.formats.video import VIDEO_SUFFIXES, Decoder, index_video
from rlplatform.data.frames import CameraFrames, for_a_classifier
from rlplatform.data.stats import DatasetStats, named
from rlplatform.storage import cache
from rlplatform.supervised.experiment import explain_unreadable

# Each item says where a frame is from, and holds its picture from each camera.
Frames = Iterator[tuple[dict[str, Any], dict[str, np.ndarray]]]


def predict(model: Classifier, inputs: Sequence[str]) -> tuple[dict[str, Any], str]:
    with explain_unreadable("Repair it, or leave it out."):
        rows = list(progress_bar(_score(model, _frames(model, inputs)), "Scoring", "frame"))
    answer = {"classes": model.classes, "success_class": model.success_class}
    return answer | {"threshold": model.threshold, "predictions": rows}, _as_text(model, rows)


def _score(model: Classifier, frames: Frames) -> Iterator[dict[str, Any]]:
    success = model.classes.index(model.success_class)
    for _, alike in groupby(frames, lambda frame: [(x.shape, x.dtype) for x in frame[1].values()]):
        while batch := list(islice(alike, 8)):
            found = model({name: np.stack([x[name] for _, x in batch]) for name in model.cameras})
            for (place, _), row in zip(batch, found.tolist(), strict=True):
                passes = row[success] > model.threshold
                best = max(set(range(len(row))) - {success}, key=row.__getitem__)
                verdict = {"class": model.classes[success if passes else best], "success": passes}
                yield place | verdict | {"probability": row[success], "probabilities": row}


def _frames(model: Classifier, inputs: Sequence[str]) -> Frames:
    paths = [Path(os.path.expanduser(word)) for word in inputs]  # noqa: PTH111 (never raises)
    if "" in inputs:
        raise InputError("An INPUT is empty. Give a picture, a video, a folder or a dataset.")
    if "://" in inputs[0] or is_dataset(paths[0]):
        if not all("=" in word for word in inputs[1:]):
            raise InputError("Give one dataset at a time, and after it only CAMERA=NAME.")
        return _from_dataset(model, inputs[0], dict(word.split("=", 1) for word in inputs[1:]))
    sources: dict[str, list[Path]] = {}
    for word, path in zip(inputs, paths, strict=True):
        camera, sign, rest = word.partition("=")
        if sign and not path.exists():
            camera = named(camera, model.cameras, "predict")
            path = Path(os.path.expanduser(rest))  # noqa: PTH111
        else:
            camera = model.cameras[0] if len(model.cameras) == 1 else ""
        sources.setdefault(camera, []).append(path)
    if sources.keys() != set(model.cameras):
        count, example = len(model.cameras), " ".join(f"{x}=FILE" for x in model.cameras)
        raise InputError(f"The model uses {count} cameras. Give a dataset, or {example}.")
    deep = {each.name: (each.low, each.high) not in USUAL_RANGES for each in model._inputs}
    return _side_by_side({name: _from_files(files, deep[name]) for name, files in sources.items()})


def _side_by_side(streams: dict[str, Iterator[tuple[dict[str, Any], np.ndarray]]]) -> Frames:
    for together in zip_longest(*streams.values()):
        if any(each is None for each in together):
            raise InputError("The cameras have different numbers of frames. Give each as many.")
        yield together[0][0], dict(zip(streams, (x for _, x in together), strict=True))


def _from_files(paths: list[Path], deep: bool) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
    for path in paths:
        files = [path]
        if is_dataset(path):
            raise InputError(f"{path} is a dataset. Give it alone.")
        if path.is_dir():
            kinds = (*pictures.SUFFIXES, *VIDEO_SUFFIXES)
            files = [each for each in pictures.files_under(path) if each.suffix.lower() in kinds]
        if not files:
            raise InputError(f"{path} holds no pictures, videos or dataset. Give one that does.")
        for file in files:
            if file.suffix.lower() not in VIDEO_SUFFIXES:
                yield {"file": str(file)}, pictures.read_picture(file, deep)
                continue
            video, decoder = index_video(file.absolute()), Decoder()
            for frame in range(len(video)):
                yield {"file": str(file), "frame": frame}, decoder.upright(video, frame)
            decoder.close()


def _from_dataset(model: Classifier, path: str, given: dict[str, str]) -> Frames:
    with open_dataset(config := SourceConfig(path=path)) as dataset:
        stats = DatasetStats(dataset, config)
        names = stats.cameras_for(model._inputs, given, "CAMERA=NAME, after the dataset")
        cameras = [CameraFrames(stats, name, cache.file_digest) for name in names.values()]
        stats.refuse_faults(names.values())
        images = list(map(CameraFrames.as_input, cameras, model._inputs))
        for episode in stats.episodes:
            clips = [episode.clip(name).decode() for name in names.values()]
            for frame, views in enumerate(zip(*clips, strict=False)):
                place = {"episode": episode.index, "frame": frame}
                yield place, dict(zip(names, map(for_a_classifier, views, images), strict=True))


def _as_text(model: Classifier, rows: list[dict[str, Any]]) -> str:
    """A table with a line for each picture, video or episode."""
    lines = [["INPUT", "FRAMES", "VERDICT", "HIGHEST PROBABILITY"]]
    for name, group in groupby(rows, lambda row: row.get("file", f"episode {row.get('episode')}")):
        frames = list(group)
        verdict = frames[0]["class"]
        if "frame" in frames[0]:
            hits = [row["frame"] for row in frames if row["success"]]
            verdict = f"success in {len(hits)}, first at frame {hits[0]}" if hits else "no success"
        highest = max(row["probability"] for row in frames)
        lines.append([printable(name), str(len(frames)), printable(verdict), f"{highest:.4f}"])
    return f"{table(lines)}\nA success is a probability above {model.threshold:.4f}."
