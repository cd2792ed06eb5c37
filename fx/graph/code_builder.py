"""Generation of Python functions line by line, as torch.fx does for a GraphModule."""

import linecache
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any


class GeneratedFunction:
    """A generated function with its constants.

    The constants are passed as an argument, so that blocks with the same code share one function, and torch.compile
    compiles it once for all of them.
    """

    def __init__(self, function: Callable[..., Any], constants: tuple[Any, ...]) -> None:
        self.function = function
        self.constants = constants

    def __call__(self, module: Any, inputs: list[Any]) -> Any:
        """Runs the function for `module` on the flattened `inputs`."""
        return self.function(self.constants, module, inputs)


class CodeBuilder:
    """Collects the lines and constants of the function `run(constants, module, inputs)`."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: list[Any] = []
        self._constant_indices: dict[int, int] = {}

    def format_literal(self, value: Any) -> str:
        """Returns an expression for `value`. All strings from the model pass through here, so none becomes code."""
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return repr(value)
        if id(value) not in self._constant_indices:
            self._constant_indices[id(value)] = len(self.constants)
            self.constants.append(value)
        return f"constants[{self._constant_indices[id(value)]}]"

    def build_function(self) -> GeneratedFunction:
        """Compiles the collected lines."""
        body = "".join(f"    {line}\n" for line in self.lines)
        return GeneratedFunction(
            _compile_function(f"def run(constants, module, inputs):\n{body}"), tuple(self.constants)
        )


@lru_cache(maxsize=512)
def _compile_function(code: str) -> Callable[..., Any]:
    filename = f"<composer_fx graph {hash(code) % 512}>"  # a bounded set of names keeps linecache bounded
    linecache.cache[filename] = (len(code), None, code.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {}
    exec(compile(code, filename, "exec"), namespace)
    return namespace["run"]
