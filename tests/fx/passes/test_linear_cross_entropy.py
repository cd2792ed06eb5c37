"""The fused loss against the untransformed model."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from composer_fx import fx
from composer_fx.fx.passes.deferred_logits import function_mode
from tests.zoo import ZOO, assert_loss_and_gradients_close, compute_loss_and_gradients

VOCAB_SIZE, WIDTH, CHUNK_SIZE = 50, 8, 5
PASS_NAME = "fuse_linear_cross_entropy"


class LargestLogitsRecorder(TorchDispatchMode):
    """Records the largest row count of a dense tensor whose last axis has `class_count` entries."""

    def __init__(self, class_count=VOCAB_SIZE):
        super().__init__()
        self.class_count, self.row_count = class_count, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            is_dense = type(tensor) is torch.Tensor and not tensor.is_meta and not func.is_view
            if is_dense and tensor.shape[-1:] == (self.class_count,):
                self.row_count = max(self.row_count, tensor.numel() // self.class_count)
        return result


def compute_flat_loss(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


class LanguageModel(nn.Module):
    def __init__(self, compute_loss=compute_flat_loss, transform=None, bias=True, tied=False):
        super().__init__()
        self.embedding, self.hidden = nn.Embedding(VOCAB_SIZE, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB_SIZE, bias=bias)
        self.scale, self.shift = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.randn(VOCAB_SIZE))
        self.compute_loss, self.transform = compute_loss, transform
        if tied:
            self.head.weight = self.embedding.weight

    def compute_logits(self, hidden):
        return self.head(hidden)

    def forward(self, token_ids, labels=None):
        logits = self.compute_logits(self.hidden(self.embedding(token_ids)).tanh())
        logits = logits if self.transform is None else self.transform(logits, self.scale, self.shift)
        return logits if labels is None else (self.compute_loss(logits, labels), logits)


class UntracedModel(LanguageModel):
    def forward(self, token_ids, labels=None):
        return super().forward(token_ids if token_ids.sum() > 0 else token_ids + 1, labels)


class MatmulModel(LanguageModel):
    def __init__(self):
        super().__init__()
        del self.head

    def compute_logits(self, hidden):
        return hidden @ self.embedding.weight.T


class FunctionalModel(MatmulModel):
    def compute_logits(self, hidden):
        return F.linear(hidden, self.embedding.weight, self.shift)


class UntracedMatmulModel(UntracedModel, MatmulModel):
    pass


class UntracedFunctionalModel(UntracedModel, FunctionalModel):
    pass


def make_batch(batch_size=3, length=9):
    labels = torch.randint(VOCAB_SIZE, (batch_size, length))
    return torch.randint(VOCAB_SIZE, labels.shape), labels.masked_fill(torch.rand(labels.shape) < 0.4, -100)


def make_models(model_class=LanguageModel, **options):
    reference = model_class(**options)
    model = fx.fuse_linear_cross_entropy(copy.deepcopy(reference), CHUNK_SIZE)
    return fx.capture(model, make_batch()), reference


def run_step(model, compute_loss):
    model.zero_grad()
    loss = compute_loss(model)
    (loss * torch.linspace(0.5, 2, loss.numel()).view(loss.shape)).sum().backward()
    return {"loss": loss.detach(), **{name: parameter.grad for name, parameter in model.named_parameters()}}


def assert_fused(model, reference, compute_loss, **tolerances):
    with LargestLogitsRecorder() as recorder:
        actual = run_step(model, compute_loss)
    torch.testing.assert_close(actual, run_step(reference, compute_loss), equal_nan=True, **tolerances)
    assert recorder.row_count <= CHUNK_SIZE
    (site,) = [site for site in fx.report(model).sites if site.transform == PASS_NAME]
    assert site.changed and "latest call" not in site.detail


def scale_in_place(logits, scale, shift):
    logits /= 3
    return logits.mul_(scale)


TRANSFORMS = {
    "none": None,
    "scaling": lambda logits, scale, shift: 0.3 * logits,
    "soft_capping": lambda logits, scale, shift: torch.tanh(logits / 0.7) * 0.7,
    "parameters": lambda logits, scale, shift: scale * logits + shift,
    "in_place": scale_in_place,
    "float64": lambda logits, scale, shift: logits.double(),
}
LOSSES = {
    "shifted": lambda logits, labels: compute_flat_loss(logits[:, :-1].contiguous(), labels[:, 1:]),
    "transposed": lambda logits, labels: F.cross_entropy(logits.transpose(1, 2), labels, reduction="none"),
    "masked": lambda logits, labels: F.cross_entropy(logits[labels >= 0], labels[labels >= 0]),
    "last_position": lambda logits, labels: F.cross_entropy(logits[:, -1], labels[:, -1].abs() % VOCAB_SIZE),
    "padded_vocabulary": lambda logits, labels: compute_flat_loss(logits[..., :-3], labels.clamp(max=VOCAB_SIZE - 4)),
    "log_softmax": lambda logits, labels: F.nll_loss(logits.log_softmax(-1).flatten(0, 1), labels.flatten()),
    "module": lambda logits, labels: nn.CrossEntropyLoss()(logits.view(-1, VOCAB_SIZE), labels.view(-1)),
    "no_labels": lambda logits, labels: compute_flat_loss(logits, torch.full_like(labels, -100)),
    "twice": lambda logits, labels: compute_flat_loss(logits, labels) + compute_flat_loss(logits, labels.flip(0)),
}


@pytest.mark.parametrize("model_class", [LanguageModel, UntracedModel])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformed_logits_are_fused(model_class, name):
    batch = make_batch()
    assert_fused(*make_models(model_class, transform=TRANSFORMS[name]), lambda model: model(*batch)[0])


@pytest.mark.parametrize("name", LOSSES)
def test_loss_is_fused_inside_and_outside_the_model(name):
    models, (token_ids, labels) = make_models(compute_loss=LOSSES[name], tied=True), make_batch()
    assert_fused(*models, lambda model: model(token_ids, labels)[0])
    fx.capture(models[0], token_ids)
    assert_fused(*models, lambda model: LOSSES[name](model(token_ids), labels))


@pytest.mark.parametrize("model_class", [MatmulModel, FunctionalModel, UntracedMatmulModel, UntracedFunctionalModel])
def test_head_that_reads_the_embedding_is_fused(model_class):
    batch = make_batch()
    assert_fused(*make_models(model_class), lambda model: model(*batch)[0])


@given(
    reduction=st.sampled_from(["mean", "sum", "none"]),
    label_smoothing=st.sampled_from([0.0, 0.2]),
    ignore_index=st.sampled_from([-100, 0, 7]),
    has_class_weights=st.booleans(),
    bias=st.booleans(),
    frozen_name=st.sampled_from(["head", "embedding", None]),
    shape=st.tuples(st.integers(2, 4), st.integers(2, 9)),
)
def test_loss_options_are_exact(reduction, label_smoothing, ignore_index, has_class_weights, bias, frozen_name, shape):
    models, (token_ids, labels) = make_models(bias=bias), make_batch(*shape)
    options = {"reduction": reduction, "label_smoothing": label_smoothing, "ignore_index": ignore_index}
    options["weight"] = torch.rand(VOCAB_SIZE) + 0.1 if has_class_weights else None
    labels = labels.masked_fill(labels < 0, ignore_index)
    for model in models if frozen_name else ():
        model.get_submodule(frozen_name).requires_grad_(False)
    assert_fused(*models, lambda model: compute_flat_loss(model(token_ids), labels, **options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("uses_autocast", [True, False])
def test_low_precision_matches_to_rounding(dtype, uses_autocast):
    batch, models = make_batch(), make_models(transform=TRANSFORMS["soft_capping"])
    for model in () if uses_autocast else models:
        model.to(dtype)

    def compute_loss(model):
        with torch.autocast("cpu", dtype, enabled=uses_autocast):
            loss, logits = model(*batch)
        assert logits.dtype == dtype
        return loss * 256

    compute_loss(models[0])
    epsilon = torch.finfo(dtype).eps
    assert_fused(*models, compute_loss, rtol=2 * epsilon, atol=64 * epsilon)


def test_quantized_head_is_fused():
    models, batch = make_models(tied=True), make_batch()
    for model in models:
        fx.apply_aware_substitution(model, rules=[{"modules": "head", "weight": "int4", "input": "int8"}])
        fx.capture(model, batch)
    assert_fused(*models, lambda model: model(*batch)[0])
    torch.testing.assert_close(*(model(*batch)[1] for model in models))


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def mask_through_view(logits, labels):
    logits[:, 1][..., 3] = -5.0
    return compute_flat_loss(logits, labels)


def scale_without_gradient(logits, labels):
    logits.detach().mul_(3)
    return compute_flat_loss(logits, labels)


def scale_gradient_in_hook(logits, labels):
    logits.register_hook(lambda grad: grad * 3)
    return compute_flat_loss(logits, labels)


DENSE_LOSSES = {
    "logsumexp": lambda logits, labels: logits.logsumexp(-1).square().mean() + compute_flat_loss(logits, labels),
    "class indices": lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), torch.ones(27, VOCAB_SIZE) / 50),
    "autograd function": lambda logits, labels: compute_flat_loss(ReverseGradient.apply(logits), labels),
    "hook": scale_gradient_in_hook,
    "fill_": mask_through_view,
    "mul_": scale_without_gradient,
    "log_softmax": lambda logits, labels: F.cross_entropy(logits, torch.zeros(3, VOCAB_SIZE, dtype=torch.long)),
    "sum": lambda logits, labels: logits.transpose_(0, 2)[1].sum(),
}


@pytest.mark.parametrize("reason", DENSE_LOSSES)
def test_other_uses_of_the_logits_are_exact_and_reported(reason):
    (model, reference), (token_ids, labels) = make_models(), make_batch()
    results = [run_step(m, lambda m: DENSE_LOSSES[reason](m(token_ids), labels)) for m in (model, reference)]
    torch.testing.assert_close(*results)
    (site,) = fx.report(model).sites
    assert not site.changed and (reason in site.detail or reason == "sum")


def test_reader_in_the_graph_is_reported():
    model = fx.fuse_linear_cross_entropy(LanguageModel(DENSE_LOSSES["logsumexp"]))
    with pytest.raises(fx.NoMatchError, match="head:linear: all logits are computed: logsumexp reads them"):
        model(*make_batch())


def test_model_without_a_head_is_an_error_unless_include_names_one():
    reference = nn.ModuleDict({"body": nn.Linear(4, WIDTH), "classifier": nn.Linear(WIDTH, VOCAB_SIZE)})
    reference, features, labels = nn.Sequential(*reference.values()), torch.randn(20, 4), torch.arange(20)
    with pytest.raises(fx.NoMatchError, match="found no output head"):
        fx.fuse_linear_cross_entropy(copy.deepcopy(reference))(features)
    model = fx.capture(fx.fuse_linear_cross_entropy(copy.deepcopy(reference), CHUNK_SIZE, include="1"), features)
    assert_fused(model, reference, lambda model: F.cross_entropy(model(features), labels))


def save_and_load(tensor):
    torch.save(tensor, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


READERS = {
    "softmax": lambda logits: logits.softmax(-1),
    "argmax": lambda logits: logits[:, 1:].argmax(-1, keepdim=True),
    "numpy": lambda logits: logits.detach().numpy(),
    "tolist": lambda logits: logits[0, 1].tolist(),
    "item": lambda logits: logits[1, 2, 3].item(),
    "cat": lambda logits: torch.cat([logits, logits * 2]),
    "split": lambda logits: [part + 1 for part in logits.split(7, -1)],
    "permute": lambda logits: logits.permute(2, 0, 1).reshape(-1),
    "save": save_and_load,
    "pickle": lambda logits: pickle.loads(pickle.dumps(logits.detach())),
    "deepcopy": lambda logits: copy.deepcopy(logits.detach()),
    "repr": lambda logits: torch.tensor(repr(logits.detach()[0, 0, :2]).count(".")),
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_logits_have_their_true_values_after_the_backward_pass(name, mode):
    batch, results = make_batch(), []
    for model in make_models(transform=TRANSFORMS["soft_capping"]):
        loss, logits = model(*batch)
        loss.backward()
        with mode():
            results.append(READERS[name](logits))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


UPDATES = {
    "optimizer": lambda head: torch.optim.AdamW(head.parameters(), fused=True).step(),
    "data": lambda head: head.weight.data.mul_(2),
    "one_element": lambda head: head.weight.data[7, 5:6].add_(1e-4),
    "bias": lambda head: head.bias.data.neg_(),
    "load_state_dict": lambda head: head.load_state_dict(nn.Linear(WIDTH, VOCAB_SIZE).state_dict()),
}


@pytest.mark.parametrize("name", UPDATES)
def test_read_after_the_head_has_changed_raises_and_a_clone_stays_valid(name):
    (model, reference), batch = make_models(), make_batch()
    (loss, logits), expected = model(*batch), reference(*batch)[1]
    copies = [model(*batch)[1].detach().clone(), model(*batch)[1][:, -1].cpu()]
    loss.backward()
    UPDATES[name](model.head)
    with pytest.raises(fx.TransformError, match="weights have changed since the forward pass"):
        logits.sum()
    with pytest.raises(fx.TransformError, match="weights have changed since the forward pass"):
        compute_flat_loss(logits, batch[1].flip(0))
    torch.testing.assert_close(copies, [expected, expected[:, -1]])


def test_repeated_and_second_order_backward_passes_are_exact():
    batch = make_batch()

    def compute_loss(model):
        loss = model(*batch)[0]
        loss.backward(retain_graph=True)
        gradients = torch.autograd.grad(loss, [model.head.weight, model.hidden.weight], create_graph=True)
        return loss + sum(gradient.square().sum() for gradient in gradients)

    torch.testing.assert_close(*(run_step(model, compute_loss) for model in make_models(tied=True)))


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_head_inside_activation_checkpointing_is_exact(use_reentrant):
    batch, scale = make_batch(), torch.ones((), requires_grad=True)
    assert_fused(
        *make_models(transform=TRANSFORMS["soft_capping"]),
        lambda model: checkpoint(lambda scale: model(*batch)[0] * scale, scale, use_reentrant=use_reentrant),
    )


def test_label_outside_the_vocabulary_raises():
    (model, _), (token_ids, labels) = make_models(), make_batch()
    for label in (VOCAB_SIZE, -1):
        with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)"):
            model(token_ids, torch.full_like(labels, label))


def test_graph_module_and_copies_are_fused():
    class Classifier(nn.Sequential):
        def forward(self, features, labels):
            return F.cross_entropy(self[1](self[0](features)) * 2, labels)

    reference, batch = (
        Classifier(nn.Linear(4, WIDTH), nn.Linear(WIDTH, VOCAB_SIZE)),
        (torch.randn(20, 4), torch.arange(20)),
    )
    graph_module = fx.fuse_linear_cross_entropy(torch.fx.symbolic_trace(copy.deepcopy(reference)), CHUNK_SIZE)
    assert_fused(fx.capture(graph_module, batch), reference, lambda model: model(*batch))
    (model, reference), batch = make_models(), make_batch()
    for model_copy in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_fused(fx.capture(model_copy, batch), reference, lambda model: model(*batch)[0])


@pytest.mark.parametrize("name", ["llama", "gemma2", "mixtral", "gpt2", "bloom", "t5", "bart"])
def test_transformers_model_is_fused(name):
    architecture = ZOO[name]
    model, reference = fx.fuse_linear_cross_entropy(architecture.build_model(), CHUNK_SIZE), architecture.build_model()
    batch = architecture.make_batch() | ({"num_items_in_batch": 50} if name == "llama" else {})
    assert_loss_and_gradients_close(
        *(compute_loss_and_gradients(architecture, module, batch) for module in (model, reference))
    )
    (site,) = fx.report(model).sites
    assert site.changed and "latest call" not in site.detail
    torch.testing.assert_close(model(**batch).logits, reference(**batch).logits)
    assert type(model.eval()(**batch).logits) is torch.Tensor


@pytest.mark.parametrize("model_class", [LanguageModel, UntracedModel])
def test_first_call_computes_no_dense_logits(model_class):
    reference, batch = model_class(nn.CrossEntropyLoss()), make_batch(8, 64)
    reference.head, reference.transform = nn.Linear(WIDTH, 4096), lambda logits, *_: (logits / 2).transpose(1, 2)
    reference.embedding = nn.Embedding(4096, WIDTH)
    model = fx.fuse_linear_cross_entropy(copy.deepcopy(reference), 32)
    with torch.profiler.profile(profile_memory=True, activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        actual = run_step(model, lambda model: model(*batch)[0])
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 8 * 64 * 4096  # a quarter of the logits
    torch.testing.assert_close(actual, run_step(reference, lambda model: model(*batch)[0]))


@pytest.mark.parametrize("compute_loss", [mask_through_view, LOSSES["masked"], DENSE_LOSSES["logsumexp"]])
def test_deferred_values_in_tracing_give_the_same_graph(compute_loss, monkeypatch):
    monkeypatch.setattr(function_mode, "MIN_TRACED_LOGIT_COUNT", 0)
    reference, batch = LanguageModel(compute_loss, TRANSFORMS["in_place"]), make_batch()
    model = fx.fuse_linear_cross_entropy(copy.deepcopy(reference), allow_no_match=True)
    fx.apply_aware_substitution(model, weights="fp32")
    torch.testing.assert_close(*(run_step(module, lambda module: module(*batch)[0]) for module in (model, reference)))
    assert not fx.report(model).untraced


@pytest.mark.parametrize("chunk_size", [0, 1.5, True, "8"])
def test_invalid_chunk_size_is_refused(chunk_size):
    with pytest.raises(ValueError, match=r"^chunk_size must be a positive integer"):
        fx.fuse_linear_cross_entropy(LanguageModel(), chunk_size)
