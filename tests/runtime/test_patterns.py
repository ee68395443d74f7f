"""`match` in a graph: the same case, captures, reads and errors as Python's."""

import collections.abc
import types

import paddle
import pytest
from agreement import assert_same, native_calls
from harness import outcome

import astjit

X = paddle.to_tensor([1.0, -2.0, 3.0])


class Logged:
    def __init__(self, held):
        self.held, self.log = held, []


class Box(Logged):
    __match_args__ = ("first", "second")

    @property
    def first(self):
        self.log.append("first")
        return self.held[0]

    def __getattr__(self, name):
        self.log.append(name)
        if name == "second" and len(self.held) > 1:
            return self.held[1]
        raise AttributeError(name)


class Row(Logged, collections.abc.Sequence):
    def __len__(self):
        self.log.append("len")
        return len(self.held)

    def __getitem__(self, index):
        self.log.append(index)
        return self.held[index]


class Table(Logged, collections.abc.Mapping):
    __len__, __getitem__ = Row.__len__, Row.__getitem__

    def __iter__(self):
        self.log.append("iter")
        return iter(self.held)


def choose(x, thing):
    x = paddle.tanh(x) * 2
    match thing:
        case Box(0, second=None) | Row(held=[]):
            return x, "nothing"
        case Box(Box(a, b) as inner, c) if c > 1:
            return x * a + b * c, len(inner.held)
        case Box(first=paddle.Tensor(shape=[size]) as weight):
            return x * weight + size, "tensor"
        case Box(float(a) | int(a)):
            return x * a, "number"
        case [1, *_, last]:
            return x * last, "last"
        case [2, *middle, last]:
            return x * last, middle
        case [a, b]:
            return x * a - b, "pair"
        case {"gain": gain, "shift": 1, **rest}:
            return x * gain, rest
        case _:
            return x, "other"


@pytest.mark.parametrize(
    "make",
    [
        lambda n: Box([0, None]),
        lambda n: Box([Box([n, 2.5]), n]),
        lambda n: Box([X * n]),
        lambda n: Box([n / 2, 1]),
        lambda n: Box([n]),
        lambda n: Row([1, 5, n]),
        lambda n: Row([2, 5, 6, n]),
        lambda n: Row([3, n]),
        lambda n: Table({"shift": n % 2, "gain": n, "more": 7}),
        lambda n: Table({"gain": n, "more": 7}),
        lambda n: collections.deque([2, n]),
        lambda n: "ab",
    ],
)
def test_patterns_read_what_python_reads_in_its_order(make):
    compiled = astjit.compile(choose, full_graph=True)
    for n in (1, 1, 2, 3, 3, 3):
        theirs, ours = make(n), make(n)
        assert_same(choose(X, theirs), compiled(X, ours))
        assert getattr(theirs, "log", None) == getattr(ours, "log", None)
    assert native_calls(compiled)


def test_a_class_is_looked_up_and_asked_anew_in_each_call():
    class Pair:
        __match_args__ = ("a", "b")
        a, b = 2, 3
        __len__, __getitem__ = lambda _: 1, lambda _, index: [5][index]

    def first(x, thing):
        match thing:
            case [value] | space.kind(value):
                return paddle.tanh(x) * value
        return paddle.tanh(x) - 1

    def check():
        for _ in range(3):
            assert_same(outcome(first, X, Pair()), outcome(compiled, X, Pair()))

    space, compiled = types.SimpleNamespace(kind=Pair), astjit.compile(first, full_graph=True)
    check()
    assert native_calls(compiled)
    for labels in (("b",), ("c",), (), ["a"], (1,)):
        Pair.__match_args__ = labels
        check()
    for space.kind in (int, 3):
        check()
    collections.abc.Sequence.register(Pair)
    check()
