"""Detecting the layout at `dataset.path`, and reading its annotated videos."""

from pathlib import Path

from rlplatform.algorithms.diffusion.config import ProceduresConfig
from rlplatform.algorithms.diffusion.data import own, public
from rlplatform.algorithms.diffusion.data.procedures import Kind, Procedures
from rlplatform.core.addresses import is_address
from rlplatform.core.errors import InputError
from rlplatform.data.formats.detect import has_metadata, is_dataset
from rlplatform.storage.downloads import local_copy
from rlplatform.storage.store import Store


def local_path(location: str) -> Path:
    """A local copy of the data. A CSV file in a bucket is downloaded with its whole folder."""
    if is_address(location):
        sheet = Store.open(location)
        if Path(sheet.name).suffix.lower() in own.SHEET_SUFFIXES:
            return local_copy(sheet.parent.root) / sheet.name
    return local_copy(location)


def holds_procedures(location: str) -> bool:
    if has_metadata(location):
        return False
    if not (path := local_path(location)).is_dir():
        return path.suffix.lower() in own.SHEET_SUFFIXES
    if is_dataset(path):
        return False
    return bool(public.find_public(path)) or any(map(own.has_the_columns, own.sheets_in(path)))


def read_procedures(config: ProceduresConfig, horizon: int, labels_only: bool) -> Procedures:
    assert config.path
    if not (path := local_path(config.path)).exists():
        raise InputError(f"dataset.path: there is nothing at {path}. Check the path.")
    sheets = own.sheets_in(path) if path.is_dir() else [path]
    if found := public.find_public(path):
        if (config.name or len(found) > 1) and config.name not in found:
            remedy = f"not {config.name}. Use its preset" if config.name else "so name one"
            raise InputError(
                f"dataset.path: {path} holds {' and '.join(found)}, {remedy}, or set "
                f"dataset.name={next(iter(found))}."
            )
        kind: Kind = config.name or min(found)
        return public.read_public(kind, found[kind], config, horizon, labels_only)
    if config.name or not sheets:
        raise InputError(
            f"dataset.path: {path} is not {config.name or 'a dataset of procedures'}. Give the "
            "folder with NIV's train70.json, CrossTask's crosstask_release or COIN's "
            "coin_train_70.json. For a CSV of your own, with the columns video, task, step, start "
            "and end, give it or its folder, with dataset.name=null."
        )
    if config.windows == "released":
        raise InputError("Only public datasets have window files. Set dataset.windows=annotations.")
    if len(sheets) > 1 and len(sheets := list(filter(own.has_the_columns, sheets))) != 1:
        raise InputError(
            f"dataset.path: {len(sheets)} of the CSV files in {path} have the columns video, task, "
            "step, start and end. Give the path of the one to use."
        )
    return own.read_own(sheets[0], config.features, labels_only)
