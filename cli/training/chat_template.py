"""Tokenizes a conversation with a chat template, and finds the tokens of the assistant's turns."""

import bisect
import contextlib
import itertools
import operator
import re
from collections.abc import Sequence
from typing import Any

import jinja2

from .conversations import Conversation, Message
from .tokenizer import MAX_CHARACTERS_PER_TOKEN

_GENERATION_MARKER = re.compile(r"\{%-?\s*generation\s*-?%\}")
_PLACEHOLDER = "\ue000"  # a private-use character, which no template emits


class ChatEncoder:
    """Encodes conversations with the chat template of `tokenizer`.

    Args:
        tokenizer: A fast tokenizer with a chat template.
        max_length: The number of tokens to keep. One more is returned, so that the caller can detect truncation.
    """

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self.tokenizer, self.max_length = tokenizer, max_length
        self.added_token_ids = set(tokenizer.added_tokens_decoder)

    def encode_conversation(self, conversation: Conversation) -> tuple[list[int], list[bool]]:
        """Returns the token ids, and for each whether it is a target.

        Raises:
            jinja2.TemplateError: If the template rejects the conversation.
            ValueError: If the template omits an assistant turn.
        """
        messages, arguments = conversation.messages, conversation.template_arguments
        assistant_indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        target_indices = [index for index in assistant_indices if _is_target(messages[index])]
        if not target_indices:
            return [], []
        template = self.tokenizer.get_chat_template(tools=arguments.get("tools"))
        if _GENERATION_MARKER.search(template) and target_indices == assistant_indices:
            encoding = self.tokenizer.apply_chat_template(
                messages,
                return_dict=True,
                return_assistant_tokens_mask=True,
                tokenizer_kwargs={"verbose": False},
                **arguments,
            )
            end = self.max_length + 1
            return encoding["input_ids"][:end], list(map(bool, encoding["assistant_masks"][:end]))

        text = self._render_template(conversation, messages)
        encoding = self.tokenizer(
            text[: MAX_CHARACTERS_PER_TOKEN * self.max_length],
            add_special_tokens=False,
            return_offsets_mapping=True,
            verbose=False,
        )
        token_ids, offsets = (encoding[key][: self.max_length + 1] for key in ("input_ids", "offset_mapping"))
        token_starts, token_ends = zip(*offsets, strict=True)
        is_target = [False] * len(token_ids)
        for index in target_indices:
            span = self._find_span_by_prefix(conversation, index, text)
            start, end = span or self._find_span_by_substitution(conversation, index, text)
            if start >= token_ends[-1]:
                break
            first, stop = bisect.bisect_right(token_ends, start), bisect.bisect_left(token_starts, end)
            if span is None:  # the end-of-turn token follows the content, possibly after whitespace
                for position in range(bisect.bisect_right(token_ends, end), len(token_ids)):
                    if text[token_starts[position] : token_ends[position]].strip():
                        stop = position + 1 if token_ids[position] in self.added_token_ids else stop
                        break
            is_target[first:stop] = [True] * (stop - first)
        return token_ids, is_target

    def _render_template(
        self, conversation: Conversation, messages: list[Message], add_generation_prompt: bool = False
    ) -> str:
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=add_generation_prompt, **conversation.template_arguments
        )

    def _find_span_by_prefix(self, conversation: Conversation, index: int, text: str) -> tuple[int, int] | None:
        """Returns the characters that turn `index` appends to its prompt, if later turns leave both unchanged."""
        messages = conversation.messages
        with contextlib.suppress(jinja2.TemplateError, IndexError, ValueError):  # the partial conversation is invalid
            prompt = self._render_template(conversation, messages[:index], add_generation_prompt=True)
            completed = self._render_template(conversation, messages[: index + 1])
            if text.startswith(completed) and completed.startswith(prompt) and completed != prompt:
                return len(prompt), len(completed)
        return None

    def _find_span_by_substitution(self, conversation: Conversation, index: int, text: str) -> tuple[int, int]:
        """Returns the characters of `text` that depend on turn `index`.

        Some templates render a turn differently once it is not the last: Qwen3 removes its reasoning, and Mistral
        moves the system message.
        """
        messages = list(conversation.messages)
        placeholder: Message = {"role": "assistant", "content": _PLACEHOLDER}
        messages[index] = placeholder
        try:
            other_text = self._render_template(conversation, messages)
        except jinja2.TemplateError:  # a later tool turn requires this turn's call
            messages[index] = conversation.messages[index] | placeholder
            calls = messages[index].get("tool_calls") or []
            function = {"name": _PLACEHOLDER, "arguments": {}}
            messages[index]["tool_calls"] = [call | {"function": function} for call in calls]
            other_text = self._render_template(conversation, messages)
        if other_text == text and _PLACEHOLDER not in text:
            raise ValueError(f"it omits the assistant's turn {index + 1}")
        start = _count_common_prefix(text, other_text)
        suffix_length = _count_common_prefix(text[start:][::-1], other_text[start:][::-1])
        end = len(text) - suffix_length
        if index + 1 < len(messages) and messages[index + 1]["role"] == "tool":  # Gemma 4 renders it within this turn
            messages = list(conversation.messages)
            messages[index + 1] = messages[index + 1] | {"content": _PLACEHOLDER}
            end = min(end, _count_common_prefix(text, self._render_template(conversation, messages)))
        return start, end


def _count_common_prefix(first: Sequence[Any], second: Sequence[Any]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def _is_target(message: Message) -> bool:
    has_output = message["content"].strip() or message.get("tool_calls") or message.get("reasoning_content")
    return bool(message.get("weight", 1) and has_output)


def encode_text_pair(tokenizer: Any, prompt: str, completion: str, max_length: int) -> tuple[list[int], list[bool]]:
    """Returns up to `max_length + 1` token ids of the concatenated texts, and for each whether it is a target.

    The targets start where the ids differ from those of the prompt alone, and include an end token.
    """
    if not completion.strip():
        return [], []
    limit = MAX_CHARACTERS_PER_TOKEN * max_length
    prompt_ids, token_ids = tokenizer([prompt[:limit], (prompt + completion)[:limit]], verbose=False)["input_ids"]
    if tokenizer.eos_token_id not in (None, *token_ids[-1:]):
        token_ids.append(tokenizer.eos_token_id)
    prompt_length = _count_common_prefix(prompt_ids, token_ids)
    token_ids = token_ids[: max_length + 1]
    return token_ids, [position >= prompt_length for position in range(len(token_ids))]
