import math

import pytest
import torch
from torch import nn
from torch.fx import GraphModule
from torch.fx.proxy import TraceError

from composer_fx import fx
from composer_fx.fx import DmxHFTracer
from tests.toys import WIDTH, Gated, build_stack
from tests.zoo import ZOO, assert_loss_and_gradients_close, compute_loss_and_gradients


def divide_by_two(x):
    return x / 2


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = build_stack()

    def forward(self, x, negate=False):
        y = divide_by_two(self.blocks(x)) / math.sqrt(x.shape[0])
        return -y if negate else y


def get_node_targets(graph):
    return [node.target for node in graph.nodes]


@pytest.mark.parametrize("dummy_inputs", [None, {"x": torch.ones(2, WIDTH)}, (torch.ones(2, WIDTH),)])
def test_trace_with_and_without_dummy_inputs(dummy_inputs):
    model, tracer, x = Scaled(), DmxHFTracer(autowrap_functions=(divide_by_two,)), torch.randn(5, WIDTH)
    graph = tracer.trace(model, concrete_args={"negate": True}, dummy_inputs=dummy_inputs)
    torch.testing.assert_close(GraphModule(model, graph)(x), model(x, True))
    assert {divide_by_two, math.sqrt, "blocks.1.up"} <= set(get_node_targets(graph))
    scopes = {node.target: tracer.node_name_to_scope[node.name] for node in graph.nodes}
    assert (scopes["blocks.1.up"], scopes[torch.relu]) == (("blocks.1.up", nn.Linear), ("blocks.1", Gated))


def test_leaf_modules_are_selected_by_class_path_or_override():
    class Custom(DmxHFTracer):
        def is_leaf_module(self, m, module_qualified_name):
            return isinstance(m, Gated)

    for tracer in (DmxHFTracer(leaf_modules=[Gated]), DmxHFTracer(leaf_modules=["blocks.0", "blocks.1"]), Custom()):
        graph = tracer.trace(Scaled(), dummy_inputs={"x": torch.ones(2, WIDTH)})
        assert [node.target for node in graph.find_nodes(op="call_module")] == ["blocks.0", "blocks.1"]


def test_graph_asserts_size_guards():
    gm = GraphModule(
        nn.Module(), DmxHFTracer().trace(lambda x: x * 2 if len(x) > 2 else x, dummy_inputs=(torch.ones(3),))
    )
    assert gm(torch.ones(9)).sum() == 18
    with pytest.raises(fx.TransformError, match="was traced where"):
        gm(torch.ones(1))


def test_branch_on_tensor_values_raises_trace_error():
    with pytest.raises(TraceError, match="branches on the values"):
        DmxHFTracer().trace(lambda x: x if x.sum() > 0 else -x, dummy_inputs=(torch.ones(3),))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("is_nested", [True, False])
def test_graph_that_read_the_training_flag_raises_in_the_other_mode(training, is_nested):
    class FunctionalDropout(nn.Module):
        def forward(self, x):
            return nn.functional.dropout(x, 0.5, self.training)

    model, x = (nn.Sequential(FunctionalDropout()) if is_nested else FunctionalDropout()), torch.ones(4, 32)
    gm = GraphModule(model.train(training), DmxHFTracer().trace(model, dummy_inputs=(x,))).train(training)
    assert bool((gm(x) == 0).any()) == training
    with pytest.raises(fx.TransformError, match=f"training={training}"):
        gm.train(not training)(x)


def test_graph_with_a_dropout_module_follows_the_training_mode():
    model, x = nn.Sequential(nn.Dropout(0.5)), torch.ones(4, 32)
    assert torch.equal(GraphModule(model, DmxHFTracer().trace(model, dummy_inputs=(x,))).eval()(x), x)


@pytest.mark.parametrize("name", ZOO)
def test_whole_model_graph_accepts_other_input_sizes(name):
    architecture, tracer = ZOO[name], DmxHFTracer()
    model = architecture.build_model()
    architecture.compute_loss(model, architecture.make_batch())  # transformers sets a few options in the first call
    gm = GraphModule(model, tracer.trace(model, dummy_inputs=architecture.get_inputs(architecture.make_batch(3, 9))))
    batch = architecture.make_batch(4, 11)
    expected = compute_loss_and_gradients(architecture, model, batch)
    model.zero_grad()
    loss = compute_loss_and_gradients(architecture, gm, batch)["loss"]
    assert_loss_and_gradients_close(
        {"loss": loss, **{path: item.grad for path, item in model.named_parameters()}}, expected
    )
    assert bool(tracer.untraceable) == (name == "mixtral")  # its experts are chosen by value
    if name == "llama":
        assert any(getattr(item, "__name__", "") == "apply_rotary_pos_emb" for item in get_node_targets(gm.graph))
    if "model" not in tracer.untraceable:
        assert fx.report(fx.apply_stochastic_residual(gm)).counts["stochastic_residual"] == architecture.residuals
