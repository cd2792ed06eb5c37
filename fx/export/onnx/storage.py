"""Storage of quantized weights in ONNX, as packed codes that feed DequantizeLinear."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset21
from torch import Tensor

from ...numerics import FLOATS, Encoded, Float, Format, Integer, PowerOfTwoScaling, decode
from ..signature import make_unique_name
from .custom_ops import WeightSite

op: Any = opset21  # its annotations are for onnxscript's own compiler
Type = ir.DataType
_FLOAT_TYPES = {
    FLOATS["fp4_e2m1"]: Type.FLOAT4E2M1,
    FLOATS["fp8_e4m3"]: Type.FLOAT8E4M3FN,
    FLOATS["fp8_e5m2"]: Type.FLOAT8E5M2,
}
_INTEGER_TYPES = {4: Type.INT4, 8: Type.INT8, 16: Type.INT16}
_TORCH_FLOATS = {
    torch.float8_e4m3fn: Type.FLOAT8E4M3FN,
    torch.float8_e5m2: Type.FLOAT8E5M2,
    torch.float16: Type.FLOAT16,
    torch.bfloat16: Type.BFLOAT16,
    torch.float32: Type.FLOAT,
}


def get_native_type(element: Any) -> Type | None:
    """Returns the ONNX type whose representable values are exactly those of `element`, or None."""
    if isinstance(element, Integer):
        return _INTEGER_TYPES.get(element.bits) if element == Integer(element.bits) else None
    return _FLOAT_TYPES.get(element)


def to_onnx_tensor(values: Tensor, dtype: Type) -> ir.Tensor:
    """Converts `values` to an ONNX tensor of `dtype`."""
    return ir.Tensor(values.contiguous().numpy().astype(dtype.numpy(), copy=False), dtype=dtype)


def emit_constant(values: Tensor, dtype: Type = Type.FLOAT) -> Any:
    """Emits a Constant node that holds `values` as `dtype`."""
    return op.Constant(value=to_onnx_tensor(values, dtype))


def _find_smallest_exact_float(values: Tensor) -> Type:
    exact_types = (_TORCH_FLOATS[dtype] for dtype in _TORCH_FLOATS if values.to(dtype).to(values.dtype).equal(values))
    return next(exact_types, Type.FLOAT)


class WeightStorage:
    """Emits weights as named Constant nodes, and collects them in `tensors` for conversion to initializers."""

    def __init__(self, native_types: bool, get_name: Callable[[str, Tensor], str]) -> None:
        self.native_types, self.get_name = native_types, get_name
        self.tensors: dict[str, ir.Tensor] = {}
        self._tensor_cache: dict[Any, ir.Tensor] = {}

    def store_tensor(self, weight: WeightSite, suffix: str, values: Tensor, dtype: Type) -> Any:
        """Emits `values` as a constant whose name is that of `weight` followed by `suffix`."""
        key = weight, suffix, values.shape, values.stride(), dtype
        if key not in self._tensor_cache:
            tensor = self._tensor_cache[key] = to_onnx_tensor(values, dtype)
            tensor.name = make_unique_name(self.get_name(weight.name, weight.encoded.codes) + suffix, self.tensors)
            self.tensors[tensor.name] = tensor
        return op.Constant(value=self._tensor_cache[key])

    def emit_dequantize(self, weight: WeightSite) -> Any:
        """Emits the nodes that compute the float32 values of `weight` from its stored codes and scales."""
        encoded = weight.encoded
        fmt, codes, axis = encoded.fmt, encoded.codes, encoded.axis
        scale, zero_point, tensor_scale = encoded.scales
        dtype = self._get_code_type(encoded)
        if dtype is None:
            values = decode(encoded)
            return op.Cast(self.store_tensor(weight, "", values, _find_smallest_exact_float(values)), to=Type.FLOAT)
        step = fmt.element.step if isinstance(fmt.element, Integer) else 1.0
        if weight.transposed:
            codes, scale, zero_point = (tensor if tensor is None else tensor.T for tensor in (codes, scale, zero_point))
            axis = 0
        assert codes is not None
        if dtype == Type.FLOAT4E2M1 and not self.native_types:
            stored, step = self._emit_fp4_unpacking(weight), 0.5
        else:
            stored = self.store_tensor(weight, "", codes, dtype)
        if scale is None:
            return self._restore_orientation(weight, op.DequantizeLinear(stored, emit_constant(torch.tensor(step))))
        reshape, layout = _get_scale_layout(scale, codes, fmt, axis)
        inputs = [stored, self.emit_scales(weight, reshape(scale), tensor_scale, step)]
        if zero_point is not None:
            inputs.append(self.store_tensor(weight, "_zero_point", reshape(zero_point), dtype))
        return self._restore_orientation(weight, op.DequantizeLinear(*inputs, **layout))

    def _restore_orientation(self, weight: WeightSite, values: Any) -> Any:
        return op.Transpose(values, perm=[1, 0]) if weight.transposed else values

    def _get_code_type(self, encoded: Encoded) -> Type | None:
        """Returns the smallest DequantizeLinear input type that holds the codes, or None to store decoded values."""
        element = encoded.fmt.element
        if (
            not encoded.codes.numel()
            or not encoded.codes.ndim
            or element is None
            or not encoded.fmt.scaling_rule.is_affine
        ):
            return None
        if isinstance(element, Integer):
            signed_bits = element.bits + (not element.signed)
            return next((dtype for bits, dtype in _INTEGER_TYPES.items() if signed_bits <= bits), None)
        dtype = get_native_type(element) or _find_smallest_exact_float(encoded.codes)
        return dtype if dtype.bitwidth <= 8 else None

    def _emit_fp4_unpacking(self, weight: WeightSite) -> Any:
        """Emits a lookup of twice each FP4 value as int8, because onnxruntime lacks FP4. It is folded at load time."""
        codes = weight.encoded.codes
        packed = np.frombuffer(to_onnx_tensor(codes, Type.FLOAT4E2M1).tobytes(), np.uint8).copy()
        doubled = torch.from_numpy(np.arange(16, dtype=np.uint8).view(Type.FLOAT4E2M1.numpy()).astype(np.float32)) * 2
        byte = torch.arange(256)
        table = emit_constant(torch.stack([doubled[byte % 16], doubled[byte // 16]], 1), Type.INT8)
        pairs = op.Gather(
            table, op.Cast(self.store_tensor(weight, "", torch.from_numpy(packed), Type.UINT8), to=Type.INT32)
        )
        if codes.numel() % 2:
            pairs = op.Slice(op.Reshape(pairs, [-1]), [0], [codes.numel()])
        return op.Reshape(pairs, list(codes.shape))

    def emit_scales(self, weight: WeightSite, scale: Tensor, tensor_scale: Tensor | None, step: float) -> Any:
        """Emits the float32 product of `scale`, `tensor_scale` and `step`, from their smallest exact storage."""
        fmt = weight.encoded.fmt
        if isinstance(fmt.scaling_rule, PowerOfTwoScaling) and (torch.frexp(scale).mantissa == 0.5).all():
            if self.native_types and step == 1:
                return op.Cast(self.store_tensor(weight, "_scale", scale, Type.FLOAT8E8M0), to=Type.FLOAT)
            exponents = self.store_tensor(weight, "_scale", torch.frexp(scale).exponent + 126, Type.UINT8)
            powers = (2.0 ** torch.arange(-127, 128, dtype=torch.float64) * step).float()
            return op.Gather(emit_constant(powers), op.Cast(exponents, to=Type.INT32))
        if not isinstance(fmt.scaling_rule.scale_element, Float):
            return self.store_tensor(weight, "_scale", scale * step, Type.FLOAT)
        stored = op.Cast(self.store_tensor(weight, "_scale", scale, _find_smallest_exact_float(scale)), to=Type.FLOAT)
        multiplier = torch.tensor(step) if tensor_scale is None else tensor_scale * step
        return op.Mul(stored, self.store_tensor(weight, "_tensor_scale", multiplier, Type.FLOAT))


def _get_scale_layout(
    scale: Tensor, codes: Tensor, fmt: Format, axis: int
) -> tuple[Callable[[Tensor], Tensor], dict[str, Any]]:
    """Returns a function that reshapes a scale for DequantizeLinear, and that node's attributes."""
    scaled_axes = [index for index, size in enumerate(scale.shape) if size > 1]
    if fmt.block_size is None and len(scaled_axes) <= 1:
        return (torch.flatten, {"axis": scaled_axes[0]}) if scaled_axes else (lambda tensor: tensor.reshape(()), {})
    size = fmt.block_size or (1 if axis in scaled_axes else codes.shape[axis])
    shape = [scale.shape[axis] if index == axis else length for index, length in enumerate(codes.shape)]
    return lambda tensor: tensor.expand(shape), {"axis": axis, "block_size": size}


def prevent_matmul_fusion(graph: ir.Graph | ir.Function) -> None:
    """Inserts a no-op Flatten after each DequantizeLinear that feeds a matrix product.

    Otherwise onnxruntime fuses the two into MatMulNBits, which also quantizes the activations to 8 bits.
    """
    for node in list(graph):
        result = node.outputs[0]
        if node.op_type != "DequantizeLinear" or result.shape is None or len(result.shape) != 2:
            continue
        uses = [(user, index) for user, index in result.uses() if user.op_type in ("MatMul", "Gemm", "Transpose")]
        if uses and (codes := node.inputs[0]) is not None and codes.dtype in (Type.INT4, Type.INT8, None):
            barrier = ir.node("Flatten", [result], outputs=[ir.Value(name=f"{result.name}_exact")])
            graph.insert_after(node, barrier)
            for user, index in uses:
                user.replace_input_with(index, barrier.outputs[0])
