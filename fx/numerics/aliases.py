"""Aliases of format names, including dmx-compressor's, as canonical names with options."""

import re
from typing import Any

SYNONYMS = {
    "same": "none",
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "fp8": "fp8_e4m3",
    "fp4": "fp4_e2m1",
    "float8_e4m3fn": "fp8_e4m3",
    "float8_e5m2": "fp8_e5m2",
    "mxfp8": "mxfp8_e4m3",
    "mxfp4_e2m1": "mxfp4",
    "afloat8": "fp[1|4|3,7](_n)",
    "bfloat8": "fp[1|5|2,15](_n)",
}


def _parse_rounding_flag(flag: str) -> dict[str, str]:
    if flag not in "ns":
        raise ValueError("rounding is to nearest (N) or stochastic (S)")
    return {"rounding": "stochastic"} if flag == "s" else {}


def resolve_alias(name: str) -> tuple[str, dict[str, Any]]:
    """Returns the canonical name for a lower-case `name`, and the options that the alias implies."""
    name = SYNONYMS.get(name, name)
    if match := re.fullmatch(r"(mxfp\d+_e\dm\d+)k(\d+)|(mxint\d+)(?:_k|\{)(\d+)\}?", name):
        return resolve_alias(match[1] or match[3])[0], {"block_size": match[2] or match[4]}
    if match := re.fullmatch(r"(mxfp\d+)\[(e\dm\d+)\]\{(\d+)\}", name):
        return resolve_alias(f"{match[1]}_{match[2]}k{match[3]}")
    if match := re.fullmatch(r"(bfp\d+)(a?)_(\d+)", name):
        return match[1], {"block_size": match[3], "narrow": not match[2]}
    if match := re.fullmatch(r"bfp\[(\d+)\|8\]\{(\d+)\}\(([s_])(\w)\)", name):
        return f"bfp{int(match[1]) + 8}", {
            "block_size": match[2],
            "narrow": match[3] == "s",
            **_parse_rounding_flag(match[4]),
        }
    if match := re.fullmatch(r"(sbfp\d+)_(\d+)(?:_(\d+))?", name):
        return match[1], {"block_size": match[2], "scale_format": f"fp[0|4|4,{match[3] or 7}](fn)"}
    if match := re.fullmatch(r"sbfp<xp\[(\d+),0\]\(cs(\w)\)><(.+)>\{(\d+)\}", name):
        return f"sbfp{int(match[1]) + 8}", {
            "block_size": match[4],
            "scale_format": match[3],
            **_parse_rounding_flag(match[2]),
        }
    if match := re.fullmatch(r"xp\[(\d+),([-+]?\d+)\]\(([c_])([s_])(\w)\)", name):
        if match[3] != "c":
            raise ValueError("fixed point always saturates: write C as the first flag")
        return "fixed", {
            "bits": match[1],
            "fraction_bits": match[2],
            "narrow": match[4] == "s",
            **_parse_rounding_flag(match[5]),
        }
    if match := re.fullmatch(r"fp\[([01])\|(\d)\|(\d+),(-?\d+)\]\(([f_])(\w)\)", name):
        return "float", {
            "exponent_bits": match[2],
            "mantissa_bits": match[3],
            "bias": match[4],
            "specials": "ieee" if match[2] == "8" else "none",  # a larger exponent would overflow float32
            "subnormals": match[5] != "f",
            "signed": match[1] == "1",
            **_parse_rounding_flag(match[6]),
        }
    if match := re.fullmatch(r"fixed(\d+)[._](\d+)", name):
        return "fixed", {"bits": match[1], "fraction_bits": match[2]}
    return name, {}


def resolve_sparsity_alias(spec: str) -> str | float | None:
    """Returns "n:m" or the fraction of zeros for a lower-case `spec`, which may use dmx-compressor's syntax."""
    if match := re.fullmatch(r"btopk\{(\d+:\d+),-?1\}\(u\)", spec):
        return match[1]
    if match := re.fullmatch(r"btk(\d+)_(\d+)_[lf]d", spec):
        return f"{match[2]}:{match[1]}"
    if match := re.fullmatch(r"topk\{(\d*\.?\d+)\}\(u\)", spec):
        return 1 - float(match[1])
    return None if spec in ("none", "dense") else spec
