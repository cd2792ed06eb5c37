"""Matching of quantizable ops, in module, function and method form."""

import re
from typing import Any

from torch import nn
from torch.fx import Node

from ...adapters import ROTARY_FUNCTIONS
from ...graph import COPY_OF, get_node_metadata
from ...tracing import is_torch_operation
from ..context import PassContext
from ..ops import get_data_inputs
from .attention import get_sdpa_arguments, is_sdpa
from .dataflow import DataflowAnalysis, get_base_op_name
from .decomposed_patterns import match_decomposed_operations
from .lowering import get_functional_form
from .operations import (
    MATMULS,
    ArgumentRef,
    Operand,
    Operation,
    QuantizationAxes,
    get_matmul_arguments,
    get_sample_dims,
    match_operand,
)

_OTHER_ACTIVATIONS = "elu celu selu leakyrelu prelu mish hardswish hardsigmoid hardtanh sigmoid tanh softplus"
# Keyed by the name of the function or torch.nn class, in lower case and without underscores.
_UNARY_KINDS = {
    **dict.fromkeys(_OTHER_ACTIVATIONS.split(), "activation"),
    **{name: name for name in ("softmax", "gelu", "silu", "relu")},
    "relu6": "relu",
}
_BINARY_KINDS = {"add": "add", "iadd": "add", "mul": "mul", "imul": "mul", "multiply": "mul"}
_WEIGHT_POSITIONS = {"layer_norm": 2, "rms_norm": 2, "group_norm": 2, "batch_norm": 3, "embedding": 1, "linear": 1}


class OpMatcher:
    """Finds the quantizable ops of a graph.

    Attributes:
        operations: The ops by the node that produces their result.
        score_softmaxes: For every node from an attention matmul to its softmax, that softmax.
        unsupported_nodes: Calls of torch.nn modules that have a weight matrix and no functional form.
    """

    def __init__(self, context: PassContext) -> None:
        self.context, self.dataflow = context, DataflowAnalysis(context)
        self.operations: dict[Node, Operation] = {}
        self.score_softmaxes: dict[Node, Node] = {}
        self.unsupported_nodes: list[Node] = []
        self._channels_first_axes: dict[Node, QuantizationAxes] = {}
        decomposed = {operation.node: operation for operation in match_decomposed_operations(context, self.dataflow)}
        inner_nodes = {node for operation in decomposed.values() for node in operation.inner_nodes}
        for node in context.gm.graph.nodes:
            self._record_scores(node)
        for node in context.gm.graph.nodes:
            operation = decomposed.get(node) if node in inner_nodes else self._match_node(node)
            self._propagate_channel_axes(node, operation)
            if operation is not None and not (node in self.score_softmaxes and operation.kind in ("add", "mul")):
                self.operations[node] = operation

    def _get_op_name(self, node: Node) -> str:
        if (module := self.context.get_leaf_module(node)) is not None:
            return next(cls for cls in type(module).__mro__ if cls.__module__.startswith("torch.")).__name__.lower()
        op_name = get_base_op_name(node)
        return op_name if is_torch_operation(node) or op_name in MATMULS else ""

    def _record_scores(self, node: Node) -> None:
        if self._get_op_name(node) == "softmax" and node.all_input_nodes:
            ancestors = self.dataflow.find_nodes_since_layer(node)
            if any(map(self.dataflow.is_activation_matmul, ancestors)):
                self.score_softmaxes.update(dict.fromkeys(ancestors - {node}, node))
        elif is_sdpa(node) and isinstance(mask := get_sdpa_arguments(node)["attn_mask"], Node):
            self.score_softmaxes.update(dict.fromkeys(self.dataflow.find_nodes_since_layer(mask), node))

    def _match_node(self, node: Node) -> Operation | None:
        module, op_name = self.context.get_leaf_module(node), self._get_op_name(node)
        if get_node_metadata(node).kind == "number" or not node.all_input_nodes:
            return None
        inputs = match_operand("input", node, 0, next(iter(node.kwargs), "input") if module else "input")
        if function := get_functional_form(module):
            spatial_rank = len(getattr(module, "kernel_size", ()))
            return _set_layer_axes(Operation(function.__name__, node, inputs, module=module, spatial_rank=spatial_rank))
        if match := re.fullmatch(r"(conv|conv_transpose)(\d)d", op_name):
            return _set_layer_axes(Operation(match[1], node, inputs + match_affine(node), spatial_rank=int(match[2])))
        if module is None and op_name in _WEIGHT_POSITIONS:
            return _match_layer_function(node, op_name, inputs)
        if module is None and op_name in MATMULS:
            return self._match_matmul(node, op_name)
        if match := re.fullmatch(
            r"(adaptive|fractional)?(max|avg|lp)pool(\d)d(withindices)?", op_name.replace("_", "")
        ):
            return _set_layer_axes(Operation("pool", node, inputs, spatial_rank=int(match[3])))
        if (kind := _UNARY_KINDS.get(op_name.replace("_", ""))) and inputs:
            if kind == "softmax":
                dim = get_softmax_dim(node, module)
                inputs[0].axes, inputs[0].is_masked = QuantizationAxes((dim if isinstance(dim, int) else -1,)), True
            return Operation(kind, node, inputs, inputs[0].axes)
        if op_name in _BINARY_KINDS and "out" not in node.kwargs:
            inputs += match_operand("input", node, 1, "other")
            is_match = len(inputs) == 2 and all(operand.source in self.dataflow.activations for operand in inputs)
            return Operation(_BINARY_KINDS[op_name], node, inputs) if is_match else None
        if get_base_op_name(node) in ROTARY_FUNCTIONS:  # the rotated tensors precede the angles
            keys = [] if get_node_metadata(node).kind == "tensor" else match_operand("input", node, 1, "k")
            return Operation("rotary", node, match_operand("input", node, 0, "q") + keys)
        if module is not None and any(parameter.ndim > 1 for parameter in module.parameters()):
            self.unsupported_nodes.append(node)
        return None

    def _match_matmul(self, node: Node, op_name: str) -> Operation | None:
        arguments = get_matmul_arguments(op_name, node.args)
        operands = [operand for argument in arguments for operand in match_operand("input", node, *argument)]
        if len(operands) != 2:
            return None
        if _get_rank(operands[1].source) == 1:
            operands[1].axes = QuantizationAxes()
        weights = [operand for operand in operands if self.dataflow.is_weight(operand.source)]
        if len(weights) == 1:
            weights[0].role = "weight"
            biases = match_operand("bias", node, 0, "input") if op_name in ("addmm", "baddbmm") else []
            return Operation(
                "linear", node, operands + [bias for bias in biases if self.dataflow.is_weight(bias.source)]
            )
        if not all(operand.source in self.dataflow.activations for operand in operands):
            return None
        operation = Operation("attention" if node in self.score_softmaxes else "matmul", node, operands)
        for index, operand in enumerate(operands):
            ancestors = self.dataflow.find_nodes_since_layer(operand.source)
            follows_softmax = "softmax" in map(self._get_op_name, ancestors)
            if follows_softmax or (index == 0 and any(map(self.dataflow.is_activation_matmul, ancestors))):
                operation.value_operand = operands[1 - index]
                operation.kind = "attention" if follows_softmax else operation.kind
                break
        return operation

    def _propagate_channel_axes(self, node: Node, operation: Operation | None) -> None:
        """Gives elementwise ops on a channels-first tensor the axes of the layer that produced it."""
        kind = operation and operation.kind
        if operation and kind in ("conv", "conv_transpose", "pool", "batch_norm", "group_norm"):
            self._channels_first_axes[node] = operation.output_axes
            return
        is_copy = node in COPY_OF or self._get_op_name(node).startswith(("dropout", "identity", "clone"))
        if not is_copy and kind not in ("add", "mul", "activation", "gelu", "silu", "relu"):
            return
        sources = [operand.source for operand in operation.operands] if operation else get_data_inputs(node)
        if (axes := next(filter(None, map(self._channels_first_axes.get, sources)), None)) is None:
            return
        self._channels_first_axes[node] = axes
        if operation:
            operation.output_axes = axes
            for operand in operation.operands:
                rank = _get_rank(operand.source)
                operand.axes = axes if rank is None or rank >= -min(axes.dims) else QuantizationAxes()


