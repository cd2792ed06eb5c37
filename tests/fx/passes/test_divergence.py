import math

import pytest
import torch
import torch.nn.functional as F

from composer_fx.fx.passes.quantization import divergence


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_and_gradients_are_those_of_torchs_kl_div(dtype, monkeypatch):
    monkeypatch.setattr(divergence, "_CPU_CHUNK_NUMEL", 30)
    student, teacher, weights = torch.randn(3, 5, 7).to(dtype).requires_grad_(), torch.randn(3, 5, 7), torch.rand(3, 5)
    expected = F.kl_div((student.float() / 2).log_softmax(2), (teacher / 2).softmax(2), reduction="none").sum(2)
    actual = divergence.compute_kl_divergence(student, teacher, 2)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(result, student, weights) for result in (actual, expected)))


def test_a_class_with_zero_probability_contributes_zero():
    student, teacher = (torch.tensor([[logit, 0.0, -math.inf]], requires_grad=True) for logit in (1.0, 2.0))
    actual = divergence.compute_kl_divergence(student, teacher.detach(), 1)
    torch.testing.assert_close(actual, divergence.compute_kl_divergence(student[:, :2], teacher[:, :2].detach(), 1))
    assert torch.autograd.grad(actual, student)[0][0, 2] == 0
