"""Each transform against the untransformed model, on every architecture of the catalog."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from composer_fx import fx
from tests.zoo import assert_loss_and_gradients_close, compute_loss_and_gradients

pytestmark = pytest.mark.filterwarnings("ignore")
BATCH_SHAPES = [(4, 12), (3, 9)]


def assert_models_agree(architecture, model, reference):
    for seed, shape in enumerate(BATCH_SHAPES):
        batch = architecture.make_batch(*shape)
        assert_loss_and_gradients_close(
            *(compute_loss_and_gradients(architecture, module, batch, seed) for module in (model, reference))
        )


def test_neutral_settings_are_exact(architecture):
    model, reference = architecture.build_model(), architecture.build_model()
    fx.fuse_parallel_linears(model, allow_no_match=True)
    fx.apply_stochastic_residual(model, drop_rate=0.0)
    fx.apply_aware_substitution(model, weights="fp32", activations="fp32")  # edits the graphs and rounds nothing
    assert_models_agree(architecture, model, reference)
    assert list(model.state_dict()) == list(reference.state_dict())


def test_residual_count_matches_config_and_skipping_equals_masking(architecture):
    skipping, masking = architecture.build_model(), architecture.build_model()
    for module in (*skipping.modules(), *masking.modules()):
        if isinstance(module, nn.modules.batchnorm._BatchNorm):  # its statistics would come from the kept samples
            module.eval()
    fx.apply_stochastic_residual(skipping, drop_rate=0.5)
    fx.apply_stochastic_residual(masking, drop_rate=0.5, skip_compute=False)
    assert_models_agree(architecture, skipping, masking)
    report = fx.report(skipping)
    assert report.counts["stochastic_residual"] == architecture.get_residual_count(skipping), str(report)


class FloatWeightRecorder(TorchDispatchMode):
    """Records the matrix parameters whose own storage, not a quantized copy, reaches a matmul or a convolution."""

    PRODUCT_OPS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "_grouped_mm", "grouped_mm_fallback", "convolution"}

    def __init__(self, model):
        super().__init__()
        self.names_by_storage, self.float_weights = {}, set()
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if parameter.dim() > 1:
                self.names_by_storage.setdefault(parameter.untyped_storage().data_ptr(), []).append(name)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in self.PRODUCT_OPS:
            for tensor in filter(torch.is_tensor, args):
                self.float_weights.add(tuple(self.names_by_storage.get(tensor.untyped_storage().data_ptr(), ())))
        return func(*args, **(kwargs or {}))


def test_every_float_weight_is_reported(architecture):
    model = fx.apply_aware_substitution(architecture.build_model(), weights="int8")
    batch = architecture.make_batch()
    architecture.compute_loss(model, batch).backward()
    with FloatWeightRecorder(model) as recorder:
        architecture.compute_loss(model, batch)
    report = fx.report(model)
    skipped_sites = [site for site in report.sites if not site.changed]

    def is_reported(name):
        module_path = name.rpartition(".")[0]
        return any(
            name in site.name + site.detail or site.name.partition(":")[0] in (name, module_path)
            for site in skipped_sites
        )

    assert report.counts["aware_substitution"] > 0
    assert [names for names in recorder.float_weights if names and not any(map(is_reported, names))] == [], str(report)
