"""The modules that fake-quantize a tensor in a graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch_compat import get_current_backward_id, get_storage_use_count
from ...numerics import PackedSavedTensor, Quantizer, StraightThroughEstimator
from ...utils import is_plain_tensor
from ..ops import MASK_THRESHOLD
from .caching import WEIGHT_CACHE
from .operations import QuantizationAxes
from .saved_tensors import PACKED_ATTRIBUTE, is_saved_unchanged


class BufferPool:
    """Output buffers of weight quantization, reused in the next training step. A copy or pickle of it is empty.

    On a CPU, the page faults of a new allocation cost more than the quantization itself.
    """

    def __init__(self) -> None:
        self.buffers: dict[Any, tuple[Tensor, Any]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return BufferPool, ()

    def get_buffer(self, key: Any, layout: Any, allocate: Callable[[], Tensor]) -> Tensor:
        """Returns the previous buffer of `key` if it is unreferenced and has the same `layout`, else a new one."""
        buffer, previous_layout = self.buffers.pop(key, (None, None))
        # An unreferenced storage has two holders: the pooled tensor, and the Python storage object.
        if buffer is None or previous_layout != layout or get_storage_use_count(buffer.untyped_storage()._cdata) > 2:
            buffer = allocate()
        alias = buffer.data
        self.buffers[key] = buffer, layout
        return alias


class FakeQuantize(nn.Module):
    """Quantizes and dequantizes one tensor of a site, with a straight-through gradient.

    Attributes:
        quantizer: Holds the format and any static scale. Its `name` is the site name followed by the role.
        role: "input", "weight", "bias" or "output".
        axes: The reduced dimensions of the tensor.
        traced_training: The training mode of the graph. None in a user's GraphModule, which sets this module's mode.
        is_masked: Whether values below `MASK_THRESHOLD` pass unchanged and are excluded from the scales.
        shared_quantizers: The quantizers of other sites that use the result. They observe the same ranges.
        source_is_parameter: Whether the tensor is a parameter.
        is_source_temporary: Whether a tensor computed for each call replaces that parameter, as W + BA does.
        buffer_pool: Set for a parameter that is not sharded, whose quantized copy may outlive a call.
        saves_packed: Whether the users of the result save its packed form for the backward pass.
        follows_autocast: Whether autocast would convert the result for all its users.
        on_observe: Called in each eager training call, if set.
    """

    def __init__(
        self,
        quantizer: Quantizer,
        role: str,
        axes: QuantizationAxes,
        traced_training: bool | None,
        is_masked: bool = False,
    ) -> None:
        super().__init__()
        self.quantizer, self.role, self.axes = quantizer, role, axes
        self.traced_training, self.is_masked = traced_training, is_masked
        self.shared_quantizers: list[Quantizer] = []
        self.buffer_pool: BufferPool | None = None
        self.on_observe: Callable[[], None] | None = None
        self.source_is_parameter = self.is_source_temporary = self.saves_packed = self.follows_autocast = False

    def extra_repr(self) -> str:
        """Returns the name and format of the quantizer."""
        return f"{self.quantizer.name}: {self.quantizer.fmt}"

    @property
    def is_training(self) -> bool:
        """Whether the quantizer runs in training mode."""
        return self.training if self.traced_training is None else self.traced_training

    def forward(self, tensor: Any) -> Any:
        """Returns `tensor` fake-quantized, or unchanged if it is not a floating-point tensor."""
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
            return tensor
        if self.is_masked:
            mask = tensor < MASK_THRESHOLD
            return torch.where(mask, tensor, self.quantize_tensor(tensor.masked_fill(mask, 0)))
        if self.traced_training is False and not torch.compiler.is_compiling():
            result = self._evaluate_directly(tensor)
            if result is not None:
                return result
        if (self.source_is_parameter or self.saves_packed or self.follows_autocast) and is_plain_tensor(tensor):
            return _quantize_jointly((self,), (tensor,))[0]
        return self.quantize_tensor(tensor)

    def _evaluate_directly(self, tensor: Tensor) -> Tensor | None:
        """Serves the calls of token-by-token generation with the least Python, or returns None."""
        if not self.source_is_parameter:
            is_eligible = self.axes.dims == (-1,) and self.axes.shape is None and not torch.is_autocast_enabled("cpu")
            return self.quantizer.cast_token(tensor) if is_eligible else None
        if self.buffer_pool is None or torch.is_grad_enabled() or (cache := WEIGHT_CACHE.get_active()) is None:
            return None
        signature, weights, results = cache.get(((self.quantizer, self.axes.dims, self.axes.shape),), (0, (0,), 0))
        return results[0] if weights[0] is tensor and signature == _get_signature(self, weights) else None

    def quantize_tensor(
        self, tensor: Tensor, out: Tensor | None = None, packed: PackedSavedTensor | None = None
    ) -> Tensor:
        """Calls the quantizer on `tensor` along `axes`. With `out`, the result is written there without a gradient."""
        dims, shape, training = self.axes.dims, self.axes.shape, self.is_training
        if self.on_observe is not None and training and not torch.compiler.is_compiling():
            self.on_observe()
        if shape is None:
            return self.quantizer(tensor, training, dims, out=out, packed=packed, sharing=self.shared_quantizers)
        result = self.quantizer(tensor.reshape(shape), training, dims).reshape(tensor.shape)
        return result if out is None else out.copy_(result)


class FusedFakeQuantize(nn.Module):
    """Quantizes the weights of a fused linear separately, into adjacent slices of one buffer."""

    def __init__(self, fake_quantizers: Sequence[FakeQuantize]) -> None:
        super().__init__()
        self.fake_quantizers = tuple(fake_quantizers)

    def forward(self, *weights: Tensor) -> Sequence[Tensor]:
        """Returns the fake-quantized `weights`."""
        if all(map(is_plain_tensor, weights)):
            return _quantize_jointly(self.fake_quantizers, weights)
        return [module.forward(weight) for module, weight in zip(self.fake_quantizers, weights, strict=True)]


def _get_result_dtype(module: FakeQuantize, tensor: Tensor) -> torch.dtype:
    """Returns autocast's dtype where autocast would convert the result, which saves a copy with the same values."""
    if module.follows_autocast and tensor.dtype == torch.float32 and torch.is_autocast_enabled(tensor.device.type):
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype


