"""Picture files as people save them: any size, greyscale, with alpha, or turned by a tag."""

import logging
import re
import warnings
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from rlplatform.data.dataset import Unreadable
from rlplatform.data.formats.files import MAX_PIXELS, reading

log = logging.getLogger(__name__)
SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif")
_FORMATS = ["JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF"]


def read_picture(path: Path, deep: bool = False) -> np.ndarray:
    """Upright RGB, as [h, w, 3] of uint8. What is transparent becomes white.

    With `deep`, a grey picture of more than 8 bits keeps its own values, as [h, w, 1].
    """
    with reading(path, "a picture"), warnings.catch_warnings(action="ignore"):
        with Image.open(path, formats=_FORMATS) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise Unreadable(path, "is larger than 8192×8192, the limit")
            picture = ImageOps.exif_transpose(stored)
        if picture.mode.startswith(("I", "F")):  # Pillow would cut their values off at 255.
            if deep:
                return np.asarray(picture)[..., None]
            picture = Image.fromarray(_eight_bits(np.asarray(picture), path))
        if picture.has_transparency_data:
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA"))
        return np.asarray(picture.convert("RGB"))


def _eight_bits(values: np.ndarray, path: Path) -> np.ndarray:
    low, high = float(values.min()), float(values.max())
    floats = values.dtype.kind == "f"
    if not (low >= 0 and high <= (255 if floats else 65535)):
        raise Unreadable(path, f"has values from {low:g} to {high:g}. Save it with 8 or 16 bits")
    if floats and high <= 1:
        return (255 * values).round().astype(np.uint8)
    picture = (values.round() if floats else values >> 8).astype(np.uint8)
    if high > 0 and picture.max() < 32:
        _warn_of_dim_pictures(path.parent)
    return picture


@cache
def _warn_of_dim_pictures(folder: Path) -> None:
    log.warning(
        f"Pictures in {folder} have more than 8 bits, and use so little of their range that they "
        "are read as nearly black. If they hold depth, scale them to 8 bits first."
    )


def files_under(folder: Path) -> list[Path]:
    """List the files at any depth, without system files, and with `2.jpg` before `10.jpg`."""
    found = [
        path
        for path in folder.rglob("*")
        if not any(map(is_system_file, path.relative_to(folder).parts)) and not path.is_dir()
    ]
    return sorted(found, key=lambda path: natural_order(str(path)))


def is_system_file(name: str) -> bool:
    return name.startswith((".", "__", "@")) or name.lower() in ("thumbs.db", "desktop.ini")


def natural_order(text: str) -> tuple[str, str]:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), text.casefold()), text
