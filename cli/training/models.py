"""Builds the module that a recipe's `model` section names, from transformers, timm, torchvision or a factory."""

import inspect
from pathlib import Path
from typing import Any

import torch
import torchvision
import transformers
from torch import nn

from ...configs.components import Component, import_target
from ...configs.errors import RecipeError, format_suggestion, require_packages, wrap_config_errors
from ...configs.options import create_options_model, validate_options
from ...configs.schema import Model

DTYPE_KEYWORD = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"


def is_architecture(spec: Model) -> bool:
    """Whether `spec.name` is a bare architecture. `gpt2` is also a model on the hub, so `pretrained` decides."""
    return spec.source == "transformers" and not spec.pretrained and spec.name in transformers.CONFIG_MAPPING


def check_model(spec: Model) -> None:
    """Validates the model's name and options without loading weights.

    Raises:
        RecipeError: If the name or an option is unknown.
    """
    if spec.source == "transformers":
        load_config(spec)
    elif spec.source == "factory":
        _parse_factory(spec)
    else:
        if spec.source == "timm":
            require_packages("timm", extra="timm")
            import timm

            names, exists = timm.list_models(), timm.is_model(spec.name) or ":" in spec.name
        else:
            names = torchvision.models.list_models(torchvision.models)
            exists = spec.name.lower() in names
        if not exists:
            suggestion = format_suggestion(spec.name, names)
            raise RecipeError(f"model.name: {spec.source} has no model {spec.name!r}. {suggestion}")


def load_config(spec: Model, defaults: dict[str, Any] | None = None) -> Any:
    """Loads the transformers config with `spec.options` applied.

    Args:
        spec: The recipe's `model` section.
        defaults: Values that `spec.options` may override.

    Returns:
        The config. In a composite config, such as Gemma 3's, the text model's keys go to its `text_config`.

    Raises:
        RecipeError: If the config cannot be loaded, or an option is unknown or invalid.
    """

    def build_config(**values: Any) -> Any:
        if is_architecture(spec):
            return transformers.AutoConfig.for_model(spec.name, **values)
        return transformers.AutoConfig.from_pretrained(spec.name, trust_remote_code=spec.trust_remote_code, **values)

    try:
        base_config = build_config()
    except (OSError, ValueError) as error:
        advice = str(error).strip()
        if spec.name in transformers.CONFIG_MAPPING:
            advice = "It is an architecture: set model.pretrained to false to train it from scratch."
        elif not spec.pretrained and "/" not in spec.name:
            advice = f"Nor is it an architecture. {format_suggestion(spec.name, transformers.CONFIG_MAPPING.keys())}"
        raise RecipeError(f"model.name: no model loads from {spec.name!r}. {advice}") from error

    options = {key: value for key, value in spec.options.items() if key != "attn_implementation"}
    text_config = getattr(base_config, "text_config", None)
    _check_config_keys(options, "model.options", base_config, text_config)
    values = (defaults or {}) | options
    if text_config is not None:
        text_values = {key: value for key, value in values.items() if hasattr(text_config, key)}
        values = {key: value for key, value in values.items() if key not in text_values or hasattr(base_config, key)}
        values["text_config"] = text_values | (options.get("text_config") or {})
    with wrap_config_errors("model.options", Exception):  # transformers 5 raises its hub library's validation errors
        return build_config(**values)


def _check_config_keys(options: dict[str, Any], config_key: str, *configs: Any) -> None:
    """Rejects unknown keys, which transformers would store and never read."""
    configs = tuple(config for config in configs if config is not None)
    valid_keys = {
        key
        for config in configs
        for key in (*config.to_dict(), *config.attribute_map, *inspect.signature(type(config)).parameters)
    }
    for key, value in options.items():
        if key not in valid_keys and not any(hasattr(config, key) for config in configs):
            raise RecipeError(f"{config_key}.{key}: unknown key. {format_suggestion(key, valid_keys)}")
        if isinstance(value, dict) and isinstance(getattr(configs[0], key, None), transformers.PretrainedConfig):
            _check_config_keys(value, f"{config_key}.{key}", getattr(configs[0], key))


