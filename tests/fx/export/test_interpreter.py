import copy
from collections import Counter

import onnx
import onnx_ir as ir
import pytest
import torch
from onnxscript import opset21 as op
from torch import nn

from composer_fx import fx
from tests.fx.export.helpers import load_initializers, make_example_inputs, run_onnx
from tests.toys import WIDTH, FunctionModule, Gated, build_linear, build_mlp
from tests.zoo import ZOO


@torch.library.custom_op("composer_fx_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return 3 * x


triple.register_fake(torch.empty_like)


def count_function_calls(nodes):
    return Counter(node.op_type for node in nodes if node.domain)


def test_converts_bare_graph_with_custom_parameter_names():
    model, x = build_mlp(), torch.randn(3, WIDTH)
    graph = torch.fx.Tracer().trace(model)
    weights = {f"encoder.{name}": 2 * tensor for name, tensor in model.state_dict().items()}
    builder = fx.GraphBuilder(18)
    interpreter = fx.DynamoInterpreter(
        builder, weights.get, example_inputs=(x,), module_name="encoder", parameter_naming=lambda name: name.upper()
    )
    interpreter.register_named_modules(None, None, dict(model.named_modules()))
    interpreter.run(graph)

    assert builder.opset == 18
    assert set(builder.initializers) == {name.upper() for name in weights}
    model.load_state_dict({name.removeprefix("encoder."): tensor for name, tensor in weights.items()})
    x = torch.randn(5, WIDTH)
    torch.testing.assert_close(run_onnx(builder.to_onnx(), input=x)[0], model(x))


def test_converts_exported_program():
    model, x = build_mlp().eval(), torch.randn(3, WIDTH)
    builder = fx.DynamoInterpreter(fx.GraphBuilder()).run(torch.export.export(model, (x,)))
    assert set(builder.initializers) == set(model.state_dict())
    torch.testing.assert_close(run_onnx(builder.to_onnx(), input=x)[0], model(x))


def test_unknown_op_raises_until_converter_is_registered(tmp_path):
    model = nn.Sequential(build_linear(), nn.Sequential(FunctionModule(lambda self, x: triple(x).tanh())))
    x, path = torch.randn(3, WIDTH), tmp_path / "model.onnx"
    with pytest.raises(fx.ExportError, match=r"composer_fx_tests.triple.default in module 1\.0 .*fx\.Dispatcher"):
        fx.export_onnx(model, (x,), path)
    assert not list(tmp_path.iterdir())

    dispatcher = fx.Dispatcher({triple: lambda x: op.Mul(x, 3.0)})
    dispatcher.register("aten::tanh")(lambda x: op.Div(op.Sinh(x), op.Cosh(x)))
    kinds = {node.op_type for node in onnx.load(fx.export_onnx(model, (x,), path, dispatcher=dispatcher)).graph.node}
    assert "Sinh" in kinds and "Tanh" not in kinds
    with pytest.raises(ValueError, match="not a torch op"):
        fx.Dispatcher({"aten::no_such_op": op.Abs})


@pytest.mark.parametrize("optimize", [False, True])
def test_identical_blocks_share_one_function_with_nested_functions(optimize, tmp_path):
    model = fx.apply_aware_substitution(nn.Sequential(Gated(), Gated(), Gated()), "int4", exclude="2")
    path = fx.export_onnx(
        model,
        (torch.randn(2, 5, WIDTH),),
        tmp_path / "model.onnx",
        preserved_modules={Gated, nn.LayerNorm},
        aten_as_function=["aten::relu"],
        optimize_submodules=optimize,
        matmul_nbits=False,
    )
    exported = onnx.load(path)
    functions = {function.name: function for function in exported.functions}
    assert [(node.name, node.op_type) for node in exported.graph.node if node.domain] == [
        ("0", "Gated"),
        ("1", "Gated"),
        ("2", "Gated_2"),
    ]
    assert set(functions) == {"Gated", "Gated_2", "LayerNorm", "aten_relu_default"}
    assert count_function_calls(functions["Gated"].node) == {"LayerNorm": 1, "aten_relu_default": 1}
    assert sum(node.op_type == "Transpose" for node in functions["Gated"].node) == 3


def test_transformers_layers_share_one_function(tmp_path):
    model = fx.fuse_parallel_linears(ZOO["llama"].build_model())
    layer = model.model.layers[0]
    path = fx.export_onnx(
        model,
        make_example_inputs(ZOO["llama"], 2, 10),
        tmp_path / "model.onnx",
        preserved_modules=[type(layer), type(layer.self_attn), type(layer.mlp)],
        submodule_naming=lambda path, module: path.rpartition(".")[2].replace("0", "layer"),
        optimize_submodules=True,
    )
    exported = onnx.load(path)
    functions = {function.name: function for function in exported.functions}
    assert set(functions) == {"layer", "self_attn", "mlp"}
    assert count_function_calls(exported.graph.node) == {"layer": 2}
    assert count_function_calls(functions["layer"].node) == {"self_attn": 1, "mlp": 1}
    assert sum(node.op_type == "MatMul" for node in functions["mlp"].node) == 2  # gate and up stay fused
    assert set(model.state_dict()) <= set(load_initializers(path))


def test_model_on_meta_exports_from_a_checkpoint(tmp_path):
    architecture = ZOO["llama"]
    model = architecture.build_model(num_hidden_layers=1, tie_word_embeddings=True).eval()
    with torch.device("meta"):
        empty = type(model)(copy.deepcopy(model.config))
    ids, path = torch.randint(90, (2, 6)), tmp_path / "model.onnx"
    with pytest.raises(fx.ExportError, match=r"meta device.*embed_tokens.weight"):
        fx.export_onnx(empty, {"input_ids": ids}, path)

    fx.export_onnx(empty, {"input_ids": ids}, path, retriever=model.state_dict())
    torch.testing.assert_close(run_onnx(path, input_ids=ids)[0], model(ids).logits)
    assert "model.embed_tokens.weight" in load_initializers(path) and "lm_head.weight" not in load_initializers(path)
    assert all(tensor.is_meta for tensor in empty.parameters())


class Nested(nn.Module):
    def forward(self, pair, extras, scale=2.0, shift=None):
        total = (pair[0] + pair[1] * extras["gain"]) * scale + shift
        return {"total": total, "parts": (pair[0], total.sum(1)), "nothing": None}


def test_nested_inputs_and_default_values(tmp_path):
    a, b, gain = torch.randn(3, 2, 4).unbind()
    inputs, shift = ([a, b], {"gain": gain}), torch.tensor(0.5)
    path = fx.export_onnx(Nested(), inputs, tmp_path / "model.onnx", default_values={"scale": 3.0, "shift": shift})

    graph = onnx.load(path).graph
    assert [tensor.name for tensor in graph.input] == ["pair_0", "pair_1", "gain", "shift"]
    assert [tensor.name for tensor in graph.output] == ["total", "parts_0", "parts_1"]
    flat = fx.DynamoInterpreter(fx.GraphBuilder()).flatten_inputs(inputs)
    feed = dict(zip(["pair_0", "pair_1", "gain"], flat, strict=True))
    torch.testing.assert_close(run_onnx(path, **feed)[0], (a + b * gain) * 3 + 0.5)
    torch.testing.assert_close(run_onnx(path, **feed, shift=torch.tensor(0.0))[0], (a + b * gain) * 3)


def test_add_aten_as_function_adds_one_function_for_equal_calls():
    builder = fx.GraphBuilder()
    builder.graph.inputs.append(ir.val("x", ir.DataType.FLOAT, [3]))
    interpreter = fx.DynamoInterpreter(builder)
    output_type = {"dtype": ir.DataType.FLOAT, "shape": [3]}

    def scale_relu(x, factor):
        return op.Mul(op.Relu(x), factor)

    once = interpreter.add_aten_as_function("scaled", scale_relu, output_type, ["once"], ["x"], {"factor": 2.0})
    assert interpreter.add_aten_as_function("scaled", scale_relu, output_type, ["twice"], [once, 2.0], {}) == "twice"
    builder.graph.outputs.extend(builder.graph[-1].outputs)
    assert list(builder.functions) == [("aten", "scaled", "")]
    assert run_onnx(builder.to_onnx(), x=torch.tensor([-1.0, 1.0, 2.0]))[0].tolist() == [0, 4, 8]


def test_submodule_names_are_unique_and_shared_with_a_child_interpreter():
    parent, child = fx.DynamoInterpreter(fx.GraphBuilder()), fx.DynamoInterpreter(fx.GraphBuilder())
    parent.register_named_modules(None, {Gated}, {})
    child.register_named_modules(parent, None, {})
    names = [
        interpreter.get_submodule_name(path, Gated())
        for interpreter, path in ((parent, "a"), (child, "b"), (child, "a"))
    ]
    assert names == ["Gated", "Gated_2", "Gated"] and child.preserved_modules == (Gated,)
