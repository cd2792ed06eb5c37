"""Small training jobs. `python -m tests.integrations.jobs DIRECTORY` under torchrun runs them on each process."""

import sys
from pathlib import Path

import torch
import transformers

from composer_fx import fx
from composer_fx.integrations.transformers import TransformCallback

STATIC_INT8 = {"format": "int8", "observer": "minmax", "momentum": 0.5}
EXACT = {"skip_padding": {}, "fuse_linear_cross_entropy": {}}
SCHEDULED = {
    "stochastic_residual": {"drop_rate": 0.4, "drop_warmup": "24sp"},
    "aware_substitution": {"weights": "int4", "activations": STATIC_INT8, "start": "1ba", "freeze": "5ba"},
}


def create_model(seed=0):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=48,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.2,
    )
    return transformers.LlamaForCausalLM(config)


def create_rows(count=12):
    generator = torch.Generator().manual_seed(1)
    token_ids = torch.randint(3, 48, (count, 12), generator=generator)
    masks = torch.arange(12) < torch.randint(4, 12, (count, 1), generator=generator)
    labels = token_ids.masked_fill(~masks, -100)
    labels[:, 0] = -100  # never predicted, but transformers 4 would count it in the loss's denominator
    return [
        {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": row_labels}
        for ids, mask, row_labels in zip(token_ids, masks, labels, strict=True)
    ]


def get_arguments(directory, **overrides):
    return {
        "output_dir": str(directory),
        "max_steps": 6,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
    } | overrides


def create_trainer(directory, algorithms, model=None, **overrides):
    return transformers.Trainer(
        model or create_model(),
        transformers.TrainingArguments(**get_arguments(directory, **overrides)),
        train_dataset=create_rows(),
        eval_dataset=create_rows()[:4],
        callbacks=[] if algorithms is None else [TransformCallback(algorithms)],
    )


def create_sft_trainer(directory, algorithms, model=None, peft_config=None, **overrides):
    import datasets
    import tokenizers
    import trl

    vocabulary = tokenizers.models.WordLevel({str(index): index for index in range(48)}, "1")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(vocabulary), pad_token="0", eos_token="2"
    )
    rows = datasets.Dataset.from_list([{"input_ids": row["input_ids"][row["input_ids"] > 0]} for row in create_rows()])
    return trl.SFTTrainer(
        model or create_model(),
        trl.SFTConfig(**get_arguments(directory, **{"bf16": False} | overrides)),
        train_dataset=rows,
        eval_dataset=rows.select(range(4)),
        processing_class=tokenizer,
        peft_config=peft_config,
        callbacks=[] if algorithms is None else [TransformCallback(algorithms)],
    )


def get_logged_values(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def get_trained_state(model):
    """Returns the weights and the static ranges."""
    (calibration,) = fx.calibrations(model)
    ranges = {name: quantizer.min_max for name, quantizer in calibration.items() if quantizer.min_max is not None}
    assert ranges
    return model.state_dict() | ranges


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def run_on_all_ranks(directory):
    from .lightning_jobs import LanguageModel, fit_module

    states = {}
    for name, checkpoint in (("transformers", None), ("transformers_resumed", str(directory / "checkpoint-2"))):
        trainer = create_trainer(directory, SCHEDULED, save_strategy="steps", save_steps=2, ddp_backend="gloo")
        trainer.train(checkpoint)
        states[name] = get_trained_state(trainer.model)
    for name, checkpoint in (("lightning", None), ("lightning_resumed", directory / "step=2.ckpt")):
        fit_module(module := LanguageModel(), directory, SCHEDULED, checkpoint, devices=2, strategy="ddp")
        states[name] = get_trained_state(module.model)
    torch.save(states, directory / f"rank{torch.distributed.get_rank()}.pt")


if __name__ == "__main__":
    run_on_all_ranks(Path(sys.argv[1]))
