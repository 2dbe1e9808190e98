"""Opening the dataset at `dataset.path`: downloading it if need be, and detecting its format."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

from rlplatform.core.addresses import is_address
from rlplatform.core.errors import InputError, brief, first_line, suggest
from rlplatform.data.config import SourceConfig
from rlplatform.data.dataset import Dataset, Unreadable, describe
from rlplatform.storage.downloads import local_copy

_HDF5 = (".h5", ".hdf5", ".hdf")
_HUB_ADDRESS = re.compile(
    r"hf://(?:datasets/(?=.+/.))?(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^/]+))?(?P<inner>/.*)?"
)
_FORMATS = (
    "A dataset is a LeRobot folder (with meta/info.json), a Minari folder (with "
    "data/metadata.json), or a D4RL-style HDF5 file."
)


@contextmanager
def open_dataset(config: SourceConfig) -> Iterator[Dataset]:
    """Open a dataset that has at least one episode. A local path never uses the network."""
    assert config.path
    if "://" in config.path and not is_address(config.path):
        path = _download_from_hub(config)
    else:
        path = local_copy(config.path).absolute()
    with ExitStack() as stack:
        try:
            dataset = _open(path, config, stack)
        except Unreadable as error:
            raise InputError(f"{error}.") from None
        except OSError as error:
            raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
        if not dataset.episodes:
            found = "".join(f"\n  {line}" for line in describe(dataset.problems, dataset.root)[:10])
            raise InputError(
                f"{path} has no episodes that can be read. Copy or download its files again.{found}"
            )
        yield dataset


def is_dataset(path: Path) -> bool:
    if not path.is_dir():
        return _is_hdf5(path)
    marked = (path / "meta/info.json").exists() or _is_minari(path / "data") or _is_minari(path)
    return marked or any(each.suffix.lower() in _HDF5 for each in path.iterdir())


def _open(path: Path, config: SourceConfig, stack: ExitStack) -> Dataset:
    if not path.exists():
        raise InputError(f"There is no dataset at {path}.{_hint_for_missing(path)}")
    if path.name in ("info.json", "metadata.json", "main_data.hdf5") and path.is_file():
        path = path.parent
    if path.name == "meta" and (path / "info.json").exists():
        path = path.parent
    if os.path.lexists(path / "meta/info.json"):
        from rlplatform.data.formats.lerobot import open_lerobot

        return open_lerobot(path, stack)
    if data := next((each for each in (path / "data", path) if _is_minari(each)), None):
        from rlplatform.data.formats.minari import open_minari

        return open_minari(data, stack)
    files = [path] if path.is_file() else sorted(path.glob("[!.]*"))
    if len(found := [file for file in files if _is_hdf5(file)]) == 1:
        from rlplatform.data.formats.d4rl import open_d4rl

        return open_d4rl(found[0], stack, config.max_episode_steps)
    raise InputError(f"{path} is not a dataset. {_hint_for_unknown(path, found)}")


def _is_minari(folder: Path) -> bool:
    if not (folder / "metadata.json").exists():
        return (folder / "main_data.hdf5").exists()
    return folder.name == "data" or any((folder / n).exists() for n in ("main_data.hdf5", "0"))


def _is_hdf5(path: Path) -> bool:
    if not path.is_file() or path.suffix.lower() in _HDF5:
        return path.is_file()
    with path.open("rb") as file:
        return file.read(4) == b"\x89HDF"


def _hint_for_missing(path: Path) -> str:
    if path.parent.is_dir():
        return suggest(path.name, [each.name for each in islice(path.parent.iterdir(), 5000)])
    name = os.path.relpath(path)
    on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)
    return f" For the one on the Hugging Face Hub, write hf://{name}." if on_hub else ""


def _hint_for_unknown(path: Path, hdf5_files: list[Path]) -> str:
    if above := next((p for p in path.parents if (p / "meta/info.json").exists()), None):
        return f"It lies inside one: give {above}."
    below = hdf5_files + [
        marker.parent.parent
        for depth in ("*", "*/*", "*/*/*")
        for name in ("meta/info.json", "data/metadata.json")
        for marker in islice(path.glob(f"{depth}/{name}"), 5)
    ]
    if below:
        return f"Give one of those in it, such as {', '.join(map(str, below[:5]))}."
    if any(path.glob("*.tfrecord*")) or any(path.glob("*/*.tfrecord*")):
        return "It holds RLDS records. For Open X-Embodiment data, use its LeRobot conversion."
    if path.suffix.lower() in (".zip", ".tar", ".gz", ".tgz"):
        return "Unpack it first."
    holds_model = path.suffix in (".safetensors", ".pt", ".ckpt") or any(path.glob("*.safetensors"))
    if holds_model or (path / "run.json").exists():
        return f"It holds a model. {_FORMATS}"
    return _FORMATS


def _download_from_hub(config: SourceConfig) -> Path:
    """Download `hf://OWNER/NAME[@REVISION][/FOLDER]` to the Hub's cache, which works offline."""
    from huggingface_hub import errors, snapshot_download

    match = _HUB_ADDRESS.fullmatch(str(config.path))
    inner = (match["inner"] or "").strip("/") if match else ""
    if not match or ".." in inner.split("/"):
        raise InputError(
            f"{brief(config.path)} is not a dataset's address. Give a folder or a file, here or "
            "at s3:// or gs://, or hf://OWNER/NAME, to which you can add @REVISION and /FOLDER."
        )

    def fetch(patterns: list[str], revision: str | None) -> Path:
        prefix = f"{glob.escape(inner)}/" if inner else ""
        allowed = [prefix + pattern for pattern in patterns]
        if inner:  # It may name a single file.
            allowed.append(glob.escape(inner))
        options = {"repo_type": "dataset", "revision": revision, "allow_patterns": allowed}
        return Path(snapshot_download(match["repo"], **options))  # type: ignore[call-overload]

    try:
        revision = match["revision"] and unquote(match["revision"])
        if config.episodes is None:
            return fetch(["*"], revision) / inner
        snapshot = fetch(["meta/*"], revision)
        return fetch(_files_needed(snapshot / inner, config), snapshot.name) / inner
    except errors.RevisionNotFoundError:
        problem = "has no such revision. Check what follows the @"
    except errors.RepositoryNotFoundError:
        problem = "was not found. Check its name; if it is private or gated, run `hf auth login`"
    except Exception as error:  # The network, the Hub or the disk has failed.
        reason = first_line(error.__cause__ or error)
        problem = f"could not be downloaded ({reason}). Try again, or give a local copy"
    raise InputError(f"The dataset {config.path} {problem}.")


def _files_needed(root: Path, config: SourceConfig) -> list[str]:
    """Patterns for the files of `dataset.episodes` in a LeRobot dataset, or else for all files."""
    from rlplatform.data.formats.lerobot_metadata import Metadata

    with suppress(Unreadable):
        meta = Metadata(root)
        if files := meta.files_of([index for index in meta.episodes if config.takes(index)]):
            return [*(glob.escape(file.relative_to(root).as_posix()) for file in files), "images/*"]
    return ["*"]
