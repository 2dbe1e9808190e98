"""What a release has offered stays. Run this module to add today's names to the list."""

import contextlib
import inspect
import io
import re
from pathlib import Path

import rlplatform
from rlplatform.cli.arguments import parse
from rlplatform.config import presets
from rlplatform.config.base import leaves
from rlplatform.experiment import registry
from rlplatform.sweeps.config import SweepConfig
from tests.helpers import ROOT

LIST = Path(__file__).with_name("released_names.txt")
MANUAL = " ".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
WITH_METHODS = [rlplatform.Checkpoint, rlplatform.Context, rlplatform.Experiment]
WITH_METHODS += [rlplatform.rl.Agent, rlplatform.rl.OffPolicyExperiment, rlplatform.rl.Policy]


def python_names():
    for module in (rlplatform, rlplatform.rl, rlplatform.tdmpc):
        for name in module.__all__:
            yield from names_in(f"{module.__name__}.{name}", getattr(module, name))


def names_in(path, value):
    """With a function's arguments, and the methods of a class that the manual describes."""
    yield path
    if inspect.isroutine(value):
        arguments = inspect.signature(value).parameters
        yield from (f"{path}({each})" for each in arguments if each != "self")
    elif value in WITH_METHODS:
        for name, method in inspect.getmembers(value, inspect.isroutine):
            if not hasattr(value.__base__, name) and re.search(rf"[`.]{name}\(", MANUAL):
                yield from names_in(f"{path}.{name}", method)


def settings():
    configs = {name: registry.config_class(name) for name in registry.BUILT_IN}
    for name, config in (configs | {"sweep": SweepConfig}).items():
        yield from (f"{name}: {key}" for key, _ in leaves(config))


def commands(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        parse([*words, "--help"])
    yield (command := " ".join(["rlplatform", *words]))
    yield from (f"{command} {flag}" for flag in re.findall(r"^  (--[\w-]+)", out.getvalue(), re.M))
    for word in re.findall(r"^    (\w+)", out.getvalue(), re.M):
        yield from commands(*words, word)


def offered():
    return {*python_names(), *settings(), *commands(), *(f"preset {x}" for x in presets.names())}


def released():
    return set(LIST.read_text().splitlines())


def test_every_released_name_is_still_offered():
    assert released() - offered() == set()


if __name__ == "__main__":
    LIST.write_text("".join(f"{name}\n" for name in sorted(released() | offered())))
