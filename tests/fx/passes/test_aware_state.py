"""State that quantization keeps between calls: static scales, cached weights and saved tensors."""

import copy
import gc
import pickle
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from composer_fx import fx
from composer_fx.fx.numerics import Quantizer
from composer_fx.fx.passes.quantization import FakeQuantizePass, cache_quantized_weights
from composer_fx.fx.runtime.api import register_pass
from tests.zoo import ZOO

STATIC = {"format": "int8", "observer": "minmax"}


def test_static_scales_update_on_optimizer_step_and_are_pickled():
    model, x = fx.apply_aware_substitution(nn.Linear(8, 4), activations=STATIC), torch.randn(3, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    dynamic_input = fx.quantize(x, {"format": "int8", "granularity": "row"}, role="activation")
    assert torch.equal(model.eval()(x), F.linear(dynamic_input, model.weight, model.bias))
    assert "no range observed for input" in str(fx.report(model))
    model.train()(x)
    expected = F.linear(
        fx.quantize(x, {"format": "int8", "granularity": "tensor"}, role="activation"), model.weight, model.bias
    )
    assert torch.equal(model.eval()(x), expected)  # uses the uncommitted range
    assert "no range observed" not in str(fx.report(model))
    optimizer.step()
    model_copy = pickle.loads(pickle.dumps(model))
    model.train()(x * 9)
    torch.optim.SGD(model_copy.parameters(), 0.0).step()
    assert torch.equal(model.eval()(x), expected)
    optimizer.step()
    assert not torch.equal(model(x), expected)
    assert torch.equal(model_copy(x), expected)
    assert list(model.state_dict()) == ["weight", "bias"]
    fx.calibrations(model)[0].load_state_dict(fx.calibrations(model_copy)[0].state_dict())
    assert torch.equal(model(x), expected)


def test_sites_sharing_fake_quantize_are_all_calibrated():
    llama = ZOO["llama"]
    model, batch = fx.apply_aware_substitution(llama.build_model(), activations=STATIC), llama.make_batch()
    model(**batch)
    expected = model.eval()(**batch).logits
    model.model.layers[0].self_attn.k_proj.register_forward_hook(
        lambda *_: None
    )  # the hook gives it its own FakeQuantize
    assert torch.equal(model(**batch).logits, expected)


@pytest.mark.parametrize("fused", [False, True])
def test_each_generate_call_quantizes_each_weight_once(fused):
    model, ids = fx.apply_aware_substitution(ZOO["llama"].build_model(), "int4").eval(), torch.tensor([[5, 6, 7]])
    if fused:
        fx.fuse_parallel_linears(model)
    with mock.patch.object(Quantizer, "__call__", autospec=True, side_effect=Quantizer.__call__) as quantizer_call:
        for _ in range(2):
            model.generate(ids, min_new_tokens=4, max_new_tokens=4)
    assert quantizer_call.call_count == 2 * fx.report(model).counts["aware_substitution"] == 28
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert duplicate.generate.__self__ is duplicate
    assert "generate" not in vars(fx.restore(model))


def run_fused_step(linear):
    linear.weight.grad = torch.ones_like(linear.weight)
    torch.optim.AdamW([linear.weight], 0.1, fused=True).step()


@pytest.mark.parametrize(
    "modify_weight",
    [
        lambda linear, array: run_fused_step(linear),
        lambda linear, array: linear.weight.data.neg_(),
        lambda linear, array: array.fill(0.5),
        lambda linear, array: setattr(linear, "weight", nn.Parameter(torch.randn(4, 32))),
    ],
)
@pytest.mark.parametrize("context", [nullcontext, cache_quantized_weights])
def test_write_between_evaluations_is_visible(modify_weight, context):
    linear, x = fx.apply_aware_substitution(nn.Linear(32, 4, bias=False), "int4").eval(), torch.randn(2, 32)
    array = linear.weight.detach().numpy()
    for _ in range(2):
        with torch.no_grad(), context():
            assert torch.equal(linear(x), F.linear(x, fx.quantize(linear.weight, "int4")))
        modify_weight(linear, array)


def test_training_call_clears_the_weight_cache():
    linear, x = fx.apply_aware_substitution(nn.Linear(32, 4, bias=False), "int4"), torch.randn(2, 32)
    with cache_quantized_weights():
        for _ in range(2):
            with torch.inference_mode():
                assert torch.equal(linear.eval()(x), F.linear(x, fx.quantize(linear.weight, "int4")))
            linear.train()(x).sum().backward()
            run_fused_step(linear)


def test_pickle_excludes_quantized_weight_buffers():
    model = fx.apply_aware_substitution(nn.Linear(256, 256), "int4")
    model(torch.randn(1, 256))
    assert len(pickle.dumps(copy.deepcopy(model))) < 1.2 * model.weight.nbytes


def test_optimizer_hook_is_registered_on_the_models_optimizers_only():
    def count_global_hooks():
        return len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks)

    gc.collect()
    initial_count, x = count_global_hooks(), torch.randn(3, 8)
    model = fx.apply_aware_substitution(nn.Linear(8, 4), activations=STATIC)
    unrelated_optimizer, ranges = torch.optim.SGD(nn.Linear(1, 1).parameters()), []
    for scale in (1, 2):  # each training phase has its own optimizer
        optimizer = torch.optim.SGD(model.parameters())
        model(x * scale)
        unrelated_optimizer.step()
        optimizer.step()
        assert count_global_hooks() == initial_count
        ranges.append(fx.calibrations(model)[0]["linear.input"].min_max.max())
    assert ranges[0] < ranges[1]
    assert not unrelated_optimizer._optimizer_step_post_hooks
    model(x)
    fx.restore(model)
    assert count_global_hooks() == initial_count
    assert not optimizer._optimizer_step_post_hooks


