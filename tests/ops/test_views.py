"""A view shares the memory of its own base, whichever operand that is."""

import inspect

import paddle
import pytest
from agreement import agree, load, ran_natively

from astjit.bridge.paddle_api import callable_named
from astjit.ir.graph import DATA_KEYWORDS
from astjit.ops import CALLS
from astjit.ops.registry import first

VIEWS_OF_Y = [
    "paddle.reshape(shape=paddle.to_tensor([1, 4]), x=y)",
    "paddle.view_as(other=z, x=y)",
    "paddle.slice(starts=paddle.zeros([1], 'int64'), ends=[4], axes=[0], input=y)",
    "paddle.atleast_1d(z, y)[1]",
    "paddle.atleast_2d(z, y)[1]",
    "paddle.atleast_3d(z, y)[1]",
]


@pytest.mark.parametrize("view", VIEWS_OF_Y)
def test_writes_pass_between_a_view_and_its_base(view):
    body = f"y, z = x * 2, x * 3; v = {view}; y.add_(x); v.scale_(2); return v + 1, y + 1, z + 1"
    assert ran_natively(agree(load(f"def f(x):\n    {body}")["f"], [paddle.rand([4])]))


def test_the_keyword_of_every_base_is_known():
    for name, op in CALLS.items():
        function = callable_named(name)
        if (op.view or op.writes is first) and inspect.isfunction(inspect.unwrap(function)) and "einsum" not in name:
            parameter = next(iter(inspect.signature(function).parameters.values()))
            assert parameter.kind is not parameter.POSITIONAL_OR_KEYWORD or parameter.name in DATA_KEYWORDS, name
