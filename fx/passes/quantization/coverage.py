"""A dispatcher-level record of every weight that reaches a product op, taken in one dry run."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..._torch_compat import TorchDispatchMode, disable_dispatch_modes, tree_leaves
from ...adapters import DisableFastPathMode, is_builtin_leaf, iter_transformable_children
from ...graph import find_blocks, join_path
from ...utils import clean_path
from ..ops import has_forward_of
from .eager_fallback import ACTIVE_MODE, EagerOperand, WeightMatmulMode
from .routers import SELECTION_OPS, RouterDetector
from .state import EagerMatmul

logger = logging.getLogger(__name__)

_MATMUL_OP = re.compile(r"mm($|_)|mv$|dot$|matmul|linear$")
_OTHER_PRODUCT_OP = re.compile(
    r"conv(?!ert)|rnn|lstm|gru($|_)|attention|encoder_layer|embedding_bag|cdist|addr$|mul_?$"
)
_INDEXING_OPS = {"index", "index_select"}


def _strip_indices(path: str) -> str:
    return re.sub(
        r"\d+(?=\.)|(?<=\.)\d+$", "", path
    )  # a name in the last segment stays: `w1` is no counterpart of `w2`


def _find_eager_weights(module: nn.Module) -> list[str]:
    """Returns the names of the weights that `module` quantizes if it is untraced and reads them directly.

    In a module that contains repeated blocks, only the weights of those blocks are eligible. A function mode around a
    whole model would slow down every op in it.
    """
    blocks = find_blocks(module)

    def collect_names(current: nn.Module, path: str, is_eligible: bool) -> list[str]:
        own_parameters = current.named_parameters(recurse=False) if is_eligible else ()
        names = [join_path(path, name) for name, parameter in own_parameters if parameter.ndim > 1]
        for name, child in iter_transformable_children(current):
            names += collect_names(child, join_path(path, name), is_eligible or id(child) in blocks)
        return names

    return [] if is_builtin_leaf(module) else collect_names(module, "", not blocks)


class _MatmulRecorder(WeightMatmulMode):
    """Records the matmuls that `EagerFakeQuantizeMode` would handle."""

    def __init__(self, path: str, module: nn.Module, coverage: "WeightCoverage") -> None:
        super().__init__(path, module, _find_eager_weights(module))
        self.coverage = coverage
        self.visible_names = set(self.weights)

    @contextmanager
    def enter_child_call(self, arguments: Any) -> Iterator[None]:
        """Records only the weights in `arguments`: the graph of a child handles all others."""
        previous_names = self.visible_names
        self.visible_names = previous_names.intersection(map(self.get_weight_name, tree_leaves(arguments)))
        try:
            yield
        finally:
            self.visible_names = previous_names

    def run_matmul(self, call_op: Any, name: str, weight: EagerOperand, activation: EagerOperand) -> Tensor:
        if name not in self.visible_names:
            return call_op({})
        matmul = self.describe_matmul(name, weight, activation)
        self.coverage.eager_matmuls[matmul] = None
        self.coverage.read_weights[self.path].add(matmul.parameter_name)
        self.coverage.handled_weight = matmul.parameter_name
        try:
            return call_op({})
        finally:
            self.coverage.handled_weight = None


class WeightCoverage(TorchDispatchMode):
    """Follows the parameters of `model` through views and other constant computations into product ops.

    Args:
        model: The module that the dry run calls.
        path: The path of `model`.
        untraced_paths: The paths of the modules that have no graph.
        unchecked_classes: The classes of the modules that fail under a dispatch mode, and run without it.

    Attributes:
        uses: The op name for each (parameter name, module path) pair that the eager fallback doesn't handle.
        eager_matmuls: The matmuls that the eager fallback handles, as keys.
        canonical_names: For each name of a shared module or tied parameter, its first name.
        dtypes: The dtype of each parameter during its module's call.
        unchecked_paths: The paths of the modules that ran without this mode.
        failed_class: The class of the innermost module that raised an exception.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Returns True, so that code which requires `torch.compile`, such as FlexAttention, can run."""
        return True

    def __init__(self, model: nn.Module, path: str, untraced_paths: set[str], unchecked_classes: set[type]) -> None:
        super().__init__()
        named_modules = model.named_modules(remove_duplicate=False)
        self.modules = {clean_path(join_path(path, name)): module for name, module in named_modules}
        self.router_detector = RouterDetector(self.modules)
        self.canonical_names: dict[str, str] = {}
        first_names: dict[int, str] = {}
        for name, member in (*self.modules.items(), *model.named_parameters(path, remove_duplicate=False)):
            if (first_name := first_names.setdefault(id(member), clean_path(name))) != clean_path(name):
                self.canonical_names[clean_path(name)] = first_name
        self.uses: dict[tuple[str, str], str] = {}
        self.eager_matmuls: dict[EagerMatmul, None] = {}
        self.read_weights: dict[str, set[str]] = defaultdict(set)  # by the path of the module that multiplies them
        self.dtypes: dict[str, torch.dtype] = {}
        self.unchecked_paths: set[str] = set()
        self.failed_class: type | None = None
        self._unchecked_classes = unchecked_classes
        self._is_meta = any(parameter.is_meta for parameter in model.parameters())
        self.handled_weight: str | None = None
        self._untraced_paths, self._path_stack = untraced_paths, [path]
        self._constants = WeakIdKeyDictionary()  # for each tensor that is no activation, the weights it derives from
        self._register_tensors(model, path)

    def _register_tensors(self, module: nn.Module, path: str) -> None:
        self._constants.update((buffer, {}) for buffer in module.buffers())
        for name, parameter in module.named_parameters(prefix=path):
            name = clean_path(name)
            self._constants[parameter] = {name: parameter} if parameter.ndim > 1 else {}
            if type(parameter) in (nn.Parameter, Tensor):  # not a shard
                self.dtypes[name] = parameter.dtype

    def visit_module(self, guarded_forward: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs the original `forward` of a module in the dry run."""
        path, module = guarded_forward.path, forward.__self__  # pyright: ignore[reportFunctionMemberAccess]
        self._register_tensors(module, path)  # FSDP replaces the parameters for the duration of a call
        self._path_stack.append(path)
        try:
            mode = ACTIVE_MODE.get_active()
            context = mode.enter_child_call((args, kwargs)) if isinstance(mode, _MatmulRecorder) else nullcontext()
            if path in self._untraced_paths and (recorder := _MatmulRecorder(path, module, self)).weights:
                context = recorder
            if type(module) in self._unchecked_classes:
                self.unchecked_paths.add(path)
            with context, disable_dispatch_modes() if path in self.unchecked_paths else nullcontext():
                return forward(*args, **kwargs)
        except Exception:
            self.failed_class = self.failed_class or type(module)
            raise
        finally:
            self._path_stack.pop()

    def find_direct_readers(self) -> dict[str, list[str]]:
        """Returns the names of the eligible weights of each module that owns one or has passed one to a matmul."""
        readers = {}
        for path, module in self.modules.items():
            read_weights = self.read_weights.get(path, set())
            if read_weights or any(parameter.ndim > 1 for parameter in module.parameters(recurse=False)):
                names = _find_eager_weights(module)
                if any("." not in name or clean_path(join_path(path, name)) in read_weights for name in names):
                    readers[path] = names
        return readers

    def find_unreached_linears(self) -> list[str]:
        """Returns the paths of the linears that did not run while their counterpart at another index did."""
        used_names = {name for name, _ in self.uses} | {matmul.parameter_name for matmul in self.eager_matmuls}
        called_patterns = {_strip_indices(path) for name, path in self.uses if name == join_path(path, "weight")}
        return [
            path
            for path, module in self.modules.items()
            if has_forward_of(module, nn.Linear)
            and "weight" in module._parameters
            and _strip_indices(path) in called_patterns
            and self.canonical_names.get(name := join_path(path, "weight"), name) not in used_names
        ]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        op_name = func.__name__.partition(".")[0]
        inputs = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        outputs = [value for value in tree_leaves(result) if isinstance(value, Tensor)]
        if not outputs or any(tensor.is_nested for tensor in (*inputs[:1], outputs[0])):
            return result
        if op_name in _INDEXING_OPS and inputs[0].ndim > 2:  # a selection of experts is still a weight
            inputs = inputs[:1]
        weights = {
            name: (parameter, tensor)
            for tensor in inputs
            for name, parameter in (self._constants.get(tensor) or {}).items()
        }
        is_constant = op_name != "embedding" and all(tensor in self._constants or not tensor.ndim for tensor in inputs)
        if self._is_meta and not inputs:  # the dry run creates zeros in place of a weight's product
            is_constant = False
        if _MATMUL_OP.search(op_name):
            self.router_detector.record_matmul(weights, outputs[0])
            self.read_weights[self._path_stack[-1]].update(weights)
            self._record_uses(op_name, weights)
        elif is_constant and not op_name.startswith("conv"):
            sources = {name: parameter for name, (parameter, _) in weights.items()}
            self._constants.update((tensor, sources) for tensor in outputs if tensor not in self._constants or sources)
            return result
        elif op_name in SELECTION_OPS:
            self.router_detector.record_selection(op_name, inputs[0])
        elif _OTHER_PRODUCT_OP.search(op_name) or func.namespace not in ("aten", "prim", "c10d", "fsdp"):
            if op_name.startswith("mul"):  # a per-channel scale is not a weight matrix
                weights = {name: pair for name, pair in weights.items() if max(pair[0].shape) < pair[0].numel()}
            self._record_uses(op_name, weights)
        for tensor in outputs:  # an in-place op may have turned a constant into an activation
            if not isinstance(tensor, nn.Parameter):
                self._constants.pop(tensor, None)
        return result

    def _record_uses(self, op_name: str, weights: dict[str, Any]) -> None:
        for name in weights:
            if name != self.handled_weight:
                self.uses.setdefault((name, self._path_stack[-1]), op_name)


def record_weight_coverage(dry_run: Any) -> WeightCoverage:
    """Repeats `dry_run` under `WeightCoverage`, without the mode in modules that don't support dispatch modes."""
    model, path = dry_run.origin.ref.module, dry_run.origin.path
    untraced_paths = {call.guarded_forward.path for call in dry_run.calls if call.trace is None}
    unchecked_classes: set[type] = set()
    while True:
        coverage = WeightCoverage(model, path, untraced_paths, unchecked_classes)
        try:
            with DisableFastPathMode():
                dry_run.visit_modules(coverage.visit_module, dry_run.args, dry_run.kwargs, coverage)
            return coverage
        except Exception as error:
            is_new_failure = coverage.failed_class not in (None, *unchecked_classes)
            if not is_new_failure or isinstance(error, MemoryError | torch.OutOfMemoryError):
                raise
            logger.debug("%s fails under a dispatch mode", coverage.failed_class, exc_info=True)
            unchecked_classes.add(coverage.failed_class)  # pyright: ignore[reportArgumentType]
