"""What a learner does, in whichever process it is: build the experiment, and loop."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from rlplatform.config.base import Config
from rlplatform.config.settings import validate
from rlplatform.core.importing import define
from rlplatform.core.seeding import derive_seed, seeded
from rlplatform.experiment.changes import settings_of
from rlplatform.experiment.interface import Setup
from rlplatform.launch.loop import Loop, as_numbers
from rlplatform.launch.spec import open_inputs
from rlplatform.runs import attempts, checkpoint_manager, folder
from rlplatform.runs.checkpoint import StoredCheckpoint
from rlplatform.runs.metrics import finite_or_none
from rlplatform.runtime.local import LocalContext
from rlplatform.storage.store import ReadOnlyStore, Store
from rlplatform.storage.uploads import uploading

Ending = tuple[str, dict[str, Any]]  # a status, and what the attempt's record gains


@dataclass(frozen=True)
class Work:
    config: Config
    run: Store
    attempt: str
    start: StoredCheckpoint | None
    pause: int | None
    prepared: Setup | None  # None for another node, which has a cache of its own to fill
    defined: dict[str, Any]  # in a script or a notebook

    def __call__(self, context: LocalContext, tell: Callable[..., None]) -> Ending:
        with ExitStack() as stack:
            config, prepared = self.config, self.prepared
            if not prepared:
                config = self._arrive()
                prepared = stack.enter_context(open_inputs(config, "train", self.start))
                context.gather(None)
            owning = partial(attempts.require_ownership, self.run, self.attempt)
            run: Store = ReadOnlyStore(self.run)
            if context.rank == 0:
                run = context.run = stack.enter_context(uploading(self.run, owning))
            return self._train(config, prepared, run, context, tell)

    def _arrive(self) -> Config:
        """On a node that may have joined after the storage was seen to be shared."""
        from rlplatform.runtime.sharing import unshared
        from rlplatform.runtime.worker_environment import relocate

        define(self.defined)
        if not self.run.exists(f"attempts/{self.attempt}.json"):
            raise unshared("storage", self.config.storage)
        return validate(type(self.config), relocate(settings_of(self.config)))

    def _train(
        self,
        config: Config,
        prepared: Setup,
        run: Store,
        context: LocalContext,
        tell: Callable[..., None],
    ) -> Ending:
        own: list[str | int] = ["experiment", context.rank] if context.rank else ["experiment"]
        with (
            seeded(derive_seed(config.seed, *own)),
            closing(prepared.build(context)) as experiment,
        ):
            if config.init_from and not self.start:
                experiment.load_weights(checkpoint_manager.best(folder.open_run(config.init_from)))
            metric, attempt = prepared.metric, self.attempt
            loop = Loop(experiment, metric, config, context, run, attempt, self.start, tell)
            tell("started", loop.at.step, dict(experiment.parameter_counts()), str(context.device))
            if not loop.train(self.pause):
                return "stopped", {}
            context.step = loop.at.step
            run.wait()
            context.gather(None)  # The others wait here until rank 0's last checkpoint has arrived.
            with seeded(derive_seed(config.seed, "test")):
                test = as_numbers(experiment.finish(checkpoint_manager.best(run)), "finish")
            return "finished", {"test": finite_or_none(test)}
