"""Writes what LeRobot's ACT and Diffusion Policy compute, for `test_parity.py` to compare with.

Run it with a Python that has `lerobot[diffusion]==0.6.0`: `python lerobot_outputs.py OUT.npz`.
Weights and inputs follow from their names, so only their shapes are stored. With `--paper`, the
networks have the papers' sizes, and the test reads that file from $LEROBOT_OUTPUTS.
"""

import argparse
import json
import math
import zlib
from importlib.metadata import version

import numpy as np
import torch

BATCH, STATE, ACTION, CAMERAS = 2, 5, 3, 2
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
COMPUTED = ("pos_grid", "vae_encoder_pos_enc", "num_batches_tracked")  # These are not weights.
SMALL_ACT = {
    "chunk_size": 6,
    "n_action_steps": 6,
    "dim_model": 32,
    "n_heads": 4,
    "dim_feedforward": 48,
    "n_encoder_layers": 2,
    "n_decoder_layers": 2,
    "n_vae_encoder_layers": 2,
    "latent_dim": 4,
}
SMALL_DIFFUSION = {"down_dims": (16, 24, 32), "diffusion_step_embed_dim": 16}


def uniform(name, *shape):
    """Values in ±1 that depend on nothing but the name."""
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    return torch.from_numpy(generator.random(shape, np.float32)).mul_(2).sub_(1)


def weight(name, shape):
    """Of a size at which every input still matters to the output."""
    x = uniform(name, *shape)
    if len(shape) > 1:
        return x.mul_(2 / math.sqrt(math.prod(shape[1:])))
    return 1 + x / 4 if name.endswith(("weight", "running_var")) else x / 8


def inputs(history, chunk, picture):
    """States, each camera's pictures, chunks, and which actions are real, if an episode ends."""
    pictures = (127.5 * (1 + uniform("pictures", CAMERAS, BATCH, history, 3, *picture))).byte()
    real = torch.arange(chunk) < torch.tensor([[chunk], [chunk // 2]])
    states, chunks = (
        uniform("states", BATCH, history, STATE),
        uniform("chunks", BATCH, chunk, ACTION),
    )
    return states, list(pictures), chunks, real


def build(policy_class, config_class, picture, **settings):
    from lerobot.configs.types import FeatureType, PolicyFeature

    camera = PolicyFeature(FeatureType.VISUAL, (3, *picture))
    features = {f"observation.images.{number}": camera for number in range(CAMERAS)}
    config = config_class(
        input_features={"observation.state": PolicyFeature(FeatureType.STATE, (STATE,))} | features,
        output_features={"action": PolicyFeature(FeatureType.ACTION, (ACTION,))},
        pretrained_backbone_weights=None,
        device="cpu",
        **settings,
    )
    policy, shapes = policy_class(config).eval(), {}
    for name, x in policy.state_dict().items():
        if not name.endswith(COMPUTED):
            shapes[name] = x.copy_(weight(name, x.shape)).shape
    chunk = len(config.action_delta_indices)
    states, pictures, chunks, real = inputs(config.n_obs_steps, chunk, picture)
    mean, std = torch.tensor([MEAN, STD])[:, :, None, None]
    seen = {key: (x / 255 - mean) / std for key, x in zip(features, pictures, strict=True)}
    seen = {key: x.squeeze(1) for key, x in (seen | {"observation.state": states}).items()}
    about = json.dumps({"shapes": shapes, "picture": picture})
    return policy, seen, {"action": chunks, "action_is_pad": ~real}, about


def act(paper):
    from lerobot.policies.act.modeling_act import ACTConfig, ACTPolicy

    picture, sizes = ((480, 640), {}) if paper else ((64, 96), SMALL_ACT)
    policy, seen, recorded, about = build(ACTPolicy, ACTConfig, picture, dropout=0.0, **sizes)
    found = {"about": about, "chunk": policy.predict_action_chunk(seen)}
    torch.manual_seed(0)
    found["noise"] = torch.randn(BATCH, policy.config.latent_dim)
    torch.manual_seed(0)
    found |= {f"padded_{key}": x for key, x in policy.train()(seen | recorded)[1].items()}
    torch.manual_seed(0)
    recorded["action_is_pad"].fill_(False)
    return found | {"loss": policy(seen | recorded)[0]}


def diffusion(paper):
    from diffusers import DDIMScheduler
    from lerobot.policies.diffusion.modeling_diffusion import DiffusionConfig, DiffusionPolicy

    picture, sizes = ((240, 320), {}) if paper else ((64, 96), SMALL_DIFFUSION)
    sizes = sizes | {"horizon": 16, "n_action_steps": 8}
    policy, seen, recorded, about = build(DiffusionPolicy, DiffusionConfig, picture, **sizes)
    model, shape = policy.diffusion, recorded["action"].shape
    torch.manual_seed(0)
    found = {"about": about, "noise": torch.randn(shape), "level": torch.randint(100, (BATCH,))}
    torch.manual_seed(0)
    found["loss"] = policy(seen | recorded)[0]

    pictures = torch.stack([seen[key] for key in policy.config.image_features], 2)
    condition = model._prepare_global_conditioning(seen | {"observation.images": pictures})
    torch.manual_seed(1)
    found["draws"] = torch.stack([torch.randn(shape) for _ in range(100)], 1)
    torch.manual_seed(1)
    found["ddpm"] = model.conditional_sample(BATCH, condition)
    model.noise_scheduler = DDIMScheduler.from_config(model.noise_scheduler.config)
    model.num_inference_steps = 10
    return found | {"ddim": model.conditional_sample(BATCH, condition, noise=found["draws"][:, 0])}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("--paper", action="store_true")
    arguments = parser.parse_args()
    arrays = {"lerobot": version("lerobot"), "paper": arguments.paper}
    for policy in (act, diffusion):
        arrays |= {f"{policy.__name__}/{key}": x for key, x in policy(arguments.paper).items()}
    np.savez_compressed(arguments.out, **arrays)


if __name__ == "__main__":
    main()
