"""A cast as one GPU kernel, which torch.compile generates from the code that runs eagerly elsewhere.

An eager cast is about twenty launches and ten passes over memory. Tensors are reshaped to three axes, so that few
kernels serve all shapes, and a kernel is compiled only after repeated calls. Both paths give the same values.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..utils import Kernel, can_use_compiled_kernel, get_memory_order
from .formats import Format
from .packing import PackedSavedTensor
from .scaling import Scales, map_scales

CALLS_BEFORE_COMPILING = 16
MAX_STATIC_SPAN = 2**14  # up to this length, each span gets its own kernel, which can hold a row in registers

CastFunction = Callable[[Tensor, Format, tuple[int, ...], Scales, Tensor, PackedSavedTensor | None], None]

_kernels: dict[Any, Kernel] = {}


def get_kernel_shape(
    tensor: Tensor, out: Tensor, fmt: Format, axes: tuple[int, ...], scales: Scales
) -> tuple[int, ...] | None:
    """Returns the tensor's memory layout as (outer, span, inner), with one scale per span, or None if unsupported."""
    if not can_use_compiled_kernel(tensor) or fmt.rounding != "nearest" or fmt.element is None:
        return None
    if not tensor.numel() or any(qparam is not None and qparam.numel() > 1 for qparam in scales):
        return None
    order = get_memory_order(tensor)
    is_contiguous = tensor.is_contiguous() and out.is_contiguous()
    if not (is_contiguous or (tensor.permute(order).is_contiguous() and out.permute(order).is_contiguous())):
        return None
    if fmt.granularity == "tensor":
        return 1, tensor.numel(), 1
    indices = sorted(map(order.index, axes[:1] if fmt.block_size else axes))
    if fmt.granularity == "column" or indices[-1] - indices[0] >= len(indices):
        return None
    sizes = [tensor.shape[axis] for axis in order]
    length, inner = math.prod(sizes[indices[0] : indices[-1] + 1]), math.prod(sizes[indices[-1] + 1 :])
    span = min(length, fmt.block_size or length)
    return None if length % span else (tensor.numel() // (span * inner), span, inner)


def run_cast_kernel(
    function: CastFunction, tensor: Tensor, fmt: Format, scales: Scales, out: Tensor, packed: PackedSavedTensor | None
) -> None:
    """Calls `function`, or the kernel compiled from it, on tensors in the shape that `get_kernel_shape` returned."""
    outer, span, inner = tensor.shape
    static_span = span if span <= MAX_STATIC_SPAN and fmt.granularity != "tensor" else None
    packing_mode = packed and packed.source_is_parameter
    key = fmt, fmt.exact_zeros, tensor.dtype, tensor.device, outer == 1, static_span, inner == 1, packing_mode
    dynamic_axes = (0, 2) if static_span else (0, 1, 2)
    kernel = _kernels.get(key) or _kernels.setdefault(key, _CastKernel(function, fmt, dynamic_axes))
    kernel(out, tensor, map_scales(lambda qparam: qparam.view(1, 1, 1), scales), packed)


class _CastKernel(Kernel):
    def __init__(self, function: CastFunction, fmt: Format, dynamic_axes: tuple[int, ...]) -> None:
        def cast(out: Tensor, tensor: Tensor, scales: Scales, packed: Any) -> None:
            if packed is not None:
                packed.chunks = []  # a rejected kernel may have added one
            function(tensor, fmt, (1,), scales, out, packed)

        super().__init__(cast, dynamic_axes, CALLS_BEFORE_COMPILING)

    def verify_result(self, out: Tensor, *args: Any) -> None:
        self.write(expected := torch.empty_like(out), *args[:-1], None)
        if not torch.allclose(out, expected, rtol=0, atol=0, equal_nan=True):
            max_abs_error = float((out - expected).abs().max())
            raise ArithmeticError(f"the compiled kernel differs from eager mode: {max_abs_error=}")
