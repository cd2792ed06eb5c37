"""Each op, as a module and as a function, against a reference built with `quantize`."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from composer_fx import fx
from composer_fx.fx.numerics import get_approximation

FORMAT = {"format": "mxint4", "block_size": 4}  # coarse, and shows along which axis it was applied
ALL_OPS_RULES = [{"input": FORMAT, "weight": FORMAT, "bias": FORMAT, "output": FORMAT}]


def to_format(tensor, axis=-1):
    return fx.quantize(tensor, FORMAT, axis)


class FunctionModule(nn.Module):
    def __init__(self, function, **shapes):
        super().__init__()
        self.function = function
        for name, shape in shapes.items():
            setattr(self, name, shape if isinstance(shape, nn.Module) else nn.Parameter(torch.randn(shape)))

    def forward(self, *inputs):
        return self.function(self, *inputs)


def assert_matches_reference(model, reference, *shapes, **options):
    """Values and all gradients in training, and values in evaluation."""
    inputs = [shape if isinstance(shape, torch.Tensor) else torch.randn(shape, requires_grad=True) for shape in shapes]
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    reference_model = copy.deepcopy(model)
    fx.apply_aware_substitution(model, **options or {"rules": ALL_OPS_RULES})
    results = []
    for module, call in ((model, model), (reference_model, partial(reference, reference_model))):
        result = call(*inputs)
        leaves = [tensor for tensor in (*inputs, *module.parameters()) if tensor.requires_grad]
        gradients = torch.autograd.grad(result.square().sum(), leaves)
        module.eval()
        with torch.no_grad():
            results.append((result, gradients, call(*inputs), list(module.buffers())))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda module, x: F.linear(x, module.weight, module.bias),
        lambda module, x: F.linear(input=x, bias=module.bias, weight=module.weight),
        lambda module, x: torch.addmm(module.bias, x, module.weight.t()),
        lambda module, x: torch.autocast("cpu", enabled=False)(F.linear)(x, module.weight, module.bias),
        None,
    ],
)
def test_linear(function):
    model = FunctionModule(function, weight=(5, 8), bias=(5,)) if function else nn.Linear(8, 5)
    assert_matches_reference(
        model,
        lambda module, x: to_format(F.linear(to_format(x), to_format(module.weight), to_format(module.bias))),
        (3, 8),
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda module, x: x @ module.weight,
        lambda module, x: x.mm(module.weight),
        lambda module, x: torch.einsum("...i,io->...o", x, module.weight),
        lambda module, x: F.linear(x, module.weight.T),
    ],
)
def test_transposed_weight_matches_as_linear(function):
    model = FunctionModule(function, weight=(8, 5))
    assert_matches_reference(
        model, lambda module, x: to_format(x) @ to_format(module.weight, 0), (3, 8), weights=FORMAT, activations=FORMAT
    )


@pytest.mark.parametrize("spatial", [1, 2, 3])
def test_convolutions(spatial):
    shape = (2, 8, *[4] * spatial)
    conv = getattr(nn, f"Conv{spatial}d")(8, 6, 3, padding=1, padding_mode="reflect")
    assert_matches_reference(
        conv,
        lambda module, x: to_format(
            module._conv_forward(to_format(x, 1), to_format(module.weight, 1), to_format(module.bias)), 1
        ),
        shape,
    )
    function = getattr(F, f"conv{spatial}d")
    model = FunctionModule(lambda module, x: function(x, module.weight, stride=2), weight=(6, 8, *[2] * spatial))
    assert_matches_reference(
        model, lambda module, x: to_format(function(to_format(x, 1), to_format(module.weight, 1), stride=2), 1), shape
    )


def test_integer_formats_scale_convolution_per_sample_and_output_channel():
    def compute_reference(module, x):
        weight = fx.quantize(module.weight.flatten(1), "int8").view_as(module.weight)
        return F.conv2d(fx.quantize(x.flatten(1), "int8", role="activation").view_as(x), weight, module.bias)

    assert_matches_reference(nn.Conv2d(3, 4, 3), compute_reference, (2, 3, 5, 5), weights="int8", activations="int8")


def test_depthwise_blocks_span_kernel_positions():
    def compute_reference(module, x):
        return F.conv2d(x, to_format(module.weight.flatten(1)).view_as(module.weight), module.bias, groups=4)

    assert_matches_reference(nn.Conv2d(4, 4, 3, groups=4), compute_reference, (2, 4, 5, 5), weights=FORMAT)


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_transposed_convolutions_scale_each_output_channel(groups):
    def compute_reference(module, x):
        parts = [
            fx.quantize(part.transpose(0, 1), "int8", (1, 2, 3)).transpose(0, 1) for part in module.weight.chunk(groups)
        ]
        return F.conv_transpose2d(x, torch.cat(parts), module.bias, 2, 0, 1, groups)

    conv = nn.ConvTranspose2d(8, 16, 3, 2, groups=groups)
    model = FunctionModule(lambda module, x: module.conv(x, output_size=(8, 8)), conv=conv)
    assert_matches_reference(model, lambda module, x: compute_reference(module.conv, x), (2, 8, 3, 3), weights="int8")


def test_embeddings():
    ids = torch.tensor([[0, 2, 5]])
    assert_matches_reference(
        nn.Embedding(6, 8, padding_idx=0),
        lambda module, ids: to_format(F.embedding(ids, to_format(module.weight), 0)),
        ids,
    )
    model = FunctionModule(lambda module, ids: F.embedding(ids, module.weight), weight=(6, 8))
    assert_matches_reference(model, lambda module, ids: to_format(to_format(module.weight)[ids]), ids)


class DecomposedNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class DecomposedGelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def compute_batch_norm(module, x):
    module.num_batches_tracked += module.training
    return to_format(
        F.batch_norm(
            to_format(x, 1),
            module.running_mean,
            module.running_var,
            to_format(module.weight),
            to_format(module.bias),
            module.training,
        ),
        1,
    )


@pytest.mark.parametrize(
    ("model", "reference"),
    [
        (
            nn.LayerNorm(8),
            lambda module, x: to_format(
                F.layer_norm(to_format(x), (8,), to_format(module.weight), to_format(module.bias))
            ),
        ),
        (nn.RMSNorm(8), lambda module, x: to_format(F.rms_norm(to_format(x), (8,), to_format(module.weight)))),
        (DecomposedNorm(), lambda module, x: to_format(F.rms_norm(to_format(x), (8,), to_format(module.weight), 1e-6))),
        (
            nn.GroupNorm(2, 8),
            lambda module, x: to_format(
                F.group_norm(to_format(x, 1), 2, to_format(module.weight), to_format(module.bias)), 1
            ),
        ),
        (nn.BatchNorm2d(8), compute_batch_norm),
        (
            FunctionModule(lambda module, x: F.layer_norm(x, (8,), module.w), w=(8,)),
            lambda module, x: to_format(F.layer_norm(to_format(x), (8,), to_format(module.w))),
        ),
        (nn.AvgPool2d(2), lambda module, x: to_format(F.avg_pool2d(to_format(x, 1), 2), 1)),
        (
            FunctionModule(lambda module, x: F.max_pool2d(x, 2, return_indices=True)[0]),
            lambda module, x: to_format(F.max_pool2d(to_format(x, 1), 2), 1),
        ),
        (nn.Softmax(1), lambda module, x: to_format(to_format(x, 1).softmax(1), 1)),
        (FunctionModule(lambda module, x: x.softmax(dim=-1)), lambda module, x: to_format(to_format(x).softmax(-1))),
        (nn.Hardswish(), lambda module, x: to_format(F.hardswish(to_format(x)))),
        (FunctionModule(lambda module, x: (x * 2).relu_()), lambda module, x: to_format(to_format(x * 2).relu())),
        (DecomposedGelu(), lambda module, x: to_format(F.gelu(to_format(x), approximate="tanh"))),
        (FunctionModule(lambda module, x: x + x.sin()), lambda module, x: to_format(to_format(x) + to_format(x.sin()))),
        (
            FunctionModule(lambda module, x: x.cos().mul(x) + 1),
            lambda module, x: to_format(to_format(x.cos()) * to_format(x)) + 1,
        ),
        (FunctionModule(lambda module, x: x @ x), lambda module, x: to_format(to_format(x) @ to_format(x, -2))),
        (
            FunctionModule(lambda module, x: x[0].baddbmm(x[1], x[0])),
            lambda module, x: to_format(x[0].baddbmm(to_format(x[1]), to_format(x[0], -2))),
        ),
        (nn.Sequential(nn.AvgPool2d(1), nn.Tanh()), lambda module, x: to_format(to_format(x, 1).tanh(), 1)),
    ],
)
def test_other_ops(model, reference):
    assert_matches_reference(model, reference, (2, 8, 8, 8))


def apply_rotary_pos_emb(q, k, cos):
    return q * cos, k * cos


def test_rotary_embedding():
    model = FunctionModule(lambda module, x, cos: torch.cat(apply_rotary_pos_emb(x, x.sin(), cos)))
    assert_matches_reference(
        model,
        lambda module, x, cos: torch.cat([to_format(to_format(x) * cos), to_format(to_format(x.sin()) * cos)]),
        (3, 8),
        (8,),
    )


@pytest.mark.parametrize("value_axis", ["head", "keys"])
def test_attention_value_blocks_follow_value_axis(value_axis):
    def compute_reference(_, query, key, value):
        scores = to_format(query) @ to_format(key).mT / math.sqrt(8) + torch.full((6, 6), -math.inf).triu(1)
        return to_format(scores.softmax(-1)) @ to_format(value, -1 if value_axis == "head" else -2)

    model = FunctionModule(lambda module, *inputs: F.scaled_dot_product_attention(*inputs, is_causal=True))
    rules = [{"ops": "attention", "input": FORMAT, "value_axis": value_axis}]
    assert_matches_reference(model, compute_reference, *[(2, 2, 6, 8)] * 3, rules=rules)


@pytest.mark.parametrize("mask", [None, torch.ones(5, 6).tril(-1).bool(), torch.ones(5, 6).tril(-1).log()])
def test_decomposed_attention_matches_fused_kernel(mask):
    def compute_attention(_, *inputs):
        return F.scaled_dot_product_attention(*inputs, attn_mask=mask, scale=0.3, enable_gqa=True)

    rules = [{"ops": ["matmul", "softmax"], "input": "fp32"}]
    assert_matches_reference(
        FunctionModule(compute_attention), compute_attention, (2, 4, 5, 8), (2, 2, 6, 8), (2, 2, 6, 8), rules=rules
    )


def test_masked_scores_are_excluded_from_scale():
    mask = torch.tensor([0, 0, 0, -1e4, 0, 0, 0, torch.finfo().min])
    model = FunctionModule(lambda module, x: (x + mask).softmax(-1))
    rules = [{"ops": "softmax", "input": FORMAT}]
    assert_matches_reference(
        model, lambda module, x: (to_format(x * (mask == 0)) + mask).softmax(-1), (3, 8), rules=rules
    )


def run_experts_in_loop(module, x, cast=lambda tensor, axis=-1: tensor):
    result = torch.zeros(len(x), 4)
    for expert in x[:, :3].argmax(1).unique():
        rows = (x[:, :3].argmax(1) == expert).nonzero()[:, 0]
        hidden = F.linear(cast(x[rows]), cast(module.up[expert]))
        result = result.index_add(0, rows, cast(hidden) @ cast(module.down[expert[None]][0], 0))
    return result


def test_expert_weights():
    options = {"weights": FORMAT, "activations": FORMAT}
    model = FunctionModule(run_experts_in_loop, up=(3, 8, 8), down=(3, 8, 4))
    assert_matches_reference(model, partial(run_experts_in_loop, cast=to_format), (12, 8), **options)
    assert [site.name for site in fx.report(model).sites] == ["up", "down"]
    model = FunctionModule(lambda module, x, ids: torch.bmm(module.up[ids], x[..., None]), up=(3, 5, 8))
    assert_matches_reference(
        model,
        lambda module, x, ids: to_format(module.up)[ids] @ to_format(x)[..., None],
        (4, 8),
        torch.tensor([2, 0, 0, 1]),
        **options,
    )


def test_in_place_write_invalidates_shared_quantized_input():
    def run_linears(module, x, cast=lambda tensor: tensor):
        x = x.clone()
        first = F.linear(cast(x), module.weight)
        x[:, :4].mul_(3)
        return torch.cat([first, F.linear(cast(x), module.weight)])

    assert_matches_reference(
        FunctionModule(run_linears, weight=(5, 8)),
        partial(run_linears, cast=to_format),
        (3, 8),
        activations=FORMAT,
        allow_no_match=True,
    )


fx.register_approximation("rms_norm", "test")(lambda x, shape, weight, eps: x / x.abs().mean(-1, keepdim=True))
fx.register_approximation("layer_norm", "test")(lambda x, shape, weight, bias, eps: x * weight + bias + eps * shape[0])


@pytest.mark.parametrize(
    ("model", "op", "name", "value"),
    [
        (nn.Softmax(0), "softmax", "base2", lambda module, x: get_approximation("softmax", "base2")(x, 0)),
        (DecomposedGelu(), "gelu", "polynomial", lambda module, x: get_approximation("gelu", "polynomial")(x)),
        (nn.LayerNorm(8, eps=0.5), "layer_norm", "test", lambda module, x: x * module.weight + module.bias + 4),
    ],
)
def test_approximation_has_gradient_of_exact_op(model, op, name, value):
    def compute_reference(module, x):
        return module(x) + (value(module, x) - module(x)).detach()

    assert_matches_reference(model, compute_reference, (3, 8), rules=[{"ops": op, "approximation": name}])


def test_approximated_decomposed_norm_keeps_affine_transform():
    model, x = DecomposedNorm(), torch.randn(3, 8)
    nn.init.normal_(model.weight)
    fx.apply_aware_substitution(model, rules=[{"ops": "rms_norm", "approximation": "test"}])
    torch.testing.assert_close(model(x), model.weight * x / x.abs().mean(-1, keepdim=True))
