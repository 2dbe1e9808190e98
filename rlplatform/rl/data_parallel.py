"""Several learners: rank 0 leads, and the other ranks follow it through each chunk of updates.

Rank 0 alone has replay, the collectors and the checkpoints. For each chunk, it sends every follower
its share of the batches. All of them make the same updates, in which they average their gradients,
and the followers then send back their metrics, priorities and extras.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.utils._pytree import tree_map_only

from rlplatform.core.errors import InputError
from rlplatform.experiment.interface import Context, Worker
from rlplatform.nn.learners import ALONE, Learners
from rlplatform.nn.transfer import Upload
from rlplatform.rl.agent import Agent, Update
from rlplatform.rl.config import OffPolicyConfig
from rlplatform.rl.learner import Chunk, Learner, make_updates

log = logging.getLogger(__name__)
# Followers wait for as long as rank 0 collects or evaluates. Ray notices if it dies.
PATIENCE = timedelta(days=30)


@dataclass(frozen=True)
class Order:
    """What a follower is asked to do. The last three fields bring it up to date first."""

    share: dict[str, Any]  # its windows of each batch in the chunk
    batches: range
    step: int | None
    state: dict[str, Any] | None  # of the policy and the agent, in the first order only
    rewards: list[np.ndarray]  # that the agent on rank 0 has observed since the last order
    policy_step: int | None


@dataclass(frozen=True)
class Report:
    updates: dict[int, Update]  # by batch, on the CPU
    norms: dict[str, float]  # of the weights afterwards, to see that the learners still agree


class Team:
    """The messages between rank 0 and its followers. Every rank builds one at the same point."""

    def __init__(self, context: Context) -> None:
        self.learners = Learners(context.rank, context.world_size)
        self._group = distributed.new_group(backend="gloo", timeout=PATIENCE)
        self._followers_wait = True

    def order(self, orders: list[Order | None] | None = None) -> Order | None:
        """Rank 0 gives one for each rank, and each rank gets its own."""
        self._followers_wait, received = False, [None]
        distributed.scatter_object_list(received, orders, 0, self._group)
        return received[0]

    def report(self, report: Report) -> list[Report]:
        """Every rank gives its own, and rank 0 gets them all."""
        reports = [report] * self.learners.count
        distributed.gather_object(report, None if self.learners.rank else reports, 0, self._group)
        self._followers_wait = True
        return reports

    def dismiss(self) -> None:
        """After an error within a chunk they would not listen, and end with the process group."""
        if self.learners.rank == 0 and self._followers_wait:
            with suppress(RuntimeError):  # One of them may have died.
                self.order([None] * self.learners.count)


class Leader(Learner):
    """The learner on rank 0. Its followers get its state just before their first update.

    By then it has been loaded and calibrated, and later changes reach them with each order.
    """

    def __init__(
        self, agent: Agent, replay: Worker, stopping: Callable[[], bool], team: Team
    ) -> None:
        super().__init__(agent, replay, stopping)
        self._team, self.learners, self._state_sent = team, team.learners, False
        self._rewards: list[np.ndarray] = []
        self._policy_step: int | None = None

    def set_step(self, step: int) -> None:
        super().set_step(step)
        self._policy_step = step

    def observe_rewards(self, rewards: np.ndarray) -> None:
        super().observe_rewards(rewards)
        if self._state_sent:
            self._rewards.append(rewards)

    def agent_changed(self) -> None:
        self._state_sent, self._rewards = False, []

    def _update(self, chunk: Chunk, batches: range, step: int | None) -> dict[int, Update]:
        state = None if self._state_sent else _state_of(self.agent)
        news = state, self._rewards, self._policy_step
        followers = (replace(self.learners, rank=rank) for rank in range(1, self.learners.count))
        orders = [Order(chunk.share(each), batches, step, *news) for each in followers]
        self._team.order([None, *orders])
        self._state_sent, self._rewards = True, []

        reports = self._team.report(_work(self.agent, chunk.upload, batches, step, self.learners))
        _refuse_drift(reports, type(self.agent).__name__)
        return {k: _joined([report.updates[k] for report in reports]) for k in batches}


def follow(agent: Agent, team: Team) -> None:
    """Carry out the orders of rank 0, until it has no more."""
    while order := team.order():
        if order.state:
            agent.policy.load_state_dict(order.state["policy"])
            agent.load_state_dict(order.state["agent"])
            agent.updates = order.state["updates"]
        for rewards in order.rewards:
            agent.observe_rewards(rewards)
        if order.policy_step is not None:
            agent.policy.set_step(order.policy_step)
        upload = Upload(order.share, agent.device)
        team.report(_work(agent, upload, order.batches, order.step, team.learners))


def check_learners(config: OffPolicyConfig, experiment: str, able: bool, ranks: int) -> None:
    """Refuse several learners where they cannot work. `ranks` is what the experiment reserves."""
    if (count := config.learners) == 1:
        return
    if not able:
        raise InputError(
            f"learners is {count}, and the agent of {experiment} trains in one process. Set "
            "learners=1. Or call self.learners.average_gradients(parameters) after each backward "
            f"pass in its update, and set data_parallel = True in {experiment}."
        )
    if ranks != count:
        raise InputError(
            f"learners is {count}, and {experiment}.resources gives ranks={ranks}. Build on what "
            "super().resources(config) returns, or set learners=1."
        )
    if config.env.exclusive:
        raise InputError(
            f"learners is {count}, and a run with env.exclusive or env.realtime has one. "
            "Set learners=1, and use more only to pretrain with no env.id."
        )
    if rest := config.batch_size % count:
        raise InputError(
            f"batch_size is {config.batch_size}, which {count} learners cannot share equally. Use "
            f"a multiple of {count}, such as batch_size={config.batch_size + count - rest}."
        )
    if getattr(config, "compile", False):
        log.info("With several learners, `compile` applies to planning, and not to the update.")


def _state_of(agent: Agent) -> dict[str, Any]:
    state = {"policy": agent.policy.state_dict(), "agent": agent.state_dict()}
    return _on_the_cpu(state) | {"updates": agent.updates}


def _on_the_cpu(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.detach().cpu(), tree)


def _work(
    agent: Agent, upload: Upload, batches: range, step: int | None, learners: Learners
) -> Report:
    """One learner's part of a chunk. At any other time, as in an evaluation, it is alone."""
    agent.learners = learners
    try:
        updates = make_updates(agent, upload, batches, step, learners)
    finally:
        agent.learners = ALONE
    for k, update in updates.items():
        writes = _on_the_cpu((update.priorities, dict(update.extras))) if update.applied else None
        updates[k] = Update(update.read_metrics(), *writes) if writes else Update({}, applied=False)
    return Report(updates, _norms(agent))


