import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_model, save_model
from torch import nn
from torch.fx import symbolic_trace

from composer_fx import fx
from composer_fx.fx.passes.fusion import linear as fused_linear
from tests.toys import (
    WIDTH,
    FunctionModule,
    Gated,
    assert_outputs_and_grads_close,
    build_linear,
    count_flops,
    pair_with_copy,
    run_forward_backward,
)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = build_linear(), build_linear()

    def forward(self, x):
        return self.first(x) + self.second(x).sin()


@given(st.lists(st.tuples(st.integers(1, 5), st.booleans(), st.booleans()), min_size=2, max_size=5), st.booleans())
def test_any_set_of_linears_gives_the_same_result_in_one_matmul_for_each_kind(layers, as_graph_module):
    linears = nn.ModuleList(
        build_linear(outputs=width, bias=bias).requires_grad_(trained) for width, bias, trained in layers
    )
    model, reference = pair_with_copy(
        FunctionModule(lambda m, x: torch.cat([layer(x) for layer in m.linears], -1), linears=linears)
    )
    if as_graph_module:
        model = torch.fx.GraphModule(model, fx.DmxHFTracer().trace(model, dummy_inputs={"x": torch.randn(2, 3, WIDTH)}))
    fx.fuse_parallel_linears(model, keep_weights=True, allow_no_match=True)
    x = torch.randn(2, 3, WIDTH)
    assert_outputs_and_grads_close(model, reference, x)
    assert count_flops(model, x).matmuls == len({bias for _, bias, _ in layers})


@pytest.mark.parametrize("formats", [(), ("mxfp8_e4m3", "mxfp8_e4m3")])
def test_a_large_result_on_a_cpu_comes_from_separate_matmuls(formats):
    model, reference = pair_with_copy(Pair())
    if formats:
        model, reference = (fx.apply_aware_substitution(module, *formats) for module in (model, reference))
    fx.fuse_parallel_linears(model)
    max_row_count = fused_linear.MAX_FUSED_CPU_ELEMENTS // (2 * WIDTH)
    assert [count_flops(model, torch.randn(rows, WIDTH)).matmuls for rows in (max_row_count, max_row_count + 1)] == [
        1,
        2,
    ]
    assert_outputs_and_grads_close(model, reference, torch.randn(max_row_count + 1, WIDTH))


@pytest.mark.parametrize(("limit_offset", "matmuls"), [(0, 1), (-1, 2)])
def test_large_weights_on_a_cpu_get_separate_matmuls(limit_offset, matmuls, monkeypatch):
    monkeypatch.setattr(fused_linear, "MAX_FUSED_CPU_WEIGHTS", 2 * WIDTH * WIDTH + limit_offset)
    model, reference = pair_with_copy(Pair())
    assert count_flops(fx.fuse_parallel_linears(model), torch.randn(1, WIDTH)).matmuls == matmuls
    assert_outputs_and_grads_close(model, reference, torch.randn(1, WIDTH))


def overwrite_input(m, x):
    y = m.a(x.detach())
    first = m.a(x := x.detach().clone()).detach()
    x[0].zero_()
    return y + first + m.b(x) * m.c(x)


USES = {
    "flat view": lambda m, x: m.a(x).view(-1) * m.b(x).view(x.size(0), -1).view(-1),
    "in place": lambda m, x: m.a(x).relu_() + F.relu(m.b(x).transpose(0, 1), inplace=True).transpose(0, 1),
    "contiguous, then in place": lambda m, x: m.a(x[:1, :1]).sum() + m.a(x).contiguous().mul_(2) * m.b(x),
    "returned": lambda m, x: (m.a(x), m.b(x))[0],
    "functional": lambda m, x: F.linear(x, m.a.weight, m.a.bias) * F.linear(x, 2 * m.b.weight, m.b.bias),
    "called twice": lambda m, x: m.a(x) * m.a(x),
    "chained groups": lambda m, x: m.a(y := m.b(x)) * m.c(y) * m.c(x),
    "input overwritten": overwrite_input,
    "complex": lambda m, x: torch.view_as_complex(m.a(x).unflatten(-1, (-1, 2))).abs() * m.odd(x),
}


@pytest.mark.parametrize("name", USES)
def test_users_of_the_results_work_as_before(name):
    model, reference = pair_with_copy(
        FunctionModule(USES[name], odd=build_linear(outputs=1), a=build_linear(), b=build_linear(), c=build_linear())
    )
    fx.fuse_parallel_linears(model)
    for size in (3, 1):
        assert_outputs_and_grads_close(model, reference, torch.randn(size, 2, WIDTH))


def test_an_unused_result_gives_its_linear_no_gradient():
    model = fx.fuse_parallel_linears(FunctionModule(lambda m, x: (m.a(x), m.b(x)), a=build_linear(), b=build_linear()))
    model(torch.randn(2, WIDTH))[0].sum().backward()
    assert model.a.weight.grad is not None and model.b.weight.grad is None


def test_the_backward_pass_for_accelerators_gives_the_same_gradients(monkeypatch):
    monkeypatch.setattr(fused_linear, "should_fuse_backward", lambda _: True)
    model, reference = pair_with_copy(Gated())
    assert_outputs_and_grads_close(fx.fuse_parallel_linears(model), reference, torch.randn(3, 2, WIDTH))


