"""The networks, the process and the noise, against the plain computation and hand arithmetic."""

import inspect

import pytest
import torch
from torch.nn import functional as F

from benchmarks import plain_planner as plain
from rlplatform.algorithms.diffusion import noise, process
from rlplatform.algorithms.diffusion.building import build_networks
from rlplatform.algorithms.diffusion.denoiser import Sizes
from rlplatform.algorithms.diffusion.planner import Planner
from rlplatform.experiment.request import resolve
from rlplatform.nn.diffusion import add_noise, cosine_schedule
from rlplatform.supervised.draws import ShardedNoise
from tests.algorithms.diffusion.samples import config

CPU, NIV, SMALL = torch.device("cpu"), Sizes(3, 48, 5, 1536), Sizes(3, 7, 2, 9)
ACTIONS = slice(SMALL.tasks, SMALL.tasks + SMALL.actions)
U_NETS = [("pdpp", False), ("actiondiffusion", False), ("actiondiffusion", True)]


def count(module):
    return sum(each.numel() for each in module.parameters())


def twin(settings, sizes):
    model = settings.model
    resampling = 2 if model.denoiser == "pdpp" else 1
    return plain.PlainUNet(sizes, model.width, model.multipliers, resampling, model.attention)


@pytest.fixture
def pair(request):
    """Settings, the real networks and the plain U-Net with the same weights, and a condition."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    name, attention = request.param
    # PDPP's lowest level has length 1. Were it narrower, its group norms would magnify rounding.
    multipliers = [1, 2, 4] if name == "pdpp" else [1, 1, 2]
    model = {"denoiser": name, "attention": attention, "width": 64, "multipliers": multipliers}
    settings = config(**{f"model.{key}": value for key, value in model.items()})
    networks, other = build_networks(settings, SMALL), twin(settings, SMALL)
    for parameter in networks.parameters():  # Nothing may be zero, and hide a difference.
        parameter.data += 0.05 * torch.randn_like(parameter)
    networks.denoiser.head[1].weight.data *= 10
    other.load_state_dict(plain.in_plain_layout(networks.denoiser.state_dict(), SMALL, torch.randn))
    condition = F.one_hot(torch.arange(8) % 2).double(), *torch.randn(2, 8, 9)
    yield settings, networks, other, condition
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("preset", "attention", "millions"),
    [("pdpp-niv", False, 41.7), *(("actiondiffusion-niv", *x) for x in [(0, 155.5), (1, 267.0)])],
)
def test_the_full_u_nets_have_the_papers_parameters_less_the_dead_ones(preset, attention, millions):
    settings = resolve(preset, {"dataset.path": "x", "model.attention": bool(attention)}).config
    with torch.device("meta"):
        networks, whole = build_networks(settings, NIV), count(twin(settings, NIV))
    unused_embedding = 48 * 256 * (preset != "pdpp-niv")
    assert round((whole + unused_embedding) / 1e6, 1) == millions
    assert count(networks.denoiser) == whole - (5 + 1536) * (256 + 1)
    assert count(networks.classifier) == 1537 * 512 + 513 * 6144 + 6145 * 512 + 513 * 5


@pytest.mark.parametrize("pair", U_NETS, indirect=True)
def test_the_savings_give_the_plain_loss_and_gradients(pair):
    settings, networks, other, condition = pair
    level, x0 = 7 * torch.arange(8), torch.zeros(8, 3, 18)
    x0[:, :, ACTIONS] = F.one_hot(torch.randint(7, (8, 3)), 7).double()
    x0, epsilon = plain.project(x0, *condition), torch.randn(8, 3, 18)
    draws = ShardedNoise(0, 8, CPU)

    def drop(x):
        if settings.model.denoiser == "pdpp":
            return x
        if x.shape[1] != 18:
            return 2 * x * (draws.uniform(*x.shape[1:]) >= 0.5)
        known, plan = draws.uniform(11, 3), draws.uniform(7, 3)
        return 2 * x * (torch.cat([known[:, :2], plan, known[:, 2:]], 1) >= 0.5)

    theirs = plain.loss(other, x0, level, epsilon, condition, 50, drop)
    alpha_bar = torch.tensor(cosine_schedule(50))[level]
    x = add_noise(x0[:, :, ACTIONS], alpha_bar, epsilon[:, :, ACTIONS])
    predicted = networks(x, level, condition, ShardedNoise(0, 8, CPU))[0]
    ours = process.weighted_loss(predicted, x0[:, :, ACTIONS], 10).sum()
    (ours + theirs).backward()
    torch.testing.assert_close(ours, theirs)
    gradients = {key: each.grad for key, each in networks.denoiser.named_parameters()}
    expected = {key: each.grad for key, each in other.named_parameters()}
    torch.testing.assert_close(plain.in_plain_layout(gradients, SMALL), expected)


@pytest.mark.parametrize("pair", U_NETS, indirect=True)
@pytest.mark.parametrize("method", ["ddim", "ddpm"])
def test_the_savings_give_the_plain_samples_and_clamping_is_a_choice(pair, method):
    settings, networks, other, (task, start, goal) = pair
    levels, steps = (25, 10) if method == "ddim" else (4, 1)
    found, draws = {}, torch.randn(levels, 8, 3, 18)
    for clamp in (False, True):
        settings = config(
            sampler={"method": method, "clamp": clamp, "steps": steps}, noise={"levels": levels}
        )
        planner = Planner(settings, networks, SMALL, [], [], {})
        with torch.no_grad():
            normal = iter(draws[..., ACTIONS]).__next__
            found[clamp] = planner._sample(task.argmax(1), start, goal, normal)
        theirs = plain.sample(
            other, iter(draws).__next__, (task, start, goal), levels, method, clamp
        )
        torch.testing.assert_close(found[clamp], theirs[:, :, ACTIONS])
    assert found[True].abs().max() == 1 < found[False].abs().max()


def test_the_narrowest_u_net_treats_one_plan_as_it_does_two():
    torch.manual_seed(0)
    settings = {"model.denoiser": "pdpp", "model.width": 32, "model.multipliers": [1, 1]}
    networks = build_networks(config(**settings, horizon=2), Sizes(2, 7, 2, 9))
    for parameter in networks.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    x, level = torch.randn(2, 2, 7), torch.arange(2)
    condition = torch.rand(2, 2), *torch.randn(2, 2, 9)
    alone = networks(x[:1], level[:1], [each[:1] for each in condition], None)[0]
    together = networks(x, level, condition, None)[0]
    torch.testing.assert_close(alone, together[:1], atol=1e-3, rtol=0)


def test_attention_starts_as_the_identity_and_then_all_of_it_learns():
    torch.manual_seed(0)
    settings = {"model.denoiser": "actiondiffusion", "model.attention": True, "oracle": "task"}
    settings |= {"model.width": 64, "model.multipliers": [1, 1]}
    networks = build_networks(config(**settings), SMALL)
    attention, x = networks.denoiser.middle.attention, torch.randn(4, 64, 3)
    assert torch.equal(attention(x), x)
    optimizer = torch.optim.AdamW(networks.parameters(), 1e-3)
    for _ in range(4):
        optimizer.zero_grad()
        inputs = torch.randn(4, 3, 7), torch.arange(4), (torch.rand(4, 2), *torch.randn(2, 4, 9))
        (networks(*inputs, None)[0] - 1).square().sum().backward()
        optimizer.step()
    assert [key for key, each in networks.named_parameters() if not each.grad.any()] == []
    assert (attention(x) - x).std(0).min() > 0  # more than a constant offset


def test_no_sampler_takes_a_label():
    for function in (process.ddim, process.ddpm, Planner._sample, Planner.forward, Planner.plans):
        assert not {"actions", "labels", "mask"} & set(inspect.signature(function).parameters)


def test_embeddings_are_scaled_whole_or_by_column_and_a_constant_is_no_division_by_zero():
    table = torch.tensor([[0.0, 5, 2], [8, 5, 4]])
    assert noise.normalise(table, "minmax").tolist() == [[-1, 0.25, -0.5], [1, 0.25, 0]]
    assert noise.normalise(table, "zscore").tolist() == [[-1, 0, -1], [1, 0, 1]]
    for how in ("minmax", "zscore"):
        for value in (0.0, 0.1):
            assert not noise.normalise(torch.full((3, 4), value), how).any()


def masked(kind, actions, width, multi, observation=30):
    """The noise of 2000 plans [2, 0, 1], where entry j of action a's embedding is 100(a+1) + j."""
    table = 100 * (torch.arange(actions)[:, None] + 1.0) + torch.arange(width)
    source = kind(Sizes(3, actions, 2, observation), table, multi)
    plans = torch.tensor([[2, 0, 1]]).expand(2000, -1)
    return source(plans, ShardedNoise(0, 2000, CPU)), source.prior(plans), table[[2, 0, 1]]


