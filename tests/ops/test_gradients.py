"""Each gradient rule against eager Paddle: natively, with run-time sizes, and differentiated again."""

import numpy as np
import paddle
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from sketches import Sketch

from astjit.autograd import join
from astjit.autograd.join import Differentiated
from astjit.compiler import compile_graph
from astjit.compiler.plan import Settings

N, ALL = "n", slice(None)
ROWS, IMAGE = (N, 5), (N, 4, 7, 6)


def unary(op, *args, shape=ROWS, **kwargs):
    return [shape], lambda g, x: g(op, x, *args, **kwargs)


def positive(op, *args):
    return [ROWS], lambda g, x: g(op, g("operator.add", g("paddle.abs", x), 0.5), *args)


def call(op, *shapes, **kwargs):
    return list(shapes), lambda g, *xs: g(op, *xs, **kwargs)


def classes(g, x, axis):
    return g("paddle.argmax", g("paddle.sin", x), axis)


def chunks(g, x):
    a, _, c = g("paddle.split", x, [1, 2, 2], 1)
    return g("operator.mul", g("operator.mul", a, c), g("operator.getitem", x, (ALL, slice(2, 4))))


def assigned(g, x, y):
    z = g("paddle.sin", x)
    g("operator.setitem", z, (ALL, slice(1, None, 2)), y)
    g("operator.setitem", z, 0, g("operator.getitem", x, 1))
    return g("paddle.exp", z)


def batch_norm(training):
    def build(g, x, weight, bias):
        mean, variance = g("paddle.zeros", [4], "float64"), g("paddle.ones", [4], "float64")
        return g("F.batch_norm", x, mean, variance, weight, bias, training=training)

    return [IMAGE, (4,), (4,)], build


def grid_sample(*settings):
    return [IMAGE, (N, 3, 2, 2)], lambda g, x, grid: g("F.grid_sample", x, g("operator.mul", grid, 0.5), *settings)


def roi_align(g, x, aligned=True):
    boxes = g("paddle.to_tensor", [[0.5, -2, 9, 5.5], [2, 2, 2.5, 7], [1, 3, 5, 3.5]], "float64")
    return g("paddle.vision.ops.roi_align", x, boxes, g("paddle.to_tensor", [1, 2], "int32"), (2, 3), aligned=aligned)


