"""Aware substitution on one GraphModule, as a `torch.fx.Transformer` that users can extend."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from torch.fx import GraphModule, Node, Proxy, Transformer
from torch.fx.node import map_aggregate

from ...graph import NODE_METADATA, fetch_attr, get_node_metadata, join_path
from ...numerics import FormatSpec
from ...utils import Patterns
from ..context import PassContext
from ..lm_head import find_head_paths
from ..manager import create_graph_module
from .attention import inline_graph, is_sdpa
from .fake_quantize import FakeQuantize
from .graph_pass import FakeQuantizePass
from .rules import RuleSpecs
from .substitution import OP_KIND, GraphQuantizer

_SITE_NAMES = {"add": "resadd", "matmul": "actmatmul", "attention": "actmatmul"}


class AwareOp(nn.Module):
    """A function or tensor method as a module, so that its site has a path that hooks and `old_gms` can find."""

    def __init__(self, target: Callable[..., Any] | str) -> None:
        super().__init__()
        self.target = target

    def extra_repr(self) -> str:
        """Returns the name of the target."""
        return getattr(self.target, "__name__", str(self.target))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the target."""
        if isinstance(self.target, str):
            return getattr(args[0], self.target)(*args[1:], **kwargs)
        return self.target(*args, **kwargs)


