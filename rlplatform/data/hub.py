"""Datasets on the Hugging Face Hub, as `hf://OWNER/NAME[@REVISION][/FOLDER]`."""

import glob
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from rlplatform.core.errors import InputError, brief, first_line
from rlplatform.data.config import SourceConfig
from rlplatform.data.dataset import Unreadable

_ADDRESS = re.compile(
    r"hf://(?:datasets/(?=.+/.))?(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^/]+))?(?P<inner>/.*)?"
)


def download(config: SourceConfig) -> Path:
    """Into the Hub's own cache, which also serves when the Hub cannot be reached."""
    from huggingface_hub import errors, snapshot_download

    match = _ADDRESS.fullmatch(str(config.path))
    inner = (match["inner"] or "").strip("/") if match else ""
    if not match or ".." in inner.split("/"):
        raise InputError(
            f"{brief(config.path)} is not a dataset's address. Give a folder or a file, here or "
            "at s3:// or gs://, or hf://OWNER/NAME, to which you can add @REVISION and /FOLDER."
        )

    def fetch(patterns: list[str], revision: str | None) -> Path:
        prefix = f"{glob.escape(inner)}/" if inner else ""
        allowed = [prefix + pattern for pattern in patterns] + [glob.escape(inner)] * bool(inner)
        options = {"repo_type": "dataset", "revision": revision, "allow_patterns": allowed}
        return Path(snapshot_download(match["repo"], **options))  # type: ignore[call-overload]

    try:
        return _fetch_needed(fetch, match["revision"] and unquote(match["revision"]), inner, config)
    except errors.RevisionNotFoundError:
        problem = "has no such revision. Check what follows the @"
    except errors.RepositoryNotFoundError:
        problem = "was not found. Check its name; if it is private or gated, run `hf auth login`"
    except Exception as error:  # The network's, the Hub's or the disk's.
        reason = first_line(error.__cause__ or error)
        problem = f"could not be downloaded ({reason}). Try again, or give a local copy"
    raise InputError(f"The dataset {config.path} {problem}.")


def _fetch_needed(
    fetch: Callable[[list[str], str | None], Path],
    revision: str | None,
    inner: str,
    config: SourceConfig,
) -> Path:
    """Of a LeRobot dataset, only the files of `dataset.episodes`."""
    from rlplatform.data.formats.lerobot_metadata import Metadata

    patterns = ["*"]
    if config.episodes is not None:
        snapshot = fetch(["meta/*"], revision)
        root, revision = snapshot / inner, snapshot.name
        with suppress(Unreadable):
            meta = Metadata(root)
            if files := meta.files_of([index for index in meta.episodes if config.takes(index)]):
                patterns = [glob.escape(file.relative_to(root).as_posix()) for file in files]
                patterns += ["images/*"]
    return fetch(patterns, revision) / inner