def test_second_derivatives_and_function_transforms():
    model, reference = pair_with_copy(Pair().double())
    x = torch.randn(2, WIDTH, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(fx.fuse_parallel_linears(model), (x,))
    actual, expected = (
        torch.func.vmap(torch.func.grad(lambda row, module=module: module(row).sum()))(x)
        for module in (model, reference)
    )
    torch.testing.assert_close(actual, expected)


CHANGES = {
    "in place": lambda m: m.first.weight.data.mul_(2),
    "new data": lambda m: setattr(m.second.weight, "data", m.second.weight.data * 2),
    "new parameter": lambda m: setattr(m.first, "weight", nn.Parameter(m.first.weight * 2)),
    "no bias": lambda m: setattr(m.first, "bias", None),
    "swapped": lambda m: m._modules.update(first=m.second, second=m.first),
    "assigned": lambda m: m.load_state_dict({name: tensor * 3 for name, tensor in m.state_dict().items()}, assign=True),
    "cast and back": lambda m: m.half().float(),
    "parametrized": lambda m: nn.utils.parametrize.register_parametrization(m.first, "weight", nn.Tanh()),
    "hooked": lambda m: m.first.register_forward_hook(lambda module, args, result: -result),
}


@pytest.mark.parametrize("name", CHANGES)
def test_never_uses_stale_weights(name):
    model, reference = pair_with_copy(Pair())
    x = torch.randn(3, WIDTH)
    fx.fuse_parallel_linears(model)(x)
    for module in (model, reference):
        CHANGES[name](module)
    assert_outputs_and_grads_close(model, reference, x)


def test_weights_are_not_copied_at_each_call_and_still_save_one_by_one(tmp_path):
    model, x = fx.fuse_parallel_linears(Pair()), torch.randn(3, WIDTH)
    model(x)
    address = model.first.weight.data_ptr()
    run_forward_backward(model, x)
    assert (model.first.weight.data_ptr(), model.second.weight.data_ptr()) == (
        address,
        address + model.first.weight.nbytes,
    )
    save_model(model, tmp_path / "weights")
    load_model(loaded := Pair(), tmp_path / "weights")
    assert_outputs_and_grads_close(loaded, model, x)


def test_a_weight_that_has_an_alias_is_not_relocated():
    model = fx.fuse_parallel_linears(Pair())
    alias = model.state_dict()["first.weight"]
    model(torch.randn(3, WIDTH))
    alias.zero_()
    assert not model.first.weight.any()


def test_a_graph_module_gets_one_real_linear_with_the_same_values():
    reference, x = Pair(), torch.randn(3, WIDTH)
    gm = symbolic_trace(copy.deepcopy(reference))
    assert fx.count_op_instances(gm, nn.Linear) == 2
    assert fx.fuse_parallel_linears(fx.fuse_parallel_linears(gm)) is gm
    assert fx.count_op_instances(gm, nn.Linear) == fx.report(gm).counts["fuse_parallel_linears"] == 1
    assert [tuple(tensor.shape) for tensor in gm.parameters()] == [(2 * WIDTH, WIDTH), (2 * WIDTH,)]
    for module in (gm, copy.deepcopy(gm), pickle.loads(pickle.dumps(gm))):
        torch.testing.assert_close(module(x), reference(x))
    torch.testing.assert_close(fx.restore(gm).state_dict(), reference.state_dict())
    assert_outputs_and_grads_close(gm, reference, x)


@pytest.mark.parametrize("why", ["asked", "frozen", "tied"])
def test_a_graph_module_keeps_its_parameters_when_it_has_to(why):
    model = Pair()
    model.first.requires_grad_(why != "frozen")
    if why == "tied":
        model.second.weight = model.first.weight
    gm, x = symbolic_trace(copy.deepcopy(model)), torch.randn(3, WIDTH)
    parameters = list(gm.parameters())
    fx.fuse_parallel_linears(gm, keep_weights=why == "asked")
    assert list(map(id, gm.parameters())) == list(map(id, parameters))
    assert fx.count_op_instances(gm, nn.Linear) == count_flops(gm, x).matmuls == 1
    for module in (gm, pickle.loads(pickle.dumps(gm))):
        assert_outputs_and_grads_close(module, model, x)


def test_reports_why_a_linear_is_skipped():
    model = FunctionModule(
        lambda m, x: m.a(x) * m.b(x) * m.c(x), a=build_linear(), b=build_linear(bias=False), c=build_linear()
    )
    model.c.register_forward_hook(lambda *_: None)
    with pytest.raises(fx.NoMatchError, match=r"(?s)c:linear: has hooks.*a:linear: .* differ in bias"):
        fx.fuse_parallel_linears(model)(torch.randn(2, WIDTH))


def test_report_says_whether_the_size_limit_applied(monkeypatch):
    monkeypatch.setattr(fused_linear, "MAX_FUSED_CPU_ELEMENTS", 4 * 2 * WIDTH)
    small, large = torch.randn(4, WIDTH), torch.randn(5, WIDTH)

    def get_detail(capture_input, *inputs):
        model = fx.capture(fx.fuse_parallel_linears(Pair()), capture_input)
        assert [count_flops(model, x).matmuls for x in inputs] == [1 if x is small else 2 for x in inputs]
        return fx.report(model).sites[0].detail

    assert get_detail(small) == get_detail(large, small) == "one matmul for first, second"
    assert get_detail(large) == get_detail(small, large)
    assert get_detail(large).startswith("separate matmuls for first, second")
    assert get_detail(small, small, large).endswith("; separate matmuls in calls above the size limit")
