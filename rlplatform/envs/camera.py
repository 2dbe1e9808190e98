"""Adding an environment's picture to its observation."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rlplatform.core.errors import InputError, brief
from rlplatform.core.spaces import Input
from rlplatform.envs.simulators import NO_OPENGL
from rlplatform.nn.prepare import as_tensor, prepare_image


class Camera(gym.ObservationWrapper[Any, Any, Any]):
    """The picture is under `pixels`. An observation that is not a dict goes under `state`.

    Gymnasium's own wrapper resets the environment when it is built, which would move a robot.
    """

    def __init__(self, env: gym.Env[Any, Any], size: tuple[int, int], alone: bool) -> None:
        super().__init__(env)
        self._size, self._alone = size, alone
        inner = env.observation_space
        self._named = isinstance(inner, spaces.Dict)
        kept = (
            {}
            if alone
            else dict(inner.spaces)
            if isinstance(inner, spaces.Dict)
            else {"state": inner}
        )
        if "pixels" in kept:
            raise InputError(
                "env.camera adds the key `pixels`, which the observation has already. Leave "
                "env.camera out, or set env.camera_only=true."
            )
        if env.render_mode != "rgb_array":
            raise InputError(
                f"env.camera needs pictures, and the environment's render_mode is "
                f"{env.render_mode}. Make it take render_mode='rgb_array', or leave env.camera out."
            )
        picture = spaces.Box(0, 255, (*size, 3), np.uint8)
        self.observation_space = spaces.Dict(kept | {"pixels": picture})

    def observation(self, observation: Any) -> dict[str, Any]:
        kept = {} if self._alone else dict(observation) if self._named else {"state": observation}
        return kept | {"pixels": self._picture()}

    def _picture(self) -> np.ndarray:
        try:
            picture = np.asarray(self.env.render())
        except Exception as error:
            if type(self.unwrapped).__module__.startswith(("gymnasium.envs.mujoco", "shimmy")):
                raise InputError(f"env.camera: rendering failed ({error}). {NO_OPENGL}") from None
            raise
        if picture.dtype != np.uint8 or picture.shape[2:] not in ((3,), (4,)):
            found = (
                f"{picture.dtype} {list(picture.shape)}" if picture.ndim else brief(picture.item())
            )
            raise InputError(f"env.camera: render gave {found}. It must give uint8 [h, w, 3].")
        picture = picture[..., :3]
        image = Input((), "image", picture.shape, "uint8", "h w c", 0, 255)
        resized = prepare_image(as_tensor(picture)[None], image, self._size)
        return resized[0].permute(1, 2, 0).contiguous().numpy()
