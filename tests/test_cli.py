import json
import os
import pty
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import pytest

import rlplatform
from tests.helpers import COMMAND, SINE, TINY, cli, rows, snapshot, started


@pytest.mark.integration
@pytest.mark.parametrize(
    ("arguments", "absent"),
    [
        (["--help"], "torch ray mlflow numpy pydantic"),
        (["run", "tdmpc-pendulum", "stepz=1"], "torch ray mlflow numpy"),
        (["ls"], "torch ray mlflow"),
        (["run", "tdmpc-pendulum", "--dry-run"], "ray mlflow"),
    ],
)
def test_quick_commands_import_nothing_heavy(arguments, absent):
    command = [sys.executable, "-X", "importtime", "-m", "rlplatform", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "rlplatform.cli" in imported
    assert not imported & set(absent.split())


@pytest.mark.integration
def test_a_bad_config_is_refused_in_python_without_importing_torch():
    program = (
        "import sys, rlplatform\n"
        "try: rlplatform.run('tdmpc-pendulum', stepz=1)\n"
        "except rlplatform.InputError: print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "tdmpc-pendulum", "stepz=1"], "Did you mean steps?"),
        (["run", "tdmpc-pendulum", "--steps", "1"], "KEY=VALUE"),
        (["run", "tdmpc", "env.id=CartPole-v1"], "discrete"),
        (["run", "missing.yaml"], "no file or preset 'missing.yaml'"),
        (["run", "."], "rlplatform resume"),
        (["resume", "nowhere"], "There is no run in"),
        (["eval", "."], "There is no run in"),
        (["ls", "nowhere"], "no folder"),
        (["ui"], "There are no runs in"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(call, arguments, message, tmp_path):
    status, out, err = call(*arguments)
    assert (status, out) == (2, "")
    assert err.startswith("error: ") and message in err and err.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_an_error_in_users_code_gets_its_traceback_and_status_1(call):
    env = ["env.id=tests.envs.samples:Counter", "env.kwargs={}", "env.kwargs.fault=raise"]
    status, _, err = call("run", "tdmpc", *env, "runtime=local", "tracking.uri=off")
    assert status == 1
    assert "samples.py" in err and "the motor is on fire" in err


def test_a_dry_run_prints_a_config_that_can_be_run_and_writes_nothing(call, tmp_path):
    status, out, _ = call("run", "tdmpc-pendulum", "--dry-run", "workers=3")
    assert (status, list(tmp_path.iterdir())) == (0, [])
    assert "Workers reserve 3 CPU(s)" in out
    Path("resolved.yaml").write_text(out)
    assert call("run", "resolved.yaml", "--dry-run")[1] == out


@pytest.mark.integration
def test_json_is_all_of_standard_output_whatever_the_environment_prints():
    words = ["env.id=tests.envs.samples:Chatty", "runtime=local", "tracking.uri=off", "steps=5"]
    done = cli("run", "tdmpc", *words, "--json", "name=a")
    answer = json.loads(done.stdout)
    assert answer.pop("metrics")["eval/success"] == 1
    assert answer == {
        "run": str(Path("runs/a").absolute()),
        "status": "finished",
        "step": 5,
        "resumed_from": None,
    }
    assert "stepping" in done.stderr and "step 5/5" in done.stderr and "\r" not in done.stderr


@pytest.mark.integration
def test_a_terminal_gets_a_bar_with_the_latest_return():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 160))
    with started([*COMMAND, "run", TINY], stderr=theirs):
        os.close(theirs)
        screen = b""
        with suppress(OSError):
            while data := os.read(ours, 4096):
                screen += data
    os.close(ours)
    assert b"100%|" in screen and b"train/return=" in screen and b"Learning curve:" in screen


def test_resume_takes_overrides_and_edits_but_not_of_fixed_settings(call):
    run = rlplatform.run(SINE, steps=10).run
    assert json.loads(call("resume", "sine", "steps=20", "--json")[1])["resumed_from"] == 10
    config = Path(run, "config.yaml")
    config.write_text(config.read_text().replace("steps: 20", "steps: 30"))
    assert json.loads(call("resume", run, "--json")[1])["step"] == 30
    assert call("resume", run, "name=other")[0] == 2
    config.write_text(config.read_text().replace("width: 8", "width: 9"))
    assert "width was 8 and is now 9" in call("resume", run)[2]


def test_eval_scores_the_best_checkpoint_on_fresh_seeds_and_writes_nothing(call):
    result = rlplatform.run(TINY)
    before = snapshot("runs")

    def evaluate(*arguments):
        return json.loads(call("eval", result.run, "--json", *arguments)[1])

    fresh = evaluate()
    scores = {row["step"]: row["eval/return"] for row in rows(result) if "eval/return" in row}
    assert scores[fresh["step"]] == max(scores.values()) == result.metrics["eval/return"]
    assert fresh == evaluate() != evaluate("seed=1")
    assert fresh["metrics"] != result.metrics
    assert evaluate("--episodes", 1)["metrics"]["eval/return_std"] == 0
    assert evaluate("env.kwargs.radius=9", "planner.enabled=false")["metrics"]["eval/length"] == 1
    assert "model.hidden was 16" in call("eval", result.run, "model.hidden=8")[2]
    assert snapshot("runs") == before


def test_ls_and_presets(call):
    rlplatform.run(SINE, name="[red]one")
    Path("runs/notes").mkdir()
    _, line = call("ls")[1].splitlines()
    assert line.split()[:4] == ["[red]one", SINE["experiment"], "finished", "40/40"]
    assert json.loads(call("ls", "storage=runs", "--json")[1])["runs"][0]["step"] == 40
    assert "tdmpc-pendulum" in call("presets")[1]
