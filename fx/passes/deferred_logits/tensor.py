"""A tensor of logits that has no memory until an op needs its values.

It is an ordinary output of the autograd graph, and every ATen op on it gives the true result. Views and the ops in
`row_ops` stay deferred, a cross-entropy runs in chunks, and any other op computes the values once.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import _torch_compat
from ..._torch_compat import DisableTorchFunctionSubclass, tree_map_only
from ...tracing import SANDBOX
from ...utils import dynamo_disable, is_being_exported
from .cross_entropy import LossCall, compute_cross_entropy
from .head import HeadCall, HeadOptions, LogitRows
from .row_ops import IN_PLACE_OPS, aten, record_op, slice_classes

# These methods access memory without the dispatcher.
_MEMORY_METHODS = {
    "numpy", "tolist", "data_ptr", "untyped_storage", "storage", "share_memory_", "is_shared", "apply_", "__array__",
    "__dlpack__", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__",
}  # fmt: skip
_DTYPE_VIEWS = (aten.view.dtype, aten.view_as_complex.default)
_ARITHMETIC_NAMES = {"add", "sub", "subtract", "mul", "multiply", "div", "divide", "truediv", "true_divide", "clamp"}


class _Storage:
    """The memory that a deferred tensor shares with its views: `rows` in row-major order."""

    def __init__(self, rows: LogitRows) -> None:
        self.rows = replace(rows, indices=rows.indices.flatten().clone())
        self.numel = rows.indices.numel() * rows.class_count
        self.values: Tensor | None = None
        self.alias_token = torch.UntypedStorage(1)

    def get_values(self, reason: str | None) -> Tensor:
        """Returns the values. A `reason` is reported, and ends the fusion of losses for this call of the head."""
        if self.values is None:
            self.rows.head.check_unchanged()
            with torch.inference_mode(False):
                self.values = self.rows.compute_values().contiguous()
        if reason and not SANDBOX.is_active():
            self.rows.head.record_fallback(reason)
        return self.values


class DeferredLogits(Tensor):
    """The result of `defer_linear`, or of a deferred op on it."""

    _deferred: _Storage

    @staticmethod
    def __new__(cls: Any, storage: _Storage, layout: Tensor) -> "DeferredLogits":  # pyright: ignore
        """Returns the view of `storage` that has the size, strides and offset of `layout`."""
        device = storage.rows.indices.device
        tensor = _torch_compat.make_wrapper_subclass(
            cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=device
        )
        tensor._deferred = storage
        return tensor

    @classmethod
    @dynamo_disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with DisableTorchFunctionSubclass():
            if func is F.cross_entropy or func is F.nll_loss:
                if (loss := _fuse_loss(LossCall(func, *args, **kwargs))) is not None:
                    return loss
            elif name in ("register_hook", "retain_grad"):
                _prepare_gradient_hook(*args, **kwargs)
            elif name == "untyped_storage" and SANDBOX.is_active():  # the tracer only needs an id that aliases share
                return args[0]._deferred.alias_token
            elif name in _MEMORY_METHODS and isinstance(args[0], cls):
                values = _get_dense_view(args[0], f"{name} reads them").requires_grad_(args[0].requires_grad)
                if name == "__deepcopy__":
                    return values.detach().clone().requires_grad_(values.requires_grad)
                return func(values, *args[1:], **kwargs)
            elif name in ("clone", "cpu") and args and isinstance(args[0], cls):
                return _preserve_values(func(*args, **kwargs))
            elif name.strip("_") in _ARITHMETIC_NAMES or name.strip("_")[1:] in _ARITHMETIC_NAMES:
                args, kwargs = _copy_row_operands(name, args, kwargs)
            return func(*args, **kwargs)

    @classmethod
    @dynamo_disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # pyright: ignore
        kwargs = kwargs or {}
        with DisableTorchFunctionSubclass():
            result = _defer_op(func, args, kwargs)
            return _run_dense_op(func, args, kwargs) if result is None else result


def _wrap_rows(rows: LogitRows) -> DeferredLogits:
    layout = torch.empty((*rows.indices.shape, rows.class_count), dtype=rows.dtype, device="meta")
    return DeferredLogits(_Storage(rows), layout)


def _apply_layout(base: Tensor, logits: Tensor) -> Tensor:
    return base.as_strided(logits.shape, logits.stride(), logits.storage_offset())


def _get_dense_view(logits: DeferredLogits, reason: str) -> Tensor:
    return _apply_layout(logits._deferred.get_values(reason), logits).detach()


def _describe_rows(logits: DeferredLogits) -> LogitRows | None:
    """Returns the rows of the view `logits`, or None if it has values or its last axis isn't the class axis."""
    storage = logits._deferred
    width, sizes, strides = storage.rows.class_count, logits.shape, logits.stride()
    if storage.values is not None or logits.ndim == 0 or width == 0 or sizes[-1] == 0 or strides[-1] != 1:
        return None
    first_row, start = divmod(int(logits.storage_offset()), width)
    splits_rows = any(stride % width and size > 1 for size, stride in zip(sizes[:-1], strides, strict=False))
    if splits_rows or start + sizes[-1] > width:
        return None
    indices = storage.rows.indices.as_strided(sizes[:-1], [stride // width for stride in strides[:-1]], first_row)
    rows = replace(storage.rows, indices=indices)
    return rows if sizes[-1] == width else slice_classes(rows, start, start + sizes[-1])


def _defer_op(func: Any, args: Any, kwargs: Any) -> Any:
    """Returns the result of an ATen op, or None if the op needs all values."""
    indices = [index for index, arg in enumerate(args) if isinstance(arg, DeferredLogits)]
    if len(indices) != 1:
        return None
    logits = args[indices[0]]
    storage = logits._deferred
    if (func.is_view or func is aten._unsafe_view.default) and func not in _DTYPE_VIEWS and indices == [0]:
        # In inference mode, composite ops such as `reshape` and `to` arrive whole, and only some calls give a view.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        base = torch.empty(storage.numel, dtype=logits.dtype, device="meta")
        layouts = func(_apply_layout(base, logits), *args[1:], **kwargs)
        with torch.inference_mode(logits.is_inference()):  # a view shares the version counter of its base
            return tree_map_only(Tensor, lambda layout: DeferredLogits(storage, layout), layouts)
    if (rows := _describe_rows(logits)) is None:
        is_permutation = storage.values is None and logits.numel() == storage.numel and 0 not in logits.stride()
        is_plain_clone = func is aten.clone.default and kwargs.get("memory_format") in (None, torch.preserve_format)
        return DeferredLogits(_Storage(storage.rows), logits) if is_permutation and is_plain_clone else None
    if func.overloadpacket in IN_PLACE_OPS and indices == [0]:
        return logits if _defer_in_place_op(logits, rows, func, args, kwargs) else None
    if func is aten.argmax.default and args[1:2] in ((-1,), (logits.ndim - 1,)) and logits.numel():
        rows.head.check_unchanged()
        size = rows.head.chunk_size
        chunks = [rows.compute_values(slice(i, i + size)).argmax(1) for i in range(0, rows.indices.numel(), size)]
        return torch.cat(chunks).view(*logits.shape[:-1], *[1] * any(args[2:]))
    result = record_op(rows, indices[0], func, args, kwargs)
    return None if result is None else _wrap_rows(result)


def _defer_in_place_op(logits: DeferredLogits, rows: LogitRows, func: Any, args: Any, kwargs: Any) -> bool:
    """Appends the op to the storage if it covers all of it, and autograd records it. Returns whether it did."""
    storage = logits._deferred
    is_whole = logits.is_contiguous() and logits.numel() == storage.numel
    if not is_whole or (rows.head.node is not None and not (logits.requires_grad and torch.is_grad_enabled())):
        return False
    out_of_place = getattr(IN_PLACE_OPS[func.overloadpacket], func._overloadname)
    result = record_op(rows, 0, out_of_place, args, kwargs)
    if result is None or result.dtype != rows.dtype:
        return False
    storage.rows = replace(storage.rows, ops=result.ops)
    return True


def _run_dense_op(func: Any, args: Any, kwargs: Any) -> Any:
    reason, originals = f"{func.overloadpacket.__name__} reads them", {}

    def unwrap_logits(logits: DeferredLogits) -> Tensor:
        values = _get_dense_view(logits, reason)
        originals[id(values)] = logits
        return values

    def wrap_result(result: Tensor) -> Tensor:
        logits = originals.get(id(result))
        if logits is not None and (result.shape, result.stride()) != (logits.shape, logits.stride()):
            with _torch_compat.no_dispatch():  # an op such as `transpose_` has changed the layout
                logits.as_strided_(result.shape, result.stride(), result.storage_offset())
        return result if logits is None else logits

    args, kwargs = tree_map_only(DeferredLogits, unwrap_logits, (args, kwargs))
    return tree_map_only(Tensor, wrap_result, func(*args, **kwargs))


def _preserve_values(logits: Tensor) -> Tensor:
    """Keeps an explicit copy readable after an optimizer step, by storing its values or the weight, if that is less."""
    if isinstance(logits, DeferredLogits) and logits._deferred.values is None and not SANDBOX.is_active():
        rows = logits._deferred.rows
        if len(rows.indices) <= rows.head.weight.shape[1]:
            logits._deferred.get_values(None)
        else:
            rows.head.copy_parameters()
    return logits


def _copy_row_operands(name: str, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Copies the operands that a deferred op would keep, such as a bias, so that later writes don't reach it."""
    logits = next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, DeferredLogits)), None)
    is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    if logits is None or logits.ndim == 0 or "out" in kwargs or (is_in_place and args[0] is not logits):
        return args, kwargs

    def copy_operand(tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, DeferredLogits) or tensor.numel() > logits.shape[-1] else tensor.clone()

    return tree_map_only(Tensor, copy_operand, (args, kwargs))


