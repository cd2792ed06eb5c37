"""Zero gradients for a branch that didn't run. With None, DDP would hang and optimizers would skip a step."""

from typing import Any

import torch
from torch import Tensor, nn

GradientTargets = list[tuple[Tensor, bool]]  # each tensor, and whether its gradient is sparse


def list_gradient_targets(dense_sources: list[Any], sparse_sources: list[Any]) -> GradientTargets:
    """Returns the tensors that require a gradient, among the sources and the parameters of those that are modules."""
    targets = [(source, False) for source in dense_sources] + [(source, True) for source in sparse_sources]
    targets += [
        (parameter, isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse)
        for source in dense_sources
        if isinstance(source, nn.Module)
        for module in source.modules()
        for parameter in module.parameters(recurse=False)
    ]
    return [(value, is_sparse) for value, is_sparse in targets if isinstance(value, Tensor) and value.requires_grad]


def attach_zero_gradients(tensor: Tensor, targets: GradientTargets) -> Tensor:
    """Returns a copy of `tensor` whose backward pass gives each target a zero gradient."""
    return _ZeroGradients.apply(tensor, [is_sparse for _, is_sparse in targets], *[target for target, _ in targets])  # pyright: ignore[reportReturnType]


class _ZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sparse_flags: list[bool], *targets: Tensor) -> Tensor:
        # A leaf is kept for its strides and subclass. An activation isn't, so that its memory is freed.
        ctx.targets = [
            (target.shape, target.dtype, target.device) if torch.compiler.is_compiling() or target.grad_fn else target
            for target in targets
        ]
        ctx.sparse_flags = sparse_flags
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        return grad, None, *map(_create_zeros, ctx.targets, ctx.sparse_flags)


def _create_zeros(target: Any, is_sparse: bool) -> Tensor:
    if not isinstance(target, Tensor):
        return torch.zeros(target[0], dtype=target[1], device=target[2])
    if not is_sparse:
        return torch.zeros_like(target)
    indices = target.new_empty((1, 0), dtype=torch.int64)  # one sparse axis, as in an embedding's gradient
    return torch.sparse_coo_tensor(
        indices, target.new_empty((0, *target.shape[1:])), target.shape, check_invariants=False
    )
