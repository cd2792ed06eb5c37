"""Tensors with a shape, a dtype and a device but no data, on torch's FakeTensor and the meta device."""

from collections.abc import Sequence
from functools import cache
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from .._torch_compat import FakeTensor, FakeTensorMode, pytree

T = TypeVar("T")


@cache
def _get_shared_fake_mode() -> FakeTensorMode:
    # Fake tensors can only meet others of their own mode. Real ones may join in, such as a model's weights.
    return FakeTensorMode(allow_non_fake_inputs=True)  # pyright: ignore[reportCallIssue]


def _create_meta_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype or tensor.dtype, device="meta")
    return meta.requires_grad_(tensor.requires_grad and (meta.is_floating_point() or meta.is_complex()))


class MyFakeTensor(FakeTensor):
    """A FakeTensor that needs no mode to be entered: it mixes with real tensors, and its results are fake too."""

    @staticmethod
    def __new__(cls: type["MyFakeTensor"], elem: Tensor, device: torch.device | str) -> "MyFakeTensor":  # pyright: ignore[reportSelfClsParameterName]
        """Returns a fake tensor on `device` with the metadata of `elem`."""
        return FakeTensor.__new__(cls, _get_shared_fake_mode(), _create_meta_like(elem), torch.device(device))

    @classmethod
    def create(cls, data: Tensor) -> "MyFakeTensor":
        """Returns a fake tensor with the shape, strides, dtype, device and `requires_grad` of `data`."""
        return data if isinstance(data, cls) else cls(data, data.device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        result = super().__torch_dispatch__(func, types, args, kwargs or {})
        for leaf in pytree.tree_leaves(result):
            if type(leaf) is FakeTensor:
                leaf.__class__ = cls  # nn.Parameter insists that `detach` keeps a subclass's type
        return result


@overload
def fake_tensor(t: Tensor, /, *, dtype: torch.dtype | None = None, use_meta: bool = False) -> Tensor: ...
@overload
def fake_tensor(size: Sequence[int], /, *, dtype: torch.dtype | None = None, use_meta: bool = False) -> Tensor: ...
@overload
def fake_tensor(*args: int, dtype: torch.dtype | None = None, use_meta: bool = False) -> Tensor: ...
@overload
def fake_tensor(*, t: Tensor, dtype: torch.dtype | None = None, use_meta: bool = False) -> Tensor: ...
@overload
def fake_tensor(*, size: Sequence[int], dtype: torch.dtype | None = None, use_meta: bool = False) -> Tensor: ...
def fake_tensor(
    *args: Any, t: Any = None, size: Any = None, dtype: torch.dtype | None = None, use_meta: bool = False
) -> Tensor:
    """Returns a tensor without data, like `t` or of `size`. With `use_meta` it is a plain meta tensor."""
    args = (*args, *(value for value in (t, size) if value is not None))
    if len(args) == 1 and isinstance(args[0], Tensor):
        meta, device = _create_meta_like(args[0], dtype), args[0].device
    else:
        meta, device = torch.empty(*args or [()], dtype=dtype, device="meta"), torch.get_default_device()
    return meta if use_meta else MyFakeTensor(meta, device)


def fake_tensor_like(t: Tensor, use_meta: bool = False) -> Tensor:
    """Returns a tensor without data that has the metadata of `t`."""
    return fake_tensor(t, use_meta=use_meta)


def fake_tensors(value: T, use_meta: bool = False) -> T:
    """Returns `value` with every tensor in its nested containers replaced by a fake one. Shared tensors stay shared."""
    tensors = {id(leaf): leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)}
    fakes = {key: fake_tensor_like(tensor, use_meta) for key, tensor in tensors.items()}
    return pytree.tree_map_only(Tensor, lambda tensor: fakes[id(tensor)], value)


def real_tensors(value: Any) -> Any:
    """Returns `value` with None in place of every fake tensor in its nested containers."""
    return pytree.tree_map(lambda leaf: None if is_fake_tensor(leaf) else leaf, value)


def is_fake_tensor(t: Any) -> bool:
    """Returns whether `t` is a tensor without data: a fake one or a meta one."""
    return isinstance(t, FakeTensor) or (isinstance(t, Tensor) and t.is_meta)


def has_fake_tensor(v: Any) -> bool:
    """Returns whether the nested containers of `v` hold a tensor without data."""
    return pytree.tree_any(is_fake_tensor, v)
