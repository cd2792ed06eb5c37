"""Skipping padding, against the untransformed model."""

import copy
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from composer_fx import fx
from composer_fx.fx.graph import find_ancestors
from composer_fx.fx.passes.skip_padding import attention
from composer_fx.fx.passes.skip_padding.packing import TokenSelection
from tests.toys import count_flops
from tests.zoo import LABELS, LAYERS, VOCAB_SIZE, ZOO, assert_loss_and_gradients_close, compute_loss_and_gradients

LENGTHS = (12, 3, 5, 2, 4)


def make_batch(task, lengths=LENGTHS, side="right"):
    generator = torch.Generator().manual_seed(sum(lengths))
    token_ids = torch.randint(3, VOCAB_SIZE, (len(lengths), max(lengths)), generator=generator)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    labels = token_ids.masked_fill(~mask, -100)
    if side == "left":
        mask = mask.flip(1)
    if task == "causal":
        labels = token_ids.masked_fill(~mask, -100)
    elif task == "classify":
        labels = torch.arange(len(lengths)) % LABELS
    return {"input_ids": token_ids * mask, "attention_mask": mask.long(), "labels": labels}


def build_pair(name, **options):
    return fx.skip_padding(ZOO[name].build_model(**options)), ZOO[name].build_model(**options)


def assert_exact(name, model, reference, batch):
    assert_loss_and_gradients_close(
        *(compute_loss_and_gradients(ZOO[name], module, batch) for module in (model, reference))
    )


def measure_flop_ratio(model, reference, *args, **kwargs):
    model(*args, **kwargs)
    return count_flops(model, *args, **kwargs).total / count_flops(reference, *args, **kwargs).total


def get_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {"loss": loss.detach(), **{name: parameter.grad for name, parameter in model.named_parameters()}}


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "bart"])
def test_loss_and_gradients_are_exact_and_flops_fall(name, attention):
    model, reference = build_pair(name, attention=attention)
    task = ZOO[name].task
    assert_exact(name, model, reference, make_batch(task, (7, 7)))  # the first batch has no padding
    for side in ("left", "right"):
        assert_exact(name, model, reference, batch := make_batch(task, side=side))
    assert measure_flop_ratio(model, reference, **batch) < 0.6


def test_left_padding_is_skipped():
    model, reference = build_pair("bert")
    assert measure_flop_ratio(model, reference, **make_batch("classify", side="left")) < 0.75
    model, reference = build_pair("llama", attention="eager")
    batch = make_batch("causal", side="left")
    batch["labels"][batch["attention_mask"].cumsum(1) == 1] = -100  # as for a prompt
    assert_exact("llama", model, reference, batch)
    assert measure_flop_ratio(model, reference, **batch) < 0.6


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_any_mask_and_labels_are_exact(attention):
    model, reference = build_pair("mistral", attention=attention)
    assert_exact("mistral", model, reference, make_batch("causal"))

    @settings(max_examples=15, deadline=None, derandomize=True, database=None)
    @given(st.integers(1, 4), st.integers(2, 14), st.floats(0, 1), st.floats(0, 0.3), st.integers(0, 1000))
    def check_batch(batch_size, length, real_fraction, mislabelled_fraction, seed):
        torch.manual_seed(seed)
        token_ids = torch.randint(3, VOCAB_SIZE, (batch_size, length))
        mask = torch.rand(batch_size, length) < real_fraction
        is_labelled = mask ^ (torch.rand(batch_size, length) < mislabelled_fraction)
        is_labelled[0, -1] = True
        batch = {"input_ids": token_ids, "attention_mask": mask, "labels": token_ids.masked_fill(~is_labelled, -100)}
        assert_exact("mistral", model, reference, batch)

    check_batch()


def test_bert_with_dropout_skips_and_keeps_its_expected_loss():
    model, reference = build_pair("bert", all_dropout=0.1)
    batch = make_batch("classify")
    assert measure_flop_ratio(model, reference, **batch) < 0.55
    torch.manual_seed(0)
    with torch.no_grad():
        actual, expected = (
            torch.stack([module.bert(*list(batch.values())[:2])[0][:, 0] for _ in range(60)])
            for module in (model, reference)
        )
    assert float(actual.std(0).mean()) == pytest.approx(float(expected.std(0).mean()), rel=0.05)
    assert (actual.mean(0) - expected.mean(0)).abs().mean() < expected.std(0).mean() / 4


