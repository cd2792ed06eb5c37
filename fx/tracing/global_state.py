"""State outside a model that its code can reach: globals, closures, class attributes and the objects in them.

`StateScanner` finds that state by a conservative static search, which follows helper functions and methods at any
depth. The tracer guards what the code may read, and aborts if the code writes. A dry run restores what it wrote.
Functions of the standard library and of `_LIBRARY_PACKAGES` are assumed to keep no state that affects a result.
"""

import inspect
import logging
import os
import sys
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from importlib.util import resolve_name
from numbers import Number
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from ..graph import CONSTANT_TYPES, MODULE_INTERNALS, get_forward_function
from .bytecode import Accessor, get_code_references
from .patches import ABSENT
from .snapshots import ContainerSnapshot, Snapshot, TensorSnapshot, VariableSnapshot

SCALAR_TYPES = (*CONSTANT_TYPES, Number)
MAX_SCANNED_VALUES = 10_000
_LIBRARY_PACKAGES = sys.stdlib_module_names | {
    *("torch", "torchvision", "torchmetrics", "transformers", "timm", "peft", "composer", "composer_fx"),
    *("accelerate", "einops", "numpy", "scipy", "triton", "packaging", "typing_extensions", "pytest", "_pytest"),
    *("kernels", "huggingface_hub", "torchao", "bitsandbytes", "flash_attn", "xformers", "liger_kernel"),
    *("lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning", "trl", "llmfoundry"),
}
_REFLECTION_NAMES = frozenset(("getattr", "hasattr", "vars", "__dict__", "asdict", "attrgetter"))
_MUTABLE_CONTAINERS = (list, dict, set, deque)


def is_user_package(module_name: str | None) -> bool:
    """Returns whether the Python module `module_name` may keep state that affects a model's result."""
    return str(module_name).partition(".")[0] not in _LIBRARY_PACKAGES


def _is_user_function(function: FunctionType) -> bool:
    return is_user_package(function.__globals__.get("__name__"))  # `functools.wraps` overwrites `__module__`


