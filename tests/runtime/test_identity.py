"""A compiled Layer is still a Layer, and a compiled function a function."""

import contextlib
import copy
import functools
import gc
import inspect
import operator
import os
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import paddle
import pytest
from agreement import assert_same, native_calls, variants
from paddle import nn
from paddle.static import InputSpec

import astjit
from astjit.runtime.api import compiled_of

X = paddle.linspace(-2, 2, 512 * 32).reshape([512, 32])  # enough to repay joining autograd


class Tempered(nn.Layer):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(32, 32)
        self.temperature = 1.0

    def forward(self, x):
        return nn.functional.softmax(self.head(x) / self.temperature)


class CopiesItself(Tempered):
    def __deepcopy__(self, memo):
        memo[id(self)] = twin = object.__new__(type(self))
        vars(twin).update({name: copy.deepcopy(value, memo) for name, value in vars(self).items()})
        return twin


class CopiesItselfShallowly(Tempered):
    def __copy__(self):
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


class Gated(Tempered):
    def forward(self, x):
        if x.sum() > 100:
            return self.head(x) * 2
        return self.head(x) - 1


class Decorated(Tempered):
    @astjit.compile
    def forward(self, x):
        if x.sum() > 100:
            return self.head(x) * 2
        return self.head(x) - 1


class DecoratedWithOptions(Tempered):
    @astjit.compile(full_graph=True)
    def forward(self, x):
        if x.sum() > 100:
            return self.head(x) * 2
        return self.head(x) - 1


def squash(x, gain=2):
    """Bounded."""
    return paddle.tanh(x) * gain + 1


@astjit.compile
def decorated(x):
    return paddle.tanh(x) * 2 + 1


def rebound(x):
    return paddle.tanh(x) * 2 + 1


rebound = astjit.compile(rebound)


def batches(x):
    yield paddle.tanh(x) * 2 + 1


def pickled(thing, protocol=None):
    return pickle.loads(pickle.dumps(thing, protocol))


def warm(compiled):
    results = [compiled(X) for _ in range(3)]
    assert native_calls(compiled)
    return results[-1]


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("kind", [Tempered, CopiesItself, CopiesItselfShallowly])
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled, lambda net: copy.copy(copy.deepcopy(net))])
def test_a_copy_of_a_layer_is_compiled_and_has_its_own_settings(duplicate, kind):
    net = astjit.compile(kind(), full_graph=True)
    before = warm(net)
    twin = duplicate(net)
    twin.temperature = 10.0
    assert type(twin) is kind and compiled_of(twin).options.full_graph
    assert_same([kind.forward(twin, X), before], [warm(twin), net(X)])
    assert (twin.head is net.head) == (duplicate is copy.copy)
    assert variants(twin)[0] is not variants(net)[0]


def test_a_forward_of_the_layers_own_survives_copying():
    net = nn.Identity()
    net.forward = functools.partial(squash, gain=3)
    astjit.compile(astjit.compile(net))
    for twin in (net, copy.copy(net), copy.deepcopy(net), pickled(net)):
        assert_same(squash(X, 3), warm(twin))


def test_a_compiled_forward_may_be_wrapped_and_compiled_again():
    net = astjit.compile(Tempered())
    for added in (1, 2):
        net.forward = functools.partial(lambda inner, x: inner(x) + 1, net.forward)
        astjit.compile(net)
        for each in (net, copy.deepcopy(net)):
            assert_same(Tempered.forward(net, X) + added, warm(each))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("full_graph", [False, True])
def test_to_static_takes_a_compiled_layer(full_graph):
    for net in (astjit.compile(Tempered()), nn.Sequential(astjit.compile(Tempered()))):
        want = net(X)
        assert_same(want.numpy(), paddle.jit.to_static(net, full_graph=full_graph, backend=None)(X).numpy())


def test_a_finalizer_may_call_compiled_code_as_the_process_ends(tmp_path):
    script = """
import astjit, paddle
run, x = astjit.compile(lambda x: paddle.tanh(x) * 2), paddle.ones([2])
class Last:
    def __del__(self, run=run, x=x):
        run(x)
run(x)
last = Last()
"""
    (tmp_path / "ending.py").write_text(script)
    assert subprocess.run([sys.executable, tmp_path / "ending.py"], timeout=120).returncode == 0


def test_the_pickles_of_release_0_1_load():
    net, own, method = pickle.loads(Path(__file__).with_name("layers-0.1.pickle").read_bytes())
    assert_same(nn.functional.softmax(nn.functional.leaky_relu(X, 0.25)), warm(net))
    assert (compiled_of(net).options.freeze, compiled_of(net[1]).options.full_graph) == (True, True)
    assert_same([X.tanh(), X.sigmoid(), X.tanh(), net(X)], [own(X), method(X), pickled(own)(X), warm(pickled(net))])


