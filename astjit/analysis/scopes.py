"""Which names a piece of a function reads and binds, and where each of them lives."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import gast

from astjit.analysis.structure import evaluated_parts, parameters


@dataclass
class Names:
    """What some code does to the names of the scope that it stands in."""

    read: set[str] = field(default_factory=set)
    bound: set[str] = field(default_factory=set)  # on every run that completes
    maybe_bound: set[str] = field(default_factory=set)  # by `:=` or a pattern
    deleted: set[str] = field(default_factory=set)
    captured: set[str] = field(default_factory=set)  # used by a closure or generator, which may run at any later time
    declared_global: set[str] = field(default_factory=set)
    declared_nonlocal: set[str] = field(default_factory=set)

    @property
    def written(self) -> set[str]:
        return self.bound | self.maybe_bound | self.deleted


@dataclass(frozen=True)
class Scope:
    """The names of one function, by where they live."""

    parameters: frozenset[str]
    local: frozenset[str]  # parameters included
    captured: frozenset[str]  # the locals that closures share
    free: frozenset[str]
    deleted: frozenset[str]

    def is_global(self, name: str) -> bool:
        return name not in self.local and name not in self.free


def names_in(nodes: Iterable[gast.AST]) -> Names:
    """What the nodes read, bind and capture.

    >>> found = names_in(gast.parse("y = [i * k for i in xs]; f = lambda a: a + z").body)
    >>> sorted(found.read), sorted(found.bound), sorted(found.captured)
    (['k', 'xs', 'z'], ['f', 'y'], ['z'])
    """
    collector = _Collector()
    collector.visit_all(nodes)
    return collector.names


def scope_of(function: gast.FunctionDef, free: Iterable[str] = ()) -> Scope:
    """Sort a function's names. `free` lists those of enclosing functions, which look like globals in the tree."""
    names = names_in(function.body)
    given = _parameter_names(function)
    local = (given | names.written) - names.declared_global - names.declared_nonlocal
    outer = (frozenset(free) | names.declared_nonlocal) - local - names.declared_global
    return Scope(given, local, local & names.captured, outer, frozenset(names.deleted))


def mangle(name: str, class_name: str) -> str:
    """The key under which a name in a class's method is stored."""
    stem = class_name.lstrip("_")
    return f"_{stem}{name}" if stem and name.startswith("__") and not name.endswith("__") else name


def _parameter_names(function: gast.AST) -> frozenset[str]:
    return frozenset(parameter.id for parameter in parameters(function))


class _Collector(gast.NodeVisitor):
    def __init__(self) -> None:
        self.names = Names()

    def visit_all(self, nodes: Iterable[gast.AST]) -> None:
        for node in nodes:
            self.visit(node)

    def visit_Name(self, node: gast.Name) -> None:
        if isinstance(node.ctx, gast.Store):
            self.names.bound.add(node.id)
        else:
            self.names.read.add(node.id)
        if isinstance(node.ctx, gast.Del):
            self.names.deleted.add(node.id)

    def visit_AugAssign(self, node: gast.AugAssign) -> None:
        self.generic_visit(node)
        if isinstance(node.target, gast.Name):
            self.names.read.add(node.target.id)

    def visit_AnnAssign(self, node: gast.AnnAssign) -> None:
        if node.value is None and isinstance(node.target, gast.Name):
            self.names.maybe_bound.add(node.target.id)  # it makes the name local, and binds nothing
        else:
            self.visit_all(filter(None, [node.value, node.target]))

    def visit_NamedExpr(self, node: gast.NamedExpr) -> None:
        self.visit(node.value)
        self.names.maybe_bound.add(node.target.id)

    def visit_alias(self, node: gast.alias) -> None:
        self.names.bound.add(node.asname or node.name.partition(".")[0])

    def visit_Global(self, node: gast.Global) -> None:
        self.names.declared_global.update(node.names)

    def visit_Nonlocal(self, node: gast.Nonlocal) -> None:
        self.names.declared_nonlocal.update(node.names)

    def visit_ExceptHandler(self, node: gast.ExceptHandler) -> None:
        self.generic_visit(node)
        if node.name is not None:
            self.names.deleted.add(node.name.id)

    def visit_MatchAs(self, node: gast.AST) -> None:
        self.generic_visit(node)
        if name := getattr(node, "name", None) or getattr(node, "rest", None):
            self.names.maybe_bound.add(name)

    visit_MatchStar = visit_MatchMapping = visit_MatchAs

    def visit_FunctionDef(self, node: gast.AST) -> None:
        self.visit_all(evaluated_parts(node))
        inner = names_in([node.body] if isinstance(node, gast.Lambda) else node.body)
        if isinstance(node, gast.ClassDef):  # its methods skip its own names
            self._capture(inner.read | inner.declared_nonlocal)
        else:
            own = (inner.written | _parameter_names(node) | inner.declared_global) - inner.declared_nonlocal
            self._capture((inner.read | inner.declared_nonlocal) - own)
        self._capture(names_in(getattr(node, "type_params", ())).read)
        if not isinstance(node, gast.Lambda):
            self.names.bound.add(node.name)

    visit_AsyncFunctionDef = visit_Lambda = visit_ClassDef = visit_FunctionDef

    def visit_TypeAlias(self, node: gast.AST) -> None:
        self.visit(node.name)
        self._capture(names_in([node.value, *node.type_params]).read)

    def visit_ListComp(self, node: gast.AST) -> None:
        first, *others = node.generators
        self.visit(first.iter)
        results = [node.key, node.value] if isinstance(node, gast.DictComp) else [node.elt]
        inner = names_in([first.target, *first.ifs, *others, *results])
        self.names.read |= inner.read - inner.bound
        self.names.maybe_bound |= inner.maybe_bound
        lazy = inner.read | inner.maybe_bound if isinstance(node, gast.GeneratorExp) else inner.captured
        self._capture(lazy - inner.bound)

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def _capture(self, names: set[str]) -> None:
        self.names.read |= names
        self.names.captured |= names
