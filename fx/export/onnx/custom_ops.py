"""Custom ops that represent quantizer calls in an exported program, and constant folding of those on weights."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from ...numerics import Axis, Encoded, Format, Integer, Quantizer, RangeScaling, Scales, decode, normalize_axes
from ..errors import ExportError
from ..model_copy import get_storage_address
from .options import ExportOptions

aten: Any = torch.ops.aten


@dataclass(eq=False)
class ActivationSite:
    """A tensor that is quantized at run time."""

    quantizer: Quantizer
    axes: tuple[int, ...]


@dataclass(eq=False)
class WeightSite:
    """A constant tensor that is stored as codes and scales."""

    name: str
    encoded: Encoded
    transposed: bool = False  # stored as (in, out) in the file, and (out, in) in the model


# Custom ops accept only primitive arguments, so a node holds the key of its site.
SITES: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


@torch.library.custom_op("composer_fx::cast", mutates_args=())
def cast_op(x: Tensor, site: int) -> Tensor:
    """Fake-quantizes `x` with the quantizer of an `ActivationSite`."""
    return decode(SITES[site].quantizer.encode(x, SITES[site].axes))


@torch.library.custom_op("composer_fx::weight", mutates_args=())
def weight_op(like: Tensor, site: int) -> Tensor:
    """Returns the dequantized values of a `WeightSite` in the dtype of `like`."""
    return decode(SITES[site].encoded).to(like.dtype)


@torch.library.custom_op("composer_fx::integer_matmul", mutates_args=())
def integer_matmul_op(x: Tensor, cast: int, weight: int) -> Tensor:
    """Multiplies quantized `x` by a quantized weight. It is lowered to MatMulInteger."""
    return cast_op(x, cast) @ weight_op(x, weight).movedim(SITES[weight].encoded.axis, 0)


@torch.library.custom_op("composer_fx::nbits_matmul", mutates_args=())
def nbits_matmul_op(x: Tensor, weight: int) -> Tensor:
    """Multiplies `x` by a 4-bit weight. It is lowered to MatMulNBits."""
    return x @ weight_op(x, weight).movedim(SITES[weight].encoded.axis, 0)


def _get_out_features(weight: int) -> int:
    encoded = SITES[weight].encoded
    return encoded.codes.shape[1 - encoded.axis]


cast_op.register_fake(lambda x, site: torch.empty_like(x))
weight_op.register_fake(lambda like, site: like.new_empty(SITES[site].encoded.codes.shape))
integer_matmul_op.register_fake(lambda x, cast, weight: x.new_empty((*x.shape[:-1], _get_out_features(weight))))
nbits_matmul_op.register_fake(lambda x, weight: x.new_empty((*x.shape[:-1], _get_out_features(weight))))
CAST, WEIGHT, INTEGER_MATMUL, NBITS_MATMUL = (
    op._opoverload for op in (cast_op, weight_op, integer_matmul_op, nbits_matmul_op)
)


def encode_weight(quantizer: Quantizer, tensor: Tensor, axis: Axis, original_dtypes: dict[int, torch.dtype]) -> Encoded:
    """Encodes `tensor` in its dtype before upcasting, so that it gets the codes and scales of training."""
    original = tensor.to(original_dtypes.get(get_storage_address(tensor), tensor.dtype))
    return replace(quantizer.encode(original, axis), dtype=tensor.dtype)


class QuantizerRecorder:
    """A `CAST_OVERRIDE` that records each quantizer call as one custom op, and owns the sites of one export."""

    def __init__(self, options: ExportOptions, original_dtypes: dict[int, torch.dtype]) -> None:
        self.options, self.original_dtypes = options, original_dtypes
        self.sites: list[ActivationSite | WeightSite] = []

    def __call__(self, quantizer: Quantizer, tensor: Tensor, axis: Axis) -> Tensor:
        """Returns the output of a custom op for this call of `quantizer`."""
        if quantizer.fmt.is_identity:
            return tensor
        if quantizer.fmt.hadamard:
            raise ExportError(f"{quantizer.name} has hadamard=True, which only a transformers directory can hold")
        return CAST(tensor, self._register_site(ActivationSite(quantizer, normalize_axes(axis, tensor.ndim))))

    def _register_site(self, site: ActivationSite | WeightSite) -> int:
        self.sites.append(site)
        SITES[id(site)] = site
        return id(site)

    def rewrite_program(self, program: ExportedProgram, get_tensor_name: Callable[[Tensor], str | None]) -> None:
        """Replaces the quantization of constants with stored codes, and selects the kernel of each linear."""
        graph = program.graph
        self._fold_constant_weights(program, get_tensor_name)
        for node in graph.find_nodes(op="call_function", target=aten.cat.default):
            self._fuse_concatenated_weights(node)
        for node in list(graph.nodes):
            if node.target is aten.linear.default:
                self._select_matmul_kernel(node, node.args[0], node.args[1], (*node.args, None)[2], reduced_axis=1)
            elif node.target is aten.addmm.default and not node.kwargs:
                self._select_matmul_kernel(node, node.args[1], node.args[2], node.args[0], reduced_axis=0)
        for node in reversed(list(graph.nodes)):
            if node.target in (CAST, WEIGHT) and not node.users:
                graph.erase_node(node)
        program.graph_module.recompile()

    def _fold_constant_weights(self, program: ExportedProgram, get_tensor_name: Callable[[Tensor], str | None]) -> None:
        state = {**program.state_dict, **program.constants}
        constants = {
            spec.arg.name: state[spec.target] for spec in program.graph_signature.input_specs if spec.target in state
        }
        origins: dict[Node, Node] = {}  # maps each input-independent node to its first weight ancestor
        site_keys: dict[Any, int] = {}

        def compute_value(node: Node) -> Any:
            if node.op == "placeholder":
                return constants[node.name].detach()
            args, kwargs = map_arg((node.args, node.kwargs), compute_value)
            return node.target(*args, **kwargs)  # pyright: ignore[reportCallIssue]

        for node in program.graph.nodes:
            sources = node.all_input_nodes
            if node.op == "placeholder" and node.name in constants:
                origins[node] = node
            elif node.op == "call_function" and sources and origins.keys() >= set(sources) and not node.is_impure():
                origins[node] = origins[sources[0]]
            if node.target is CAST and node in origins:
                site: ActivationSite = SITES[node.args[1]]  # pyright: ignore[reportArgumentType]
                has_state = site.quantizer.fmt.is_static or site.quantizer.stored_scales is not None
                key = sources[0], site.axes, site.quantizer if has_state else site.quantizer.fmt
                if key not in site_keys:
                    encoded = encode_weight(site.quantizer, compute_value(sources[0]), site.axes, self.original_dtypes)
                    name = get_tensor_name(constants[origins[node].name]) or site.quantizer.name
                    site_keys[key] = self._register_site(WeightSite(name, encoded))
                node.target, node.args = WEIGHT, (sources[0], site_keys[key])

    def _fuse_concatenated_weights(self, node: Node) -> None:
        """Replaces the concatenated weights of a fused linear with one tensor of codes."""
        parts: Any = node.args[0]
        if node.args[1:] not in ((), (0,)) or node.kwargs or any(part.target is not WEIGHT for part in parts):
            return
        weights: list[WeightSite] = [SITES[part.args[1]] for part in parts]
        encodings = [weight.encoded for weight in weights]
        if any(
            encoding.fmt != encodings[0].fmt or encoding.axis != 1 or encoding.codes.ndim != 2 for encoding in encodings
        ):
            return

        def concatenate_qparams(tensors: Any) -> Tensor | None:
            pairs = zip(tensors, encodings, strict=True)
            return (
                None
                if tensors[0] is None
                else torch.cat([part.expand(len(encoding.codes), -1) for part, encoding in pairs])
            )

        scales = Scales(*map(concatenate_qparams, zip(*(encoding.scales for encoding in encodings), strict=True)))
        encoded = replace(encodings[0], codes=torch.cat([encoding.codes for encoding in encodings]), scales=scales)
        name = _get_fused_name([weight.name for weight in weights])
        node.target, node.args = WEIGHT, (parts[0].args[0], self._register_site(WeightSite(name, encoded)))

    def _select_matmul_kernel(self, node: Node, x: Any, weight: Any, bias: Any, reduced_axis: int) -> None:
        if weight.target is not WEIGHT:
            return
        site: WeightSite = SITES[weight.args[1]]
        encoded = site.encoded
        if encoded.codes.ndim != 2 or encoded.axis != reduced_axis or not isinstance(encoded.fmt.element, Integer):
            return
        cast: ActivationSite | None = SITES[x.args[1]] if x.target is CAST else None
        example = x.meta["val"]
        options = self.options
        allows_kernels = not options.native_types and example.dtype == torch.float32
        if (
            allows_kernels
            and cast is not None
            and cast.axes == (example.ndim - 1,)
            and _can_use_integer_matmul(cast.quantizer.eval_format, encoded.fmt)
        ):
            target, args = INTEGER_MATMUL, (*x.args, weight.args[1])
        elif allows_kernels and options.matmul_nbits is None and example.ndim > 1 and get_nbits_block_size(encoded):
            target, args = NBITS_MATMUL, (x, weight.args[1])
        else:
            site.transposed = bool(options.matmul_nbits) and reduced_axis == 1
            return
        graph = node.graph
        with graph.inserting_before(node):
            new_nodes = [graph.call_function(target, args)]
            if bias is not None:
                new_nodes.append(graph.call_function(aten.add.Tensor, (new_nodes[0], bias)))
        for new_node in new_nodes[:-1]:
            new_node.meta = dict(node.meta)
        node.target, node.args, node.kwargs = (
            new_nodes[-1].target,
            new_nodes[-1].args,
            {},
        )  # in place, as it may be a named output
        graph.erase_node(new_nodes[-1])


def get_nbits_block_size(encoded: Encoded) -> int | None:
    """Returns a block size with which MatMulNBits holds a matrix of integer codes exactly, or None."""
    fmt = encoded.fmt
    fits_operator = isinstance(fmt.element, Integer) and fmt.element.bits <= 4 and fmt.scaling_rule.is_affine
    if not fits_operator or encoded.scales.scale is None or fmt.granularity == "column" or not encoded.codes.numel():
        return None
    # The kernels take a power of two from 16 on. A block must lie within one group, and the last may be partial.
    block_size = math.gcd(fmt.block_size or 32, 128)
    return block_size if block_size >= 16 else None


def _can_use_integer_matmul(activations: Format, weights: Format) -> bool:
    """Returns whether both are integer formats whose scales are constant along the reduced axis."""
    is_per_row_or_tensor = all(
        isinstance(fmt.scaling_rule, RangeScaling) and fmt.granularity in ("row", "tensor")
        for fmt in (activations, weights)
    )
    fits_int8 = isinstance(weights.element, Integer) and weights.element.bits <= 8 and not weights.element.fraction_bits
    return is_per_row_or_tensor and fits_int8 and weights.symmetric and activations.element == Integer(8)


def _get_common_prefix(paths: list[list[str]]) -> list[str]:
    return [parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))]


def _get_fused_name(names: list[str]) -> str:
    """Returns `a.q+k.weight` for `a.q.weight` and `a.k.weight`."""
    paths = [name.split(".") for name in names]
    prefix = _get_common_prefix([path[:-1] for path in paths])
    suffix = _get_common_prefix([path[: len(prefix) : -1] for path in paths])[::-1]
    middles = [".".join(path[len(prefix) : len(path) - len(suffix)]) for path in paths]
    return ".".join([*prefix, "+".join(middles), *suffix])
