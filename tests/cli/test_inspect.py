import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import transformers
from torch import nn

from composer_fx.cli.graph_drawer import draw_graphs
from composer_fx.cli.reports import format_report
from composer_fx.fx import Report, Site

from .conftest import TINY_LM

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz: apt-get install graphviz")


def get_svg_labels(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_inspect_70b_llama_from_config(cli):
    sizes = {"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    transformers.LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8).save_pretrained("llama-70b")
    drop_rate_override = "algorithms.stochastic_residual={drop_rate: 0.25, drop_distribution: uniform}"
    summary = json.loads(cli("inspect", "finetune_qat", "model.name=llama-70b", drop_rate_override, "--json"))
    block = 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672)
    head = 8192 * 128256
    assert summary["parameters"] == 80 * (block + 2 * 8192) + 2 * head + 8192
    assert summary["counts"] == {"stochastic_residual": 160, "aware_substitution": 560, "fuse_linear_cross_entropy": 1}
    assert summary["savings"]["share"] == pytest.approx(0.25 * 80 * block / (80 * block + head), abs=0.002)


def test_inspect_report_matches_training_report(cli, train):
    predicted_sites = json.loads(cli("inspect", *TINY_LM, "--json"))["sites"]
    actual_sites = json.loads((train(*TINY_LM) / "report.json").read_text())["sites"]
    assert {(site["transform"], site["name"], site["changed"]) for site in predicted_sites} == {
        (site["transform"], site["name"], site["changed"]) for site in actual_sites
    }


@needs_graphviz
def test_inspect_prints_report_and_draws_graph(cli):
    output = cli("inspect", *TINY_LM, "--graph", "block.svg")
    assert "layers.* (0-1)" in output and "FLOPs" in output
    labels = get_svg_labels(Path("block.svg").read_bytes())
    assert {"model.model.layers.0", "self_attn.q_proj"} <= set(labels)
    assert "Did you mean" in cli("inspect", *TINY_LM, "--graph", "b.svg", "--block", "model.layers.1", fails=True)


@needs_graphviz
def test_graph_labels_are_escaped():
    name = '<b>"]; x &amp; \\N'
    graph_module = torch.fx.symbolic_trace(nn.Sequential(nn.ReLU()))
    assert name in get_svg_labels(draw_graphs(name, graph_module, graph_module))


def test_inspect_reports_missing_transforms_and_graphviz(cli, monkeypatch):
    assert "nothing to inspect" in cli("inspect", "quickstart", "algorithms={}", fails=True)
    monkeypatch.setenv("PATH", "")
    assert "apt install graphviz" in cli("inspect", "quickstart", "--graph", "block.svg", fails=True)


def test_grouped_report_includes_every_site():
    sites = [
        Site("fuse", f"layers.{index}.q:group", "", index != 2, "no" if index == 2 else "yes") for index in range(12)
    ]
    assert format_report(Report(("fuse",), (*sites, Site("fuse", "head2:group", "", True, "yes")))).splitlines() == [
        "layers.* (0-11)",
        "  + fuse q:group: yes (in 0-1, 3-11)",
        "  - fuse q:group: no (in 2)",
        "outside the numbered blocks",
        "  + fuse head2:group: yes",
        "fuse: 12 changed (+), 1 skipped (-)",
    ]
