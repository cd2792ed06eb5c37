import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import symbolic_trace

from composer_fx import fx
from tests.toys import WIDTH, FunctionModule, build_linear
from tests.zoo import ZOO, assert_loss_and_gradients_close, compute_loss_and_gradients

ADDS = [operator.add, torch.add, "add"]


class ThreeSums(nn.Module):
    def forward(self, a, b):
        return a + b, torch.add(a, b), a.add(b)


@pytest.mark.parametrize("prepare", [symbolic_trace, lambda model: model])
def test_counts_and_replaces_functions_operators_and_methods(prepare):
    model, (a, b) = prepare(ThreeSums()), torch.randn(2, 3)
    assert (fx.count_op_instances(model, torch.add), fx.count_op_instances(model, ADDS)) == (1, 3)
    assert fx.replace_op(model, ADDS, torch.mul) is model
    for _ in ("before the first call", "after it"):
        assert (fx.count_op_instances(model, torch.mul), fx.count_op_instances(model, ADDS)) == (3, 0)
        torch.testing.assert_close(model(a, b), (a * b,) * 3)
    torch.testing.assert_close(fx.restore(model)(a, b), (a + b,) * 3)


def test_a_graph_module_without_a_match_is_returned_as_it_is():
    gm = symbolic_trace(ThreeSums())
    code = gm.code
    assert fx.replace_op(gm, torch.sub, torch.mul) is gm and gm.code == code
    assert gm(1 * torch.ones(1), torch.ones(1))[0] == 2


def test_a_later_edit_of_the_graph_takes_effect():
    gm = fx.replace_op(symbolic_trace(ThreeSums()), torch.add, torch.mul)
    next(node for node in gm.graph.nodes if node.target is operator.add).target = operator.sub
    gm.recompile()
    assert [int(output) for output in gm(torch.tensor(5), torch.tensor(3))] == [2, 15, 8]


def test_arithmetic_on_sizes_is_left_and_in_place_operators_match():
    def forward(m, x):
        y = x.new_ones(x.shape[0] + 1)[1:] * 5
        y += x
        return y

    model = fx.replace_op(FunctionModule(forward), "operator.add", "torch.mul")
    assert model(torch.tensor([2.0, 3.0])).tolist() == [10, 15]


@pytest.mark.parametrize("target", [F.gelu, nn.GELU, "torch.nn.GELU", nn.GELU()])
def test_replaces_modules_and_functions_with_defaults(target):
    model = FunctionModule(lambda m, x: m.act(F.relu(m.a(x), inplace=True)), a=build_linear(), act=nn.ReLU())
    x = torch.randn(3, WIDTH)
    expected = F.gelu(F.gelu(model.a(x)))
    torch.testing.assert_close(fx.replace_op(model, ["torch.nn.functional.relu", "torch.nn.ReLU"], target)(x), expected)


def test_matches_a_model_that_was_built_with_the_other_op():
    architecture = ZOO["llama"]
    model, reference, batch = (
        architecture.build_model(),
        architecture.build_model(hidden_act="relu"),
        architecture.make_batch(),
    )
    fx.replace_op(model, [nn.SiLU, F.silu], F.relu)
    assert_loss_and_gradients_close(
        compute_loss_and_gradients(architecture, model, batch),
        compute_loss_and_gradients(architecture, reference, batch),
    )


@pytest.mark.parametrize("target", [nn.LogSoftmax, F.log_softmax])
def test_a_modules_options_carry_over(target):
    x = torch.randn(2, 3, 4)
    torch.testing.assert_close(fx.replace_op(nn.Sequential(nn.Softmax(-1)), nn.Softmax, target)(x), x.log_softmax(-1))


@pytest.mark.parametrize(
    ("source", "target"), [(F.dropout, F.alpha_dropout), (nn.Dropout, F.alpha_dropout), (nn.Dropout, nn.AlphaDropout)]
)
def test_the_target_follows_the_mode(source, target):
    model = FunctionModule(
        lambda m, x: m.drop(x) if source is nn.Dropout else F.dropout(x, 0.5, m.training), drop=nn.Dropout(0.5)
    )
    fx.replace_op(model, source, target)
    x = torch.randn(50)
    for training in (True, False, True):
        torch.manual_seed(0)
        actual = model.train(training)(x)
        torch.manual_seed(0)
        assert torch.equal(actual, F.alpha_dropout(x, 0.5, training))


def test_says_when_the_op_is_a_module_instead():
    with pytest.raises(fx.NoMatchError, match=r"add torch\.nn\.ReLU to src_ops"):
        fx.replace_op(nn.Sequential(build_linear(), nn.ReLU()), F.relu, F.gelu)(torch.randn(2, WIDTH))


def test_a_target_that_cannot_take_the_arguments_fails_at_capture():
    with pytest.raises(fx.TransformError, match="can't take the arguments"):
        fx.replace_op(ThreeSums(), torch.add, torch.relu)(*torch.randn(2, 3))


@pytest.mark.parametrize(
    ("source", "target"), [("torch.nope", "add"), ("nope", "add"), ([], "add"), ("add", build_linear()), ("add", 3)]
)
def test_invalid_ops_are_refused(source, target):
    with pytest.raises(ValueError, match=r"^(src_ops|tgt_op) "):
        fx.replace_op(ThreeSums(), source, target)
