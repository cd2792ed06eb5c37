import copy
import operator

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx import symbolic_trace
from torch.utils.checkpoint import checkpoint

from composer_fx import fx
from composer_fx.fx.runtime import get_pass_manager
from tests.toys import (
    WIDTH,
    FunctionModule,
    Gated,
    assert_outputs_and_grads_close,
    build_linear,
    build_mlp,
    build_stack,
    count_flops,
    pair_with_copy,
    run_forward_backward,
)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = build_mlp(), build_mlp()

    def forward(self, x):
        result, is_routed = torch.zeros_like(x), x[..., 0] > 0
        result[is_routed], result[~is_routed] = self.first(x[is_routed]), self.second(x[~is_routed])
        return result


def build_model(function):
    vector = nn.Parameter(torch.randn(WIDTH))
    members = {
        "f": build_mlp(),
        "g": build_mlp(),
        "proj": build_linear(),
        "norm": nn.LayerNorm(WIDTH),
        "vector": vector,
    }
    return FunctionModule(function, **members, narrow=build_linear(outputs=2), widen=build_linear(2), router=Experts())


def get_details(model):
    return " | ".join(site.detail for site in fx.report(model).sites)


def add_in_place(m, x):
    y = m.f(x)
    y += x
    return y


def add_to_input(m, x):
    x += m.f(x * 2)
    return x


RESIDUALS = {
    "x + f": (lambda m, x: x + m.f(x), 1),
    "f + x": (lambda m, x: m.f(x) + x, 1),
    "+=": (add_in_place, 1),
    "+= on the input": (add_to_input, 1),
    "torch.add": (lambda m, x: torch.add(x, m.f(x)), 1),
    "alpha": (lambda m, x: torch.add(x, m.f(x), alpha=0.3), 1),
    "keywords": (lambda m, x: torch.add(input=x, other=m.f(x)), 1),
    ".add": (lambda m, x: x.add(m.f(x)), 1),
    ".add_": (lambda m, x: m.f(x).add_(x).relu_(), 1),
    "projection": (lambda m, x: m.proj(x) + m.f(x), 1),
    "scaled": (lambda m, x: 0.9 * x + m.vector * m.f(x), 1),
    "post-norm": (lambda m, x: m.norm(x + m.f(x)), 1),
    "parallel, summed first": (lambda m, x: m.f(m.norm(x)) + m.g(x) + x, 1),
    "parallel, in turn": (lambda m, x: x + m.f(normed := m.norm(x)) + m.g(normed), 2),
    "nested": (lambda m, x: x + m.g((y := m.proj(x)) + m.f(y)), 2),
    "nested twice": (lambda m, x: x + m.g((y := m.proj(x)) + m.router(y + m.f(y))), 3),
    "around a norm with an add": (lambda m, x: x + m.g(m.vector * (y := m.f(x)).sigmoid() + y), 1),
    "around a sum of experts": (lambda m, x: x + (m.proj(x) + m.f[0](x)[..., :WIDTH] + m.g[0](x)[..., :WIDTH]), 1),
    "learned queries": (lambda m, x: (y := (q := m.vector.expand(x.size(0), 4, -1)) + m.f(q)) + m.g(y * x), 2),
    "around a router": (lambda m, x: x + m.router(x), 1),
    "sizes": (lambda m, x: x + m.f(x.reshape(x.size(0) * x.shape[1], -1)).view(x.shape), 1),
    "folded": (lambda m, x: ((y := x.flatten(0, 1)) + m.f(y)).view_as(x), 1),
    "folded, length first": (lambda m, x: (y := x.transpose(0, 1).flatten(0, 1)) + m.f(y), 1),
    "split outside": (lambda m, x: torch.cat([(ab := x.repeat(1, 1, 2).chunk(2, -1))[0] + m.f(ab[1]), ab[1]], -1), 1),
}
NOT_RESIDUALS = {
    "bias": lambda m, x: m.f(x) + m.vector,
    "expanded bias": lambda m, x: m.f(x) + m.proj(m.vector).expand_as(x),
    "constant": lambda m, x: m.f(x) + torch.ones_like(x) + 1,
    "positions": lambda m, x: x + m.f(torch.arange(x.shape[1])[:, None] * m.vector).expand(x.size(0), -1, -1),
    "two towers": lambda m, x: m.f(x) + m.g(x),
    "no weights": lambda m, x: x + x.sin(),
    "pooled": lambda m, x: x + m.f(x).mean(1, keepdim=True),
    "terms of a loss": lambda m, x: (m.f(y := m.proj(x)) - x).square().sum(-1) + y.square().sum(-1),
    "adapter": lambda m, x: m.proj(x) + m.widen(m.narrow(x)) * 2,
    "recurrence": lambda m, x: m.proj(x[:, 1]) + m.f(m.proj(x[:, 0])),
}


