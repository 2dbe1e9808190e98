"""`rlplatform import`: a checkpoint of TD-MPC2's authors, as a run that has taken no step yet."""

import logging
import math
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlplatform.algorithms.tdmpc import published
from rlplatform.algorithms.tdmpc.experiment import TDMPC
from rlplatform.core.errors import InputError
from rlplatform.core.seeding import seeded
from rlplatform.core.spaces import Spaces
from rlplatform.envs import simulators
from rlplatform.envs.factory import EnvFactory
from rlplatform.experiment.request import resolve
from rlplatform.launch.spec import RunSpec, spec_for_run
from rlplatform.runs.checkpoint_manager import readable
from rlplatform.storage.store import Store

log = logging.getLogger(__name__)
# An evaluation at the paper's size takes most of an hour on a CPU, so none is made unasked.
_DEFAULTS = {"preset": "tdmpc2-auto", "steps": 0, "eval_episodes": 0}


@dataclass(frozen=True)
class _Imported:
    """As much of a checkpoint as `init_from` reads."""

    policy: dict[str, Any]
    step: int = 0

    def read(self, name: str) -> Any:
        return {"policy": self.policy}[name]


def spec_for_import(checkpoint: str, overrides: Mapping[str, Any], task: int | None) -> RunSpec:
    file = Path(checkpoint).expanduser().absolute()
    weights = published.read_checkpoint(file)
    fixed = published.settings_for(weights) | {"init_from": str(file)}
    if taken := next((key for key in overrides if key.startswith(("model.", "variant"))), None):
        raise InputError(f"{taken} follows from the checkpoint. Leave it out.")
    request = resolve(_DEFAULTS | fixed, overrides)
    config: Any = request.config
    if not config.env.id or config.env.exclusive:
        raise InputError("A checkpoint is imported for one simulator. Give it as env.id.")
    if config.name and next(readable(run := Store.open(config.storage) / config.name), None):
        raise InputError(f"{run.root} is a run already. Give another name.")

    spaces, order = _spaces_and_order(EnvFactory.resolve(config.env))
    states = sum(math.prod(each.shape) for each in spaces.inputs if each.kind == "state")
    weights = published.for_one_task(weights, task, states, spaces.action_size)
    with seeded(0):
        policy = TDMPC.make_policy(config, spaces)
    published.load_into(policy.model, weights, spaces, order)
    log.info(
        f"Each action is held for {config.env.action_repeat} step(s). The file does not say if it "
        "was trained that way, so set env.action_repeat if it was not."
    )
    saved = {"spaces": spaces.state_dict(), "weights": policy.state_dict(), "scaled": True}
    imported: Any = _Imported(saved)
    return replace(spec_for_run(request), imported=imported)


def _spaces_and_order(factory: EnvFactory) -> tuple[Spaces, list[str]]:
    """The authors flatten DMControl's observation in the order in which the simulator gives it."""
    with closing(factory.make()) as env:
        spaces = factory.describe(env).spaces
        names = [each.name for each in spaces.inputs]
        if len(names) == 1:
            return spaces, names
        if simulators.extra_for(factory.id) != "dmcontrol":
            raise InputError(
                f"{factory.id} has the observations {', '.join(names)}, and the checkpoint does "
                "not say in which order it saw them. Join them with one of env.wrappers."
            )
        given = list(env.unwrapped.observation_spec())  # type: ignore[attr-defined]
    return spaces, [name for name in given if name in names]
