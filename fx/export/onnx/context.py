"""The state of one ONNX export: the reference model, the captured program and its example tensors."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule

from ...errors import TransformError
from ...numerics import CAST_OVERRIDE, Axis, Float, Quantizer, decode
from ...passes import copy_graph
from ..errors import ExportError, format_root_cause
from ..model_copy import (
    copy_model_for_export,
    get_named_tensors,
    get_storage_address,
    upcast_model_to_float32,
    upcast_to_float32,
)
from ..signature import FlatModel
from ..workarounds import disable_kv_cache, iter_fallback_implementations, suppress_exporter_output
from .custom_ops import QuantizerRecorder, encode_weight
from .dynamic_axes import expand_singleton_dims, select_dynamic_axes
from .kv_cache import CachedFlatModel
from .options import ExportOptions
from .program import capture_program

RetrieveFunction = Callable[[str, Any], Tensor | None]
JITTER = 0.02  # relative to one quantization step


class ExportContext:
    """Holds a float32 reference copy of the model, and the program most recently captured from it.

    Args:
        graph: The model, graph or program to export.
        example_inputs: Its inputs, or None to use those that `graph` was traced with.
        default_values: Values for the arguments that `example_inputs` omits.
        retrieve: Returns the tensor for a name, or None to keep the model's.
        named_modules: The modules that a bare `Graph` refers to.
        kv_cache: Whether the inputs and outputs are those of `CachedFlatModel`.
    """

    prefix = "model"  # the attribute of FlatModel that prefixes each module path in the program
    program: ExportedProgram
    recorder: QuantizerRecorder

    def __init__(
        self,
        graph: Graph | ExportedProgram | nn.Module,
        example_inputs: Any,
        default_values: Mapping[str, Any],
        retrieve: RetrieveFunction,
        named_modules: Mapping[str, nn.Module],
        kv_cache: bool,
    ) -> None:
        model = _to_module(graph, retrieve, named_modules)
        if example_inputs is None:
            example_inputs = _get_recorded_inputs(graph, model)
        flat_class = CachedFlatModel if kv_cache else FlatModel
        self._flatten = partial(flat_class, example_inputs=example_inputs, default_values=default_values)
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            self.reference = self._flatten(copy_model_for_export(model, retrieve))
        self.original_dtypes = upcast_model_to_float32(self.reference)
        disable_kv_cache(self.reference)
        self._parameter_addresses = {get_storage_address(parameter) for parameter in self.reference.parameters()}
        try:
            self.run_reference(self.reference.get_example_tensors())
        except TransformError:
            raise
        except Exception as error:
            raise ExportError(f"the model fails on the example inputs: {format_root_cause(error)}") from error

    def run_reference(self, tensors: list[Tensor], jitter: torch.Generator | None = None) -> list[Tensor]:
        """Returns the model's outputs. With `jitter`, activations get slight noise before they are quantized."""

        def fake_quantize(quantizer: Quantizer, tensor: Tensor, axis: Axis) -> Tensor:
            address, element = get_storage_address(tensor), quantizer.fmt.element
            if address in self.original_dtypes:
                return decode(encode_weight(quantizer, tensor, axis, self.original_dtypes))
            if jitter is not None and element is not None and address not in self._parameter_addresses:
                bits = element.mantissa_bits + 1 if isinstance(element, Float) else element.bits - 1
                tensor = tensor * (1 + max(JITTER * 2.0**-bits, 1e-6) * torch.randn(tensor.shape, generator=jitter))
            with CAST_OVERRIDE(None):
                return quantizer(tensor, False, axis)

        with (
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
            torch.autocast("cpu", enabled=False),
            CAST_OVERRIDE(fake_quantize),
        ):
            return self.reference([upcast_to_float32(tensor).clone() for tensor in tensors])

    def run_export(self, options: ExportOptions, convert: Callable[[ExportOptions], Any]) -> Any:
        """Captures a program and returns the result of `convert`, retrying both with fallback implementations."""
        examples = self.reference.get_example_tensors()
        requested_axes = options.dynamic_axes
        if requested_axes is None and isinstance(self.reference, CachedFlatModel):
            requested_axes = self.reference.dynamic_axes
        self.axes = select_dynamic_axes(self.reference.input_names, examples, requested_axes)
        self.tensors = [
            upcast_to_float32(tensor) for tensor in expand_singleton_dims(examples, self.axes, self.run_reference)
        ]
        self.flat_model = self._flatten(copy_model_for_export(self.reference.model))
        self.flat_model.output_names = self.reference.output_names
        self._tensor_names = {
            _get_tensor_key(tensor): name for name, tensor in reversed(get_named_tensors(self.flat_model.model).items())
        }
        errors = []
        for _ in iter_fallback_implementations(self.flat_model):
            try:
                self._capture_program(options)
                return convert(options)
            except ExportError as error:
                errors.append(error)
        raise errors[0]

    def _capture_program(self, options: ExportOptions) -> None:
        self.recorder = QuantizerRecorder(options, self.original_dtypes)
        with suppress_exporter_output(), torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
            self.program = capture_program(
                self.flat_model, [tensor.clone() for tensor in self.tensors], self.axes, self.recorder
            )
            self.recorder.rewrite_program(self.program, self.get_tensor_name)
        for (
            node
        ) in self.program.graph.nodes:  # torch.onnx drops the keys, which hold the call index of a repeated module
            stack = node.meta.get("nn_module_stack", {})
            for key, (path, module_class) in stack.items():
                if "@" in key and "@" not in path:
                    stack[key] = f"{path}@{key.rpartition('@')[2]}", module_class

    def get_tensor_name(self, tensor: Tensor) -> str | None:
        """Returns the first name of a parameter or buffer in the model, or None for any other tensor."""
        return self._tensor_names.get(_get_tensor_key(tensor))


