"""torch.nn modules as functions of their input, weight and bias, so that each of these can be quantized."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from ...graph import NODE_METADATA, NodeMetadata, get_node_metadata
from ..context import PassContext
from ..ops import create_get_attr, has_forward_of


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, module: Any) -> Tensor:
    """Computes the convolution `module` with `weight` in place of its own."""
    return module._conv_forward(x, weight, bias)


def conv_transpose(x: Tensor, weight: Tensor, bias: Tensor | None, module: Any, output_size: Any = None) -> Tensor:
    """Computes the transposed convolution `module` with `weight` in place of its own."""
    size, stride, padding, dilation = module.kernel_size, module.stride, module.padding, module.dilation
    output_padding = module._output_padding(x, output_size, stride, padding, size, len(size), dilation)
    function = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[len(size) - 1]
    return function(x, weight, bias, stride, padding, output_padding, module.groups, dilation)


def embedding(ids: Tensor, weight: Tensor, _bias: None, module: Any) -> Tensor:
    """Computes the embedding `module` with `weight` in place of its own."""
    options = module.padding_idx, None, module.norm_type, module.scale_grad_by_freq, module.sparse
    return F.embedding(ids, weight, *options)


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, module: Any) -> Tensor:
    """Computes the layer norm `module` with `weight` in place of its own."""
    return F.layer_norm(x, module.normalized_shape, weight, bias, module.eps)


def rms_norm(x: Tensor, weight: Tensor | None, _bias: None, module: Any) -> Tensor:
    """Computes the RMS norm `module` with `weight` in place of its own."""
    return F.rms_norm(x, module.normalized_shape, weight, module.eps)


def group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, module: Any) -> Tensor:
    """Computes the group norm `module` with `weight` in place of its own."""
    return F.group_norm(x, module.num_groups, weight, bias, module.eps)


def batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, module: Any) -> Tensor:
    """Computes the batch norm `module` with `weight` in place of its own."""
    momentum, updates_statistics = module.momentum, module.training and module.track_running_stats
    if updates_statistics and module.num_batches_tracked is not None:
        module.num_batches_tracked.add_(1)
        if momentum is None:  # cumulative moving average
            momentum = 1 / float(module.num_batches_tracked)
    mean, variance = (
        (module.running_mean, module.running_var) if updates_statistics or not module.training else (None, None)
    )
    return F.batch_norm(x, mean, variance, weight, bias, module.training or mean is None, momentum or 0.0, module.eps)


# The name of each function is the kind of its op.
_FUNCTIONAL_FORMS: dict[Callable[..., Any], tuple[type[nn.Module], ...]] = {
    F.linear: (nn.Linear,),
    conv: (nn.Conv1d, nn.Conv2d, nn.Conv3d),
    conv_transpose: (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    embedding: (nn.Embedding,),
    layer_norm: (nn.LayerNorm,),
    rms_norm: (nn.RMSNorm,),
    group_norm: (nn.GroupNorm,),
    batch_norm: (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
}


def get_functional_form(module: nn.Module | None) -> Callable[..., Any] | None:
    """Returns the function of (input, weight, bias, ...) that computes `module`, or None if there is none."""
    if getattr(module, "max_norm", None) is not None:  # such an Embedding writes to its weight
        return None
    functions = (function for function, classes in _FUNCTIONAL_FORMS.items() if has_forward_of(module, *classes))
    return next(functions, None)


def lower_module_call(node: Node, module: nn.Module, context: PassContext) -> None:
    """Rewrites `node`, a call of `module`, into a call of its functional form."""
    function = get_functional_form(module)
    assert function is not None
    metadata = NODE_METADATA[node] = get_node_metadata(node)  # the default scope depends on the node's target

    def create_tensor_node(name: str) -> Node | None:
        parameter = module._parameters.get(name)
        if parameter is None and not _is_computed_tensor(module, name):
            return None
        source = create_get_attr(context, node, f"{node.target}.{name}")
        if parameter is not None:
            properties = parameter.shape, parameter.dtype, parameter.device
            NODE_METADATA[source] = NodeMetadata("tensor", metadata.scope, metadata.training, *properties)
        return source

    x, *extra_args = *node.args, *node.kwargs.values()
    with context.gm.graph.inserting_before(node):
        args = [x, create_tensor_node("weight"), create_tensor_node("bias")]
        if function is not F.linear:
            args += [create_get_attr(context, node, str(node.target)), *extra_args]
    node.op, node.target, node.args, node.kwargs = "call_function", function, tuple(args), {}


def _is_computed_tensor(module: nn.Module, name: str) -> bool:
    """Returns whether a parametrization or hook provides `name`. Reading the attribute could run a power iteration."""
    tensor = vars(module).get(name, module._buffers.get(name))
    return tensor is not None or name in module._modules.get("parametrizations", ())  # pyright: ignore
