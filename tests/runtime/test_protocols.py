"""Python's own protocols around special methods, where the recorder stands in for them."""

import collections
import dataclasses
import math
import operator
import sys
import types

import numpy as np
import paddle
import pytest
from agreement import agree, assert_same, variants
from harness import outcome

import astjit

X = paddle.ones([3])


class Answers:
    def __init__(self, answer):
        self.answer = answer

    def give(self, *unused):
        return self.answer

    __len__ = __int__ = __float__ = __index__ = __hash__ = __repr__ = __format__ = __iter__ = give


class Declines(float):
    def __add__(self, other):
        return NotImplemented


class Reflects(int):
    def __radd__(self, other):
        return -1


class Named:
    def __rmod__(self, other):
        return type(other).__name__

    __rmul__ = __rmod__

    def __str__(self):
        return "named"


class Table(dict):
    def __eq__(self, other):
        return NotImplemented


class Shuffled(list):
    def __iter__(self):
        return iter([7, 8])


def apply(x, function, *operands):
    y = paddle.tanh(x) * 2 + 1
    result = function(*operands)
    return y, type(result).__name__, result


def matches_eager(function, *operands):
    compiled = astjit.compile(apply)
    for _ in range(4):
        assert_same(outcome(apply, X, function, *operands), outcome(compiled, X, function, *operands))
    return compiled


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("function", [len, bool, int, float, operator.index, hash, str, repr, format, iter])
@pytest.mark.parametrize("answer", [2, -1, True, 2.5, 2**70, np.int64(3), "two", paddle.to_tensor(2)], ids=type)
def test_a_builtin_converts_or_rejects_what_a_special_method_gives(function, answer):
    matches_eager(function, Answers(answer))


@pytest.mark.parametrize(("function", "answer"), [(len, 2), (len, np.int64(2)), (hash, -1), (float, 2.5), (str, "a")])
def test_that_stays_in_the_graph(function, answer):
    agree(apply, (X, function, Answers(answer)))


@pytest.mark.parametrize(
    ("function", "left", "right"),
    [
        (operator.add, Declines(1), 2.5),
        (operator.add, 2.5, Reflects(1)),
        (operator.mod, "%s", Named()),
        (operator.mul, np.float32(2), Named()),
        (operator.eq, Table(a=1), {"a": 1}),
    ],
)
def test_a_method_in_c_has_its_turn_beside_one_in_python(function, left, right):
    assert any(variant.executable for variant in variants(matches_eager(function, left, right)))


def test_a_reflected_method_that_has_no_rival_stays_in_the_graph():
    agree(apply, (X, operator.mul, 2, Named()))


def test_reversed_passes_an_overridden_iter_by():
    agree(lambda x, items: [x * item for item in reversed(items)], (X, Shuffled([1, 2, 3])))


def test_a_deferred_change_keeps_its_keywords():
    def promote(x, table):
        table.move_to_end(last=False, key="b")
        return x * 2

    compiled = astjit.compile(promote, full_graph=True)
    for _ in range(3):
        compiled(X, table := collections.OrderedDict(a=1, b=2))
        assert list(table) == ["b", "a"]
    assert variants(compiled)[0].executable


def test_auto_cast_decorates_an_inner_function():
    def outer(x):
        @paddle.amp.auto_cast(enable=False)
        def inner():
            return x * 2

        return inner()

    matches_eager(outer, X)


def test_an_import_sees_a_module_that_was_put_in_or_replaced(monkeypatch):
    def scaled(x):
        try:
            import optional_gains
            from optional_gains import second
        except ImportError:
            return paddle.tanh(x) * 2
        return paddle.tanh(x) * optional_gains.first + second

    compiled = agree(scaled, (X,))
    for gain in (3.0, 4.0):
        module = types.ModuleType("optional_gains")
        module.first = module.second = gain
        monkeypatch.setitem(sys.modules, "optional_gains", module)
        for _ in range(3):
            assert_same(scaled(X), compiled(X))


@pytest.mark.parametrize("method", [staticmethod(lambda x: x * 2), classmethod(lambda cls, x: x * 2)], ids=type)
def test_a_call_method_may_ignore_its_instance(method):
    double = type("Double", (), {"__call__": method})()
    matches_eager(double, X)
    assert_same(X * 2, astjit.compile(double)(X))


@pytest.mark.parametrize("first", [1, 2, math.nan])
def test_dataclasses_are_compared_as_this_version_of_python_does(first):
    pair = dataclasses.make_dataclass("Pair", ["first", "second"])
    left, right = pair(first, paddle.ones([])), pair(1 if first == 2 else first, paddle.ones([]))
    agree(apply, (X, operator.eq, left, right), (X, operator.eq, left, left))