def _get_rank(node: Node) -> int | None:
    shape = get_node_metadata(node).shape
    return None if shape is None else len(shape)


def match_affine(node: Node, weight_position: int = 1) -> list[Operand]:
    """Returns the weight operand of `node` at `weight_position`, and the bias operand that follows it."""
    weights = match_operand("weight", node, weight_position, "weight")
    return weights + match_operand("bias", node, weight_position + 1, "bias")


def _match_layer_function(node: Node, op_name: str, inputs: list[Operand]) -> Operation | None:
    weights = match_operand("weight", node, _WEIGHT_POSITIONS[op_name], "weight")
    if op_name == "embedding":  # with `max_norm`, the op writes to its weight
        return Operation(op_name, node, weights) if ArgumentRef(node, 3, "max_norm").get_value() is None else None
    affine = weights if op_name == "rms_norm" else match_affine(node, _WEIGHT_POSITIONS[op_name])
    return _set_layer_axes(Operation(op_name, node, inputs + affine))


def _set_layer_axes(operation: Operation) -> Operation:
    """Sets the input and output axes of `operation`, whose channel dimension precedes any spatial dimensions."""
    dims = get_sample_dims(operation.spatial_rank)
    if operation.kind in ("group_norm", "batch_norm"):
        dims = get_sample_dims(rank - 2) if (rank := _get_rank(operation.node)) else (1,)
    elif operation.spatial_rank == 1 and operation.kind == "conv" and _is_causal_conv(operation):
        dims = (-2,)  # one scale per sample would let later time steps affect earlier ones
    operation.output_axes = QuantizationAxes(dims)
    for operand in operation.operands:
        if operand.role == "input":
            operand.axes = operation.output_axes
    return operation


def _is_causal_conv(operation: Operation) -> bool:
    """Returns whether a 1D convolution has an explicitly padded input, or a padding of its kernel extent minus 1."""
    module: Any = operation.module
    if get_base_op_name(operation.node.all_input_nodes[0]) in ("pad", "cat"):
        return True
    if module is None:
        return ArgumentRef(operation.node, 4, "padding").get_value(0) not in (0, "same")
    return module.padding == ((module.kernel_size[0] - 1) * module.dilation[0],) != (0,)


def get_softmax_dim(node: Node, module: nn.Module | None) -> object:
    """Returns the `dim` of a softmax call, or torch's implicit dimension if `dim` is None."""
    dim = ArgumentRef(node, 1, "dim").get_value() if module is None else module.dim
    return int(_get_rank(node) not in (0, 1, 3)) if dim is None else dim
