"""Pictures of how a classifier does on the validation episodes. Each is a PNG."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.metrics import precision_recall_curve
from torch import Tensor

from rlplatform.algorithms.classifier.classes import Examples
from rlplatform.algorithms.classifier.model import success_log_odds
from rlplatform.algorithms.classifier.scores import predicted_classes
from rlplatform.runs.curves import as_png, literal

EPISODES_A_PAGE = 24


def draw_all(
    logits: Tensor,
    examples: Examples,
    chosen: np.ndarray,
    threshold: float,
    frames: Sequence[np.ndarray],
    samples: int,
) -> dict[str, bytes]:
    score = success_log_odds(logits, examples.success).numpy()
    positive = examples.label[chosen] == examples.success
    figures = {"precision_recall.png": _precision_recall(score, positive, threshold)}
    episodes = [] if examples.files else np.unique(examples.episode[chosen]).tolist()
    for page, start in enumerate(range(0, len(episodes), EPISODES_A_PAGE)):
        shown = episodes[start : start + EPISODES_A_PAGE]
        name = f"episodes{f'-{page + 1}' if page else ''}.png"
        figures[name] = _over_time(score, positive, examples, chosen, shown, threshold)
    if samples:
        figures["samples.png"] = _samples(logits, examples, chosen, threshold, frames, samples)
    return {name: as_png(figure) for name, figure in figures.items()}


def worst_first(logits: Tensor, label: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """The mistakes, and then the rest, each by how unlikely the true class was thought."""
    belief = logits.log_softmax(1).numpy()[np.arange(len(label)), label]
    return np.lexsort((belief, predicted == label))


def _precision_recall(score: np.ndarray, positive: np.ndarray, threshold: float) -> Figure:
    figure = Figure(figsize=(4.5, 4), dpi=110, layout="constrained")
    axes, said = figure.subplots(), score > threshold
    precision, recall, _ = precision_recall_curve(positive, score)
    axes.step(recall, precision, where="post")
    axes.axhline(positive.mean(), color="0.5", linestyle=":", label="chance")
    if said.any():
        axes.plot(said[positive].mean(), positive[said].mean(), "o", label="the threshold")
    title = f"Validation: {positive.sum()} successes in {len(score)}"
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.03), ylim=(0, 1.03), title=title)
    axes.legend(frameon=False, loc="center left")
    return figure


def _over_time(
    score: np.ndarray,
    positive: np.ndarray,
    examples: Examples,
    chosen: np.ndarray,
    episodes: list[int],
    threshold: float,
) -> Figure:
    figure, grid = _grid(len(episodes), 3, (3.2, 1.7))
    probability = torch.tensor(np.append(score, threshold)).sigmoid().numpy()
    for axes, episode in zip(grid, episodes, strict=True):
        rows = np.flatnonzero(examples.episode[chosen] == episode)
        frame, success = examples.frame[chosen][rows], positive[rows]
        axes.plot(frame, probability[rows], linewidth=1)
        axes.plot(frame[success], probability[rows][success], ".", color="tab:green")
        axes.axhline(probability[-1], color="tab:red", linestyle=":")
        axes.set_title(f"episode {episode}", fontsize=9)
        axes.set(ylim=(-0.05, 1.05))
    figure.suptitle(
        "Probability of success by frame. Green: a true success. Red: the threshold", fontsize=9
    )
    return figure


def _samples(
    logits: Tensor,
    examples: Examples,
    chosen: np.ndarray,
    threshold: float,
    frames: Sequence[np.ndarray],
    count: int,
) -> Figure:
    label, names = examples.label[chosen], examples.classes
    predicted = predicted_classes(logits, examples.success, threshold)
    shown = worst_first(logits, label, predicted)[:count]
    height = max(each.shape[2] for each in frames)
    figure, grid = _grid(len(shown), max(1, 6 // len(frames)), (2 * len(frames), 2.3))
    for axes, row in zip(grid, shown, strict=True):
        views = [np.broadcast_to(x[chosen[row]], (3, *x.shape[2:])) for x in frames]
        padded = [np.pad(x, ((0, 0), (0, height - x.shape[1]), (0, 2))) for x in views]
        axes.imshow(np.concatenate(padded, 2).transpose(1, 2, 0))
        chance = logits[row].softmax(0)[examples.success]
        verdict = f"{names[label[row]]}, taken for {names[predicted[row]]} (success {chance:.2f})"
        colour = "black" if label[row] == predicted[row] else "tab:red"
        axes.set_title(
            literal(f"{examples.caption(chosen[row])[-34:]}\n{verdict}"), fontsize=7, color=colour
        )
        axes.set_axis_off()
    return figure


def _grid(count: int, columns: int, cell: tuple[float, float]) -> tuple[Figure, list]:
    rows = math.ceil(count / columns)
    figure = Figure(
        figsize=(columns * cell[0], rows * cell[1] + 0.3), dpi=100, layout="constrained"
    )
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