@pytest.mark.parametrize("name", RESIDUALS)
def test_finds_residuals_and_skipping_equals_masking(name):
    function, count = RESIDUALS[name]
    skipping, masking = pair_with_copy(build_model(function))
    reference = copy.deepcopy(skipping)
    fx.apply_stochastic_residual(skipping, 0.5)
    fx.apply_stochastic_residual(masking, 0.5, skip_compute=False)
    for seed, size in enumerate((4, 1, 3, 1, 6)):
        x = torch.randn(size, 4, WIDTH)
        assert_outputs_and_grads_close(skipping, masking, x, seed=seed)
    assert fx.report(skipping).counts["stochastic_residual"] == count
    assert count_flops(skipping, x.clone()).total < 0.75 * count_flops(reference, x.clone()).total
    assert_outputs_and_grads_close(skipping.eval(), reference, x)


@pytest.mark.parametrize("name", NOT_RESIDUALS)
def test_other_adds_are_not_residuals(name):
    model = fx.apply_stochastic_residual(build_model(NOT_RESIDUALS[name]), 0.5)
    for _ in range(2):
        with pytest.raises(fx.NoMatchError, match="found no residual"):
            model(torch.randn(4, 3, WIDTH))


def test_masks_and_positions_added_in_every_layer_are_not_residuals():
    def run_layers(m, x, positions, bias):
        for _ in range(2):
            scores = m.proj(x + positions) @ m.g(x + positions).mT + bias
            x = m.norm(x + scores.softmax(-1) @ m.f(x))
        return x

    model = fx.apply_stochastic_residual(build_model(run_layers), 0.5)
    model(torch.randn(4, 3, WIDTH), torch.randn(4, 3, WIDTH), torch.randn(4, 3, 3))
    assert fx.report(model).counts["stochastic_residual"] == 2


def test_a_time_embedding_added_in_each_block_is_not_a_skip():
    def run_blocks(m, x, time):
        for first, second, embed in ((m.f[0], m.f[2], m.g[0]), (m.a, m.b, m.c)):
            x = x + second((first(x) + embed(time)).tanh())
        return x

    model = FunctionModule(
        run_blocks, f=build_mlp(), g=build_mlp(), a=build_linear(), b=build_linear(), c=build_linear()
    )
    fx.apply_stochastic_residual(model, 0.5)(*torch.randn(2, 4, WIDTH))
    assert fx.report(model).counts["stochastic_residual"] == 2


def test_a_nested_branch_gets_its_own_rows_of_a_side_input():
    model = build_model(lambda m, x, context: x + m.g((y := m.proj(x)) + m.f(y * context)))
    x, context = torch.randn(2, 8, WIDTH)
    y = model.proj(x)
    outcomes = torch.stack([x, x + 2 * model.g(y), x + 2 * model.g(y + 2 * model.f(y * context))])
    matches = torch.isclose(fx.apply_stochastic_residual(model, 0.5)(x, context), outcomes, atol=1e-5).all(-1)
    assert matches.sum(1).tolist() == [4, 2, 2]


