"""Extents agree with arithmetic on integers, and have one form."""

import pickle

from hypothesis import given
from hypothesis import strategies as st

from astjit.ir.graph import Graph, ScalarType, Value
from astjit.ir.sizes import Extents, add_scalar, atom, atoms_of, evaluate, quotient

_EXTENTS = st.recursive(
    st.integers(-4, 4) | st.builds(atom, st.integers(0, 2)),
    lambda parts: st.builds(lambda a, b, c: a * b + c, parts, parts, parts),
    max_leaves=8,
)


@given(_EXTENTS, _EXTENTS, st.lists(st.integers(-9, 9), min_size=3, max_size=3))
def test_arithmetic_commutes_with_evaluation(a, b, values):
    x, y = (evaluate(extent, values.__getitem__) for extent in (a, b))
    assert [evaluate(extent, values.__getitem__) for extent in (a + b, a - b, a * b)] == [x + y, x - y, x * y]


@given(_EXTENTS, _EXTENTS)
def test_equal_extents_have_one_form(a, b):
    assert (a + b) * (a - b) == pickle.loads(pickle.dumps(a * a - b * b))
    assert type(a - a) is int


@given(_EXTENTS, _EXTENTS)
def test_a_quotient_is_found_just_when_it_is_exact(a, b):
    assert quotient(a * b, b) == (None if b == 0 else a)
    assert b in (1, -1) or quotient(a * b + 1, b) is None


def test_repeated_squaring_stays_small():
    graph = Graph([Value(ScalarType(int), 1)])
    powers = [graph.inputs[0]]
    for _ in range(20):
        powers.append(add_scalar(graph.body.nodes, "mul", powers[-1], powers[-1]))
    extents = Extents(graph)
    assert extents.of(powers[2]) == atom(0) * atom(0) * atom(0) * atom(0)
    assert max(len(atoms_of(extents.of(power))) for power in powers) <= 16
    numbers = [2 ** powers.index(each) for each in extents.atoms]
    assert [sum(numbers[at] for at in atoms_of(extents.of(power))) for power in powers] == [2**n for n in range(21)]
