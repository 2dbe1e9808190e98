"""Downloading the files that the chosen episodes need, from a bucket or the Hugging Face Hub."""

import glob
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from rlplatform.core.addresses import is_address
from rlplatform.core.errors import InputError, brief, first_line
from rlplatform.data.config import SourceConfig
from rlplatform.data.dataset import Unreadable, as_ranges
from rlplatform.data.formats.files import MAX_EPISODES, read_json
from rlplatform.storage.downloads import local_copy

log = logging.getLogger(__name__)
METADATA = ("meta/*", "data/metadata.json", "metadata.json")  # LeRobot's and Minari's
_HUB_ADDRESS = re.compile(
    r"hf://(?:datasets/(?=[^@]+/[^@]))?(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<ref>[^/].*)|(?P<inner>/.*))?"
)
_SPECIAL_REF = re.compile(r"(refs/(?:pr|convert)/[^/]+)(?:/(.*))?")


def fetch(config: SourceConfig, trained_on: str | None) -> Path:
    """Return the dataset's path on this machine. `trained_on` is as for `open_dataset`."""
    location = str(config.path)
    if "://" in location and not is_address(location):
        return _from_hub(config, trained_on)
    if is_address(location) and (config.episodes is not None or config.exclude):
        return local_copy(location, *_patterns(local_copy(location, METADATA), config))
    return local_copy(location).absolute()


def _files_by_episode(root: Path) -> dict[int, list[str]]:
    """Each episode's files, with its rows first. It is empty if episodes cannot be told apart."""
    from rlplatform.data.formats.lerobot_metadata import Metadata

    def counted(total: object) -> range:
        return range(total if isinstance(total, int) and total <= MAX_EPISODES else 0)

    with suppress(Unreadable):
        meta = Metadata(root)
        indices = {*meta.episodes, *counted(meta.info.get("total_episodes"))}
        return {
            index: [file.relative_to(root).as_posix() for file in files]
            for index in sorted(indices)
            if (files := meta.files_of(index))
        }
    for prefix in ("data/", ""):
        with suppress(Unreadable):
            minari = read_json(root / f"{prefix}metadata.json")
            if minari.get("data_format") in ("arrow", "parquet"):
                return {i: [f"{prefix}{i}/"] for i in counted(minari.get("total_episodes"))}
    return {}


def _patterns(root: Path, config: SourceConfig) -> tuple[list[str], list[str]]:
    """The patterns of the files to take, and of those to leave out. `root` has the metadata."""
    chosen, others = set[str](), set[str]()
    for index, files in (episodes := _files_by_episode(root)).items():
        patterns = (glob.escape(file) + "*" * file.endswith("/") for file in files)
        (chosen if config.takes(index) else others).update(patterns)
    if episodes and not chosen:
        raise InputError(
            f"dataset.episodes and dataset.exclude leave nothing to read: {config.path} has "
            f"episodes {as_ranges(episodes, most=20)}."
        )
    if config.episodes is None or not episodes:
        return ["*"], sorted(others - chosen)
    return [*METADATA, *sorted(chosen), "images/*"], []


def _from_hub(config: SourceConfig, trained_on: str | None) -> Path:
    """Download `hf://OWNER/NAME[@REVISION][/FOLDER]` to the Hub's cache, which works offline."""
    from huggingface_hub import errors

    match = _HUB_ADDRESS.fullmatch(str(config.path))
    if not match or ".." in unquote(match[0]).split("/"):
        raise InputError(
            f"{brief(config.path)} is not a dataset's address. Give a folder or a file, here or "
            "at s3:// or gs://, or hf://OWNER/NAME, to which you can add @REVISION and /FOLDER."
        )
    repository = _Repository(match["repo"])
    try:
        root, snapshot = repository.locate(list(_readings(match, trained_on)))
        inner = "/".join(root.relative_to(snapshot).parts)
        begun = re.search(rf"{re.escape(snapshot.parts[-3])}/snapshots/(\w+)", trained_on or "")
        if begun and begun[1] != snapshot.name:
            with suppress(errors.RevisionNotFoundError):  # The fingerprint then has to decide.
                root, snapshot = repository.locate([(begun[1], inner, False)])
                log.info("The dataset is read at commit %s, as when the run began.", begun[1][:12])
        selects = config.episodes is not None or config.exclude
        patterns = _patterns(root, config) if selects else (["*"], [])
        repository.download(snapshot.name, inner, *patterns)
        rows = [files[0] for i, files in _files_by_episode(root).items() if config.takes(i)]
        repository.require(snapshot, [root, *(root / file for file in rows)])
    except InputError:
        raise
    except Exception as error:  # The network, the Hub or the disk has failed.
        raise InputError(
            f"The dataset {config.path} {_explain(repository.outage or error)}."
        ) from None
    if repository.outage:
        reason = first_line(repository.outage)
        log.warning("The Hub cannot be used (%s). The copy from before is used.", reason)
    return root


