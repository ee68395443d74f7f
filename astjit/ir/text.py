"""A graph as text: for people to read, or in a canonical form to compare."""

import hashlib
import keyword
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from astjit.ir.dtypes import ROW_MAJOR
from astjit.ir.graph import (
    Block,
    Graph,
    Join,
    Jump,
    ListType,
    Loop,
    Node,
    Return,
    ScalarType,
    Switch,
    Target,
    TensorType,
    Value,
    Varying,
    values_in,
)


class Names:
    """Distinct identifiers: the user's name for a value if it has one, else t0, t1 for tensors and s0 for scalars."""

    def __init__(self, reserved: Iterable[str] = (), keeps_names: bool = True) -> None:
        self._keeps_names = keeps_names
        self._of: dict[Value, str] = {}
        self._taken = {*reserved, *keyword.kwlist}
        self._counts: dict[str, int] = {}

    def __call__(self, value: Value) -> str:
        if value not in self._of:
            stem = "s" if isinstance(value.type, ScalarType) else "t"
            self._of[value] = self.fresh(value.name) if value.name and self._keeps_names else self._numbered(stem)
        return self._of[value]

    def fresh(self, wish: str) -> str:
        name = re.sub(r"\W+", "_", wish, flags=re.ASCII).strip("_")
        if not name.isidentifier():
            name = f"v{name}"
        if name in self._taken:
            return self._numbered(f"{name}_")
        self._taken.add(name)
        return name

    def _numbered(self, stem: str) -> str:
        while True:
            self._counts[stem] = self._counts.get(stem, -1) + 1
            name = f"{stem}{self._counts[stem]}"
            if name not in self._taken:
                self._taken.add(name)
                return name


def format_tree(tree: Any, leaf: Callable[[Any], str]) -> str:
    """Nested arguments in Python's syntax, with `leaf` spelling whatever is no container."""
    if type(tree) is tuple:
        return f"({format_items(tree, leaf)}{',' * (len(tree) == 1)})"
    if type(tree) is list or (isinstance(tree, tuple | list) and any(values_in(tree))):
        return f"[{format_items(tree, leaf)}]"
    if type(tree) is dict:
        return "{" + ", ".join(f"{leaf(key)}: {format_tree(item, leaf)}" for key, item in tree.items()) + "}"
    if isinstance(tree, slice):
        return f"slice({format_items((tree.start, tree.stop, tree.step), leaf)})"
    return leaf(tree)


def format_items(items: Iterable[Any], leaf: Callable[[Any], str]) -> str:
    return ", ".join(format_tree(item, leaf) for item in items)


def format_arguments(node: Node, leaf: Callable[[Any], str]) -> str:
    positional = [format_tree(arg, leaf) for arg in node.args]
    return ", ".join(positional + [f"{key}={format_tree(arg, leaf)}" for key, arg in node.kwargs.items()])


def format_graph(graph: Graph) -> str:
    """The graph under the user's names, with long constants cut short."""
    return _Printer(Names()).print(graph, graph.name)


def canonical_text(graph: Graph) -> str:
    """The text of what a graph computes, the same in every process: no name, source line or example is in it."""
    return _CanonicalPrinter(Names(keeps_names=False)).print(graph, "")


class _Printer:
    def __init__(self, names: Names) -> None:
        self.names = names
        self.targets: dict[Target, str] = {}

    def print(self, graph: Graph, name: str) -> str:
        lines = [f"graph {name}({format_items(graph.inputs, self.declare)}):"]
        pending: list[tuple[Block, str, str]] = [(graph.body, "    ", "")]
        while pending:
            block, indent, heading = pending.pop()
            if heading:
                lines.append(heading)
            lines += [indent + self.node(node) for node in block.nodes]
            lines.append(indent + self.end(block))
            if isinstance(block.end, Switch):
                arms = reversed(block.end.arms.items())
                pending += [(arm, indent + 8 * " ", f"{indent}    case {key!r}:") for key, arm in arms]
            elif isinstance(block.end, Target):
                if isinstance(block.end, Join):
                    heading = f"{self.targets[block.end]}({format_items(block.end.params, self.declare)})"
                    pending.append((block.end.after, indent, indent + heading))
                pending.append((block.end.body, indent + 4 * " ", ""))
        return "\n".join(lines) + "\n"

    def node(self, node: Node) -> str:
        text = f"{node.op}({format_arguments(node, self.leaf)})"
        if node.results:
            text = f"{format_tree(node.result, self.declare)} = {text}"
        return f"{text}  # writes {format_items(node.writes, self.leaf)}" if node.writes else text

    def end(self, block: Block) -> str:
        match block.end:
            case Return(index=index, values=values):
                return f"return #{index} {format_items(values, self.leaf)}".rstrip()
            case Switch(subject=subject):
                return f"switch {self.names(subject)}:"
            case Loop(params=params, initial=initial) as loop:
                self.targets[loop] = f"loop{len(self.targets)}"
                bindings = (f"{self.declare(param)} = {self.names(value)}" for param, value in zip(params, initial))
                return f"{self.targets[loop]}({', '.join(bindings)}):"
            case Join() as join:
                self.targets[join] = f"join{len(self.targets)}"
                return f"until {self.targets[join]}:"
            case Jump(target=target, values=values):
                return f"jump {self.targets.get(target, '?')}({format_items(values, self.leaf)})"
        return "..."

    def declare(self, value: Value | None) -> str:
        if value is None:
            return "_"
        return f"{self.names(value)}: {self.kind(value.type)}"

    def kind(self, kind: TensorType | ScalarType) -> str:
        if isinstance(kind, ScalarType):
            return f"list[{self.kind(kind.item)}]" if isinstance(kind, ListType) else kind.kind.__name__
        device = "" if kind.device == "cpu" else f"@{kind.device}"
        grad = " grad" if kind.requires_grad else ""
        layout = "" if kind.layout == ROW_MAJOR else f" {kind.layout.name}{kind.layout.parameters}"
        return f"{kind.dtype}[{format_items(kind.shape, self.leaf)}]{device}{layout}{grad}"

    def leaf(self, item: Any) -> str:
        if isinstance(item, Value):
            return self.names(item)
        if isinstance(item, Graph):
            return f"<{len(item.body.nodes)} primitives>"
        if isinstance(item, np.ndarray):
            return repr(item.tolist()) if item.size <= 8 else f"<{item.dtype}{list(item.shape)}>"
        return "?" if isinstance(item, Varying) else repr(item)


class _CanonicalPrinter(_Printer):
    def node(self, node: Node) -> str:
        return f"{super().node(node)}  # {node.callee}{' grad' * node.grad_enabled}"

    def declare(self, value: Value | None) -> str:
        return super().declare(value) + (" weight" * value.is_weight + " strided" * value.is_strided if value else "")

    def leaf(self, item: Any) -> str:
        if isinstance(item, np.ndarray):
            return f"<{item.dtype.str}{item.shape} {hashlib.sha256(item.tobytes()).hexdigest()}>"
        return f"<{canonical_text(item)!r}>" if isinstance(item, Graph) else super().leaf(item)
