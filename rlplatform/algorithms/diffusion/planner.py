"""The trained planner, which maps observations to plans and never sees a label."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rlplatform.algorithms.diffusion import process
from rlplatform.algorithms.diffusion.denoiser import Condition, Denoiser, Sizes
from rlplatform.core.errors import InputError, brief, fold, suggest
from rlplatform.nn.backbones import Pretrained
from rlplatform.nn.diffusion import cosine_schedule
from rlplatform.nn.portable import Call, Portable, exporting, fail_unless, finite_rows
from rlplatform.nn.prepare import as_tensor
from rlplatform.supervised.draws import ShardedNoise

if TYPE_CHECKING:
    from rlplatform.algorithms.diffusion.config import DiffusionConfig

SECONDS = 3  # in an observation
SAMPLES_AT_ONCE = 512
MOST_SAMPLES = 100_000


class TaskClassifier(nn.Module):
    def __init__(self, observation: int, width: int, tasks: int) -> None:
        super().__init__()
        self.shared = nn.Sequential(
            nn.Linear(observation, width),
            nn.Linear(width, 12 * width),
            nn.ReLU(),
            nn.Linear(12 * width, width),
            nn.ReLU(),
        )
        self.out = nn.Linear(width, tasks)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.kaiming_normal_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, start: Tensor, goal: Tensor) -> Tensor:
        return self.out(self.shared(torch.stack([start, goal])).mean(0))


class Networks(nn.Module):
    """The trained networks in one module, as DDP needs. An oracle has no classifier."""

    def __init__(self, denoiser: Denoiser, classifier: TaskClassifier | None) -> None:
        super().__init__()
        self.denoiser, self.classifier = denoiser, classifier

    def forward(
        self, x: Tensor, level: Tensor, given: Condition, draws: ShardedNoise | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return x̂₀ and the task's logits. `given` is the one-hot task, the start and the goal."""
        task, start, goal = given
        condition = self.denoiser.condition(task, start, goal, draws)
        logits = self.classifier(start, goal) if self.classifier else None
        return self.denoiser(x, level, condition, draws), logits


class PictureEncoder(nn.Module):
    """Embeds RGB pictures [h, w, 3] of any size as features [B, F], in training and in planning."""

    def __init__(self, backbone: Pretrained, size: int) -> None:
        super().__init__()
        self.backbone, self.size = backbone, size

    @torch.no_grad()
    def forward(self, pictures: Sequence[Any]) -> Tensor:
        whole = (as_tensor(x).to(self.backbone.mean.device).permute(2, 0, 1) for x in pictures)
        small = [self.shrink(x[None]) for x in whole]
        try:
            return self.backbone.pooled(torch.cat(small))
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"The backbone cannot take pictures of {self.size} pixels ({error}). Change "
                "model.image_size."
            ) from None

    def shrink(self, pictures: Tensor) -> Tensor:
        """Resize [B, 3, h, w] to the square that the backbone takes."""
        square = (self.size, self.size)
        return F.interpolate(pictures.float(), square, mode="bilinear", antialias=True)


@dataclass(frozen=True)
class Plan:
    steps: list[str]
    share: float  # of the samples, from 0 to 1
    task: str


