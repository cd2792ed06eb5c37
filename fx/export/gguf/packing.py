"""Packing of codes and scales into ggml's block layouts."""

from dataclasses import dataclass, replace

import gguf
import numpy as np
import torch
from torch import Tensor

from ...numerics import Encoded, decode, parse_format
from ..errors import ExportError

TensorType = gguf.GGMLQuantizationType
BLOCK_SIZE = 32
BLOCK_TYPES = {"q4_0": TensorType.Q4_0, "q4_1": TensorType.Q4_1, "q8_0": TensorType.Q8_0, "mxfp4": TensorType.MXFP4}
_FLOAT_TYPES = {torch.float16: TensorType.F16, torch.bfloat16: TensorType.BF16}
_FP4_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@dataclass(frozen=True, eq=False)
class PackedTensor:
    """The contents of a GGUF tensor. `data` is uint8, with one row of bytes for each row of the tensor."""

    data: Tensor
    tensor_type: TensorType

    def has_same_contents(self, other: "PackedTensor") -> bool:
        """Returns whether both have the same type and bytes."""
        return self.tensor_type == other.tensor_type and torch.equal(self.data, other.data)


def _to_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(torch.uint8)


def pack_floats(values: Tensor) -> PackedTensor:
    """Stores a matrix in the smallest float type that is exact, and a vector in float32, as llama.cpp requires."""
    for dtype, tensor_type in _FLOAT_TYPES.items():
        if values.ndim > 1 and torch.equal(values.to(dtype).to(values.dtype), values):
            return PackedTensor(_to_bytes(values.to(dtype)), tensor_type)
    return PackedTensor(_to_bytes(values.float()), TensorType.F32)


def pack_encoded(encoded: Encoded, name: str) -> PackedTensor:
    """Stores the codes and scales of the weight `name`, and checks them with the `gguf` package's dequantizer.

    Raises:
        ExportError: If no GGUF type holds them exactly.
    """
    fmt = encoded.fmt
    if not fmt.is_scaled and (packed := pack_floats(decode(encoded))).tensor_type != TensorType.F32:
        return packed
    for format_name, tensor_type in BLOCK_TYPES.items():
        block_format = parse_format(format_name)
        if (fmt.element, fmt.block_size, fmt.symmetric) != (block_format.element, BLOCK_SIZE, block_format.symmetric):
            continue
        if (width := encoded.codes.shape[-1]) % BLOCK_SIZE:
            raise ExportError(f"{name} has {width} input features, but {fmt} in GGUF needs a multiple of {BLOCK_SIZE}")
        data = _pack_blocks(encoded, tensor_type)
        expected = decode(replace(encoded, dtype=torch.float32)).numpy()
        if np.array_equal(gguf.dequantize(data.numpy(), tensor_type), expected):
            return PackedTensor(data, tensor_type)
    raise ExportError(
        f"{name} is quantized to {fmt}, and no GGUF type holds its values exactly: use {', '.join(BLOCK_TYPES)}"
    )


def _pack_blocks(encoded: Encoded, tensor_type: TensorType) -> Tensor:
    """Lays each block out as its scale, its minimum if it has one, and its codes."""
    codes = encoded.codes.unflatten(-1, (-1, BLOCK_SIZE))
    qparams = torch.stack([qparam for qparam in encoded.scales[:2] if qparam is not None], -1)
    if tensor_type == TensorType.MXFP4:
        header = (torch.frexp(qparams).exponent + 126).to(torch.uint8)  # E8M0
        codes = torch.bucketize(codes.abs(), _FP4_MAGNITUDES, out_int32=True) + 8 * (codes < 0)
    else:
        header = _to_bytes(qparams.half())
        codes = codes + 8 if tensor_type == TensorType.Q4_0 else codes
    codes = codes.to(torch.uint8)
    if tensor_type != TensorType.Q8_0:  # the low nibbles hold the first half of a block
        low, high = codes.chunk(2, -1)
        codes = low | high << 4
    return torch.cat([header, codes], -1).flatten(-2)
