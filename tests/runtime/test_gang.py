"""Reserving a run's workers together. Clusters of several nodes are in tests/cluster."""

import pytest

import rlplatform
from rlplatform.experiment.request import resolve
from rlplatform.runtime.cluster import Cluster
from rlplatform.runtime.placement import place
from tests.helpers import SINE, TINY, wait_until
from tests.runtime.gangs import seats


def placed(config, cpus, in_a_trial=False, **settings):
    nodes = [{"CPU": each} for each in cpus]
    cluster = Cluster(nodes, nodes[0], False, []) if nodes else None
    return place(resolve(config, {"runtime": "ray"} | settings).config, cluster, in_a_trial)


def test_totals_are_one_bundle_if_a_node_holds_them_and_are_cut_up_otherwise():
    totals = SINE | {"experiment": "tests.runtime.gangs:Totals"}
    assert placed(totals, [2, 3]).workers == [{"CPU": 3}]
    assert placed(totals, [2, 2]).workers == [{"CPU": 1}] * 3


def test_no_group_is_made_on_a_runs_own_ray_or_within_a_trials():
    assert placed(TINY, [4]).gang
    assert not placed(TINY, []).gang
    assert not placed(TINY, [4], in_a_trial=True).gang
    assert placed(TINY, [4], in_a_trial=True, learners=2).gang


@pytest.mark.integration
def test_a_learner_in_the_driver_reserves_what_it_declared_and_gives_it_back(ray):
    run = rlplatform.run(SINE, experiment="tests.runtime.gangs:Understated", runtime="ray")
    driver, first, second, undeclared = seats(run)
    assert first == second and first["cpus"] == [3]
    assert driver is None and undeclared is None
    wait_until(lambda: ray.util.placement_group_table()[first["group"]]["state"] == "REMOVED")
