"""The pass that replaces one operation with another."""

import copy
import inspect
import operator
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx import Node
from torch.fx.node import map_arg

from ..errors import TransformError
from ..graph import WRAPPED_CALL, NodeKey, fetch_attr, get_call_target, get_node_metadata, get_op_name
from .base import GraphPass
from .config import PassConfig
from .context import PassContext
from .ops import ModuleReplacement

Op = Callable[..., Any] | str
Ops = Op | Sequence[Op]
_IS_REPLACED = NodeKey[bool]("replace_op.is_replaced")
# torch.fx records `x += y` as `x + y`. Our tracer keeps the difference, but both should match `operator.add`.
_OUT_OF_PLACE = {
    getattr(operator, f"i{name}"): getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "pow")
}


def _resolve_op(option: str, op: Op) -> Op:
    """Imports a dotted name. Any other string names a tensor method."""
    if isinstance(op, str) and "." in op:
        try:
            op = pkgutil.resolve_name(op.replace("F.", "torch.nn.functional.", 1) if op.startswith("F.") else op)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"{option} names {op!r}, which can't be imported: {error}") from None
    if callable(op) and getattr(torch.Tensor, getattr(op, "__name__", ""), None) is op:
        return op.__name__
    if not (callable(op) or (isinstance(op, str) and hasattr(torch.Tensor, op))):
        raise ValueError(f"{option} needs a callable, a tensor method or a name such as 'torch.add', not {op!r}")
    return op


def resolve_ops(option: str, ops: Ops) -> list[Op]:
    """Returns the callables and tensor method names in `ops`, or raises a ValueError that names `option`."""
    ops = [ops] if isinstance(ops, str) or callable(ops) else list(ops or ())
    if not ops:
        raise ValueError(f"{option} is empty")
    return [_resolve_op(option, op) for op in ops]


def _is_module_class(op: Op) -> bool:
    return isinstance(op, type) and issubclass(op, nn.Module)


def _instantiate_target(op: Any) -> Op:
    """Returns an instance if `op` is a module class, and otherwise `op`."""
    try:
        target = op() if _is_module_class(op) else op
    except TypeError as error:
        raise ValueError(f"tgt_op can't be built without arguments: {error}") from None
    if isinstance(target, nn.Module) and target.state_dict():
        raise ValueError("tgt_op has parameters or buffers, which would be neither trained nor saved")
    return target


def _format_op(op: Any) -> str:
    if isinstance(op, str | nn.Module):
        return str(op)
    name = getattr(op, "__name__", type(op).__name__)
    return f"{(getattr(op, '__module__', None) or 'torch').lstrip('_')}.{name}"


def is_call_of(node: Node, ops: list[Op], root: nn.Module) -> bool:
    """Returns whether `node` calls one of these functions, methods or module classes. Size arithmetic doesn't count."""
    op, target = get_call_target(node)
    if op == "call_module":
        module = fetch_attr(root, target)
        module_class = (module.replaced_class if isinstance(module, ModuleReplacement) else None) or type(module)
        return any(isinstance(candidate, type) and issubclass(module_class, candidate) for candidate in ops)
    if op not in ("call_function", "call_method") or get_node_metadata(node).kind == "number":
        return False
    return any(candidate == target or candidate is _OUT_OF_PLACE.get(target) for candidate in ops)


@dataclass(frozen=True)
class ReplaceOpConfig(PassConfig):
    """Calls `tgt_op` instead of each of `src_ops`. `PassConfig` documents the common arguments.

    Args:
        src_ops: One op or several. An op is a callable, a dotted name (`torch.nn.functional.gelu`, `torch.nn.ReLU`)
            or the name of a tensor method.
        tgt_op: The replacement, which has no parameters or buffers.
    """

    src_ops: Ops
    tgt_op: Op

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(src_ops=resolve_ops("src_ops", self.src_ops), tgt_op=_resolve_op("tgt_op", self.tgt_op))
        _instantiate_target(self.tgt_op)