def test_two_towers_each_have_their_own_batch():
    model = fx.apply_stochastic_residual(build_model(lambda m, a, b: (a + m.f(a), b + m.g(b))), 0.5)
    for sizes in ((4, 4), (4, 10), (6, 2)):
        inputs = [torch.randn(size, WIDTH) for size in sizes]
        assert [int((output == x).all(1).sum()) * 2 for output, x in zip(model(*inputs), inputs, strict=True)] == list(
            sizes
        )


def test_a_recurrent_layer_determines_the_batch_axis():
    model = FunctionModule(lambda m, x: m.lstm(x + m.f(x))[0], f=build_mlp(), lstm=nn.LSTM(WIDTH, WIDTH))
    fx.apply_stochastic_residual(model, 0.5)(torch.randn(4, 4, WIDTH))
    assert "skips rows on axis 1" in get_details(model)


def get_dropped_mask(result, x, full, rate, axis=0):
    """Returns the mask of samples equal to `x`, and asserts that every other sample has the whole branch, scaled."""
    result, x, full = (tensor.movedim(axis, 0).flatten(1) for tensor in (result, x, full))
    dropped = (result == x).all(1)
    torch.testing.assert_close(result[~dropped], (x + (full - x) / (1 - rate))[~dropped], rtol=1e-4, atol=1e-5)
    return dropped


@given(st.integers(1, 9), st.floats(0.05, 0.95), st.integers(0, 99))
def test_keeps_the_expected_number_of_rows_rounded_either_way(size, rate, seed):
    torch.manual_seed(seed)
    model, reference = pair_with_copy(Gated())
    x = torch.randn(size, 3, WIDTH)
    dropped = get_dropped_mask(fx.apply_stochastic_residual(model, rate)(x), x, reference(x), rate)
    assert abs(int(dropped.sum()) - size * rate) < 1


@pytest.mark.parametrize(("size", "method"), [(1, "sample"), (3, "sample"), (3, "block")])
def test_each_row_is_dropped_with_the_stated_probability(size, method):
    model, x = fx.apply_stochastic_residual(Gated(), 0.3, method), torch.randn(size, WIDTH)
    with torch.no_grad():
        dropped = torch.stack([(model(x) == x).all(1) for _ in range(2000)])
    assert (dropped.float().mean(0) - 0.3).abs().max() < 0.04  # four standard errors
    assert (dropped.all(1) | ~dropped.any(1)).all() == (method == "block" or size == 1)


def test_a_skipped_branch_costs_nothing_and_gets_zero_gradients():
    model = FunctionModule(lambda m, x, memory: x + m.f(x * m.g(memory)), f=build_mlp(), g=build_mlp())
    fx.apply_stochastic_residual(model, 1 - 1e-12, "block")
    inputs = torch.randn(2, 3, WIDTH).unbind()
    assert count_flops(model, *inputs).total == 0
    _, *gradients, _, memory_gradient = run_forward_backward(model, *inputs)
    assert not any(gradient.any() for gradient in (*gradients, memory_gradient))


def test_linear_distribution_rises_with_depth():
    model = fx.apply_stochastic_residual(build_stack(4), 0.8, drop_distribution="linear")
    x, dropped = torch.randn(10, WIDTH), []
    model(x)
    for block in model:
        dropped.append(int((block(x) == x).all(1).sum()))
    assert dropped == [2, 4, 6, 8]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 2)

    def forward(self, x, padding=None):
        return x + self.attention(x, x, x, key_padding_mask=padding)[0]


def run_length_first(m, x):
    x = x.transpose(0, 1)
    for block in m.blocks:
        x = block(x)
    return x.transpose(0, 1)


