"""Checks that videos can be written and read, and that environments can be drawn."""

import os
from collections.abc import Iterator
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from rlplatform.core.errors import first_line
from rlplatform.doctor.finding import Finding

SIMULATORS = {
    "mujoco": "Hopper-v5",
    "dmcontrol": "dm_control/cartpole-swingup-v0",
    "pusht": "gym_pusht/PushT-v0",
}


def video(storage: str) -> Iterator[Finding]:
    import av

    from rlplatform.data.formats.video import Decoder, index_video
    from rlplatform.envs.video import VideoRecorder

    recorder, shades = VideoRecorder(10), [30, 120, 210]
    for shade in shades:
        recorder.add(np.full((32, 32, 3), shade, np.uint8))
    with TemporaryDirectory() as folder, closing(Decoder()) as decoder:
        (path := Path(folder, "shades.mp4")).write_bytes(recorder.finish())
        indexed = index_video(path)
        read = [decoder.upright(indexed, position).mean() for position in (2, 0, 1)]
    np.testing.assert_allclose(read, np.roll(shades, 1), atol=5)
    yield Finding("ok", f"PyAV {av.__version__} writes an H.264 video, and reads its frames back.")
    if not {"libdav1d", "libaom-av1"} & av.codecs_available:
        message = "PyAV has no decoder for AV1, which most of LeRobot's datasets use."
        yield Finding("problem", message, "Install its wheel: pip install --only-binary av av")


def rendering(storage: str) -> Iterator[Finding]:
    from rlplatform.envs import simulators

    _draw("Pendulum-v1")
    yield Finding("ok", "Pendulum-v1 is drawn.")
    for extra, name in SIMULATORS.items():
        if not all(map(find_spec, simulators.EXTRAS[extra])):
            continue  # The check of the versions mentions it.
        try:
            _draw(name)
        except Exception as error:
            remedy = "On Debian and Ubuntu, run: apt install libgl1 libglib2.0-0"
            message = f"{name} cannot be drawn: {first_line(error)}"
            yield Finding("note", message, remedy if extra == "pusht" else simulators.NO_OPENGL)
        else:
            backend = os.environ.get("MUJOCO_GL") if extra != "pusht" else None
            yield Finding("ok", f"{name} is drawn" + (f", with {backend}." if backend else "."))


def _draw(name: str) -> None:
    from rlplatform.envs.config import EnvConfig
    from rlplatform.envs.factory import EnvFactory

    with closing(EnvFactory.resolve(EnvConfig(id=name, camera=(64, 64))).make()) as env:
        if not env.reset(seed=0)[0]["pixels"].std():
            raise RuntimeError("Its picture is blank.")
