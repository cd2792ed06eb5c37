"""The Hadamard transform of linears' inputs, as a compressed-tensors checkpoint declares it."""

from typing import Any

from torch import Tensor, nn

from ...numerics import create_hadamard_matrix
from .layers import QuantizedLayer

_SCHEME_NAME, _BLOCK_SIZE = "hadamard", 32


def _list_rotated_names(layers: list[QuantizedLayer]) -> list[str]:
    return [name for layer in layers if layer.weight.hadamard for name in layer.matrices]


def build_transform_config(layers: list[QuantizedLayer]) -> dict[str, Any] | None:
    """Returns the `transform_config` that rotates the inputs of `layers`, whose stored weights are already rotated."""
    if not (names := _list_rotated_names(layers)):
        return None
    scheme = {"type": "hadamard", "head_dim": _BLOCK_SIZE, "apply": [{"targets": names, "location": "input"}]}
    return {"config_groups": {_SCHEME_NAME: scheme}}


def get_transform_tensors(layers: list[QuantizedLayer]) -> dict[str, Tensor]:
    """Returns the matrix of each transform, by its key in the checkpoint."""
    names = _list_rotated_names(layers)
    return {f"{name}.{_SCHEME_NAME}_input.weight": create_hadamard_matrix(_BLOCK_SIZE) for name in names}


def apply_transform_config(model: nn.Module, config: dict[str, Any]) -> None:
    """Adds the transforms to a model that transformers has loaded. `from_pretrained` ignores them."""
    from compressed_tensors import transform

    transform.apply_transform_config(model, transform.TransformConfig.model_validate(config))
