"""The Ray behind the `ray` fixture."""

import os
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

from rlplatform.experiment.interface import Resources
from rlplatform.runtime.session import EmbeddedRay
from rlplatform.runtime.temporary import set_for_now
from tests.forking import forked_workers


class SharedRay:
    """An embedded Ray that starts on first use, and that this process can leave and rejoin."""

    def __init__(self):
        self._lifetime, self._connection, self._head = ExitStack(), None, None

    def connect(self):
        if not self._head:
            self._start()
        if not self._connection:
            self._connection = ExitStack()
            self._head.connect(self._connection)
            set_for_now(self._connection, os.environ, "RAY_ADDRESS", self._head.address)

    def disconnect(self):
        if self._connection:
            self._connection.close()
            self._connection = None

    def use_cache(self, folder):
        """Workers inherit the head's environment, so their cache is a link that can be moved."""
        if self._head:
            self._cache.unlink(missing_ok=True)
            self._cache.symlink_to(folder)

    def close(self):
        self.disconnect()
        self._lifetime.close()
        self._head = None

    def _start(self):
        folder = self._lifetime.enter_context(TemporaryDirectory())
        self._cache = Path(folder, "cache")
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (forked_workers() | {"RLPLATFORM_CACHE": str(self._cache)}).items():
                patch.setenv(name, value)
            self._head = self._start_head()
        self.use_cache(folder)

    def _start_head(self):
        """Many tests depend on it, so on a busy machine it gets more tries than a run's own."""
        for _ in range(3):
            head = EmbeddedRay(self._lifetime, Resources(cpus=7), 1, torch.device("cpu"))
            with suppress(RuntimeError):
                if head.address:
                    return head
        pytest.fail("The shared Ray did not start.")
