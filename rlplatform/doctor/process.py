"""The process of one check: `python -m ...process MODULE:FUNCTION REMEDY STORAGE`.

It prints each finding at once, as a line of JSON, so a later crash does not lose it.
"""

import json
import os
import sys
import threading
from collections.abc import Iterator
from pkgutil import resolve_name

from rlplatform.core.errors import Failure, InputError, first_line
from rlplatform.doctor.finding import Finding


def main(function: str, remedy: str, storage: str) -> None:
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    threading.Thread(target=_end_with_the_command, daemon=True).start()
    for finding in _findings(function, remedy, storage):
        print(json.dumps(finding), file=answer, flush=True)
    os._exit(0)


def _findings(function: str, remedy: str, storage: str) -> Iterator[Finding]:
    try:
        yield from resolve_name(function)(storage)
    except (InputError, Failure) as error:  # Its message has the remedy.
        yield Finding("problem", str(error)[:1000])
    except Exception as error:
        yield Finding("problem", f"{type(error).__name__}: {first_line(error)}", remedy)


def _end_with_the_command() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
