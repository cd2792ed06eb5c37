"""Every weight is quantized or named in the report, and routers stay in float."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from composer_fx import fx
from composer_fx.fx.passes.quantization import FakeQuantizePass
from composer_fx.fx.runtime.api import register_pass

FORMAT = {"format": "mxint4", "block_size": 4}


def get_sites(model, changed):
    return {site.name: site.detail for site in fx.report(model).sites if site.changed == changed}


class WeightReader(nn.Module):
    """Calls `function` on its input and on the weight of a child."""

    def __init__(self, function, is_traceable=False):
        super().__init__()
        self.function, self.is_traceable, self.child = function, is_traceable, nn.Linear(8, 8)

    def forward(self, x):
        if not self.is_traceable and x.abs().sum() < 0:
            return x
        return self.function(x, self.child.weight)


@pytest.mark.parametrize(
    ("function", "dim"),
    [
        (F.linear, -1),
        (lambda x, weight: F.linear(weight=weight, input=x), -1),
        (lambda x, weight: x @ weight.T, -1),
        (lambda x, weight: x @ weight.view(2, 4, 8)[1].t(), -1),
        (lambda x, weight: x[:, :4] @ weight.chunk(2)[1], 0),
        (lambda x, weight: weight @ x[0], -1),
        (lambda x, weight: torch.addmm(x, x, weight), 0),
        (lambda x, weight: torch.baddbmm(x[None], x[None], weight[None]), 0),
        (lambda x, weight: torch.einsum("bi,oi->bo", x, weight), -1),
        (lambda x, weight: x.double() @ weight.double()[2:5].mT, -1),
    ],
)
def test_untraced_module_quantizes_descendant_weight(function, dim):
    model, x = fx.apply_aware_substitution(WeightReader(function), FORMAT), torch.randn(3, 8)
    weight = model.child.weight
    outputs = model(x), function(x, fx.quantize(weight, FORMAT, dim))
    torch.testing.assert_close(*[(output, torch.autograd.grad(output.square().sum(), weight)) for output in outputs])
    assert list(get_sites(model, changed=True)) == ["child:weight"]
    assert not get_sites(model, changed=False)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 6), st.integers(2, 8), st.integers(0, 6), st.integers(2, 8), st.booleans())
def test_each_slice_is_scaled_per_output_channel(row, row_count, column, column_count, is_transposed):
    def select_slice(weight):
        weight = weight[row : row + row_count, column : column + column_count]
        return weight.T if is_transposed else weight

    def multiply_slice(x, weight):
        return F.linear(x[:, : select_slice(weight).shape[1]], select_slice(weight))

    model, x = fx.apply_aware_substitution(WeightReader(multiply_slice), "int8"), torch.randn(3, 8)
    expected_weight = fx.quantize(select_slice(model.child.weight), "int8")
    torch.testing.assert_close(model(x), F.linear(x[:, : expected_weight.shape[1]], expected_weight))


def test_child_that_is_called_and_read_is_quantized_once():
    model = WeightReader(lambda x, weight: model.child(x) + F.linear(x, weight))
    x, fmt = torch.randn(3, 8), {"format": "int4", "symmetric": False}
    fx.apply_aware_substitution(model, FORMAT, fmt)
    product = F.linear(fx.quantize(x, fmt, role="activation"), fx.quantize(model.child.weight, FORMAT))
    torch.testing.assert_close(model(x), 2 * product + model.child.bias)


def test_weight_passed_to_a_child_is_quantized():
    class Product(nn.Module):
        def forward(self, x, weight):
            return x @ weight

    model, x = WeightReader(Product()), torch.randn(3, 8)
    expected = x @ fx.quantize(model.child.weight, FORMAT, 0)
    torch.testing.assert_close(fx.apply_aware_substitution(model, FORMAT)(x), expected)
    assert not get_sites(model, changed=False)


@pytest.mark.parametrize("is_traceable", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, weight: torch.tensordot(x, weight, 1),
        lambda x, weight: torch.einsum("bi,io,bo->b", x, weight, x),
        lambda x, weight: torch.mv(weight.exp(), x[0]),
        lambda x, weight: (x[:, None] * weight).sum(-1),
        lambda x, weight: F.bilinear(x, x, weight[None]),
        lambda x, weight: F.embedding_bag(x.argsort(), weight),
        lambda x, weight: torch.rnn_tanh_cell(x, x, weight, weight),
    ],
)
def test_weight_of_unsupported_op_is_reported(function, is_traceable):
    model = nn.Sequential(nn.Linear(8, 8), WeightReader(function, is_traceable))
    fx.apply_aware_substitution(model, "int8")(torch.randn(3, 8))
    assert list(get_sites(model, changed=False)) == ["1.child.weight"]


@pytest.mark.parametrize("layer", [nn.LSTM(8, 4), nn.GRUCell(8, 4)])
def test_unsupported_module_has_one_site(layer):
    model = fx.apply_aware_substitution(nn.Sequential(nn.Linear(8, 8), layer), "int8")
    assert list(get_sites(fx.capture(model, torch.randn(3, 8)), changed=False)) == ["1:module"]


def test_shared_and_parametrized_weights_are_not_reported_as_float():
    shared, normalized = nn.Linear(8, 8), nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    model = fx.apply_aware_substitution(nn.Sequential(shared, normalized, nn.Sequential(shared)), "int8")
    assert not get_sites(fx.capture(model, torch.randn(3, 8)), changed=False)


class Mixture(nn.Module):
    def __init__(self, select, expert_count=3):
        super().__init__()
        self.select, self.scorer = select, nn.Linear(8, 3)
        self.branches = nn.ModuleList(nn.Linear(8, 8) for _ in range(expert_count))

    def forward(self, x):
        scores = self.select(self.scorer(x))
        return sum(scores[:, index, None] * branch(x) for index, branch in enumerate(self.branches))


@pytest.mark.parametrize(
    "select",
    [
        lambda logits: logits.softmax(-1),
        lambda logits: F.one_hot(logits.argmax(-1), 3),
        lambda logits: logits * (logits.sigmoid() >= logits.sigmoid().topk(2).values[:, -1:]),
    ],
)
def test_router_stays_in_float_unless_selected(select):
    model, x = Mixture(select), torch.randn(5, 8)
    reference = copy.deepcopy(model)
    for branch in reference.branches:
        branch.weight.data = fx.quantize(branch.weight.data, "int4")
    torch.testing.assert_close(fx.apply_aware_substitution(model, "int4")(x), reference(x))
    assert "router" in get_sites(model, changed=False)["scorer:linear"]
    for options in ({"include": "scorer"}, {"rules": [{"modules": "scorer", "weight": "int8"}]}):
        fx.apply_aware_substitution(fx.restore(model), "int4", **options)(x)
        assert "scorer:linear" in get_sites(model, changed=True)


def test_softmax_without_matching_experts_is_no_router():
    model = fx.apply_aware_substitution(Mixture(lambda logits: logits.softmax(-1), expert_count=2), "int4")
    assert not get_sites(fx.capture(model, torch.randn(5, 8)), changed=False)


def test_state_of_site_version_1_keeps_its_sites():
    model = nn.Sequential(Mixture(lambda logits: logits.softmax(-1)), WeightReader(F.linear))
    graph_pass = register_pass(model, FakeQuantizePass(weights="int4"))
    graph_pass.load_numerics_state({"calibration": {"version": 1, "frozen": False, "sites": {}}})
    model(torch.randn(5, 8))
    assert list(get_sites(model, changed=False)) == ["1.child:weight"]
    assert graph_pass.get_numerics_state()["site_version"] == 1


def test_quantized_weights_reproduce_the_model():
    model = nn.Sequential(Mixture(lambda logits: logits.softmax(-1)), WeightReader(torch.matmul))
    reference, x = copy.deepcopy(model), torch.randn(5, 8)
    graph_pass = register_pass(
        model, FakeQuantizePass(weights=FORMAT, rules=[{"modules": "branches.1", "input": "fp32"}])
    )
    actual = model(x)
    weights = graph_pass.get_quantized_weights(model)
    for weight in weights:
        values = fx.quantize(weight.parameter.data, weight.format, weight.axes.dims)
        reference.get_parameter(weight.parameter_name).data = values
    torch.testing.assert_close(actual, reference(x))
    assert [weight.site for weight in weights if weight.input_quantizer] == ["0.branches.1:linear"]


def test_router_is_found_on_the_meta_device():
    model = fx.apply_aware_substitution(Mixture(lambda logits: logits.softmax(-1)).to("meta"), "int4")
    assert list(get_sites(fx.capture(model, torch.randn(5, 8)), changed=False)) == ["scorer:linear"]


def test_transformer_fast_path_is_not_reported_as_float():
    model = fx.apply_aware_substitution(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), "int4").eval()
    with torch.no_grad():
        model(torch.randn(2, 3, 8))
    assert not get_sites(model, changed=False)


class RoutedExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)) for _ in range(3))
        self.unused = nn.Linear(8, 8)

    def forward(self, x, expert_ids):
        return sum(self.experts[index](x) for index in expert_ids.tolist())


def test_unreached_experts_are_reported_as_they_will_run():
    model, x = RoutedExperts(), torch.randn(2, 8)
    graph_pass = FakeQuantizePass(weights=FORMAT, activations="int8", exclude="experts.2.2")
    fx.apply_pass(model, graph_pass)
    results = []
    for expert_ids in ([0], [0, 1, 2]):
        model(x, torch.tensor(expert_ids))
        sites = sorted((site.name, site.changed, site.detail) for site in fx.report(model).sites)
        results.append(
            (sites, {weight.parameter_name: weight.axes for weight in graph_pass.get_quantized_weights(model)})
        )
    assert results[0] == results[1] and len(results[0][0]) == 6 and len(results[0][1]) == 5
