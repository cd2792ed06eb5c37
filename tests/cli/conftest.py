import csv
import json
import multiprocessing
import os
import random
import signal
import socket
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from composer import Callback
from PIL import Image

from composer_fx.cli import main
from composer_fx.cli.sweeping import isolation

TINY_TEXT = [
    "model.options={hidden_size: 32, intermediate_size: 64, num_hidden_layers: 2, num_attention_heads: 2,"
    " num_key_value_heads: 2}",
    "data.max_length=16",
    "data.batch_size=4",
    "trainer.max_duration=4ba",
]
# 22 training sequences and 5 held out: an epoch has 5 steps, and the last evaluation batch is short.
TINY_LM = ["quickstart", *TINY_TEXT, "data.path=text.txt", "data.holdout=0.2"]
TINY_CHAT = ["quickstart", *TINY_TEXT, "data={path: chat.jsonl, max_length: 64, holdout: 0.25}"]
TEXT = "".join(f"Line {number}: déjà vu.\n" for number in range(24))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """An empty working directory with a text, conversations, a labelled table and a directory of images."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    turns = [{"user": "x" * (1 + count), "assistant": "y" * (1 + count % 7)} for count in range(20)]
    conversations = [[{"role": role, "content": content} for role, content in turn.items()] for turn in turns]
    write_json_lines("chat.jsonl", [{"messages": messages} for messages in conversations])
    generator = random.Random(0)
    with Path("table.csv").open("w", newline="") as file:
        rows = [[letter * generator.randint(2, 9), label] for letter, label in zip("xyz" * 15, "abc" * 15, strict=True)]
        csv.writer(file).writerows([["text", "label"], *rows])
    for channel, color in enumerate(["red", "green"]):
        Path("images", color).mkdir(parents=True)
        for index in range(8):
            pixels = np.random.default_rng(index).integers(0, 90, (20, 24, 3), dtype=np.uint8)
            pixels[..., channel] += 160
            Image.fromarray(pixels).save(f"images/{color}/{index}.png")


@pytest.fixture
def cli(capsys):
    """Runs the command in this process. Returns its output, or with `fails` its error message."""

    def run_cli(*arguments, fails=False):
        capsys.readouterr()
        exit_code = main([str(argument) for argument in arguments] + ([] if fails else ["--traceback"]))
        output = capsys.readouterr()
        assert exit_code == int(fails), output.out + output.err
        return output.err[output.err.index("error: ") :] if fails else output.out

    return run_cli


@pytest.fixture
def train(cli):
    """Runs `composer-fx train`, and returns the run directory."""
    return lambda *arguments: Path(cli("train", *arguments).partition("Run directory: ")[2].splitlines()[0])


def write_json_lines(path, records):
    Path(path).write_text("".join(f"{json.dumps(record)}\n" for record in records))


def read_metrics(run_directory):
    return json.loads((run_directory / "metrics.json").read_text())


def load_saved_state(run_directory):
    return torch.load(run_directory / "checkpoints/latest-rank0.pt", weights_only=False)["state"]


def start_command(*arguments, environment=None):
    """Starts the command in a process from a fork server, which has already imported Composer."""
    process = isolation.get_process_context().Process(
        target=_run_main, args=(list(map(str, arguments)), environment or {})
    )
    process.start()
    return process


def _run_main(arguments, environment):
    os.environ.update(environment)
    if not torch.cuda.is_available():  # a worker trains nothing itself, so it can fork its trials directly
        isolation.get_process_context = lambda: multiprocessing.get_context("fork")
    raise SystemExit(main(arguments))


def get_free_port():
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        return server_socket.getsockname()[1]


class FaultInjectionCallback(Callback):
    """Injects a fault of `kind` at `step`. With `marker_path`, only if that file is absent, and then creates it."""

    def __init__(self, kind: str, step: int = 2, marker_path: str | None = None):
        self.kind, self.step, self.marker_path = kind, step, marker_path

    def after_train_batch(self, state, logger):
        if self.kind.endswith("_gradient") and state.timestamp.batch.value + 1 == self.step:
            value = {"nan_gradient": float("nan"), "huge_gradient": 1e30}[self.kind]
            next(state.model.parameters()).grad.fill_(value)

    def batch_end(self, state, logger):
        if state.timestamp.batch.value != self.step or self.kind == "none":
            return
        if self.marker_path:
            if Path(self.marker_path).exists():
                return
            Path(self.marker_path).touch()
        if self.kind == "raise":
            raise KeyError("=1+1")
        if self.kind == "diverge":
            next(state.model.parameters()).data.fill_(float("nan"))
        if self.kind == "kill_worker":
            os.kill(os.getppid(), signal.SIGKILL)
        if self.kind.startswith("kill"):
            os.kill(os.getpid(), signal.SIGKILL)


FAULT_INJECTION = f"callbacks.fault._target_={__name__}.FaultInjectionCallback"
