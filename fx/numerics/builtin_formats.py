"""The built-in formats: for each family of names, its element type, scaling rule and options."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .dtypes import FLOATS, Element, Float, Integer
from .formats import Format, Role
from .options import FormatOptions, validate_option
from .scaling import (
    MX_SCALE_RULES,
    AbsmaxScaling,
    AsymmetricScaling,
    MinOffsetScaling,
    PowerOfTwoScaling,
    ScaledBlockScaling,
    SignedAbsmaxScaling,
    SymmetricScaling,
    TwoLevelScaling,
)

MAX_HADAMARD_SIZE = 1024
_GGUF_FORMATS = {
    "q4_0": Format(Integer(4), SignedAbsmaxScaling(), "group", 32),
    "q4_1": Format(Integer(4, signed=False), MinOffsetScaling(), "group", 32),
    "q8_0": Format(Integer(8, narrow=True), AbsmaxScaling(), "group", 32),
}
BUILTIN_NAMES = (
    *(f"int{bits}" for bits in range(2, 9)),
    *FLOATS,
    *("mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e3m2", "mxfp6_e2m3", "mxfp4", "mxint8", "mxint6", "mxint4", "nvfp4"),
    *_GGUF_FORMATS,
    *("bfp12", "bfp14", "bfp16", "bfp24", "sbfp12", "fixed", "float", "none"),
)


def _create_float_element(name: str, options: FormatOptions) -> Float | None:
    if name in FLOATS:
        base = FLOATS[name]
    else:
        if name == "float":
            exponent, mantissa = options.get("exponent_bits"), options.get("mantissa_bits")
        elif match := re.fullmatch(r"(?:fp(\d+)_)?e(\d+)m(\d+)", name):
            exponent, mantissa = validate_option("exponent_bits", match[2]), validate_option("mantissa_bits", match[3])
            if match[1] and int(match[1]) != 1 + exponent + mantissa:
                raise ValueError(
                    f"a sign, {exponent} exponent bits and {mantissa} mantissa bits are not {match[1]} bits"
                )
        else:
            return None
        standard_floats = {(element.exponent_bits, element.mantissa_bits): element for element in FLOATS.values()}
        specials = "ieee" if exponent == 8 or (exponent > 1 and exponent + mantissa >= 7) else "none"
        base = standard_floats.get((exponent, mantissa), Float(exponent, mantissa, 2 ** (exponent - 1) - 1, specials))
    keys = ("bias", "specials", "subnormals", "signed")
    element = replace(base, **{key: options.get(key, getattr(base, key)) for key in keys})
    if not 1 - element.bias <= element.max_exponent <= 127:
        raise ValueError(
            f"with bias={element.bias} and specials={element.specials!r} the format has no normal numbers, "
            "or exceeds float32"
        )
    return element


def _add_observer(fmt: Format, options: FormatOptions, default: str = "none") -> Format:
    observer = options.get("observer", default, always_serialize=fmt.tensor_scale)
    if observer == "none":
        return fmt
    if observer != "minmax" and fmt.granularity != "tensor" and not fmt.tensor_scale:
        raise ValueError(f"the {observer} observer gives one scale per tensor; use minmax for a finer granularity")
    percentile = options.get("percentile", 99.99) if observer == "percentile" else None
    momentum = options.get("momentum", None if observer == "minmax" else 0.9)
    return replace(fmt, observer=observer, percentile=percentile, momentum=momentum)


def _create_range_scaled_format(element: Element, options: FormatOptions, role: Role) -> Format:
    observer = validate_option("observer", options.provided.get("observer", "none"))
    if "block_size" in options.provided:
        default = "group"
    elif role == "bias" or (observer != "none" and (role == "activation" or observer != "minmax")):
        default = "tensor"
    else:
        default = "group" if role == "weight" and element.bits <= 4 else "row"
    choice = options.get("granularity", default)
    synonyms = {"token": "row", "sample": "row", "channel": "column" if role == "activation" else "row"}
    granularity: Any = synonyms.get(choice, choice)
    options.serialized["granularity"] = granularity
    if observer != "none" and role == "activation" and granularity in ("row", "group"):
        raise ValueError(f"a static activation scale is per tensor or per channel, not granularity={choice!r}")
    block_size = options.get("block_size", 32, always_serialize=True) if granularity == "group" else None
    symmetric = isinstance(element, Float) or options.get(
        "symmetric", role != "activation" and choice not in ("token", "sample"), always_serialize=True
    )
    if isinstance(element, Integer) and symmetric:
        element = replace(element, narrow=options.get("narrow", False))
    rule = (SymmetricScaling if symmetric else AsymmetricScaling)(options.get("scale_dtype", None))
    return _add_observer(Format(element, rule, granularity, block_size), options)


def _create_mx_format(element: Float, options: FormatOptions) -> Format:
    rule, block_size = MX_SCALE_RULES[options.get("scale_rule", "floor")], options.get("block_size", 32)
    hadamard = options.get("hadamard", False)
    if hadamard and (block_size.bit_count() != 1 or block_size > MAX_HADAMARD_SIZE):
        raise ValueError(f"hadamard=True needs a block_size that is a power of two up to {MAX_HADAMARD_SIZE}")
    return Format(element, rule, "group", block_size, hadamard=hadamard)


def _create_nvfp4_format(options: FormatOptions, role: Role) -> Format:
    block_size, has_tensor_scale = options.get("block_size", 16), options.get("tensor_scale", True)
    fmt = Format(FLOATS["fp4_e2m1"], TwoLevelScaling("tensor" if has_tensor_scale else None), "group", block_size)
    # A dynamic tensor scale would make the results of samples, and of tokens, depend on each other.
    return _add_observer(fmt, options, "minmax" if role == "activation" else "none") if has_tensor_scale else fmt


def _create_integer_block_format(
    family: str, bits: int, options: FormatOptions, parse_format: Callable[[Any], Format]
) -> Format:
    bits -= 0 if family == "mxint" else 8  # the name of a block float includes its 8 shared bits
    if not 2 <= bits <= 24:
        raise ValueError(f"elements have 2 to 24 bits, but this name gives them {bits}")
    block_size = options.get("block_size", 32 if family == "mxint" else 16)
    if family != "sbfp":
        return Format(Integer(bits, bits - 2, options.get("narrow", True)), PowerOfTwoScaling(), "group", block_size)
    scale_format = parse_format(options.get("scale_format", "fp[0|4|4,7](fn)"))
    if not isinstance(scale_format.element, Float) or scale_format != Format(scale_format.element):
        raise ValueError(f"scale_format must be a plain float format, not {scale_format}")
    if "scale_format" in options.serialized:
        options.serialized["scale_format"] = scale_format.to_spec()
    return Format(Integer(bits, 0, True), ScaledBlockScaling(scale_format.element), "group", block_size)


def create_builtin_format(
    name: str, options: FormatOptions, role: Role, parse_format: Callable[[Any], Format]
) -> Format | None:
    """Returns the built-in format for `name`, or None. `parse_format` parses an option that is itself a format."""
    if name == "none":
        return Format()
    if re.fullmatch(r"int[2-8]", name):
        return _create_range_scaled_format(Integer(int(name[3:])), options, role)
    if name in _GGUF_FORMATS:
        return _GGUF_FORMATS[name]
    if name == "fixed":
        return Format(Integer(options.get("bits"), options.get("fraction_bits"), options.get("narrow", False)))
    if name == "nvfp4":
        return _create_nvfp4_format(options, role)
    if match := re.fullmatch(r"(mxint|bfp|sbfp)(\d+)", name):
        return _create_integer_block_format(match[1], int(match[2]), options, parse_format)
    if name.startswith("mxfp"):
        element = _create_float_element("fp4_e2m1" if name == "mxfp4" else name[2:], options)
        return element and _create_mx_format(element, options)
    element = _create_float_element(name, options)
    if element and options.provided.keys() & {"granularity", "block_size", "observer"}:
        return _create_range_scaled_format(element, options, role)
    return element and Format(element)
