"""Hooks, errors and statements that a graph can't represent directly."""

import copy
import logging

import pytest
import torch
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from composer_fx import fx
from composer_fx.fx.adapters import get_wrapped_child_name, is_sharded
from composer_fx.fx.errors import UnexpectedFallbackError
from composer_fx.fx.tracing import enable_strict_mode

PENDING_ERRORS = []


@torch.library.custom_op("composer_fx_tests::raise_pending_error", mutates_args=())
def raise_pending_error(x: torch.Tensor) -> torch.Tensor:
    if PENDING_ERRORS:
        raise PENDING_ERRORS.pop()
    return x.clone()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down, self.limit = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 8), 50.0

    def forward(self, x):
        return x + self.compute_branch(x)

    def compute_branch(self, x):
        return self.down(self.gate(x).relu() * self.up(x))


def create_models(block_type):
    original = nn.Sequential(block_type(), block_type())
    model = fx.fuse_parallel_linears(copy.deepcopy(original), allow_no_match=True)
    return original, fx.apply_stochastic_residual(model, drop_rate=0.0)


class FailingBlock(Block):
    def forward(self, x):
        return x + self.compute_branch(torch.ops.composer_fx_tests.raise_pending_error(x))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("injected"), MemoryError(), RuntimeError("CUDA error: busy")])
def test_transient_error_propagates_and_is_not_cached(error):
    (_, model), x = create_models(FailingBlock), torch.randn(4, 8)
    PENDING_ERRORS.append(error)
    with pytest.raises(type(error)):
        model(x)
    model(x)
    assert fx.report(model).counts["stochastic_residual"] == 2


def test_unknown_error_that_does_not_recur_is_not_cached():
    _, model = create_models(FailingBlock)
    PENDING_ERRORS.append(ValueError("injected"))
    model(torch.randn(4, 8))
    assert fx.report(model).counts["stochastic_residual"] == 2


class ProxyRejectingBlock(Block):
    def forward(self, x):
        if type(x) is not torch.Tensor:
            raise TypeError("x must be a plain tensor")
        return x + self.compute_branch(x)


def test_unexpected_fallback_is_logged_and_fails_in_strict_mode(caplog):
    model, x = fx.fuse_parallel_linears(ProxyRejectingBlock(), allow_no_match=True), torch.randn(4, 8)
    with enable_strict_mode(), pytest.raises(UnexpectedFallbackError, match="must be a plain tensor"):
        model(x)
    with enable_strict_mode(False), caplog.at_level(logging.INFO, "composer_fx"):
        model(x)
    assert 'raise TypeError("x must be a plain tensor")' in caplog.text


def test_strict_mode_keeps_the_error_for_invalid_inputs():
    with enable_strict_mode(), pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        create_models(Block)[1](torch.randn(4, 5))


def clamp_if_large(x):
    return x.clamp(-50, 50) if x.abs().max() > 50 else x


class CheckAfterAdd(Block):
    def forward(self, x):
        x = x + self.compute_branch(x)
        if self.training and x.abs().max() > self.limit:
            scale = x.abs().max()
            x = x / scale
        return x


class CheckInHelper(Block):
    def forward(self, x):
        x = clamp_if_large(x)
        return x + self.compute_branch(x)


class InPlaceCheck(Block):
    def forward(self, x):
        x = x + self.compute_branch(x)
        if float(x.detach().max()) > 50:
            x[x > 50] = 0
        return x


class DataWrite(Block):
    def forward(self, x):
        self.down.weight.data.mul_(0.9)
        return x + self.compute_branch(x)


class NoGradWrite(Block):
    def forward(self, x):
        gate = self.gate(x)
        with torch.no_grad():
            self.up.bias.add_(0.5)
        return x + self.down(gate.relu() * self.up(x))


@pytest.mark.parametrize("block_type", [CheckAfterAdd, CheckInHelper, InPlaceCheck, DataWrite, NoGradWrite])
def test_block_keeps_its_residual_around_a_value_check_or_parameter_write(block_type):
    original, model = create_models(block_type)
    for scale in (1, 100, 1):
        x = torch.randn(4, 8) * scale
        torch.testing.assert_close(model(x), original(x), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), original.state_dict())
    assert fx.report(model).counts["stochastic_residual"] == 2


@pytest.mark.parametrize("is_traced_first", [False, True])
def test_global_hook_receives_the_same_calls_as_in_the_original(is_traced_first):
    (original, model), x, calls = create_models(Block), torch.randn(4, 8), []

    def scale_output(module, args, output):
        calls.append(type(module))
        return output * 2

    if is_traced_first:
        model(x)
    with nn.modules.module.register_module_forward_hook(scale_output):
        expected, expected_calls = original(x), calls.copy()
        calls.clear()
        torch.testing.assert_close(model(x), expected)
    assert calls == expected_calls
    torch.testing.assert_close(model(x), original(x))


def test_flop_counter_measures_the_skipped_work():
    original, flop_counts = nn.Sequential(Block(), Block()), []
    for model in (original, fx.apply_stochastic_residual(copy.deepcopy(original), drop_rate=0.5)):
        with FlopCounterMode(display=False) as counter:
            model(torch.randn(64, 8))
        flop_counts.append(counter.get_total_flops())
    assert flop_counts[1] < 0.9 * flop_counts[0]


@pytest.mark.parametrize("is_traced_first", [False, True])
def test_recorded_outputs_match_the_original(is_traced_first):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        **sizes, num_hidden_layers=2, num_local_experts=4, vocab_size=32, attn_implementation="eager"
    )
    original, token_ids = transformers.MixtralForCausalLM(config).train(), torch.randint(32, (2, 6))
    model = fx.fuse_parallel_linears(copy.deepcopy(original))
    if is_traced_first:
        model(token_ids, labels=token_ids)
    names = ("router_logits", "attentions", "hidden_states")
    kwargs = {"labels": token_ids, **{f"output_{name}": True for name in names}}
    for _ in range(2):
        actual, expected = model(token_ids, **kwargs), original(token_ids, **kwargs)
        for name in ("loss", "aux_loss", *names):
            torch.testing.assert_close(actual[name], expected[name])


@pytest.mark.parametrize("name", ["base_layer", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"])
def test_child_name_does_not_make_a_module_a_wrapper(name):
    module = nn.Sequential()
    module.add_module(name, nn.Linear(8, 8))
    assert get_wrapped_child_name(module) is None and not is_sharded(module)
