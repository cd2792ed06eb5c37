"""The `even` scale rule against compressed-tensors, bit for bit."""

import pytest
import torch

from composer_fx.fx.numerics import encode, parse_format

from .oracles import DTYPES, create_scale_boundary_rows

mxfp_utils = pytest.importorskip("compressed_tensors.quantization.utils.mxfp_utils")


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("name", ["mxfp4", "mxfp6_e2m3"])
def test_even_scale_rule(name, dtype):
    fmt = parse_format({"format": name, "scale_rule": "even"})
    x = create_scale_boundary_rows(fmt.element.largest, dtype)
    biased_exponents = mxfp_utils.generate_mx_scales(x.view(-1, 2, 32).abs().amax(-1), fmt.element.bits)
    assert torch.equal(encode(x, fmt).scales.scale, torch.exp2(biased_exponents.float() - 127))
