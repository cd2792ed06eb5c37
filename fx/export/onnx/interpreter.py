"""Conversion of an FX graph to an ONNX model."""

import ast
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import evaluator, optimizer, version_converter
from onnxscript.values import Opset
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule

from ..._torch_compat import get_onnx_op_recorder_class, tree_map_only
from ..errors import ExportError
from ..model_copy import Retriever, call_with_name
from ..signature import iter_leaves, make_unique_name
from ..workarounds import suppress_exporter_output
from .builder import DEFAULT_OPSET, GraphBuilder
from .context import ExportContext
from .dynamic_axes import rename_symbolic_dims
from .functions import Outliner, Scope
from .lowering import build_converters
from .matmul_nbits import DOMAIN as NBITS_DOMAIN
from .options import Dispatcher, ExportOptions, FunctionOptions, get_overloads
from .program import convert_program, get_relative_module_path
from .storage import WeightStorage, prevent_matmul_fusion

PreservedModules = Collection[type[nn.Module] | str]
PRODUCER_NAME = "composer-fx"
NATIVE_OPSET = 24  # the first with both FLOAT4E2M1 and FLOAT8E8M0


class DynamoInterpreter:
    """Converts a graph into the model that `graph_builder` holds. The operators' conversions are torch.onnx's.

    Args:
        graph_builder: The builder that receives the ONNX model.
        retriever: Supplies weights by name: a mapping, or a function of the name and optionally the model's tensor.
            If it returns None or raises KeyError, the model's tensor is used.
        dispatcher: Converters for ops, which override those of torch.onnx.
        example_inputs: A tuple of positional inputs or a dict of keyword inputs, nested as the graph takes them.
        export_options: Options for the conversion of operators and inputs.
        optimize_submodules: Whether to optimize the bodies of local functions, as well as the main graph.
        function_options: Options for local functions.
        submodule_naming: Gives a local function's name from the module's path and the module.
        parameter_naming: Gives an initializer's name from the tensor's name and optionally the tensor.
        module_name: The graph's path in a larger model. It prefixes the names that the functions above receive.
        default_values: Values for arguments by name. A tensor becomes an input that a caller may leave out.
    """

    def __init__(
        self,
        graph_builder: GraphBuilder,
        retriever: Retriever | None = None,
        dispatcher: Dispatcher | None = None,
        example_inputs: Any = None,
        export_options: ExportOptions | None = None,
        optimize_submodules: bool = False,
        function_options: FunctionOptions | None = None,
        submodule_naming: Callable[..., str] | None = None,
        parameter_naming: Callable[..., str] | None = None,
        module_name: str | None = None,
        default_values: Mapping[str, Any] | None = None,
    ) -> None:
        self.builder, self.retriever, self.dispatcher = graph_builder, retriever, dispatcher or Dispatcher()
        self.example_inputs, self.default_values = example_inputs, dict(default_values or {})
        self.export_options = export_options or ExportOptions()
        self.optimize_submodules, self.function_options = optimize_submodules, function_options or FunctionOptions()
        self.submodule_naming, self.parameter_naming = submodule_naming, parameter_naming
        self.module_name = module_name or ""
        self.preserved_modules: tuple[type[nn.Module] | str, ...] = ()
        self.named_modules: dict[str, nn.Module] = {}
        self._submodule_names: dict[str, str] = {}

    def register_named_modules(
        self,
        parent_interpreter: "DynamoInterpreter | None",
        preserved_modules: PreservedModules | None,
        named_modules: Mapping[str, nn.Module] | None = None,
    ) -> None:
        """Selects the modules to export as local functions.

        Args:
            parent_interpreter: An interpreter to share function names with.
            preserved_modules: Module classes or paths. None inherits those of `parent_interpreter`.
            named_modules: The modules that a bare `Graph` refers to, by path.
        """
        if parent_interpreter is not None:
            self._submodule_names = parent_interpreter._submodule_names
            preserved_modules = parent_interpreter.preserved_modules if preserved_modules is None else preserved_modules
        is_single = isinstance(preserved_modules, type | str)
        self.preserved_modules = (preserved_modules,) if is_single else tuple(preserved_modules or ())
        self.named_modules = dict(named_modules or {})

    def get_submodule_name(self, module_name: str, module: nn.Module) -> str:
        """Returns a unique function name for `module`: by default its class name, with a number if needed."""
        path = self._qualify_name(module_name)
        if path not in self._submodule_names:
            name = (
                call_with_name(self.submodule_naming, path, module) if self.submodule_naming else type(module).__name__
            )
            self._submodule_names[path] = make_unique_name(name, self._submodule_names.values())
        return self._submodule_names[path]

    def flatten_inputs(self, x: Any) -> list[Tensor]:
        """Returns the tensors in the nested inputs `x`, in the order of the ONNX model's inputs."""
        return [leaf for _, leaf in iter_leaves(x) if isinstance(leaf, Tensor)]

    def add_aten_as_function(
        self,
        name_fct: str,
        fct: Callable[..., Any],
        can_set: Mapping[str, Any] | None,
        output_names: Sequence[str],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        domain: str = "aten",
    ) -> str | tuple[str, ...]:
        """Creates a local function from a converter, and appends a call of it to the builder's graph.

        Args:
            name_fct: The function's name.
            fct: The converter, which emits onnxscript operators.
            can_set: The `dtype` and `shape` of the outputs, both optional.
            output_names: The names of the outputs.
            args: Positional arguments of `fct`. A string that names a graph value becomes an input.
            kwargs: Keyword arguments of `fct`, treated like `args`.
            domain: The function's domain.

        Returns:
            The output name, or a tuple of names if there are several.
        """
        model = self.builder.model
        values = ir.convenience.create_value_mapping(model.graph)
        args, kwargs = tree_map_only(str, lambda name: values.get(name, name), (args, kwargs))
        recorder = get_onnx_op_recorder_class()(Opset("", self.builder.opset), {})
        with evaluator.default_as(recorder):  # pyright: ignore[reportArgumentType]
            results = fct(*args, **kwargs)
        results = list(results) if isinstance(results, Sequence) else [results]
        model.graph.extend(recorder.nodes)
        for node in recorder.nodes:
            model.opset_imports.setdefault(node.domain, node.version or 1)
        for identifier, function in recorder.functions.items():
            model.functions.setdefault(identifier, ir.from_proto(function.to_function_proto()))  # pyright: ignore
        scope = Scope(make_unique_name(name_fct, {node.name for node in model.graph}), name_fct, domain)
        call = Outliner(model, lambda _: name_fct).outline_nodes(recorder.nodes, scope, results=results)
        assert call is not None
        for result, name in zip(call.outputs, output_names, strict=True):
            result.name = name
            if can_set and "dtype" in can_set:
                result.dtype = ir.DataType(can_set["dtype"])
            if can_set and "shape" in can_set:
                result.shape = ir.Shape(can_set["shape"])
        return output_names[0] if len(output_names) == 1 else tuple(output_names)

    def run(self, graph: Graph | GraphModule | ExportedProgram | nn.Module) -> GraphBuilder:
        """Converts `graph` and returns the builder. Unlike `export_onnx`, it doesn't verify the result."""
        context = self.create_context(graph)
        context.run_export(self.export_options, lambda options: self.convert_context(context, options))
        return self.builder

    def create_context(self, graph: Graph | ExportedProgram | nn.Module) -> ExportContext:
        """Returns the export context for `graph` and this interpreter's inputs and retriever."""
        return ExportContext(
            graph,
            self.example_inputs,
            self.default_values,
            self._retrieve_tensor,
            self.named_modules,
            self.export_options.kv_cache,
        )

    def convert_context(self, context: ExportContext, options: ExportOptions) -> None:
        """Replaces the builder's model with the conversion of `context.program`."""
        opset = self.builder.opset
        if context.recorder.sites and opset < DEFAULT_OPSET:
            raise ExportError(f"a quantized model needs opset {DEFAULT_OPSET} or later, not {opset}")
        storage = WeightStorage(options.native_types, self._get_parameter_name)
        converters = build_converters(storage) | self.dispatcher.registered_functions
        with suppress_exporter_output():
            # With a later opset, only some torch versions emit fused operators, so the model is upgraded below.
            model = convert_program(context.program, converters, min(opset, DEFAULT_OPSET), context.prefix)
            if any(node.domain == NBITS_DOMAIN for node in model.graph):
                model.opset_imports[NBITS_DOMAIN] = 1
            passes.InlinePass()(model)
            weights = self._lift_weights_to_inputs(model, context, storage)
            version_converter.convert_version(model, max(opset, NATIVE_OPSET if options.native_types else 0))
        rename_symbolic_dims(model, context.axes, context.flat_model.input_names, options.kv_cache)
        self._outline_functions(model, context, options)
        with suppress_exporter_output():
            self._optimize_model(model)
        if not (options.matmul_nbits or options.native_types):
            for graph in (model.graph, *model.functions.values()):
                prevent_matmul_fusion(graph)
        self._restore_names_and_initializers(model, context, weights)
        passes.ClearMetadataAndDocStringPass()(model)  # stack traces contain local paths
        model.producer_name, model.producer_version = PRODUCER_NAME, None
        model.ir_version = max(
            10, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", model.opset_imports[""])])
        )
        self.builder.model = model

    def _qualify_name(self, name: str) -> str:
        return ".".join(filter(None, (self.module_name, name)))

    def _retrieve_tensor(self, name: str, default: Tensor | None) -> Tensor | None:
        if self.retriever is None or isinstance(self.retriever, Mapping):
            return (self.retriever or {}).get(self._qualify_name(name))
        return call_with_name(self.retriever, self._qualify_name(name), default)

    def _get_parameter_name(self, name: str, tensor: Tensor) -> str:
        name = self._qualify_name(name)
        return call_with_name(self.parameter_naming, name, tensor) if self.parameter_naming else name

    def _lift_weights_to_inputs(
        self, model: ir.Model, context: ExportContext, storage: WeightStorage
    ) -> dict[ir.Value, tuple[str, Any]]:
        """Temporarily converts the weights to graph inputs, so that the optimizer can't fold, merge or rename them."""
        graph, weights = model.graph, {}
        placeholders: dict[int, ir.Value] = {}
        for node in list(graph):
            tensor = (
                node.attributes["value"].value if node.op_type == "Constant" and "value" in node.attributes else None
            )
            if tensor is not None and storage.tensors.get(tensor.name) is tensor:
                if id(tensor) not in placeholders:
                    placeholders[id(tensor)] = ir.val(f"stored_{len(placeholders)}", tensor.dtype, tensor.shape)
                node.outputs[0].replace_all_uses_with(placeholders[id(tensor)])
                graph.remove(node, safe=True)
        passes.RemoveUnusedNodesPass()(model)
        state = {**context.program.state_dict, **context.program.constants}
        for key, value in list(graph.initializers.items()):
            if name := context.get_tensor_name(state[key]):
                name = self._get_parameter_name(name, state[key])
                if any(name == used_name for used_name, _ in weights.values()):
                    raise ExportError(f"parameter_naming gives two tensors the name {name!r}")
                weights[graph.initializers.pop(key)], value.const_value = (name, value.const_value), None
        used_names = {name for name, _ in weights.values()}
        for name, tensor in storage.tensors.items():
            if id(tensor) in placeholders:  # a tied embedding may use the name for the float weight
                weights[placeholders[id(tensor)]] = (
                    make_unique_name(f"{name}_quantized", used_names) if name in used_names else name,
                    tensor,
                )
        graph.inputs.extend(weights)
        return weights

    def _outline_functions(self, model: ir.Model, context: ExportContext, options: ExportOptions) -> None:
        selected_ops, modules = (
            options.aten_as_function,
            dict(context.flat_model.model.named_modules(remove_duplicate=False)),
        )
        if not (selected_ops or self.preserved_modules):
            return
        modules |= self.named_modules
        ops = (
            set()
            if isinstance(selected_ops, bool)
            else {str(overload) for op in selected_ops for overload in get_overloads(op)}
        )
        classes = tuple(entry for entry in self.preserved_modules if isinstance(entry, type))
        matched: set[Any] = set()

        def get_scopes(node: ir.Node) -> tuple[Scope, ...]:
            *calls, name = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "['']"))
            target = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.class_hierarchy", "['']"))[-1]
            scopes = []
            for call in filter(None, (get_relative_module_path(scope, context.prefix) for scope in calls)):
                path = call.partition("@")[0]
                if isinstance(modules.get(path), classes) or path in self.preserved_modules:
                    scopes.append(Scope(call, type(modules[path]), self.function_options.domain))
                    matched.update((path, *type(modules[path]).__mro__))
            if target in ops or (selected_ops is True and target.startswith("aten.")):
                scopes.append(Scope(name, target, "aten"))
            return tuple(scopes)

        def get_function_name(scope: Scope) -> str:
            path = scope.call.partition("@")[0]
            is_op = isinstance(scope.kind, str)
            return re.sub(r"\W", "_", scope.kind) if is_op else self.get_submodule_name(path, modules[path])

        Outliner(model, get_function_name).outline_scopes(get_scopes)
        for missing in (entry for entry in self.preserved_modules if entry not in matched):
            warnings.warn(f"no submodule {getattr(missing, '__name__', missing)} computes anything here", stacklevel=2)

    def _optimize_model(self, model: ir.Model) -> None:
        excluded_functions = {} if self.optimize_submodules else dict(model.functions)
        imports = dict(model.opset_imports)
        for identifier in excluded_functions:
            del model.functions[identifier]
        passes.CommonSubexpressionEliminationPass()(model)  # parallel linears quantize one input
        optimizer.optimize_ir(model, inline=False)
        if excluded_functions:
            model.functions.update(excluded_functions)
            model.opset_imports.update(imports)
            passes.RemoveUnusedFunctionsPass()(model)

    def _restore_names_and_initializers(
        self, model: ir.Model, context: ExportContext, weights: dict[ir.Value, tuple[str, Any]]
    ) -> None:
        graph, flat_model = model.graph, context.flat_model
        del graph.inputs[len(flat_model.input_names) :]
        names = dict(
            zip((*graph.inputs, *graph.outputs), (*flat_model.input_names, *flat_model.output_names), strict=True)
        )
        used_names = set(names.values())
        tensors = {value: tensor for value, (_, tensor) in weights.items() if value.uses()}
        names |= {value: make_unique_name(weights[value][0], used_names) for value in tensors}
        used_names = set(names.values())
        for value in (*graph.initializers.values(), *(output for node in graph.all_nodes() for output in node.outputs)):
            if value.name in used_names and value not in names:
                value.name = f"{value.name}_inner"
        for value, name in names.items():
            value.name = name
        for value in graph.inputs:
            if isinstance(default := self.default_values.get(value.name or ""), Tensor):
                tensors[value] = ir.tensor(default.detach().cpu().numpy().astype(value.dtype.numpy()))  # pyright: ignore
        for value, tensor in tensors.items():
            value.const_value, tensor.name = tensor, value.name
            value.metadata_props.clear()
            graph.register_initializer(value)
        passes.NameFixPass()(model)