def test_unpadded_batch_and_evaluation_are_bit_identical():
    model, reference = build_pair("llama")
    padded, unpadded = make_batch("causal"), make_batch("causal", (6, 6))
    model(**padded)
    assert torch.equal(model(**unpadded).logits, reference(**unpadded).logits)
    assert torch.equal(model.eval()(**padded).logits, reference.eval()(**padded).logits)


def test_hooks_and_hidden_states_keep_their_shapes():
    model, reference = build_pair("llama")
    batch, shapes = make_batch("causal"), []
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *call: shapes.append(call[2].shape))
    actual, expected = (module(**batch, output_hidden_states=True).hidden_states for module in (model, reference))
    real = batch["attention_mask"].bool()
    torch.testing.assert_close([states[real] for states in actual], [states[real] for states in expected])
    assert shapes == [(5, 12, 48)]
    assert "hook" in next(site.detail for site in fx.report(model).sites if not site.changed)


def test_loss_outside_the_model_is_exact_or_raises():
    model, reference = build_pair("llama")
    for side in ("right", "left"):
        batch = make_batch("causal", side=side)
        labels = batch.pop("labels")[:, 1:]
        results = [
            get_gradients(module, F.cross_entropy(module(**batch).logits[:, :-1].mT, labels))
            for module in (model, reference)
        ]
        assert_loss_and_gradients_close(*results)
    batch = make_batch("causal")
    with pytest.raises(fx.TransformError, match="non-zero gradient arrived at a padded position"):
        model(**batch).logits.square().mean().backward()
    assert_exact("llama", model, reference, batch)


class TokenModel(nn.Module):
    """Applies `mix` between two linears, and averages over the real tokens."""

    def __init__(self, mix):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.mix, self.second = nn.Linear(6, 8), mix, nn.Linear(8, 3)

    def forward(self, features, is_padding):
        hidden = self.second(F.gelu(self.mix(self.first(features))))
        weights = (~is_padding).unsqueeze(-1).expand(hidden.size()).float()
        return (hidden * weights).sum(1) / weights.sum(1)


class Lambda(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, hidden):
        return self.function(hidden, self.layer)


@pytest.mark.parametrize(
    ("build_mix", "skipped_sides"),
    [
        (nn.Identity, "left right"),
        (lambda: nn.ReLU(inplace=True), "left right"),
        (lambda: Lambda(lambda x, _: torch.cat(x.chunk(2, -1)[::-1], -1)), "left right"),
        (lambda: Lambda(lambda x, _: x * torch.arange(x.shape[1])[:, None] / x.shape[1]), "left right"),
        (lambda: Lambda(lambda x, _: x.cumsum(1)), "right"),
        (lambda: Lambda(lambda x, _: x - x.mean(1, keepdim=True)), ""),
        (lambda: Lambda(lambda x, conv: conv(x.mT).mT, nn.Conv1d(8, 8, 5, padding=2)), ""),
        (lambda: Lambda(lambda x, norm: norm(x.flatten(0, 1)).view_as(x), nn.BatchNorm1d(8)), ""),
    ],
)
def test_named_mask_and_token_mixing(build_mix, skipped_sides):
    reference = TokenModel(build_mix())
    model = fx.skip_padding(copy.deepcopy(reference), "is_padding", padding_value=1)
    for side in ("right", "left"):
        inputs = torch.randn(5, 12, 6), make_batch("causal", side=side)["attention_mask"] == 0
        assert_loss_and_gradients_close(
            *(get_gradients(module, module(*inputs).square().sum()) for module in (model, reference))
        )
        is_skipped = measure_flop_ratio(model, reference, *inputs) < 0.7
        assert is_skipped == (side in skipped_sides)
        assert (f"depend on {side} padding" in str(fx.report(model))) != is_skipped


def test_missing_mask_and_invalid_options_raise():
    inputs = torch.randn(2, 5, 6), torch.zeros(2, 5, dtype=torch.bool)
    with pytest.raises(fx.NoMatchError, match=r"no tensor 'attention_mask'.*set mask_argument"):
        fx.skip_padding(TokenModel(nn.Identity()))(*inputs)
    model = fx.skip_padding(TokenModel(nn.Identity())).eval()
    model(*inputs)
    with pytest.raises(fx.NoMatchError, match="set mask_argument"):
        model.train()(*inputs)
    with pytest.raises(ValueError, match="mask_argument must be"):
        fx.skip_padding(model, mask_argument="")


