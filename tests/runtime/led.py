"""Off-policy experiments for several learners, with the hard cases and some faults built in."""

import os
import signal
from pathlib import Path

import torch
from torch import nn

from examples.td3 import TD3, TD3Policy
from rlplatform import rl, tdmpc


class Demanding(tdmpc.TDMPC2Agent):
    """It has a head of its own, and the last window of every seventh batch is not finite."""

    @classmethod
    def make_model(cls, config, shapes, actions):
        model = super().make_model(config, shapes, actions)
        model.head = nn.Linear(config.model.latent, 1)
        for weights in model.q.parameters():  # Q then spreads enough to move its scale.
            nn.init.normal_(weights)
        return model

    def __init__(self, config, policy):
        super().__init__(config, policy)
        self.frozen = nn.Linear(actions := policy.spaces.action_size, actions).requires_grad_(False)

    def update(self, batch, step, seed):
        if self.updates % 7 == 3 and self.learners.rank == self.learners.count - 1:
            batch.reward[0, -1] = torch.inf
        return super().update(batch, step, seed)

    def extra_losses(self, batch, latents):
        error = self.model.head(latents[:-1]) - self.frozen(batch.action)
        return {"head": self.masked_mean(error.square().mean(-1), batch.mask)}


class DemandingTDMPC(tdmpc.TDMPC):
    Agent = Demanding


class Noisy(tdmpc.FOWMAgent):
    """It draws from the global generator, and each round changes its unit of reward."""

    def extra_losses(self, batch, latents):
        fault = Path(f"die-{self.learners.rank}")
        if self.learners.count > 1 and fault.exists() and self.updates == int(fault.read_text()):
            fault.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        noise = self.config.policy_std * torch.randn_like(latents)
        return {"noise": (noise * latents).mean()}

    def observe_rewards(self, rewards):
        self.rescale_rewards(0.9)


class NoisyTDMPC(tdmpc.TDMPC):
    """On rank 0, a file named `stop-at-STEP` or `fail-at-STEP` takes effect from that step."""

    Agent = Noisy

    def advance(self, target):
        for file in Path().glob("*-at-*"):
            what, _, step = file.name.split("-")
            if self.step >= int(step):
                file.unlink()
                if what == "stop":
                    self.context._stop.signal = signal.SIGINT
                else:
                    Path("mishap-error").write_text("once")
        return super().advance(target)


class NotingPolicy(TD3Policy):
    extra_shapes = {"note": (2,)}  # noqa: RUF012

    def decide(self, observation, state, noise, explore):
        decision = super().decide(observation, state, noise, explore)
        return decision._replace(extras={"note": observation["state"][:, :2]})


class Cloning(rl.Agent):
    """An agent outside the family. It writes priorities and extras back, and reads them again."""

    def __init__(self, config, policy):
        super().__init__(config, policy)
        self.optimizer = torch.optim.Adam(policy.parameters(), config.lr)

    def update(self, batch, step, seed):
        action = self.policy.actor(batch.observations["state"][:-1])
        error = (action - batch.action - batch.extras["note"]).square().mean((0, 2))
        self.optimizer.zero_grad()
        (loss := (batch.weight * error).mean()).backward()
        if self.config.name != "forgetful":
            self.learners.average_gradients(self.policy.parameters())
        self.optimizer.step()
        return rl.Update({"loss": loss}, error, {"note": action})


class Cloner(TD3):
    data_parallel = True

    @classmethod
    def make_policy(cls, config, spaces):
        return NotingPolicy(config, spaces)

    def make_agent(self, policy):
        return Cloning(self.config, policy)
