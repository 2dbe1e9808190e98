"""The plot of predicted against recorded actions, joint by joint."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from rlplatform.algorithms.imitation.evaluation import Predictions
from rlplatform.runs.curves import as_png, literal

MOST_JOINTS = 64
COLUMNS = 3


def plot_actions(predictions: Predictions, joints: Sequence[str], episode: int) -> bytes:
    """`predictions` are the successive chunks of one episode."""
    joints, real = joints[:MOST_JOINTS], predictions.real.numpy()
    columns, rows = min(COLUMNS, len(joints)), math.ceil(len(joints) / COLUMNS)
    figure = Figure(figsize=(max(7, 4 * columns), 1.9 * rows + 1), dpi=100, layout="constrained")
    frames = np.where(real, np.arange(real.size).reshape(real.shape), np.nan)
    gap = ((0, 0), (0, int(real.shape[1] > 1)))  # Each chunk is a line of its own.
    for joint, name in enumerate(joints):
        axes = figure.add_subplot(rows, columns, joint + 1)
        recorded, predicted = (x[..., joint] for x in (predictions.recorded, predictions.predicted))
        axes.plot(frames[real], recorded[real], color="0.45", label="recorded")
        x, y = (np.pad(each, gap, constant_values=np.nan).ravel() for each in (frames, predicted))
        axes.plot(x, y, color="tab:red", linewidth=1, label="predicted")
        axes.set_title(literal(name[:60]), fontsize=9)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle(
        f"Held-out episode {episode}, by frame. Each chunk starts from the recorded state.\n"
        "A small error here predicts success on a robot poorly.",
        fontsize=10,
    )
    return as_png(figure)
