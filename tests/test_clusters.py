"""The files in clusters/: Ray's own validation, shellcheck, and the Slurm script on a real run."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.autoscaler._private.util import prepare_config, validate_config

import rlplatform
from rlplatform.experiment.request import resolve
from tests.forking import forked_python
from tests.helpers import (
    PATIENCE,
    ROOT,
    TINY,
    assert_same_run,
    has_checkpoint,
    started,
    summary,
    wait_until,
)

CLUSTERS = ROOT / "clusters"
SBATCH = CLUSTERS / "slurm.sbatch"
LAUNCHED = ["aws", "gcp", "lab"]
RAY = re.search(r"^ray==(.+)$", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
needs_shellcheck = pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")


def read(name):
    return yaml.safe_load((CLUSTERS / f"{name}.yaml").read_text())


def merged(name):
    """With Ray's defaults, as `ray up` would use it."""
    return prepare_config(read(name))


def commands(config):
    return [each for key in config if key.endswith("_commands") for each in config[key]]


def start_options(config, node):
    """The environment and the options of a node's `ray start`."""
    (command,) = [each for each in config[f"{node}_start_ray_commands"] if "ray start" in each]
    before, _, after = command.partition("ray start")
    return tuple(dict(re.findall(r"(\S+?)=(\S+)", part)) for part in (before, after))


def ray_cluster():
    return read("kuberay")["spec"]["rayClusterSpec"]


def containers():
    groups = [ray_cluster()["headGroupSpec"], *ray_cluster()["workerGroupSpecs"]]
    return [each for group in groups for each in group["template"]["spec"]["containers"]]


def test_every_file_is_checked_here():
    checked = {f"{name}.yaml" for name in [*LAUNCHED, "kuberay"]}
    checked |= {"slurm.sbatch", "install.sh", "Dockerfile", "README.md"}
    assert {path.name for path in CLUSTERS.iterdir()} == checked


@pytest.mark.parametrize("name", LAUNCHED)
def test_ray_accepts_a_launcher_file(name):
    config = merged(name)
    validate_config(config)
    assert all((ROOT / source).exists() for source in config["file_mounts"].values())


@pytest.mark.parametrize("name", LAUNCHED)
def test_every_node_installs_the_project_and_none_of_rays_defaults(name):
    config = merged(name)
    assert set(commands(config)) == set(commands(read(name)))
    assert not re.search(r"ray-wheels|\.dev0|nightly", json.dumps(config))
    for node in ("head", "worker"):
        shell, script, _, *requirements = shlex.split(config[f"{node}_setup_commands"][0])
        assert (shell, config["file_mounts"][script]) == ("bash", "clusters/install.sh")
        assert f"ray=={RAY}" in requirements


@pytest.mark.parametrize("name", LAUNCHED)
def test_a_launched_cluster_needs_a_token_and_keeps_its_dashboard_private(name):
    config = merged(name)
    assert config["auth_mode"] == "token"  # Ray sets it for the start commands of every node.
    assert not re.search(r"RAY_AUTH|0\.0\.0\.0", json.dumps(config))
    assert "security_group" not in config["provider"]
    _, head = start_options(config, "head")
    assert (head["--dashboard-host"], head["--num-cpus"]) == ("127.0.0.1", "0")
    for node in ("head", "worker"):
        assert int(start_options(config, node)[0]["RAY_JOB_STOP_WAIT_TIME_S"]) >= 60


@pytest.mark.parametrize("name", ["aws", "gcp"])
def test_cloud_workers_are_spot_gpus_with_credentials_that_scale_to_zero(name):
    config = merged(name)
    kinds = config["available_node_types"]
    assert kinds.pop(config["head_node_type"])["resources"] == {"CPU": 0}
    (worker,) = kinds.values()
    assert worker["min_workers"] == 0 < worker["max_workers"]
    assert worker["resources"]["GPU"] == 1
    assert config["provider"]["cache_stopped_nodes"] is False
    node = worker["node_config"]
    if name == "aws":
        assert node["InstanceMarketOptions"]["MarketType"] == "spot"
        assert node["IamInstanceProfile"]
    else:
        assert node["scheduling"]["provisioningModel"] == "SPOT"
        assert node["guestAccelerators"][0]["acceleratorCount"] == 1
        assert node["serviceAccounts"]