def _prepare_gradient_hook(logits: DeferredLogits, hook: Any = None) -> None:
    """Ensures that `hook` runs, although the gradient of a fused loss bypasses `logits`."""
    head = logits._deferred.rows.head
    if not (getattr(hook, "__module__", None) or "").startswith("torch.distributed."):
        head.record_fallback("a hook or retain_grad needs their gradient")
        return
    # FSDP's hook only marks the start of the module's backward pass.
    operands = (op.operand for op in logits._deferred.rows.ops)
    for tensor in (head.hidden, head.weight, head.bias, *operands):
        if tensor is not None and tensor.requires_grad:
            tensor.register_hook(hook)


def get_logit_rows(logits: Tensor) -> LogitRows | None:
    """Returns the description of `logits`, with classes on the last axis, if a loss may be computed from it."""
    if not isinstance(logits, DeferredLogits):
        return None
    with DisableTorchFunctionSubclass():
        rows = _describe_rows(logits)
        if rows is None or not rows.head.is_fusable:
            return None
        if torch.is_grad_enabled() and logits.requires_grad and not rows.head.is_source_of(logits):
            rows.head.record_fallback("their gradient passes through a custom autograd function, or is detached")
            return None
        return rows


def _fuse_loss(call: LossCall) -> Tensor | None:
    logits = call.input
    if not isinstance(logits, DeferredLogits):
        return None
    if reason := call.get_unsupported_reason():
        logits._deferred.rows.head.record_fallback(reason)
        return None
    rows = get_logit_rows(logits.movedim(1, -1))
    return None if rows is None else compute_cross_entropy(call, rows, torch.is_grad_enabled() and logits.requires_grad)


