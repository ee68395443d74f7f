"""What every pass shares: the facts about the function, and a walk that knows where it is."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, ClassVar

import gast

from astjit.analysis.cfg import ControlFlow
from astjit.analysis.live_names import Liveness
from astjit.analysis.scopes import Scope
from astjit.transformers.syntax import is_generated

# For each kind of node, the fields that hold code which runs on the spot.
_EVALUATED_FIELDS = {
    kind: tuple(label for label in kind._fields if label not in ("ctx", "op", "ops"))
    for kind in vars(gast).values()
    if hasattr(kind, "_fields")
} | {
    gast.FunctionDef: ("args", "decorator_list"),
    gast.AsyncFunctionDef: ("args", "decorator_list"),
    gast.Lambda: ("args",),
    gast.arguments: ("defaults", "kw_defaults"),
    gast.AnnAssign: ("target", "value"),
    gast.match_case: ("guard", "body"),
    **dict.fromkeys((gast.ClassDef, gast.TypeAlias, gast.Name, gast.Constant), ()),
}


@dataclass(frozen=True)
class RegionPlan:
    """What the run time needs to know of a region. Names are as frames store them."""

    lines: range
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    cells: tuple[str, ...]  # the frame's cells that it mentions; if there are any, a closure follows the inputs
    rebinds: tuple[str, ...]  # those cells that it may bind
    bound_at: tuple[tuple[int, ...], ...]  # for each output, the lines that bind it


@dataclass
class Facts:
    """What the passes know of the function. It is found once, so they keep the nodes that it is keyed by."""

    constructs: set[type]  # the kinds of node that it holds
    scope: Scope
    flow: ControlFlow
    liveness: Liveness
    class_name: str
    eager_lines: Collection[int]
    numpy_calls: Collection[gast.Call]
    inline: bool  # the whole body is recorded into its caller's region
    integers: Collection[str] = ()  # the locals that only ever hold a plain `int`
    regions: list[RegionPlan] = field(default_factory=list)
    recordings: set[gast.With] = field(default_factory=set)  # the blocks that hold the regions' statements


class Transformer(gast.NodeTransformer):
    """A pass over one function. Nested functions are left alone: they are rewritten when they are called."""

    name: ClassVar[str]
    needs: ClassVar[tuple[type["Transformer"], ...]] = ()  # the passes whose hooks it looks for
    reaches_eager_statements: ClassVar[bool] = False
    handlers: ClassVar[dict[type, Callable[..., Any]]]

    def __init_subclass__(cls) -> None:
        visitors = ((label, method) for label, method in vars(cls).items() if label.startswith("visit_"))
        cls.handlers = {getattr(gast, label.removeprefix("visit_")): method for label, method in visitors}

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.recorded = facts.inline

    def run(self, function: gast.FunctionDef) -> None:
        if not self.facts.constructs.isdisjoint(self.handlers):
            self.rewrite_fields(function, "body")

    def visit(self, node: gast.AST) -> Any:
        if node in self.facts.recordings:
            self.recorded = True
            self.rewrite_fields(node, "body")
            self.recorded = False
            return node
        handler = self.handlers.get(type(node))
        if handler and (self.recorded or self.reaches_eager_statements) and not is_generated(node):
            return handler(self, node)
        return self.generic_visit(node)

    def generic_visit(self, node: gast.AST) -> gast.AST:
        if (fields := _EVALUATED_FIELDS[type(node)]) and not is_asynchronous(node):
            self.rewrite_fields(node, *fields)
        return node

    def rewrite_fields(self, node: gast.AST, *fields: str) -> None:
        for label in fields:
            value = getattr(node, label, None)
            if isinstance(value, gast.AST):
                setattr(node, label, self.visit(value))
            elif isinstance(value, list):
                results = [self.visit(item) if isinstance(item, gast.AST) else item for item in value]
                value[:] = [item for result in results for item in (result if type(result) is list else [result])]


def is_asynchronous(node: gast.AST) -> bool:
    """Whether it is an asynchronous generator expression, the only async code that a plain function can hold."""
    return isinstance(node, gast.GeneratorExp) and any(
        isinstance(part, gast.Await) or getattr(part, "is_async", False) for part in gast.walk(node)
    )
