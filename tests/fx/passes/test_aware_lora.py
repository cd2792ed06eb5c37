"""LoRA layers under quantization: the reference is PEFT's own merge, or PEFT's forward under a precise format."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from composer_fx import fx
from composer_fx.fx.functions import get_quantized_weights
from composer_fx.fx.passes.quantization import FakeQuantizePass

peft = pytest.importorskip("peft", exc_type=ImportError)
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*tie_word_embeddings", "ignore:.*tied")

STATIC_INT8 = {"format": "int8", "observer": "minmax", "granularity": "tensor"}
LAYERS = {
    "linear": (lambda: nn.Linear(32, 16), lambda: torch.randn(4, 3, 32)),
    "transposed": (lambda: Conv1D(16, 32), lambda: torch.randn(4, 3, 32)),
    "conv1d": (lambda: nn.Conv1d(8, 6, 3, stride=2), lambda: torch.randn(4, 8, 9)),
    "conv2d": (lambda: nn.Conv2d(8, 6, 3, padding=1), lambda: torch.randn(4, 8, 5, 5)),
    "pointwise": (lambda: nn.Conv2d(8, 6, 1), lambda: torch.randn(4, 8, 5, 5)),
    "embedding": (lambda: nn.Embedding(20, 32), lambda: torch.randint(20, (4, 3))),
}


class OneLayer(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x).tanh()


def add_lora(model, target_modules=("layer",), name="default", **options):
    target_modules = target_modules if isinstance(target_modules, str) else list(target_modules)
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=target_modules, init_lora_weights=False, **options)
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, config)
    else:
        model = peft.get_peft_model(model, config)
    with torch.no_grad():
        for parameter_name, parameter in model.named_parameters():
            if "lora_" in parameter_name:
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def quantize(model, weights="int4", **options):
    return fx.apply_aware_substitution(
        model, weights=weights, rules=[{"ops": "embedding", "weight": weights}], **options
    )


def quantize_layer(model, kind, weights="int4", **options):
    return (quantize if kind == "embedding" else fx.apply_aware_substitution)(model, weights=weights, **options)


def build_language_model(model_class=transformers.AutoModelForCausalLM, **options):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return model_class.from_config(transformers.LlamaConfig(**sizes, num_hidden_layers=2, pad_token_id=0, **options))


def compute_gradients(model, x):
    model.zero_grad()
    torch.manual_seed(1)
    output = model(x)
    output.square().sum().backward()
    return output, {name: parameter.grad for name, parameter in model.named_parameters()}


def train_steps(model, step_count=2, **inputs):
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-2)
    for _ in range(step_count):
        model.train()(**inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


CASES = [(kind, {}) for kind in LAYERS] + [
    *[(kind, {"use_dora": True}) for kind in ("linear", "transposed", "conv2d")],
    *[(kind, {"lora_bias": True}) for kind in ("linear", "conv2d")],
    ("linear", {"use_rslora": True}),
]


@pytest.mark.parametrize(("kind", "options"), CASES)
@pytest.mark.parametrize("is_lora_first", [True, False])
def test_merging_is_exact(kind, options, is_lora_first):
    model, x = OneLayer(LAYERS[kind][0]()), LAYERS[kind][1]()
    if is_lora_first:
        model = quantize_layer(add_lora(model, **options), kind, activations="int8")
    else:
        quantize_layer(model, kind, activations="int8")(x)
        model = add_lora(model, **options)
    expected = model.eval()(x)
    with model.disable_adapter():
        assert not torch.allclose(model(x), expected, atol=1e-2)
    merged = model.merge_and_unload()
    assert torch.equal(merged(x), expected)
    assert not torch.allclose(fx.restore(merged)(x), expected, atol=1e-3)


@pytest.mark.parametrize(("kind", "options"), CASES)
@pytest.mark.parametrize("lora_dropout", [0.0, 0.3])
def test_precise_format_matches_peft(kind, options, lora_dropout):
    reference, x = add_lora(OneLayer(LAYERS[kind][0]()), lora_dropout=lora_dropout, **options), LAYERS[kind][1]()
    model = quantize_layer(copy.deepcopy(reference), kind, weights="fp16")
    torch.testing.assert_close(compute_gradients(model, x), compute_gradients(reference, x), atol=2e-2, rtol=1e-2)


@pytest.mark.parametrize("adapter_dtype", [torch.float32, torch.bfloat16])
def test_merging_is_exact_in_bfloat16(adapter_dtype):
    model, x = add_lora(OneLayer(nn.Linear(64, 64)).bfloat16()), torch.randn(4, 64).bfloat16()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(adapter_dtype if parameter.requires_grad else torch.bfloat16)
    expected = fx.apply_aware_substitution(model, weights="int8")(x)
    assert torch.equal(model.merge_and_unload()(x), expected)


def test_autocast_does_not_change_the_merged_weight():
    model, x = fx.apply_aware_substitution(add_lora(OneLayer(nn.Linear(64, 64))), weights="int8"), torch.randn(4, 64)
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(x)
    merged = model.merge_and_unload()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(merged(x), expected)


@pytest.mark.parametrize(("weights", "options"), [("int4", {}), ("fp8_e4m3", {}), ("int4", {"use_dora": True})])
def test_backward_saves_no_full_size_tensor_beside_the_quantized_weight(weights, options):
    model = fx.apply_aware_substitution(add_lora(OneLayer(nn.Linear(64, 48)), **options), weights=weights)
    x, saved_sizes = torch.randn(2, 64, requires_grad=True), []
    model(x)
    base_weight = model.layer.base_layer.weight

    def record_size(tensor):
        saved_sizes.append(0 if tensor is base_weight else tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        output = model(x)
    output.sum().backward()
    assert saved_sizes.count(64 * 48) == 1 and base_weight.grad is None
    assert all(parameter.grad.any() for parameter in model.parameters() if parameter.requires_grad)


def test_several_adapters():
    model = add_lora(add_lora(OneLayer(nn.Linear(32, 16))), name="second")
    model, x = fx.apply_aware_substitution(model, weights="int4").eval(), torch.randn(3, 32)
    outputs = {}
    for names in (["default"], ["second"], ["default", "second"]):
        model.base_model.set_adapter(names)
        outputs[" ".join(names)] = model(x)
        assert torch.equal(copy.deepcopy(model).merge_and_unload()(x), model(x))
    with model.disable_adapter():
        base_output = model(x)
    expected = torch.stack([outputs["second"][0], base_output[1], outputs["default"][2]])
    torch.testing.assert_close(model(x, adapter_names=["second", "__base__", "default"]), expected)


def test_disabled_and_unloaded_adapters_leave_the_quantized_base_model():
    base, x = OneLayer(nn.Linear(32, 16)), torch.randn(3, 32)
    expected = fx.apply_aware_substitution(copy.deepcopy(base), weights="int4")(x)
    model = fx.apply_aware_substitution(add_lora(base), weights="int4")
    adapted = model(x)
    with model.disable_adapter():
        assert torch.equal(model(x), expected)
    merged = copy.deepcopy(model)
    merged.merge_adapter()
    assert torch.equal(merged(x), adapted) and torch.equal(model.unload()(x), expected)


def test_unsupported_adapters_are_refused_before_training():
    model = add_lora(add_lora(OneLayer(nn.Linear(32, 16))), name="second", use_dora=True)
    model.base_model.set_adapter(["default", "second"])
    with pytest.raises(fx.TransformError, match=r"layer together with its LoRA adapters.*use_dora=True"):
        fx.capture(fx.apply_aware_substitution(model, weights="int4"), torch.randn(3, 32))
    model = add_lora(nn.TransformerEncoderLayer(16, 2, 16), ["self_attn"])
    with pytest.raises(fx.TransformError, match="MultiheadAttention layer is not supported"):
        fx.apply_aware_substitution(model, weights="int4")(torch.randn(3, 2, 16))
    fx.apply_aware_substitution(fx.restore(model), weights="int4", exclude="self_attn")(torch.randn(3, 2, 16))


def test_other_peft_methods_warn_and_do_not_export(tmp_path):
    model = peft.get_peft_model(build_language_model(), peft.IA3Config())
    inputs = {"input_ids": torch.randint(1, 64, (2, 5))}
    with pytest.warns(UserWarning, match="ia3.* stay in float"):
        fx.apply_aware_substitution(model, weights="int4")(**inputs)
    with pytest.raises(fx.ExportError, match="float adapter"):
        fx.export_pretrained(model, inputs, tmp_path)
    with pytest.raises(fx.TransformError, match="can't serve the adapter"):
        fx.apply_aware_substitution(model, weights="int8", target="vllm")(**inputs)


def test_copies_merge_and_restored_model_does_not():
    reference, x = add_lora(OneLayer(nn.Linear(32, 16))), torch.randn(3, 32)
    model = fx.apply_aware_substitution(copy.deepcopy(reference), weights="int4")
    expected, copies = model(x), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert [site.changed for site in fx.report(model).sites] == [True]
    assert torch.equal(fx.restore(model)(x), reference(x)) and "forward" not in vars(model.layer)
    assert all(torch.equal(model_copy(x), expected) for model_copy in copies)


def test_state_of_the_first_release_keeps_adapters_in_float():
    model, x = add_lora(OneLayer(nn.Linear(32, 16))), torch.randn(3, 32)
    layer, graph_pass = model.layer, FakeQuantizePass(weights="int4")
    fx.apply_pass(model, graph_pass)
    base_output = nn.functional.linear(x, fx.quantize(layer.weight, "int4"), layer.bias)
    expected = (base_output + layer.lora_B["default"](layer.lora_A["default"](x)) * 1.5).tanh()
    graph_pass.load_numerics_state({"calibration": graph_pass.get_numerics_state()["calibration"]})
    assert torch.equal(model(x), expected)
    graph_pass.load_numerics_state(graph_pass.get_numerics_state())  # a resumed run saves and loads again
    assert torch.equal(model(x), expected)


def test_compiled_model_matches_eager():
    model = add_lora(OneLayer(nn.Linear(32, 16)))
    model, x = fx.apply_aware_substitution(model, weights="int4", activations="int8"), torch.randn(3, 32)
    expected = compute_gradients(model, x)
    output, gradients = compute_gradients(torch.compile(model.base_model.model, backend="aot_eager", fullgraph=True), x)
    torch.testing.assert_close((output, list(gradients.values())), (expected[0], list(expected[1].values())))


def test_generate_merges_once(monkeypatch):
    model = fx.apply_aware_substitution(add_lora(build_language_model(), ["q_proj"]), weights="int4").eval()
    options = {"input_ids": torch.randint(1, 64, (1, 4)), "min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
    model.generate(**options)
    calls, get_delta_weight = [], peft.tuners.lora.Linear.get_delta_weight
    monkeypatch.setattr(
        peft.tuners.lora.Linear, "get_delta_weight", lambda *args: calls.append(1) or get_delta_weight(*args)
    )
    tokens = model.generate(**options)
    assert len(calls) == 2 and torch.equal(model.merge_and_unload().generate(**options), tokens)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "lora_dropout": 0.1},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "down_proj"]},
    ],
)
@pytest.mark.parametrize("is_lora_first", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_export_holds_the_trained_model(options, is_lora_first, tmp_path):
    model, input_ids = build_language_model(tie_word_embeddings=True), torch.randint(1, 64, (2, 6))
    formats = {"weights": "int4", "activations": STATIC_INT8}
    model = (
        quantize(add_lora(model, **options), **formats)
        if is_lora_first
        else add_lora(quantize(model, **formats), **options)
    )
    model.gradient_checkpointing_enable({"use_reentrant": False})
    expected = train_steps(model, input_ids=input_ids, labels=input_ids)(input_ids=input_ids).logits
    fx.export_pretrained(model, {"input_ids": input_ids}, tmp_path)
    torch.testing.assert_close(fx.load_pretrained(tmp_path)(input_ids=input_ids).logits, expected)
    assert torch.equal(model(input_ids=input_ids).logits, expected)


def test_classifier_keeps_its_static_scales_after_merging():
    model = build_language_model(transformers.AutoModelForSequenceClassification)
    model = fx.apply_aware_substitution(add_lora(model, ["q_proj"], task_type="SEQ_CLS"), "int4", STATIC_INT8)
    input_ids = torch.randint(1, 64, (2, 6))
    expected = train_steps(model, input_ids=input_ids, labels=torch.tensor([0, 1]))(input_ids=input_ids).logits
    assert torch.equal(model.merge_and_unload()(input_ids=input_ids).logits, expected)


def test_adapters_on_a_loaded_export_keep_its_stored_scales(tmp_path):
    inputs = {"input_ids": torch.randint(1, 64, (2, 6))}
    fx.export_pretrained(fx.apply_aware_substitution(build_language_model(), weights="int4"), inputs, tmp_path / "base")
    model = fx.load_pretrained(tmp_path / "base")
    base_logits = model(**inputs).logits
    model = fx.capture(add_lora(model, "all-linear").eval(), inputs)
    weights = get_quantized_weights(model)
    assert len(weights) == 14 and all(weight.quantizer.stored_scales is not None for weight in weights)
    with model.disable_adapter():
        assert torch.equal(model(**inputs).logits, base_logits)
        fx.export_pretrained(model, inputs, tmp_path / "disabled")
    fx.export_pretrained(model, inputs, tmp_path / "adapted", packed=True)
    torch.testing.assert_close(fx.load_pretrained(tmp_path / "disabled")(**inputs).logits, base_logits)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adapted", torch_dtype=torch.float32)
    torch.testing.assert_close(loaded(**inputs).logits, model(**inputs).logits)


def test_onnx_export_holds_the_merged_model(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = fx.apply_aware_substitution(add_lora(OneLayer(nn.Linear(32, 16))), weights="int4"), torch.randn(3, 32)
    fx.export_onnx(pickle.loads(pickle.dumps(model)), (x,), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (output,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), model(x))


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="its experts are linears")
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_adapters_on_stacked_experts_merge_exactly(implementation, tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=8, num_local_experts=3)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    model = fx.apply_aware_substitution(add_lora(model, "all-linear"), weights="int4", activations="int8")
    input_ids = torch.randint(1, 64, (2, 6))
    model(input_ids=input_ids, labels=input_ids).loss.backward()
    assert all(parameter.grad.any() for name, parameter in model.named_parameters() if "lora_" in name)
    expected = model.eval()(input_ids=input_ids).logits
    sites = fx.report(model).sites
    assert [site.changed for site in sites if ".experts:" in site.name] == [True, True]
    assert [site.changed for site in sites if ".gate:" in site.name] == [False]
    if implementation == "eager":
        fx.export_pretrained(model, {"input_ids": input_ids}, tmp_path)
        torch.testing.assert_close(fx.load_pretrained(tmp_path)(input_ids=input_ids).logits, expected)
    assert torch.equal(model.merge_and_unload()(input_ids=input_ids).logits, expected)
