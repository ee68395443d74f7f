"""`freeze=True` follows the weights, with no new recording."""

import copy
import ctypes
import sys

import numpy as np
import paddle
import pytest
from agreement import assert_same, native_calls, recordings
from paddle import nn

import astjit
from astjit.compiler import frozen
from astjit.ir.dtypes import Layout
from astjit.targets import cpu
from astjit.targets.cpu.routines import pages

X = paddle.linspace(-2, 2, 2 * 32 * 16 * 16).sin().reshape([2, 32, 16, 16])


pytestmark = pytest.mark.usefixtures("serving")


def network():
    return nn.Sequential(nn.Conv2D(32, 32, 3, padding=1), nn.Tanh(), nn.Flatten(2), nn.Linear(256, 64))


def served(net):
    compiled = astjit.compile(copy.deepcopy(net), full_graph=True, freeze=True)
    for _ in range(2):
        assert_same(net(X), compiled(X))
    assert native_calls(compiled) and len(frozen._packs) == 2
    return compiled


def with_one_changed(weight):
    values = weight.numpy()
    values.reshape(-1)[1] += 5
    return values


def step(kind):
    """Only one element has a gradient, so that the step is seen for itself and not by chance."""

    def write(weight):
        with paddle.enable_grad():
            weight.reshape([-1])[1].backward()
        kind(0.5, parameters=[weight]).step()

    return write


def fused_steps(weight):
    optimizer = paddle.optimizer.SGD(0.5, parameters=[weight])
    with paddle.enable_grad():
        weight.reshape([-1])[1].backward()
    astjit.compile(lambda: optimizer.step())()


def set_natively(weight, values):
    write = astjit.compile(lambda target, source: target.set_value(source * 2 - source), full_graph=True)
    for _ in range(2):
        write(values.clone(), values)
    assert native_calls(write)
    write(weight.detach(), values)


WRITES = {
    "set_value": lambda w: w.set_value(with_one_changed(w)),
    "set_value in native code": lambda w: set_natively(w, paddle.to_tensor(with_one_changed(w))),
    "set_value of a tensor": lambda w: w.set_value(paddle.to_tensor(with_one_changed(w))),
    "copy_": lambda w: w.copy_(paddle.to_tensor(with_one_changed(w)), False),
    "copy_ into a view": lambda w: w.reshape([-1])[1:2].copy_(paddle.ones([1]), False),
    "assign": lambda w: paddle.assign(with_one_changed(w), w),
    "data": lambda w: setattr(w, "data", paddle.to_tensor(with_one_changed(w))),
    "item": lambda w: w.__setitem__((0, 1), 5.0),
    "through detach": lambda w: w.detach().__setitem__((0, 1), 5.0),
    "scale_": lambda w: w.scale_(1.5),
    "pruning": lambda w: w.multiply_((w > 0).astype("float32")),
    "initializer": lambda w: nn.initializer.Constant(0.01)(w),
    "out": lambda w: paddle.add(w, w, out=w),
    "out into a view": lambda w: paddle.exp(paddle.ones([1]), out=w.reshape([-1])[1:2]),
    "through set_": lambda w: paddle.zeros([1]).set_(w.detach()).__setitem__((0, 1), 5.0),
    "fused step": fused_steps,
    **{name: step(getattr(paddle.optimizer, name)) for name in "SGD Momentum Adam Adagrad RMSProp Adamax".split()},
}


@pytest.mark.parametrize("name", WRITES)
def test_the_next_call_uses_the_new_weights(name):
    compiled = served(net := network())
    before = recordings(compiled)
    for index in (0, 3):
        old = net(X)
        WRITES[name](net[index].weight), WRITES[name](compiled[index].weight)
        assert not paddle.allclose(old, net(X), atol=1e-4)
        assert_same(net(X), compiled(X))
    assert recordings(compiled) == before


def test_a_checkpoint_or_another_parameter_is_followed():
    compiled, other = served(network()), network()
    compiled.set_state_dict(other.state_dict())
    assert_same(other(X), compiled(X))
    other[3].weight = compiled[3].weight = network()[3].weight
    assert_same(other(X), compiled(X))
    assert recordings(compiled) == 1


def test_weights_are_packed_once_for_all_sizes_and_freed_with_the_weight():
    compiled = served(network())

    def forms():
        return [form for packs in frozen._packs.values() for form in packs.forms.values()]

    first = forms()
    for rows in (1, 2, 1, 1):
        compiled(X[:rows])
    assert list(map(id, first)) == list(map(id, forms()))
    del compiled
    assert not frozen._packs and not frozen._bundles


