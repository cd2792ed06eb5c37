"""Which adds are dropped, at which rate, and for which samples."""

import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from composer_fx import fx
from tests.toys import (
    WIDTH,
    FunctionModule,
    Gated,
    assert_outputs_and_grads_close,
    build_linear,
    build_mlp,
    build_stack,
    pair_with_copy,
)


def get_changed_sites(model):
    return {site.name: site.detail for site in fx.report(model).sites if site.changed}


def get_rates(model):
    return {name: float(re.match(r"p=([\d.]+)", detail)[1]) for name, detail in get_changed_sites(model).items()}


class Residual(nn.Module):
    def __init__(self, branch):
        super().__init__()
        self.branch = branch

    def forward(self, x):
        return x + self.branch(x)


def build_mixer():
    return FunctionModule(lambda m, x: m.out(x + m.inner(x)), inner=build_mlp(), out=build_linear())


class Encoder(nn.Module):
    """Has one add before its blocks, one around them, and one inside the branch of each."""

    def __init__(self):
        super().__init__()
        self.position, self.layers = build_mlp(), nn.Sequential(*(Residual(build_mixer()) for _ in range(2)))

    def forward(self, x):
        x = x + self.position(x)
        return x + self.layers(x)


MAIN_STREAM = {"encoder.layers.0:residual", "encoder.layers.1:residual"}


@pytest.mark.parametrize(
    ("include", "expected"),
    [
        (None, MAIN_STREAM),
        ("encoder", MAIN_STREAM),
        ("layers.*", MAIN_STREAM),
        ("*.branch", MAIN_STREAM),
        ("position", {"encoder:residual"}),
        (["layers", "0.branch.inner"], {*MAIN_STREAM, "encoder.layers.0.branch:residual"}),
    ],
)
@pytest.mark.parametrize("has_hook", [False, True])
def test_only_main_stream_adds_are_dropped_unless_include_names_others(include, expected, has_hook):
    model = FunctionModule(lambda m, x: m.encoder(x), encoder=Encoder())
    if has_hook:  # the branch then has a graph of its own
        model.encoder.layers[0].branch.register_forward_hook(lambda *_: None)
    fx.apply_stochastic_residual(model, include=include)(torch.randn(4, WIDTH))
    assert get_changed_sites(model).keys() == expected
    if include is None:
        assert sum("name it in include" in site.detail for site in fx.report(model).sites) == 4


def run_loop(m, x):
    x = x + m.position(x)
    for branch in m.branches:
        x = x + branch(x)
    return m.mid_block(m.layers(x))


def test_loop_bodies_hybrid_layers_and_blocks_outside_a_list_are_dropped():
    layers, branches = (
        nn.Sequential(Gated(), Residual(build_linear()), Gated()),
        nn.ModuleList([build_mlp(), build_mlp()]),
    )
    model = FunctionModule(run_loop, position=build_mlp(), branches=branches, layers=layers, mid_block=Gated())
    fx.apply_stochastic_residual(model, 0.6, drop_distribution="linear")(torch.randn(4, WIDTH))
    names = ["residual2", "residual3", *(f"layers.{index}:residual" for index in range(3)), "mid_block:residual"]
    assert get_rates(model) == dict(zip(names, [0.1, 0.2, 0.3, 0.4, 0.5, 0.6], strict=True))


def test_a_residual_counts_if_no_repeated_block_has_one():
    heads = nn.ModuleList([FunctionModule(lambda m, x: m.f(x), f=build_mlp()) for _ in range(2)])
    model = FunctionModule(lambda m, x: m.heads[0](x + m.f(x)), f=build_mlp(), heads=heads)
    fx.apply_stochastic_residual(model)(torch.randn(4, WIDTH))
    assert "residual" in get_changed_sites(model)


FALSE_RESIDUALS = {
    "top-down path": lambda m, x: m.lateral(x) + F.interpolate(m.top(m.down(x).relu()), scale_factor=2),
    "position encoding": lambda m, x: x + m.depthwise(x),
}


@pytest.mark.parametrize("name", FALSE_RESIDUALS)
def test_false_residuals_are_skipped_in_a_model_without_blocks(name):
    convolutions = {"lateral": nn.Conv2d(4, 4, 1), "top": nn.Conv2d(4, 4, 1), "down": nn.Conv2d(4, 4, 2, 2)}
    model = FunctionModule(FALSE_RESIDUALS[name], **convolutions, depthwise=nn.Conv2d(4, 4, 3, padding=1, groups=4))
    with pytest.raises(fx.NoMatchError, match=name):
        fx.apply_stochastic_residual(model)(torch.randn(2, 4, 4, 4))


