"""Functions that a library replaces, Paddle's flags, and Paddle's own warnings."""

import contextlib
import cProfile
import functools
import subprocess
import sys
import warnings
from unittest import mock

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from agreement import agree, assert_same, is_compiled, load, ran_natively, recordings
from harness import outcome

import astjit
from astjit.bridge import paddle_api, paddle_setup
from astjit.runtime.optimizers import fused_steps


def matches(function, compiled, *arguments):
    for _ in range(3):
        paddle.seed(0)
        want = outcome(function, *arguments)
        paddle.seed(0)
        assert_same(want, outcome(compiled, *arguments))


def twice(result, add=paddle.add):
    if type(result) is np.ndarray:
        return np.asarray(result + result)
    return add(result, result) if paddle.is_tensor(result) else result + result


def doubling(function):
    @functools.wraps(function)
    def doubled(*args, **kwargs):
        result = function(*args, **kwargs)
        return not result if type(result) is bool else twice(result)

    return doubled


@contextlib.contextmanager
def flag(name, value):
    before = paddle.get_flags(name)
    paddle.set_flags({name: value})
    try:
        yield
    finally:
        paddle.set_flags(before)


REPLACED = [
    (F, "gelu", "F.gelu(y)"),
    (F, "dropout", "F.dropout(y, 0.5)"),
    (paddle, "tanh", "paddle.tanh(y)"),
    (paddle, "ones", "F.dropout(y, 0.5)"),
    (paddle, "matmul", "y @ y"),
    (paddle, "sum", "paddle.var(y)"),
    (paddle._C_ops, "softmax", "F.softmax(y)"),
    (paddle.Tensor, "sum", "y.sum()"),
    (paddle.Tensor, "item", "y.mean().item()"),
    (paddle.Tensor, "item", "float(y.mean())"),
    (paddle.Tensor, "numpy", "np.sin(y.numpy())"),
    (paddle.Tensor, "numpy", "float(y.mean())"),
    (paddle.Tensor, "__sub__", "y - 2"),
    (paddle.Tensor, "__rsub__", "2 - y"),
    (paddle.Tensor, "__neg__", "-y"),
    (paddle.Tensor, "__getitem__", "y[1]"),
    (paddle.Tensor, "__getitem__", "y.__getitem__([1, 2])"),
    (paddle.Tensor, "__bool__", "y if y.sum() > 0 else -y"),
    (paddle.Tensor, "__float__", "float(y.mean())"),
    (paddle.Tensor, "__len__", "y * len(y)"),
    (np, "exp", "np.exp(y.numpy())"),
    (np, "linspace", "y.numpy() * np.linspace(0, 1, 64, dtype='float32')"),
]


def program(expression):
    text = f"def run(x):\n    y = paddle.exp(x * 0.5) + 1\n    z = {expression}\n    return z * 3 + 1"
    return load(text, F=F, np=np)["run"]


@pytest.mark.parametrize(("owner", "name", "expression"), REPLACED, ids=lambda part: part if type(part) is str else "")
@pytest.mark.parametrize("is_early", [True, False], ids=["before", "after"])
def test_a_replaced_function_is_the_one_that_runs(owner, name, expression, is_early):
    function, x = program(expression), paddle.randn([64, 64])
    compiled = astjit.compile(function)
    if not is_early:
        matches(function, compiled, x)
        assert ran_natively(compiled)
    with mock.patch.object(owner, name, doubling(getattr(owner, name))):
        function(x)
        matches(function, compiled, x)
    matches(function, compiled, x)


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "expression"),
    [
        (F, "gelu", F.relu, "F.gelu(y - 2)"),
        (paddle, "sum", paddle.nansum, "paddle.var(paddle.log(y - 2))"),
        (paddle._C_ops, "softmax", paddle._C_ops.log_softmax, "F.softmax(y)"),
        (paddle.Tensor, "__sub__", paddle.Tensor.__add__, "y - 2"),
        (paddle.Tensor, "T", property(lambda tensor: tensor * 5), "y.T"),
        (paddle.Tensor, "ndim", property(lambda tensor: 2), "y.ndim"),
        (paddle.Tensor, "__iter__", lambda tensor: iter([7]), "next(iter(y))"),
    ],
    ids=lambda part: part if type(part) is str else "",
)
def test_a_replacement_need_not_be_a_wrapper(owner, name, replacement, expression):
    function, x = program(expression), paddle.randn([64, 64])
    compiled = astjit.compile(function)
    matches(function, compiled, x)
    assert is_compiled(compiled)
    with mock.patch.object(owner, name, replacement, create=True):
        function(x)
        matches(function, compiled, x)


