"""Where processes go. The GPUs are only declared, so the work itself is done on CPUs."""

import json
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlplatform.core.errors import InputError
from rlplatform.experiment.changes import differences
from rlplatform.experiment.request import resolve
from rlplatform.runtime.cluster import Cluster, fits
from rlplatform.runtime.placement import place
from rlplatform.runtime.slots import slots_for
from rlplatform.sweeps.config import Objective
from rlplatform.sweeps.segments import TrialSegment, run_segment
from tests.cluster.nodes import can_mount, cluster
from tests.helpers import (
    COMMAND,
    PATIENCE,
    SINE,
    TINY,
    cli,
    has_checkpoint,
    record,
    rows,
    started,
    summary,
    wait_until,
)
from tests.robot.samples import saved
from tests.runtime.gangs import seats
from tests.sweeps.samples import BASE

HEAD, GPU_NODE = {"memory": 1e9}, {"CPU": 8, "GPU": 1}
CLOUD = Cluster([HEAD], HEAD, True, [GPU_NODE] * 2)
# An experiment that notes where each of its processes is, from a module that only the head has.
SPIES = """
import os
from pathlib import Path

import ray

from examples.reach import Reach
from rlplatform.algorithms.diffusion.experiment import ProcedurePlanning
from rlplatform.algorithms.tdmpc.experiment import TDMPC


def note(role):
    if "NODE" in os.environ:
        with open(os.environ["NOTES"], "a") as notes:
            print(role, os.environ["NODE"], len(ray.get_gpu_ids()), file=notes)


class Arm(Reach):
    def reset(self, **arguments):
        note("collector" if not learning and arguments["seed"] else "check")
        return super().reset(**arguments)


class Agent(TDMPC):
    def save(self, checkpoint):
        note("learner")
        learning.append(True)
        super().save(checkpoint)


class Planner(ProcedurePlanning):
    def evaluate(self, seed):
        note(f"rank{self.context.rank}")
        return super().evaluate(seed)


learning = []
"""


def placed(preset, on=CLOUD, **settings):
    return place(resolve(preset, settings).config, on)


def test_auto_asks_for_the_gpus_that_an_autoscaler_can_start():
    assert placed("tdmpc", **{"env.id": "a", "workers": 2}).bundles == [
        {"CPU": 1, "GPU": 1},
        {"CPU": 1},
        {"CPU": 1},
    ]
    assert placed("tdmpc-paper", **{"env.id": "a"}).bundles == [
        {"CPU": 1, "GPU": 0.5},
        {"CPU": 1, "GPU": 0.5},
    ]
    assert placed("diffusion", workers=2, threads=4).bundles == [{"CPU": 4, "GPU": 1}] * 2
    assert placed("diffusion", device="cpu").bundles == [{"CPU": 1}]
    assert placed("diffusion", placement={"learner": {"gpu": 0.25}}).learner["GPU"] == 0.25
    with pytest.raises(InputError, match="NCCL refuses two ranks on one"):
        placed("diffusion", workers=2, placement={"learner": {"GPU": 0.5}})
    with pytest.raises(InputError, match="need 3 GPUs, and the Ray cluster can grow to 2"):
        CLOUD.check_fits(placed("diffusion", workers=3).bundles)


def test_a_learner_stays_with_its_driver_on_one_node_or_beside_a_robot():
    alone = Cluster([GPU_NODE], GPU_NODE, False, [])
    settings = {"env.id": "a", "placement.learner": {"fast": 1}}
    assert placed("tdmpc", alone, **settings).learner is None
    assert placed("tdmpc", None, **settings).learner is None
    assert placed("tdmpc", **settings, **{"env.exclusive": True}).learner is None


