import pytest
import torch
from torch import nn

from composer_fx import fx
from tests.toys import WIDTH, build_stack, count_flops
from tests.zoo import ZOO


@pytest.mark.parametrize("name", ["llama", "t5", "bert", "resnet", "torchvision-vit"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_estimated_saving_is_the_counted_one(name, device):
    architecture = ZOO[name]
    batch = architecture.make_batch(8)
    full, half = (
        count_flops(
            architecture.compute_loss, fx.apply_stochastic_residual(architecture.build_model(), rate), batch
        ).total
        for rate in (0, 0.5)
    )
    model = fx.apply_stochastic_residual(architecture.build_model().to(device), 0.5)
    savings = fx.estimate_savings(
        model, architecture.get_inputs({key: value.to(device) for key, value in batch.items()})
    )
    assert (savings.flops, savings.skipped) == pytest.approx((2 * full, 2 * (full - half)), rel=0.01)
    assert savings.share == pytest.approx(sum(savings.blocks.values()) / savings.flops)


@pytest.mark.parametrize("name", ZOO)
def test_every_architecture_is_captured_without_weights(name):
    architecture = ZOO[name]
    model = fx.apply_aware_substitution(
        fx.apply_stochastic_residual(architecture.build_model().to("meta")), "int4", "int8"
    )
    report = fx.report(fx.capture(model, architecture.get_inputs(architecture.make_batch())))
    assert sum("skips rows" in site.detail for site in report.sites) == architecture.residuals
    assert all(parameter.is_meta for parameter in model.parameters())


def test_block_graphs_and_counts_show_the_transforms():
    model = fx.capture(fx.fuse_parallel_linears(build_stack(), exclude="1"), torch.randn(2, WIDTH))
    graphs = fx.block_graphs(model)
    assert list(graphs) == ["0"]
    assert [fx.count_op_instances(module, nn.Linear) for module in (*graphs["0"], model)] == [3, 2, 5]