def test_the_released_single_mask_is_a_slice_that_the_projection_mostly_erases():
    found, (mean, std), rows = masked(noise.Released, 4, 6, multi=False)
    assert not mean.any() and (std == 1).all()
    # Of the 30 offsets in a row of 2 + 4 + 30, the first 6 reach the actions.
    assert (found > 50).any(2).float().mean() == pytest.approx(6 / 30, abs=0.02)
    seen = {tuple(x.where(x > 50, 0).tolist()) for x in found[:, 0]}
    padded = [0] * 5 + rows[0].tolist() + [0] * 4
    assert seen == {tuple(padded[7 - offset : 11 - offset]) for offset in range(7)}
    assert found[found < 50].std() == pytest.approx(1, abs=0.03)


def test_the_released_multi_mask_leaves_no_gaussian_noise():
    found, _, rows = masked(noise.Released, 4, 6, multi=True)
    own = found.diff(dim=1, prepend=torch.zeros(2000, 1, 4))
    for row in range(3):
        assert set(own[:, row].flatten().tolist()) == set(rows[row].tolist())


@pytest.mark.parametrize("multi", [False, True])
def test_with_more_steps_than_entries_the_released_mask_lies_among_the_actions(multi):
    found, _, rows = masked(noise.Released, 9, 4, multi)
    for plan in found[:200]:
        for row in range(3):
            under = plan[row] - (plan[row - 1] if multi and row else 0)
            assert any(torch.allclose(under[o : o + 4], rows[row], atol=1e-3) for o in range(5))
            assert (plan[row] > 50).sum() == 4


@pytest.mark.parametrize("multi", [False, True])
def test_the_additive_mask_keeps_the_gaussian_and_sampling_starts_from_its_statistics(multi):
    found, (mean, std), rows = masked(noise.Additive, 3, 6, multi)
    expected = rows[:, ::2].cumsum(0) if multi else rows[:, ::2]
    torch.testing.assert_close((mean, std), (expected, torch.ones(3, 3)))
    assert (found - expected).std() == pytest.approx(1, abs=0.03)
    source = noise.Additive(SMALL, torch.randn(7, 5, generator=torch.Generator()), multi)
    plans = torch.randint(7, (20_000, 3), generator=torch.Generator())
    drawn = source(plans, ShardedNoise(0, 20_000, CPU))
    torch.testing.assert_close(
        source.prior(plans), (drawn.mean(0), drawn.std(0)), atol=0.05, rtol=0
    )