class Planner(Portable):
    """Call it on batches of features for step numbers, or ask `plans` about one start and goal.

    Users get this from `rlplatform.load`, so what only the experiment needs has an underscore.
    """

    _mean: Tensor
    _std: Tensor
    _noise_mean: Tensor
    _noise_std: Tensor
    _of_task: Tensor  # [C, A], the steps that each task had in training

    def __init__(
        self,
        config: "DiffusionConfig",
        networks: Networks,
        sizes: Sizes,
        tasks: list[str],
        steps: list[str],
        caveats: dict[str, str],
    ) -> None:
        super().__init__()
        self.horizon, self.tasks, self.steps, self.caveats = sizes.horizon, tasks, steps, caveats
        self._networks, self._sizes = networks, sizes
        self._sampler, self._given_ends = config.sampler, config.oracle == "ends"
        self._alpha_bar = cosine_schedule(config.noise.levels)
        # Whether to export the sampler as a loop. A few unrolled MLP steps export faster, and a
        # user's denoiser is always unrolled, since a loop's body has stricter rules than a graph.
        kind, every_level = config.model.denoiser, config.sampler.method == "ddpm"
        self._looped = every_level if kind == "mlp" else ":" not in kind
        self._encoder: PictureEncoder | None = None
        self.register_buffer("_mean", torch.zeros(sizes.observation))
        self.register_buffer("_std", torch.ones(sizes.observation))
        self.register_buffer("_noise_mean", torch.zeros(sizes.horizon, sizes.actions))
        self.register_buffer("_noise_std", torch.ones(sizes.horizon, sizes.actions))
        self.register_buffer("_of_task", torch.zeros(sizes.tasks, sizes.actions, dtype=torch.bool))

    @torch.no_grad()
    def forward(self, start: Any, goal: Any, task: Any = None) -> Tensor:
        """One plan [B, T] for each start and goal [B, O], as an evaluation would predict it."""
        start, goal = (self._batch(x, name) for x, name in ((start, "start"), (goal, "goal")))
        if len(start) != len(goal):
            raise InputError(f"There are {len(start)} starts and {len(goal)} goals. Pair them.")
        return self._plan(start, goal, None if task is None else self._numbers(task, len(start)))

    @torch.no_grad()
    def plans(
        self, start: Any, goal: Any, *, task: str | None = None, samples: int = 1000, seed: int = 0
    ) -> list[Plan]:
        """The distinct plans among `samples`, the likeliest first.

        Args:
            start: Features of one second [F] or of three, [3, F] or flat; a picture [h, w, 3] of
                uint8, if the run was trained on videos; or for `oracle=ends`, a step's name.
            goal: The same.
            task: The task's name. By default, the task classifier predicts it.
        """
        if not (isinstance(samples, Integral) and 1 <= samples <= MOST_SAMPLES):
            raise InputError(f"samples is {brief(samples)}. Give 1 to {MOST_SAMPLES}.")
        given = None if task is None else _named(task, self.tasks, "task")[0]
        start = self._observation(start, "start", given)
        goal = self._observation(goal, "goal", given)
        chosen = self._classify(start, goal) if given is None else self._numbers([given], 1)
        counts = Counter(map(tuple, self._draw(chosen, start, goal, samples, seed).tolist()))
        return [
            Plan([self.steps[each] for each in plan], count / samples, self.tasks[int(chosen)])
            for plan, count in counts.most_common()
        ]

    def _plan(self, start: Tensor, goal: Tensor, task: Tensor | None = None) -> Tensor:
        task = self._classify(start, goal) if task is None else task
        shape = (start.shape[0], *self._noise_mean.shape)
        normal = partial(torch.randn, shape, device=start.device)
        return self._predict(task.to(start.device), start, goal, normal).argmax(2)

    def _checked_plan(self, start: Tensor, goal: Tensor, *task: Tensor) -> Tensor:
        plan = self._plan(start, goal, *task)
        return fail_unless(finite_rows(start, goal), plan, "The start or the goal is not finite.")

    def _exported_call(self) -> Call:
        """A planner trained on videos takes pictures, since only its encoder gives its features."""
        about = {"tasks": self.tasks, "steps": self.steps}
        task = {} if self._networks.classifier else {"task": torch.zeros(2, dtype=torch.int64)}
        ranges = dict.fromkeys(task, (0, len(self.tasks) - 1))
        if not (encoder := self._encoder):
            ends = dict.fromkeys(("start", "goal"), torch.zeros(2, self._sizes.observation))
            return Call(ends | task, self._checked_plan, self, ("plan",), ranges, about=about)

        def traced(start: Tensor, goal: Tensor, *task: Tensor) -> Tensor:
            small = (encoder.shrink(x.permute(0, 3, 1, 2)) for x in (start, goal))
            start, goal = (encoder.backbone.pooled(x).repeat(1, SECONDS) for x in small)
            return self._plan(start, goal, *task)

        def source(start: Tensor, goal: Tensor, *task: Tensor) -> Tensor:
            return self(*(encoder(x).repeat(1, SECONDS) for x in (start, goal)), *task)

        pictures = torch.zeros(2, encoder.size, encoder.size, 3, dtype=torch.uint8)
        ends = dict.fromkeys(("start", "goal"), pictures)
        ranges |= dict.fromkeys(ends, (0, 255))
        return Call(ends | task, traced, source, ("plan",), ranges, tuple(ends), about)

    def _standardise(self, observations: Tensor) -> Tensor:
        return (observations - self._mean) / self._std

    def _classify(self, start: Tensor, goal: Tensor) -> Tensor:
        if not self._networks.classifier:
            hint = f"task={brief(self.tasks[0])}"
            raise InputError(f"This run is an oracle, so it has to be given the task, e.g. {hint}.")
        start, goal = self._standardise(start), self._standardise(goal)
        return self._networks.classifier(start, goal).argmax(1)

    def _sample(
        self, task: Tensor, start: Tensor, goal: Tensor, normal: Callable[[], Tensor]
    ) -> Tensor:
        """Sample x̂₀ [B, T, A]. `normal` draws that shape, and the others have a batch of B or 1."""
        denoiser, sampler = self._networks.denoiser, self._sampler
        clamp = sampler.clamp
        x = self._noise_mean + self._noise_std * normal()
        task = F.one_hot(task, self._sizes.tasks).float()
        condition = denoiser.condition(task, self._standardise(start), self._standardise(goal))
        condition = [each.expand(x.shape[0], *each.shape[1:]) for each in condition]

        def denoise_at(x: Tensor, level: Tensor) -> Tensor:
            x0 = denoiser(x, level, condition)
            return x0.clamp(-1.0, 1.0) if clamp else x0

        def denoise(x: Tensor, level: int) -> Tensor:
            return denoise_at(x, torch.full((1,), level, device=x.device))

        alpha_bar, looped = self._alpha_bar, exporting() and self._looped
        if sampler.method == "ddpm":
            if looped:
                return process.sample_in_loop(denoise_at, x, process.ddpm_steps(alpha_bar), normal)
            return process.ddpm(denoise, x, alpha_bar, normal)
        if looped:
            steps = process.ddim_steps(alpha_bar, sampler.steps)
            return process.sample_in_loop(denoise_at, x, steps, normal)
        return process.ddim(denoise, x, alpha_bar, sampler.steps)

    def _predict(
        self, task: Tensor, start: Tensor, goal: Tensor, normal: Callable[[], Tensor]
    ) -> Tensor:
        if not self._sampler.deterministic:
            return self._sample(task, start, goal, normal)
        zeros = start.new_zeros(start.shape[0], *self._noise_mean.shape)
        return self._sample(task, start, goal, lambda: zeros)

    def _draw(self, task: Tensor, start: Tensor, goal: Tensor, samples: int, seed: int) -> Tensor:
        """Random plans [samples, T] for one window."""
        generator, found = torch.Generator(start.device).manual_seed(seed), []
        for done in range(0, samples, SAMPLES_AT_ONCE):
            shape = (min(SAMPLES_AT_ONCE, samples - done), *self._noise_mean.shape)
            normal = partial(torch.randn, shape, generator=generator, device=start.device)
            found.append(self._sample(task, start, goal, normal).argmax(2))
        return torch.cat(found)

    def _batch(self, value: Any, name: str) -> Tensor:
        x = as_tensor(value).to(self._mean)
        size = self._sizes.observation
        if x.shape[1:] not in ((size,), (SECONDS, size / SECONDS)):
            raise InputError(
                f"The {name} has the shape {list(x.shape)}. Give [B, {size}] or [B, {SECONDS}, F], "
                "or use `plans` for one start and goal."
            )
        return _finite(x, name).flatten(1)

    def _numbers(self, task: Any, count: int) -> Tensor:
        with suppress(TypeError, ValueError):
            x = torch.as_tensor(task, device=self._mean.device)
            if x.shape == (count,) and torch.isin(x, torch.arange(len(self.tasks)).to(x)).all():
                return x.long()
        raise InputError(f"task is {brief(task)}. Give {count} number(s) below {len(self.tasks)}.")

    def _observation(self, value: Any, name: str, task: int | None) -> Tensor:
        """Convert any of the forms that `plans` takes to an observation [1, O]."""
        if self._given_ends:  # COIN gives one name to steps of several tasks.
            steps = _named(value, self.steps, "step")
            step = max(steps, key=lambda each: bool(self._of_task[task or 0, each]))
            return F.one_hot(torch.tensor([step]), len(self.steps)).to(self._mean)
        width = self._sizes.observation // SECONDS
        forms = f"features of the shape [{width}], [{SECONDS}, {width}] or [{SECONDS * width}]"
        if self._encoder:
            forms += ", or an RGB picture [h, w, 3] of uint8"
        try:
            x = as_tensor(value)
        except (TypeError, ValueError):
            raise InputError(f"The {name} is {brief(value)}. Give {forms}.") from None
        if x.ndim == 3 and x.shape[2] == 3 and x.dtype == torch.uint8:
            if not self._encoder:
                raise InputError(
                    f"The {name} is a picture, and this run was trained on features from an "
                    f"extractor that it does not have. Give {forms}."
                )
            x = self._encoder([x])
        right_size = x.numel() in (width, SECONDS * width)
        if not right_size or x.shape[-1:] not in ((width,), (x.numel(),)):
            raise InputError(f"The {name} has the shape {list(x.shape)}. Give {forms}.")
        return _finite(x, name).reshape(-1, width).expand(SECONDS, -1).reshape(1, -1).to(self._mean)


def _finite(x: Tensor, name: str) -> Tensor:
    if not x.isfinite().all():
        raise InputError(f"The {name} holds NaN or infinity. Give finite features.")
    return x


def _named(name: Any, names: list[str], noun: str) -> list[int]:
    key = fold(name) if isinstance(name, str) else None
    if found := [number for number, each in enumerate(names) if fold(each) == key]:
        return found
    hint = suggest(str(name), names) or f" Give a name such as {brief(names[0])}."
    raise InputError(f"This run knows no {noun} {brief(name)}.{hint}")
