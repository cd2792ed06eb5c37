"""The peers as Composer Algorithms, so that a recipe can name them."""

from typing import Any

import torch
from composer import Algorithm, Event, Logger, State
from timm.layers import DropPath

from composer_fx.cli.training import unwrap_module

from ..quantization import apply_torchao


class TimmDropPath(Algorithm):
    """Masks the output of each attention and MLP, at a rate that is constant or rises with depth."""

    def __init__(self, drop_rate: float, linear: bool) -> None:
        self.drop_rate, self.linear = drop_rate, linear

    def match(self, event: Event, state: State) -> bool:
        return event == Event.INIT

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        ends = ("attn.proj", "self_attn.o_proj", "mlp")
        branches = [module for path, module in state.model.named_modules() if path.endswith(ends)]
        for depth, branch in enumerate(branches, 1):
            branch.drop_path = DropPath(self.drop_rate * (depth / len(branches) if self.linear else 1))
            branch.register_forward_hook(_drop_path)


def _drop_path(branch: Any, _inputs: Any, output: Any) -> Any:
    return branch.drop_path(output)


class TorchaoQat(Algorithm):
    """Swaps the layers once this share of the run is over. The new layers hold the same parameters."""

    def __init__(self, formats: str, start: float = 0) -> None:
        self.formats, self.start, self.swapped = formats, start, False

    def match(self, event: Event, state: State) -> bool:
        return (
            event == Event.BEFORE_DATALOADER and not self.swapped and float(state.get_elapsed_duration()) >= self.start
        )

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        parameters = set(state.model.parameters())
        apply_torchao(unwrap_module(state.model), self.formats, torch.empty(0))
        assert set(state.model.parameters()) == parameters
        self.swapped = True
