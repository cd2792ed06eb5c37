"""Capture of a flat model with torch.export, and conversion of the program with torch.onnx."""

import traceback
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from ...numerics import CAST_OVERRIDE
from ..errors import ExportError, format_root_cause
from ..signature import FlatModel
from ..workarounds import patch_libraries_for_export
from .custom_ops import QuantizerRecorder
from .dynamic_axes import InputAxes


def capture_program(
    flat_model: FlatModel, tensors: list[Tensor], axes: InputAxes, recorder: QuantizerRecorder
) -> ExportedProgram:
    """Runs torch.export with dynamic `axes`, while `recorder` replaces each quantizer call with one custom op."""
    shapes = [
        {axis: Dim.AUTO for axis in axis_names if tensor.shape[axis] > 1}  # pyright: ignore[reportFunctionMemberAccess]
        for tensor, axis_names in zip(tensors, axes, strict=True)
    ]
    try:
        with torch.no_grad(), patch_libraries_for_export(flat_model), CAST_OVERRIDE(recorder):
            return torch.export.export(flat_model, (tensors,), dynamic_shapes=(shapes,), strict=False)
    except ExportError:
        raise
    except Exception as error:
        raise ExportError(
            f"torch.export can't capture {_locate_error(error, flat_model.model)}: {format_root_cause(error)}"
        ) from error


def _locate_error(error: Exception, model: nn.Module) -> str:
    """Returns the path and source line of the innermost submodule of `model` in the traceback of `error`."""
    paths = {id(vars(module)): path for path, module in model.named_modules()}
    location = "the model"
    for frame, line in traceback.walk_tb(error.__traceback__):
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module) and id(vars(owner)) in paths and frame.f_code.co_name == "forward":
            location = f"{paths[id(vars(owner))] or 'the model'} ({frame.f_code.co_filename}:{line})"
    return location


def get_relative_module_path(scope: str, prefix: str) -> str | None:
    """Returns `scope` relative to the user's model at `prefix`, or None if it is outside that model."""
    if not prefix or scope == prefix:
        return scope.removeprefix(prefix)
    return scope[len(prefix) + 1 :] if scope.startswith(f"{prefix}.") else None


def convert_program(program: ExportedProgram, converters: dict[Any, Any], opset: int, prefix: str) -> ir.Model:
    # torch ignores a converter whose parameter names differ from the op's, unless `partial` hides them.
    """Converts `program` with torch.onnx. An error names the failing op and its module, relative to `prefix`."""
    converters = {op: partial(converter) for op, converter in converters.items()}
    try:
        converted = torch.onnx.export(
            program,
            dynamo=True,
            custom_translation_table=converters,
            opset_version=opset,
            optimize=False,
            verbose=False,
        )
    except Exception as error:
        raise ExportError(_format_conversion_error(error, prefix)) from error
    assert converted is not None
    return converted.model


def _format_conversion_error(error: BaseException, prefix: str) -> str:
    node, cause = None, error
    while cause is not None:
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            value = frame.f_locals.get("node", frame.f_locals.get("n"))
            node = value if isinstance(value, torch.fx.Node) else node
        cause = cause.__cause__
    if node is None or node.op != "call_function":
        return f"the model can't be converted to ONNX: {format_root_cause(error)}"
    scopes = [get_relative_module_path(path, prefix) for path, _ in node.meta.get("nn_module_stack", {}).values()]
    location = f"module {scopes[-1]}" if scopes and scopes[-1] else "the model's own forward"
    if str(node.target).startswith("composer_fx."):
        return f"a quantizer in {location} can't be converted to ONNX: {format_root_cause(error)}"
    return (
        f"the op {node.target} in {location} can't be converted to ONNX ({format_root_cause(error)}). Register "
        f"a converter that builds it from onnxscript operators: "
        f"dispatcher=fx.Dispatcher({{torch.ops.{node.target}: converter}})"
    )


def get_input_shapes(program: ExportedProgram) -> list[tuple[Any, ...]]:
    """Returns the shape of each tensor input, with a SymInt for each dynamic size."""
    names = program.graph_signature.user_inputs
    values = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    return [tuple(value.shape) for value in values if isinstance(value, Tensor)]
