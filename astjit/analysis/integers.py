"""Which locals of a function only ever hold a plain `int`, whatever it is called with."""

from collections.abc import Collection

import gast

from astjit.analysis.scopes import Scope, names_in
from astjit.analysis.structure import walk_scope

_CLOSED = gast.Add | gast.Sub | gast.Mult | gast.FloorDiv | gast.Mod  # two integers give an integer
_BIND_WITHOUT_A_NAME = gast.alias | gast.pattern | gast.FunctionDef | gast.AsyncFunctionDef | gast.ClassDef


def integer_names(function: gast.FunctionDef, scope: Scope, shadowed: Collection[str] = ()) -> frozenset[str]:
    """The locals that are bound only by `range`, `int`, `len` and arithmetic. `shadowed` globals are no builtins.

    >>> from astjit.analysis.scopes import scope_of
    >>> (f,) = gast.parse("def f(x):\\n for i in range(9):\\n  j = i * 2 + len(x); k = j / 2").body
    >>> sorted(integer_names(f, scope_of(f)))
    ['i', 'j']
    """
    builtins = {name for name in ("range", "int", "len") if scope.is_global(name) and name not in shadowed}
    names = set(scope.local - scope.parameters - scope.captured)
    values: dict[gast.AST, gast.AST] = {}  # for a target, an expression that is an integer only if it gets one
    for node in walk_scope(function.body):  # which comes to a statement before its targets
        match node:
            case gast.For(target=target, iter=source) if _calls(source, builtins & {"range"}):
                values[target] = gast.Constant(0, None)
            case gast.Assign(targets=targets, value=value):
                values.update(dict.fromkeys(targets, value))
            case gast.AugAssign(target=target, op=op, value=value) if isinstance(op, _CLOSED):
                values[target] = value
            case gast.Name(ctx=gast.Store()) if node not in values:
                names.discard(node.id)
            case _ if isinstance(node, _BIND_WITHOUT_A_NAME):
                names -= names_in([node]).written
    bindings = [(target.id, value) for target, value in values.items() if isinstance(target, gast.Name)]
    makers = builtins - {"range"}
    while others := {name for name, value in bindings if name in names and not is_integer(value, names, makers)}:
        names -= others
    return frozenset(names)


def is_integer(node: gast.AST, names: Collection[str], makers: Collection[str] = ()) -> bool:
    """Whether an expression gives a plain `int`, if these names hold one and these functions return one."""
    match node:
        case gast.Constant(value=value):
            return type(value) is int
        case gast.Name(id=name):
            return name in names
        case gast.UnaryOp(op=gast.USub(), operand=operand):
            return is_integer(operand, names, makers)
        case gast.BinOp(left=left, op=op, right=right) if isinstance(op, _CLOSED):
            return is_integer(left, names, makers) and is_integer(right, names, makers)
    return _calls(node, makers)


def _calls(node: gast.AST, functions: Collection[str]) -> bool:
    return isinstance(node, gast.Call) and getattr(node.func, "id", None) in functions
