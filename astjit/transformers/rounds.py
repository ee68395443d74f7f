"""What the passes for loops and for joins share: where a round ends, and which names hold state at a point."""

from collections.abc import Callable, Iterator

import gast

from astjit.analysis.cfg import Point
from astjit.analysis.scopes import mangle, names_in
from astjit.analysis.structure import walk_scope
from astjit.transformers.base import Facts
from astjit.transformers.syntax import hook, name, place


def state_at(facts: Facts, point: Point, nodes: list[gast.AST], copier: str, number: int) -> list[gast.AST] | None:
    """An expression for each name that the nodes bind and that is live at the point. None if one is not local.

    The name is bound again to what the hook `copier` makes of it, unless it may be unbound.
    """
    at, liveness = nodes[0], facts.liveness
    written = {local for local in names_in(nodes).written if not local.startswith("$")}
    if not written <= facts.scope.local:
        return None
    return [
        hook("local", mangle(local, facts.class_name), at=at)
        if liveness.may_be_unbound(local, point)
        else place(gast.NamedExpr(name(local, at, gast.Store), hook(copier, number, name(local, at), at=at)), at)
        for local in sorted(written)
        if liveness.is_live(local, point)
    ]


def suspends(nodes: list[gast.AST]) -> bool:
    return any(isinstance(part, gast.Yield | gast.YieldFrom) for part in walk_scope(nodes))


def open_blocks(block: list[gast.AST], *through: type) -> Iterator[list[gast.AST]]:
    """A block, and those within it that are left with no more ado: no `finally`, manager or iterator is in the way."""
    yield block
    for node in block:
        if type(node) in (gast.If, gast.Match, *through):
            inner = [case.body for case in node.cases] if isinstance(node, gast.Match) else [node.body, node.orelse]
            yield from (each for part in inner for each in open_blocks(part, *through))


def end_rounds_with(loop: gast.AST, make: Callable[[], gast.AST]) -> None:
    """Put a statement at the end of a loop's body, and before each `continue` that goes straight to the next round."""
    for block in list(open_blocks(loop.body)):
        block[:] = [new for node in block for new in ([make(), node] if isinstance(node, gast.Continue) else [node])]
    if not isinstance(loop.body[-1], gast.Continue | gast.Break | gast.Return | gast.Raise):
        loop.body.append(make())