def test_unsharded_model_rounds_weights_as_fsdp_mixed_precision_did(tmp_path):
    model, x = nn.Sequential(nn.Linear(64, 64, bias=False)), torch.eye(64)
    unsharded_model = copy.deepcopy(model).eval()
    trained_pass, loaded_pass = (
        register_pass(module, FakeQuantizePass(weights="int8")) for module in (model, unsharded_model)
    )
    dist.init_process_group("gloo", init_method=f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    try:
        options = {"mesh": init_device_mesh("cpu", (1,)), "mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
        for module in (model[0], model):
            fully_shard(module, **options)
        expected = model(x).float()
    finally:
        dist.destroy_process_group()
    assert not torch.equal(unsharded_model(x).bfloat16().float(), expected)
    loaded_pass.load_numerics_state(trained_pass.get_numerics_state())
    assert torch.equal(unsharded_model(x).bfloat16().float(), expected)


def test_pending_backward_keeps_its_quantized_weight():
    model = fx.apply_aware_substitution(nn.Linear(32, 4), {"format": "int2", "rounding": "stochastic"})
    x = torch.randn(32, requires_grad=True)
    results = [model(x).sum() - model.bias.sum() for _ in range(3)]
    torch.testing.assert_close([torch.autograd.grad(result, x)[0] @ x for result in results], results)


def test_microscaled_operands_are_saved_packed():
    model, x = fx.apply_aware_substitution(nn.Linear(64, 64), "mxfp8", "mxfp4"), torch.randn(8, 64, requires_grad=True)
    model(x)
    storages, original_call = [], Quantizer.__call__

    def record_storage(*args, **kwargs):
        result = original_call(*args, **kwargs)
        storages.append(StorageWeakRef(result.untyped_storage()))
        return result

    with mock.patch.object(Quantizer, "__call__", record_storage):
        loss = model(x).sum()
    gc.collect()
    assert [storage.expired() for storage in storages] == [True, True]
    loss.backward()
    torch.testing.assert_close(x.grad[0], fx.quantize(model.weight, "mxfp8").sum(0))


@pytest.mark.parametrize("modifies_weight", [False, True])
def test_in_place_write_before_backward_raises(modifies_weight):
    model, x = fx.apply_aware_substitution(nn.Linear(32, 4), "mxfp8"), torch.randn(2, 32, requires_grad=True) * 1
    loss = model(x).sum()
    (model.weight if modifies_weight else x).detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_composer_evaluation_loop_quantizes_each_weight_once():
    from composer import Trainer
    from composer.models import ComposerClassifier

    from composer_fx.algorithms import AwareSubstitution

    model = ComposerClassifier(nn.Sequential(nn.Linear(8, 4)), num_classes=4)
    samples = torch.utils.data.TensorDataset(torch.randn(6, 8), torch.arange(6) % 4)
    dataloader = torch.utils.data.DataLoader(samples, batch_size=2)
    trainer = Trainer(
        model=model, algorithms=[AwareSubstitution("int4")], eval_dataloader=dataloader, progress_bar=False
    )
    with mock.patch.object(Quantizer, "__call__", autospec=True, side_effect=Quantizer.__call__) as quantizer_call:
        trainer.eval()
        trainer.eval()
    trainer.close()
    assert quantizer_call.call_count == 2
    assert "eval_forward" not in vars(model)
