"""More than this machine can hold is refused before anything is started or written."""

from pathlib import Path

import pytest

import rlplatform
from rlplatform import InputError
from rlplatform.core import machine
from rlplatform.experiment.request import resolve
from rlplatform.runtime.capacity import refuse_too_much, trials_in_memory
from rlplatform.sweeps.definition import define
from rlplatform.sweeps.search import size
from tests.helpers import SINE
from tests.sweeps.samples import hill


@pytest.fixture
def laptop(monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 2)
    monkeypatch.setattr(machine, "memory", lambda: 4 * 10**9)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("workers=1000", "need 1000 CPU threads, and this machine's 2 core(s) allow 32"),
        ("workers=8 threads=8", "need 64 CPU threads"),
        ("workers=20", "at least 5 GB of memory, and this machine has 4 GB"),
        ("threads=1000 runtime=local", "threads is 1000"),
        ("workers=1000 runtime=local", "workers is 1000"),
        ("workers=4 envs_per_worker=1024", "workers × envs_per_worker is 4096"),
        ("eval_episodes=1e9", "less than or equal to 100000"),
    ],
)
def test_a_run_and_its_dry_run_refuse_too_much(laptop, call, words, message):
    for flags in ([], ["--dry-run"]):
        status, _, said = call("run", "tdmpc-pendulum", *words.split(), *flags)
        assert status == 2 and message in said
    assert not Path("runs").exists()


def test_more_workers_than_cores_are_allowed_and_a_cluster_may_hold_more(laptop, monkeypatch):
    refuse_too_much(resolve("tdmpc-pendulum", {"workers": 16, "envs_per_worker": 8}).config)
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:6379")
    refuse_too_much(resolve("tdmpc-pendulum", {"workers": 1000}).config)


def test_an_evaluation_and_a_sweep_refuse_it_too(laptop, call):
    status, _, said = call("eval", rlplatform.run(SINE, steps=0).run, "threads=1000")
    assert status == 2 and "threads is 1000" in said
    with pytest.raises(InputError, match="threads is 1000"):
        rlplatform.tune(hill(space={"threads": [1, 2, 1000]}))


def test_a_sweep_runs_no_more_trials_at_once_than_memory_holds(laptop):
    configs = [resolve("tdmpc-pendulum", {"workers": count}).config for count in (1, 3)]
    assert (trials_in_memory(configs, 2), trials_in_memory(configs, 64)) == (2, 4)


def test_a_containers_limit_counts_as_the_machines_memory(monkeypatch):
    monkeypatch.setattr(machine, "_LIMIT_FILES", ("limit", "absent"))
    Path("limit").write_text("max\n")
    assert machine.memory() > 10**6
    Path("limit").write_text("1000000\n")
    assert machine.memory() == 10**6


def test_a_huge_range_or_space_is_never_written_out():
    with pytest.raises(InputError, match="over 10000 values"):
        define(hill(space={"width": range(1, 10**30)}), {})
    vast = {"integer": [1, 1e300]}
    space = {"width": vast, "steps": vast, "x": {"uniform": [0, 1]}}
    assert size(define(hill(space=space), {}).space) == float("inf")


@pytest.mark.parametrize("repeated", ["*a", "{*a : 1}"])
def test_aliases_count_by_their_size_in_files_and_overrides(call, repeated):
    value = f"[&a {'x' * 10_000}, {', '.join([repeated] * 200)}]"
    Path("run.yaml").write_text(f"preset: tdmpc-pendulum\nenv.kwargs.a: {value}\n")
    Path("sweep.yaml").write_text(f"base: tdmpc-pendulum\nspace:\n  env.kwargs.a: {value}\n")
    override = "run", "tdmpc-pendulum", f"env.kwargs.a={value}"
    for command in (("run", "run.yaml"), ("tune", "sweep.yaml"), override):
        status, _, said = call(*command)
        assert status == 2 and "over 1000000 characters" in said
