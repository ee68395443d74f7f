"""What a region makes and leaves within reach is built anew after each compiled run."""

import functools

import paddle
from agreement import assert_same, ran_natively

import astjit


def squash(x, gain):
    return paddle.tanh(x * gain + 1).exp()


def test_a_partial_keeps_its_attributes():
    def bind(x):
        bound = functools.update_wrapper(functools.partial(squash, gain=2), squash)
        bound.first, bound.itself = bound(x), bound
        return bound

    compiled = astjit.compile(bind, full_graph=True)
    for _ in range(3):
        x = paddle.randn([8, 32])
        wanted, got = bind(x), compiled(x)
        assert (list(vars(got)), got.__name__, got.itself) == (list(vars(wanted)), "squash", got)
        assert_same(wanted.first, got.first)
    assert ran_natively(compiled)
