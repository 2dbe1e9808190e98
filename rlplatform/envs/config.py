"""The settings of an environment."""

from typing import Any

from pydantic import JsonValue, model_validator

from rlplatform.config.base import Section, setting


class Wrapper(Section):
    id: str = setting(..., "A name in `gymnasium.wrappers`, or `module:Class`.", min_length=1)
    kwargs: dict[str, JsonValue] = setting({}, "Its arguments after the environment.")

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"id": value} if isinstance(value, str) else value


class EnvConfig(Section):
    id: str = setting(
        ...,
        "A Gymnasium id such as `Pendulum-v1`. `module:Name-v0` imports the module that "
        "registers it, and `module:Class` names an environment's class.",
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