def test_new_pickles_name_one_module_of_astjit():
    stored = pickle.dumps([astjit.compile(Tempered()), astjit.compile(squash), astjit.compile(nn.Tanh().forward)])
    assert stored.count(b"astjit") == stored.count(b"astjit.pickles") > 0


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("kind", [Tempered, Gated, Decorated, lambda: nn.TransformerEncoderLayer(32, 2, 64)])
def test_a_dropped_layer_frees_its_weights_at_once(no_collector, kind, freeze, backward):
    net = kind() if kind is Decorated else astjit.compile(kind(), freeze=freeze)
    with paddle.set_grad_enabled(backward):
        for _ in range(3):
            loss = net(X[None]).sum()
            backward and loss.backward()
    assert native_calls(net)
    references = [weakref.ref(thing) for thing in (net, *net.parameters())]
    del net, loss
    assert not any(reference() is not None for reference in references)


def test_what_was_compiled_for_a_dropped_layer_is_freed():
    net = astjit.compile(Tempered())
    warm(net)
    reference = weakref.ref(variants(net)[0])
    del net
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("ending", [lambda: None, str.__dir__, lambda: 1 / 0], ids=["graph", "host work", "error"])
def test_a_recording_leaves_the_collector_as_it_was(ending):
    before = gc.get_threshold(), gc.isenabled()
    with contextlib.suppress(TypeError, ZeroDivisionError):
        astjit.compile(lambda x: (x.exp() + 1, ending()))(paddle.ones([2]))
    assert (gc.get_threshold(), gc.isenabled()) == before


def test_forward_keeps_working_when_nothing_else_holds_the_layer(no_collector):
    net = Tempered()
    want, weight = net(X), weakref.ref(net.head.weight)
    forward = astjit.compile(net).forward
    del net
    assert_same(want, warm(forward))
    del forward, want
    assert weight() is None


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: astjit.compile(Gated()),
        lambda: astjit.compile(nn.Sequential(Gated(), nn.Tanh()), full_graph=True),
        lambda: nn.Sequential(astjit.compile(Gated()), astjit.compile(nn.Linear(32, 2))),
        Decorated,
        DecoratedWithOptions,
        lambda: nn.Sequential(Decorated()),
    ],
)
def test_paddles_own_export_takes_a_compiled_layer_and_leaves_it_compiled(make, tmp_path):
    net = make()
    compiled = [compiled_of(layer) for layer in net.sublayers(include_self=True)]
    wanted = [net(x).detach() for x in (X, X, X + 1, X + 1)]
    paddle.jit.save(net, str(tmp_path / "model"), input_spec=[InputSpec([None, 32], "float32", "x")])
    for model in (paddle.jit.load(str(tmp_path / "model")), net):
        assert_same(wanted, [model(x).detach() for x in (X, X, X + 1, X + 1)])
    assert compiled == [compiled_of(layer) for layer in net.sublayers(include_self=True)]


@pytest.mark.parametrize("function", [squash, batches, lambda x, *rest, scale=1: x])
def test_inspect_sees_the_function(function):
    compiled = astjit.compile(function)
    questions = inspect.isfunction, inspect.isgeneratorfunction, inspect.signature, inspect.getfullargspec
    names = operator.attrgetter("__name__", "__qualname__")
    for ask in (*questions, inspect.getdoc, inspect.getsource, inspect.getmodule, names):
        assert ask(compiled) == ask(function)
    assert copy.copy(compiled) is copy.deepcopy(compiled) is compiled


def test_a_function_pickles_under_any_name():
    assert pickled(decorated) is decorated and pickled(rebound) is rebound
    fast = pickled(astjit.compile(squash, full_graph=True))
    assert compiled_of(fast).options.full_graph
    assert_same(squash(X), warm(fast))


def test_compiled_functions_of_every_kind_bind_and_are_inlined():
    class Holder:
        offset = 1.0

        @astjit.compile
        def pairs(self, x):
            yield x + self.offset

    holder = Holder()

    def run(x):
        return rebound(sum(holder.pairs(x))) * decorated(x)

    compiled = astjit.compile(run, full_graph=True)
    assert_same(squash(X + 1) * squash(X), warm(compiled))
    assert [variant.operations for variant in variants(compiled)] == [9]


def test_when_disabled_nothing_is_touched():
    script = """
import sys, paddle, astjit
net, enter = paddle.nn.Linear(2, 2), paddle.autograd.saved_tensors_hooks.__enter__
before, function = dict(vars(net)), lambda x: x
assert astjit.compile(freeze=True)(function) is astjit.eager(function) is function
assert astjit.compile(net) is astjit.eager(net) is net and vars(net) == before
astjit.reset(net), astjit.reset()
assert paddle.autograd.saved_tensors_hooks.__enter__ is enter and "astjit.runtime" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "ASTJIT_DISABLE": "1"}, check=True)


def test_reset_reads_the_switch_again(monkeypatch):
    compiled = astjit.compile(squash)
    monkeypatch.setenv("ASTJIT_DISABLE", "1")
    astjit.reset(compiled)
    assert_same([squash(X)] * 3, [compiled(X) for _ in range(3)])
    assert not variants(compiled)
