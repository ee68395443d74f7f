"""Chooses the Python for an operation: a rule of its own, Paddle's function of the same name, or else its kernel.

The compiler knows Paddle's public functions, so only they become native code. Most take the arguments that Paddle's
description of the operation names, and so need no rule.
"""

import ast
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from astjit.bridge.paddle_api import callable_named, operation_of
from astjit.bridge.paddle_programs import KERNELS, Unsupported, has_kernel, kernel_parameters
from astjit.loading import trees
from astjit.loading.calls import Call

# Gives an expression for the first output, an assignment to several by their names, or None to leave it to the kernel.
Rule = Callable[[Call], ast.expr | ast.Assign | None]

RULES: dict[str, Rule] = {}

_NAMESPACES = ("F", "paddle", "paddle.linalg")
# Marks of kernels that reach beyond their operands: to a file, to other processes, or to the sequences of a `LoD`.
_REFUSED = ("read_file", "check_numerics", "sequence_", "c_", "send_v2", "recv_v2")


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Register the decorated function as the rule for these operations."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def templates(table: Mapping[str, str]) -> None:
    """Register rules that only fill in a template."""
    for name, template in table.items():
        RULES[name] = functools.partial(assignment, template)


def assignment(template: str, call: Call, /, **holes: Any) -> ast.expr | ast.Assign:
    """A template's expression, or its assignment if it names the outputs, as in `out, indices = ...`."""
    outputs, is_assignment, value = template.partition(" = ")
    if not is_assignment:
        return call.spell(template, **holes)
    return trees.statement(f"{outputs} = value", value=call.spell(value, **holes))


def spell(call: Call, needed: set[str]) -> tuple[list[str], ast.expr]:
    """The names of some outputs, among them the needed ones, and the expression that gives them."""
    outputs = list(call.operation.outputs)
    match RULES.get(call.name, _by_name)(call):
        case ast.Assign([ast.Tuple(targets)], value) if needed <= set(names := list(map(ast.unparse, targets))):
            return names, _without_defaults(value)
        case ast.expr() as value if needed <= set(outputs[:1]):
            return outputs[:1], _without_defaults(value)
    return outputs, _kernel(call)


@functools.cache
def _parameters(path: str) -> Mapping[str, inspect.Parameter] | None:
    """The parameters of a public function, if it is one that the compiler knows."""
    function = callable_named(path)
    try:
        return inspect.signature(function).parameters if operation_of(function) else None
    except ValueError:
        return None


def _by_name(call: Call) -> ast.expr | None:
    """Paddle's function of the operation's name, if that takes just the operation's arguments."""
    arguments = {name: value for name, value in call.items() if name != "place"}
    paths = [f"{namespace}.{call.name}" for namespace in _NAMESPACES if len(call.operation.outputs) == 1]
    for path in paths:
        parameters = _parameters(path) or {}
        required = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
        if parameters and required <= arguments.keys() <= parameters.keys():
            positional = []
            for name in parameters:
                if name not in required and not isinstance(arguments.get(name), ast.Name | ast.Attribute):
                    break
                positional.append(trees.node(arguments.pop(name)))
            keywords = [ast.keyword(name, trees.node(arguments[name])) for name in parameters if name in arguments]
            return ast.Call(trees.expression(path), positional, keywords)
    return None


def _without_defaults(value: ast.expr) -> ast.expr:
    """A call without the keywords that say nothing."""
    if isinstance(value, ast.Call) and value.keywords and (parameters := _parameters(ast.unparse(value.func))):
        defaults = {name: repr(parameter.default) for name, parameter in parameters.items()}
        value.keywords = [each for each in value.keywords if ast.unparse(each.value) != defaults.get(each.arg or "")]
    return value


def _kernel(call: Call) -> ast.expr:
    name = call.name
    if not name.isidentifier() or not has_kernel(name) or name.startswith(_REFUSED) or "ring_id" in call:
        raise Unsupported(f"its operation {call.operation.name!r} cannot be run from Python")
    declared = [each for each in kernel_parameters(name) if each != "name"]
    arguments = dict(call)
    for each, value in arguments.items():
        if each == "place":
            arguments[each] = trees.expression("paddle.CPUPlace()")
        elif each.endswith("dtype") and isinstance(value, str) and value.isalnum():
            arguments[each] = ast.Attribute(trees.expression("paddle"), value, ast.Load())
    # The stubs add an underscore to a name that is a keyword of Python's.
    order = [each.rstrip("_") for each in declared]
    order = order if set(order) == arguments.keys() else list(arguments)
    function = ast.Attribute(trees.expression(KERNELS), name, ast.Load())
    return ast.Call(function, [trees.node(arguments[each]) for each in order], [])
