"""Calibration of LoRA layers: it sees their merged parameters, and the result is split into base and adapters again."""

import copy
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..adapters import LoraMerger, get_base_layer, get_unmerged_adapters, is_lora_layer
from ..errors import TransformError
from .smoothing import Fold, scale_along_dim

Update = tuple[str, int, Tensor, float]  # as in `Fold.iter_updates`


class _Layer(NamedTuple):
    merger: LoraMerger  # of a copy of the layer that has the unmerged parameters
    adapter_names: list[str]
    base_layer: nn.Module  # in the float model
    parameter_names: dict[str, str]  # the name in the model, by name in the base layer


class MergedLayers:
    """Makes each LoRA layer of `float_model` run only its base layer, with new, merged parameters.

    Raises:
        TransformError: If a DoRA adapter is inactive, because calibration changes the norms that it was trained for.
    """

    def __init__(self, float_model: nn.Module) -> None:
        self._layers: list[_Layer] = []
        self._names: dict[Any, str] = {parameter: name for name, parameter in float_model.named_parameters()}
        counts = Counter(parameter for module in float_model.modules() for parameter in module.parameters(False))
        self._tied_parameters = {parameter for parameter, count in counts.items() if count > 1}
        for path, layer in list(float_model.named_modules()):
            if is_lora_layer(layer):
                self._merge_layer(path, layer)

    def _merge_layer(self, path: str, layer: Any) -> None:
        names, base_layer = get_unmerged_adapters(layer), get_base_layer(layer)
        if inactive := [name for name, is_dora in layer.use_dora.items() if is_dora and name not in names]:
            raise TransformError(f"{path} can't be calibrated while its DoRA adapter {inactive[0]!r} is not active")
        unmerged_layer, unmerged_base = copy.copy(layer), copy.copy(base_layer)
        unmerged_base._parameters = dict(base_layer._parameters)
        unmerged_layer._modules = {**layer._modules, "base_layer": unmerged_base}
        merger = LoraMerger(unmerged_layer)
        if merger.get_unsupported_reason(names) or base_layer._parameters[merger.weight_name] in self._tied_parameters:
            return
        merged = merger.merge_parameters(names, {})
        parameter_names = {key: self._names[base_layer._parameters[key]] for key in merged}
        base_layer._parameters.update({key: nn.Parameter(value.clone(), False) for key, value in merged.items()})
        vars(layer)["forward"] = layer.base_layer
        self._layers.append(_Layer(merger, names, base_layer, parameter_names))

    def supports_fold(self, fold: Fold) -> bool:
        """Returns whether the adapters of the layers in `fold` can be rescaled with it."""
        layers = (layer for layer in self._layers if layer.merger.kind not in ("linear", "conv"))
        return {*fold.channel_dims, *fold.consumers}.isdisjoint(
            name for layer in layers for name in layer.parameter_names.values()
        )

    def rescale_adapters(self, updates: Iterable[Update]) -> list[Update]:
        """Repeats the `updates` of base weights on all their adapters, and returns those of the adapters."""
        mergers = {layer.parameter_names[layer.merger.weight_name]: layer.merger for layer in self._layers}
        adapter_updates = []
        for name, dim, factors, _ in updates:
            for parameter, adapter_dim in mergers[name].find_channel_parameters(dim) if name in mergers else ():
                parameter.copy_(scale_along_dim(parameter, adapter_dim, factors))
                adapter_updates.append((self._names[parameter], adapter_dim, factors, 0.0))
        return adapter_updates

    def write_base_parameters(self, changed_names: set[str]) -> set[str]:
        """Sets the unmerged parameters so that merging gives the current values. Returns the names that it wrote."""
        names = set()
        for merger, adapter_names, base_layer, parameter_names in self._layers:
            if not changed_names.isdisjoint(parameter_names.values()):
                merged = {key: getattr(base_layer, key) for key in parameter_names}
                names.update(self._names[parameter] for parameter in merger.assign_merged(adapter_names, merged))
        return names

    def unmerge_layers(self) -> None:
        """Gives the float model the unmerged parameters again."""
        for merger, _, base_layer, parameter_names in self._layers:
            base_layer._parameters.update({key: merger.layer.base_layer._parameters[key] for key in parameter_names})