def test_sequence_classifier_and_question_answering():
    import transformers

    config = transformers.LlamaConfig(vocab_size=VOCAB_SIZE, pad_token_id=0, num_labels=LABELS, **LAYERS)
    reference = transformers.LlamaForSequenceClassification(config)
    model = fx.skip_padding(copy.deepcopy(reference))
    for batch in (make_batch("classify", (6, 6)), make_batch("classify")):
        assert_exact("llama", model, reference, batch)
    assert measure_flop_ratio(model, reference, **batch) < 0.6
    # The softmax of this loss runs over all positions.
    config = transformers.BertConfig(vocab_size=VOCAB_SIZE, **LAYERS)
    model, labels = fx.skip_padding(transformers.BertForQuestionAnswering(config)), batch.pop("labels") % 2
    model(**batch, start_positions=labels, end_positions=labels).loss.backward()
    assert fx.report(model).counts["skip_padding"] == 0


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_replays_the_mask_of_each_call(reentrant):
    model, reference = (fx.skip_padding(ZOO["llama"].build_model(all_dropout=0.1)) for _ in range(2))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batches = [make_batch("causal", lengths) for lengths in ((9, 2, 4), (3, 9, 7), (9, 9, 9))]
    results = []
    for module in (model, reference):
        torch.manual_seed(0)
        results.append(get_gradients(module, sum(module(**batch).loss for batch in batches)))
    assert_loss_and_gradients_close(*results)


def test_checkpointing_the_whole_model():
    reference = TokenModel(nn.Identity())
    model = fx.skip_padding(copy.deepcopy(reference), "is_padding", padding_value=1)
    inputs = torch.randn(5, 12, 6), make_batch("causal")["attention_mask"] == 0
    model(*inputs)
    assert_loss_and_gradients_close(
        *(
            get_gradients(module, checkpoint(module, *inputs, use_reentrant=False).sum())
            for module in (model, reference)
        )
    )


def test_scales_and_observers_see_real_tokens_only():
    batch, results = make_batch("causal"), []
    for padding_scale in (1.0, 1000.0):
        model = fx.skip_padding(ZOO["llama"].build_model(tie_word_embeddings=False))
        fx.apply_aware_substitution(model, "int8", {"format": "int8", "observer": "minmax"})
        model.model.embed_tokens.weight.data[0] = torch.eye(32)[0] * padding_scale - 0.01
        for _ in range(2):
            result = compute_loss_and_gradients(ZOO["llama"], model, batch)
            fx.calibrations(model)[0].commit()
        results.append(result)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_skips_inside_stochastic_residuals_and_fused_linears():
    model, reference = build_pair("llama")
    for module in (model, reference):
        fx.fuse_parallel_linears(fx.apply_stochastic_residual(module, 0.4))
    for lengths in ((9,), (9, 3), LENGTHS):
        assert_exact("llama", model, reference, batch := make_batch("causal", lengths))
    actual, expected = (
        count_flops(compute_loss_and_gradients, ZOO["llama"], module, batch) for module in (model, reference)
    )
    assert actual.total < 0.65 * expected.total
    assert fx.report(model).counts["fuse_parallel_linears"] == fx.report(reference).counts["fuse_parallel_linears"]


def test_combines_with_the_fused_loss():
    model, reference = build_pair("llama")
    fx.fuse_linear_cross_entropy(model)
    for side in ("left", "right"):
        assert_exact("llama", model, reference, batch := make_batch("causal", side=side))
    assert all(fx.report(model).counts.values())
    actual, expected = (
        count_flops(compute_loss_and_gradients, ZOO["llama"], module, batch) for module in (model, reference)
    )
    assert actual.total < 0.6 * expected.total


@pytest.mark.parametrize("lora_first", [True, False])
def test_lora_layers_skip(lora_first):
    import peft

    def add_lora(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))

    batch, model, reference = make_batch("causal"), ZOO["llama"].build_model(), add_lora(ZOO["llama"].build_model())
    model = fx.skip_padding(add_lora(model)) if lora_first else add_lora(fx.capture(fx.skip_padding(model), batch))
    assert_exact("llama", model, reference, batch)
    assert measure_flop_ratio(model, reference, **batch) < 0.6


