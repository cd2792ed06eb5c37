"""The fused loss under Composer's metrics, distillation, LoRA and torch.compile."""

import pytest
import torch
from composer.loggers import InMemoryLogger
from composer.metrics import LanguageCrossEntropy, LanguagePerplexity, MaskedAccuracy
from composer.models import HuggingFaceModel
from torch._dynamo.testing import CompileCounterWithBackend

from composer_fx import fx
from composer_fx.algorithms import AwareSubstitution, FuseLinearCrossEntropy
from tests.algorithms.cases import build_dataloader, build_trainer, get_weights
from tests.fx.passes.test_linear_cross_entropy import PASS_NAME, LargestLogitsRecorder
from tests.zoo import ZOO, assert_loss_and_gradients_close, compute_loss_and_gradients

CHUNK_SIZE, VOCAB_SIZE = 8, 101
LLAMA = ZOO["llama"]


def get_site(model):
    (site,) = [site for site in fx.report(model).sites if site.transform == PASS_NAME]
    return site


def fit_and_record(algorithms, model, **options):
    """Returns the trainer, and the largest number of positions whose logits existed at one time."""
    result = build_trainer("llama", algorithms, model=model, max_duration="2ba", **options)
    with LargestLogitsRecorder(VOCAB_SIZE) as recorder:
        result.fit()
    result.close()
    return result, recorder.row_count


def test_training_and_evaluation_metrics_are_computed_in_chunks():
    def run(algorithms):
        metrics, logger = [LanguageCrossEntropy(), LanguagePerplexity(), MaskedAccuracy()], InMemoryLogger()
        model = HuggingFaceModel(LLAMA.build_model(vocab_size=VOCAB_SIZE), use_logits=True, metrics=metrics)
        options = {"eval_dataloader": build_dataloader("llama", 3, 2), "eval_interval": "1ba", "loggers": logger}
        _, row_count = fit_and_record(algorithms, model, **options)
        names = [name for name in logger.data if name.startswith("metrics/")]
        return {name: [float(value) for _, value in logger.data[name]] for name in names}, row_count

    (actual, row_count), (expected, dense_row_count) = run([FuseLinearCrossEntropy(CHUNK_SIZE)]), run([])
    assert len(expected) == 6 and row_count <= CHUNK_SIZE < dense_row_count
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def test_distillation_runs_in_chunks_for_student_and_teacher():
    def run(algorithms):
        teacher = HuggingFaceModel(ZOO["gemma2"].build_model(vocab_size=VOCAB_SIZE, initializer_range=0.3))
        quantization = AwareSubstitution("int4", distill={"teacher": teacher, "temperature": 2.0})
        return fit_and_record([quantization, *algorithms], HuggingFaceModel(LLAMA.build_model(vocab_size=VOCAB_SIZE)))

    (fused, row_count), (dense, _) = run([FuseLinearCrossEntropy(CHUNK_SIZE)]), run([])
    torch.testing.assert_close(get_weights(fused), get_weights(dense))
    assert row_count <= CHUNK_SIZE


@pytest.mark.parametrize(("target", "is_fused"), [("q_proj", True), ("lm_head", False)])
def test_lora_is_exact(target, is_fused):
    peft = pytest.importorskip("peft")
    config = {"r": 2, "target_modules": [target], "init_lora_weights": False}
    model, reference = (peft.get_peft_model(LLAMA.build_model(), peft.LoraConfig(**config)) for _ in range(2))
    fx.fuse_linear_cross_entropy(model, CHUNK_SIZE)
    batch = LLAMA.make_batch()
    assert_loss_and_gradients_close(
        *(compute_loss_and_gradients(LLAMA, module, batch) for module in (model, reference))
    )
    assert get_site(model).changed == is_fused


@pytest.mark.slow
def test_head_is_fused_after_compiled_blocks_and_reported_inside_a_compiled_model():
    torch._dynamo.reset()
    model, reference, counter = LLAMA.build_model(), LLAMA.build_model(), CompileCounterWithBackend("eager")
    batch = LLAMA.make_batch() | {"use_cache": False}
    expected = compute_loss_and_gradients(LLAMA, reference, batch)
    fx.capture(fx.fuse_linear_cross_entropy(model, CHUNK_SIZE), batch)
    assert_loss_and_gradients_close(compute_loss_and_gradients(LLAMA, model, batch), expected)
    model.compile(backend=counter, fullgraph=True)
    for _ in range(2):
        assert_loss_and_gradients_close(compute_loss_and_gradients(LLAMA, model, batch), expected)
    assert counter.frame_count == 1 and "inside torch.compile" in get_site(model).detail
    model = fx.fuse_linear_cross_entropy(LLAMA.build_model(), CHUNK_SIZE)
    for block in model.model.layers:
        block.compile(backend=counter, fullgraph=True)
    assert_loss_and_gradients_close(compute_loss_and_gradients(LLAMA, model, batch), expected)
    assert counter.frame_count > 1 and get_site(model).changed and "latest call" not in get_site(model).detail
    torch._dynamo.reset()
