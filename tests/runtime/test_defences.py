"""An array operand is kept from the graph twice over: by inference, and by the recorder. Each works alone."""

import numpy as np
import paddle
from agreement import agree, assert_same, variants

from astjit.analysis import forecast
from astjit.runtime import events
from astjit.runtime.recording.operations import Operation

X = paddle.ones([3])


def visible(x):
    y = paddle.tanh(x) * 2
    y = y + np.arange(3.0)
    return paddle.exp(y) - 1


def hidden(x, holder):
    y = paddle.tanh(x) * 2
    y = y + holder["offset"]
    return paddle.exp(y) - 1


def routed(function, *arguments):
    """The codes reported, having checked that the work on both sides of the array's statement is compiled."""
    seen = []
    with events.listen(seen.append):
        compiled = agree(function, arguments, full_graph=False)
    assert [variant.operations for variant in variants(compiled)] == [2, 2]
    return [event.diagnostic.code for event in seen if event.topic == "breaks"]


def test_inference_routes_an_array_with_the_run_time_check_off(monkeypatch):
    monkeypatch.setattr(Operation, "_check", lambda self, kwargs: None)
    assert routed(visible, X) == ["AJ202"]


def test_run_time_check_catches_an_array_that_inference_cannot_see():
    assert routed(hidden, X, {"offset": np.arange(3.0)}) == ["AJ202"]


def test_run_time_check_alone_is_enough(monkeypatch):
    monkeypatch.setattr(forecast, "find_host_work", lambda *arguments: [])
    assert routed(visible, X) == ["AJ202"]


def test_an_import_splits_no_region(monkeypatch):
    def scaled(x):
        import math
        from math import tau

        y = paddle.tanh(x) * tau
        if x.ndim > 5:
            import no_such_module

            return no_such_module.scale(y)
        return y + math.e

    compiled = agree(scaled, (X,), full_graph=False)
    assert [variant.operations for variant in variants(compiled)] == [3]
    monkeypatch.setattr("math.tau", 1.0)
    assert_same(scaled(X), compiled(X))