CASES = {
    **{op: unary(f"paddle.{op}") for op in ["abs", "exp", "expm1", "tanh", "erf", "sin", "cos", "square", "sum"]},
    **{op: unary(f"paddle.{op}") for op in ["atan", "sinh", "cosh", "asinh"]},
    **{op: unary(f"paddle.{op}") for op in ["floor", "ceil", "round", "trunc"]},
    **{op: positive(f"paddle.{op}") for op in ["sqrt", "rsqrt", "log", "log1p", "reciprocal"]},
    **{op: unary(f"F.{op}") for op in ["relu", "relu6", "leaky_relu", "sigmoid", "silu", "gelu", "softplus", "elu"]},
    **{op: unary(f"F.{op}") for op in ["hardswish", "hardsigmoid", "softmax", "log_softmax", "normalize"]},
    **{op: unary(f"paddle.{op}", 1) for op in ["max", "amin", "mean", "var", "logsumexp", "cumsum", "flip"]},
    **{op: call(f"paddle.{op}", ROWS, (5,)) for op in ["add", "subtract", "multiply", "maximum", "minimum"]},
    "divide": ([ROWS, (5,)], lambda g, x, y: g("operator.truediv", x, g("paddle.exp", y))),
    "mod": ([ROWS, ROWS], lambda g, x, y: g("operator.mod", x, g("paddle.exp", y))),
    "pow": positive("operator.pow", 1.5),
    "clip": unary("paddle.clip", -1, 1),
    "cast": unary("Tensor.astype", "float32"),
    "detach": ([ROWS], lambda g, x: g("operator.mul", x, g("Tensor.detach", x))),
    "where": ([ROWS, (5,)], lambda g, x, y: g("paddle.where", g("operator.gt", x, y), x, y)),
    "transpose": ([IMAGE], lambda g, x: g("paddle.sin", g("paddle.transpose", x, [2, 0, 3, 1]))),
    "slice": ([IMAGE], lambda g, x: g("paddle.sin", g("operator.getitem", x, (slice(1, None), 2, slice(1, 6, 2))))),
    "rows": ([ROWS], lambda g, x: g("operator.mul", *(g("operator.getitem", x, row) for row in (0, 1)))),
    "chunks": ([ROWS], chunks),
    "assigned": ([ROWS, (2,)], assigned),
    "concat": ([ROWS, (2, 5)], lambda g, x, y: g("paddle.concat", [x, y, x])),
    "embedding": ([ROWS, (5, 3)], lambda g, x, table: g("F.embedding", classes(g, x, 1), table)),
    "index_add": ([ROWS, (5, 5)], lambda g, x, y: g("paddle.index_add", y, classes(g, x, 1), 0, x)),
    "cross_entropy": ([ROWS], lambda g, x: g("F.cross_entropy", x, classes(g, x, 1))),
    "mse_loss": call("F.mse_loss", ROWS, ROWS),
    "linear": call("F.linear", (N, 3, 5), (5, 4), (4,)),
    "matmul": call("paddle.matmul", (N, 3, 5), (N, 4, 5), transpose_y=True),
    "attention": call("F.scaled_dot_product_attention", *[(2, N, 2, 3)] * 3),
    "layer_norm": ([ROWS, (5,), (5,)], lambda g, x, weight, bias: g("F.layer_norm", x, [5], weight, bias)),
    "batch_norm": batch_norm(training=True),
    "frozen_batch_norm": batch_norm(training=False),
    "conv": call("F.conv2d", IMAGE, (6, 2, 3, 2), (6,), stride=[2, 1], padding=[1, 2, 0, 1], groups=2),
    "depthwise_conv": call("F.conv2d", IMAGE, (4, 1, 3, 3), padding=2, dilation=2, groups=4),
    "pointwise_conv": call("F.conv2d", IMAGE, (3, 4, 1, 1)),
    "transposed_conv": call("F.conv2d_transpose", IMAGE, (4, 3, 3, 3), stride=2, padding=1),
    "sort": unary("paddle.sort", 0, True),
    "grid_sample": grid_sample("bilinear", "zeros", False),
    "reflected_grid_sample": grid_sample("bilinear", "reflection", False),
    "nearest_grid_sample": grid_sample("nearest", "border", True),
    "roi_align": ([(2, 4, N, 6)], lambda g, x: roi_align(g, x, aligned=False)),
    "thin_roi_align": ([(2, 4, N, 6)], roi_align),  # Paddle's gradient is that of a wider box
    "max_pool": unary("F.max_pool2d", 3, 2, 1, shape=IMAGE),
    "avg_pool": unary("F.avg_pool2d", 3, 2, 1, shape=IMAGE),
    "adaptive_pool": unary("F.adaptive_avg_pool2d", 1, shape=IMAGE),
    "uneven_adaptive_pool": unary("F.adaptive_avg_pool2d", [4, 19], shape=IMAGE),
}


def draw(shapes, n, seed, noise=0.0):
    """Without noise these are halves, so that ties and kinks are hit often."""
    rng = np.random.default_rng(seed)
    arrays = [rng.integers(-6, 7, [n if size is N else size for size in shape]) / 2 for shape in shapes]
    return [paddle.to_tensor(array + noise * rng.random(array.shape), stop_gradient=False) for array in arrays]


def compiled(name, varying):
    shapes, build = CASES[name]
    g = Sketch(
        *draw(shapes, 3, 0), varying=[[at for at, size in enumerate(s) if size is N and varying] for s in shapes]
    )
    graph = g.finish(build(g, *g.inputs))
    executable = compile_graph(graph, Settings(grad_enabled=True, however_small=True))
    targets = [target for native in executable.natives.values() for target in getattr(native, "args", [native])[:1]]
    targets = [target for target in targets if isinstance(target, Differentiated)]
    assert len(targets) == 1 and executable.plan.native_operations == executable.plan.operations, executable.source
    return executable.run, compile_graph(graph, Settings(native=False, grad_enabled=True)).run, targets[0]


def weighted_sum(tensors):
    return sum(
        (x * paddle.arange(x.size, dtype=x.dtype).reshape(x.shape).cos()).sum() for x in tensors if x is not None
    )


