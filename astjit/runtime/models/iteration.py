"""Iteration: making a value safe for Python's own loops, and the builtins and itertools that take iterables."""

import collections
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

from astjit.runtime import kinds
from astjit.runtime.kinds import MISSING, is_python
from astjit.runtime.models import stepping, tensors
from astjit.runtime.models.dispatch import (
    Action,
    by_special,
    call,
    given,
    itself,
    later,
    model,
    perform,
    plain,
    resolver,
    truth,
)
from astjit.runtime.recording import lists
from astjit.runtime.recording.context import HostWork
from astjit.runtime.recording.recorder import Recorder


class _Proxy:
    """What Python's own iterators are made over in an object's place. It records each call that they make of it."""

    __slots__ = ("thing",)

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.thing,), 0)


class _Sized(_Proxy):
    def __len__(self) -> int:
        if not hasattr(type(self.thing), "__len__"):
            raise TypeError(f"object of type '{type(self.thing).__name__}' has no len()")
        return call(len, self.thing)


class _Indexed(_Sized):
    def __getitem__(self, index: int) -> Any:
        if kinds.is_tensor_or_array(self.thing) and not call(operator.lt, index, call(len, self.thing)):
            raise IndexError(index)  # the graph must hold the comparison, where a failed subscript would end it
        return call(operator.getitem, self.thing, index)


class _Reversed(_Indexed):
    def __len__(self) -> int:
        return as_key(super().__len__())  # Python counts down from it unseen


class _Iterated(_Sized):
    def __iter__(self) -> Any:
        return iterator(call(iter, self.thing))


class _Iterator(_Proxy):
    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        return call(next, self.thing)


def _prepare(recorder: Recorder, _: Any, thing: Any) -> Action:
    if kinds.is_tensor_or_array(thing):
        tensors.require_rows(recorder, thing)
        return later(_Indexed, thing)
    if kinds.is_constant(thing) and not recorder.classes.overload(thing, "__iter__"):
        plain(recorder, [thing] if type(thing) is range else [])
        return None
    if type(thing) in (_Indexed, _Iterated, _Iterator, stepping.Stepper):
        return None
    method = recorder.classes.special(thing, "__iter__")
    if is_python(method):
        return later(_Iterated, thing)
    if method is MISSING:
        return None if recorder.classes.special(thing, "__getitem__") is MISSING else later(_Indexed, thing)
    if kinds.is_a(thing, (*kinds.CONTAINERS, tuple, frozenset)):
        if entry := recorder.outside.entry(thing):
            recorder.position.note("iteration", entry.slot.label)
        recorder.outside.expand(thing)
        lists.note_iteration(recorder, thing)
        return None
    return _prepare_iterator(recorder, _, thing)


def _prepare_iterator(recorder: Recorder, _: Any, thing: Any) -> Action:
    if is_python(recorder.classes.special(thing, "__next__")):
        if any(hasattr(type(thing), name) for name in ("send", "throw", "close", "__copy__")):
            raise HostWork("AJ203", f"a `{type(thing).__name__}` is an iterator with more methods than `__next__`")
        return later(_Iterator, thing)
    _advance(recorder, thing)
    return None


# Each gives something whose iteration by Python does what the original's would, with nothing left unrecorded.
iterable = functools.partial(perform, _prepare, itself)
iterator = functools.partial(perform, _prepare_iterator, itself)


@resolver
def _resumption(recorder: Recorder, method: Any) -> Any:
    """Let the user's own frame call `send`, `throw` and `close`, so that the generator sees it as its caller."""
    is_bound = type(method) in (types.BuiltinMethodType, types.MethodWrapperType)
    if not is_bound or type(method.__self__) is not types.GeneratorType:
        return None
    _advance(recorder, method.__self__)
    return method


def _advance(recorder: Recorder, source: Any) -> None:
    if recorder.outside.entry(source):
        raise HostWork("AJ207", f"a `{type(source).__name__}` from outside is consumed, which cannot be undone")
    recorder.changes.advance(source)


