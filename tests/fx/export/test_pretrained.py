import copy
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from composer_fx import fx
from tests.fx.export.helpers import compute_relative_error, make_example_inputs, run_onnx
from tests.toys import WIDTH, build_mlp
from tests.zoo import ZOO

STATIC = {"format": "int8", "observer": "minmax"}


def train_one_step(name, *formats, rules=None, **options):
    architecture = ZOO[name]
    model = fx.apply_aware_substitution(architecture.build_model(**options), *formats, rules=rules)
    fx.apply_stochastic_residual(fx.fuse_parallel_linears(model, allow_no_match=True))
    architecture.compute_loss(model, architecture.make_batch()).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return model.eval(), make_example_inputs(architecture, 3, 9)


@pytest.mark.parametrize(
    ("name", "formats"),
    [
        ("llama", ("int4", STATIC)),
        ("gpt2", ({"format": "int4", "symmetric": False, "sparsity": "2:4"}, "int8")),
        ("mixtral", ("nvfp4", None)),
        ("hf-resnet", ("mxfp4", "mxfp8_e4m3")),
    ],
)
def test_rebuilt_model_gives_identical_logits(name, formats, tmp_path):
    model, inputs = train_one_step(name, *formats)
    before = copy.deepcopy(model.state_dict())
    fx.export_pretrained(model, make_example_inputs(ZOO[name], 1, 1), tmp_path)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(fx.load_pretrained(tmp_path)(**inputs).logits, model(**inputs).logits)


def test_transformers_loads_quantized_weights_with_untied_head(tmp_path):
    model, inputs = train_one_step(
        "llama", "int4", rules=[{"modules": "lm_head", "weight": "int4"}], tie_word_embeddings=True
    )
    plain = transformers.AutoModelForCausalLM.from_pretrained(fx.export_pretrained(model, inputs, tmp_path / "hf"))
    assert torch.equal(plain.lm_head.weight, fx.quantize(model.lm_head.weight, "int4"))
    assert torch.equal(plain.model.embed_tokens.weight, model.model.embed_tokens.weight)
    assert plain.config.use_cache and model.config.tie_word_embeddings
    torch.testing.assert_close(plain(**inputs).logits, model(**inputs).logits)


def test_rebuilt_model_exports_to_onnx_with_the_same_codes(tmp_path):
    model, inputs = train_one_step("vit", "int4", num_hidden_layers=1)
    rebuilt = fx.load_pretrained(fx.export_pretrained(model, inputs, tmp_path / "hf"))
    path = fx.export_onnx(rebuilt, inputs, tmp_path / "model.onnx")
    assert compute_relative_error(run_onnx(path, **inputs)[0], model(**inputs).logits) < 1e-5


def test_export_of_the_first_release_loads_and_exports_again(tmp_path):
    fixtures = Path(__file__).parents[2] / "fixtures/3eda4ae"
    inputs, expected = {"input_ids": torch.arange(16).reshape(2, 8)}, torch.load(fixtures / "pretrained_logits.pt")
    model = fx.load_pretrained(fixtures / "pretrained")
    torch.testing.assert_close(model(**inputs).logits, expected)
    reloaded = fx.load_pretrained(fx.export_pretrained(model, inputs, tmp_path))
    torch.testing.assert_close(reloaded(**inputs).logits, expected)


def test_only_previous_export_is_overwritten(tmp_path):
    model, inputs = train_one_step("bert", "int8")
    fx.export_pretrained(model, inputs, tmp_path / "exported")
    (tmp_path / "exported" / "notes.txt").write_text("mine")
    fx.export_pretrained(model, None, tmp_path / "exported")
    assert (tmp_path / "exported" / "notes.txt").read_text() == "mine"

    model.save_pretrained(tmp_path / "unrelated")
    with pytest.raises(fx.ExportError, match="didn't export"):
        fx.export_pretrained(model, inputs, tmp_path / "unrelated")
    assert torch.equal(
        load_file(tmp_path / "unrelated/model.safetensors")["classifier.weight"], model.classifier.weight
    )
    with pytest.raises(fx.ExportError, match="didn't export"):
        fx.load_pretrained(tmp_path / "unrelated")
    with pytest.raises(fx.ExportError, match="for transformers models"):
        fx.export_pretrained(build_mlp(), (torch.randn(2, WIDTH),), tmp_path / "other")


@pytest.mark.parametrize(
    ("formats", "bits"),
    [
        (("int4",), 4),
        (("int8",), 8),
        (({"format": "int4", "symmetric": False},), 4),
        (("int8", "int8"), 8),
        (("int4", "int8"), 4),
    ],
    ids=str,
)
def test_transformers_loads_packed_weights(formats, bits, tmp_path):
    model, inputs = train_one_step("llama", *formats, hidden_size=64, intermediate_size=96)
    fx.export_pretrained(model, inputs, tmp_path, packed=True)
    stored = load_file(tmp_path / "model.safetensors")
    (codes,) = (tensor for name, tensor in stored.items() if "0.mlp.up_proj" in name and tensor.numel() > 96 * 2)
    assert codes.nbytes == 64 * 96 * bits // 8
    actual = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, torch_dtype="auto")(**inputs).logits
    assert compute_relative_error(actual, model(**inputs).logits) < (1e-5 if len(formats) == 1 else 0.01)


@pytest.mark.parametrize(
    ("formats", "message"), [(("bfp16",), "only int2 to int8"), (("int4", "mxfp4"), "whole groups")]
)
def test_unsupported_packed_format_raises(formats, message, tmp_path):
    with pytest.raises(fx.ExportError, match=message):
        fx.export_pretrained(*train_one_step("llama", *formats), tmp_path / "packed", packed=True)
    assert not list(tmp_path.iterdir())


def test_adapters_are_merged(tmp_path):
    peft = pytest.importorskip("peft", exc_type=ImportError)
    base, inputs = ZOO["bert"].build_model(num_hidden_layers=1), make_example_inputs(ZOO["bert"], 2, 6)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["query"], init_lora_weights=False)).eval()
    expected = fx.fuse_parallel_linears(model)(**inputs).logits
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(
        fx.export_pretrained(model, inputs, tmp_path)
    )
    torch.testing.assert_close(plain(**inputs).logits, expected)
    assert torch.equal(model(**inputs).logits, expected)

    fx.apply_aware_substitution(model, "int4")
    with torch.inference_mode():
        path = fx.export_onnx(model, inputs, tmp_path / "model.onnx")
    assert compute_relative_error(run_onnx(path, **inputs)[0], model(**inputs).logits) < 1e-5
