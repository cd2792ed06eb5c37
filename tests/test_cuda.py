"""The transforms on a GPU, against masking, the plain model and the CPU."""

import contextlib
import math

import pytest
import torch
from composer.devices import DeviceGPU
from safetensors.torch import load_model, save_model
from torch import nn

from composer_fx import fx
from composer_fx.fx.numerics import kernels
from composer_fx.fx.passes.fusion import linear
from composer_fx.fx.passes.slicing import index_kernels
from tests.algorithms.cases import (
    ALL,
    NEUTRAL,
    LossRecorder,
    build_algorithms,
    build_dataloader,
    every_model,
    get_weights,
    run_trainer,
)
from tests.toys import WIDTH, build_stack
from tests.zoo import ZOO, assert_loss_and_gradients_close, compute_loss_and_gradients

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:.*op by op")]
every_architecture = pytest.mark.parametrize("name", ZOO)


def allow_tf32(monkeypatch, allowed):
    for backend in (torch.backends.cudnn, torch.backends.cuda.matmul):  # a Trainer turns both on
        monkeypatch.setattr(backend, "allow_tf32", allowed)


@pytest.fixture(autouse=True)
def configure_deterministic_eager_mode(monkeypatch):
    allow_tf32(monkeypatch, False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(kernels, "_kernels", {})
    monkeypatch.setattr(kernels, "CALLS_BEFORE_COMPILING", math.inf)


def make_gpu_batch(architecture, **options):
    return {key: tensor.cuda() for key, tensor in architecture.make_batch(**options).items()}


def apply_all_transforms(model, activations="int8", weights="int4"):
    fx.fuse_parallel_linears(fx.apply_stochastic_residual(model, 0.3), allow_no_match=True)
    return fx.apply_aware_substitution(model, weights, activations)


@contextlib.contextmanager
def forbid_device_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(("name", "large"), [*((name, False) for name in ZOO), ("llama", True), ("resnet", True)])
def test_fused_skipping_equals_masking(name, large, monkeypatch):
    architecture = ZOO[name]
    if large:
        monkeypatch.setattr(index_kernels, "MIN_KERNEL_NUMEL", 0)
        monkeypatch.setattr(linear, "MAX_FUSED_GPU_ELEMENTS", 0)
    skipping = fx.fuse_parallel_linears(
        fx.apply_stochastic_residual(architecture.build_model(), 0.5), allow_no_match=True
    )
    masking = fx.apply_stochastic_residual(architecture.build_model(), 0.5, skip_compute=False)
    for module in (*skipping.cuda().modules(), *masking.cuda().modules()):
        module.training = not isinstance(module, nn.BatchNorm2d)
    batch = make_gpu_batch(architecture)
    assert_loss_and_gradients_close(
        *(compute_loss_and_gradients(architecture, module, batch) for module in (skipping, masking)), tolerance=1e-3
    )


@every_architecture
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, None], ids=["bf16", "fp16", "tf32"])
def test_lower_precision_skips_samples_and_gives_finite_gradients(name, dtype, monkeypatch):
    allow_tf32(monkeypatch, True)
    architecture, details = ZOO[name], []
    for device in ("cpu", "cuda"):
        model = apply_all_transforms(
            architecture.build_model(all_dropout=0.1) if name == "bert" else architecture.build_model()
        )
        batch = {key: tensor.to(device) for key, tensor in architecture.make_batch().items()}
        with torch.autocast(device, dtype, enabled=device == "cuda" and dtype is not None):
            loss = architecture.compute_loss(model.to(device), batch)
        loss.backward()
        has_finite_gradient = {
            path: bool(parameter.grad.isfinite().all())
            for path, parameter in model.named_parameters()
            if parameter.grad is not None
        }
        skips = [site.name for site in fx.report(model).sites if "skips rows" in site.detail]
        details.append((skips, has_finite_gradient))
    assert details[0] == details[1]


@pytest.mark.parametrize(
    ("weights", "activations"),
    [("int4", "int8"), ("mxfp4", "mxfp8_e4m3"), ("nvfp4", "nvfp4"), ("int8", {"format": "int8", "observer": "minmax"})],
    ids=str,
)
@pytest.mark.parametrize("in_bf16", [False, True])
def test_compiled_fake_quantize_matches_eager_without_device_sync(weights, activations, in_bf16, monkeypatch):
    x, results = torch.randn(6, 5, WIDTH, device="cuda"), []

    def step(model):
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=in_bf16):
            loss = model(x).square().mean()
        loss.backward()

    for calls in (math.inf, 0):
        monkeypatch.setattr(kernels, "CALLS_BEFORE_COMPILING", calls)
        torch.manual_seed(0)
        model = apply_all_transforms(build_stack().cuda(), activations, weights)
        for _ in range(3):
            step(model)
        with forbid_device_sync():
            step(model)
        results.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["resnet", "timm-vit", "convnext"])  # transformers itself reads its masks back
def test_vision_model_step_has_no_device_sync(name):
    architecture = ZOO[name]
    model, batch = apply_all_transforms(architecture.build_model().cuda()), make_gpu_batch(architecture)
    expected = compute_loss_and_gradients(architecture, model, batch)
    with forbid_device_sync():
        actual = compute_loss_and_gradients(architecture, model, batch)
    assert_loss_and_gradients_close(actual, expected)


