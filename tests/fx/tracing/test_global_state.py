"""A transformed model reads and writes state outside itself as its original code does."""

# ruff: noqa: F821 (`reset_globals` defines the variables)

import contextvars
import copy
import dataclasses
import functools
import os
import sys
import types
from collections import defaultdict, deque

import numpy as np
import pytest
import torch
from torch import nn

from composer_fx import fx


@dataclasses.dataclass(slots=True)
class SlotConfig:
    scale: float = 1.0


class Settings:
    scale = 1.0
    call_count = 0

    def __init__(self):
        self.rates = {"scale": 1.0}
        self.losses = []

    def get_scale(self):
        return self.rates["scale"]

    @property
    def global_scale(self):
        return SCALE

    def add_loss(self, loss):
        self.losses.append(loss)


def reset_globals():
    globals().update(
        SCALE=1.0,
        CONFIG={"scale": 1.0, "step": 0, "nested": [{"scale": 1.0}]},
        NAMESPACE=types.SimpleNamespace(scale=1.0),
        SLOTS=SlotConfig(),
        SETTINGS=Settings(),
        TENSOR=torch.ones(()),
        ARRAY=np.ones(2),
        ACTIVATION=torch.relu,
        CONTEXT=contextvars.ContextVar("scale", default=1.0),
        LOSSES=[],
        QUEUE=deque(),
        LOSSES_BY_NAME=defaultdict(list),
    )
    Settings.scale, Settings.call_count, Gate.class_scale, Gate.class_losses = 1.0, 0, 1.0, []


