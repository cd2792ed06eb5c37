"""The job of docs/tutorial.md under TRL: python trl_chat.py chat.jsonl [MODEL]."""

import sys

import datasets
import torch
import trl

from composer_fx import fx
from composer_fx.integrations.transformers import TransformCallback

ALGORITHMS = {
    "skip_padding": {},
    "aware_substitution": {"weights": "q4_0", "target": "llama.cpp", "start": 1.0, "calibration_batches": 32},
}


def split_last_turn(row: dict) -> dict:
    """TRL then takes the loss on the answer alone, also where the chat template has no generation markers."""
    return {"prompt": row["messages"][:-1], "completion": row["messages"][-1:]}


def main(data_path: str, model_name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    rows = datasets.Dataset.from_json(data_path).map(split_last_turn, remove_columns="messages")
    has_gpu = torch.cuda.is_available()
    config = trl.SFTConfig("runs/trl", num_train_epochs=1, learning_rate=1e-4, bf16=has_gpu, use_cpu=not has_gpu)
    trainer = trl.SFTTrainer(model_name, config, train_dataset=rows, callbacks=[TransformCallback(ALGORITHMS)])
    trainer.train()
    fx.export_gguf(trainer.model, None, "model.gguf", tokenizer=trainer.processing_class)


if __name__ == "__main__":
    main(*sys.argv[1:])
