import math

import pytest
import torch
import torch.nn.functional as F

from composer_fx.fx.numerics import approximate, get_approximation, register_approximation


def test_base2_softmax():
    softmax = get_approximation("softmax", "Base2")
    x = torch.tensor([0.0, -1.0, -0.5, -math.inf]) * math.log(2)
    assert torch.allclose(softmax(x, 0), torch.tensor([1, 0.5, 0.75, 0]) / 2.25)
    x = torch.randn(9, 50) * 4
    assert (softmax(x, -1) / x.softmax(-1) - 1).abs().max() < 0.062  # the largest gap between 1 + f and 2**f


def test_polynomial_gelu_has_its_published_error():
    x = torch.linspace(-8, 8, 1001)
    assert (get_approximation("gelu", "polynomial")(x) - F.gelu(x)).abs().max() == pytest.approx(0.018, abs=5e-4)


def test_registered_approximation_uses_gradient_of_exact_op():
    register_approximation("gelu", "step")(lambda x: (x > 0).double())
    x = torch.randn(9, requires_grad=True)
    result = approximate(get_approximation("gelu", "step"), F.gelu(x), x)
    assert torch.equal(result, (x > 0).float())
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (result, F.gelu(x))))


def test_unknown_names():
    with pytest.raises(ValueError, match="did you mean 'base2'"):
        get_approximation("softmax", "base")
    with pytest.raises(ValueError, match="did you mean 'layer_norm'"):
        register_approximation("layernorm", "mine")