def _allocate_buffer(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    if len(tensors) == 1:
        return torch.empty_like(tensors[0], dtype=dtype)
    return tensors[0].new_empty((sum(map(len, tensors)), *tensors[0].shape[1:]), dtype=dtype)


def _quantize_into_buffer(
    modules: Sequence[FakeQuantize],
    packed_tensors: Sequence[PackedSavedTensor | None],
    pool: BufferPool | None,
    *tensors: Tensor,
) -> tuple[Tensor, ...]:
    allocate = partial(_allocate_buffer, tensors, _get_result_dtype(modules[0], tensors[0]))
    if pool is None:
        buffer = allocate()
    else:
        layout = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]
        buffer = pool.get_buffer(tuple(module.quantizer.name for module in modules), layout, allocate)
    outputs = (buffer,) if len(tensors) == 1 else buffer.split_with_sizes(list(map(len, tensors)))
    for module, tensor, output, packed in zip(modules, tensors, outputs, packed_tensors, strict=True):
        module.quantize_tensor(tensor.detach(), output, packed)
    return tuple(outputs)


def _get_signature(module: FakeQuantize, weights: Sequence[Tensor]) -> Any:
    # The entry references the weights, so their ids stay unique. The version detects a write in the model's own code.
    versions = [(id(weight), weight.data_ptr(), weight.is_inference() or weight._version) for weight in weights]
    return versions, _get_result_dtype(module, weights[0])


def _get_cached_weights(cache: dict[Any, Any], modules: Sequence[FakeQuantize], weights: Sequence[Tensor]) -> Any:
    key = tuple([(module.quantizer, module.axes.dims, module.axes.shape) for module in modules])
    signature = _get_signature(modules[0], weights)
    entry = cache.get(key)
    if entry is None or entry[0] != signature:
        with torch.inference_mode(False), torch.no_grad():  # a later call may run outside inference mode
            results = _quantize_into_buffer(modules, [None] * len(modules), None, *weights)
        entry = cache[key] = signature, weights, results
    return entry[2]


def _quantize_jointly(modules: Sequence[FakeQuantize], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    first_module = modules[0]
    pool = first_module.buffer_pool if all(module.buffer_pool is not None for module in modules) else None
    requires_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if pool is not None and (cache := WEIGHT_CACHE.get_active()) is not None:
        if not (requires_grad or first_module.is_training):
            pool.buffers.clear()  # the cache takes their share of memory
            return _get_cached_weights(cache, modules, tensors)
        cache.clear()  # an optimizer step may follow
    is_saved = is_saved_unchanged(tensors[0])
    packed_tensors = [
        PackedSavedTensor(module.source_is_parameter and not module.is_source_temporary)
        if is_saved and module.saves_packed
        else None
        for module in modules
    ]
    # Pooling doesn't raise peak memory for a weight that is saved for backward. It would for a recomputed one.
    is_pooled = is_saved and not first_module.saves_packed and tensors[0].is_cpu and get_current_backward_id() < 0
    quantize = partial(_quantize_into_buffer, modules, packed_tensors, pool if is_pooled else None)
    results: Any = StraightThroughEstimator.apply(quantize, *tensors) if requires_grad else quantize(*tensors)
    for result, packed in zip(results, packed_tensors, strict=True):
        if packed is not None and packed.chunks:
            setattr(result, PACKED_ATTRIBUTE, packed)
    return results
