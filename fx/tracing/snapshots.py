"""Snapshots of mutable Python state, which can detect a change, revert it, and generate a guard against it."""

from collections.abc import Callable
from types import CellType, ModuleType
from typing import Any, Protocol

import torch

from .._torch_compat import DisableTorchFunction
from .patches import ABSENT, get_unpatched, is_patched

_VALUE_TYPES = (int, float, str)
Literal = Callable[[Any], str]


class Snapshot(Protocol):
    """The value of one location at one time. `label` names the location in messages."""

    label: str

    def has_changed(self) -> bool:
        """Returns whether the current value differs from the recorded one."""
        ...

    def restore_value(self) -> None:
        """Writes the recorded value back, if it has changed."""
        ...

    def format_guard(self, literal: Literal) -> str:
        """Returns an expression that is true while the location has the recorded value."""
        ...


def _is_same_value(actual: Any, expected: Any) -> bool:
    return actual is expected or (
        type(actual) is type(expected) and type(actual) in _VALUE_TYPES and actual == expected
    )


def _format_comparison(expression: str, expected: Any, literal: Literal) -> str:
    is_compared_by_value = type(expected) in _VALUE_TYPES and expected == expected  # NaN equals nothing
    return f"{expression} {'==' if is_compared_by_value else 'is'} {literal(expected)}"


class VariableSnapshot:
    """One location in `owner`: an "item", an "attribute", the value of a "context" variable, or "attribute_count"."""

    def __init__(self, owner: Any, kind: str, key: Any, label: str) -> None:
        self.owner, self.kind, self.key, self.label = owner, kind, key, label
        self.value = self._read_value()

    def _read_value(self) -> Any:
        if self.kind == "item":
            return get_unpatched(self.owner, self.key)
        if self.kind == "context":
            return self.owner.get(ABSENT)
        attributes = getattr(self.owner, "__dict__", None)
        if self.kind == "attribute_count":
            return len(attributes or ())
        if attributes is not None:
            return get_unpatched(attributes, self.key)
        try:
            return getattr(self.owner, self.key, ABSENT)
        except ValueError:  # an empty closure cell
            return ABSENT

    def has_changed(self) -> bool:
        """See `Snapshot`."""
        return self.kind != "attribute_count" and not _is_same_value(self._read_value(), self.value)

    def restore_value(self) -> None:
        """See `Snapshot`."""
        if not self.has_changed():
            return
        if self.kind == "context":
            if self.value is not ABSENT:
                self.owner.set(self.value)
        elif self.value is ABSENT:
            self.owner.pop(self.key) if self.kind == "item" else delattr(self.owner, self.key)
        elif self.kind == "item":
            self.owner[self.key] = self.value
        else:
            setattr(self.owner, self.key, self.value)

    def format_guard(self, literal: Literal) -> str:
        """See `Snapshot`."""
        namespace = self.owner if self.kind == "item" else getattr(self.owner, "__dict__", None)
        is_empty_cell = isinstance(self.owner, CellType) and self.value is ABSENT
        if is_empty_cell or isinstance(self.value, ModuleType) or is_patched(namespace, self.key):
            return "True"
        owner, key, absent = literal(self.owner), literal(self.key), literal(ABSENT)
        expression = {
            "item": f"{owner}.get({key}, {absent})",
            "attribute": f"getattr({owner}, {key}, {absent})",
            "context": f"{owner}.get({absent})",
            "attribute_count": f"len(getattr({owner}, '__dict__', ()))",
        }[self.kind]
        return _format_comparison(expression, self.value, literal)


class ContainerSnapshot:
    """The items of a list, dict, set or deque, or the attributes of a class."""

    def __init__(self, container: Any, label: str) -> None:
        self.container, self.label = container, label
        self.items = self._read_items()

    def _read_items(self) -> dict[Any, Any]:
        if isinstance(self.container, type):  # Python caches some special attributes on first use
            return {name: value for name, value in vars(self.container).items() if not name.startswith("__")}
        if isinstance(self.container, set):
            return {item: item for item in self.container}
        return dict(self.container.items() if isinstance(self.container, dict) else enumerate(self.container))

    def has_changed(self) -> bool:
        """See `Snapshot`."""
        items = self._read_items()
        return len(items) != len(self.items) or not all(
            _is_same_value(items.get(key, ABSENT), value) for key, value in self.items.items()
        )

    def restore_value(self) -> None:
        """See `Snapshot`."""
        if not self.has_changed():
            return
        if isinstance(self.container, type):
            for name in self._read_items().keys() - self.items.keys():
                delattr(self.container, name)
            for name, value in self.items.items():
                setattr(self.container, name, value)
            return
        self.container.clear()
        if isinstance(self.container, dict | set):
            self.container.update(self.items)
        else:
            self.container.extend(self.items.values())

    def format_guard(self, literal: Literal) -> str:
        """See `Snapshot`."""
        container, is_dict = literal(self.container), isinstance(self.container, dict)
        if isinstance(self.container, set):
            return f"{container} == {literal(set(self.items))}"
        if all(type(value) in (*_VALUE_TYPES, bytes, bool) for value in self.items.values()):
            if is_dict:
                return f"{container} == {literal(self.items)}"
            return f"list({container}) == {literal(list(self.items.values()))}"
        conditions = [f"len({container}) == {len(self.items)}"]
        for key, value in self.items.items():
            item = f"{container}.get({literal(key)})" if is_dict else f"{container}[{key}]"
            conditions.append(_format_comparison(item, value, literal))
        return " and ".join(conditions)


class TensorSnapshot:
    """The values of a small tensor or of a NumPy array. A graph reads tensors at run time, so they need no guard."""

    MAX_ELEMENTS = 1 << 16  # accumulators are small; larger tensors are lookup tables

    def __init__(self, tensor: Any, label: str) -> None:
        self.tensor, self.label, self.values = tensor, label, None
        if not isinstance(tensor, torch.Tensor):
            self.values = tensor.copy()
        elif type(tensor) is torch.Tensor:
            with DisableTorchFunction():
                is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
                if is_dense and not tensor.requires_grad and tensor.numel() <= self.MAX_ELEMENTS:
                    self.values = tensor.clone()

    def has_changed(self) -> bool:
        """See `Snapshot`."""
        if not isinstance(self.values, torch.Tensor):
            return self.values is not None and self.tensor.tobytes() != self.values.tobytes()
        with DisableTorchFunction():
            is_nan = self.values != self.values
            return self.tensor.shape == self.values.shape and not ((self.tensor == self.values) | is_nan).all().item()

    def restore_value(self) -> None:
        """See `Snapshot`."""
        if self.has_changed():
            self.tensor[...] = self.values

    def format_guard(self, literal: Literal) -> str:
        """See `Snapshot`."""
        return f"not {literal(self)}.has_changed()"
