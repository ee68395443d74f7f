"""Equal segments are compiled once, and segments that only look alike are not."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from agreement import variants
from paddle import nn

import astjit
from astjit.compiler import placement, twins


class Stage(nn.Layer):
    def __init__(self, slope):
        super().__init__()
        self.linear, self.slope = nn.Linear(16, 16), slope

    def forward(self, x):
        return F.leaky_relu(self.linear(x), self.slope).msort()  # Paddle sorts, which ends the segment


@pytest.fixture
def lowered(monkeypatch):
    segments, lower_segment = [], twins.lower_segment
    monkeypatch.setattr(placement, "unprofitable", lambda *_: ())
    monkeypatch.setattr(twins, "lower_segment", lambda segment: segments.append(segment) or lower_segment(segment))
    return segments


def results(model, x):
    y = model(x)
    return [y, *([] if y.stop_gradient else paddle.grad(y.square().sum(), [x, *model.parameters()]))]


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(("slopes", "kinds"), [([0.1] * 4, 1), ([0.1, 0.2, 0.1, 0.3], 3)])
def test_twins_are_lowered_once_and_keep_their_own_weights_and_layers(lowered, slopes, kinds, trains):
    model, x = nn.Sequential(*map(Stage, slopes)), paddle.randn([8, 16])
    x.stop_gradient = not trains
    with paddle.set_grad_enabled(trains):
        wanted = results(model, x)
        astjit.compile(model, full_graph=True, freeze=not trains)
        for _ in range(3):
            for got, expected in zip(results(model, x), wanted, strict=True):
                np.testing.assert_allclose(got.numpy(), expected.numpy(), rtol=1e-4, atol=1e-5)
    calls = variants(model)[0].executable.plan.natives.values()
    assert (len(calls), len(lowered)) == (4, kinds)
    for call in calls:
        own = {node.location.layer for node in call.recorded.nodes()}
        assert len(call.programs) == 1 + trains
        assert {step.location.layer for program in call.programs for step in program.steps if step.location} <= own


def test_a_refusal_holds_for_every_twin(lowered):
    def chain(x):
        for _ in range(3):
            x = F.interpolate(x.tanh() + 1, scale_factor=1, mode="bicubic").exp().msort()
        return x

    compiled, x = astjit.compile(chain, full_graph=True), paddle.randn([1, 2, 4, 4])
    for _ in range(3):
        np.testing.assert_allclose(compiled(x).numpy(), chain(x).numpy(), rtol=1e-4)
    plan = variants(compiled)[0].executable.plan
    assert list(plan.reasons.values()).count("`mode` is 'bicubic'") == 3
    assert (plan.native_calls, len(lowered)) == (6, 3)
