"""The TD-MPC family as an experiment. `rl/experiment.py` has the schedule that trains it."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from torch.nn import Module

from rlplatform import Checkpoint
from rlplatform.algorithms.tdmpc.agent import TDMPCAgent
from rlplatform.algorithms.tdmpc.bmpc_agent import BMPCAgent
from rlplatform.algorithms.tdmpc.budget import fit_to_budget
from rlplatform.algorithms.tdmpc.config import TDMPCConfig, discount_for
from rlplatform.algorithms.tdmpc.diagnostics import diagnose
from rlplatform.algorithms.tdmpc.fowm_agent import FOWMAgent
from rlplatform.algorithms.tdmpc.original_agent import OriginalAgent
from rlplatform.algorithms.tdmpc.policy import PlanningPolicy
from rlplatform.algorithms.tdmpc.relative import Steps
from rlplatform.algorithms.tdmpc.tdmpc2_agent import TDMPC2Agent
from rlplatform.algorithms.tdmpc.tdmpc2_model import TDMPC2Model
from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Spaces
from rlplatform.rl.experiment import OffPolicyExperiment
from rlplatform.rl.inputs import TaskInputs
from rlplatform.rl.scores import Diagnose

log = logging.getLogger(__name__)
AGENTS: dict[str, type[TDMPCAgent]] = {
    "fowm": FOWMAgent,
    "original": OriginalAgent,
    "tdmpc2": TDMPC2Agent,
    "bmpc": BMPCAgent,
}


class TDMPC(OffPolicyExperiment):
    Config = TDMPCConfig
    Agent: ClassVar[type[TDMPCAgent] | None] = None  # By default, `variant` chooses it.
    held_out_metric = "eval/loss"
    data_parallel = True
    _remedy_for_leaving_the_data = (
        "Train with the preset fowm-offline, which sets planner.trust_region, or act with "
        "planner.enabled=false."
    )
    _warned_of_termination = False
    policy: PlanningPolicy

    @classmethod
    def make_policy(cls, config: TDMPCConfig, spaces: Spaces) -> PlanningPolicy:
        make_model = (cls.Agent or AGENTS[config.variant]).make_model
        return PlanningPolicy(config._settled(spaces), spaces, make_model)

    @classmethod
    def _measure(cls, config: TDMPCConfig, spaces: Spaces, training: bool) -> dict[str, Any]:
        return fit_to_budget(config, lambda each: cls.make_policy(each, spaces), training)

    def make_agent(self, policy: PlanningPolicy) -> TDMPCAgent:
        if policy.relative and (limit := self._inputs.limit or self.config.env.max_action_change):
            policy.relative.set_limit(limit)
        if policy.model.imitates_planner and not (
            self.config.planner.enabled or self._inputs.evaluating
        ):
            log.warning(
                "BMPC's policy learns from the planner, which is off, so only reanalysis teaches "
                "it. Train with the planner, or a larger planner.budget_ms, and turn it off later."
            )
        agent = (self.Agent or AGENTS[self.config.variant])(self.config, policy)
        for name, part in agent._parts().items():
            if isinstance(part, Module) and any(p.requires_grad for p in part.parameters()):
                raise InputError(
                    f"{type(agent).__name__}.{name} would be neither trained nor saved. Attach it "
                    "to the model in make_model, or freeze it with requires_grad_(False)."
                )
        return agent

    @classmethod
    def check(cls, config: TDMPCConfig) -> None:
        if (agent := cls.Agent) and agent.variant != config.variant:
            raise InputError(
                f"variant is {config.variant}, but {agent.__name__} builds on {agent.variant}. "
                f"Set variant={agent.variant}, or subclass {AGENTS[config.variant].__name__}."
            )

    @classmethod
    def check_inputs(cls, config: TDMPCConfig, inputs: TaskInputs) -> None:
        dataset, env = inputs.dataset, inputs.env_info
        if position := config._position:
            Steps(inputs.spaces, position)
            if not (inputs.limit or config.env.max_action_change):
                raise InputError(
                    "model.relative_to needs the size of a step. Set env.max_action_change."
                )
            if env and env.state_joints and position == "state" and env.joints != env.state_joints:
                raise InputError(
                    f"The state has {', '.join(env.state_joints)}, and an action has "
                    f"{', '.join(env.joints)}. Set model.relative_to=null."
                )
        if config.reward_scale == "return_range" and dataset and not dataset.return_range:
            raise InputError(
                "reward_scale is return_range, and every episode of the dataset has the same "
                "return. Use a number, or auto."
            )
        if inputs.factory and not inputs.spaces.tasks:
            _warn_of_dmcontrol_settings(config, inputs.spaces)

    @property
    def phase(self) -> str:  # type: ignore[override]
        if not self.config.clone_first or self.config._is_past_warmup(self.step):
            return super().phase
        return "cloning" if super().phase == "offline" else "warmup"

    def load_weights(self, checkpoint: Checkpoint) -> None:
        super().load_weights(checkpoint)
        if self.config.clone_first and not self._inputs.evaluating:
            self.policy.set_step(0)  # The other run's step must not decide whether this one plans.

    def _diagnoser(self) -> Diagnose:
        return partial(diagnose, self.policy)

    def _notice_termination(self) -> None:
        model, config = self.policy.model, self.config
        if model.predicts_termination or not isinstance(model, TDMPC2Model):
            return
        if config.model.termination == "auto":
            log.info("An episode has terminated, so the model now learns to predict that.")
            model.has_terminated.fill_(True)
            model.predicts_termination = True
            self._learner.agent_changed()
        elif not (config.absorbing or self._warned_of_termination):
            self._warned_of_termination = True
            log.warning(
                "This task's episodes can terminate, and plans count on rewards beyond that. Start "
                "a run with model.termination=auto, as the preset tdmpc2-auto does."
            )

    def parameter_counts(self) -> Mapping[str, int]:
        parts = {"total": self.policy.model, **dict(self.policy.model.named_children())}
        return {name: sum(p.numel() for p in part.parameters()) for name, part in parts.items()}


def _warn_of_dmcontrol_settings(config: TDMPCConfig, spaces: Spaces) -> None:
    """The preset `tdmpc2` has the numbers that the paper's rules give for DMControl alone."""
    from_preset = (config.variant, config.discount, config.warmup_steps) == ("tdmpc2", 0.99, 5000)
    if from_preset and spaces.decisions and spaces.decisions != 500:
        log.warning(
            f"discount and warmup_steps are TD-MPC2's for episodes of 500 decisions, and these "
            f"have {spaces.decisions}, for which its discount is "
            f"{discount_for(spaces.decisions):.3g}. Set both to auto, or use tdmpc2-auto."
        )
