"""Dispatch on the export format, for the command and the callback."""

import shlex
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, get_args

from torch import nn

from .errors import require_extra

ExportFormat = Literal["onnx", "gguf", "hf", "compressed-tensors"]
_FILE_FORMAT_EXTRAS = {"onnx": "export", "gguf": "gguf"}


def _import_exporter(format: str) -> Any:
    if format in _FILE_FORMAT_EXTRAS:
        with require_extra(_FILE_FORMAT_EXTRAS[format]):
            return import_module(f".{format}.exporter", __package__)
    if format == "compressed-tensors":
        with require_extra("compressed-tensors"):
            import_module(".huggingface.compressed", __package__)
    elif format != "hf":
        raise ValueError(f"format must be one of {', '.join(get_args(ExportFormat))}, not {format!r}")
    return import_module(".huggingface.pretrained", __package__)


def validate_format(format: str, **options: Any) -> None:
    """Checks an export format and its options without a model, so that errors are raised before training.

    Raises:
        ValueError: If `format` is unknown or doesn't take `options`.
        TypeError: If an option is unknown.
        ExportError: If a required package is missing or too old.
    """
    exporter = _import_exporter(format)
    if format in _FILE_FORMAT_EXTRAS:
        exporter.validate_options(**options)
    elif options:
        raise ValueError(f"options apply only to onnx and gguf, not to {format}")


def validate_destination(path: str | Path, format: str) -> None:
    """Raises `ExportError` if an export to `path` would overwrite a file that is not part of a previous export."""
    _import_exporter(format).check_destination(Path(path).expanduser())


def validate_model(model: nn.Module, format: str, tokenizer: Any) -> None:
    """Raises `ExportError` if `format` can't hold the architecture or the tokenizer, whatever the weights are."""
    if format == "gguf":
        _import_exporter(format).validate_model(model, tokenizer)


def export_model(
    model: nn.Module,
    example_inputs: Any,
    path: str | Path,
    format: str = "onnx",
    tokenizer: Any = None,
    class_names: Sequence[str] | None = None,
    **options: Any,
) -> Path:
    """Calls the exporter of `format` with `options` and returns the path written.

    `tokenizer` may be an image processor. Only ONNX needs `class_names`: a transformers config already has them.
    """
    exporter = _import_exporter(format)
    if format == "onnx":
        return exporter.export_onnx(
            model, example_inputs, path, tokenizer=tokenizer, class_names=class_names, **options
        )
    if format == "gguf":
        return exporter.export_gguf(model, example_inputs, path, tokenizer=tokenizer, **options)
    return exporter.export_pretrained(
        model, example_inputs, path, packed=format != "hf", tokenizer=tokenizer, **options
    )


def describe_export(path: Path, format: str) -> str:
    """Returns lines with the size of the export at `path` and the command or call that serves it."""
    exporter = _import_exporter(format)
    if format == "onnx":
        files = exporter.list_files(path)
        names = [str(file.relative_to(files[0].parent)) for file in files[1:]]
        notes = [f"Beside it: {', '.join(names)}"] if names else []
        command = f"Serve it with: onnxruntime.InferenceSession({str(path)!r})"
    elif format == "gguf":
        files, notes, command = [path], [], f"Serve it with: {shlex.join(['llama-server', '-m', str(path)])}"
    else:
        files, notes, command = list(path.rglob("*")), [], exporter.describe_serving(path)
    byte_count = sum(file.stat().st_size for file in files if file.is_file())
    return "\n".join([*notes, f"Size: {byte_count / 1e6:,.1f} MB", command])
