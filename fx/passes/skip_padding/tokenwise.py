"""Finding the nodes of a graph that process each token on its own."""

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode

from ...adapters import is_single_operation
from ...errors import is_transient_error
from ...graph import get_call_target, get_called_module, get_node_metadata, get_op_name, run_node
from ...tracing import Trace, copy_module_sharing_parameters
from ..ops import get_data_inputs
from ..slicing import are_tensors_close, check_bounds

_SIZE_READS = {"size", "dim", "ndimension", "numel", "len", "assert_type_signature"}
_PRODUCT_OPS = {"linear", "addmm", "mm", "matmul", "einsum"}
# With zero-initialized weights or in one call, these can appear token-wise.
_MIXING_OPS = ("attention", "conv", "lstm", "gru", "rnn_", "batch_norm", "instance_norm", "group_norm")


def reads_metadata_only(user: Node, source: Node) -> bool:
    """Returns whether `user` reads nothing of the tensor `source` but its shape, dtype or device."""
    if user.target is getattr:
        return user.args[1] in ("shape", "dtype", "device", "ndim")
    name = get_op_name(user)
    return name in _SIZE_READS or (name in ("to", "type_as") and source is not user.args[0])


def get_token_count(node: Node) -> int | None:
    """Returns the traced number of positions if `node` has the rank of a padded tensor, and otherwise None."""
    shape = get_node_metadata(node).shape
    return math.prod(shape[:-1]) if shape is not None and len(shape) in (2, 3) else None


def is_tuple_item(node: Node) -> bool:
    """Returns whether `node` unpacks a result such as that of `chunk`."""
    source = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, Node) and source.op != "get_attr" and get_node_metadata(source).kind == "other"


class TokenFlow:
    """Classifies the values of one graph.

    Attributes:
        input_dependent: The nodes that depend on the graph's inputs, also through their sizes.
        activations: Those among them that derive from hidden states, unlike masks and positions. An op that applies
            a mask must stay padded, since later ops rely on its result at the padded positions.
    """

    def __init__(self, graph: Graph) -> None:
        self.input_dependent: set[Node] = set()
        self.activations: set[Node] = set()
        for node in graph.nodes:
            metadata = get_node_metadata(node)
            is_input = node.op == "placeholder" or metadata.from_object
            if not is_input and self.input_dependent.isdisjoint(node.all_input_nodes):
                continue
            self.input_dependent.add(node)
            is_float = metadata.dtype is not None and metadata.dtype.is_floating_point
            has_features = (
                is_float and metadata.shape is not None and len(metadata.shape) > 1 and metadata.shape[-1] > 1
            )
            is_layer = get_call_target(node)[0] == "call_module" or get_op_name(node) in ("embedding", *_PRODUCT_OPS)
            if (is_input and has_features) or is_layer or not self.activations.isdisjoint(get_data_inputs(node)):
                self.activations.add(node)

    def get_token_inputs(self, node: Node) -> list[Node]:
        """Returns the inputs of `node` that must be packed with it."""
        return [
            source
            for source in node.all_input_nodes
            if source in self.input_dependent
            and get_node_metadata(source).kind == "tensor"
            and not reads_metadata_only(node, source)
        ]

    def is_weight_product(self, node: Node, root: nn.Module) -> bool:
        """Returns whether `node` multiplies activations by a weight matrix, which is the work worth skipping."""
        token_inputs, metadata = self.get_token_inputs(node), get_node_metadata(node)
        if not token_inputs or not all(map(get_token_count, token_inputs)) or metadata.kind != "tensor":
            return False
        if (module := get_called_module(node, root)) is None:
            weights = [source for source in node.all_input_nodes if source not in self.input_dependent]
            return get_op_name(node) in _PRODUCT_OPS and bool(weights)
        dtype = get_node_metadata(token_inputs[0]).dtype
        has_matrix = any(parameter.ndim > 1 for parameter in module.parameters())
        return dtype is not None and dtype.is_floating_point and has_matrix and _is_packable_module(node, module, self)


def _is_packable_module(node: Node, module: nn.Module, flow: TokenFlow) -> bool:
    """A larger module, such as the experts of a mixture, qualifies if its inputs have no sequence axis."""
    ranks = {len(get_node_metadata(source).shape or ()) for source in flow.get_token_inputs(node)}
    return not get_node_metadata(node).opaque or is_single_operation(module) or ranks == {2}


