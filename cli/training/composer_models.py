"""The ComposerModel wrappers that give a user's module a task's loss and metrics."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from composer.loss import soft_cross_entropy
from composer.models import ComposerClassifier, ComposerModel, HuggingFaceModel
from torch import Tensor, nn
from torchmetrics import Metric

AlignTargets = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Maps logits and labels to logits of shape (N, classes) and their N targets."""


class TransformersModel(HuggingFaceModel):
    """A text model from transformers.

    Attributes:
        align_targets: If set, the loss is computed from the logits, and the module's own loss is ignored.
    """

    align_targets: AlignTargets | None = None

    def _check_tokenizer_and_maybe_resize_embeddings(self, allow_embedding_resizing: bool) -> None:
        # Composer reads `config.vocab_size`, which a config with a `text_config` does not have.
        vocab_size = getattr(self.config.get_text_config(), "vocab_size", None)
        if self.tokenizer is not None and vocab_size and vocab_size < len(self.tokenizer):
            raise ValueError(f"vocab_size={vocab_size} is less than the tokenizer's {len(self.tokenizer)} tokens")

    def loss(self, outputs: Any, batch: Any) -> Tensor:
        """Returns the training loss of `batch`."""
        if self.align_targets is None:
            return super().loss(outputs, batch)
        return soft_cross_entropy(*self.align_targets(outputs["logits"], batch["labels"]))

    def eval_forward(self, batch: Any, outputs: Any = None) -> Any:
        """Returns the logits of `batch`."""
        # Composer shifts the labels in place, and automatic microbatching may evaluate them again.
        batch["labels"] = batch["labels"].clone()
        return super().eval_forward(self.add_decoder_inputs(batch), outputs)

    def add_decoder_inputs(self, batch: Any) -> Any:
        """Returns `batch` with the `decoder_input_ids` that an encoder-decoder model derives from its labels."""
        config, module = self.config, self.model
        if not config.is_encoder_decoder or "decoder_input_ids" in batch:
            return batch
        if prepare_decoder_inputs := getattr(module, "prepare_decoder_input_ids_from_labels", None):
            return batch | {"decoder_input_ids": prepare_decoder_inputs(labels=batch["labels"])}
        token_ids = nn.functional.pad(batch["labels"][:, :-1], (1, 0), value=config.decoder_start_token_id)
        return batch | {"decoder_input_ids": token_ids.masked_fill(token_ids < 0, config.pad_token_id)}


class LogitsModel(ComposerClassifier):
    """Any module that maps images or token ids to logits."""

    def __init__(self, module: nn.Module, metrics: dict[str, Metric], align_targets: AlignTargets) -> None:
        super().__init__(module, train_metrics={}, val_metrics=metrics)  # pyright: ignore[reportArgumentType]
        self.align_targets = align_targets

    def forward(self, batch: Any) -> Tensor:
        """Returns the logits of `batch`."""
        inputs = get_module_inputs(self, batch)
        return compute_logits(self.module, inputs)

    def loss(self, outputs: Tensor, batch: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Returns the cross-entropy of the logits `outputs` for the labels of `batch`."""
        return soft_cross_entropy(*self.align_targets(outputs, get_labels(batch)))

    def update_metric(self, batch: Any, outputs: Any, metric: Metric) -> None:
        """Updates `metric` with the logits `outputs` and the labels of `batch`."""
        metric.update(*self.align_targets(outputs, get_labels(batch)))


def compute_logits(module: nn.Module, inputs: dict[str, Tensor] | tuple[Any, ...]) -> Tensor:
    """Calls `module` with keyword or positional `inputs`, and returns its logits."""
    output = module(**inputs) if isinstance(inputs, dict) else module(*inputs)
    return output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)


def get_labels(batch: Any) -> Tensor:
    """Returns the labels of a mapping, or of a pair of inputs and labels."""
    return batch["labels"] if isinstance(batch, Mapping) else batch[1]


def unwrap_module(model: ComposerModel) -> nn.Module:
    """Returns the user's module inside `model`, or `model` itself if the user built the ComposerModel."""
    if isinstance(model, HuggingFaceModel):
        return model.model
    return model.module if isinstance(model, LogitsModel) else model


def get_module_inputs(model: ComposerModel, batch: Any) -> dict[str, Tensor] | tuple[Any, ...]:
    """Returns the keyword or positional arguments that `unwrap_module(model)` takes from `batch`."""
    module = unwrap_module(model)
    if module is model:
        return (batch,)
    if not isinstance(batch, Mapping):
        return (batch[0],)
    if isinstance(model, TransformersModel):
        batch = model.add_decoder_inputs(batch)
    is_transformers = isinstance(model, HuggingFaceModel)
    names = list(model.model_forward_args if is_transformers else inspect.signature(module.forward).parameters)
    keywords = {name: value for name, value in batch.items() if name in names and name != "labels"}
    if "input_ids" in keywords:
        return keywords
    return {names[0]: batch["input_ids"], **keywords} if keywords else (batch["input_ids"],)
