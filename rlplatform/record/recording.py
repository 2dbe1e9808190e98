"""`rlplatform data record`: a policy's episodes as a LeRobot dataset, a frame for each step."""

import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch

from rlplatform import __version__
from rlplatform.config.base import Section, setting
from rlplatform.config.settings import read_layer, validate
from rlplatform.core.console import progress_bar
from rlplatform.core.devices import choose_device
from rlplatform.core.errors import InputError, brief
from rlplatform.core.importing import import_object
from rlplatform.core.seeding import derive_seed, seeded
from rlplatform.core.spaces import Input, Spaces, to_unit_range
from rlplatform.core.stopping import Stop
from rlplatform.data.formats.lerobot_writer import LeRobotWriter
from rlplatform.data.matching import adopt
from rlplatform.envs.checked import CheckedEnv
from rlplatform.envs.config import EnvConfig
from rlplatform.envs.factory import EnvFactory
from rlplatform.envs.robot import RobotEnv
from rlplatform.experiment.changes import refuse_fixed
from rlplatform.experiment.request import resolve
from rlplatform.launch.evaluation import with_tasks
from rlplatform.nn.prepare import as_tensor, prepare_image
from rlplatform.rl.collector import LONGEST_EPISODE
from rlplatform.rl.policy import Policy, bounded, to_environment
from rlplatform.runs import folder
from rlplatform.runs.loading import predictor

log = logging.getLogger(__name__)
Frame = dict[str, np.ndarray]


class RecordingConfig(Section):
    env: EnvConfig = EnvConfig()
    seed: int = setting(0, "Every random draw follows from it.", ge=0)


@dataclass(frozen=True)
class PolicySource:
    """What acts in a recording: a trained policy, a function, or chance."""

    name: str
    config: RecordingConfig
    policy: Policy | None
    script: Callable[[Any], Any] | None = None  # With neither, it acts at random.


def untrained_source(
    name: str, config: str | None, overrides: Mapping[str, Any], task: str | None = None
) -> PolicySource:
    """`name` is `random`, or a function from an observation to an action, as `module:name`."""
    if config is None:
        settings = validate(RecordingConfig, read_layer(RecordingConfig, overrides, Path.cwd()))
    else:
        settings = _settings_of(resolve(config, overrides).config, config)
    if settings.env.tasks:
        settings = RecordingConfig(env=_one_task(settings.env, task)[1], seed=settings.seed)
    script = None if name == "random" else import_object(name, "POLICY")
    if not (script is None or callable(script)):
        raise InputError(f"POLICY: {name} is not a function. Give one that takes an observation.")
    return PolicySource(name, settings, None, script)


def trained_source(
    run: str,
    checkpoint: Literal["best", "last"],
    overrides: Mapping[str, Any],
    task: str | None = None,
) -> PolicySource:
    store = folder.open_run(run)
    stored = folder.stored_config(store)
    many = _settings_of(stored, run).env.tasks
    config = with_tasks(stored, overrides, [task] if many and task else [])
    remedy = "A recording can change `seed`, `env` and the settings that a resumed run can."
    refuse_fixed(stored, config, remedy, allow=("seed", "env"))
    settings, policy = _settings_of(config, run), predictor(store, config, checkpoint)
    if not isinstance(policy, Policy):
        raise InputError(f"{run} has no policy that acts. Give an agent's run, or `random`.")
    if many:
        task, env = _one_task(settings.env, task)
        settings, policy = RecordingConfig(env=env, seed=settings.seed), policy.for_task(task)
    elif settings.env.tasks:
        raise InputError(f"{run} learned one task. Give its environment as env.id.")
    torch.set_num_threads(config.threads)
    return PolicySource(
        f"{config.name} ({checkpoint})", settings, policy.to(choose_device(config.device))
    )


def record(
    source: PolicySource, out: Path, episodes: int, noise: float, task: str | None, stop: Stop
) -> dict[str, Any]:
    """A stop keeps the episodes that are complete."""
    config = source.config.env
    _refuse_bad_request(config, out, episodes, noise)
    factory, returns, successes = EnvFactory.resolve(config), [], []
    with ExitStack() as stack:
        on_exit = stack.enter_context(ExitStack())  # It comes after the environment's closing.
        with seeded(0):
            env = RobotEnv(factory, render=False) if config.exclusive else factory.make()
        stack.enter_context(stop.listening())
        stack.callback(env.close)
        env_info = factory.describe(env)
        spaces = env_info.spaces
        if policy := source.policy:
            timing = env_info.rates, config.action_repeat
            own = adopt(policy._own_spaces, spaces, factory.id, *timing)
            policy.spaces = policy.spaces.with_own(policy._chosen, own)
        if not env_info.rates:
            log.warning("%s gives no rate, so the dataset says 30 fps. env.fps sets it.", config.id)
        origin = {
            "rlplatform": __version__,
            "policy": source.name,
            "noise": noise,
            **source.config.model_dump(
                mode="json", include={"seed": True, "env": {"id", "action_repeat"}}
            ),
            "action_low": spaces.action_low,
            "action_high": spaces.action_high,
            "categories": {
                _column_names(spaces)[each.name]: [each.low, each.high]
                for each in spaces.inputs
                if each.kind == "category"
            },
        }
        writer = LeRobotWriter(out, round((*env_info.rates, 30)[0], 6), origin)
        on_exit.callback(writer.close)
        for number in progress_bar(range(episodes), "Recording", "episode"):
            seed, total, success = derive_seed(source.config.seed, "recording", number), 0.0, False
            with seeded(seed):
                for frame in _play(
                    env, factory, spaces, _decider(source, spaces, noise, seed), seed
                ):
                    if stop.requested and not frame["next.done"]:
                        break
                    writer.add(frame)
                    total += float(frame["next.reward"])
                    success = success or bool(frame["next.success"])
                else:
                    writer.end_episode(task or factory.id)
                    writer.save()  # A kill then loses only the episode in progress.
                    returns.append(total)
                    successes.append(success)
            if stop.requested:
                break
    return {
        "dataset": str(out),
        "status": "finished" if writer.episodes == episodes else "stopped",
        "episodes": writer.episodes,
        "frames": writer.frames,
        "return": fmean(returns) if returns else None,
        "success": fmean(successes) if successes else None,
    }


