"""Every head takes every kind of input, and its draws do not depend on the rank."""

import pytest
import torch
from torch import nn

from rlplatform import InputError
from rlplatform.algorithms.imitation.config import ImitationModelConfig
from rlplatform.algorithms.imitation.diffusion import DiffusionHead
from rlplatform.algorithms.imitation.head import LEVELS, Seen, Sizes
from rlplatform.algorithms.imitation.network import make_head
from rlplatform.algorithms.imitation.unet import Convolution
from rlplatform.experiment.request import resolve
from rlplatform.nn.diffusion import cosine_schedule
from rlplatform.supervised.draws import ShardedNoise
from tests.algorithms.imitation.samples import SMALL_HEADS

BATCH, CPU = 5, torch.device("cpu")
HEADS = {
    "act": {"head": "act"},
    "diffusion": {"head": "diffusion"},
    "diffusion-unet": {"head": "diffusion", "denoiser": "unet"},
    "flow-unet": {"head": "flow", "denoiser": "unet"},
    "mse-unet": {"head": "mse", "denoiser": "unet"},
}
SIZES = {
    "no-camera": Sizes(history=1, state=3, maps=(), chunk=4, action=2),
    "no-state": Sizes(history=3, state=0, maps=((6, 2, 3), (6, 1, 2)), chunk=2, action=1),
    "frozen": Sizes(history=2, state=3, maps=((6, 1, 1), (6, 1, 1)), chunk=4, action=2),
}


def example(name, sizes):
    torch.manual_seed(0)
    config = ImitationModelConfig(chunk=sizes.chunk, sampling_steps=5, **HEADS[name], **SMALL_HEADS)
    state = torch.randn(BATCH, sizes.history, sizes.state)
    seen = Seen(state, [torch.randn(BATCH, sizes.history, *shape) for shape in sizes.maps])
    real = torch.arange(sizes.chunk) <= torch.arange(BATCH)[:, None]
    return make_head(config, sizes), seen, torch.rand(BATCH, sizes.chunk, sizes.action), real


def rows(seen, part):
    return Seen(seen.state[part], [x[part] for x in seen.maps])


def model(**settings):
    return resolve("imitation", {"dataset.path": "unused", "model": settings}).config.model


@pytest.mark.parametrize("inputs", SIZES)
@pytest.mark.parametrize("name", HEADS)
def test_an_example_has_the_same_loss_and_chunk_in_any_part_of_a_batch(name, inputs):
    head, seen, chunk, real = example(name, SIZES[inputs])
    noise, part, before = torch.randn(BATCH, head.noise_size), slice(3, 4), torch.get_rng_state()
    loss = head.loss(seen, chunk, real, ShardedNoise(7, BATCH, CPU))
    alone = head.loss(rows(seen, part), chunk[part], real[part], ShardedNoise(7, BATCH, CPU, part))
    torch.testing.assert_close(alone, loss[part])
    loss.sum().backward()
    assert all(p.grad.isfinite().all() for p in head.parameters())  # DDP waits for every one.

    with torch.no_grad():
        sampled = head.sample(seen, noise)
        alone = head.sample(rows(seen, part), noise[part])
    assert sampled.shape == chunk.shape
    torch.testing.assert_close(alone, sampled[part], atol=1e-4, rtol=0)
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize("name", ["act", "diffusion-unet"])
def test_a_head_trains_in_mixed_precision(name):
    head, *batch = example(name, SIZES["no-state"])
    exact = head.loss(*batch, ShardedNoise(7, BATCH, CPU))
    with torch.autocast("cpu", torch.bfloat16):
        rough = head.loss(*batch, ShardedNoise(7, BATCH, CPU))
    torch.testing.assert_close(rough.float(), exact, rtol=0.15, atol=0.05)


def test_act_ignores_padding_and_tells_its_pictures_apart():
    head, seen, chunk, real = example("act", SIZES["frozen"])
    other = chunk.where(real[:, :, None], 9)
    losses = [head.loss(seen, x, real, ShardedNoise(0, BATCH, CPU)) for x in (chunk, other)]
    torch.testing.assert_close(*losses)

    losses[0].sum().backward()
    torch.optim.Adam(head.pictures.parameters(), 0.3).step()
    for maps in (seen.maps[::-1], [x.flip(1) for x in seen.maps]):
        change = head.sample(seen, None) - head.sample(Seen(seen.state, maps), None)
        assert change.abs().max() > 1e-3


def test_dropout_keeps_the_mean_and_differs_by_example_and_by_call():
    drop, ones = ShardedNoise(0, 200, CPU).dropout(0.25), torch.ones(200, 5, 20)
    first, second = drop(ones), drop(ones)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert first.mean() == pytest.approx(1, abs=0.03)
    for one, other in ((first, second), (first[1:], first[:-1])):
        assert ((one == 0) & (other == 0)).float().mean() == pytest.approx(0.25**2, abs=0.015)


@pytest.mark.parametrize("steps", [10, 33, 100])
def test_with_a_perfect_denoiser_diffusion_samples_both_modes(steps):
    alpha_bar = torch.tensor(cosine_schedule(LEVELS))

    def denoiser(x, level, condition):
        """The expected noise, if the data is ±0.5."""
        a = alpha_bar[level.long(), None, None]
        x0 = 0.5 * (0.5 * a.sqrt() * x / (1 - a)).tanh()
        return (x - a.sqrt() * x0) / (1 - a).sqrt()

    head = DiffusionHead(nn.Identity(), denoiser, Sizes(1, 0, (), 1, 1), steps)
    noise = torch.randn(1000, head.noise_size, generator=torch.Generator().manual_seed(0))
    chunks = head.sample(None, noise)
    assert ((chunks.abs() - 0.5).abs() < 0.01).float().mean() > 0.98
    assert (chunks > 0).float().mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (5, 1), (3, 2)])
def test_a_convolution_is_the_same_as_a_matrix_product(kernel, stride):
    layer, x = Convolution(3, 16, kernel, stride), torch.randn(2, 3, 4)
    torch.testing.assert_close(layer(x), nn.Conv1d.forward(layer, x))


def test_diffusion_alone_scales_to_a_range():
    assert (model().scaling, model(head="Diffusion").scaling) == ("deviation", "range")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"head": "diffusion", "scaling": "deviation"}, "Set model.scaling=range"),
        ({"head": "diffusion", "sampling_steps": 101}, "give 5 to 100"),
        ({"denoiser": "unet", "chunk": 10}, "cannot halve 2 .* multiple of 4, such as 12"),
        ({"unet": {"widths": [32, 60]}}, "model.unet.*8 equal groups"),
        ({"unet": {"kernel": 4}}, "model.unet.*an odd number"),
        ({"act": {"heads": 3}}, "model.act.*3 heads cannot share"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        model(**settings)
