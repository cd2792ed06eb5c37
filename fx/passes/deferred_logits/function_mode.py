"""Deferral of a head's logits in code that has no graph."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._torch_compat import get_function_mode_stack
from ...tracing import SANDBOX
from .head import HeadOptions
from .tensor import defer_linear

_MATMUL_NAMES = ("matmul", "__matmul__")
MIN_TRACED_LOGIT_COUNT = 2**20


def _match_linear(func: Any, args: Any, kwargs: Any) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """Returns the input, the weight and the bias of a call of `F.linear`, or of a matmul with a view of a matrix."""
    if func is F.linear:
        arguments = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        return arguments["input"], arguments["weight"], arguments.get("bias")
    is_matmul = getattr(func, "__name__", "") in _MATMUL_NAMES and len(args) == 2 and not kwargs
    if is_matmul and type(args[1]) is Tensor and args[1]._base is not None and args[1].ndim == 2:
        return args[0], args[1].T, None
    return None


class DeferHeadMode(TorchFunctionMode):
    """Makes `F.linear(x, weight)` and `x @ weight.T` return deferred logits, for each tensor in `weights`.

    Attributes:
        has_matched: Whether such a call has occurred. In a sandbox, it is only recorded here.
    """

    def __init__(self, weights: Iterable[Tensor], options: HeadOptions) -> None:
        super().__init__()
        self.weights, self.options, self.has_matched = {id(weight): weight for weight in weights}, options, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = None if torch.compiler.is_compiling() else _match_linear(func, args, kwargs)
        if operands and (id(operands[1]) in self.weights or id(operands[1]._base) in self.weights):
            self.has_matched = True
            if SANDBOX.is_active():
                return func(*args, **kwargs)
            if not get_function_mode_stack():
                return defer_linear(*operands, self.options)
            self.options.status.fallback_reason = "another function mode, such as quantization's, must see the op"
        return func(*args, **kwargs)


class DeferTracedLogitsMode(TorchFunctionMode):
    """Defers large results with one of `class_counts` columns, so that tracing needs no more memory than training."""

    def __init__(self, class_counts: Collection[int], chunk_size: int | None) -> None:
        super().__init__()
        self.class_counts, self.options = class_counts, HeadOptions("a traced head", chunk_size, copies_weight=True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operands := _match_linear(func, args, kwargs):
            hidden, weight, _ = operands
            is_head = weight.ndim == 2 and len(weight) in self.class_counts and not hidden.is_nested
            if is_head and hidden.shape[:-1].numel() * len(weight) >= MIN_TRACED_LOGIT_COUNT:
                return defer_linear(*operands, self.options)
        return func(*args, **kwargs)
