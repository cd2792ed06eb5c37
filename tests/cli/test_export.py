import gguf
import torch
import transformers

from composer_fx import fx
from composer_fx.cli.training import load_trained
from tests.cli.conftest import TINY_LM
from tests.fx.export.helpers import compute_relative_error, run_onnx

INT4 = ["algorithms={}", "algorithms.aware_substitution={weights: int4}", "model.options.num_hidden_layers=1"]


def test_run_exports_in_every_format(cli, train):
    run_directory = train(*TINY_LM, *INT4, "callbacks.export_model={path: at-the-end, format: hf}")
    trained = load_trained(run_directory)
    inputs = trained.example_inputs
    expected = trained.module(**inputs).logits
    assert torch.equal(fx.load_pretrained("at-the-end")(**inputs).logits, expected)

    output = cli("export", run_directory)
    assert f"InferenceSession('{run_directory / 'model.onnx'}')" in output and "Size: " in output
    assert transformers.AutoTokenizer.from_pretrained(run_directory)("déjà") == trained.tokenizer("déjà")
    assert compute_relative_error(run_onnx(run_directory / "model.onnx", **inputs)[0], expected) < 1e-5

    cli("export", trained.checkpoint, "--format", "HF", "-o", "plain")
    cli("export", run_directory, "--format", "compressed-tensors")
    for output_path in ("plain", run_directory / "compressed-tensors"):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(output_path, torch_dtype="auto")
        assert compute_relative_error(loaded(**inputs).logits, expected) < 1e-5
    assert transformers.AutoTokenizer.from_pretrained("plain")("déjà") == trained.tokenizer("déjà")
    assert "the checkpoint itself" in cli("export", run_directory, "-o", trained.checkpoint, fails=True)


def test_run_exports_to_gguf(cli, train):
    settings = ["algorithms={}", "algorithms.aware_substitution={weights: q4_0}", "model.options.num_hidden_layers=1"]
    run_directory = train(*TINY_LM, *settings, "callbacks.export_model={path: final.gguf, format: gguf}")
    assert f"llama-server -m {run_directory / 'model.gguf'}" in cli("export", run_directory, "--format", "gguf")
    actual, expected = (gguf.GGUFReader(path).tensors for path in (run_directory / "model.gguf", "final.gguf"))
    assert [tensor.data.tobytes() for tensor in actual] == [tensor.data.tobytes() for tensor in expected]
    assert sum(tensor.tensor_type.name == "Q4_0" for tensor in actual) == 7


def test_invalid_export_arguments_are_rejected(cli):
    assert "no such file" in cli("export", "nowhere", fails=True)
    assert "--opset: applies only" in cli("export", "nowhere", "--format", "hf", "--opset", "21", fails=True)
    assert "--kv-cache: applies only" in cli("export", "nowhere", "-o", "model.gguf", "--kv-cache", fails=True)
    assert "between 18 and" in cli("export", "nowhere", "--opset", "9", fails=True)
