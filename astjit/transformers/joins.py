"""The pass that marks where the arms of a branch meet again."""

from collections.abc import Callable
from itertools import count
from typing import Any

import gast

from astjit.analysis.cfg import Point
from astjit.analysis.scopes import names_in
from astjit.analysis.structure import walk_scope
from astjit.transformers.base import Transformer
from astjit.transformers.branches import BooleanOperators, Branches
from astjit.transformers.rounds import end_rounds_with, open_blocks, state_at, suspends
from astjit.transformers.syntax import hook, is_hook, name, place, statement

_LEAVING = (gast.Return, gast.Raise, gast.Break, gast.Continue)


class Joins(Transformer):
    """Marks the start and the end of whatever may take one of several arms, so that what follows is recorded once.

    The end is given the names that the arms may bind and that are still needed, and the lists that they append to.

    >>> show(Joins, "if x > 0:\\n    x = x * 2\\nreturn x")
    rt.fork(0)
    if rt.truth(x > 0):
        x = x * 2
    if rt.parted(0):
        rt.join(0, [(x := rt.left(0, x))])
    return x
    """

    name = "joins"
    needs = Branches, BooleanOperators

    def run(self, function: gast.FunctionDef) -> None:
        self.numbers = count()
        super().run(function)
        if self.facts.inline and not self.facts.constructs & {gast.Yield, gast.YieldFrom}:
            self.join_returns(function)

    def join_returns(self, function: gast.FunctionDef) -> None:
        """Let the arms that return meet in the caller."""
        blocks = open_blocks(function.body, gast.While)
        returns = [node for block in blocks for node in block if isinstance(node, gast.Return) and node.value]
        if len(returns) > 1 or any(_chooses(node.value) for node in returns):
            if not names_in(function.body).written <= self.facts.scope.local | {"$outcome"}:
                return
            number = next(self.numbers)
            function.body.insert(0, statement(hook("fork", number, at=function.body[0])))
            for node in returns:
                node.value = _joined(number, node.value, True)

    def visit_If(self, node: gast.AST) -> Any:
        arms = node.body, node.orelse
        going_on = sum(not (arm and isinstance(arm[-1], _LEAVING)) for arm in arms)
        return self.marked(node, _decides(node.test) and going_on + _chooses(node.test) > 1)

    def visit_Match(self, node: gast.Match) -> Any:
        return self.marked(node, True)

    def visit_Assign(self, node: gast.AST) -> Any:
        return self.marked(node, node.value is not None and _chooses(node.value))

    visit_AugAssign = visit_AnnAssign = visit_Expr = visit_Assign

    def visit_While(self, node: gast.AST) -> Any:
        continues = any(isinstance(each, gast.Continue) for block in open_blocks(node.body) for each in block)
        parts = [getattr(node, "target", None) or node.test, *node.body]
        round_ = self.ends(parts, self.facts.flow.heads[node], gast.Return, gast.Break) if continues else None
        marked = self.marked(node, isinstance(node, gast.While) or any(map(_may_break, node.body)))
        if round_:
            end_rounds_with(node, round_[1])
            node.body.insert(0, round_[0])
        return marked

    visit_For = visit_While

    def visit_ListComp(self, node: gast.AST) -> gast.AST:
        self.generic_visit(node)
        if _chooses(node.elt) and not names_in([node.elt]).written:
            node.elt = _joined(hook("fork", next(self.numbers), at=node.elt), node.elt)
        return node

    visit_GeneratorExp = visit_SetComp = visit_ListComp

    def marked(self, node: gast.AST, is_wanted: bool) -> Any:
        span = self.facts.flow.spans.get(node)  # an earlier pass's statement has none
        jumps = [gast.Return] + [gast.Break, gast.Continue] * (not isinstance(node, gast.For | gast.While))
        ends = self.ends([node], span.after, *jumps) if is_wanted and span else None
        self.generic_visit(node)
        return [ends[0], node, ends[1]()] if ends else node

    def ends(self, nodes: list[gast.AST], after: Point, *jumps: type) -> tuple[gast.AST, Callable[[], gast.AST]] | None:
        """The statement that starts a construct, and what makes one that ends it. None if its arms cannot meet.

        `jumps` are the kinds of statement by which an arm gets past its end.
        """
        facts, at = self.facts, nodes[0]
        if suspends(nodes) or state_at(facts, after, nodes, "left", 0) is None:
            return None
        number, nodes = next(self.numbers), list(nodes)
        grown = _holders(nodes) & facts.scope.local
        grown = {local for local in grown if not facts.liveness.may_be_unbound(local, after)}

        def end() -> gast.AST:
            state = place(gast.List(state_at(facts, after, nodes, "left", number), gast.Load()), at)
            call = hook("join", number, state, *(name(local, at) for local in sorted(grown)), at=at)
            return place(gast.If(hook("parted", number, at=at), [statement(call)], []), at)

        is_open = any(isinstance(part, jumps) for part in walk_scope(nodes))
        return statement(hook("fork", number, *[True] * is_open, at=at)), end


def _joined(number: Any, value: gast.AST, *returns: bool) -> gast.AST:
    return hook("joined", number, place(gast.List([value], gast.Load()), value), *returns, at=value)


def _decides(test: gast.AST) -> bool:
    """Whether an expression asks for the truth of what may be a tensor."""
    return any(is_hook(part, "truth", "tested") for part in walk_scope([test]))


def _chooses(value: gast.AST) -> bool:
    """Whether an expression has arms of its own."""
    return any(isinstance(part, gast.IfExp | gast.BoolOp) and _decides(part) for part in walk_scope([value]))


def _may_break(node: gast.AST) -> bool:
    return any(isinstance(part, gast.Break) for part in walk_scope([node]))


def _holders(nodes: list[gast.AST]) -> set[str]:
    """The names that lead to a list which is appended to or extended, and that are bound by nothing but its `+=`."""
    parts = list(walk_scope(nodes))
    extended = [part.target for part in parts if _extends(part)]
    receivers = [part.value for part in parts if getattr(part, "attr", None) in ("append", "extend")]
    found = set()
    for path in (*receivers, *extended):
        while isinstance(path, gast.Attribute | gast.Subscript):
            path = path.value
        found |= {path.id} if isinstance(path, gast.Name) else set()
    return found - _bound_by_more_than(extended, nodes)


def _extends(node: gast.AST) -> bool:
    is_sum = isinstance(node, gast.AugAssign) and isinstance(node.op, gast.Add)
    return is_sum and isinstance(node.value, gast.List | gast.ListComp)


def _bound_by_more_than(targets: list[gast.AST], nodes: list[gast.AST]) -> set[str]:
    """The names that the nodes bind, less those that are assigned only at these targets."""
    stores = (part for part in walk_scope(nodes) if isinstance(part, gast.Name) and not isinstance(part.ctx, gast.Load))
    others = {store.id for store in stores if store not in targets}
    return names_in(nodes).written - ({target.id for target in targets if isinstance(target, gast.Name)} - others)
