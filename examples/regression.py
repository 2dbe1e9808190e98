"""An experiment of your own: fit a noisy sine wave. The data is synthetic.

rlplatform run examples/regression.yaml
"""

import torch
from torch import nn

import rlplatform
from rlplatform import setting


class Settings(rlplatform.Config):
    width: int = setting(64, "Units in each hidden layer.", ge=1)
    lr: float = setting(3e-3, "Adam's learning rate.", resume="tunable", gt=0)


def network(width):
    return nn.Sequential(
        nn.Linear(1, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    )


def error(model, count, device):
    # The global generators are seeded, saved and restored for you.
    x = 6 * torch.rand(count, 1) - 3
    y = torch.sin(2 * x) + 0.1 * torch.randn(count, 1)
    return nn.functional.mse_loss(model(x.to(device)), y.to(device))


class Regression(rlplatform.Experiment):
    Config = Settings
    metric = rlplatform.Metric("eval/loss", "min")

    def __init__(self, config, context):
        self.config, self.device = config, context.device
        self.model = network(config.width).to(self.device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), config.lr)
        self.step = 0

    def advance(self, target):
        loss = error(self.model, 64, self.device)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.step += 1  # Short of `target` is fine: the loop calls again.
        return self.step, {"train/loss": loss}

    @torch.no_grad()
    def evaluate(self, seed):
        return {"eval/loss": error(self.model, 1000, self.device)}

    def save(self, checkpoint):
        checkpoint.write("model", self.model.state_dict())
        checkpoint.write("optimizer", self.optimizer.state_dict())

    def load(self, checkpoint):
        self.load_weights(checkpoint)
        self.optimizer.load_state_dict(checkpoint.read("optimizer"))
        self.optimizer.param_groups[0]["lr"] = self.config.lr  # It may have been changed.
        self.step = checkpoint.step

    def load_weights(self, checkpoint):
        self.model.load_state_dict(checkpoint.read("model"))

    @classmethod
    def predictor(cls, config, checkpoint):
        model = network(config.width)
        model.load_state_dict(checkpoint.read("model"))
        return model, (torch.zeros(2, 1),)
