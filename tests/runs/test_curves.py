import io
from pathlib import Path

import numpy as np
from PIL import Image

import rlplatform
from rlplatform.runs.curves import learning_curve
from tests.helpers import SINE

BLUE, SHADE = (31, 119, 180), (255, 240, 226)


def pixels_of(colour, picture):
    pixels = np.asarray(Image.open(io.BytesIO(picture)).convert("RGB"), int)
    return int((abs(pixels - colour) <= 1).all(2).sum())


def test_a_run_draws_its_own_rows(monkeypatch):
    monkeypatch.setattr("rlplatform.launch.driver.learning_curve", learning_curve)
    result = rlplatform.run(SINE)
    assert pixels_of(BLUE, Path(result, "media/learning_curve.png").read_bytes()) > 500


def test_the_offline_phase_is_shaded_and_gaps_and_odd_titles_are_drawn():
    logged = [{"step": n, "phase": "offline" if n < 5 else "online"} for n in range(9)]
    for row in logged[::2]:
        row |= {"eval/return": row["step"] or None, "train/return": 1}
    picture = learning_curve(logged, "eval/return", r"$\nonsense$ 机器人")
    assert pixels_of(SHADE, picture) > 50_000 and pixels_of(BLUE, picture) > 500
    assert pixels_of(BLUE, learning_curve([], "eval/return", "empty")) == 0
