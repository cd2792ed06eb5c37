"""Folding of fake quantization into a model's parameters, for formats that store weights without a graph."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..numerics import CAST_OVERRIDE, Axis, Encoded, Quantizer, decode
from ..runtime import get_guarded_forwards
from .errors import ExportError
from .model_copy import clone_parameter_storage, get_storage_address
from .signature import FlatModel
from .workarounds import get_configs


@dataclass
class QuantizedParameter:
    """A quantizer call on `view`, which is all or part of `parameter`, along `axis`."""

    quantizer: Quantizer
    parameter: nn.Parameter
    view: Tensor
    axis: Axis


def get_module_path(quantizer: Quantizer) -> str:
    """Returns the path of the module that contains the site of `quantizer`."""
    return quantizer.name.rpartition(":")[0]


def record_quantizer_calls(flat_model: FlatModel) -> tuple[dict[str, QuantizedParameter], dict[str, Quantizer]]:
    """Runs `flat_model` on its example inputs, after giving each parameter its own storage.

    Returns:
        The quantized parameters and the activation quantizers, both by quantizer name.

    Raises:
        ExportError: If a quantized weight is not a view of a parameter.
    """
    weights: dict[str, QuantizedParameter] = {}
    activations: dict[str, Quantizer] = {}
    clone_parameter_storage(flat_model)  # parameters may share a memory-mapped file or a fused buffer
    parameters = {get_storage_address(parameter): parameter for parameter in flat_model.parameters()}

    def record_call(quantizer: Quantizer, tensor: Tensor, axis: Axis) -> Tensor:
        if not quantizer.name.endswith((".weight", ".bias")):
            activations[quantizer.name] = quantizer
        elif (parameter := parameters.get(get_storage_address(tensor))) is None:
            raise ExportError(f"{quantizer.name} is computed from the parameters, so no stored value can hold it")
        else:
            weights[quantizer.name] = QuantizedParameter(quantizer, parameter, tensor.detach(), axis)
        with CAST_OVERRIDE(None):
            return quantizer(tensor, False, axis)

    with torch.no_grad(), CAST_OVERRIDE(record_call):
        flat_model(flat_model.get_example_tensors())
        recorded_ids = {id(weight.parameter) for weight in weights.values()}
        path_patterns = {_strip_indices(get_module_path(weight.quantizer)) for weight in weights.values()}
        for forward in get_guarded_forwards(flat_model):  # calls the experts that no example token was routed to
            layer = forward.ref.module
            is_sibling = _strip_indices(forward.path) in path_patterns
            if is_sibling and isinstance(layer, nn.Linear) and id(layer.weight) not in recorded_ids:
                layer(layer.weight.new_zeros(2, layer.in_features))
    return weights, activations


def _strip_indices(path: str) -> tuple[str, ...]:
    return tuple(part.rstrip("0123456789") for part in path.split("."))


def fold_fake_quantize_into_weights(model: nn.Module, weights: dict[str, QuantizedParameter]) -> dict[str, Encoded]:
    """Overwrites the `weights` of `model` with their dequantized values. Returns their encodings by quantizer name.

    A parameter that an unquantized module shares, such as an embedding tied to a quantized head, is untied first.
    """
    encodings = {name: weight.quantizer.encode(weight.view, weight.axis) for name, weight in weights.items()}
    quantized_paths = {get_module_path(weight.quantizer) for weight in weights.values()}
    modules = {forward.path: forward.ref.module for forward in get_guarded_forwards(model)}
    unquantized_ids = {
        id(parameter)
        for path in modules.keys() - quantized_paths
        for parameter in modules[path].parameters(recurse=False)
    }
    for name, weight in weights.items():
        parameter, view = weight.parameter, weight.view
        module = modules.get(get_module_path(weight.quantizer), nn.Module())
        for key, value in list(module._parameters.items()):
            if value is weight.parameter and id(value) in unquantized_ids:
                parameter = module._parameters[key] = nn.Parameter(parameter.detach().clone(), requires_grad=False)
                for config in get_configs(model):
                    if getattr(config, "tie_word_embeddings", False):
                        config.tie_word_embeddings = False
        parameter.data.as_strided(view.shape, view.stride(), view.storage_offset()).copy_(decode(encodings[name]))
    return encodings