def build_transformers_module(spec: Model, auto_class: Any, config: Any, pretrained: bool, class_count: int) -> Any:
    """Builds a transformers model in float32, whatever dtype it was published in.

    Args:
        spec: The recipe's `model` section.
        auto_class: The auto class that selects the head.
        config: The model's config.
        pretrained: Whether to load the published weights.
        class_count: The size of a classification head, which may differ from the published one; or 0.

    Raises:
        RecipeError: If any other weight differs in shape from the published one.
    """
    keywords: dict[str, Any] = {"trust_remote_code": spec.trust_remote_code, DTYPE_KEYWORD: torch.float32}
    if "attn_implementation" in spec.options:
        keywords["attn_implementation"] = spec.options["attn_implementation"]
    if not pretrained:
        return auto_class.from_config(config, **keywords)
    if Path(spec.name).is_file():
        raise RecipeError("model.name: a config has no weights. Name its directory, or set model.pretrained to false.")
    module, loading_info = auto_class.from_pretrained(
        spec.name, config=config, ignore_mismatched_sizes=True, output_loading_info=True, **keywords
    )
    for entry in loading_info["mismatched_keys"]:
        key = entry if isinstance(entry, str) else entry[0]
        if module.state_dict()[key].shape[0] != class_count:
            raise RecipeError(f"model.options: they change the shape of the pretrained weight {key}")
    return module


def build_vision_module(spec: Model, pretrained: bool, class_count: int) -> nn.Module:
    """Builds a timm or torchvision model with a head of `class_count` outputs."""
    options: dict[str, Any] = {"num_classes": class_count, **spec.options}
    if spec.source == "timm":
        import timm

        return timm.create_model(spec.name, pretrained, **options)
    untrained_module = torchvision.models.get_model(spec.name, **options)
    if not pretrained:
        return untrained_module
    # torchvision loads weights only with their own 1,000 classes, so the head comes from the untrained module.
    module = torchvision.models.get_model(spec.name, weights="DEFAULT", **spec.options)
    for name, weight in list(module.named_parameters()):
        if name.endswith(".weight") and weight.shape != untrained_module.get_parameter(name).shape:
            head_name = name.removesuffix(".weight")
            module.set_submodule(head_name, untrained_module.get_submodule(head_name))
    return module


def _parse_factory(spec: Model) -> Component:
    factory, key_path = import_target(spec.name, "model.name"), ("model", "options")
    supplied_names = tuple({"num_classes", "vocab_size"} - spec.options.keys())
    return Component(
        key_path, factory, validate_options(create_options_model(factory, supplied_names), spec.options, key_path)
    )


def build_factory_module(spec: Model, **sizes: int) -> nn.Module:
    """Calls the user's factory with `spec.options`, and with the nonzero `sizes` that it has parameters for.

    Raises:
        RecipeError: If the factory does not return a module.
    """
    component = _parse_factory(spec)
    unset_names = inspect.signature(component.factory).parameters.keys() - spec.options.keys()
    module = component.build(**{name: size for name, size in sizes.items() if size and name in unset_names})
    if not isinstance(module, nn.Module):
        raise RecipeError(f"model.name: {spec.name} returned {type(module).__name__}, not a torch.nn.Module")
    return module


def enable_activation_checkpointing(module: Any) -> None:
    """Enables the activation checkpointing of a transformers or timm model.

    Raises:
        RecipeError: If `module` does not support it.
    """
    with wrap_config_errors("model.activation_checkpointing", AssertionError):
        if hasattr(module, "activation_checkpointing_enable"):
            module.activation_checkpointing_enable({"use_reentrant": False})
        elif hasattr(module, "gradient_checkpointing_enable"):  # its name in transformers 4
            module.gradient_checkpointing_enable({"use_reentrant": False})
        elif hasattr(module, "set_grad_checkpointing"):
            module.set_grad_checkpointing(True)
        else:
            raise ValueError(f"{type(module).__name__} doesn't support it; transformers and timm models do")
