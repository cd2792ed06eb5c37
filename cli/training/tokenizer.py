"""Loads the tokenizer that a recipe's `model` section names."""

from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from ...configs.errors import wrap_config_errors
from ...configs.schema import BYTE_TOKENIZER, Model
from .models import is_architecture

MAX_CHARACTERS_PER_TOKEN = 100
"""A tokenizer encodes a whole text before truncating it, so a text is first cut to this many characters per token."""

_BYTE_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ bos_token + message.role + '\\n' + message.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token + 'assistant\\n' }}{% endif %}"
)


def load_tokenizer(spec: Model) -> Any:
    """Returns `model.tokenizer`, or by default the model's own. A bare architecture gets the byte tokenizer.

    Raises:
        RecipeError: If the tokenizer cannot be loaded.
    """
    is_bytes = spec.tokenizer == BYTE_TOKENIZER or (spec.tokenizer is None and is_architecture(spec))
    tokenizer = _build_byte_tokenizer() if is_bytes else _load_pretrained_tokenizer(spec)
    if spec.chat_template:
        with wrap_config_errors("model.chat_template"):
            tokenizer.chat_template = Path(spec.chat_template).expanduser().read_text(encoding="utf-8-sig")
    return tokenizer


def _load_pretrained_tokenizer(spec: Model) -> Any:
    name = spec.tokenizer or (str(Path(spec.name).parent) if Path(spec.name).is_file() else spec.name)
    with wrap_config_errors(f"model.tokenizer: can't load {name} (set another, or '{BYTE_TOKENIZER}')", AttributeError):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=spec.trust_remote_code)
        if len(tokenizer) <= len(tokenizer.all_special_tokens):  # transformers 5, if the tokenizer files are missing
            raise ValueError("it has no vocabulary")
    return tokenizer


def _build_byte_tokenizer() -> Any:
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend: Any = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=_BYTE_CHAT_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
    )
