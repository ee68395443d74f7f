"""Inference across calls: each function is run once for each set of argument types, within fixed budgets."""

from collections import Counter

import gast

from astjit.analysis.inference.definitions import Function
from astjit.analysis.inference.facts import Facts, Scope
from astjit.analysis.inference.lattice import UNKNOWN, Arguments, Type, container, record, without_values
from astjit.analysis.inference.names import Names, scan
from astjit.analysis.inference.statements import Interpreter

# After this many runs of one function, the values of its arguments are dropped, and then their types too.
_RUNS_WITH_VALUES = 8
_RUNS_WITH_TYPES = 32


class Program:
    def __init__(self, call_depth: int = 12, *, presumes: bool = False) -> None:
        self.presumes = presumes
        self.names: dict[gast.AST, Names] = {}
        self.scopes: dict[object, Scope] = {}  # one for each live function, so that its runs are shared
        self._call_depth = call_depth
        self._facts: dict[object, Facts] = {}
        self._runs: Counter[object] = Counter()
        self._running: list[gast.AST] = []

    def result(self, function: Function, arguments: Arguments) -> Type:
        facts = self.infer(function, matched(function, arguments))
        return facts.returns if facts and facts.done else UNKNOWN

    def infer_alone(self, function: Function) -> Facts | None:
        """Facts that hold for every call of the function."""
        return self.infer(function, matched(function, Arguments(open=True)))

    def infer(self, function: Function, arguments: dict[str, Type]) -> Facts | None:
        """None past the depth limit and in recursion, unless the same run is under way: then its facts so far."""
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
            return Interpreter(facts, function).run(arguments)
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