def derivatives(run, inputs, create_graph=False):
    _, y = run(*inputs)
    total = weighted_sum([y])
    return [y, *paddle.grad(total * total + total, inputs, create_graph=create_graph, allow_unused=True)]


def assert_same(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert (got is None) == (wanted is None)
        if got is not None:
            scale = 1e-5 * max(1, np.nanmax(np.abs(wanted.numpy()), initial=0))
            np.testing.assert_allclose(got.numpy(), wanted.numpy(), rtol=1e-5, atol=scale, strict=True)


@pytest.mark.parametrize("varying", [False, True], ids=["fixed", "varying"])
@pytest.mark.parametrize("name", CASES)
def test_native_gradient_is_eagers(name, varying):
    run, eager, segment = compiled(name, varying)

    @settings(max_examples=max(6, settings().max_examples // 20), phases=[Phase.generate])
    @given(st.integers(2, 9) if varying else st.just(3), st.integers(0, 2**16))
    def check(n, seed):
        runs = segment.native_backward_runs
        assert_same(*(derivatives(each, draw(CASES[name][0], n, seed)) for each in (run, eager)))
        assert segment.native_backward_runs == runs + 1

    check()


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("cast", "detach", "thin_roi_align")])
def test_second_derivative_is_the_slope_of_eagers_gradient(name, monkeypatch):
    """By finite differences. Where Paddle has no second derivative, the backward as Paddle calls is still checked."""
    run, eager, segment = compiled(name, varying=True)
    inputs, direction = draw(CASES[name][0], 4, 1, noise=0.3), draw(CASES[name][0], 4, 2)
    try:
        derivatives(eager, inputs, create_graph=True)
    except RuntimeError:
        with pytest.raises(RuntimeError, match="doesn't have any grad op"):
            derivatives(run, inputs, create_graph=True)
        monkeypatch.setattr(join._Run, "rehearse", lambda *args: None)
    found = derivatives(run, inputs, create_graph=True)
    assert segment.stays_in_paddle
    assert_same(found, derivatives(eager, inputs))

    second = paddle.grad(weighted_sum([*found[1:], inputs[0] * 0]), inputs, allow_unused=True)
    slope = sum((g * step).sum().item() for g, step in zip(second, direction) if g is not None)
    ahead, behind = (
        weighted_sum(derivatives(eager, [x + size * step for x, step in zip(inputs, direction)])[1:]).item()
        for size in (1e-6, -1e-6)
    )
    assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("name", ["sigmoid", "silu", "softplus", "elu"])
def test_second_derivative_is_finite_where_an_exponential_overflows(name):
    run, _, segment = compiled(name, varying=False)
    x = paddle.to_tensor(np.resize([-1000.0, 1000.0, 0.5], (3, 5)), stop_gradient=False)
    (slope,) = paddle.grad(run(x)[1], x, create_graph=True)
    assert segment.stays_in_paddle
    assert paddle.grad(slope, x)[0].isfinite().all()


def laplacian_loss(g, x, y, weight):
    u = g("paddle.sum", g("paddle.tanh", g("operator.matmul", g("paddle.concat", [x, y], 1), weight)), 1)
    curvatures = []
    for variable in (x, y):
        (slope,) = g("paddle.grad", u, variable, create_graph=True)
        curvatures += g("paddle.grad", [slope], [variable], [g("paddle.cos", variable)], create_graph=True)
    return g("paddle.square", g("operator.add", *curvatures))


@pytest.mark.parametrize("varying", [False, True], ids=["fixed", "varying"])
def test_paddle_grad_is_part_of_the_graph_to_any_order(varying, monkeypatch):
    shapes = [(N, 1), (N, 1), (2, 4)]
    monkeypatch.setitem(CASES, "laplacian", (shapes, laplacian_loss))
    run, eager, segment = compiled("laplacian", varying)
    assert_same(*(derivatives(each, draw(shapes, 3 + varying, 1, noise=0.3)) for each in (run, eager)))
    assert segment.native_backward_runs == 1

    def through_history(each):
        x, _, weight = draw(shapes, 3, 1, noise=0.3)
        return each(x, paddle.sin(x), weight)[1:]

    assert_same(through_history(run), through_history(eager))
