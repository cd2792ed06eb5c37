"""Outlining of a statement that branches on tensor values or writes global state, so that the rest can be traced.

The statement is moved into a function, which becomes one node and runs eagerly in every call:

    if not x.isfinite().all():      ->      (x,) = call_outlined(statement, x, self.limit)
        x = x.clamp(max=self.limit)

A statement is not outlined if passes would need to see inside it: if it uses a module, a parameter or a matrix product.
"""

import ast
import functools
import inspect
import re
from collections.abc import Callable, Collection
from types import CellType, CodeType, FunctionType
from typing import Any

from .bytecode import OUTLINED_PREFIX
from .global_state import StateScanner
from .patches import ACTIVE_TRACER

_PRODUCT_NAMES = re.compile(r"matmul|^(b|add|baddb)?mm$|einsum|tensordot|^linear$|^conv|attention$")
_CONTROL_FLOW = (ast.Return, ast.Break, ast.Continue, ast.Yield, ast.YieldFrom, ast.Delete, ast.MatMult)
_CALL_NAME = "_call_outlined"


def has_product_op(code: CodeType) -> bool:
    """Returns whether `code` refers to a matrix product or convolution by name."""
    return any(map(_PRODUCT_NAMES.search, code.co_names))


def _call_outlined(statement: Callable[..., Any], may_mutate: bool, *args: Any) -> Any:
    return ACTIVE_TRACER.get_active().call_outlined(statement, may_mutate, args)  # pyright: ignore


class _AttributeHoister(ast.NodeTransformer):
    """Replaces each `self.a.b` that is read by a variable, and records the expressions."""

    def __init__(self, self_name: str) -> None:
        self.self_name = self_name
        self.variables: dict[str, str] = {}  # by expression

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Attribute):  # in `self.limit.max()`, only `self.limit` is a value
            node.func.value = self.visit(node.func.value)
        node.args, node.keywords = list(map(self.visit, node.args)), list(map(self.visit, node.keywords))
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        expression = ast.unparse(node)
        if isinstance(node.ctx, ast.Load) and re.fullmatch(rf"{self.self_name}(\.\w+)+", expression):
            return ast.Name(self.variables.setdefault(expression, f"_attribute{len(self.variables)}"), ast.Load())
        return self.generic_visit(node)


def outline_statements(function: FunctionType, bound_names_by_line: dict[int, Collection[str]]) -> FunctionType | None:
    """Returns a copy of the method `function` with statements outlined, or None if that is not possible.

    Args:
        function: The unbound method. Its source must be available.
        bound_names_by_line: For the line number of each statement, the local variables that are bound at that point.
    """
    code = function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    if wrapped := vars(function).get("__wrapped__"):  # a decorator's wrapper is copied around the outlined function
        names = [name for name, value in inspect.getclosurevars(function).nonlocals.items() if value is wrapped]
        inner = outline_statements(wrapped, bound_names_by_line) if names and inspect.isfunction(wrapped) else None
        if inner is None:
            return None
        wrapper = _copy_function(function, code, cells | dict.fromkeys(names, CellType(inner)))
        return functools.update_wrapper(wrapper, inner)  # pyright: ignore[reportReturnType]
    if (definition := _parse_method(code)) is None:
        return None
    for line, bound_names in bound_names_by_line.items():
        if not _outline_statement(definition, line, set(bound_names), code.co_varnames[0]):
            return None
    return _copy_function(
        function,
        _compile_method(definition, code.co_freevars, code.co_filename),
        cells | {_CALL_NAME: CellType(_call_outlined)},
    )


def _parse_method(code: CodeType) -> ast.FunctionDef | None:
    try:
        lines, first_line = inspect.getsourcelines(code)
        definition: Any = ast.parse("if True:\n" + "".join(lines)).body[0].body[0]  # pyright: ignore
    except (OSError, SyntaxError):
        return None
    if not isinstance(definition, ast.FunctionDef) or not code.co_argcount:
        return None
    ast.increment_lineno(definition, first_line - 2)
    definition.decorator_list = []
    if _get_code_signature(_compile_method(definition, code.co_freevars, code.co_filename)) != _get_code_signature(
        code
    ):
        return None  # the file was edited after it was imported
    return definition


