"""Measures the peak tensor memory of a step under Trainer and SFTTrainer, with and without the fused loss.

Run `python -m benchmarks.trainers`.
"""

import tempfile
from contextlib import ExitStack
from itertools import accumulate

import datasets
import tokenizers
import torch
import transformers
import trl

from composer_fx.integrations.transformers import TransformCallback

VOCABULARY_SIZE, BATCH_SIZE, LENGTH, PROMPT_LENGTH = 32_000, 4, 256, 102


class StepMeter(transformers.TrainerCallback):
    """Records the allocations of the second step, up to the optimizer."""

    def __init__(self) -> None:
        self.profile, self.stack = torch.autograd.profiler.profile(profile_memory=True), ExitStack()

    def on_step_begin(self, args: object, state: transformers.TrainerState, control: object, **kwargs: object) -> None:
        if state.global_step == 1:
            self.stack.enter_context(self.profile)

    def on_pre_optimizer_step(self, *args: object, **kwargs: object) -> None:
        self.stack.close()


def measure_step(uses_sft: bool, algorithms: dict, directory: str) -> float:
    """Returns the peak in MiB."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY_SIZE, **sizes))
    token_ids = torch.randint(3, VOCABULARY_SIZE, (BATCH_SIZE, LENGTH))
    labels = token_ids.masked_fill(torch.arange(LENGTH) < PROMPT_LENGTH, -100)
    options = {"max_steps": 2, "per_device_train_batch_size": BATCH_SIZE, "use_cpu": True, "bf16": False}
    options |= {"save_strategy": "no", "report_to": [], "activation_checkpointing": False, "disable_tqdm": True}
    arguments = {
        "train_dataset": datasets.Dataset.from_dict({"input_ids": token_ids, "labels": labels}),
        "callbacks": [meter := StepMeter(), *([TransformCallback(algorithms)] if algorithms else [])],
    }
    if uses_sft:
        vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({"0": 0, "1": 1, "2": 2}, "1"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="0", eos_token="2")
        trl.SFTTrainer(model, trl.SFTConfig(directory, **options), processing_class=tokenizer, **arguments).train()
    else:
        transformers.Trainer(model, transformers.TrainingArguments(directory, **options), **arguments).train()
    events = sorted(meter.profile.kineto_results.events(), key=lambda event: event.start_ns())
    peak_bytes = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    return peak_bytes / 2**20


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as output_directory:
        for uses_sft in (False, True):
            for algorithms in ({}, {"fuse_linear_cross_entropy": {}}):
                memory = measure_step(uses_sft, algorithms, output_directory)
                name = "SFTTrainer" if uses_sft else "Trainer"
                print(f"| {name} | {'yes' if algorithms else 'no'} | {memory:.0f} |", flush=True)
