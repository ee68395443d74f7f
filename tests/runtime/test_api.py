import asyncio
import functools
import importlib.util
import inspect
import multiprocessing
import subprocess
import sys
import traceback
import warnings
from types import MethodType

import numpy as np
import paddle
import pytest
from agreement import agree, assert_same, load, recordings, regions, variants
from paddle import nn

import astjit
from astjit.runtime import variants as variants_module
from astjit.runtime.recording.operations import Operation

X = paddle.to_tensor([[1.0, -2.0], [0.5, 3.0]])


def jitter(x):
    y = np.random.rand(11, 1)
    return x + y


def smooth(x):
    return paddle.tanh(x) * 2 + 1


def test_array_operand_gets_a_fresh_draw_on_every_call():
    x, compiled = paddle.ones([11, 1]), astjit.compile(jitter)
    np.random.seed(0)
    want = [jitter(x) for _ in range(3)]
    np.random.seed(0)
    assert_same(want, [compiled(x) for _ in range(3)])


def test_full_graph_names_the_line_even_past_a_handler():
    with pytest.raises(astjit.GraphBreakError, match=rf"test_api.py:{jitter.__code__.co_firstlineno + 1}\b"):
        astjit.compile(jitter, full_graph=True)(paddle.ones([11, 1]))

    def swallowing(x):
        try:
            print(x)
        except Exception:
            return x

    with pytest.raises(astjit.GraphBreakError, match="print"):
        astjit.compile(swallowing, full_graph=True)(X)


@pytest.mark.parametrize("bad", [lambda: astjit.compile(3), lambda: astjit.compile(smooth, fast=True),
                                 lambda: astjit.compile(verify="yes"), lambda: astjit.eager(3),
                                 lambda: astjit.reset(smooth), lambda: astjit.source(len)])  # fmt: skip
def test_bad_arguments_are_refused_at_once(bad):
    with pytest.raises(TypeError):
        bad()


def test_warm_layer_runs_no_forward():
    net = astjit.compile(nn.Sequential(nn.Linear(2, 3), nn.Sequential(nn.Tanh(), nn.Linear(3, 1))))
    net(X), net(X)
    called = []
    sys.setprofile(lambda frame, event, _: called.append(frame.f_code) if event == "call" else None)
    try:
        net(X)
    finally:
        sys.setprofile(None)
    forwards = [code for code in called if code.co_name == "forward" and "/nn/layer/" in code.co_filename]
    assert len(forwards) == 1  # the root's, which holds the region


def test_layer_follows_a_new_forward_of_its_class():
    class Net(nn.Layer):
        def forward(self, x):
            return paddle.tanh(x) * 2 + 1

    net = astjit.compile(Net(), full_graph=True)
    for forward in (Net.forward, lambda self, x: paddle.exp(x) * 3 - 1):
        Net.forward = forward
        assert_same([forward(net, X)] * 3, [net(X) for _ in range(3)])
    assert sum(bool(variant.executable) for variant in variants(net)) == 2


@pytest.mark.parametrize("mark", [astjit.compile, astjit.eager, lambda net: astjit.compile(type(net))()])
@pytest.mark.parametrize(
    "method",
    [staticmethod(smooth), classmethod(lambda cls, x: smooth(x)), functools.partialmethod(lambda self, x: smooth(x))],
)
def test_forward_may_be_any_kind_of_method(method, mark):
    net = mark(type("Net", (nn.Layer,), {"forward": method})())
    assert_same([smooth(X)] * 3, [net(X) for _ in range(3)])
    assert mark is astjit.eager or variants(net)[0].executable


def test_an_eager_layer_keeps_the_name_of_its_forward():
    layer = astjit.eager(nn.Tanh())
    assert inspect.signature(layer.forward) == inspect.signature(nn.Tanh().forward)
    with pytest.raises(astjit.GraphBreakError, match=r"`Tanh\.forward` is marked"):
        astjit.compile(lambda x: layer(x) + 1, full_graph=True)(X)


@pytest.mark.parametrize("before", [lambda layer: layer, astjit.compile])
@pytest.mark.parametrize("own", [lambda layer: smooth, lambda layer: MethodType(lambda self, x: smooth(x), layer)])
def test_an_eager_layer_keeps_a_forward_of_its_own(own, before):
    layer = nn.Identity()
    layer.forward = own(layer)
    assert_same(smooth(X), astjit.eager(before(layer))(X))
    with pytest.raises(astjit.GraphBreakError, match="AJ209"):
        astjit.compile(lambda x: layer(x) + 1, full_graph=True)(X)


