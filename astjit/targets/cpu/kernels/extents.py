"""Arithmetic on sizes that may be known only at run time, and on the positions that loops visit."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from astjit.ir.graph import Graph, Loop, ScalarType, TensorType, Value

# What a run-time size is taken to be when choosing between schedules. It never affects a result.
TYPICAL_SIZE = 64

Monomial = tuple[Value, ...]


@dataclass(frozen=True)
class Polynomial:
    """A sum of products of integer scalars. One that is constant is always a plain int instead."""

    terms: frozenset[tuple[Monomial, int]]

    def __add__(self, other: Extent) -> Extent:
        return _collect([*self.terms, *terms_of(other)])

    def __mul__(self, other: Extent) -> Extent:
        return _collect((tuple(sorted(m + n, key=id)), a * b) for m, a in self.terms for n, b in terms_of(other))

    def __sub__(self, other: Extent) -> Extent:
        return self + other * -1

    def __rsub__(self, other: Extent) -> Extent:
        return self * -1 + other

    __radd__ = __add__
    __rmul__ = __mul__


Extent = int | Polynomial
Shape = tuple[Extent, ...]


def terms_of(extent: Extent) -> Iterable[tuple[Monomial, int]]:
    return extent.terms if isinstance(extent, Polynomial) else [((), extent)]


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Extent:
    sums: dict[Monomial, int] = {}
    for monomial, factor in terms:
        sums[monomial] = sums.get(monomial, 0) + factor
    kept = frozenset(term for term in sums.items() if term[1])
    return Polynomial(kept) if any(monomial for monomial, _ in kept) else sums.get((), 0)


def product(extents: Iterable[Extent]) -> Extent:
    factors: Iterable[Any] = extents
    result: Extent = math.prod(factors)
    return result


def quotient(dividend: Extent, divisor: Extent) -> Extent | None:
    """The exact quotient, if there is one whatever the scalars are."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor if divisor and dividend % divisor == 0 else None
    if dividend == divisor:
        return 1
    (scalars, factor), *others = terms_of(divisor)
    if others or not factor:
        return None
    terms = []
    for monomial, coefficient in terms_of(dividend):
        rest = list(monomial)
        if coefficient % factor or (coefficient and any(rest.count(s) < scalars.count(s) for s in scalars)):
            return None
        for scalar in scalars if coefficient else ():
            rest.remove(scalar)
        terms.append((tuple(rest), coefficient // factor))
    return _collect(terms)


def estimate(extent: Extent) -> int:
    if isinstance(extent, int):
        return extent
    return max(2, sum(factor * TYPICAL_SIZE ** len(monomial) for monomial, factor in extent.terms))


def dense_strides(shape: Sequence[Extent]) -> Shape:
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


class Affine(NamedTuple):
    """`offset + sum(stride * i)`, where each `i` counts one loop of a nest."""

    offset: Extent
    strides: Shape

    def plus(self, other: Affine, times: Extent = 1) -> Affine:
        strides = tuple(a + b * times for a, b in zip(self.strides, other.strides))
        return Affine(self.offset + other.offset * times, strides)

    def spread(self, loops: Shape, finer: Shape) -> Affine:
        """The same positions in the same order, when `loops` are cut into the factors `finer`."""
        if loops == finer:
            return self
        pending = list(finer)
        strides: list[Extent] = []
        for extent, stride in zip(reversed(loops), reversed(self.strides)):
            covered: Extent = 1
            while covered != extent:
                strides.append(stride * covered)
                covered *= pending.pop()
        return Affine(self.offset, tuple(reversed(strides)))


class Extents:
    """The sizes in a graph's types, with products multiplied out so that reshapes can be seen through."""

    def __init__(self, graph: Graph) -> None:
        self._known: dict[Value, Extent] = {}
        self._shapes: dict[Value, Shape] = {}
        self.measured: dict[Value, tuple[Value, int]] = {}  # the scalars that must be read from an input's shape
        inputs = set(graph.inputs)
        for node in graph.nodes():
            if node.op == "size" and node.args[0] in inputs:
                size = node.args[0].tensor.shape[node.args[1]]
                if not isinstance(size, int) and size not in inputs:
                    self.measured[node.result] = (node.args[0], node.args[1])
        for block in graph.blocks():
            for node in block.nodes:
                if node.op == "size" and node.result not in self.measured:
                    self._known[node.result] = self.shape(node.args[0])[node.args[1]]
                elif node.op == "scalar.mul" and node.result.type == ScalarType(int):
                    self._known[node.result] = product(map(self.of, node.args))
                elif node.op == "scalar.floordiv" and node.result.type == ScalarType(int):
                    exact = quotient(*map(self.of, node.args))
                    self._known[node.result] = self.of(node.result) if exact is None else exact
            if isinstance(block.end, Loop):
                for param, initial in zip(block.end.params, block.end.initial):
                    if isinstance(param.type, TensorType):
                        self._shapes[param] = self.shape(initial)

    def of(self, size: Any) -> Extent:
        if not isinstance(size, Value):
            return int(size)
        return self._known[size] if size in self._known else Polynomial(frozenset({((size,), 1)}))

    def shape(self, value: Value) -> Shape:
        if value not in self._shapes:
            self._shapes[value] = tuple(map(self.of, value.tensor.shape))
        return self._shapes[value]

    def count(self, value: Value) -> Extent:
        return product(self.shape(value))