def test_rays_autoscaler_accepts_the_kuberay_cluster():
    metadata = {"name": "rlplatform", "namespace": "default"}
    config = _derive_autoscaling_config_from_ray_cr({"metadata": metadata, "spec": ray_cluster()})
    kinds = config["available_node_types"]
    assert kinds.pop(config["head_node_type"])["resources"]["CPU"] == 0
    (worker,) = kinds.values()
    assert (worker["min_workers"], worker["resources"]["GPU"]) == (0, 1)


def test_the_kuberay_job_needs_a_token_and_keeps_its_dashboard_private():
    cluster = ray_cluster()
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["enableInTreeAutoscaling"] and cluster["autoscalerOptions"]["version"] == "v2"
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert not re.search("enableIngress|hostNetwork|hostPort|RAY_AUTH", json.dumps(cluster))
    assert cluster["rayVersion"] == RAY
    assert all(each["image"].endswith(f":ray-{RAY}") for each in containers())


def test_the_kuberay_job_names_a_valid_run():
    program, command, preset, *pairs = shlex.split(read("kuberay")["spec"]["entrypoint"])
    settings = dict(pair.split("=") for pair in pairs)
    assert settings.pop("storage").startswith("s3://")
    assert (program, command) == ("rlplatform", "run")
    assert resolve(preset, settings).config.name == settings["name"]  # so that a retry continues


@pytest.mark.parametrize(
    "name", ["aws.yaml", "gcp.yaml", "lab.yaml", "kuberay.yaml", "slurm.sbatch", "Dockerfile"]
)
def test_the_ray_version_is_the_tested_one(name):
    pattern = r'ray(?:==|-|Version: ")(\d[\d.]*)'
    assert set(re.findall(pattern, (CLUSTERS / name).read_text())) == {RAY}


def shellcheck(script, shell="bash"):
    command = ["shellcheck", f"--shell={shell}", "-"]
    result = subprocess.run(command, input=script, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@needs_shellcheck
@pytest.mark.parametrize("name", ["install.sh", "slurm.sbatch"])
@pytest.mark.integration
def test_a_script_passes_shellcheck(name):
    shellcheck((CLUSTERS / name).read_text())


@needs_shellcheck
@pytest.mark.parametrize("name", LAUNCHED)
@pytest.mark.integration
def test_a_launcher_files_commands_pass_shellcheck(name):
    shellcheck("\n".join(commands(read(name))))


@needs_shellcheck
@pytest.mark.integration
def test_the_images_commands_pass_shellcheck():
    text = (CLUSTERS / "Dockerfile").read_text().replace("\\\n", "")
    lines = re.findall(r"^RUN (.+)$", text, re.MULTILINE)
    assert any("-c constraints.txt" in line for line in lines)
    shellcheck("\n".join([*lines, read("kuberay")["spec"]["entrypoint"]]), "sh")


def test_the_image_has_a_compiler_and_looks_for_the_driver_where_gke_puts_it():
    text = (CLUSTERS / "Dockerfile").read_text()
    assert "g++" in re.search(r"apt-get install (.+)", text)[1].split()
    assert "/usr/local/nvidia/lib64" in re.search(r"ENV LD_LIBRARY_PATH=(\S+)", text)[1].split(":")


def script(path, body):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o755)


