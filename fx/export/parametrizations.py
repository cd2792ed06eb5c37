"""Replacement of parametrized weights by parameters, in the copy of a model that is exported."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize


def materialize_parametrizations(model: Any) -> Callable[[], None]:
    """Replaces each parametrized tensor of the transformers model `model` with a parameter that holds its value.

    Returns:
        A function that restores the parametrizations which the model's class creates, with the current values.
    """
    modules = {name: module for name, module in model.named_modules() if parametrize.is_parametrized(module)}
    builtin_parametrizations = []
    if modules:
        with torch.device("meta"):
            reference_modules = dict(type(model)(copy.deepcopy(model.config)).named_modules())
        for name, module in modules.items():
            values = {key: getattr(module, key).detach() for key in module.parametrizations}
            if name in reference_modules and parametrize.is_parametrized(reference_modules[name]):
                builtin_parametrizations.append((module, type(module), module.parametrizations, values))
            # `remove_parametrizations` would edit the class, which the copy shares with the original module.
            module.__class__ = parametrize.type_before_parametrizations(module)
            del module.parametrizations
            for key, value in values.items():
                module.register_parameter(key, nn.Parameter(value.clone(), requires_grad=False))

    def restore_parametrizations() -> None:
        for module, module_class, parametrizations, previous_values in builtin_parametrizations:
            values = {key: module._parameters.pop(key).detach() for key in previous_values}
            module.__class__, module.parametrizations = module_class, parametrizations
            for key, value in values.items():
                if not torch.equal(value, previous_values[key]):
                    setattr(module, key, value)

    return restore_parametrizations
