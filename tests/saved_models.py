"""Models for the tests of loading, written by Paddle's own exporters in either format."""

import inspect
import os
import subprocess
import sys
import warnings

import numpy as np
import paddle
from paddle import nn
from paddle.static import InputSpec


class Net(nn.Layer):
    """A small recogniser, with a size that is read from a shape."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2D(3, 8, 3, padding=1), nn.BatchNorm2D(8), nn.Hardswish(), nn.Dropout())
        self.head = nn.Linear(8, 5)

    def forward(self, image):
        features = self.features(image)
        steps = features.mean(2).transpose([0, 2, 1]).reshape([image.shape[0], -1, 8])
        return nn.functional.softmax(self.head(steps)), features.max()


class Reader(nn.Linear):
    """A model that astjit must refuse."""

    def forward(self, x):
        return x + self.bias, paddle.vision.ops.read_file(__file__)


def save(model, path, *shapes):
    """Write a Layer or a function of float32 tensors with `paddle.jit.save`, and give the stem."""
    specs = [InputSpec(shape, "float32") for shape in shapes]
    # `x[i] = y` in static mode leaves a note under the program's id. A new program at that address would follow it to
    # a value that has been freed.
    for package in ("dy2static", "pir_dy2static"):
        if recorder := sys.modules.get(f"paddle.jit.{package}.parameter_recorder"):
            recorder._global_inplace_map.params_dict.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        paddle.jit.save(paddle.jit.to_static(model, input_spec=specs, full_graph=True), str(path))
    return str(path)


def save_apart(function, path, *shapes):
    """The same in a process of its own. After thousands of tests, Paddle has crashed while it traced `x[i] = y`."""
    found = f"runpy.run_path({inspect.getfile(function)!r})[{function.__name__!r}]"
    script = f"import runpy, saved_models; saved_models.save({found}, {str(path)!r}, *{shapes})"
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True
    )
    return str(path)


def saved_net(path, seed=0):
    """An eager `Net`, after a copy of it was saved."""
    nets = []
    for _ in range(2):
        paddle.seed(seed)
        nets.append(Net())
        nets[-1].eval()
    save(nets[0], path, [None, 3, None, None])
    return nets[1]


def save_old(build, path, **shapes):
    """Write what `build` makes of the named inputs as a `.pdmodel`. Gives a function that has Paddle run it."""
    with paddle.pir_utils.OldIrGuard(), paddle.base.framework._dygraph_guard(None), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program, start, scope = paddle.static.Program(), paddle.static.Program(), paddle.static.Scope()
        with paddle.static.program_guard(program, start), paddle.static.scope_guard(scope):
            inputs = [paddle.static.data(name, shape, "float32") for name, shape in shapes.items()]
            outputs = paddle.utils.flatten(build(*inputs))
            executor = paddle.static.Executor(paddle.CPUPlace())
            executor.run(start)
            paddle.static.save_inference_model(str(path), inputs, outputs, executor, program=program)

    def run(*inputs):
        config = config_of(path, ".pdmodel")
        config.switch_ir_optim(False)
        config.disable_mkldnn()
        return paddle.inference.create_predictor(config).run([each.clone() for each in inputs])

    return run


def config_of(stem, suffix=".json"):
    config = paddle.inference.Config(f"{stem}{suffix}", f"{stem}.pdiparams")
    config.disable_glog_info()
    return config


def image(*shape, seed=0):
    return paddle.to_tensor(np.random.default_rng(seed).standard_normal(shape, "float32"))


def assert_close(got, wanted):
    got, wanted = (paddle.utils.flatten(side) for side in (got, wanted))
    got, wanted = ([np.asarray(each) for each in side if each is not None] for side in (got, wanted))
    assert [(each.shape, each.dtype) for each in got] == [(each.shape, each.dtype) for each in wanted]
    for one, other in zip(got, wanted):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-5)
