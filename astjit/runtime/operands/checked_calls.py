"""Wraps each Paddle callable in the checks that it needs."""

import functools
import operator
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType
from typing import Any

from paddle import Tensor

from astjit.bridge.callees import function_of
from astjit.bridge.paddle_api import API_MODULES, operation_of, own_functional, own_methods, own_paddle
from astjit.ir.graph import Node, ScalarType
from astjit.ops import OPS
from astjit.ops.registry import Kind, argument
from astjit.runtime.operands import fatal_calls, fatal_values, subscripts  # noqa: F401  (the first two add rules)
from astjit.runtime.operands.array_arguments import HARMLESS, call_with_arrays, holds_array
from astjit.runtime.operands.call_rules import (
    MALFORMED,
    FatalOperand,
    Parameters,
    Reads,
    Rule,
    check_call,
    most_unchecked,
    rules_of,
)
from astjit.runtime.operands.first_gradients import grid_sample, prelu
from astjit.runtime.operands.integers import check_division, check_power
from astjit.runtime.operands.nll import nll_loss
from astjit.targets.cpu.short_cuts import with_bypass

Function = Callable[..., Any]

# These take arrays as data, and long lists that are not worth searching.
_CONVERTERS = frozenset({"to_tensor", "tensor", "as_tensor", "asarray", "from_numpy", "assign"})

_SUBSTITUTES: dict[Function, Function] = {
    own_functional.nll_loss: nll_loss,
    own_functional.grid_sample: grid_sample,
    own_functional.prelu: prelu,
    own_paddle.index_put_: subscripts.index_put_,
}
_bypasses: dict[Function, Callable[[], Function]] = {}  # by the wrapper


def checked(function: Any) -> Any:
    """`function` itself if it is no Paddle operation, or else a stand-in that refuses what would be fatal."""
    kind = type(function)
    if (kind is MethodType or kind is BuiltinFunctionType) and isinstance(function.__self__, Tensor):
        return checked_method(function)
    if kind is not FunctionType and kind is not BuiltinFunctionType and kind is not MethodDescriptorType:
        return function
    wrapper = _wrappers.get(function)
    if wrapper is not None:
        return wrapper
    if not str(getattr(function, "__module__", "")).startswith(API_MODULES) or function.__name__ in _CONVERTERS:
        return function
    return _wrappers.setdefault(function, _wrap(function))


def checked_method(method: Any) -> Any:
    """`checked`, for a method that is bound to a tensor."""
    if type(method) is MethodType:
        return MethodType(
            (type(inner := method.__func__) is FunctionType and _wrappers.get(inner)) or checked(inner), method.__self__
        )
    wrapper = _wrappers.get(getattr(Tensor, method.__name__, None))
    return method if wrapper is None else MethodType(wrapper, method.__self__)


def quickened(stand_in: Any) -> Any:
    """What `checked` gave, for a caller that keeps it: machine code takes the usual calls past the check."""
    return _bypasses[stand_in]() if type(stand_in) is FunctionType and stand_in in _bypasses else stand_in


def checked_node(node: Node) -> Function:
    """What replays a node. Its recording passed the checks, so only those are left that another run could fail."""
    function = function_of(node)
    wrapper = checked(function)
    if wrapper is function:
        return wrapper
    types = [operand.type for operand in node.operands]
    if OPS[node.op].kind is Kind.OPERATOR:
        return wrapper if _operator_may_fail(node) else function
    has_array = holds_array((node.args, *node.kwargs.values()))
    has_array |= any(not isinstance(each, ScalarType) and each.device == "numpy" for each in types)
    if any(isinstance(each, ScalarType) for each in types):
        changing = Reads.NUMBERS
    else:
        changing = Reads.VALUES if all(operand.tensor.is_static for operand in node.operands) else Reads.SHAPES
    may_fail = has_array or function in _SUBSTITUTES
    may_fail |= any(rule.reads >= changing and _applies(rule, function, node) for rule in rules_of(function))
    return wrapper if may_fail else function


def _applies(rule: Rule, function: Function, node: Node) -> bool:
    names = Parameters.of(function).positional if rule.needs else ()
    if rule.needs not in names or node.kwargs.keys() - names:  # another keyword may be an alias of that one
        return True
    return argument(node.args, node.kwargs, names.index(rule.needs), rule.needs) is not None


