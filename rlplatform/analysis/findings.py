"""What looks wrong in a run, from its metrics and settings.

Each rule needs evidence from several evaluations in a row, and is silent without it. The limits lie
well outside what healthy runs show: `benchmarks/diagnosis.py` has those runs.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from rlplatform.core.console import number
from rlplatform.runs.metrics import Row

RECENT = 3  # evaluations that have to agree
ENOUGH_UPDATES = 500  # before which a model is not blamed for what it does not know


@dataclass(frozen=True)
class Finding:
    cause: str  # a fixed name, for programs
    evidence: str
    remedy: str
    keys: tuple[str, ...]  # the settings to try


@dataclass(frozen=True)
class Evidence:
    rows: Sequence[Row]
    settings: Mapping[str, Any]  # by dotted key

    def series(self, name: str) -> list[float]:
        return [row[name] for row in self.rows if row.get(name) is not None]

    def latest(self, name: str) -> float:
        return (self.series(name) or [0])[-1]

    def recent(self, name: str) -> list[float]:
        """A diagnostic at the last few evaluations. Empty until the model has had time to learn."""
        key, updates, values = f"diagnostics/{name}", 0, []
        for row in self.rows:
            updates = row.get("total/updates") or updates
            if row.get(key) is not None and updates >= ENOUGH_UPDATES:
                values.append(row[key])
        return values[-RECENT:] if len(values) >= RECENT else []

    def always(self, name: str, condition: Callable[[float], bool]) -> bool:
        return bool(values := self.recent(name)) and all(map(condition, values))

    @property
    def reward_spread(self) -> float:
        """The widest that any evaluation has met. A good policy's own rewards may hardly vary."""
        return max(self.series("diagnostics/reward_spread"), default=0)

    @property
    def collapsed(self) -> bool:
        """The latents of an agent that stands still are alike too, but then so are its rewards."""
        least = max(0.02, (self.series("diagnostics/latent_spread") or [0])[0] / 3)
        varied = self.always("reward_spread", lambda spread: spread > 0.3 * self.reward_spread)
        return varied and self.always("latent_spread", lambda spread: spread < least)

    @property
    def misses_rewards(self) -> bool:
        return self.always("reward_error_1", lambda error: error > 0.4 * self.reward_spread > 0)

    @property
    def policy_is_dead(self) -> bool:
        """Its output has saturated, so that no gradient passes back through it."""
        norms = self.series("train/policy_grad_norm")
        last = norms[-RECENT:] if self.latest("total/updates") >= ENOUGH_UPDATES else []
        return len(last) == RECENT and max(last) < 1e-6 * max(norms)

    @property
    def has_improved(self) -> bool:
        returns, spread = self.series("eval/return"), self.latest("eval/return_std")
        return len(returns) > 1 and fmean(returns[1:][-RECENT:]) > returns[0] + spread


def find(rows: Sequence[Row], settings: Mapping[str, Any]) -> list[Finding]:
    """The first cause that keeps the model from learning explains the rest, so it stands alone."""
    run = Evidence(rows, settings)
    for rule in (_no_reward, _high_rate, _unscaled_states, _collapsed_latents, _hidden_state):
        if finding := rule(run):
            return [finding]
    rules = _too_hopeful, _stuck_at_bounds, _planner_hurts, _fell_back
    return [finding for rule in rules if (finding := rule(run))]


def _no_reward(run: Evidence) -> Finding | None:
    if run.settings.get("classifier.run"):  # The environment's own reward is then unused.
        return None
    played = run.series("train/return")
    largest = {*run.series("train/max_reward"), *run.series("eval/max_reward")}
    if largest != {0} or any(played + run.series("eval/return")):
        return None
    if (episodes := run.latest("total/episodes")) < 20 or run.latest("total/updates") < 1:
        return None
    return Finding(
        "no_reward",
        f"The reward has been 0 at every step of {episodes:.0f} episodes, so there is nothing to "
        "learn from.",
        "Check that the environment and its wrappers return a reward. If it comes only with a "
        "success, start from demonstrations with dataset.path, or explore further by raising "
        "env.action_repeat and warmup_steps.",
        ("env.wrappers", "dataset.path", "env.action_repeat", "warmup_steps"),
    )


def _high_rate(run: Evidence) -> Finding | None:
    rate, updates = run.settings.get("lr"), run.latest("total/updates")
    skipped = run.latest("total/skipped_updates")
    if not isinstance(rate, float):
        return None
    symptoms = {
        "The model gives every observation the same latent": run.collapsed,
        "The policy network has saturated": run.policy_is_dead,
        "The model cannot predict the rewards": run.misses_rewards,
    }
    symptom = next((text for text, seen in symptoms.items() if seen), None)
    if skipped >= max(10, updates / 100):
        evidence = f"In {skipped:.0f} of {updates:.0f} updates, a loss or gradient was not finite."
    elif symptom and rate >= 0.02:
        evidence = f"{symptom}, and lr is {rate:g}, which is far above what usually works."
    else:
        return None
    return Finding("learning_rate", evidence, f"Try lr={min(rate / 3, 1e-3):.1g}.", ("lr",))


