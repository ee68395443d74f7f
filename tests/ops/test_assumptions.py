"""Run-time numbers in their canonical form compute what Python computes."""

from hypothesis import given
from hypothesis import strategies as st
from primitive_reference import evaluate

from astjit.ir.graph import Block, Graph, Return, ScalarType, Value
from astjit.ir.primitives import ARITHMETIC
from astjit.ops.assumptions import Numbers
from astjit.ops.scalars import Scalar

_NAMES = ["add", "sub", "mul", "floordiv", "mod", "min", "max"]
_TERMS = st.recursive(
    st.sampled_from("abc") | st.integers(-4, 6), lambda terms: st.tuples(st.sampled_from(_NAMES), terms, terms)
)


@given(st.tuples(st.sampled_from([*_NAMES, "eq", "ne", "lt", "ge"]), _TERMS, _TERMS), st.data())
def test_canonical_arithmetic_is_pythons(term, data):
    def compute(term, apply, variables):
        if isinstance(term, tuple):
            return apply(term[0], *(compute(part, apply, variables) for part in term[1:]))
        return variables.get(term, term)

    nodes = []
    numbers = Numbers(nodes.append)
    inputs = [Value(ScalarType(int), example) for example in (7, 12, -5)]
    atoms = {name: numbers.atom(value, natural=name != "c") for name, value in zip("abc", inputs)}
    try:
        result = numbers.value(compute(term, numbers.compute, atoms))
    except ZeroDivisionError:
        return
    actual = [data.draw(st.integers(low, 20)) for low in (0, 0, -20)]
    try:
        wanted = (0, compute(term, lambda name, *args: ARITHMETIC[name](*args), dict(zip("abc", actual))))
    except ZeroDivisionError:
        wanted = None
    assert evaluate(Graph(inputs, Block(nodes, Return(0, (result,)))), *actual) == wanted


def test_repeated_squaring_stays_small():
    numbers = Numbers([].append)
    number = numbers.atom(Value(ScalarType(int), 0))
    for _ in range(200):
        number = numbers.compute("add", numbers.compute("mul", number, number), number)
    assert isinstance(number, Scalar) and len(number.form.terms) < 20
