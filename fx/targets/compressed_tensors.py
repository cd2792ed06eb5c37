"""The settings that transformers and vLLM serve from a compressed-tensors checkpoint.

`make test-vllm` compares `VllmTarget` with the schemes and kernels that vLLM selects.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..adapters import split_into_checkpoint_tensors
from ..numerics import FLOATS, Format, FormatSpec, Integer, PowerOfTwoScaling, RangeScaling, Role, parse_format
from .base import Target

GPU_NAMES = ("a100", "h100", "b200")
# The sibling linears that vLLM's models concatenate (their `packed_modules_mapping`).
_FUSED_NAMES = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def get_fused_group(path: str) -> list[str]:
    """Returns the paths of the linears that vLLM concatenates, if they exist, with the one at `path`, included."""
    name = path.rpartition(".")[2]
    names = next((names for names in _FUSED_NAMES if name in names), (name,))
    return [path.removesuffix(name) + sibling for sibling in names]


def get_format_family(fmt: Format) -> str | None:
    """Returns "int", "fp8", "nvfp4", "mxfp4" or "mxfp8", or None if compressed-tensors has no such format."""
    element, rule = fmt.element, fmt.scaling_rule
    is_fp4, is_fp8 = element == FLOATS["fp4_e2m1"], element == FLOATS["fp8_e4m3"]
    if isinstance(rule, RangeScaling) and fmt.granularity != "column":
        if isinstance(element, Integer) and element.signed and element.bits <= 8 and not element.fraction_bits:
            return "int"
        return "fp8" if is_fp8 else None
    if isinstance(rule, PowerOfTwoScaling) and fmt.block_size == 32:
        return "mxfp4" if is_fp4 else "mxfp8" if is_fp8 else None
    return "nvfp4" if is_fp4 and rule.tensor_scale == "tensor" and fmt.block_size == 16 else None


def is_kv_cache_format(fmt: Format) -> bool:
    """Returns whether `fmt` is FP8 with one static scale, as the KV caches of vLLM and transformers are."""
    return get_format_family(fmt) == "fp8" and fmt.is_static and fmt.granularity == "tensor"


class _CompressedTensorsTarget(Target):
    op_kinds = ("linear", "experts", "kv_cache")
    weight_candidates = ("int4", "int8", "fp8", "nvfp4", "mxfp4", "mxfp8")
    activation_candidates = (None, "int8", "fp8", "nvfp4", "mxfp4", "mxfp8")
    mxfp4_scale_rule = "even"

    def get_default_options(self, fmt: Format, provided: Mapping[str, Any], role: Role) -> dict[str, Any]:
        if not fmt.is_scaled and fmt.element == FLOATS["fp8_e4m3"]:
            return {"granularity": "row"}
        family = get_format_family(fmt)
        if role == "activation" and family in ("mxfp4", "mxfp8"):
            return {"scale_rule": self.mxfp4_scale_rule if family == "mxfp4" else "rceil"}
        return {}

    def parse_kv_cache_format(self, spec: FormatSpec) -> Format:
        fmt = parse_format(spec, "activation")
        if not fmt.is_scaled and fmt.element == FLOATS["fp8_e4m3"]:
            fmt = parse_format({"format": fmt.name, **dict(fmt.options), "observer": "minmax"}, "activation")
        if not fmt.is_identity and not is_kv_cache_format(fmt):
            raise ValueError(
                f"target={self.name!r} can't serve a KV cache in {fmt}. The nearest setting that it serves is "
                "input='fp8', which has one static scale per tensor"
            )
        return fmt

    def get_float_reason(self, model: nn.Module, name: str, module: nn.Module) -> str | None:
        if isinstance(module, nn.Linear):
            return None
        stacks = {key: value for key, value in module.named_parameters(name, recurse=False) if value.ndim == 3}
        if stacks and "experts" in name.split("."):
            chunks = [
                chunk
                for key, value in stacks.items()
                for chunk in split_into_checkpoint_tensors(model, key, torch.empty(value.shape, device="meta")).values()
            ]
            return None if all(chunk.ndim == 2 for chunk in chunks) else "its checkpoint has no matrix per expert"
        return f"compressed-tensors packs nn.Linear and experts, not {type(module).__name__}"

    def _matches_runtime_format(self, activation: Format) -> bool:
        """Returns whether an MX or NVFP4 `activation` has the scale rule that the runtime applies."""
        family = get_format_family(activation)
        if family == "nvfp4":
            return activation.is_static
        return (
            family in ("int", "fp8") or activation.scaling_rule == self.parse_format(family, "activation").scaling_rule
        )


class TransformersTarget(_CompressedTensorsTarget):
    """transformers, which dequantizes the weights and simulates the activation formats."""

    def adapt_expert_input(self, fmt: Format) -> Format:
        """Returns the identity format: transformers doesn't quantize the inputs of fused experts."""
        return Format()

    def get_unsupported_reason(self, weight: Format, activation: Format, kind: str = "linear") -> str | None:
        """Accepts the formats that compressed-tensors has."""
        if reason := super().get_unsupported_reason(weight, activation, kind):
            return reason
        if not weight.is_identity and get_format_family(weight) is None:
            return "compressed-tensors has no such weight format"
        if activation.is_identity:
            return None
        if get_format_family(activation) is None:
            return "compressed-tensors has no such activation format"
        if getattr(activation.element, "narrow", False) or not self._matches_runtime_format(activation):
            return "compressed-tensors computes activation scales by another rule"
        return None