def _readings(match: re.Match[str], trained_on: str | None) -> Iterator[tuple[str, str, bool]]:
    """What an address may mean, in order: a revision, a path in it, and whether it must be LeRobot.

    LeRobot reads the tag or the branch that is named after its format's version, and not `main`.
    """
    from rlplatform.data.formats.lerobot_metadata import VERSIONS

    if not (ref := (match["ref"] or "").rstrip("/")):
        inner = (match["inner"] or "").strip("/")
        if not inner and trained_on != "":
            yield from ((version, "", True) for version in reversed(VERSIONS))
        yield "main", inner, False
    elif special := _SPECIAL_REF.fullmatch(ref):
        yield special[1], special[2] or "", False
    else:  # Only the Hub can say where a branch's name ends and the folder begins.
        parts = ref.split("/")
        for count in range(1, len(parts) + 1):
            yield unquote("/".join(parts[:count])), "/".join(parts[count:]), False


class _Repository:
    """A dataset on the Hub. Once a request has failed, only what is cached is used."""

    def __init__(self, name: str) -> None:
        self._name, self._listed = name, set[str]()
        self.outage: Exception | None = None

    def locate(self, readings: Sequence[tuple[str, str, bool]]) -> tuple[Path, Path]:
        """Download the metadata of the first reading that exists. Return its path and snapshot."""
        from huggingface_hub import HfApi, errors

        failure: Exception = FileNotFoundError()
        for revision, inner, lerobot in readings:
            try:
                if not self.outage:
                    info = HfApi().dataset_info(self._name, revision=revision, timeout=30)
                    self._listed = {each.rfilename for each in info.siblings or ()}
            except errors.RevisionNotFoundError as error:
                failure = error
                continue
            except Exception as error:  # Such as 401, 429 or 503, which say nothing of a revision.
                self.outage = error
            try:
                snapshot = self.download(revision, inner, METADATA, ())
            except OSError:
                if not self.outage:
                    raise
                continue
            if not lerobot or (snapshot / "meta/info.json").exists():
                if lerobot:
                    log.info("Reading the revision %s, as LeRobot does.", revision)
                return snapshot / inner, snapshot
        raise failure

    def download(
        self, revision: str, inner: str, only: Sequence[str], without: Sequence[str]
    ) -> Path:
        from huggingface_hub import snapshot_download

        prefix = f"{glob.escape(inner)}/" if inner else ""
        single_file = [glob.escape(inner)] if inner else []
        if inner.endswith(".h5"):  # ManiSkill describes its trajectories in a file beside them.
            single_file.append(glob.escape(inner.removesuffix(".h5") + ".json"))
        # The Hub's library complains if no file matches, and every repository has this one.
        allowed = [*(prefix + pattern for pattern in only), *single_file, ".gitattributes"]
        return Path(
            snapshot_download(
                self._name,
                repo_type="dataset",
                revision=revision,
                allow_patterns=allowed,
                ignore_patterns=[prefix + pattern for pattern in without] or None,
                local_files_only=bool(self.outage),
            )
        )

    def require(self, snapshot: Path, paths: Sequence[Path]) -> None:
        """A file that did not arrive must not be taken for one that the dataset lacks."""
        for path in paths:
            name = path.relative_to(snapshot).as_posix()
            if not path.exists() and (self.outage or name in self._listed):
                raise FileNotFoundError(f"{name} did not arrive")


def _explain(error: BaseException) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.RevisionNotFoundError):
        return "has no such revision. Check what follows the @"
    if isinstance(error, errors.GatedRepoError):
        return "is gated. Accept its terms on its page, and run `hf auth login`"
    if status in (401, 403):
        return (
            f"was refused by the Hub ({status}). If it is private, or your token has expired, run "
            "`hf auth login`. Otherwise, check its name"
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return "was not found. Check its name; if it is private, run `hf auth login`"
    reason = f"the Hub answered {status}" if status else first_line(error)
    return f"could not be downloaded ({reason}). Try again later, or give a local copy"
