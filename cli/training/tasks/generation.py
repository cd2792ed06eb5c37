"""What the tasks that generate text share: the perplexity, padding and decoding."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from composer.metrics import LanguagePerplexity
from composer.models import ComposerModel
from torch import Tensor
from torchmetrics import Metric

from ....configs import RecipeError
from ..composer_models import unwrap_module
from .base import PredictionOptions, TextTask, get_position_count


class GenerationTask(TextTask):
    """A task whose targets are tokens. Its metrics are the loss per token and the perplexity."""

    def build_metrics(self, class_names: list[str] | None) -> dict[str, Metric]:
        """Returns the loss and the perplexity."""
        return super().build_metrics(class_names) | {"perplexity": LanguagePerplexity()}

    def get_pad_token_id(self) -> int:
        """Returns the padding token, or else the end token. Padding is masked, so any token serves."""
        tokenizer = self.tokenizer
        return next(index for index in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if index is not None)

    @abstractmethod
    def encode_prompt(self, prompt: str, data_format: str) -> Tensor:
        """Returns the token ids of `prompt`, formatted as training data of `data_format` was."""

    def predict_samples(
        self, model: ComposerModel, inputs: Iterable[Any], options: PredictionOptions
    ) -> Iterator[dict[str, Any]]:
        """Yields the greedy `completion` of each prompt in `inputs`."""
        module: Any = unwrap_module(model)
        if not hasattr(module, "generate"):
            raise RecipeError(f"{type(module).__name__} has no generate method; a transformers model is required")
        stop_token_ids = module.generation_config.eos_token_id
        stop_token_ids = stop_token_ids if isinstance(stop_token_ids, list) else [stop_token_ids]
        stop_token_ids = [index for index in (*stop_token_ids, self.tokenizer.eos_token_id) if index is not None]
        position_count = get_position_count(module)
        for prompt in inputs:
            input_ids = self.encode_prompt(prompt, options.data_format)[None].to(module.device)
            start = 1 if module.config.is_encoder_decoder else input_ids.shape[1]
            if 0 < position_count <= start:
                raise RecipeError(f"the prompt has {start} tokens, but the model has {position_count} positions")
            token_limit = min(options.max_new_tokens, position_count - start if position_count else 2**31)
            output = module.generate(
                input_ids=input_ids,
                attention_mask=torch.ones_like(input_ids),
                max_new_tokens=token_limit,
                do_sample=False,
                eos_token_id=stop_token_ids or None,
                pad_token_id=self.get_pad_token_id(),
            )
            yield {"completion": self.tokenizer.decode(output[0, start:], skip_special_tokens=True)}
