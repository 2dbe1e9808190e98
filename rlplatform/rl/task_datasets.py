"""The datasets of several tasks, joined into the one that replay is given."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch

from rlplatform.core.spaces import Spaces
from rlplatform.nn.prepare import prepared_shapes, with_task
from rlplatform.rl.transitions import Transitions, table_layout
from rlplatform.storage import cache
from rlplatform.storage.parts import Parts

_BLOCK = 16_384  # rows


def join_datasets(datasets: Mapping[str, Transitions], spaces: Spaces, build: bool) -> Transitions:
    """Their padded states and actions are cached as one table. Pictures stay where they are."""
    tasks, held_out, count = {}, [], 0
    for name, own in datasets.items():
        tasks[name] = own, range(count, count + sum(own.lengths) + len(own.lengths))
        held_out += [(count + start, count + stop) for start, stop in own.held_out]
        count = tasks[name][1].stop
    parts = list(datasets.values())
    indices = {task.name: task.index for task in spaces.tasks}
    key = {
        "tables": [[own.table.name, indices[name]] for name, own in datasets.items()],
        "slots": spaces.task_slots,
    }
    states = prepared_shapes(spaces, None)["state"]
    layout = table_layout(count, spaces.action_size, states)
    about = f"states, actions and rewards of the tasks {', '.join(datasets)}"
    table = cache.Entry(key, layout, partial(_fill, datasets, spaces), about)
    cache.require_space([table])
    if build:
        table.build()
    return Transitions(
        cache.digest([own.fingerprint for own in parts]),
        ", ".join(own.source for own in parts),
        spaces,
        table.folder,
        {key: _in_a_row([own.images[key] for own in parts]) for key in parts[0].images},
        held_out,
        max(own.return_range for own in parts),
        tuple(length for own in parts for length in own.lengths),
        tasks,
        tuple(weight for own in parts for weight in own.weights),
    )


def _fill(datasets: Mapping[str, Transitions], spaces: Spaces, append: cache.Append) -> None:
    names = [task.name for task in spaces.tasks]
    for name, own in datasets.items():
        table = cache.load(own.table)
        for start in range(0, len(table["reward"]), _BLOCK):
            rows = {key: np.array(x[start : start + _BLOCK]) for key, x in table.items()}
            state = rows.get("state", np.zeros((len(rows["reward"]), 0), np.float32))
            rows["state"] = with_task(torch.from_numpy(state), names.index(name), spaces).numpy()
            padding = spaces.action_size - own.spaces.action_size
            rows["action"] = np.pad(rows["action"], ((0, 0), (0, padding)))
            for key, values in rows.items():
                append(key, values)


def _in_a_row(arrays: Sequence[Parts]) -> Parts:
    return Parts(
        cache.digest([each.name for each in arrays]),
        arrays[0].array,
        tuple(key for each in arrays for key in each.keys),
        tuple(count for each in arrays for count in each.counts),
        {key: place for each in arrays for key, place in each.places.items()},
    )
