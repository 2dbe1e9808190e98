"""The video of an evaluation, which has one picture for each decision."""

from rlplatform.rl.simulation import Place, Sight


class Film:
    """It follows the episode in a simulation's first environment, and ends up in its result."""

    def __init__(self, place: Place) -> None:
        from rlplatform.envs.video import VideoRecorder

        self._envs, self._rollout, self._video = place.simulation.envs, place.rollout, None
        if rate := self._envs.frame_rate:
            self._video = VideoRecorder(rate / place.simulation.factory.config.action_repeat)
            self._add_picture()

    def follow(self, sights: list[Sight]) -> None:
        if any(sight.places[0].rollout is self._rollout for sight in sights):
            self._add_picture()

    def finish(self) -> None:
        if self._video:
            self._rollout.result.video = self._video.finish()

    def _add_picture(self) -> None:
        try:
            if self._video:
                self._video.add(self._envs.render())
        except Exception as error:  # The score still counts if there is nothing to render with.
            self._video = None
            self._rollout.result.video_error = f"{type(error).__name__}: {error}"
