"""TD-MPC, SAC and PPO."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

import rlplatform
from rlplatform.algorithms.baselines.policy import BaselinePolicy
from rlplatform.envs.spaces import describe_spaces
from rlplatform.experiment.request import resolve
from rlplatform.export import check, onnx_model, program
from rlplatform.export.signature import call_of
from rlplatform.tdmpc import TDMPC
from tests.export.samples import export, in_new_folder, seeded
from tests.helpers import TINY, record, tdmpc_config

pytestmark = pytest.mark.integration
# A planner's graph grows with its horizon, and so does the time that exporting takes.
PENDULUM = {"env.id": "Pendulum-v1", "env.kwargs": {}, "env.action_repeat": 2, "steps": 100}
PENDULUM |= {"horizon": 2, "planner.uncertainty": 1.0, "model.layer_norm": True}
ACTIONS = spaces.Box(np.float64([[-1, 0], [5, 2]]), np.float64([[3, 0.1], [6, 2]]), dtype=float)
ALONE = """
import json, sys
sys.modules.update(dict.fromkeys(["rlplatform", "ray", "einops", "gymnasium", "transformers"]))
import numpy as np, onnxruntime, torch

about = json.load(open("model.json"))
model = torch.export.load("model.pt2").module()
session = onnxruntime.InferenceSession("model.onnx")
state, other, actions = torch.zeros(about["state_shape"]), np.zeros(about["state_shape"], "f"), []
for step, observation in enumerate(np.load(sys.argv[1])):
    torch.manual_seed(step)
    action, state = model(torch.from_numpy(observation), state)
    torch.manual_seed(step)
    noise = torch.randn(about["onnx"]["noise_shape"]).numpy()
    inputs = {"observation": observation.astype("f"), "state": other, "noise": noise}
    second, other = session.run(["action", "next_state"], inputs)
    actions.append([action.numpy().tolist(), second.tolist()])
