"""The transforms together with other training features."""

from functools import partial

import pytest
import torch
from composer import algorithms as composer_algorithms
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper

from composer_fx import fx
from composer_fx.algorithms import StochasticResidual
from tests.algorithms.cases import (
    ALL,
    NEUTRAL,
    SETTINGS,
    LossRecorder,
    build_algorithms,
    build_composer_model,
    build_dataloader,
    every_case,
    every_model,
    get_weights,
    run_trainer,
)
from tests.toys import count_flops
from tests.zoo import ZOO, assert_loss_and_gradients_close, compute_loss_and_gradients


def get_blocks(model):
    return [
        submodule
        for name, submodule in model.named_modules()
        if name.split(".")[-2:-1] == ["layers"] and name[-1].isdigit()
    ]


@every_case
@pytest.mark.parametrize("implementation", ["REENTRANT", "NO_REENTRANT"])
def test_composers_activation_checkpointing_changes_nothing(model, names, implementation):
    checkpointed = build_composer_model(model, **({"use_cache": False} if model == "llama" else {}))
    blocks = get_blocks(checkpointed)
    wrap = partial(
        checkpoint_wrapper.checkpoint_wrapper, checkpoint_impl=checkpoint_wrapper.CheckpointImpl[implementation]
    )
    checkpoint_wrapper.apply_activation_checkpointing(
        getattr(checkpointed, "module", checkpointed), wrap, lambda submodule: submodule in blocks
    )
    results = [
        run_trainer(model, build_algorithms(names), model=module, max_duration="3ba") for module in (checkpointed, None)
    ]
    # Recomputation updates BatchNorm's running statistics twice, with us or without.
    actual, expected = (
        {
            name: tensor
            for name, tensor in get_weights(result).items()
            if "running" not in name and "tracked" not in name
        }
        for result in results
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["llama", "bert"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_transformers_gradient_checkpointing_changes_nothing_and_still_recomputes(name, reentrant):
    architecture = ZOO[name]
    model, reference = (architecture.build_model(all_dropout=0.1) for _ in range(2))
    for module in (model, reference):
        fx.fuse_parallel_linears(fx.apply_aware_substitution(fx.apply_stochastic_residual(module, 0.4), "int8"))
        fx.replace_op(module, "operator.add", "torch.add")
    architecture.compute_loss(model, architecture.make_batch())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for seed, size in enumerate((5, 1, 4)):
        batch = architecture.make_batch(size)
        assert_loss_and_gradients_close(
            *(compute_loss_and_gradients(architecture, module, batch, seed) for module in (model, reference))
        )
    recomputed, once = (
        count_flops(compute_loss_and_gradients, architecture, module, batch).total for module in (model, reference)
    )
    assert recomputed > 1.1 * once


@every_case
def test_bf16_autocast_gives_every_parameter_its_gradient(model, names):
    result = run_trainer(model, build_algorithms(names), max_duration="3ba")
    module, batch = result.state.model.train(), next(iter(build_dataloader(model)))
    losses = []
    for enabled in (True, False):
        torch.manual_seed(0)
        with torch.autocast("cpu", enabled=enabled):
            losses.append(module.loss(module(batch), batch))
    module.zero_grad()
    losses[0].backward()
    assert all(
        tensor.grad is not None and tensor.grad.dtype == torch.float32 and tensor.grad.any()
        for tensor in module.parameters()
    )
    assert float(losses[0]) == pytest.approx(float(losses[1]), rel=0.05)


@pytest.mark.parametrize("lora_first", [True, False])
def test_lora_trains_and_merges(lora_first):
    import peft

    architecture, batch = ZOO["llama"], ZOO["llama"].make_batch()

    def add_lora(model):
        torch.manual_seed(1)
        return peft.get_peft_model(
            model, peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        )

    def apply_transforms(model):
        fx.fuse_parallel_linears(fx.apply_stochastic_residual(model, 0.5))
        architecture.compute_loss(model, batch)
        return model

    model = (
        apply_transforms(add_lora(architecture.build_model()))
        if lora_first
        else add_lora(apply_transforms(architecture.build_model()))
    )
    reference = fx.apply_stochastic_residual(add_lora(architecture.build_model()), 0.5, skip_compute=False)
    actual = compute_loss_and_gradients(architecture, model, batch)
    assert_loss_and_gradients_close(actual, compute_loss_and_gradients(architecture, reference, batch))
    assert all(tensor.any() if "lora_" in name else tensor is None for name, tensor in actual.items() if name != "loss")
    assert fx.report(model).counts == {"stochastic_residual": 4, "fuse_parallel_linears": 4}
    assert count_flops(model, **batch).total < 0.8 * count_flops(reference, **batch).total
    expected = reference.eval()(**batch).logits
    with model.eval().disable_adapter():
        torch.testing.assert_close(model(**batch).logits, architecture.build_model().eval()(**batch).logits)
    torch.testing.assert_close(model.merge_and_unload()(**batch).logits, expected)


class SpectralNormSGD(torch.optim.SGD):
    """Like Muon, it treats each matrix as a whole, so it would go wrong if fusion joined parameters."""

    def step(self, closure=None):
        loss = closure() if closure else None
        for parameter in self.param_groups[0]["params"]:
            if parameter.ndim == 2:
                parameter.grad /= torch.linalg.matrix_norm(parameter.grad, 2)
        super().step()
        return loss


def test_per_matrix_optimizers_see_each_matrix():
    actual, expected = (
        run_trainer("llama", algorithm_list, optimizer=partial(SpectralNormSGD, lr=0.01))
        for algorithm_list in (build_algorithms(ALL, NEUTRAL), [])
    )
    torch.testing.assert_close(get_weights(actual), get_weights(expected))


COMPOSER = {
    "EMA": ("llama", lambda: composer_algorithms.EMA(half_life="2ba", update_interval="1ba")),
    "SAM": ("hf-resnet", composer_algorithms.SAM),
    "SAM with fusion": ("llama", composer_algorithms.SAM),
    "GradientClipping": ("llama", lambda: composer_algorithms.GradientClipping("norm", 0.1)),
    "ChannelsLast": ("hf-resnet", composer_algorithms.ChannelsLast),
    "BlurPool": ("hf-resnet", lambda: composer_algorithms.BlurPool(min_channels=4)),
    "LowPrecisionLayerNorm": ("bert", composer_algorithms.LowPrecisionLayerNorm),
    "GatedLinearUnits": ("bert", lambda: composer_algorithms.GatedLinearUnits(act_fn=torch.nn.functional.gelu)),
    "SeqLengthWarmup": (
        "llama",
        lambda: composer_algorithms.SeqLengthWarmup(duration=0.8, min_seq_length=4, max_seq_length=10, step_size=2),
    ),
    "ProgressiveResizing": (
        "hf-resnet",
        lambda: composer_algorithms.ProgressiveResizing(initial_scale=0.5, delay_fraction=0, size_increment=4),
    ),
}


@pytest.mark.parametrize("name", COMPOSER)
@pytest.mark.parametrize("is_listed_first", [True, False])
def test_composers_algorithms_work_before_ours_or_after(name, is_listed_first):
    model, create_algorithm = COMPOSER[name]

    def run_training(transforms):
        module, losses = build_composer_model(model), LossRecorder()
        options = {"eval_dataloader": build_dataloader(model, 3, 1), "eval_interval": "2ba", "callbacks": [losses]}
        return run_trainer(
            model,
            [*transforms, create_algorithm()] if is_listed_first else [create_algorithm(), *transforms],
            model=module,
            **options,
        ), losses.values

    (neutral, actual), (plain, expected) = run_training(build_algorithms(ALL, NEUTRAL)), run_training([])
    assert actual == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(get_weights(neutral), get_weights(plain), rtol=1e-3, atol=1e-4)
    active, losses = run_training(build_algorithms(ALL, {**SETTINGS, "ReplaceOp": NEUTRAL["ReplaceOp"]}))
    report, architecture = fx.report(active.state.model), ZOO[model]
    assert torch.tensor(losses).isfinite().all() and losses != expected
    assert report.counts["stochastic_residual"] == architecture.residuals
    assert report.counts["fuse_parallel_linears"] == architecture.groups * (2 if name == "GatedLinearUnits" else 1)
    assert not any("masks rows" in site.detail for site in report.sites)


@every_model
def test_a_hook_fires_once_for_each_microbatch(model):
    module, called_modules = build_composer_model(model), []
    for submodule in get_blocks(module)[0].modules():
        submodule.register_forward_hook(lambda submodule, *_: called_modules.append(submodule))
    module(next(iter(build_dataloader(model))))
    once = called_modules.copy()
    run_trainer(
        model,
        [StochasticResidual(0.9), *build_algorithms("FuseParallelLinears+AwareSubstitution")],
        model=module,
        max_duration="2ba",
    )
    assert called_modules == once * 3
