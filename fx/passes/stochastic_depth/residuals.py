"""Finding the adds that have the structure of a residual connection."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from types import UnionType

from torch import Tensor, nn
from torch.fx import Graph, Node

from ...adapters import get_base_layer, is_builtin_leaf
from ...graph import fetch_attr, find_ancestors, get_argument, get_called_module, get_node_metadata, get_op_name
from ...tracing import is_torch_operation
from ..ops import VIEWS, get_data_inputs, is_add
from ..slicing import PRODUCT_OPS

_WEIGHT_FREE_OPS = {*VIEWS, "add", "iadd", "add_", "sub", "cat", "stack", "where"}  # these take biases and tokens
_REDUCTIONS = {"sum", "mean", "loss", "entropy"}
_LINEAR_OPS = {*VIEWS, "mul", "imul", "truediv", "dropout"}


@dataclass(frozen=True)
class Residual:
    """An add of a skip connection and a branch."""

    add: Node
    branch_index: int  # among the two operands of `add`

    @property
    def branch(self) -> Node:
        """The output of the branch."""
        return _get_operands(self.add)[self.branch_index]

    @property
    def skip(self) -> Node:
        """The other operand."""
        return _get_operands(self.add)[1 - self.branch_index]


@dataclass(frozen=True)
class _WeightUsage:
    """The parameters that a node applies to an activation."""

    layer_count: int = 0  # matmuls and convolutions
    parameter_names: frozenset[str] = frozenset()  # norms and scales included
    min_width: int = 0  # the smallest input or output width among its layers


def _get_operands(add: Node) -> tuple[Node, Node]:
    return get_argument(add, 0, "input"), get_argument(add, 1, "other")


class ResidualFinder:
    """Searches a graph for residuals. Node sets are integer bitsets, which keeps a whole model's graph fast to search.

    Attributes:
        residuals: The matches, by add node, in graph order.
        rejected: For each add that only resembles a residual, the reason.
    """

    def __init__(self, graph: Graph, root: nn.Module) -> None:
        self.root, self.nodes = root, list(graph.nodes)
        self.residuals: dict[Node, Residual] = {}
        self.rejected: dict[Node, str] = {}
        self._ancestors: dict[Node, int] = {}  # the activations that a node's value depends on, itself included
        self._weights: dict[Node, _WeightUsage] = defaultdict(_WeightUsage)
        self._elementwise_adds: list[Node] = []  # residuals with a path that has parameters but no layer
        input_dependent: set[Node] = set()
        for index, node in enumerate(self.nodes):
            sources, metadata = get_data_inputs(node), get_node_metadata(node)
            is_learned_query = get_op_name(node) in ("expand", "repeat", "tile") and len(node.all_input_nodes) > 1
            if node.op == "placeholder" or is_learned_query or not input_dependent.isdisjoint(sources):
                input_dependent.add(node)
            dtype = metadata.dtype
            is_index = dtype is not None and not (dtype.is_floating_point or dtype.is_complex)
            is_object = node.op == "placeholder" and metadata.kind in ("object", "number")
            self._ancestors[node] = 0
            if node in input_dependent and not is_index and not is_object:
                self._ancestors[node] = 1 << index
                # Token and position embeddings are looked up from the same ids, but share no activation.
                if not self._is_call_to(node, ("embedding",), nn.Embedding | nn.EmbeddingBag):
                    for source in sources:
                        self._ancestors[node] |= self._ancestors[source]
                    constants = [source for source in sources if source not in input_dependent]
                    self._weights[node] = self._get_weight_usage(node, constants)
            if is_add(node):
                self._classify_add(node)
        # Inside a branch, an add of elementwise terms belongs to a layer, such as a norm or a state-space scan.
        branch_bits = 0
        for residual in self.residuals.values():
            branch_bits |= self._ancestors[residual.branch] & ~self._ancestors[residual.skip]
        for add in self._elementwise_adds:
            if branch_bits & self._get_bit(add):
                del self.residuals[add]

    def get_branch_layers(self, residual: Residual) -> list[Node]:
        """Returns the matmuls and convolutions that the branch depends on and the skip connection doesn't."""
        bits = self._ancestors[residual.branch] & ~self._ancestors[residual.skip]
        return self.filter_layers(list(self._iter_nodes(bits)))

    def get_paths(self, residual: Residual) -> tuple[list[Node], list[Node]]:
        """Returns the nodes from the operands' common ancestors to the skip operand, and to the branch operand."""
        shared = self._ancestors[residual.skip] & self._ancestors[residual.branch]
        return self._get_path(residual.skip, shared), self._get_path(residual.branch, shared)

    def filter_layers(self, nodes: list[Node]) -> list[Node]:
        """Returns those of `nodes` that apply a weight matrix or a convolution kernel."""
        return [node for node in nodes if self._weights[node].layer_count]

    def ends_in_product(self, residual: Residual) -> bool:
        """Returns whether the branch multiplies activations after its last layer, as linear attention does."""
        return any(map(self._multiplies_activations, self._get_tail(self.get_paths(residual)[1])))

    def _get_tail(self, path: list[Node]) -> list[Node]:
        layers = self.filter_layers(path)
        return path[path.index(layers[-1]) + 1 :] if layers else path

    def get_false_residual_reason(self, residual: Residual) -> str | None:
        """Returns what the add is, if it has the structure of a residual and a different purpose."""
        skip_path, branch_path = self.get_paths(residual)
        layers = self.filter_layers(branch_path)

        def is_upsampling(node: Node) -> bool:
            return self._is_call_to(node, ("interpolate", "upsample"), nn.Upsample)

        if any(map(is_upsampling, self._get_tail(branch_path))) and not any(map(is_upsampling, skip_path)):
            return "adds an upsampled feature map, as a top-down path does"
        if len(layers) == 1 and self._is_linear(branch_path):
            layer = get_called_module(layers[0], self.root)
            if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) and layer.groups == layer.in_channels > 1:
                return "adds a lone depthwise convolution, as a position encoding does"
        return None

    def _is_call_to(self, node: Node, op_names: Collection[str], module_type: type | UnionType) -> bool:
        return get_op_name(node) in op_names or isinstance(get_called_module(node, self.root), module_type)

    def _get_weight_usage(self, node: Node, constants: list[Node]) -> _WeightUsage:
        module, name = get_called_module(node, self.root), get_op_name(node)
        if module is not None:
            module = get_base_layer(module)
            parameters = {f"{node.target}.{path}": parameter for path, parameter in module.named_parameters()}
            is_layer = not isinstance(module, nn.LayerNorm | nn.RMSNorm)
        elif name in _WEIGHT_FREE_OPS:
            return _WeightUsage()
        else:
            attributes = {
                str(source.target): fetch_attr(self.root, source.target)
                for source in find_ancestors(constants, get_data_inputs)
                if source.op == "get_attr" and hasattr(self.root, str(source.target).partition(".")[0])
            }
            parameters = {
                path: value
                for path, value in attributes.items()
                if isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and value.requires_grad)
            }
            is_layer = name in PRODUCT_OPS or name.startswith("conv") or not is_torch_operation(node)
        widths = [min(parameter.shape[:2]) for parameter in parameters.values() if parameter.ndim > 1 and is_layer]
        is_single_op = module is None or (is_builtin_leaf(module) and hasattr(module, "weight"))
        layer_count = min(len(widths), 1) if is_single_op else len(widths)
        return _WeightUsage(layer_count, frozenset(parameters), min(widths, default=0))

    def _iter_nodes(self, bits: int) -> Iterator[Node]:
        while bits:
            lowest_bit = bits & -bits
            yield self.nodes[lowest_bit.bit_length() - 1]
            bits ^= lowest_bit

    def _get_bit(self, node: Node) -> int:
        return 1 << (self._ancestors[node].bit_length() - 1)

    def _get_path(self, operand: Node, shared: int) -> list[Node]:
        """Returns the nodes between the common ancestors `shared` and `operand`."""
        return [node for node in self._iter_nodes(self._ancestors[operand] & ~shared) if self._ancestors[node] & shared]

    def _classify_add(self, add: Node) -> None:
        first, second = _get_operands(add)
        if (
            first is second
            or not self._ancestors[first] & self._ancestors[second]
            or get_node_metadata(add).shape == ()
        ):
            return
        for residual in (Residual(add, 1), Residual(add, 0)):
            skip = residual.skip
            # In `x + attention(x) + mlp(x)`, the skip connection of the second add is also x.
            while skip in self.residuals and not self._ancestors[residual.branch] & self._get_bit(skip):
                skip = self.residuals[skip].skip
            shared = self._ancestors[skip] & self._ancestors[residual.branch]
            paths = self._get_path(skip, shared), self._get_path(residual.branch, shared)
            if not self._is_branch_deeper(*paths) or self._is_side_input(residual, shared):
                continue
            if len({get_node_metadata(node).shape for node in (first, second, add)}) > 1:
                self.rejected[add] = "its operands differ in shape"
            elif self._is_low_rank_adapter(*paths):
                self.rejected[add] = "is a low-rank adapter beside a linear layer"
            else:
                self.residuals[add] = residual
                if any(self._get_parameter_names(path) and not self.filter_layers(path) for path in paths):
                    self._elementwise_adds.append(add)
            return

    def _get_parameter_names(self, nodes: list[Node]) -> set[str]:
        return {name for node in nodes for name in self._weights[node].parameter_names}

    def _is_branch_deeper(self, skip_path: list[Node], branch_path: list[Node]) -> bool:
        skip_names, branch_names = self._get_parameter_names(skip_path), self._get_parameter_names(branch_path)
        skip_depth = sum(self._weights[node].layer_count for node in skip_path)
        # A shortcut contains no attention, and a parameter on both paths indicates an unrolled recurrence.
        if skip_depth > 1 or any(map(self._multiplies_activations, skip_path)) or branch_names & skip_names:
            return False
        if any(get_op_name(node).rpartition("_")[2] in _REDUCTIONS for node in skip_path[-3:]):  # a term of a loss
            return False
        depths: dict[Node, int] = {}  # parallel layers, as in a sum of experts, add no depth
        for node in branch_path:
            input_depth = max((depths.get(source, 0) for source in get_data_inputs(node)), default=0)
            depths[node] = input_depth + self._weights[node].layer_count
        return max(depths.values(), default=0) > skip_depth or (bool(branch_names) and not skip_names)

    def _multiplies_activations(self, node: Node) -> bool:
        return get_op_name(node) in PRODUCT_OPS and sum(bool(self._ancestors[arg]) for arg in get_data_inputs(node)) > 1

    def _is_side_input(self, residual: Residual, shared: int) -> bool:
        """Returns whether `residual.skip` is a mask or an embedding that every layer adds again."""

        def get_inputs_after_layer(node: Node) -> list[Node]:
            if self._weights[node].layer_count or node in self.residuals:
                return []
            return [source for source in get_data_inputs(node) if self._ancestors[source] & ~shared]

        tail = find_ancestors([residual.branch], get_inputs_after_layer)
        branch_is_main_stream = any(
            self._ancestors[add] & shared and not self._ancestors[self.residuals[add].skip] & shared
            for add in tail & self.residuals.keys()
        )
        if branch_is_main_stream or self._is_conditioning(residual, shared):
            return True
        return any(map(self._multiplies_activations, tail)) and self._reaches_softmax(residual.add, max_distance=4)

    def _is_conditioning(self, residual: Residual, shared: int) -> bool:
        """Returns whether `residual.skip` is a time or class embedding that previous blocks of the stream also read."""
        node, passed_block = residual.branch, False
        while self._ancestors[node] & shared and not self._get_bit(node) & shared:
            sources = [source for source in get_data_inputs(node) if self._ancestors[source]]
            is_opaque = get_node_metadata(node).opaque
            if is_opaque and residual.skip in sources:
                return False
            passed_block = passed_block or is_opaque or node in self.residuals
            node = self.residuals[node].skip if node in self.residuals else sources[0]
        return passed_block and not self._ancestors[node] & shared

    def _reaches_softmax(self, node: Node, max_distance: int) -> bool:
        if self._is_call_to(node, ("softmax",), nn.Softmax):
            return True
        if not max_distance or node.op == "call_module" or get_op_name(node) in PRODUCT_OPS:
            return False
        return any(self._reaches_softmax(user, max_distance - 1) for user in node.users)

    def _is_low_rank_adapter(self, skip_path: list[Node], branch_path: list[Node]) -> bool:
        skip_widths, branch_widths = (
            [self._weights[node].min_width for node in self.filter_layers(path)] for path in (skip_path, branch_path)
        )
        has_adapter_widths = len(skip_widths) == 1 and len(branch_widths) == 2 and max(branch_widths) < skip_widths[0]
        return has_adapter_widths and self._is_linear(branch_path)

    def _is_linear(self, path: list[Node]) -> bool:
        """Returns whether `path` has no activation function or norm between its layers."""
        other_nodes = (node for node in path if not self._weights[node].layer_count)
        return all(self._is_call_to(node, _LINEAR_OPS, nn.Dropout | nn.Identity) for node in other_nodes)
