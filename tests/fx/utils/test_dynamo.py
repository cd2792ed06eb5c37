import pytest
import torch

from composer_fx.fx.utils import DynamoDisable, DynamoSkip, dynamo_disable, dynamo_skip


@pytest.mark.parametrize(
    ("decorator", "compiled"),
    [
        (dynamo_disable, {"tan"}),
        (dynamo_disable(), {"tan"}),
        (dynamo_skip, {"tan", "sin"}),
        (dynamo_skip(), {"tan", "sin"}),
    ],
)
def test_what_gets_compiled(decorator, compiled):
    seen = set()

    def backend(gm, _inputs):
        seen.update(node.target for node in gm.graph.nodes if node.op == "call_method")
        return gm

    def callee(x):
        return x.sin()

    @decorator
    def decorated(x):
        return callee(x.cos())

    torch.compiler.reset()
    x = torch.randn(3)
    assert torch.equal(torch.compile(lambda x: decorated(x.tan()), backend=backend)(x), x.tan().cos().sin())
    assert seen == compiled


@pytest.mark.parametrize(("decorator", "protocol"), [(dynamo_disable, DynamoDisable), (dynamo_skip, DynamoSkip)])
def test_decorators_accept_the_arguments_of_their_protocols(decorator, protocol):
    def add_one(x):
        return x + 1

    assert isinstance(decorator, protocol) and not isinstance(1, protocol)
    assert decorator(fn=add_one)(1) == decorator(fn=None)(add_one)(1) == 2
    assert decorator(add_one).__name__ == "add_one"
