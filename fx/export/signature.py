"""Flattening of a model's nested inputs and outputs into named tensors."""

import dataclasses
import inspect
import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._torch_compat import pytree
from ..graph import CONSTANT_TYPES
from ..runtime import to_call_arguments
from ..tracing import build_sequence
from .errors import ExportError

KeyPath = tuple[str | int, ...]


def _get_children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if type(value) in pytree.SUPPORTED_NODES:
        return dict(enumerate(pytree.SUPPORTED_NODES[type(value)].flatten_fn(value)[0]))
    return None


def iter_leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yields each leaf of nested containers and dataclasses, with `path` extended by its keys."""
    children = _get_children(value)
    if children is None:
        yield path, value
    for key, child in (children or {}).items():
        yield from iter_leaves(child, (*path, key))


def _replace_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    """Returns a copy of `value` whose tensor leaves are taken from `tensors`."""
    children = _get_children(value)
    if children is None:
        return next(tensors) if isinstance(value, Tensor) else value
    children = {key: _replace_tensors(child, tensors) for key, child in children.items()}
    if isinstance(value, tuple | list):
        return build_sequence(type(value), list(children.values()))
    if dataclasses.is_dataclass(value):
        return dataclasses.replace(value, **children)  # pyright: ignore[reportArgumentType]
    if node_def := pytree.SUPPORTED_NODES.get(type(value)):
        return node_def.unflatten_fn(list(children.values()), node_def.flatten_fn(value)[1])
    return type(value)(children)


def _name_tensor_leaves(value: Any, root_name: str) -> dict[str, Tensor]:
    """Names each tensor by its last string key and the indices after it, or by its full path if that is ambiguous."""
    leaves = []
    for path, leaf in iter_leaves(value, (root_name,)):
        if isinstance(leaf, Tensor):
            start = max(index for index, key in enumerate(path) if isinstance(key, str))
            leaves.append(("_".join(map(str, path[start:])), "_".join(map(str, path[1:])), leaf))
        elif not isinstance(leaf, (*CONSTANT_TYPES, int, float, torch.SymInt, torch.SymFloat, torch.SymBool)):
            raise ExportError(
                f"{'.'.join(map(str, path))} is a {type(leaf).__name__}, which ONNX can't hold: use tensors, in "
                "tuples, lists, dicts or dataclasses"
            )
    short_names = [short_name for short_name, _, _ in leaves]
    tensors: dict[str, Tensor] = {}
    for short_name, full_name, tensor in leaves:
        tensors[make_unique_name(short_name if short_names.count(short_name) == 1 else full_name, tensors)] = tensor
    return tensors


def make_unique_name(name: str, used_names: Container[Any]) -> str:
    """Returns the first of `name`, `name_2`, `name_3`, ... that is not in `used_names`."""
    candidates = itertools.chain([name], (f"{name}_{count}" for count in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in used_names)


def get_input_ids(example_inputs: Any) -> Tensor:
    """Returns the token ids in a language model's inputs, as a matrix on the CPU."""
    args, kwargs = to_call_arguments(example_inputs)
    input_ids = args[0] if args else kwargs.get("input_ids")
    if not isinstance(input_ids, Tensor) or input_ids.is_floating_point() or not input_ids.numel():
        raise ExportError("example_inputs must hold input_ids, a tensor of token ids")
    return torch.atleast_2d(input_ids).to("cpu", torch.int64)


class FlatModel(nn.Module):
    """Wraps a model as a function from a list of tensors to a list of tensors.

    Args:
        model: The model to call.
        example_inputs: A dict of keyword inputs, or a tuple of positional inputs. Non-tensor leaves become constants.
        default_values: Values for the arguments that `example_inputs` omits.

    Attributes:
        input_names: The name of each input tensor.
        output_names: The name of each output tensor, set by the first call.
    """

    def __init__(self, model: nn.Module, example_inputs: Any, default_values: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.model = model
        args, kwargs = to_call_arguments(example_inputs)
        signature = inspect.signature(model.forward)
        names = [name for name, spec in signature.parameters.items() if spec.kind <= spec.POSITIONAL_OR_KEYWORD]
        positional = {(names[index] if index < len(names) else index): value for index, value in enumerate(args)}
        defaults = {name: value for name, value in (default_values or {}).items() if name not in positional}
        try:
            signature.bind(*args, **defaults | kwargs)
        except TypeError as error:
            if args or not names or kwargs.keys() & signature.parameters.keys():
                raise ExportError(f"the example inputs don't fit {type(model).__name__}.forward: {error}") from error
            positional, kwargs = {names[0]: example_inputs}, {}  # the dict is a single argument, such as a batch
        self.positional_count = len(positional)
        arguments = positional | kwargs
        arguments |= {name: value for name, value in defaults.items() if name not in arguments}
        tensors = _name_tensor_leaves(arguments, "input")
        if not tensors:
            raise ExportError("the example inputs hold no tensor")
        self.input_names, self.output_names = list(tensors), list[str]()
        # Stored in closures, because torch.export would lift tensor attributes into the program.
        examples = [tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for tensor in tensors.values()]
        self.get_example_tensors = lambda: [tensor.clone() for tensor in examples]
        self._get_arguments = lambda: arguments

    def reconcile_shapes(self, tensors: list[Tensor]) -> list[Tensor]:
        """Returns valid inputs from tensors that were resized independently. A subclass knows their constraints."""
        return tensors

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Calls the model with `tensors` in place of the example tensors, and returns its output tensors."""
        items = list(_replace_tensors(self._get_arguments(), iter(tensors)).items())
        args, kwargs = [value for _, value in items[: self.positional_count]], dict(items[self.positional_count :])
        outputs = _name_tensor_leaves(self.model(*args, **kwargs), "output")
        if not outputs:
            raise ExportError("the model returns no tensor")
        if not self.output_names:
            self.output_names = [make_unique_name(name, self.input_names) for name in outputs]
        return list(outputs.values())
