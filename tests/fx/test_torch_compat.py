"""The behavior of torch's private names that the package relies on."""

import inspect
import re
from pathlib import Path

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from composer_fx.fx import _torch_compat as compat

ROOT = Path(__file__).parents[2]


def test_no_other_module_names_a_private_torch_module():
    pattern = re.compile(r"(?<![\w\"'`])torch(\.\w+)*\._[^_]|from torch\S* import _")
    paths = [
        path for name in ("fx", "algorithms", "configs", "cli", "integrations") for path in ROOT.glob(f"{name}/**/*.py")
    ]
    assert [path.name for path in paths if pattern.search(path.read_text(encoding="utf-8"))] == ["_torch_compat.py"]


def test_dispatch_modes_are_counted_and_can_be_disabled():
    real = torch.ones(2)
    assert compat.get_active_fake_mode() is None and compat.get_dispatch_mode_count() == 0
    with compat.FakeTensorMode() as mode:
        fake = mode.from_tensor(real)
        assert isinstance(fake, compat.FakeTensor) and isinstance(mode, compat.TorchDispatchMode)
        assert compat.get_active_fake_mode() is mode and compat.get_dispatch_mode_count() == 1
        assert compat.get_fake_tensor_sources(mode)[id(fake)] is real
        for context in (compat.unset_fake_temporarily, compat.disable_dispatch_modes):
            with context():
                assert type(torch.ones(2)) is torch.Tensor


def test_function_modes_are_listed_and_can_be_disabled():
    class ConstantMode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return "intercepted"

    with ConstantMode() as mode:
        assert compat.get_current_function_mode() is mode and compat.get_function_mode_stack() == [mode]
        for context in (compat.pop_function_mode_temporarily, compat.DisableTorchFunction):
            with context():
                assert torch.ones(()).item() == 1
    with torch.device("cpu"):
        assert isinstance(compat.get_current_function_mode(), compat.DeviceContext)


def test_tracers_and_transforms_are_detected():
    def record_state(x):
        states.append((compat.is_proxy_tracing(), compat.are_functorch_transforms_active()))
        return x * 2

    states = []
    for function in (record_state, make_fx(record_state), torch.vmap(record_state)):
        function(torch.ones(2))
    assert states == [(False, False), (True, False), (False, True)]
    assert compat.get_jit_tracing_state() is None and compat.is_forward_grad_enabled()


def test_backward_id_is_negative_outside_backward():
    x, ids = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: ids.append(compat.get_current_backward_id()))
    (x * 2).backward()
    assert compat.get_current_backward_id() < 0 <= ids[0]


def test_storage_use_count_follows_views():
    tensor = torch.ones(4)
    storage = tensor.untyped_storage()
    count = compat.get_storage_use_count(storage._cdata)
    view = tensor[1:]
    assert compat.get_storage_use_count(storage._cdata) == count + 1 and view.numel() == 3


def test_pytree_functions_reach_nested_tensors():
    assert compat.tree_leaves(compat.tree_map_only(int, str, {"a": [1, 2.0]})) == ["1", 2.0]


def test_op_classes_and_module_methods():
    assert isinstance(torch.ops.aten.add, compat.OpOverloadPacket)
    assert isinstance(compat.CPU_FLASH_ATTENTION.default, compat.OpOverload)
    assert list(inspect.signature(compat.CONV2D_FORWARD).parameters) == ["self", "input", "weight", "bias"]
    assert f".{compat.REPLICATE_METHOD_NAME}()" in inspect.getsource(nn.parallel.replicate)


def test_comptime_reads_locals_while_compiling():
    comptime, values = compat.get_comptime(), []

    def read_local(context):
        values.append(compat.get_comptime_variable(context, "scale").as_python_constant())

    def multiply(x):
        scale = 3
        comptime(read_local)
        return x * scale

    torch.compile(multiply, backend="eager", fullgraph=True)(torch.ones(2))
    assert values == [3]
