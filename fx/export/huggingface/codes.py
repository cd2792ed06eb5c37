"""The configuration and the tensors with which compressed-tensors stores one quantized matrix."""

from typing import Any

import torch
from compressed_tensors.compressors import pack_to_int32
from torch import Tensor

from ...numerics import Format, Scales
from ...targets import get_format_family

_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # indexed by the low three bits of a code
_FLOAT_STORAGE_FORMATS = {
    "fp8": "float-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp8": "mxfp8-quantized",
}


def build_scheme(weight: Format, activation: Format) -> dict[str, Any]:
    """Returns a config group without its targets. Each format is the identity, or has a family."""
    family = get_format_family(weight)
    if family == "int":
        is_w8a8 = weight.element.bits == 8 and weight.block_size is None and get_format_family(activation) == "int"  # pyright: ignore
        storage_format = "int-quantized" if is_w8a8 else "pack-quantized"
    else:
        storage_format = _FLOAT_STORAGE_FORMATS[family] if family else "dense"
    return {
        "format": storage_format,
        "weights": _build_quantization_args(weight, is_weight=True),
        "input_activations": _build_quantization_args(activation, is_weight=False),
    }


def _build_quantization_args(fmt: Format, is_weight: bool) -> dict[str, Any] | None:
    if fmt.element is None:
        return None
    family = get_format_family(fmt)
    arguments = {
        "num_bits": fmt.element.bits,
        "type": "int" if family == "int" else "float",
        "symmetric": fmt.symmetric,
        "strategy": ("channel" if is_weight else "token") if fmt.granularity == "row" else fmt.granularity,
        "group_size": fmt.block_size,
        "dynamic": not (is_weight or fmt.is_static),
    }
    if family == "nvfp4":
        dynamic = False if is_weight else "local"
        return arguments | {"strategy": "tensor_group", "dynamic": dynamic, "scale_dtype": "torch.float8_e4m3fn"}
    return arguments | ({"scale_dtype": "torch.uint8"} if family in ("mxfp4", "mxfp8") else {})


def pack_weight(codes: Tensor, scales: Scales, scheme: dict[str, Any]) -> dict[str, Tensor]:
    """Returns a linear's stored tensors by name.

    Args:
        codes: The codes, of shape (out_features, in_features).
        scales: The qparams, with one row per output channel, except for the tensor scale.
        scheme: The result of `build_scheme`.
    """
    arguments, storage_format = scheme["weights"], scheme["format"]
    scale, zero_point, tensor_scale = scales
    assert scale is not None
    if arguments["strategy"] == "tensor":
        scale, zero_point = scale[0], None if zero_point is None else zero_point[0]
    if storage_format == "pack-quantized":
        tensors = {
            "weight_packed": pack_to_int32(codes, arguments["num_bits"]),
            "weight_shape": torch.tensor(codes.shape),
        }
    elif arguments["num_bits"] == 4:
        nibbles = torch.bucketize(codes.abs(), torch.tensor(_FP4_MAGNITUDES)).byte() | codes.signbit().byte() << 3
        tensors = {"weight_packed": nibbles[:, 0::2] | nibbles[:, 1::2] << 4}
    else:
        tensors = {"weight": codes if arguments["type"] == "int" else codes.to(torch.float8_e4m3fn)}
    if zero_point is not None:
        zero_point = zero_point.to(torch.int8)
        if storage_format == "pack-quantized" and zero_point.ndim == 2:
            zero_point = pack_to_int32(zero_point, arguments["num_bits"], packed_dim=0)
        tensors["weight_zero_point"] = zero_point
    if tensor_scale is not None:
        tensors["weight_global_scale"], scale = tensor_scale.reshape(1).reciprocal(), scale.to(torch.float8_e4m3fn)
    elif storage_format.startswith("mx"):
        scale = (torch.frexp(scale).exponent + 126).byte()  # E8M0, whose bias is 127; frexp(1.0) has exponent 1
    return tensors | {"weight_scale": scale}


def pack_input_scales(scales: Scales) -> dict[str, Tensor]:
    """Returns the stored tensors for the static qparams of a linear's input."""
    scale, zero_point, tensor_scale = scales
    if tensor_scale is not None:
        return {"input_global_scale": tensor_scale.reshape(1).reciprocal()}
    assert scale is not None
    zero_points = {} if zero_point is None else {"input_zero_point": zero_point.reshape(1).to(torch.int8)}
    return {"input_scale": scale.reshape(1), **zero_points}
