"""MLflow's view of the runs that no tracker has copied, made from their folders."""

import logging

from rlplatform.core.console import progress_bar
from rlplatform.core.errors import first_line
from rlplatform.runs import attempts, sweep
from rlplatform.runs.folder import read_attempts
from rlplatform.runs.mirror import Server
from rlplatform.runs.mirroring import RunMirror, SweepMirror, find_own, lock_on
from rlplatform.storage.store import Store

log = logging.getLogger(__name__)
_MARK = "rlplatform.rebuilt"  # the attempt that an MLflow run was last rebuilt from, once ended


class View:
    def __init__(self, storage: Store, home: Store) -> None:
        """`home` holds the database. If that is `storage`, runs write to it themselves too."""
        self._storage, self._shared = storage, home.root == storage.root
        self._server = Server(f"sqlite:///{home.path('mlflow.db')}")
        self._done: dict[str, str] = {}
        self._broken: set[str] = set()

    def refresh(self) -> None:
        names = self._storage.names()
        for name in names if self._done else progress_bar(names, "Reading", "folder"):
            try:
                self._refresh(self._storage / name)
            except Exception as error:  # One folder must not keep the rest from being shown.
                if name not in self._broken:
                    log.warning("%s is left out: %s", name, first_line(error))
                self._broken.add(name)

    def _refresh(self, folder: Store) -> None:
        swept = sweep.read(folder)
        owner = sweep.owner(folder) if swept else folder
        if not (records := read_attempts(owner)):
            return
        live = attempts.is_live(owner, records[-1])
        mark = "live" if live else f"{records[-1]['id']} {records[-1]['status']}"
        if self._done.get(folder.name) == mark != "live":
            return
        with lock_on(folder):
            found = find_own(folder, self._server, deleted_too=True)
            tracks_itself = self._shared and found and _MARK not in found.tags
            settled = found and (found.deleted or found.tags.get(_MARK) == mark != "live")
            if not (tracks_itself or settled):
                mirror = (SweepMirror if swept else RunMirror)(folder, self._server)
                mirror.remote.send_settings({}, {_MARK: "live"})
                for _ in mirror.sync():
                    pass
                mirror.remote.send_settings({}, {_MARK: mark})
        self._done[folder.name] = mark