class Gate(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.gate, self.value, self.function = nn.Linear(8, 8), nn.Linear(8, 8), function

    def forward(self, x):
        return x + self.function(self, self.gate(x)) * self.value(x)

    def get_class_scale(self):
        return self.class_scale


@pytest.fixture(autouse=True)
def global_state(monkeypatch):
    monkeypatch.setenv("TEST_SCALE", "1")
    reset_globals()


def get_scale():
    return SCALE


def get_scale_indirectly():
    return get_scale()


def get_config():
    return NAMESPACE


def import_scale():
    from tests.fx.tracing.test_global_state import SCALE

    return SCALE


def increment_scale():
    global SCALE
    SCALE += 1


def set_global(name, value):
    return lambda: globals().update({name: value})


def create_closure_case():
    scale = 1.0

    def update_scale():
        nonlocal scale
        scale += 2

    return lambda _, x: x * scale, update_scale


READ_CASES = {
    "helper": (lambda _, x: x * get_scale_indirectly(), set_global("SCALE", 3.0)),
    "dict": (lambda _, x: x * CONFIG["scale"], lambda: CONFIG.update(scale=3.0)),
    "dict_get": (lambda _, x: x * CONFIG.get("extra", 1.0), lambda: CONFIG.update(extra=3.0)),
    "nested": (lambda _, x: x * CONFIG["nested"][-1]["scale"], lambda: CONFIG["nested"][0].update(scale=3.0)),
    "object": (lambda _, x: x * NAMESPACE.scale, lambda: setattr(NAMESPACE, "scale", 3.0)),
    "returned_object": (lambda _, x: x * get_config().scale, lambda: setattr(NAMESPACE, "scale", 3.0)),
    "new_attribute": (lambda _, x: x * getattr(NAMESPACE, "extra", 1.0), lambda: setattr(NAMESPACE, "extra", 3.0)),
    "slots": (lambda _, x: x * SLOTS.scale, lambda: setattr(SLOTS, "scale", 3.0)),
    "method": (lambda _, x: x * SETTINGS.get_scale(), lambda: SETTINGS.rates.update(scale=3.0)),
    "property": (lambda _, x: x * SETTINGS.global_scale, set_global("SCALE", 3.0)),
    "class": (lambda _, x: x * Settings.scale, lambda: setattr(Settings, "scale", 3.0)),
    "shadowed_class": (lambda _, x: x * SETTINGS.scale, lambda: setattr(SETTINGS, "scale", 3.0)),
    "own_class": (lambda self, x: x * self.get_class_scale(), lambda: setattr(Gate, "class_scale", 3.0)),
    "type_of_self": (lambda self, x: x * type(self).class_scale, lambda: setattr(Gate, "class_scale", 3.0)),
    "tensor_rebound": (lambda _, x: x * TENSOR, set_global("TENSOR", torch.tensor(3.0))),
    "tensor_mutated": (lambda _, x: x * (TENSOR + 1), lambda: TENSOR.fill_(3)),
    "tensor_item": (lambda _, x: x * TENSOR.item(), lambda: TENSOR.fill_(3)),
    "tensor_float": (lambda _, x: x * float(TENSOR), lambda: TENSOR.fill_(3)),
    "array": (lambda _, x: x * float(ARRAY[0]), lambda: ARRAY.fill(3)),
    "function": (lambda _, x: ACTIVATION(x), set_global("ACTIVATION", torch.tanh)),
    "closure": create_closure_case(),
    "partial": (functools.partial(lambda _, x, getter: x * getter(), getter=get_scale), set_global("SCALE", 3.0)),
    "context_variable": (lambda _, x: x * CONTEXT.get(), lambda: CONTEXT.set(3.0)),
    "environment": (lambda _, x: x * float(os.environ["TEST_SCALE"]), lambda: os.environ.update(TEST_SCALE="3")),
    "getenv": (lambda _, x: x * float(os.getenv("TEST_SCALE")), lambda: os.environ.update(TEST_SCALE="3")),
    "import": (lambda _, x: x * import_scale(), set_global("SCALE", 3.0)),
}


def create_models(function):
    original = nn.Sequential(Gate(function), Gate(function))
    model = copy.deepcopy(original)
    for block in model:
        block.function = function
    return original, fx.fuse_parallel_linears(model, allow_no_match=True)


@pytest.mark.parametrize("name", READ_CASES)
def test_output_follows_changed_global_state(name):
    function, update_state = READ_CASES[name]
    (original, model), x = create_models(function), torch.randn(4, 8)
    initial_output = model(x)
    update_state()
    assert not torch.allclose(original(x), initial_output)
    torch.testing.assert_close(model(x), original(x))
    assert fx.report(model).counts["fuse_parallel_linears"] == (0 if name == "tensor_float" else 2)


def test_unread_dict_entry_causes_no_retrace():
    _, model = create_models(lambda _, x: x * CONFIG["scale"])
    model(torch.randn(4, 8))
    called_names = set()
    CONFIG["step"] += 1
    sys.setprofile(lambda frame, *_: called_names.add(frame.f_code.co_name))
    try:
        model(torch.randn(4, 8))
    finally:
        sys.setprofile(None)
    assert "check_guards" in called_names and "trace_call" not in called_names


def save_loss(loss):
    LOSSES.append(loss)


WRITE_CASES = {
    "list": (lambda _, loss: save_loss(loss), lambda: LOSSES),
    "deque": (lambda _, loss: QUEUE.append(loss), lambda: list(QUEUE)),
    "defaultdict": (lambda _, loss: LOSSES_BY_NAME["a"].append(loss), lambda: LOSSES_BY_NAME["a"]),
    "method": (lambda _, loss: SETTINGS.add_loss(loss), lambda: SETTINGS.losses),
    "new_attribute": (lambda _, loss: setattr(get_config(), "loss", loss), lambda: NAMESPACE.loss),
    "class_list": (lambda self, loss: self.class_losses.append(loss), lambda: Gate.class_losses),
    "class_counter": (lambda *_: setattr(Settings, "call_count", Settings.call_count + 1), lambda: Settings.call_count),
    "global_statement": (lambda *_: increment_scale(), lambda: SCALE),
    "tensor": (lambda _, loss: TENSOR.add_(loss.detach()), lambda: TENSOR),
}


@pytest.mark.parametrize("name", WRITE_CASES)
def test_writes_to_global_state_match_the_original(name):
    write_state, read_state = WRITE_CASES[name]

    def record_loss(module, hidden):
        write_state(module, hidden.abs().mean())
        return hidden

    x, states = torch.randn(4, 8), []
    for model in create_models(record_loss):
        reset_globals()
        for _ in range(3):
            model(x)
        states.append(read_state())
    torch.testing.assert_close(states[1], states[0])
    assert fx.report(model).untraced


def test_parent_sums_the_losses_that_its_block_appended():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([Gate(lambda _, hidden: save_loss(hidden.abs().mean()) or hidden)])

        def forward(self, x):
            loss = self.blocks[0](x).mean() + sum(LOSSES)
            LOSSES.clear()
            return loss

    original = Model()
    model = fx.fuse_parallel_linears(copy.deepcopy(original), allow_no_match=True)
    for x in torch.randn(3, 4, 8):
        torch.testing.assert_close(model(x), original(x))


def test_block_keeps_its_residual_around_an_auxiliary_loss():
    class Block(Gate):
        def forward(self, x):
            hidden = self.gate(x).relu()
            save_loss(hidden.abs().mean())
            return x + self.value(hidden)

    original = nn.Sequential(Block(None), Block(None))
    model = fx.apply_stochastic_residual(copy.deepcopy(original), drop_rate=0.5)
    for shape in [(8, 8), (8, 8), (8, 3, 8)]:  # the last shape causes a retrace
        x = torch.randn(shape)
        LOSSES.clear()
        original(x), model(x)
        assert len(LOSSES) == 4 and LOSSES[2].requires_grad
        torch.testing.assert_close(LOSSES[2], LOSSES[0])
    assert fx.report(model).counts["stochastic_residual"] == 2
