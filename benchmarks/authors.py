"""TD-MPC2's own code on a CPU: `python -m benchmarks.authors CHECKOUT` writes the tests' fixtures.

CHECKOUT is a clone of github.com/nicklashansen/tdmpc2, and the code needs tensordict 0.8.3. It is
run unchanged. It names the device `cuda` throughout, so it is built while that name means the CPU.
"""

import argparse
import sys
from collections import defaultdict
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

FIXTURES = Path(__file__).parents[1] / "tests/algorithms/tdmpc/authors"
# The figures of their config.yaml for the model of 5M parameters, and of DMControl's walker.
SETTINGS = {"obs": "state", "obs_shape": {"state": (24,)}, "action_dim": 6, "episode_length": 500}
SETTINGS |= {"multitask": False, "task_dim": 0, "episodic": False, "compile": False, "mpc": True}
SETTINGS |= {"num_enc_layers": 2, "enc_dim": 256, "mlp_dim": 512, "latent_dim": 512, "num_q": 5}
SETTINGS |= {"simnorm_dim": 8, "num_bins": 101, "vmin": -10, "vmax": 10, "bin_size": 0.2}
SETTINGS |= {"log_std_min": -10, "log_std_max": 2, "entropy_coef": 1e-4, "dropout": 0.01}
SETTINGS |= {"iterations": 6, "num_samples": 512, "num_pi_trajs": 24, "num_elites": 64}
SETTINGS |= {"horizon": 3, "temperature": 0.5, "min_std": 0.05, "max_std": 2, "batch_size": 256}
SETTINGS |= {"lr": 3e-4, "enc_lr_scale": 0.3, "grad_clip_norm": 20, "tau": 0.01, "rho": 0.5}
SETTINGS |= {"consistency_coef": 20, "reward_coef": 0.1, "value_coef": 0.1}
SETTINGS |= {"discount_denom": 5, "discount_min": 0.95, "discount_max": 0.995}
SMALL = {"enc_dim": 16, "mlp_dim": 16, "latent_dim": 16, "num_q": 3, "batch_size": 8}
SMALL |= {"dropout": 0.2, "iterations": 3, "num_samples": 40, "num_pi_trajs": 6, "num_elites": 8}
MANY_TASKS = {"multitask": True, "tasks": ["a", "b"], "task_dim": 4, "action_dims": [6, 1]}
MANY_TASKS |= {"episode_lengths": [500, 500], "num_q": 2}


class OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        def moved(x):
            return "cpu" if isinstance(x, str | torch.device) and str(x).startswith("cuda") else x

        args, kwargs = tree_map(moved, (args, kwargs or {}))
        return func(*args, **kwargs)


def make_agent(checkout: Path, **settings):
    sys.path.insert(0, str(checkout / "tdmpc2"))
    adam = torch.optim.Adam

    def without_capture(*arguments, capturable, **options):
        return adam(*arguments, fused=True, **options)  # the fastest that a CPU has

    with OnTheCpu(), mock.patch("torch.optim.Adam", without_capture):
        agent = import_module("tdmpc2").TDMPC2(SimpleNamespace(**SETTINGS | settings))
    agent.device = torch.device("cpu")
    return agent


def shaken(agent):
    """Far from the initial weights, so that every head's output matters."""
    for parameter in agent.model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return agent


def recorded(work) -> tuple[object, dict[str, list]]:
    """The result of `work`, and what it drew at random, in order."""
    draws, functions = defaultdict(list), import_module("common.math")
    pick, rand = functions.gumbel_softmax_sample, torch.rand

    def note(name, function, *arguments, **options):
        draws[name].append(result := function(*arguments, **options))
        return result

    def dropout(x, p, training, inplace):
        """Their ensemble runs under vmap, which no mask can leave. So its members share one."""
        if not training:
            return x
        draws["kept"].append(kept := masks[len(draws["kept"])][: len(x)] >= p)
        return x * kept / (1 - p)

    def elite(weights):
        draws["weights"].append(weights)
        return note("elite", pick, weights)

    masks = rand(2, SETTINGS["horizon"] + 1, SMALL["batch_size"], SMALL["mlp_dim"])
    noted = {x: partial(note, x, getattr(torch, x)) for x in ("randn", "randn_like", "randperm")}
    with (
        mock.patch.multiple(torch, **noted),
        mock.patch.object(F, "dropout", dropout),
        mock.patch.object(functions, "gumbel_softmax_sample", elite),
    ):
        return work(), dict(draws)


def as_published(weights: dict) -> dict:
    """The older layout, in which the ensemble's tensors are numbered."""
    parts, older = ["weight", "bias", "ln.weight", "ln.bias"], {}
    for key, x in weights.items():
        owner, _, rest = key.partition("params.")
        if "Qs" not in key and not key.startswith("log_std"):
            older[key] = x
        elif rest[:1].isdigit() and owner != "_detach_Qs_":
            layer, part = rest.split(".", 1)
            older[f"{owner[:-1]}.params.{4 * int(layer) + parts.index(part)}"] = x
    return older


def write_fixtures(checkout: Path) -> None:
    torch.manual_seed(0)
    FIXTURES.mkdir(exist_ok=True)
    agent, H, B = shaken(make_agent(checkout, **SMALL)), SETTINGS["horizon"], SMALL["batch_size"]
    agent.model.init()  # The target networks start as copies of the shaken ones.
    agent.save(FIXTURES / "today.pt")
    torch.save({"model": as_published(agent.model.state_dict())}, FIXTURES / "published.pt")
    agent.load(FIXTURES / "published.pt")  # Their own reader of that layout has to accept it.

    states, found = torch.randn(H + 1, B, 24), {}
    found["policy"] = {"states": states[0], "actions": policy_actions(agent, states[0])}
    found["plans"] = []
    for t in range(2):  # The second starts from the first, and explores.
        action, draws = recorded(partial(agent.act, states[t, 0], t0=not t, eval_mode=not t))
        mean = agent._prev_mean.clone()
        found["plans"].append({"state": states[t, 0], "action": action, "mean": mean, **draws})
    actions, rewards = 2 * torch.rand(H, B, 6) - 1, 3 * torch.randn(H, B, 1)
    metrics, draws = recorded(lambda: agent._update(states, actions, rewards))
    found["update"] = {"states": states, "actions": actions, "rewards": rewards, **draws}
    found["update"] |= {"metrics": {key: x.item() for key, x in metrics.items()}}
    agent.save(FIXTURES / "updated.pt")

    agent = shaken(make_agent(checkout, **SMALL | MANY_TASKS))
    agent.model._task_emb.weight.data *= 5  # Their norm is then above 1, which a lookup mends.
    agent.save(FIXTURES / "many-tasks.pt")
    padded = F.pad(states[0, :, :3], (0, 21))
    found["many-tasks"] = {"states": padded[:, :3], "actions": policy_actions(agent, padded, 1)}
    with torch.no_grad():
        task, a = torch.ones(B, dtype=torch.long), F.pad(actions[0, :, :1], (0, 5))
        z = agent.model.next(agent.model.encode(padded, task), a, task)
        found["many-tasks"] |= {"taken": a[:, :1], "q": agent.model.Q(z, a, task, "avg")}
    torch.save(
        tree_map(lambda x: x.clone() if torch.is_tensor(x) else x, found), FIXTURES / "results.pt"
    )


def policy_actions(agent, states: torch.Tensor, task: int | None = None) -> torch.Tensor:
    with mock.patch.object(agent.cfg, "mpc", False):
        return torch.stack([agent.act(each, eval_mode=True, task=task) for each in states])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    write_fixtures(parser.parse_args().checkout)
