"""Converts a table of chat data to one sample per row, with labels on the assistant's tokens alone."""

import json
from collections import Counter
from typing import Any

import jinja2
import numpy as np
from datasets import Dataset, Features, Sequence, Value

from ...configs.errors import RecipeError, wrap_config_errors
from .chat_template import ChatEncoder, encode_text_pair
from .conversations import get_text_pair, is_text_pair, parse_conversation
from .data import IGNORE_INDEX
from .progress import print_rank_zero

_FEATURES = Features(
    {
        "input_ids": Sequence(Value("int32")),
        "labels": Sequence(Value("int32")),
        "length": Value("int32"),
        "status": Value("string"),
    }
)
_STATUS_MESSAGES = {
    "truncated": "truncated to data.max_length={max_length} tokens",
    "target_truncated": "skipped, as data.max_length={max_length} leaves no target token",
    "no_target": "skipped, as there is no assistant text",
}


def tokenize_chat_table(table: Dataset, tokenizer: Any, max_length: int, use_template: bool) -> Dataset:
    """Tokenizes each row, prints how many were truncated or skipped, and returns those that have a target.

    Args:
        table: Rows with `record`, as JSON text, and `location`.
        tokenizer: The model's tokenizer.
        max_length: Longer rows lose their end.
        use_template: If False, the rows are pairs of strings, which are concatenated.

    Returns:
        A table with `input_ids`, `labels` and `length`.

    Raises:
        RecipeError: If a row is malformed, no row has a target, or the tokenizer can't encode chat data.
    """
    if use_template and not tokenizer.chat_template:
        raise RecipeError("model.tokenizer: it has no chat template. Set model.chat_template to a Jinja file.")
    if use_template and not tokenizer.is_fast:
        raise RecipeError("model.tokenizer: chat data needs a fast tokenizer, which reports character offsets")
    samples = table.map(
        _tokenize_rows,
        batched=True,
        batch_size=64,
        fn_kwargs={"tokenizer": tokenizer, "max_length": max_length, "use_template": use_template},
        remove_columns=table.column_names,
        features=_FEATURES,
    )
    statuses = samples.data.column("status").to_pylist()
    counts = Counter(statuses)
    messages = [
        f"{counts[status]:,} of {len(table):,} rows {message.format(max_length=max_length)} "
        f"(first: {table[statuses.index(status)]['location']})"
        for status, message in _STATUS_MESSAGES.items()
        if counts[status]
    ]
    indices = np.flatnonzero(np.isin(statuses, ["complete", "truncated"]))
    if len(indices) == 0:
        raise RecipeError("no row has a target: " + "; ".join(messages))
    for message in messages:
        print_rank_zero(message)
    return samples.remove_columns("status").select(indices)


def _tokenize_rows(rows: dict[str, list[Any]], tokenizer: Any, max_length: int, use_template: bool) -> dict[str, Any]:
    encoder = ChatEncoder(tokenizer, max_length)
    samples = []
    for record, location in zip(map(json.loads, rows["record"]), rows["location"], strict=True):
        if use_template:
            conversation = parse_conversation(record, location)
            with wrap_config_errors(f"{location}: the chat template failed", jinja2.TemplateError, LookupError):
                token_ids, is_target = encoder.encode_conversation(conversation)
        elif is_text_pair(record):
            token_ids, is_target = encode_text_pair(tokenizer, *get_text_pair(record), max_length)
        else:
            raise RecipeError(f"{location}: has messages, but the first row has strings. Set data.format to chat.")
        is_truncated = len(token_ids) > max_length
        if any(is_target[1:max_length]):  # no position predicts the first token
            status = "truncated" if is_truncated else "complete"
        else:
            status = "target_truncated" if is_truncated else "no_target"
        labels = np.where(is_target, token_ids, IGNORE_INDEX)[:max_length].astype(np.int32)
        samples.append((token_ids[:max_length], labels, len(labels), status))
    return dict(zip(_FEATURES, map(list, zip(*samples, strict=True)), strict=True))
