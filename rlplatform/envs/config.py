"""The settings of an environment."""

from typing import Any, Self

from pydantic import JsonValue, model_validator

from rlplatform.config.base import Section, setting
from rlplatform.data.config import Sides


class Wrapper(Section):
    id: str = setting(..., "A name in `gymnasium.wrappers`, or `module:Class`.", min_length=1)
    kwargs: dict[str, JsonValue] = setting({}, "Its arguments after the environment.")

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"id": value} if isinstance(value, str) else value


class EnvConfig(Section):
    id: str | None = setting(
        None,
        "A Gymnasium id such as `Pendulum-v1`. `module:Name-v0` imports the module that "
        "registers it, and `module:Class` names an environment's class. With none, the agent "
        "learns from `dataset` alone.",
        min_length=1,
    )
    kwargs: dict[str, JsonValue] = setting({}, "Arguments for the environment.")
    wrappers: list[Wrapper] = setting(
        [],
        "Wrappers, innermost first. Each is a name in `gymnasium.wrappers` or `module:Class`, "
        "alone or as `{id: NAME, kwargs: {...}}`.",
    )
    max_episode_steps: int | None = setting(
        None, "Steps after which an episode is cut short. By default, the environment's own.", ge=1
    )
    action_repeat: int = setting(1, "Steps for which each decision is held.", ge=1)
    camera: Sides | None = setting(
        None, "Add the rendered picture to the observation, at `[height, width]` or as a square."
    )
    camera_only: bool = setting(False, "Let that picture be the whole observation.")
    fps: float | None = setting(
        None,
        "Steps a second. By default, the environment's `render_fps` or `dt`.",
        resume="operational",
        gt=0,
    )
    timeout: float | None = setting(
        None,
        "Seconds that one reset or step may take. By default 300, and no limit if it is "
        "`exclusive`.",
        resume="operational",
        ge=0.01,
        le=1e8,
    )
    exclusive: bool = setting(
        False,
        "There can be only one instance, as with a physical robot.",
        resume="operational",
    )

    @model_validator(mode="after")
    def _camera_has_a_size(self) -> Self:
        if self.camera_only and not self.camera:
            raise ValueError("env.camera_only needs the picture's size. Add env.camera=84")
        return self
