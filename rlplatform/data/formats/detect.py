"""Opening the dataset at `dataset.path`: downloading it if need be, and detecting its format."""

import logging
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TypeVar

from rlplatform.core.errors import InputError, brief, suggest
from rlplatform.data.config import SourceConfig
from rlplatform.data.dataset import Dataset, Unreadable, describe
from rlplatform.data.formats.files import reading
from rlplatform.data.formats.joined import BETWEEN_ROOTS, join
from rlplatform.data.formats.remote import METADATA, fetch
from rlplatform.data.kinds import apply_picture_ranges, as_column
from rlplatform.data.pictures import natural_order
from rlplatform.storage import eviction
from rlplatform.storage.downloads import local_copy

log = logging.getLogger(__name__)
T = TypeVar("T")
_HDF5 = (".h5", ".hdf5", ".hdf")
_FORMATS = (
    "A dataset is a LeRobot folder (with meta/info.json), a Minari folder (with "
    "data/metadata.json), a zarr folder or zip (with meta/episode_ends), or HDF5 in the layout of "
    "D4RL, robomimic, ALOHA or ManiSkill."
)


@contextmanager
def open_dataset(
    config: SourceConfig, trained_on: str | None = None, former: bool = False
) -> Iterator[Dataset]:
    """Open a dataset that has at least one episode. A local path never uses the network.

    A list of datasets is opened as one, with the episodes of all.

    Args:
        trained_on: Where a stored run found its data, which for the Hub includes the commit. It is
            empty if the run did not note that, and so read `main`.
        former: Read as release 0.1.0 did, with only 8-bit cameras and fewer ends of episodes.
    """
    assert config.path
    with eviction.holding(), ExitStack() as stack:
        if isinstance(config.path, str):
            dataset = _open_one(config, trained_on, former, stack)
        else:
            before = (trained_on or "").split(BETWEEN_ROOTS)
            listed = []
            for number, entry in enumerate(config.path):
                own = before[number] if len(before) == len(config.path) else trained_on
                listed.append(
                    (entry, _open_one(entry.alone(config), own or trained_on, former, stack))
                )
            dataset = join(listed, config)
        apply_picture_ranges(dataset, config)
        yield dataset


def _open_one(
    config: SourceConfig, trained_on: str | None, former: bool, stack: ExitStack
) -> Dataset:
    path = fetch(config, trained_on)
    try:
        dataset = _open(path, config, stack, former)
    except Unreadable as error:
        raise InputError(f"{error}.") from None
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    if not dataset.episodes:
        found = "".join(f"\n  {line}" for line in describe(dataset.problems, dataset.root)[:10])
        raise InputError(
            f"{path} has no episodes that can be read. Copy or download its files again.{found}"
        )
    if "://" in str(config.path) and (config.episodes is not None or config.exclude):
        # The other episodes were not downloaded, so the totals cannot be checked.
        dataset.problems = [x for x in dataset.problems if not x.cause.startswith("gives total")]
    for name, (_, dtype) in dataset.declared.items():
        if former and name in dataset.cameras and dtype not in ("uint8", "image", "video"):
            as_column(dataset, name)
    return dataset


@contextmanager
def open_as_trained(
    config: SourceConfig, trained_on: str | None, check: Callable[[Dataset], T]
) -> Iterator[T]:
    """Yield what `check` makes of a dataset, which for a stored run may need the former reading."""
    with ExitStack() as stack:
        dataset = stack.enter_context(open_dataset(config, trained_on))
        try:
            found = check(dataset)
        except InputError as error:
            if trained_on is None or isinstance(config.path, list):  # Lists are newer than that.
                raise
            try:
                found = check(stack.enter_context(open_dataset(config, trained_on, former=True)))
            except InputError:
                raise error from None
            log.warning(
                "This run began with a release that read the dataset otherwise, and it goes on "
                "in that way. A new run would find the episodes and cameras that `rlplatform data "
                "inspect` shows."
            )
        yield found


def has_metadata(location: str) -> bool:
    """Whether it is LeRobot's or Minari's. From a bucket, only the metadata is downloaded."""
    return _has_metadata(local_copy(location, METADATA))


def is_dataset(path: Path) -> bool:
    with suppress(Unreadable):
        if _zarr_groups(path):
            return True
    if not path.is_dir():
        return _is_hdf5(path)
    return _has_metadata(path) or any(each.suffix.lower() in _HDF5 for each in path.iterdir())


def _has_metadata(path: Path) -> bool:
    return (path / "meta/info.json").exists() or _is_minari(path / "data") or _is_minari(path)


