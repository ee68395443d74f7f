"""The hooks for attributes, items and operators: views of an object that turn Python's syntax into calls."""

import operator
from collections.abc import Callable
from typing import Any

from paddle import Tensor

from astjit.runtime.models import attributes, operators
from astjit.runtime.models.dispatch import Model, call, callee, perform
from astjit.runtime.operands import checked
from astjit.runtime.recording.context import RECORDERS, current


class _View:
    """Stands for its owner in one attribute, subscript or operator, and passes that to its model."""

    __slots__ = ("owner",)


_owner, _set_owner = vars(_View)["owner"].__get__, vars(_View)["owner"].__set__


def _passing_on(modeller: Model, function: Any) -> Any:
    """A method of the view. Eager statements call it too, so without a recorder it takes the shortest way."""
    safe = checked(function)

    def method(self: _View, *operands: Any) -> Any:
        if RECORDERS and current.recorder:
            return perform(modeller, function, _owner(self), *operands)
        return safe(_owner(self), *operands)

    return method


def _add_operators(modeller: Model, names: str) -> None:
    for name in names.split():
        setattr(_View, f"__{name}__", _passing_on(modeller, getattr(operator, f"__{name}__")))


_add_operators(operators.subscript, "getitem setitem delitem")
_add_operators(operators.binary, "add sub mul truediv matmul lshift rshift and or xor eq ne lt le gt ge")
_add_operators(operators.unary, "neg pos invert")
_add_operators(operators.contains, "contains")
_View.__getattribute__ = _passing_on(attributes.get, getattr)  # type: ignore[method-assign]
_View.__setattr__ = _passing_on(attributes.change, setattr)  # type: ignore[method-assign]
_View.__delattr__ = _passing_on(attributes.change, delattr)  # type: ignore[method-assign]


def view(owner: Any) -> Any:
    """`rt(owner)`. With no recording under way only a tensor gets a view, for the check of its subscripts."""
    if not (RECORDERS and current.recorder) and not issubclass(type(owner), Tensor):
        return owner
    _set_owner(made := _View(), owner)
    return made


class _Methods:
    """Stands for its owner in a call of an attribute, and gives what to call in the attribute's place."""

    __slots__ = ("parts",)

    def __getattribute__(self, name: str) -> Any:
        owner, choose = _parts(self)
        return choose(perform(attributes.get, getattr, owner, name) if current.recorder else getattr(owner, name))


_parts, _set_parts = vars(_Methods)["parts"].__get__, vars(_Methods)["parts"].__set__


def methods_by(choose: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The hook `on`, for code whose callees are chosen by this function."""

    def on(owner: Any) -> Any:
        _set_parts(made := _Methods(), (owner, choose))
        return made

    return on


on = methods_by(callee)


class _Updating:
    """The place of an augmented assignment. It gives an operand that turns the operator into a hook."""

    __slots__ = ("owner",)

    def __getattribute__(self, name: str) -> Any:
        return _Augend(getattr(_PLACE.__get__(self), name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_PLACE.__get__(self), name, value)

    def __getitem__(self, key: Any) -> Any:
        return _Augend(_PLACE.__get__(self)[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        _PLACE.__get__(self)[key] = value


_PLACE = vars(_Updating)["owner"]


class _Augend:
    def __init__(self, value: Any) -> None:
        self.value = value
        if recorder := current.recorder:
            recorder.sharing.set_updating(False)


for _function in operators.IN_PLACE:
    setattr(_Augend, f"__{_function.__name__}__", lambda self, other, f=_function: call(f, self.value, other))


def updating(owner: Any) -> Any:
    if recorder := current.recorder:
        recorder.sharing.set_updating(True)
    _PLACE.__set__(made := _Updating(), view(owner))
    return made