def test_a_linear_attention_step_is_skipped_in_a_model_without_blocks():
    def run_linear_attention(m, x):
        query = m.query(x)
        return m.out(query + (query @ query.mT).tril() @ m.value(x))

    model = Residual(FunctionModule(run_linear_attention, query=build_linear(), value=build_mlp(), out=build_linear()))
    fx.apply_stochastic_residual(model)(torch.randn(4, 3, WIDTH))
    assert [(site.name, site.changed) for site in fx.report(model).sites] == [
        ("branch:residual", False),
        ("residual", True),
    ]


@given(st.lists(st.sets(st.integers(0, 3)), max_size=3))
def test_linear_rates_follow_depth_whichever_layers_run_first(calls):
    def run_layers(m, x, indices):
        for index in sorted(indices.tolist()):
            x = m.layers[index](x)
        return m.decoder(x)

    model = FunctionModule(run_layers, layers=nn.ModuleList(build_stack(4)), decoder=build_stack(2))
    fx.apply_stochastic_residual(model, 0.6, drop_distribution="linear")
    for indices in (*calls, range(4)):
        model(torch.randn(2, WIDTH), torch.tensor(list(indices)))
    names = [*(f"layers.{index}:residual" for index in range(4)), "decoder.0:residual", "decoder.1:residual"]
    assert get_rates(model) == dict(zip(names, [0.1, 0.2, 0.3, 0.4, 0.5, 0.6], strict=True))


def build_timm_drop_path():
    return pytest.importorskip("timm.layers").DropPath(0.25)


def build_torchvision_drop_path():
    return pytest.importorskip("torchvision.ops").StochasticDepth(0.25, "row")


def build_drop_path(make_mask):
    return FunctionModule(lambda m, x: x * make_mask(x.new_ones(x.shape[0], 1, 1)))


DROP_PATHS = {
    "timm": build_timm_drop_path,
    "torchvision": build_torchvision_drop_path,
    "floor": lambda: build_drop_path(lambda ones: (0.75 + torch.rand(ones.shape)).floor_()),
    "threshold": lambda: build_drop_path(lambda ones: torch.rand_like(ones) > 0.25),
    "bernoulli": lambda: build_drop_path(lambda ones: torch.bernoulli(ones * 0.75)),
    "dropout": lambda: build_drop_path(lambda ones: F.dropout(ones, 0.25)),
}


@pytest.mark.parametrize("name", DROP_PATHS)
def test_reported_rate_includes_the_drop_path_of_the_model(name):
    model = Residual(nn.Sequential(build_mlp(), nn.Dropout(0.01), DROP_PATHS[name]()))
    x = torch.randn(4000, 2, WIDTH)
    observed_rate = (fx.apply_stochastic_residual(model, 0.2)(x) == x).flatten(1).all(1).float().mean()
    assert get_rates(model) == {"residual": 0.4}
    assert observed_rate == pytest.approx(0.4, abs=0.03)


EMBEDDINGS = {
    "module": lambda m, ids: m.table(ids),
    "function": lambda m, ids: F.embedding(ids, m.table.weight, sparse=True),
    "bag": lambda m, ids: F.embedding_bag(ids[:, None], m.table.weight, sparse=True),
}


@pytest.mark.parametrize("name", EMBEDDINGS)
def test_a_skipped_sparse_embedding_gets_a_sparse_zero_gradient(name):
    table = nn.Embedding(5, WIDTH, sparse=True)
    model = FunctionModule(lambda m, x, ids: x + m.f(x * EMBEDDINGS[name](m, ids)), f=build_mlp(), table=table)
    fx.apply_stochastic_residual(model, 1 - 1e-12)(torch.randn(3, WIDTH), torch.arange(3)).sum().backward()
    assert table.weight.grad.is_sparse and not table.weight.grad.to_dense().any()
    torch.optim.SparseAdam([table.weight]).step()


class RandomBranches(nn.Module):
    """Each branch writes a positive number to its own feature, so the output shows which samples it kept."""

    def __init__(self, index):
        super().__init__()
        self.f, self.g = build_mlp(), build_mlp()
        self.register_buffer("features", torch.eye(WIDTH)[2 * index : 2 * index + 2])

    def forward(self, x):
        first, second = (F.dropout(branch(x), 0.5).sigmoid() for branch in (self.f, self.g))
        return x + first * self.features[0] + second * self.features[1]


