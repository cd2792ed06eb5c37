"""The data, the float model and the metrics that every method shares. Finished results are cached on disk."""

import json
import time
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import datasets
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from filelock import FileLock
from torch import Tensor, nn

from ..studies.data import prepare_bible, prepare_fashion_mnist

Batch = dict[str, Tensor]
CACHE_DIRECTORY = Path("runs/studies/four_bit")
MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilgpt2": "distilbert/distilgpt2",
    "dinov2": "facebook/dinov2-small",
}
IMAGE_MODEL = "dinov2"
LENGTH, BATCH_SIZE, TRAINING_STEPS = 128, 4, 32
CALIBRATION_ROWS, EVALUATION_ROWS = 128, 32
IMAGE_SIZE, IMAGE_BATCH_SIZE = 42, 32
IMAGE_ROWS = {"calibration": slice(1024), "training": slice(1024, 5120), "validation": slice(2048), "test": slice(2048)}
EVALUATION_SPLITS = ("validation", "test", "other_domain")


@cache
def load_tokenizer(model_name: str) -> transformers.PreTrainedTokenizerBase:
    return transformers.AutoTokenizer.from_pretrained(MODELS[model_name])


def _read_split(directory: str, split: str) -> datasets.Dataset:
    name = "train" if split in ("training", "calibration") else split
    return datasets.Dataset.from_parquet(str(Path(directory, f"{name}.parquet")))


@cache
def load_tokens(model_name: str, split: str) -> Tensor:
    """Returns rows of LENGTH tokens for "training", "calibration" or one of EVALUATION_SPLITS.

    "other_domain" is Python's documentation; the others are disjoint parts of the King James Bible.
    """
    texts = list(topics.values() if split == "other_domain" else _read_split(prepare_bible(), split)["text"])
    tokenizer = load_tokenizer(model_name)
    encoded = tokenizer(texts, verbose=False)["input_ids"]
    tokens = torch.tensor([token for row in encoded for token in (*row, tokenizer.eos_token_id)])
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    if split == "training":
        return rows[CALIBRATION_ROWS : CALIBRATION_ROWS + TRAINING_STEPS * BATCH_SIZE]
    return rows[: CALIBRATION_ROWS if split == "calibration" else EVALUATION_ROWS]


@cache
def load_batches(model_name: str, split: str) -> list[tuple[Batch, Tensor]]:
    """Returns the inputs and the labels of each batch: tokens, or images of Fashion-MNIST."""
    if model_name != IMAGE_MODEL:
        return [({"input_ids": rows}, rows) for rows in load_tokens(model_name, split).split(BATCH_SIZE)]
    rows = _read_split(prepare_fashion_mnist(), split)[IMAGE_ROWS[split]]
    images = torch.from_numpy(np.stack(rows["image"]))[:, None] / 64 - 2
    images = F.interpolate(images, IMAGE_SIZE, mode="bilinear").repeat(1, 3, 1, 1)
    pairs = zip(images.split(IMAGE_BATCH_SIZE), torch.tensor(rows["label"]).split(IMAGE_BATCH_SIZE), strict=True)
    return [({"pixel_values": batch}, labels) for batch, labels in pairs]


def _load_model(model_name: str, source: str | Path) -> nn.Module:
    torch.manual_seed(0)
    if model_name == IMAGE_MODEL:
        return transformers.AutoModelForImageClassification.from_pretrained(source, num_labels=10)
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, use_cache=False)


def load_pretrained_model(model_name: str) -> nn.Module:
    return _load_model(model_name, MODELS[model_name])


def fine_tune(model: nn.Module, model_name: str, compute_loss: Callable[[Batch], Tensor] | None = None) -> nn.Module:
    """Trains with AdamW, a linear schedule and gradient clipping. `compute_loss` replaces the loss on the labels."""
    torch.manual_seed(0)
    batches, learning_rate = load_batches(model_name, "training"), 5e-5 if model_name == IMAGE_MODEL else 2e-4
    optimizer = torch.optim.AdamW(model.train().parameters(), learning_rate, weight_decay=0, fused=True)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    for inputs, labels in batches:
        (compute_loss(inputs) if compute_loss else model(**inputs, labels=labels).loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return model.eval()


def load_float_model(model_name: str) -> nn.Module:
    """Returns the fine-tuned float32 model, which is trained at the first call."""
    directory = CACHE_DIRECTORY / model_name / "float"
    with FileLock(directory.with_suffix(".lock")):
        if not (directory / "seconds.txt").exists():
            load_batches(model_name, "training")
            model, start = load_pretrained_model(model_name), time.process_time()
            fine_tune(model, model_name).save_pretrained(directory)
            (directory / "seconds.txt").write_text(f"{time.process_time() - start:.0f}")
    return _load_model(model_name, directory).eval()


@torch.no_grad()
def compute_log_probabilities(model: nn.Module, batches: list[tuple[Batch, Tensor]]) -> Tensor:
    logits = (model(**inputs).logits for inputs, _ in batches)
    return torch.cat([(scores[:, :-1] if scores.ndim == 3 else scores).log_softmax(-1) for scores in logits])


def evaluate_split(model: nn.Module, model_name: str, split: str) -> dict[str, float]:
    """Returns the loss above the float model's, and the KL divergence from it, in nats per token or image."""
    batches, path = load_batches(model_name, split), CACHE_DIRECTORY / model_name / f"{split}.pt"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            torch.save(compute_log_probabilities(load_float_model(model_name), batches), path.with_suffix(".partial"))
            path.with_suffix(".partial").replace(path)
    expected = torch.load(path, mmap=True).flatten(0, -2)
    actual = compute_log_probabilities(model.eval(), batches).flatten(0, -2)
    labels = torch.cat([labels[:, 1:].flatten() if labels.ndim == 2 else labels for _, labels in batches])
    return {
        "loss_increase": (F.nll_loss(actual, labels) - F.nll_loss(expected, labels)).item(),
        "kl_divergence": F.kl_div(actual, expected, reduction="batchmean", log_target=True).item(),
    }


def run_cached(model_name: str, name: str, quantize_model: Callable[[], nn.Module], splits: Iterable[str]) -> dict:
    """Returns the CPU seconds of `quantize_model`, and the metrics of its result on each split that the model has."""
    path = CACHE_DIRECTORY / model_name / f"{name}.json"
    splits = [split for split in splits if model_name != IMAGE_MODEL or split in IMAGE_ROWS]
    if not (path.exists() and json.loads(path.read_text()).keys() >= set(splits)):
        load_float_model(model_name)  # trained outside the timed call
        start = time.process_time()
        model = quantize_model()
        result: dict = {"seconds": time.process_time() - start}
        path.write_text(json.dumps(result | {split: evaluate_split(model, model_name, split) for split in splits}))
    return json.loads(path.read_text())
