"""Scoring a policy: by playing episodes, or by its error on held-out demonstrations."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlplatform.algorithms.imitation.config import ImitationConfig
from rlplatform.algorithms.imitation.coordinates import nearest_turn
from rlplatform.algorithms.imitation.layout import Layout
from rlplatform.algorithms.imitation.network import Network
from rlplatform.algorithms.imitation.policy import ChunkPolicy
from rlplatform.algorithms.imitation.windows import Windows, cameras_in
from rlplatform.core.seeding import derive_seed
from rlplatform.core.stopping import abandoning
from rlplatform.envs.factory import EnvFactory
from rlplatform.experiment.interface import Context
from rlplatform.rl.collection import LONG_EPISODE
from rlplatform.rl.collector import Collector
from rlplatform.rl.scores import EpisodeReport, summarise
from rlplatform.supervised.trainer import map_sharded

SIDE_BY_SIDE = 25  # episodes that one rank plays at once
BATCH = 32  # held-out windows that are predicted at once
WEAK_EVIDENCE = (
    "eval/action_error is the distance from one recorded way of doing the task, which predicts "
    "success poorly. Only episodes on a robot or in a simulator show whether the policy works."
)


class Player:
    """The ranks take whole batches of episodes in turn, so their number changes no score."""

    def __init__(
        self,
        config: ImitationConfig,
        context: Context,
        factory: EnvFactory,
        policy: ChunkPolicy,
        renders: bool,
    ) -> None:
        self._episodes, self._context = config.eval_episodes, context
        self._collector = Collector([factory], lambda: policy, str(context.device), config.threads)
        self._report = EpisodeReport(context, config.eval_video and renders)

    def play(self, seed: int) -> dict[str, float]:
        context, mine = self._context, {}
        seeds = [derive_seed(seed, episode) for episode in range(self._episodes)]
        # Several ranks have to stop together, so only a single one can leave in mid-episode.
        with abandoning(lambda: context.world_size == 1 and context.stopping):
            for start in range(0, len(seeds), SIDE_BY_SIDE)[context.rank :: context.world_size]:
                video = self._report.wants_video and start == 0
                some = seeds[start : start + SIDE_BY_SIDE]
                mine[start] = self._collector.play(some, "evaluate", video, LONG_EPISODE).results
        found = {start: x for part in context.gather(mine) for start, x in part.items()}
        results = [result for start in sorted(found) for result in found[start]]
        if context.rank == 0:
            self._report.add(results, LONG_EPISODE)
        return summarise(results, "eval")

    def close(self) -> None:
        self._collector.close()


@dataclass(frozen=True)
class Predictions:
    """The part of each chunk that would be carried out, [N, E, A], in the dataset's units."""

    predicted: Tensor
    recorded: Tensor
    held: Tensor  # the last recorded action before the chunk
    real: Tensor  # [N, E]

    def errors(self) -> dict[str, float]:
        guesses = {"eval/action_error": self.predicted, "eval/action_error_baseline": self.held}
        return {k: float((x - self.recorded)[self.real].abs().mean()) for k, x in guesses.items()}


def predict_chunks(
    network: Network,
    layout: Layout,
    windows: Windows,
    rows: np.ndarray,
    executed: int,
    seed: int,
    context: Context,
) -> Predictions:
    """The policy is shown the recorded observations at `rows`, whatever it chose before."""

    def predict(part: np.ndarray) -> Tensor:
        batch = {key: x.to(context.device) for key, x in windows.batch(part).items()}
        generator = torch.Generator().manual_seed(derive_seed(seed, int(part[0])))
        noise = torch.randn(len(part), network.head.noise_size, generator=generator)
        inputs = batch["states"], cameras_in(batch), batch["task"], noise.to(context.device)
        return network.sample(*inputs)[:, :executed]

    batch, angles = windows.batch(rows, cameras=False), layout.conventions.action_angles
    low, high = torch.tensor(layout.bounds)

    def as_sent(actions: Tensor) -> Tensor:
        return nearest_turn(actions, (low + high) / 2, angles).clamp(low, high)

    recorded = as_sent(batch["chunks"][:, :executed])
    predicted = as_sent(map_sharded(predict, rows, BATCH, context))
    held = torch.from_numpy(windows.previous_actions(rows))[:, None].expand_as(recorded)
    predicted, held = (nearest_turn(x, recorded, angles) for x in (predicted, held))
    return Predictions(predicted, recorded, held, batch["real"][:, :executed])
