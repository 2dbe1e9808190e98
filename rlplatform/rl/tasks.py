"""Many tasks for one agent: which ones a run has, and the spaces that they share."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING

from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Input, Spaces, Task, find_task
from rlplatform.data.config import DatasetConfig
from rlplatform.envs import simulators
from rlplatform.envs.config import EnvConfig, TaskConfig
from rlplatform.experiment.interface import StartInfo
from rlplatform.nn.prepare import prepared_shapes
from rlplatform.rl.config import OffPolicyConfig

if TYPE_CHECKING:
    from rlplatform.rl.inputs import TaskInputs

log = logging.getLogger(__name__)
DMCONTROL_STEPS = 1000  # Its episodes end themselves, and declare no time limit.


@dataclass(frozen=True)
class TaskSettings:
    name: str
    env: EnvConfig
    dataset: DatasetConfig
    index: int  # in the one-hot input
    stored: Spaces | None  # its own spaces, if the stored model knows it


def has_dataset(config: OffPolicyConfig) -> bool:
    return bool(config.dataset.path) or config.env._has_datasets


def list_tasks(
    config: OffPolicyConfig, start: StartInfo, stored: Spaces | None
) -> list[TaskSettings]:
    """Those with an environment come first. An ordinary run of one task has none.

    In a run that starts from one with tasks, `env.id` and `dataset` describe a task too.
    """
    known = {task.name: task for task in stored.tasks} if stored else {}
    if not (config.env.tasks or known):
        return []
    _refuse_single_task_settings(config, stored)
    same_run = start.resumed or start.purpose == "evaluate"
    entries = {
        entry.label: (config.env._of_task(entry), entry.dataset_over(config.dataset))
        for entry in config.env.tasks
    }
    if not entries:
        name = TaskConfig(id=config.env.id).label or "dataset"
        name = next(iter(known)) if same_run and len(known) == 1 else name
        entries[name] = config.env, config.dataset
    if known:
        _check_against_stored(list(entries), list(known), start)

    free, tasks = count(stored.task_slots if stored else 0), []
    for name, settings in entries.items():
        before = known.get(name)
        place = (before.index, before.spaces) if before else (next(free), None)
        tasks.append(TaskSettings(name, *settings, *place))
    return sorted(tasks, key=lambda task: not task.env.id)


def describe_task(settings: TaskSettings, inputs: TaskInputs) -> Task:
    repeat = inputs.factory.config.action_repeat if inputs.factory else settings.dataset.stride
    return Task(settings.name, inputs.spaces, repeat, longest_episode(inputs), settings.index)


def longest_episode(inputs: TaskInputs) -> int | None:
    """In decisions: the environment's time limit, or else what the dataset shows."""
    if not (factory := inputs.factory):
        return max(inputs.dataset.lengths) if inputs.dataset else None
    steps = factory.time_limit
    if not steps and simulators.extra_for(factory.id) == "dmcontrol":
        steps = DMCONTROL_STEPS
    return steps and -(-steps // factory.config.action_repeat)


def shared_spaces(
    tasks: Sequence[Task], image_size: int | None, stored: Spaces | None = None
) -> Spaces:
    """States and actions are padded with zeros to the largest, and the task is one more input.

    Nothing becomes smaller than it is in the `stored` model.
    """
    each = {task.name: task.spaces for task in tasks}
    each |= {"the stored model": stored} if stored else {}
    states, pictures = 0, {}
    for name, spaces in each.items():
        shapes = prepared_shapes(spaces, image_size)
        states = max(states, shapes.pop("state", (0,))[0] - spaces.task_slots)
        pictures[name] = [list(shape) for shape in shapes.values()]
        if pictures[name] != pictures[first := tasks[0].name]:
            raise InputError(
                f"{first} has the pictures {pictures[first]}, and {name} has {pictures[name]}. One "
                "agent needs the same number and size in every task. Set env.camera, or "
                "model.image_size."
            )
    slots = max(stored.task_slots if stored else 0, *(task.index + 1 for task in tasks))
    inputs = (
        *([Input(("state",), "state", (states,), "float32")] if states else []),
        Input(("task",), "category", (), "int64", high=slots - 1),
        *(image for image in tasks[0].spaces.inputs if image.kind == "image"),
    )
    size = max(spaces.action_size for spaces in each.values())
    return Spaces(inputs, (size,), "float32", (-1.0,) * size, (1.0,) * size, tasks=tuple(tasks))


def _refuse_single_task_settings(config: OffPolicyConfig, stored: Spaces | None) -> None:
    if stored and not stored.tasks:
        raise InputError(
            "The stored model learned a single task, and has no input for the task. Give it an "
            "env.id, or start from a run that had env.tasks."
        )
    if config.env.tasks and config.dataset.path:
        raise InputError(
            "dataset.path does not say which of env.tasks it shows. Move it into that task's "
            "entry, as in `- {id: NAME, dataset.path: FOLDER}`."
        )
    if config.env.tasks and config.classifier.run:
        raise InputError(
            "classifier.run recognises the success of one task, so it cannot reward env.tasks. "
            "Set env.id, or use the environments' own rewards."
        )


def _check_against_stored(names: list[str], known: list[str], start: StartInfo) -> None:
    if start.purpose == "evaluate":
        for name in names:
            find_task(name, known)
    elif start.resumed and set(names) != set(known):
        raise InputError(
            f"This run has the tasks {', '.join(known)}, and cannot go on with {', '.join(names)}. "
            "Put them back, or start a run of another name with init_from."
        )
    elif new := [name for name in names if name not in known]:
        log.info(f"The stored model knows {', '.join(known)}. New to it: {', '.join(new)}.")