def _get_tensor_key(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _to_module(graph: Any, retrieve: RetrieveFunction, named_modules: Mapping[str, nn.Module]) -> nn.Module:
    if isinstance(graph, ExportedProgram):
        module = graph.module()
        del module.train, module.eval  # both raise, because the mode is captured in the graph
        return module
    if not isinstance(graph, Graph):
        return graph
    if graph.owning_module is not None and graph.owning_module.graph is graph:
        return graph.owning_module
    attributes: dict[str, Any] = {}
    for node in graph.nodes:
        if node.op in ("call_module", "get_attr"):
            name = str(node.target)
            owner, _, attribute = name.rpartition(".")
            value = named_modules.get(name, getattr(named_modules.get(owner), attribute, None))
            attributes[name] = (
                retrieve(name, node.meta.get("val")) if value is None and node.op == "get_attr" else value
            )
            if attributes[name] is None:
                raise ExportError(f"the graph uses {name}, which neither register_named_modules nor the retriever gave")
    return GraphModule(attributes, copy_graph(graph))


def _get_recorded_inputs(graph: Any, model: nn.Module) -> Any:
    """Returns the inputs that `graph` was traced with, or zeros of the same shapes and dtypes."""
    if isinstance(graph, ExportedProgram) and graph.example_inputs is not None:
        args, kwargs = graph.example_inputs
        names = [node.target for node in model.graph.find_nodes(op="placeholder")]  # pyright: ignore
        return dict(zip(names, args, strict=False)) | kwargs if kwargs else args
    nodes = model.graph.find_nodes(op="placeholder") if isinstance(model, GraphModule) else []
    values: list[Any] = [node.meta.get("val", node.meta.get("example_value")) for node in nodes]
    if not values or not all(isinstance(value, Tensor) for value in values):
        raise ExportError("example_inputs are needed: a tuple of positional inputs, or a dict of keyword inputs")
    sizes = [[size if isinstance(size, int) else size.node.hint for size in value.shape] for value in values]
    return tuple(torch.zeros(shape, dtype=value.dtype) for shape, value in zip(sizes, values, strict=True))
