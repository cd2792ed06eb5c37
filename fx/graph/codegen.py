"""Code generation: a graph becomes a function that runs on the user's own module.

A GraphModule references the parameters that it was built with. This code looks them up in every call, so it
follows sharding, reloading and `functional_call`. It can also skip nodes, which a GraphModule's code can't.
"""

import keyword
import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.fx import Graph, Node

from .code_builder import CodeBuilder, GeneratedFunction
from .modules import get_forward_function
from .nodes import fetch_attr, get_node_metadata
from .runtime_asserts import GUARD_TARGETS, assert_type_signature, get_type_signature

_OPERATORS: dict[Any, str] = {operator.getitem: "({})[{}]", operator.add: "{} + {}", operator.mul: "{} * {}"}


def run_if(condition: bool, value: Any) -> Any:
    """Returns `value` or None. Generated code skips the nodes that only `value` needs if `condition` is false."""
    return value if condition else None


def generate_function(
    graph: Graph, root: nn.Module, helpers: Mapping[str, Any], as_guard: bool = False
) -> GeneratedFunction:
    """Compiles `graph` into a function of `(module, inputs)`.

    Args:
        graph: A graph whose targets are names in `helpers` or paths below `root`.
        root: A module with the same structure as those that the function will receive.
        helpers: Modules and constants that are not part of `root`, by name.
        as_guard: Whether a failed guard node makes the function return None, instead of raising.
    """
    return _CodeGenerator(graph, root, helpers, as_guard).builder.build_function()


def get_run_conditions(graph: Graph) -> dict[Node, tuple[Node, ...]]:
    """Returns for each node the `run_if` nodes that control whether it runs, outermost first."""
    conditions: dict[Node, tuple[Node, ...]] = {}
    for node in reversed(list(graph.nodes)):
        user_conditions = [
            (*conditions[user], user) if user.target is run_if and user.args[1] is node else conditions[user]
            for user in node.users
        ]
        common = (
            ()
            if get_node_metadata(node).effect or node.op == "placeholder" or not user_conditions
            else min(user_conditions, key=len)
        )
        while any(chain[: len(common)] != common for chain in user_conditions):
            common = common[:-1]
        conditions[node] = common
    return conditions


class _CodeGenerator:
    def __init__(self, graph: Graph, root: nn.Module, helpers: Mapping[str, Any], as_guard: bool) -> None:
        self.builder, self.root, self.helpers, self.as_guard = CodeBuilder(), root, helpers, as_guard
        self.names = {node: f"v{index}" for index, node in enumerate(graph.nodes)}
        self.inputs = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
        self.bodies: dict[Node | None, list[Node]] = defaultdict(list)
        for node, conditions in get_run_conditions(graph).items():
            self.bodies[conditions[-1] if conditions else None].insert(0, node)
        self._write_body(None, "")

    def _get_used_nodes(self, node: Node) -> list[Node]:
        return [
            *node.all_input_nodes,
            *(source for child in self.bodies.get(node, ()) for source in self._get_used_nodes(child)),
        ]

    def _write_body(self, condition: Node | None, indent: str) -> None:
        body, lines = self.bodies[condition], self.builder.lines
        last_users = {source: node for node in body for source in self._get_used_nodes(node)}
        dead_names: dict[Node, list[str]] = defaultdict(list)
        for node in body:
            if node in last_users:
                dead_names[last_users[node]].append(self.names[node])
        for node in body:
            name = self.names[node]
            if node.op == "output":
                lines.append(f"{indent}return {self._format_value(node.args[0])}")
                continue
            if node.target is run_if:
                lines += [f"{indent}{name} = None", f"{indent}if {self._format_value(node.args[0])}:"]
                self._write_body(node, indent + "    ")
                result = self._format_value(node.args[1])
                lines.append(f"{indent}    {name} = {result}")
                if node.args[1] in self.bodies[node]:
                    lines.append(f"{indent}    {result} = None")
            elif self.as_guard and node.target in GUARD_TARGETS:
                value, expected = map(self._format_value, node.args)
                value = (
                    f"{self.builder.format_literal(get_type_signature)}({value})"
                    if node.target is assert_type_signature
                    else value
                )
                lines.append(f"{indent}if {value} != {expected}: return None")
            else:
                lines.append(f"{indent}{name} = {self._format_call(node)}")
            if dead_names[node]:  # frees activations as early as the original code would
                lines.append(f"{indent}{' = '.join(dead_names[node])} = None")

    def _format_call(self, node: Node) -> str:
        if node.op == "placeholder":
            return f"inputs[{self.inputs[node]}]"
        if node.op == "get_attr":
            return self._format_attribute(str(node.target))
        args = [self._format_value(arg) for arg in node.args]
        if node.target in _OPERATORS and len(args) == 2:
            return _OPERATORS[node.target].format(*args)
        if node.op == "call_function":
            callee = self.builder.format_literal(node.target)
        elif node.op == "call_method":
            callee = self._format_member(args.pop(0), str(node.target))
        elif node.target in self.helpers:
            callee = self.builder.format_literal(self.helpers[str(node.target)]) + ".forward"
        elif get_node_metadata(node).opaque:
            callee = self._format_attribute(str(node.target))
        else:  # the guards ensure that it has no hooks, and this graph already contains its transforms
            callee = self.builder.format_literal(get_forward_function(fetch_attr(self.root, node.target)))
            args.insert(0, self._format_attribute(str(node.target)))
        for name, arg in node.kwargs.items():
            value = self._format_value(arg)
            args.append(
                f"{name}={value}" if _is_identifier(name) else f"**{{{self.builder.format_literal(name)}: {value}}}"
            )
        return f"{callee}({', '.join(args)})"

    def _format_member(self, owner: str, name: str) -> str:
        return f"{owner}.{name}" if _is_identifier(name) else f"getattr({owner}, {self.builder.format_literal(name)})"

    def _format_attribute(self, target: str) -> str:
        names = target.split(".") if target else []
        code, owner = "module", self.root
        if names and names[0] in self.helpers:
            code, owner = self.builder.format_literal(self.helpers[names.pop(0)]), None
        for name in names:
            if isinstance(owner, nn.Module) and name in owner._modules:  # ten times as fast as Module.__getattr__
                code, owner = f"{code}._modules[{self.builder.format_literal(name)}]", owner._modules[name]
            elif isinstance(owner, nn.Module) and name in owner._parameters:  # FSDP1 moves them to __dict__
                key = self.builder.format_literal(name)
                code, owner = (
                    f"(p[{key}] if {key} in (p := {code}._parameters) else {self._format_member(code, name)})",
                    None,
                )
            else:
                code, owner = self._format_member(code, name), None
        return code

    def _format_value(self, value: Any) -> str:
        if isinstance(value, Node):
            return self.names[value]
        if isinstance(value, slice):
            return "slice" + self._format_value((value.start, value.stop, value.step))
        if isinstance(value, dict):
            return (
                "{"
                + "".join(f"{self._format_value(key)}: {self._format_value(item)}, " for key, item in value.items())
                + "}"
            )
        if isinstance(value, list | tuple):
            items = "".join(f"{self._format_value(item)}, " for item in value)
            if hasattr(value, "_fields"):
                return f"{self.builder.format_literal(type(value))}({items})"
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        return self.builder.format_literal(value)


def _is_identifier(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)
