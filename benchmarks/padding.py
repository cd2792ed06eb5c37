"""Skipped padding, over the padded model: forward plus backward for the same samples.

    python -m benchmarks.padding [--models bert] [--variants skipped grouped compiled]

`grouped` sorts the samples by length, splits them into four microbatches and pads each to its longest sample. `sorted`
is the limit of a sampler that groups a whole dataset by length: the same number of samples and tokens, without padding.
`fused` adds the fused loss to `skipped`. `no padding` compares the two models on the batch of `sorted`.
On a GPU, `liger` is Liger Kernel on the padded batch, and `liger-packed` on the samples joined into one row, with
FlexAttention. Install it with `pip install liger-kernel`.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from composer_fx import fx

from .timing import Step, measure_time_ratios, parse_arguments, print_table

Batch = dict[str, Tensor]
MICROBATCH_COUNT = 4
VARIANTS = ("skipped", "fused", "grouped", "sorted", "compiled")


def create_mask(batch_size: int, length: int, real_fraction: float) -> Tensor:
    """Returns a right-padded mask with one full row, whose other lengths fall off as a power of their rank."""
    ranks = torch.linspace(1, 0, batch_size)[:, None]
    masks = [torch.arange(length) < 4 + (length - 4) * ranks**power for power in torch.arange(0.5, 12, 0.05)]
    return min(masks, key=lambda mask: abs(float(mask.float().mean()) - real_fraction)).long()


def build_bert(shape: tuple[int, int] = (16, 64), **sizes: int) -> tuple[nn.Module, Callable[[Tensor], Batch], Tensor]:
    """Returns a classifier of MiniLM-L6's size with its default dropout, a batch builder and a mask."""
    from transformers import BertConfig, BertForSequenceClassification

    defaults = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}
    config = BertConfig(**defaults | sizes)

    def create_batch(mask: Tensor) -> Batch:
        token_ids = torch.randint(1, config.vocab_size, mask.shape) * mask
        return {"input_ids": token_ids, "attention_mask": mask, "labels": torch.randint(2, mask.shape[:1])}

    return BertForSequenceClassification(config), create_batch, create_mask(*shape, 0.24)


def build_llama(shape: tuple[int, int] = (8, 64), **sizes: int) -> tuple[nn.Module, Callable[[Tensor], Batch], Tensor]:
    """Returns SmolLM2-135M's shape with 4 of its 30 layers and a proportional vocabulary. Prompts have no labels."""
    from transformers import LlamaConfig, LlamaForCausalLM

    defaults = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    defaults |= {"vocab_size": 6656, "num_hidden_layers": 4}
    config = LlamaConfig(tie_word_embeddings=True, use_cache=False, **defaults | sizes)

    def create_batch(mask: Tensor) -> Batch:
        token_ids = torch.randint(1, config.vocab_size, mask.shape) * mask
        is_ignored = (mask == 0) | (mask.cumsum(1) <= 0.4 * mask.sum(1, keepdim=True))
        return {"input_ids": token_ids, "attention_mask": mask, "labels": token_ids.masked_fill(is_ignored, -100)}

    return LlamaForCausalLM(config), create_batch, create_mask(*shape, 0.46)


def build_large_llama() -> tuple[nn.Module, Callable[[Tensor], Batch], Tensor]:
    """Returns the shape of Llama 3.2 1B."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    return build_llama((8, 1024), vocab_size=128_256, num_hidden_layers=16, **sizes)


def build_large_bert() -> tuple[nn.Module, Callable[[Tensor], Batch], Tensor]:
    """Returns the shape of BERT-large."""
    return build_bert((64, 512), hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16)


def create_liger_step(plain: Any, batch: Batch, is_packed: bool) -> Step:
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    model = copy.deepcopy(plain)
    with patch.dict(vars(modeling_llama)):  # Liger replaces globals of the module, which the other variants use too
        apply_liger_kernel_to_llama(model=model)
        rotate = modeling_llama.apply_rotary_pos_emb
    if is_packed:
        model.set_attn_implementation("flex_attention")
        mask = batch["attention_mask"]
        batch = {"input_ids": batch["input_ids"], "labels": batch["labels"], "position_ids": mask.cumsum(1) - 1}
        batch = {key: tensor[mask == 1][None] for key, tensor in batch.items()}
    return patch.object(modeling_llama, "apply_rotary_pos_emb", rotate)(lambda: run_step(model, [batch]))


def run_step(model: nn.Module, batches: list[Batch]) -> None:
    for batch in batches:
        with torch.autocast("cuda", torch.bfloat16, enabled=batch["input_ids"].is_cuda):
            loss = model(**batch).loss
        loss.backward()
    model.zero_grad()


def compare_variants(build_model: Callable, variants: list[str], device: torch.device, rounds: int) -> list[object]:
    with device:
        plain, create_batch, mask = build_model()
        batches = [create_batch(mask)]
        grouped = [create_batch(rows[:, : rows.sum(1).max()]) for rows in mask.chunk(MICROBATCH_COUNT)]
        unpadded = [create_batch(torch.ones_like(mask[:, : round(float(mask.sum()) / len(mask))]))]
    skipping = fx.skip_padding(copy.deepcopy(plain))
    steps: dict[str, Step] = {
        "padded": partial(run_step, plain, batches),
        "skipped": partial(run_step, skipping, batches),
        "grouped": partial(run_step, plain, grouped),
        "sorted": partial(run_step, plain, unpadded),
        "compiled": partial(run_step, torch.compile(plain), batches),  # pyright: ignore[reportArgumentType]
    }
    if plain.get_output_embeddings() is not None:  # pyright: ignore[reportCallIssue]
        steps["fused"] = partial(run_step, fx.fuse_linear_cross_entropy(copy.deepcopy(skipping)), batches)
        for name in {"liger", "liger-packed"} & set(variants):
            steps[name] = create_liger_step(plain, batches[0], name == "liger-packed")
    base, ratios = measure_time_ratios({name: steps[name] for name in ("padded", *variants) if name in steps}, rounds)
    unpadded_steps = {"plain": steps["sorted"], "skipped": partial(run_step, skipping, unpadded)}
    overhead = measure_time_ratios(unpadded_steps, 2 * rounds)[1]["skipped"]
    return [float(mask.float().mean()), round(base * 1000), *map(ratios.get, variants), f"{overhead - 1:+.1%}"]


def main() -> None:
    arguments = parse_arguments(
        __doc__,
        rounds=9,
        on_gpu={
            "models": {"bert": build_large_bert, "llama": build_large_llama},
            "variants": dict.fromkeys((*VARIANTS, "liger", "liger-packed")),
        },
        models={"bert": build_bert, "llama": build_llama},
        variants=dict.fromkeys(VARIANTS),
    )
    variants = list(arguments.variants)
    rows = [
        [name, *compare_variants(build_model, variants, arguments.device, arguments.rounds)]
        for name, build_model in arguments.models.items()
    ]
    print_table(rows, ["model", "real tokens", "padded, ms", *variants, "no padding"])


if __name__ == "__main__":
    main()