def test_a_wrapper_is_compiled_with_the_function_that_it_wraps():
    with mock.patch.object(F, "gelu", doubling(F.gelu)):
        assert ran_natively(agree(program("F.gelu(y)"), (paddle.randn([8, 8]),)))


@pytest.mark.parametrize("statement", ["y = net(x)", "y = [net(x), np.random.rand()][0]"])
def test_a_replaced_call_of_layers_is_the_one_that_runs(statement):
    net, x = paddle.nn.Sequential(paddle.nn.Linear(8, 8), paddle.nn.Tanh()), paddle.randn([8, 8])
    function = load(f"def run(x):\n {statement}\n return y * 2 + 1", net=net, np=np)["run"]
    compiled = astjit.compile(function)
    matches(function, compiled, x)
    assert is_compiled(compiled)
    with mock.patch.object(paddle.nn.Layer, "__call__", doubling(paddle.nn.Layer.__call__)):
        matches(function, compiled, x)


def test_second_derivatives_call_no_replacement():
    def slope(function, x):
        (first,) = paddle.grad(function(x).sum(), x, create_graph=True)
        return paddle.grad(first.square().sum(), x)

    function, x = (
        program("paddle.tanh(y * y.mean(0)) * paddle.sin(y) / y.mean(1)"),
        paddle.randn([64, 64]).requires_grad_(),
    )
    compiled = agree(function, (x,))
    with mock.patch.object(paddle, "sum", doubling(paddle.sum)):
        assert_same(slope(function, x), slope(compiled, x))
    assert ran_natively(compiled)


def test_functions_replaced_before_astjit_is_imported(tmp_path):
    (script := tmp_path / "early.py").write_text("""
import functools, math, numpy as np, paddle, paddle.nn.functional as F

def shift(owner, name):
    function = getattr(owner, name)
    setattr(owner, name, functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) + 1))

for owner, name in (F, "gelu"), (paddle, "tanh"), (paddle.Tensor, "sum"), (paddle.Tensor, "dim"), (np, "sin"):
    shift(owner, name)
F.silu = F.relu

import astjit

def run(x):
    y = F.gelu(x) + paddle.tanh(x) * x.sum() + F.silu(x) * x.dim()
    return np.sin(y.numpy()) * 2

compiled, x = astjit.compile(run, full_graph=True), paddle.linspace(-1, 1, 64)
for _ in range(4):
    np.testing.assert_allclose(compiled(x), run(x), atol=1e-5)
""")
    subprocess.run([sys.executable, script], check=True)


def test_paddle_as_installed_has_nothing_replaced_and_its_flags_are_watched():
    setup = paddle_setup.current()
    assert setup.replaced <= {"Tensor.requires_grad_"} and setup.has_strides and not setup.needs_eager
    assert paddle_setup.WATCH[0] == id(setup)
    assert paddle_api._operations()._replaced == []


def test_patching_around_every_call_needs_no_new_recording():
    function, x, wrapper = program("F.relu(y)"), paddle.randn([8, 8]), doubling(F.gelu)
    compiled = astjit.compile(function)
    for _ in range(5):
        with mock.patch.object(F, "gelu", wrapper):
            matches(function, compiled, x)
    assert recordings(compiled) == 1 and ran_natively(compiled)


def test_a_profiler_outlives_a_watched_call():
    def marker():
        pass

    with cProfile.Profile() as profile:
        astjit.compile(program("paddle.var(y)"))(paddle.ones([4]))
        marker()
    assert any(entry.code is marker.__code__ for entry in profile.getstats())


