"""The rewrite of one graph: each op gets the `FakeQuantize` modules that its `QConfig` specifies."""

import operator
from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any

from torch import nn
from torch.fx import Node

from ...errors import TransformError
from ...graph import COPY_OF, NodeKey, fetch_attr, find_ancestors, get_node_metadata, join_path
from ...numerics import Format
from ...tracing import LeafModuleWrapper, writes_in_place
from ...utils import is_submodule_or_same
from ..context import PassContext, create_node_like
from ..ops import get_data_inputs, get_parameter
from .approximating import insert_approximation
from .attention import decompose_sdpa, is_sdpa
from .dataflow import iter_matrix_sources
from .kv_cache import find_kv_cache_reads
from .lowering import lower_module_call
from .op_matching import OpMatcher, match_affine
from .operations import ArgumentRef, Operand, Operation, QuantizationAxes, get_sample_dims
from .rules import QConfig, has_default_formats
from .state import QuantizationState

OP_KIND = NodeKey[str]("quantization.op_kind")  # set for the quantizable ops that consist of one node


class GraphQuantizer:
    """Inserts the `FakeQuantize` modules of one graph, and records its sites.

    Args:
        context: The graph.
        state: The rules and quantizers of the model.
        should_skip: Returns True for the nodes that stay unchanged.
    """

    def __init__(
        self, context: PassContext, state: QuantizationState, should_skip: Callable[[Node], bool] = lambda _: False
    ) -> None:
        self.context, self.state, self.should_skip = context, state, should_skip
        self.graph_pass = state.graph_pass
        self._shared_nodes: dict[tuple[Any, ...], Node] = {}  # quantized tensors that later ops may reuse
        self._deferred_formats: dict[Node, Format] = {}  # formats of attention scores, by their softmax

    def rewrite_graph(self) -> None:
        """Rewrites the graph in place."""
        context = self.context
        if any("kv_cache" in rule.ops for rule in self.state.rules.rules):
            self.matcher = OpMatcher(context)
            for operation in list(find_kv_cache_reads(self.matcher)):
                if not self.should_skip(operation.node):
                    self._process_kv_cache(operation)
        for node in list(context.gm.graph.nodes):
            if is_sdpa(node) and not self.should_skip(node) and self._has_attention_rule(context.get_node_path(node)):
                decompose_sdpa(node)
        self.matcher = OpMatcher(context)
        for node in list(context.gm.graph.nodes):
            mutates = node.op != "output" and bool(get_node_metadata(node).mutates or writes_in_place(node, context.gm))
            if node in self.matcher.operations and not self.should_skip(node):
                self._process_operation(self.matcher.operations[node], mutates)
            if mutates:
                self._shared_nodes.clear()
        for node in self.matcher.unsupported_nodes:
            if (path := context.get_node_path(node)) in self.graph_pass.selection:
                module = fetch_attr(context.root, node.target)
                reason = f"no fake-quantized implementation for this {type(module).__name__}; its weights stay in float"
                context.record_skipped(self.graph_pass, context.create_site_name(path, "module"), reason)
                self.state.reported_uses.update((name, path) for name in self._get_module_parameters(node.target))

    def _process_kv_cache(self, operation: Operation) -> None:
        path, target = self.context.get_node_path(operation.node), self.state.rules.target
        is_excluded = path not in self.graph_pass.selection and not self.state.choose_qconfig(path, "kv_cache").is_unset
        if is_excluded and target and target.op_kinds:
            raise TransformError(
                f"target={target.name!r} has one KV cache format for all layers, but {path} is excluded"
            )
        self._process_operation(operation, mutates=False)

    def _has_attention_rule(self, path: str) -> bool:
        qconfigs = [self.state.choose_qconfig(path, kind) for kind in ("attention", "softmax")]
        return path in self.graph_pass.selection and not all(qconfig.is_unset for qconfig in qconfigs)

    def _get_module_parameters(self, target: Any) -> list[str]:
        """Returns the names in the whole model of the parameters of a submodule, without its biases."""
        names = [name for name, _ in fetch_attr(self.context.root, target).named_parameters() if name != "bias"]
        return [self.context.get_full_path(join_path(target, name)) for name in names]

    def _find_weight_parameters(self, operation: Operation) -> list[str]:
        """Returns the names of the parameters from which the weight of `operation` is computed."""
        context, activations = self.context, self.matcher.dataflow.activations
        if operation.module is not None:
            return self._get_module_parameters(operation.node.target)
        sources = [operand.source for operand in operation.operands if operand.role == "weight"]
        names = []
        for node in find_ancestors(sources, lambda node: set(get_data_inputs(node)) - activations):
            if get_parameter(node, context) is not None:
                names.append(context.get_full_path(str(node.target)))
            elif node.op == "get_attr" and str(node.target).partition(".")[0] not in context.helpers:
                owner, _, attribute = str(node.target).rpartition(".")  # possibly a parametrized weight
                if isinstance(fetch_attr(context.root, owner), nn.Module):
                    originals = (f".parametrizations.{attribute}.", f".{attribute}_")
                    candidates = self._get_module_parameters(owner)
                    names += [name for name in candidates if any(part in f".{name}" for part in originals)]
        return sorted(set(names))

    def _locate_site(self, operation: Operation, parameter_names: list[str]) -> tuple[str, str, str, str | None]:
        """Returns the module path, the op kind, the site label, and the reason if default formats don't apply."""
        context, path = self.context, self.context.get_node_path(operation.node)
        if operation.kind != "linear":
            return path, operation.kind, operation.kind, None
        weight = next((operand.source for operand in operation.operands if operand.role == "weight"), None)
        source = weight and list(iter_matrix_sources(weight, -1))[-1][0]
        parameter = get_parameter(source, context)
        owner, label = path, "linear"
        if source is not None and parameter is not None:
            owner, _, label = context.get_full_path(str(source.target)).rpartition(".")
        if owner not in self.state.heads and is_submodule_or_same(owner, path):
            path = owner  # attention modules apply the weights of their child linears themselves
        if parameter is not None and parameter.ndim > 2:
            # The eager fallback uses the same name: a model may trace its experts in one mode and not in another.
            return path, "experts", label, None
        kind = "experts" if "experts" in path.split(".") else "linear"
        return path, kind, "linear", self.state.get_float_reason(owner, parameter_names)

    def _process_operation(self, operation: Operation, mutates: bool) -> None:
        context, graph_pass, node = self.context, self.graph_pass, operation.node
        parameter_names = self._find_weight_parameters(operation)
        path, kind, label, float_reason = self._locate_site(operation, parameter_names)
        site = context.create_site_name(path, label)
        if not operation.inner_nodes and kind != "kv_cache":
            OP_KIND[node] = kind
        qconfig = self._defer_score_formats(operation, self.state.choose_qconfig(path, kind, float_reason is None))
        if qconfig.is_unset and not has_default_formats(kind):
            return
        self.state.reported_uses.update((name, context.get_node_path(node)) for name in parameter_names)
        is_write_observed = mutates and not operation.inner_nodes and (get_node_metadata(node).effect or not node.users)
        if path not in graph_pass.selection:
            context.record_skipped(graph_pass, site, "excluded")
        elif qconfig.is_unset and self.state.rules.is_empty and not float_reason:
            context.record_applied(graph_pass, site, "no format is set")
        elif qconfig.is_unset:
            context.record_skipped(graph_pass, site, float_reason or "no format is set")
        elif is_write_observed and not isinstance(context.root, LeafModuleWrapper):
            context.record_skipped(graph_pass, site, "writes in place to a tensor that is also read through an alias")
        else:
            details, weight_axes = self._rewrite_operation(operation, qconfig, site, mutates)
            if details:
                context.record_applied(graph_pass, site, ", ".join(details))
            for name in parameter_names if f"weight {qconfig.weight}" in details else ():
                self.state.record_weight(site, kind, name, weight_axes)

    def _defer_score_formats(self, operation: Operation, qconfig: QConfig) -> QConfig:
        """Moves dynamic quantization of attention scores after the mask, since its scale would read later tokens."""
        if operation.kind == "softmax" and qconfig.input[0].is_identity:
            return replace(qconfig, input=(self._deferred_formats.get(operation.node, qconfig.input[0]),))
        softmax = self.matcher.score_softmaxes.get(operation.node)
        if softmax is None or operation.kind not in ("attention", "activation"):
            return qconfig
        if operation.kind == "activation" and _has_dynamic_scale(qconfig.input[0]):
            self._deferred_formats[softmax], qconfig = qconfig.input[0], replace(qconfig, input=(Format(),))
        if _has_dynamic_scale(qconfig.output):
            self._deferred_formats[softmax], qconfig = qconfig.output, replace(qconfig, output=Format())
        return qconfig

    def _rewrite_operation(
        self, operation: Operation, qconfig: QConfig, site: str, mutates: bool
    ) -> tuple[list[str], QuantizationAxes | None]:
        """Returns a description of every change, and the axes of the weight if a whole parameter is quantized."""
        node, details, weight_axes, input_count = operation.node, [], None, 0
        has_parameter_format = not (qconfig.weight.is_identity and qconfig.bias.is_identity)
        needs_lowering = has_parameter_format or qconfig.approximation or has_default_formats(operation.kind)
        if operation.module is not None and needs_lowering:
            lower_module_call(node, operation.module, self.context)
            for operand in operation.operands:
                operand.arguments = [ArgumentRef(node, 0)]
            operation.operands += match_affine(node)
        if operation.value_operand is not None and qconfig.value_axis == "head":
            operation.value_operand.transpose_axes()
        for operand in operation.operands:
            fmt = qconfig.get_format(operand.role, input_count)
            input_count += operand.role == "input"
            label = f"input{input_count}" if operand.role == "input" and input_count > 1 else operand.role
            if not fmt.is_identity:
                is_shareable = not mutates and not operation.inner_nodes
                parameter_axes = self._quantize_operand(operation, operand, fmt, f"{site}.{label}", is_shareable)
                weight_axes = parameter_axes if operand.role == "weight" else weight_axes
                details.append(f"{label} {fmt}")
        if qconfig.approximation and insert_approximation(operation, qconfig.approximation, self.context):
            details.append(f"approximated by {qconfig.approximation}")
        elif qconfig.approximation:
            self.context.record_skipped(self.graph_pass, f"{site}.approximation", "unsupported form of norm")
        if not qconfig.output.is_identity:
            self._quantize_outputs(operation, qconfig.output, f"{site}.output")
            details.append(f"output {qconfig.output}")
        return details, weight_axes

    def _insert_fake_quantize(
        self, source: Node, user: Node, role: str, fmt: Format, name: str, axes: QuantizationAxes
    ) -> Node:
        training = None if self.context.trace is None else get_node_metadata(user).training
        is_parameter = get_parameter(source, self.context) is not None
        module = self.state.create_fake_quantize(name, fmt, role, axes, training, is_parameter)
        return create_node_like(self.context, source, "call_module", self.context.add_submodule(module), source)

    def _quantize_operand(
        self, operation: Operation, operand: Operand, fmt: Format, name: str, is_shareable: bool
    ) -> QuantizationAxes | None:
        """Returns the axes of the quantized tensor if it is a parameter."""
        graph, source, axes = self.context.gm.graph, operand.source, operand.axes
        views: list[Node] = []
        if operand.role == "weight" and operation.spatial_rank:
            axes = _get_kernel_axes(operation, source, fmt)
        elif operand.role == "weight" and len(axes.dims) == 1:
            # Quantizing the parameter before it is transposed or indexed allows caching and export.
            *view_chain, (base, dim) = iter_matrix_sources(source, axes.dims[0])
            if get_parameter(base, self.context) is not None:
                views, source, axes = [view for view, _ in view_chain], base, QuantizationAxes((dim,))
        source_key = source.target if source.op == "get_attr" else source
        key = source_key, fmt, axes, operand.is_masked, get_node_metadata(operation.node).training
        with graph.inserting_before(min(argument.node for argument in operand.arguments)):
            if is_shareable and key in self._shared_nodes:
                result = self._shared_nodes[key]
                quantizer = self.state.calibration.get_quantizer(name, fmt)
                self.context.helpers[str(result.target)].shared_quantizers.append(quantizer)
            else:
                result = self._insert_fake_quantize(source, operation.node, operand.role, fmt, name, axes)
                self.context.helpers[str(result.target)].is_masked = operand.is_masked
                COPY_OF[result] = COPY_OF.get(source) or source
                if is_shareable:
                    self._shared_nodes[key] = result
            for view in reversed(views):
                result = graph.node_copy(view, lambda node, old=view.args[0], new=result: new if node is old else node)
        for argument in operand.arguments:
            argument.set_value(result)
        for view in views:
            if not view.users:
                graph.erase_node(view)
        return None if get_parameter(source, self.context) is None else axes

    def _quantize_outputs(self, operation: Operation, fmt: Format, name: str) -> None:
        outputs, result_kind = {operation.node: name}, get_node_metadata(operation.node).kind
        if result_kind == "other" or (operation.kind == "rotary" and result_kind != "tensor"):
            items: Any = [user for user in operation.node.users if user.target is operator.getitem]
            outputs = {item: f"{name}{item.args[1] + 1 if item.args[1] else ''}" for item in items}
        for output, label in outputs.items():
            with self.context.gm.graph.inserting_after(output):
                result = self._insert_fake_quantize(output, operation.node, "output", fmt, label, operation.output_axes)
            output.replace_all_uses_with(result, lambda user, result=result: user is not result)


