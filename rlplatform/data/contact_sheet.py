"""One picture of a dataset: a row of frames for each camera, in a few episodes."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from einops import rearrange
from PIL import Image, ImageDraw, ImageOps

from rlplatform.core.errors import InputError
from rlplatform.core.spaces import image_axes
from rlplatform.data.config import SourceConfig
from rlplatform.data.dataset import RecordedEpisode, Unreadable
from rlplatform.data.stats import DatasetStats, named

ROWS, FRAMES, SIDE, CAPTION = 12, 8, 160, 14


def save_contact_sheet(survey: DatasetStats, config: SourceConfig, path: Path) -> None:
    """With `dataset.crop` drawn as a box."""
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise InputError(f"--sheet is {path}. Give a file that ends in .png or .jpg.")
    if not survey.cameras:
        survey.refuse_faults(survey.dataset.cameras)
        raise InputError("--sheet needs a camera, and the dataset has none. Leave it out.")
    crops = {named(name, survey.cameras, "dataset.crop"): box for name, box in config.crop.items()}
    chosen = _spread(len(survey.episodes), max(1, ROWS // len(survey.cameras)))
    rows = [(survey.episodes[index], camera) for index in chosen for camera in survey.cameras]

    sheet = Image.new("RGB", (FRAMES * SIDE, len(rows) * (SIDE + CAPTION)), "white")
    draw, top = ImageDraw.Draw(sheet), 0
    for episode, camera in rows:
        draw.text((2, top + 1), f"episode {episode.index}, {camera!a}", "black")
        top, height = top + CAPTION, 0
        for column, (frame, picture) in enumerate(_frames(episode, camera)):
            if camera in crops:
                y, x, h, w = crops[camera]
                line = max(1, max(picture.size) // 80)
                ImageDraw.Draw(picture).rectangle((x, y, x + w - 1, y + h - 1), None, "red", line)
            small = ImageOps.contain(picture, (SIDE - 2, SIDE - 2))
            sheet.paste(small, (column * SIDE + 1, top))
            draw.text(
                (column * SIDE + 4, top + 2),
                str(frame),
                "white",
                stroke_width=1,
                stroke_fill="black",
            )
            height = max(height, small.height)
        top += height
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        sheet.crop((0, 0, sheet.width, top + 2)).save(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another file.") from None


def _frames(episode: RecordedEpisode, camera: str) -> Iterator[tuple[int, Image.Image]]:
    with suppress(Unreadable):  # The report names it.
        clip = episode.clip(camera)
        wanted = _spread(clip.count, FRAMES)
        for frame, array in enumerate(clip.decode()):
            if frame in wanted and (axes := image_axes(array.shape, "uint8")):
                channels = " ".join(axis for axis in "kc" if axis in axes)
                array = rearrange(array, f"{axes} -> h w ({channels})")
                rgb = array[..., :3] if array.shape[2] >= 3 else array[..., [0, 0, 0]]
                yield frame, Image.fromarray(np.ascontiguousarray(rgb))


def _spread(count: int, most: int) -> list[int]:
    return np.unique(np.linspace(0, count - 1, most).round()).astype(int).tolist()
