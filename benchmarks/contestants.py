"""One side of a row of `speed.py`, in a process of its own: `contestants.py WHO CASE`.

For each line that it reads, it does the work once and prints the CPU seconds that took. A peer
first tries its modes, and goes on with the fastest.
"""

import json
import os
import sys
import time
import types
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import numpy as np
import torch

Work = Callable[[], object]
IMAGE, STATE, ACTIONS = (3, 84, 84), 4, 4  # FOWM's xArm
WALKER_STATE, WALKER_ACTIONS = 24, 6
BATCH, HORIZON = 256, 5
ACTS = 200  # actions of the policy alone that are timed together
# The cases with walker's shapes, and our preset for each. The rest are of FOWM's xArm.
WALKER_PRESETS = {
    "plan2": "tdmpc2",
    "update2": "tdmpc2",
    "policy": "bmpc",
    "policy_small": "bmpc-small",
}
SMALL = {"latent_dim": 64, "mlp_dim": 128, "enc_dim": 128, "num_q": 2}  # bmpc-small's networks


def seconds(work: Work) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def shaken(module: torch.nn.Module) -> torch.nn.Module:
    """So that no head is all zeros, as it is before training."""
    for parameter in module.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    return module


def ours(case: str) -> dict[str, Callable[[], Work]]:
    from gymnasium.spaces import Box, Dict

    from rlplatform.envs.spaces import describe_spaces
    from rlplatform.experiment.request import resolve
    from rlplatform.rl.agent import Batch
    from rlplatform.tdmpc import TDMPC, FOWMAgent, TDMPC2Agent

    case, _, precision = case.partition(":")
    settings = {"env.id": "none", "planner.enabled": not case.startswith("policy")}
    settings |= {"": {}, "int8": {"planner.int8": True}, "bf16": {"precision": "bf16"}}[precision]
    config = resolve(WALKER_PRESETS.get(case, "fowm-paper"), settings).config
    seen = Dict(image=Box(0, 255, IMAGE, np.uint8), state=Box(-1, 1, (STATE,)))
    spaces = seen, Box(-1, 1, (ACTIONS,))
    if case in WALKER_PRESETS:
        spaces = Box(-1, 1, (WALKER_STATE,)), Box(-1, 1, (WALKER_ACTIONS,))
    policy = shaken(TDMPC.make_policy(config, describe_spaces(*spaces, "none")))
    if case.startswith("policy"):  # from a simulator's array to an action, as a robot calls it
        state = spaces[0].sample()
        return {
            "default": lambda: lambda: [policy.reset() or policy.act(state) for _ in range(ACTS)]
        }
    if case == "update2":
        states, actions, rewards = walker_batch()
        yes = torch.ones(rewards.shape, dtype=torch.bool)
        windows = Batch({"state": states}, actions, rewards, ~yes, yes, torch.ones(BATCH))
        agent = TDMPC2Agent(config, policy)
        return {"default": lambda: lambda: agent.update(windows, 0, 0).read_metrics()}
    if case != "update":
        samples = [policy.batch_of_one(spaces[0].sample()) for _ in range(envs_in(case))]
        batch = {key: torch.cat([each[key] for each in samples]) for key in samples[0]}
        observation = batch.get("observation", batch)
        return {"default": lambda: lambda: policy(observation)}
    agent, yes = FOWMAgent(config, policy), torch.ones(HORIZON, BATCH, dtype=torch.bool)
    images = torch.randint(256, (HORIZON + 1, BATCH, *IMAGE), dtype=torch.uint8)
    observations = {"image0": images, "state": torch.rand(HORIZON + 1, BATCH, STATE)}
    steps = torch.rand(HORIZON, BATCH, ACTIONS), torch.rand(HORIZON, BATCH)
    windows = Batch(observations, *steps, ~yes, yes, torch.ones(BATCH))
    return {"default": lambda: lambda: agent.update(windows, 0, 0).read_metrics()}


def walker_batch() -> tuple[torch.Tensor, ...]:
    """The states, actions and rewards of one of TD-MPC2's batches."""
    shapes = (4, BATCH, WALKER_STATE), (3, BATCH, WALKER_ACTIONS), (3, BATCH)
    return tuple(map(torch.rand, shapes))


def tdmpc2(case: str) -> dict[str, Callable[[], Work]]:
    from benchmarks.authors import make_agent

    agent = make_agent(Path(os.environ["TDMPC2"]), **(SMALL if case == "plan_small" else {}))
    shaken(agent.model)
    states, actions, rewards = walker_batch()

    def work() -> object:
        if case == "update2":
            return agent._update(states, actions, rewards[..., None])["total_loss"].item()
        return agent.act(states[0, 0], eval_mode=True)

    def compiled() -> Work:
        """Their own mode, `reduce-overhead`, is for CUDA. One round is the same as the next."""
        name = "_update" if case == "update2" else "_estimate_value"
        setattr(agent, name, torch.compile(getattr(agent, name), dynamic=False))
        return work

    return {"eager": lambda: work, "compiled": compiled}


