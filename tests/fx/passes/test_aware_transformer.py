"""DMXAwareTransformer on GraphModules."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import GraphModule, symbolic_trace

from composer_fx import fx
from composer_fx.fx import DMXAwareTransformer, DmxHFTracer
from tests.zoo import ZOO


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.act = nn.Linear(8, 8), nn.ReLU()

    def forward(self, x):
        x = x + F.softmax(self.act(self.fc(x)), dim=-1)
        return x + (x @ x.T @ x).tanh()


def create_transformer(model, *args, tracer=DmxHFTracer, **options):
    tracer = tracer()
    return DMXAwareTransformer(GraphModule(model, tracer.trace(model)), tracer.node_name_to_scope, *args, **options)


def get_called_modules(gm):
    return [node.target for node in gm.graph.find_nodes(op="call_module")]


@pytest.fixture
def model():
    return nn.Sequential(Layer(), Layer())


@pytest.fixture
def x():
    return torch.randn(3, 8)


@pytest.mark.parametrize("tracer", [DmxHFTracer, torch.fx.Tracer])
def test_ops_become_modules_with_scoped_names_and_nothing_else_changes(model, x, tracer):
    transformer = create_transformer(model, tracer=tracer)
    code = transformer.module.code
    gm = transformer.transform()
    names = {"fc", "act", "softmax", "resadd", "actmatmul", "actmatmul_1", "tanh", "resadd_1"}
    assert set(get_called_modules(gm)) == {f"{layer}.{name}" for layer in "01" for name in names}
    assert torch.equal(gm(x), model(x))
    assert all(gm.get_parameter(name) is parameter for name, parameter in model.named_parameters())
    assert (transformer.module.code, transformer.transform().code) == (code, gm.code)


def test_transformer_matches_apply_aware_substitution(model, x):
    options = {"weights": "int4", "activations": "int8", "rules": [{"ops": ["matmul", "add"], "input": "mxfp4"}]}
    gm, traced = create_transformer(model, **options).transform(), symbolic_trace(model)
    expected = fx.apply_aware_substitution(copy.deepcopy(model), **options)(x)
    assert torch.equal(gm(x), expected)
    assert gm.state_dict().keys() == model.state_dict().keys()
    assert torch.equal(copy.deepcopy(fx.apply_aware_substitution(traced, **options))(x), expected)


def test_a_retrace_keeps_modules_and_calibration(model, x):
    options = {"activations": {"format": "int4", "observer": "minmax"}}
    old = create_transformer(model, **options).transform()
    old(x)
    torch.optim.SGD(old.parameters(), 0.0).step()
    new = create_transformer(model, [old], **options).transform()
    assert new.get_submodule("1.resadd") is old.get_submodule("1.resadd")
    assert torch.equal(new.eval()(x), old.eval()(x))
    assert not torch.equal(create_transformer(model, **options).transform().eval()(x), old(x))


class ScaledSoftmax(nn.Module):
    def __init__(self, dim=0):
        super().__init__()
        self.dim = dim

    def forward(self, x, **_):
        return (2 * x).softmax(self.dim)


class DoubledSigmoid(nn.Module):
    is_compound = True

    def __init__(self):
        super().__init__()
        self.inner = nn.Sigmoid()

    def forward(self, x):
        return self.inner(x) * 2

    def module_graph(self, *_):
        return symbolic_trace(self)


@pytest.mark.parametrize(
    "softmax", [F.softmax, str(F.softmax), "torch.nn.functional.softmax"], ids=["function", "printed", "named"]
)
def test_user_mappings_and_compound_ops(x, softmax):
    layer = Layer()
    transformer = create_transformer(nn.Sequential(layer))
    for target, module_class in ((softmax, ScaledSoftmax), ("tanh", DoubledSigmoid), (nn.ReLU, nn.Identity)):
        transformer.add_dmx_aware_functional_mapping(target, module_class)
    gm = transformer.transform()
    y = x + (2 * layer.fc(x)).softmax(-1)
    assert torch.equal(gm(x), y + (y @ y.T @ y).sigmoid() * 2)
    assert {"0.softmax", "0.tanh.inner"} <= set(get_called_modules(gm))
    assert isinstance(layer.act, nn.ReLU)


def test_transformer_on_bert_matches_apply_aware_substitution():
    model, batch = ZOO["bert"].build_model(), ZOO["bert"].make_batch()
    del batch["labels"]
    tracer, options = DmxHFTracer(), {"weights": "int4", "rules": [{"ops": ["attention", "norm"], "input": "int8"}]}
    traced = GraphModule(model, tracer.trace(model, dummy_inputs=batch))
    gm = DMXAwareTransformer(traced, tracer.node_name_to_scope, **options).transform()
    assert torch.equal(gm(**batch)["logits"], fx.apply_aware_substitution(model, **options)(**batch).logits)