def _settings_of(config: Any, origin: str) -> RecordingConfig:
    if not isinstance(getattr(config, "env", None), EnvConfig):
        raise InputError(f"{origin} has no environment. Give an agent's run or config.")
    return RecordingConfig(env=config.env, seed=config.seed)


def _one_task(env: EnvConfig, name: str | None) -> tuple[str, EnvConfig]:
    """The name and the settings of the task to play."""
    if name is None and len(env.tasks) > 1:
        names = ", ".join(task.label for task in env.tasks)
        raise InputError(f"A dataset shows one task. Choose it with --task NAME, from {names}.")
    task = env.tasks[0] if name is None else env._task_named(name)
    return task.label, env._of_task(task)


def _refuse_bad_request(config: EnvConfig, out: Path, episodes: int, noise: float) -> None:
    if not config.id:
        raise InputError("env.id is not set. Add env.id=NAME, such as Pendulum-v1.")
    if episodes < 1 or not 0 <= noise < math.inf:
        raise InputError("--episodes must be 1 or more, and --noise 0 or more.")
    try:
        out.mkdir(parents=True, exist_ok=True)
        files = (each for each in out.rglob("*") if each.is_file() and each.name[0] != ".")
        if any(files):
            raise InputError(f"{out} is not empty. Record into a new folder.")
    except OSError as error:
        raise InputError(f"Cannot record into {out}: {error.strerror}. Use another.") from None


def _decider(
    source: PolicySource, spaces: Spaces, noise: float, seed: int
) -> Callable[[Any], np.ndarray]:
    """From one episode's observations to the actions that the environment takes."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "policy"))
    policy, size = source.policy, spaces.action_size
    state = torch.zeros(1, policy.state_size if policy else 0)

    @torch.no_grad()
    def decide(observation: Any) -> np.ndarray:
        nonlocal state
        if policy:
            prepared = policy.prepare(policy.batch_of_one(observation))
            device = next(iter(prepared.values())).device
            draws = torch.randn(1, policy.noise_size, generator=generator).to(device)
            action, state, _ = policy.decide(prepared, state.to(device), draws, explore=False)
            action = action[:, :size]  # without the padding for other tasks
        elif source.script:
            low, high = np.array([spaces.action_low, spaces.action_high])
            wanted = np.ravel(source.script(observation))
            numbers = wanted.size == size and wanted.dtype.kind in "iuf"
            if not (numbers and np.isfinite(wanted).all()):
                raise InputError(
                    f"{source.name} returned {brief(wanted)}, which was not sent to the "
                    f"environment. Return {size} finite number(s)."
                )
            action = torch.tensor(to_unit_range(wanted, low, high))[None]
        else:
            action = 2 * torch.rand(1, size, generator=generator) - 1
        action = bounded(action.cpu() + noise * torch.randn(1, size, generator=generator))
        return to_environment(action, policy._own_spaces if policy else spaces)[0].numpy()

    return decide


def _play(
    env: gym.Env[Any, Any],
    factory: EnvFactory,
    spaces: Spaces,
    decide: Callable[[Any], np.ndarray],
    seed: int,
) -> Iterator[Frame]:
    names, checked = _column_names(spaces), CheckedEnv(env, factory.id, spaces)
    observation = checked.reset(seed)
    for number in range(factory.time_limit or LONGEST_EPISODE):
        frame = {names[each.name]: _stored(each, observation) for each in spaces.inputs}
        if number % factory.config.action_repeat == 0:
            command = decide(observation)
        step = checked.step(command)
        observation, done = step.observation, step.terminated or step.truncated
        action = command if step.executed_action is None else step.executed_action
        yield frame | {
            "action": action.astype(np.float32).ravel(),
            "next.reward": np.array(step.reward, np.float32),
            "next.done": np.array(done),
            "next.terminated": np.array(step.terminated),
            "next.success": np.array(bool(step.success)),
        }
        if done:
            return
    raise InputError(f"An episode of {factory.id} has not ended. Set env.max_episode_steps.")


def _column_names(spaces: Spaces) -> dict[str, str]:
    """By LeRobot's conventions, which its own policies rely on."""
    names = {}
    lone_state = sum(each.kind != "image" for each in spaces.inputs) == 1
    for each in spaces.inputs:
        key = re.sub(r"[^\w-]+", ".", each.name).strip(".").removeprefix("observation.")
        if each.kind == "image":
            key = f"images.{key.removeprefix('images.') if each.path else 'camera'}"
        names[each.name] = f"observation.{'state' if lone_state and each.kind != 'image' else key}"
    if len(set(names.values())) < len(names):
        raise InputError(f"The keys {', '.join(names)} differ only in punctuation. Rename one.")
    return names


def _stored(each: Input, observation: Any) -> np.ndarray:
    """A picture as [h, w, channels] of uint8, and numbers as a vector. Always a copy."""
    value = np.asarray(each.pick(observation))
    if each.kind != "image":
        return value.astype(np.int64 if each.kind == "category" else np.float32).ravel()
    picture = prepare_image(as_tensor(value)[None], each, each.picture_shape[1:])
    return picture[0].permute(1, 2, 0).numpy()
