"""The design's promises, on real architectures."""

import pytest
import torch
import transformers
from torch import nn

from composer_fx import fx
from tests.toys import count_flops
from tests.zoo import DEPTH, ZOO, assert_loss_and_gradients_close, compute_loss_and_gradients

every_architecture = pytest.mark.parametrize("name", ZOO)
# Batch size, length and padding. The length equals the batch size in one, and is a multiple of it in another.
SHAPES = [(4, 4, True), (3, 9, True), (1, 7, True), (2, 5, False)]


@every_architecture
def test_neutral_settings_are_exact_and_preserve_modules_and_parameters(name):
    architecture = ZOO[name]
    model, reference = architecture.build_model(), architecture.build_model()
    before = type(model), list(model.modules()), list(model.parameters()), list(model.state_dict())
    fx.fuse_parallel_linears(model, allow_no_match=True)
    fx.apply_stochastic_residual(model, drop_rate=0.0)
    fx.apply_aware_substitution(model)
    for step, shape in enumerate([*SHAPES, SHAPES[0]]):
        batch = architecture.make_batch(*shape)
        for module in (model, reference):
            module.train(step != 1)
        assert_loss_and_gradients_close(
            compute_loss_and_gradients(architecture, model, batch),
            compute_loss_and_gradients(architecture, reference, batch),
        )
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert type(model) is before[0] and list(model.state_dict()) == before[3]
    assert list(map(id, [*model.modules(), *model.parameters()])) == list(map(id, [*before[1], *before[2]]))


@every_architecture
def test_finds_every_site_and_skipping_equals_masking(name):
    architecture = ZOO[name]
    skipping, masking = architecture.build_model(), architecture.build_model()
    for module in (*skipping.modules(), *masking.modules()):
        module.training = not isinstance(module, nn.BatchNorm2d)
    fx.fuse_parallel_linears(skipping, allow_no_match=True)
    fx.apply_stochastic_residual(skipping, drop_rate=0.5)
    fx.apply_stochastic_residual(masking, drop_rate=0.5, skip_compute=False)
    for seed, shape in enumerate(SHAPES):
        batch = architecture.make_batch(*shape)
        assert_loss_and_gradients_close(
            *(compute_loss_and_gradients(architecture, module, batch, seed) for module in (skipping, masking))
        )
    # transformers 4 has a gated MLP module for each expert; transformers 5 stacks their weights.
    experts = 3 * DEPTH if name == "mixtral" and transformers.__version__ < "5" else 0
    expected = {"stochastic_residual": architecture.residuals, "fuse_parallel_linears": architecture.groups + experts}
    assert fx.report(skipping).counts == expected


@every_architecture
def test_drop_rate_one_half_halves_branch_flops(name):
    architecture = ZOO[name]
    batch = architecture.make_batch(8, 10)
    models = [fx.apply_stochastic_residual(architecture.build_model(), rate) for rate in (0.0, 0.5, 1 - 1e-12)]
    full, half, none = (count_flops(architecture.compute_loss, model, batch) for model in models)
    details = [site.detail for site in fx.report(models[1]).sites if site.changed]
    assert all("skips rows on axis 0" in detail for detail in details)
    if not (name == "bloom" and transformers.__version__ >= "5"):  # its blocks always return their attention maps
        assert not any("all rows" in detail for detail in details)
        assert (none.attention, half.attention) == (0, full.attention / 2)
    assert none.total < 0.9 * full.total
    assert half.total == pytest.approx((full.total + none.total) / 2, rel=0.01)