@model(next)
def next_item(recorder: Recorder, _: Any, source: Any, /, *default: Any) -> Action:
    method = recorder.classes.special(source, "__next__")
    if not is_python(method):
        _advance(recorder, source)
        return None

    def action() -> Any:
        try:
            return call(method, source)
        except StopIteration:
            if not default:
                raise
            return default[0]

    return action


@model(iter)
def start(recorder: Recorder, _: Any, thing: Any, /, *sentinel: Any) -> Action:
    if sentinel:
        raise HostWork("AJ203", "`iter` with a sentinel is not modelled")
    if method := recorder.classes.overload(thing, "__iter__"):
        return by_special(iter, method, thing)
    if recorder.classes.overload(thing, "__next__") and hasattr(type(thing), "__iter__"):
        return None  # an iterator of C's with a `__next__` in Python, which gives itself
    return lambda: iter(iterable(thing))


@model(reversed)
def backwards(recorder: Recorder, _: Any, thing: Any, /) -> Action:
    method = MISSING if kinds.is_constant(thing) else recorder.classes.special(thing, "__reversed__")
    if is_python(method):
        return later(call, method, thing)
    if stepping.can_step(recorder, thing) and (stepped := stepping.backwards(recorder, thing)):
        return given(stepped)
    if method is MISSING and hasattr(type(thing), "__getitem__") and not kinds.is_a(thing, (tuple, str, bytes, range)):
        return later(reversed, _Reversed(thing))
    if kinds.is_a(thing, (*kinds.CONTAINERS, tuple)) and recorder.classes.overload(thing, "__iter__"):
        recorder.outside.expand(thing)  # `reversed` passes the subclass's method by
        return None
    return lambda: reversed(iterable(thing))


def key(recorder: Recorder, thing: Any, container: Any = None) -> None:
    """Prepare a value for being hashed and compared as a key."""
    if type(thing) is tuple:
        for part in thing:
            key(recorder, part, container)
    elif kinds.is_constant(thing) or type(thing) is frozenset:
        plain(recorder, [thing])
    elif type(thing) is kinds.Address and not recorder.outside.entry(container):
        return
    elif type(thing).__hash__ is None:
        raise HostWork("AJ203", f"a `{type(thing).__name__}` is used as a key")
    elif kinds.is_tensor(thing) or type(thing).__hash__ is object.__hash__:
        recorder.lineage.claim(recorder.values.get(thing))
        recorder.outside.expand(container)
        members = container if recorder.outside.entry(container) else ()
        recorder.outside.use_as_keys(thing, *members)
    else:
        plain(recorder, [thing], "hashes")


def as_key(thing: Any) -> Any:
    return perform(lambda recorder, _, value: key(recorder, value), itself, thing)


def keys(things: Any) -> Iterator[Any]:
    return map(as_key, iterable(things))


def store_pairs(source: Any, store: Callable[[Any, Any], Any]) -> None:
    """Store each key and value as `dict.update` does: before the next is taken, which may depend on it or fail."""
    if call(hasattr, source, "keys"):
        is_dict = kinds.is_a(source, dict) and type(source).__iter__ is dict.__iter__
        read, names = dict.__getitem__ if is_dict else operator.getitem, call(call(getattr, source, "keys"))
        for name in list(iter(iterable(names))):
            store(name, call(read, source, name))
    else:
        for item in iterable(source):
            store(*_pair(tuple(iterable(item))))


def as_dict(source: Any) -> dict[Any, Any]:
    made: dict[Any, Any] = {}
    store_pairs(source, made.__setitem__)
    return made


def _pair(parts: tuple[Any, ...]) -> tuple[Any, Any]:
    if len(parts) != 2:
        dict([parts])  # raises Python's own error
    return as_key(parts[0]), parts[1]


