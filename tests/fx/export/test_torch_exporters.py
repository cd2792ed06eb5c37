"""torch's own exporters keep the transforms, or say that they can't."""

import pytest
import torch
from torch import nn

from composer_fx import fx
from tests.fx.export.helpers import compute_relative_error, make_example_inputs
from tests.toys import WIDTH, Gated
from tests.zoo import ZOO

pytestmark = pytest.mark.filterwarnings("ignore")


def apply_transforms(model):
    fx.apply_aware_substitution(model, {"format": "int4", "sparsity": "2:4"}, "mxfp8_e4m3")
    return fx.apply_stochastic_residual(fx.fuse_parallel_linears(model))


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("exporter", ["export", pytest.param("trace", marks=pytest.mark.torchscript)])
def test_exported_output_matches_transformed_model(exporter, captured):
    model, x = apply_transforms(nn.Sequential(Gated(), Gated())).eval(), torch.randn(3, WIDTH)
    if captured:
        model(x)
    if exporter == "export":
        result = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},), strict=False).module()
    else:
        result = torch.jit.trace(model, (x,))
    x = torch.randn(5, WIDTH)
    torch.testing.assert_close(result(x), model(x))
    assert compute_relative_error(fx.restore(model)(x), result(x)) > 0.01


def test_torch_export_captures_transformers_model():
    model = fx.fuse_parallel_linears(fx.apply_aware_substitution(ZOO["bert"].build_model(), "int4")).eval()
    inputs = make_example_inputs(ZOO["bert"], 2, 6)
    exported = torch.export.export(model, (), inputs, strict=False).module()
    torch.testing.assert_close(exported(**inputs).logits, model(**inputs).logits)


def test_training_mode_raises():
    model, x = apply_transforms(nn.Sequential(Gated())), torch.randn(3, WIDTH)
    with pytest.raises(fx.TransformError, match=r"model\.eval\(\)"):
        torch.export.export(model, (x,), strict=False)


@pytest.mark.torchscript
def test_jit_script_raises():
    with pytest.raises(Exception, match=r"torch\.jit\.trace"):
        torch.jit.script(apply_transforms(nn.Sequential(Gated())).eval())