def _operator_may_fail(node: Node) -> bool:
    tensors = [operand.type for operand in node.operands if not isinstance(operand.type, ScalarType)]
    if node.op in ("operator.getitem", "operator.setitem"):
        is_advanced = subscripts.is_advanced(node.args[1])  # a mask too, since no guard holds a tensor's strides
        return is_advanced or not all(each.is_static for each in tensors) or len(tensors) < len(node.operands)
    return all(each.dtype.is_int for each in tensors)


def _wrap(function: Function) -> Function:
    op = operation_of(function)
    name = op.name if op else function.__name__
    rules = rules_of(function)
    parameters = Parameters.of(function)
    unchecked = most_unchecked(rules, parameters)
    safe = _SUBSTITUTES.get(function, function)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not kwargs and len(args) <= unchecked:  # the usual call, in as few steps as Python can take
            for given in args:
                if type(given) not in HARMLESS:
                    break
            else:
                return safe(*args)
        if rules:
            _enforce(name, check_call, rules, parameters, args, kwargs)
        if not holds_array(args) and not (kwargs and holds_array(kwargs.values())):
            return safe(*args, **kwargs)
        try:
            return call_with_arrays(function, wrapper, parameters.positional, args, kwargs)
        except FatalOperand as fatal:
            raise fatal.as_error(name) from None

    _bypasses[wrapper] = functools.cache(lambda: with_bypass(wrapper, safe, unchecked, 0 if rules else sys.maxsize))
    return wrapper


def _enforce(name: str, check: Function, *operands: Any) -> None:
    try:
        check(*operands)
    except FatalOperand as fatal:
        raise fatal.as_error(name) from None
    except MALFORMED:
        return


def _arithmetic(function: Function, symbol: str, check: Function, reflected: bool = False) -> Function:
    def wrapper(left: Any, right: Any) -> Any:
        if isinstance(left, Tensor) or isinstance(right, Tensor):
            _enforce(f"`{symbol}`", check, *((right, left) if reflected else (left, right)))
        return function(left, right)

    return functools.update_wrapper(wrapper, function)


@functools.wraps(pow)
def _pow(base: Any, exp: Any, mod: Any = None) -> Any:
    if isinstance(base, Tensor):
        _enforce("pow", check_power, base, exp)
    return pow(base, exp, mod)


@functools.wraps(operator.getitem)
def _getitem(container: Any, index: Any) -> Any:
    if type(index) is not int and isinstance(container, Tensor) and subscripts.may_stray(container, index):
        _enforce("a subscript", subscripts.check_subscript, container, index)
        return subscripts.read(container, index)
    return container[index]


@functools.wraps(operator.setitem)
def _setitem(container: Any, index: Any, value: Any) -> None:
    if isinstance(container, Tensor) and not (type(index) is int and type(value) is float):
        is_advanced = subscripts.is_advanced(index)
        if is_advanced:
            _enforce("a subscript", subscripts.check_subscript, container, index)
        _enforce("a subscript", subscripts.check_assigned_value, container, index, value)
        if is_advanced:
            return subscripts.write(container, index, value)
    container[index] = value


def _as_method(subscript: Function) -> tuple[Function, Function]:
    """Paddle's own method and its wrapper. A replacement calls the method, which must not lead back to it."""
    method = getattr(own_methods, name := f"__{subscript.__name__}__")

    def wrapper(tensor: Any, index: Any, *value: Any) -> Any:
        if getattr(type(tensor), name, None) is method:
            return subscript(tensor, index, *value)
        if subscripts.is_advanced(index):
            _enforce("a subscript", subscripts.check_subscript, tensor, index)
        return method(tensor, index, *value)

    return method, functools.update_wrapper(wrapper, method)


_wrappers: dict[Any, Function] = {
    pow: _pow,
    operator.getitem: _getitem,
    operator.setitem: _setitem,
    **dict([_as_method(_getitem), _as_method(_setitem)]),
}


def _wrap_operator(name: str, symbol: str, check: Function) -> None:
    for function in (getattr(operator, name), getattr(operator, f"i{name}"), getattr(Tensor, f"__{name}__")):
        _wrappers[function] = _arithmetic(function, symbol, check)
    reflection = getattr(Tensor, f"__r{name}__")
    _wrappers[reflection] = _arithmetic(reflection, symbol, check, reflected=True)


_wrap_operator("floordiv", "//", check_division)
_wrap_operator("mod", "%", check_division)
_wrap_operator("pow", "**", check_power)
