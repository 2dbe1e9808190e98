"""One test for each use of Ray's private interfaces, which any version of Ray may change."""

import importlib
import inspect
import signal
import socket
import threading
from contextlib import ExitStack
from urllib.parse import urlsplit

import psutil
import pytest

from rlplatform.runtime import ray_compat
from tests.helpers import wait_until

pytestmark = pytest.mark.integration


def test_the_authentication_settings_follow_the_environment():
    from ray._raylet import AuthenticationMode, AuthenticationTokenLoader, get_authentication_mode

    with ExitStack() as stack:
        stack.callback(ray_compat.reload_auth_settings)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for token in ("first", "second"):
            patch.setenv("RAY_AUTH_MODE", "disabled")
            ray_compat.reload_auth_settings()
            assert get_authentication_mode() == AuthenticationMode.DISABLED
            patch.setenv("RAY_AUTH_MODE", "token")
            patch.setenv("RAY_AUTH_TOKEN", token)
            ray_compat.reload_auth_settings()
            assert get_authentication_mode() == AuthenticationMode.TOKEN
            assert AuthenticationTokenLoader.instance().get_raw_token() == token


def test_a_ray_that_is_already_imported_can_be_bound_to_loopback(monkeypatch):
    from ray._private import ray_constants, services

    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", pytest.fail)
    with ExitStack() as stack:
        ray_compat.bind_to_loopback(stack)
        assert services.get_node_ip_address() == "127.0.0.1"
    assert ray_constants.ENABLE_RAY_CLUSTER


def test_an_environment_is_registered_under_the_current_job(ray):
    from ray.tune import registry

    registry._global_registry._prefix = "an earlier job"
    ray_compat.register_env("mine", print)
    assert registry._global_registry.prefix == ray.get_runtime_context().get_job_id()
    assert registry._global_registry.contains(registry.ENV_CREATOR, "mine")


def test_rllibs_learner_its_optimisers_and_its_loggers_are_found():
    import gymnasium
    import torch
    from ray.rllib.algorithms.ppo import PPOConfig

    group = PPOConfig().build_learner_group(env=gymnasium.make("Pendulum-v1"))
    learner, optimizers = ray_compat.rllib_learner(group)
    (optimizer,) = optimizers.values()
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert set(optimizer.param_groups[0]["params"]) == set(
        learner.module["default_policy"].parameters()
    )
    assert all(map(importlib.import_module, ray_compat.RLLIB_LOGGERS))


def test_an_embedded_ray_has_no_dashboard_and_no_autoscaler(ray):
    (head,) = (
        each
        for each in psutil.Process().children()
        if each.status() != psutil.STATUS_ZOMBIE and "head_process" in " ".join(each.cmdline())
    )
    programs = [word for each in head.children() for word in each.cmdline()[:3]]
    assert any(word.endswith("/raylet") for word in programs)
    assert not any(word.endswith(("/dashboard.py", "/monitor.py")) for word in programs)


def test_connecting_leaves_the_handler_of_sigterm_alone(ray):
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert "RAY_DISABLE_FAILURE_SIGNAL_HANDLER" in inspect.getsource(ray._private.ray_constants)


def test_the_free_address_can_be_listened_on(ray):
    address = urlsplit(ray_compat.free_tcp_address())
    assert (address.scheme, address.hostname) == ("tcp", "127.0.0.1")
    socket.create_server((address.hostname, address.port)).close()


def test_the_trainer_drops_two_callbacks_and_adds_the_watcher(ray):
    from ray.train.torch import TorchTrainer
    from ray.train.v2._internal.execution.callback import ControllerCallback

    def callbacks(kind):
        found = kind(lambda: None)._create_default_callbacks()
        return {type(each).__name__: each for each in found}

    watching = threading.Event()
    ours, rays = callbacks(ray_compat.torch_trainer_class(watching.set)), callbacks(TorchTrainer)
    assert rays.keys() - ours.keys() == {"PlacementGroupCleanerCallback", "DatasetsCallback"}
    assert hasattr(ControllerCallback, "after_controller_start")
    ours["Watch"].after_controller_start(None)
    assert watching.wait(60)


def test_trains_placement_group_takes_more_bundles(ray, monkeypatch):
    from ray.train.v2._internal.execution.worker_group import worker_group

    monkeypatch.setattr(worker_group, "placement_group", worker_group.placement_group)
    trainer = ray_compat.torch_trainer_class(lambda: None, [{"CPU": 2}])(lambda: None)
    trainer._create_default_callbacks()[-1].after_controller_start(None)
    asked = worker_group.WorkerGroupContext("run", None, 2, {"CPU": 1})
    handle = worker_group.WorkerGroup._create_placement_group(None, trainer.scaling_config, asked)
    assert handle.placement_group.bundle_specs == [{"CPU": 1}, {"CPU": 1}, {"CPU": 2}]
    handle.shutdown()


def test_a_placement_group_is_freed_only_once_its_creator_is_dead(ray):
    class Creator:
        def create(self):
            return ray.util.placement_group([{"CPU": 1}])

    def states():
        ray_compat.free_orphaned_placement_groups()
        return [ray.util.placement_group_table(each)["state"] for each in (ours, theirs)]

    creator = ray.remote(Creator).remote()
    ours, theirs = ray.util.placement_group([{"CPU": 1}]), ray.get(creator.create.remote())
    wait_until(lambda: states() == ["CREATED", "CREATED"])
    ray.kill(creator)
    wait_until(lambda: states() == ["CREATED", "REMOVED"])
    ray.util.remove_placement_group(ours)
