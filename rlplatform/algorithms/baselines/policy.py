"""The actor of SAC or PPO as a plain module, which takes its likeliest action."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from rlplatform.core.spaces import Spaces
from rlplatform.nn.prepare import Observation
from rlplatform.rl.policy import Decision, Policy


class BaselinePolicy(Policy):
    def __init__(self, config: Any, spaces: Spaces, squashed: bool) -> None:
        """SAC's is `squashed`, with ReLU inside. PPO's has tanh inside, and is clipped."""
        super().__init__(config, spaces)
        self.noise_size, self._squashed = 0, squashed
        widths = [self.shapes["state"][0], *config.hidden]
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(widths):
            layers += [nn.Linear(inputs, outputs), nn.ReLU() if squashed else nn.Tanh()]
        outputs = spaces.choices or spaces.action_size
        self.layers = nn.Sequential(*layers, nn.Linear(widths[-1], outputs))
        self.requires_grad_(False)

    def decide(
        self, observation: Observation, state: Tensor, noise: Tensor, explore: bool
    ) -> Decision:
        """A discrete action is its number among the choices."""
        x = self.layers(observation["state"])
        if self.spaces.choices:
            return Decision(x.argmax(1, keepdim=True), state)
        return Decision(x.tanh() if self._squashed else x.clamp(-1.0, 1.0), state)

    def copy_layers(self, theirs: Sequence[nn.Linear]) -> None:
        """Copy RLlib's layers, without the outputs for log-deviations that its last one has."""
        for ours, other in zip(self.layers[::2], theirs, strict=True):  # type: ignore[call-overload]
            ours.weight.copy_(other.weight.detach()[: ours.out_features])
            ours.bias.copy_(other.bias.detach()[: ours.out_features])