def _unscaled_states(run: Evidence) -> Finding | None:
    if not run.always("state_size", lambda size: size > 200):
        return None
    keys: tuple[str, ...] = ("model.normalize_states",)
    remedy = "Start a run with model.normalize_states=true."
    if run.settings.get("model.normalize_states"):
        remedy = (
            "It moved far less before the first update, when the scales were measured. Raise "
            "warmup_steps, or scale it with one of env.wrappers."
        )
        keys = ("warmup_steps", "env.wrappers")
    size = number(run.recent("state_size")[-1])
    evidence = (
        f"One value of the state reaches the network at a size of {size}, and should be near 1."
    )
    return Finding("unscaled_observations", evidence, remedy, keys)


def _collapsed_latents(run: Evidence) -> Finding | None:
    if not run.collapsed or run.has_improved:
        return None
    return Finding(
        "collapsed_latents",
        f"The latents differ by only {run.recent('latent_spread')[-1]:.1%} of their size, so the "
        "model cannot tell one observation from another.",
        "One latent for everything is the easiest to predict, and only the rewards and values keep "
        "the latents apart. Lower loss.consistency and any loss of your own on the latents, or "
        "raise loss.reward, loss.value or reward_scale. Also check that observations change.",
        ("loss.consistency", "loss.reward", "loss.value", "reward_scale"),
    )


def _hidden_state(run: Evidence) -> Finding | None:
    lasting = run.always("reward_error_persistence", lambda share: share > 0.85)
    errors = run.recent("reward_error_1")
    if not (lasting and run.misses_rewards and errors[-1] > 0.7 * errors[0]):
        return None
    return Finding(
        "hidden_state",
        f"The model's rewards are off by {errors[-1] / run.reward_spread:.0%} of their spread, and "
        "are no longer improving. The error lasts from one decision to the next, so it is not "
        "noise: the reward seems to depend on something that the agent does not see.",
        "Put the goal, or whatever else sets the reward, into the observation. Check that none of "
        "env.wrappers removes it. For a speed that pictures hide, set model.frames=3.",
        ("env.wrappers", "model.frames"),
    )


def _too_hopeful(run: Evidence) -> Finding | None:
    if run.settings.get("classifier.run") or run.settings.get("reward_shift"):
        return None  # The values are then not in the units of the returns.
    pairs = list(zip(run.recent("value_predicted"), run.recent("value_actual"), strict=False))
    sizes = map(abs, run.series("diagnostics/value_actual")[:1] + run.series("eval/return"))
    scale = max(sizes, default=0)
    if not (pairs and scale and all(predicted > 5 * scale for predicted, _ in pairs)):
        return None
    return Finding(
        "overestimation",
        f"The model expects a value of {number(pairs[-1][0])}, and no evaluation has had a return "
        f"beyond ±{number(scale)}.",
        "Lower discount, ema_rate or utd. On a dataset, use the preset fowm-offline.",
        ("discount", "ema_rate", "utd"),
    )


def _stuck_at_bounds(run: Evidence) -> Finding | None:
    if run.has_improved:
        return None
    if run.policy_is_dead:
        evidence = "The policy network has saturated, and no longer gets a gradient."
    elif run.always("actions_at_bounds", lambda share: share > 0.98):
        evidence = "Over 98% of the actions are at their bounds."
    else:
        return None
    return Finding(
        "saturated_actions",
        f"{evidence} The return has not improved.",
        "Lower lr, or in TD-MPC2 and BMPC raise loss.entropy.",
        ("lr", "loss.entropy"),
    )


def _planner_hurts(run: Evidence) -> Finding | None:
    returns = run.series("eval/return") or [0]
    margin = max((max(returns) - min(returns)) / 4, run.latest("eval/return_std"))
    if not run.always("planner_gain", lambda gain: gain < -margin < 0):
        return None
    return Finding(
        "planner_hurts",
        f"The policy alone scores {number(-fmean(run.recent('planner_gain')))} more than the "
        "planner, which is exploiting the model's errors.",
        "Shorten planner.horizon, raise planner.uncertainty, or act with planner.enabled=false.",
        ("planner.horizon", "planner.uncertainty", "planner.enabled"),
    )


def _fell_back(run: Evidence) -> Finding | None:
    returns = run.series("eval/return")
    earlier, last = returns[1:-RECENT], returns[-RECENT:]
    if len(earlier) < RECENT:
        return None
    peak = max(min(earlier[at : at + RECENT]) for at in range(len(earlier) - RECENT + 1))
    gained, noise = peak - returns[0], 2 * max(run.series("eval/return_std"), default=0)
    if gained <= noise or max(last) > returns[0] + gained / 2:
        return None
    return Finding(
        "regression",
        f"The return had reached {number(peak)}, and has been at most {number(max(last))} in the "
        f"last {RECENT} evaluations.",
        "The best checkpoint is kept. To hold on to what was learned, lower lr or utd, or raise "
        "replay.capacity.",
        ("lr", "utd", "replay.capacity"),
    )
