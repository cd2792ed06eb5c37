"""The commands of docs/tutorial.md, with a tiny random model."""

import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
import transformers
import yaml

from composer_fx.cli import main

ROOT = Path(__file__).parents[2]
TUTORIAL = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
HEADS = "num_attention_heads: 1, num_key_value_heads: 1, head_dim: 32"
SIZES = f"{{hidden_size: 32, intermediate_size: 64, num_hidden_layers: 1, {HEADS}}}"
OVERRIDES = ["model.pretrained=false", f"model.options={SIZES}", "data.batch_size=2", "data.holdout=0.25"]


@pytest.mark.pretrained
@pytest.mark.skipif(not shutil.which("llama-cli"), reason="needs llama.cpp on the PATH")
def test_chat_file_becomes_a_gguf_file_that_generates(capsys):
    Path("chat.jsonl").write_text(re.findall(r"```json\n(.*?)```", TUTORIAL, re.DOTALL)[0] * 8)
    train, *commands, serve = "".join(re.findall(r"```sh\n(.*?)```", TUTORIAL, re.DOTALL)).splitlines()
    assert main([*shlex.split(train)[1:], *OVERRIDES]) == 0
    (run_directory,) = map(str, Path("runs").iterdir())
    assert commands[0].replace("RUN", run_directory) in capsys.readouterr().out
    for command in commands:
        assert main(shlex.split(command.replace("RUN", run_directory))[1:]) == 0
    assert re.search(r"rounded to nearest.*as trained.*model\.gguf", capsys.readouterr().out, re.DOTALL)
    # A random model can generate invalid UTF-8, on which llama-cli aborts.
    arguments = [*shlex.split(serve.replace("RUN", run_directory)), "--grammar", "root ::= [a-z ]+"]
    result = subprocess.run(arguments, capture_output=True, stdin=subprocess.DEVNULL, timeout=120, check=True)
    assert b"Generation:" in result.stdout


@pytest.mark.pretrained
def test_trl_example_writes_calibrated_weights():
    pytest.importorskip("trl")
    Path("chat.jsonl").write_text(re.findall(r"```json\n(.*?)```", TUTORIAL, re.DOTALL)[0] * 8)
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained("tiny")
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), **yaml.safe_load(SIZES))
    transformers.LlamaForCausalLM(config).save_pretrained("tiny")
    runpy.run_path(str(ROOT / "examples/trl_chat.py"))["main"]("chat.jsonl", "tiny")
    tensor_types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader("model.gguf").tensors}
    assert (tensor_types["blk.0.ffn_up.weight"], tensor_types["token_embd.weight"]) == ("Q4_0", "Q8_0")
