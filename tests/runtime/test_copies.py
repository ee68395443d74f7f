"""`copy.copy` and `copy.deepcopy` in a graph: the same classes, contents and sharing as Python's."""

import collections
import copy
import copyreg
import dataclasses
import types

import numpy as np
import paddle
import pytest
from agreement import agree, assert_same, is_compiled, native_calls, recordings

import astjit

X = paddle.to_tensor([1.0, -2.0, 3.0])
Point = collections.namedtuple("Point", "x y")


class Stages(list):
    def append(self, item):
        self.count = getattr(self, "count_", 0) + len(self)
        super().append(item)


class Config(dict):
    def __getattr__(self, name):
        if name in self:
            return self[name]
        raise AttributeError(name)


class Pair(tuple):
    pass


class Tags(set):
    pass


class Ordered(collections.OrderedDict):
    pass


@dataclasses.dataclass(slots=True)
class Slotted:
    held: list


@dataclasses.dataclass
class Plain:
    held: list


class Forgets(Plain):
    def __getstate__(self):
        return {"kept": self.held}

    def __setstate__(self, state):
        self.held = [state["kept"], "restored"]


class Reduces(Plain):
    def __reduce__(self):
        return Plain, ([self.held, "reduced"],)


class Copies(Plain):
    def __copy__(self):
        return Copies([self.held])

    def __deepcopy__(self, memo):
        twin = memo[id(self)] = Copies([])
        twin.held = [copy.deepcopy(self.held, memo), copy.deepcopy(self, memo)]
        return twin


def labelled(thing, label):
    thing.label = label
    return thing


def circular(held):
    stages = Stages([held])
    stages.append(stages)
    return stages


def structure(thing, seen):
    """Its classes and contents, with a number for each object, so that sharing shows."""
    if isinstance(thing, int | float | str | type):
        return thing
    if id(thing) in seen:
        return seen[id(thing)][0]
    seen[id(thing)] = len(seen), thing
    parts = [*thing.keys(), *thing.values()] if isinstance(thing, dict) else []
    parts += thing if isinstance(thing, list | tuple | set | collections.deque) else []
    parts += [part for pair in getattr(thing, "__dict__", {}).items() for part in pair]
    parts += [getattr(thing, name) for name in ("held", "default_factory") if hasattr(thing, name)]
    return type(thing), [structure(part, seen) for part in parts]


def copying(x, duplicate, thing):
    return paddle.tanh(x) * 2 + 1, duplicate(thing)


def agrees(compiled, duplicate, thing):
    (want, theirs), (got, ours) = copying(X, duplicate, thing), compiled(X, duplicate, thing)
    assert_same(want, got)
    assert structure([thing, theirs], {}) == structure([thing, ours], {})


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
@pytest.mark.parametrize(
    "make",
    [
        lambda held: labelled(Stages([held, held]), held),
        lambda held: labelled(Config(a=held, b=(held, 1)), [held[0]]),
        lambda held: labelled(Pair([held, 2]), held),
        lambda held: labelled(Tags([held[0]]), held),
        lambda held: labelled(Ordered(a=held), held),
        lambda held: Point(held, {1, 2}),
        lambda held: collections.defaultdict(list, a=held),
        lambda held: collections.deque([held]),
        lambda held: collections.Counter(a=held[0]),
        lambda held: types.SimpleNamespace(a=held),
        *(circular, Slotted, Plain, Forgets, Reduces, Copies),
    ],
)
def test_a_copy_is_pythons(duplicate, make):
    compiled = astjit.compile(copying, full_graph=True)
    for number in (1, 1, 2, 2):
        agrees(compiled, duplicate, make([number]))
    assert native_calls(compiled) and recordings(compiled) <= 2


def test_a_copy_follows_changes_of_sharing_and_of_the_way_to_copy(monkeypatch):
    compiled, one = astjit.compile(copying, full_graph=True), [1]
    for thing in 2 * [Stages([[1], [1]])] + 2 * [Stages([one, one])] + [labelled(Stages([one, one]), 3)]:
        agrees(compiled, copy.deepcopy, thing)
    monkeypatch.setitem(copyreg.dispatch_table, Stages, lambda stages: (list, ()))
    agrees(compiled, copy.deepcopy, Stages([one, one]))
    assert native_calls(compiled)


def test_no_address_outlives_its_call():
    class Traced:
        def __deepcopy__(self, memo):
            return id(self)

    def remembering(x, thing):
        copy.deepcopy(thing, memo := {})
        return paddle.tanh(x) * 2, memo

    traced, remembered = astjit.compile(copying), astjit.compile(remembering)
    for thing, held in [(Traced(), [1]) for _ in range(4)]:
        assert traced(X, copy.deepcopy, thing)[1] == id(thing)
        assert remembered(X, held)[1][id(held)] == held


def test_copies_of_tensors_and_arrays_are_apart_from_the_originals():
    def branch(x, weight, array):
        y = paddle.tanh(x) * weight
        twin = copy.deepcopy(Stages([x, x, y, weight, array]))
        twin[0].add_(X)
        twin[4] += copy.copy(array)
        return twin[:], twin[0] is twin[1], (y * twin[2] * twin[3]).sum(), x, array

    def run(function):
        weight = paddle.to_tensor([0.5, 1.5, 2.5], stop_gradient=False)
        results = function(X.clone(), weight, np.arange(3.0))
        results[2].backward()
        return results, weight.grad, [(each.is_leaf, each.grad) for each in results[0][:4]]

    compiled = astjit.compile(branch, full_graph=True)
    for _ in range(4):
        assert_same(run(branch), run(compiled))
    assert recordings(compiled) == 1 and is_compiled(compiled)


@pytest.mark.parametrize("x", [X, X[0], X.astype("int32"), X.tile([2, 1]).T], ids=["vector", "0-d", "int", "strided"])
def test_numpy_converts_a_tensor_in_the_graph(x):
    def convert(x):
        own = np.array(x)
        own += 1
        filled = np.zeros_like(x), np.ones_like(x, "int64"), np.full_like(x, 2)
        return x, own * 2 + np.asarray(x, dtype="float64"), np.ascontiguousarray(x), filled

    agree(convert, (x,), (x + 1,))


def test_numpy_asks_a_tensor_by_the_method_that_it_has_at_the_time(monkeypatch):
    def convert(x):
        return np.array(paddle.tanh(x) * 2) + 1

    compiled = agree(convert, (X,), full_graph=False)
    monkeypatch.setattr(paddle.Tensor, "__array__", lambda *_, **unused: np.zeros(3))
    assert_same(convert(X), compiled(X))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
@pytest.mark.parametrize("array", [np.ones(2).view(np.recarray), np.array([[1], None], object)], ids=type)
def test_an_array_that_no_graph_holds_is_copied_by_numpy(duplicate, array):
    def traits(twin):
        return type(twin), twin[0] is array[0]

    assert traits(astjit.compile(copying)(X, duplicate, array)[1]) == traits(duplicate(array))
