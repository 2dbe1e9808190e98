"""Finding what `env.id` names, and checking the arguments that it will be given."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from rlplatform.core.errors import InputError, suggest
from rlplatform.core.importing import import_module, import_object
from rlplatform.envs import envpool, lerobot_robot, metaworld, simulators
from rlplatform.envs.config import EnvConfig


def find_spec(config: EnvConfig) -> EnvSpec:
    env_id = str(config.id)
    if config._is_lerobot:
        return lerobot_robot.find_spec(config)
    if simulators.extra_for(env_id) == "envpool":
        return envpool.find_spec(env_id, config.kwargs)
    if simulators.extra_for(env_id) == "metaworld":
        return metaworld.find_spec(env_id)
    module_name, _, name = env_id.rpartition(":")
    name = "gym_pusht/PushT-v0" if name == "PushT-v0" and name not in gym.registry else name
    module = import_module(module_name, "env.id") if module_name else None
    if callable(getattr(module, name, None)):  # It outranks a registered id of the same name.
        return EnvSpec(name, entry_point=getattr(module, name))
    try:
        namespace, bare, version = parse_env_id(name)
    except gym.error.Error:
        namespace, bare, version = None, name, None
    newest = get_env_id(namespace, bare, find_highest_version(namespace, bare))
    spec = gym.registry.get(name) or (gym.registry.get(newest) if version is None else None)
    if spec is None:
        raise InputError(
            f"env.id: there is no environment {env_id!r}."
            f"{suggest(name, [*gym.registry, *(dir(module) if module else [])])} "
            "For one of your own or from another package, write module:Name-v0 or module:Class."
        )
    # A worker cannot import from __main__, so it is sent the class itself.
    if "__main__:" in str(spec.vector_entry_point):
        creator = creator_of(as_vector(spec))
        spec = replace(spec, vector_entry_point=creator)
    if "__main__:" in str(spec.entry_point):
        spec = replace(spec, entry_point=creator_of(spec))
    return spec


def as_vector(spec: EnvSpec) -> EnvSpec:
    """The same spec, with its vector entry point as the one to build."""
    creator: Any = spec.vector_entry_point
    return replace(spec, entry_point=creator)


def creator_of(spec: EnvSpec) -> Callable[..., Any]:
    if callable(spec.entry_point):
        return spec.entry_point
    try:
        return import_object(str(spec.entry_point), "env.id")
    except (gym.error.DependencyNotInstalled, ModuleNotFoundError) as error:
        raise InputError(f"env.id: {spec.id} needs a package that is missing: {error}") from None


def takes(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(p.name == name or p.kind is p.VAR_KEYWORD for p in parameters)


def with_tuples(function: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Configs have only lists. Make tuples of those whose annotation or default asks for one."""
    converted = dict(kwargs)
    for name, parameter in inspect.signature(function).parameters.items():
        annotation = str(parameter.annotation).lower()
        wanted = "tuple" in annotation and "list" not in annotation
        if isinstance(kwargs.get(name), list) and (wanted or isinstance(parameter.default, tuple)):
            converted[name] = tuple(kwargs[name])
    return converted


def is_wrapper(creator: Callable[..., Any]) -> bool:
    return isinstance(creator, type) and issubclass(creator, gym.Wrapper)


def check_arguments(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], key: str
) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        known = list(signature.parameters)[len(args) :]
        hint = "".join(suggest(name, known) for name in kwargs if name not in known)
        raise InputError(
            f"{key}: {error}.{hint} It takes: {', '.join(known) or 'no arguments'}."
        ) from None
