"""A plan is plain data, says where each step comes from, and gives a reason for each call that it leaves to Paddle."""

import io
import os
import pickle
import subprocess
import sys
import types
import warnings

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from agreement import variants
from paddle import nn

import astjit
from astjit.compiler.linking import link
from astjit.ops import OPS


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2D(16, 16, 3, padding=1), nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, x):
        y = F.relu(self.conv(x))
        y = self.head(self.norm(y)) * y.detach().msort()
        return F.softmax(y).sum(1)


def warmed(target, *shapes, **options):
    compiled = astjit.compile(target, **options)
    for shape in shapes:
        compiled(paddle.randn(shape))
    return variants(compiled)[0]


class DataOnly(pickle.Pickler):
    def reducer_override(self, thing):
        is_live = isinstance(thing, types.FunctionType | types.MethodType | paddle.Tensor)
        assert not is_live or thing.__name__ in ("dtype_named", "__newobj__"), thing
        return NotImplemented


@pytest.mark.parametrize("batches", [[2, 2], [2, 3, 3]], ids=["static", "varying"])
@pytest.mark.parametrize("mode", ["frozen", "training"])
def test_a_plan_holds_no_live_object_and_runs_after_a_round_trip(mode, batches):
    with paddle.set_grad_enabled(mode == "training"):
        net = Net()
        variant = warmed(net, *([batch, 16, 16, 16] for batch in batches), freeze=mode == "frozen")
        plan = variant.executable.plan
        DataOnly(stored := io.BytesIO()).dump(plan)
        inputs = [paddle.randn(value.tensor.example_shape) for value in plan.recorded.inputs]
        for tensor, value in zip(inputs, plan.recorded.inputs):
            tensor.stop_gradient = not value.tensor.requires_grad
        executables = variant.executable, link(pickle.loads(stored.getvalue()))
        (_, wanted), (_, got) = (executable.run(*inputs) for executable in executables)
        np.testing.assert_array_equal(got.numpy(), wanted.numpy())
        assert plan.native_calls
        if mode == "frozen":
            assert any(program.packed for call in plan.natives.values() for program in call.programs)
        else:
            got.sum().backward()
            assert inputs[-1].grad is not None


def test_each_step_has_a_line_forward_and_backward():
    def block(x, w):
        y = paddle.matmul(x, w)
        y = F.softmax(y)
        return x.msort() * paddle.matmul(y, w).exp().sum()

    compiled, first = astjit.compile(block), block.__code__.co_firstlineno
    x, w = paddle.randn([256, 256]), paddle.randn([256, 256]).requires_grad_()
    for _ in range(3):
        y = compiled(x, w)
    plan = variants(compiled)[0].executable.plan
    forward = [(step.kind, step.location.line - first) for step in plan.steps()]
    assert {("routine", 1), ("kernel", 2), ("call", 3), ("routine", 3)} <= set(forward)
    y.sum().backward()
    lines = [step.location.line - first for step in plan.steps() if step.kind == "routine"]
    assert (lines.count(1), lines.count(3)) == (2, 3)


def test_explain_says_why_a_call_is_not_native():
    def mixed(x):
        return paddle.tanh(x).msort().exp() + x.astype("float16").astype("float32") + paddle.round(x, 2).sin().cos()

    report = astjit.explain(mixed, paddle.randn([256, 256]))
    reasons = {box.label: box.reason for box in report.regions[0].variants[0].steps if box.reason}
    assert reasons.keys() == {"paddle.msort", "Tensor.astype", "paddle.round"}
    assert "1 x paddle.msort not native: it has no native form" in str(report)
    assert "dtype" in reasons["Tensor.astype"]


def test_explain_times_native_calls_that_have_gradients():
    assert astjit.explain(Net(), paddle.randn([4, 16, 16, 16])).native_time_share > 0


@pytest.fixture
def slipping_tanh(monkeypatch):
    monkeypatch.setattr(OPS["paddle.tanh"], "decomposition", lambda x: x.shape + 1)
    return lambda x: (paddle.tanh(x) * 2 + 1).exp().sin()


def test_a_fault_in_a_decomposition_warns_once_and_costs_only_that_call(slipping_tanh):
    compiled = astjit.compile(slipping_tanh)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (64, 64, 64, 65, 66, 67):
            x = paddle.randn([rows, 64])
            np.testing.assert_allclose(compiled(x).numpy(), slipping_tanh(x).numpy(), atol=1e-4)
    (warning,) = caught
    assert warning.category is astjit.FallbackWarning and "`paddle.tanh`: TypeError" in str(warning.message)
    assert [variant.executable.plan.native_operations for variant in variants(compiled)] == [4, 4]


@pytest.mark.parametrize(("full_graph", "error"), [(False, astjit.FallbackWarning), (True, astjit.GraphBreakError)])
def test_a_fault_in_a_decomposition_fails_a_test(slipping_tanh, full_graph, error):
    with pytest.raises(error, match="TypeError"):
        warmed(slipping_tanh, [64, 64], [64, 64], full_graph=full_graph)


SCRIPT = """
import paddle, astjit
from paddle import nn
from astjit.ir.text import canonical_text
from astjit.targets.cpu.program import kernels_text
from agreement import variants

ballast = [object() for _ in range({ballast})]

class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.encoder = nn.Conv2D(3, 16, 3, 2, 1), nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0)

    def forward(self, x):
        y = nn.functional.max_pool2d(self.conv(x), 2)
        y = self.encoder(y.flatten(2).transpose([0, 2, 1]))
        return paddle.concat([y, y[:, 1:] * x.shape[2]], 1).mean(1)

net = astjit.compile(Net())
for shape in ([2, 3, 16, 16], [3, 3, 20, 24], [4, 3, 12, 28]):
    net(paddle.ones(shape)).sum().backward()
plan = variants(net)[0].executable.plan
assert not plan.recorded.inputs[0].tensor.is_static and plan.native_operations == plan.operations
print(canonical_text(plan.recorded), canonical_text(plan.graph))
for program in (program for call in plan.natives.values() for program in call.programs):
    print(program.text, kernels_text(program.kernels))
"""


def test_processes_agree_on_the_graph_and_the_llvm_text_at_run_time_sizes(tmp_path):
    def text(seed):
        environment = {**os.environ, "PYTHONHASHSEED": str(seed), "PYTHONPATH": os.pathsep.join(sys.path)}
        environment["ASTJIT_CACHE_DIR"] = str(tmp_path / f"cache{seed}")
        script = tmp_path / f"model{seed}.py"
        script.write_text(SCRIPT.format(ballast=1001 * seed), encoding="utf-8")
        return subprocess.run([sys.executable, script], env=environment, capture_output=True, check=True).stdout

    first, second = text(1), text(2)
    assert first.count(b"define ptr @entry") == 2
    assert first.splitlines() == second.splitlines()