def test_compiling_an_object_does_not_ask_its_getattr():
    class Proxy:
        __slots__ = ()

        def __getattr__(self, name):
            if name == "__dict__":
                return None
            raise AttributeError(name)

        def __call__(self, x):
            return smooth(x)

    assert astjit.source(Proxy()) == astjit.source(Proxy.__call__)


@pytest.mark.parametrize("method", [staticmethod(smooth), classmethod(lambda cls, x: smooth(x))])
def test_eager_decorates_a_layer_class_and_its_methods(method):
    @astjit.eager
    class Net(nn.Layer):
        helper = astjit.eager(method)

        def forward(self, x):
            return self.helper(x)

    net = Net()
    assert isinstance(net, Net)
    assert_same(smooth(X), net(X))
    with pytest.raises(astjit.GraphBreakError, match=r"Net\.forward` is marked"):
        astjit.compile(lambda x: net(x) + 1, full_graph=True)(X)


def test_host_work_in_one_sequential_leaves_another_whole(capsys):
    class Noisy(nn.Layer):
        def forward(self, x):
            print("called")
            return x

    class Net(nn.Layer):
        def __init__(self):
            super().__init__()
            self.noisy, self.quiet = nn.Sequential(Noisy()), nn.Sequential(nn.Tanh(), nn.Sigmoid(), nn.Softplus())

        def forward(self, x):
            x = self.noisy(x)
            return self.quiet(x)

    net = astjit.compile(Net())
    for _ in range(4):
        net(X)
    assert capsys.readouterr().out == "called\n" * 4
    assert 3 in [variant.operations for variant in variants(net) if variant.executable]


def test_eager_marks_a_callee():
    helper = astjit.eager(smooth)

    def run(x):
        y = helper(x * 2 - 1)
        return y.exp() + 1

    assert [variant.operations for variant in variants(agree(run, (X,), full_graph=False))] == [2]
    with pytest.raises(astjit.GraphBreakError, match="AJ209"):
        astjit.compile(run, full_graph=True)(X)


def test_reset_forgets_variants():
    net = astjit.compile(nn.Linear(2, 2))
    net(X), net(X)
    assert variants(net)
    astjit.reset(net)
    assert not variants(net)


def test_log_names_what_changed(monkeypatch, capsys):
    monkeypatch.setenv("ASTJIT_LOG", "recompiles")
    compiled = astjit.compile(smooth)
    compiled(X), compiled(X.astype("float64"))
    assert "the dtype of `x` changed" in capsys.readouterr().err


def test_source_is_python_and_follows_what_was_learned():
    def run(x, show):
        y = x * 2
        show(y)
        return y + 1

    compiled = astjit.compile(run)
    assert astjit.source(compiled).count(".replay(") == 1
    compiled(X, id)
    compile(text := astjit.source(compiled), "<source>", "exec")
    assert text.count(".replay(") == 2


def test_verify_checks_every_call_and_makes_effects_once():
    log, total = [], paddle.zeros([2, 2])

    def run(x):
        log.append(1)
        total.add_(x)
        return paddle.nn.functional.dropout(x, 0.5) + total

    paddle.seed(0)
    want = [run(X) for _ in range(3)]
    total.zero_()
    paddle.seed(0)
    compiled = astjit.compile(run, verify=True)
    assert_same(want, [compiled(X) for _ in range(3)])
    assert (len(log), recordings(compiled)) == (6, 3)


def test_verify_finds_a_wrong_graph(monkeypatch):
    real = variants_module.compile_graph

    def miscompile(*arguments):
        executable = real(*arguments)
        run = executable.run
        executable.run = lambda *inputs: (0, run(*inputs)[1] + 0.01)
        return executable

    monkeypatch.setattr(variants_module, "compile_graph", miscompile)
    with pytest.raises(astjit.MismatchError, match="differs in 4 of 4"):
        astjit.compile(smooth, verify=True)(X)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (astjit.runtime.sources, "rewrite"),
        (Operation, "_check"),
        (Operation, "finish"),
        (variants_module, "compile_graph"),
    ],
)
def test_internal_fault_costs_one_warning_and_no_result(monkeypatch, owner, name):
    def fault(*args, **kwargs):
        raise KeyError("injected")

    monkeypatch.setattr(owner, name, fault)
    compiled = astjit.compile(smooth)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same([smooth(X)] * 4, [compiled(X) for _ in range(4)])
    assert [warning.category for warning in caught] == [astjit.FallbackWarning]
    strict = astjit.compile(smooth, full_graph=True)
    with pytest.raises(astjit.AstjitError, match="injected"):
        strict(X), strict(X)


def test_traceback_shows_the_users_line():
    def run(x, y):
        z = x * 2
        return z @ y

    compiled = agree(run, (X, X))
    with pytest.raises(ValueError) as caught:
        compiled(X, paddle.ones([3, 3]))
    assert "return z @ y" in [frame.line for frame in traceback.extract_tb(caught.tb) if frame.name == "run"]


