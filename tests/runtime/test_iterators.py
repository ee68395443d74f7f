"""Iterators are Python's own, and call the user's methods just when Python's would."""

import collections
import copy
import itertools
import operator
import pickle

import paddle
import pytest
from agreement import assert_same, load, ran_natively
from harness import outcome

import astjit


class Indexed:
    def __init__(self, log):
        self.log = log

    def __len__(self):
        self.log.append("len")
        return 3

    def __getitem__(self, index):
        self.log.append(index)
        return [10, 20, 30][index]


class Iterable(Indexed):
    def __iter__(self):
        self.log.append("iter")
        return iter([1, 2])


class NoIterator:
    def __iter__(self):
        return [1, 2]


class Stumbling:
    """It goes on after it has raised, and after it has ended."""

    count = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.count += 1
        if self.count in (2, 4):
            raise ValueError if self.count == 2 else StopIteration("ended")
        return self.count


def attempts(source):
    found = []
    for _ in range(5):
        try:
            found.append(next(source))
        except (ValueError, StopIteration) as error:
            found.append(error.args)
    return found


def delegating(source):
    yield (yield from source)


WHOLE = [
    "[type(iter(each)).__name__ for each in (x, x.numpy(), Indexed(log))]",
    "[type(reversed(each)).__name__ for each in (x, Indexed(log))]",
    "list(reversed(Indexed(log))), list(reversed(x))",
    "list(Indexed(log)), tuple(Iterable(log)), [*Iterable(log)], sorted(Indexed(log))",
    "[log.append(item) for item in itertools.chain(Iterable(log), Iterable(log))]",
    "attempts(map(abs, Stumbling())), attempts(enumerate(Stumbling()))",
    "list(delegating(ending))",
    "[(a, b, c) for (a, b), c in [(x, 1)]]",
]
OTHERS = [
    "list(NoIterator())",
    "list(copy.copy(iter(x))), list(copy.copy(reversed(Indexed(log))))",
    "operator.length_hint(iter(x)), operator.length_hint(iter(Indexed(log)))",
    "list(pickle.loads(pickle.dumps(iter(x.numpy()))))",
]


@pytest.mark.parametrize("expression", WHOLE + OTHERS)
def test_matches_python(expression):
    text = f"""
def run(x):
    log, ending = [], Stumbling()
    ending.count = 2
    y = paddle.exp(x) * 2 + 1
    return y, ({expression}), log
"""
    modules = {"copy": copy, "itertools": itertools, "operator": operator, "pickle": pickle}
    function, x = load(text, **globals() | modules)["run"], paddle.randn([2, 3])
    compiled = astjit.compile(function, full_graph=expression in WHOLE)
    for _ in range(4):
        assert_same(outcome(function, x), outcome(compiled, x))
    assert ran_natively(compiled) or expression in OTHERS


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize(
    ("start", "statement"),
    [
        ("[1]", "held.extend(k for k in (2, 1, 2) if k not in held)"),
        ("[1]", "held += map(lambda k: held[-1] + k, (1, 2, 3))"),
        ("[1]", "held.extend(Stumbling())"),
        ("[1]", "held.extend(Indexed(held))"),
        ("[1]", "held.remove(1, 0)"),
        ("deque([1])", "held.extend(k for k in (2, 1, 2) if k not in held)"),
        ("deque([1])", "held.extendleft(held[0] + k for k in (1, 2, 3))"),
        ("{0: 1}", "held.update((k, held.get(k - 1, 0) + 1) for k in (1, 2, 3))"),
        ("{0: 1}", "held.update([(1, 2), (3,)])"),
        ("{0}", "held.update(k for k in (1, 2, 3) if k - 1 in held)"),
        ("{0}", "held.update(held, Stumbling())"),
    ],
)
def test_a_container_gains_each_item_before_the_next_is_taken(start, statement, is_own):
    text = f"""
def make():
    return {start}

def run(x, held):
    held = {"make()" if is_own else "held"}
    try:
        {statement}
    except (TypeError, ValueError):
        x = -x
    return paddle.exp(x) * 2 + len(held), held if isinstance(held, dict) else list(held)
"""
    module, x = load(text, **globals(), deque=collections.deque), paddle.randn([3])
    compiled = astjit.compile(module["run"])
    for _ in range(4):
        assert_same(module["run"](x, module["make"]()), compiled(x, module["make"]()))
    assert ran_natively(compiled)
