"""A small synthetic dataset, so that the planner can be tried without a download."""

import numpy as np

from rlplatform.algorithms.diffusion.data.procedures import AnnotatedVideo, Procedures, Step

RECIPES = {
    "make tea": "fill kettle, boil water, add tea bag, pour water, add milk, add sugar, stir",
    "fry an egg": "heat pan, add oil, crack egg, add salt, flip egg, lift out, serve",
    "fix a puncture": "remove wheel, pull tube, find hole, sand tube, glue patch, fit tube, pump",
    "pot a plant": "add stones, add soil, dig hole, set plant, press soil, pour water, prune",
}
VIDEOS, WIDTH = 160, 32


def synthesise() -> tuple[Procedures, list[np.ndarray], np.ndarray]:
    """The annotations, each video's features [L, F], and the steps' embeddings [A, F].

    A video may skip a step or swap two, so the ends do not determine a plan. Each second's features
    are the sum of a vector for the task, a vector for the current step, and noise.
    """
    generator = np.random.RandomState(0)  # Unlike Generator's, its stream will never change.
    recipes = [text.split(", ") for text in RECIPES.values()]
    actions = sorted({step for recipe in recipes for step in recipe})
    scenes, looks, embeddings = (
        generator.randn(count, WIDTH) for count in (len(recipes), len(actions), len(actions))
    )
    videos, features = [], []
    for index in range(VIDEOS):
        task = index % len(recipes)
        order = [actions.index(step) for step in recipes[task] if generator.rand() > 0.1]
        if generator.rand() < 0.3 and len(order) > 1:
            place = generator.randint(len(order) - 1)
            order[place : place + 2] = order[place + 1], order[place]
        edges = np.cumsum([0, *generator.randint(4, 9, len(order))])
        rows = 0.5 * scenes[task] + looks[np.repeat(order, np.diff(edges))]
        features.append((rows + 1.5 * generator.randn(*rows.shape)).astype(np.float32))
        steps = [Step(edges[i], edges[i + 1] - 1, action) for i, action in enumerate(order)]
        videos.append(AnnotatedVideo(f"synthetic{index:03d}", task, steps))
    return Procedures("synthetic", list(RECIPES), actions, videos), features, embeddings
