"""`composer-fx train` with the fused loss."""

import json

import pytest
import torch

from composer_fx.fx.passes.deferred_logits.head import HeadCall

from .conftest import TINY_CHAT, TINY_LM, load_saved_state


@pytest.mark.parametrize("arguments", [TINY_LM, pytest.param(TINY_CHAT, marks=pytest.mark.slow)], ids=["text", "chat"])
def test_training_and_evaluation_compute_no_dense_logits(train, arguments, monkeypatch):
    reasons, arguments = [], [*arguments, "algorithms=null", "optimizer.eps=1e-3"]
    monkeypatch.setattr(HeadCall, "record_fallback", lambda _, reason: reasons.append(reason))
    plain, fused = train(*arguments), train(*arguments, "algorithms={fuse_linear_cross_entropy: {chunk_size: 8}}")
    torch.testing.assert_close(load_saved_state(fused)["model"], load_saved_state(plain)["model"])
    assert reasons == []
    assert json.loads((fused / "report.json").read_text())["counts"] == {"fuse_linear_cross_entropy": 1}
