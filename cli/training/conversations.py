"""Parses the rows of chat data, in the layouts of TRL, OpenAI and ShareGPT, into validated messages."""

import json
from dataclasses import dataclass, field
from typing import Any

from ...configs.errors import RecipeError, format_suggestion

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "bot": "assistant"},
}
_MESSAGE_KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}


@dataclass(frozen=True)
class Conversation:
    """One row of chat data.

    Attributes:
        messages: The turns, each with `role` and a string `content`. A turn with `weight: 0` is not a target.
        template_arguments: Further keywords for the chat template, such as `tools`.
    """

    messages: list[Message]
    template_arguments: dict[str, Any] = field(default_factory=dict)


def is_text_pair(record: dict[str, Any]) -> bool:
    """Returns whether `record` has a `prompt` and a `completion` that are not lists of messages."""
    return "prompt" in record and not any(isinstance(record[key], list | dict) for key in ("prompt", "completion"))


def get_text_pair(record: dict[str, Any]) -> tuple[str, str]:
    """Returns the prompt and the completion of a record for which `is_text_pair` holds."""
    prompt, completion = ("" if record[key] is None else str(record[key]) for key in ("prompt", "completion"))
    return prompt, completion


def parse_conversation(record: dict[str, Any], location: str) -> Conversation:
    """Converts a row with `messages`, or with `prompt` and `completion`. A string becomes one turn.

    Raises:
        RecipeError: If the row is malformed. The message starts with `location`.
    """
    if "messages" in record:
        messages = _parse_messages(_decode_json(record["messages"], "messages", list, location), location)
    else:
        prompt, completion = (
            _parse_messages(value if isinstance(value, list) else [{"role": role, "content": value}], location)
            for role, value in (("user", record["prompt"]), ("assistant", record["completion"]))
        )
        messages = [message | {"weight": 0} for message in prompt] + completion
    if record.get("system") and not any(message["role"] == "system" for message in messages):
        messages = _parse_messages([{"role": "system", "content": record["system"]}], location) + messages
    arguments = _decode_json(record.get("chat_template_kwargs") or {}, "chat_template_kwargs", dict, location)
    if tools := _decode_json(record.get("tools") or [], "tools", list, location):
        arguments = {"tools": tools} | arguments
    return Conversation(messages, arguments)


def _decode_json(value: Any, name: str, expected_type: type, location: str) -> Any:
    """A CSV cell holds a list or a mapping as JSON text."""
    try:
        decoded = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        decoded = None
    if not isinstance(decoded, expected_type):
        raise RecipeError(f"{location}: {name} should be a JSON {expected_type.__name__}, not {value!r:.80}")
    return decoded


def _parse_messages(turns: list[Any], location: str) -> list[Message]:
    return [_parse_message(turn, f"{location}, turn {number}") for number, turn in enumerate(turns, 1)]


def _parse_message(turn: Any, location: str) -> Message:
    if not isinstance(turn, dict):
        raise RecipeError(f"{location}: should be an object with role and content, not {turn!r:.80}")
    # Arrow fills the keys that only other turns have with null.
    message = {_MESSAGE_KEYS.get(key.strip().lower(), key): value for key, value in turn.items() if value is not None}
    if "role" not in message:
        raise RecipeError(f"{location}: no key 'role' or 'from' among {list(turn)!r:.200}")
    role = _ROLES.get(str(message["role"]).strip().lower())
    if role is None:
        suggestion = format_suggestion(message["role"], _ROLES)
        raise RecipeError(f"{location}: unknown role {message['role']!r:.80}. {suggestion}")
    if "content" not in message and not message.get("tool_calls"):
        raise RecipeError(f"{location}: the {role} turn has no 'content' or 'value'")
    content = message.get("content", "")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text") or "") for part in content)
    if isinstance(content, list | dict):
        raise RecipeError(f"{location}: the content should be text, not {content!r:.80}")
    if message.get("weight", 1) not in (0, 1):
        raise RecipeError(f"{location}: weight should be 0 or 1, not {message['weight']!r:.80}")
    return {str(key): value for key, value in message.items()} | {"role": role, "content": str(content)}
