"""An RLlib algorithm, with its state as tensors. RLlib's own checkpoints are pickles."""

import logging
import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from ray import cloudpickle
from ray.exceptions import RayTaskError
from ray.tune.trainable import trainable
from torch import nn

from rlplatform.core.errors import Diverged, Failure, InputError
from rlplatform.core.faults import exits_as_errors, mark_intact
from rlplatform.runtime import ray_compat
from rlplatform.runtime.temporary import quieten_for_now, set_for_now
from rlplatform.runtime.worker_environment import WorkerEnvironment

MODULE = "default_policy"
FRAGMENT = 8  # decisions that each of SAC's workers makes between rounds of updates
_SHOWN = {"total_loss": "loss", "policy_loss": "policy_loss", "entropy": "entropy"}
_SHOWN |= {"qf_loss": "value_loss", "vf_loss": "value_loss", "alpha_value": "temperature"}


class RLlibTrainer:
    def __init__(
        self, config: Any, make_env: Callable[[], Any], device: torch.device, seed: int, step: int
    ) -> None:
        """`config` is SAC's or PPO's, and `step` is where the run stands."""
        self._sac, self._stack = hasattr(config, "tau"), ExitStack()
        quieten_for_now(self._stack, logging.ERROR, *ray_compat.RLLIB_LOGGERS)
        with warnings.catch_warnings(action="ignore"), ExitStack() as building:
            name = f"rlplatform-{seed}-{id(self)}"
            pickled = cloudpickle.dumps(make_env)
            ray_compat.register_env(name, partial(_make_env, pickled, WorkerEnvironment.here()))
            settings = _sac(config, step) if self._sac else _ppo(config)
            runners = config.workers if config.workers > 1 else 0
            settings.environment(name, normalize_actions=False, disable_env_checking=True)
            settings.env_runners(num_env_runners=runners, sample_timeout_s=None)
            settings.env_runners(env_runner_cls=ray_compat.env_runner_class())
            settings.fault_tolerance(restart_failed_env_runners=False)
            settings.debugging(seed=seed, log_level="ERROR", log_sys_usage=False)
            settings.reporting(min_time_s_per_iteration=0, metrics_num_episodes_for_smoothing=10)
            if device.type == "cuda":
                settings.learners(num_gpus_per_learner=1, local_gpu_idx=device.index or 0)
            # RLlib would leave an empty folder in ~/ray_results.
            logs = self._stack.enter_context(TemporaryDirectory())
            set_for_now(building, vars(trainable), "DEFAULT_STORAGE_PATH", logs)
            self._algorithm = settings.build_algo()
        self._stack.callback(self._algorithm.stop)
        torch.set_num_threads(config.threads)
        self._learner, self._optimizers = ray_compat.rllib_learner(self._algorithm.learner_group)
        self._module = self._learner.module[MODULE]
        self._new: list[tuple[np.ndarray, np.ndarray, np.ndarray, bool]] = []
        if self._sac:
            buffer = self._algorithm.local_replay_buffer
            self._add, buffer.add = buffer.add, self._record_and_add
        group, self._updating = self._algorithm.learner_group, False
        self._update, group.update = group.update, self._mark_and_update

    def iterate(self) -> tuple[int, dict[str, float]]:
        """Collect and train once. Returns the number of decisions collected, and metrics."""
        result = self._train()
        sampling, learning = result["env_runners"], result.get("learners", {}).get(MODULE, {})
        found = {ours: learning[theirs] for theirs, ours in _SHOWN.items() if theirs in learning}
        found["return"] = sampling.get("episode_return_mean", math.nan)
        numbers = {f"train/{key}": float(np.mean(value)) for key, value in found.items()}
        metrics = {key: value for key, value in numbers.items() if math.isfinite(value)}
        return int(sampling["num_env_steps_sampled"]), metrics

    def actor_layers(self) -> list[nn.Linear]:
        module = self._module
        parts = module.pi_encoder if self._sac else module.encoder.actor_encoder, module.pi
        return [each for part in parts for each in part.modules() if isinstance(each, nn.Linear)]

    def state_dict(self) -> dict[str, Any]:
        optimizers = self._optimizers
        return {
            "networks": self._module.state_dict(),
            "log_alpha": self._learner.curr_log_alpha[MODULE] if self._sac else None,
            "optimizers": {name: each.state_dict()["state"] for name, each in optimizers.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The optimisers keep their learning rates, which the user may have changed."""
        self._module.load_state_dict(state["networks"])
        if self._sac:
            self._learner.curr_log_alpha[MODULE].data.copy_(state["log_alpha"])
        for name, moments in state.get("optimizers", {}).items():
            optimizer = self._optimizers[name]
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        self._algorithm.env_runner_group.sync_weights(
            from_worker_or_learner_group=self._algorithm.learner_group, inference_only=True
        )

    def take_new_transitions(self) -> dict[str, np.ndarray]:
        """What was added to replay since the last call, as concatenated pieces of episodes."""
        if not self._new:
            return {}
        (*columns, terminated), self._new = zip(*self._new, strict=True), []
        names = ("observations", "actions", "rewards")
        rows = {name: np.concatenate(each) for name, each in zip(names, columns, strict=True)}
        lengths = np.array([len(rewards) for rewards in columns[2]])
        return rows | {"lengths": lengths, "terminated": np.array(terminated)}

    def restore_transitions(self, rows: Mapping[str, np.ndarray]) -> None:
        from ray.rllib.env.single_agent_episode import SingleAgentEpisode

        ends = np.cumsum(rows["lengths"])
        for index, (start, end) in enumerate(zip(ends - rows["lengths"], ends, strict=True)):
            piece = SingleAgentEpisode(
                observations=list(rows["observations"][start + index : end + index + 1]),
                actions=list(rows["actions"][start:end]),
                rewards=list(rows["rewards"][start:end]),
                terminated=bool(rows["terminated"][index]),
                len_lookback_buffer=0,
            )
            self._add(piece.to_numpy())

    def close(self) -> None:
        self._stack.close()

    def _train(self) -> Any:
        try:
            with warnings.catch_warnings(action="ignore"):
                return self._algorithm.train()
        except KeyboardInterrupt:
            ray_compat.kill_env_runners(self._algorithm.env_runner_group)
            raise
        except Exception as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, InputError | Failure):
                error = error.cause
            finite = all(each.isfinite().all() for each in self._module.parameters())
            mark_intact(error, finite and not (self._updating or isinstance(error, Diverged)))
            raise error from error.__cause__

    def _mark_and_update(self, **arguments: Any) -> Any:
        """An error between two updates leaves a state that is worth saving."""
        self._updating = True
        results = self._update(**arguments)
        self._updating = False
        return results

    def _record_and_add(self, episodes: list[Any]) -> None:
        for each in filter(len, episodes):
            columns = each.get_observations(), each.get_actions(), each.get_rewards()
            observations, actions, rewards = map(np.array, columns)
            self._new.append((observations, actions, rewards, bool(each.is_terminated)))
        self._add(episodes)


@exits_as_errors()
def _make_env(pickled: bytes, environment: WorkerEnvironment, context: Any) -> Any:
    if context.worker_index:  # Index 0 is the learner's own process.
        environment.enter()
    return cloudpickle.loads(pickled)()


def _sac(config: Any, step: int) -> Any:
    from ray.rllib.algorithms.sac import SACConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    warmup = math.ceil(max(0, config.warmup_steps - step) / config.env.action_repeat)
    updates = round(config.utd * FRAGMENT * config.workers)
    # With remote workers, RLlib also counts the learner's own process as a worker.
    counted = FRAGMENT * (config.workers + 1 if config.workers > 1 else 1)
    settings: Any = SACConfig()
    settings.env_runners(rollout_fragment_length=FRAGMENT)
    settings.reporting(min_sample_timesteps_per_iteration=5 * FRAGMENT)
    settings.rl_module(
        model_config=DefaultModelConfig(fcnet_hiddens=config.hidden, fcnet_activation="relu")
    )
    return settings.training(
        gamma=config.discount,
        actor_lr=config.lr,
        critic_lr=config.lr,
        alpha_lr=config.lr,
        tau=config.tau,
        train_batch_size_per_learner=config.batch_size,
        training_intensity=updates * config.batch_size / counted,
        num_steps_sampled_before_learning_starts=warmup,
        replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": config.capacity},
    )


def _ppo(config: Any) -> Any:
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    settings: Any = PPOConfig()
    networks = {"fcnet_activation": "tanh", "vf_share_layers": False, "free_log_std": False}
    settings.rl_module(model_config=DefaultModelConfig(fcnet_hiddens=config.hidden, **networks))  # type: ignore[arg-type]
    return settings.training(
        gamma=config.discount,
        lr=config.lr,
        train_batch_size_per_learner=config.rollout,
        minibatch_size=config.batch_size,
        num_epochs=config.epochs,
        clip_param=config.clip,
        lambda_=config.gae_lambda,
        entropy_coeff=config.entropy,
        use_kl_loss=False,
        vf_clip_param=math.inf,  # RLlib's default gives no gradient to an error above about 3.
    )