@pytest.mark.parametrize("length", [4, 8, 5])
@pytest.mark.parametrize("skip", [True, False])
def test_drops_samples_not_tokens_in_length_first_layouts(length, skip):
    padding = torch.arange(length) >= torch.tensor([4, 2, 3, 4])[:, None]
    cases = [
        (Attention(), (torch.randn(length, 4, WIDTH), padding), 1),
        (FunctionModule(run_length_first, blocks=nn.ModuleList([Gated()])), (torch.randn(4, length, WIDTH),), 0),
    ]
    for model, inputs, axis in cases:
        full = model(*inputs)
        fx.apply_stochastic_residual(model, 0.5, skip_compute=skip)
        assert get_dropped_mask(model(*inputs), inputs[0], full, 0.5, axis).sum() == 2
        assert ("skips" in get_details(model)) == skip


@pytest.mark.parametrize("length", [4, 6])
def test_tokenwise_blocks_take_the_batch_axis_of_attention_blocks(length):
    model = nn.Sequential(Gated(), Gated(), Attention(), Attention())
    fx.apply_stochastic_residual(model, 0.5)(torch.randn(length, 4, WIDTH))
    assert get_details(model).count("skips rows on axis 1") == 4


@pytest.mark.parametrize("heads_first", [False, True])
def test_gathers_side_inputs_that_fold_the_batch_into_heads(heads_first):
    def run_attention(m, x, bias, table):
        heads = m.proj(x + table).unflatten(-1, (2, -1)).permute(*((2, 0, 1, 3) if heads_first else (0, 2, 1, 3)))
        mixed = torch.baddbmm(bias, flat := heads.flatten(0, 1), flat.mT).softmax(-1) @ flat
        return x + m.f(mixed.view(heads.shape).permute(*((1, 2, 0, 3) if heads_first else (0, 2, 1, 3))).flatten(2))

    skipping, masking = pair_with_copy(build_model(run_attention))
    fx.apply_stochastic_residual(skipping, 0.5)
    fx.apply_stochastic_residual(masking, 0.5, skip_compute=False)
    skipping(torch.randn(4, 4, WIDTH), torch.zeros(8, 4, 4), torch.randn(4, WIDTH))  # zeros reveal no layout
    assert_outputs_and_grads_close(
        skipping, masking, torch.randn(4, 4, WIDTH), torch.randn(8, 4, 4), torch.randn(4, WIDTH)
    )
    assert "skips" in get_details(skipping)


class Untraceable(nn.Module):
    def forward(self, x):
        return x - x.mean(0) if x.abs().sum() > 0 else x


MIXING = {
    "mean": lambda m, x: x + m.f(x - 1e-3 * x.mean(0)),
    "maximum": lambda m, x: x + m.f(x / x.abs().max()),
    "roll": lambda m, x: x + m.f(x.roll(1, 0)),
    "batch size": lambda m, x: x + m.f(x) / x.shape[0],
    "fixed batch size": lambda m, x: x + m.f(x.view(4, -1, WIDTH)),
    "fixed batch size, any length": lambda m, x: x + m.f(x.reshape(4 * x.shape[1], -1)).view(x.shape),
    "hidden": lambda m, x: x + m.f(m.hidden(x)),
    "behind zeros": lambda m, x: x + m.f((y := m.zeros(x)) + y.flip(0)),
}


@pytest.mark.parametrize("name", MIXING)
def test_masks_a_branch_that_mixes_samples(name):
    model = FunctionModule(MIXING[name], f=build_mlp(), hidden=Untraceable(), zeros=build_linear(bias=False))
    nn.init.zeros_(model.zeros.weight)
    x = torch.randn(4, 5, WIDTH)
    full = model(x)
    assert get_dropped_mask(fx.apply_stochastic_residual(model, 0.5)(x), x, full, 0.5).sum() == 2
    assert "masks rows on axis 0" in get_details(model)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("padded", [True, False])
