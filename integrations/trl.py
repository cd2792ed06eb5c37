"""Support for TRL's trainers, which replace a causal language model's `forward` to run their own chunked head.

With `fused_lm_head=True`, that `forward` calls the backbone and reads the head's weight, so it bypasses every site in
the model's own `forward` and in the head. This module doesn't import TRL.
"""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn
from transformers.utils import ModelOutput

from ..fx import Report, TransformError
from ..fx.adapters import TrainerForward

FUSED_HEAD_KEYWORD = "fused_lm_head"


class FusedHeadForward(TrainerForward):
    """The `forward` of a transformed model that TRL has patched.

    Args:
        module: The model, without TRL's patch.
        fused_forward: TRL's `forward`.
        is_supervised: Whether the trainer is an `SFTTrainer`, whose outputs can be computed from the logits.

    Attributes:
        needs_logits: Whether to call the model's own `forward` instead of TRL's head.
    """

    def __init__(self, module: nn.Module, fused_forward: Callable[..., Any], is_supervised: bool) -> None:
        self.__wrapped__, self.fused_forward, self.is_supervised = module.forward, fused_forward, is_supervised
        self.needs_logits = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs TRL's head or the model's own."""
        if not kwargs.pop(FUSED_HEAD_KEYWORD, False):
            return self.__wrapped__(*args, **kwargs)
        if not self.needs_logits:
            return self.fused_forward(*args, **kwargs, fused_lm_head=True)
        if not self.is_supervised:
            raise TransformError(
                "this TRL trainer runs its own output head, so only SFTTrainer supports `distill` and transforms "
                "outside the backbone; exclude the head"
            )
        labels, targets = kwargs.pop("labels", None), kwargs.pop("shift_labels", None)
        if targets is None:
            targets = nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
        return _add_token_statistics(self.__wrapped__(*args, **kwargs), targets)


def _add_token_statistics(outputs: Any, targets: torch.Tensor) -> ModelOutput:
    """Returns the logits, and the per-token values that `SFTTrainer` reads, which are 0 at unlabelled positions."""
    mask = targets != -100
    log_probs, labels = outputs.logits[mask].float().log_softmax(-1), targets[mask]
    with torch.no_grad():
        values = {"entropy": torch.special.entr(log_probs.exp()).sum(-1), "is_top1": log_probs.argmax(-1) == labels}
    values["log_probs"] = log_probs.gather(-1, labels[:, None])[:, 0]
    values = {name: value.new_zeros(mask.shape).masked_scatter(mask, value) for name, value in values.items()}
    return ModelOutput(logits=outputs.logits, label_mask=mask, aux_loss=outputs.get("aux_loss"), **values)


def find_patched_module(model: nn.Module) -> tuple[str, nn.Module] | None:
    """Returns the path and the module whose `forward` TRL has replaced. Under PEFT it isn't `model` itself."""
    for path, module in model.named_modules():
        forward: Any = vars(module).get("forward")
        is_function = isinstance(forward, MethodType) and inspect.isfunction(forward.__func__)
        if is_function and FUSED_HEAD_KEYWORD in (forward.__func__.__kwdefaults__ or {}):
            return path, module
    return None


def find_bypassed_transforms(report: Report, path: str, module: Any) -> set[str]:
    """Returns the transforms with a changed site in `module`, which is at `path`, that TRL's head would bypass."""
    backbone_path = f"{path}.{module.base_model_prefix}".lstrip(".")
    prefixes = f"{backbone_path}.", f"{backbone_path}:"
    return {site.transform for site in report.sites if site.changed and not site.name.startswith(prefixes)}
