"""Fake quantization: rounding a tensor to the values that a format represents, in the tensor's own dtype."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..utils import is_eager
from .blocks import Axis, get_reduction_dims, normalize_axes, split_blocks, unsqueeze_scales
from .eager_ops import EagerOps
from .formats import Format, Role
from .kernels import get_kernel_shape, run_cast_kernel
from .packing import PackedSavedTensor
from .parsing import FormatSpec, parse_format
from .qparams import choose_tensor_scale, dequantize_into, quantize_blocks
from .rotation import remove_rotation, rotate_blocks
from .scaling import Scales, map_scales
from .scratch import get_chunk_size
from .sparsity import prune_tensor
from .straight_through import StraightThroughEstimator


def prepare_tensor(tensor: Tensor, fmt: Format, axes: tuple[int, ...], scales: Scales | None) -> tuple[Tensor, Scales]:
    """Runs the steps that need the whole tensor: pruning, and choosing a tensor scale."""
    if not tensor.is_floating_point():
        raise TypeError(f"only floating-point tensors can be quantized, not {tensor.dtype}")
    if scales is None and fmt.is_static:
        raise ValueError(f"{fmt} has static scales: use a Quantizer, which calibrates them, or pass `scales`")
    scales = scales or Scales()
    if fmt.sparsity is not None and tensor.numel():
        tensor = prune_tensor(tensor, fmt.sparsity, axes[0])
    if fmt.tensor_scale and scales.tensor_scale is None and tensor.numel():
        scales = choose_tensor_scale(EagerOps(fmt), tensor, tensor.ndim, fmt, axes[0])
    return tensor, scales


def quantize_prepared(
    tensor: Tensor, fmt: Format, axes: tuple[int, ...], scales: Scales, buffer: Tensor | None = None
) -> tuple[Tensor, Scales]:
    """Applies `quantize_blocks` to the result of `prepare_tensor`. The elements may be stored in `buffer`."""
    blocks, ops = split_blocks(tensor, axes[0], fmt.block_size).float(), EagerOps(fmt, tensor.dtype, buffer)
    return quantize_blocks(ops, blocks, tensor.ndim, fmt, axes, unsqueeze_scales(scales, fmt, axes[0]))


def _cast_chunk(
    tensor: Tensor, fmt: Format, axes: tuple[int, ...], scales: Scales, out: Tensor, packed: PackedSavedTensor | None
) -> None:
    def get_elements(buffer: Any) -> Any:  # Dynamo evaluates a nested function's annotations, and fails on unions
        quantized = quantize_prepared(tensor, fmt, axes, scales, buffer)
        if packed is not None:
            packed.add_chunk(tensor, *quantized)
        return quantized

    dequantize_into(out, get_elements, fmt, axes[0])


def _get_chunk_length(tensor: Tensor, fmt: Format, axes: tuple[int, ...], scales: Scales) -> int | None:
    """Returns how many indices of the first axis to cast at a time, or None for the whole tensor."""
    if not (tensor.is_cpu and is_eager(tensor)) or tensor.numel() <= get_chunk_size():
        return None
    if fmt.block_size is not None and axes[0] == 0:
        return None
    if fmt.is_scaled and scales.scale is None and 0 in get_reduction_dims(fmt, axes, tensor.ndim):
        return None
    return max(1, get_chunk_size() * tensor.shape[0] // tensor.numel())


def _slice_scales(scales: Scales, rows: slice, ndim: int) -> Scales:
    return map_scales(lambda qparam: qparam[rows] if qparam.ndim == ndim and len(qparam) > 1 else qparam, scales)


def cast(
    tensor: Tensor,
    fmt: Format,
    axis: Axis = -1,
    *,
    out: Tensor | None = None,
    scales: Scales | None = None,
    packed: PackedSavedTensor | None = None,
) -> Tensor:
    """Computes `quantize` without autograd.

    Args:
        tensor: A floating-point tensor.
        fmt: The format.
        axis: As in `quantize`.
        out: Receives the result. It has the tensor's shape and any strides, and shares no memory with the tensor.
        scales: Replaces the qparams that would be chosen from the tensor.
        packed: Also receives the result, in at most one byte per element.

    Returns:
        `out`, or else a new tensor.
    """
    if out is None:
        out = torch.empty_like(tensor)
    elif out.shape != tensor.shape:
        raise ValueError(f"`out` has shape {tuple(out.shape)}, but the tensor has {tuple(tensor.shape)}")
    source, target = (tensor.detach(), out) if tensor.ndim else (tensor.detach()[None], out[None])
    axes = normalize_axes(axis, source.ndim)
    if fmt.hadamard and source.is_floating_point():
        rounded = cast(rotate_blocks(source, fmt, axes[0]), remove_rotation(fmt), axes, scales=scales)
        target.copy_(rotate_blocks(rounded, fmt, axes[0]))
        return out
    source, scales = prepare_tensor(source, fmt, axes, scales)
    if shape := get_kernel_shape(source, target, fmt, axes, scales):
        strides, axes = (shape[1] * shape[2], shape[2], 1), (1,)
        source, target = source.as_strided(shape, strides).detach(), target.as_strided(shape, strides).detach()
    if packed is not None:
        packed.record_layout(source, target, fmt, axes[0], out)
    if shape:
        run_cast_kernel(_cast_chunk, source, fmt, scales, target, packed)
    elif fmt.element is None or source.numel() == 0:
        target.copy_(source)
    elif length := _get_chunk_length(source, fmt, axes, scales):
        for start in range(0, len(source), length):
            rows = slice(start, start + length)
            _cast_chunk(source[rows], fmt, axes, _slice_scales(scales, rows, source.ndim), target[rows], packed)
    else:
        _cast_chunk(source, fmt, axes, scales, target, packed)
    return out


_compile_time_formats = SimpleNamespace()


def _parse_at_compile_time(spec: FormatSpec, role: Role) -> str:
    """Stores the format in `_compile_time_formats`, and returns its attribute name.

    Dynamo cannot trace the parser, and accepts only plain values from a function that it does not trace.
    """
    name = f"format_{repr((spec, role)).encode().hex()}"
    setattr(_compile_time_formats, name, parse_format(spec, role))
    return name


# This is all that torch.compiler.assume_constant_result does, but calling it would import Dynamo.
_parse_at_compile_time._dynamo_marked_constant = True  # pyright: ignore[reportFunctionMemberAccess]


def quantize(
    tensor: Tensor, fmt: FormatSpec, axis: Axis = -1, *, role: Role = "weight", scales: Scales | None = None
) -> Tensor:
    """Rounds a tensor to the values that a format represents, with a straight-through gradient.

    Args:
        tensor: A floating-point tensor.
        fmt: A name, a mapping with options, or a parsed Format.
        axis: The axis or axes that the consuming op reduces over. One scale per token, sample or output channel spans
            them all. Blocks run along the first only, so a convolution's are input channels at one position.
        role: Selects the defaults of a bare name, as in `parse_format`.
        scales: Replaces the qparams that would be chosen from the tensor.

    Returns:
        A tensor with the dtype and shape of `tensor`.

    Raises:
        ValueError: If `fmt` or `axis` is invalid, or `fmt` is static and `scales` is None.
    """
    if isinstance(fmt, Format):
        parsed = fmt
    elif torch.compiler.is_compiling():
        parsed = getattr(_compile_time_formats, _parse_at_compile_time(fmt, role))
    else:
        parsed = parse_format(fmt, role)
    if parsed.is_identity:
        return tensor
    if tensor.requires_grad and torch.is_grad_enabled():
        return StraightThroughEstimator.apply(lambda values: cast(values, parsed, axis, scales=scales), tensor)  # pyright: ignore[reportReturnType]
    return cast(tensor, parsed, axis, scales=scales)
