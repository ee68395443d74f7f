"""The native checker gives the verdict of the Python predicates, and keeps no reference."""

import collections
import itertools
import operator
import sys
from functools import partial

import numpy as np
import paddle
import pytest

from astjit.bridge import paddle_layout
from astjit.runtime.guards import Guards
from astjit.targets import checks
from astjit.targets.cpu import checker


def emptied():
    tensor = paddle.ones([2, 3])
    tensor._clear()
    return tensor


THINGS = [
    *(None, True, 1, 1.0, 2**70, "a", [], [1, 2], ("a",), {"a": 1}, collections.OrderedDict(b=2), {1}),
    *(np.ones((2, 3), "float32"), paddle.ones([2, 3]), paddle.ones([3, 2]).T, paddle.ones([2, 0]), paddle.ones([])),
    *(
        paddle.ones([2, 3, 1], "int64"),
        paddle.create_parameter([2, 5], "float64"),
        paddle.ones([2, 3]).to_sparse_coo(2),
    ),
]
TESTS = [
    *((operator.is_, other) for other in (None, True, 1)),
    *((checks.has_class, cls) for cls in (int, dict, paddle.Tensor)),
    *((checks.equals, other) for other in (1, 1.0, 2**70, "a", [1, 2])),
    *((checks.lacks, key) for key in ("a", "b", [])),
    *((checks.has_length, length) for length in (0, 1, 2)),
    *((checks.has_dtype, dtype.value) for dtype in (paddle.float32, paddle.float64, paddle.int64)),
    *((checks.has_shape, shape) for shape in ((), (2, 3), (2, 0), (2, checks.ANY_SIZE), (2, 3, 1))),
    (checks.is_dense,),
    (checks.are_distinct, None, 1),
    (len,),
]


def table(write):
    guards = Guards.over(["x"])
    write(guards, *guards.parameters)
    return guards


def fails(check, thing):
    try:
        return check(thing) is None
    except Exception:
        return True


def native(guards):
    check = checker.compile_checker(guards.rows, guards.constants)
    assert type(check) is type(len)
    return check


@pytest.mark.parametrize("test", TESTS, ids=lambda test: f"{test[0].__name__}{test[1:]}")
def test_a_short_cut_agrees_with_its_predicate(test):
    guards = table(lambda guards, x: guards.test(x, *test))
    check = native(guards)
    for thing in THINGS:
        assert fails(check, thing) == bool(guards.examine([thing]).reasons), thing


def test_tensors_are_read_directly_on_the_versions_that_are_supported():
    assert paddle_layout.accessors()


def test_a_tensor_without_contents_fails():
    assert fails(native(table(lambda guards, x: guards.test(x, checks.has_shape, (2, 3)))), emptied())


def test_loads_give_their_values_and_a_missing_one_raises():
    guards = table(lambda guards, x: guards.load("", abs, guards.attribute(guards.item(x, "a"), "real")))
    assert native(guards)({"a": -2 + 1j}) == (-2 + 1j, -2.0, 2.0)
    assert checker._interpret(guards.rows, guards.constants, {"a": -2 + 1j}) == [-2 + 1j, -2.0, 2.0]
    for broken in ({}, {"a": "text"}, None):
        assert guards.examine([broken]).reasons
        for check in (native(guards), partial(checker._interpret, guards.rows, guards.constants)):
            with pytest.raises((KeyError, AttributeError, TypeError)):
                check(broken)


def test_no_reference_outlives_a_check():
    item = [1]
    holder = {"a": item}
    tables = [
        table(lambda guards, x, test=test: guards.test(guards.item(x, "a"), *test))
        for test in ((checks.has_length, 1), (checks.has_length, 2), (checks.is_dense,), (operator.or_, 0), (list,))
    ]
    before = sys.getrefcount(item), sys.getrefcount(holder)
    for check, _ in itertools.product(map(native, tables), range(10)):
        fails(check, holder)
    assert (sys.getrefcount(item), sys.getrefcount(holder)) == before


def test_both_checkers_count_the_same_references():
    guards = table(lambda guards, x: guards.load("", sys.getrefcount, guards.item(x, "a")))
    assert native(guards)({"a": []})[1] == checker._interpret(guards.rows, guards.constants, {"a": []})[1] == 3


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, partial(collections.defaultdict, list)])
def test_a_remembered_answer_goes_with_any_change_of_its_dict(kind):
    guards = table(lambda guards, x: (guards.item(x, "a"), guards.test(x, checks.lacks, "b")))
    check, first, second = checker.compile_checker(guards.rows, guards.constants), kind(a=[1]), kind(a=[2])
    for mapping in (first, first, second, first):
        assert check(mapping)[0] is mapping["a"]
    first["a"] = item = [3]
    before = sys.getrefcount(item)
    assert check(first)[0] is check(first)[0] is item
    assert sys.getrefcount(item) == before
    first["b"] = 0
    assert fails(check, first) and fails(check, first)
    first.clear()
    assert fails(check, first) == (not isinstance(first, collections.defaultdict))


def test_a_remembered_answer_follows_the_attributes_of_an_object():
    class Holder:
        pass

    guards = table(lambda guards, x: guards.item(guards.attribute(x, "__dict__"), "a"))
    check, holder = checker.compile_checker(guards.rows, guards.constants), Holder()
    for count in range(100):  # enough for the interpreter to specialise the store
        holder.a = [count]
        assert check(holder)[1] is holder.a
