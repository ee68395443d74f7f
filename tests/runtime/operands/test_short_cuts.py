"""Hooks that are left out, or answered by machine code, change nothing: least of all the check."""

import sys
import weakref

import gast
import numpy as np
import paddle
import pytest
from agreement import assert_same

import astjit
from astjit.analysis.integers import integer_names
from astjit.analysis.scopes import scope_of
from astjit.targets.cpu.short_cuts import Answer, with_bypass, with_short_cuts

MATRIX, WILD = paddle.ones([2, 3]), paddle.to_tensor([100])


@pytest.mark.parametrize(
    ("body", "integers"),
    [
        ("for i in range(x): j = k = -i // 2 + int(x)", "ijk"),
        ("i = 0\nwhile x: i += len(x)", "i"),
        ("i = 0\nwhile x: j = i; i = x", ""),
        ("i = 1; i /= 2; j = 1; j += x; k = True", ""),
        ("i, j = 1, x", ""),
        ("i = 1; [x[i] for i in x]", ""),
        ("i = 1; (i := x)", ""),
        ("i = 1\ndef g():\n nonlocal i\n i = x", ""),
        ("i = j = 1; import i\nclass j: ...", ""),
        ("i = 1\nmatch x:\n case [*i]: ...", ""),
        ("i = 1\nwith x as i: ...", ""),
        ("global i; i = 1; x = 1", ""),
        ("range = int = x\nfor i in range(2): j = int(2)", ""),
    ],
)
def test_which_locals_are_integers(body, integers):
    (function,) = gast.parse("def f(x):\n " + body.replace("\n", "\n ")).body
    assert integer_names(function, scope_of(function)) == set(integers)


def test_an_index_from_another_range_is_checked():
    def run(x):
        for i in range(1):
            print(x[i])

    other = type(run)(run.__code__, {**globals(), "range": lambda _: [WILD]})
    with pytest.raises(IndexError, match="holds 100"):
        astjit.compile(other)(MATRIX)


def test_an_answer_serves_while_it_holds_and_has_uses():
    class Owner:
        flag = False

        def method(self): ...

    def stand_in(self): ...

    owner, busy = Owner(), set()
    answers = {id(Owner.method): Answer(stand_in, ((owner, "flag", False),), iter(range(3)))}
    hook = with_short_cuts(lambda _: "asked", busy, [int], [list], answers)
    references = sys.getrefcount(stand_in)
    assert [hook(1), hook(True), hook(busy.add), hook([].append).__name__] == [1, "asked", "asked", "append"]
    assert hook(Owner.method) is stand_in and hook(owner.method) == stand_in.__get__(owner)
    owner.flag = True
    assert hook(owner.method) == "asked"
    owner.flag = False
    busy.add(0)
    assert hook(1) == hook(owner.method) == "asked"
    busy.clear()
    assert [hook(Owner.method), hook(Owner.method)] == [stand_in, "asked"]
    assert sys.getrefcount(stand_in) == references


def test_only_few_arguments_without_an_array_go_past_the_wrapper():
    call, array = with_bypass(lambda *_, **__: None, lambda *args, **kwargs: (args, kwargs), 2, 1), np.ones(1)
    assert (call(), call(1, [2, MATRIX], axis=(3,))) == (((), {}), ((1, [2, MATRIX]), {"axis": (3,)}))
    stopped = [call(array), call(1, [2, array]), call(axis=(array,)), call([[array]]), call(1, 2, 3), call(a=1, b=2)]
    assert stopped == [None] * 6


def pick(x, index, gain=2, *, shift=0):
    print(end="")
    return x[index] * gain + shift


def other_pick(x, index, gain=2, *, shift=0):
    return x[index] - gain


def picking(x, index):
    return print(end="") or pick(x, index)


def test_a_function_that_was_met_before_may_still_change(monkeypatch):
    compiled = astjit.compile(picking)
    for name, value in [
        ("__doc__", ""),
        ("__defaults__", (5,)),
        ("__kwdefaults__", {"shift": 1}),
        ("__code__", other_pick.__code__),
    ]:
        monkeypatch.setattr(pick, name, value)
        for _ in range(5):
            assert_same(picking(np.ones(2), 0), compiled(np.ones(2), 0))
        with pytest.raises(IndexError, match="holds 100"):
            compiled(MATRIX, WILD)


def peaks(rows):
    for i in range(len(rows)):
        print(end="", flush=bool(np.max(rows[i].copy()) ** 2 + pick(rows, i).sum()))


def own_functions_entered(compiled, *arguments):
    """The names of astjit's Python functions that a call enters, once it has settled."""
    entered = []
    for _ in range(5):
        compiled(*arguments)
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code))
    try:
        compiled(*arguments)
    finally:
        sys.setprofile(None)
    return [code.co_name for code in entered if code.co_filename.startswith(astjit.__path__[0])]


def test_numpy_statements_enter_none_of_the_hooks_python():
    assert len(own_functions_entered(astjit.compile(peaks), np.ones((50, 3)))) < 10


def test_a_kept_traceback_of_a_recording_does_not_slow_other_calls():
    with pytest.raises(astjit.GraphBreakError) as kept:
        astjit.compile(lambda x: print(x + 1), full_graph=True)(MATRIX)
    assert len(own_functions_entered(astjit.compile(peaks), np.ones((50, 3)))) < 10 and kept.tb


def apply(step, x):
    return print(end="") or step(x)


def picker(index):
    return lambda x, gain=2, *, shift=index: print(end="") or x.abs()[index] * gain + shift.cast(x.dtype)


def test_closures_and_methods_of_tensors_are_not_looked_up_again():
    entered = own_functions_entered(astjit.compile(apply), picker(paddle.to_tensor([0])), MATRIX)
    assert {"callee", "instantiate", "wrapper"}.isdisjoint(entered)


def test_each_closure_of_one_code_has_its_own_variables_and_is_not_kept_alive():
    compiled, rows = astjit.compile(apply), paddle.arange(6.0)
    for number in range(6):
        step = picker(index := paddle.to_tensor([number]))
        assert_same(step(rows), compiled(step, rows))
    reference = weakref.ref(index)
    del step, index
    assert reference() is None
    with pytest.raises(IndexError, match="holds 100"):
        compiled(picker(WILD), rows)
