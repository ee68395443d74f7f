"""What lowering knows about run-time numbers, which it keeps in a canonical form so that equal sizes are one Value.

An integer is an extent of `ir.sizes`, whose atoms are scalar Values such as an input's length or a quotient. It becomes
nodes only when something needs its Value. Any other number is a single atom.
"""

from collections.abc import Callable
from typing import Any

from astjit.ir.graph import Node, ScalarType, Value
from astjit.ir.primitives import ARITHMETIC, COMPARISONS
from astjit.ir.sizes import Extent, Polynomial, atom, atoms_of, collect, evaluate, quotient, terms_of
from astjit.ops.scalars import Scalar, example, extent_of

# Larger polynomials become atoms, or a program that squares a sum in a loop would take exponential time.
_MOST_TERMS = 12
_HIGHEST_DEGREE = 6


def _kind(number: Any) -> type:
    return number.kind if isinstance(number, Scalar) else type(number)


class Numbers:
    """What is known about the numbers on the path being lowered. New nodes go to `add`."""

    def __init__(self, add: Callable[[Node], None]) -> None:
        self._add = add
        self.atoms: list[Value] = []
        self._natural: set[int] = set()  # atoms that are never negative
        self._equalities: dict[int, tuple[Extent, bool]] = {}  # when this atom has that truth, the extent is 0
        # These two only grow along a path, so going back is dropping their last entries.
        self._known: dict[int, Any] = {}  # what replaces an atom
        self._made: dict[Any, Any] = {}
        self.epoch = 0  # changes whenever a number may have come to have another form or Value

    def mark(self) -> tuple[int, int]:
        """The point that `forget_since` goes back to."""
        return len(self._known), len(self._made)

    def forget_since(self, mark: tuple[int, int]) -> None:
        self.epoch += 1
        for facts, length in zip((self._known, self._made), mark):
            while len(facts) > length:
                facts.popitem()

    def zeros_among(self, count: int) -> list[Extent]:
        """What has been learnt of the first so many atoms, as extents that are 0."""
        return [atom(at) - extent_of(known) for at, known in self._known.items() if at < count and _kind(known) is int]

    def expect_zero(self, form: Extent) -> None:
        """Make the run exit unless the extent is 0."""
        lead = collect(terms_of(form)[:1])
        self.expect(self.compute("eq", self._integer(lead), self._integer(lead - form)), True)

    def atom(self, value: Value, natural: bool = False) -> Scalar:
        """Add a number of which nothing is known, except that a `natural` one is never negative."""
        assert isinstance(value.type, ScalarType)
        number = len(self.atoms)
        self.atoms.append(value)
        if natural:
            self._natural.add(number)
        return Scalar(value.type.kind, atom(number), self._example(number))

    def renamed(self, number: Scalar | int, example: Any) -> Scalar:
        """An equal number that has another example. Nothing else is known of it, but for the sign of an integer."""
        kind = _kind(number)
        value = Value(ScalarType(kind), example)
        self._add(Node(f"scalar.{kind.__name__}", (self.argument(number),), result=value))
        return self.atom(value, kind is int and self._is_natural(extent_of(number)))

    def resolve(self, number: Any) -> Any:
        """The number in its simplest form, by what has been learnt."""
        known = self._known
        if type(number) is not Scalar or not known or number.simplest_in == self.epoch:
            return number
        if known.keys().isdisjoint(atoms := atoms_of(number.form)):
            number.simplest_in = self.epoch
            return number
        if number.kind is not int:
            return known[atoms[0]]
        form = evaluate(number.form, lambda at: extent_of(self.resolve(known[at])) if at in known else atom(at))
        return self._integer(form)

    def argument(self, number: Any) -> Any:
        """The number as a node takes it: a constant, or else a Value."""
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
        """Apply Python's operation `name`. `recorded` is its result in the program, if it is the program's own."""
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
        """Make the run exit unless the number equals the constant."""
        number = self.resolve(number)
        if isinstance(number, Scalar) or number != constant:
            self._add(Node("expect", (self.value(number), constant)))
            self.learn(number, constant)

    def learn(self, number: Any, constant: Any) -> None:
        """Assume for the rest of the path that the number equals the constant."""
        number = self.resolve(number)
        if not isinstance(number, Scalar) or _kind(constant) is not number.kind:
            return
        if number.kind is int:
            self._solve(number.form - extent_of(constant))
        elif number.kind is bool or constant != 0:  # a zero's sign stays unknown
            (at,) = atoms_of(number.form)
            self._replace(at, constant)
            difference, truth = self._equalities.get(at, (0, None))
            if truth is constant:
                self._solve(extent_of(self.resolve(self._integer(difference))))

    def _solve(self, zero: Extent) -> None:
        """Express the newest atom by the older ones, where that needs no division."""
        if isinstance(zero, Polynomial):
            (atoms, factor), *rest = zero.terms
            if len(atoms) == 1 and (solution := quotient(collect(rest), -factor)) is not None:
                self._replace(atoms[0], self._integer(solution))

    def _replace(self, at: int, number: Any) -> None:
        self._known[at] = number
        self.epoch += 1

    def _example(self, at: int) -> Any:
        value = self.atoms[at]
        return value.type.kind(1) if value.example is None else value.example  # type: ignore[union-attr]

    def _integer(self, form: Extent) -> Scalar | int:
        return form if isinstance(form, int) else Scalar(int, form, evaluate(form, self._example))

    def _is_natural(self, form: Extent) -> bool:
        return all(factor > 0 and self._natural.issuperset(atoms) for atoms, factor in terms_of(form))

    def _simplify(self, name: str, a: Any, b: Any = None, *more: Any) -> Any:
        """An operation on integers as a polynomial or a constant, or None."""
        if b is None:
            if name == "bool":
                return self.compute("ne", a, 0)
            if name == "neg":
                return self.compute("sub", 0, a)
            return a if name in ("floor", "ceil") or (name == "abs" and self._is_natural(a.form)) else None
        left, right = extent_of(a), extent_of(b)
        if name in ("add", "sub", "mul"):
            terms = terms_of(form := ARITHMETIC[name](left, right))
            is_small = len(terms) <= _MOST_TERMS and all(len(atoms) <= _HIGHEST_DEGREE for atoms, _ in terms)
            return self._integer(form) if is_small else None
        if name in ("floordiv", "mod") and right:
            return self._simplify_division(name, a, b)
        if more or (name not in COMPARISONS and name not in ("min", "max")):
            return None
        for sign, difference in ((1, left - right), (-1, right - left)):
            if self._is_natural(difference):
                if name in ("min", "max"):
                    return a if (name == "max") == (sign == 1) else b
                # The difference may be anything from its constant term upwards.
                least = dict(terms_of(difference)).get((), 0)
                outcomes = {ARITHMETIC[name](sign * gap, 0) for gap in ((least, least + 1) if difference else (0,))}
                return outcomes.pop() if len(outcomes) == 1 else None
        return None

    def _simplify_division(self, name: str, a: Any, b: Any) -> Any:
        exact = quotient(extent_of(a), extent_of(b))
        if exact is not None and example(b) != 0:
            self.expect(self.compute("ne", b, 0), True)
            return self._integer(exact) if name == "floordiv" else 0
        if name == "floordiv" and isinstance(b, int) and b > 0:
            # (k * b + r) // b is k + r // b, which gives the sizes after different paddings one atom.
            whole = self._integer(collect((atoms, factor // b) for atoms, factor in a.form.terms))
            rest = self._integer(collect((atoms, factor % b) for atoms, factor in a.form.terms))
            return self.compute("add", whole, self._call(name, (rest, b)) if isinstance(rest, Scalar) else 0)
        return None

    def _call(self, name: str, operands: tuple[Any, ...], recorded: Value | None = None) -> Any:
        # `repr` tells 1 from 1.0, and 0.0 from -0.0.
        key = (name, *(operand.form if isinstance(operand, Scalar) else repr(operand) for operand in operands))
        if key not in self._made:
            outcome = ARITHMETIC[name](*map(example, operands)) if recorded is None else recorded.example
            value = Value(ScalarType(type(outcome)) if recorded is None else recorded.type, outcome)
            self._add(Node(f"scalar.{name}", tuple(map(self.argument, operands)), result=value))
            on_integers = all(_kind(operand) is int for operand in operands)
            natural = [on_integers and self._is_natural(extent_of(operand)) for operand in operands]
            is_natural = any(natural) if name == "max" else all(natural) and name in ("floordiv", "mod", "min")
            self._made[key] = self.atom(value, is_natural)
            if on_integers and name in ("eq", "ne"):
                self._equalities[len(self.atoms) - 1] = (extent_of(operands[0]) - extent_of(operands[1]), name == "eq")
        return self.resolve(self._made[key])

    def _evaluate(self, form: Extent) -> Any:
        """The constant or the Value of an extent. Each part of it is computed once on a path."""
        if isinstance(form, int):
            return form
        (atoms, factor), *rest = form.terms
        if not rest and factor == 1 and len(atoms) == 1:
            return self.atoms[atoms[0]]
        if form not in self._made:
            if rest:
                name, parts = "add", (collect([(atoms, factor)]), collect(rest))
            elif factor != 1:
                name, parts = "mul", (collect([(atoms, 1)]), factor)
            else:
                name, parts = "mul", (atom(atoms[0]), collect([(atoms[1:], 1)]))
            value = Value(ScalarType(int), example(self._integer(form)))
            self._add(Node(f"scalar.{name}", tuple(map(self._evaluate, parts)), result=value))
            self._made[form] = value
        return self._made[form]
