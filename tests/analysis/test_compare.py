import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import rlplatform
from rlplatform.analysis import statistics
from rlplatform.analysis.command import compare
from rlplatform.analysis.comparison import gather
from rlplatform.analysis.ranking import rank
from tests.helpers import chromium_page
from tests.sweeps.samples import BASE, height, luck

NAMES = ("<script>alert(1)", "=1+1")
RUNS = st.lists(st.integers(-5, 5), min_size=1, max_size=12).map(np.array)


@given(RUNS, RUNS)
def test_the_statistics_are_scipys_which_rliable_calls(x, y):
    assert statistics.pooled_iqm([x, y]) == pytest.approx(stats.trim_mean([*x, *y], 0.25))
    wins = stats.mannwhitneyu(x, y, method="asymptotic").statistic / (len(x) * len(y))
    assert statistics.improvement([x, y], [y, y]) == pytest.approx((wins + 0.5) / 2)


def test_the_bootstrap_draws_within_each_task_and_agrees_with_scipys():
    assert statistics.iqm([1, 2, 3, 4, 5, 6, 7, 100]) == 4.5
    assert statistics.interval(statistics.pooled_iqm, [np.zeros(4), np.ones(4)]) == (0.5, 0.5)
    x = np.random.default_rng(0).normal(size=20)
    theirs = stats.bootstrap(
        [x], lambda x, axis: stats.trim_mean(x, 0.25, axis), method="percentile", rng=0
    )
    ours = statistics.interval(statistics.pooled_iqm, [x])
    assert ours == pytest.approx(tuple(theirs.confidence_interval), abs=0.03)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two methods on two tasks, with five seeds."""
    folder = tmp_path_factory.mktemp("compared")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for x, scale, seed in np.ndindex(2, 2, 5):
            name = NAMES[x] if seed == scale == 0 else f"{x}-{scale}-{seed}"
            settings = {"x": 0.3 + x, "scale": 100**scale, "fault": NAMES[1 - x], "noise": 0.1}
            rlplatform.run(BASE, name=name, seed=seed, steps=2, log_every=1 + seed, **settings)
        rlplatform.run(BASE, name="twin", steps=2, **settings | {"seed": 4})
        with pytest.raises(ZeroDivisionError):
            rlplatform.run(BASE, name="broken", fault="raise", steps=2, noise=0.1)
    return folder / "runs"


@pytest.fixture(scope="module")
def compared(runs):
    """What `--json` prints for all the runs with `--task scale`, and the report's folder."""
    out = runs.parent / "report"
    answer, _ = compare([str(runs)], str(out), None, None, None, ["scale"])
    return json.loads(json.dumps(answer)), out


def test_runs_are_grouped_by_what_differs_and_scored_over_tasks(runs, compared):
    answer, _ = compared
    better, worse = answer["methods"]
    assert better["settings"] == {"x": 0.3, "fault": "=1+1"} and answer["tasks"] == ["1.0", "100.0"]
    true = np.array([[height(x) + 0.1 * luck(x, seed) for seed in range(5)] for x in (0.3, 1.3)])
    scaled = (true - true.min()) / np.ptp(true)
    assert better["overall"]["iqm"] == pytest.approx(
        stats.trim_mean([*scaled[0], *scaled[0]], 0.25)
    )
    assert worse["tasks"]["100.0"]["iqm"] == pytest.approx(100 * np.sort(true[1])[1:4].mean())
    assert better["overall"]["low"] < better["overall"]["iqm"] < better["overall"]["high"]
    (pair,) = answer["improvements"]
    assert (pair["method"], pair["probability"], pair["verdict"]) == (better["method"], 1, "better")
    assert "1 older run" in answer["notes"][0] and "not scored: 1 of x=0.0" in answer["notes"][1]
    flipped = rank(gather([str(runs)], None, "min", 1, ["scale"]))
    assert flipped.improvements[0].method == worse["method"]


def test_it_says_when_there_are_too_few_seeds(call, runs):
    options = ["--task=scale", "--mode=min", "--last=1"]
    status, out, _ = call("compare", *runs.glob("?-0-[12]"), *options)
    assert status == 0 and out.count("too few seeds to tell") == 2 and "[" not in out
    assert "its last 1 values of eval/height after step 0; lower is better" in out
    assert Path("comparison/report.html").exists()


def test_names_stay_text_in_the_page_and_the_csv(compared):
    _, report = compared
    page = (report / "report.html").read_text()
    assert page.count("<script>") == 1 and "&lt;script&gt;alert(1)" in page
    assert not re.search(r"https?:|src=\"(?!data:)", page) and page.count("<img") == 3
    with (report / "runs.csv").open(encoding="utf-8-sig") as file:
        table = list(csv.DictReader(file))
    assert {"'=1+1", NAMES[0]} < {row["run"] for row in table} and len(table) == 20
    assert not any(cell.startswith("=") for row in table for cell in row.values())
    assert min(float(row["score"]) for row in table) < 0  # A negative number is still a number.
    assert (report / "curves.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.integration
def test_the_page_opens_in_chromium_with_no_error_and_its_tables_sort(compared):
    with chromium_page() as (page, problems):
        page.goto((compared[1] / "report.html").as_uri())
        before = page.locator("table").first.inner_text()
        page.locator("th").nth(2).click()
        after = page.locator("table").first.inner_text()
    assert before.index("x=0.3") < before.index("x=1.3") and not problems
    assert after.index("x=1.3") < after.index("x=0.3")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--metric", "eval/heigth"], "Did you mean eval/height"),
        (["--metric", "eval/weight"], "--mode max or --mode min"),
        (["--task", "scael"], "Did you mean scale"),
        (["--last", "0"], "Give 1 or more"),
        (["--out", "."], "a runs.csv that compare did not write"),
        (["nowhere"], "There is no run in"),
    ],
)
def test_a_mistake_is_refused_and_nothing_is_overwritten(call, runs, words, message):
    Path("runs.csv").write_text("mine")
    status, _, error = call("compare", runs, *words)
    assert status == 2 and message in error and Path("runs.csv").read_text() == "mine"
