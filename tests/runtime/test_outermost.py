"""What `astjit run --compile` does to a script's Layers, tried in this process."""

import copy
import gc
import pickle
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import paddle
import pytest
from agreement import assert_same, ran_natively, regions
from paddle import nn

import astjit
from astjit.runtime import interception, outermost

X = paddle.linspace(-1, 1, 8192).reshape([-1, 8])


class Net(nn.Layer):
    def __init__(self, inner=None):
        super().__init__()
        self.inner = inner or nn.Sequential(
            nn.Linear(8, 8), nn.Tanh(), nn.Softsign(), nn.Sigmoid(), nn.Silu(), nn.Tanh()
        )

    def forward(self, x):
        return (paddle.tanh(self.inner(x)) * 2 + x).sin() * 3 - 1


@pytest.fixture(autouse=True)
def intercepted(monkeypatch):
    monkeypatch.setattr(nn.Layer, "__call__", interception.call_layer)
    monkeypatch.setattr(outermost, "_chosen", Counter())


def compiled(layer):
    history = outermost._histories.get(id(layer))
    return list(history.compiled.values()) if history else []


def is_native(layer):
    return any(map(ran_natively, compiled(layer)))


def eagerly(layer):
    return astjit.eager(lambda: layer(X))()


def check(layer, calls=4, through=None):
    want = eagerly(layer)
    for _ in range(calls):
        assert_same(want, (through or layer)(X))


def test_only_the_outermost_layer_is_compiled():
    check(net := Net())
    assert is_native(net) and not any(map(compiled, net.sublayers()))


def test_a_shared_sublayer_serves_in_each_owner_and_alone():
    first = Net()
    second = Net(first.inner)
    for layer in (first, second, first.inner):
        check(layer)
        assert is_native(layer)


def test_layers_made_in_a_loop_soon_stay_eager_and_are_freed():
    were_compiled = []
    for _ in range(6):
        check(net := Net(), calls=3)
        were_compiled.append(bool(compiled(net)))
    assert were_compiled == [True, True, False, False, False, False]
    check(net)
    assert is_native(net)
    weight, key = weakref.ref(net.inner[0].weight), id(net)
    del net
    gc.collect()
    assert weight() is None and key not in outermost._histories


def test_the_layer_is_left_as_it_was():
    net = Net()
    before = dict(vars(net))
    check(net)
    assert is_native(net) and vars(net) == before and b"astjit" not in pickle.dumps(net)
    check(twin := copy.deepcopy(net))
    assert is_native(twin)


def test_hooks_and_a_replaced_forward_are_followed():
    check(net := Net())
    hook = net.register_forward_post_hook(lambda layer, inputs, output: output.exp() + 1)
    check(net)
    hook.remove()
    net.forward = lambda x: x.sin() * 3 + 1
    check(net)
    assert [ran_natively(function) for function in compiled(net)] == [True, True]


def test_layers_that_the_script_has_decided_on_are_left_to_it():
    own, lazy, frozen = astjit.compile(Net()), astjit.eager(Net()), Net(astjit.compile(Net(), freeze=True))
    for layer in (own, lazy, frozen):
        check(layer)
        assert not any(map(compiled, layer.sublayers(include_self=True)))
    assert ran_natively(own) and ran_natively(frozen.inner)


@pytest.mark.parametrize("has_hook", [False, True])
def test_a_compiled_function_sees_through_the_interception(has_hook):
    net = Net()
    if has_hook:
        net.register_forward_post_hook(lambda layer, inputs, output: output + 1)
    whole = astjit.compile(lambda x: net(x), full_graph=True)
    divided = astjit.compile(lambda x: print(end="") or net(x))
    for function in (whole, divided):
        check(net, through=function)
        assert ran_natively(function) and not compiled(net)


@pytest.mark.parametrize("full_graph", [False, True])
def test_to_static_is_left_to_paddle(full_graph):
    net = Net()

    def apply(x):
        return net(x)

    check(net, through=paddle.jit.to_static(apply, full_graph=full_graph))
    assert not any(map(compiled, net.sublayers(include_self=True)))


def test_paddles_summary_divides_nothing():
    net = Net()
    paddle.summary(net, input=X)
    assert not compiled(net)
    check(net)
    assert is_native(net) and len(regions(*compiled(net))) == 1


def test_threads_share_one_compiled_layer():
    net = Net()
    want = eagerly(net)
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(net, [X] * 40):
            assert_same(want, got)
    check(net)
    assert is_native(net) and len(compiled(net)) == 1 and not compiled(net.inner)


def test_an_exception_leaves_the_next_call_outermost():
    net = Net()
    with pytest.raises(ValueError):
        net(paddle.ones([3]))
    check(net)
    assert is_native(net)
