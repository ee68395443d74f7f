"""The abstract interpreter's upper half: statements and control flow."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import gast

from astjit.analysis.inference import conditions, library_rules
from astjit.analysis.inference.bindings import Changes
from astjit.analysis.inference.definitions import Class, Deferred
from astjit.analysis.inference.expressions import Expressions
from astjit.analysis.inference.lattice import (
    A_TENSOR,
    AN_UNKNOWN,
    NEVER,
    NONE,
    UNKNOWN,
    Arguments,
    Array,
    Atom,
    Member,
    Named,
    Type,
    container,
    each,
    join,
    only,
    shared,
    single,
)
from astjit.analysis.inference.names import scan
from astjit.analysis.inference.whole_program import Facts, Function
from astjit.analysis.structure import parameters

# A chain such as `a = b; b = c; c = d` needs a round for each link. Giving up on it keeps inference linear.
_ROUNDS_BEFORE_GIVING_UP = 6


@dataclass
class _Loop:
    depth: int
    breaks: list[Changes] = field(default_factory=list)
    continues: list[Changes] = field(default_factory=list)


def interpret(facts: Facts, function: Function | None, arguments: dict[str, Type]) -> Facts:
    """Run a function on arguments of these types, or else a module or a class body, and fill in its facts."""
    return _Interpreter(facts, function).run(arguments)


class _Interpreter(Expressions):
    def __init__(self, facts: Facts, function: Function | None) -> None:
        super().__init__(facts, function)
        self._loops: list[_Loop] = []
        self._heads: dict[gast.AST, Changes] = {}  # kept, so that an inner loop does not start over in each outer round
        self._exits: list[Changes] = []

    def run(self, arguments: dict[str, Type]) -> Facts:
        facts, node = self.facts, self.facts.node
        for parameter in parameters(node) if self.function else ():
            given = arguments.get(parameter.id, UNKNOWN)
            self.bind(parameter.id, self.declared(parameter.annotation) if given == UNKNOWN else given, parameter)
        if isinstance(node, gast.Lambda):
            facts.returns = self.evaluate(node.body)
        else:
            self.block(node.body)
            if self.bindings.reachable:
                self._leave(NONE)
        facts.final = self.bindings.joined(self._exits)
        if facts.names.yields or isinstance(node, gast.AsyncFunctionDef):
            facts.returns = container("generator", shared(self.yielded)) if facts.names.yields else UNKNOWN
        elif _is_vague(facts.returns) and (declared := self.declared(getattr(node, "returns", None))) != UNKNOWN:
            facts.returns = declared
        facts.done = True
        return facts

    def declared(self, annotation: gast.AST | None) -> Type:
        if annotation is None:
            return UNKNOWN
        outside = Facts(self.facts.node, self.facts.outer, self.facts.names)
        return conditions.annotated(annotation, (Expressions(outside) if self.function else self).evaluate)

    def block(self, statements: list[gast.AST]) -> None:
        for statement in statements:
            if not self.bindings.reachable:
                return
            self.facts.types[statement] = NEVER  # says that it is reached
            getattr(self, f"_{type(statement).__name__}", self._anything)(statement)

    # Assignments and definitions

    def _Assign(self, node: gast.Assign) -> None:
        type_ = self.evaluate(node.value)
        for target in node.targets:
            self.assign(target, type_ if len(node.targets) == 1 else shared(type_))

    def _AnnAssign(self, node: gast.AnnAssign) -> None:
        if node.value:
            type_ = self.evaluate(node.value)
            self.assign(node.target, self.declared(node.annotation) if type_ == UNKNOWN else type_)

    def _AugAssign(self, node: gast.AugAssign) -> None:
        before, operand = self.evaluate(node.target), self.evaluate(node.value)

        def updated(atom: Atom) -> Type:
            result = library_rules.binary(node.op, only(atom), operand)
            is_in_place = isinstance(atom, Array) and atom.sure and not result & {A_TENSOR, AN_UNKNOWN}
            return only(atom) if is_in_place else result

        self.assign(node.target, each(before, updated))
        self.facts.types[node] = before

    def _Delete(self, node: gast.Delete) -> None:
        for target in node.targets:
            self.assign(target, UNKNOWN)

    def _Import(self, node: gast.Import) -> None:
        for alias in node.names:
            name = alias.name if alias.asname else alias.name.partition(".")[0]
            self.bind(alias.asname or name, self.facts.imported(name, 0), alias)

    def _ImportFrom(self, node: gast.ImportFrom) -> None:
        module = self.facts.imported(node.module or "", node.level or 0)
        for alias in node.names:
            self.bind(alias.asname or alias.name, each(module, partial(_imported, alias.name)), alias)
            if alias.name == "*":
                self.facts.stars.append(module)

    def _FunctionDef(self, node: gast.AST) -> None:
        self._decorate(node, only(self.define(node, node.name)))

    _AsyncFunctionDef = _FunctionDef

    def _ClassDef(self, node: gast.ClassDef) -> None:
        bases = tuple(self.evaluate(base) for base in node.bases)
        body = Facts(node, self.closure(), scan(node, self.facts.program.names), self.qualified(node.name))
        self._decorate(node, only(Class(interpret(body, None, {}), bases)))

    def _decorate(self, node: gast.AST, definition: Type) -> None:
        type_ = self.facts.definitions[node] = definition
        for decorator in reversed(node.decorator_list):
            callee, site = self.evaluate(decorator), (node, decorator)  # the call has no node of its own
            if not isinstance(node, gast.ClassDef):
                type_ = self.apply(site, callee, Arguments((type_,)))
            else:  # class decorators register or complete their class
                self.facts.applications[site] = callee, Arguments((type_,))
        self.bind(node.name, type_, node)

    # Control flow

    def _leave(self, value: Type) -> None:
        self.facts.returns = join(self.facts.returns, value)
        if not self.function or self.function.qualified_name.endswith("__init__"):
            self._exits.append(self.bindings.since(0))
        self.bindings.reachable = False

    def _Return(self, node: gast.Return) -> None:
        self._leave(self.evaluate(node.value) if node.value else NONE)

    def _Raise(self, node: gast.Raise) -> None:
        self.bindings.reachable = False  # its operands are left out: a call that ends here has no graph to split

    def _Assert(self, node: gast.Assert) -> None:
        self.evaluate(node.test)
        self.assume(node.test, True)

    def _If(self, node: gast.If) -> None:
        def arm(statements: list[gast.AST], passed: bool) -> None:
            self.assume(node.test, passed)
            self.block(statements)

        self.evaluate(node.test)
        self._either(partial(arm, node.body, True), partial(arm, node.orelse, False))

    def _either(self, *alternatives: Callable[[], object]) -> None:
        self.bindings.merge([self.bindings.branch(alternative) for alternative in alternatives])

    def _Match(self, node: gast.Match) -> None:
        def case(clause: gast.match_case) -> None:
            for part in gast.walk(clause.pattern):
                if name := getattr(part, "name", None) or getattr(part, "rest", None):
                    self.bind(name, UNKNOWN, part)
            if clause.guard:
                self.evaluate(clause.guard)

        self.evaluate(node.subject)
        if isinstance(node.subject, gast.Name) and self.bindings.get(node.subject.id):
            self.bindings.set(node.subject.id, UNKNOWN)  # class patterns narrow it in ways that are not followed
        ends = []
        for clause in node.cases:
            self._either(partial(case, clause), lambda: None)  # a case that fails may still have bound its names
            ends.append(self.bindings.branch(partial(self.block, clause.body)))
        last = node.cases[-1]
        exhaustive = isinstance(last.pattern, gast.MatchAs) and not last.pattern.pattern and not last.guard
        self.bindings.merge(ends if exhaustive else [*ends, {}])

    def _While(self, node: gast.While) -> None:
        def test(passed: bool) -> None:
            self.evaluate(node.test)
            self.assume(node.test, passed)

        self._loop(node, partial(test, True), partial(test, False))

    def _For(self, node: gast.AST) -> None:
        iterable = self.evaluate(node.iter)

        def step() -> None:
            grown = self.evaluate(node.iter) if len(self.facts.names.sites.get(name, ())) else iterable
            self.assign(node.target, library_rules.element(join(iterable, grown) - NONE))

        name = getattr(node.iter, "id", "")  # the body may append to the list that it walks
        self._loop(node, step, lambda: None)

    _AsyncFor = _For

    def _loop(self, node: gast.AST, enter: Callable[[], None], leave: Callable[[], None]) -> None:
        """Run a loop's body until the types at its head stop growing."""

        def iteration() -> None:
            enter()
            self.block(node.body)

        def exhausted() -> None:
            leave()
            self.block(node.orelse)

        bindings, head = self.bindings, self._heads.setdefault(node, {})
        self.repeats += 1
        rounds, grown = 0, True
        while grown:
            rounds += 1
            for name, type_ in head.items():
                bindings.set(name, _widened(bindings.get(name) or NEVER, type_))
            loop = _Loop(bindings.depth)
            self._loops.append(loop)
            end = bindings.branch(iteration)
            self._loops.pop()
            grown = False
            for name, type_ in bindings.joined([*loop.continues, *([] if end is None else [end])]).items():
                before = bindings.get(name) or NEVER
                head[name] = UNKNOWN if rounds >= _ROUNDS_BEFORE_GIVING_UP else _widened(before, type_)
                grown |= head[name] != before
        self.repeats -= 1
        bindings.merge([bindings.branch(exhausted), *loop.breaks])

    def _Break(self, node: gast.AST) -> None:
        if self._loops:
            loop = self._loops[-1]
            (loop.breaks if isinstance(node, gast.Break) else loop.continues).append(self.bindings.since(loop.depth))
        self.bindings.reachable = False

    _Continue = _Break

    def _interrupted(self, seen: Changes) -> None:
        """Go on from anywhere in a block that took these types."""
        self.bindings.merge([seen, {}])

    def _Try(self, node: gast.AST) -> None:
        def handle(handler: gast.ExceptHandler) -> None:
            self._interrupted(in_body)
            if handler.name:
                self.assign(handler.name, UNKNOWN)
            self.block(handler.body)

        def body() -> None:
            with self.bindings.watch() as seen:
                self.block(node.body)
            in_body.update(seen)
            self.block(node.orelse)

        in_body: Changes = {}
        with self.bindings.watch() as anywhere:
            ends = [self.bindings.branch(body)]
            ends += [self.bindings.branch(partial(handle, handler)) for handler in node.handlers]
        if not node.finalbody:
            self.bindings.merge(ends)
            return
        self._interrupted(anywhere)
        self.block(node.finalbody)
        for loop in self._loops[-1:] if self.bindings.reachable else ():
            for jumps in (loop.breaks, loop.continues):
                jumps += [self.bindings.since(loop.depth)] if jumps else []
        self.bindings.reachable &= any(end is not None for end in ends)

    _TryStar = _Try

    def _With(self, node: gast.AST) -> None:
        may_swallow = False
        for item in node.items:
            manager = self.evaluate(item.context_expr)
            maker = single(self.facts.types.get(getattr(item.context_expr, "func", None)))
            is_open = maker == Named("builtins.open")
            may_swallow |= not (is_open or str(maker).startswith(("paddle.", "numpy.")))
            if item.optional_vars:
                self.assign(item.optional_vars, manager if is_open else UNKNOWN)
        if not may_swallow:
            self.block(node.body)
            return
        with self.bindings.watch() as seen:
            end = self.bindings.branch(partial(self.block, node.body))
        # Names that the block gave several types become unknown: a union would claim that each of them gets here.
        self.bindings.merge([end, seen, {}])
        for name in seen:
            if self.bindings.get(name) != (end or {}).get(name):
                self.bindings.set(name, UNKNOWN)

    _AsyncWith = _With


def _imported(name: str, module: Atom) -> Type:
    if isinstance(module, Named):
        return library_rules.attribute(module, name)
    return only(Deferred(module, name))


def _is_vague(type_: Type) -> bool:
    return any(atom == AN_UNKNOWN or isinstance(atom, Member | Named) for atom in type_)


def _widened(before: Type, after: Type) -> Type:
    return UNKNOWN if UNKNOWN in (before, after) else join(before, after)
