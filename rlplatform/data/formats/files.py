"""Reading files that other people wrote, and saying what is wrong with them."""

import io
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from rlplatform.core.errors import brief
from rlplatform.data.dataset import Unreadable

MAX_JSON_BYTES = 256 * 2**20
MAX_PIXELS = 8192 * 8192
MAX_EPISODES = 10_000_000
MAX_EPISODE_BYTES = 2 * 2**30  # of one column in one episode
DEPTH = "holds depth, which is not an RGB picture"


def inside(root: Path, relative: str, named_by: Path) -> Path:
    """Resolve a path from metadata, refusing any outside `root`. Symbolic links are allowed."""
    path = PureWindowsPath(relative)  # It understands both kinds of slash, and drive letters.
    if path.anchor or ".." in path.parts or "\0" in relative:
        raise Unreadable(named_by, f"names {brief(relative)}, outside the dataset's folder")
    return root.joinpath(*path.parts)


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turn whatever a library raises on a damaged file into `Unreadable`."""
    try:
        yield
    except Unreadable:
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        fallback = f"cannot be read as {kind} ({reason.splitlines()[0][:120]})"
        raise Unreadable(path, _diagnose(path) or fallback) from None


def read_bytes(path: Path, most: int) -> bytes:
    if not path.is_file():
        raise Unreadable(path, "is missing")
    if path.stat().st_size > most:
        raise Unreadable(path, f"is over {most // 2**20} MB, the limit for its kind")
    return path.read_bytes()


def read_json(path: Path) -> dict[str, Any]:
    with reading(path, "JSON"):
        value = json.loads(read_bytes(path, MAX_JSON_BYTES))
    if not isinstance(value, dict):
        raise Unreadable(path, f"holds {brief(value)}, where a JSON object belongs")
    return value


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    with reading(path, "JSON lines"):
        data = read_bytes(path, MAX_JSON_BYTES)
        lines = data.decode(json.detect_encoding(data), "replace").split("\n")
        return [dict(json.loads(line)) for line in lines if line.strip()]


def decode_picture(data: bytes, file: Path, keep_channels: bool = False) -> np.ndarray:
    """RGB, as [h, w, 3] of uint8. A grey picture of more than 8 bits keeps its own values."""
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"):  # The size is checked below.
            picture = Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "BMP", "TIFF", "WEBP"])
        if picture.width * picture.height > MAX_PIXELS:
            raise Unreadable(file, "holds a picture larger than 8192×8192, the limit")
        if picture.format == "PNG":  # Decoding alone does not look at its checksums.
            picture.verify()
            picture = Image.open(io.BytesIO(data), formats=["PNG"])
        plain = picture.mode in ("L", "LA", "RGBA")  # unlike a palette's indices, or CMYK
        kept = picture.mode.startswith(("I", "F")) or (keep_channels and plain)
        return np.asarray(picture if kept else picture.convert("RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise Unreadable(file, "holds a picture that is damaged or of an unknown kind") from None


def _diagnose(path: Path) -> str | None:
    try:
        if not path.is_file():
            return "is a link to nothing" if path.is_symlink() else "is missing"
        with path.open("rb") as file:
            start = file.read(64)
            file.seek(max(0, path.stat().st_size - 4))
            end = file.read()
    except OSError as error:
        return f"cannot be opened ({error.strerror})"
    if not start:
        return "is empty, as after a download that was cut short"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, and not the file itself: fetch it with `git lfs pull`"
    if start.startswith(b"PAR1") and end != b"PAR1":
        return (
            "has no parquet footer: its download was cut short, or its recording was never "
            "finalised"
        )
    return None