def test_masks_attention_that_unpads_by_batch_wide_indices(device, padded):
    def run_unpadded(m, x, indices):  # as flash attention does in LLM Foundry's MPT
        tokens = m.f(x.flatten(0, 1).index_select(0, indices))
        return x + torch.zeros_like(x).flatten(0, 1).index_copy(0, indices, tokens).view_as(x)

    model, x = FunctionModule(run_unpadded, f=build_mlp()).to(device), torch.randn(6, 5, WIDTH, device=device)
    indices = torch.arange(0, 30, 2 if padded else 1, device=device)
    full = model(x, indices)
    assert get_dropped_mask(fx.apply_stochastic_residual(model, 0.5)(x, indices), x, full, 0.5).sum() == 3
    assert "masks rows on axis 0" in get_details(model)


def test_batch_norm_sees_the_kept_rows_or_all_when_too_few_are_kept():
    model = FunctionModule(
        lambda m, x: x + m.norm(m.conv(x)), conv=nn.Conv1d(3, 3, 3, padding=1), norm=nn.BatchNorm1d(3, momentum=1.0)
    )
    fx.apply_stochastic_residual(model, 0.5)
    for size in (8, 2):
        x = torch.randn(size, 3, 6)
        kept = (model(x) != x).flatten(1).any(1)
        assert kept.sum() == size // 2
        torch.testing.assert_close(model.norm.running_mean, model.conv(x[kept] if size == 8 else x).mean((0, 2)))
    assert model.norm.num_batches_tracked == 2


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.f = build_mlp()

    def forward(self, x):
        self.load = self.f(x)
        return self.load


def test_hooks_and_stored_values_see_every_row():
    model = FunctionModule(
        lambda m, x: (y := x + m.g(m.router(x))) + m.f(y), router=Router(), f=build_mlp(), g=build_mlp()
    )
    x, batch_sizes = torch.randn(6, WIDTH), []
    fx.apply_stochastic_residual(model, 0.5)(x)
    handle = model.f[0].register_forward_hook(lambda module, args, result: batch_sizes.append(len(result)))
    flops_with_hook = count_flops(model, x).total
    handle.remove()
    assert (batch_sizes, len(model.router.load)) == ([6], 6)
    assert count_flops(model, x).total < flops_with_hook


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_drops_the_same_rows_even_after_another_forward(reentrant):
    def run_twice(m, x, recompute):
        call = (
            (lambda block, x: checkpoint(block, x, use_reentrant=reentrant)) if recompute else lambda block, x: block(x)
        )
        return call(m.blocks[1], call(m.blocks[0], x)) * call(m.blocks[0], x.flip(0))

    model = fx.apply_stochastic_residual(FunctionModule(run_twice, blocks=nn.ModuleList(build_stack())), 0.5)
    for seed in range(4):
        x = torch.randn(seed + 1, 3, WIDTH)
        torch.testing.assert_close(
            run_forward_backward(model, x, True, seed=seed), run_forward_backward(model, x, False, seed=seed)
        )


def test_saves_activation_memory():
    def count_saved_bytes(model):
        storages = {}
        model(x)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: storages.setdefault(t.untyped_storage().data_ptr(), t), id
        ):
            model(x)
        return sum(tensor.untyped_storage().nbytes() for tensor in storages.values())

    x = torch.randn(16, 200, WIDTH, requires_grad=True)
    assert count_saved_bytes(fx.apply_stochastic_residual(build_stack(), 0.5)) < 0.51 * count_saved_bytes(build_stack())


def test_keeps_channels_last():
    model = FunctionModule(lambda m, x: x + m.conv(x), conv=nn.Conv2d(4, 4, 3, padding=1))
    x = torch.randn(4, 4, 5, 5).to(memory_format=torch.channels_last)
    assert fx.apply_stochastic_residual(model, 0.5)(x).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include": "1"}, {"1:residual"}),
        ({"exclude": ["?", "10"]}, {"11:residual"}),
        ({"include": "1*.down"}, set()),
        ({"include": ["1*"], "exclude": "10"}, {"1:residual", "11:residual"}),
    ],
)
def test_include_and_exclude_match_whole_segments(options, expected):
    model = fx.apply_stochastic_residual(build_stack(12), allow_no_match=True, **options)
    model(torch.randn(2, WIDTH))
    assert {site.name for site in fx.report(model).sites if site.changed} == expected


