"""The description of a quantizable op: its kind, its operands, and the axes along which they are scaled."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.fx import Node

from ...graph import get_argument, get_node_metadata
from ...tracing import call_in_state

# For each matrix product: the position of its left operand, and the keywords of both operands.
MATMULS = {
    "matmul": (0, "input", "other"),
    "addmm": (1, "mat1", "mat2"),
    "baddbmm": (1, "batch1", "batch2"),
    "einsum": (1, "", ""),
    **dict.fromkeys(("mm", "bmm", "grouped_mm", "grouped_mm_fallback"), (0, "input", "mat2")),
}


@dataclass(frozen=True)
class ArgumentRef:
    """One argument of a call, passed by `position` or by `keyword`."""

    node: Node
    position: int
    keyword: str = ""

    @property
    def _index(self) -> int:
        return self.position + (2 if self.node.target is call_in_state else 0)

    def get_value(self, default: Any = None) -> Any:
        """Returns the argument, or `default` if the call omits it."""
        return get_argument(self.node, self._index, self.keyword, default)

    def set_value(self, value: Node) -> None:
        """Replaces the argument with `value`."""
        if self._index < len(self.node.args):
            self.node.update_arg(self._index, value)
        else:
            self.node.update_kwarg(self.keyword, value)


@dataclass(frozen=True)
class QuantizationAxes:
    """The reduced dimensions of a tensor.

    Attributes:
        dims: The dimensions that one scale spans. Quantization blocks run along the first.
        shape: If set, `dims` refer to the tensor reshaped to this shape.
    """

    dims: tuple[int, ...] = (-1,)
    shape: tuple[int, ...] | None = None


@dataclass
class Operand:
    """A floating-point tensor that an op reads."""

    role: str  # input, weight or bias
    arguments: list[ArgumentRef]  # all refer to one node; a decomposed norm reads its input several times
    axes: QuantizationAxes = QuantizationAxes()
    is_masked: bool = False  # may contain the large negative values of an attention mask

    @property
    def source(self) -> Node:
        """The node that produces the tensor."""
        return self.arguments[0].get_value()

    def transpose_axes(self) -> None:
        """Makes the scales of a matmul's operand run along the other one of its last two dimensions."""
        self.axes = QuantizationAxes((-2 if self.axes.dims == (-1,) else -1,))


@dataclass
class Operation:
    """A quantizable op in a graph."""

    kind: str
    node: Node  # produces the result
    operands: list[Operand]
    output_axes: QuantizationAxes = QuantizationAxes()
    module: nn.Module | None = None  # until the module call is lowered, `operands` lacks its weight and bias
    spatial_rank: int = 0
    value_operand: Operand | None = None  # attention's V, whose reduced axis is the token axis
    inner_nodes: list[Node] = field(default_factory=list)  # all nodes of a decomposed op


def match_operand(
    role: str, node: Node, position: int, keyword: str = "", dims: tuple[int, ...] = (-1,)
) -> list[Operand]:
    """Returns the operand in a list, which is empty if the argument is absent or not a floating-point tensor."""
    argument = ArgumentRef(node, position, keyword)
    return [Operand(role, [argument], QuantizationAxes(dims))] if may_be_float(argument.get_value()) else []


def may_be_float(value: Any) -> bool:
    """Returns whether `value` is a node that may produce a floating-point tensor."""
    if not isinstance(value, Node):
        return False
    metadata = get_node_metadata(value)
    is_float = metadata.dtype is None or metadata.dtype.is_floating_point
    return metadata.kind == "unknown" or (metadata.kind == "tensor" and is_float)


def get_sample_dims(spatial_rank: int) -> tuple[int, ...]:
    """Returns the channel and spatial dimensions of a channels-first tensor, with or without a batch dimension."""
    return tuple(range(-1 - spatial_rank, 0))


def get_matmul_arguments(op_name: str, args: Sequence[Any]) -> list[tuple[int, str, tuple[int, ...]]]:
    """Returns the position, keyword and reduced dimensions of both operands of an op in `MATMULS`.

    The list is empty for an einsum that is not an explicit contraction of two operands.
    """
    position, *keywords = MATMULS[op_name]
    reduced_dims = _get_einsum_dims(args) if op_name == "einsum" else [(-1,), (-2,)]
    return [(position + index, keywords[index], dims) for index, dims in enumerate(reduced_dims)]


def _get_einsum_dims(args: Sequence[Any]) -> list[tuple[int, ...]]:
    if len(args) != 3 or not isinstance(args[0], str) or "->" not in args[0]:
        return []
    inputs, output = args[0].replace(" ", "").replace("...", ".").split("->")
    left, right = inputs.split(",")
    subscripts = [letter for letter in reversed(left) if letter in right and letter not in f"{output}."]

    def get_dim(term: str, subscript: str) -> int:
        index = term.index(subscript)
        return index if index < term.find(".") else index - len(term)

    return [tuple(get_dim(term, subscript) for subscript in subscripts) for term in (left, right) if subscripts]
