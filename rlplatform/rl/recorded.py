"""Learning from a run's own recording: its episodes as replay takes them, and how they went."""

from dataclasses import replace
from statistics import fmean

import numpy as np
import torch

from rlplatform.core.spaces import Input, to_unit_range
from rlplatform.data.dataset import Columns
from rlplatform.data.formats.lerobot_appending import SavedEpisodes
from rlplatform.data.outline import outline
from rlplatform.data.stats import CORRECTED
from rlplatform.nn.prepare import as_tensor, prepare_image, prepare_state
from rlplatform.rl import recording as columns
from rlplatform.rl.config import Reading, RewardModelConfig
from rlplatform.rl.recording import Recording, column_names
from rlplatform.rl.replay import Episode
from rlplatform.rl.rollout import EpisodeResult
from rlplatform.rl.scores import Collected, summarise


class RecordedEpisodes:
    """They are numbered over the whole run, even if its recording has begun anew in between."""

    def __init__(self, recording: Recording) -> None:
        self._saved, self._names = SavedEpisodes(recording.folder), column_names(recording.spaces)
        self._first: int = recording.origin["first_episode"]

    def count(self) -> int:
        return self._first + len(self._saved)

    def take(self, number: int, reading: Reading) -> tuple[Collected | None, int]:
        """The first episode from `number` on that was no evaluation, and the number after it."""
        for index in range(max(0, number - self._first), len(self._saved)):
            number, frames = self._first + index + 1, self._saved.columns(index)
            if not frames[columns.EVALUATION][0]:
                episodes = self._as_episode(index, frames, reading)
                metrics = summarise([result_of(frames, reading.classifier)], "train")
                return Collected(episodes, len(frames["action"]), metrics | timing(frames)), number
        return None, number

    def _as_episode(self, index: int, frames: Columns, reading: Reading) -> list[Episode]:
        """A recording has no final observation, so an episode of one step may give nothing."""
        seen = count = len(frames["action"])
        terminated, judge = bool(frames["next.terminated"][-1]), reading.classifier
        if judge and judge.terminate and frames[columns.VERDICT].any():
            # A classifier that runs beside the robot answers some steps late.
            count, terminated = int(frames[columns.VERDICT].argmax()) + 1, True
        cut = outline(count, min(count + 1, seen), terminated, reading.action_repeat)
        starts, stop, spaces = cut.steps[:-1], cut.steps[-1], reading.spaces
        if not len(starts):
            return []

        def summed(name: str) -> np.ndarray:
            return np.add.reduceat(frames[name][:stop].reshape(stop, -1).astype(float), starts)

        rewards = summed("next.reward")[:, 0]
        if judge:
            rewards = judge.reward * frames[columns.VERDICT][cut.steps[1:] - 1]
        low, high = np.array([spaces.action_low, spaces.action_high])
        actions = to_unit_range(summed("action") / np.diff(cut.steps)[:, None], low, high)
        observations, states = dict[str, np.ndarray](), []
        for each in spaces.inputs:
            name = self._names[each.name]
            if each.kind == "image":
                key = f"image{len(observations)}"
                pictures = frames[name] if name in frames else self._saved.pictures(index, name)
                prepared = [_prepared(x, each, reading.shapes[key]) for x in pictures]
                observations[key] = np.stack(prepared)[cut.frames]
            else:
                values = frames[name][cut.frames].reshape(-1, *each.shape)
                states.append(prepare_state(as_tensor(values), each))
        if states:
            observations["state"] = torch.cat(states, 1).numpy()
        episode = Episode(
            observations,
            actions.astype(np.float32),
            rewards.astype(np.float32),
            terminated,
            final_unseen=terminated and cut.frames[-1] < stop,
            corrected=summed(CORRECTED)[:, 0] > 0,
        )
        return [episode]


def _prepared(picture: np.ndarray, image: Input, shape: tuple[int, ...]) -> np.ndarray:
    stored = replace(image, shape=picture.shape, axes="h w c", low=0, high=255)
    return prepare_image(as_tensor(picture)[None], stored, shape[1:])[0].numpy()


def result_of(frames: Columns, classifier: RewardModelConfig | None) -> EpisodeResult:
    rewards, verdicts = frames["next.reward"], int(frames[columns.VERDICT].sum())
    if classifier and classifier.terminate:
        verdicts = min(verdicts, 1)
    return EpisodeResult(
        steps=len(rewards),
        total_reward=float(rewards.sum()),
        max_reward=float(rewards.max()),
        success=bool(frames["next.success"].any()),
        classifier_return=classifier.reward * verdicts if classifier else None,
        overridden=int(frames[columns.OVERRIDDEN].sum()),
        corrected=int(frames[CORRECTED].sum()),
    )


def timing(*episodes: Columns) -> dict[str, float]:
    """How well the control loop kept its rate. It is empty for episodes that had no clock."""

    def of_each_step(name: str) -> list[float]:
        return [value for frames in episodes for value in frames[name].tolist()]

    if not (plans := [seconds for seconds in of_each_step(columns.PLANNING) if seconds]):
        return {}
    return {
        "time/fps": 1 / fmean(of_each_step(columns.INTERVAL)),
        "time/late": fmean(seconds > 0 for seconds in of_each_step(columns.LATE)),
        "time/stalled": fmean(of_each_step(columns.STALLED)),
        "time/plan": fmean(plans),
        "time/plan_max": max(plans),
    }
