"""Scopes, the facts that inference finds in them, and the `Program` that keeps those facts across calls."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import gast

from astjit.analysis.inference.lattice import (
    NEVER,
    UNKNOWN,
    Arguments,
    Atom,
    Plain,
    Type,
    container,
    join,
    lasting,
    record,
    single,
    without_values,
)
from astjit.analysis.inference.names import Names, scan

# After this many runs of one function, the values of its arguments are dropped, and then their types too.
_RUNS_WITH_VALUES = 8
_RUNS_WITH_TYPES = 32


class Scope:
    """Where a function finds the names that are not its own."""

    def __init__(self, program: "Program", path: str) -> None:
        self.program = program
        self.path = path

    def lookup(self, name: str) -> Type:
        raise NotImplementedError

    def imported(self, module: str, level: int) -> Type:
        """The module that an import statement in this scope names."""
        raise NotImplementedError


class Facts(Scope):
    """The result of running a module, a class body, or a function on arguments of given types."""

    def __init__(self, node: gast.AST, outer: Scope, names: Names, qualified_name: str = "") -> None:
        super().__init__(outer.program, outer.path)
        self.node = node
        self.outer = outer
        self.names = names
        self.qualified_name = qualified_name
        self.types: dict[gast.AST, Type] = {}  # of each expression and binding that can be reached
        self.applications: dict[gast.AST, tuple[Type, Arguments]] = {}  # calls and decorators: callee, arguments
        self.definitions: dict[gast.AST, Type] = {}  # functions and classes, before their decorators
        self.settled: set[gast.AST] = set()  # bindings whose types are final although the run is not over
        self.final: dict[str, Type] = {}  # the names at the end, and the attributes of `self` as "self.name"
        self.stars: list[Type] = []  # the modules of `from module import *`
        self.returns = NEVER
        self.done = False

    def stored(self, sites: list[gast.AST]) -> Type:
        """All that these bindings can ever store."""
        if not self.done and not self.settled.issuperset(sites):
            return UNKNOWN
        return join(*(self.types.get(site, NEVER) for site in sites))

    def lookup(self, name: str) -> Type:
        if name not in self.names.sites:
            return self.outer.lookup(name)
        if name in self.names.volatile:
            return UNKNOWN
        if not self.done or not isinstance(self.node, gast.Module | gast.ClassDef):
            return lasting(self.stored(self.names.sites[name]))
        type_ = self.final.get(name) or self.stored(self.names.sites[name]) or UNKNOWN
        is_constant = name.isupper() and isinstance(self.node, gast.Module) and isinstance(single(type_), Plain)
        return type_ if is_constant else lasting(type_)

    def imported(self, module: str, level: int) -> Type:
        return self.outer.imported(module, level)

    @property
    def foreign_attributes(self) -> set[str]:
        """The attributes that the file stores on objects other than `self`."""
        return self.outer.foreign_attributes if isinstance(self.outer, Facts) else self.names.foreign_attributes


@dataclass(frozen=True)
class Function(Atom):
    """One of the user's functions, with the scope that it was defined in."""

    node: gast.AST
    outer: Scope
    qualified_name: str
    defaults: tuple[tuple[str, Type], ...] = ()
    binding: str = "method"  # or the name of the builtin that decorates it: staticmethod, classmethod, property
    receiver: Type | None = None
    owner: Atom | None = None  # the class, where `super()` starts from
    eager: bool = False

    @property
    def is_own(self) -> bool:
        return self.outer.program.presumes

    @property
    def positional(self) -> list[str]:
        """The parameters that a call can fill by position."""
        signature = self.node.args
        return [parameter.id for parameter in (*signature.posonlyargs, *signature.args)][self.receiver is not None :]

    def __str__(self) -> str:
        return f"function {self.qualified_name}"


Interpret = Callable[[Facts, Function | None, dict[str, Type]], Facts]


class Program:
    """Runs each function once for each set of argument types, within fixed budgets."""

    presumes = False  # whether it guesses where nothing is proved

    def __init__(self, interpret: Interpret, call_depth: int = 12) -> None:
        self.interpret = interpret  # fills in a scope's facts, and comes back here for each call that it meets
        self.names: dict[gast.AST, Names] = {}
        self.scopes: dict[object, Scope] = {}  # one for each live function, so that its runs are shared
        self.constructions: dict[Atom, list[Facts]] = {}  # the runs that make each object
        self._call_depth = call_depth
        self._facts: dict[object, Facts] = {}
        self._runs: Counter[object] = Counter()
        self._running: list[gast.AST] = []

    def presumed(self, node: gast.AST, facts: Facts) -> Type:
        """The type of an expression of which nothing is proved."""
        return UNKNOWN

    def renew_budgets(self) -> None:
        """Let each function run again with the values of its arguments, however often it has run."""
        self._runs.clear()

    def result(self, function: Function, arguments: Arguments) -> Type:
        facts = self.infer(function, matched(function, arguments))
        return facts.returns if facts and facts.done else UNKNOWN

    def infer_alone(self, function: Function) -> Facts | None:
        """Facts that hold for every call of the function."""
        return self.infer(function, matched(function, Arguments(open=True)))

    def infer(self, function: Function, arguments: dict[str, Type]) -> Facts | None:
        """The facts of one call, so far if it is under way. None past the depth limit, and in other recursion."""
        identity = function.node, function.receiver
        if self._runs[identity] >= _RUNS_WITH_TYPES:
            arguments = matched(function, Arguments(open=True))
        elif self._runs[identity] >= _RUNS_WITH_VALUES:
            arguments = {name: without_values(type_) for name, type_ in arguments.items()}
        key = function, frozenset(arguments.items())
        if key in self._facts:
            return self._facts[key]
        if function.node in self._running or len(self._running) >= self._call_depth:
            return None
        self._runs[identity] += 1
        facts = Facts(function.node, function.outer, scan(function.node, self.names), function.qualified_name)
        self._facts[key] = facts
        self._running.append(function.node)
        try:
            return self.interpret(facts, function, arguments)
        finally:
            self._running.pop()


def matched(function: Function, arguments: Arguments) -> dict[str, Type]:
    """The type of each parameter in a call."""
    if function.receiver is not None:
        arguments = arguments.after(function.receiver)
    signature, defaults = function.node.args, dict(function.defaults)
    positional = [*signature.posonlyargs, *signature.args]
    places = [*enumerate(positional), *((None, parameter) for parameter in signature.kwonlyargs)]
    types = {}
    for position, parameter in places:
        given = arguments.get(position, parameter.id)
        types[parameter.id] = defaults.get(parameter.id, UNKNOWN) if given is None else given
    if signature.vararg:
        rest = arguments.positional[len(positional) :]
        types[signature.vararg.id] = container("tuple") if arguments.open else record("tuple", rest)
    if signature.kwarg:
        types[signature.kwarg.id] = container("dict")
    return types
