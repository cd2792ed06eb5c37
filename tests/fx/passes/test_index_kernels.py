"""The compiled index kernels against masking. Without a GPU, they run on the aot_eager backend."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from composer_fx import fx
from composer_fx.fx.passes.slicing import gather_scatter, index_kernels
from tests.toys import FunctionModule, build_mlp

pytestmark = pytest.mark.filterwarnings("error:.*op by op")
WIDTH = 16


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    monkeypatch.setattr(index_kernels, "MIN_KERNEL_NUMEL", 0)
    monkeypatch.setattr(index_kernels, "_kernels", {})
    monkeypatch.setattr("composer_fx.fx.utils.kernels.DEVICE_TYPE", request.param)
    if request.param == "cpu":
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    return request.param


def mutate_before_add(m, x):
    x = x * 2
    branch = m.f(x.relu())
    return x.mul_(3) + branch


def run_sequence_first(m, x):
    x = x.transpose(0, 1).contiguous()
    return x + m.f(x).cumsum(0)


RESIDUALS = {
    "plain": lambda m, x: x + m.f(x),
    "changed in place afterwards": lambda m, x: (x + m.f(x)).relu_(),
    "changed in place between": mutate_before_add,
    "projected": lambda m, x: m.shortcut(x) + m.f(x),
    "sequence first": run_sequence_first,
    "strided": lambda m, x: (y := x.transpose(1, 2)) + m.f(y.transpose(1, 2)).transpose(1, 2),
    "folded": lambda m, x: (y := x.flatten(0, 1)) + m.f(y),
    "nested": lambda m, x: x + m.g(x + m.f(x)),
}


def build_skipping_and_masking(name, device):
    model = FunctionModule(
        RESIDUALS[name], f=build_mlp(WIDTH, WIDTH), g=build_mlp(WIDTH, WIDTH), shortcut=nn.Linear(WIDTH, WIDTH)
    ).to(device)
    return [fx.apply_stochastic_residual(copy.deepcopy(model), 0.4, skip_compute=skip) for skip in (True, False)]


def compute_gradients(model, x, call=lambda model, x: model(x), second_order=False):
    torch.manual_seed(len(x))
    result = call(model, x)
    leaves = [x, *model.f.parameters()]
    first = torch.autograd.grad(result.square().sum(), leaves, create_graph=second_order)
    return result, torch.autograd.grad(first[0].square().sum(), leaves) if second_order else first


def make_input(batch, device):
    return torch.randn(batch, batch + 1, WIDTH, device=device, requires_grad=True)


@pytest.mark.parametrize("name", RESIDUALS)
def test_results_and_gradients_are_those_of_masking(name, device):
    models = build_skipping_and_masking(name, device)
    for batch in (5, 7, 10):
        x = make_input(batch, device)
        torch.testing.assert_close(*(compute_gradients(model, x) for model in models), rtol=1e-4, atol=1e-4)
    assert index_kernels._kernels or name == "changed in place between"


def run_in_bf16(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return model(x)


MODES = {
    "second derivatives": {"second_order": True},
    "recomputed": {"call": partial(checkpoint, use_reentrant=False)},
    "bf16": {"call": run_in_bf16},
}


@pytest.mark.parametrize("mode", MODES)
def test_nested_residuals_match_eager_mode(mode, device, monkeypatch):
    model, x = build_skipping_and_masking("nested", device)[0], make_input(8, device)
    actual = compute_gradients(model, x, **MODES[mode])
    assert index_kernels._kernels
    monkeypatch.setattr(index_kernels, "MIN_KERNEL_NUMEL", x.numel() + 1)
    tolerance = 0.05 if mode == "bf16" else 1e-3
    torch.testing.assert_close(actual, compute_gradients(model, x, **MODES[mode]), rtol=tolerance, atol=tolerance)


def test_a_kernel_that_differs_from_eager_mode_is_rejected(device, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda out, *args: out.zero_())
    x, index = torch.randn(4, 3, WIDTH, device=device), torch.tensor([2, 0], device=device)
    with torch.no_grad(), pytest.warns(UserWarning, match="op by op"):
        assert torch.equal(index_kernels.select_scaled(x, 0, index, 2.0, x.dtype), x[index] * 2)


def test_other_sizes_and_scales_do_not_recompile(device):
    def check_kernels(batch, kept, length, weight):
        x, index = torch.randn(batch, length, WIDTH, device=device), torch.randperm(batch, device=device)[:kept]
        rows = index_kernels.select_scaled(x, 0, index, weight, torch.bfloat16)
        assert torch.equal(rows, (x[index] * weight).bfloat16())
        rows[0] = torch.inf  # must not reach a row that was dropped
        expected = x.index_add(0, index, rows.float(), alpha=weight)
        torch.testing.assert_close(index_kernels.add_scaled(x, 0, index, rows, weight), expected)

    with torch.no_grad():
        check_kernels(4, 2, 4, 2.0)
        with torch._dynamo.config.patch(error_on_recompile=True):
            check_kernels(9, 5, 3, 1.7)
            check_kernels(6, 3, 11, 1.1)


@pytest.mark.parametrize("name", RESIDUALS)
@pytest.mark.parametrize("second_order", [False, True])
def test_aliased_gather_without_kernels_equals_masking(name, second_order, monkeypatch):
    monkeypatch.setattr(gather_scatter, "_MIN_ALIAS_NUMEL", 0)
    x = make_input(5, "cpu")
    results = [
        compute_gradients(model, x, second_order=second_order) for model in build_skipping_and_masking(name, "cpu")
    ]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
