"""Translation of a transformers tokenizer into GGUF metadata."""

import json
import re
from typing import Any

import gguf

from ..errors import ExportError

_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_PATTERN = _QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's names of byte-level pre-tokenizers, by the patterns that split the text and BPE's `ignore_merges`.
PRE_TOKENIZERS = {
    ((_GPT2_PATTERN,), False): "gpt-2",
    ((r"\p{N}", _GPT2_PATTERN), False): "smollm",
    ((_QWEN2_PATTERN,), False): "qwen2",
    ((_LLAMA3_PATTERN,), True): "llama-bpe",
    ((_LLAMA3_PATTERN,), False): "smaug-bpe",
    ((_TEKKEN_PATTERN,), True): "tekken",
}
_SPACE = "\u2581"  # SentencePiece's replacement for a space
_UNUSED_MERGE = "\ufffd \ufffd"  # llama.cpp needs a merge, and no byte maps to this character
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any, vocab_size: int, generation_config: Any) -> None:
    """Adds the vocabulary, padded to `vocab_size` tokens, the special tokens and the chat template to `writer`.

    Raises:
        ExportError: If llama.cpp has no equivalent of the tokenizer, or the tokenizer doesn't fit the model.
    """
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ExportError(f"GGUF export needs a fast transformers tokenizer, not {type(tokenizer).__name__}")
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    model = spec["model"]
    if model["type"] != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise ExportError(f"GGUF export supports byte-level and SentencePiece BPE, not this {model['type']} tokenizer")
    steps = [*_flatten_steps(spec["normalizer"]), *_flatten_steps(spec["pre_tokenizer"])]
    is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
    tokens, token_types = _list_tokens(spec, vocab_size, is_byte_level)
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    if is_byte_level:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_find_pre_tokenizer(steps, model))
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]] or [_UNUSED_MERGE])
    else:
        if not model["byte_fallback"] or token_types.count(gguf.TokenType.BYTE) < 256:
            raise ExportError("llama.cpp needs a BPE tokenizer that is byte-level or has byte_fallback=True")
        writer.add_tokenizer_model("llama")
        writer.add_add_space_prefix(_has_space_prefix(steps))
        # llama.cpp merges the pair whose result has the highest score, and BPE the pair with the lowest rank.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(model["merges"])))}
        writer.add_token_scores([-float(ranks.get(token, len(model["merges"]))) for token in tokens])
    _add_special_tokens(writer, tokenizer, vocab_size, generation_config)
    if isinstance(templates := tokenizer.chat_template, dict):
        writer.add_chat_template([{"name": name, "template": template} for name, template in templates.items()])
    elif templates:
        writer.add_chat_template(templates)


def _flatten_steps(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if step is None or step["type"] != "Sequence":
        return [step] if step else []
    children = step.get("normalizers") or step.get("pretokenizers") or []
    return [leaf for child in children for leaf in _flatten_steps(child)]


def _make_step_error(step: dict[str, Any]) -> ExportError:
    return ExportError(f"llama.cpp has no equivalent of the tokenizer's step {json.dumps(step, ensure_ascii=False)}")


def _find_pre_tokenizer(steps: list[dict[str, Any]], model: dict[str, Any]) -> str:
    patterns, ignore_merges = [], model["ignore_merges"]
    for step in steps:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += [_GPT2_PATTERN] * step["use_regex"]
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(r"\p{N}")
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                patterns.append(pattern)
            case {"type": "NFC"}:  # it changes no text that is already in that form, as nearly all text is
                pass
            case _:
                raise _make_step_error(step)
    if not model["merges"] and not ignore_merges:  # each byte is a token, wherever the text is split
        patterns = [_GPT2_PATTERN]
    if name := PRE_TOKENIZERS.get((tuple(patterns), ignore_merges)):
        return name
    raise ExportError(
        f"GGUF export doesn't support a pre-tokenizer with patterns {patterns} and ignore_merges={ignore_merges}; it "
        f"supports {', '.join(PRE_TOKENIZERS.values())}"
    )


def _has_space_prefix(steps: list[dict[str, Any]]) -> bool:
    """Returns whether SentencePiece-style `steps` prepend a space, after checking that llama.cpp has each step."""
    has_prefix = replaces_spaces = False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": "\u2581"}:
                has_prefix = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}:
                replaces_spaces = True
            case {"type": "Metaspace", "replacement": "\u2581", "split": False}:
                has_prefix, replaces_spaces = has_prefix or step["prepend_scheme"] != "never", True
            case {"type": "Split", "pattern": {"String": " "}} if replaces_spaces:  # no space remains to split at
                pass
            case _:
                raise _make_step_error(step)
    if not replaces_spaces:
        raise ExportError(f"llama.cpp needs a tokenizer that is byte-level or replaces spaces with {_SPACE}")
    return has_prefix


def _list_tokens(spec: dict[str, Any], vocab_size: int, is_byte_level: bool) -> tuple[list[str], list[gguf.TokenType]]:
    vocabulary = spec["model"]["vocab"]
    if (token_count := max(vocabulary.values()) + 1) > vocab_size:
        raise ExportError(f"the tokenizer has {token_count} tokens, but the model's embedding has {vocab_size} rows")
    tokens = [f"[PAD{index}]" for index in range(vocab_size)]
    token_types = [gguf.TokenType.UNUSED] * vocab_size
    for token, index in vocabulary.items():
        is_byte = not is_byte_level and _BYTE_TOKEN.fullmatch(token)
        tokens[index], token_types[index] = token, gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL
    for added in spec["added_tokens"]:
        index, token = added["id"], added["content"]
        # Gemma lists its runs of spaces as added tokens, and its 1B model has no row for the image token.
        is_merge_result = not is_byte_level and not added["special"] and _SPACE in token and token in vocabulary
        if index < vocab_size and token_types[index] != gguf.TokenType.BYTE and not is_merge_result:
            tokens[index] = token
            token_types[index] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    return tokens, token_types


def _add_special_tokens(writer: gguf.GGUFWriter, tokenizer: Any, vocab_size: int, generation_config: Any) -> None:
    configured = getattr(generation_config, "eos_token_id", None)
    candidates = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    special_ids = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    stop_ids = [index for index in dict.fromkeys(candidates) if index in special_ids and index < vocab_size]
    if not stop_ids:
        raise ExportError(f"llama.cpp needs an eos_token with an id below {vocab_size}, not {tokenizer.eos_token_id}")
    setters = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add_token_id, index in zip(setters, stop_ids, strict=False):
        add_token_id(index)
    encoding = tokenizer("a", return_special_tokens_mask=True)
    ids, mask = encoding["input_ids"], encoding["special_tokens_mask"]
    prefix, suffix = ids[: mask.index(0)], ids[len(mask) - mask[::-1].index(0) :]
    if len(prefix) > 1 or suffix not in ([], stop_ids[:1]):
        raise ExportError(f"the tokenizer adds {prefix} and {suffix} around a text; llama.cpp can add only BOS and EOS")
    writer.add_add_bos_token(bool(prefix))
    writer.add_add_eos_token(bool(suffix))
    # Without a BOS id, llama.cpp would treat an ordinary token as BOS.
    bos_ids = (*prefix, tokenizer.bos_token_id, stop_ids[0])
    writer.add_bos_token_id(next(index for index in bos_ids if index is not None and index < vocab_size))
    for add_token_id, index in (
        (writer.add_unk_token_id, tokenizer.unk_token_id),
        (writer.add_pad_token_id, tokenizer.pad_token_id),
    ):
        if index is not None and index < vocab_size:
            add_token_id(index)
