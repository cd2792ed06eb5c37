"""A transformed model follows its original through everything that Python code can do."""

import copy
import gc
import inspect
import math
import pickle
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from composer_fx import fx
from composer_fx.fx.runtime.cache import MAX_CACHE_ENTRIES
from tests.toys import (
    WIDTH,
    FunctionModule,
    Gated,
    assert_outputs_and_grads_close,
    build_linear,
    build_stack,
    count_flops,
    pair_with_copy,
    run_forward_backward,
)
from tests.zoo import ZOO


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


reverse = Reverse.apply


def fused(function, **members):
    """A model whose own code has to be in a graph for its linears to be fused, and its untransformed twin."""
    model, reference = pair_with_copy(
        FunctionModule(
            lambda m, x, *rest: function(m, m.a(x) * m.b(x), *rest), a=build_linear(), b=build_linear(), **members
        )
    )
    return fx.fuse_parallel_linears(model, allow_no_match=True), reference


def without_grad(m, y):
    with torch.no_grad():
        scale = m.a(y).abs().mean(-1, keepdim=True)
    return y * scale


def without_autocast(m, y):
    with torch.autocast("cpu", enabled=False):
        return m.a(y.float())


def forward_with_fill(m, y):
    result = torch.zeros(y.shape[0], y.shape[1], WIDTH)
    result[:, 1:] = y[:, :-1]
    result[..., 0].add_(1)
    return result + y


def forward_with_check(m, y):
    if not y.isfinite().all():
        raise ValueError("too odd")
    if y.max().item() > 1e6:
        raise ValueError("too large")
    return y


TRACEABLE = {
    "checks of values": forward_with_check,
    "size decision": lambda m, y: y * 2 if y.shape[1] > 3 else y,
    "loop over a size": lambda m, y: sum(y[:, index] * index for index in range(y.size(1))),
    "pieces": lambda m, y: torch.stack([value.sum(1) for value in y.split(2, 1)]),
    "iteration": lambda m, y: torch.stack([row.flip(0) for row in y]),
    "factories": lambda m, y: (
        y + torch.arange(y.shape[1])[:, None] + torch.ones(y.shape[1], y.shape[2]) + torch.rand(1)
    ),
    "math": lambda m, y: y / math.sqrt(y.shape[1]) + int(y.shape[1] / 2) + min(y.shape[1], 4) + y.shape.numel(),
    "isinstance": lambda m, y: (
        y + 1 if isinstance(y, torch.Tensor) and torch.is_tensor(y) and isinstance(y.size(0), int) else y
    ),
    "autograd function": lambda m, y: Reverse.apply(y) + 2 * y,
    "bound autograd function": lambda m, y: m.held(y) + 2 * y,
    "no_grad": without_grad,
    "writes": forward_with_fill,
    "numpy on sizes": lambda m, y: y / np.sqrt(y.size(1)) * np.int64(2),
    "item": lambda m, y: y * y.max().item(),
    "named results": lambda m, y: y.topk(2).values + y.sort().values[..., :2],
    "module made on the spot": lambda m, y: nn.Softmax(dim=-1)(y),
    "parameters": lambda m, y: y.to(next(m.parameters()).dtype) * m.a.weight.shape[0],
}
UNTRACEABLE = {
    "value decision": lambda m, y: y * 2 if y.sum() > 0 else y,
    "value as size": lambda m, y: y[y > 0][:2] if len(y[y > 0]) % 2 else y,
    "python randomness": lambda m, y: y * random.random(),
    "counter": lambda m, y: (setattr(m, "calls", m.calls + 1), y * m.calls)[1],
    "list": lambda m, y: (m.seen.append(1), y * len(m.seen))[1],
    "numpy": lambda m, y: y * float(y.detach().numpy().max()),
    "autograd function in a global": lambda m, y: [reverse][0](y) + 2 * y,
}


@pytest.mark.parametrize("name", [*TRACEABLE, *UNTRACEABLE])
def test_follows_the_original_over_changing_shapes(name):
    model, reference = fused({**TRACEABLE, **UNTRACEABLE}[name], calls=0, seen=[], held=Reverse.apply)
    for seed, shape in enumerate([(2, 3), (2, 5), (1, 1), (3, 4), (2, 3), (2, 2)]):
        x, results = torch.randn(*shape, WIDTH), []
        for module in (model, reference):
            random.seed(seed)
            results.append(run_forward_backward(module, x, seed=seed))
        torch.testing.assert_close(*results)
    if "global" not in name:
        assert fx.report(model).counts["fuse_parallel_linears"] == (name in TRACEABLE)
        assert ("" in fx.report(model).untraced) == (name in UNTRACEABLE)


