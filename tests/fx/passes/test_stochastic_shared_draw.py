import copy

import pytest
import torch
import transformers
from torch import nn

from composer_fx import fx


class Block(nn.Module):
    """Each branch adds 1 to a feature of its own, so the output shows which branches a sample kept."""

    def __init__(self, index):
        super().__init__()
        self.first, self.second = (nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(2))
        for offset, branch in enumerate((self.first, self.second)):
            branch[2].weight.data.zero_()
            branch[2].bias.data = torch.eye(8)[2 * index + offset]

    def forward(self, x):
        x = x + self.first(x)
        return x + self.second(x)


def build_model(**options):
    return fx.apply_stochastic_residual(nn.Sequential(*map(Block, range(2))), 0.5, shared_draw=True, **options)


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize(
    ("options", "is_compiled"),
    [({}, False), ({"skip_compute": False}, False), ({"stochastic_method": "block"}, False), ({}, True)],
)
def test_branches_of_one_block_keep_the_same_samples(batch_size, options, is_compiled):
    torch.compiler.reset()  # earlier tests count towards the recompile limit of nn.Sequential
    inputs = torch.zeros(batch_size, 8)
    model = fx.capture(build_model(drop_distribution="linear", **options), (inputs,))
    model = torch.compile(model, backend="eager", fullgraph=True) if is_compiled else model
    outputs = torch.cat([model(inputs) for _ in range(200)])
    assert torch.equal(outputs[:, 0], outputs[:, 1]) and torch.equal(outputs[:, 2], outputs[:, 3])
    is_kept = outputs[:, :4] > 0
    assert is_kept.float().mean(0).tolist() == pytest.approx([0.75, 0.75, 0.5, 0.5], abs=0.1)
    assert (is_kept[:, 0] & is_kept[:, 2]).float().mean().item() == pytest.approx(0.75 * 0.5, abs=0.1)
    assert outputs.max(0).values[:4].tolist() == pytest.approx([4 / 3, 4 / 3, 2, 2])


@pytest.mark.parametrize("architecture", ["llama", "bert", "gpt2"])
def test_skipping_matches_masking_in_transformers(architecture):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config, results = transformers.AutoConfig.for_model(architecture, vocab_size=16, **sizes), []
    for name in config.to_dict():
        if "drop" in name and isinstance(getattr(config, name), float):
            setattr(config, name, 0.0)
    for skip_compute in (True, False):
        torch.manual_seed(0)
        model = transformers.AutoModel.from_config(config).train()
        fx.apply_stochastic_residual(model, 0.4, shared_draw=True, skip_compute=skip_compute)
        output = model(torch.randint(16, (5, 4))).last_hidden_state
        output[..., 0].sum().backward()
        results.append([output, *(parameter.grad for parameter in model.parameters())])
        details = [site.detail for site in fx.report(model).sites if site.changed]
        assert len(details) == 4 and all("one draw for 2 residuals" in detail for detail in details)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


class PreNormBlock(nn.Module):
    def __init__(self, branch_count, returns_middle):
        super().__init__()
        self.branches = nn.ModuleList(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)) for _ in range(branch_count))
        self.returns_middle = returns_middle

    def forward(self, x):
        x = middle = x + self.branches[0](x)
        for branch in self.branches[1:]:
            x = x + branch(x)
        return x * middle.sigmoid() if self.returns_middle else x


@pytest.mark.parametrize("batch_size", [1, 2, 6])
@pytest.mark.parametrize(
    ("branch_count", "returns_middle", "gather_count"), [(2, False, 1), (3, False, 1), (2, True, 2)]
)
def test_a_block_gathers_once_and_matches_masking(batch_size, branch_count, returns_middle, gather_count):
    plain = nn.Sequential(*(PreNormBlock(branch_count, returns_middle) for _ in range(2)))
    inputs = torch.randn(batch_size, 3, 8)
    models = [
        fx.capture(
            fx.apply_stochastic_residual(copy.deepcopy(plain), 0.5, shared_draw=True, skip_compute=skips), (inputs,)
        )
        for skips in (True, False)
    ]
    for seed in range(6):
        results = []
        for model in models:
            torch.manual_seed(seed)
            output = model(inputs)
            results.append([output, *torch.autograd.grad(output.square().sum(), list(model.parameters()))])
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    if not returns_middle:
        assert fx.estimate_savings(models[0], (inputs,)).share == pytest.approx(0.5)
    if batch_size > 1:
        with torch.autograd.profiler.profile() as profile:
            models[0](inputs)
        assert [event.name for event in profile.function_events].count("aten::index_select") == 2 * gather_count
