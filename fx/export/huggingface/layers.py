"""The quantized layers of a transformers model, as the matrices of a compressed-tensors checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ...adapters import split_into_checkpoint_tensors
from ...numerics import Encoded, Format, Quantizer, RangeScaling, Scales
from ...runtime import get_guarded_forward
from ...targets import get_format_family
from ..errors import ExportError
from ..weight_folding import QuantizedParameter

KV_CACHE_SUFFIXES = (":kv_cache.input", ":kv_cache.input2")  # of the quantizers of keys and of values
HINT = "export it as hf or to ONNX, or train it with a `target`"


@dataclass
class QuantizedLayer:
    """An `nn.Linear`, or one projection of stacked experts.

    Attributes:
        name: The name of the weight in the model.
        is_expert: Whether the layer belongs to routed experts, stacked or not.
        is_stacked: Whether the weight holds the matrices of all experts.
        weight: The stored format of the weight: the identity if it is stored as floats.
        activation: The format of the input.
        matrices: The codes and qparams by the name of a linear in the checkpoint. Empty for floats.
        input_scales: The static qparams of the input.
    """

    name: str
    is_expert: bool
    is_stacked: bool
    weight: Format
    activation: Format
    matrices: dict[str, tuple[Tensor, Scales]]
    input_scales: Scales | None

    @property
    def is_decoded_to_bfloat16(self) -> bool:
        """Whether compressed-tensors decodes the weight to bfloat16, whatever the model's dtype."""
        return get_format_family(self.weight) in ("nvfp4", "mxfp4", "mxfp8")

    @property
    def module_name(self) -> str:
        """The name of the module that owns the weight."""
        return self.name.rpartition(".")[0]


def get_modules_by_path(model: nn.Module) -> dict[str, tuple[str, nn.Module]]:
    """Returns each transformed submodule with its name in `model`, by the path that its sites have."""
    return {
        forward.path: (name, module)
        for name, module in model.named_modules()
        if (forward := get_guarded_forward(module))
    }


def collect_layers(
    model: Any,
    quantizers: Mapping[str, Quantizer],
    weights: dict[str, QuantizedParameter],
    encodings: dict[str, Encoded],
    activations: dict[str, Quantizer],
) -> list[QuantizedLayer]:
    """Returns the layers that have a quantized weight or input. Other quantized weights are stored as floats.

    Args:
        model: A transformers model whose transforms are still applied.
        quantizers: All its quantizers by name.
        weights: The quantized parameters by quantizer name.
        encodings: The codes and qparams of `weights`.
        activations: The activation quantizers that the model calls.

    Raises:
        ExportError: If compressed-tensors has no equivalent of a layer's format, or of an activation's site.
    """
    modules = get_modules_by_path(model)
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    sites = {key.removesuffix(".weight") for key in weights if key.endswith(".weight")}
    sites |= {key.removesuffix(".input") for key in quantizers if key.endswith(":linear.input")}
    layers = {}
    for site in sorted(sites):
        module_name, module = modules.get(site.rpartition(":")[0], ("", None))
        weight = weights.get(f"{site}.weight")
        if isinstance(module, nn.Linear):
            name, parameter = f"{module_name}.weight", module.weight
        elif weight and weight.parameter.ndim == 3 and "experts" in (name := names[id(weight.parameter)]).split("."):
            parameter = weight.parameter
        else:
            continue
        layers[site] = _build_layer(
            model, name, parameter, encodings.get(f"{site}.weight"), quantizers.get(f"{site}.input")
        )
    for key in activations:
        if key.removesuffix(".input") not in layers and not key.endswith(KV_CACHE_SUFFIXES):
            raise ExportError(f"compressed-tensors can't express the quantization of {key}: {HINT}")
    return list(layers.values())


def _build_layer(
    model: Any, name: str, parameter: Tensor, encoded: Encoded | None, input_quantizer: Quantizer | None
) -> QuantizedLayer:
    width = parameter.shape[-1] if encoded is None else encoded.codes.shape[encoded.axis]
    weight = _normalize_format(Format() if encoded is None else encoded.fmt, width, name)
    activation = Format() if input_quantizer is None else input_quantizer.eval_format
    activation = _normalize_format(activation, width, f"the input of {name}")
    if activation.block_size and width % activation.block_size:
        raise ExportError(f"compressed-tensors needs whole groups, but the input of {name} is {width} wide: {HINT}")
    matrices = {}
    if encoded and encoded.codes.shape == parameter.shape and weight.element and not width % (weight.block_size or 1):
        matrices = _split_into_matrices(model, name, encoded)
    if (weight.hadamard or activation.hadamard) and not (matrices and weight.hadamard == activation.hadamard):
        raise ExportError(f"{name} needs hadamard=True for both its packed weight and its input, or neither: {HINT}")
    scales = input_quantizer.get_scales(torch.empty(1)) if input_quantizer and activation.is_static else None
    is_expert = "experts" in name.split(".")
    return QuantizedLayer(
        name, is_expert, parameter.ndim == 3, weight if matrices else Format(), activation, matrices, scales
    )


def _normalize_format(fmt: Format, width: int, description: str) -> Format:
    if fmt.element is None:
        return Format()
    if get_format_family(fmt) is None:
        is_uncalibrated = fmt.scaling_rule.tensor_scale == "row"
        raise ExportError(
            f"{description} has no static scale: run a training step, or fx.calibrate_model"
            if is_uncalibrated
            else f"{description} is {fmt}, but compressed-tensors has only int2 to int8, scaled fp8, nvfp4, mxfp4 "
            f"and mxfp8: {HINT}"
        )
    if isinstance(fmt.scaling_rule, RangeScaling) and fmt.block_size and width < fmt.block_size:
        return replace(fmt, granularity="row", block_size=None)
    return fmt


def _split_into_matrices(model: Any, name: str, encoded: Encoded) -> dict[str, tuple[Tensor, Scales]]:
    """Returns nothing if the checkpoint doesn't hold the parameter as matrices of shape (outputs, inputs)."""
    scale, zero_point, tensor_scale = encoded.scales
    codes = split_into_checkpoint_tensors(model, name, encoded.codes)
    width = encoded.codes.shape[encoded.axis]
    if scale is None or any(chunk.ndim != 2 or chunk.shape[1] != width for chunk in codes.values()):
        return {}
    shape = list(encoded.codes.shape)
    shape[encoded.axis] = scale.shape[encoded.axis]
    scales = split_into_checkpoint_tensors(model, name, scale.expand(shape))
    zero_points = {} if zero_point is None else split_into_checkpoint_tensors(model, name, zero_point.expand(shape))
    return {
        key.removesuffix(".weight"): (chunk, Scales(scales[key], zero_points.get(key), tensor_scale))
        for key, chunk in codes.items()
    }
