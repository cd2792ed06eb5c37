"""Stochastic residuals under torch.compile at small batch sizes, against the same model in eager mode."""

import copy

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._python_dispatch import TorchDispatchMode

from composer_fx import fx
from tests.fx.targets.helpers import build_model


class MatmulCounter(TorchDispatchMode):
    flop_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.flop_count += 2 * result.numel() * len(args[-1])
        return result


class CountingBackend:
    """Counts the graphs that it compiles, and the FLOPs that they run."""

    def __init__(self):
        self.counter, self.graph_count = MatmulCounter(), 0

    def compile_graph(self, graph_module, _):
        def run_graph(*args):
            with self.counter:
                return graph_module(*args)

        return make_boxed_func(run_graph)

    def __call__(self, graph_module, inputs):
        self.graph_count += 1
        return aot_autograd(fw_compiler=self.compile_graph, bw_compiler=self.compile_graph)(graph_module, inputs)


@pytest.fixture
def backend():
    torch.compiler.reset()
    yield CountingBackend()
    torch.compiler.reset()


def run_steps(model, batch, step_count):
    torch.manual_seed(1)
    for _ in range(step_count):
        model(**batch).loss.backward()
    return [parameter.grad for parameter in model.parameters()]


def create_batch(batch_size):
    token_ids = torch.randint(1, 16, (batch_size, 8))
    return {"input_ids": token_ids, "labels": token_ids}


@pytest.mark.parametrize(
    ("batch_size", "per_block", "method"),
    [(1, False, "sample"), (2, True, "sample"), (4, False, "sample"), (8, False, "block")],
)
def test_compiled_work_falls_as_in_eager_mode(batch_size, per_block, method, backend):
    model, batch = build_model(num_hidden_layers=10, vocab_size=16).train(), create_batch(batch_size)
    with MatmulCounter() as plain_counter:
        run_steps(copy.deepcopy(model), batch, 10)
    reference = fx.apply_stochastic_residual(copy.deepcopy(model), 0.4, stochastic_method=method)
    fx.apply_stochastic_residual(model, 0.4, stochastic_method=method)
    for block in model.model.layers if per_block else [model]:
        block.compile(backend=backend)
    torch.testing.assert_close(run_steps(model, batch, 10), run_steps(reference, batch, 10), atol=1e-4, rtol=1e-4)
    assert 0.5 < backend.counter.flop_count / plain_counter.flop_count < 0.7
    assert backend.graph_count <= 10


def test_combines_with_checkpointing_skipped_padding_and_the_fused_loss(backend):
    model, batch = build_model(num_hidden_layers=2).train(), create_batch(2)
    batch["attention_mask"] = (torch.arange(8) < torch.tensor([[8], [3]])).long()
    batch["labels"] = batch["labels"].masked_fill(batch["attention_mask"] == 0, -100)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    fx.fuse_linear_cross_entropy(fx.skip_padding(fx.apply_stochastic_residual(model, 0.4)))
    expected = run_steps(copy.deepcopy(model), batch, 6)
    torch.testing.assert_close(run_steps(torch.compile(model, backend=backend), batch, 6), expected)
    assert backend.counter.flop_count > 0


def test_uncompiled_call_and_fullgraph_do_not_use_the_regions(backend):
    model, batch = fx.apply_stochastic_residual(build_model().train(), 0.1), create_batch(2)
    run_steps(torch.compile(model, backend=backend), batch, 1)
    flop_count = backend.counter.flop_count
    run_steps(model, batch, 1)
    assert backend.counter.flop_count == flop_count > 0
    torch.compiler.reset()
    whole_backend = CountingBackend()
    run_steps(torch.compile(model, backend=whole_backend, fullgraph=True), batch, 2)
    assert whole_backend.graph_count == 1