def find_statements_reaching(function: FunctionType, snapshot_key: Any) -> dict[int, Collection[str]]:
    """Returns the simple statements of the method `function` that can reach the global state `snapshot_key`.

    The result has the format of `bound_names_by_line` in `outline_statements`.
    """
    code, result = function.__code__, {}
    definition = _parse_method(code)
    namespace = function.__globals__
    if code.co_freevars:
        namespace = {**namespace, **inspect.getclosurevars(function).nonlocals}
    for statement in ast.walk(definition) if definition else ():
        if isinstance(statement, ast.Expr | ast.Assign | ast.AugAssign):
            local_names = _get_variable_names(list(ast.walk(statement))) & {*code.co_varnames, *code.co_cellvars}
            wrapper: Any = ast.parse(f"def statement({', '.join(local_names)}): pass").body[0]
            wrapper.body = [statement]
            scanner = StateScanner()
            scanner.scan_code(_compile_method(wrapper, ()), namespace)
            if snapshot_key in scanner.snapshots and not any(map(_PRODUCT_NAMES.search, scanner.names)):
                result[statement.lineno] = local_names & _get_variable_names(list(ast.walk(statement)), ast.Load)
    return result


def _copy_function(function: FunctionType, code: CodeType, cells: dict[str, CellType]) -> FunctionType:
    closure = tuple(cells[name] for name in code.co_freevars)
    result = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _compile_method(
    definition: ast.FunctionDef, free_variables: tuple[str, ...], filename: str = "<statement>"
) -> CodeType:
    """Compiles `definition` inside a function whose parameters stand for its free variables."""
    module: Any = ast.parse(f"def enclosing({', '.join((*free_variables, _CALL_NAME))}): pass")
    module.body[0].body = [definition]
    code = compile(ast.fix_missing_locations(module), filename, "exec", dont_inherit=True)
    for name in ("enclosing", definition.name):
        code = next(const for const in code.co_consts if isinstance(const, CodeType) and const.co_name == name)
    return code


def _get_code_signature(code: CodeType) -> Any:
    return code.co_names, code.co_varnames, [const for const in code.co_consts if isinstance(const, int | float)]


def _get_variable_names(nodes: Collection[ast.AST], context: type[ast.expr_context] = ast.expr_context) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, context)}


def _outline_statement(definition: ast.FunctionDef, line: int, bound_names: set[str], self_name: str) -> bool:
    """Replaces the innermost statement at `line` by a function definition and a call. Returns whether it did."""
    bodies = [
        body
        for node in ast.walk(definition)
        for body in (getattr(node, "body", None), getattr(node, "orelse", None))
        if isinstance(body, list)
    ]
    matches = [(body, node) for body in bodies for node in body if node.lineno <= line <= node.end_lineno]
    if not matches:
        return False
    body, statement = matches[-1]  # `ast.walk` is breadth-first
    nodes = list(ast.walk(statement))
    attribute_names = [node.attr for node in nodes if isinstance(node, ast.Attribute)]
    if any(isinstance(node, _CONTROL_FLOW) for node in nodes) or any(map(_PRODUCT_NAMES.search, attribute_names)):
        return False
    may_mutate = any(name.endswith("_") for name in attribute_names) or any(
        isinstance(node, ast.AugAssign) or (isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store))
        for node in nodes
    )
    other_nodes = set(ast.walk(definition)) - set(nodes)
    outputs = sorted(_get_variable_names(nodes, ast.Store) & (_get_variable_names(other_nodes) | bound_names))
    hoister = _AttributeHoister(self_name)
    hoister.visit(statement)
    inputs = sorted(_get_variable_names(list(ast.walk(statement))) & bound_names)
    if self_name in inputs:
        return False
    name, targets = f"{OUTLINED_PREFIX}{line}", "".join(f"{output}, " for output in outputs)
    replacement: Any = ast.parse(
        f"def {name}({', '.join([*inputs, *hoister.variables.values()])}): return ({targets})\n"
        f"({targets}) = {_CALL_NAME}({', '.join([name, str(may_mutate), *inputs, *hoister.variables])})"
    ).body
    for node in (*ast.walk(replacement[0]), *ast.walk(replacement[1])):
        ast.copy_location(node, statement)
    replacement[0].body.insert(0, statement)
    body[body.index(statement) : body.index(statement) + 1] = replacement
    return True
