"""The actor of SAC or PPO as a plain module, which takes its likeliest action."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from rlplatform.core.spaces import Spaces
from rlplatform.nn.prepare import Observation
from rlplatform.rl.policy import Policy


class BaselinePolicy(Policy):
    state_size = noise_size = 0

    def __init__(self, spaces: Spaces, hidden: Sequence[int], repeat: int, squashed: bool) -> None:
        """SAC's is `squashed`, with ReLU inside. PPO's has tanh inside, and is clipped."""
        super().__init__(spaces, None, repeat)
        self._squashed, widths = squashed, [self.shapes["state"][0], *hidden]
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(widths):
            layers += [nn.Linear(inputs, outputs), nn.ReLU() if squashed else nn.Tanh()]
        outputs = spaces.choices or spaces.action_size
        self.layers = nn.Sequential(*layers, nn.Linear(widths[-1], outputs))
        self.requires_grad_(False)

    def decide(
        self, seen: Observation, state: Tensor, noise: Tensor, explore: bool
    ) -> tuple[Tensor, Tensor]:
        """A discrete action is its number among the choices."""
        x = self.layers(seen["state"])
        if self.spaces.choices:
            return x.argmax(1, keepdim=True), state
        return x.tanh() if self._squashed else x.clamp(-1.0, 1.0), state

    def copy_layers(self, theirs: Sequence[nn.Linear]) -> None:
        """From RLlib's. Its last layer goes on to the log-deviations, which are left out."""
        for ours, other in zip(self.layers[::2], theirs, strict=True):  # type: ignore[call-overload]
            ours.weight.copy_(other.weight.detach()[: ours.out_features])
            ours.bias.copy_(other.bias.detach()[: ours.out_features])
