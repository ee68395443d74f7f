"""Atoms for the user's own classes and objects, and for the decorators that convert functions."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import gast

from astjit.analysis.inference.lattice import (
    NEVER,
    UNKNOWN,
    Arguments,
    Atom,
    Made,
    Member,
    Named,
    Type,
    each,
    join,
    lasting,
    only,
    single,
)
from astjit.analysis.inference.names import scan
from astjit.analysis.inference.whole_program import Facts, Function, matched
from astjit.analysis.structure import parameters

LAYER_METHODS = frozenset(
    {"add_parameter", "add_sublayer", "create_parameter", "register_forward_post_hook", "register_forward_pre_hook"}
)
_EMPTY_BASES = ("builtins.object", "abc.ABC")


@dataclass(frozen=True)
class Converter(Atom):
    """`astjit.compile` or `paddle.jit.to_static`, with its options, waiting for a target."""

    to_static: bool
    full_graph: bool

    def __str__(self) -> str:
        return "decorator"


@dataclass(frozen=True)
class Deferred(Atom):
    """`from module import name`, looked up on first use so that unused modules are never read."""

    module: Atom
    name: str


def resolved(type_: Type) -> Type:
    """The type with each `Deferred` import looked up."""
    return each(type_, lambda atom: atom.module.attribute(atom.name) if isinstance(atom, Deferred) else only(atom))


@dataclass(frozen=True)
class Class(Atom):
    """One of the user's classes."""

    body: Facts
    bases: tuple[Type, ...]

    @property
    def is_own(self) -> bool:
        return self.body.program.presumes

    @cached_property
    def lineage(self) -> list[Atom | None]:
        """The classes in the order that attributes are looked up. None stands for one that is unknown."""
        order: list[Atom | None] = [self]
        for base in map(single, self.bases):
            order += base.lineage if isinstance(base, Class) else [base if isinstance(base, Named) else None]
        order = [class_ for class_ in order if not (isinstance(class_, Named) and class_.path in _EMPTY_BASES)]
        return list(dict.fromkeys(order[::-1]))[::-1]

    @cached_property
    def library_base(self) -> str:
        return next((class_.path for class_ in self.lineage if isinstance(class_, Named)), "")

    @property
    def is_layer(self) -> bool:
        return self.library_base.startswith("paddle.nn.")

    def member(self, name: str, instance: Type | None, after: "Class | None" = None) -> Type | None:
        """An attribute of the class, bound to the instance. None if no class of the user's has it."""
        start = self.lineage.index(after) + 1 if after and after in self.lineage else 0
        for class_ in self.lineage[start:]:
            if not isinstance(class_, Class):
                break
            if name in class_.body.names.sites:
                return each(class_.body.lookup(name), partial(self._bound, class_, instance))
        return None

    def _bound(self, owner: "Class", instance: Type | None, atom: Atom) -> Type:
        if isinstance(atom, Instance) and (not atom.is_own or atom.class_.member("__get__", None)):  # a descriptor
            return UNKNOWN
        if not isinstance(atom, Function):
            return resolved(only(atom))
        receiver = {"staticmethod": None, "classmethod": only(self)}.get(atom.binding, instance)
        function = replace(atom, receiver=receiver, owner=owner)
        if atom.binding == "property":
            return self.body.program.result(function, Arguments()) if instance else UNKNOWN
        return only(function)

    def attribute(self, name: str) -> Type:
        if name in self.body.foreign_attributes:
            return UNKNOWN
        return self.member(name, None) or (only(Member(Made(self.library_base), name)) if name == "apply" else UNKNOWN)

    def __str__(self) -> str:
        return f"class {self.body.qualified_name}"