@pytest.mark.parametrize("method", ["sample", "block"])
@pytest.mark.parametrize("is_inlined", [False, True])
def test_skipping_and_masking_keep_the_same_samples_when_branches_draw_random_numbers(method, is_inlined):
    blocks = [RandomBranches(index) for index in range(4)]
    if is_inlined:
        model = FunctionModule(lambda m, x: m.d(m.c(m.b(m.a(x)))), **dict(zip("abcd", blocks, strict=True)))
    else:
        model = nn.Sequential(*blocks)
    models = [
        fx.apply_stochastic_residual(module, 0.4, method, skip_compute=skip)
        for module, skip in zip(pair_with_copy(model), (True, False), strict=True)
    ]
    for seed in range(4):
        outputs = []
        for module in models:
            torch.manual_seed(seed)
            outputs.append([module(torch.zeros(7, WIDTH)) > 0 for _ in range(2)])
            assert torch.initial_seed() == seed
        torch.testing.assert_close(*outputs)
    assert len(get_changed_sites(model)) == 8


@pytest.mark.parametrize("method", ["sample", "block"])
def test_skipping_equals_masking_with_blocks_inside_a_branch(method):
    skipping, masking = pair_with_copy(nn.Sequential(Residual(build_stack()), Residual(build_stack())))
    fx.apply_stochastic_residual(skipping, 0.4, method)
    fx.apply_stochastic_residual(masking, 0.4, method, skip_compute=False)
    for seed in range(4):
        assert_outputs_and_grads_close(skipping, masking, torch.randn(7, WIDTH), seed=seed)
    assert len(get_changed_sites(skipping)) == 6


@pytest.mark.parametrize("rates", [(0.25, 0.5), (0.5, 0.25)])
@pytest.mark.parametrize("outer_include", [None, "a"])  # the order of the passes follows their settings
def test_two_passes_drop_nested_residuals_of_one_graph(rates, outer_include):
    model, x = FunctionModule(lambda m, x: m.a(x), a=Residual(build_mixer())), torch.randn(16, WIDTH)
    inner_scale, outer_scale = (1 / (1 - rate) for rate in rates)
    branch_outputs = [model.a.branch.out(x + scale * model.a.branch.inner(x)) for scale in (0, inner_scale)]
    outcomes = torch.stack([x, *(x + outer_scale * output for output in branch_outputs)])
    fx.apply_stochastic_residual(model, rates[0], include="branch.inner")
    fx.apply_stochastic_residual(model, rates[1], include=outer_include, exclude="branch.inner")
    counts = torch.isclose(model(x), outcomes, atol=1e-5).all(-1).sum(1)
    assert (counts[0], counts.sum()) == (16 * rates[1], 16) and counts.all()


def test_a_block_that_folds_the_batch_between_experts_and_tokens_drops_samples():
    def run_experts(m, x):
        return x + m.f(x.flatten(0, 1).repeat(2, 1)).view(2, *x.shape).sum(0)

    model = fx.apply_stochastic_residual(FunctionModule(run_experts, f=build_mlp()), 0.5)
    x = torch.randn(4, 6, WIDTH)
    assert (model(x) == x).flatten(1).all(1).sum() == 2


def test_cross_attention_in_a_length_first_layout_drops_samples():
    def run_cross_attention(m, x, memory):
        scores = m.proj(x).transpose(0, 1) @ memory.permute(1, 2, 0)
        return x + m.f(scores.softmax(-1) @ memory.transpose(0, 1)).transpose(0, 1)

    model = fx.apply_stochastic_residual(FunctionModule(run_cross_attention, proj=build_linear(), f=build_mlp()), 0.5)
    x = torch.randn(6, 4, WIDTH)
    assert (model(x, torch.randn(5, 4, WIDTH)) == x).transpose(0, 1).flatten(1).all(1).sum() == 2


@pytest.mark.parametrize("use_cache", [False, True])
def test_llama4_drops_samples_not_tokens(use_cache):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "intermediate_size_mlp": 16, "head_dim": 8, "vocab_size": 32}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    model = transformers.Llama4ForCausalLM(transformers.Llama4TextConfig(**sizes, **counts)).train()
    mask = (torch.arange(6) < torch.tensor([6, 4, 6, 3])[:, None]).long()
    fx.apply_stochastic_residual(model, 0.5)(torch.randint(3, 32, (4, 6)), attention_mask=mask, use_cache=use_cache)
    assert ["rows on axis 0" in detail for detail in get_changed_sites(model).values()] == [True, True]
