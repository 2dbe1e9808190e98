"""The TD-MPC family as an experiment. `rl/experiment.py` has the schedule that trains it."""

from collections.abc import Mapping
from typing import ClassVar

from torch.nn import Module

from rlplatform import Checkpoint
from rlplatform.algorithms.tdmpc.agent import TDMPCAgent
from rlplatform.algorithms.tdmpc.config import TDMPCConfig
from rlplatform.algorithms.tdmpc.fowm_agent import FOWMAgent
from rlplatform.algorithms.tdmpc.original_agent import OriginalAgent
from rlplatform.algorithms.tdmpc.policy import PlanningPolicy
from rlplatform.algorithms.tdmpc.relative import Steps
from rlplatform.algorithms.tdmpc.tdmpc2_agent import TDMPC2Agent
from rlplatform.core.errors import InputError
from rlplatform.core.spaces import Spaces
from rlplatform.rl.experiment import OffPolicyExperiment
from rlplatform.rl.inputs import TaskInputs

AGENTS: dict[str, type[TDMPCAgent]] = {
    "fowm": FOWMAgent,
    "original": OriginalAgent,
    "tdmpc2": TDMPC2Agent,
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
    policy: PlanningPolicy

    @classmethod
    def make_policy(cls, config: TDMPCConfig, spaces: Spaces) -> PlanningPolicy:
        return PlanningPolicy(config, spaces, (cls.Agent or AGENTS[config.variant]).make_model)

    def make_agent(self, policy: PlanningPolicy) -> TDMPCAgent:
        if policy.relative and (limit := self._inputs.limit or self.config.env.max_action_change):
            policy.relative.set_limit(limit)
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

    @property
    def phase(self) -> str:  # type: ignore[override]
        if not self.config.clone_first or self.config._is_past_warmup(self.step):
            return super().phase
        return "cloning" if super().phase == "offline" else "warmup"

    def load_weights(self, checkpoint: Checkpoint) -> None:
        super().load_weights(checkpoint)
        if self.config.clone_first and not self._inputs.evaluating:
            self.policy.set_step(0)  # The other run's step must not decide whether this one plans.

    def parameter_counts(self) -> Mapping[str, int]:
        parts = {"total": self.policy.model, **dict(self.policy.model.named_children())}
        return {name: sum(p.numel() for p in part.parameters()) for name, part in parts.items()}
