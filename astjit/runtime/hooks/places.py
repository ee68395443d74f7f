"""The hooks for attributes, items and `with`: views of an object that turn Python's syntax into calls."""

import functools
import operator
from typing import Any

import numpy as np

from astjit.runtime import kinds
from astjit.runtime.hooks.concurrency import caught, reacts_to_exceptions
from astjit.runtime.kinds import MISSING, is_python
from astjit.runtime.models import operators
from astjit.runtime.models.dispatch import attempt, call, perform, truth
from astjit.runtime.recording.context import HostWork, current
from astjit.runtime.recording.recorder import Recorder


class _Attributes:
    __slots__ = ("owner",)

    def __getattribute__(self, name: str) -> Any:
        return call(getattr, _OWNER.__get__(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        call(setattr, _OWNER.__get__(self), name, value)

    def __delattr__(self, name: str) -> None:
        call(delattr, _OWNER.__get__(self), name)


_OWNER = vars(_Attributes)["owner"]


def attributes(owner: Any) -> Any:
    if current.recorder is None:
        return owner
    _OWNER.__set__(view := _Attributes(), owner)
    return view


class _Items:
    __slots__ = ("owner",)

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __getitem__(self, key: Any) -> Any:
        return perform(operators.subscript, operator.getitem, self.owner, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        perform(operators.subscript, operator.setitem, self.owner, key, value)

    def __delitem__(self, key: Any) -> None:
        perform(operators.subscript, operator.delitem, self.owner, key)


_COMMON = frozenset({list, tuple, dict, np.ndarray})  # ruling these out is quicker than testing for a tensor


def items(owner: Any) -> Any:
    is_watched = current.recorder or (type(owner) not in _COMMON and kinds.is_tensor(owner))
    return _Items(owner) if is_watched else owner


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


def updating(place: Any) -> Any:
    if recorder := current.recorder:
        recorder.sharing.set_updating(True)
    _PLACE.__set__(view := _Updating(), place)
    return view


class _Context:
    def __init__(self, recorder: Recorder, manager: Any) -> None:
        enter, leave = (recorder.classes.special(manager, name) for name in ("__enter__", "__exit__"))
        if not (is_python(enter) and is_python(leave)):
            raise HostWork("AJ203", f"`with` on a `{type(manager).__name__}` is not modelled")
        self.recorder = recorder
        self.enter = functools.partial(call, enter, manager)
        self.leave = functools.partial(call, leave, manager)
        self.is_watchful = reacts_to_exceptions(leave)

    def __enter__(self) -> Any:
        """Enter the manager. A generator's reacts to exceptions if it then waits inside a `try` that would."""
        recorder, before = self.recorder, self.recorder.handlers.excepts
        entered = self.enter()
        reacts = self.is_watchful or recorder.handlers.excepts > before
        if reacts and current.recorder is recorder and recorder.may_divide:
            recorder.handlers.enter_with(self, recorder.position.stack())
        return entered

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        self.recorder.handlers.leave_with(self)
        if error is not None:
            caught(error)
        suppressed = self.leave(kind, error, traceback)
        return kind is not None and truth(suppressed)


def context(manager: Any) -> Any:
    recorder = current.recorder
    opened = attempt(recorder, _Context, recorder, manager) if recorder else MISSING
    return manager if opened is MISSING else opened