@pytest.mark.parametrize("value", [float("nan"), 1e9])
def test_a_models_own_checks_still_stop_it(value):
    model, _ = fused(forward_with_check)
    model(torch.ones(2, WIDTH))
    with pytest.raises(ValueError, match=r"too (odd|large)"):
        model(torch.full((2, WIDTH), value))


def test_sizes_stay_symbolic():
    model, _ = fused(TRACEABLE["factories"])
    for length in range(2, 9):
        model(torch.randn(length, length + 1, WIDTH))
    assert len(model.forward.cache_entries) == 1


def test_autocast_keeps_every_gradient_and_inner_switches():
    model, reference = fused(without_autocast)
    x = torch.randn(2, 3, WIDTH)
    for enabled in (True, False):
        with torch.autocast("cpu", enabled=enabled):
            actual, expected = run_forward_backward(model, x), run_forward_backward(reference, x)
        torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.05)
        assert actual[0].dtype == torch.float32


@dataclass
class Settings:
    scale: float


def test_attributes_arguments_and_objects_are_guarded():
    def forward(m, y, option, power=1):
        y = y * m.scale * m.config.scale * sum(m.factors) * getattr(m, "late", 1) * m.act(y) ** power
        return y if option is None else y * option.scale if isinstance(option, Settings) else y + option

    model, reference = fused(forward, scale=1.0, config=SimpleNamespace(scale=2), factors=[1], act=torch.sin)
    changes = [
        lambda m: None,
        lambda m: setattr(m, "scale", 3.0),
        lambda m: setattr(m.config, "scale", 5),
        lambda m: m.factors.append(2),
        lambda m: setattr(m, "late", 7),
        lambda m: setattr(m, "act", torch.cos),
    ]
    x = torch.randn(2, WIDTH)
    for change in changes:
        change(model), change(reference)
        for rest in [(None,), (2, 2), (0.5, 3), (Settings(3),), (Settings(torch.ones(1) * 4),), (x,)]:
            assert_outputs_and_grads_close(model, reference, x, *rest)


class History:
    def __init__(self):
        self.tokens = None

    def extend(self, y):
        self.tokens = y if self.tokens is None else torch.cat([self.tokens, y], 1)
        return self.tokens


def test_a_cache_is_updated_once_and_decisions_on_it_are_followed():
    def forward(m, y, history):
        tokens = history.extend(y)
        return (tokens[:, -3:] * 2 if tokens.shape[1] > 3 else tokens).sum(1)

    (model, reference), histories = fused(forward), (History(), History())
    for x in torch.randn(6, 2, 1, WIDTH):
        torch.testing.assert_close(model(x, histories[0]), reference(x, histories[1]))
    assert histories[0].tokens.shape[1] == 6 and not fx.report(model).untraced


def test_tracing_leaves_no_mark():
    model = nn.Sequential(build_stack(), nn.BatchNorm1d(WIDTH), nn.Dropout())
    fired, call, apply = [], nn.Module.__call__, vars(torch.autograd.Function)["apply"]
    for module in (model, model[0][0], model[0][1].up):
        module.register_forward_hook(lambda module, *_: fired.append(module))
    x, state, rng = torch.randn(4, WIDTH), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    fx.capture(fx.apply_stochastic_residual(fx.fuse_parallel_linears(model)), x)
    assert not fired and torch.equal(rng, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    model(x)
    assert len(fired) == 3 and model[1].num_batches_tracked == 1
    with pytest.raises(RuntimeError, match=r"shape|size"):
        model(torch.randn(4, 2, WIDTH + 1))
    assert (nn.Module.__call__, vars(torch.autograd.Function)["apply"]) == (call, apply)
    assert inspect.isbuiltin(math.sqrt) and "len" not in Gated.forward.__globals__


LOSSES = Settings([])


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.ones(WIDTH), requires_grad=False)

    def forward(self, x):
        self.codes.data.mul_(0.5)
        return x * self.codes


class Balanced(nn.Module):
    def forward(self, x):
        LOSSES.scale.append(x.square().mean())
        return x


def test_state_in_weights_and_in_globals_moves_once_a_call():
    model = fx.fuse_parallel_linears(nn.Sequential(Gated(), Codebook(), Balanced()))
    for calls in (1, 2):
        model(torch.randn(2, WIDTH))
        assert model[1].codes[0] == 0.5**calls and [value.requires_grad for value in LOSSES.scale] == [True] * calls


