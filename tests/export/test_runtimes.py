"""Exported models in Paddle Inference with its default settings, and in ONNX Runtime if paddle2onnx is installed."""

import os
import pickle

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from agreement import native_calls
from paddle import nn
from saved_models import assert_close, config_of, image

import astjit
from astjit.export import checking, exporting, runtimes, static_calls

pytestmark = pytest.mark.filterwarnings("error:.*the model gives eager's results")
swiglu = getattr(F, "swiglu", paddle.incubate.nn.functional.swiglu)  # it moved in Paddle 3.3


@pytest.fixture(autouse=True)
def _with_onnx(_without_onnx, monkeypatch):
    monkeypatch.setattr(exporting, "has_onnx", checking.has_onnx)


def resizes(x):
    last = x.transpose([0, 2, 3, 1])
    return [
        *(F.interpolate(x, scale_factor=scale) for scale in (2, 3, 0.5, [1.5, 4])),
        F.interpolate(x, [x.shape[2] + 3, 7]),
        F.interpolate(x, paddle.shape(last)[2:] * 2, mode="bilinear"),
        F.interpolate(x, [9, 13], mode="bilinear", align_corners=True),
        F.interpolate(x, scale_factor=1.5, mode="bilinear"),
        F.interpolate(x, scale_factor=2, mode="bilinear", align_mode=1),
        nn.UpsamplingBilinear2D(scale_factor=2)(x),
        F.interpolate(last, scale_factor=2, data_format="NHWC"),
    ]


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_resizing(is_dynamic, tmp_path):
    examples = [(image(2, 3, 7, 10),), (image(1, 3, 6, 9),)]
    astjit.export(resizes, tmp_path / "model", examples[: 1 + is_dynamic])
    x = image(3, 3, 5, 11) if is_dynamic else image(2, 3, 7, 10, seed=1)
    assert_close(paddle.inference.create_predictor(config_of(tmp_path / "model")).run([x]), resizes(x))
    assert "trilinear" in (tmp_path / "model.json").read_text()
    model = astjit.compile(astjit.load(tmp_path), full_graph=True, verify=True)
    assert "trilinear" not in astjit.source(model)
    assert_close([model(x) for _ in range(2)][-1], resizes(x))
    assert native_calls(model) == 1


class Block(nn.Layer):
    """What the runtimes can get wrong: a value with several readers, and a write to an empty slice."""

    def __init__(self):
        super().__init__()
        self.inner, self.gate = nn.Linear(64, 64, bias_attr=False), nn.Linear(64, 64, bias_attr=False)

    def forward(self, x):
        x = x + self.inner(x)
        scale = paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)
        mask = paddle.zeros([4, 64])
        mask[:-4], mask[-4:-2] = 1.0, 2.0
        mask = paddle.where(paddle.ones([4, 64], "bool").tril(), mask, -1e9)
        ratios = paddle.stack([x[:, 0, 0], x[:, 0, 1]], -1)
        ratios = ratios * paddle.stack([x[0][0][0], x[0][0][1]])
        return swiglu(self.gate(scale * x), x), x.sin() + paddle.where(x > 0, x, x.cos()), mask, ratios


def test_spellings_that_the_runtimes_get_right(tmp_path):
    net, x = Block(), image(1, 32, 64, seed=1)
    astjit.export(net, tmp_path / "model", [(image(1, 32, 64),)])
    assert_close(paddle.inference.create_predictor(config_of(tmp_path / "model")).run([x]), net(x))
    text = (tmp_path / "model.json").read_text()
    assert "swiglu" not in text and "rsqrt" in text  # which primitives would not have


def test_a_fault_of_paddle_inference_is_reported_with_the_setting_that_avoids_it(tmp_path, monkeypatch):
    def run(prefix, runtime, names, examples):
        results = real(prefix, runtime, names, examples)
        return [[np.full_like(y, np.nan) for y in each] for each in results] if runtime == 0 else results

    real, net = runtimes.run, nn.Linear(4, 4)
    monkeypatch.setattr(runtimes, "run", run)
    with pytest.warns(
        UserWarning, match=r"default settings on example 1.*\nhelp: call `config.disable_onednn\(\)`, or"
    ):
        astjit.export(net, tmp_path / "model", [(image(2, 4),)])
    assert_close(astjit.load(tmp_path)(image(2, 4)), net(image(2, 4)))


@pytest.mark.skipif(paddle.__version__.startswith("3.2."), reason="its oneDNN path can resize")
def test_primitives_are_written_where_paddle_inference_needs_them(tmp_path, monkeypatch):
    monkeypatch.setattr(static_calls, "_SUBSTITUTES", {})
    astjit.export(nn.Upsample(scale_factor=2), tmp_path / "model", [(image(1, 2, 4, 4),)])
    assert "nearest_interp" not in (tmp_path / "model.json").read_text()


def test_a_runtime_that_dies_or_has_ended_does_no_harm(tmp_path, monkeypatch):
    def kill_once_taken(pipe):
        if (answer := load(pipe)) is True and not killed:
            killed.append(runtimes._processes[os.getpid()])
            killed[0].kill()
            killed[0].wait()
            pipe.read()
        return answer

    astjit.export(nn.Linear(4, 4), tmp_path / "model", [(image(2, 4),)])
    load, killed, request = pickle.load, [], (str(tmp_path / "model"), 0, ["input"], [[image(2, 4).numpy()]])
    monkeypatch.setattr(pickle, "load", kill_once_taken)
    assert runtimes.run(*request) == "it kills the process"
    runtimes._processes[os.getpid()] = ended = runtimes._start()
    ended.kill()
    assert runtimes.run(*request)[0][0].shape == (2, 4)


def test_what_paddle2onnx_cannot_convert_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "has_onnx", lambda: True)  # if it is missing, its import is what fails
    with pytest.warns(UserWarning, match="but in paddle2onnx or ONNX Runtime it (kills|raises)"):
        astjit.export(paddle.digamma, tmp_path / "model", [(image(2, 4).abs(),)])