def lines(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


@pytest.fixture
def slurm(monkeypatch):
    """Job 7, in a folder where the project is installed and `scontrol` notes what it is asked."""
    script("bin/scontrol", 'echo "$*" >>scontrol.log')
    script(".venv/bin/python", f'exec {shlex.quote(sys.executable)} "$@"')
    script(".venv/bin/rlplatform", f'exec {shlex.join(forked_python())} -m rlplatform "$@"')
    Path(".venv/installed").touch()
    for name in list(os.environ):
        if name.startswith(("SLURM_", "RLPLATFORM_VENV", "RLPLATFORM_MAX")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "7")


def sbatch(*arguments, **environment):
    command = ["bash", SBATCH, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.integration
def test_a_requeued_job_ends_as_an_uninterrupted_run_does(slurm):
    job, run = ["run", TINY, "steps=500"], Path("runs/slurm-7").absolute()
    step = 0
    for number in (signal.SIGUSR1, signal.SIGTERM):  # the time limit, and then preemption
        with started(["bash", SBATCH, *job]) as process:
            wait_until(lambda step=step: has_checkpoint(run, step + 40))
            process.send_signal(number)
            assert process.wait(PATIENCE) == 143
            assert summary(run)["status"] == "stopped"
        step = summary(run)["step"]
        assert lines("scontrol.log") == ["requeue 7"]
    assert sbatch(*job, SLURM_RESTART_COUNT="2").returncode == 0
    assert lines("scontrol.log") == ["requeue 7"]
    assert len(list(run.glob("attempts/*.json"))) == 3
    assert_same_run(run, rlplatform.run(TINY, steps=500).run)


@pytest.mark.parametrize(
    ("signals", "status", "environment", "asked"),
    [
        (["USR1"], 143, {}, ["requeue 7"]),
        (["USR1"], 143, {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}, ["requeue 7_0"]),
        (["USR1"], 143, {"SLURM_RESTART_COUNT": "100"}, []),
        (["USR1"], 0, {}, []),  # It finished just then.
        (["USR1"], 1, {}, []),
        (["USR1", "TERM"], 143, {}, []),  # scancel, while it saves
        (["TERM"], 143, {}, []),
        ([], 0, {}, []),
        ([], 1, {}, []),
        ([], 2, {}, []),
        ([], 143, {}, []),
    ],
)
@pytest.mark.integration
def test_a_job_waits_for_the_save_and_is_requeued_only_for_time(
    slurm, signals, status, environment, asked
):
    """The command here signals the job itself, and takes a while to save when it is told to."""
    body = ["trap 'told=1' TERM"]
    for name in signals:
        body.append(f"told=; kill -{name} $PPID; until [[ $told ]] || ((SECONDS > 20)); do :; done")
        body.append("[[ $told ]] || exit 99")
    body.append(f"sleep 0.2; [[ -e scontrol.log ]] || touch saved; exit {status}")
    script(".venv/bin/rlplatform", "\n".join(body))
    assert sbatch("run", "tdmpc", **environment).returncode == status
    assert Path("saved").exists()
    assert lines("scontrol.log") == asked


ARRAY = {"SLURM_ARRAY_JOB_ID": "5", "SLURM_ARRAY_TASK_ID": "2"}


@pytest.mark.parametrize(
    ("given", "environment", "passed"),
    [
        (["env.id=a b"], {}, ["env.id=a b", "name=slurm-7", "tracking.uri=off"]),
        (["name=a", "tracking.uri=https://host"], {}, ["name=a", "tracking.uri=https://host"]),
        ([], ARRAY, ["name=slurm-5-2", "tracking.uri=off", "seed=2"]),
        (["seed=9", "name=a"], ARRAY, ["name=a-2", "tracking.uri=off", "seed=9"]),
    ],
)
@pytest.mark.integration
def test_a_job_has_a_stable_name_no_sqlite_and_its_own_ray(slurm, given, environment, passed):
    script(".venv/bin/rlplatform", 'printf "%s\\n" "$@" $RAY_ADDRESS')
    result = sbatch("tune", "rates.yaml", *given, RAY_ADDRESS="auto", **environment)
    assert result.stdout.splitlines() == ["tune", "rates.yaml", *passed]


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (["run"], {}, "Give 'run CONFIG'"),
        (["ls", "runs"], {}, "Give 'run CONFIG'"),
        (["run", TINY], {"SLURM_JOB_ID": ""}, "Submit it with sbatch"),
        (["run", TINY], {"RLPLATFORM_VENV": "elsewhere"}, "Nothing is installed in elsewhere"),
        (["run", TINY, "tracking.uri=sqlite:///a.db"], {}, "SQLite"),
        (["run", TINY, "tracking.uri=null"], {}, "SQLite"),
        (["run", TINY, "stepz=1"], {}, "stepz"),
    ],
)
@pytest.mark.integration
def test_bad_input_ends_a_job(slurm, arguments, environment, message):
    result = sbatch(*arguments, **environment)
    assert result.returncode == 2 and message in result.stderr
    assert not Path("scontrol.log").exists() and not Path("runs").exists()


@pytest.mark.integration
def test_a_job_refuses_another_ray(slurm):
    script(".venv/bin/python", "echo 2.0.0")
    result = sbatch("run", TINY)
    assert result.returncode == 2 and f"has ray==2.0.0, not ray=={RAY}" in result.stderr


@pytest.mark.skipif(not shutil.which("flock"), reason="needs flock")
@pytest.mark.integration
def test_of_jobs_that_start_together_one_installs(slurm):
    Path(".venv/installed").unlink()
    script(".venv/bin/rlplatform", "[[ -e .venv/installed ]]")
    script("clusters/install.sh", 'echo "$*" >>install.log; sleep 0.5; touch "$1/installed"')
    command = ["bash", SBATCH, "run", TINY]
    with started(command) as one, started(command) as other:
        assert (one.wait(PATIENCE), other.wait(PATIENCE)) == (0, 0)
    assert lines("install.log") == [f".venv ray=={RAY}"]
