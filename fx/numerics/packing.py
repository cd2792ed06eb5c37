"""The result of a cast in at most one byte per element, from which the backward pass restores it exactly."""

from functools import partial

import torch
from torch import Tensor

from .blocks import split_blocks
from .dtypes import FLOATS, Element, Float
from .eager_ops import EagerOps
from .formats import Format
from .qparams import dequantize_into
from .scaling import Scales
from .scratch import get_scratch_buffer

_E4M3 = Float(4, 3, 7, "none")
_E5M2 = FLOATS["fp8_e5m2"]


def _fits_int8(element: Element) -> bool:
    return element.largest <= 127 * element.step


def _fits_float(element: Element, storage: Float) -> bool:
    if not isinstance(element, Float) or element.mantissa_bits > storage.mantissa_bits:
        return False
    return element.largest <= storage.largest and element.step >= storage.step


def is_packable(fmt: Format) -> bool:
    """Whether `PackedSavedTensor` supports `fmt`. Codes cannot represent NaN, so a dynamic scale must propagate it."""
    element = fmt.element
    if element is None or not fmt.scaling_rule.is_packable or (fmt.is_static and not fmt.tensor_scale):
        return False
    return not fmt.hadamard and (_fits_int8(element) or _fits_float(element, _E4M3) or _fits_float(element, _E5M2))


def _pack_elements(elements: Tensor, element: Element, zero_point: Tensor | None) -> Tensor:
    scratch = get_scratch_buffer(elements)
    buffer = None if scratch is None else scratch.view(torch.float32)
    if zero_point is not None:
        return torch.add(elements, zero_point, out=buffer).to(torch.int8)
    if _fits_int8(element):
        return (elements if element.step == 1 else torch.mul(elements, 1 / element.step, out=buffer)).to(torch.int8)
    # float16 converts several times faster than the float8 types. E5M2 is its upper byte, and E4M3 / 256 fills the
    # byte below its highest exponent bit, which stays zero.
    if _fits_float(element, _E4M3):
        bits = torch.mul(elements, 2.0**-8, out=buffer).half().view(torch.int16)
        bits += bits & 0x3FFF
    else:
        bits = elements.half().view(torch.int16)
    return bits.bitwise_right_shift_(8).to(torch.int8)


def _unpack_codes(codes: Tensor, scales: Scales, element: Element, buffer: Tensor | None) -> tuple[Tensor, Scales]:
    if _fits_int8(element):
        values, factor = codes, element.step
    elif _fits_float(element, _E4M3):
        values, factor = codes.to(torch.int16).mul_(128).bitwise_and_(~0x4000).view(torch.float16), 2.0**8
    else:
        values, factor = codes.to(torch.int16).mul_(256).view(torch.float16), 1
    elements = values.float() if buffer is None else buffer.copy_(values)
    if scales.zero_point is not None:
        elements.sub_(scales.zero_point)
    assert scales.scale is not None
    if factor > 2.0**element.max_exponent:  # the scale, which is cheaper to multiply, could overflow
        return elements.mul_(factor), scales
    return elements, scales if factor == 1 else scales._replace(scale=scales.scale * factor)


class PackedSavedTensor:
    """Receives the result of `cast`, for a format that `is_packable`. A zero may be restored with the other sign.

    Args:
        source_is_parameter: Whether the cast's input stays allocated until the backward pass. An 8-bit float then
            saves only its scales: quantizing again is as fast as packing and unpacking, and takes no memory.

    Attributes:
        chunks: For each chunk of the cast, its codes (or its input) and its qparams.
        reader_count: The number of pending `restore` calls, which share one restored tensor.
    """

    def __init__(self, source_is_parameter: bool = False) -> None:
        self.source_is_parameter = source_is_parameter
        self.chunks: list[tuple[Tensor, Scales]] = []
        self.reader_count = 0
        self._restored: Tensor | None = None

    def record_layout(self, source: Tensor, target: Tensor, fmt: Format, axis: int, result: Tensor) -> None:
        """Records the layout of `result`, and of `target`, which is its memory in the shape that the cast uses."""
        assert fmt.element is not None
        self._target_layout = target.shape, target.stride(), target.dtype, target.device
        self._result_layout = result.shape, result.stride()
        self._fmt, self._element, self._axis = fmt, fmt.element, axis
        is_deterministic = fmt.rounding == "nearest" and fmt.sparsity is None and not source.is_inference()
        self.source_is_parameter &= is_deterministic and not _fits_int8(fmt.element)
        self._source_version = source._version if self.source_is_parameter else None

    def add_chunk(self, source: Tensor, elements: Tensor, scales: Scales) -> None:
        """Saves the next chunk of the cast."""
        saved = source if self.source_is_parameter else _pack_elements(elements, self._element, scales.zero_point)
        self.chunks.append((saved, scales))

    def _restore_elements(self, saved: Tensor, scales: Scales, buffer: Tensor | None) -> tuple[Tensor, Scales]:
        if not self.source_is_parameter:
            return _unpack_codes(saved, scales, self._element, buffer)
        if saved._version != self._source_version:
            raise RuntimeError("a weight needed for a gradient has been modified by an inplace operation")
        ops, blocks = EagerOps(self._fmt, saved.dtype, buffer), split_blocks(saved, self._axis, self._fmt.block_size)
        return self._fmt.scaling_rule.quantize(ops, blocks.float(), scales, self._element), scales

    def restore(self) -> Tensor:
        """Returns the result of the cast, with its strides."""
        out = self._restored
        if out is None:
            shape, strides, dtype, device = self._target_layout
            out = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            targets = [out] if len(self.chunks) == 1 else out.split([len(saved) for saved, _ in self.chunks])
            for target, (saved, scales) in zip(targets, self.chunks, strict=True):
                dequantize_into(target, partial(self._restore_elements, saved, scales), self._fmt, self._axis)
        self.reader_count -= 1
        self._restored = out if self.reader_count > 0 else None
        return out.as_strided(*self._result_layout)