print(json.dumps(actions))
"""


def converted(model):
    """Both files of a model that no run holds, each checked as the command checks it."""
    with torch.no_grad():
        call = call_of(model.eval().requires_grad_(False), model.example_inputs())
        first = program.to_bytes(model, call)
        draws = onnx_model.noise_size(call)
        second = onnx_model.to_bytes(model, call, draws, list(call.outputs))
        check.check_module("model.pt2", program.from_bytes(first), call)
        check.check_onnx(second, call, draws)
    return program.from_bytes(first), onnx_model.from_bytes(second)


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    """The export and the policy of a short TD-MPC run."""
    with in_new_folder(tmp_path_factory):
        run = rlplatform.run(TINY, **PENDULUM)
        return export(run, "--onnx", "--checkpoint", "last"), rlplatform.load(run, "last")


def test_the_description_has_the_inputs_and_the_range_of_actions(pendulum):
    files, _ = pendulum
    files.assert_no_paths()
    assert (files.about["action_repeat"], files.about["state_shape"][0]) == (2, 1)
    assert (files.about["action_low"], files.about["action_high"]) == ([-2], [2])
    assert [(x["name"], x["shape"], x["dtype"]) for x in files.about["inputs"]] == [
        ("observation", [1, 3], "float32"),
        ("state", files.about["state_shape"], "float32"),
    ]


def test_an_episode_is_the_same_where_rlplatform_cannot_be_imported(pendulum, tmp_path):
    (files, policy), state = pendulum, None
    observations = np.random.default_rng(0).normal(size=(5, 1, 3))  # float64
    np.save("observations.npy", observations)
    command = [sys.executable, "-c", ALONE, tmp_path / "observations.npy"]
    found = json.loads(subprocess.check_output(command, cwd=files.folder))
    for step, (observation, (first, second)) in enumerate(zip(observations, found, strict=True)):
        torch.manual_seed(step)
        action, state = policy(observation, state)
        assert first == action.tolist()
        np.testing.assert_allclose(second, action, atol=1e-4)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_neither_file_acts_on_an_observation_that_is_not_finite(pendulum, bad):
    files, observation = pendulum[0], torch.zeros(2, 3)
    observation[1, 2] = bad
    state = torch.zeros(2, files.about["state_shape"][1])
    with pytest.raises(RuntimeError, match="not finite"):
        files.module(observation, state)
    with pytest.raises(Exception, match="out of data bounds"):
        files.onnx({"observation": observation, "state": state, "noise": files.noise(2)})


def test_an_untrained_planner_exports_with_level_candidates_and_every_fast_setting():
    fast = {"compile": True, "precision": "bf16", "planner.int8": True, "planner.samples": 128}
    fast |= {"model.hidden": 256, "model.layer_norm": False}
    files = export(rlplatform.run(TINY, steps=0, eval_episodes=0, horizon=1, **fast), "--onnx")
    assert files.about["step"] == 0


def test_a_run_on_a_dataset_alone_crops_resizes_and_stacks_its_pictures():
    record("set", 3, **{"env.camera": 32})
    settings = {"dataset.path": "set", "dataset.crop.pixels": [2, 0, 24, 32], "dataset.stride": 2}
    settings |= {"env.id": None, "env.kwargs": {}, "offline_steps": 10, "steps": 0}
    settings |= {"planner.enabled": False, "model.layer_norm": False}
    run = rlplatform.run(TINY, **settings, horizon=1, model={"frames": 2, "image_size": 20})
    files, policy = export(run, "--onnx"), rlplatform.load(run)
    assert files.about["action_repeat"] == 2

    state = torch.zeros(4, *files.about["state_shape"][1:])
    for _ in range(3):
        inputs = {
            x["name"]: (200 * torch.rand(4, *x["shape"][1:])).to(getattr(torch, x["dtype"]))
            for x in files.about["inputs"][:-1]
        }
        observation = {name.removeprefix("observation/"): x for name, x in inputs.items()}
        expected = seeded(policy, observation, state)
        assert_close(seeded(files.module, observation, state), expected, rtol=0, atol=0)
        action, _ = files.onnx(inputs | {"state": state, "noise": seeded(files.noise, 4)})
        assert_close(action, expected[0], rtol=0, atol=1e-3)
        state = expected[1]

    with pytest.raises(RuntimeError, match="dtype"):
        files.module({name: x / 255 for name, x in observation.items()}, state)
    with pytest.raises((AssertionError, RuntimeError), match="state"):
        files.module(observation, state[:, 1:])


def test_every_kind_of_observation_gives_the_same_actions():
    space = spaces.Dict(
        arm=spaces.Tuple([spaces.Box(-1, 1, (2, 2), np.float64), spaces.Discrete(3, start=1)]),
        state=spaces.MultiBinary(2),
        depth=spaces.Box(0, 255, (2, 20, 12, 1)),
        grey=spaces.Box(0, 255, (9, 9), np.uint8),
    )
    config = tdmpc_config(
        horizon=2,
        model={"latent": 4, "hidden": 8, "image_size": 16, "layer_norm": False},
        planner={"enabled": False},
    )
    torch.manual_seed(0), space.seed(0)
    policy = TDMPC.make_policy(config, describe_spaces(space, ACTIONS, "Test-v0"))
    for parameter in policy.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    module, session = converted(policy)

    sample = space.sample()
    arrays = {each.name: np.asarray(each.pick(sample))[None] for each in policy.spaces.inputs}
    observation = {name: torch.from_numpy(arrays[name]) for name in reversed(arrays)}
    state = torch.zeros(1, policy.state_size)
    expected = seeded(policy, observation, state)
    assert_close(seeded(module, observation, state), expected, rtol=0, atol=0)
    assert ACTIONS.contains(expected[0][0].numpy())

    observation |= {name: observation[name].float() for name in ("arm/0", "state")}
    inputs = {f"observation/{name}": x for name, x in observation.items()}
    found = session(inputs | {"state": state, "noise": seeded(torch.randn, 1, policy.noise_size)})
    assert_close(tuple(found), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("actions", [ACTIONS, spaces.Discrete(4, start=-1)], ids=["sac", "ppo"])
def test_a_baseline_has_the_same_call_with_an_empty_state(actions):
    described = describe_spaces(spaces.Box(-1, 1, (3,)), actions, "Test-v0", discrete=True)
    actor = BaselinePolicy(resolve("ppo", {"hidden": [16]}).config, described, actions is ACTIONS)
    module, session = converted(actor)
    observation, state = 5 * torch.randn(50, 3), torch.zeros(50, 0)
    expected = actor(observation)
    assert_close(module(observation, state), expected, rtol=0, atol=0)
    found = session({"observation": observation, "state": state})
    assert_close(tuple(found), expected, rtol=0, atol=1e-5)


def test_a_policy_that_has_only_cloned_is_exported_without_its_planner():
    record("set", 2)
    settings = {"dataset.path": "set", "clone_first": True, "offline_steps": 5, "steps": 0}
    policy = rlplatform.load(rlplatform.run(TINY, eval_episodes=0, **settings))
    model, _ = converted(policy)
    observation, state = policy.example_inputs()
    cloned = policy.model.mean_action(policy.model.encode(policy.prepare(observation)))
    assert_close(model(observation, state)[0], policy.to_environment(cloned))


COMPILED = """
import os, sys
os.environ["AOTI_RUNTIME_CHECK_INPUTS"] = "1"
sys.modules.update(dict.fromkeys(["rlplatform", "einops", "gymnasium"]))
import json, pytest, torch

policy, plain = torch._inductor.aoti_load_package("compiled.pt2"), torch.export.load("model.pt2")
seen, state = torch.rand(1, 3), torch.zeros(json.load(open("model.json"))["state_shape"])
torch.testing.assert_close(policy(seen, state)[0], plain.module()(seen, state)[0])
for wrong in (seen.double(), seen[:, :2], seen * torch.nan):
    with pytest.raises(RuntimeError):
        policy(wrong, state)
"""


def test_the_policy_alone_is_exported_and_compiled_and_refuses_bad_input(call):
    run = rlplatform.run(TINY, **PENDULUM | {"variant": "bmpc", "steps": 0, "eval_episodes": 0}).run
    status, out, err = call("export", run, "planner.enabled=false", "--compiled", "--out", "out")
    assert (status, out.count("One call takes")) == (0, 2), err
    about = json.loads(Path("out/model.json").read_text())
    assert about["overrides"] == {"planner.enabled": False} and not about["planner"]["enabled"]
    subprocess.run([sys.executable, "-I", "-c", COMPILED], cwd="out", check=True)
    assert "would become another experiment" in call("export", run, "model.hidden=8")[2]
