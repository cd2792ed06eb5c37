"""Intercepts the matmuls and convolutions that read a quantized weight, and presents them as matrix products."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..passes.quantization import ACTIVE_MODE, EagerOperand, WeightMatmulMode

WeightKey = tuple[str, int]  # a parameter's name, and the storage offset of a slice of it
_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)


@dataclass
class WeightCall:
    """One op that multiplies an activation with a parameter, or with a slice of it.

    Attributes:
        name: The parameter's name.
        weight: The weight operand.
        activation: The other operand.
        call_op: Runs the op, with a dict of replaced operands by key.
        groups: The number of groups of a convolution, or None for a matmul.
        group_ends: For a grouped matmul, the index after each expert's last row.
    """

    name: str
    weight: EagerOperand
    activation: EagerOperand
    call_op: Callable[[dict[Any, Any]], Tensor]
    groups: int | None = None
    group_ends: Tensor | None = None

    @property
    def key(self) -> WeightKey:
        """Identifies the slice of the parameter."""
        return self.name, int(self.weight.tensor.storage_offset())

    @property
    def channel_dim(self) -> int:
        """The dimension of the activation that holds the input channels."""
        return self.activation.dims[0]

    def is_view_of(self, parameter: Tensor) -> bool:
        """Returns whether the weight operand is a view of `parameter` that `to_matrices` can arrange."""
        tensor, dims = self.weight.tensor, self.weight.dims
        if tensor.untyped_storage() is not parameter.untyped_storage():
            return False
        is_batched = tensor.ndim == 3 == self.activation.tensor.ndim and len(tensor) == len(self.activation.tensor)
        is_stack = (is_batched or self.group_ends is not None) and dims[0] % 3 > 0
        return self.groups is not None or (len(dims) == 1 and (tensor.ndim == 2 or is_stack))

    def select_view(self, tensor: Tensor, parameter: Tensor) -> Tensor:
        """Returns the view of `tensor`, which has the strides of `parameter`, that matches the weight operand."""
        view = self.weight.tensor
        offset = view.storage_offset() - parameter.storage_offset() + tensor.storage_offset()
        return tensor.as_strided(view.shape, view.stride(), offset)

    def to_matrices(self, view: Tensor) -> Tensor:
        """Arranges a tensor with the weight operand's shape as (groups, output channels, reduced elements)."""
        if self.groups is not None:
            return view.reshape(self.groups, len(view) // self.groups, -1)
        view = view.movedim(self.weight.dims[0], -1)
        return view if view.ndim == 3 else view[None]

    def from_matrices(self, matrices: Tensor) -> Tensor:
        """Inverts `to_matrices`."""
        view = self.weight.tensor
        if self.groups is not None:
            return matrices.reshape(view.shape)
        return (matrices if view.ndim == 3 else matrices[0]).movedim(-1, self.weight.dims[0])

    def to_input_rows(self, activation: Tensor) -> list[Tensor]:
        """Returns, for each group of `to_matrices`, the rows of `activation` that it multiplies, in float32."""
        if self.groups is not None:
            # A convolution with identity kernels extracts the patches, whatever its stride, padding and dilation.
            kernel_shape = self.weight.tensor.shape[1:]
            identity = torch.eye(kernel_shape.numel(), dtype=activation.dtype, device=activation.device)
            kernels = identity.repeat(self.groups, 1).unflatten(1, kernel_shape)
            patches = self.call_op({self.activation.key: activation, self.weight.key: kernels, 2: None})
            return list(patches.movedim(self.channel_dim, -1).reshape(-1, self.groups, len(identity)).float().unbind(1))
        rows = activation.movedim(self.channel_dim, -1).float()
        if self.group_ends is not None:
            return list(rows.tensor_split(self.group_ends.tolist()))[:-1]
        return list(rows) if self.weight.tensor.ndim == 3 else [rows.reshape(-1, rows.shape[-1])]


class WeightCallMode(WeightMatmulMode):
    """Passes each matmul and convolution that reads one of `parameters` to `handle_call`, which returns its result."""

    def __init__(self, parameters: Mapping[str, Tensor], handle_call: Callable[[WeightCall], Tensor]) -> None:
        super().__init__("", nn.Module(), ())
        for name, parameter in parameters.items():
            self.add_weight(name, parameter)
        self._handle_call = handle_call
        self._group_ends: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _CONVOLUTIONS and len(args) > 1 and (name := self.get_weight_name(args[1])):

            def call_op(replacements: dict[Any, Tensor]) -> Tensor:
                options = {key: value for key, value in kwargs.items() if key != "bias" or 2 not in replacements}
                return func(*(replacements.get(index, value) for index, value in enumerate(args)), **options)

            dims = tuple(range(1 - args[1].ndim, 0))
            weight, activation = EagerOperand(1, args[1], dims), EagerOperand(0, args[0], dims)
            with ACTIVE_MODE(None):
                groups = args[0].shape[dims[0]] // args[1].shape[1]
                return self._handle_call(WeightCall(name, weight, activation, call_op, groups))
        is_grouped = "grouped_mm" in getattr(func, "__name__", "")
        self._group_ends = kwargs.get("offs", args[2] if len(args) > 2 else None) if is_grouped else None
        return super().__torch_function__(func, types, args, kwargs)

    def run_matmul(self, call_op: Any, name: str, weight: EagerOperand, activation: EagerOperand) -> Tensor:
        """Returns the result of `handle_call`."""
        return self._handle_call(WeightCall(name, weight, activation, call_op, group_ends=self._group_ends))
