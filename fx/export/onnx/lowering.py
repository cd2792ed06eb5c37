"""Lowering of the custom quantization ops to ONNX nodes."""

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch

from ...numerics import (
    OpsBackend,
    PowerOfTwoScaling,
    RangeScaling,
    Scales,
    Value,
    fake_quantize_value,
    get_reduction_dims,
    get_static_scales,
    map_scales,
)
from .custom_ops import CAST, INTEGER_MATMUL, NBITS_MATMUL, SITES, WEIGHT, ActivationSite, WeightSite
from .matmul_nbits import emit_matmul_nbits
from .storage import WeightStorage, emit_constant, get_native_type, op

Type = ir.DataType


def _emit_float(value: float | None) -> Value:
    return None if value is None else op.Constant(value_float=float(value))


def _emit_ints(*values: int) -> Value:
    return op.Constant(value_ints=list(values))


class OnnxOpsBackend(OpsBackend):
    """The primitives of `OpsBackend` as ONNX nodes, so that the formulas of training build the graph."""

    abs, round, floor, maximum, where = op.Abs, op.Round, op.Floor, op.Max, op.Where
    padded: Value  # the padded input of the last `split`, which `join` reads

    def log2(self, x: Value) -> Value:
        """Emits a base-2 logarithm."""
        return op.Log(x) * _emit_float(1 / math.log(2))

    def reciprocal(self, x: Value) -> Value:
        """Emits `1 / x`."""
        return op.Div(_emit_float(1), x)

    def exp2(self, x: Value) -> Value:
        """Emits `2 ** x`."""
        return op.Pow(_emit_float(2), x)

    def clip(self, x: Value, low: float | None = None, high: float | None = None) -> Value:
        """Emits a clamp to the bounds that are not None."""
        return op.Clip(x, _emit_float(low), _emit_float(high))

    def amax(self, x: Value, dims: tuple[int, ...]) -> Value:
        """Emits a maximum over `dims`, keeping them."""
        return op.ReduceMax(x, _emit_ints(*dims))

    def amin(self, x: Value, dims: tuple[int, ...]) -> Value:
        """Emits a minimum over `dims`, keeping them."""
        return op.ReduceMin(x, _emit_ints(*dims))

    def mean(self, x: Value, dims: tuple[int, ...]) -> Value:
        """Emits a mean over `dims`, keeping them."""
        return op.ReduceMean(x, _emit_ints(*dims))

    def compute_signed_absmax(self, x: Value, dims: tuple[int, ...]) -> Value:
        """Emits the first value of largest magnitude over `dims`, keeping them."""
        for dim in reversed(dims):
            x = op.GatherElements(x, op.ArgMax(op.Abs(x), axis=dim), axis=dim)
        return x

    def split(self, x: Value, axis: int, size: int) -> Value:
        """Splits `axis` into (block count, `size`), padding the last block with zeros."""
        static_length, length = _get_static_length(x, axis), op.Shape(x, start=axis, end=axis + 1)
        if static_length is not None:
            size = max(1, min(size, static_length))
        count = (
            op.Div(op.Add(length, _emit_ints(size - 1)), _emit_ints(size))
            if static_length is None
            else _emit_ints(-(-static_length // size))
        )
        shape = op.Concat(op.Shape(x, end=axis), count, _emit_ints(size), op.Shape(x, start=axis + 1), axis=0)
        if static_length is None or static_length % size:
            pads = op.Concat(_emit_ints(0), op.Sub(op.Mul(count, _emit_ints(size)), length), axis=0)
            x = op.Pad(x, pads, None, _emit_ints(axis))
        blocks = op.Reshape(x, shape, allowzero=1)
        self.padded = x
        return blocks

    def join(self, blocks: Value, like: Value, axis: int) -> Value:
        """Reverses the last `split`, whose input was `like`."""
        joined = op.Reshape(blocks, op.Shape(self.padded), allowzero=1)
        if self.padded is like:
            return joined
        return op.Slice(joined, _emit_ints(0), op.Shape(like, start=axis, end=axis + 1), _emit_ints(axis))


def _get_static_length(x: Value, axis: int) -> int | None:
    return x.shape[axis] if x.shape is not None and isinstance(x.shape[axis], int) else None


def _emit_static_scales(site: ActivationSite, rank: int) -> Scales:
    scales = get_static_scales(site.quantizer, rank, site.axes[0])
    return map_scales(emit_constant, scales)


def _emit_qparams(blocks: Value, site: ActivationSite, axes: tuple[int, ...], rank: int) -> Scales:
    """Emits the site's static qparams if it has any, or else the nodes that compute them from `blocks`."""
    fmt, scales = site.quantizer.eval_format, _emit_static_scales(site, rank)
    if scales.scale is not None or fmt.element is None:
        return scales
    return fmt.scaling_rule.choose_qparams(OnnxOpsBackend(), blocks, get_reduction_dims(fmt, axes, rank), fmt.element)


def _emit_quantize_dequantize(x: Value, site: ActivationSite, rank: int) -> Value | None:
    """Emits QuantizeLinear and DequantizeLinear, or returns None if ONNX lacks the type or the layout."""
    fmt, axis = site.quantizer.eval_format, site.axes[0]
    dtype = get_native_type(fmt.element)
    is_per_row = fmt.granularity == "row" and site.axes == (rank - 1,)
    has_single_scale = isinstance(fmt.scaling_rule, RangeScaling | PowerOfTwoScaling)
    if dtype is None or not has_single_scale or not (is_per_row or fmt.granularity in ("tensor", "group")):
        return None
    values, layout = x, {}
    blocks = x if fmt.block_size is None else OnnxOpsBackend().split(x, axis, fmt.block_size)
    scales = _emit_qparams(blocks, site, site.axes, rank)[:2]
    if fmt.block_size is not None:
        layout = {"axis": axis, "block_size": fmt.block_size}
        scale, zero_point = (qparam and op.Squeeze(qparam, _emit_ints(axis + 1)) for qparam in scales)
    elif is_per_row:
        values, layout = op.Reshape(x, op.Concat(_emit_ints(-1), op.Shape(x, start=-1), axis=0)), {"axis": 0}
        scale, zero_point = (qparam and op.Reshape(qparam, _emit_ints(-1)) for qparam in scales)
    else:
        scale, zero_point = (qparam and op.Squeeze(qparam) for qparam in scales)
    zero_point = zero_point and op.Cast(zero_point, to=dtype)
    codes = op.QuantizeLinear(values, scale, zero_point, output_dtype=dtype, **layout)
    result = op.DequantizeLinear(codes, scale, zero_point, **layout)
    return op.Reshape(result, op.Shape(x), allowzero=1) if is_per_row else result


def _emit_integer_matmul(x: Value, site: ActivationSite, weight: WeightSite, storage: WeightStorage) -> Value:
    """Emits MatMulInteger on two uint8 operands, because uint8 times int8 saturates on x86 without VNNI."""
    fmt, encoded = site.quantizer.eval_format, weight.encoded
    codes = encoded.codes.movedim(encoded.axis, 0)
    rows = op.Reshape(x, _emit_ints(-1, codes.shape[0]))
    scales = _emit_qparams(rows, site, (1,), 2)
    scale, zero_point, _ = scales
    scaled = fmt.scaling_rule.normalize(OnnxOpsBackend(), rows, scales)
    uint8_offset = emit_constant(torch.tensor(128), Type.UINT8)
    offset = None if zero_point is None else zero_point + _emit_float(128)
    per_row = fmt.granularity == "row"

    def flatten_qparam(qparam: Value) -> Value:
        return op.Reshape(qparam, _emit_ints(-1)) if per_row else op.Squeeze(qparam)

    if offset is None:
        unsigned, input_zero_point = op.QuantizeLinear(scaled, _emit_float(1), uint8_offset), uint8_offset
    else:
        offsets = op.Cast(flatten_qparam(offset), to=Type.UINT8)
        ones = op.Expand(_emit_float(1), op.Shape(offsets)) if per_row else _emit_float(1)
        unsigned, input_zero_point = op.QuantizeLinear(scaled, ones, offsets, axis=0), None if per_row else offsets
    stored = op.Cast(storage.store_tensor(weight, "", codes, Type.INT8), to=Type.INT32)
    shifted = op.Cast(op.Add(stored, emit_constant(torch.tensor(128), Type.INT32)), to=Type.UINT8)  # folded at load
    result = op.DequantizeLinear(
        op.MatMulInteger(unsigned, shifted, input_zero_point, uint8_offset), flatten_qparam(scale), axis=0
    )
    if input_zero_point is None:  # onnxruntime takes a single zero point, so per-row ones are subtracted here
        assert offset is not None
        sums = op.Cast(op.ReduceSum(stored, _emit_ints(0)), to=Type.FLOAT)
        result = op.Gemm(offset * scale, sums, result, alpha=-1.0)
    assert encoded.scales.scale is not None
    result = result * storage.store_tensor(weight, "_scale", encoded.scales.scale.flatten(), Type.FLOAT)
    return op.Reshape(result, op.Concat(op.Shape(x, end=-1), _emit_ints(codes.shape[1]), axis=0), allowzero=1)


def build_converters(storage: WeightStorage) -> dict[Any, Callable[..., Any]]:
    """Returns the torch.onnx converters of the custom ops. They put weights into `storage`."""

    def cast_to(value: Value, dtype: Type, source_dtype: Type = Type.FLOAT) -> Value:
        return value if dtype == source_dtype else op.Cast(value, to=dtype)

    def convert_cast(x: Value, site_key: int) -> Value:
        site, rank = SITES[site_key], max(len(x.shape), 1)
        values = (
            cast_to(x, Type.FLOAT, x.dtype) if len(x.shape) else op.Reshape(op.Cast(x, to=Type.FLOAT), _emit_ints(1))
        )
        if site.quantizer.eval_format.sparsity is not None:
            raise NotImplementedError(f"{site.quantizer.name} prunes a weight that depends on the inputs")
        result = _emit_quantize_dequantize(values, site, rank) if storage.native_types else None
        if result is None:
            static = _emit_static_scales(site, rank)
            result = fake_quantize_value(OnnxOpsBackend(), values, rank, site.quantizer.eval_format, site.axes, static)
        return cast_to(result if len(x.shape) else op.Squeeze(result), x.dtype)

    def convert_weight(like: Value, site: int) -> Value:
        return cast_to(storage.emit_dequantize(SITES[site]), like.dtype)

    def convert_integer_matmul(x: Value, cast: int, weight: int) -> Value:
        return _emit_integer_matmul(x, SITES[cast], SITES[weight], storage)

    def convert_nbits_matmul(x: Value, weight: int) -> Value:
        return emit_matmul_nbits(x, SITES[weight], storage)

    return {
        CAST: convert_cast,
        WEIGHT: convert_weight,
        INTEGER_MATMUL: convert_integer_matmul,
        NBITS_MATMUL: convert_nbits_matmul,
    }
