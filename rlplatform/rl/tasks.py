"""Many tasks for one agent: opening their environments, and the spaces that they share."""

from collections.abc import Sequence

from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Input, Spaces, Task
from rlplatform.envs import simulators
from rlplatform.envs.factory import EnvFactory
from rlplatform.nn.prepare import prepared_shapes

DMCONTROL_STEPS = 1000  # Its episodes end themselves, and declare no time limit.


def describe_task(name: str, factory: EnvFactory, spaces: Spaces) -> Task:
    steps, repeat = factory.time_limit, factory.config.action_repeat
    if not steps and simulators.extra_for(factory.id) == "dmcontrol":
        steps = DMCONTROL_STEPS
    return Task(name, spaces, repeat, steps and -(-steps // repeat))


def shared_spaces(tasks: Sequence[Task], image_size: int | None) -> Spaces:
    """States and actions are padded with zeros to the largest, and the task is one more input."""
    shapes = [prepared_shapes(task.spaces, image_size) for task in tasks]
    states = max(each.pop("state", (0,))[0] for each in shapes)
    for task, images in zip(tasks, shapes, strict=True):
        if images != shapes[0]:
            raise InputError(
                f"env.tasks: {tasks[0].name} has the pictures {list(shapes[0].values())}, and "
                f"{task.name} has {list(images.values())}. One agent needs the same number and "
                "size in every task. Set env.camera, or model.image_size."
            )
    inputs = (
        *([Input(("state",), "state", (states,), "float32")] if states else []),
        Input(("task",), "category", (), "int64", high=len(tasks) - 1),
        *(each for each in tasks[0].spaces.inputs if each.kind == "image"),
    )
    size = max(task.spaces.action_size for task in tasks)
    return Spaces(inputs, (size,), "float32", (-1.0,) * size, (1.0,) * size, tasks=tuple(tasks))
