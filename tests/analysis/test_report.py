"""`rlplatform report`, and the table and the video of `rlplatform eval`."""

import json
from pathlib import Path

import av
import pytest

import rlplatform
from examples.regression import Regression
from rlplatform.analysis.findings import find
from rlplatform.analysis.report import report, time_spent
from tests.helpers import SINE, TINY, chromium_page, snapshot

# Real runs, whose evaluations `python -m benchmarks.diagnosis` has saved.
DIAGNOSED = sorted(Path(__file__).with_name("diagnosed").glob("*.jsonl"))
NO_REWARD = {"env.wrappers": [{"id": "benchmarks.diagnosis:NoReward"}], "steps": 450, "utd": 0.01}
NO_REWARD |= {"eval_every": 200}


def saved(file):
    about, *rows = map(json.loads, file.read_text().splitlines())
    return about["cause"], rows, about["settings"]


def causes(rows, settings):
    return [finding.cause for finding in find(rows, settings)]


@pytest.mark.parametrize("file", DIAGNOSED, ids=lambda file: file.stem)
def test_it_names_the_cause_of_a_broken_run_and_never_blames_a_healthy_one(file):
    cause, rows, settings = saved(file)
    assert causes(rows, settings) == ([cause] if cause else [])
    for stop in range(len(rows)):  # as the run went
        assert set(causes(rows[:stop], settings)) <= {cause}


def test_there_are_five_kinds_of_broken_run_and_five_healthy_ones():
    expected = [saved(file)[0] for file in DIAGNOSED]
    assert (expected.count(None), len(set(expected) - {None})) == (5, 5)


def evaluations(returns, **diagnostics):
    """Made-up rows, for the rules that no saved run sets off."""
    figures = {f"diagnostics/{name}": x for name, x in diagnostics.items()}
    figures |= {"eval/return_std": 1.0, "total/updates": 1000}
    return [{"step": step, "eval/return": x, **figures} for step, x in enumerate(returns)]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (evaluations([0, 5, 9], value_predicted=100, value_actual=3), ["overestimation"]),
        (evaluations([0, 5, 9], value_predicted=30, value_actual=3), []),
        (evaluations([3, 3, 3], actions_at_bounds=1), ["saturated_actions"]),
        (evaluations([0, 8, 9], actions_at_bounds=1), []),  # Full power is often best.
        (evaluations([0, 8, 9], planner_gain=-5), ["planner_hurts"]),
        (evaluations([0, 8, 9], planner_gain=-2), []),
        (evaluations([0, 9, 9, 9, 2, 3, 1]), ["regression"]),
        (evaluations([0, 1, 9, 1, 2, 3, 1]), []),  # One good evaluation may be luck.
        ([{"step": 1, "total/updates": 100, "total/skipped_updates": 50}], ["learning_rate"]),
    ],
)
def test_the_other_rules(rows, expected):
    assert causes(rows, {"lr": 1e-3}) == expected


def test_where_the_time_went():
    times = {"time/collect": 0.01, "time/update": 0.1, "time/wait": 0.02}
    rows = [{"step": 0, "seconds": 2, "time/evaluation": 2}]
    rows += [{"step": 100 * n, "seconds": 9 * n, "total/updates": 50 * n, **times} for n in (1, 2)]
    expected = {"collecting": 2, "updates": 10, "waiting for batches": 2, "evaluating": 2}
    assert time_spent(rows) == expected | {"checkpoints and the rest": 2}


def test_it_says_what_differs_from_the_preset_and_writes_nothing_to_the_run(call):
    run = rlplatform.run(TINY, steps=0, lr=3e-3, **{"loss.rho": 0.7}).run
    before = snapshot(run)
    status, out, _ = call("report", run, "--json")
    answer = json.loads(out)
    assert (status, answer["findings"], snapshot(run)) == (0, [], before)
    assert Path(answer["report"]) == Path("reports/tiny.html").absolute()
    assert call("report", run)[1].startswith("The report's checks found nothing wrong.")
    differences = answer["differences"]
    assert differences["loss.rho"] == {"preset": 0.5, "run": 0.7}
    assert differences["model.hidden"] == {"preset": 64, "run": 16}
    assert not {"lr", "discount", "env.wrappers", "planner.min_std", "storage"} & set(differences)


def test_it_works_during_a_run_of_any_experiment(monkeypatch):
    advance, seen = Regression.advance, []

    def advancing(self, target):
        if self.step in (0, 20):
            seen.append(report("runs/sine", None)[0])
        return advance(self, target)

    monkeypatch.setattr(Regression, "advance", advancing)
    rlplatform.run(SINE)
    assert [(x["status"], x["step"]) for x in seen] == [("running", 0), ("running", 20)]


def test_it_replaces_only_its_own_page(call):
    run = rlplatform.run(SINE, steps=0).run
    Path("mine.html").write_text("<p>My notes</p>")
    for out, message in (("mine.html", "not a page that rlplatform"), ("a.txt", "ends in .html")):
        status, _, err = call("report", run, "--out", out)
        assert (status, message in err) == (2, True)
    assert Path("mine.html").read_text() == "<p>My notes</p>"


@pytest.mark.integration
def test_the_page_shows_everything_in_a_browser_with_no_network(call):
    name = "<img src=x onerror=alert(1)> $a_b$"
    run = rlplatform.run(TINY, **NO_REWARD, name=name, eval_video=True, diagnostics=True).run
    assert "The reward has been 0 at every step" in call("report", run, "--out", "page.html")[1]
    with chromium_page() as (page, problems):
        page.context.set_offline(True)
        page.goto(Path("page.html").absolute().as_uri())
        assert page.inner_text("h1") == name
        assert "dataset.path" in page.inner_text("#no_reward")
        headings = (
            "What looks wrong,Scores,Diagnostics,Training,Videos and plots,Where the time went"
        )
        assert page.locator("h2").all_inner_texts()[:6] == headings.split(",")
        assert page.evaluate("[...document.images].map(x => x.naturalWidth > 0)") == [True] * 3
        page.evaluate("document.querySelector('video').play()")
        wait = (
            "x => new Promise(done => x.addEventListener('timeupdate', () => done(x.videoWidth)))"
        )
        assert page.locator("video").first.evaluate(wait) > 0
        page.get_by_role("button", name="Seconds").click()
        cells = page.locator("table").first.locator("td:nth-child(2)").all_inner_texts()
        assert list(map(float, cells)) == sorted(map(float, cells))
    assert not problems


def test_eval_lists_its_episodes_and_films_one_only_if_asked(call):
    run = rlplatform.run(TINY, steps=0).run
    before, out = snapshot(run), call("eval", run, "--episodes", 3)[1]
    assert out.split()[:6] == ["SEED", "STEPS", "RETURN", "MAX", "REWARD", "SUCCESS"]
    assert not Path("evaluations").exists()
    answer = json.loads(call("eval", run, "--episodes", 3, "--video", "--json")[1])
    returns = [each["return"] for each in answer["episodes"]]
    assert (len(returns), sum(returns) / 3) == (3, pytest.approx(answer["metrics"]["eval/return"]))
    with av.open(*answer["videos"]) as video:
        assert video.streams.video[0].frames == answer["episodes"][0]["steps"] + 1
    assert snapshot(run) == before
    assert json.loads(call("eval", run, "eval_video=true", "--json")[1])["videos"]
    assert json.loads(call("eval", run, "eval_video=false", "--video", "--json")[1])["videos"]
    assert "plays none" in call("eval", rlplatform.run(SINE, steps=0).run, "--video")[2]
