"""Next-token prediction on packed documents, or on the assistant's turns of conversations."""

import functools
import inspect
import itertools
import json
from typing import Any

import numpy as np
import pyarrow.compute
import torch
import transformers
from composer.models import ComposerModel
from datasets import Dataset, Features, Sequence, Value
from torch import Tensor, nn
from torch.utils.data import Subset
from torchmetrics import Metric

from ....configs import RecipeError
from .. import files
from ..chat_data import tokenize_chat_table
from ..composer_models import TransformersModel
from ..conversations import is_text_pair
from ..data import DatasetSplits, collate_padded, get_holdout_count, split_table
from ..sources import TableLoader
from .generation import GenerationTask


class CausalLMTask(GenerationTask):
    """The `causal_lm` task. Its metrics are the loss per token and the perplexity."""

    column_roles = ("text",)
    auto_class_name = "AutoModelForCausalLM"
    peft_task_type = "CAUSAL_LM"
    shift_labels = True

    def load_tables(self) -> tuple[Dataset, Dataset | None]:
        """Returns tables of documents or, if the data has no text column, of conversations."""
        data_config = self.recipe.data
        text_layouts = [] if data_config.format == "chat" else [{"text": data_config.text_column}]
        is_text = data_config.format == "text" or (data_config.format == "auto" and data_config.text_column != "text")
        columns, *alternatives = text_layouts if is_text else [*text_layouts, *files.CHAT_LAYOUTS]
        return TableLoader(data_config, columns, tuple(alternatives)).load_tables()

    def load_datasets(self) -> DatasetSplits:
        """Packs documents into sequences of `data.max_length` tokens. A conversation is a sample of its own."""
        data_config = self.recipe.data
        train_table, eval_table = self.load_tables()
        if "record" in train_table.column_names:
            return self._tokenize_conversations(train_table, eval_table)
        sequences = self._pack_table(train_table, data_config.path, min_count=2 if eval_table is None else 1)
        if eval_table is not None:
            eval_sequences = self._pack_table(eval_table, data_config.eval_path or data_config.path, min_count=1)
            return DatasetSplits(sequences, eval_sequences, _collate_sequences)
        # The end of the text is held out, because random sequences would be adjacent to training sequences.
        indices = range(len(sequences))
        end = len(sequences) - get_holdout_count(len(sequences), data_config.holdout)
        return DatasetSplits(Subset(sequences, indices[:end]), Subset(sequences, indices[end:]), _collate_sequences)

    def _tokenize_conversations(self, train_table: Dataset, eval_table: Dataset | None) -> DatasetSplits:
        data_config = self.recipe.data
        use_template = data_config.format == "chat" or not is_text_pair(json.loads(train_table[0]["record"]))
        tokenize = functools.partial(
            tokenize_chat_table, tokenizer=self.tokenizer, max_length=data_config.max_length, use_template=use_template
        )
        train_table, eval_table = split_table(tokenize(train_table), eval_table and tokenize(eval_table), data_config)
        return DatasetSplits(
            train_table,
            eval_table,
            functools.partial(collate_padded, self.get_pad_token_id()),
            lengths=list(train_table["length"]),
            is_padded=True,
            data_format="chat" if use_template else "completion",
        )

    def _pack_table(self, table: Dataset, location: str, min_count: int) -> "PackedSequences":
        max_length = self.recipe.data.max_length
        sequences = PackedSequences(table, self.tokenizer, max_length)
        if len(sequences.tokens) == 0:
            raise RecipeError(f"{location}: the data set is empty")
        if len(sequences) < min_count:
            raise RecipeError(
                f"{location}: {len(sequences.tokens)} tokens are too few for data.max_length={max_length}; "
                f"at least {min_count * max_length} are required"
            )
        return sequences

    def build_config(self, class_names: list[str] | None) -> Any:
        """Returns the config, with causal attention enabled for an encoder."""
        config = super().build_config(class_names)
        if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
            config.is_decoder = True  # otherwise an encoder such as BERT attends to the token that it predicts
        return config

    def encode_prompt(self, prompt: str, data_format: str) -> Tensor:
        """Returns the token ids of `prompt`: a user's turn after chat data, or else the start of a document."""
        tokenizer = self.tokenizer
        if data_format == "chat":
            messages = [{"role": "user", "content": prompt}]
            return torch.tensor(
                tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
            )
        token_ids = tokenizer(prompt)["input_ids"]
        if token_ids[-1:] == [tokenizer.eos_token_id]:  # the tokenizer has appended it
            token_ids.pop()
        return torch.tensor(token_ids or [self.get_pad_token_id()])

    @staticmethod
    def align_targets(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Pairs the logits of each position with the next token."""
        return logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()

    def wrap_module(self, module: nn.Module, metrics: dict[str, Metric]) -> ComposerModel:
        """Wraps `module`, and replaces its loss if that does not shift the labels, as in the BART family."""
        model = super().wrap_module(module, metrics)
        # The module's own loss is preferred, because it includes auxiliary terms such as a router's.
        if isinstance(model, TransformersModel) and not _check_next_token_loss(
            model, module, self.recipe.data.max_length
        ):
            model.align_targets = self.align_targets
        return model


def _check_next_token_loss(model: TransformersModel, module: nn.Module, max_length: int) -> bool:
    """Returns whether the module's own loss shifts the labels, in which case the first label has no effect on it.

    Raises:
        RecipeError: If a token affects the logits of previous positions.
    """

    def run_forward(input_ids: Tensor, labels: Tensor) -> Any:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return model({"input_ids": input_ids[None], "labels": labels[None]})

    token_ids = torch.arange(min(max_length, 8)) + 5
    other_first, other_last = token_ids.clone(), token_ids.clone()
    other_first[0] = other_last[-1] = 4
    training_modes = {child: child.training for child in model.modules()}
    try:
        model.eval()
        reference, relabeled = run_forward(token_ids, token_ids), run_forward(token_ids, other_first)
        difference = run_forward(other_last, token_ids)["logits"] - reference["logits"]
        is_causal = bool(difference[:, :-1].abs().max() <= 1e-4 * difference.abs().max())
    except Exception:  # on the meta device, or with kernels that need a GPU
        return "self.loss_function(" in inspect.getsource(type(module).forward)
    finally:
        for child, is_training in training_modes.items():
            child.training = is_training
    if not is_causal:
        raise RecipeError(
            f"model: {type(module).__name__} attends to later tokens, so causal_lm would learn to copy them. "
            "Set is_decoder or causal in model.options, if its config has such a key."
        )
    return reference.get("loss") is not None and torch.equal(reference["loss"], relabeled["loss"])


class PackedSequences(torch.utils.data.Dataset[Tensor]):
    """All documents concatenated and cut into sequences of one length. The tokens stay in the cache of `datasets`."""

    def __init__(self, table: Dataset, tokenizer: Any, sequence_length: int) -> None:
        token_table = table.map(
            _tokenize_rows,
            batched=True,
            batch_size=64,
            fn_kwargs={"tokenizer": tokenizer},
            remove_columns=table.column_names,
            features=Features({"token_ids": Sequence(Value("int32"))}),
        )
        self.tokens = pyarrow.compute.call_function("list_flatten", [token_table.data.column("token_ids")])
        self.sequence_length = sequence_length

    def __len__(self) -> int:
        return len(self.tokens) // self.sequence_length

    def __getitem__(self, index: int) -> Tensor:
        if not 0 <= index < len(self):
            raise IndexError(index)
        tokens = self.tokens.slice(index * self.sequence_length, self.sequence_length)
        return torch.from_numpy(tokens.to_numpy().astype(np.int64))


def _tokenize_rows(rows: dict[str, list[Any]], tokenizer: Any) -> dict[str, list[Any]]:
    # Documents are separated by the end token and, if the tokenizer starts a text with one, the start token.
    separator = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    if tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id != tokenizer.eos_token_id:
        separator.append(tokenizer.bos_token_id)
    # A tokenizer needs about 200 bytes per character, so each call gets a bounded number of characters.
    length, character_count = files.CHUNK_LENGTH, 0
    groups: dict[int, list[tuple[str, bool]]] = {}
    for text, is_last in zip(rows["text"], rows.get("is_last_chunk", itertools.repeat(True)), strict=False):
        for chunk in files.split_document(text[start : start + length] for start in range(0, len(text or ""), length)):
            character_count += len(chunk["text"])
            group = groups.setdefault(character_count // (8 * length), [])
            group.append((chunk["text"], is_last and chunk["is_last_chunk"]))
    arrays = []
    for group in groups.values():
        texts = [text for text, _ in group]
        encoding = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        for token_ids, (_, is_last) in zip(encoding["input_ids"], group, strict=True):
            arrays.append(np.array(token_ids + separator if token_ids and is_last else token_ids, np.int32))
    return {"token_ids": arrays}


def _collate_sequences(sequences: list[Tensor]) -> dict[str, Tensor]:
    input_ids = torch.stack(sequences)
    return {"input_ids": input_ids, "labels": input_ids.clone()}
