"""Matching of norms and activation functions that a model implements with elementary tensor ops."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from ...adapters import is_builtin_leaf
from ...graph import WRAPPED_CALL, fetch_attr, find_ancestors, get_call_target, get_forward_function, get_node_metadata
from ...tracing import Sandbox, call_in_state, enter_sandbox, is_torch_operation
from ..context import PassContext
from ..ops import get_data_inputs, get_parameter
from .dataflow import DataflowAnalysis, get_base_op_name
from .operations import ArgumentRef, Operand, Operation, QuantizationAxes, may_be_float

_PASSES_PACKAGE = str(__package__).rpartition(".")[0]
# Includes the tanh and sigmoid forms of GELU, and is far below the distance between GELU and SiLU.
_ACTIVATION_TOLERANCE = 0.03


def _iter_inlined_calls(context: PassContext) -> Iterator[tuple[nn.Module, list[Node]]]:
    """Yields the module and the nodes of every inlined call of a module without children."""
    components: dict[Node, list[Node]] = {}
    for node in context.gm.graph.nodes:
        is_from_pass = getattr(node.target, "__module__", "").startswith(_PASSES_PACKAGE) and node not in WRAPPED_CALL
        if is_from_pass or get_call_target(node)[0] not in ("call_function", "call_method"):
            continue
        component = components[node] = [node]
        for source in node.all_input_nodes:
            has_same_scope = get_node_metadata(source).scope == get_node_metadata(node).scope
            if has_same_scope and components.get(source, component) is not component:
                component += components[source]
                components.update(dict.fromkeys(components[source], component))
    for component in {id(component): component for component in components.values()}.values():
        try:
            module = fetch_attr(context.root, get_node_metadata(component[0]).scope)
        except AttributeError:  # a GraphModule does not keep inlined modules
            continue
        if not module._modules and not is_builtin_leaf(module):
            yield module, sorted(component)


def _match_activation_kind(module: nn.Module) -> str | None:
    forward = get_forward_function(module)
    if forward is None or module._parameters or module._buffers:
        return None
    inputs = torch.linspace(-6, 6, 49, device="cpu")
    try:
        with enter_sandbox(Sandbox()):
            outputs = forward(module, inputs.clone())
            errors = {function.__name__: (outputs - function(inputs)).abs().max() for function in (F.gelu, F.silu)}
            return next((kind for kind, error in errors.items() if error < _ACTIVATION_TOLERANCE), None)
    except Exception:  # `forward` is not a function of one tensor
        return None


def find_square_roots(nodes: list[Node]) -> list[Node]:
    """Returns the `sqrt` and `rsqrt` calls in `nodes`."""
    return [node for node in nodes if get_base_op_name(node) in ("rsqrt", "sqrt")]


def _match_norm_kind(nodes: list[Node]) -> str | None:
    square_roots = find_square_roots(nodes)
    ancestor_ops = {get_base_op_name(node) for node in find_ancestors(square_roots) if node in nodes}
    if len(square_roots) != 1 or not ancestor_ops & {"mean", "var"}:
        return None
    return "layer_norm" if "sub" in map(get_base_op_name, nodes) else "rms_norm"


def _find_uses(source: Node, nodes: list[Node]) -> list[ArgumentRef]:
    uses = []
    for node in nodes:
        args = node.args[2:] if node.target is call_in_state else node.args
        uses += [ArgumentRef(node, index) for index, argument in enumerate(args) if argument is source]
        uses += [ArgumentRef(node, len(args), name) for name, argument in node.kwargs.items() if argument is source]
    return uses


def match_decomposed_operations(context: PassContext, dataflow: DataflowAnalysis) -> Iterator[Operation]:
    """Yields the layer norms, RMS norms, GELUs and SiLUs that consist of several nodes."""
    for module, nodes in _iter_inlined_calls(context):
        node_set = set(nodes)
        sources = dict.fromkeys(source for node in nodes for source in get_data_inputs(node) if source not in node_set)
        inputs = [source for source in sources if source.op != "get_attr" and may_be_float(source)]
        outputs = [
            node for node in nodes if not node_set.issuperset(node.users) and get_node_metadata(node).kind != "number"
        ]
        if not inputs or len(outputs) != 1 or any(map(dataflow.is_layer, nodes)):
            continue
        op_names = set(map(get_base_op_name, nodes))
        may_be_activation = op_names & {"tanh", "erf", "sigmoid"} or not all(map(is_torch_operation, nodes))
        if not (kind := _match_norm_kind(nodes) or (_match_activation_kind(module) if may_be_activation else None)):
            continue
        mean_dims = (ArgumentRef(node, 1, "dim").get_value(-1) for node in nodes if get_base_op_name(node) == "mean")
        axes = QuantizationAxes((dim if isinstance(dim := next(mean_dims, -1), int) else -1,))
        operands = [Operand("input", _find_uses(source, nodes), axes) for source in inputs]
        for source in sources:
            if get_parameter(source, context) is not None:
                role = "bias" if str(source.target).endswith(("bias", "beta")) else "weight"
                operands.append(Operand(role, _find_uses(source, nodes)))
        operands = [operand for operand in operands if operand.arguments]
        yield Operation(kind, outputs[0], operands, axes, inner_nodes=nodes)