class _DeferredLinear(torch.autograd.Function):
    """The backward pass runs only for ops that have read the dense logits."""

    @staticmethod
    def forward(ctx: Any, rows: LogitRows, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.set_materialize_grads(False)
        return _wrap_rows(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        if grad is None:
            return None, None, None, None
        (hidden, weight), (_, needs_hidden, needs_weight, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.reshape(-1, len(weight))
        return (
            None,
            grad @ weight if needs_hidden else None,
            grad.T @ hidden if needs_weight else None,
            grad.sum(0) if needs_bias else None,
        )


def _get_unsupported_reason(hidden: Tensor, weight: Tensor, bias: Tensor | None, dtypes: set[Any]) -> str | None:
    tensors = [tensor for tensor in (hidden, weight, bias) if tensor is not None]
    if is_being_exported() or _torch_compat.are_functorch_transforms_active():
        return "an exporter or torch.func is tracing the model"
    if any(torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        return "forward-mode differentiation is active"
    for tensor in tensors:
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if not is_plain or tensor.is_meta or tensor.is_nested or not tensor.is_floating_point() or not tensor.numel():
            return f"an operand is an empty, meta or non-dense tensor, or a subclass: {type(tensor).__name__}"
    is_matrix = weight.ndim == 2 and hidden.shape[-1:] == weight.shape[1:]
    if not is_matrix or len(dtypes) > 1 or (bias is not None and bias.shape != weight.shape[:1]):
        return "the shapes or dtypes of the operands aren't those of a linear layer"
    return None


def defer_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None, options: HeadOptions) -> Tensor:
    """Returns `F.linear(hidden, weight, bias)`, as `DeferredLogits` unless `options.status` gets a reason not to."""
    dtypes = {tensor.dtype for tensor in (hidden, weight, bias) if tensor is not None}
    if not hidden.is_meta and torch.is_autocast_enabled(hidden.device.type) and torch.float64 not in dtypes:
        dtypes = {torch.get_autocast_dtype(hidden.device.type)}
    options.status.fallback_reason = _get_unsupported_reason(hidden, weight, bias, dtypes)
    if options.status.fallback_reason:
        return F.linear(hidden, weight, bias)
    head = HeadCall(hidden, weight, bias, dtypes.pop(), options)
    indices = torch.arange(len(head.hidden), device=hidden.device).view(hidden.shape[:-1])
    rows = LogitRows(head, indices, len(weight), head.hidden.dtype)
    logits: Any = _DeferredLinear.apply(rows, head.hidden, head.weight, head.bias)
    head.node = logits.grad_fn
    return logits