def test_evaluation_sees_every_write_to_a_weight():
    model = fx.apply_aware_substitution(nn.Sequential(nn.Linear(64, 8)).cuda().eval(), "int4")
    layer, x = model[0], torch.randn(3, 64).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=True)
    layer.weight.grad = torch.randn_like(layer.weight)
    for write in (lambda: None, optimizer.step, lambda: torch._foreach_neg_([layer.weight.data])):
        write()
        with torch.no_grad():
            assert torch.equal(model(x), nn.functional.linear(x, fx.quantize(layer.weight, "int4"), layer.bias))


def test_a_fused_model_survives_device_moves_and_saves_with_safetensors(tmp_path):
    llama = ZOO["llama"]
    model, reference, batch = fx.fuse_parallel_linears(llama.build_model()), llama.build_model(), llama.make_batch()
    for device in ("cpu", "cuda", "cpu", "cuda"):
        batch = {key: tensor.to(device) for key, tensor in batch.items()}
        assert_loss_and_gradients_close(
            *(compute_loss_and_gradients(llama, module.to(device), batch) for module in (model, reference))
        )
        for module in (model, reference):
            torch.optim.SGD(module.parameters(), 0.1, fused=True).step()
    save_model(model, tmp_path / "weights")
    load_model(fresh := llama.build_model(), tmp_path / "weights")
    torch.testing.assert_close(fresh.cuda().state_dict(), reference.state_dict())


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_replays_the_rows_and_the_dropout(reentrant):
    bert = ZOO["bert"]
    plain, checkpointed = (apply_all_transforms(bert.build_model(all_dropout=0.1).cuda()) for _ in range(2))
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batch = make_gpu_batch(bert)
    assert_loss_and_gradients_close(
        *(compute_loss_and_gradients(bert, module, batch) for module in (checkpointed, plain))
    )


@every_model
def test_neutral_settings_train_as_the_plain_model_does(model):
    options = {
        "device": "gpu",
        "precision": "fp32",
        "eval_dataloader": build_dataloader(model, 3, 1),
        "eval_interval": "2ba",
    }
    torch.testing.assert_close(
        *(get_weights(run_trainer(model, algorithms, **options)) for algorithms in (build_algorithms(ALL, NEUTRAL), []))
    )


@every_model
@pytest.mark.parametrize("precision", ["amp_bf16", "amp_fp16"])
def test_a_resumed_run_ends_bit_identical(model, precision, tmp_path):
    options = {"device": "gpu", "precision": precision, "device_train_microbatch_size": 4}
    uninterrupted = run_trainer(model, build_algorithms(ALL), save_folder=str(tmp_path), save_interval="1ba", **options)
    resumed = run_trainer(model, build_algorithms(ALL), load_path=str(tmp_path / "ep0-ba1-rank0.pt"), **options)
    torch.testing.assert_close(get_weights(resumed), get_weights(uninterrupted), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "microbatch"),
    [({"compile_config": {}}, 6), ({"device_train_microbatch_size": "auto"}, 1)],  # the loader's `batch_size` is 1
    ids=["compiled", "auto"],
)
def test_quantized_training_follows_the_cpu(options, microbatch):
    names, losses = "AwareSubstitution+FuseParallelLinears", (LossRecorder(), LossRecorder())
    run_trainer("llama", build_algorithms(names), callbacks=[losses[0]], device_train_microbatch_size=microbatch)
    device = DeviceGPU(allow_tf32=False)
    run_trainer("llama", build_algorithms(names), callbacks=[losses[1]], device=device, precision="fp32", **options)
    assert losses[1].values == pytest.approx(losses[0].values, rel=5e-3)


def test_a_model_on_a_gpu_exports(tmp_path):
    import onnxruntime

    model, x = apply_all_transforms(build_stack().cuda()).eval(), torch.randn(3, 5, WIDTH)
    fx.export_onnx(model, (x.cuda(),), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (actual,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(actual), model(x.cuda()).cpu(), rtol=0.01, atol=0.02)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2", "bert", "t5"])
@pytest.mark.parametrize("in_bf16", [False, True])
def test_skipped_padding_and_fused_loss_equal_the_plain_model(name, in_bf16):
    architecture = ZOO[name]
    plain, model = architecture.build_model().cuda(), fx.skip_padding(architecture.build_model().cuda())
    fx.fuse_linear_cross_entropy(model, allow_no_match=architecture.task == "classify")
    batch = make_gpu_batch(architecture, size=16, length=32)
    with torch.autocast("cuda", torch.bfloat16, enabled=in_bf16):
        results = [compute_loss_and_gradients(architecture, module, batch) for module in (model, plain)]
    assert_loss_and_gradients_close(*results, tolerance=5e-2 if in_bf16 else 1e-3)
    assert any(site.transform == "skip_padding" and site.changed for site in fx.report(model).sites)


@pytest.mark.parametrize("name", ["llama", "mixtral", "bert", "hf-resnet"])
@pytest.mark.parametrize(("weights", "activations"), [("int4", "int8"), ("nvfp4", "nvfp4")])
def test_calibration_lowers_the_output_error(name, weights, activations):
    architecture = ZOO[name]
    reference = architecture.build_model().cuda().eval()
    model = fx.apply_aware_substitution(architecture.build_model().cuda().eval(), weights, activations)
    batches = [make_gpu_batch(architecture, size=32, length=16, padded=False) for _ in range(5)]

    @torch.no_grad()
    def compute_error():
        return torch.dist(*(architecture.compute_logits(module, batches[0]) for module in (model, reference)))

    error_before = compute_error()
    fx.calibrate_model(model, batches[1:])
    assert compute_error() < error_before