def _open(path: Path, config: SourceConfig, stack: ExitStack, former: bool) -> Dataset:
    dataset = _detect(path, config, stack, former)
    if config.mask is not None:
        _apply_mask(dataset, config.mask)
    return dataset


def _detect(path: Path, config: SourceConfig, stack: ExitStack, former: bool) -> Dataset:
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
    if len(groups := _zarr_groups(path)) == 1:
        from rlplatform.data.formats.zarr import open_zarr

        return open_zarr(path, groups[0], stack)
    files = [path] if path.is_file() else path.glob("[!.]*")
    found = sorted(filter(_is_hdf5, files), key=lambda file: natural_order(file.name))
    if found and (dataset := _open_hdf5(found, config, stack, former)):
        return dataset
    raise InputError(f"{path} is not a dataset. {_hint_for_unknown(path, found)}")


def _open_hdf5(
    files: list[Path], config: SourceConfig, stack: ExitStack, former: bool
) -> Dataset | None:
    """None if they are several datasets. Only ALOHA and LIBERO spread one over several files."""
    from rlplatform.data.formats import aloha, d4rl, hdf5, maniskill, robomimic

    layouts = list(map(hdf5.layout_of, files))
    known = set(layouts) - {None}  # The readers say what is wrong with the other files.
    if known == {"aloha"}:
        return aloha.open_aloha(files, stack)
    if known == {"libero"} or layouts == ["robomimic"]:
        return robomimic.open_robomimic(files, stack)
    if layouts == ["maniskill"]:
        return maniskill.open_maniskill(files[0], stack)
    if len(files) == 1:
        return d4rl.open_d4rl(files[0], stack, config.max_episode_steps, former)
    return None


def _apply_mask(dataset: Dataset, mask: str) -> None:
    if not dataset.masks.get(mask):
        choices = [name for name, indices in dataset.masks.items() if indices]
        raise InputError(
            f"dataset.mask is {brief(mask)}, and the masks with episodes in {dataset.metadata} "
            f"are: {', '.join(choices) or 'none'}.{suggest(mask, choices)} Name one, or choose "
            "with dataset.episodes."
        )
    kept = set(dataset.masks[mask])
    dataset.episodes = [episode for episode in dataset.episodes if episode.index in kept]
    dataset.problems = [
        replace(problem, episodes=tuple(index for index in problem.episodes if index in kept))
        for problem in dataset.problems
        if not problem.episodes or kept.intersection(problem.episodes)
    ]


def _is_minari(folder: Path) -> bool:
    if not (folder / "metadata.json").exists():
        return (folder / "main_data.hdf5").exists()
    return folder.name == "data" or any((folder / n).exists() for n in ("main_data.hdf5", "0"))


def _zarr_groups(path: Path) -> list[str]:
    """Where replay buffers lie in a folder or a zip. The top is the empty text."""
    if path.suffix.lower() != ".zip" or path.is_dir():
        return [""] if (path / "meta/episode_ends").is_dir() else []
    with reading(path, "a zip"), zipfile.ZipFile(path) as archive:
        matches = (re.match(r"(.*/|)meta/episode_ends/", name) for name in archive.namelist())
        return sorted({each[1] for each in matches if each and "__MACOSX/" not in each[1]})


def _is_hdf5(path: Path) -> bool:
    if not path.is_file() or path.suffix.lower() in _HDF5:
        return path.is_file()
    with path.open("rb") as file:
        return file.read(4) == b"\x89HDF"


def _hint_for_missing(path: Path) -> str:
    if re.search(r",|[:=*][\d.]+$", str(path)):
        return " Write several as 'dataset.path=[old, new]', and a weight as in '[old, new: 3]'."
    if path.parent.is_dir():
        return suggest(path.name, [each.name for each in islice(path.parent.iterdir(), 5000)])
    name = os.path.relpath(path)
    on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)
    return f" For the one on the Hugging Face Hub, write hf://{name}." if on_hub else ""


def _hint_for_unknown(path: Path, hdf5_files: list[Path]) -> str:
    markers = "meta/info.json", "meta/episode_ends"
    if above := next((p for p in path.parents for m in markers if (p / m).exists()), None):
        return f"It lies inside one: give {above}."
    below = hdf5_files + [
        marker.parent.parent
        for depth in ("*", "*/*", "*/*/*")
        for name in ("meta/info.json", "data/metadata.json", "meta/episode_ends")
        for marker in islice(path.glob(f"{depth}/{name}"), 5)
    ]
    below += [*path.glob("*.zarr.zip"), *(x.parent for x in path.glob("*/episode_0.hdf5"))]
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
