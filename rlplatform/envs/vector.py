"""A batched simulator as an `EnvBatch`, which gives true transitions in every autoreset mode."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from rlplatform.core.spaces import Spaces
from rlplatform.core.watchdog import Hung
from rlplatform.envs import conventions
from rlplatform.envs.batch import Observations, Steps
from rlplatform.envs.batch_checks import BatchChecks
from rlplatform.envs.config import EnvConfig
from rlplatform.envs.wrappers import checked_reset, checked_step, watched

log = logging.getLogger(__name__)


class VectorBatch:
    def __init__(
        self, env: Any, config: EnvConfig, spaces: Spaces, time_limit: int | None = None
    ) -> None:
        """`time_limit` is one that the simulator does not apply itself."""
        self.env, self.size = env, int(conventions.attribute(env, "num_envs"))
        self._config, self._time_limit = config, time_limit
        self._culprit = f"env.id: {config.id}"
        self._mode = conventions.autoreset_mode(env, str(config.id))
        self._checks = BatchChecks(str(config.id), self.size, spaces)
        self._device: torch.device | None = None  # None for a simulator of arrays
        self._lengths = np.zeros(self.size, int)  # of the episodes so far
        self._resetting = np.zeros(self.size, bool)  # Those whose next step only resets them.
        self._doubted = False

    def reset(self, seed: int) -> Observations:
        self._checks.seed, self._checks.steps = seed, 0
        self._lengths[:], self._resetting[:] = 0, False
        observations = self._reset(lambda: self.env.reset(seed=seed))
        tensors = (x for x in observations.values() if isinstance(x, Tensor))
        self._device = next((x.device for x in tensors), None)
        return observations

    def step(self, commands: Tensor) -> Steps:
        checks = self._checks
        checks.actions(commands)
        sent = commands.to(self._device or "cpu", copy=True)
        checks.steps += 1
        answer = self._watch("step", lambda: self.env.step(sent if self._device else sent.numpy()))
        observation, reward, terminated, truncated, info = checked_step(answer, self._culprit)

        only_reset, stepped = self._resetting, ~self._resetting
        self._lengths += stepped
        terminated = stepped & (checks.numbers(terminated, "`terminated`") != 0)
        truncated = stepped & (checks.numbers(truncated, "`truncated`") != 0)
        ended = terminated | truncated
        late = self._lengths >= (self._time_limit or np.inf)
        self._lengths[ended | late] = 0
        self._resetting = np.zeros(self.size, bool)
        observations, reward = (
            checks.observations(observation),
            checks.numbers(reward, "the reward"),
        )
        if reward[only_reset].any():
            self._doubt("it gave a reward in a step that should only have reset an environment")
        executed, corrected = checks.overrides(info)
        steps = Steps(
            observations,
            np.where(stepped, reward, 0.0).tolist(),
            terminated.tolist(),
            (truncated | late).tolist(),
            _where(stepped, checks.success(info), [None] * self.size),
            _where(stepped, executed, [None] * self.size),
            _where(stepped, corrected, [None] * self.size),
            only_reset.tolist(),
        )
        return self._after_endings(steps, info, ended, late) if (ended | late).any() else steps

    @property
    def frame_rate(self) -> float | None:
        if conventions.attribute(self.env, "render_mode") != "rgb_array":
            return None
        return (conventions.attribute(self.env, "metadata") or {}).get("render_fps") or 30

    def render(self) -> np.ndarray:
        return self._watch("render", lambda: conventions.first_picture(self.env))

    def close(self) -> None:
        try:
            self._watch("close", getattr(self.env, "close", lambda: None))
        except Hung as error:  # It must not hide why the run is ending.
            log.warning("%s", error)

    def _after_endings(
        self, steps: Steps, info: Mapping[str, Any], ended: np.ndarray, late: np.ndarray
    ) -> Steps:
        """`ended` marks the episodes that the simulator ended, and `late` those out of time."""
        final = info.get("final_obs", info.get("final_observation"))
        waiting = ended | late
        if ended.any() and (self._mode == AutoresetMode.SAME_STEP or final is not None):
            steps = self._with_finals(steps, final, info.get("final_info"), ended)
            waiting = late & ~ended
        elif self._mode == AutoresetMode.NEXT_STEP and not (late & ~ended).any():
            self._resetting = ended
            return steps
        if waiting.any():
            restarted = self._reset(lambda: conventions.reset_some(self.env, waiting, self._device))
            if self._changed(steps.restarted or steps.observations, restarted, ~waiting):
                self._doubt('environments outside options["reset_mask"] changed in a reset')
            steps = steps._replace(restarted=restarted)
        return steps

    def _with_finals(self, steps: Steps, final: Any, final_info: Any, ended: np.ndarray) -> Steps:
        """The simulator has reset those that ended, so their rows describe the new episodes."""
        checks = self._checks
        steps = steps._replace(restarted=steps.observations, final_unseen=final is None)
        if final is None and isinstance(self.env, VectorEnv):
            self._doubt('an episode ended with no info["final_obs"]')
        if final is not None:
            steps = steps._replace(observations=checks.with_final(steps.observations, final, ended))
        if final_info is None:
            return steps
        executed, corrected = checks.overrides(final_info)
        return steps._replace(
            success=_where(ended, checks.success(final_info), steps.success),
            executed_action=_where(ended, executed, steps.executed_action),
            corrected=_where(ended, corrected, steps.corrected),
        )

    def _changed(self, before: Observations, after: Observations, rows: np.ndarray) -> bool:
        """Only arrays are compared. Simulators of tensors often add new noise to every row."""
        if self._device:
            return False
        return not all(np.array_equal(x[rows], after[key][rows]) for key, x in before.items())

    def _doubt(self, sign: str) -> None:
        """It only warns, as a wrapper or noise can give the same sign in a sound simulator."""
        if not self._doubted:
            self._doubted = True
            log.warning(
                f"{self._config.id} has the autoreset mode {self._mode.name}, but {sign}. Check "
                'that it resets as its metadata["autoreset_mode"] says, because replay gets false '
                "transitions otherwise."
            )

    def _reset(self, call: Callable[[], Any]) -> Observations:
        observation, _ = checked_reset(self._watch("reset", call), self._culprit)
        return self._checks.observations(observation)

    def _watch(self, method: str, call: Callable[[], Any]) -> Any:
        return watched(call, method, self._config, self._checks.moment)


def _where(mask: np.ndarray, these: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    return [a if chosen else b for chosen, a, b in zip(mask.tolist(), these, others, strict=True)]
