"""llama.cpp's block formats against the `gguf` package, bit for bit."""

import numpy as np
import pytest
import torch

from composer_fx.fx.numerics import encode, parse_format, quantize

from .oracles import DTYPES, assert_same_bits, create_edge_case_rows

gguf = pytest.importorskip("gguf")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q8_0"])
def test_values_codes_and_scales_match_gguf(name, dtype):
    ties = torch.cat([torch.randint(-2 * limit, 2 * limit + 1, (20, 64)) / 2 for limit in (8, 127)])
    ties[:20, ::32], ties[20:, ::32] = 8, -127
    near_ties = [torch.nextafter(ties, ties * factor) for factor in (0, 2)]
    random_rows = torch.randn(500, 64) * torch.randn(500, 1).exp()
    x = torch.cat([create_edge_case_rows(dtype), ties, *near_ties, random_rows, torch.ones(1, 64)]).to(dtype)
    quantization_type = gguf.GGMLQuantizationType[name.upper()]
    expected_bytes = gguf.quantize(x.float().numpy(), quantization_type)
    expected_values = torch.from_numpy(gguf.dequantize(expected_bytes, quantization_type)).to(dtype)
    assert_same_bits(quantize(x, name), expected_values)

    encoded = encode(x, parse_format(name))
    codes = encoded.codes.view(-1, 32).numpy()
    if name != "q8_0":
        codes = (codes + (8 if name == "q4_0" else 0)).view(np.uint8)
        codes = codes[:, :16] | (codes[:, 16:] << 4)
    qparams = [qparam.half().view(-1, 1).numpy() for qparam in encoded.scales if qparam is not None]
    actual_bytes = np.concatenate([array.view(np.uint8) for array in (*qparams, codes)], axis=1)
    assert np.array_equal(actual_bytes.ravel(), expected_bytes.ravel())
