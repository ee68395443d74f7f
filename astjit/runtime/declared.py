"""`compile(dynamic=...)`: the sizes that are inputs of a graph from its first recording, before any is seen to change.

The declaration speaks of the target's arguments. A region that follows an eager statement also takes tensors that were
computed from them, and nothing tells which of their sizes follow. So all of those may vary.
"""

import dataclasses
import inspect
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from astjit.runtime import kinds
from astjit.runtime.guards import Varied
from astjit.runtime.recording.outside import MAX_ITEMS

Axes = Mapping[str, tuple[int, ...]]  # by the names that `export` gives its inputs
Path = tuple[Any, ...]  # a variable's name, and the keys that lead from it into containers

_MAX_DEPTH = 8


class _Current(threading.local):
    call: "tuple[Declaration, tuple[Any, ...], dict[str, Any]] | None" = None


_current = _Current()


class Declaration:
    """Finds the named axes among the arguments of a target's calls."""

    def __init__(self, axes: Axes, function: Callable[..., Any]) -> None:
        self._axes = axes
        self._is_checked = False
        try:
            self._signature = inspect.signature(function)
        except ValueError:
            self._signature = inspect.signature(lambda *input, **keywords: None)

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call of the target, whose arguments any recording can then find."""
        if not self._is_checked:
            self._check(self._named(args, kwargs))
        outer = _current.call
        try:
            _current.call = self, args, kwargs
            return function(*args, **kwargs)
        finally:
            _current.call = outer

    def axes_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[int, list[int]]:
        """The declared axes of each tensor among the arguments, by its id."""
        found: dict[int, list[int]] = {}
        for name, leaf in self._named(args, kwargs).items():
            if kinds.is_tensor_or_array(leaf):
                rank = len(leaf.shape)
                found.setdefault(id(leaf), []).extend(axis % rank for axis in self._axes.get(name, ()) if rank)
        return found

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The leaves of the arguments, or none if they do not fit, which the call itself will report."""
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError:
            return {}
        bound.apply_defaults()
        variables: dict[str, Any] = {}
        for name, given in bound.arguments.items():
            is_keywords = self._signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            variables.update(given if is_keywords else {name: given})
        return {re.sub(r"\W", "_", "_".join(map(str, path))): leaf for path, leaf in leaves_by_path(variables.items())}

    def _check(self, leaves: dict[str, Any]) -> None:
        """Raise ValueError for a name or an axis that the arguments lack. What is None may hold tensors later."""
        if not leaves:
            return
        tensors = {name: leaf for name, leaf in leaves.items() if kinds.is_tensor_or_array(leaf)}
        absent = tuple(f"{name}_" for name, leaf in leaves.items() if leaf is None)
        for name, axes in self._axes.items():
            if name in tensors:
                rank = len(tensors[name].shape)
                if not all(-rank <= axis < rank for axis in axes):
                    raise ValueError(f"`dynamic` names the axes {list(axes)} of `{name}`, which has {rank}")
            elif not f"{name}_".startswith(absent):
                raise ValueError(f"`dynamic` names {name!r}, but the inputs are {list(tensors)}")
        self._is_checked = True


def free_axes(inputs: Iterable[tuple[str, Any]], dynamic: Axes | bool) -> dict[int, Iterable[int]]:
    """The axes that may vary of each tensor that a region's named inputs hold, by its id."""
    declared = {}
    if dynamic is not True and _current.call:
        declaration, args, kwargs = _current.call
        declared = declaration.axes_of(args, kwargs)
    return {id(tensor): declared.get(id(tensor), range(len(tensor.shape))) for tensor in _tensors(inputs)}


def sizes_among(inputs: Iterable[tuple[str, Any]], variables: Mapping[str, Any]) -> Iterator[Varied]:
    """The numbers in a region's inputs that an earlier statement may have read from the shape of a variable."""
    sizes = {size for tensor in _tensors(variables.items()) for size in tensor.shape}
    for (name, *keys), leaf in leaves_by_path(inputs):
        if type(leaf) is int and leaf in sizes:
            yield name + "".join(f"[{key!r}]" for key in keys), None


def tensors_among(inputs: Iterable[tuple[str, Any]]) -> dict[Path, Any]:
    """The tensors that a region's named inputs hold, less any weights."""
    return {path: leaf for path, leaf in leaves_by_path(inputs) if kinds.is_tensor(leaf) and not leaf.persistable}


def carried_axes(tensors: Mapping[Path, Any], before: Mapping[Path, list[int]]) -> dict[int, Iterable[int]]:
    """The axes that are about to keep changing, by each tensor's id, given the shapes at the last recording.

    A new tensor that has the length which another has just left behind is taken for state that the calls carry, such as
    a decoder's cache after its prompt. Waiting to see that grow would cost a recording that serves no call.
    """
    changed: dict[Path, list[int]] = {}
    for path, tensor in tensors.items():
        if path in before and len(before[path]) == len(tensor.shape):
            changed[path] = [axis for axis, size in enumerate(tensor.shape) if size != before[path][axis]]
    lengths = {before[path][axis] for path, axes in changed.items() for axis in axes} - {0, 1}
    new = ((path, tensor.shape) for path, tensor in tensors.items() if path not in before)
    found = {path: [axis for axis, size in enumerate(shape) if size in lengths] for path, shape in new}
    carried = {path: axes for path, axes in found.items() if len(axes) == 1}  # of two, either may be a coincidence
    chosen = changed | carried if carried else {}
    return {id(tensors[path]): [at for at in axes if tensors[path].shape[at] > 1] for path, axes in chosen.items()}


def _tensors(variables: Iterable[tuple[str, Any]]) -> Iterator[Any]:
    """The tensors and arrays that the variables hold, less any weights."""
    leaves = (leaf for _, leaf in leaves_by_path(variables))
    return (leaf for leaf in leaves if kinds.is_array(leaf) or (kinds.is_tensor(leaf) and not leaf.persistable))


def leaves_by_path(variables: Iterable[tuple[str, Any]]) -> Iterator[tuple[Path, Any]]:
    """What the variables hold, through containers that may be huge or cyclic. An empty one counts as None."""

    def walk(path: Path, thing: Any) -> Iterator[tuple[Path, Any]]:
        parts = _parts(thing) if len(path) < _MAX_DEPTH else None
        if not parts:
            yield path, thing if parts is None else None
        for key, part in parts or ():
            yield from walk((*path, key), part)

    return (leaf for name, thing in variables for leaf in islice(walk((name,), thing), MAX_ITEMS))


def _parts(thing: Any) -> list[tuple[Any, Any]] | None:
    """The keys and items of a container, read without running any of the user's code. None for anything else."""
    if kinds.is_a(thing, dict):
        return [(key, item) for key, item in islice(dict.items(thing), MAX_ITEMS) if type(key) in (str, int)]
    if kinds.is_a(thing, list | tuple):
        items = (list if kinds.is_a(thing, list) else tuple).__iter__(thing)
        fields = kinds.lookup(type(thing), "_fields")
        return list(zip(fields if type(fields) is tuple else range(MAX_ITEMS), items))
    if dataclasses.is_dataclass(type(thing)) and type(thing).__dictoffset__:
        return list(object.__getattribute__(thing, "__dict__").items())
    return None
