"""Products with 4-bit weights as onnxruntime's MatMulNBits operator, which keeps the weights packed."""

import onnx_ir as ir
import torch
import torch.nn.functional as F
from onnxscript import evaluator
from torch import Tensor

from ...numerics import Integer, Value
from .custom_ops import WeightSite, get_nbits_block_size
from .storage import Type, WeightStorage, emit_constant, op

DOMAIN = "com.microsoft"
_FLOAT32_ACCURACY_LEVEL = 1  # the input isn't rounded


def _pack_nibbles(values: Tensor, multiple: int) -> Tensor:
    """Pads each row to a multiple of `multiple` values, and packs pairs with the first in the low nibble."""
    padded = F.pad(values.to(torch.uint8), (0, -values.shape[1] % multiple))
    return padded[:, 0::2] | padded[:, 1::2] << 4


def emit_matmul_nbits(x: Value, weight: WeightSite, storage: WeightStorage) -> Value:
    """Emits the product of `x` and a weight for which `get_nbits_block_size` returns a size."""
    encoded = weight.encoded
    fmt, block_size = encoded.fmt, get_nbits_block_size(encoded)
    codes, scale, zero_point = (
        tensor if tensor is None else tensor.movedim(encoded.axis, 1) for tensor in (encoded.codes, *encoded.scales[:2])
    )
    assert isinstance(fmt.element, Integer) and block_size and codes is not None and scale is not None
    out_features, in_features = codes.shape
    offset = 8 * fmt.element.signed  # the operator's codes are unsigned, and its default zero point is 8
    group_indices = torch.arange(0, in_features, block_size) // (fmt.block_size or in_features)
    packed = _pack_nibbles(codes + offset, block_size).unflatten(1, (-1, block_size // 2))
    scales = storage.emit_scales(weight, scale, encoded.scales.tensor_scale, fmt.element.step)
    if scale.shape != (out_features, len(group_indices)):  # onnxruntime folds the repetition at load time
        scales = op.Expand(op.Gather(scales, emit_constant(group_indices, Type.INT64), axis=1), [out_features, 1])
    inputs = [x, storage.store_tensor(weight, "", packed, Type.UINT8), scales]
    if zero_point is not None or not offset:
        zero_points = (torch.zeros_like(scale) if zero_point is None else zero_point) + offset
        packed_zero_points = _pack_nibbles(zero_points[:, group_indices].expand(out_features, -1), 2)
        inputs.append(storage.store_tensor(weight, "_zero_point", packed_zero_points, Type.UINT8))
    attributes = {"K": in_features, "N": out_features, "bits": 4, "block_size": block_size}
    node = ir.node("MatMulNBits", inputs, attributes | {"accuracy_level": _FLOAT32_ACCURACY_LEVEL}, domain=DOMAIN)
    evaluator.default().nodes.append(node)  # pyright: ignore  # onnxscript has no schema for this operator
    return op.Identity(node.outputs[0])
