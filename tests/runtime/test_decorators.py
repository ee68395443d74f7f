import functools

import paddle
import pytest
from agreement import ran_natively, regions

import astjit
from astjit.runtime import events

X = paddle.ones([3])


def noisy(function):
    @functools.wraps(function)
    def wrapper(x):
        x = x.abs() * 2 + 1
        print(end="")
        return function(x)

    return wrapper


@paddle.no_grad()
def gate(x):
    y = paddle.tanh(x)
    return y * 2 + 1


@paddle.no_grad()
def square(x):
    return x.exp() * x + 1


@noisy
@paddle.no_grad()
def stacked(x):
    return x.exp() * 2 + 1


class Net(paddle.nn.Layer):
    @paddle.no_grad()
    def forward(self, x):
        return x.exp() * 2 + 1


@pytest.mark.parametrize(
    ("target", "name", "function"),
    [(gate, "gate", "gate"), (functools.partial(gate), "gate", "gate"), (Net(), "Net", "forward")],
)
def test_reports_name_the_wrapped_function(target, name, function):
    compiled, seen = astjit.compile(target), []
    with events.listen(seen.append):
        compiled(paddle.ones([2, 2]))
        report = astjit.explain(compiled, X)
    assert ran_natively(compiled) and report.name == name
    assert {(event.location.path, event.location.function) for event in seen} == {(__file__, function)}
    assert [listing.location.function for listing in report.listings] == [function]
    assert "the shape of `x` changed" in repr(report) and "_decorate_function" not in repr(report)
    assert astjit.source(compiled).startswith(f"def {function}(")


def test_a_region_has_the_lines_of_the_wrapped_body():
    first = gate.__wrapped__.__code__.co_firstlineno
    assert [region.lines for region in astjit.explain(gate, X).regions] == [range(first + 2, first + 4)]


def test_a_wrappers_own_work_keeps_its_name():
    assert [region.location.function for region in astjit.explain(stacked, X).regions] == ["wrapper", "stacked"]
    assert astjit.source(stacked).startswith("def stacked(")


def test_functions_that_share_a_wrappers_code_keep_their_own_names():
    @astjit.compile
    def both(x):
        print(end="" * len([gate(x), square(x)]))

    for _ in range(5):
        both(X)
    assert ran_natively(both) and {region.location.function for region in regions(both)} == {"gate", "square"}


def test_source_shows_what_calls_through_the_wrapper_have_found():
    @astjit.compile
    @paddle.no_grad()
    def apply(x, action):
        y = x.exp() * 2 + 1
        action(end="")
        return y

    apply(X, print)
    assert "AJ203 `print`" in astjit.source(apply)


def test_an_error_at_the_wrappers_line_names_the_wrapped_function():
    @astjit.compile(full_graph=True)
    @paddle.no_grad()
    def rows(x):
        return iter([x.exp()])

    with pytest.raises(astjit.GraphBreakError, match=r"test_decorators.py:\d+ in rows"):
        rows(X)
