"""The names and shapes under which transformers saves a model's parameters."""

from torch import Tensor, nn

from .transformers import is_pretrained_model


def split_into_checkpoint_tensors(model: nn.Module, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Returns the entries that a compressed-tensors checkpoint of `model` has for the parameter `name`.

    transformers 5 renames parameters, and splits stacked experts into one matrix per expert and projection.

    Args:
        model: The model that owns the parameter.
        name: The parameter's name in `model`.
        tensor: Its values, or values per group with the same number of output channels.
    """
    if not is_pretrained_model(model):
        return {name: tensor}
    from transformers import modeling_utils

    owner, _, projection = name.rpartition(".")
    if tensor.ndim == 3 and is_unstacked_on_load(model.get_submodule(owner)):
        projections = ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)
        return {
            f"{owner}.{index}.{key}.weight": chunk
            for index, matrix in enumerate(tensor.mT)
            for key, chunk in zip(projections, matrix.chunk(len(projections)), strict=True)
        }
    revert_conversion = getattr(modeling_utils, "revert_weight_conversion", None)
    return revert_conversion(model, {name: tensor}) if revert_conversion else {name: tensor}


def is_unstacked_on_load(module: nn.Module) -> bool:
    """Returns whether transformers replaces these stacked experts with linears to load compressed-tensors."""
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    methods = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__, {}).get("quantization_methods", ())
    return "compressed-tensors" in methods
