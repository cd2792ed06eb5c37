"""Logits that are computed on demand, and losses over them in chunks. The fused loss and distillation share them."""

from .chunking import compute_chunked_loss
from .function_mode import DeferHeadMode, DeferTracedLogitsMode
from .head import HeadOptions, HeadStatus
from .tensor import DeferredLogits, defer_linear, get_logit_rows

__all__ = [
    "DeferHeadMode",
    "DeferTracedLogitsMode",
    "DeferredLogits",
    "HeadOptions",
    "HeadStatus",
    "compute_chunked_loss",
    "defer_linear",
    "get_logit_rows",
]
