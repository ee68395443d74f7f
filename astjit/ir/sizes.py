"""The algebra of sizes that may be known only at run time.

An *extent* is an int, or a polynomial over numbered *atoms*: integers that cannot be looked into, such as an input's
length. Each user of the algebra keeps its own list of what the atoms stand for. So an extent is plain data, and its
terms come in the same order in every process.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from typing import Any

from astjit.ir.graph import Graph, Loop, Node, ScalarType, TensorType, Value
from astjit.ir.primitives import ARITHMETIC

Term = tuple[tuple[int, ...], int]  # the atoms that are multiplied, in descending order, and their factor

_TYPICAL_SIZE = 64
_REMEMBERED = 4096  # sums and products; a graph has few different ones, and asks for them at every node
_MOST_FACTORS = 16  # a longer product stays an atom, or a number that is squared again and again would fill the memory


@dataclass(frozen=True)
class Polynomial:
    """A sum of products of atoms. One that is constant is always a plain int instead."""

    terms: tuple[Term, ...]  # in descending order, so the newest atom leads and a constant is last

    def __add__(self, other: Extent) -> Extent:
        return self if other == 0 else _sum(self.terms, terms_of(other))

    def __mul__(self, other: Extent) -> Extent:
        return other and (self if other == 1 else _product(self.terms, terms_of(other)))

    def __sub__(self, other: Extent) -> Extent:
        return self + other * -1

    def __rsub__(self, other: Extent) -> Extent:
        return self * -1 + other

    __radd__ = __add__
    __rmul__ = __mul__


Extent = int | Polynomial
Shape = tuple[Extent, ...]
product: Callable[[Iterable[Any]], Extent] = math.prod


def atom(number: int) -> Polynomial:
    return Polynomial((((number,), 1),))


def terms_of(extent: Extent) -> tuple[Term, ...]:
    return extent.terms if isinstance(extent, Polynomial) else (((), extent),) if extent else ()


def atoms_of(*extents: Extent) -> list[int]:
    return [number for extent in extents for atoms, _ in terms_of(extent) for number in atoms]


def collect(terms: Iterable[Term]) -> Extent:
    """The sum of some terms, in canonical form."""
    sums: dict[tuple[int, ...], int] = {}
    for atoms, factor in terms:
        sums[atoms] = sums.get(atoms, 0) + factor
    kept = sorted([term for term in sums.items() if term[1]], reverse=True)
    return Polynomial(tuple(kept)) if kept and kept[0][0] else sums.get((), 0)


@lru_cache(_REMEMBERED)
def _sum(left: tuple[Term, ...], right: tuple[Term, ...]) -> Extent:
    return collect(left + right)


@lru_cache(_REMEMBERED)
def _product(left: tuple[Term, ...], right: tuple[Term, ...]) -> Extent:
    return collect((tuple(sorted(m + n, reverse=True)), a * b) for m, a in left for n, b in right)


def evaluate(extent: Extent, value_of: Callable[[int], Any], add: Any = operator.add, mul: Any = operator.mul) -> Any:
    """Compute an extent from the values of its atoms, in any arithmetic: of numbers, extents, nodes or registers."""
    if isinstance(extent, int):
        return extent
    terms = ([*map(value_of, atoms), *([] if atoms and factor == 1 else [factor])] for atoms, factor in extent.terms)
    return reduce(add, [reduce(mul, factors) for factors in terms])


def estimate(extent: Extent) -> int:
    """A typical value of an extent, for choosing between schedules. It never affects a result."""
    if isinstance(extent, int):
        return extent
    return max(2, sum(factor * _TYPICAL_SIZE ** len(atoms) for atoms, factor in extent.terms))


def quotient(dividend: Extent, divisor: Extent) -> Extent | None:
    """The exact quotient, if there is one whatever the atoms are."""
    if divisor == 0:
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    lead_atoms, lead_factor = terms_of(divisor)[0]
    terms = []
    while dividend != 0:
        atoms, factor = terms_of(dividend)[0]
        if factor % lead_factor or any(atoms.count(number) < lead_atoms.count(number) for number in lead_atoms):
            return None
        rest = list(atoms)
        for number in lead_atoms:
            rest.remove(number)
        terms.append((tuple(rest), factor // lead_factor))
        dividend -= collect(terms[-1:]) * divisor
    return collect(terms)


def dense_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def refine(first: Shape, second: Shape) -> list[Shape] | None:
    """Each extent of `first`, cut into factors so that every extent of `second` is a run of them too."""
    pending = list(second)
    cuts = []
    for extent in reversed(first):
        factors: list[Extent] = []
        while extent != 1:
            if not pending:
                return None
            other = pending.pop()
            if (rest := quotient(extent, other)) is not None:
                factors.insert(0, other)
                extent = rest
            elif (rest := quotient(other, extent)) is not None:
                factors.insert(0, extent)
                pending.append(rest)
                extent = 1
            else:
                return None
        cuts.append(tuple(factors))
    return None if pending else cuts[::-1]


def add_scalar(nodes: list[Node], name: str, *operands: int | Value) -> Value:
    """Append the node `scalar.<name>` of these integers, and give its result."""
    example = ARITHMETIC[name](*(x.example or 0 if isinstance(x, Value) else x for x in operands))
    nodes.append(Node(f"scalar.{name}", operands, result=Value(ScalarType(type(example)), example)))
    return nodes[-1].result


class Extents:
    """The sizes in a lowered graph as extents, with products multiplied out so that reshapes can be seen through."""

    def __init__(self, graph: Graph) -> None:
        self.atoms: list[Value] = []
        self.measured: dict[Value, tuple[Value, int]] = {}  # the scalars that must be read from an input's shape
        self._known: dict[Value, Extent] = {}
        self._shapes: dict[Value, Shape] = {}
        inputs = set(graph.inputs)
        for block in graph.blocks():
            for node in block.nodes:
                if node.op == "size":
                    tensor, axis = node.args
                    size = tensor.tensor.shape[axis]
                    if tensor in inputs and not (isinstance(size, int) or size in inputs):
                        self.measured[node.result] = tensor, axis
                    else:
                        self._known[node.result] = self.shape(tensor)[axis]
                elif node.op in ("scalar.mul", "scalar.floordiv") and all(map(_is_integer, node.args)):
                    exact = (operator.mul if node.op == "scalar.mul" else quotient)(*map(self.of, node.args))
                    if exact is not None and len(atoms_of(exact)) <= _MOST_FACTORS:
                        self._known[node.result] = exact
            if isinstance(block.end, Loop):
                for param, initial in zip(block.end.params, block.end.initial):
                    if isinstance(param.type, TensorType):
                        self._shapes[param] = self.shape(initial)

    def of(self, size: Any) -> Extent:
        """The extent of an int or a scalar Value."""
        if not isinstance(size, Value):
            return int(size)
        if size not in self._known:
            self._known[size] = atom(len(self.atoms))
            self.atoms.append(size)
        return self._known[size]

    def shape(self, value: Value) -> Shape:
        if value not in self._shapes:
            self._shapes[value] = tuple(map(self.of, value.tensor.shape))
        return self._shapes[value]

    def count(self, value: Value) -> Extent:
        return product(self.shape(value))

    def scalars(self, value: Value) -> list[Value]:
        """The scalar Values that a tensor's shape is computed from."""
        return [self.atoms[number] for number in atoms_of(*self.shape(value))]

    def as_size(self, extent: Any, nodes: list[Node]) -> Any:
        """A polynomial as a scalar Value, which nodes appended to `nodes` compute. Any other size stays as it is."""
        if not isinstance(extent, Polynomial):
            return extent
        size = evaluate(extent, self.atoms.__getitem__, *(partial(add_scalar, nodes, name) for name in ("add", "mul")))
        self._known[size] = extent
        return size


def _is_integer(operand: Any) -> bool:
    return operand.type == ScalarType(int) if isinstance(operand, Value) else type(operand) is int
