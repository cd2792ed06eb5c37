"""What text and image classification share: class names, the held-out rows, the head and the accuracy."""

import itertools
import unicodedata
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from composer.models import ComposerModel
from datasets import Dataset
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy

from ....configs import RecipeError
from ..composer_models import compute_logits, get_module_inputs, unwrap_module
from ..data import split_table
from ..models import load_config
from .base import PredictionOptions, Task


class ClassificationTask(Task):
    """A task with one label per sample. Its metrics are the loss per sample and the accuracy."""

    def load_labeled_tables(self) -> tuple[Dataset, Dataset, list[str]]:
        """Returns the training table, the validation table and the class names in the order of the head.

        Raises:
            RecipeError: If there are fewer than two classes, two are spellings of one, or one is only held out.
        """
        data_config = self.recipe.data
        train_table, eval_table = self.load_tables()
        class_names = self._sort_class_names(train_table.unique("label"))
        if eval_table is not None and (unseen_labels := set(eval_table.unique("label")) - set(class_names)):
            location = data_config.eval_path or data_config.path
            raise RecipeError(f"{location}: the held-out label {min(unseen_labels)!r} is in no training row")
        return *split_table(train_table, eval_table, data_config), class_names

    def _sort_class_names(self, names: list[str]) -> list[str]:
        spec, location = self.recipe.model, self.recipe.data.path
        names = sorted(names, key=int if all(name.removeprefix("-").isdecimal() for name in names) else str.casefold)
        if len(names) < 2:
            raise RecipeError(f"{location}: every row has the label {names[0]!r}; at least two classes are required")
        spellings: dict[str, str] = {}
        for name in names:
            key = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
            spelling = spellings.setdefault(key, name)
            if spelling != name and len(key) > 1:  # 'a' and 'A' may be distinct classes
                raise RecipeError(
                    f"{location}: the labels {spelling!a} and {name!a} differ only in case, Unicode form "
                    "or a final period"
                )
        if spec.source == "transformers" and spec.pretrained:  # a pretrained head keeps the order of its classes
            head_names = [str(name).casefold() for _, name in sorted((load_config(spec).id2label or {}).items())]
            if sorted(head_names) == sorted(name.casefold() for name in names):
                names.sort(key=lambda name: head_names.index(name.casefold()))
        return names

    def build_metrics(self, class_names: list[str] | None) -> dict[str, Metric]:
        """Returns the loss and the accuracy."""
        accuracy = MulticlassAccuracy(len(class_names or ()), average="micro", validate_args=False)
        return super().build_metrics(class_names) | {"accuracy": accuracy}

    @abstractmethod
    def collate_inputs(self, model: ComposerModel, inputs: list[Any]) -> Any:
        """Returns a batch of unlabeled texts or image paths, preprocessed as for evaluation."""

    def predict_samples(
        self, model: ComposerModel, inputs: Iterable[Any], options: PredictionOptions
    ) -> Iterator[dict[str, Any]]:
        """Yields the most probable `label` of each input, and its `probability`."""
        iterator, data_config = iter(inputs), self.recipe.data
        assert options.class_names is not None
        while chunk := list(itertools.islice(iterator, data_config.eval_batch_size or data_config.batch_size)):
            module_inputs = get_module_inputs(model, self.collate_inputs(model, chunk))
            with torch.no_grad():
                probabilities, indices = compute_logits(unwrap_module(model), module_inputs).softmax(-1).max(-1)
            for probability, index in zip(probabilities.tolist(), indices.tolist(), strict=True):
                yield {"label": options.class_names[index], "probability": round(probability, 6)}


def get_class_indices(class_names: list[str] | None) -> dict[str, int]:
    """Maps each class name to its index."""
    return {name: index for index, name in enumerate(class_names or ())}


def set_class_names(config: Any, class_names: list[str] | None) -> None:
    """Configures the head of a transformers config for single-label classification into `class_names`."""
    config.id2label, config.label2id = dict(enumerate(class_names or ())), get_class_indices(class_names)
    config.problem_type = "single_label_classification"
