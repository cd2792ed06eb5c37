"""Loads an export in the runtime that serves it."""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from ... import fx
from ...configs.errors import RecipeError, require_packages, wrap_config_errors
from ..training import DTYPE_KEYWORD, compute_logits

LogitsFunction = Callable[[Any], Tensor]
"""Maps a module's keyword or positional inputs, on the CPU, to its logits."""


@dataclass(frozen=True)
class LoadedExport:
    """An export that is ready to run.

    Attributes:
        runtime: The name of the library that runs it.
        compute_logits: Runs one batch.
        size_bytes: The size of its files.
    """

    runtime: str
    compute_logits: LogitsFunction
    size_bytes: int


def load_export(path: Path, auto_class_name: str, max_length: int) -> LoadedExport:
    """Loads an ONNX file, a GGUF file or a transformers directory.

    Args:
        path: The export.
        auto_class_name: The transformers auto class that has the task's head.
        max_length: The maximum number of tokens in a sample.

    Raises:
        RecipeError: If `path` is none of these, or fails to load.
    """
    suffix, auto_class = path.suffix.lower(), getattr(transformers, auto_class_name)
    with wrap_config_errors(f"{path}: can't load it", Exception):  # each runtime has its own error types
        if (path / "config.json").is_file():
            runtime, function = _load_directory(path, auto_class)
        elif suffix == ".onnx":
            runtime, function = "onnxruntime", _load_onnx(path)
        elif suffix == ".gguf" and importlib.util.find_spec("llama_cpp"):
            runtime, function = "llama.cpp", _load_llama_cpp(path, max_length)
        elif suffix == ".gguf":
            module = auto_class.from_pretrained(
                path.parent, gguf_file=path.name, **{DTYPE_KEYWORD: torch.float32}
            ).eval()
            runtime, function = "transformers, dequantized", functools.partial(compute_logits, module)
        else:
            raise RecipeError(f"{path}: an export is an .onnx file, a .gguf file, or a directory with config.json")
    files = path.iterdir() if path.is_dir() else (path, path.with_name(f"{path.name}.data"))
    return LoadedExport(runtime, function, sum(file.stat().st_size for file in files if file.is_file()))


def _load_directory(path: Path, auto_class: Any) -> tuple[str, LogitsFunction]:
    """Only `fx.load_pretrained` applies the activation formats of an export with float weights."""
    try:
        runtime, module = "fx.load_pretrained", fx.load_pretrained(path)
    except fx.ExportError:  # packed weights, or another tool's directory
        runtime, module = "transformers", auto_class.from_pretrained(path).eval()
    return runtime, functools.partial(compute_logits, module)


def _load_onnx(path: Path) -> LogitsFunction:
    require_packages("onnxruntime", extra="export")
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    specs, output_names = session.get_inputs(), [output.name for output in session.get_outputs()]

    def run_session(inputs: Any) -> Tensor:
        tensors = dict(inputs if isinstance(inputs, dict) else zip((spec.name for spec in specs), inputs, strict=False))
        feeds = {}
        for spec in specs:
            if spec.name in tensors:
                feeds[spec.name] = tensors[spec.name].numpy()
                continue
            batch_size, length = tensors["input_ids"].shape
            if spec.name == "attention_mask":
                feeds[spec.name] = np.ones((batch_size, length), np.int64)
            elif spec.name == "position_ids":
                feeds[spec.name] = np.tile(np.arange(length), (batch_size, 1))
            elif spec.name.startswith("past"):  # an empty cache
                shape = [size if isinstance(size, int) else 0 for size in spec.shape[1:]]
                feeds[spec.name] = np.zeros((batch_size, *shape), np.float32)
        return torch.from_numpy(session.run(["logits" if "logits" in output_names else output_names[0]], feeds)[0])

    return run_session


def _load_llama_cpp(path: Path, max_length: int) -> LogitsFunction:
    import llama_cpp  # pyright: ignore[reportMissingImports]

    model = llama_cpp.Llama(str(path), n_ctx=max_length, logits_all=True, verbose=False)

    def run_model(inputs: Any) -> Tensor:
        rows = []
        for token_ids in inputs["input_ids"].tolist():  # padding is on the right, so it affects no target
            model.reset()
            model.eval(token_ids)
            rows.append(torch.tensor(model.scores[: len(token_ids)]))
        return torch.stack(rows)

    return run_model
