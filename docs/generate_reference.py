"""Writes docs/reference/configuration.md from the config models. With `-`, prints it instead."""

import json
import sys
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from rlplatform.algorithms.baselines.config import BaselineConfig, PPOConfig, SACConfig
from rlplatform.algorithms.classifier.config import ClassifierConfig
from rlplatform.algorithms.diffusion.config import DiffusionConfig
from rlplatform.algorithms.imitation.config import ImitationConfig
from rlplatform.algorithms.tdmpc.config import TDMPCConfig
from rlplatform.config import presets
from rlplatform.config.base import Config, leaves, on_resume
from rlplatform.rl.config import OffPolicyConfig
from rlplatform.sweeps.config import SweepConfig

HEADER = """\
<!-- Generated from the config models by `make docs`. Edit their descriptions, not this page. -->

# Configuration reference

This page lists every preset and every setting. To see the values that a preset gives, run:

```sh
rlplatform run tdmpc-pendulum --dry-run
```

A default in the tables below applies only where the preset sets nothing. The column "On resume"
gives the setting's [kind](../guides/resuming.md#which-settings-may-change), which says whether you
may change it when a run continues. [Settings](../guides/settings.md) explains how to write files
and overrides, and the [glossary](glossary.md) defines the terms.
"""
SWEEPS = """\
These keys go in a sweep's file. [Sweeps](../guides/sweeps.md) explains its other keys: `base`,
`set`, `space` and `tasks`.
"""
OFF_POLICY = "TD-MPC has these, and so does [an agent of your own](../guides/add-an-agent.md).\n"
BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def allowed(field: FieldInfo) -> str:
    if get_origin(field.annotation) is Literal:
        return ", ".join(f"`{option}`" for option in get_args(field.annotation))
    limits = [(sign, getattr(m, key, None)) for key, sign in BOUNDS.items() for m in field.metadata]
    return ", ".join(f"{sign} {limit}" for sign, limit in limits if limit is not None)


def table(fields: dict[str, FieldInfo]) -> str:
    lines = ["| Key | Default | Range | Meaning | On resume |", "|---|---|---|---|---|"]
    for key, field in fields.items():
        text = "required" if field.is_required() else json.dumps(field.default).strip('"')
        default = text if field.is_required() else f"`{text}`"
        cells = [f"`{key}`", default, allowed(field), str(field.description), on_resume(field)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def page() -> str:
    common = dict(leaves(Config))
    listing = "".join(f"| `{name}` | {presets.summary(name)} |\n" for name in presets.names())
    parts = [HEADER, "## Presets\n", f"| Name | What it is for |\n|---|---|\n{listing}"]
    parts += ["## Every experiment\n", table(common)]
    off_policy = {k: v for k, v in leaves(OffPolicyConfig) if k not in common}
    parts += ["## Every off-policy agent\n", OFF_POLICY, table(off_policy)]
    inherited = common | off_policy
    tdmpc = {k: v for k, v in leaves(TDMPCConfig) if k not in inherited or k == "horizon"}
    parts += ["## TD-MPC\n", "It also has the settings of every off-policy agent.\n", table(tdmpc)]
    imitation = {k: v for k, v in leaves(ImitationConfig) if k not in common}
    own = {k: v for k, v in imitation.items() if not k.startswith("env.")}
    parts += ["## Imitation\n", "It also has the `env.*` settings that are above.\n", table(own)]
    models = {"Classifier": ClassifierConfig, "Planner": DiffusionConfig}
    for title, model in models.items():
        parts += [f"## {title}\n", table({k: v for k, v in leaves(model) if k not in common})]
    shared = {k: v for k, v in leaves(BaselineConfig) if k not in common}
    parts += [
        "## SAC and PPO\n",
        "They also have the `env.*` settings that are above.\n",
    ]
    parts += [table({k: v for k, v in shared.items() if not k.startswith("env.")})]
    for title, model in (("SAC", SACConfig), ("PPO", PPOConfig)):
        own = {k: v for k, v in leaves(model) if k not in common | shared}
        parts += [f"### {title}\n", table(own)]
    parts += ["## Sweeps\n", SWEEPS]
    return "\n".join([*parts, table(dict(leaves(SweepConfig)))])


if __name__ == "__main__":
    if sys.argv[1:] == ["-"]:
        sys.stdout.buffer.write(page().encode())
    else:
        (Path(__file__).parent / "reference/configuration.md").write_text(page(), "utf-8")
