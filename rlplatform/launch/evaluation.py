"""`rlplatform eval`. Nothing here writes to the run's folder."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory
from typing import Any

from rlplatform.config.base import Config
from rlplatform.core.console import number, table
from rlplatform.core.errors import InputError, printable
from rlplatform.core.seeding import derive_seed, seeded
from rlplatform.core.stopping import Stop
from rlplatform.envs.config import EnvConfig
from rlplatform.experiment import registry
from rlplatform.experiment.changes import overridden, refuse_fixed
from rlplatform.experiment.interface import Experiment, StartInfo
from rlplatform.launch import loop
from rlplatform.runs import checkpoint_manager, folder
from rlplatform.runs.folder import Result
from rlplatform.runs.metrics import finite_or_none
from rlplatform.storage.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation(Result):
    episodes: list[dict[str, Any]] = field(default_factory=list)  # none, unless it plays any
    videos: list[str] = field(default_factory=list)


def evaluate(
    run: str | os.PathLike[str],
    overrides: Mapping[str, Any],
    tasks: Sequence[str] = (),
    video: bool = False,
) -> Evaluation:
    """Score a run's best checkpoint on seeds that played no part in choosing it."""
    store = folder.open_run(run)
    stored = folder.stored_config(store)
    if "eval_episodes" in overrides and "eval_episodes" not in type(stored).model_fields:
        raise InputError(
            f"--episodes sets eval_episodes, and {stored.experiment} has no such setting. "
            "Leave it out."
        )
    if "eval_video" in type(stored).model_fields:
        overrides = {**overrides, "eval_video": video or overrides.get("eval_video", False)}
    elif video:
        raise InputError(f"--video films an episode, and {stored.experiment} plays none.")
    config = with_tasks(stored, overrides, tasks)
    video = getattr(config, "eval_video", False)
    free = config.keys_free_in_evaluation()
    remedy = f"An evaluation can change {', '.join(free)} and the settings that a resumed run can."
    refuse_fixed(stored, config, remedy, allow=free)

    from rlplatform.runtime.capacity import refuse_too_much
    from rlplatform.runtime.executor import open_context

    kind, best = registry.experiment_class(config.experiment), checkpoint_manager.best(store)
    if "learners" in type(config).model_fields:  # An evaluation makes no updates.
        config = config.model_copy(update={"learners": 1})
    if kind.resources(config).ranks:  # One rank gives the same figures, and starts sooner.
        config = config.model_copy(update={"runtime": "local", "workers": 1})
    refuse_too_much(config)
    with (
        TemporaryDirectory() as scratch,
        kind.open_inputs(config, StartInfo("evaluate", best)) as setup,
        Stop(at_once=True).listening(),  # SIGTERM must still close a robot, and end Ray.
        open_context(config, Stop()) as context,
        seeded(derive_seed(config.seed, "experiment")),
        closing(setup.build(context)) as experiment,
    ):
        if kind.load_weights is Experiment.load_weights:
            experiment.load(best)
        else:
            experiment.load_weights(best)
        seed = derive_seed(config.seed, "fresh evaluation")
        context.run, context.step = Store(scratch) if video else None, best.step
        scores = loop.evaluate(experiment, setup.metric, seed)
        videos = _keep_videos(Store(scratch), store.name) if video else []
    episodes = [{k: x for k, x in each.items() if x is not None} for each in context._episodes]
    status = folder.summarise(store)["status"]
    found = finite_or_none(scores), dict(setup.caveats), episodes, videos
    return Evaluation(store.root, status, best.step, None, *found)


def _keep_videos(scratch: Store, name: str) -> list[str]:
    out = Store.open("evaluations") / name
    if not (files := [file for file in scratch.names("media") if file.endswith(".mp4")]):
        log.warning(
            "There is no video. The environment has to render, and must not run in real time."
        )
    try:
        for file in files:
            out.write(file, scratch.read(f"media/{file}"))
    except OSError as error:  # The scores are still worth showing.
        log.warning("There is no video, as %s cannot be written: %s", out.root, error)
        return []
    return list(map(out.path, files))


def as_table(episodes: Sequence[Mapping[str, Any]]) -> str:
    def cell(value: Any) -> str:
        if isinstance(value, bool):
            return "yes" if value else "no"
        return number(value) if isinstance(value, float) else printable(str(value))

    columns = list({key: None for each in episodes for key in each})
    rows = [[cell(each.get(key, "")) for key in columns] for each in episodes]
    return table([[key.replace("_", " ").upper() for key in columns], *rows])


def with_tasks(stored: Config, overrides: Mapping[str, Any], names: Sequence[str]) -> Config:
    """A run's config with overrides, and with only the named ones of its `env.tasks`, if any are.

    An override of `env.id` gives one of the tasks another environment.
    """
    env, overrides = getattr(stored, "env", None), dict(overrides)
    if not (isinstance(env, EnvConfig) and env.tasks):
        if names:
            raise InputError(f"--task chooses among env.tasks, and {stored.name} has none.")
        return overridden(stored, overrides)
    other = str(overrides.pop("env.id", None) or "")
    config: Any = overridden(stored, overrides)
    if other and not names:
        names = [task.label for task in env.tasks if task.id == other or len(env.tasks) == 1]
    if other and len(names) != 1:
        known = ", ".join(task.label for task in env.tasks)
        raise InputError(f"Say which task {other} is, with one --task NAME. This run has {known}.")
    tasks = [config.env._task_named(name) for name in dict.fromkeys(names)] or config.env.tasks
    if other:
        tasks = [tasks[0].model_copy(update={"id": other, "name": names[0]})]
    return config.model_copy(update={"env": config.env.model_copy(update={"tasks": tasks})})