class _NoDropoutMode(TorchFunctionMode):
    """Disables elementwise dropout, and records whether an op ran that can mix tokens."""

    has_mixing_op = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        self.has_mixing_op |= any(part in name for part in _MIXING_OPS)
        check_bounds(func, args, kwargs or {})
        return args[0] if func in (F.dropout, torch.dropout) else func(*args, **kwargs or {})


class TokenwiseChecker:
    """Runs each node on random padded inputs and on a few of their tokens, and compares the results."""

    def __init__(self, trace: Trace, root: nn.Module) -> None:
        self.trace, self.flow = trace, TokenFlow(trace.graph)
        self.module_copy = copy_module_sharing_parameters(root)
        self.generator = torch.Generator().manual_seed(0)

    def find_tokenwise_nodes(self) -> dict[str, Any]:
        """Returns the target of each node that gives the same values on packed inputs, by the name of the node."""
        targets = {}
        for node in self.trace.graph.nodes:
            try:
                if is_tuple_item(node) or (self._is_candidate(node) and self._is_tokenwise(node)):
                    targets[node.name] = node.target
            except Exception as error:  # an op that rejects the packed shape stays padded
                if is_transient_error(error):
                    raise
        return targets

    def _is_candidate(self, node: Node) -> bool:
        metadata, token_inputs = get_node_metadata(node), self.flow.get_token_inputs(node)
        if not node.op.startswith("call_") or metadata.kind not in ("tensor", "other") or not token_inputs:
            return False
        if metadata.effect or metadata.mutates or metadata.from_object:
            return False
        if (module := get_called_module(node, self.module_copy)) is not None and (
            self.trace.observed.get(get_call_target(node)[1]) or not _is_packable_module(node, module, self.flow)
        ):
            return False
        counts = set(map(get_token_count, token_inputs))
        return len(counts) == 1 and (counts.pop() or 0) > 2 and self.flow.activations.issuperset(token_inputs)

    def _is_tokenwise(self, node: Node) -> bool:
        token_inputs = self.flow.get_token_inputs(node)
        count, shape = get_token_count(token_inputs[0]) or 0, get_node_metadata(token_inputs[0]).shape or ()
        size = next((size for size in (5, 7, 3) if size < count and size not in shape), 2)
        index = torch.randperm(count, generator=self.generator, device="cpu")[:size]

        def pack_tensor(tensor: Tensor) -> Tensor:
            if tensor.ndim not in (2, 3) or tensor.shape[:-1].numel() != count:
                raise ValueError(f"expected {count} positions, got shape {tuple(tensor.shape)}")
            return tensor.flatten(0, -2)[index.to(tensor.device)].view(*[1] * (tensor.ndim - 2), size, -1)

        def compute_packed_value(source: Node) -> Any:
            value = self.trace.values[source]
            if source not in self.flow.input_dependent or (source.op == "placeholder" and not torch.is_tensor(value)):
                return value
            if get_node_metadata(source).kind != "number":
                return pack_tensor(value) if torch.is_tensor(value) else _require_metadata(value)
            values = {arg: compute_packed_value(arg) for arg in source.all_input_nodes}
            if not all(reads_metadata_only(source, arg) for arg in values if torch.is_tensor(values[arg])):
                raise ValueError(f"{source.name} reads the values of a tensor")
            return run_node(source, self.module_copy, values)

        padded = {source: self.trace.values[source] for source in node.all_input_nodes}
        padded |= {source: self._sample_like(padded[source]) for source in token_inputs}
        packed = {
            source: pack_tensor(value)
            if source in token_inputs
            else value
            if torch.is_tensor(value)
            else compute_packed_value(source)
            for source, value in padded.items()
        }
        with _NoDropoutMode() as mode:
            expected, actual = run_node(node, self.module_copy, padded), run_node(node, self.module_copy, packed)
        pairs = zip(actual, expected, strict=True) if isinstance(expected, tuple | list) else [(actual, expected)]
        return not mode.has_mixing_op and all(are_tensors_close(new, pack_tensor(old)) for new, old in pairs)

    def _sample_like(self, tensor: Tensor) -> Tensor:
        """Returns positive values, which are in the domain of `rsqrt` and `log`, or `tensor` if it holds integers."""
        if not tensor.is_floating_point():
            return tensor
        return (torch.rand(tensor.shape, generator=self.generator, device="cpu") + 0.1).to(tensor)


def _require_metadata(value: Any) -> Any:
    if not isinstance(value, torch.dtype | torch.device):
        raise TypeError(f"can't pack a value of type {type(value).__name__}")
    return value
