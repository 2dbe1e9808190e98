"""Checks that each go wrong in one way."""

import os
import signal
import time
from pathlib import Path

from rlplatform.doctor.finding import Finding


def notes(storage):
    print("A library prints this.")
    yield Finding("note", f"It was given {storage}.")


def raises(storage):
    yield Finding("ok", "It began.")
    raise KeyError("lost")


def crashes(storage):
    yield Finding("ok", "It began.")
    print("The driver is angry.", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(storage):
    yield Finding("ok", "It began.")
    Path("hanging").write_text(str(os.getpid()))
    time.sleep(3600)
