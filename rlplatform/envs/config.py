"""The settings of an environment."""

from typing import Any, Self

from pydantic import JsonValue, model_validator

from rlplatform.config.base import Section, operational, setting
from rlplatform.data.config import Sides


class Wrapper(Section):
    id: str = setting(..., "A name in `gymnasium.wrappers`, or `module:Class`.", min_length=1)
    kwargs: dict[str, JsonValue] = setting({}, "The wrapper's keyword arguments.")

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"id": value} if isinstance(value, str) else value


class EnvConfig(Section):
    id: str | None = setting(
        None,
        "The environment, as a Gymnasium id such as `Pendulum-v1`. `module:Name-v0` first imports "
        "the module that registers it, and `module:Class` names its class. If it is not set, the "
        "agent learns from `dataset` alone.",
        min_length=1,
    )
    kwargs: dict[str, JsonValue] = setting({}, "The environment's keyword arguments.")
    wrappers: list[Wrapper] = setting(
        [],
        "The wrappers to apply, innermost first. Each is a name in `gymnasium.wrappers` or "
        "`module:Class`, written alone or as `{id: NAME, kwargs: {...}}`.",
    )
    max_episode_steps: int | None = setting(
        None, "An episode's time limit in steps. The default is the environment's own.", ge=1
    )
    action_repeat: int = setting(1, "How many environment steps each action is repeated for.", ge=1)
    camera: Sides | None = setting(
        None, "Adds the rendered picture to the observation, at `[height, width]` or a square size."
    )
    camera_only: bool = setting(False, "Whether the rendered picture is the whole observation.")
    fps: float | None = operational(
        None, "The steps per second. The default is the environment's `render_fps` or `dt`.", gt=0
    )
    timeout: float | None = operational(
        None,
        "How many seconds one reset or step may take. The default is 300, or no limit if the "
        "environment is `exclusive`.",
        ge=0.01,
        le=1e8,
    )
    exclusive: bool = operational(
        False, "Whether only one instance may exist at a time, as with a physical robot."
    )

    @model_validator(mode="after")
    def _camera_has_a_size(self) -> Self:
        if self.camera_only and not self.camera:
            raise ValueError("env.camera_only needs the picture's size. Add env.camera=84")
        return self