@dataclass(frozen=True)
class Instance(Atom):
    """An object of one of the user's classes. An attribute has every type that the methods store in it."""

    class_: Class
    given: frozenset[tuple[str, Type]] = frozenset()  # what is known of its constructor's arguments

    @property
    def is_own(self) -> bool:
        return self.class_.is_own

    @property
    def initializer(self) -> Function | None:
        found = single(self.class_.member("__init__", only(self)))
        return found if isinstance(found, Function) else None

    def construction(self) -> list[Facts]:
        """The run of `__init__` on the given arguments, and those of the methods that it calls on this object."""
        program, given, itself = self.class_.body.program, dict(self.given), only(self)
        if not program.presumes or not (initializer := self.initializer):
            return []
        if runs := program.constructions.get(self):
            return runs
        rest = getattr(single(given.pop("*", None)), "items", None) or ()
        taken = {parameter.id for parameter in parameters(initializer.node)}
        passed_on = {name: type_ for name, type_ in given.items() if name not in taken}
        runs, pending = [], [(initializer, Arguments((), given, open=True))]
        for function, arguments in pending:
            facts = program.infer(function, matched(function, arguments))
            if facts is None or facts in runs:
                continue
            runs.append(facts)
            for callee, call in list(facts.applications.values()):
                if isinstance(method := single(callee), Function) and itself in (method.receiver, call.get(0)):
                    forwarded = Arguments(call.positional + rest, passed_on | call.keywords, open=True)
                    pending.append((method, forwarded if call.open else call))
        if all(facts.done for facts in runs):
            program.constructions[self] = runs
        return runs

    def attribute(self, name: str) -> Type:
        classes = [class_ for class_ in self.class_.lineage if isinstance(class_, Class)]
        member = self.class_.member(name, only(self))
        if any(name in class_.body.foreign_attributes for class_ in classes):
            return member if isinstance(single(member), Function) and member else UNKNOWN
        stores = [type_ for class_ in classes for type_ in self._stores(class_, name)]
        if self.given and (field := dict(self.given).get(name)) and not self.initializer:
            stores, member = [*stores, field], None
        if stores:
            dynamic = any({"setattr", "__dict__"} & class_.body.names.mentioned for class_ in classes)
            return UNKNOWN if dynamic else lasting(join(*stores, member or NEVER))
        if member is None and self.class_.is_layer and name in LAYER_METHODS:
            return only(Member(Made("paddle.nn.Layer"), name))
        return member or UNKNOWN

    def _stores(self, class_: Class, name: str) -> list[Type]:
        """What each method of one class stores in the attribute."""
        if name not in class_.body.names.attribute_sites:
            return []
        program, stores = class_.body.program, []
        for definition in class_.body.definitions.values():
            method = single(definition)
            if not isinstance(method, Function):
                continue
            sites = scan(method.node, program.names).attribute_sites.get(name)
            if not sites:
                continue
            if runs := [facts for facts in self.construction() if facts.node is method.node]:
                inner = (scan(node, program.names) for facts in runs for node in facts.definitions)
                is_stored_later = any(name in names.attribute_sites for names in inner)
                stores += [UNKNOWN] if is_stored_later else [_left_by(facts, name, sites) for facts in runs]
                continue
            facts = program.infer_alone(replace(method, receiver=only(self), owner=class_))
            if facts is None or (facts.done and any(site not in facts.types for site in sites)):
                stores.append(UNKNOWN)
            else:
                stores.append(_left_by(facts, name, sites))
        return stores

    def __str__(self) -> str:
        return self.class_.body.qualified_name


def _left_by(facts: Facts, name: str, sites: list[gast.AST]) -> Type:
    """What a method leaves in an attribute. Of the values that `__init__` stores, nobody sees any but the last."""
    if facts.done and facts.node.name == "__init__" and f"self.{name}" in facts.final:
        return facts.final[f"self.{name}"]
    return facts.stored(sites)


@dataclass(frozen=True)
class Super(Atom):
    instance: Instance
    after: Class

    def attribute(self, name: str) -> Type:
        return self.instance.class_.member(name, only(self.instance), self.after) or UNKNOWN

    def __str__(self) -> str:
        return "super"


def called_function(callee: Atom) -> Function | None:
    """The user's function that calling this runs."""
    if isinstance(callee, Instance):
        method = callee.class_.member("__call__", only(callee))
        if method is None and callee.class_.is_layer:
            method = callee.class_.member("forward", only(callee))
        found = single(method)
        return found if isinstance(found, Function) else None
    return callee if isinstance(callee, Function) else None
