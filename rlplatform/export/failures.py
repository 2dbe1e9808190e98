"""One message in place of the pages that an exporter prints."""

import io
import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import rlplatform
from rlplatform.core.errors import InputError, first_line

_CAUSES = {
    "GuardOnDataDependent": "it branches on a tensor's values. Use torch.where for that",
    "specialized": "it works for one size of batch only. Use x.shape[0] in place of len(x), and "
    "keep the batch on the first axis of every input",
}


@contextmanager
def explain_failure(file: str, remedy: str) -> Iterator[None]:
    """Silence torch, and turn what stops it from making `file` into an `InputError`."""
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    except InputError:
        raise
    except Exception as error:
        root: BaseException = error
        while root.__cause__:
            root = root.__cause__
        text = f"{type(error).__name__} {error}"
        known = (cause for sign, cause in _CAUSES.items() if sign in text)
        cause = next(known, f"{first_line(root).rstrip('.')}. {remedy}")
        raise InputError(
            f"The model cannot be exported as {file}{_place(error)}: {cause}."
        ) from None
    finally:
        logging.disable(disabled)


def _place(error: BaseException) -> str:
    """The last line of the user's own code that ran."""
    ours = str(Path(rlplatform.__file__).parent) + "/"
    library = (ours, str(Path(traceback.__file__).parent) + "/", "<")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(library) and "-packages" not in frame.filename:
            return f" ({frame.filename}, line {frame.lineno})"
    return ""
