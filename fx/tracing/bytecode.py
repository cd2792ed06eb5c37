"""Queries on the bytecode of traced functions. An unrecognized pattern gives the conservative answer."""

import dis
from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

OUTLINED_PREFIX = "statement_at_line_"  # of functions that run in every call, so what they read needs no guard
_NO_OPS = ("TO_BOOL", "NOP", "NOT_TAKEN", "EXTENDED_ARG", "PRECALL", "PUSH_NULL")
_VARIABLE_OPS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_DEREF", "STORE_DEREF")
_CONSTANT_OPS = ("LOAD_CONST", "LOAD_SMALL_INT")

# ("attribute", name) or ("item", key)
Accessor = tuple[str, Any]


@dataclass(frozen=True)
class CodeReferences:
    """What a function and the functions nested in it refer to.

    Attributes:
        access_paths: Each use of a global or free variable, with the constant accessors that directly follow it.
            `CONFIG.rates["a"]` is `("CONFIG", (("attribute", "rates"), ("item", "a")))`.
        names: All global names, attribute names and string constants that are identifiers.
        imports: The `(module name, level)` of each import statement.
    """

    access_paths: tuple[tuple[str, tuple[Accessor, ...]], ...]
    names: frozenset[str]
    imports: tuple[tuple[str, int], ...]


def _get_instructions_from(code: CodeType, offset: int) -> list[dis.Instruction]:
    all_instructions = _get_all_instructions(code)
    start = bisect_right(all_instructions, offset, key=lambda instruction: instruction.offset) - 1
    return [instruction for instruction in all_instructions[start : start + 64] if instruction.opname not in _NO_OPS]


@lru_cache(maxsize=1024)
def _get_all_instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def is_result_unpacked(frame: FrameType | None) -> bool:
    """Returns whether the result of the current instruction is unpacked into a fixed number of variables."""
    following = _get_instructions_from(frame.f_code, frame.f_lasti)[1:2] if frame else []
    return any(instruction.opname == "UNPACK_SEQUENCE" for instruction in following)


def does_other_branch_raise(frame: FrameType | None, condition: bool) -> bool:
    """Returns whether the current instruction tests an `assert` or `if ...: raise` that `condition` passes."""
    if frame is None:
        return False
    following = _get_instructions_from(frame.f_code, frame.f_lasti)
    jump = next((instruction for instruction in following[:2] if instruction.opname.startswith("POP_JUMP")), None)
    if jump is None or not jump.opname.endswith(("IF_TRUE", "IF_FALSE")):
        return False
    if jump.opname.endswith("IF_TRUE") == condition:
        other_branch = following[following.index(jump) + 1 :]
    else:
        other_branch = _get_instructions_from(frame.f_code, jump.argval)
    for instruction in other_branch:
        if "JUMP" in instruction.opname or instruction.opname.startswith(("RAISE_VARARGS", "RETURN", "FOR_ITER")):
            return instruction.opname == "RAISE_VARARGS"
    return False


@lru_cache(maxsize=1024)
def get_unsupported_reason(code: CodeType) -> str | None:
    """Returns why a `forward` with this code can't be traced, if that is evident without running it."""
    for instruction in _get_all_instructions(code):
        opname, name = instruction.opname, instruction.argval
        if opname == "STORE_GLOBAL" or (opname == "STORE_DEREF" and name in code.co_freevars):
            return f"assigns to {name}, outside the module"
        if name in ("__dict__", "vars") and opname.startswith("LOAD_"):
            return "reads its __dict__"
    return None


@lru_cache(maxsize=4096)
def get_code_references(code: CodeType) -> CodeReferences:
    """Returns the variables, names and modules that `code` refers to."""
    instructions = [instruction for instruction in dis.get_instructions(code) if instruction.opname not in _NO_OPS]
    access_paths, imports, names = [], [], set(code.co_names)
    for index, instruction in enumerate(instructions):
        if instruction.opname in _VARIABLE_OPS:
            access_paths.append((instruction.argval, _parse_accessors(instructions[index + 1 : index + 17])))
        elif instruction.opname == "IMPORT_NAME":
            imports.append((instruction.argval, instructions[index - 2].argval))
    for constant in code.co_consts:
        if isinstance(constant, CodeType) and not constant.co_name.startswith(OUTLINED_PREFIX):
            nested = get_code_references(constant)
            access_paths += nested.access_paths
            imports += nested.imports
            names |= nested.names
        elif isinstance(constant, str) and constant.isidentifier():
            names.add(constant)
    return CodeReferences(tuple(dict.fromkeys(access_paths)), frozenset(names), tuple(imports))


def _parse_accessors(instructions: list[dis.Instruction]) -> tuple[Accessor, ...]:
    if len(instructions) < 2:
        return ()
    first, second = instructions[:2]
    if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return (("attribute", first.argval), *_parse_accessors(instructions[1:]))
    if first.opname in _CONSTANT_OPS and (second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"):
        return (("item", first.argval), *_parse_accessors(instructions[2:]))
    return ()
