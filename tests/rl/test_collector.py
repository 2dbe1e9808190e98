import io

import av
import numpy as np
import pytest

from rlplatform.envs.factory import EnvFactory
from rlplatform.rl.collector import Collector
from rlplatform.tdmpc import TDMPC
from tests.helpers import tdmpc_config


def collector(id="tests.envs.samples:Counter", **env):
    config = tdmpc_config(env={"id": id, **env}, model={"hidden": 8}, planner={"enabled": False})
    factory = EnvFactory.resolve(config.env)
    return Collector([factory], lambda: TDMPC.make_policy(config, factory.check().spaces), "cpu", 1)


def test_a_repeated_action_sums_rewards_and_stops_at_the_end():
    played = collector(action_repeat=2).play([0], "random")
    (result,), (episode,) = played.results, played.episodes
    assert episode.observations["state"].ravel().tolist() == [0, 2, 4, 5]
    sent = 15 + 5 * episode.actions[:, 0]
    np.testing.assert_allclose(episode.rewards, sent * [2, 2, 1], rtol=1e-6)
    assert (result.steps, result.success, episode.terminated) == (5, True, True)
    assert result.total_reward == pytest.approx(episode.rewards.sum())
    assert result.max_reward == pytest.approx(sent.max())


def test_a_time_limit_is_not_a_termination():
    played = collector(max_episode_steps=1).play([0], "explore")
    assert (played.steps, played.results[0].success) == (1, False)
    assert not played.episodes[0].terminated


def test_an_episode_depends_on_its_seed_and_not_on_its_neighbours():
    worker = collector("examples.reach:Reach-v0", kwargs={"radius": 0.7})
    together = worker.play(range(8), "random")
    assert len({result.steps for result in together.results}) > 2
    for seed, episode in enumerate(together.episodes):
        (alone,) = worker.play([seed], "random").episodes
        np.testing.assert_equal(vars(alone), vars(episode))


def test_an_environment_that_uses_global_generators_repeats_too():
    worker = collector("tests.envs.samples:UsesGlobalGenerators")
    first, other, again = (
        worker.play([seed], "evaluate").results[0].total_reward for seed in (0, 1, 0)
    )
    assert first == again != other


def test_evaluation_has_environments_of_its_own():
    worker = collector()
    worker.play([0], "explore")
    worker.play([0], "evaluate")
    assert len({id(each.envs._env.unwrapped) for each in worker._built.values()}) == 2


@pytest.mark.parametrize("fault", ["reward", "observation"])
def test_nan_is_reported_with_its_episode(fault):
    with pytest.raises(RuntimeError, match=rf"(?i){fault}.*step 1 .*seed=7"):
        collector(kwargs={"fault": fault}).play([7], "random")


def test_the_video_has_every_decision():
    worker = collector("examples.reach:Reach-v0", kwargs={"radius": 0}, max_episode_steps=6)
    filmed, other = worker.play([0, 1], "evaluate", record_video=True).results
    frames = list(av.open(io.BytesIO(filmed.video)).decode(video=0))
    assert (len(frames), other.video) == (7, None)
    assert frames[0].to_ndarray(format="rgb24")[..., 0].max() > 200  # the red puck


def test_a_failure_to_render_costs_only_the_video():
    (result,) = (
        collector("tests.envs.samples:CannotRender")
        .play([0], "evaluate", record_video=True)
        .results
    )
    assert (result.steps, result.video, result.video_error) == (5, None, "OSError: no display")


@pytest.mark.parametrize(
    ("name", "message"),
    [("FourValues", "returned 4 values"), ("GrowsInStep", r"\(1,\), but gave \(2,\), at step 1")],
)
def test_a_malformed_step_is_explained(name, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        collector(f"tests.envs.samples:{name}", max_episode_steps=3).play([0], "random")
