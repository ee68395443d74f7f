"""The hooks for `match`. Each kind of pattern asks of its subject what CPython's would, and in the same order."""

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import EllipsisType
from typing import Any

from astjit.runtime import kinds
from astjit.runtime.models.dispatch import call, truth
from astjit.runtime.models.iteration import as_dict, as_key, iterable
from astjit.runtime.recording.context import current

Bound = dict[str, Any]  # the names that a pattern has captured so far
Matcher = Callable[[Any, Bound], bool] | EllipsisType  # `...` is the wildcard
Lazy = Callable[[], Any]

_SEQUENCE, _MAPPING, _MATCHES_ITSELF = 1 << 5, 1 << 6, 1 << 22  # the flags of a class that matching goes by
_ABSENT = object()


@Mapping.register
class Subject:
    """What a rewritten `match` takes apart: a mapping from the number of each case that matches to its captures."""

    def __init__(self, thing: Any, *cases: Matcher) -> None:
        self.thing = thing
        self.cases = cases

    def __len__(self) -> int:
        return len(self.cases)

    def get(self, number: int, default: Any) -> Any:
        bound: Bound = {}
        return [bound[name] for name in sorted(bound)] if _matches(self.cases[number], self.thing, bound) else default


def _matches(matcher: Matcher, thing: Any, bound: Bound) -> bool:
    return matcher is ... or matcher(thing, bound)


def _all_match(matchers: Iterable[Matcher], things: Iterable[Any], bound: Bound) -> bool:
    for matcher, thing in zip(matchers, things):  # noqa: SIM110 - a generator would not let the user's StopIteration pass
        if not _matches(matcher, thing, bound):
            return False
    return True


def named(name: str, inner: Matcher = ...) -> Matcher:
    def match(thing: Any, bound: Bound) -> bool:
        bound[name] = thing
        return _matches(inner, thing, bound)

    return match


def equal_to(value: Lazy) -> Matcher:
    return lambda thing, _: truth(call(operator.eq, thing, value()))


def same_as(singleton: bool | None) -> Matcher:
    return lambda thing, _: thing is singleton


def one_of(first: Matcher, *others: Matcher) -> Matcher:
    return lambda thing, bound: (
        _matches(first, thing, bound) or bool(others and _matches(one_of(*others), thing, bound))
    )


def sequence_of(parts: Sequence[Matcher], star: int | None) -> Matcher:
    """`[a, *b, c]`, where `star` is the place of the starred part."""

    def match(thing: Any, bound: Bound) -> bool:
        if not _is_kind(thing, _SEQUENCE):
            return False
        if _length(thing) != len(parts) if star is None else len(parts) > 1 and _length(thing) < len(parts) - 1:
            return False
        if all(part is ... for part in parts):
            return True
        if star is None or parts[star] is not ...:
            return _all_match(parts, _unpack(thing, len(parts), star), bound)
        for place, part in enumerate(parts):  # around `*_`, only the items that are wanted are read
            if part is not ...:
                index = place if place < star else _length(thing) - len(parts) + place
                if not part(call(operator.getitem, thing, index), bound):
                    return False
        return True

    return match


def _unpack(thing: Any, count: int, star: int | None) -> list[Any]:
    items = list(itertools.islice(iterable(thing), count + 1 if star is None else None))
    if star is not None and len(items) >= count - 1:
        end = star + len(items) - count + 1
        items[star:end] = [items[star:end]]
    if len(items) != count:
        raise ValueError(f"{'too many' if len(items) > count else 'not enough'} values to unpack")
    return items


def mapping_of(keys: Sequence[Lazy], parts: Sequence[Matcher], rest: str | None) -> Matcher:
    """`{"key": a, **rest}`."""

    def match(thing: Any, bound: Bound) -> bool:
        if not _is_kind(thing, _MAPPING) or (keys and _length(thing) < len(keys)):
            return False
        wanted, found = [as_key(key()) for key in keys], {}
        get = call(getattr, thing, "get") if keys else None
        for key in wanted:
            if key in found:
                raise ValueError(f"mapping pattern checks duplicate key ({key!r})")
            found[key] = call(get, key, _ABSENT)
            if found[key] is _ABSENT:
                return False
        if not _all_match(parts, found.values(), bound):
            return False
        if rest:
            bound[rest] = others = as_dict(thing)
            for key in wanted:
                del others[key]
        return True

    return match


def instance_of(lazy_class: Lazy, parts: Sequence[Matcher], *labels: str) -> Matcher:
    """`Point(a, y=b)`, where `labels` belong to the last parts. All attributes are read before any is matched."""

    def match(thing: Any, bound: Bound) -> bool:
        if not kinds.is_a(cls := lazy_class(), type):
            raise TypeError("called match pattern must be a type")
        if not call(isinstance, thing, cls):
            return False
        found = {}
        for label in (*_positional(cls, len(parts) - len(labels)), *labels):
            if type(label) is not str and label is not _ABSENT:
                raise TypeError(f"__match_args__ elements must be strings (got {type(label).__name__})")
            if label in found:
                raise TypeError(f"{cls.__name__}() got multiple sub-patterns for attribute {label!r}")
            found[label] = thing if label is _ABSENT else call(getattr, thing, label, _ABSENT)
            if found[label] is _ABSENT:
                return False
        return _all_match(parts, found.values(), bound)

    return match


def _positional(cls: type, count: int) -> tuple[Any, ...]:
    """The attributes that so many positional parts stand for. With `_ABSENT` it is the subject, as in `int(n)`."""
    labels = call(getattr, cls, "__match_args__", _ABSENT) if count else ()
    if labels is _ABSENT:
        labels = (_ABSENT,) if cls.__flags__ & _MATCHES_ITSELF else ()
    if type(labels) is not tuple:
        raise TypeError(f"{cls.__name__}.__match_args__ must be a tuple (got {type(labels).__name__})")
    if count > len(labels):
        accepted = f"{len(labels)} positional sub-pattern{'s' * (len(labels) != 1)}"
        raise TypeError(f"{cls.__name__}() accepts {accepted} ({count} given)")
    return labels[:count]


def _is_kind(thing: Any, flag: int) -> bool:
    """Whether it is a sequence, or a mapping. Registering its class with `collections.abc` can change that."""
    cls, recorder = type(thing), current.recorder
    if recorder and kinds.is_mutable_class(cls):
        return bool(recorder.guard_query(f"the kind of `{cls.__name__}`", _has_flag, cls, flag))
    return _has_flag(cls, flag)


def _has_flag(cls: type, flag: int) -> bool:
    return bool(cls.__flags__ & flag)


def _length(thing: Any) -> int:
    return as_key(call(len, thing))
