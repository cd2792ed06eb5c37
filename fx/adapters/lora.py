"""The parameters that merging gives a PEFT LoRA layer, as differentiable functions of its adapters.

The arithmetic follows PEFT's `merge` op by op: a difference in the last bit could change a quantized weight's code.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from .wrappers import is_library_instance, is_sharded

_LORA_MODULE = "peft.tuners.lora.layer"
_OP_KINDS = {
    "Linear": "linear",
    "Embedding": "embedding",
    **dict.fromkeys(("Conv1d", "Conv2d", "Conv3d"), "conv"),
    "ParamWrapper": "parameter",  # of `target_parameters`, such as stacked experts; wrappers of one module nest
}


def is_lora_layer(module: nn.Module) -> bool:
    """Returns whether `module` is a PEFT layer of any LoRA type, including those that `LoraMerger` rejects."""
    return is_library_instance(module, _LORA_MODULE, "LoraLayer")


def get_lora_op_kind(layer: nn.Module) -> str | None:
    """Returns "linear", "conv", "embedding" or "parameter" for a layer that `LoraMerger` supports, else None."""
    classes = (cls for cls in type(layer).__mro__ if cls.__module__.startswith("peft."))
    peft_class = next(classes, object)  # FSDP2 derives a class from it
    return _OP_KINDS.get(peft_class.__name__) if peft_class.__module__ == _LORA_MODULE else None


def get_unmerged_adapters(layer: Any) -> list[str]:
    """Returns the names of the adapters that the forward of a LoRA layer adds to its base layer."""
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A or name in layer.lora_embedding_A]


class LoraMerger:
    """Computes the merged parameters of one LoRA layer.

    Args:
        layer: The PEFT layer.
    """

    def __init__(self, layer: Any) -> None:
        self.layer, self.kind = layer, get_lora_op_kind(layer)
        self.weight_name: str = layer.parameter_name if self.kind == "parameter" else "weight"

    def get_unsupported_reason(self, names: Sequence[str]) -> str | None:
        """Returns why the adapters `names` have no merged form, or None if they have one."""
        layer, base_layer = self.layer, self.layer.get_base_layer()
        if self.kind is None:
            return f"PEFT's {type(layer).__name__} layer is not supported"
        if is_sharded(base_layer):
            return "its base_layer is an FSDP unit of its own; shard the enclosing layer or block"
        if "parametrizations" in base_layer._modules and parametrize.is_parametrized(base_layer, self.weight_name):
            return "a parametrization computes the base weight"
        if getattr(base_layer, "groups", 1) != 1:
            return f"PEFT can't merge into a convolution with groups={base_layer.groups}"
        for name in names:
            is_dora = layer.use_dora.get(name, False)
            variant = layer.lora_variant.get(name)
            if variant is not None and not (is_dora and self.kind != "embedding"):
                return f"the LoRA variant {type(variant).__name__} of the adapter {name!r} is not supported"
            if is_dora and len(names) > 1:
                return f"the adapter {name!r} has use_dora=True, so it must be the only active one, not one of {names}"
            if layer.lora_bias.get(name) and base_layer.bias is None:
                return f"the adapter {name!r} has lora_bias=True, but the base layer has no bias to merge it into"
            is_factor_sharded = self.kind != "embedding" and is_sharded(layer.lora_A[name])
            if is_factor_sharded and (self.kind != "linear" or is_dora or layer.lora_bias.get(name)):
                return "lora_A is an FSDP unit of its own; shard the enclosing layer or block"
        return None

    def merge_parameters(self, names: Sequence[str], dtypes: Mapping[str, torch.dtype]) -> dict[str, Tensor]:
        """Returns the weight of the base layer, and its bias if that changes, with the adapters `names` merged.

        Args:
            names: Adapters for which `get_unsupported_reason` returns None.
            dtypes: For "base" and "adapter", any dtype to which mixed precision converts those parameters first.
        """
        layer, base_layer = self.layer, self.layer.get_base_layer()
        base_weight = getattr(base_layer, self.weight_name)
        weight = base_weight.to(dtypes.get("base", base_weight.dtype))
        merged: dict[str, Tensor] = {}
        with torch.autocast("cpu" if weight.is_meta else weight.device.type, enabled=False):
            for name in names:
                merge_weight = partial(self._merge_weight, name, dtypes.get("adapter"))
                if layer.use_dora.get(name) and torch.is_grad_enabled():  # autograd would save the full-size sum
                    weight: Any = checkpoint(merge_weight, weight, use_reentrant=False)
                else:
                    weight = merge_weight(weight)
                if layer.lora_bias.get(name):
                    bias: Any = merged.get("bias", base_layer.bias)
                    merged["bias"] = (bias + layer.lora_B[name].bias * layer.scaling[name]).to(bias.dtype)
        return {self.weight_name: weight.to(base_weight.dtype), **merged}

    def assign_merged(self, names: Sequence[str], merged: Mapping[str, Tensor]) -> list[Tensor]:
        """Changes the base layer so that `merge_parameters(names)` gives `merged`, up to rounding.

        Returns:
            The parameters that were written. They include the magnitude of a DoRA adapter.
        """
        layer, base_layer = self.layer, self.layer.get_base_layer()
        weight, target = getattr(base_layer, self.weight_name), merged[self.weight_name]
        written, delta = [weight], sum(self._compute_delta(name, None) for name in names)
        if names and layer.use_dora.get(names[0]):  # with the magnitude at the norm, DoRA's factor is 1
            magnitude = layer.lora_magnitude_vector[names[0]]
            magnitude.weight.copy_(magnitude.get_weight_norm(target, 0, scaling=1))
            written.append(magnitude.weight)
        weight.copy_(target - delta)
        if "bias" in merged:
            biases = (layer.lora_B[name].bias * layer.scaling[name] for name in names if layer.lora_bias.get(name))
            written.append(base_layer.bias.copy_(merged["bias"] - sum(biases)))
        return written

    def find_channel_parameters(self, dim: int) -> list[tuple[Tensor, int]]:
        """Returns the parameters of all adapters, with their dimension, that match `dim` of the base weight."""
        if dim % self.layer.base_layer.weight.ndim == self._is_transposed():  # the output channels
            return [(parameter, 0) for parameter in self.layer.lora_B.parameters()]
        return [(parameter, 1) for parameter in self.layer.lora_A.parameters()]

    def _merge_weight(self, name: str, adapter_dtype: torch.dtype | None, weight: Tensor) -> Tensor:
        delta = self._compute_delta(name, adapter_dtype)
        if self.layer.use_dora.get(name):
            return (self._compute_dora_factor(name, weight, delta) * (weight + delta)).to(weight.dtype)
        return (weight + delta).to(weight.dtype)

    def _compute_delta(self, name: str, dtype: torch.dtype | None) -> Tensor:
        layer = self.layer
        is_gathered = self.kind == "embedding" or not is_sharded(layer.lora_A[name])
        if self.kind in ("conv", "parameter") or (dtype is None and is_gathered):
            return layer.get_delta_weight(name)
        if self.kind == "embedding":
            factors = layer.lora_embedding_B[name], layer.lora_embedding_A[name]
        else:
            factors = self._gather_weight(layer.lora_B[name]), self._gather_weight(layer.lora_A[name])
        dtype = dtype or factors[0].dtype
        assert dtype is not None
        compute_dtype = torch.promote_types(dtype, torch.float32) if factors[0].is_cpu else dtype
        delta = factors[0].to(dtype).to(compute_dtype) @ factors[1].to(dtype).to(compute_dtype)
        return ((delta.T if self.kind == "embedding" or layer.fan_in_fan_out else delta) * layer.scaling[name]).to(
            dtype
        )

    def _gather_weight(self, linear: Any) -> Tensor:
        """Returns the weight of a linear without bias. FSDP gathers that of a unit only while the unit is called."""
        if not is_sharded(linear):
            return linear.weight
        identity = torch.eye(linear.in_features, dtype=linear.weight.dtype, device=self.layer.base_layer.weight.device)
        return linear(identity).T.contiguous()

    def _compute_dora_factor(self, name: str, weight: Tensor, delta: Tensor) -> Tensor:
        """Returns magnitude / norm per output channel, shaped for the weight. As in PEFT, the norm has no gradient."""
        magnitude, is_transposed = self.layer.lora_magnitude_vector[name], self._is_transposed()
        norm = magnitude.get_weight_norm(weight, delta.T if is_transposed else delta, scaling=1).detach()
        return (magnitude.weight / norm).view((1, -1) if is_transposed else (-1, *[1] * (weight.ndim - 1)))

    def _is_transposed(self) -> bool:
        return self.kind == "linear" and self.layer.fan_in_fan_out

    def add_dropout_noise(self, result: Tensor, x: Tensor, names: Sequence[str]) -> Tensor:
        """Adds to the merged layer's `result` what `lora_dropout` changes: (merged - base weight)(dropout(x) - x)."""
        layer = self.layer
        for name in names if self.kind != "embedding" else ():  # PEFT applies no dropout to an embedding
            dropout = layer.lora_dropout[name]
            if isinstance(dropout, nn.Identity) or not dropout.training:
                continue
            lora_a, lora_b = layer.lora_A[name], layer.lora_B[name]
            x = layer._cast_input_dtype(x, lora_a.weight.dtype)
            noise = dropout(x) - x
            hidden = lora_a(noise)
            term = lora_b(hidden) - lora_b(torch.zeros_like(hidden)) if layer.lora_bias.get(name) else lora_b(hidden)
            term = term * layer.scaling[name]
            if layer.use_dora.get(name):
                term = self._scale_dora_noise(name, noise, term)
            result = (result + term).to(result.dtype)
        return result

    def _scale_dora_noise(self, name: str, noise: Tensor, lora_term: Tensor) -> Tensor:
        base_layer = self.layer.base_layer
        weight = base_layer.weight
        with torch.autocast(weight.device.type, enabled=False):
            factor = self._compute_dora_factor(name, weight, self._compute_delta(name, None).detach())
        if self.kind == "conv":
            base_term, factor = base_layer._conv_forward(noise.to(weight.dtype), weight, None), factor.squeeze(1)
        else:
            base_term = F.linear(noise.to(weight.dtype), weight.T if self._is_transposed() else weight)
            factor = factor.flatten()
        return (factor - 1) * base_term + factor * lora_term
