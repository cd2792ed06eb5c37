"""The interface of a target."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, ClassVar

from torch import nn

from ..numerics import Format, FormatSpec, Role, parse_format

HADAMARD_REASON = "only vLLM applies the Hadamard transform"


class Target:
    """A runtime that serves a quantized model. This base class has the limits of onnxruntime.

    Attributes:
        name: The value of the `target` option.
        op_kinds: The kinds of op that the runtime quantizes, in whole groups only. None stands for any op and width.
        weight_candidates: The formats that an error message may suggest for weights.
        activation_candidates: The same for activations.
        vocabulary_format: The default format of the embedding and the head of a model with quantized weights.
    """

    op_kinds: ClassVar[tuple[str, ...] | None] = None
    weight_candidates: ClassVar[tuple[FormatSpec, ...]] = ("mxfp4", "mxfp8")
    activation_candidates: ClassVar[tuple[FormatSpec, ...]] = (None, "mxfp4", "mxfp8")
    vocabulary_format: ClassVar[str | None] = None

    def __init__(self, name: str) -> None:
        self.name = name

    def parse_format(self, spec: FormatSpec, role: Role) -> Format:
        """Parses `spec`, with the runtime's numerics for the options that it omits."""
        fmt = parse_format(spec, role)
        if isinstance(spec, Format) or fmt.element is None:
            return fmt
        items = spec.items() if isinstance(spec, Mapping) else [("format", spec)]
        provided = {str(key).strip().lower(): value for key, value in items if value is not None}
        return parse_format(self.get_default_options(fmt, provided, role) | provided, role)

    def get_default_options(self, fmt: Format, provided: Mapping[str, Any], role: Role) -> dict[str, Any]:
        """Returns the runtime's options for `fmt`, which was parsed from the options `provided`."""
        return {}

    def adapt_expert_input(self, fmt: Format) -> Format:
        """Returns the format of an expert's input, where other linears have `fmt`."""
        return fmt

    def get_unsupported_reason(self, weight: Format, activation: Format, kind: str = "linear") -> str | None:
        """Returns why the runtime doesn't compute an op of `kind` with these formats, or None if it does."""
        return HADAMARD_REASON if weight.hadamard or activation.hadamard else None

    def parse_kv_cache_format(self, spec: FormatSpec) -> Format:
        """Parses the format of attention's keys and values, or raises a ValueError if the runtime lacks it."""
        return self.parse_format(spec, "activation")

    def validate_model(self, model: nn.Module) -> None:
        """Raises a ValueError if the runtime can't load the architecture of `model`."""

    def get_float_reason(self, model: nn.Module, name: str, module: nn.Module) -> str | None:
        """Returns why the runtime has no quantized form of `module`, the submodule `name` of `model`."""
        return None

    def get_fused_group(self, path: str) -> list[str]:
        """Returns the paths of the linears that the runtime may concatenate with the one at `path`, which it lists."""
        return [path]

    def get_alternatives(self) -> Sequence["Target"]:
        """Returns the targets for the same runtime on other hardware."""
        return []

    def validate_formats(self, weight: Format, activation: Format, kind: str = "linear", path: str = "") -> None:
        """Raises a ValueError that names the nearest supported setting, if these formats are not supported."""
        if weight.is_identity and activation.is_identity:
            return
        reason = self.get_unsupported_reason(weight, activation, kind)
        if reason is None:
            return
        weights = [(spec, self.parse_format(spec, "weight")) for spec in self.weight_candidates]
        inputs = [(spec, self.parse_format(spec, "activation")) for spec in self.activation_candidates]
        settings = product([*weights, (weight.to_spec(), weight)], inputs)
        distances = {
            f"weights={weight_spec!r}, activations={input_spec!r}": 3 * _get_distance(weight, new_weight)
            + _get_distance(activation, new_input)
            for (weight_spec, new_weight), (input_spec, new_input) in settings
            if not new_weight.is_identity and not self.get_unsupported_reason(new_weight, new_input, kind)
        }
        message = (
            f"target={self.name!r} can't serve {f'{path} with ' if path else ''}weights {weight} and activations "
            f"{activation}: {reason}. The nearest setting that it serves is {min(distances, key=distances.__getitem__)}"
        )
        if names := [
            repr(target.name)
            for target in self.get_alternatives()
            if not target.get_unsupported_reason(weight, activation, kind)
        ]:
            message += f"; target={' or '.join(names)} serves this one"
        raise ValueError(message)


def _get_distance(fmt: Format, other: Format) -> float:
    """Returns how much two formats differ: mostly by element width, then by element type and scaling."""
    if fmt.element is None or other.element is None:
        return 0 if fmt.element is other.element else 2.5
    differences = [
        (fmt.granularity, fmt.block_size) != (other.granularity, other.block_size),
        fmt.granularity != other.granularity,
        fmt.symmetric != other.symmetric,
        fmt.is_static != other.is_static,
        fmt.hadamard != other.hadamard,
        fmt != other,
    ]
    is_other_type = type(fmt.element) is not type(other.element)
    return abs(fmt.element.bits - other.element.bits) + is_other_type + 0.2 * sum(differences)
