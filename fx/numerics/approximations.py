"""Plug-in approximations of softmax, GELU and the norms, as low-precision hardware computes them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .options import make_unknown_name_error
from .straight_through import StraightThroughEstimator

Approximation = Callable[..., Tensor]

APPROXIMATE_OPS = ("softmax", "gelu", "layer_norm", "rms_norm", "group_norm")
_REGISTRY: dict[str, dict[str, Approximation]] = {op: {} for op in APPROXIMATE_OPS}


def _get_op_registry(op: str) -> dict[str, Approximation]:
    if op not in _REGISTRY:
        raise make_unknown_name_error("op to approximate", op, _REGISTRY)
    return _REGISTRY[op]


def register_approximation(op: str, name: str) -> Callable[[Approximation], Approximation]:
    """Returns a decorator that registers an approximation, which need not be differentiable.

    The function is called as softmax(x, dim), gelu(x), layer_norm(x, shape, weight, bias, eps),
    rms_norm(x, shape, weight, eps) or group_norm(x, groups, weight, bias, eps). A weight or bias may be None.

    Args:
        op: The op to approximate.
        name: The name by which a rule selects the approximation.

    Raises:
        ValueError: If `op` is not one of those five.
    """
    registry = _get_op_registry(op)

    def register_function(function: Approximation) -> Approximation:
        registry[name.lower()] = function
        return function

    return register_function


def get_approximation(op: str, name: str) -> Approximation:
    """Returns the approximation of `op` that is registered under `name`, or raises a ValueError."""
    registry = _get_op_registry(op)
    if name.lower() not in registry:
        raise make_unknown_name_error(f"approximation of {op}", name, registry)
    return registry[name.lower()]


def approximate(function: Approximation, exact: Tensor, *args: Any) -> Tensor:
    """Returns the value of `function(*args)`, with the dtype and the gradient of the exact op's result."""
    with torch.no_grad():
        value = function(*args)
    return StraightThroughEstimator.apply(lambda _: value.to(exact.dtype, copy=True), exact)  # pyright: ignore[reportReturnType]


@register_approximation("softmax", "base2")
def base2_softmax(x: Tensor, dim: int) -> Tensor:
    """Softmax with a piecewise linear exponential: 2**(n + f) is approximated by 2**n * (1 + f)."""
    x = x.float()
    power = ((x - x.amax(dim, keepdim=True)) * math.log2(math.e)).clamp(min=-200)  # 2**-200 is 0: masks stay exact
    exponent = power.floor()
    weights = torch.exp2(exponent) * (1 + power - exponent)
    return weights / weights.sum(dim, keepdim=True)


@register_approximation("gelu", "polynomial")
def polynomial_gelu(x: Tensor) -> Tensor:
    """GELU with a quadratic approximation of erf, the i-GELU of I-BERT (Kim et al., 2021)."""
    erf = 1 - 0.2888 * ((x.abs() / math.sqrt(2)).clamp(max=1.769) - 1.769).square()
    return x * 0.5 * (1 + x.sign() * erf)
