"""The cast of a single row gives the bits of the general cast."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from composer_fx import fx


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("name", ["int8", "int3"])
@given(values=st.lists(st.floats(-4, 4, width=32) | st.integers(-255, 255), max_size=9), exponent=st.integers(-90, 85))
def test_single_row_cast_equals_cast(name, symmetric, values, exponent):
    fmt = fx.parse_format({"format": name, "symmetric": symmetric, "granularity": "row"}, "activation")
    for row in (torch.tensor([*values, 0.5]), torch.randn(1, 1, 512), -torch.rand(1, 16)[:, ::2]):
        tensor = row * 2.0**exponent
        actual, expected = fx.Quantizer(fmt).cast_token(tensor), fx.cast(tensor, fmt)
        assert torch.equal(actual.view(torch.int32), expected.view(torch.int32))


def test_other_tensors_and_formats_are_declined():
    quantizer = fx.Quantizer(fx.parse_format("int8", "activation"))
    tensors = [torch.ones(4).half(), torch.ones(2, 4), torch.ones(4, requires_grad=True), torch.ones(0), torch.ones(())]
    tensors += [torch.tensor([0, value]) for value in (0.0, 1e-40, -3e38, math.inf, math.nan)]
    assert all(quantizer.cast_token(tensor) is None for tensor in tensors)
    assert fx.Quantizer(fx.parse_format("mxint8", "activation")).cast_token(torch.ones(32)) is None
