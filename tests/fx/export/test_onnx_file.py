import logging
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest
import torch
import torch.nn.functional as F
from onnxscript import opset21 as op
from torch import nn

from composer_fx import fx
from composer_fx.fx.export.onnx import builder
from tests.fx.export.helpers import count_ops, run_onnx
from tests.toys import WIDTH, FunctionModule, Gated, build_mlp


def test_export_preserves_model_state_and_omits_stochastic_depth(tmp_path):
    model = nn.Sequential(Gated(), nn.BatchNorm1d(WIDTH), nn.Dropout(0.5), Gated())
    model.lock = threading.Lock()
    fx.fuse_parallel_linears(fx.apply_stochastic_residual(model, 0.5))
    model(x := torch.randn(6, WIDTH))
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    report, rng = str(fx.report(model)), torch.get_rng_state()

    path = fx.export_onnx(model, (x[:1],), tmp_path / "new" / "model.onnx")

    assert all(item.training for item in model.modules()) and all(item.requires_grad for item in model.parameters())
    assert str(fx.report(model)) == report and torch.equal(torch.get_rng_state(), rng)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert count_ops(path)["Gemm"] == 4  # of six linears
    assert set(count_ops(path)) <= {
        "LayerNormalization",
        "Concat",
        "Gemm",
        "Split",
        "Relu",
        "Mul",
        "Add",
        "BatchNormalization",
    }
    assert __file__.encode() not in path.read_bytes() and b"toys.py" not in path.read_bytes()
    torch.testing.assert_close(run_onnx(path, input=x)[0], model.eval()(x))


