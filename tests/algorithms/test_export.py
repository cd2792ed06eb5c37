import onnx
import pytest
import torch
from composer import Trainer
from composer.algorithms import EMA
from composer.models import ComposerClassifier, HuggingFaceModel
from composer.utils import export_for_inference
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from composer_fx import fx
from composer_fx.algorithms import AwareSubstitution, ExportModel, FuseParallelLinears, StochasticResidual
from tests.fx.export.helpers import compute_relative_error, count_ops, load_initializers, make_example_inputs, run_onnx
from tests.toys import WIDTH, Gated
from tests.zoo import ZOO

pytestmark = pytest.mark.filterwarnings("ignore")


def train_model(model, loader, *callbacks):
    algorithms = [
        FuseParallelLinears(),
        StochasticResidual(),
        AwareSubstitution("int4", {"format": "int8", "observer": "minmax"}),
    ]
    Trainer(
        model=model,
        train_dataloader=loader,
        max_duration="2ba",
        optimizers=torch.optim.SGD(model.parameters(), 0.1),
        algorithms=algorithms,
        callbacks=callbacks,
        run_name="run",
        device_train_microbatch_size=4,
        device="cpu",
        progress_bar=False,
    ).fit()
    return model.eval()


def train_classifier(*callbacks):
    loader = DataLoader(TensorDataset(torch.randn(8, WIDTH), torch.randint(WIDTH, (8,))), batch_size=4)
    return train_model(ComposerClassifier(nn.Sequential(Gated(), Gated()), WIDTH), loader, *callbacks)


def train_bert(*callbacks):
    model = HuggingFaceModel(ZOO["bert"].build_model(num_hidden_layers=1))
    return train_model(model, DataLoader([ZOO["bert"].make_batch()] * 2, batch_size=None), *callbacks)


def test_callback_exports_the_trained_module(tmp_path):
    model = train_classifier(ExportModel(f"{tmp_path}/{{run_name}}-{{batch}}.onnx", options={"external_data": True}))
    x = torch.randn(5, WIDTH)
    torch.testing.assert_close(run_onnx(tmp_path / "run-2.onnx", input=x)[0], model.module(x))
    assert count_ops(tmp_path / "run-2.onnx")["MatMulNBits"] == 4


def test_callback_writes_directory_for_load_pretrained(tmp_path):
    model, inputs = train_bert(ExportModel(tmp_path, "hf")), make_example_inputs(ZOO["bert"], 3, 7)
    assert torch.equal(fx.load_pretrained(tmp_path)(**inputs).logits, model(inputs).logits)


def test_invalid_configuration_raises_before_training(tmp_path):
    with pytest.raises(ValueError, match="format must be"):
        ExportModel(tmp_path, "tflite")
    with pytest.raises(TypeError, match="opsett"):
        ExportModel(tmp_path, options={"opsett": 21})
    with pytest.raises(fx.ExportError, match="needs a HuggingFaceModel"):
        train_classifier(ExportModel(tmp_path, "hf"))
    (tmp_path / "notes.txt").write_text("user data")
    with pytest.raises(fx.ExportError, match=r"notes\.txt exists"):
        train_classifier(ExportModel(tmp_path / "notes.txt"))


@pytest.mark.parametrize("saves_checkpoint", [False, True])
def test_callback_exports_ema_weights(saves_checkpoint, tmp_path):
    module, ema, path = nn.Linear(WIDTH, WIDTH), EMA(half_life="4ba"), tmp_path / "model.onnx"
    Trainer(
        model=ComposerClassifier(module, WIDTH),
        train_dataloader=DataLoader(TensorDataset(torch.randn(8, WIDTH), torch.randint(WIDTH, (8,))), batch_size=2),
        max_duration="1ep",
        optimizers=torch.optim.SGD(module.parameters(), 1.0),
        algorithms=[ema],
        callbacks=[ExportModel(path)],
        save_folder=str(tmp_path / "checkpoints") if saves_checkpoint else None,
        device="cpu",
        progress_bar=False,
    ).fit()
    assert ema.ema_weights_active == saves_checkpoint
    active, inactive = module.weight, ema.ema_model.named_parameters_dict["module.weight"]
    exported = torch.tensor(onnx.numpy_helper.to_array(load_initializers(path)["weight"]))
    assert torch.equal(exported, active if saves_checkpoint else inactive) and not torch.equal(active, inactive)


@pytest.mark.parametrize("save_format", ["onnx", pytest.param("torchscript", marks=pytest.mark.torchscript)])
def test_export_for_inference_keeps_transforms(save_format, tmp_path):
    model, path = train_classifier(), str(tmp_path / "model")
    batch = torch.randn(4, WIDTH), torch.zeros(4, dtype=torch.long)
    export_for_inference(model, save_format, path, sample_input=(batch,))
    if save_format == "onnx":  # only some versions of torch drop the unused labels
        actual = run_onnx(
            path, **{value.name: part for value, part in zip(onnx.load(path).graph.input, batch, strict=False)}
        )[0]
    else:
        actual = torch.jit.load(path)(batch)
    torch.testing.assert_close(actual, model(batch))
    assert compute_relative_error(fx.restore(model)(batch), actual) > 0.005


def test_export_for_inference_accepts_hugging_face_model(tmp_path):
    model, path, inputs = train_bert(), str(tmp_path / "model.onnx"), make_example_inputs(ZOO["bert"], 3, 7)
    export_for_inference(model, "onnx", path, sample_input=(inputs, {}))
    assert compute_relative_error(run_onnx(path, **inputs)[0], model(inputs).logits) < 1e-3
