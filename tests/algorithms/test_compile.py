"""torch.compile. Most tests stop at AOTAutograd, since Inductor takes a minute a model on a CPU."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from composer_fx import fx
from composer_fx.algorithms import StochasticResidual
from tests.algorithms.cases import (
    ALL,
    SETTINGS,
    LossRecorder,
    build_algorithms,
    build_dataloader,
    every_model,
    get_weights,
    run_trainer,
)
from tests.toys import WIDTH, Gated, build_stack, count_flops, pair_with_copy
from tests.zoo import ZOO, assert_loss_and_gradients_close, compute_loss_and_gradients


@pytest.fixture
def counter():
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    yield CompileCounterWithBackend("eager")
    torch._dynamo.reset()


@pytest.mark.parametrize("name", ["llama", "bert", "resnet", "timm-vit"])
def test_a_captured_model_compiles_whole_and_keeps_its_transforms(name, counter):
    architecture = ZOO[name]
    model, batch = architecture.build_model(), architecture.make_batch()
    fx.fuse_parallel_linears(fx.apply_aware_substitution(model, "int4"), allow_no_match=True)
    expected = compute_loss_and_gradients(architecture, model, batch)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    model.zero_grad()
    (loss := architecture.compute_loss(compiled, batch)).backward()
    assert_loss_and_gradients_close(
        {"loss": loss.detach(), **{name: tensor.grad for name, tensor in model.named_parameters()}}, expected
    )
    fx.capture(fx.apply_stochastic_residual(model, 0.5), architecture.get_inputs(batch))
    losses = {float(architecture.compute_loss(compiled, batch)) for _ in range(4)}
    assert len(losses) > 1 and counter.frame_count == 2


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_each_row_is_kept_with_its_probability_at_any_batch_size(backend, counter):
    model, reference = pair_with_copy(Gated())
    compiled = torch.compile(fx.apply_stochastic_residual(model, 0.3), backend=backend)  # not captured beforehand
    for size in (5, 1, 7):
        x = torch.randn(size, WIDTH)
        results = torch.stack([compiled(x) for _ in range(1200)])
        dropped = (results == x).all(2)
        assert (dropped.float().mean(0) - 0.3).abs().max() < 0.055
        torch.testing.assert_close(results[~dropped], (x + (reference(x) - x) / 0.7).expand_as(results)[~dropped])


def test_compiled_branches_skip_work_and_changing_shapes_compile_a_few_times(counter):
    model, reference = pair_with_copy(build_stack())
    compiled = torch.compile(
        fx.capture(fx.apply_stochastic_residual(model, 0.5), torch.randn(8, 3, WIDTH)), backend=counter, fullgraph=True
    )
    for size in range(8, 20):
        compiled(x := torch.randn(size, size + 1, WIDTH)).sum().backward()
    assert counter.frame_count == 2
    rows = [
        node.meta["example_value"].shape[0]
        for node in counter.graphs[0].graph.nodes
        if node.target is torch.nn.functional.linear
    ]
    assert set(rows) == {4}
    torch.testing.assert_close(compiled.eval()(x), reference(x))
    assert count_flops(model.train(), x).total < 0.6 * count_flops(reference, x).total


def test_blocks_compiled_one_by_one_share_their_code_and_not_their_weights(counter):
    model, reference = pair_with_copy(build_stack(10))
    fx.fuse_parallel_linears(model)
    for block in model:
        block.compile(backend=counter, fullgraph=True)
    x = torch.randn(4, WIDTH, requires_grad=True)
    torch.testing.assert_close(model(x), reference(x))
    assert counter.frame_count == 1


@every_model
def test_compile_config_with_a_warmup(model, counter):
    settings = {**SETTINGS, "StochasticResidual": {"drop_rate": 0.5, "drop_warmup": "1ba"}}
    losses, data = LossRecorder(), [next(iter(build_dataloader(model)))] * 5
    options = {
        "compile_config": {"backend": counter},
        "train_dataloader": data,
        "max_duration": "5ba",
        "callbacks": [losses],
    }
    names = ALL.replace("+SkipPadding", "")  # it counts the tokens outside the graph
    run_trainer(
        model,
        build_algorithms(names, settings),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.0),
        **options,
    )
    assert len(set(losses.values[2:])) > 1
    assert 2 <= counter.frame_count <= 4  # one graph each for calibration, the warm-up and the rest
    assert not torch._dynamo.utils.counters["graph_break"]


def test_compiled_training_matches_eager(counter):
    names = "FuseParallelLinears+ReplaceOp"
    compiled = run_trainer("llama", build_algorithms(names), compile_config={"backend": "aot_eager"})
    torch.testing.assert_close(get_weights(compiled), get_weights(run_trainer("llama", build_algorithms(names))))


def test_a_decay_skips_rows_in_four_compiled_stages(counter):
    data = [next(iter(build_dataloader("llama", size=20)))] * 12
    options = {"train_dataloader": data, "max_duration": "12ba", "device_train_microbatch_size": 20}
    run_trainer("llama", [StochasticResidual(0.8, drop_decay=1)], compile_config={"backend": counter}, **options)
    linears = [[node for node in gm.graph.nodes if node.target is torch.nn.functional.linear] for gm in counter.graphs]
    last_before_the_head = [nodes[-2] for nodes in linears]
    assert [node.meta["example_value"].shape[0] for node in last_before_the_head] == [8, 12, 16, 20]


def test_models_with_different_drop_rates_compile_in_one_process():
    """Dynamo makes a float symbolic once it has seen two values, and the cache key must stay constant."""
    inputs = torch.randn(8, WIDTH)
    for drop_rate in (0.2, 0.5, 0.7):
        model = fx.capture(fx.apply_stochastic_residual(build_stack(1), drop_rate), (inputs,))
        is_dropped = (torch.compile(model, backend="eager", fullgraph=True)(inputs) == inputs).all(1)
        assert abs(is_dropped.sum() - 8 * drop_rate) < 1