def test_layers_that_share_a_graph_keep_their_own_weights():
    layers, x = [nn.Linear(256, 256) for _ in range(3)], X.reshape([-1, 256])
    compiled = astjit.compile(lambda layer, x: layer(x).tanh(), full_graph=True, freeze=True)
    for layer in layers * 3:
        assert_same(layer(x).tanh(), compiled(layer, x))
        layers[1].weight.scale_(0.5)
    assert native_calls(compiled) and len(frozen._packs) == 3


def test_a_form_that_a_call_has_taken_outlives_a_second_packing(monkeypatch):
    """As when two threads find at once that a weight has changed."""
    weight, layouts, others = paddle.randn([256, 256]), [Layout("panels", (16, 0, 256, 256, (256, 1)))], []

    def pack_meanwhile(*arguments):
        monkeypatch.undo()
        others.append(frozen._Bundle([weight], layouts))
        return cpu.pack(*arguments)

    monkeypatch.setattr(cpu, "pack", pack_meanwhile)
    assert frozen._Bundle([weight], layouts).addresses == others[0].addresses


def test_weights_may_lie_unaligned_and_far_apart():
    far, near = np.zeros(64 << 20, "uint8"), np.zeros(64, "uint8")
    seal = frozen._Seal([], np.array([far.ctypes.data + 1, near.ctypes.data + 1]))
    assert seal.is_intact([])
    near[:] = 1
    assert not seal.is_intact([])


def test_watched_operations_take_and_refuse_what_they_did():
    served(network())
    x, out = paddle.ones([2, 3]), paddle.empty([2])
    counts = sys.getrefcount(x), sys.getrefcount(out)
    for options in {}, {"out": None}, {"out": out}:
        assert paddle.amax(x, 1, **options).tolist() == paddle.amax(x=x, axis=1, **options).tolist() == [1, 1]
        with pytest.raises(ValueError, match="dim"):
            paddle.matmul(x, x, **options)
    del options
    assert (sys.getrefcount(x), sys.getrefcount(out)) == counts


def test_the_pages_of_a_packed_weight_are_given_back_with_it():
    first, second = (pages.fresh_zeros((300, 300), "float32") for _ in range(2))
    first[:], second[:] = 1, 2
    place = ctypes.c_float.from_address(first.ctypes.data)
    view = first[1:]
    del first
    assert place.value == 1
    del view
    assert (second == 2).all() and (place.value == 0 or sys.platform != "linux")


def test_a_write_elsewhere_in_the_region_leaves_the_weights_frozen():
    net, total = network(), paddle.zeros([])

    def run(x):
        total.add_(x.sum())
        net[0].weight[0].scale_(1.25)
        return net(x)

    compiled = astjit.compile(run, full_graph=True, freeze=True)
    for _ in range(3):
        assert_same(compiled(X), net(X))
    assert list(frozen._packs) == [id(net[3].weight)]


def test_reset_shows_a_write_through_a_raw_pointer():
    compiled = served(net := network())
    for model in (net, compiled):
        ctypes.memmove(model[3].weight.data_ptr() + 4, np.float32(5).tobytes(), 4)
    astjit.reset(compiled)
    assert_same([net(X)] * 2, [compiled(X), compiled(X)])


def coarse(shape):
    """Random float32 numbers that bfloat16 holds exactly."""
    return (paddle.randn(shape).numpy().view("uint32") & 0xFFFF0000).view("float32")


def layouts():
    return sorted(layout.name for packs in frozen._packs.values() for layout in packs.forms)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_weight_from_bfloat16_is_packed_in_half_and_loses_nothing(transposed):
    values = coarse([301, 283])
    values[7, 5], values[5, 7] = 2.0**-100, -(2.0**100)
    weight = paddle.create_parameter(values.shape, "float32")
    weight.set_value(values)
    compiled = astjit.compile(lambda x: paddle.matmul(x, weight, transpose_y=transposed), freeze=True, dynamic=True)
    for rows in (300, 300, 1, 5):
        wanted = (values.T if transposed else values)[:rows]
        x = paddle.eye(len(wanted), values.shape[transposed]) * (1 + 2.0**-15)  # which rounding a row would lose
        np.testing.assert_array_equal(compiled(x).numpy(), wanted * np.float32(1 + 2.0**-15))
    assert native_calls(compiled) and layouts() == ["halves"]


@pytest.mark.parametrize("is_later", [False, True])
def test_one_finer_element_is_not_rounded(is_later):
    layer, x, values = nn.Linear(256, 256, bias_attr=False), paddle.eye(4, 256), coarse([256, 256])
    compiled = astjit.compile(lambda x: layer(x), full_graph=True, freeze=True)
    for call in range(6):
        values[3, 9] = 1 + 2.0**-20 * (call >= 3 * is_later)
        layer.weight.set_value(values)
        np.testing.assert_array_equal(compiled(x).numpy(), values[:4])
        assert (layouts() == ["halves"]) == (is_later and call in (1, 2))
    assert recordings(compiled) == 1 and layouts()