def test_a_graph_module_is_rewritten_at_once_and_skips_when_it_runs():
    model = build_stack()
    gm = symbolic_trace(copy.deepcopy(model))
    assert fx.apply_stochastic_residual(gm, 0.5) is gm
    assert fx.report(gm).counts["stochastic_residual"] == 2
    x = torch.randn(6, WIDTH)
    full = count_flops(model, x).total
    assert count_flops(gm, x).total == full / 2
    for module in (gm, copy.deepcopy(gm)):
        assert_outputs_and_grads_close(module, fx.apply_stochastic_residual(model, 0.5), x)
    assert_outputs_and_grads_close(fx.restore(gm), fx.restore(model), x)


def test_a_replaced_add_is_still_dropped():
    model, reference = pair_with_copy(Gated())
    fx.apply_stochastic_residual(fx.replace_op(model, operator.add, torch.sub), 0.5)
    x = torch.randn(4, WIDTH)
    assert get_dropped_mask(model(x), x, 2 * x - reference(x), 0.5).sum() == 2


def test_dropout_in_a_branch_does_not_stop_skipping():
    model = FunctionModule(lambda m, x: x + F.dropout(m.f(x + torch.randn_like(x)), 0.3, m.training), f=build_mlp())
    fx.apply_stochastic_residual(model, 0.5)(torch.randn(4, WIDTH))
    assert "skips" in get_details(model)


@pytest.mark.parametrize(
    "options",
    [
        {"drop_rate": 1},
        {"drop_rate": -0.1},
        {"drop_rate": float("nan")},
        {"drop_rate": "0.1"},
        {"stochastic_method": "rows"},
        {"include": 3},
    ],
)
def test_bad_settings_raise_an_error_that_names_the_option(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} "):
        fx.apply_stochastic_residual(Gated(), **options)


def test_pointwise_convolutions_on_few_rows_match_the_masked_ones():
    convolutions = nn.Sequential(nn.Conv2d(8, 32, 1), nn.Tanh(), nn.Conv2d(32, 8, 1, bias=False))
    models = pair_with_copy(FunctionModule(lambda m, x: x + m.branch(x), branch=convolutions))
    x = torch.randn(16, 8, 16, 16).contiguous(memory_format=torch.channels_last)
    results = []
    for model, skip_compute in zip(models, (True, False), strict=True):
        fx.apply_stochastic_residual(model, 0.25, skip_compute=skip_compute)
        fx.capture(model, x)
        torch.manual_seed(0)
        with torch.profiler.profile() as profile:
            output = model(x)
        assert not (torch.backends.mkldnn.is_available() and "slow_conv" in str(profile.key_averages()))
        results.append([output, *torch.autograd.grad(output.square().mean(), list(model.parameters()))])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("warmup_factor", "capacity"), [(0, 20), (0.3, 16), (0.6, 12), (0.9, 8), (1, 4)])
def test_compiled_row_count_follows_a_warmup_in_stages(warmup_factor, capacity):
    model = fx.apply_stochastic_residual(build_stack(1), 0.8)
    inputs = torch.randn(20, WIDTH)
    (graph_pass,) = get_pass_manager(fx.capture(model, (inputs,))).passes
    graph_pass.set_schedule(warmup_factor)
    torch.compiler.reset()
    torch.compile(model, backend=(counter := CompileCounterWithBackend("eager")), fullgraph=True)(inputs)
    linears = [node for node in counter.graphs[0].graph.nodes if node.target is torch.nn.functional.linear]
    assert {node.meta["example_value"].shape[0] for node in linears} == {capacity}