def envs_in(case: str) -> int:
    return 16 if case == "plan_16" else 1


def lerobot(case: str) -> dict[str, Callable[[], Work]]:
    # These need torchvision or `datasets`, and the policy uses nothing of theirs.
    policies = sys.modules["lerobot.policies"] = types.ModuleType("lerobot.policies")
    policies.__path__ = [str(Path(import_module("lerobot").__file__).with_name("policies"))]
    for name in ("configs.train", "datasets.utils", "utils.io_utils"):
        empty = sys.modules[f"lerobot.{name}"] = types.ModuleType(f"lerobot.{name}")
        empty.__getattr__ = lambda key: None if key[0] != "_" else getattr(object, key)
    from lerobot.configs.types import FeatureType, NormalizationMode, PolicyFeature
    from lerobot.policies.tdmpc.modeling_tdmpc import TDMPCConfig, TDMPCPolicy

    config = TDMPCConfig(
        input_features={
            "observation.image": PolicyFeature(FeatureType.VISUAL, IMAGE),
            "observation.state": PolicyFeature(FeatureType.STATE, (STATE,)),
        },
        output_features={"action": PolicyFeature(FeatureType.ACTION, (ACTIONS,))},
        n_action_repeats=1,
        device="cpu",
    )
    config.normalization_mapping["ACTION"] = NormalizationMode.IDENTITY
    policy = shaken(TDMPCPolicy(config))
    lead = (BATCH, HORIZON + 1) if case == "update" else (envs_in(case),)
    batch = {"observation.image": torch.rand(*lead, *IMAGE)}
    batch["observation.state"] = torch.rand(*lead, STATE)

    def plan() -> None:
        with torch.inference_mode():
            policy.select_action(dict(batch))

    def update() -> None:
        policy.forward(dict(batch))[0].backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 10)
        optimizer.step()
        optimizer.zero_grad()
        policy.update()

    if case == "update":
        optimizer = torch.optim.Adam(policy.model.parameters(), 3e-4, fused=True)
        batch |= {"action": torch.rand(BATCH, HORIZON, ACTIONS), "index": torch.arange(BATCH)}
        batch["next.reward"] = torch.rand(BATCH, HORIZON)
        for key in ("observation.state", "action", "next.reward"):
            batch[f"{key}_is_pad"] = torch.zeros(batch[key].shape[:2], dtype=torch.bool)
    work = update if case == "update" else plan

    def compiled() -> Work:
        for model in (policy.model, policy.model_target):
            heads = [model._dynamics, model._reward, model._pi, model._V, *model._Qs]
            for stack in heads + [model._encoder.image_enc_layers] * (case == "update"):
                stack.forward = torch.compile(stack.forward, dynamic=False)
        return work

    return {"eager": lambda: work, "compiled": compiled}


def torchrl(case: str) -> dict[str, Callable[[], Work]]:
    from tensordict import TensorDict
    from torchrl.modules import TdMpc2Planner
    from torchrl.trainers.algorithms.configs import modules

    sizes = {"latent_dim": 512, "action_dim": WALKER_ACTIONS}
    planner = TdMpc2Planner(
        shaken(modules._make_tdmpc2_world_model(observation_dim=WALKER_STATE, **sizes)),
        shaken(modules._make_tdmpc2_policy_prior(**sizes)),
        shaken(modules._make_tdmpc2_q_ensemble(**sizes)),
    )

    def plan() -> None:
        with torch.no_grad():
            planner(TensorDict({"observation": torch.rand(1, WALKER_STATE)}, [1]))

    def compiled() -> Work:
        planner._estimate_value = torch.compile(planner._estimate_value, dynamic=False)
        return plan

    return {"eager": lambda: plan, "compiled": compiled}


def fastest(contestant: Callable, case: str) -> tuple[Work, dict]:
    works, tried = {}, {}
    for name in contestant(case):
        try:
            works[name] = work = contestant(case)[name]()  # Each mode has networks of its own.
            began = time.monotonic()
            first, waited = seconds(work), time.monotonic() - began
            # A long piece of work is its own warm-up, unless it has just been compiled.
            more = 2 if first < 10 else int(name == "compiled") + int(case != "plan_16")
            later = min([seconds(work) for _ in range(more)] or [first])
            tried[name] = {"seconds": later, "first_call_seconds": max(first, waited)}
        except Exception as error:  # There may be no compiler.
            print(f"The mode {name} does not work: {error!r:.300}", file=sys.stderr)
    mode = min(tried, key=lambda name: tried[name]["seconds"])
    return works[mode], {"mode": mode, "tried": tried}


def main(who: str, case: str) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    import_module("torch._dynamo").config.recompile_limit = 64  # Every head shares one `forward`.
    work, about = fastest(globals()[who], case)
    print(json.dumps(about), file=answers)
    for _ in sys.stdin:
        print(seconds(work) / (ACTS if case.startswith("policy") else 1), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