class VllmTarget(_CompressedTensorsTarget):
    """vLLM on the GPU that `name` ends with, or on each of `GPU_NAMES`."""

    mxfp4_scale_rule = "rceil"
    activation_candidates = (*_CompressedTensorsTarget.activation_candidates, {"format": "mxfp4", "hadamard": True})

    def get_default_options(self, fmt: Format, provided: Mapping[str, Any], role: Role) -> dict[str, Any]:
        """Weight scales fit the 16 bits in which kernels hold them. Activation scales are float32, over ±127."""
        options = super().get_default_options(fmt, provided, role)
        family = "fp8" if "granularity" in options else get_format_family(fmt)
        if family in ("int", "fp8"):
            options["scale_dtype"] = "fp32" if role == "activation" else "bf16"
        if family == "int" and role == "activation" and (fmt.symmetric or "symmetric" not in provided):
            options |= {"symmetric": True, "narrow": not fmt.is_static}
        return options

    def adapt_expert_input(self, fmt: Format) -> Format:
        """The MXFP4 kernel for experts has another scale rule than that for linears."""
        if get_format_family(fmt) != "mxfp4":
            return fmt
        return parse_format({"format": "mxfp4", "scale_rule": "even", "rounding": fmt.rounding}, "activation")

    def get_fused_group(self, path: str) -> list[str]:
        """Returns the paths of q, k and v, or of gate and up, for any one of them."""
        return get_fused_group(path)

    def get_alternatives(self) -> list["VllmTarget"]:
        """Returns a target for each GPU."""
        return [VllmTarget(f"vllm:{gpu}") for gpu in GPU_NAMES]

    @staticmethod
    def get_required_backend(weight: Format, activation: Format) -> str | None:
        """Returns the value of `--linear-backend`, if the default kernels change the format of the activations."""
        if get_format_family(weight) == "mxfp4" and activation.is_identity:
            return "marlin"
        is_w8a8 = weight.element is not None and weight.element.bits == 8 and weight.block_size is None
        return (
            "humming" if get_format_family(weight) == get_format_family(activation) == "int" and not is_w8a8 else None
        )

    def get_unsupported_reason(self, weight: Format, activation: Format, kind: str = "linear") -> str | None:
        """Accepts the formats whose codes and scales every selected GPU uses as they were trained."""
        family, gpu = get_format_family(weight), self.name.partition(":")[2]
        if family is None:
            return "its weights are int2 to int8, fp8, nvfp4, mxfp4 or mxfp8"
        gpus = {gpu} if gpu else set(GPU_NAMES)
        if weight.hadamard != activation.hadamard or (weight.hadamard and kind == "experts"):
            return "its Hadamard transform applies to both the weight and the input of a linear, and not to experts"
        if weight.is_static and (weight.granularity == "tensor" or family == "nvfp4"):
            return "fused linears share a tensor scale, so weights can't have an observer"
        if family == "fp8" and weight.block_size is not None:
            return "fp8 weights have one scale per channel or per tensor"
        if family == "int" and weight.block_size not in (None, 32, 64, 128):
            return "group_size is 32, 64 or 128"
        if activation.is_identity:
            if family == "mxfp4" and not gpu:
                return "on H100 and B200, its default kernels quantize the activations of mxfp4 weights"
            if family == "mxfp8" and "b200" in gpus:
                return "B200 quantizes the activations of mxfp8 weights"
            return _get_weight_only_reason(weight) if family in ("int", "fp8") else None
        if get_format_family(activation) != family:
            return "activations are floats, or have the weights' type"
        if family == "int":
            return self._get_integer_reason(weight, activation, kind)
        if excluded := gpus - ({"h100", "b200"} if family == "fp8" else {"b200"}):
            return f"on {' and '.join(sorted(map(str.upper, excluded)))}, {family} weights get 16-bit activations"
        if family == "fp8":
            return _get_activation_scale_reason(activation, kind)
        is_expert_format = kind == "experts" and activation == self.adapt_expert_input(activation)
        if (family == "mxfp4" and is_expert_format) or self._matches_runtime_format(activation):
            return None
        return "it computes activation scales by another rule"

    def _get_integer_reason(self, weight: Format, activation: Format, kind: str) -> str | None:
        assert isinstance(activation.element, Integer)
        if activation.element.bits != 8:
            return "integer activations have 8 bits"
        if activation.symmetric and not activation.is_static and not activation.element.narrow:
            return "it divides symmetric activations by 127, which is narrow=True"
        if self.get_required_backend(weight, activation):
            if activation.is_static or not activation.symmetric or kind == "experts":
                return "weights in groups or below 8 bits take symmetric dynamic activations, and not in experts"
            if ":" not in self.name:
                return "its default kernels give weights in groups or below 8 bits 16-bit activations"
            return _get_weight_only_reason(weight) or _get_activation_scale_reason(activation, kind)
        if not weight.symmetric:
            return "W8A8 weights are symmetric"
        if kind == "experts" and (weight.granularity != "row" or not activation.symmetric):
            return "W8A8 experts have weight scales per channel, and symmetric activations"
        return _get_activation_scale_reason(activation, kind)


def _get_weight_only_reason(weight: Format) -> str | None:
    if weight.granularity == "tensor" and isinstance(weight.element, Integer):
        return "packed integer weights have scales per channel or per group"
    if weight.scaling_rule.scale_dtype != "bf16":  # pyright: ignore[reportAttributeAccessIssue]
        return "its kernels round the weight scales to 16 bits, which is scale_dtype='bf16'"
    return None


def _get_activation_scale_reason(activation: Format, kind: str) -> str | None:
    if activation.granularity != ("tensor" if activation.is_static else "row"):
        return "activation scales are dynamic per token, or static per tensor"
    return "experts have dynamic activation scales" if kind == "experts" and activation.is_static else None
