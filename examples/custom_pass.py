"""A custom pass, which clips the outputs of activations.

Function: clip_activations(model, limit=4)
Trainer:  Trainer(..., algorithms=[ClipActivations(limit=4, start="100ba")])
Recipe:   algorithms: {clip: {_target_: "custom_pass.py:ClipActivations", limit: 4, start: 100ba}}
"""

from dataclasses import dataclass

import torch
from torch import nn

from composer_fx import fx
from composer_fx.algorithms import TransformAlgorithm


@dataclass(frozen=True)
class ClipConfig(fx.PassConfig):
    limit: float = 6.0
    start: float | str = fx.time_field(0)


class ClipPass(fx.GraphPass[ClipConfig], fx.TrainingHooks):
    name = "clip_activations"
    run_before = ("aware_substitution",)
    enabled = True

    def is_active(self, training: bool) -> bool:
        return self.enabled

    def run(self, context: fx.PassContext) -> None:
        for node in context.select_nodes(self):
            module = context.get_leaf_module(node)
            if isinstance(module, nn.ReLU | nn.GELU | nn.SiLU) or node.target is nn.functional.silu:
                context.insert_after(node, torch.clamp, -self.config.limit, self.config.limit)
                site_name = context.create_site_name(context.get_node_path(node), "clip")
                context.record_applied(self, site_name, f"clipped to {self.config.limit}")

    def on_step_start(self, loop: fx.TrainingLoop) -> dict:
        self.enabled = loop.progress.has_reached(self.config.start)
        return {"enabled": int(self.enabled)}

    def state_dict(self) -> dict:
        return {"enabled": self.enabled}

    def load_state_dict(self, state: dict) -> None:
        self.enabled = state["enabled"]


class ClipActivations(ClipConfig, TransformAlgorithm):
    pass_class = ClipPass


def clip_activations(model: nn.Module, **options: object) -> nn.Module:
    return fx.apply_pass(model, ClipPass(**options))