def test_a_trial_asks_for_a_gpu_that_the_head_lacks(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    config = resolve("tdmpc", {"env.id": "a", "placement.collectors": {"sim": 1}}).config
    slots = slots_for([config], cluster=CLOUD)
    assert slots.group == ({"GPU": 1}, {"CPU": 1, "sim": 1})
    assert slots.within(CLOUD.total("CPU"), CLOUD.total("GPU")).concurrency == 2


@given(st.integers(1, 8), st.integers(1, 20), st.lists(st.integers(0, 16), max_size=5))
def test_equal_processes_fit_if_the_nodes_hold_that_many_whole(cpus, count, nodes):
    capacity = sum(node // cpus for node in nodes)
    assert fits([{"CPU": cpus}] * count, [{"CPU": node} for node in nodes]) == (capacity >= count)


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    notes = tmp_path_factory.mktemp("notes") / "notes.txt"
    with cluster("--num-cpus=0", variables={"NOTES": str(notes)}) as nodes:
        nodes.add("gpu1", CPU=2, GPU=1, first=1)
        nodes.add("gpu2", CPU=1, GPU=1)
        nodes.add("plain", CPU=2, simulator=2)
        (nodes.private / "spies.py").write_text(SPIES)
        yield nodes


def run_on(nodes, *words):
    """From the head, with no job, into a folder that every node sees."""
    (notes := Path(nodes.environment["NOTES"])).write_text("")
    words = words[0], f"storage={Path.cwd()}", "tracking.uri=off", *words[1:]
    done = cli("run", *words, "runtime=ray", "device=auto", env=nodes.joining, cwd=nodes.private)
    return done, {tuple(line.split()) for line in notes.read_text().splitlines()}


@pytest.mark.integration
def test_the_learner_goes_to_a_gpu_and_collectors_where_they_are_sent(nodes):
    words = "experiment=spies:Agent", "env.id=spies:Arm", "steps=40"
    done, notes = run_on(nodes, TINY, *words, "placement.collectors.simulator=1")
    assert done.returncode == 0, done.stderr
    ((_, node, gpus),) = (note for note in notes if note[0] == "learner")
    assert (node[:3], gpus) == ("gpu", "1")
    assert {note for note in notes if note[0] == "collector"} == {("collector", "plain", "0")}
    assert "declares a GPU that torch" in done.stderr


@pytest.mark.integration
def test_a_robot_stays_where_it_is_started_while_its_learner_works_elsewhere(nodes):
    words = "experiment=spies:Agent", "env.id=spies:Arm", "env.max_episode_steps=5", "steps=15"
    robot = "realtime=true", "fps=10", "max_action_change=0.5", "allow_untrained=true"
    done, notes = run_on(nodes, TINY, *words, "warmup_steps=0", *(f"env.{x}" for x in robot))
    assert done.returncode == 0, done.stderr
    assert {(role, node[:3]) for role, node, _ in notes} == {("learner", "gpu")}
    last = rows("tiny")[-1]
    assert last["total/episodes"] == len(saved("tiny/recording")) >= 3
    assert last["total/updates"] > 0


@pytest.mark.integration
def test_jobs_whose_learners_alone_would_fill_the_gpus_take_turns(nodes):
    words = "run", TINY, "runtime=ray", "device=auto", "steps=20", "collector_device=learner"
    words += ("placement.learner={GPU: 0.5, CPU: 1, first: 0.5}", "placement.collectors.first=0.5")
    with ExitStack() as stack:
        commands = ([*COMMAND, *words, f"name={name}"] for name in "ab")
        jobs = [stack.enter_context(started(each, env=nodes.joining)) for each in commands]
        assert [job.wait(timeout=PATIENCE) for job in jobs] == [0, 0]


@pytest.mark.integration
def test_jobs_with_only_totals_or_with_ranks_are_reserved_whole_and_take_turns(nodes):
    """Each job needs four of the five CPUs, and no node has more than two."""
    with ExitStack() as stack:
        jobs = []
        for name in ("Totals", "Ranked"):
            settings = SINE | {"experiment": f"tests.runtime.gangs:{name}", "name": name}
            Path(f"{name}.yaml").write_text(json.dumps(settings | {"runtime": "ray"}))
            command = [*COMMAND, "run", f"{name}.yaml", "device=cpu"]
            jobs.append(stack.enter_context(started(command, env=nodes.joining)))
        assert [job.wait(timeout=PATIENCE) for job in jobs] == [0, 0]
    totals, ranked = (seats(f"runs/{name}") for name in ("Totals", "Ranked"))
    assert (len(totals), len(ranked)) == (3, 4)
    assert {tuple(each["cpus"]) for each in totals} == {(1, 2, 1)}
    assert {tuple(each["cpus"]) for each in ranked} == {(1, 1, 1, 1)}
    assert len({each["group"] for each in totals + ranked}) == 2
    assert "sizes were not what had been reserved" in Path("runs/Totals/log.txt").read_text()


@pytest.mark.integration
def test_a_learner_elsewhere_is_started_again_when_killed_and_saves_when_told(nodes):
    command = [*COMMAND, "run", TINY, "runtime=ray", "device=auto", "steps=99999", "--json"]
    with started(
        [*command, "checkpoint_every=99999", "eval_every=99999"], env=nodes.joining
    ) as job:
        wait_until(lambda: has_checkpoint("runs/tiny", 0))
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if " ".join(process.cmdline()).startswith("ray::LearnerActor.run"):
                    process.kill()
        wait_until(lambda: "started again" in Path("runs/tiny/log.txt").read_text())
        before = len(Path("runs/tiny/log.txt").read_text())
        wait_until(lambda: "train/loss" in Path("runs/tiny/log.txt").read_text()[before:])
        job.terminate()
        answer = json.loads(job.communicate()[0])
    assert (job.returncode, answer["status"], answer["step"] > 0) == (143, "stopped", True)


@pytest.mark.integration
def test_ranks_go_to_a_gpu_node_each(nodes):
    words = "experiment=spies:Planner", "name=plan", "workers=2", "steps=2", "model.width=32"
    done, notes = run_on(nodes, "diffusion", *words, "uncertainty.windows=2", "train_windows=8")
    assert done.returncode == 0, done.stderr
    assert sorted(note[1:] for note in notes) == [("gpu1", "1"), ("gpu2", "1")]
    assert "test/success_rate" in summary("plan")["metrics"]


@pytest.mark.integration
def test_what_other_nodes_cannot_see_is_refused_with_the_remedy(nodes):
    if not can_mount():
        pytest.skip("the nodes cannot be given disks of their own")
    done, _ = run_on(nodes, TINY, "storage=runs")
    assert (done.returncode, "cannot see. Use s3://BUCKET" in done.stderr) == (2, True)
    assert not (nodes.private / "runs").exists()
    done, _ = run_on(nodes, TINY, f"dataset.path={record(nodes.private / 'demos')}")
    assert (done.returncode, "error: dataset.path is" in done.stderr) == (2, True)


@pytest.mark.integration
def test_an_autoscaler_is_waited_for_until_the_limit(tmp_path):
    """Ray's own autoscaler, with its provider that starts nodes as processes."""
    kinds = {"ray.head.default": {"resources": {"CPU": 0}, "max_workers": 0}}
    kinds["gpu"] = {"resources": {"CPU": 2, "GPU": 1, "object_store_memory": 2 * 10**8}}
    kinds = {name: {"node_config": {}, "max_workers": 1} | kind for name, kind in kinds.items()}
    head = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"
    variables = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    variables |= {"RAY_CLOUD_INSTANCE_ID": head, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head}
    variables |= {"RAY_enable_autoscaler_v2": "1"}
    file = tmp_path / "cluster.yaml"

    def write_config(nodes):
        provider = {"type": "external", "gcs_address": f"127.0.0.1:{nodes.port}"}
        home = "ray.autoscaler._private.fake_multi_node.node_provider"
        provider["module"] = f"{home}.FakeMultiNodeProvider"
        provider |= {"use_node_id_as_ip": True, "disable_node_updaters": True}
        provider |= {"disable_launch_config_check": True, "head_node_id": head}
        config = {"cluster_name": "test", "max_workers": 1, "provider": provider, "auth": {}}
        config |= {"idle_timeout_minutes": 5, "file_mounts": {}, "cluster_synced_files": []}
        for stage in ("initialization", "setup", "head_setup", "worker_setup"):
            config[f"{stage}_commands"] = []
        config |= {"head_start_ray_commands": [], "worker_start_ray_commands": []}
        file.write_text(
            json.dumps(
                config | {"available_node_types": kinds, "head_node_type": "ray.head.default"}
            )
        )

    flags = "--num-cpus=0", f"--autoscaling-config={file}"
    with cluster(*flags, variables=variables, before=write_config) as nodes:
        words = "run", TINY, "runtime=ray", "device=auto", "steps=40"
        # The request of a run that gives up could start the node before the next run looks.
        (autoscaler := nodes.autoscaler()).suspend()
        done = cli(*words, "placement.wait_seconds=0", env=nodes.joining)
        assert done.returncode == 1 and "Traceback" not in done.stderr
        assert "No nodes with 1 CPU and 1 GPU, and 1 CPU came in 0 s" in done.stderr
        said = tmp_path / "stderr.txt"
        with (
            said.open("w") as stderr,
            started([*COMMAND, *words], env=nodes.joining, stderr=stderr) as job,
        ):
            wait_until(lambda: "Waiting for nodes with 1 CPU and 1 GPU" in said.read_text())
            autoscaler.resume()
            assert job.wait(timeout=PATIENCE) == 0, said.read_text()
    assert "The nodes have come" in said.read_text()
    assert (summary("runs/tiny")["status"], rows("runs/tiny")[0]["step"]) == ("finished", 0)


def test_a_path_in_the_uploaded_folder_is_the_same_after_an_edit_or_on_a_new_cluster():
    upload = "/tmp/ray/session_{0}/runtime_resources/working_dir_files/_ray_pkg_{0}/{1}"
    old, new, other = (
        resolve(TINY, {"init_from": upload.format(*each)}).config
        for each in (("a", "pre"), ("b", "pre"), ("b", "another"))
    )
    assert not differences(old, new, "fixed")
    assert list(differences(old, other, "fixed")) == ["init_from"]


def test_a_trial_on_a_node_without_the_sweeps_folder_fails_with_the_remedy():
    settings = BASE | {"storage": str(Path("absent/hill").absolute()), "name": "c000"}
    outcome = run_segment(TrialSegment(settings, None, Objective(), "0001-abcdef"))
    assert (outcome.end, "cannot see. Use s3://" in outcome.error) == ("failed", True)
    assert not Path("absent").exists()
