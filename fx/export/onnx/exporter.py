"""Verified export of a model to an ONNX file."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
from torch import nn

from ..destination import check_not_directory, check_overwrite, commit_files, create_staging_directory
from ..errors import ExportError
from ..model_copy import Retriever
from .builder import DEFAULT_OPSET, GraphBuilder
from .dynamic_axes import InputAxes
from .interpreter import NATIVE_OPSET, PRODUCER_NAME, DynamoInterpreter, PreservedModules
from .options import Dispatcher, DynamicAxes, ExportOptions, FunctionOptions
from .sidecar_files import list_sidecar_files, write_sidecar_files
from .verification import verify_outputs, verify_structure, warn_about_static_axes


def export_onnx(
    model: nn.Module,
    example_inputs: Any,
    path: str | Path,
    *,
    opset: int = DEFAULT_OPSET,
    external_data: bool | None = None,
    dynamic_axes: DynamicAxes | None = None,
    native_types: bool = False,
    matmul_nbits: bool | None = None,
    kv_cache: bool = False,
    tokenizer: Any = None,
    class_names: Sequence[str] | None = None,
    aten_as_function: Collection[Any] | bool = False,
    preserved_modules: PreservedModules | None = None,
    optimize_submodules: bool = False,
    function_options: FunctionOptions | None = None,
    dispatcher: Dispatcher | Mapping[Any, Callable[..., Any]] | None = None,
    retriever: Retriever | None = None,
    submodule_naming: Callable[..., str] | None = None,
    parameter_naming: Callable[..., str] | None = None,
    default_values: Mapping[str, Any] | None = None,
) -> Path:
    """Exports a model in evaluation mode, with its transforms, to an ONNX file.

    The file is written only after onnxruntime has matched the model on the example inputs and on other shapes.

    Args:
        model: The model, which is not modified.
        example_inputs: A dict of keyword inputs, or a tuple of positional inputs.
        path: The file to write. If it exists, it must be a previous export.
        opset: The version of the default operator set.
        external_data: Whether to write the weights to `path` + ".data". By default, only above 2 GB.
        dynamic_axes: See `ExportOptions`. An axis that can't be verified at a second size is made static.
        native_types: See `ExportOptions`. It needs onnx 1.19.
        matmul_nbits: See `ExportOptions`.
        kv_cache: See `ExportOptions`. Only the `input_ids` of `example_inputs` are used.
        tokenizer: A tokenizer or an image processor to save beside the file, with a transformers model's configs.
        class_names: The names of the classes, to save beside the file as classes.json.
        aten_as_function: See `ExportOptions`.
        preserved_modules: Classes or paths of the modules to export as local functions.
        optimize_submodules: See `DynamoInterpreter`.
        function_options: See `DynamoInterpreter`.
        dispatcher: See `DynamoInterpreter`. A mapping is converted to a `Dispatcher`.
        retriever: See `DynamoInterpreter`.
        submodule_naming: See `DynamoInterpreter`.
        parameter_naming: See `DynamoInterpreter`.
        default_values: See `DynamoInterpreter`.

    Returns:
        The path of the file.

    Raises:
        ExportError: If the conversion or the verification fails, or an unrelated file would be overwritten.
    """
    path = Path(path).expanduser()
    check_not_directory(path, "model.onnx")
    validate_options(opset=opset, native_types=native_types, kv_cache=kv_cache, dynamic_axes=dynamic_axes)
    if native_types:  # the form that is run must have the same standard operators
        matmul_nbits = bool(matmul_nbits)
    options = ExportOptions(
        aten_as_function=aten_as_function, dynamic_axes=dynamic_axes, matmul_nbits=matmul_nbits, kv_cache=kv_cache
    )
    interpreter = DynamoInterpreter(
        GraphBuilder(opset),
        retriever,
        Dispatcher(dispatcher) if isinstance(dispatcher, Mapping) else dispatcher,
        example_inputs,
        options,
        optimize_submodules,
        function_options,
        submodule_naming,
        parameter_naming,
        default_values=default_values,
    )
    interpreter.register_named_modules(None, preserved_modules)
    context = interpreter.create_context(model)
    destination = path.resolve()
    with create_staging_directory(destination) as staging_directory:
        staging_path = staging_directory / destination.name

        def write_and_verify(options: ExportOptions) -> InputAxes:
            for file in staging_directory.iterdir():
                file.unlink()
            interpreter.convert_context(context, options)
            interpreter.builder.save(staging_path, external_data)
            verify_structure(staging_path)
            return context.axes if options.native_types else verify_outputs(staging_path, context)

        verified_axes = context.run_export(options, write_and_verify)
        requested_axes = context.axes
        while verified_axes != context.axes:  # a static axis makes runtimes reject the sizes that were not verified
            options = replace(
                options, dynamic_axes=dict(zip(context.reference.input_names, verified_axes, strict=True))
            )
            verified_axes = context.run_export(options, write_and_verify)
        if native_types:  # onnxruntime may lack these types, so only the equivalent default form was run
            context.run_export(replace(options, native_types=True), write_and_verify)
        file_names = sorted((file.name for file in staging_directory.iterdir()), reverse=True)  # external data first
        previous_names = _list_previous_files(destination)
        check_overwrite(destination.parent, file_names, previous_names)
        write_sidecar_files(destination, model, tokenizer, class_names)
        commit_files(staging_directory, destination.parent, file_names, previous_names)
    warn_about_static_axes(context, requested_axes, is_explicit=dynamic_axes is not None)
    return path


def validate_options(**options: Any) -> None:
    """Checks the keyword arguments of `export_onnx` that don't depend on the model."""
    inspect.signature(export_onnx).bind(None, None, None, **options)
    GraphBuilder(options.get("opset", DEFAULT_OPSET))
    if options.get("kv_cache") and options.get("dynamic_axes") is not None:
        raise ValueError("kv_cache=True defines the dynamic axes, so it can't be combined with dynamic_axes")
    if options.get("native_types") and onnx.defs.onnx_opset_version() < NATIVE_OPSET:
        raise ExportError(
            f"native_types needs opset {NATIVE_OPSET}, and so onnx 1.19 or later, but onnx {onnx.__version__} is "
            "installed: pip install 'onnx>=1.19'"
        )


def check_destination(path: Path) -> None:
    """Raises `ExportError` if `path` or its external data file exists and is not part of a previous export."""
    check_not_directory(path, "model.onnx")
    path = path.resolve()
    check_overwrite(path.parent, [path.name, f"{path.name}.data"], _list_previous_files(path))


def list_files(path: Path) -> list[Path]:
    """Returns the files of the export at `path`, beginning with the model."""
    path = path.resolve()
    return [*map(path.with_name, _list_previous_files(path)), *list_sidecar_files(path)]


def _list_previous_files(path: Path) -> list[str]:
    """Returns the names of the model file and its external data file, if composer-fx wrote the file at `path`."""
    if not path.is_file():
        return []
    # A ModelProto starts with ir_version (2 bytes) and producer_name, so a large file needs no parsing.
    header = onnx.ModelProto(producer_name=PRODUCER_NAME).SerializeToString()
    with path.open("rb") as file:
        if file.read(2 + len(header))[2:] != header:
            return []
    data_name = f"{path.name}.data"
    if not path.with_name(data_name).is_file():
        return [path.name]
    initializers = onnx.load(path, format="protobuf", load_external_data=False).graph.initializer
    is_referenced = any(entry.value == data_name for tensor in initializers for entry in tensor.external_data)
    return [path.name, data_name] if is_referenced else [path.name]