def test_a_forward_that_differentiates():
    def compute_forces(m, x):
        return torch.autograd.grad(m.energy(x).square().sum(), x, create_graph=True)[0]

    model, reference = pair_with_copy(FunctionModule(compute_forces, energy=build_stack()))
    assert_outputs_and_grads_close(fx.fuse_parallel_linears(model), reference, torch.randn(3, WIDTH))
    assert fx.report(model).counts["fuse_parallel_linears"] == 2


def test_a_bad_input_does_not_switch_the_transform_off():
    model = fx.fuse_parallel_linears(Gated())
    model(torch.randn(2, WIDTH))
    with pytest.raises(RuntimeError):
        model(torch.randn(2, 2, WIDTH + 1))
    assert count_flops(model, torch.randn(2, 2, WIDTH)).matmuls == 2


def test_hooks_added_later_fire_forward_and_backward():
    model, reference = pair_with_copy(build_stack())
    x, fired = torch.randn(3, WIDTH), []
    fx.fuse_parallel_linears(model)(x)
    for module in (model, reference):
        module[0].gate.register_forward_pre_hook(lambda module, args: (args[0] * 2,))
        module[1].up.register_full_backward_hook(lambda module, *_: fired.append(module))
    assert_outputs_and_grads_close(model, reference, x)
    assert fired == [model[1].up, reference[1].up]


def test_a_model_that_needs_its_hook_to_run():
    model = nn.Sequential(build_stack())
    model[0].register_forward_pre_hook(lambda module, args: (args[0][:, :WIDTH],))
    assert count_flops(fx.fuse_parallel_linears(model), torch.randn(3, WIDTH + 2)).matmuls == 4


def test_blocks_added_later_are_transformed():
    model, x = fx.fuse_parallel_linears(build_stack()), torch.randn(3, WIDTH)
    model(x)
    model.append(Gated())
    model[0] = copy.deepcopy(model[1])
    assert count_flops(model, x).matmuls == 6


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("called", [False, True])
def test_copies_are_independent_and_still_transformed(duplicate, called):
    model, x = fx.fuse_parallel_linears(fx.apply_stochastic_residual(build_stack(), 0.5)), torch.randn(4, WIDTH)
    if called:
        model(x)
    duplicate = duplicate(model)
    assert_outputs_and_grads_close(duplicate, model, x)
    expected = run_forward_backward(duplicate, x)
    nn.init.zeros_(fx.restore(model)[0].down.weight)
    torch.testing.assert_close(run_forward_backward(duplicate, x), expected)
    assert fx.report(duplicate).counts == {"stochastic_residual": 2, "fuse_parallel_linears": 2}


def test_restore_removes_every_transform():
    model, reference = pair_with_copy(build_stack())
    x = torch.randn(4, WIDTH)
    fx.apply_aware_substitution(fx.apply_stochastic_residual(model, 0.5), "int4")(x)
    assert fx.restore(model) is model
    assert [vars(module).keys() for module in model.modules()] == [
        vars(module).keys() for module in reference.modules()
    ]
    assert_outputs_and_grads_close(model, reference, x)
    with pytest.raises(fx.TransformError, match="no transform"):
        fx.report(model)


def test_transforms_on_a_part_and_on_the_whole_combine():
    for part_first in (True, False):
        model = build_stack(3)
        steps = [lambda m: fx.apply_stochastic_residual(m[1], 0.5), fx.fuse_parallel_linears]
        for step in steps if part_first else steps[::-1]:
            step(model)
        model(torch.randn(4, WIDTH))
        assert fx.report(model).counts == {"stochastic_residual": 1, "fuse_parallel_linears": 3}


def test_new_settings_replace_the_old_and_overlaps_are_refused():
    model, x = Gated(), torch.randn(10, WIDTH)
    for rate in (0.2, 0.6):
        assert (fx.apply_stochastic_residual(model, rate)(x) == x).all(1).sum() == 10 * rate
    with pytest.raises(fx.TransformError, match="applied twice"):
        fx.apply_stochastic_residual(model, 0.3, exclude="norm")(x)


def test_report_before_capture_and_misspelt_patterns_are_errors():
    model = fx.fuse_parallel_linears(build_stack(), exclude="*.gaet")
    with pytest.raises(fx.TransformError, match="hasn't been captured"):
        fx.report(model)
    with pytest.raises(fx.NoMatchError, match=r"'\*\.gaet' names no module; did you mean '\d\.gate'"):
        fx.capture(model, torch.randn(2, WIDTH))


