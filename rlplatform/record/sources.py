"""What acts in a recording or a deployment: a trained policy, a function, or chance."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from rlplatform.config.base import Section, flatten, setting
from rlplatform.config.settings import merge, read_layer, validate
from rlplatform.core.devices import choose_device
from rlplatform.core.errors import InputError, brief
from rlplatform.core.importing import import_object
from rlplatform.core.seeding import derive_seed
from rlplatform.core.spaces import Spaces, to_unit_range
from rlplatform.data.config import BehaviourConfig
from rlplatform.envs.config import EnvConfig
from rlplatform.experiment.changes import refuse_fixed
from rlplatform.experiment.request import resolve
from rlplatform.launch.evaluation import with_tasks
from rlplatform.rl.config import OffPolicyConfig, RewardModelConfig
from rlplatform.rl.policy import Policy, bounded, to_environment
from rlplatform.runs import folder
from rlplatform.runs.loading import choose, predictor_of

_OF_A_ROBOT = ("env.realtime", "env.record", "env.exclusive")


class RecordingConfig(Section):
    env: EnvConfig = EnvConfig()
    seed: int = setting(0, "Every random draw follows from it.", ge=0)


@dataclass(frozen=True)
class PolicySource:
    name: str
    config: RecordingConfig
    policy: Policy | None
    script: Callable[[Any], Any] | None = None  # With neither, it acts at random.
    trained: bool = True  # False for chance, and for a checkpoint from before the first update
    dataset: BehaviourConfig | None = None  # that the policy has learned from
    classifier: RewardModelConfig | None = None
    task: str | None = None  # in the dataset's words, if the policy has been told one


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
    return PolicySource(name, settings, None, script, trained=script is not None)


def trained_source(
    run: str,
    checkpoint: Literal["best", "last"],
    overrides: Mapping[str, Any],
    task: str | None = None,
    realtime: bool = False,
) -> PolicySource:
    store = folder.open_run(run)
    stored = folder.stored_config(store)
    many = _settings_of(stored, run).env.tasks
    # The robot's settings need not suit training, so they are kept from the run's own checks.
    of_env = {key: x for key, x in overrides.items() if key.partition(".")[0] == "env"}
    if many:  # `with_tasks` gives the others to the task.
        of_env = {key: x for key, x in of_env.items() if key in _OF_A_ROBOT}
    others = {key: value for key, value in overrides.items() if key not in of_env}
    config: Any = with_tasks(stored, others, [task] if many and task else [])
    remedy = "A recording can change `seed`, `env` and the settings that a resumed run can."
    refuse_fixed(stored, config, remedy, allow=("seed", "env"))
    chosen = choose(store, checkpoint)
    settings, policy = _settings_of(config, run), predictor_of(config, chosen)
    if not isinstance(policy, Policy):
        raise InputError(f"{run} has no policy that acts. Give an agent's run, or `random`.")
    told = None
    if many:
        task, env = _one_task(settings.env, task)
        settings, policy = RecordingConfig(env=env, seed=settings.seed), policy.for_task(task)
    elif policy.tasks and (len(policy.tasks) > 1 or not policy.spaces.tasks):
        told = _told_task(policy, task or config.task)
        policy = policy.for_task(told)
        told = told if told in policy.tasks else policy.tasks[int(told)]
    settings = _with_env(settings, of_env | ({"env.realtime": True} if realtime else {}))
    if settings.env.tasks:
        raise InputError(f"{run} learned one task. Give its environment as env.id.")
    torch.set_num_threads(config.threads)
    agent = config._settled(policy.spaces) if isinstance(config, OffPolicyConfig) else None
    return PolicySource(
        f"{config.name} ({checkpoint})",
        settings.model_copy(update={"env": _with_the_joints_of(policy, settings.env)}),
        policy.to(choose_device(config.device)),
        trained=agent._is_trained_at(chosen.step)
        if agent
        else bool(chosen.step or config.init_from),
        task=told,
        dataset=getattr(config, "dataset", None),
        classifier=agent.classifier if agent and agent.classifier.run else None,
    )


def decider(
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


def _with_env(settings: RecordingConfig, overrides: Mapping[str, Any]) -> RecordingConfig:
    """The run's own recording is not inherited, since the run would learn from what is added."""
    own = flatten(RecordingConfig, settings.model_dump(mode="json")) | {"env.record": None}
    return validate(RecordingConfig, merge(own, read_layer(RecordingConfig, overrides, Path.cwd())))


def _told_task(policy: Policy, task: str | None) -> str:
    if task is None:
        names = ", ".join(map(repr, policy.tasks[:20]))
        raise InputError(f"This policy has several tasks. Choose with --task TEXT, from {names}.")
    return task


def _with_the_joints_of(policy: Policy, env: EnvConfig) -> EnvConfig:
    """A LeRobot robot takes what the policy knows of its demonstrations, which may be far away."""
    if not env._is_lerobot:
        return env
    spaces = policy._own_spaces
    known: dict[str, Any] = {"action_low": spaces.action_low, "action_high": spaces.action_high}
    known = {key: list(values) for key, values in known.items()} | policy._joint_names()
    fps = env.fps or (spaces.pace[0] if spaces.pace else None)
    return env.model_copy(update={"kwargs": known | env.kwargs, "fps": fps})
