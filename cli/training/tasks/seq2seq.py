"""Maps a source text to a target text with an encoder-decoder model."""

import functools
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor

from ....configs import RecipeError
from ..data import DatasetSplits, collate_padded, split_table
from ..models import is_architecture
from ..progress import print_rank_zero
from ..tokenizer import MAX_CHARACTERS_PER_TOKEN
from .generation import GenerationTask


class Seq2SeqTask(GenerationTask):
    """The `seq2seq` task. The source and the target are each truncated to `data.max_length` tokens."""

    column_roles = ("text", "target")
    auto_class_name = "AutoModelForSeq2SeqLM"
    peft_task_type = "SEQ_2_SEQ_LM"

    def load_datasets(self) -> DatasetSplits:
        """Tokenizes each row as one sample."""
        train_table, eval_table = (table and self._tokenize_table(table) for table in self.load_tables())
        assert train_table is not None
        train_table, eval_table = split_table(train_table, eval_table, self.recipe.data)
        collate_fn = functools.partial(collate_padded, self.get_pad_token_id())
        return DatasetSplits(train_table, eval_table, collate_fn, lengths=list(train_table["length"]), is_padded=True)

    def _tokenize_table(self, table: Dataset) -> Dataset:
        data_config = self.recipe.data
        pairs = table.filter(_has_target, input_columns="target")
        if len(pairs) == 0:
            raise RecipeError(f"{data_config.path}: the column {data_config.target_column!r} is empty in every row")
        if len(pairs) < len(table):
            print_rank_zero(f"{len(table) - len(pairs):,} of {len(table):,} rows skipped, as their target is empty")
        arguments = {"tokenizer": self.tokenizer, "max_length": data_config.max_length}
        samples = pairs.map(_tokenize_row, fn_kwargs=arguments, remove_columns=pairs.column_names)
        if count := sum(samples["is_truncated"]):
            print_rank_zero(
                f"{count:,} of {len(table):,} rows truncated to data.max_length={data_config.max_length} tokens"
            )
        return samples

    def create_dummy_batch(self) -> Any:
        """Returns two sources and their targets."""
        batch = super().create_dummy_batch()
        return batch | {"labels": batch["input_ids"].clone()}

    def build_config(self, class_names: list[str] | None) -> Any:
        """Returns the config. The decoder of a bare architecture starts from the padding token."""
        config = super().build_config(class_names)
        if self.recipe.model.source == "transformers" and not config.is_encoder_decoder:
            raise RecipeError(f"model.name: {config.model_type} has no encoder and decoder; use the task causal_lm")
        if is_architecture(self.recipe.model) and "decoder_start_token_id" not in self.recipe.model.options:
            config.decoder_start_token_id = self.get_pad_token_id()
        return config

    @staticmethod
    def align_targets(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Pairs the logits of each decoder position with its label."""
        return logits.flatten(0, 1), labels.flatten()

    def encode_prompt(self, prompt: str, data_format: str) -> Tensor:
        """Returns the source's token ids, truncated as in training."""
        return torch.tensor(self.tokenizer(prompt, truncation=True, max_length=self.recipe.data.max_length).input_ids)


def _has_target(target: str | None) -> bool:
    return bool(target and target.strip())


def _tokenize_row(row: dict[str, Any], tokenizer: Any, max_length: int) -> dict[str, Any]:
    sample: dict[str, Any] = {"is_truncated": False}
    for key, keyword, text in (("input_ids", "text", row["text"] or " "), ("labels", "text_target", row["target"])):
        arguments = {keyword: text[: MAX_CHARACTERS_PER_TOKEN * max_length], "verbose": False}
        token_ids = tokenizer(**arguments)["input_ids"]
        if key == "labels" and tokenizer.eos_token_id not in (None, *token_ids[-2:]):
            token_ids.append(tokenizer.eos_token_id)  # otherwise generation would never stop
        if len(token_ids) > max_length:  # the tokenizer's truncation keeps its special tokens
            token_ids = tokenizer(**arguments, truncation=True, max_length=max_length)["input_ids"]
            sample["is_truncated"] = True
        sample[key] = token_ids
    return sample | {"length": len(sample["input_ids"]) + len(sample["labels"])}
