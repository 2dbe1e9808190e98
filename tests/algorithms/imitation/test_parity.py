"""With LeRobot's weights, the backbone and the head compute what LeRobot does.

`lerobot_outputs.py` wrote the fixture. Add `-s` to see the differences.
"""

import json
import os
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from rlplatform.algorithms.imitation.head import Seen, Sizes
from rlplatform.algorithms.imitation.network import TrainedCameras, make_head
from rlplatform.experiment.request import resolve
from rlplatform.nn.backbones import Pretrained
from tests.algorithms.imitation.lerobot_outputs import ACTION, MEAN, STATE, STD, inputs, weight

FIXTURE = os.environ.get("LEROBOT_OUTPUTS", Path(__file__).with_name("lerobot_outputs.npz"))
SMALL = {
    "act": {
        "chunk": 6,
        "execute": 6,
        "act": {"width": 32, "heads": 4, "feed_forward": 48, "latent": 4}
        | {"encoder_layers": 2, "decoder_layers": 2, "latent_layers": 2},
    },
    "diffusion": {"unet": {"widths": [16, 24, 32], "embedding": 16}},
}
# Each turns LeRobot's names into ours, by substitutions in this order.
RESNET = {
    r"^(conv1|0)\.": "embedder.embedder.convolution.",
    r"^(bn1|1)\.": "embedder.embedder.normalization.",
    r"^layer(\d)": lambda found: f"encoder.stages.{int(found[1]) - 1}.layers",
    r"^(\d)": lambda found: f"encoder.stages.{int(found[1]) - 4}.layers",
    r"conv(\d)": lambda found: f"layer.{int(found[1]) - 1}.convolution",
    r"bn(\d)": lambda found: f"layer.{int(found[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}
ACT = {
    r"^model\.": "",
    r"vae_encoder_cls_embed.weight": "style.summary",
    r"vae_encoder_robot_state_input_proj": "style.state",
    r"vae_encoder_action_input_proj": "style.action",
    r"vae_encoder_latent_output_proj": "style.last",
    r"vae_encoder": "style",
    r"encoder_robot_state_input_proj": "state",
    r"encoder_latent_input_proj": "latent",
    r"encoder_img_feat_input_proj": "cells",
    r"encoder_1d_feature_pos_embed.weight": "places",
    r"decoder_pos_embed.weight": "queries",
    r"decoder\.norm": "last.0",
    r"action_head": "last.1",
    r"coder\.layers": "coder",
    r"self_attn": "attention",
    r"multihead_attn": "cross_attention",
    r"out_proj": "out",
    r"linear1": "feed_forward.first",
    r"linear2": "feed_forward.second",
    r"norm1": "attention.norm",
    r"(decoder\.\d)\.norm2": r"\1.cross_attention.norm",
    r"norm[23]": "feed_forward.norm",
}
DIFFUSION = {
    r"diffusion\.rgb_encoder": "condition.cameras",
    r"pool\.nets": "0.scores",
    r"\.out\.": ".1.",
    r"diffusion\.unet": "denoiser",
    r"diffusion_step_encoder\.(\d)": lambda found: f"level.layers.{int(found[1]) - 1}",
    r"down_modules\.(\d)\.2": r"shorten.\1",
    r"up_modules\.(\d)\.2": r"lengthen.\1",
    r"(mid_modules|modules\.\d)\.0\.(?=[a-z])": r"\1.first.",
    r"(mid_modules|modules\.\d)\.1\.(?=[a-z])": r"\1.second.",
    r"down_modules\.0": "first",
    r"down_modules\.(\d)": lambda found: f"down.{int(found[1]) - 1}",
    r"mid_modules": "middle",
    r"up_modules": "up",
    r"conv1": "first",
    r"conv2": "second",
    r"\.block": "",
    r"cond_encoder\.1": "film",
    r"residual_conv": "shortcut",
    r"final_conv": "last",
}


def renamed(name, rules):
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def resnet(shapes, prefix):
    from transformers import ResNetConfig, ResNetModel

    config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    with torch.device("meta"):
        network = ResNetModel(config)
    names = {name: name.removeprefix(prefix) for name in shapes if name.startswith(prefix)}
    weights = {renamed(short, RESNET): weight(name, shapes[name]) for name, short in names.items()}
    network.load_state_dict(weights, assign=True)
    return Pretrained(network, MEAN, STD)


def head_weights(shapes, rules):
    weights = {renamed(x, rules): weight(x, shapes[x]) for x in shapes if "backbone" not in x}
    for name in [name for name in weights if "in_proj_" in name]:
        for part, x in zip(("query", "key", "value"), weights.pop(name).chunk(3), strict=True):
            weights[name.replace("in_proj_", f"{part}.")] = x
    return weights


@torch.no_grad()
def copied(policy, preset, backbones, rules):
    """LeRobot's outputs, and our side: the preset's config, the head's weights, and its inputs."""
    with np.load(FIXTURE) as file:
        theirs = {x.split("/")[1]: file[x] for x in file if x.startswith(f"{policy}/")}
        sizes = {} if file["paper"] else {"model": SMALL[policy]}
    shapes, picture = json.loads(str(theirs.pop("about"))).values()
    config = resolve(preset, {"dataset.path": "unused", **sizes}).config.model
    states, pictures, chunks, real = inputs(config.history, config.chunk, picture)
    make = (resnet(shapes, prefix) for prefix in backbones).__next__
    cameras = TrainedCameras(make, [(3, *picture)] * 2, config.share_backbone)
    maps = cameras([x.flatten(0, 1) for x in pictures])
    return SimpleNamespace(
        theirs={key: torch.from_numpy(x) for key, x in theirs.items()},
        config=config,
        sizes=Sizes(config.history, STATE, cameras.shapes, config.chunk, ACTION),
        weights=head_weights(shapes, rules),
        seen=Seen(states, [x.unflatten(0, (-1, config.history)) for x in maps]),
        chunks=chunks,
        real=real,
    )


def assert_matches(what, ours, theirs):
    difference = float((ours - theirs).abs().max())
    print(f"{what}: {difference:.1e}, in values up to {float(theirs.abs().max()):.2f}")
    assert difference < 1e-4, what


def assert_depends_on_the_cameras(head, seen, noise, chunk):
    """Or the comparison would say nothing about the backbone."""
    swapped = Seen(seen.state, [x.flip(0) for x in seen.maps])
    assert (head.sample(swapped, noise) - chunk).abs().max() > 1e-3


@torch.no_grad()
def test_act_matches_lerobot():
    case = copied("act", "act", ["model.backbone."], ACT)
    theirs, head = case.theirs, make_head(case.config, case.sizes)
    case.weights["cells.weight"] = case.weights["cells.weight"].flatten(1)
    missing, unexpected = head.load_state_dict(case.weights, strict=False)
    assert (missing, unexpected) == (["pictures.0", "pictures.1"], [])  # They start at 0.
    assert_matches("ACT's chunk", head.sample(case.seen, None), theirs["chunk"])
    assert_depends_on_the_cameras(head, case.seen, None, theirs["chunk"])

    draws = SimpleNamespace(normal=lambda *_: theirs["noise"], dropout=lambda _: lambda x: x)
    loss = head.loss(case.seen, case.chunks, torch.ones_like(case.real), draws)
    assert_matches("ACT's loss", loss.mean(), theirs["loss"])
    # LeRobot divides by the batch's real actions, which no rank can count. The paper does not.
    expected = theirs["padded_l1_loss"] * case.real.float().mean() + 10 * theirs["padded_kld_loss"]
    loss = head.loss(case.seen, case.chunks, case.real, draws)
    assert_matches("ACT's loss with padding", loss.mean(), expected)


@torch.no_grad()
def test_diffusion_policy_matches_lerobot():
    backbones = [f"diffusion.rgb_encoder.{number}.backbone." for number in range(2)]
    case = copied("diffusion", "diffusion-policy", backbones, DIFFUSION)
    theirs = case.theirs
    for sampler, steps in (("ddpm", 100), ("ddim", 10)):
        head = make_head(case.config.model_copy(update={"sampling_steps": steps}), case.sizes)
        head.load_state_dict(case.weights, assign=True)
        noise = theirs["draws"].flatten(1)[:, : head.noise_size]
        assert_matches(f"The chunk by {sampler}", head.sample(case.seen, noise), theirs[sampler])
    assert_depends_on_the_cameras(head, case.seen, noise, theirs["ddim"])

    draws = SimpleNamespace(normal=lambda *_: theirs["noise"], integers=lambda _: theirs["level"])
    loss = head.loss(case.seen, case.chunks, case.real, draws)
    assert_matches("Diffusion Policy's loss", loss.mean(), theirs["loss"])
