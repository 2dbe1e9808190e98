"""`rlplatform data label`, in a real browser, and what is made of a classifier that has failed."""

import json
import re
import signal
import subprocess
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from rlplatform.rl.config import RewardModelConfig
from rlplatform.rl.reward_model import RewardModel
from tests.algorithms.classifier import samples
from tests.data import files
from tests.helpers import COMMAND, PATIENCE, chromium_page, started


@contextmanager
def served(*words):
    with started([*COMMAND, "data", "label", *words], stderr=subprocess.PIPE) as server:
        yield server, re.search(r"http://\S+", server.stderr.readline())[0]


def status(address, body=None):
    try:
        return urllib.request.urlopen(address, body and json.dumps(body).encode()).status
    except urllib.error.HTTPError as error:
        return error.code


@pytest.mark.integration
def test_keys_label_the_episodes_and_a_classifier_reads_the_file():
    from playwright.sync_api import expect

    root = files.lerobot("<b>set", camera="video", lengths=(12, 13, 14, 15))
    expect.set_options(timeout=60_000)
    with served(root) as (server, address), chromium_page() as (page, _):
        page.goto(address)
        expect(page.locator("h1")).to_have_text("Label <b>set")
        expect(page.locator("#place")).to_contain_text("Episode 0, frame 11")
        for key in ["ArrowLeft", "ArrowLeft", "s", "f", "Shift+ArrowLeft", "ArrowRight", "S"]:
            page.keyboard.press(key)
        expect(page.locator("#place")).to_contain_text("Episode 3")
        page.locator("#scrub").fill("6")
        page.wait_for_function("() => [...document.images].every(x => x.complete)")
        assert page.evaluate("document.images[0].naturalWidth") == 64
        assert page.evaluate("document.images[0].src").endswith("/frames/3/0/6")
        page.get_by_text("first successful frame").click()
        expect(page.locator("#saved")).to_contain_text("4 of 4")
        assert (root / "labels.csv").read_text() == "episode,frame\n0,9\n1,\n2,4\n3,6\n"

        page.reload()
        page.get_by_role("button", name="Episode 2 from 4").click()
        expect(page.locator("#place")).to_contain_text("frame 4 of 0 to 13: a success")
        page.keyboard.press("u")
        expect(page.locator("#saved")).to_contain_text("3 of 4")
        server.send_signal(signal.SIGINT)
        output = server.communicate(timeout=PATIENCE)[0]
        page.keyboard.press("s")
        expect(page.locator("#error")).to_contain_text("This label was not saved")
    assert server.returncode == 0 and "3 of 4 episodes are labelled" in output
    settings = {"dataset.path": root, "dataset.labels": root / "labels.csv", "dataset.test": 0}
    assert samples.train(**settings).status == "finished"


@pytest.mark.integration
def test_only_this_machine_with_the_address_can_label_and_a_sheets_notes_are_kept():
    root, sheet = files.lerobot("set", camera="video"), Path("mine.csv")
    sheet.write_bytes(typed := "Episode;Frame;Note\r\n1;2;wobbly\r\n".encode("utf-16"))
    with served(root, "--out", sheet) as (server, address):
        listening = psutil.Process(server.pid).net_connections()
        assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
        home = address.rsplit("/", 2)[0]
        for name in ("/", "/dataset", "/guess/dataset", "/guess/frames/0/0/0"):
            assert status(home + name) == 404
        assert status(f"{home}/guess/label", {"episode": 0, "label": 1}) == 404
        for episode, label in [(99, 0), (0, 99), (0, -1), (0, True), (0, "=1"), ([], 0)]:
            assert status(f"{address}label", {"episode": episode, "label": label}) in (400, 404)
        assert sheet.read_bytes() == typed
        assert status(f"{address}label", {"episode": 0, "label": 1}) == 200
    assert sheet.read_text() == "episode,frame\n0,1\n1,2\n"
    assert Path("mine.before-1.csv").read_bytes() == typed


@pytest.mark.parametrize(
    ("camera", "words", "message"),
    [
        (None, [], "has no camera"),
        ("video", ["--out", "set/meta/info.json"], "has no header"),
        ("video", ["--out", "nowhere/labels.csv"], "there is no folder"),
        ("video", ["--port", "70000"], "Use another --port"),
    ],
)
def test_a_mistake_is_explained(call, camera, words, message):
    code, _, error = call("data", "label", files.lerobot("set", camera=camera), *words)
    assert code == 2 and message in error


def test_a_classifier_that_did_badly_is_warned_of_as_a_reward(caplog):
    run = samples.train(**{"dataset.path": samples.dataset("set")})
    (attempt,) = Path(run, "attempts").glob("*.json")
    cases = [(0, None, "finds only 0%"), (1, 0.2, "wrong in 80%"), (None, None, "has none")]
    for recall, precision, words in [*cases, (0.9, 0.9, None)]:
        test = {"test": {"test/recall": recall, "test/precision": precision}}
        attempt.write_text(json.dumps(json.loads(attempt.read_text()) | test))
        caplog.clear()
        RewardModel.load(RewardModelConfig(run=run.run))
        assert words in caplog.text if words else not caplog.text
