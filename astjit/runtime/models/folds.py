"""The builtins that fold an iterable into one thing. Their state is carried by the loop that feeds them."""

import operator
import types
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from astjit.runtime import kinds
from astjit.runtime.kinds import MISSING
from astjit.runtime.models import containers, iteration, stepping
from astjit.runtime.models.dispatch import Action, call, model, plain, pure, then, truth
from astjit.runtime.models.operators import Link
from astjit.runtime.recording import lists
from astjit.runtime.recording.context import current, frames
from astjit.runtime.recording.recorder import Recorder


def _folded(recorder: Recorder, things: Any, state: list[Any], step: Callable[[Any], None]) -> Callable[[], Any]:
    """An action that takes a step for each item, and gives the first of `state`. Steps keep nothing elsewhere."""
    source: Iterable[Any] | None = None
    if stepping.can_step(recorder, things):
        source = stepping.in_rounds(stepping.stepper(recorder, things), -next(frames()).f_lineno, False, state)

    def action() -> Any:
        with recorder.gathering.feeding(id(things.gi_frame) if type(things) is types.GeneratorType else 0, state):
            for item in source or iteration.iterable(things):
                step(item)
        return state[0]

    return action


@model(list)
def listed(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Action:
    if len(args) != 1 or kwargs or not _feeds_a_list(recorder, args[0]):
        return iteration.combine(recorder, function, *args, **kwargs)
    items: list[Any] = []
    return _folded(recorder, args[0], [items], partial(call, list.append, items))


@model(list.extend, list.__iadd__)
def extended(recorder: Recorder, function: Any, items: Any, things: Any, /) -> Action:
    is_own = type(items) is list and not recorder.outside.entry(items)
    if not is_own or things is items or not _feeds_a_list(recorder, things):
        return containers.extend(recorder, function, items, things)
    fold = _folded(recorder, things, [items], partial(call, list.append, items))

    def action() -> Any:
        fold()
        return None if function is list.extend else items

    return action


def _feeds_a_list(recorder: Recorder, things: Any) -> bool:
    """Whether it may give any number of tensors."""
    may_hold_tensors = kinds.is_tensor(things) or type(things) in (list, map)
    return type(things) is types.GeneratorType or (may_hold_tensors and stepping.can_step(recorder, things))


@model(sum)
def total(recorder: Recorder, function: Any, things: Any, /, start: Any = 0) -> Action:
    def is_literal(number: Any) -> bool:
        return type(number) in (int, float, bool) and not recorder.values.get(number)

    def step(item: Any) -> None:
        if is_literal(item) and is_literal(state[0]) and (floats or float in (type(item), type(state[0]))):
            floats.append(item)  # Python's own sum of floats is compensated
            recorder.changes.note(floats)
        else:
            state[0] = call(operator.add, sum(floats, state[0]) if floats else state[0], item)
            floats.clear()

    if isinstance(start, str | bytes):
        return None
    if type(start) is int and is_literal(start) and start == 0 and (known := lists.followed(recorder, things)):
        return then(recorder, lambda: function(things), partial(lists.total, recorder, known))
    floats: list[Any] = []
    state = [start, floats]
    fold = _folded(recorder, things, state, step)

    def action() -> Any:
        result = fold()
        return sum(floats, result) if floats else result

    return action


@model(min, max, sorted)
def order(recorder: Recorder, function: Any, /, *args: Any, key: Any = None, **options: Any) -> Action:
    is_extreme = function is not sorted and key is None and bool(args)
    if is_extreme and len(args) == 2 and not options and _are_like_numbers(*args):
        return pure(recorder, function, *args)
    if is_extreme and options.keys() <= ({"default"} if len(args) == 1 else set()):
        return _extreme(recorder, function, args[0] if len(args) == 1 else args, options)
    plain(recorder, [options.get("reverse")])

    def action() -> Any:
        items = [iteration.iterable(args[0])] if len(args) == 1 else args
        return function(*items, key=lambda item: Link(item if key is None else call(key, item)), **options)

    return action


def _are_like_numbers(first: Any, second: Any) -> bool:
    return type(first) is type(second) and kinds.is_number(first)


def _extreme(recorder: Recorder, function: Any, things: Any, options: dict[str, Any]) -> Action:
    """`min` or `max`. Between numbers that is arithmetic, and no branch."""

    def step(item: Any) -> None:
        (best,) = state
        if best is not MISSING and _are_like_numbers(best, item) and current.recorder:
            state[0] = call(function, best, item)
        elif best is MISSING or truth(call(operator.gt if function is max else operator.lt, item, best)):
            state[0] = item

    state = [MISSING]
    fold = _folded(recorder, things, state, step)
    return lambda: function((), **options) if fold() is MISSING else state[0]
