"""Robot-learning experiments on Ray.

The names in `__all__` are public, and so are `rl`, `tdmpc` and `cli.main`. The rest is private.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"
__all__ = [
    "Checkpoint",
    "Config",
    "Context",
    "Experiment",
    "InputError",
    "Metric",
    "Resources",
    "Setup",
    "StartInfo",
    "load",
    "run",
    "setting",
    "tune",
]

if TYPE_CHECKING:
    from rlplatform.config.base import Config, setting
    from rlplatform.core.errors import InputError
    from rlplatform.experiment.interface import (
        Checkpoint,
        Context,
        Experiment,
        Metric,
        Resources,
        Setup,
        StartInfo,
    )
    from rlplatform.launch.driver import run
    from rlplatform.runs.loading import load
    from rlplatform.sweeps.driver import tune

# Each name is imported on first use, so that `--help` and a model's own file load next to nothing.
# Those that are not listed here come from `experiment.interface`.
_HOMES = {
    "Config": "config.base",
    "InputError": "core.errors",
    "load": "runs.loading",
    "run": "launch.driver",
    "setting": "config.base",
    "tune": "sweeps.driver",
}


def __getattr__(name: str) -> object:
    if name in ("rl", "tdmpc"):
        return _import_module(f"rlplatform.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'rlplatform' has no attribute {name!r}")
    return getattr(_import_module(f"rlplatform.{_HOMES.get(name, 'experiment.interface')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
