"""Whole-model pickles of this release, and of commit 3eda4ae."""

import pickle
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from composer_fx import fx
from tests.toys import WIDTH, build_stack

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures/3eda4ae/pickles"


@pytest.mark.parametrize("name", ["module", "graph_module", "convolution"])
def test_version_1_pickle_gives_its_recorded_output_and_trains(name):
    stored = fx.load_pickled_model(FIXTURE_DIRECTORY / f"{name}.pt")
    for model in (stored["model"], pickle.loads(pickle.dumps(stored["model"]))):
        torch.testing.assert_close(model.eval()(stored["input"]), stored["output"])
    stored["model"].train()(stored["input"]).sum().backward()
    assert all(parameter.grad is not None for parameter in stored["model"].parameters())


def test_version_1_pickle_keeps_all_four_transforms():
    stored = fx.load_pickled_model(FIXTURE_DIRECTORY / "module.pt")
    stored["model"].train()(stored["input"])
    report = fx.report(stored["model"])
    counts = {"stochastic_residual": 2, "replace_op": 1, "aware_substitution": 6, "fuse_parallel_linears": 2}
    assert report.counts == counts
    assert re.findall(r"p=([\d.]+)", str(report)) == ["0.15", "0.3"]


def test_pickle_names_only_the_stable_entry_points(tmp_path):
    model, x = build_stack(), torch.randn(4, 3, WIDTH)
    fx.fuse_parallel_linears(fx.apply_stochastic_residual(model, 0.3))
    fx.apply_aware_substitution(model, fx.parse_format("int4"), {"format": "int8", "observer": "minmax"})
    model(x)
    content = pickle.dumps(model.eval(), protocol=2)
    assert set(re.findall(rb"composer_fx\.fx\.([\w.]+\n\w+)", content)) == {
        b"serialization\nrebuild_forward",
        b"serialization\nrebuild_pass_manager",
        b"errors\nraise_replication_error",
    }
    (tmp_path / "model.pkl").write_bytes(content)
    loaded = fx.load_pickled_model(tmp_path / "model.pkl")
    assert fx.report(loaded).counts == fx.report(model).counts
    assert torch.equal(loaded(x), model(x))


def test_data_parallel_replication_raises_until_restore():
    model = fx.apply_aware_substitution(nn.Sequential(nn.Linear(8, 8)), "int8")
    with pytest.raises(fx.TransformError, match="DistributedDataParallel"):
        model._replicate_for_data_parallel()
    assert fx.restore(model)._replicate_for_data_parallel()._is_replica
