"""Fake quantization on real architectures."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from composer_fx import fx
from tests.zoo import ZOO, assert_loss_and_gradients_close, compute_loss_and_gradients

ALL_OPS_RULES = [{"input": "mxint8", "weight": "int8", "bias": "int8", "output": "int8"}]
LLAMA = ZOO["llama"]


def get_applied_sites(model):
    return {site.name: site.detail for site in fx.report(model).sites if site.changed}


@pytest.mark.parametrize("name", ZOO)
def test_quantizes_all_op_kinds(name):
    architecture = ZOO[name]
    model, batch = architecture.build_model(), architecture.make_batch()
    expected = compute_loss_and_gradients(architecture, model, batch)

    # float32 as a format changes no value, which checks that lowering the ops is exact.
    fx.apply_aware_substitution(model, rules=[dict.fromkeys(ALL_OPS_RULES[0], "fp32")])
    assert_loss_and_gradients_close(compute_loss_and_gradients(architecture, model, batch), expected, 1e-3)

    fx.apply_aware_substitution(model, rules=ALL_OPS_RULES)
    fx.fuse_parallel_linears(model, allow_no_match=True)
    fx.apply_stochastic_residual(model, 0.1)
    actual = compute_loss_and_gradients(architecture, model, batch)
    assert all(actual[key].isfinite().all() for key, value in expected.items() if value is not None)
    assert float(actual["loss"]) == pytest.approx(float(expected["loss"]), rel=0.25)
    paths = {site.rpartition(":")[0] for site in get_applied_sites(model)}
    owners = {path for path, module in model.named_modules() if getattr(getattr(module, "weight", None), "ndim", 0)}
    assert owners - paths <= {"shared", "model.shared"}  # tied copies of an embedding that are never called


@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom", "mixtral"])
def test_default_formats_match_reference_with_float_head_and_routers(name):
    architecture = ZOO[name]
    model, batch = architecture.build_model(), architecture.make_batch()
    reference = copy.deepcopy(model)
    fx.apply_aware_substitution(model, "int4")
    for module_path, module in reference.named_modules():
        for weight in module.parameters(recurse=False):
            if (
                weight.ndim > 1
                and not isinstance(module, nn.Embedding)
                and not module_path.endswith(("lm_head", ".gate"))
            ):
                weight.data = fx.quantize(weight.data, "int4", 0 if hasattr(module, "nf") else -1)
    assert_loss_and_gradients_close(
        *(compute_loss_and_gradients(architecture, module, batch) for module in (model, reference))
    )
    assert "output head" in next(site.detail for site in fx.report(model).sites if site.name == "lm_head:linear")


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_expert_implementations_give_equal_outputs(implementation):
    mixtral = ZOO["mixtral"]
    model, batch = mixtral.build_model(), mixtral.make_batch()
    if not hasattr(model, "set_experts_implementation"):
        pytest.skip("this transformers keeps each expert as a module")
    fx.apply_aware_substitution(model, "int4", {"format": "int8", "observer": "minmax"}, include="experts")
    model(**batch)
    expected = model.eval()(**batch).logits
    model.set_experts_implementation(implementation)
    torch.testing.assert_close(model(**batch).logits, expected)
    assert fx.report(model).counts["aware_substitution"] == 4


def test_head_is_detected_without_get_output_embeddings():
    def build_model():
        return nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 8), nn.Linear(8, 50))

    ids = torch.tensor([[1, 2]])
    assert list(get_applied_sites(fx.capture(fx.apply_aware_substitution(build_model(), "int8"), ids))) == ["1:linear"]
    assert list(
        get_applied_sites(fx.capture(fx.apply_aware_substitution(build_model(), "int8", include="2"), ids))
    ) == ["2:linear"]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("fmt", ["int4", "mxfp4", "nvfp4"])
def test_no_output_depends_on_other_samples_or_later_tokens(fmt, attention):
    model = ZOO["gemma2" if attention == "eager" else "mistral"].build_model(attention=attention)
    fx.apply_aware_substitution(model, rules=[{"input": fmt, "weight": fmt, "output": fmt}])
    ids = torch.randint(3, 90, (3, 12))
    other_ids = torch.randint(3, 90, (3, 12))
    other_ids[0, :7] = ids[0, :7]
    for training in (True, False):
        model.train(training)
        assert torch.equal(model(ids).logits[0, :7], model(other_ids).logits[0, :7])


def test_causal_convolution_is_independent_of_later_steps():
    model = fx.apply_aware_substitution(nn.Conv1d(4, 4, 3, padding=2), "int8", "int4")
    x = torch.randn(1, 4, 9)
    assert torch.equal(model(x)[..., :5], model(torch.cat([x[..., :5], 50 * x[..., 5:]], -1))[..., :5])


@pytest.mark.parametrize(("weights", "activations"), [("int4", "int8"), ("mxfp8", "mxfp8_e5m2"), ("nvfp4", "mxfp4")])
def test_fusion_and_packing_change_no_result(weights, activations):
    model, batch = LLAMA.build_model(), LLAMA.make_batch()
    reference = copy.deepcopy(model)

    def run_reference_linear(linear, x):
        return F.linear(fx.quantize(x, activations, role="activation"), fx.quantize(linear.weight, weights))

    for linear in reference.model.modules():
        if isinstance(linear, nn.Linear):
            linear.forward = run_reference_linear.__get__(linear)
    expected = compute_loss_and_gradients(LLAMA, reference, batch)
    assert_loss_and_gradients_close(
        compute_loss_and_gradients(LLAMA, fx.apply_aware_substitution(model, weights, activations), batch), expected
    )
    assert_loss_and_gradients_close(compute_loss_and_gradients(LLAMA, fx.fuse_parallel_linears(model), batch), expected)
    assert fx.report(model).counts["fuse_parallel_linears"] == LLAMA.groups
    for reentrant in (False, True):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_loss_and_gradients_close(compute_loss_and_gradients(LLAMA, model, batch), expected)


def test_later_rules_override_previous_fields():
    rules = [
        {"modules": "mlp", "weight": "int8"},
        {"modules": "layers.0.mlp.down_proj", "input": None, "weight": "none"},
        {"Modules": ["layers.1"], "OPS": "Attention", "input": ["fp8_e4m3", "bf16"]},
    ]
    model = fx.apply_aware_substitution(LLAMA.build_model(), "mxfp4", "mxfp4", rules, exclude="q_proj")
    sites = get_applied_sites(fx.capture(fx.fuse_parallel_linears(model), LLAMA.make_batch()))
    assert sites["model.layers.0.self_attn.k_proj:linear"] == "input mxfp4, weight mxfp4"
    assert sites["model.layers.1.mlp.down_proj:linear"] == "input mxfp4, weight int8(row)"
    assert sites["model.layers.1.self_attn:attention2"] == "input fp8_e4m3, input2 bf16"
    assert sites["model.layers.0.self_attn.k_proj:group"] == "one matmul for k_proj, v_proj"
    assert not [name for name in sites if "0.mlp.down" in name or "0.self_attn:" in name or "q_proj" in name]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"ops": "sofmax", "input": "int8"}, r"rules\[0\].*did you mean 'softmax'"),
        ({"weights": "int8"}, "did you mean 'weight'"),
        ({"ops": "linear"}, "sets nothing"),
        ({"approximation": "base2"}, "needs `ops`"),
        ({"ops": "gelu", "approximation": "base2"}, "unknown approximation of gelu"),
        ("int8", "a rule is a mapping"),
        ({"ops": "pool", "input": "int8"}, r"rules\[0\]: found no pool"),
        ({"modules": "mpl", "input": "int8"}, "'mpl' names no module; did you mean 'mlp'"),
    ],
)
def test_invalid_rule_raises(rule, message):
    with pytest.raises(ValueError, match=message):
        fx.capture(fx.apply_aware_substitution(LLAMA.build_model(), "int8", rules=[rule]), LLAMA.make_batch())


def test_unsupported_layer_is_reported():
    with pytest.raises(fx.NoMatchError, match="no fake-quantized implementation for this GRU"):
        fx.apply_aware_substitution(nn.GRU(4, 4), "int8")(torch.randn(2, 4))


def test_report_is_sorted_by_descending_error():
    rules = [{"modules": "layers.1.mlp.up_proj", "weight": "int2"}]
    model = fx.apply_aware_substitution(LLAMA.build_model(), "int8", "int8", rules, record_errors=True)
    model(**LLAMA.make_batch())
    sites = [site for site in fx.report(model).sites if site.changed]
    weight = model.model.layers[1].mlp.up_proj.weight.detach()
    assert sites[0].error == pytest.approx(float((fx.quantize(weight, "int2") - weight).norm() / weight.norm()))
    assert [site.error for site in sites] == sorted((site.error for site in sites), reverse=True)
    assert "layers.1.mlp.up_proj" in str(fx.report(model)).splitlines()[1]


def test_every_op_compiles_into_one_graph():
    torch.compiler.reset()  # earlier tests count towards the recompile limit
    model, batch = LLAMA.build_model(num_hidden_layers=1), LLAMA.make_batch()
    rules = [{"ops": ["attention", "softmax", "norm"], "input": "mxint8"}, {"ops": "softmax", "approximation": "base2"}]
    fx.fuse_parallel_linears(fx.apply_aware_substitution(model, "mxfp4", "int8", rules))
    expected = compute_loss_and_gradients(LLAMA, model, batch)
    model.model.layers[0].compile(fullgraph=True, backend="eager")
    assert_loss_and_gradients_close(compute_loss_and_gradients(LLAMA, model, {**batch, "use_cache": False}), expected)


@pytest.mark.parametrize("name", ["llama", "resnet"])
def test_under_autocast_a_weight_is_rounded_in_float32_and_then_converted(name):
    architecture = ZOO[name]
    model, reference, batch = architecture.build_model(), architecture.build_model(), architecture.make_batch()
    fx.apply_aware_substitution(model, "int4")
    for path, layer in reference.named_modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and path != "lm_head":
            layer.weight.data = fx.quantize(layer.weight.data, "int4", range(1, layer.weight.ndim))
    with torch.autocast("cpu", torch.bfloat16):
        assert_loss_and_gradients_close(
            *(compute_loss_and_gradients(architecture, module, batch) for module in (model, reference)), tolerance=0
        )
    for enabled in (True, False, True):  # the cached weights follow the autocast dtype
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            assert torch.equal(*(architecture.compute_loss(module.eval(), batch) for module in (model, reference)))
