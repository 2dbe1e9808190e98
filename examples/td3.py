"""An agent of your own: TD3 (Fujimoto et al., 2018), on states.

rlplatform run examples/td3.yaml
"""

from copy import deepcopy

import torch
from torch import nn

from rlplatform import InputError, rl, setting


class TD3Config(rl.OffPolicyConfig):
    hidden: int = setting(256, "Units in each hidden layer.", ge=1)
    lr: float = setting(1e-3, "Adam's learning rate.", resume="tunable", gt=0)
    discount: float = setting(0.99, "The discount for each decision.", ge=0, le=1)
    tau: float = setting(0.005, "How far the target networks move in a step.", gt=0, le=1)
    exploration: float = setting(0.1, "The deviation of the collectors' noise.", ge=0)
    target_noise: float = setting(0.2, "The deviation of the noise on target actions.", ge=0)
    policy_delay: int = setting(2, "Updates of the critics for each one of the actor.", ge=1)


def mlp(inputs, hidden, outputs):
    layers = [nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(hidden, outputs))


def q_values(critics, state, action):
    """Each critic's Q(s, a), as [2, B]."""
    return torch.stack([critic(torch.cat([state, action], 1))[:, 0] for critic in critics])


class TD3Policy(rl.Policy):
    """The part that acts. Collectors run copies of it, and it is what you load and export."""

    def __init__(self, config, spaces):
        super().__init__(config, spaces)
        self.exploration = config.exploration
        network = mlp(self.shapes["state"][0], config.hidden, spaces.action_size)
        self.actor = nn.Sequential(network, nn.Tanh())

    def decide(self, observation, state, noise, explore):
        action = self.actor(observation["state"])
        if explore:
            action = (action + self.exploration * noise).clamp(-1, 1)
        return rl.Decision(action, state)


class TD3Agent(rl.Agent):
    """The part that learns. Its modules and optimisers are saved and restored for you."""

    def __init__(self, config, policy):
        super().__init__(config, policy)
        inputs = policy.shapes["state"][0] + policy.spaces.action_size
        critics = [mlp(inputs, config.hidden, 1) for _ in range(2)]
        self.critics = nn.ModuleList(critics).to(self.device)
        self.target_critics = deepcopy(self.critics)
        self.target_actor = deepcopy(policy.actor)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), config.lr)
        self.actor_optimizer = torch.optim.Adam(policy.actor.parameters(), config.lr)

    def update(self, batch, step, seed):
        config = self.config
        # Time is a batch's first axis, and TD3 learns from the first transition of each window.
        state, next_state = batch.observations["state"][:2]
        action, reward, terminated = batch.action[0], batch.reward[0], batch.terminated[0]

        with torch.no_grad():
            noise = (config.target_noise * torch.randn_like(action)).clamp(-0.5, 0.5)
            next_action = (self.target_actor(next_state) + noise).clamp(-1, 1)
            next_q = q_values(self.target_critics, next_state, next_action).amin(0)
            target = reward + config.discount * ~terminated * next_q
        loss = (q_values(self.critics, state, action) - target).square().mean(1).sum()
        minimise(self.critic_optimizer, loss)

        if self.updates % config.policy_delay:
            return rl.Update({"loss": loss})
        actor_loss = -q_values(self.critics[:1], state, self.policy.actor(state)).mean()
        minimise(self.actor_optimizer, actor_loss)
        follow(self.target_actor, self.policy.actor, config.tau)
        follow(self.target_critics, self.critics, config.tau)
        return rl.Update({"loss": loss, "actor_loss": actor_loss})


def minimise(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def follow(target, online, tau):
    for old, new in zip(target.parameters(), online.parameters(), strict=True):
        old.lerp_(new, tau)


class TD3(rl.OffPolicyExperiment):
    Config = TD3Config

    @classmethod
    def make_policy(cls, config, spaces):
        return TD3Policy(config, spaces)

    def make_agent(self, policy):
        return TD3Agent(self.config, policy)

    @classmethod
    def check_inputs(cls, config, inputs):
        if set(inputs.shapes) != {"state"}:
            raise InputError("This TD3 takes no images. Give it observations that are states.")
