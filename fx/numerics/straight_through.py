"""The straight-through estimator, which gives a non-differentiable function the gradient of the identity."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class StraightThroughEstimator(torch.autograd.Function):
    """`apply(function, *tensors)` returns `function(*tensors)`, and passes the gradient of output i to tensor i.

    `function` runs without autograd. It returns one tensor, or a tuple with one output for each input tensor.
    """

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], *tensors: Tensor) -> Any:
        """Calls `function`. The output for a tensor that requires no gradient is not differentiable."""
        outputs = function(*tensors)
        if len(tensors) > 1:
            ctx.set_materialize_grads(False)
            pairs = zip(outputs, ctx.needs_input_grad[1:], strict=True)
            ctx.mark_non_differentiable(*(output for output, needs_grad in pairs if not needs_grad))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        """Returns the output gradients unchanged."""
        return None, *gradients