def test_a_subclass_and_a_single_tensor_keep_their_own_methods():
    class Negated(paddle.Tensor):
        def __mul__(self, other):
            return paddle.scale(self, -other)

    def run(x):
        return paddle.exp(x * 0.5) + x.sum()

    x = paddle.randn([8, 8])
    compiled = agree(run, (x,), full_graph=False)
    x.sum = lambda: 100
    matches(run, compiled, x)
    matches(run, compiled, Negated(np.ones([8, 8], "float32")))


def test_check_nan_inf_is_followed_whenever_it_is_set():
    function, x = program("paddle.nan_to_num(paddle.log(y - 5))"), paddle.zeros([8, 8])
    compiled = agree(function, (x,))
    with flag("FLAGS_check_nan_inf", True):
        assert outcome(function, x).startswith("raised")
        matches(function, compiled, x)
    before = recordings(compiled)
    matches(function, compiled, x)
    assert recordings(compiled) == before and ran_natively(compiled)


def test_check_nan_inf_reaches_a_backward_pass_whose_forward_came_before():
    function = program("paddle.tanh(paddle.sqrt(x) * y + 1) * paddle.sin(y)")
    compiled = agree(function, (x := paddle.zeros([64, 64]).requires_grad_(),))
    assert ran_natively(compiled)
    for loss in (function(x).sum(), compiled(x).sum()):
        with flag("FLAGS_check_nan_inf", True), pytest.raises(RuntimeError):
            loss.backward()


def test_check_nan_inf_reaches_an_optimizers_step():
    weight = paddle.create_parameter([8], "float32")
    optimizer = paddle.optimizer.SGD(1e30, parameters=[weight])

    @astjit.compile
    def step(size):
        (weight * size).sum().backward()
        optimizer.step()
        optimizer.clear_grad()

    for _ in range(8):
        step(1e-30)
    assert fused_steps(optimizer)
    with flag("FLAGS_check_nan_inf", True), pytest.raises(RuntimeError):
        step(1e30)


@pytest.mark.parametrize("view", ["y.t()", "y[1]", "y[:, 2:4]", "y.reshape([-1])", "y.unsqueeze(0)"])
@pytest.mark.parametrize("write", ["v.add_(v)", "v[0] = 5.0", "y[1] = 5.0", "y.scale_(2.0)"])
def test_writes_follow_the_stride_kernels(view, write):
    text = f"def run(x):\n y = paddle.exp(x) * 2\n v = {view}\n {write}\n return y * 2 + 1, v * 2 + 1"
    function, x = load(text)["run"], paddle.randn([8, 8])
    compiled = astjit.compile(function)
    matches(function, compiled, x)
    assert ran_natively(compiled)
    with flag("FLAGS_use_stride_kernel", False):
        matches(function, compiled, x)


def test_code_without_writes_is_native_without_stride_kernels():
    with flag("FLAGS_use_stride_kernel", False):
        assert ran_natively(agree(program("y.t()[1]"), (paddle.randn([8, 8]),)))


@pytest.mark.skipif(not hasattr(F, "dropout1d"), reason="these warnings are new in Paddle 3.3")
@pytest.mark.parametrize("expression", ["F.dropout1d(y, 0.5, False, True)", "y[:1].std(0)"])
def test_a_warning_of_paddles_is_repeated_or_raised_as_the_filters_say(expression):
    function, x = program(expression), paddle.randn([8, 8])
    compiled = astjit.compile(function)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        matches(function, compiled, x)
        assert ran_natively(compiled)
        warnings.simplefilter("error")
        with pytest.raises(UserWarning):
            function(x)
        matches(function, compiled, x)
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        matches(function, compiled, x)
    assert len(given) == 6


def test_an_inner_functions_annotations_see_changing_numbers():
    module = load("""
import typing
SCALE = 1
def run(x, n):
    def inner(a: n + 1, b: paddle.Tensor | None, c: typing.Optional[int]) -> typing.Literal[SCALE]:
        return a * 2 + 1
    return inner(x, None, None), inner.__annotations__["a"], inner
""")
    compiled, x = astjit.compile(module["run"], full_graph=True), paddle.ones([4])
    for n in (1, 2, 3, 4, 4, 5, 5, 6):
        module["SCALE"] = n * 10
        _, seen, inner = compiled(x, n)
        assert (seen, inner.__annotations__) == (n + 1, module["run"](x, n)[2].__annotations__)
    assert ran_natively(compiled)