@torch.no_grad()
def _norms(agent: Agent) -> dict[str, float]:
    norms = {
        name: weights.norm()
        for attribute, part in {"policy": agent.policy, **agent._parts()}.items()
        if isinstance(part, nn.Module)
        for name, weights in part.named_parameters(attribute)
    }
    return dict(zip(norms, torch.stack(list(norms.values())).tolist(), strict=True))


def _refuse_drift(reports: Sequence[Report], agent: str) -> None:
    """The tolerance allows for learners whose processors round differently."""
    for name, ours in reports[0].norms.items():
        if any(abs(report.norms[name] - ours) > 1e-3 * ours + 1e-6 for report in reports):
            raise InputError(
                f"The learners no longer have the same weights, first at {agent}.{name}. Call "
                "self.learners.average_gradients(parameters) between each backward pass and its "
                "optimiser's step, and change weights nowhere but in `update`. Or set learners=1."
            )


def _joined(shares: Sequence[Update]) -> Update:
    """The update on the whole batch. Its metrics are the means of the learners'."""
    if not all(share.applied for share in shares):
        return Update({}, applied=False)
    metrics = {}
    for name in {name: None for share in shares for name in share.metrics}:
        values = [share.metrics[name] for share in shares if name in share.metrics]
        metrics[name] = sum(values) / len(values)
    priorities = [each.priorities.flatten() for each in shares if each.priorities is not None]
    extras = {key: torch.cat([each.extras[key] for each in shares], 1) for key in shares[0].extras}
    return Update(metrics, torch.cat(priorities) if priorities else None, extras)
