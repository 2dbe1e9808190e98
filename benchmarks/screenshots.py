"""The manual's pictures of pages: `python -m benchmarks.screenshots STORAGE`.

STORAGE has the runs that `python -m benchmarks.diagnosis --storage STORAGE` has kept.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.learning import command
from tests.helpers import COMMAND, chromium_page, free_port, started, summary, wait_until
from tests.servers import answers

FIGURES = Path(__file__).parents[1] / "docs/figures"


def main(storage: Path, scratch: Path) -> None:
    for name in ("hidden-goal", "pendulum", "high-rate"):
        shutil.copytree(storage / f"{name}-1", scratch / "runs" / name)
    runs, port = scratch / "runs", free_port()
    command("report", f"{runs}/hidden-goal", "--out", f"{scratch}/report.html")
    command("compare", f"{runs}/pendulum", f"{runs}/high-rate", "--out", f"{scratch}/comparison")
    command("sync", f"{runs}/pendulum", f"tracking.uri=sqlite:///{runs}/mlflow.db")
    mlflow_id = summary(runs / "pendulum")["mlflow_id"]

    with chromium_page() as (page, _), started([*COMMAND, "ui", runs, "--port", port]):
        page.set_viewport_size({"width": 1100, "height": 1236})
        page.goto((scratch / "report.html").as_uri())
        page.screenshot(path=FIGURES / "report.png")
        page.set_viewport_size({"width": 1100, "height": 1080})
        page.goto((scratch / "comparison/report.html").as_uri())
        page.screenshot(path=FIGURES / "comparison.png")
        wait_until(lambda: answers(f"http://127.0.0.1:{port}/health"))
        page.set_viewport_size({"width": 1400, "height": 800})
        page.goto(f"http://127.0.0.1:{port}/#/experiments/1/runs/{mlflow_id}/model-metrics")
        page.wait_for_selector(".js-plotly-plot", timeout=120_000)
        page.wait_for_timeout(10_000)
        page.screenshot(
            path=FIGURES / "mlflow.png", clip={"x": 198, "y": 8, "width": 836, "height": 602}
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
