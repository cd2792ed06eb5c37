"""Scaled `index_select` and `index_add`.

On a GPU, the eager ops take several passes over memory, which cost up to a fifth of a transformer's residual branch, so
a large tensor gets one compiled kernel. Its rounding differs from eager mode, so it is used from the first call on.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...utils import Kernel, can_use_compiled_kernel, get_memory_order

MIN_KERNEL_NUMEL = 2**23  # below this, the call overhead of a compiled kernel exceeds its gain
_VECTOR_WIDTH = 16  # an innermost axis of static length lets the kernel use vectorized loads


def has_kernel(tensor: Tensor, axis: int) -> bool:
    """Returns whether a compiled kernel handles indexing `tensor` along `axis`."""
    if not can_use_compiled_kernel(tensor) or tensor.numel() < MIN_KERNEL_NUMEL or tensor.stride(axis) % _VECTOR_WIDTH:
        return False
    return is_dense(tensor) and tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)


def is_dense(tensor: Tensor) -> bool:
    """Returns whether some permutation of the axes makes `tensor` contiguous."""
    return tensor.is_contiguous() or tensor.permute(get_memory_order(tensor)).is_contiguous()


def select_preserving_format(tensor: Tensor, axis: int, index: Tensor) -> Tensor:
    """Returns `tensor.index_select(axis, index)` in the memory format of `tensor`, such as channels-last."""
    if tensor.is_contiguous() or torch.compiler.is_compiling():
        return tensor.index_select(axis, index)
    strides = tensor.stride()
    if strides[axis] == 0 and not tensor.requires_grad:  # an expanded mask needs no copy
        return tensor.narrow(axis, 0, 1).expand([index.shape[0] if dim == axis else -1 for dim in range(tensor.ndim)])
    if 0 in strides:
        return tensor.index_select(axis, index)
    order = get_memory_order(tensor)
    inverse_order = [order.index(dim) for dim in range(tensor.ndim)]
    return tensor.permute(order).index_select(inverse_order[axis], index).permute(inverse_order)


def select_scaled(tensor: Tensor, axis: int, index: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """Returns `scale * tensor.index_select(axis, index)` as a new tensor of `dtype`."""
    if torch.is_grad_enabled() or not has_kernel(tensor, axis):
        select = torch.index_select if 0 in tensor.stride() else select_preserving_format
        selected = select(tensor, axis, index)
        return (selected if scale == 1 else selected.mul_(scale)).to(dtype)
    shape = [len(index) if dim == axis else size for dim, size in enumerate(tensor.shape)]
    out = torch.empty_permuted(shape, get_memory_order(tensor), dtype=dtype, device=tensor.device)
    _launch_kernel(_select_slices, out, [tensor], axis, index, scale)
    return out


def add_scaled(tensor: Tensor, axis: int, index: Tensor, source: Tensor, scale: float) -> Tensor:
    """Returns `tensor.index_add(axis, index, source, alpha=scale)` in the memory format of `tensor`."""
    if torch.is_grad_enabled() or not has_kernel(tensor, axis):
        out, source = tensor.clone(), source.to(tensor.dtype)
        if out.is_contiguous() and source.is_contiguous():
            return out.index_add_(axis, index, source, alpha=scale)
        order = get_memory_order(out)  # on a CPU, `index_add_` is up to ten times slower on other strides
        out.permute(order).index_add_(order.index(axis), index, source.permute(order).contiguous(), alpha=scale)
        return out
    out = torch.empty_like(tensor)
    _launch_kernel(_add_slices, out, [tensor, source], axis, index, scale)
    return out


def _select_slices(out: Tensor, tensor: Tensor, index: Tensor, scale: Tensor) -> None:
    out.copy_(tensor.index_select(1, index) * scale)


def _add_slices(out: Tensor, tensor: Tensor, source: Tensor, index: Tensor, scale: Tensor) -> None:
    """Gathers by the inverse of `index`, because a scatter would need a second pass and atomic adds."""
    inverse = index.new_full((tensor.shape[1],), -1).scatter(0, index, torch.arange(len(index), device=index.device))
    summed = tensor + source.index_select(1, inverse.clamp(min=0)) * scale
    out.copy_(torch.where(inverse.view(-1, 1, 1) < 0, tensor, summed))


def _launch_kernel(
    function: Callable[..., None], out: Tensor, tensors: list[Tensor], axis: int, index: Tensor, scale: float
) -> None:
    """Calls the compiled `function` on 4-D views whose axis 1 is `axis`, in the memory order of `tensors[0]`."""
    order = get_memory_order(tensors[0])
    outer_size = math.prod(out.shape[dim] for dim in order[: order.index(axis)])
    views = [
        tensor.permute(order).contiguous().view(outer_size, tensor.shape[axis], -1, _VECTOR_WIDTH).detach()
        for tensor in (out, *tensors)
    ]
    key = function, out.device, outer_size == 1, len(index) == 1, *[view.dtype for view in views]
    kernel = _kernels.get(key) or _kernels.setdefault(key, _IndexKernel(function, dynamic_dims=(0, 1, 2)))
    # A Python float would be compiled in as a constant, and a schedule changes `scale` at every step.
    kernel(*views, index.detach(), torch.full((1,), scale, dtype=torch.float32, device=out.device))


class _IndexKernel(Kernel):
    def verify_result(self, out: Tensor, *args: Any) -> None:
        self.write(expected := torch.empty_like(out), *args)
        mean_abs = expected.nan_to_num(0, 0, 0).abs_().mean(dtype=torch.float32).item()
        if not torch.allclose(out, expected, rtol=0.01, atol=0.01 * mean_abs, equal_nan=True):  # above bf16 rounding
            raise ArithmeticError(
                f"compiled kernel differs from eager mode: max_abs_error={(out - expected).abs().max():.3g}"
            )


_kernels: dict[Any, Kernel] = {}
