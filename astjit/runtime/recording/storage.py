"""What a container or an instance really holds, whatever methods its class has."""

import contextlib
from typing import Any

from astjit.runtime import kinds
from astjit.runtime.recording.context import GiveUp


def base_of(container: Any) -> Any:
    """The class of Python's own that holds the items."""
    return next(base for base in type(container).__mro__ if base.__module__ in ("builtins", "collections"))


def replace_item(container: Any, key: Any, found: Any, copy: Any) -> None:
    """Put a symbolic copy in an item's place, unless another thread has changed the item meanwhile."""
    if copy is not found:
        base: Any = dict if kinds.is_a(container, dict) else list
        with contextlib.suppress(LookupError):
            if base.__getitem__(container, key) is found:
                return base.__setitem__(container, key, copy)
        raise GiveUp


def contents(container: Any) -> list[Any]:
    """Every object that it holds, keys too."""
    items = snapshot(container)
    return [*items, *items.values()] if type(items) is dict else items


def snapshot(container: Any) -> Any:
    keys = list(base_of(container).__iter__(container))
    return {key: dict.__getitem__(container, key) for key in keys} if kinds.is_a(container, dict) else keys


def attributes(thing: Any) -> dict[str, Any]:
    """An object's `__dict__`, or an empty one. Its `__getattr__` is not asked."""
    return object.__getattribute__(thing, "__dict__") if type(thing).__dictoffset__ else {}
