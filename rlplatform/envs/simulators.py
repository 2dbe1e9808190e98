"""The simulators that come as extras: loading them, and drawing them with no display."""

import ctypes
import importlib
import os
import subprocess
import sys
import warnings
from functools import cache
from importlib.util import find_spec
from typing import Any

import gymnasium as gym

from rlplatform.core.errors import InputError

# The modules that each optional extra installs. Importing the last one registers its tasks.
EXTRAS = {
    "mujoco": ["mujoco"],
    "dmcontrol": ["dm_control", "shimmy"],
    "pusht": ["gym_pusht"],
    "metaworld": ["metaworld"],
    "envpool": ["envpool"],
}
LAST_PYTHONS = {"dmcontrol": (3, 12), "pusht": (3, 13)}  # as in the markers of pyproject.toml
_PROBE = "import mujoco; c = mujoco.GLContext(8, 8); c.make_current(); c.free()"
NO_OPENGL = "MuJoCo draws with EGL or OSMesa: on Debian and Ubuntu, `apt install libosmesa6`."


def extra_for(env_id: str) -> str | None:
    module, _, name = env_id.rpartition(":")
    if module in ("metaworld", "envpool"):
        return module
    by_prefix = {"dm_control": "dmcontrol", "gym_pusht": "pusht"}.get(name.partition("/")[0])
    if by_prefix or name == "PushT-v0":
        return by_prefix or "pusht"
    specs = (spec for spec in gym.registry.values() if name in (spec.id, spec.name))
    builtin = any(str(spec.entry_point).startswith("gymnasium.envs.mujoco") for spec in specs)
    return "mujoco" if builtin else None


def load(env_id: str) -> None:
    """Import and set up the simulator that `env_id` needs, before it is looked up or built."""
    _quieten_pygame()
    if not (extra := extra_for(env_id)):
        return
    if missing := [module for module in EXTRAS[extra] if not find_spec(module)]:
        remedy = "In rlplatform's folder"
        if sys.version_info[:2] > (last := LAST_PYTHONS.get(extra, sys.version_info[:2])):
            remedy = f"It needs Python {last[0]}.{last[1]} or older. Then, in rlplatform's folder"
        if extra == "metaworld":
            remedy = (
                "It pins an older MuJoCo than DMControl's, so give it a virtual environment of its "
                "own, or use an id such as envpool:MetaWorld/Reach-v3. To install it, in "
                "rlplatform's folder"
            )
        raise InputError(
            f"env.id: {env_id} needs {missing[0]}, which comes with the extra `{extra}`. "
            f"{remedy}, run: pip install '.[{extra}]'"
        )
    uses_mujoco = extra not in ("pusht", "envpool")  # EnvPool has a copy of its own.
    try:
        with warnings.catch_warnings(action="ignore"):
            if uses_mujoco and _headless() and "MUJOCO_GL" not in os.environ:
                _choose_backend()
            if extra == "envpool":
                load_opengl_for_envpool()
            importlib.import_module(EXTRAS[extra][-1])
    except (ImportError, OSError, AttributeError, RuntimeError) as error:
        hint = " Check MUJOCO_GL. " + NO_OPENGL if uses_mujoco else ""
        raise InputError(f"env.id: the extra `{extra}` does not load: {error}.{hint}") from None


@cache
def load_opengl_for_envpool() -> str | None:
    """Return why EnvPool must not draw, if there is a reason.

    Its copy of MuJoCo ends the process when it draws, unless libGL was loaded before it was.
    """
    if sys.platform != "linux":
        return None
    if "envpool" in sys.modules:
        return "EnvPool cannot draw, because it was imported before OpenGL. Remove that import."
    try:
        ctypes.CDLL("libGL.so.1", ctypes.RTLD_GLOBAL)
    except OSError:
        return "EnvPool draws with EGL: on Debian and Ubuntu, `apt install libgl1 libegl1`."
    return None


def picture_arguments(env_id: str, height: int, width: int) -> dict[str, Any]:
    """Return the arguments that make a simulator draw at this size, which saves resizing."""
    by_extra: dict[str, dict[str, Any]] = {
        "mujoco": {"height": height, "width": width},
        "metaworld": {"height": height, "width": width},
        "dmcontrol": {"render_kwargs": {"height": height, "width": width, "camera_id": 0}},
    }
    return by_extra.get(extra_for(env_id) or "", {})


class OwnContext(gym.Wrapper[Any, Any, Any, Any]):
    """Draws in this environment's OpenGL context. MuJoCo would use whichever one is current."""

    def render(self) -> Any:
        self._make_current()
        return self.env.render()

    def close(self) -> None:
        if viewer := self._make_current():
            viewer.con.free()  # Left to the garbage collector, it would free another's buffers.
            self.unwrapped.mujoco_renderer.viewer = None  # type: ignore[attr-defined]
        super().close()

    def _make_current(self) -> Any:
        viewer = getattr(getattr(self.unwrapped, "mujoco_renderer", None), "viewer", None)
        if viewer is not None:
            viewer.make_context_current()
        return viewer


def _choose_backend() -> None:
    os.environ["MUJOCO_GL"] = _working_backend()  # Ray's workers inherit it.
    # dm_control chooses when it is imported, as by a user's script or Ray's RLlib, and then takes
    # GLFW even with no display.
    if chosen := sys.modules.get("dm_control._render"):
        importlib.reload(chosen)


@cache
def _working_backend() -> str:
    """Try each backend in a subprocess, since a broken one can crash or stay selected for good."""
    for backend in ("egl", "osmesa"):
        environment = os.environ | {"MUJOCO_GL": backend}
        probe = subprocess.run([sys.executable, "-c", _PROBE], env=environment, capture_output=True)
        if probe.returncode == 0:
            return backend
    return "disable"


def _headless() -> bool:
    return sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()


def _quieten_pygame() -> None:
    """Stop pygame printing an error for each sound and display system that a server lacks."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if _headless():
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
