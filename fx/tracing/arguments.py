"""Flattening of a call into the inputs of a graph and the signature that selects the graph."""

from typing import Any

import torch

from ..graph import CONSTANT_TYPES


def flatten_arguments(value: Any, inputs: list[Any]) -> tuple[Any, ...]:
    """Appends the tensors, numbers and objects in `value` to `inputs`, and returns a signature for the remainder."""
    value_type = type(value)
    if value is None or value_type is bool:  # the most frequent types come first: this runs for every block call
        return "constant", value
    if value_type is dict:
        return "dict", [(key, flatten_arguments(item, inputs)) for key, item in value.items()]
    is_sequence = value_type is tuple or value_type is list or value_type is torch.Size
    if is_sequence or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return "sequence", value_type, [flatten_arguments(item, inputs) for item in value]
    if isinstance(value, torch.Tensor) and not value.is_nested:
        # Models test `query is key`, and a dimension of size 1 broadcasts, so both are part of the signature.
        for index, previous in enumerate(inputs):
            if previous is value:
                return "repeat", index
        inputs.append(value)
        shape = value.shape
        return "input", value.dtype, value.device, [dim for dim, size in enumerate(shape) if size == 1], len(shape)
    if isinstance(value, CONSTANT_TYPES):
        return "constant", value
    inputs.append(value)
    return "input", value_type


def unflatten_arguments(signature: tuple[Any, ...], inputs: list[Any]) -> Any:
    """Rebuilds the value for which `flatten_arguments` produced `signature` and `inputs`."""
    remaining_inputs = iter(inputs)

    def build_value(part: tuple[Any, ...]) -> Any:
        if part[0] == "sequence":
            return build_sequence(part[1], [build_value(item) for item in part[2]])
        if part[0] == "dict":
            return {key: build_value(item) for key, item in part[1]}
        return next(remaining_inputs) if part[0] == "input" else inputs[part[1]] if part[0] == "repeat" else part[1]

    return build_value(signature)


def build_sequence(sequence_type: Any, items: list[Any]) -> Any:
    """Returns a list, tuple or named tuple of the type `sequence_type` that holds `items`."""
    return sequence_type(*items) if hasattr(sequence_type, "_fields") else sequence_type(items)


def get_grad_and_autocast_state() -> tuple[bool, torch.dtype | None, torch.dtype | None]:
    """Returns the grad mode, and the autocast dtypes for the CPU and for CUDA, which are None if disabled."""
    return (
        torch.is_grad_enabled(),
        torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None,
        torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None,
    )


def call_in_state(state: tuple[Any, ...], callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function, a module or a named method under `state`, a result of `get_grad_and_autocast_state`."""
    is_grad_enabled, cpu_dtype, cuda_dtype = state
    device, dtype = ("cuda", cuda_dtype) if cuda_dtype or torch.is_autocast_enabled("cuda") else ("cpu", cpu_dtype)
    with torch.set_grad_enabled(is_grad_enabled), torch.autocast(device, dtype=dtype, enabled=dtype is not None):
        if isinstance(callee, str):
            return getattr(args[0], callee)(*args[1:], **kwargs)
        return callee(*args, **kwargs)
