"""Every use of Ray's private interfaces. Run this file's tests before changing Ray's version."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import ray
from ray._private import ray_constants, state, utils
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]
from ray.core.generated import gcs_pb2
from ray.util.placement_group import PlacementGroup

from rlplatform.core.faults import exits_as_errors
from rlplatform.runtime.temporary import set_for_now

RLLIB_LOGGERS = ("ray.rllib", "ray.tune", "ray._common.deprecation")


def disable_dashboard_and_autoscaler() -> None:
    """Even with no dashboard, Ray starts one for usage reports, which contacts cloud services."""
    for unused in (Node.start_api_server, Node.start_monitor):
        setattr(Node, unused.__name__, lambda *arguments, **options: None)


def reload_auth_settings() -> None:
    """Ray reads RAY_AUTH_MODE and RAY_AUTH_TOKEN once, and would not notice a change."""
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def bind_to_loopback(stack: ExitStack) -> None:
    """The environment variable for this has no effect once Ray has been imported."""
    set_for_now(stack, vars(ray_constants), "ENABLE_RAY_CLUSTER", False)


def keep_sigterm_handler(stack: ExitStack) -> None:
    """`ray.init` would install two handlers: one exits at once, and one aborts after 3 seconds."""
    set_for_now(stack, vars(utils), "set_sigterm_handler", lambda handler: None)
    set_for_now(stack, vars(ray_constants), "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)


def free_tcp_address() -> str:
    """An unused port on this node, as a URL that other nodes can reach."""
    from ray.train._internal.utils import get_address_and_port

    host, port = get_address_and_port()
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def torch_trainer_class(watch: Callable[[], None], beside: Sequence[dict[str, float]] = ()) -> Any:
    """A `TorchTrainer` that needs no dashboard, and whose controller runs `watch` in a thread.

    Its placement group holds the bundles `beside` after those of the ranks.
    """
    from ray.train.torch import TorchTrainer
    from ray.train.v2._internal.execution.callback import ControllerCallback

    class Watch(ControllerCallback):
        def after_controller_start(self, train_run_context: Any) -> None:
            threading.Thread(target=watch, daemon=True).start()
            if beside:
                _reserve_with_the_ranks(beside)

    class Trainer(TorchTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            # The first needs a dashboard, and a placement group is freed with its controller and
            # its job anyway. The second starts an actor for Ray Data, which is not used.
            unused = ("PlacementGroupCleanerCallback", "DatasetsCallback")
            callbacks = [*super()._create_default_callbacks(), Watch()]  # type: ignore[misc]
            return [each for each in callbacks if type(each).__name__ not in unused]

    return Trainer


def _reserve_with_the_ranks(beside: Sequence[dict[str, float]]) -> None:
    """Train has no setting for this. It runs in the controller, whose process serves one run."""
    from ray.train.v2._internal.execution.worker_group import worker_group

    def placement_group(bundles: list[dict[str, float]], **options: Any) -> PlacementGroup:
        return ray.util.placement_group([*bundles, *beside], **options)

    vars(worker_group)["placement_group"] = placement_group


def register_env(name: str, make: Any) -> None:
    """Tune would file it under the first Ray job of this process, where no later job looks."""
    from ray.tune import registry

    registry._global_registry._prefix = None
    registry.register_env(name, make)


def rllib_learner(learner_group: Any) -> tuple[Any, dict[str, Any]]:
    """The learner that RLlib runs in this process, and its optimisers by name."""
    return learner_group._learner, learner_group._learner._named_optimizers


def env_runner_class() -> Any:
    """Lets an environment's error through. RLlib would hide it, or exit and so look dead."""
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

    class EnvRunner(SingleAgentEnvRunner):
        def apply(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with exits_as_errors(BaseException):
                return func(self, *args, **kwargs)

        def _try_env_step(self, actions: Any) -> Any:
            assert self.env
            return self.env.step(actions)

    return EnvRunner


def kill_env_runners(env_runner_group: Any) -> None:
    """RLlib's own `stop` would wait for ever for a runner that is stuck in an episode."""
    env_runner_group._worker_manager.clear()


def free_orphaned_placement_groups() -> None:
    """Release the resources of this job's groups whose creating actor has died."""
    Group, job = vars(gcs_pb2)["PlacementGroupTableData"], ray.get_runtime_context().get_job_id()
    table = state.state._connect_and_get_accessor().get_placement_group_table()
    for group in map(Group.FromString, table):
        by_an_actor = not ray.ActorID(group.creator_actor_id).is_nil()
        orphaned = by_an_actor and group.creator_actor_dead and group.state != Group.REMOVED
        if orphaned and group.creator_job_id.hex() == job and not group.is_detached:
            identifier = ray.PlacementGroupID(group.placement_group_id)
            ray.util.remove_placement_group(PlacementGroup(identifier))
