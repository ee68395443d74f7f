"""Arithmetic on run-time numbers, in a canonical form so that equal sizes are the same Value.

An integer is a polynomial over *atoms*: scalar Values that cannot be looked into, such as an input's length or a
quotient. It becomes nodes only when something needs its Value. Any other number is a single atom.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from astjit.ir.graph import Node, ScalarType, Value
from astjit.ir.primitives import ARITHMETIC, COMPARISONS
from astjit.ops.scalars import Scalar, example

Monomial = tuple[int, ...]  # the numbers of the atoms that are multiplied, in descending order
Polynomial = tuple[tuple[Monomial, int], ...]  # in descending order, so the newest atom leads and a constant is last

# Larger polynomials become atoms, or a program that squares a sum in a loop would take exponential time.
MAX_TERMS = 12
MAX_DEGREE = 6


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    total: dict[Monomial, int] = {}
    for monomial, factor in terms:
        total[monomial] = total.get(monomial, 0) + factor
    return tuple(sorted((term for term in total.items() if term[1]), reverse=True))


def _subtract(a: Polynomial, b: Polynomial) -> Polynomial:
    return _collect((*a, *((monomial, -factor) for monomial, factor in b)))


def _multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    return _collect((tuple(sorted(m + n, reverse=True)), i * j) for m, i in a for n, j in b)


def _divide(a: Polynomial, b: Polynomial) -> Polynomial | None:
    """The quotient, if there is no remainder."""
    quotient = []
    while a:
        (monomial, factor), (lead, lead_factor) = a[0], b[0]
        if factor % lead_factor or Counter(lead) - Counter(monomial):
            return None
        rest = tuple(sorted((Counter(monomial) - Counter(lead)).elements(), reverse=True))
        quotient.append((rest, factor // lead_factor))
        a = _subtract(a, _multiply((quotient[-1],), b))
    return _collect(quotient)


def _form(number: Scalar | int) -> Polynomial:
    if isinstance(number, Scalar):
        return number.form
    return (((), number),) if number else ()


def _kind(number: Any) -> type:
    return number.kind if isinstance(number, Scalar) else type(number)


def _key(number: Any) -> Any:
    return number.form if isinstance(number, Scalar) else repr(number)  # `repr` tells 1 from 1.0, and 0.0 from -0.0


class Numbers:
    """What is known about the numbers on the path being lowered. New nodes go to `add`."""

    def __init__(self, add: Callable[[Node], None]) -> None:
        self._add = add
        self._atoms: list[Value] = []
        self._natural: set[int] = set()  # atoms that are never negative
        self._equalities: dict[int, tuple[Polynomial, bool]] = {}  # when this atom has that truth, the polynomial is 0
        # These two only grow along a path, so going back is dropping their last entries.
        self._known: dict[int, Any] = {}  # what replaces an atom
        self._made: dict[Any, Any] = {}
        self.epoch = 0  # changes whenever a number may have come to have another form or Value

    def mark(self) -> tuple[int, int]:
        return len(self._known), len(self._made)

    def forget_since(self, mark: tuple[int, int]) -> None:
        self.epoch += 1
        for facts, length in zip((self._known, self._made), mark):
            while len(facts) > length:
                facts.popitem()

    @property
    def atom_count(self) -> int:
        return len(self._atoms)

    def zeros_among(self, count: int) -> list[Polynomial]:
        """What has been learnt of the first so many atoms, as polynomials that are 0."""
        integers = [atom for atom in self._known if atom < count and _kind(self._known[atom]) is int]
        return [_subtract((((atom,), 1),), _form(self._known[atom])) for atom in integers]

    def expect_zero(self, form: Polynomial) -> None:
        self.expect(self.compute("eq", self._integer(form[:1]), self._integer(_subtract((), form[1:]))), True)

    def atom(self, value: Value, natural: bool = False) -> Scalar:
        assert isinstance(value.type, ScalarType)
        number = len(self._atoms)
        self._atoms.append(value)
        if natural:
            self._natural.add(number)
        return Scalar(value.type.kind, (((number,), 1),), self._example(number))

    def resolve(self, number: Any) -> Any:
        known = self._known
        if type(number) is not Scalar or not known or number.simplest_in == self.epoch:
            return number
        if all(known.keys().isdisjoint(monomial) for monomial, _ in number.form):
            number.simplest_in = self.epoch
            return number
        if number.kind is not int:
            return known[number.form[0][0][0]]
        terms: list[tuple[Monomial, int]] = []
        for monomial, factor in number.form:
            term = _form(factor)
            for atom in monomial:
                term = _multiply(term, _form(self.resolve(known[atom])) if atom in known else (((atom,), 1),))
            terms += term
        return self._integer(_collect(terms))

    def argument(self, number: Any) -> Any:
        """The constant, or else the Value."""
        number = self.resolve(number)
        return self._evaluate(number.form) if isinstance(number, Scalar) else number

    def value(self, number: Any) -> Value:
        argument = self.argument(number)
        if isinstance(argument, Value):
            return argument
        value = Value(ScalarType(type(argument)), argument)
        self._add(Node("scalar.constant", (argument,), result=value))
        return value

    def compute(self, name: str, *operands: Any, recorded: Value | None = None) -> Any:
        """`recorded` is the result that the program itself got, if it is the program's own arithmetic."""
        operands = tuple(map(self.resolve, operands))
        if not any(isinstance(operand, Scalar) for operand in operands):
            return ARITHMETIC[name](*operands)
        if name in ("int", "float", "bool") and operands[0].kind is ARITHMETIC[name]:
            return operands[0]
        if all(_kind(operand) is int for operand in operands):
            simpler = self._simplify(name, *operands)
            if simpler is not None:
                return simpler
        return self._call(name, operands, recorded)

    def expect(self, number: Any, constant: Any) -> None:
        number = self.resolve(number)
        if isinstance(number, Scalar) or number != constant:
            self._add(Node("expect", (self.value(number), constant)))
            self.learn(number, constant)

    def learn(self, number: Any, constant: Any) -> None:
        """From here on the number equals the constant."""
        number = self.resolve(number)
        if not isinstance(number, Scalar) or _kind(constant) is not number.kind:
            return
        if number.kind is int:
            self._solve(_subtract(number.form, _form(constant)))
        elif number.kind is bool or constant != 0:  # a zero's sign stays unknown
            atom = number.form[0][0][0]
            self._replace(atom, constant)
            difference, truth = self._equalities.get(atom, ((), None))
            if truth is constant:
                self._solve(_form(self.resolve(self._integer(difference))))

    def _solve(self, zero: Polynomial) -> None:
        """Express the newest atom by the older ones, where that needs no division."""
        if not zero or len(zero[0][0]) != 1:
            return
        ((atom,), lead), rest = zero[0], zero[1:]
        if all(factor % lead == 0 for _, factor in rest):
            self._replace(atom, self._integer(tuple((monomial, -factor // lead) for monomial, factor in rest)))

    def _replace(self, atom: int, number: Any) -> None:
        self._known[atom] = number
        self.epoch += 1

    def _example(self, atom: int) -> Any:
        value = self._atoms[atom]
        return value.type.kind(1) if value.example is None else value.example  # type: ignore[union-attr]

    def _integer(self, form: Polynomial) -> Scalar | int:
        total = sum(factor * math.prod(map(self._example, monomial)) for monomial, factor in form)
        return Scalar(int, form, total) if form and form[0][0] else total

    def _is_natural(self, form: Polynomial) -> bool:
        return all(factor > 0 and self._natural.issuperset(monomial) for monomial, factor in form)

    def _simplify(self, name: str, a: Any, b: Any = None, *more: Any) -> Any:
        """An operation on integers as a polynomial or a constant, or None."""
        if b is None:
            if name == "bool":
                return self.compute("ne", a, 0)
            if name == "neg":
                return self.compute("sub", 0, a)
            return a if name in ("floor", "ceil") or (name == "abs" and self._is_natural(a.form)) else None
        left, right = _form(a), _form(b)
        if name in ("add", "sub", "mul"):
            form = _collect(left + right) if name == "add" else (_subtract if name == "sub" else _multiply)(left, right)
            is_small = len(form) <= MAX_TERMS and all(len(monomial) <= MAX_DEGREE for monomial, _ in form)
            return self._integer(form) if is_small else None
        if name in ("floordiv", "mod") and right:
            return self._simplify_division(name, a, b)
        if more or (name not in COMPARISONS and name not in ("min", "max")):
            return None
        for sign, difference in ((1, _subtract(left, right)), (-1, _subtract(right, left))):
            if self._is_natural(difference):
                if name in ("min", "max"):
                    return a if (name == "max") == (sign == 1) else b
                # The difference may be anything from its constant term upwards.
                least = difference[-1][1] if difference and not difference[-1][0] else 0
                outcomes = {ARITHMETIC[name](sign * gap, 0) for gap in ((least, least + 1) if difference else (0,))}
                return outcomes.pop() if len(outcomes) == 1 else None
        return None

    def _simplify_division(self, name: str, a: Any, b: Any) -> Any:
        quotient = _divide(_form(a), _form(b))
        if quotient is not None and example(b) != 0:
            self.expect(self.compute("ne", b, 0), True)
            return self._integer(quotient) if name == "floordiv" else 0
        if name == "floordiv" and isinstance(b, int) and b > 0:
            # (k * b + r) // b is k + r // b, which gives the sizes after different paddings one atom.
            whole = self._integer(_collect((monomial, factor // b) for monomial, factor in a.form))
            rest = self._integer(_collect((monomial, factor % b) for monomial, factor in a.form))
            return self.compute("add", whole, self._call(name, (rest, b)) if isinstance(rest, Scalar) else 0)
        return None

    def _call(self, name: str, operands: tuple[Any, ...], recorded: Value | None = None) -> Any:
        key = (name, *map(_key, operands))
        if key not in self._made:
            outcome = ARITHMETIC[name](*map(example, operands)) if recorded is None else recorded.example
            value = Value(ScalarType(type(outcome)) if recorded is None else recorded.type, outcome)
            self._add(Node(f"scalar.{name}", tuple(map(self.argument, operands)), result=value))
            on_integers = all(_kind(operand) is int for operand in operands)
            natural = [on_integers and self._is_natural(_form(operand)) for operand in operands]
            is_natural = any(natural) if name == "max" else all(natural) and name in ("floordiv", "mod", "min")
            self._made[key] = self.atom(value, is_natural)
            if on_integers and name in ("eq", "ne"):
                self._equalities[len(self._atoms) - 1] = (_subtract(*map(_form, operands)), name == "eq")
        return self.resolve(self._made[key])

    def _evaluate(self, form: Polynomial) -> Any:
        (monomial, factor), rest = form[0], form[1:]
        if not rest and not monomial:
            return factor
        if not rest and factor == 1 and len(monomial) == 1:
            return self._atoms[monomial[0]]
        if form not in self._made:
            if rest:
                name, parts = "add", (form[:1], rest)
            elif factor != 1:
                name, parts = "mul", (((monomial, 1),), _form(factor))
            else:
                name, parts = "mul", (((monomial[:1], 1),), ((monomial[1:], 1),))
            value = Value(ScalarType(int), example(self._integer(form)))
            self._add(Node(f"scalar.{name}", tuple(map(self._evaluate, parts)), result=value))
            self._made[form] = value
        return self._made[form]
