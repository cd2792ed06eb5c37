import json
import pickle

import pytest

from composer_fx.fx.numerics import Format, Integer, parse_format, register_format
from composer_fx.fx.numerics.builtin_formats import BUILTIN_NAMES

from .oracles import FORMAT_SPECS


@pytest.mark.parametrize(
    ("spec", "role", "printed"),
    [
        ("int8", "weight", "int8(row)"),
        ("int4", "weight", "int4(group 32)"),
        ("int4", "activation", "int4(row, asymmetric)"),
        ("int4", "bias", "int4(tensor)"),
        ("nvfp4", "weight", "nvfp4"),
        ("nvfp4", "activation", "nvfp4(static minmax)"),
        ({"format": "int8", "observer": "histogram"}, "activation", "int8(tensor, asymmetric, static histogram)"),
        ({"format": "int8", "granularity": "channel"}, "activation", "int8(column, asymmetric)"),
        ({"format": "mxfp4", "rounding": "stochastic"}, "activation", "mxfp4(rounding=stochastic)"),
    ],
)
def test_role_selects_defaults(spec, role, printed):
    fmt = parse_format(spec, role)
    assert str(fmt) == printed
    assert parse_format(fmt.to_spec()) == parse_format(fmt.to_spec(), role) == fmt


@pytest.mark.parametrize(
    "spec", [*FORMAT_SPECS, *sorted(set(BUILTIN_NAMES) - {"fixed", "float"}), "SBFP12_16_9"], ids=str
)
def test_formats_are_plain_values(spec):
    fmt = parse_format(spec)
    assert {fmt} == {pickle.loads(pickle.dumps(fmt)), parse_format(json.loads(json.dumps(fmt.to_spec())))}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (" MxFp4 ", "mxfp4"),
        ({"Name": "INT4", "Group_Size": "64", "symmetric": "true"}, {"format": "int4", "block_size": 64}),
        ({"format": "int8", "granularity": "Per-Channel", "sparsity": None}, "int8"),
        ({"format": "float", "exponent_bits": 5, "mantissa_bits": 10}, "fp16"),
        ("e4m3", "fp8_e4m3"),
        ("SAME", None),
        ("MXFP4_E2M1K32", "mxfp4"),
        ("MXFP8[E5M2]{64}", {"format": "mxfp8_e5m2", "block_size": 64}),
        ("MXINT8{32}", "mxint8"),
        ("BFP16_32", "mxint8"),
        ("BFP[4|8]{128}(_N)", "BFP12A_128"),
        ("SBFP<XP[4,0](CSN)><FP[0|4|4,7](FN)>{16}", "sbfp12"),
        ("XP[8,+4](C_S)", {"format": "fixed8.4", "rounding": "stochastic"}),
        ("AFLOAT8", {"format": "e4m3", "specials": "none"}),
        ({"sparsity": "BTOPK{2:8,-1}(U)"}, {"sparsity": "BTK8_2_LD"}),
        ({"sparsity": "TOPK{0.75}(U)"}, {"sparsity": "25e-2"}),
    ],
)
def test_aliases_parse_to_equal_formats(one, other):
    assert parse_format(one) == parse_format(other)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("mxpf4", "did you mean 'mxfp4'"),
        ("int9", "unknown format"),
        ("", "unknown format"),
        (4, "a name or a mapping"),
        ({"group_size": 4}, "needs the key 'format'"),
        ({"format": "int4", "symetric": True}, "did you mean 'symmetric'"),
        ({"format": "int4", "granularity": "tokn"}, "did you mean 'token'"),
        ({"format": "int4", "group_size": 0}, "greater than or equal to 1"),
        ({"format": "int4", "group_size": True}, "must be a number"),
        ({"format": "int4", "group_size": 8, "block_size": 8}, "given twice"),
        ({"format": "int4", "granularity": "tensor", "group_size": 8}, "no effect"),
        ({"format": "mxfp4", "observer": "minmax"}, "no effect"),
        ({"format": "int8", "observer": "minmax", "granularity": "token"}, "per tensor or per channel"),
        ({"format": "int8", "observer": "percentile", "granularity": "channel"}, "one scale per tensor"),
        ({"format": "int8", "sparsity": "2:4"}, "only weights"),
        ({"format": "fixed", "bits": 8}, "'fraction_bits' is required"),
        ({"format": "e8m3", "bias": 0}, "exceeds float32"),
        ({"format": "sbfp12", "scale_format": "int8"}, "plain float"),
        ("fp8_e4m4", "not 8 bits"),
        ("bfp8", "2 to 24 bits"),
        ("XP[8,0](CSU)", "nearest"),
    ],
)
def test_invalid_formats_raise_errors(spec, message):
    with pytest.raises(ValueError, match=message):
        parse_format(spec, "activation")


@pytest.mark.parametrize("sparsity", [124, "4:2", "0:4", 1.0, -0.5, "half"])
def test_invalid_sparsity_raises_error(sparsity):
    with pytest.raises(ValueError, match="in quotes"):
        parse_format({"sparsity": sparsity})


@pytest.mark.parametrize("name", ["int4", "FP8", "e3m4", "fixed8_4", "my format", ""])
def test_builtin_or_malformed_name_cannot_be_registered(name):
    with pytest.raises(ValueError, match=r"built-in|letters, digits"):
        register_format(name)


def test_registered_format_is_validated(monkeypatch):
    monkeypatch.setattr("composer_fx.fx.numerics.parsing._registered_formats", {})
    register_format("mine")(lambda options, role: Format(Integer(4), block_size=options.get("block_size", None)))
    assert parse_format({"format": "Mine", "rounding": "stochastic"}).rounding == "stochastic"
    with pytest.raises(ValueError, match="only 'group' has a size"):
        parse_format({"format": "mine", "group_size": 8})
    with pytest.raises(ValueError, match="no effect"):
        parse_format({"format": "mine", "observer": "minmax"})