class StateScanner:
    """Collects a snapshot of every variable, container and tensor that some code can reach.

    Of an object, class or Python module, it follows the attributes whose names occur in the scanned code.

    Args:
        initial_snapshots: Snapshots of a previous scan, which take precedence over the current values.
        replacements: For some functions, the function that runs in their place.

    Attributes:
        snapshots: All state that the code may write, by a key that identifies the location.
        read_snapshots: The part of `snapshots` that the code may read and that no module proxy guards.
        names: The identifiers that occur in the scanned code.
        namespaces: The globals of the user functions that were reached, by id.
        unsupported_reason: Why the state can't be guarded, or None.
    """

    def __init__(
        self, initial_snapshots: Mapping[Any, Snapshot] | None = None, replacements: Mapping[Any, Any] | None = None
    ) -> None:
        self._replacements = replacements or {}
        self.snapshots: dict[Any, Snapshot] = {}
        self.read_snapshots: dict[Any, Snapshot] = {}
        self.namespaces: dict[int, dict[str, Any]] = {}
        self.unsupported_reason: str | None = None
        self._initial_snapshots = initial_snapshots or {}
        self.names = {"forward"}
        self._visited: dict[tuple[int, bool], Any] = {}  # holds the values, so that their ids stay unique
        self._objects: list[tuple[Any, str, bool, set[str]]] = []  # value, label, is_read, followed attribute names
        self._pending: list[tuple[Any, str, bool]] = []
        self._visit_counts: Counter[bool] = Counter()  # by `is_read`
        self._name_count = 0  # of `names`, when the attributes of all `_objects` were last followed

    def scan_module(self, module: nn.Module) -> None:
        """Scans the code of `module`, and the objects in its attributes, but not its children."""
        self._pending += [(type(module), type(module).__name__, True), (get_forward_function(module), "forward", True)]
        for name in vars(module).keys() - MODULE_INTERNALS - {"forward"}:
            self._pending.append((vars(module)[name], name, False))
        self._process_pending()

    def scan_value(self, value: Any, label: str) -> None:
        """Scans `value`, which the code reads and which messages call `label`."""
        self._pending.append((value, label, True))
        self._process_pending()

    def scan_code(self, code: CodeType, namespace: dict[str, Any], scalars_only: bool = False) -> None:
        """Scans a function's `code` and its globals. With `scalars_only`, it records only scalar global variables."""
        if scalars_only:
            for name, _ in get_code_references(code).access_paths:
                if isinstance(namespace.get(name, ABSENT), SCALAR_TYPES):
                    self._add_variable(namespace, "item", name, name, True)
        elif (id(code), True) not in self._visited:
            self._visit_code(code, namespace, {})
            self._process_pending()

    def _process_pending(self) -> None:
        while True:
            while self._pending:
                self._visit_value(*self._pending.pop())
            if self._name_count == len(self.names) or self._visit_counts[True] > MAX_SCANNED_VALUES:
                return
            self._name_count = len(self.names)
            for entry in self._objects:
                self._visit_attributes(*entry)

    def _add_snapshot(self, key: Any, snapshot: Snapshot, is_read: bool) -> None:
        snapshot = self.snapshots.setdefault(key, self._initial_snapshots.get(key, snapshot))
        if is_read:
            self.read_snapshots[key] = snapshot

    def _add_variable(self, owner: Any, kind: str, key: Any, label: str, is_read: bool) -> Any:
        snapshot = VariableSnapshot(owner, kind, key, label)
        self._add_snapshot((id(owner), kind, key), snapshot, is_read)
        return snapshot.value

    def _visit_code(self, code: CodeType, namespace: dict[str, Any], cells: dict[str, CellType]) -> None:
        self._visited[id(code), True] = code
        references = get_code_references(code)
        self.names |= references.names
        self.namespaces[id(namespace)] = namespace
        for name, accessors in references.access_paths:
            if name in cells:
                self._visit_access_path(cells[name], (("attribute", "cell_contents"), *accessors), name)
            elif name in namespace or name not in vars(sys.modules["builtins"]):
                self._visit_access_path(namespace, (("item", name), *accessors), name)
        for name, level in references.imports:
            name = resolve_name("." * level + name, namespace.get("__package__")) if level else name
            self._pending += [(sys.modules.get(path), path, True) for path in (name, name.partition(".")[0])]

    def _visit_access_path(self, value: Any, accessors: tuple[Accessor, ...], label: str) -> None:
        """Records only the locations on the path, so that a change to a sibling entry causes no retrace."""
        for kind, key in accessors:
            if isinstance(value, ModuleType) and not is_user_package(value.__name__):
                value = os.environ if value is os and key in ("environ", "getenv") else None
                break
            is_stored_attribute = isinstance(value, CellType) or key in getattr(value, "__dict__", ())
            if not (type(value) is dict if kind == "item" else is_stored_attribute and not isinstance(value, type)):
                break
            value = self._add_variable(value, kind, key, label, True)
        self._pending.append((value, label, True))

    def _visit_value(self, value: Any, label: str, is_read: bool) -> None:
        is_read = is_read or isinstance(value, FunctionType | type | ModuleType)
        if (
            value is ABSENT
            or isinstance(value, (*SCALAR_TYPES, logging.Logger))
            or (id(value), is_read) in self._visited
            or str(type(value).__module__).startswith("torch.distributed.fsdp")  # its lazy setup can't be rolled back
        ):
            return
        self._visit_counts[is_read] += 1
        if self._visit_counts[is_read] > MAX_SCANNED_VALUES:
            if is_read:
                self.unsupported_reason = f"reaches more than {MAX_SCANNED_VALUES} values outside the model"
            return
        self._visited[id(value), is_read] = value
        members: list[Any] = []
        if isinstance(value, torch.Tensor) or hasattr(type(value), "__array_interface__"):
            if is_read:
                self._add_snapshot(id(value), TensorSnapshot(value, label), not isinstance(value, torch.Tensor))
        elif isinstance(value, FunctionType):
            members = self._visit_function(self._replacements.get(value, value))
        elif isinstance(value, MethodType):
            members = [value.__func__, None if isinstance(value.__self__, nn.Module) else value.__self__]
        elif inspect.isbuiltin(value) and not isinstance(value.__self__, ModuleType):  # such as `LOSSES.append`
            members = [value.__self__]
        elif isinstance(value, partial):
            members = [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, property | staticmethod | classmethod):
            members = [value.fget if isinstance(value, property) else value.__func__]
        elif isinstance(value, ContextVar):
            members = [self._add_variable(value, "context", None, label, is_read)]
        elif isinstance(value, Iterator):
            if is_read and not hasattr(value, "write"):  # files are iterators too
                self.unsupported_reason = f"uses the iterator {label}, outside the module"
        elif isinstance(value, (*_MUTABLE_CONTAINERS, tuple)):
            if not isinstance(value, tuple):
                self._add_snapshot(id(value), ContainerSnapshot(value, label), is_read)
            members = [type(value), *(value.values() if isinstance(value, dict) else value)]
        elif isinstance(value, type):
            members = list(value.__bases__)
            if is_user_package(value.__module__):
                self._add_object(value, label, is_read)
        elif isinstance(value, ModuleType):
            if is_user_package(value.__name__):
                self._add_object(value, label, is_read)
        elif value is os.environ:
            members = [vars(value)["_data"]]
        elif is_read or not isinstance(value, nn.Module):
            members = [type(value), getattr(value, "__dict__", {}).get("__wrapped__")]
            self._add_object(value, label, is_read)
        self._pending += [(member, label, is_read) for member in members if not isinstance(member, SCALAR_TYPES)]

    def _visit_function(self, function: FunctionType) -> list[Any]:
        if not _is_user_function(function):
            return [os.environ if function is os.getenv else vars(function).get("__wrapped__")]
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        self._visit_code(function.__code__, function.__globals__, cells)
        self._add_object(function, function.__name__, True)
        return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]

    def _add_object(self, value: Any, label: str, is_read: bool) -> None:
        attributes = value if isinstance(value, type) else getattr(value, "__dict__", None)
        if isinstance(attributes, dict | type) and not isinstance(value, ModuleType):  # detects new attributes
            self._add_snapshot(id(attributes), ContainerSnapshot(attributes, label), False)
        self._objects.append((value, label, is_read, set()))
        self._visit_attributes(*self._objects[-1])

    def _visit_attributes(self, owner: Any, label: str, is_read: bool, followed_names: set[str]) -> None:
        attributes = getattr(owner, "__dict__", {})
        slots = [name for name, member in vars(type(owner)).items() if isinstance(member, MemberDescriptorType)]
        uses_reflection = not self.names.isdisjoint(_REFLECTION_NAMES)
        is_namespace = isinstance(owner, type | ModuleType | FunctionType)
        for name in {*attributes, *(slots if is_user_package(type(owner).__module__) else ())} - followed_names:
            member = attributes.get(name)
            if name.startswith("__") and name.endswith("__"):
                # Operators, `with` and construction call these implicitly. A model's modules are already constructed.
                is_module_class = isinstance(owner, type) and issubclass(owner, nn.Module)
                is_method = isinstance(owner, type) and isinstance(member, FunctionType)
                if is_method and not (is_module_class and name in ("__init__", "__setstate__")):
                    followed_names.add(name)
                    self._pending.append((member, label, True))
                continue
            is_descriptor = hasattr(type(member), "__get__")
            is_data = not callable(member) and not is_descriptor and name != "_abc_impl"
            if isinstance(owner, nn.Module):  # torch's own code reads these
                is_store = name in ("training", "_modules", "_parameters", "_buffers")
                is_used = is_store or (name not in MODULE_INTERNALS and name != "forward")
            else:
                is_used = name in self.names or (uses_reflection and (is_data or not is_namespace))
            if is_used:
                followed_names.add(name)
                is_guarded = is_read and (
                    isinstance(member, FunctionType) or not (is_descriptor and isinstance(owner, type))
                )
                value = self._add_variable(owner, "attribute", name, label, is_guarded)
                self._pending.append((value, label, is_read))
        may_read_new_attribute = (uses_reflection and isinstance(owner, type)) or not is_namespace
        if is_read and may_read_new_attribute and not isinstance(owner, nn.Module):
            self._add_variable(owner, "attribute_count", None, label, True)
        if isinstance(owner, ModuleType):  # the code may create a variable
            for name in self.names - attributes.keys() - followed_names:
                followed_names.add(name)
                self._add_variable(owner, "attribute", name, label, False)


def snapshot_global_state(model: nn.Module) -> dict[Any, Snapshot]:
    """Returns snapshots of all state outside `model` that its code can reach."""
    scanner = StateScanner()
    for module in model.modules():
        scanner.scan_module(module)
    return scanner.snapshots


@contextmanager
def preserve_global_state(model: nn.Module) -> Iterator[dict[Any, Snapshot]]:
    """Reverts on exit what the code of `model` wrote to state outside the model. Yields the snapshots."""
    snapshots = snapshot_global_state(model)
    try:
        yield snapshots
    finally:
        for snapshot in snapshots.values():
            snapshot.restore_value()
