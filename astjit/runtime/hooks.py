"""What rewritten code knows as `rt`. With no recording under way, each hook does just what the syntax did."""

import functools
import importlib
import importlib.util
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

from astjit.runtime import kinds
from astjit.runtime.kinds import MISSING, UNBOUND
from astjit.runtime.models import iteration, operators
from astjit.runtime.models.dispatch import attempt, call, callee, is_python, perform, plain, special, truth
from astjit.runtime.operands import checked
from astjit.runtime.recording.context import HostWork, current, locals_of
from astjit.runtime.recording.cycles import LONG, Cycle
from astjit.runtime.recording.recorder import Recorder
from astjit.transformers.operators import HOOKS

__all__ = ["UNBOUND", "callee", "truth"]


def _bookkeeping(action: Callable[..., Any]) -> Callable[..., Any]:
    """A hook that gives back its first argument, and lets the recorder, if there is one, look at all of them."""

    @functools.wraps(action)
    def hook(thing: Any, *more: Any) -> Any:
        if recorder := current.recorder:
            attempt(recorder, action, recorder, thing, *more)
        return thing

    return hook


# Regions


def local(name: str) -> Any:
    return locals_of(sys._getframe(1)).get(name, UNBOUND)


def leave(kind: str, value: Any = None) -> Any:
    if recorder := current.recorder:
        recorder.exit = kind, value, recorder.stack()
    return value


def unconverted(construct: str, thing: Any = None) -> Any:
    if recorder := current.recorder:
        recorder.abandon(HostWork("AJ102", f"{construct} runs as Python"))
    return thing


# State


def reads(*names: str) -> None:
    if recorder := current.recorder:
        attempt(recorder, _read_globals, recorder, sys._getframe(1), names)


def _read_globals(recorder: Recorder, frame: Any, names: tuple[str, ...]) -> None:
    for name in names:
        for namespace in (frame.f_globals, frame.f_builtins):
            recorder.outside.root(namespace, "globals()")
            if recorder.outside.read_key(namespace, name, name) is not MISSING:
                break


def writes(*names: str) -> None:
    if recorder := current.recorder:
        namespace = sys._getframe(1).f_globals
        recorder.mutated.append(None)
        for name in names:
            recorder.outside.will_write(namespace, name)
            recorder.globals_written[id(namespace), name] = namespace, recorder.stack()


def imported(module: str, name: str) -> Any:
    absolute = importlib.util.resolve_name(module, sys._getframe(1).f_globals.get("__package__"))
    found = call(getattr, sys.modules[absolute], name, MISSING)
    return sys.modules[f"{absolute}.{name}"] if found is MISSING else found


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


def items(owner: Any) -> Any:
    return _Items(owner) if current.recorder or kinds.is_tensor(owner) else owner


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


def updating(place: Any) -> Any:
    _PLACE.__set__(view := _Updating(), place)
    return view


class _Context:
    def __init__(self, manager: Any, enter: Any, leave: Any) -> None:
        self.enter = functools.partial(call, enter, manager)
        self.leave = functools.partial(call, leave, manager)

    def __enter__(self) -> Any:
        return self.enter()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        suppressed = self.leave(kind, error, traceback)
        return kind is not None and truth(suppressed)


def _open(recorder: Recorder, manager: Any) -> Any:
    methods = [special(recorder, manager, name) for name in ("__enter__", "__exit__")]
    if not all(map(is_python, methods)):
        raise HostWork("AJ203", f"`with` on a `{type(manager).__name__}` is not modelled")
    return _Context(manager, *methods)


def context(manager: Any) -> Any:
    recorder = current.recorder
    opened = attempt(recorder, _open, recorder, manager) if recorder else MISSING
    return manager if opened is MISSING else opened


# Operators

for _name in HOOKS.values():
    if _function := getattr(operator, _name, None):
        globals()[_name] = functools.partial(call, _function)
    if _function := getattr(operator, f"i{_name.rstrip('_')}", None):
        globals()[_function.__name__] = functools.partial(call, _function)
        setattr(_Augend, f"__{_function.__name__}__", lambda self, other, f=_function: call(f, self.value, other))


def _dangerous(function: Any, modeller: Any) -> Any:
    """Eager statements have these too, so they take the shortest way."""
    safe = checked(function)
    return lambda left, right: perform(modeller, function, left, right) if current.recorder else safe(left, right)


for _name in ("floordiv", "mod", "pow"):
    globals()[_name] = _dangerous(getattr(operator, _name), operators.binary)
    globals()[f"i{_name}"] = _dangerous(getattr(operator, f"i{_name}"), operators.in_place)


def in_(member: Any, container: Any) -> Any:
    return call(operator.contains, container, member)


def not_in(member: Any, container: Any) -> bool:
    return not in_(member, container)


tested = operators.Tested
link = operators.Link
key = iteration.as_key
keys = iteration.keys
numpy = callee


def chosen(thing: Any) -> Any:
    return thing.value if type(thing) is tested else thing


@_bookkeeping
def formatted(recorder: Recorder, thing: Any) -> None:
    plain(recorder, [thing], "formats")


