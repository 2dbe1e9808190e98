"""What trials, ranks and workers reserve of a GPU. The GPUs are only declared."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlplatform.core.errors import InputError
from rlplatform.experiment.request import resolve
from rlplatform.runtime.cluster import Cluster, fits
from rlplatform.runtime.placement import place
from rlplatform.runtime.slots import slots_for

NODE = {"CPU": 1000, "GPU": 8}
CLUSTER = Cluster([NODE], NODE, False, [])


def tdmpc(**settings):
    """Its collectors are on the GPU too."""
    return resolve("tdmpc-paper", {"env.id": "a", "device": "cuda"} | settings).config


@pytest.fixture
def on_a_cluster(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")


def test_as_many_trials_as_were_asked_for_fit_on_the_gpus(on_a_cluster):
    config = tdmpc(workers=3)
    in_a_trial = place(config, CLUSTER, in_a_trial=True)

    @given(st.integers(1, 8), st.integers(1, 100))
    def fit(gpus, concurrency):
        slots = slots_for([config], concurrency, cluster=CLUSTER).within(1000, gpus)
        assert slots.concurrency == concurrency
        assert slots.total[1] * -(-concurrency // gpus) <= 1 + 1e-9
        own, actors = slots.group
        asked = [in_a_trial.gpus_for_worker(each["GPU"]) for each in in_a_trial.workers]
        assert own["GPU"] > 0 and min(asked) > 0 and sum(asked) < actors["GPU"]

    fit()


def test_a_trials_share_includes_its_collectors(on_a_cluster):
    slots = slots_for([tdmpc()], gpu_share=0.25, cluster=CLUSTER).within(1000, 2)
    assert (slots.total[1], slots.concurrency) == (0.25, 8)


def test_a_sweep_over_where_the_collectors_run_needs_one_gpu(on_a_cluster):
    configs = [tdmpc(collector_device=each) for each in ("cpu", "learner")]
    assert slots_for(configs, cluster=CLUSTER).within(1000, 1).total[1] == 1


def test_outside_a_trial_workers_reserve_what_they_ask_for():
    assert place(tdmpc(), CLUSTER).gpus_for_worker(0.25) == 0.25


@pytest.mark.parametrize(("collectors", "share"), [("learner", 0.51), ("cpu", 1)])
def test_learners_need_a_gpu_each_and_their_collectors_no_more(on_a_cluster, collectors, share):
    config = tdmpc(learners=4, workers=3, collector_device=collectors)
    placement = place(config, CLUSTER)
    assert placement.bundles[:4] == [{"CPU": 1, "GPU": share}] * 4
    cards = [{"CPU": 8, "GPU": 1}] * 4
    assert fits(placement.bundles, cards) and not fits(placement.bundles, cards[:3])
    if collectors == "learner":
        assert placement.gpus_for_worker(0.1666) == placement.workers[0]["GPU"]
    slots = slots_for([config], cluster=CLUSTER).within(1000, 8)
    assert (slots.total, slots.concurrency) == ((7, 4), 2)
    assert slots.bundles == [{}, {}, *placement.bundles]


@pytest.mark.parametrize("preset", ["diffusion", "classifier"])
def test_a_rank_looks_for_a_numbered_gpu_at_the_number_that_ray_gives_it(preset):
    config = resolve(preset, {"device": "cuda:1", "dataset.path": "a"}).config
    placement = place(config, None)
    assert (placement.device, placement.device_in_worker) == ("cuda:1", "cuda")


def test_a_numbered_gpu_is_refused_where_a_cluster_would_choose_another(on_a_cluster):
    with pytest.raises(InputError, match="chooses the GPUs of ranks itself"):
        place(resolve("diffusion", {"device": "cuda:1"}).config, CLUSTER)
    with pytest.raises(InputError, match="chooses the GPUs of trials itself"):
        slots_for([tdmpc(device="cuda:1")], cluster=CLUSTER)
    assert place(tdmpc(device="cuda:1"), CLUSTER).learner is None  # It stays on that GPU, here.
