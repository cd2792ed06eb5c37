"""Skipping padding against the untransformed model, on the text architectures of the catalog."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from composer_fx import fx
from tests.zoo import assert_loss_and_gradients_close, compute_loss_and_gradients

from .builders import TEXT_TASKS

pytestmark = pytest.mark.filterwarnings("ignore")
PADDED_ARCHITECTURES = {"convbert"}  # its convolutions read padded positions
# Much of their work is in scans, convolutions, or experts that reorder the tokens.
PARTLY_PADDED_ARCHITECTURES = {"dbrx", "jetmoe", "llama4_text", "mamba2", "qwen3_5_text", "qwen3_next", "squeezebert"}


def make_padded_batch(architecture, lengths, side):
    """Returns a batch with these numbers of real tokens. An encoder-decoder's labels are shorter than its inputs."""
    length = max(lengths)
    token_ids = torch.randint(3, 90, (len(lengths), length))
    mask = torch.arange(length) < torch.tensor(lengths)[:, None]
    labels = token_ids.masked_fill(~mask, -100)
    if side == "left":
        mask = mask.flip(1)
    labels = labels[:, :-1].contiguous() if architecture.task == "seq2seq" else token_ids.masked_fill(~mask, -100)
    return {"input_ids": token_ids * mask, "attention_mask": mask.long(), "labels": labels}


def test_skipping_padding_is_exact_and_saves_flops(architecture):
    if architecture.task not in (*TEXT_TASKS, "vision_language"):
        pytest.skip("the model has no padded tokens")
    model, reference = fx.skip_padding(architecture.build_model()), architecture.build_model()
    batches = [architecture.make_batch()]
    if architecture.task in TEXT_TASKS:
        batches.append(make_padded_batch(architecture, [9, 5, 2], "left"))
        batches.append(make_padded_batch(architecture, [13, 3, 4, 2, 6], "right"))
    for batch in batches:
        assert_loss_and_gradients_close(
            *(compute_loss_and_gradients(architecture, module, batch) for module in (model, reference))
        )
    flop_counts = []
    for module in (model, reference):
        with FlopCounterMode(display=False) as counter:
            compute_loss_and_gradients(architecture, module, batches[-1])
        flop_counts.append(counter.get_total_flops())
    ratio = flop_counts[0] / flop_counts[1]
    if architecture.name in PADDED_ARCHITECTURES:
        assert ratio == 1 and "depend on right padding" in str(fx.report(model))
    else:  # 43% of the tokens are real in a text batch, and 88% in a vision-language batch
        is_partial = architecture.name in PARTLY_PADDED_ARCHITECTURES or architecture.task not in TEXT_TASKS
        assert ratio < (0.97 if is_partial else 0.7), str(fx.report(model))