def test_failed_verification_keeps_existing_file(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_text("the last good one")
    fixed_shape_dispatcher = {"aten::tanh": lambda x: op.Reshape(op.Tanh(x), [3, 12])}
    for dispatcher, message in (
        ({"aten::tanh": lambda x: op.Sigmoid(x)}, "off by"),
        (fixed_shape_dispatcher, r"\(4, 8\)"),
    ):
        with pytest.raises(fx.ExportError, match=message):
            fx.export_onnx(build_mlp(), (torch.randn(3, WIDTH),), path, dispatcher=dispatcher)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["the last good one"]


@pytest.mark.parametrize("transformed", [False, True])
def test_size_dependent_branch_raises_unless_axis_is_static(transformed, tmp_path):
    def forward(self, x):
        hidden = self.net(x)
        return hidden * 2 if hidden.shape[1] > 40 else hidden

    model, x = FunctionModule(forward, net=build_mlp()), torch.randn(2, 5, WIDTH)
    if transformed:
        fx.apply_aware_substitution(model, "int8")
    with pytest.raises(fx.ExportError, match=r"41, 8\).*dynamic_axes"):
        fx.export_onnx(model, (x,), tmp_path / "model.onnx")
    if not transformed:
        path = fx.export_onnx(model, (x,), tmp_path / "model.onnx", dynamic_axes={"input_0": {0: "rows"}})
        sizes = onnx.load(path).graph.input[0].type.tensor_type.shape.dim
        assert [dim.dim_param or dim.dim_value for dim in sizes] == ["rows", 5, WIDTH]


def test_data_dependent_branch_error_names_module(tmp_path):
    model = nn.Sequential(build_mlp(), FunctionModule(lambda self, x: x if x.sum() > 0 else -x))
    with pytest.raises(fx.ExportError, match=r"can't capture 1 \(.*toys.py"):
        fx.export_onnx(model, (torch.randn(2, WIDTH),), tmp_path / "model.onnx")


def test_fully_masked_query_returns_zeros(tmp_path):
    model = FunctionModule(lambda self, x, mask: F.scaled_dot_product_attention(x, x, x, attn_mask=mask))
    x, mask = torch.randn(2, 2, 4, 8), torch.ones(2, 1, 4, 4).tril(-1).bool()
    path = fx.export_onnx(model, {"x": x, "mask": mask}, tmp_path / "model.onnx")
    torch.testing.assert_close(run_onnx(path, x=x, mask=mask)[0], model(x, mask))


def test_weights_above_protobuf_limit_use_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "PROTOBUF_LIMIT", 10_000)
    model, x = nn.Linear(64, 64), torch.randn(2, 64)
    path = fx.export_onnx(model, (x,), tmp_path / "model.onnx")
    assert path.stat().st_size < 2000 and (tmp_path / "model.onnx.data").stat().st_size >= 64 * 64 * 4
    torch.testing.assert_close(run_onnx(path, input=x)[0], model(x))


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ((torch.randn(2, 3),), {}, "fails on the example inputs"),
        ((torch.randn(2, WIDTH),) * 2, {}, "don't fit Sequential.forward"),
        ((object(),), {}, "ONNX can't hold"),
        ((torch.randn(2, WIDTH),), {"dynamic_axes": {"x": [0]}}, "the inputs are input"),
        ((torch.randn(2, WIDTH),), {"retriever": {"0.bias": torch.ones(1)}}, r"0.bias shape \(1,\)"),
    ],
)
def test_invalid_arguments_raise(inputs, options, message, tmp_path):
    with pytest.raises(fx.ExportError, match=message):
        fx.export_onnx(build_mlp(), inputs, tmp_path / "model.onnx", **options)


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
def test_unrelated_file_is_not_overwritten(name, tmp_path):
    (tmp_path / name).write_text("user data")
    with pytest.raises(fx.ExportError, match=f"{name} exists"):
        fx.export_onnx(nn.Linear(64, 64), (torch.randn(2, 64),), tmp_path / "model.onnx", external_data=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["user data"]


def test_previous_export_is_replaced_with_its_external_data(tmp_path):
    path, x = tmp_path / "model.onnx", torch.randn(2, 64)
    path.touch()  # as tempfile.mkstemp does
    for external_data, file_count in ((True, 2), (True, 2), (False, 1)):
        model = nn.Linear(64, 64)
        fx.export_onnx(model, (x,), path, external_data=external_data)
        torch.testing.assert_close(run_onnx(path, input=x)[0], model(x))
        assert len(list(tmp_path.iterdir())) == file_count


def test_axis_that_cannot_be_verified_becomes_static(tmp_path):
    def forward(self, x, index):
        # Like transformers' input checks, this one is skipped during export.
        if not torch.compiler.is_exporting() and index.shape[1] != 5:
            raise ValueError("unsupported length")
        return x.gather(1, index)

    inputs = {"x": torch.randn(2, 5), "index": torch.zeros(2, 5, dtype=torch.long)}
    with pytest.warns(UserWarning, match="axis 1 of .* is fixed at 5"):
        path = fx.export_onnx(FunctionModule(forward), inputs, tmp_path / "model.onnx")
    for value in onnx.load(path).graph.input:
        batch_dim, length_dim = value.type.tensor_type.shape.dim
        assert batch_dim.dim_param and length_dim.dim_value == 5


def test_native_types_names_the_required_onnx_version(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx.defs, "onnx_opset_version", lambda: 23)  # as in onnx 1.18
    with pytest.raises(fx.ExportError, match=r"onnx 1\.19"):
        fx.export_onnx(build_mlp(), (torch.randn(2, WIDTH),), tmp_path / "model.onnx", native_types=True)


def test_export_suppresses_only_the_output_of_its_thread(tmp_path, capsys, caplog):
    def write_output(text):
        print(text, file=sys.stderr)
        logging.getLogger(__name__).error(text)
        warnings.warn(text, stacklevel=1)

    def forward(self, x):
        if torch.compiler.is_exporting():
            write_output("exporting thread")
            with ThreadPoolExecutor() as executor:
                executor.submit(write_output, "other thread").result()
        return x.relu()

    with pytest.warns(UserWarning, match="other thread") as records:
        fx.export_onnx(FunctionModule(forward), (torch.randn(2, 3),), tmp_path / "model.onnx")
    for output in (capsys.readouterr().err, caplog.text, str([record.message for record in records])):
        assert "other thread" in output and "exporting thread" not in output


def test_missing_extra_raises_on_first_use():
    code = "import sys; sys.modules['onnx'] = None; from composer_fx import fx; print('ok'); fx.export_onnx"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "ok\n" and "pip install 'composer-fx[export]'" in result.stderr
