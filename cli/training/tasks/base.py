"""The interface of a task, and the part that text tasks share."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import transformers
from composer.metrics import LanguageCrossEntropy
from composer.models import ComposerModel
from datasets import Dataset
from torch import Tensor, nn
from torchmetrics import Metric

from ....configs import Recipe
from ....configs.errors import RecipeError, wrap_config_errors
from ....configs.loader import parse_lora_component
from .. import models
from ..composer_models import LogitsModel, TransformersModel
from ..data import DatasetSplits
from ..sources import TableLoader
from ..tokenizer import load_tokenizer


@dataclass(frozen=True)
class PredictionOptions:
    """What `Task.predict_samples` needs besides the model.

    Attributes:
        class_names: The name of each output of a classifier's head.
        data_format: The `DatasetSplits.data_format` of the training data.
        max_new_tokens: The maximum length of a generated text.
    """

    class_names: list[str] | None
    data_format: str
    max_new_tokens: int


class Task(ABC):
    """The data handling, model head, loss and metrics of one kind of training.

    Attributes:
        column_roles: The columns that the task reads. The recipe names each as `data.ROLE_column`.
        auto_class_name: The transformers auto class that has the task's head.
        recipe: The run's recipe.
    """

    column_roles: ClassVar[tuple[str, ...]]
    auto_class_name: ClassVar[str]

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The tokenizer, or None if the task has no text."""
        return None

    def load_tables(self) -> tuple[Dataset, Dataset | None]:
        """Returns the training table, and the validation table if the data has one."""
        columns = {role: getattr(self.recipe.data, f"{role}_column") for role in self.column_roles}
        return TableLoader(self.recipe.data, columns).load_tables()

    @abstractmethod
    def load_datasets(self) -> DatasetSplits:
        """Reads the data and converts it to training and validation samples."""

    def finalize_datasets(self, splits: DatasetSplits, model: ComposerModel) -> None:  # noqa: B027
        """Adds to `splits` any preprocessing that depends on the built `model`."""

    def build_preprocessor(self, model: ComposerModel) -> Any:
        """Returns the tokenizer or image processor to save with an export of `model`."""
        return self.tokenizer

    @abstractmethod
    def predict_samples(
        self, model: ComposerModel, inputs: Iterable[Any], options: PredictionOptions
    ) -> Iterator[dict[str, Any]]:
        """Yields the prediction for each text or image path in `inputs`, as JSON values."""

    @abstractmethod
    def create_dummy_batch(self) -> Any:
        """Returns a small batch of two samples, without reading data."""

    @abstractmethod
    def build_config(self, class_names: list[str] | None) -> Any:
        """Returns the transformers config for the task's head."""

    def build_metrics(self, class_names: list[str] | None) -> dict[str, Metric]:
        """Returns the validation metrics by name."""
        # Composer's CrossEntropy averages batch means, which overweights a short last batch.
        return {"loss": LanguageCrossEntropy()}

    @staticmethod
    def align_targets(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns logits of shape (N, classes) and their N targets, for the loss and the metrics."""
        return logits, labels

    def build_model(self, class_names: list[str] | None, load_weights: bool = True) -> ComposerModel:
        """Builds the recipe's module with the task's head, loss and metrics.

        Args:
            class_names: The classes of the data, or None if the task has none.
            load_weights: If False, a pretrained model is built from its config alone.

        Raises:
            RecipeError: If the module cannot be built from the recipe's `model` section.
        """
        spec, class_count = self.recipe.model, len(class_names or ())
        pretrained = spec.pretrained and load_weights
        if spec.source == "factory":
            module = models.build_factory_module(spec, num_classes=class_count, vocab_size=len(self.tokenizer or ()))
        else:
            with wrap_config_errors("model", RuntimeError, AssertionError, ZeroDivisionError):
                if spec.source == "transformers":
                    auto_class, config = getattr(transformers, self.auto_class_name), self.build_config(class_names)
                    module = models.build_transformers_module(spec, auto_class, config, pretrained, class_count)
                else:
                    module = models.build_vision_module(spec, pretrained, class_count)
        if spec.activation_checkpointing:
            models.enable_activation_checkpointing(module)
        if isinstance(module, ComposerModel):
            return module
        return self.wrap_module(module, self.build_metrics(class_names))

    def wrap_module(self, module: nn.Module, metrics: dict[str, Metric]) -> ComposerModel:
        """Returns a ComposerModel that computes the task's loss and `metrics` from the logits of `module`."""
        return LogitsModel(module, metrics, self.align_targets)


class TextTask(Task):
    """A task whose inputs are token ids.

    Attributes:
        peft_task_type: The `task_type` of PEFT's `LoraConfig`.
        shift_labels: Whether position i predicts label i + 1.
    """

    peft_task_type: ClassVar[str]
    shift_labels: ClassVar[bool] = False

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The tokenizer of the recipe's model."""
        return load_tokenizer(self.recipe.model)

    def create_dummy_batch(self) -> Any:
        """Returns two sequences of at most 16 tokens."""
        return {"input_ids": torch.full((2, min(self.recipe.data.max_length, 16)), 3)}

    def build_config(self, class_names: list[str] | None) -> Any:
        """Returns the config. A bare architecture gets the tokenizer's vocabulary size and special tokens."""
        defaults = {}
        if models.is_architecture(self.recipe.model):
            defaults = {
                name: getattr(self.tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")
            }
            defaults["vocab_size"] = len(self.tokenizer)
        return models.load_config(self.recipe.model, defaults)

    def wrap_module(self, module: nn.Module, metrics: dict[str, Metric]) -> ComposerModel:
        """Wraps `module`. A transformers model keeps its own loss, and gets any LoRA adapters."""
        if not isinstance(module, transformers.PreTrainedModel):
            return super().wrap_module(module, metrics)
        spec, max_length = self.recipe.model, self.recipe.data.max_length
        if 0 < (position_count := get_position_count(module)) < max_length:
            raise RecipeError(f"data.max_length: {max_length} is more than the model's {position_count} positions")
        if self.tokenizer is not None and spec.source == "transformers" and not spec.pretrained:
            _reinitialize_padding_rows(module, self.tokenizer)
        with wrap_config_errors("model" if spec.lora is None else "model.lora"):
            model = TransformersModel(
                module,
                self.tokenizer,
                use_logits=True,
                shift_labels=self.shift_labels,
                peft_config=None
                if spec.lora is None
                else parse_lora_component(spec.lora).build(task_type=self.peft_task_type),
                should_save_peft_only=False,  # a checkpoint of adapters alone would lose a new head or base model
            )
        model.val_metrics = metrics
        _freeze_other_modalities(module)
        with wrap_config_errors("model.tokenizer: Composer can't save it in a checkpoint"):
            model.get_metadata()  # fails now, not at the first checkpoint
        return model


def _freeze_other_modalities(module: Any) -> None:
    """Freezes the image and audio encoders of a multimodal model. DDP fails on parameters that get no gradient."""
    text_config_type = type(getattr(module.config, "text_config", None))
    for backbone in module.children():
        config_types = {child: type(getattr(child, "config", child)) for child in backbone.children()}
        if type(getattr(backbone, "config", None)) is type(module.config) and text_config_type in config_types.values():
            for child in (child for child, config_type in config_types.items() if config_type is not text_config_type):
                child.requires_grad_(False)


def get_position_count(module: Any) -> int:
    """Returns the maximum sequence length of a transformers model, or 0 if it declares none."""
    config = module.config.get_text_config()
    limits = (getattr(config, key, None) for key in ("max_position_embeddings", "max_target_positions", "max_seq_len"))
    position_count = next(filter(None, limits), 0)
    for name, child in module.named_modules():  # RoBERTa and similar models number positions from padding_idx + 1
        has_padding_row = getattr(child, "padding_idx", None) is not None and hasattr(child, "weight")
        if has_padding_row and "position" in name.rpartition(".")[2] and len(child.weight) == position_count:
            return position_count - child.padding_idx - 1
    return position_count


@torch.no_grad()
def _reinitialize_padding_rows(module: Any, tokenizer: Any) -> None:
    """Makes the row `padding_idx` of each token embedding random and trainable, if its token occurs in text.

    Many tokenizers pad with their end token. A zero row gives every RMSNorm a zero input, and the gradient overflows.
    """
    text_token_ids = {getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "unk", "sep", "cls")}
    vocab_size = getattr(module.config.get_text_config(), "vocab_size", None)
    for child in module.modules():
        is_token_embedding = isinstance(child, nn.Embedding) and child.num_embeddings == vocab_size
        if is_token_embedding and child.padding_idx not in {tokenizer.pad_token_id} - text_token_ids | {None}:
            child.weight[child.padding_idx] = torch.randn_like(child.weight[0]) * child.weight.std()
            child.padding_idx = None
