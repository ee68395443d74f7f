"""The abstract interpreter's lower half: expressions, and binding their values to targets."""

from dataclasses import replace
from functools import partial

import gast

from astjit.analysis.inference import conditions, library_rules
from astjit.analysis.inference.bindings import Bindings
from astjit.analysis.inference.construction import constructed
from astjit.analysis.inference.definitions import Class, Converter, Instance, Super, called_function, resolved
from astjit.analysis.inference.lattice import (
    BOOL,
    NEVER,
    NONE,
    SLICE,
    STR,
    UNKNOWN,
    Arguments,
    Atom,
    Container,
    Named,
    Type,
    constant,
    container,
    each,
    held,
    join,
    literal,
    only,
    record,
    shared,
    single,
)
from astjit.analysis.inference.names import registered_name
from astjit.analysis.inference.whole_program import Facts, Function, Scope
from astjit.analysis.structure import defaults_of, parameters

_FIXED_TYPES = {gast.JoinedStr: STR, gast.Slice: SLICE}  # whatever their parts are
_CONVERTERS = {"astjit.compile": False, "paddle.jit.to_static": True, "paddle.jit.api.to_static": True}
_BINDINGS = ("builtins.classmethod", "builtins.property", "builtins.staticmethod")
_TRANSPARENT = ("paddle.no_grad", "paddle.enable_grad", "paddle.jit.not_to_static", "functools.wraps")
_IDENTITY = Named("identity")


def converter(callee: Atom | None, arguments: Arguments) -> Converter | None:
    """The conversion that this call sets up or applies."""
    if isinstance(callee, Named) and callee.path in _CONVERTERS:
        return Converter(_CONVERTERS[callee.path], constant(arguments.get(None, "full_graph")) is True)
    return callee if isinstance(callee, Converter) else None


def converted(arguments: Arguments) -> Type | None:
    """The target among the arguments of a conversion."""
    keywords = arguments.keywords
    return arguments.positional[0] if arguments.positional else keywords.get("function", keywords.get("target"))