@pytest.mark.parametrize("scope", [pytest.param("model", marks=pytest.mark.slow), "blocks"])
def test_compiled_code_is_exact_and_reused(scope):
    torch._dynamo.reset()
    (model, reference), counter = build_pair("llama", use_cache=False), CompileCounterWithBackend("aot_eager")
    for module in [model] if scope == "model" else model.model.layers:
        module.compile(backend=counter, fullgraph=scope == "blocks")
    frame_counts = []
    for length in range(2, 8):
        assert_exact("llama", model, reference, batch := make_batch("causal", (12, length, 5)))
        frame_counts.append(counter.frame_count)
    assert 0 < frame_counts[0] == frame_counts[-1]
    inputs = [
        node.args[0].meta["example_value"]
        for gm in counter.graphs
        for node in find_ancestors([gm.graph.output_node()])  # the guards leave dead nodes
        if node.target is F.linear
    ]
    assert inputs and all(tensor.shape[0] == 1 for tensor in inputs)
    with pytest.raises(fx.TransformError, match="non-zero gradient"):
        model(**batch).logits.square().mean().backward()
    torch._dynamo.reset()


def test_skipped_fraction_is_logged():
    from composer.loggers import InMemoryLogger

    from tests.algorithms.cases import build_algorithms, run_trainer

    batches, logger = [make_batch("causal"), make_batch("causal", (4, 4))], InMemoryLogger()
    options = {"max_duration": "2ba", "device_train_microbatch_size": 2, "loggers": [logger]}
    run_trainer("llama", build_algorithms("SkipPadding"), train_dataloader=batches, **options)
    fractions = [value for _, value in logger.data["skip_padding/skipped_fraction"]]
    assert fractions == pytest.approx([1 - sum(LENGTHS) / 60, 0])


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "bart"])
def test_attention_in_groups_is_exact(name, side, monkeypatch):
    monkeypatch.setattr(attention, "MIN_SKIPPED_MULTIPLICATIONS", 1)
    model, reference = build_pair(name, attention="sdpa")
    assert_exact(name, model, reference, make_batch(ZOO[name].task, side=side))


@given(st.lists(st.lists(st.booleans(), min_size=9, max_size=9), min_size=1, max_size=6), st.sampled_from(range(5)))
def test_grouped_attention_equals_the_padded_one_at_computed_positions(rows, mask_index):
    keep = torch.tensor(rows)
    keep[~keep.any(1), 0] = True
    bias = torch.randn(1, 2, 9, 9, requires_grad=True)
    is_read = keep[:, None, None]
    masks = [is_read, torch.where(is_read, bias, -1e4), bias, is_read & (bias > 0), None]
    inputs, results = torch.randn(3, len(keep), 2, 9, 4, requires_grad=True), []
    for attend in (
        partial(attention.attend_in_groups, TokenSelection(keep, keep.device)),
        F.scaled_dot_product_attention,
    ):
        with patch.object(attention, "MIN_SKIPPED_MULTIPLICATIONS", 0):
            output = attend(*inputs, masks[mask_index], is_causal=mask_index == 4).transpose(1, 2)[keep]
        gradients = torch.autograd.grad(
            output.square().sum(), (inputs, bias), retain_graph=True, materialize_grads=True
        )
        results.append((output, gradients))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_attention_in_groups_skips_most_scores(monkeypatch):
    monkeypatch.setattr(attention, "MIN_SKIPPED_MULTIPLICATIONS", 1)
    model, batch = build_pair("bert", attention="sdpa")[0], make_batch("classify")
    model(**batch)
    with torch.profiler.profile(record_shapes=True) as profile:
        model(**batch)
    events = [event for event in profile.events() if event.name == "aten::scaled_dot_product_attention"]
    assert {tuple(event.input_shapes[0][::2]) for event in events} == {(1, 12), (2, 5), (1, 3), (1, 2)}


def test_capture_checks_a_few_samples():
    model, batch = ZOO["llama"].build_model(), make_batch("causal", (12, *[5] * 63))
    forward_flops = count_flops(model, **batch).total
    assert count_flops(fx.capture, fx.skip_padding(model), batch).total < 4 * forward_flops


class TripletModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = ZOO["bert"].build_model()

    def forward(self, input_ids, attention_mask):
        return self.encoder(input_ids, attention_mask).logits.view(2, 3, -1).prod(1).sum()


def test_a_model_that_needs_its_whole_batch_is_checked_on_it():
    plain, batch = TripletModel(), make_batch("classify", (12, 3, 5, 2, 4, 4))
    del batch["labels"]
    model = fx.skip_padding(copy.deepcopy(plain))
    torch.testing.assert_close(model(**batch), plain(**batch))
    assert count_flops(model, **batch).total < 0.7 * count_flops(plain, **batch).total
