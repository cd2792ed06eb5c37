"""Comparison of a saved ONNX model with the torch model, on the example inputs and on other shapes."""

import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import sympy
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import ExportError, format_root_cause
from .context import ExportContext
from .custom_ops import CAST, INTEGER_MATMUL
from .dynamic_axes import InputAxes, resize_tensor
from .kv_cache import CachedFlatModel
from .program import get_input_shapes

TOLERANCE = 1e-3  # relative to an output's largest magnitude
JITTER_RUN_COUNT, JITTER_MARGIN = 8, 3.0
MAX_BATCH_SIZE, MAX_LENGTH, MAX_GUARD_TESTS = 65, 1025, 4
DECODING_STEP_COUNT = 4
Sizes = dict[sympy.Symbol, int]


def verify_structure(path: Path) -> None:
    """Raises `ExportError` if the ONNX checker rejects the file at `path`."""
    try:
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError as error:
        raise ExportError(f"the ONNX checker rejects the export: {format_root_cause(error)}") from error


def verify_outputs(path: Path, context: ExportContext) -> InputAxes:
    """Compares onnxruntime's outputs for the file at `path` with those of the model in `context`.

    Returns:
        `context.axes` without the axes for which the model accepted no size other than the example's.

    Raises:
        ExportError: If onnxruntime fails, or an output differs.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")  # for `matmul_nbits`
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise ExportError(f"onnxruntime can't load the export: {format_root_cause(error)}") from error
    _compare_outputs(session, context, context.tensors, context.run_reference(context.tensors), "")
    if isinstance(context.reference, CachedFlatModel):
        for batch_size in (2, 1):
            _verify_greedy_decoding(session, context, context.reference, batch_size)
    generator = _ShapeGenerator(context)
    hint = ". If the model's code branches on a size, fix that axis with dynamic_axes"
    attempted, unverified = [generator.example_sizes], set(generator.example_sizes)
    for candidates in generator.iter_candidates(unverified):
        for sizes in (sizes for sizes in candidates if sizes not in attempted):
            attempted.append(sizes)
            try:
                tensors = context.reference.reconcile_shapes(generator.resize_inputs(sizes))
                expected = context.run_reference(tensors)
            except Exception:  # the torch model rejects this shape too
                continue
            _compare_outputs(session, context, tensors, expected, hint)
            unverified -= {symbol for symbol, size in sizes.items() if size != generator.example_sizes[symbol]}
            break
    return [
        {axis: name for axis, name in axes.items() if not shape[axis].free_symbols & unverified}
        for axes, shape in zip(context.axes, generator.shapes, strict=True)
    ]


def _verify_greedy_decoding(session: Any, context: ExportContext, reference: CachedFlatModel, batch_size: int) -> None:
    """Decodes from an empty cache in onnxruntime, with left padding in the second row, and compares each step."""
    empty_states = [state[:batch_size, :, :0] for state in context.tensors[reference.token_input_count :]]
    sequence = context.tensors[0][:batch_size]
    input_ids, mask, states = sequence, torch.ones_like(sequence), empty_states
    mask[1:, 0] = 0
    has_exact_activations = not _has_quantized_activations(context)
    for _ in range(DECODING_STEP_COUNT):
        tensors = reference.create_step_inputs(input_ids, mask, states)
        logits, *states = _compare_outputs(session, context, tensors, context.run_reference(tensors), "")
        # A model may have state besides its keys and values. A quantized activation may depend on the whole call.
        uncached = context.run_reference(reference.create_step_inputs(sequence, mask, empty_states))[0]
        if has_exact_activations and not _is_close(logits[:, -1], uncached[:, -1]):
            raise ExportError("kv_cache=True: the model's logits with past keys and values differ from those without")
        input_ids = logits[:, -1:].argmax(-1)
        sequence, mask = torch.cat([sequence, input_ids], 1), F.pad(mask, (0, 1), value=1)


def warn_about_static_axes(context: ExportContext, requested_axes: InputAxes, is_explicit: bool) -> None:
    """Warns about each of `requested_axes` that is static in the export and that a user expects to be dynamic."""
    inputs = zip(context.flat_model.input_names, context.tensors, get_input_shapes(context.program), strict=True)
    for index, (name, tensor, shape) in enumerate(inputs):
        usual_axes = () if index else (0,) if tensor.is_floating_point() else (0, 1)
        for axis in requested_axes[index]:
            if axis not in context.axes[index]:
                message = f"axis {axis} of {name} is fixed at {shape[axis]}: the model ran at no other size to check"
                warnings.warn(message, stacklevel=3)
            elif (is_explicit or axis in usual_axes) and not _to_expression(shape[axis]).free_symbols:
                warnings.warn(f"the model's code fixes axis {axis} of {name} at {shape[axis]}", stacklevel=3)


def _has_quantized_activations(context: ExportContext) -> bool:
    graphs: list[Any] = [module.graph for module in context.program.graph_module.modules() if hasattr(module, "graph")]
    return any(node.target in (CAST, INTEGER_MATMUL) for graph in graphs for node in graph.nodes)


def _to_expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


class _ShapeGenerator:
    """Generates input sizes to test. ONNX drops torch.export's shape guards, so sizes that violate them are tested."""

    def __init__(self, context: ExportContext) -> None:
        self.tensors, shapes = context.tensors, get_input_shapes(context.program)
        self.shapes = [[_to_expression(size) for size in shape] for shape in shapes]
        symints = [size for shape in shapes for size in shape if isinstance(size, torch.SymInt)]
        symbols: list[Any] = sorted({symbol for size in symints for symbol in size.node.expr.free_symbols}, key=str)
        shape_env: Any = symints[0].node.shape_env if symints else None
        hints = symints and (getattr(shape_env, "backed_var_to_val", None) or shape_env.var_to_val)
        self.example_sizes: Sizes = {symbol: int(hints[symbol]) for symbol in symbols}
        self.batch_symbols = {shape[0] for shape in self.shapes if shape}
        guards = {shape_env.replace(guard.expr) for guard in shape_env.guards} if symints else set()
        self.guards = sorted((guard for guard in guards if guard.free_symbols <= set(symbols)), key=str)
        # Symbols that are equal in the example change together, as those of input_ids and attention_mask must.
        self.symbol_groups: dict[tuple[bool, int], set[sympy.Symbol]] = {}
        for symbol, size in self.example_sizes.items():
            self.symbol_groups.setdefault((symbol in self.batch_symbols, size), set()).add(symbol)

    def resize_inputs(self, sizes: Sizes) -> list[Tensor]:
        return [
            resize_tensor(tensor, {axis: int(size.subs(sizes)) for axis, size in enumerate(shape) if size.free_symbols})
            for tensor, shape in zip(self.tensors, self.shapes, strict=True)
        ]

    def iter_candidates(self, unverified: set[sympy.Symbol]) -> Iterator[list[Sizes]]:
        """Yields lists of alternatives. The caller tests the first that the model accepts, and updates `unverified`."""

        def map_sizes(map_batch: Callable[[int], int], map_length: Callable[[int], int]) -> Sizes:
            sizes = self.example_sizes.items()
            return {symbol: (map_batch if symbol in self.batch_symbols else map_length)(n) for symbol, n in sizes}

        length_maps = (lambda size: size - 1 if size > 2 else size + 1, lambda size: size * 2, int)
        yield [map_sizes(lambda size: size + 1 if size < 4 else size // 2 + 1, function) for function in length_maps]
        yield [map_sizes(lambda _: 1, int)]
        yield from [[sizes] for sizes in self._iter_guard_violations()][:MAX_GUARD_TESTS]
        for (_, size), symbols in self.symbol_groups.items():
            if symbols & unverified:
                values = (size - 1, size + 1, size * 2, max(size // 2, 1))
                yield [self.example_sizes | dict.fromkeys(symbols, value) for value in values]

    def _iter_guard_violations(self) -> Iterator[Sizes]:
        violated: set[Any] = set()
        base_sizes = {key: min(n, 2) if key in self.batch_symbols else n for key, n in self.example_sizes.items()}
        for (is_batch, size), symbols in self.symbol_groups.items():
            guards = [guard for guard in self.guards if symbols & guard.free_symbols]
            bounds = {abs(int(number)) for guard in guards for number in guard.atoms(sympy.Integer)} | {size}
            values = {bound + offset for bound in bounds for offset in (-1, 0, 1)} | set(range(2, 9))
            for value in sorted(n for n in values if 2 <= n <= (MAX_BATCH_SIZE if is_batch else MAX_LENGTH)):
                sizes = base_sizes | dict.fromkeys(symbols, value)
                if violations := {guard for guard in guards if guard not in violated and _is_violated(guard, sizes)}:
                    violated |= violations
                    yield sizes


def _is_violated(guard: Any, sizes: Sizes) -> bool:
    try:
        return guard.xreplace({symbol: sympy.Integer(size) for symbol, size in sizes.items()}) is sympy.false
    except ZeroDivisionError:
        return True


def _compare_outputs(
    session: Any, context: ExportContext, tensors: list[Tensor], expected_outputs: list[Tensor], hint: str
) -> list[Tensor]:
    """Returns onnxruntime's outputs, after checking them."""
    inputs = dict(zip(context.flat_model.input_names, tensors, strict=True))
    shapes = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in inputs.items())
    try:
        outputs = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    except Exception as error:
        raise ExportError(f"the export fails in onnxruntime on {shapes}: {format_root_cause(error)}{hint}") from error
    for index, (name, output) in enumerate(zip(context.flat_model.output_names, outputs, strict=True)):
        actual, expected = torch.as_tensor(output), expected_outputs[index]
        expected = torch.view_as_real(expected) if expected.is_complex() else expected
        if actual.shape != expected.shape:
            mismatch = f"has shape {tuple(actual.shape)} rather than {tuple(expected.shape)}"
        elif _is_close(actual, expected) or _is_within_quantization_noise(context, tensors, index, actual, expected):
            continue
        else:
            mismatch = f"is off by up to {float(_compute_abs_error(actual, expected).max()):.3g}"
        raise ExportError(f"the export doesn't match the model on {shapes}: {name} {mismatch}{hint}")
    return [torch.as_tensor(output) for output in outputs]


def _compute_abs_error(actual: Tensor, expected: Tensor) -> Tensor:
    is_equal = (actual == expected) | (actual.isnan() & expected.isnan())
    return (actual.double() - expected.double()).abs().nan_to_num(torch.inf, torch.inf).masked_fill(is_equal, 0)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(actual, expected.to(actual.dtype))
    absmax = float(expected.abs().where(expected.abs() < 1e9, 0).max())  # ignores additive attention masks
    return torch.allclose(actual.to(expected.dtype), expected, 1e-5, TOLERANCE * absmax + 1e-7, equal_nan=True)


def _is_within_quantization_noise(
    context: ExportContext, tensors: list[Tensor], output_index: int, actual: Tensor, expected: Tensor
) -> bool:
    """Returns whether the error is at most `JITTER_MARGIN` times the model's own error under activation jitter.

    A one-ulp difference in a sum can change the code of a quantized activation, and that change propagates.
    """
    if not _has_quantized_activations(context):
        return False
    error, generator = _compute_abs_error(actual, expected).norm(), torch.Generator().manual_seed(0)
    outputs = (context.run_reference(tensors, generator)[output_index] for _ in range(JITTER_RUN_COUNT))
    noise_norms = (_compute_abs_error(output, expected).norm() for output in outputs if output.shape == expected.shape)
    return bool(error.isfinite()) and any(error <= JITTER_MARGIN * norm for norm in noise_norms)
