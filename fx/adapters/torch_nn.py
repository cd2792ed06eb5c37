"""Code paths of torch.nn that hide operations from the tracer."""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode


@cache
def get_traceable_attention() -> Callable[..., Any]:
    """Returns `multi_head_attention_forward` without the `__torch_function__` dispatch that hides its projections."""
    function: Any = F.multi_head_attention_forward
    namespace = {**function.__globals__, "has_torch_function": lambda _: False}
    return FunctionType(function.__code__, namespace, function.__name__, function.__defaults__)


def has_fast_path(module: nn.Module) -> bool:
    """Returns whether torch may evaluate `module` as one fused kernel that bypasses its children."""
    return isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer)


class DisableFastPathMode(TorchFunctionMode):
    """Disables the fused kernels in this thread: torch avoids them while any function mode is active."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))
