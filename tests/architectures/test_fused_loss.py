"""The fused loss against the untransformed model, on every text architecture of the catalog."""

import pytest
import torch

from composer_fx import fx
from tests.zoo import assert_loss_and_gradients_close, compute_loss_and_gradients

from .builders import TEXT_TASKS

pytestmark = pytest.mark.filterwarnings("ignore")
CHUNK_SIZE = 7


def test_fused_loss_is_exact_and_computes_no_logits(architecture):
    if architecture.task not in TEXT_TASKS:
        pytest.skip("has no language-model loss")
    model, reference = architecture.build_model(), architecture.build_model()
    fx.fuse_linear_cross_entropy(model, CHUNK_SIZE)
    for shape in [(4, 12), (3, 9)]:
        batch = architecture.make_batch(*shape)
        batch["labels"][:, 2:4] = -100
        assert_loss_and_gradients_close(
            *(compute_loss_and_gradients(architecture, module, batch) for module in (model, reference))
        )
    (site,) = fx.report(model).sites
    assert site.changed and "latest call" not in site.detail, site
    torch.testing.assert_close(model(**batch).logits, reference(**batch).logits, rtol=1e-4, atol=1e-4)
