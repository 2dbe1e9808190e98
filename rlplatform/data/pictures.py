"""Picture files as people save them: any size, greyscale, with alpha, or turned by a tag."""

import re
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from rlplatform.data.dataset import Unreadable
from rlplatform.data.formats.files import MAX_PIXELS, reading

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif")
_FORMATS = ["JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF"]


def read_picture(path: Path) -> np.ndarray:
    """Upright RGB, as [h, w, 3] of uint8. What is transparent becomes white."""
    with reading(path, "a picture"), warnings.catch_warnings(action="ignore"):
        with Image.open(path, formats=_FORMATS) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise Unreadable(path, "is larger than 8192×8192, the limit")
            picture = ImageOps.exif_transpose(stored)
        if picture.mode.startswith("I"):  # Pillow would cut 16 bits off at 255.
            picture = Image.fromarray((np.asarray(picture) >> 8).clip(0, 255).astype(np.uint8))
        if picture.has_transparency_data:
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA"))
        return np.asarray(picture.convert("RGB"))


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
