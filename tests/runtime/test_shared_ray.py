"""The `ray` fixture, which other tests rely on. These tests run in order."""

from pathlib import Path

import psutil
import pytest

from rlplatform.runtime.session import starts_its_own
from rlplatform.runtime.worker_environment import WorkerEnvironment
from rlplatform.storage.cache import cache_root

pytestmark = pytest.mark.integration


def assert_a_worker_sees_this_test(ray):
    def look(environment):
        environment.enter()
        return Path.cwd(), cache_root().resolve(), psutil.Process().cmdline()[0][:5]

    seen = ray.get(ray.remote(look).remote(WorkerEnvironment.here()))
    assert seen == (Path.cwd(), cache_root().resolve(), "ray::")


def test_workers_see_the_folder_and_the_cache_of_the_test(ray):
    assert_a_worker_sees_this_test(ray)


def test_a_test_that_does_not_ask_for_it_sees_no_ray():
    assert starts_its_own()


def test_workers_follow_to_the_next_test(ray):
    assert_a_worker_sees_this_test(ray)