# For each function, what its positional arguments are; the last letter stands for any further ones.
# i: iterable, k: iterable of keys, n: iterable of iterables, f: function, p: predicate, c: constant, v: any value
_SIGNATURES: dict[Any, str] = {
    **dict.fromkeys([list, tuple, zip, itertools.chain, itertools.cycle, itertools.product], "i"),
    **dict.fromkeys([itertools.pairwise, itertools.zip_longest], "i"),
    **dict.fromkeys([enumerate, itertools.islice, itertools.tee, collections.deque, itertools.permutations], "ic"),
    **dict.fromkeys([itertools.combinations, itertools.combinations_with_replacement], "ic"),
    **dict.fromkeys([filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile], "pi"),
    **dict.fromkeys([set, frozenset], "k"),
    itertools.compress: "ik",
    map: "fi",
    itertools.starmap: "fn",
    itertools.repeat: "vc",
    itertools.count: "c",
    functools.reduce: "fiv",
    vars(itertools.chain)["from_iterable"]: "vn",
    tuple.__new__: "vi",
}
_KEYWORDS = {"iterable": "i", "fillvalue": "v", "initial": "v", "object": "v"}
_ADAPTERS: dict[str, Any] = {
    "i": iterable,
    "k": keys,
    "n": lambda groups: map(iterable, iterable(groups)),
    "f": lambda function: functools.partial(call, function),
    "p": lambda test: truth if test is None else lambda item: truth(call(test, item)),
    "c": itself,
    "v": itself,
}


@model(*_SIGNATURES.keys() - {list, zip, map, enumerate})
def combine(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Action:
    """Let Python's own function move the items about, on arguments that record what is done to them."""
    letters = _SIGNATURES[function].ljust(len(args), _SIGNATURES[function][-1])
    named = {name: _KEYWORDS.get(name, "c") for name in kwargs}
    arguments = (*zip(letters, args), *zip(named.values(), kwargs.values()))
    plain(recorder, [thing for letter, thing in arguments if letter == "c"])

    def action() -> Any:
        positional = [_ADAPTERS[letter](thing) for letter, thing in zip(letters, args)]
        made = function(*positional, **{name: _ADAPTERS[named[name]](thing) for name, thing in kwargs.items()})
        if function is tuple.__new__:
            recorder.made.note(made)
        return made

    return action


@model(zip)
def zipped(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Action:
    if not _are_stepped(recorder, args):
        return combine(recorder, function, *args, **kwargs)
    plain(recorder, kwargs.values())
    return later(function, *(stepping.stepper(recorder, things) for things in args), **kwargs)


@model(map)
def mapped(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Action:
    if kwargs or not _are_stepped(recorder, args[1:]):
        return combine(recorder, function, *args, **kwargs)
    return later(function, _ADAPTERS["f"](args[0]), *(stepping.stepper(recorder, things) for things in args[1:]))


@model(enumerate)
def enumerated(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Action:
    first, *others = *args[1:], *kwargs.values(), 0
    is_plain = kwargs.keys() <= {"start"} and len(others) <= 1 and type(first) is int
    if not (is_plain and _are_stepped(recorder, args[:1])):
        return combine(recorder, function, *args, **kwargs)
    return later(zip, stepping.Stepper(first, None), stepping.stepper(recorder, args[0]))


def _are_stepped(recorder: Recorder, sources: tuple[Any, ...]) -> bool:
    """Whether a loop over these together could be a cycle of the graph. Constant ranges alone stay Python's own."""
    is_constant = all(type(things) is range and things not in recorder.made for things in sources)
    return not is_constant and all(stepping.can_step(recorder, things) for things in sources)


@model(itertools.accumulate)
def accumulate(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Action:
    def adapted(iterable: Any, func: Any = None, *, initial: Any = None) -> Any:
        return function(_ADAPTERS["i"](iterable), functools.partial(call, func or operator.add), initial=initial)

    return later(adapted, *args, **kwargs)


@model(any, all)
def quantify(recorder: Recorder, function: Any, items: Any, /) -> Action:
    return lambda: function(map(truth, iterable(items)))
