"""The `select_formats` option: the weight formats from which a run chooses, and its budget of bits."""

from collections.abc import Mapping
from typing import Any

from ...numerics import Format, make_unknown_name_error
from .rules import Rules


def parse_format_budget(spec: Mapping[str, Any], rules: Rules) -> tuple[list[Format], float]:
    """Returns the formats, starting with `rules.weights`, and the average bits per weight.

    Raises:
        ValueError: If `spec` is invalid, or the target can't serve one of its formats.
    """
    if not isinstance(spec, Mapping):
        raise ValueError(f"select_formats is a mapping such as {{formats: [int8], average_bits: 4.5}}, not {spec!r}")
    if unknown_keys := spec.keys() - {"formats", "average_bits"}:
        raise make_unknown_name_error("select_formats key", min(unknown_keys), ("formats", "average_bits"))
    specs, average_bits = spec.get("formats", "int8"), spec.get("average_bits", 4.5)
    alternatives = map(rules.parse_weight_format, [specs] if isinstance(specs, str | Mapping) else specs)
    formats = list(dict.fromkeys([rules.weights, *alternatives]))
    bits = [fmt.element.bits for fmt in formats if fmt.element]
    if len(bits) < max(len(formats), 2):
        raise ValueError("select_formats needs `weights`, and at least one other number format in `formats`")
    if type(average_bits) not in (int, float) or not average_bits >= min(bits):
        raise ValueError(f"select_formats.average_bits must be a number from {min(bits)}, not {average_bits!r}")
    return formats, average_bits