class ReplaceOpPass(GraphPass[ReplaceOpConfig]):
    """Replaces calls of functions, tensor methods and torch.nn modules."""

    name = "replace_op"
    match_description = "call of src_ops"

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.sources, self.target = resolve_ops("src_ops", self.config.src_ops), _instantiate_target(self.config.tgt_op)
        self.target_class: Any = self.config.tgt_op if _is_module_class(self.config.tgt_op) else None

    def get_settings(self) -> dict[str, Any]:
        """Returns the settings, with the ops as names."""
        sources = sorted(map(_format_op, self.sources))
        return {**super().get_settings(), "src_ops": sources, "tgt_op": _format_op(self.target)}

    def get_replacement_key(self) -> Any:
        """Includes `src_ops`, so that passes for different ops coexist."""
        return super().get_replacement_key(), frozenset(self.sources)

    def is_equivalent(self, other: Any) -> bool:
        """Also compares the target functions, since all lambdas have the same name."""
        return super().is_equivalent(other) and (self.target == other.target or isinstance(self.target, nn.Module))

    def run(self, context: PassContext) -> None:
        """Replaces the selected calls of `src_ops`."""
        source_names = {getattr(source, "__name__", "").replace("_", "") for source in self.sources}
        for node in list(context.graph.nodes):
            module, path = context.get_leaf_module(node), context.get_node_path(node)
            if node in _IS_REPLACED or (node.op == "call_module" and module is None):
                continue
            kind = type(module).__name__ if module is not None else get_op_name(node)
            if is_call_of(node, self.sources, context.gm):
                name = context.create_site_name(path, kind)
                if reason := self._get_skip_reason(node, module, path):
                    context.record_skipped(self, name, reason)
                else:
                    self._replace_call(node, context, name)
                    context.record_applied(self, name, f"now {_format_op(self.target)}")
            elif module is not None and kind.lower() in source_names and path in self.selection:
                reason = f"is a module: add torch.nn.{kind} to src_ops"
                context.record_skipped(self, context.create_site_name(path, kind), reason)

    def _get_skip_reason(self, node: Node, module: nn.Module | None, path: str) -> str | None:
        if path not in self.selection:
            return "excluded"
        if node in WRAPPED_CALL:
            return "runs under its own grad mode or autocast"
        if get_node_metadata(node).effect and get_node_metadata(node).mutates:
            return "writes to a tensor that is also read through an alias"
        if module is not None and list(module.parameters()):
            return "has parameters, which tgt_op would leave unused"
        return None

    def _replace_call(self, node: Node, context: PassContext, site_name: str) -> None:
        source = context.get_leaf_module(node)
        target: Any = self.target_class or self.target
        accepted = inspect.signature(target).parameters if inspect.isfunction(target) or self.target_class else {}
        kwargs = {key: value for key, value in node.kwargs.items() if key in accepted or not _is_default(node, key)}
        # A module stores the options that a function takes as arguments, such as `dim` or `p`.
        attribute_names = () if source is None else (*getattr(source, "__constants__", ()), "training")
        attributes = {key: getattr(source, key) for key in attribute_names if key in accepted and key != "inplace"}
        kwargs.pop("inplace", None)
        if isinstance(self.target, nn.Module):
            constant_keys = [key for key, value in kwargs.items() if key in accepted and not isinstance(value, Node)]
            options = {key: kwargs.pop(key) for key in constant_keys}
            module = self.target_class(**attributes, **options) if self.target_class else copy.deepcopy(self.target)
            training = source.training if source is not None else get_node_metadata(node).training
            node.op, node.target = "call_module", context.add_submodule(module)
            module.train(training if context.trace else context.root.training)
            kwargs.pop("training", None)
        else:
            node.op, node.target = "call_method" if isinstance(self.target, str) else "call_function", self.target
            kwargs = attributes | kwargs
        node.kwargs, _IS_REPLACED[node] = kwargs, True
        if context.trace is not None:
            self._validate_arguments(node, context.helpers.get(str(node.target), self.target), site_name)

    def _validate_arguments(self, node: Node, target: Any, site_name: str) -> None:
        def create_meta_value(source: Node) -> Any:
            metadata = get_node_metadata(source)
            return 1 if metadata.shape is None else torch.empty(metadata.shape, dtype=metadata.dtype, device="meta")

        target = getattr(torch.Tensor, target) if isinstance(target, str) else target
        args, kwargs = map_arg((node.args, node.kwargs), create_meta_value)  # pyright: ignore[reportGeneralTypeIssues]
        try:
            with torch.random.fork_rng(devices=[]):
                target(*args, **kwargs)  # pyright: ignore[reportCallIssue]
        except TypeError as error:
            raise TransformError(
                f"replace_op: {_format_op(self.target)} can't take the arguments of {site_name}: {error}"
            ) from None
        except Exception:  # many functions can't run on the meta device
            return


def _is_default(node: Node, key: str) -> bool:
    """Torch's Python functions forward their defaults as keywords, which the replacement may not accept."""
    parameter = inspect.signature(node.target).parameters.get(key) if inspect.isfunction(node.target) else None
    return parameter is not None and not isinstance(node.kwargs[key], Node) and parameter.default == node.kwargs[key]
