import gc
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from rlplatform import InputError
from rlplatform.envs import simulators
from rlplatform.envs.config import EnvConfig
from rlplatform.envs.factory import EnvFactory
from rlplatform.envs.wrappers import Camera

IDS = {
    "mujoco": "Hopper-v5",
    "dmcontrol": "dm_control/cartpole-swingup-v0",
    "pusht": "gym_pusht/PushT-v0",
}


def factory(id, **settings):
    return EnvFactory.resolve(EnvConfig(id=id, **settings))


@pytest.mark.integration
@pytest.mark.parametrize(("extra", "rate"), [("mujoco", 125), ("dmcontrol", 100), ("pusht", 10)])
def test_each_simulator_draws_its_own_pictures_with_no_display(extra, rate, caplog):
    if sys.version_info[:2] > simulators.LAST_PYTHONS.get(extra, (4, 0)):
        pytest.skip("this extra needs an older Python")
    made = factory(IDS[extra], camera=[32, 48])
    if extra != "pusht" and os.environ.get("MUJOCO_GL") == "disable":
        pytest.skip("neither EGL nor OSMesa is installed")
    assert made.check().rates[0] == pytest.approx(rate)
    assert not [record for record in caplog.records if record.name.startswith("rlplatform")]
    one, other = made.make(), made.make()
    first = one.reset(seed=0)[0]["pixels"]
    other.reset(seed=1)
    other.close()
    one.reset(seed=0)
    del other
    gc.collect()  # Whatever it left must not be freed in the first one's context.
    assert (first.shape, first.dtype, first.std() > 5) == ((32, 48, 3), np.uint8, True)
    assert np.array_equal(one.reset(seed=0)[0]["pixels"], first)
    one.close()


IMPORTED_FIRST = f"""
import os, dm_control.suite
from tests.envs.test_simulators import factory

made = factory({IDS["dmcontrol"]!r}, camera=32)
print(os.environ["MUJOCO_GL"])
print(made.make().reset(seed=0)[0]["pixels"].std() > 5)
"""


@pytest.mark.integration
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="dm_control needs an older Python")
def test_dm_control_draws_with_no_display_though_it_was_imported_first(monkeypatch):
    for name in ("MUJOCO_GL", "PYOPENGL_PLATFORM", "DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    done = subprocess.run([sys.executable, "-c", IMPORTED_FIRST], capture_output=True, text=True)
    if "disable" in done.stdout:
        pytest.skip("neither EGL nor OSMesa is installed")
    assert done.stdout.split()[1:] == ["True"], done.stderr


@pytest.mark.parametrize(
    ("extra", "id"),
    [*IDS.items(), ("envpool", "envpool:WalkerWalk-v1"), ("metaworld", "metaworld:reach-v3")],
)
def test_a_missing_simulator_names_its_extra(extra, id, monkeypatch):
    monkeypatch.setattr(simulators, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=rf"pip install '\.\[{extra}\]'"):
        factory(id)


def test_a_simulator_that_this_python_cannot_have_says_so(monkeypatch):
    monkeypatch.setattr(simulators, "find_spec", lambda name: None)
    monkeypatch.setitem(simulators.LAST_PYTHONS, "pusht", (3, 10))
    with pytest.raises(InputError, match=r"It needs Python 3\.10 or older"):
        factory(IDS["pusht"])


def test_any_environment_that_renders_can_add_its_picture():
    def names(id, **settings):
        return [each.name for each in factory(id, camera=16, **settings).check().spaces.inputs]

    assert names("Pendulum-v1") == ["pixels", "state"]
    assert names("Pendulum-v1", camera_only=True) == ["pixels"]
    assert names("examples.reach:Reach-v0") == ["goal", "pixels", "position", "velocity"]
    with pytest.raises(InputError, match=r"env\.camera needs pictures"):
        names("tests.envs.samples:Counter")


def test_an_agents_camera_draws_only_the_pictures_that_it_sees(monkeypatch):
    made = factory("Pendulum-v1", camera=16, action_repeat=3, max_episode_steps=7)
    spaces, every_step, push = made.check().spaces, made.make(), torch.full((1, 1), 2.0)
    expected = [every_step.reset(seed=0)[0]["pixels"]]
    expected += [every_step.step(push[0].numpy())[0]["pixels"] for _ in range(7)]
    assert not any(map(np.array_equal, expected[3:], expected[4:]))

    draw, drawn = Camera._picture, []
    monkeypatch.setattr(Camera, "_picture", lambda self: drawn.append(1) or draw(self))
    batch = made.make_batch(1, spaces)
    for _ in range(2):
        seen = [batch.reset(0), *(batch.step(push).observations for _ in range(7))]
        assert all(np.array_equal(seen[step]["pixels"][0], expected[step]) for step in (0, 3, 6, 7))
    assert len(drawn) == 8
