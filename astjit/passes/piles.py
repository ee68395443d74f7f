"""Lowering a list to a *pile*: memory of the run that grows, and holds the elements of the items one after another.

A list that is an input stays a list, and its members are read where they lie.
"""

from typing import Any, NamedTuple

from astjit.ir.graph import Node, ScalarType, Value
from astjit.ops import effects
from astjit.ops.builder import check
from astjit.ops.emitter import Emitter
from astjit.ops.scalars import Scalar, Shape, product
from astjit.ops.tensors import Tensor
from astjit.passes.lists import Family, axis_of, item_of


class Pile(NamedTuple):
    """What a list is while it is lowered. The items lie along the first axis of `shape`."""

    family: Family
    shape: Shape


def lower_list_node(emitter: Emitter, node: Node, family: Family, terms: Any) -> Pile | Tensor | Scalar:
    """Add the primitives of a node that makes or reads a list, and give its result."""
    if node.op in (effects.LIST, effects.APPEND):
        pile, items = (Pile(family, ()), terms) if node.op == effects.LIST else (terms[0], terms[1:])
        for item in items:
            pile = _pushed(emitter, pile, item)
        return pile

    if family.is_given:
        return _read(emitter, node, *terms)
    pile, result = terms[0], node.result.tensor
    check(result.dtype == item_of(node.args[0]).tensor.dtype, "eager gives another dtype")
    if node.op == effects.TOTAL:
        check(result.dtype != "bool", "it adds bools")
        return _piled(emitter, pile, result.dtype, (2, *result.example_shape)).sum([0]).drop(0)
    examples = list(result.example_shape)
    examples.insert(0, examples.pop(axis_of(node)))
    return _piled(emitter, pile, result.dtype, examples).move(0, axis_of(node))


def _read(emitter: Emitter, node: Node, items: Value, index: Any = None) -> Tensor | Scalar:
    """The length or a member of a list that is an input."""
    if node.op == effects.LENGTH:
        emitter.add(Node(node.op, (items,), result=node.result))
        return emitter.numbers.atom(node.result, natural=True)
    shape, index = list(node.result.tensor.shape), emitter.operand(index)
    for axis, size in enumerate(shape):
        if not isinstance(size, int):
            read = Value(ScalarType(int), size.example)
            emitter.add(Node(effects.MEMBER_SIZE, (items, index, axis), result=read))
            shape[axis] = emitter.numbers.atom(read, natural=True)
    return emitter.emit(node.op, [items, index], {}, node.result.tensor.dtype, shape)


def _pushed(emitter: Emitter, pile: Pile, item: Tensor) -> Pile:
    part = item.unsqueeze(0) if pile.family.axis is None else item.move(pile.family.axis, 0)
    length, *others = pile.shape or (0, *part.shape[1:])
    part = part.shaped((part.shape[0], *others))
    emitter.add(Node(effects.PUSH, emitter.operand((length * product(others), part)), {"pile": pile.family.number}))
    return Pile(pile.family, (length + part.shape[0], *others))


def _piled(emitter: Emitter, pile: Pile, dtype: str, examples: Any) -> Tensor:
    """The pile as a tensor. Its sizes get new names, since their examples are those of the loop's first round."""
    shape = list(map(emitter.numbers.renamed, pile.shape, examples))
    return emitter.emit(effects.PILED, [], {"pile": pile.family.number}, dtype, shape)
