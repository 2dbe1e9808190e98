"""Plots of a classifier's predictions on the validation episodes."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.metrics import precision_recall_curve
from torch import Tensor

from rlplatform.algorithms.classifier.examples import Examples
from rlplatform.algorithms.classifier.model import success_log_odds
from rlplatform.algorithms.classifier.scores import predicted_classes
from rlplatform.runs.curves import as_png, literal

EPISODES_A_PAGE = 24


class Plots:
    def __init__(
        self, logits: Tensor, examples: Examples, indices: np.ndarray, threshold: float
    ) -> None:
        """`logits` belong to the examples at `indices`, and `threshold` is in log-odds."""
        self.logits, self.threshold = logits, threshold
        self.examples, self.indices = examples, indices
        self.score = success_log_odds(logits, examples.success).numpy()
        self.positive = examples.label[indices] == examples.success

    def draw(self, frames: Sequence[np.ndarray], samples: int) -> dict[str, bytes]:
        """Return each plot as a PNG, by its file name."""
        examples, figures = self.examples, {"precision_recall.png": self._precision_recall()}
        episodes = [] if examples.files else np.unique(examples.episode[self.indices]).tolist()
        for page, start in enumerate(range(0, len(episodes), EPISODES_A_PAGE)):
            name = f"episodes-{page + 1}.png" if page else "episodes.png"
            figures[name] = self._over_time(episodes[start : start + EPISODES_A_PAGE])
        if samples:
            figures["samples.png"] = self._samples(frames, samples)
        return {name: as_png(figure) for name, figure in figures.items()}

    def _precision_recall(self) -> Figure:
        figure = Figure(figsize=(4.5, 4), dpi=110, layout="constrained")
        axes, positive, passed = figure.subplots(), self.positive, self.score > self.threshold
        precision, recall, _ = precision_recall_curve(positive, self.score)
        axes.step(recall, precision, where="post")
        axes.axhline(positive.mean(), color="0.5", linestyle=":", label="chance")
        if passed.any():
            axes.plot(passed[positive].mean(), positive[passed].mean(), "o", label="the threshold")
        title = f"Validation: {positive.sum()} successes in {len(positive)}"
        axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.03), ylim=(0, 1.03), title=title)
        axes.legend(frameon=False, loc="center left")
        return figure

    def _over_time(self, episodes: list[int]) -> Figure:
        figure, grid = _grid(len(episodes), 3, (3.2, 1.7))
        probability = torch.tensor(np.append(self.score, self.threshold)).sigmoid().numpy()
        for axes, episode in zip(grid, episodes, strict=True):
            rows = np.flatnonzero(self.examples.episode[self.indices] == episode)
            frame, success = self.examples.frame[self.indices][rows], self.positive[rows]
            axes.plot(frame, probability[rows], linewidth=1)
            axes.plot(frame[success], probability[rows][success], ".", color="tab:green")
            axes.axhline(probability[-1], color="tab:red", linestyle=":")
            axes.set_title(f"episode {episode}", fontsize=9)
            axes.set(ylim=(-0.05, 1.05))
        title = "Probability of success by frame. Green: a true success. Red: the threshold"
        figure.suptitle(title, fontsize=9)
        return figure

    def _samples(self, frames: Sequence[np.ndarray], count: int) -> Figure:
        logits, examples, indices = self.logits, self.examples, self.indices
        label, names = examples.label[indices], examples.classes
        predicted = predicted_classes(logits, examples.success, self.threshold)
        shown = worst_first(logits, label, predicted)[:count]
        height = max(each.shape[2] for each in frames)
        figure, grid = _grid(len(shown), max(1, 6 // len(frames)), (2 * len(frames), 2.3))
        for axes, row in zip(grid, shown, strict=True):
            views = [np.broadcast_to(x[indices[row]], (3, *x.shape[2:])) for x in frames]
            padded = [np.pad(x, ((0, 0), (0, height - x.shape[1]), (0, 2))) for x in views]
            axes.imshow(np.concatenate(padded, 2).transpose(1, 2, 0))
            caption, p = examples.caption(indices[row]), logits[row].softmax(0)[examples.success]
            verdict = f"{names[label[row]]}, taken for {names[predicted[row]]} (success {p:.2f})"
            colour = "black" if label[row] == predicted[row] else "tab:red"
            axes.set_title(literal(f"{caption[-34:]}\n{verdict}"), fontsize=7, color=colour)
            axes.set_axis_off()
        return figure


def worst_first(logits: Tensor, label: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Order the examples: mistakes first, and then by the true class's probability, rising."""
    log_p = logits.log_softmax(1).numpy()[np.arange(len(label)), label]
    return np.lexsort((log_p, predicted == label))


def _grid(count: int, columns: int, cell: tuple[float, float]) -> tuple[Figure, list]:
    rows = math.ceil(count / columns)
    size = (columns * cell[0], rows * cell[1] + 0.3)
    figure = Figure(figsize=size, dpi=100, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