def _has_dynamic_scale(fmt: Format) -> bool:
    return fmt.is_scaled and (fmt.tensor_scale or not fmt.is_static)


def _get_kernel_axes(operation: Operation, weight: Node, fmt: Format) -> QuantizationAxes:
    """Returns axes that give a convolution one scale per output channel, and blocks along the input channels."""
    shape, dims = get_node_metadata(weight).shape, get_sample_dims(operation.spatial_rank)
    module: Any = operation.module
    if module is not None:  # the metadata of a parametrized weight has no shape
        channels = (module.in_channels, module.out_channels)[:: 1 if module.transposed else -1]
        shape = (channels[0], channels[1] // module.groups, *module.kernel_size)
    if operation.kind == "conv":
        if shape is not None and shape[1] == 1 and fmt.block_size is not None:  # depthwise
            return QuantizationAxes((-1,), (shape[0], -1))
        return QuantizationAxes(dims)
    groups: Any = ArgumentRef(operation.node, 6, "groups").get_value(1) if module is None else module.groups
    if shape is None or not isinstance(groups, int) or groups == 1:
        return QuantizationAxes((0, *dims[1:]))
    if groups == shape[0]:
        return QuantizationAxes((-1,), (-1, prod(shape[2:])))
    return QuantizationAxes((1, *dims[1:]), (groups, shape[0] // groups, *shape[1:]))
