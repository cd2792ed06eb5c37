"""Classification of the texts in a table."""

import functools
from typing import Any

import torch
from composer.models import ComposerModel

from ....configs import RecipeError
from ..data import DatasetSplits
from ..tokenizer import MAX_CHARACTERS_PER_TOKEN, load_tokenizer
from .base import TextTask
from .classification import ClassificationTask, get_class_indices, set_class_names


class TextClassificationTask(ClassificationTask, TextTask):
    """The `text_classification` task. Texts are truncated to `data.max_length` tokens and padded on the right."""

    column_roles = ("text", "label")
    auto_class_name = "AutoModelForSequenceClassification"
    peft_task_type = "SEQ_CLS"

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The tokenizer, which pads with its end token if it has no padding token."""
        tokenizer = load_tokenizer(self.recipe.model)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.padding_side = "right"
        return tokenizer

    def load_datasets(self) -> DatasetSplits:
        """Returns the tables as datasets. Texts are tokenized when a batch is collated."""
        data_config = self.recipe.data
        train_table, eval_table, class_names = self.load_labeled_tables()
        if not any(text and text.strip() for rows in train_table.iter(1000) for text in rows["text"]):  # pyright: ignore
            raise RecipeError(f"{data_config.path}: the column {data_config.text_column!r} is empty in every row")
        class_indices = get_class_indices(class_names)
        collate_fn = functools.partial(_collate_rows, self.tokenizer, data_config.max_length, class_indices)
        # The number of characters approximates the number of tokens.
        lengths = [len(text or "") for text in train_table["text"]] if data_config.group_by_length else None
        return DatasetSplits(train_table, eval_table, collate_fn, class_names, lengths)

    def collate_inputs(self, model: ComposerModel, inputs: list[Any]) -> Any:
        """Tokenizes the texts `inputs`."""
        rows = [{"text": text, "label": ""} for text in inputs]
        return _collate_rows(self.tokenizer, self.recipe.data.max_length, {"": 0}, rows)

    def build_config(self, class_names: list[str] | None) -> Any:
        """Returns the config with a head for `class_names`."""
        config = super().build_config(class_names)
        for target in (config, config.get_text_config()):
            set_class_names(target, class_names)
            if self.tokenizer is not None:  # a decoder classifies from the last token that is not padding
                target.pad_token_id = self.tokenizer.pad_token_id
        return config


def _collate_rows(tokenizer: Any, max_length: int, class_indices: dict[str, int], rows: list[Any]) -> dict[str, Any]:
    # Some tokenizers produce no token for an empty text.
    limit = MAX_CHARACTERS_PER_TOKEN * max_length
    kept_range = slice(limit) if tokenizer.truncation_side == "right" else slice(-limit, None)
    texts = [(row["text"] or " ")[kept_range] for row in rows]
    batch = tokenizer(texts, padding=True, truncation=True, max_length=max_length, return_tensors="pt")
    return {**batch, "labels": torch.tensor([class_indices[row["label"]] for row in rows])}