def test_identical_blocks_share_one_trace_also_under_inference_mode():
    architecture = ZOO["llama"]
    model, reference, batch = (
        architecture.build_model().eval(),
        architecture.build_model().eval(),
        architecture.make_batch(),
    )
    with torch.inference_mode():
        actual = fx.fuse_parallel_linears(model)(**batch, use_cache=False).logits
    torch.testing.assert_close(actual, reference(**batch).logits)
    assert len({id(layer.forward.cache_entries[0].trace) for layer in model.model.layers}) == 1
    architecture.compute_loss(model.train(), batch).backward()


def test_lazy_modules_are_refused_with_the_remedy():
    with pytest.raises(fx.TransformError, match=r"0\.weight has no shape yet"):
        fx.fuse_parallel_linears(nn.Sequential(nn.LazyLinear(WIDTH), Gated()))(torch.randn(2, 3))


def test_forward_keeps_its_signature():
    model = ZOO["llama"].build_model()
    before = inspect.signature(model.forward), inspect.getfullargspec(model.forward).varkw
    fx.fuse_parallel_linears(model)
    assert (inspect.signature(model.forward), inspect.getfullargspec(model.forward).varkw) == before


def test_threads_and_models_do_not_disturb_each_other():
    pairs = [fused(TRACEABLE[name]) for name in ("math", "autograd function")]

    def compare(index):
        model, reference = pairs[index % 2]
        x = torch.full((index % 3 + 1, index % 7 + 1, WIDTH), index / 9)
        torch.testing.assert_close(model(x), reference(x))

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(compare, range(60)))) == 60


def test_caches_are_bounded_and_hold_no_activations():
    model, _ = fused(lambda m, y: y * int(y.shape[0]))
    for size in range(2, MAX_CACHE_ENTRIES + 10):
        x = torch.randn(size, WIDTH)
        model(x)
    gone = weakref.ref(x)
    del x
    gc.collect()
    assert len(model.forward.cache_entries) == MAX_CACHE_ENTRIES and gone() is None


def test_memory_stays_flat_over_a_thousand_changing_shapes():
    model = fx.fuse_parallel_linears(fx.apply_stochastic_residual(build_stack(), 0.3))
    counts = []
    for step in range(1100):
        model(torch.randn(step % 7 + 1, step + 1, WIDTH)).sum().backward()
        if step in (99, 1099):
            gc.collect()
            counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 200


def test_a_model_on_meta_is_captured_and_trains_once_it_has_weights():
    architecture = ZOO["llama"]
    reference, batch = architecture.build_model(), architecture.make_batch()
    model = fx.fuse_parallel_linears(fx.apply_stochastic_residual(copy.deepcopy(reference).to("meta"), 0.5))
    fx.capture(model, {"input_ids": batch["input_ids"].to("meta")})
    assert fx.report(model).counts == {"stochastic_residual": 4, "fuse_parallel_linears": 4}
    model.to_empty(device="cpu").load_state_dict(reference.state_dict())
    model.model.rotary_emb = reference.model.rotary_emb
    torch.testing.assert_close(model.eval()(**batch).loss, reference.eval()(**batch).loss)


def test_torchs_own_transformer_is_transformed_on_its_fast_path_too():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0.0, batch_first=True), 2)
    x, padding = torch.randn(3, 5, WIDTH), torch.arange(5) >= torch.tensor([5, 3, 4])[:, None]
    trained = fx.apply_aware_substitution(model, "int4")(x, src_key_padding_mask=padding)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x, src_key_padding_mask=padding)[~padding], trained[~padding])


def test_a_module_that_a_forward_imports_gets_real_tensors(tmp_path, monkeypatch):
    def forward(m, x):
        import imported_late

        return x + m.f(x) * imported_late.GAIN

    (tmp_path / "imported_late.py").write_text("import torch\nGAIN = torch.ones(()) * 4\n")
    monkeypatch.syspath_prepend(tmp_path)
    model, reference = pair_with_copy(FunctionModule(forward, f=Gated()))
    fx.fuse_parallel_linears(model)(x := torch.randn(2, WIDTH))
    assert_outputs_and_grads_close(model, reference, x)
    assert sys.modules.pop("imported_late").GAIN.tolist() == 4


def test_models_that_share_an_activation_instance_keep_their_own_transforms():
    activation, x = nn.GELU(), torch.randn(4, WIDTH)
    first, second = (nn.Sequential(nn.Linear(WIDTH, WIDTH), activation) for _ in range(2))
    expected = second(x)
    fx.apply_aware_substitution(first, "int2")(x)
    torch.testing.assert_close(fx.fuse_parallel_linears(second, allow_no_match=True)(x), expected)
    fx.restore(first)
    assert fx.report(second).transforms == ("fuse_parallel_linears",)
