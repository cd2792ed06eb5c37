"""Export of trained models. The exporters are imported on first use, because they need optional packages."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import ExportError, require_extra
from .formats import ExportFormat, describe_export, export_model, validate_destination, validate_format, validate_model

if TYPE_CHECKING:
    from .gguf.exporter import export_gguf
    from .huggingface.pretrained import describe_serving, export_pretrained, load_pretrained
    from .onnx.builder import GraphBuilder
    from .onnx.exporter import export_onnx
    from .onnx.interpreter import DynamoInterpreter
    from .onnx.options import Dispatcher, ExportOptions, FunctionOptions

__all__ = [
    "Dispatcher",
    "DynamoInterpreter",
    "ExportError",
    "ExportFormat",
    "ExportOptions",
    "FunctionOptions",
    "GraphBuilder",
    "describe_export",
    "describe_serving",
    "export_gguf",
    "export_model",
    "export_onnx",
    "export_pretrained",
    "load_pretrained",
    "validate_destination",
    "validate_format",
    "validate_model",
]

_LAZY_MODULES = {
    "Dispatcher": "onnx.options",
    "DynamoInterpreter": "onnx.interpreter",
    "ExportOptions": "onnx.options",
    "FunctionOptions": "onnx.options",
    "GraphBuilder": "onnx.builder",
    "describe_serving": "huggingface.pretrained",
    "export_gguf": "gguf.exporter",
    "export_onnx": "onnx.exporter",
    "export_pretrained": "huggingface.pretrained",
    "load_pretrained": "huggingface.pretrained",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with require_extra("gguf" if name == "export_gguf" else "export"):
        return getattr(import_module(f".{_LAZY_MODULES[name]}", __name__), name)