@pytest.mark.parametrize("name", ["llama", "bert", "t5", "resnet"])
def test_evaluation_equals_untransformed_model(name):
    architecture = ZOO[name]
    model, reference, batch = (
        fx.apply_stochastic_residual(architecture.build_model(), 0.5),
        architecture.build_model(),
        architecture.make_batch(),
    )
    architecture.compute_loss(model, batch)
    reference.load_state_dict(model.state_dict())
    assert torch.equal(
        architecture.compute_logits(model.eval(), batch), architecture.compute_logits(reference.eval(), batch)
    )


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "bart"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_dropout_draws_the_same_numbers_under_fusion(name, attention):
    architecture = ZOO[name]
    model, reference = (architecture.build_model(all_dropout=0.2, attention=attention) for _ in range(2))
    fx.fuse_parallel_linears(model, allow_no_match=True)
    batch = architecture.make_batch()
    assert_loss_and_gradients_close(
        compute_loss_and_gradients(architecture, model, batch),
        compute_loss_and_gradients(architecture, reference, batch),
    )
    fx.apply_stochastic_residual(model, 0.5)
    architecture.compute_loss(model, batch).backward()
    assert all("skips" in site.detail for site in fx.report(model).sites if site.transform == "stochastic_residual")


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2", "opt", "bloom", "t5", "bart"])
def test_generate_gives_the_same_tokens(name):
    architecture = ZOO[name]
    model, reference = architecture.build_model().eval(), architecture.build_model().eval()
    fx.fuse_parallel_linears(model, allow_no_match=True)
    fx.replace_op(model, ["contiguous"], "contiguous", allow_no_match=True)  # so that every block runs its graph
    for size, length, beams in ((2, 5, 1), (1, 3, 2)):
        ids = architecture.make_batch(size, length)["input_ids"]
        options = {
            "max_new_tokens": 6,
            "min_new_tokens": 6,
            "num_beams": beams,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        actual, expected = (
            module.generate(ids, attention_mask=torch.ones_like(ids), **options) for module in (model, reference)
        )
        torch.testing.assert_close(actual.logits, expected.logits)


@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom", "bart"])
def test_a_requested_cache_gets_every_row(name):
    architecture = ZOO[name]
    skipping, masking = (
        fx.apply_stochastic_residual(architecture.build_model(), 0.5, skip_compute=skip) for skip in (True, False)
    )
    ids = architecture.make_batch(4, 6)["input_ids"]
    results = []
    for model in (skipping, masking):
        torch.manual_seed(1)  # the model is left in training mode
        options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        results.append(model.generate(ids, attention_mask=torch.ones_like(ids), use_cache=True, **options).logits)
    torch.testing.assert_close(*results)
    skipping(ids)
    assert "use_cache is off" in str(fx.report(skipping))


def test_attention_maps_and_hidden_states_keep_all_rows_and_later_steps_skip_again():
    architecture = ZOO["llama"]
    skipping, masking = (architecture.build_model(attention="eager") for _ in range(2))
    fx.apply_stochastic_residual(skipping, 0.5)
    fx.apply_stochastic_residual(masking, 0.5, skip_compute=False)
    batch, results = architecture.make_batch(), []
    for model in (skipping, masking):
        torch.manual_seed(0)
        output = model(**batch, output_attentions=True, output_hidden_states=True)
        results.append((output.attentions, output.hidden_states))
    torch.testing.assert_close(*results)
    assert [len(outputs) for outputs in results[0]] == [DEPTH, DEPTH + 1]
    fresh = fx.apply_stochastic_residual(architecture.build_model(attention="eager"), 0.5)
    assert count_flops(skipping, **batch).total == count_flops(fresh, **batch).total


def test_order_of_transforms_does_not_matter():
    architecture = ZOO["llama"]
    steps = [
        lambda model: fx.apply_stochastic_residual(model, 0.5),
        fx.fuse_parallel_linears,
        lambda model: fx.apply_aware_substitution(model, "int4", "int8"),
    ]
    batch, results = architecture.make_batch(), []
    for order in (steps, steps[::-1], steps * 2):
        model = architecture.build_model()
        for step in order:
            step(model)
            architecture.compute_loss(model, batch)
        results.append((compute_loss_and_gradients(architecture, model, batch), fx.report(model).to_dict()))
    for actual, report in results[1:]:
        assert_loss_and_gradients_close(actual, results[0][0], tolerance=0)
        assert report == results[0][1]
