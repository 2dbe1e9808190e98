"""Making one run go on from another's last checkpoint, as PBT does."""

from rlplatform.runs import attempts, checkpoint_manager, folder
from rlplatform.runs.checkpoint import read_checked
from rlplatform.storage.store import Store

_OF_ONE_ATTEMPT = ("id", "status", "started", "ended", "process", "error", "test", "renews")


def adopt(run: Store, donor: Store) -> None:
    """It gets a copy of all that the donor has saved, and keeps its own metrics and its best."""
    theirs, ours = (
        checkpoint_manager.require(checkpoint_manager.last(each), each) for each in (donor, run)
    )
    source = donor.name
    fields = {k: x for k, x in attempts.records(run)[-1].items() if k not in _OF_ONE_ATTEMPT}
    fields["changes"] = [{"step": theirs.step, "key": "checkpoint", "from": None, "to": source}]
    attempt = attempts.Attempt(run, attempts.ids(run), fields)
    try:
        writer = checkpoint_manager.CheckpointWriter(
            run, attempt.id, ours, fields["config"]["keep_checkpoints"]
        )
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