class Expressions:
    """Evaluates expressions to types, and notes each in the facts. The method for a node is named after its class."""

    def __init__(self, facts: Facts, function: Function | None = None) -> None:
        self.facts = facts
        self.function = function
        self.bindings = Bindings()
        self.repeats = 0  # how many loops are being run, whose types may still grow
        self.yielded = NEVER

    def evaluate(self, node: gast.AST) -> Type:
        type_ = self.facts.types[node] = getattr(self, f"_{type(node).__name__}", self._anything)(node)
        if type_ == UNKNOWN and self.facts.program.presumes:
            type_ = self.facts.types[node] = self.facts.program.presumed(node, self.facts)
        return type_

    def _anything(self, node: gast.AST) -> Type:
        for child in gast.iter_child_nodes(node):
            if isinstance(child, gast.expr | gast.Slice):
                self.evaluate(child)
        return _FIXED_TYPES.get(type(node), UNKNOWN)

    # Names and targets

    def bind(self, name: str, type_: Type, site: gast.AST) -> None:
        if name in self.facts.names.escaping:
            type_ = shared(type_)
        else:
            type_ = each(type_, lambda atom: held(atom) if isinstance(atom, Container) else only(atom))
        self.bindings.set(name, type_)
        self._note(site, type_)

    def _note(self, site: gast.AST, type_: Type) -> None:
        self.facts.types[site] = type_
        if not self.repeats:
            self.facts.settled.add(site)

    def assign(self, target: gast.AST, type_: Type) -> None:
        if isinstance(target, gast.Name):
            self.bind(target.id, type_, target)
        elif isinstance(target, gast.Starred):
            self.assign(target.value, container("list", type_))
        elif isinstance(target, gast.Tuple | gast.List):
            starred = any(isinstance(part, gast.Starred) for part in target.elts)
            for position, part in enumerate(target.elts):
                self.assign(part, each(type_, partial(_unpacked, None if starred else position, len(target.elts))))
        else:
            self._anything(target)
            self._note(target, type_)
            if isinstance(target, gast.Attribute) and getattr(target.value, "id", None) == "self":
                self.bindings.set(f"self.{target.attr}", type_)

    def _Name(self, node: gast.Name) -> Type:
        names = self.facts.names
        type_ = UNKNOWN if node.id in names.volatile else self.bindings.get(node.id)
        if type_ is None:
            unbound = node.id in names.sites and self.function is not None
            type_ = NEVER if unbound else self.facts.outer.lookup(node.id)
        return resolved(type_)

    def _NamedExpr(self, node: gast.NamedExpr) -> Type:
        type_ = shared(self.evaluate(node.value))
        self.assign(node.target, type_)
        return type_

    def _Attribute(self, node: gast.Attribute) -> Type:
        owner = self.evaluate(node.value) - NONE
        if node.attr in self.facts.names.attribute_sites and not isinstance(single(owner), Instance):
            return UNKNOWN
        return each(owner, lambda atom: library_rules.attribute(atom, node.attr))

    def _Subscript(self, node: gast.Subscript) -> Type:
        return library_rules.subscript(self.evaluate(node.value) - NONE, self.evaluate(node.slice))

    # Literals

    def _Constant(self, node: gast.Constant) -> Type:
        return literal(node.value)

    def _Starred(self, node: gast.Starred) -> Type:
        return library_rules.element(self.evaluate(node.value))

    def _display(self, node: gast.AST) -> Type:
        kind, items = type(node).__name__.lower(), [self.evaluate(item) for item in node.elts]
        if kind == "set" or any(isinstance(item, gast.Starred) for item in node.elts):
            return container(kind, join(*items))
        return record(kind, items)

    _Tuple = _List = _Set = _display

    def _Dict(self, node: gast.Dict) -> Type:
        keys = tuple(key and constant(self.evaluate(key)) for key in node.keys)
        values = [self.evaluate(value) for value in node.values]
        if None in node.keys:
            return container("dict")
        distinct = None not in keys and len(set(keys)) == len(keys)
        return record("dict", values, keys) if distinct else container("dict", join(*values))

    def _comprehension(self, node: gast.AST) -> Type:
        element = NEVER

        def run() -> None:
            nonlocal element
            for clause in node.generators:
                self.assign(clause.target, library_rules.element(self.evaluate(clause.iter)))
                for test in clause.ifs:
                    self.evaluate(test)
                    self.assume(test, True)
            if self.bindings.reachable:
                parts = (node.key, node.value) if isinstance(node, gast.DictComp) else (node.elt,)
                element = [self.evaluate(part) for part in parts][-1]

        self.bindings.branch(run)
        return container(type(node).__name__.removesuffix("Comp").removesuffix("Exp").lower(), element)

    _ListComp = _SetComp = _DictComp = _comprehension

    def _GeneratorExp(self, node: gast.GeneratorExp) -> Type:
        """Its body runs later, so its element is known only if no name that it reads is bound twice."""
        names = {part.id for part in gast.walk(node) if isinstance(part, gast.Name)}
        if self.repeats or any(len(self.facts.names.sites.get(name, ())) > 1 for name in names):
            self.evaluate(node.generators[0].iter)
            return container("generator")
        return self._comprehension(node)

    def _Lambda(self, node: gast.Lambda) -> Type:
        return only(self.define(node, "<lambda>"))

    def define(self, node: gast.AST, name: str) -> Function:
        defaults = tuple((name, shared(self.evaluate(value))) for name, value in defaults_of(node).items())
        return Function(node, self.closure(), self.qualified(name), defaults)

    def closure(self) -> Scope:
        return self.facts.outer if isinstance(self.facts.node, gast.ClassDef) else self.facts

    def qualified(self, name: str) -> str:
        return f"{self.facts.qualified_name}.{name}".lstrip(".")

    def _Yield(self, node: gast.AST) -> Type:
        value = self.evaluate(node.value) if node.value else NONE
        self.yielded = join(self.yielded, library_rules.element(value) if isinstance(node, gast.YieldFrom) else value)
        return UNKNOWN

    _YieldFrom = _Yield

    # Operators and conditions

    def _BinOp(self, node: gast.BinOp) -> Type:
        return library_rules.binary(node.op, self.evaluate(node.left), self.evaluate(node.right))

    def _UnaryOp(self, node: gast.UnaryOp) -> Type:
        operand = self.evaluate(node.operand)
        if isinstance(node.op, gast.Not):
            truth = conditions.truth(operand)
            return BOOL if truth is None else literal(not truth)
        if isinstance(node.op, gast.USub) and type(constant(operand)) is int:
            return literal(-constant(operand))
        return library_rules.unary(operand)

    def _Compare(self, node: gast.Compare) -> Type:
        operands = [self.evaluate(operand) for operand in (node.left, *node.comparators)]
        return join(*map(_compared, node.ops, operands, operands[1:]))

    def _BoolOp(self, node: gast.BoolOp) -> Type:
        goes_on, results, exits = isinstance(node.op, gast.And), [], []
        depth = self.bindings.depth

        def run() -> None:
            for value in node.values:
                type_ = self.evaluate(value)
                if value is node.values[-1] or conditions.truth(type_) is not goes_on:
                    results.append(type_ if goes_on or value is node.values[-1] else type_ - NONE)
                    exits.append(self.bindings.since(depth))
                self.assume(value, goes_on)
                if not self.bindings.reachable:
                    break

        self.bindings.branch(run)
        self.bindings.merge(exits or [{}])
        return join(*results)

    def _IfExp(self, node: gast.IfExp) -> Type:
        self.evaluate(node.test)
        results = []

        def arm(value: gast.AST, passed: bool) -> None:
            if self.assume(node.test, passed):
                results.append(self.evaluate(value))

        arms = [self.bindings.branch(partial(arm, *choice)) for choice in ((node.body, True), (node.orelse, False))]
        self.bindings.merge(arms if results else [{}])
        return join(*results)

    def assume(self, test: gast.AST, passed: bool) -> bool:
        """Go on with an evaluated test having passed or failed. Gives whether that can happen."""
        types = self.facts.types
        if conditions.truth(types.get(test, UNKNOWN)) is (not passed):
            self.bindings.reachable = False
        elif isinstance(test, gast.UnaryOp) and isinstance(test.op, gast.Not):
            self.assume(test.operand, not passed)
        elif isinstance(test, gast.BoolOp) and isinstance(test.op, gast.And) is passed:
            for value in test.values:
                self.assume(value, passed)
        elif isinstance(test, gast.Compare) and len(test.ops) == 1 and types.get(test.comparators[0]) == NONE:
            if isinstance(test.ops[0], gast.Is | gast.IsNot):
                self._narrow(test.left, conditions.NONE_TYPE, isinstance(test.ops[0], gast.Is) is passed)
        elif test in self.facts.applications and (classes := _tested_classes(*self.facts.applications[test])):
            self._narrow(test.args[0], classes, passed)
        return self.bindings.reachable

    def _narrow(self, subject: gast.AST, classes: Type, passed: bool) -> None:
        type_ = self.bindings.get(subject.id) if isinstance(subject, gast.Name) else None
        if type_ and type_ == self.facts.types.get(subject):
            self.bindings.set(subject.id, conditions.narrowed(type_, classes, passed))

    # Calls

    def _Call(self, node: gast.Call) -> Type:
        callee, arguments = self.evaluate(node.func) - NONE, self._arguments(node)
        if isinstance(node.func, gast.Attribute) and node.func.attr == "append":
            self._append(node.func.value, arguments)
        if name := registered_name(node):
            self.bindings.set(f"self.{name}", arguments.get(1) or UNKNOWN)
            self.facts.settled.update(() if self.repeats else (node.args[1],))
        return self.apply(node, callee, arguments)

    def _arguments(self, node: gast.Call) -> Arguments:
        positional, keywords, open_ = [], {}, False
        for argument in node.args:
            type_ = self.evaluate(argument)
            open_ |= isinstance(argument, gast.Starred)
            if isinstance(argument, gast.GeneratorExp) and _consumes(self.facts.types[node.func]):
                type_ = self.facts.types[argument] = self._comprehension(argument)
            if not open_:
                positional.append(type_)
        for keyword in node.keywords:
            keywords[keyword.arg] = self.evaluate(keyword.value)
        return Arguments(tuple(positional), keywords, keywords.pop(None, None) is not None or open_)

    def _append(self, owner: gast.AST, arguments: Arguments) -> None:
        def grow(atom: Atom) -> Type:
            if isinstance(atom, Container) and atom.kind == "list":
                return container("list", join(atom.element, shared(arguments.get(0) or UNKNOWN)))
            return only(atom)

        if isinstance(owner, gast.Name) and (type_ := self.bindings.get(owner.id)):
            self.bindings.set(owner.id, each(type_, grow))

    def apply(self, site: gast.AST, callee: Type, arguments: Arguments) -> Type:
        self.facts.applications[site] = callee, arguments
        if classes := _tested_classes(callee, arguments):
            return conditions.outcome(arguments.positional[0], classes)
        return each(callee, lambda atom: self._result(atom, arguments))

    def _result(self, callee: Atom, arguments: Arguments) -> Type:
        if function := called_function(callee):
            return self.facts.program.result(function, arguments)
        if isinstance(callee, Class):
            return UNKNOWN if callee.member("__new__", None) else only(constructed(callee, arguments))
        if conversion := converter(callee, arguments):
            return converted(arguments) or only(conversion)
        path = callee.path if isinstance(callee, Named) else ""
        target = single(arguments.get(0))
        if isinstance(target, Function) and (path in _BINDINGS or path == "astjit.eager"):
            return only(replace(target, binding=str(callee)) if path in _BINDINGS else replace(target, eager=True))
        if callee == _IDENTITY or path in _TRANSPARENT:
            decorates = arguments.positional and path != "functools.wraps"
            return arguments.positional[0] if decorates else only(_IDENTITY)
        if path == "builtins.super" and self.function and self.function.owner and parameters(self.function.node):
            instance, after = single(self.function.receiver), target or self.function.owner
            if isinstance(instance, Instance) and isinstance(after, Class):
                return only(Super(instance, after))
        return library_rules.call(callee, arguments)