# Iteration and patterns

iterable = iteration.iterable


def each(things: Any, pattern: Any) -> Any:
    return map(functools.partial(unpacked, pattern=pattern), iterable(things)) if current.recorder else things


def unpacked(thing: Any, pattern: Any) -> Any:
    """Make a value safe for Python to unpack into a nested target."""
    if not isinstance(pattern, tuple) or current.recorder is None:
        return thing
    source = iterable(thing)
    if not any(isinstance(part, tuple) for part in pattern) or not hasattr(type(source), "__iter__"):
        return source
    if ... in pattern:
        source, star = list(source), pattern.index(...)
        pattern = (*pattern[:star], *[None] * (len(source) - len(pattern) + 1), *pattern[star + 1 :])
    return (unpacked(part, pattern[index] if index < len(pattern) else None) for index, part in enumerate(source))


@_bookkeeping
def shared(recorder: Recorder, thing: Any) -> None:
    """A value that is both unpacked and kept whole can only be guarded, not replaced."""
    if not kinds.is_a(thing, list | tuple):
        raise HostWork("AJ102", f"a `{type(thing).__name__}` is unpacked into one of several targets")
    expand_deeply(recorder, thing, ())


def sharing(manager: Any) -> Any:
    return unconverted("`with` that unpacks its target", manager)


def mapping(source: Any) -> Any:
    if current.recorder is None or not hasattr(type(source), "keys"):
        return source
    return dict(iteration.pairs(source))


@_bookkeeping
def subject(recorder: Recorder, thing: Any, named: tuple[str, ...], compares: bool, values: Any = ()) -> None:
    """`named` are the attributes that the patterns read, and `values` the dotted names that they compare with."""
    for root, path in values:
        plain(recorder, [functools.reduce(functools.partial(call, getattr), path.split("."), root())], "matches")
    for leaf in expand_deeply(recorder, thing, named):
        if compares and not (kinds.is_constant(leaf) or type(leaf).__eq__ is object.__eq__):
            raise HostWork("AJ205", f"a pattern may compare a `{type(leaf).__name__}` with a value")
        plain(recorder, [leaf] if compares and kinds.is_number(leaf) else [])


def expand_deeply(recorder: Recorder, thing: Any, named: tuple[str, ...]) -> list[Any]:
    leaves, pending, seen = [], [thing], set()
    while pending:
        part = pending.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        if type(part) in (list, dict) or kinds.is_a(part, tuple) or type(part).__name__ in ("Size", "OrderedDict"):
            recorder.outside.expand(part)
            pending += part.values() if isinstance(part, dict) else part
        elif kinds.is_constant(part) or (kinds.is_tensor(part) and not named):
            leaves.append(part)
        elif kinds.is_tensor_or_array(part) or hasattr(type(part), "__getitem__") or hasattr(type(part), "__getattr__"):
            raise HostWork("AJ203", f"a pattern looks into a `{type(part).__name__}`")
        else:
            labels = [*named, *getattr(type(part), "__match_args__", ())]
            if any(type(kinds.lookup(type(part), label)) is property for label in labels):
                raise HostWork("AJ203", f"a pattern may run a property of `{type(part).__name__}`")
            pending += [call(getattr, part, label, None) for label in labels]
    return leaves


# Loops


def loop(number: int) -> None:
    if recorder := current.recorder:
        frame = sys._getframe(1)
        recorder.loops[id(frame), number] = Cycle(recorder, frame, number)


def counted(number: int, things: Any) -> Any:
    """What a `for` loop iterates. Over a range, its position is one more thing that it carries."""
    recorder, frame = current.recorder, sys._getframe(1)
    if recorder is None or type(things) is not range:
        if recorder:
            recorder.loops.pop((id(frame), number), None)
        return iterable(things)
    cycle = recorder.loops[id(frame), number] = Cycle(recorder, frame, number)
    if id(things) in recorder.ranges:
        recorder.first_branch = recorder.first_branch or recorder.stack()
    cycle.is_long = bool(things[LONG:]) or id(things) in recorder.ranges
    return _count(cycle, *recorder.ranges.get(id(things), (things, things.start, things.stop, things.step))[1:])


def _count(cycle: Cycle, start: int, stop: int, step: int) -> Iterator[int]:
    cycle.counter = start
    while current.recorder is cycle.recorder:
        if not call(operator.lt if step > 0 else operator.gt, cycle.counter, stop):
            return
        yield cycle.counter
        cycle.counter = call(operator.add, cycle.counter, step)
    yield from range(cycle.counter, stop, step)


def _cycle(number: int) -> Cycle | None:
    return current.recorder and current.recorder.loops.get((id(sys._getframe(2)), number))


def carried(number: int, thing: Any) -> Any:
    cycle = _cycle(number)
    result = attempt(cycle.recorder, cycle.carry, thing) if cycle else MISSING
    return thing if result is MISSING else result


def head(number: int, *things: Any) -> bool:
    if cycle := _cycle(number):
        attempt(cycle.recorder, cycle.head, things)
    return True
