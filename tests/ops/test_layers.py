"""Paddle's own layers, which pass their arguments in their own ways, are lowered whole."""

import copy
from dataclasses import replace

import numpy as np
import paddle
import pytest
from paddle import nn

import astjit
from astjit.compiler import pipeline
from astjit.ops import effects

LAYERS = """
ReLU() ReLU6() LeakyReLU() PReLU(4) ELU() CELU() SELU() GELU() Silu() Swish() Mish() Sigmoid() Tanh() Softplus()
Hardswish() Hardsigmoid() Hardtanh() Softsign() LogSigmoid() Softmax() LogSoftmax() GLU() Flatten() Linear(6,3)
Conv2D(4,2,3) Conv2D(4,4,3,padding=1,padding_mode='reflect') Conv2DTranspose(4,2,3,2) MaxPool2D(2) AvgPool2D(2)
AdaptiveAvgPool2D(1) AdaptiveMaxPool2D(2) Upsample(scale_factor=2) UpsamplingBilinear2D(scale_factor=2) Pad2D(1)
ZeroPad2D(1) PixelShuffle(2) ChannelShuffle(2) BatchNorm2D(4) BatchNorm(4) BatchNorm(4,'relu') BatchNorm(4,'sigmoid')
LayerNorm(6) GroupNorm(2,4) InstanceNorm2D(4) Dropout() Dropout2D() Dropout(axis=1)
"""


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("training", [False, True])
def test_layers_leave_no_call_to_paddle(monkeypatch, training):
    left = []

    def place(graph, settings):
        left.extend(
            node.op
            for node in original(graph, replace(settings, however_small=True)).graph.nodes()
            if effects.is_recorded(node)
        )
        return pipeline.Placement(graph)

    original = pipeline.place
    monkeypatch.setattr(pipeline, "place", place)
    for text in LAYERS.split():
        layer = nn.Sequential(eval(text, vars(nn)), nn.Tanh())
        layer.train() if training else layer.eval()
        twin, compiled = copy.deepcopy(layer), astjit.compile(layer, full_graph=True)
        with paddle.set_grad_enabled(training):
            for _ in range(3):
                x = paddle.randn([2, 4, 6, 6]) * nn.Linear(1, 1).weight
                got, wanted = (paddle.seed(0) and model(x).numpy() for model in (compiled, twin))
                np.testing.assert_allclose(got, wanted, atol=1e-6)
        assert left == [], text
