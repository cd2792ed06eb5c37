"""The module that runs parallel linears as one matmul."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._torch_compat import are_functorch_transforms_active
from ..ops import ModuleReplacement
from .storage import get_fused_weight

# Above this output size, one matmul is slower than several. On a CPU the output exceeds a core's cache. On a GPU the
# launch overhead is negligible, and the following ops are slower on strided views.
MAX_FUSED_CPU_ELEMENTS, MAX_FUSED_GPU_ELEMENTS = 2**18, 2**24
MAX_FUSED_CPU_WEIGHTS = 2**19  # above this weight size too, for any number of rows


class FusedLinear(ModuleReplacement):
    """Applies several weights to one input in one matmul. It holds no parameters.

    Args:
        copied: For each output, whether it is a dense copy instead of a strided view.
        decisions: A set to which each eager call adds whether it ran one matmul.
    """

    replaced_class = nn.Linear
    decisions: set[bool] | None = None

    def __init__(self, copied: Sequence[bool], decisions: set[bool] | None = None) -> None:
        super().__init__()
        self.copied, self.decisions = tuple(copied), decisions

    def forward(self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> Sequence[Tensor]:
        """Returns one output per weight. `biases` is empty, or has one bias per weight."""
        if _is_being_traced(x, weights) or x.is_complex():
            return _run_matmul(x, torch.cat(list(weights)), biases, weights, self.copied)
        device = x.device.type
        if torch.is_autocast_enabled(device) and x.dtype != torch.float64:
            x = x.to(torch.get_autocast_dtype(device))  # autocast would convert it once per linear
        out_features = sum([weight.shape[0] for weight in weights])
        is_fused = is_fusion_profitable(x.shape[:-1].numel(), x.shape[-1], out_features, x.is_cpu)
        if self.decisions is not None:
            self.decisions.add(is_fused)
        if not is_fused:
            return [F.linear(x, weight, bias) for weight, bias in zip_longest(weights, biases)]
        if not torch.is_grad_enabled():
            return _run_matmul(x, get_fused_weight(weights), biases, weights, self.copied)
        return _FusedLinearFunction.apply(x, self.copied, *weights, *biases)  # pyright: ignore[reportReturnType]


def is_fusion_profitable(row_count: int, in_features: int, out_features: int, is_cpu: bool) -> bool:
    """Returns whether one matmul of this size is within the size limits."""
    if is_cpu:
        return (
            row_count * out_features <= MAX_FUSED_CPU_ELEMENTS and in_features * out_features <= MAX_FUSED_CPU_WEIGHTS
        )
    return row_count * out_features <= MAX_FUSED_GPU_ELEMENTS


def _is_being_traced(x: Tensor, weights: Sequence[Tensor]) -> bool:
    """Compilers, exporters and tensor subclasses need ordinary operations, on tensors without real memory."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or are_functorch_transforms_active():
        return True
    return type(x) is not Tensor or x.is_meta or any(type(item) not in (nn.Parameter, Tensor) for item in weights)


def _run_matmul(
    x: Tensor, fused_weight: Tensor, biases: Sequence[Tensor], weights: Sequence[Tensor], copied: Sequence[bool]
) -> tuple[Tensor, ...]:
    result = F.linear(x, fused_weight, torch.cat(list(biases)) if biases else None)
    chunks = result.split_with_sizes([weight.shape[0] for weight in weights], -1)
    dense = torch.contiguous_format
    return tuple(
        [chunks[index].clone(memory_format=dense) if copy else chunks[index] for index, copy in enumerate(copied)]
    )


def should_fuse_backward(x: Tensor) -> bool:
    """Returns whether to concatenate the gradients: that costs a copy, and saves launches on an accelerator."""
    return not x.is_cpu


class _FusedLinearFunction(torch.autograd.Function):
    """Unlike `cat` and `split`, it copies no weight, and a linear whose result goes unused gets no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, copied: Sequence[bool], *parameters: Tensor) -> tuple[Tensor, ...]:
        weights, biases = parameters[: len(copied)], parameters[len(copied) :]
        fused_weight = get_fused_weight(weights)
        was_cast = fused_weight.dtype != x.dtype and torch.is_autocast_enabled(x.device.type)
        fused_weight = fused_weight.to(x.dtype) if was_cast else fused_weight
        ctx.set_materialize_grads(False)
        saves_input = any(ctx.needs_input_grad[2 : 2 + len(copied)])
        ctx.save_for_backward(
            x if saves_input else None, fused_weight if was_cast or should_fuse_backward(x) else None, *weights
        )
        ctx.input_shape = x.shape
        results = _run_matmul(x, fused_weight, biases, weights, copied)
        needs_grad, count = ctx.needs_input_grad, len(copied)
        ctx.mark_non_differentiable(
            *(
                output
                for index, output in enumerate(results)
                if not (needs_grad[0] or any(needs_grad[2 + index :: count]))
            )
        )
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        x, fused_weight, *weights = ctx.saved_tensors
        needs_input, _, *needs_grad = ctx.needs_input_grad
        widths, count = [weight.shape[0] for weight in weights], len(weights)
        x = None if x is None else x.reshape(-1, x.shape[-1])
        defined_grads = [grad for grad in grads if grad is not None]
        creates_graph = torch.is_grad_enabled()  # a double backward needs the weights themselves
        if (
            len(defined_grads) == count
            and x is not None
            and should_fuse_backward(x)
            and all(needs_grad)
            and not creates_graph
        ):
            grad = torch.cat(defined_grads, -1).reshape(len(x), sum(widths))
            dtype = weights[0].dtype  # autograd would convert each part in a separate kernel
            return (
                grad.mm(fused_weight).view(ctx.input_shape) if needs_input else None,
                None,
                *grad.t().mm(x).to(dtype).split_with_sizes(widths),
                *(grad.sum(0, dtype=dtype).split_with_sizes(widths) if len(needs_grad) > count else ()),
            )
        flat_grads = [
            None if grad is None else grad.reshape(-1, width) for grad, width in zip(grads, widths, strict=True)
        ]
        grad_input, results = None, [None] * len(needs_grad)
        for index, (grad, weight) in enumerate(
            zip(
                flat_grads,
                weights if fused_weight is None or creates_graph else fused_weight.split(widths),
                strict=True,
            )
        ):
            if grad is None:
                continue
            if needs_input:
                weight = weight.to(grad.dtype)
                grad_input = grad.mm(weight) if grad_input is None else grad_input.addmm_(grad, weight)
            if needs_grad[index]:
                results[index] = grad.t().mm(x)  # pyright: ignore
            if len(needs_grad) > count and needs_grad[count + index]:
                results[count + index] = grad.sum(0)  # pyright: ignore
        return None if grad_input is None else grad_input.view(ctx.input_shape), None, *results
