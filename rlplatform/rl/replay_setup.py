"""Starting the replay worker that a run's settings and inputs call for."""

from rlplatform.experiment.interface import Context, Worker
from rlplatform.rl.config import OffPolicyConfig
from rlplatform.rl.inputs import TaskInputs
from rlplatform.rl.mixed_replay import MixedReplay
from rlplatform.rl.policy import Policy
from rlplatform.rl.replay import Replay
from rlplatform.rl.ring import PictureSpace


def spawn_replay(
    config: OffPolicyConfig, context: Context, inputs: TaskInputs, policy: Policy
) -> Worker:
    replay = config.replay
    settings = (replay.capacity, config.horizon, replay.alpha, replay.beta, policy.frames)
    mixing = (MixedReplay, inputs.dataset, replay.balanced) if inputs.dataset else (Replay,)
    return context.spawn(*mixing, *settings, policy.extra_shapes, PictureSpace.of(replay))