def _unpacked(position: int | None, count: int, atom: Atom) -> Type:
    if isinstance(atom, Container) and atom.kind != "dict" and atom.items is not None and position is not None:
        return atom.items[position] if len(atom.items) == count else NEVER
    return NEVER if atom in NONE else library_rules.element(only(atom))


def _compared(operator: gast.AST, left: Type, right: Type) -> Type:
    if isinstance(operator, gast.Is | gast.IsNot) and right == NONE:
        truth = conditions.truth(conditions.outcome(left, conditions.NONE_TYPE))
        return BOOL if truth is None else literal(truth is isinstance(operator, gast.Is))
    if isinstance(operator, gast.Is | gast.IsNot | gast.In | gast.NotIn):
        return BOOL
    if isinstance(operator, gast.Eq | gast.NotEq) and None not in (constant(left), constant(right)):
        return literal((constant(left) == constant(right)) is isinstance(operator, gast.Eq))
    return library_rules.binary(operator, left, right)


def _tested_classes(callee: Type, arguments: Arguments) -> Type | None:
    """The classes that a call of `isinstance` or `paddle.is_tensor` asks about. None for any other call."""
    path = getattr(single(callee), "path", "")
    if path == "paddle.is_tensor" and arguments.positional:
        return only(Named("paddle.Tensor"))
    return arguments.positional[1] if path == "builtins.isinstance" and len(arguments.positional) == 2 else None


def _consumes(callee: Type) -> bool:
    """Whether the callee uses up a generator before it returns."""
    return str(single(callee)) in ("all", "any", "list", "max", "min", "set", "sorted", "sum", "tuple")