def test_file_edited_after_import_runs_as_it_was_loaded(tmp_path):
    path = tmp_path / "edited.py"
    path.write_text("def run(x):\n    return x * 2 + 1\n")
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text("def run(x):\n    return x * 3 + 1\n")
    compiled = astjit.compile(module.run)
    assert_same([X * 2 + 1] * 3, [compiled(X) for _ in range(3)])
    assert not regions(compiled)


def test_coroutines_and_async_generators_keep_working():
    @astjit.compile
    async def steps(x):
        yield x + 1

    @astjit.compile
    async def run(x):
        return [step async for step in steps(x)]

    assert_same([X + 1], asyncio.run(run(X)))
    assert inspect.iscoroutinefunction(run)


def test_generator_function_is_compiled_between_its_yields():
    def steps(x):
        for _ in range(3):
            x = paddle.tanh(x) * 2 + 1
            yield x

    compiled = astjit.compile(steps)
    assert_same(list(steps(X)), list(compiled(X)))
    assert variants(compiled)[0].executable


def test_forked_worker_uses_and_extends_what_was_compiled():
    compiled = agree(smooth, (X,))
    context = multiprocessing.get_context("fork")
    queue = context.Queue()
    worker = context.Process(target=lambda: queue.put([compiled(x).tolist() for x in (X, X[0], X[0])]))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        worker.start()
    np.testing.assert_allclose(queue.get(timeout=60)[2], smooth(X[0]).numpy(), rtol=1e-5)
    worker.join()


def test_ipython_cell():
    cell = """
import astjit, paddle
@astjit.compile(full_graph=True)
def run(x):
    return paddle.tanh(x) * 2
print([round(float(run(paddle.ones([]))), 4) for _ in range(3)])
"""
    script = f"from IPython import InteractiveShell; InteractiveShell.instance().run_cell({cell!r}).raise_error()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "[1.5232, 1.5232, 1.5232]" in done.stdout


def test_limit_on_nesting_warns_once():
    run = load("def run(x):\n    return " + " + ".join(["x"] * 300))["run"]
    compiled = astjit.compile(run)
    with pytest.warns(astjit.FallbackWarning, match="AJ302") as caught:
        assert_same([X * 300] * 2, [compiled(X), compiled(X)])
    assert len(caught) == 1
    with pytest.raises(astjit.GraphBreakError, match="AJ302"):
        astjit.compile(run, full_graph=True)(X)


def test_limit_on_variants_names_what_changes():
    def run(x, label):
        return paddle.tanh(x) * 2 + len(label)

    compiled, strict = astjit.compile(run), astjit.compile(run, full_graph=True)
    with pytest.warns(astjit.FallbackWarning, match="AJ301.*`label` changed") as caught:
        for number in range(70):
            assert_same(run(X, str(number)), compiled(X, str(number)))
    assert len(caught) == 1
    with pytest.raises(astjit.GraphBreakError, match="AJ301"):
        for number in range(70):
            strict(X, str(number))


def test_limit_on_operations(monkeypatch):
    monkeypatch.setattr("astjit.runtime.recording.recorder.MAX_OPERATIONS", 10)

    def run(x):
        return sum([x * scale for scale in range(20)])

    compiled = astjit.compile(run)
    with pytest.warns(astjit.FallbackWarning, match="AJ303") as caught:
        assert_same([run(X)] * 2, [compiled(X), compiled(X)])
    assert len(caught) == 1


def test_interrupt_in_a_recording_loses_no_write_and_repeats_none():
    log = []

    def run(x, stop):
        log.append("before")
        if stop:
            raise KeyboardInterrupt
        log.append("after")
        return x * 2 + 1

    compiled = astjit.compile(run)
    with pytest.raises(KeyboardInterrupt):
        compiled(X, True)
    compiled(X, False), compiled(X, False)
    assert log == ["before", "before", "after", "before", "after"]
    assert variants(compiled)[0].executable


def test_function_that_reads_its_frame_still_has_its_callees_compiled():
    def run(x, scale=2):
        y = smooth(x)
        return y, sorted(locals())

    assert [variant.operations for variant in variants(agree(run, (X,), full_graph=False))] == [3]


def test_a_misspelt_topic_of_the_log_is_named_once(monkeypatch, capsys):
    monkeypatch.setenv("ASTJIT_LOG", "varaints")
    for _ in range(2):
        astjit.compile(lambda x: paddle.tanh(x) * 2)(paddle.ones([2]))
    assert capsys.readouterr().err.count("no topic 'varaints'") == 1
