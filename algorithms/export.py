"""A callback that exports the model at the end of a fit."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from composer.algorithms import EMA
from composer.core import Callback, State
from composer.loggers import Logger
from composer.models import ComposerClassifier, HuggingFaceModel
from composer.utils import dist, format_name_with_dist_and_time
from torch import nn

from ..fx._torch_compat import tree_map_only
from ..fx.export import ExportError, ExportFormat, export_model, validate_destination, validate_format, validate_model
from ..fx.runtime import unwrap_model

log = logging.getLogger(__name__)
_LABEL_KEYS = ("labels", "label", "label_ids", "start_positions", "end_positions", "next_sentence_label")


class ExportModel(Callback):
    """Exports the trained model, with its transforms, on rank 0 when a fit ends.

    With Composer's EMA algorithm, it exports the averaged weights, which are the ones that evaluation uses.

    Args:
        path: A file for ONNX and GGUF, or else a directory. It may contain format variables, such as `{run_name}`.
        format: "onnx", "gguf", "hf" or "compressed-tensors".
        example_inputs: The inputs of the exported module. By default, two samples of the first training batch.
        options: Keyword arguments of `fx.export_onnx` or `fx.export_gguf`.
    """

    def __init__(
        self,
        path: str,
        format: ExportFormat = "onnx",
        example_inputs: Any = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.path, self.format, self.example_inputs, self.options = str(path), format, example_inputs, options or {}
        validate_format(format, **self.options)
        self._example_batch: Any = None

    def fit_start(self, state: State, logger: Logger) -> None:
        """Raises the errors that would otherwise occur after training."""
        if state.fsdp_config is not None:
            raise ExportError("ExportModel can't export a model that FSDP has sharded: export from a checkpoint")
        if self.format != "onnx" and not isinstance(unwrap_model(state.model), HuggingFaceModel):
            raise ExportError(f"the format {self.format} needs a HuggingFaceModel")
        model = unwrap_model(state.model)
        validate_model(model, self.format, self._get_options(model)["tokenizer"])
        validate_destination(self._format_path(state), self.format)

    def before_forward(self, state: State, logger: Logger) -> None:
        """Saves samples of the first batch as the example."""
        if self._example_batch is None and self.example_inputs is None:
            self._example_batch = _clone_first_samples(state.batch)

    def fit_end(self, state: State, logger: Logger) -> None:
        """Exports the model."""
        if dist.get_global_rank() != 0:
            return
        if self._example_batch is None and self.example_inputs is None:  # a resumed run with no remaining step
            self._example_batch = _clone_first_samples(next(iter(state.train_dataloader or [None])))
        model = unwrap_model(state.model)
        module, inputs = _get_module_and_inputs(model, self._example_batch)
        inputs = inputs if self.example_inputs is None else self.example_inputs
        with _use_ema_weights(state):
            path = export_model(module, inputs, self._format_path(state), self.format, **self._get_options(model))
        log.info("Exported the model to %s", path)

    def _get_options(self, model: nn.Module) -> dict[str, Any]:
        return {"tokenizer": getattr(model, "tokenizer", None), **self.options}

    def _format_path(self, state: State) -> str:
        return format_name_with_dist_and_time(self.path, state.run_name, state.timestamp)


@contextmanager
def _use_ema_weights(state: State) -> Iterator[None]:
    """Temporarily swaps in the EMA weights, unless a checkpoint has already left them in the model."""
    with ExitStack() as stack:
        for ema in state.algorithms:
            if isinstance(ema, EMA) and ema.ema_model is not None and ema.ema_started and not ema.ema_weights_active:
                ema.ema_model.swap_params(state.model)
                stack.callback(ema.ema_model.swap_params, state.model)
        yield


def _clone_first_samples(batch: Any) -> Any:
    """Clones the first two samples, or the whole batch if its tensors differ in their first dimension."""
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    batch_sizes: set[Any] = set()
    tree_map_only(torch.Tensor, lambda tensor: batch_sizes.add(tensor.shape[:1]), batch)
    can_slice = len(batch_sizes) == 1 and () not in batch_sizes
    return tree_map_only(torch.Tensor, lambda tensor: (tensor[:2] if can_slice else tensor).detach().clone(), batch)


def _get_module_and_inputs(model: nn.Module, batch: Any) -> tuple[nn.Module, Any]:
    """Returns the module inside a known Composer wrapper, or else `model`, and its inputs from `batch`."""
    if isinstance(model, ComposerClassifier) and type(model).forward is ComposerClassifier.forward:
        return model.module, batch and (batch[0],)
    if not isinstance(model, HuggingFaceModel):
        return model, (batch,)
    batch = batch or {}
    inputs = {key: value for key, value in batch.items() if key in model.model_forward_args and key not in _LABEL_KEYS}
    if model.config.is_encoder_decoder and "decoder_input_ids" not in inputs and "labels" in batch:
        inputs["decoder_input_ids"] = batch["labels"].clamp(min=0)  # the example only needs valid ids
    return model.model, inputs
