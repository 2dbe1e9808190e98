"""Making one run continue from another's last checkpoint, as population-based training does."""

from rlplatform.runs import attempts, folder
from rlplatform.runs.checkpoint import read_checked
from rlplatform.runs.checkpoint_manager import CheckpointWriter, last, require
from rlplatform.storage.store import Store

_OF_ONE_ATTEMPT = ("id", "status", "started", "ended", "process", "error", "test", "renews")


def adopt(run: Store, donor: Store) -> None:
    """Copy the donor's last checkpoint into `run`, which keeps its metrics and best checkpoint."""
    theirs, ours = (require(last(each), each) for each in (donor, run))
    fields = {k: x for k, x in attempts.records(run)[-1].items() if k not in _OF_ONE_ATTEMPT}
    change = {"step": theirs.step, "key": "checkpoint", "from": None, "to": donor.name}
    attempt = attempts.Attempt(run, attempts.ids(run), fields | {"changes": [change]})
    try:
        writer = CheckpointWriter(run, attempt.id, ours, fields["config"]["keep_checkpoints"])
        copy = writer.begin(theirs.step)
        for path, expected in theirs.manifest["files"].items():
            # Shards keep their names, which the saved state refers to.
            here = path.replace(f"checkpoints/{theirs.name}/", f"checkpoints/{copy.name}/")
            run.write(here, read_checked(donor, path, expected))
            copy.manifest["files"][here] = expected
        position = theirs.manifest["position"] | {"seconds": ours.manifest["position"]["seconds"]}
        kept = {key: ours.manifest[key] for key in ("best", "metrics")}
        writer.commit(copy, kept | {"position": position})
    finally:
        attempt.end("stopped", step=theirs.step)
    folder.refresh_summary(run)