class DMXAwareTransformer(Transformer):
    """Applies the rewrite of `AwareSubstitution` to a GraphModule.

    Each function or method that could be quantized becomes a module named after its scope. Formats add `FakeQuantize`
    modules. The result shares the parameters of `module`, which is not modified.

    Args:
        module: The traced model.
        node_name_to_scope: For each node's name, the path and class of the module that made it, as a tracer gives.
        old_gms: Previous results, whose modules and static scales are reused wherever the names match.
        nodeInputs: For each node's name, example `(args, kwargs)`. Only `module_graph` of a compound mapping needs it.
        weights: The format of the weights of linears and convolutions.
        activations: The format of their inputs.
        rules: Overrides for selected ops, as for `apply_aware_substitution`.
        include: Patterns of the module paths to quantize.
        exclude: Patterns of the module paths to skip.
    """

    def __init__(
        self,
        module: GraphModule,
        node_name_to_scope: Mapping[str, tuple[str, Any]],
        old_gms: Sequence[GraphModule] | None = None,
        nodeInputs: Mapping[str, Any] | None = None,
        *,
        weights: FormatSpec = None,
        activations: FormatSpec = None,
        rules: RuleSpecs = None,
        include: Patterns = None,
        exclude: Patterns = None,
    ) -> None:
        super().__init__(module)
        self.node_name_to_scope, self.old_gms, self.nodeInputs = node_name_to_scope, list(old_gms or ()), nodeInputs
        self.dmx_aware_functional_mappings: dict[Any, Callable[..., nn.Module]] = {}
        self.graph_pass = FakeQuantizePass(
            weights=weights, activations=activations, rules=rules, include=include, exclude=exclude
        )
        self.new_attributes: dict[
            str, Any
        ] = {}  # the result's modules and attributes that `module` doesn't have, by path
        self._current_node: Node | None = None

    def add_dmx_aware_functional_mapping(self, target: Any, dmx_module_cls: Callable[..., nn.Module]) -> None:
        """Replaces calls of `target` with a module of this class.

        `target` is a function, its `str`, a method's name or a class of module. The call's keywords that the class
        takes go to its constructor. A class that replaces modules is built by `from_raw(module)` if it has that.
        If `is_compound` is set, the graph from `module_graph(*args, **kwargs)` is merged in.
        """
        self.dmx_aware_functional_mappings[target] = dmx_module_cls

    def _find_mapped_class(self, node: Node) -> Any:
        if not node.op.startswith("call_"):
            return None
        target = type(fetch_attr(self.module, node.target)) if node.op == "call_module" else node.target
        names = target, str(target), f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', '')}"
        return next(filter(None, map(self.dmx_aware_functional_mappings.get, names)), None)

    def transform(self) -> GraphModule:
        """Returns the new GraphModule."""
        original, state = self.module, self.graph_pass.state
        assert isinstance(original, GraphModule)
        self.module = gm = create_graph_module(original, original.graph, {})
        for node in gm.graph.nodes:
            if node.op != "call_module" and node.name in self.node_name_to_scope:
                NODE_METADATA[node] = replace(get_node_metadata(node), scope=self.node_name_to_scope[node.name][0])
        for old_gm in reversed(self.old_gms):
            for module in old_gm.modules():
                if isinstance(module, FakeQuantize):
                    state.calibration.add_quantizers([module.quantizer, *module.shared_quantizers])
        state.heads |= find_head_paths(original)
        context = PassContext(gm, gm, "")
        GraphQuantizer(context, state, lambda node: self._find_mapped_class(node) is not None).rewrite_graph()
        try:
            self.graph, self.new_graph = gm.graph, type(gm.graph)()
            self.new_graph.set_codegen(gm.graph._codegen)
            self.tracer.graph, self.new_attributes = self.new_graph, {}
            result = self.run(enable_io_processing=False)
            self.new_graph.output(_unwrap_proxies(result))
            return self._build_graph_module(gm)
        finally:
            self.module, self.graph = original, original.graph

    def _build_graph_module(self, gm: GraphModule) -> GraphModule:
        targets = {str(node.target) for node in self.new_graph.nodes if node.op in ("call_module", "get_attr")}
        attributes = {
            path: self.new_attributes[path] if path in self.new_attributes else fetch_attr(gm, path) for path in targets
        }
        result = GraphModule(attributes, self.new_graph, type(gm).__name__)
        for path, module in result.named_modules():
            if path in self.new_attributes or isinstance(module, FakeQuantize) or type(module) is nn.Module or not path:
                module.training = gm.training
        vars(result)["quantization_pass"] = self.graph_pass  # keeps its optimizer hook alive
        self.graph_pass.attach_optimizer_hook(result)
        return result

    def run_node(self, n: Node) -> Any:
        """Adds the counterpart of the node `n` to the new graph."""
        self._current_node = n
        return super().run_node(n)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Adds a function call, as a module call if it is mapped or quantizable."""
        return self._transform_call("call_function", target, args, kwargs)

    def call_method(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Adds a method call, as a module call if it is mapped or quantizable."""
        return self._transform_call("call_method", target, args, kwargs)

    def call_module(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Adds a module call, to the mapped module if the class has a mapping."""
        if (
            self._current_node is not None
            and (cls := self._find_mapped_class(self._current_node))
            and target not in self.new_attributes
        ):
            self.add_submod(
                target, cls.from_raw(fetch_attr(self.module, target)) if hasattr(cls, "from_raw") else cls()
            )
        return self._create_proxy("call_module", target, args, kwargs)

    def _create_proxy(self, op: str, target: Any, args: Any, kwargs: Any) -> Proxy:
        return Proxy(
            self.new_graph.create_node(op, target, tuple(_unwrap_proxies(args)), dict(_unwrap_proxies(kwargs))),
            self.tracer,
        )

    def _transform_call(self, op: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        node = self._current_node
        assert node is not None
        kind, mapped_class = OP_KIND.get(node), self._find_mapped_class(node)
        # A lowered layer keeps its module in the result, and that module must not get a child.
        is_layer = get_node_metadata(node).scope in self._get_leaf_paths()
        if mapped_class is None and (is_layer or not (kind or is_sdpa(node))):
            return self._create_proxy(op, target, args, kwargs)
        label = _SITE_NAMES.get(kind or "", getattr(target, "__name__", str(target)).strip("_"))
        name = self.create_unique_name_in_scope(join_path(get_node_metadata(node).scope, label))
        if mapped_class is None:
            self.add_submod(name, AwareOp(target))
            return self._create_proxy("call_module", name, args, kwargs)
        options = {
            key: value
            for key, value in kwargs.items()
            if key in inspect.signature(mapped_class).parameters and not isinstance(value, Proxy)
        }
        module, kwargs = mapped_class(**options), {key: value for key, value in kwargs.items() if key not in options}
        if getattr(module, "is_compound", False):
            example_args, example_kwargs = (self.nodeInputs or {}).get(node.name, ((), {}))
            example_kwargs = {key: value for key, value in example_kwargs.items() if key not in options}
            return Proxy(
                self.merge_graph(module.module_graph(*example_args, **example_kwargs), name, args, kwargs), self.tracer
            )
        self.add_submod(name, module)
        return self._create_proxy("call_module", name, args, kwargs)

    def _get_leaf_paths(self) -> set[str]:
        return {path for path, module in self.module.named_modules() if path and type(module) is not nn.Module}

    def add_submod(self, name: str, mod: nn.Module) -> None:
        """Adds `mod` to the result, or reuses the module of the same class that a previous result has at `name`."""
        self.new_attributes[name] = mod
        for old_gm in reversed(self.old_gms):
            previous = dict(old_gm.named_modules(remove_duplicate=False)).get(name)
            if type(previous) is type(mod) and vars(previous).get("target") == vars(mod).get("target"):
                self.new_attributes[name] = previous

    def create_unique_name_in_scope(self, cand_name: str) -> str:
        """Returns `cand_name`, with the first suffix of `_1`, `_2`, ... that makes it unique if it is in use."""
        name, count = cand_name, 0
        while self._is_name_in_use(name):
            count += 1
            name = f"{cand_name}_{count}"
        return name

    def _is_name_in_use(self, name: str) -> bool:
        try:
            fetch_attr(self.module, name)
        except AttributeError:
            return any(f"{path}.".startswith(f"{name}.") for path in self.new_attributes)
        return True

    def merge_graph(self, subgraph: GraphModule, scope: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Node:
        """Inlines a call of `subgraph`, with its modules under `scope`, and returns the result node."""
        bound = inspect.signature(subgraph.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        result, new_nodes = inline_graph(
            self.new_graph, subgraph.graph, _unwrap_proxies(list(bound.arguments.values())), scope
        )
        for node in new_nodes:
            if node.op in ("call_module", "get_attr"):
                attribute = fetch_attr(subgraph, str(node.target).removeprefix(f"{scope}."))
                if isinstance(attribute, nn.Module):
                    self.add_submod(str(node.target), attribute)
                else:
                    self.new_attributes[str(node.target)] = attribute
        return result


def _unwrap_proxies(value: Any) -> Any:
    return map_aggregate(value, lambda item: item.node if isinstance(item, Proxy) else item)  # pyright: ignore
