"""The inputs of an exported model, as its examples and `dynamic` describe them."""

import gc
import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import paddle

from astjit.export.refusals import refusal
from astjit.runtime import kinds

Example = tuple[Any, ...]
Dynamic = Mapping[str, int | Collection[int]]

_CODE = type | ModuleType | FunctionType | BuiltinFunctionType | FrameType  # these lead to the whole program


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    shape: list[int]  # -1 where it is dynamic
    is_exercised: bool  # the examples differ on each dynamic axis

    @property
    def dynamic_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape) if size < 0]


def tensors_of(nest: Any) -> list[paddle.Tensor]:
    return [leaf for leaf in paddle.utils.flatten(nest) if isinstance(leaf, paddle.Tensor)]


def holder_of_tensors(nest: Any) -> str:
    """The class of an object in the nest, such as a dataclass, whose tensors `tensors_of` would pass over."""
    objects = (leaf for leaf in paddle.utils.flatten(nest) if not kinds.is_tensor(leaf))
    return next((type(each).__name__ for each in objects if _holds_tensor(each)), "")


def _holds_tensor(holder: Any) -> bool:
    seen, pending = set(), [holder]
    while pending:
        if kinds.is_tensor(thing := pending.pop()):
            return True
        if id(thing) not in seen and not kinds.is_a(thing, _CODE):
            seen.add(id(thing))
            pending += gc.get_referents(thing)
    return False


def fresh(example: Example) -> Example:
    """The same arguments with tensors of their own, which a call may change, rename or find to be distinct."""
    return tuple(paddle.utils.map_structure(lambda x: x.detach().clone() if kinds.is_tensor(x) else x, example))


def parameter_names(target: Any, count: int) -> list[str]:
    """The names of the target's first `count` positional arguments."""
    function = target.forward if isinstance(target, paddle.nn.Layer) else target
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        parameters = []
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    rest = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), "input")
    return [*names, *(f"{rest}_{index}" for index in range(count))][:count]


def inputs_of(names: Sequence[str], examples: Sequence[Example], dynamic: Dynamic) -> list[Input]:
    """One input for each tensor of an example. Raises ExportError if the examples do not fit together."""
    first, *others = ([pair for named in zip(names, each) for pair in _leaves(*named)] for each in examples)
    if any([name for name, _ in other] != [name for name, _ in first] for other in others):
        raise refusal(None, "the examples differ in structure", "give each the same arguments, lists and keys")

    inputs = []
    for position, (name, leaf) in enumerate(first):
        leaves = [leaf, *(other[position][1] for other in others)]
        if kinds.is_tensor(leaf):
            inputs.append(_input(name, leaves, dynamic.get(name, ())))
        elif not all(_is_same(leaf, other) for other in leaves):
            raise refusal(None, f"`{name}` differs between the examples, but is no tensor", "pass it as a tensor")
    known = [each.name for each in inputs]
    if unknown := [name for name in dynamic if name not in known]:
        raise ValueError(f"`dynamic` names {unknown[0]!r}, but the inputs are {known}")
    if len(set(known)) < len(known):
        raise refusal(None, f"two inputs would have the same name: {known}", "rename a parameter or a key")
    return inputs


def _leaves(name: str, nest: Any) -> list[tuple[str, Any]]:
    """The leaves with their names, in the order of `paddle.utils.flatten`, which sorts the keys of a dict."""
    if isinstance(nest, dict):
        items = [(key, nest[key]) for key in sorted(nest)]
    elif isinstance(nest, list | tuple):
        items = list(zip(getattr(nest, "_fields", range(len(nest))), nest))
    else:
        return [(name, nest)]
    return [pair for key, item in items for pair in _leaves(re.sub(r"\W", "_", f"{name}_{key}"), item)]


def _input(name: str, tensors: list[Any], named: int | Collection[int]) -> Input:
    first = tensors[0]
    if not all(kinds.is_tensor(each) and (each.dtype, each.ndim) == (first.dtype, first.ndim) for each in tensors):
        raise refusal(None, f"`{name}` changes its dtype or its rank between the examples", "export a model for each")
    axes = list(named) if isinstance(named, Collection) and not isinstance(named, str) else [named]
    if not all(type(axis) is int and -first.ndim <= axis < first.ndim for axis in axes):
        raise ValueError(f"`dynamic` names the axes {axes} of `{name}`, which has {first.ndim}")
    varying = {axis for axis in range(first.ndim) if len({each.shape[axis] for each in tensors}) > 1}
    chosen = varying | {axis % first.ndim for axis in axes}
    shape = [-1 if axis in chosen else size for axis, size in enumerate(first.shape)]
    return Input(name, first.dtype.name.lower(), shape, chosen == varying)


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first.dtype == second.dtype and np.array_equal(first, second, equal_nan=first.dtype.kind in "fc")
    return kinds.same(first, second)
