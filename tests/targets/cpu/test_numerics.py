"""Accuracy and special values of the arithmetic in kernels."""

import numpy as np
import paddle
import pytest
from native_graphs import Sketch, can_run, check, run
from primitive_reference import PLAIN

from astjit.ir.primitives import TRANSCENDENTAL
from astjit.targets.cpu.llvm import target
from astjit.targets.cpu.loading import compile_native

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -3.0, 2.0, 1e-40, -1e-40, 88.7, -103.0, 709.7, -745.0, 3e38]
SPECIAL += [np.inf, -np.inf, np.nan]
CPUS = [cpu for cpu in (target.host(), target.BASELINE) if can_run(cpu)]


def compute(op, *arrays):
    sketch = Sketch()
    result = getattr(sketch, op)(*(sketch.tensor(*x.shape, dtype=x.dtype.name) for x in arrays))
    return run(compile_native(sketch.returns(result)), *arrays)[1]


def assert_within(actual, op, *arrays, ulps):
    with np.errstate(all="ignore"):
        exact = PLAIN[op](*(x.astype("float64") for x in arrays))
        rounded = exact.astype(actual.dtype)
        is_special = ~np.isfinite(rounded) | (exact == 0)
        errors = np.where(is_special, 0, abs(actual - exact) / np.spacing(abs(rounded)))
    assert errors.max() <= ulps, [x[errors.argmax()] for x in arrays]
    np.testing.assert_array_equal(actual[is_special], rounded[is_special])
    np.testing.assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0]))


def samples(dtype):
    random = np.random.default_rng(0)
    patterns = np.frombuffer(random.bytes(400_000), dtype)
    scaled = [random.standard_normal(20_000) * scale for scale in (0.1, 1, 5, 100, 1e5)]
    return np.concatenate([np.array(part, dtype) for part in (SPECIAL, patterns, *scaled, np.arange(999) * np.pi / 2)])


@pytest.mark.parametrize("cpu", CPUS, ids=lambda cpu: cpu.cpu)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", [*sorted(TRANSCENDENTAL), "sqrt", "round", "ceil"])
def test_elementary_functions_are_within_a_few_ulps(op, dtype, cpu):
    x = samples(dtype)
    with target.targeting(cpu):
        assert_within(compute(op, x), op, x, ulps=6 if op == "tanh" else 4)


@pytest.mark.parametrize("cpu", CPUS, ids=lambda cpu: cpu.cpu)
@pytest.mark.parametrize("op", ["sin", "cos"])
def test_sines_are_accurate_next_to_every_zero(op, cpu):
    x = (np.arange(340_000) * np.pi / 2).astype("float32")
    with target.targeting(cpu):
        assert_within(compute(op, x), op, x, ulps=4)


@pytest.mark.parametrize("cpu", CPUS, ids=lambda cpu: cpu.cpu)
@pytest.mark.parametrize("op", ["sin", "cos"])
def test_sines_of_large_angles_are_accurate_next_to_zeros(op, cpu):
    x = np.random.default_rng(0).integers(0x49000000, 0x7F800000, 200_000, "uint32").view("float32")
    x = x[np.argsort(abs(np.sin(2 * x.astype("float64"))))[:5000]]
    x = np.append(x, np.float32([16367173 * 2.0**72, float.fromhex("0x1.47d0fep+34")]))  # within 1e-8 of a zero
    with target.targeting(cpu):
        assert_within(compute(op, x), op, x, ulps=4)
        doubles = np.geomspace(1e5, 1e15, 5000).round() * (np.pi / 4)
        assert_within(compute(op, doubles), op, doubles, ulps=4)


@pytest.mark.parametrize("cpu", CPUS, ids=lambda cpu: cpu.cpu)
def test_powers_are_accurate_over_the_whole_range_of_results(cpu):
    base = abs(samples("float32"))
    with np.errstate(all="ignore"), target.targeting(cpu):
        exponent = (np.random.default_rng(0).uniform(-120, 120, len(base)) / np.log(base)).astype("float32")
        base = np.where(np.isnan(base), np.nan, base)  # the C library tells a signalling NaN from a quiet one
        assert_within(compute("pow", base, exponent), "pow", base, exponent, ulps=1)


@pytest.mark.parametrize("cpu", CPUS, ids=lambda cpu: cpu.cpu)
@pytest.mark.parametrize("op", ["tanh", "erf"])
def test_saturation_is_exact(op, cpu):
    x = np.linspace(-20, 20, 100_001, dtype="float32")
    with target.targeting(cpu):
        y = compute(op, x)
    assert abs(y).max() == 1 and (y == np.sign(x))[abs(x) > 9].all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", ["pow", "div", "floordiv", "mod"])
def test_binary_functions_on_every_pair_of_special_values(op, dtype):
    values = np.array([*SPECIAL[:12], *SPECIAL[-3:], *np.random.default_rng(0).normal(0, 9, 40)], dtype)
    a, b = (grid.ravel() for grid in np.meshgrid(values, values))
    if op == "floordiv":  # whole numbers this large depend on the precision of the steps
        a, b = a[abs(b) != values[10]], b[abs(b) != values[10]]
    assert_within(compute(op, a, b), op, a, b, ulps=1)


@pytest.mark.parametrize("exponent", [1, 2, 3, -1, 0.5, -0.5, 1.5])
def test_constant_exponents_mean_what_pow_means(exponent):
    x = np.array(SPECIAL, "float32")
    sketch = Sketch()
    actual = run(compile_native(sketch.returns(sketch.pow(sketch.tensor(len(x)), exponent))), x)[1]
    assert_within(actual, "pow", x, np.full_like(x, exponent), ulps=2)


@pytest.mark.parametrize("op", ["maximum", "minimum", "reduce_max", "reduce_min", "argmax"])
def test_a_nan_anywhere_is_seen(op):
    sketch = Sketch()
    x = sketch.tensor(45, 45)
    if op.endswith("imum"):
        pairs = [(x, 0), (0, x), (x, sketch.transpose(x, 1, 0)), (np.nan, x)]
        results = [getattr(sketch, op)(*pair) for pair in pairs]
    else:
        results = [sketch.reduce(op, x, 0), sketch.reduce(op, x, 1)]
    data = np.random.default_rng(0).standard_normal((45, 45)).astype("float32")
    check(sketch.returns(*results), [data], [np.where(np.eye(45, k=2), np.nan, data)])


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_division_exits_even_when_unused(dtype):
    sketch = Sketch()
    a, b = sketch.tensor(3, dtype=dtype), sketch.tensor(3, dtype=dtype)
    sketch.mod(a, b)
    function = compile_native(sketch.returns(sketch.add(a, b)))
    a = np.array([7, -7, np.iinfo(dtype).min], dtype)
    exits = [run(function, a, np.array(b, dtype)) is None for b in ([2, -1, 3], [2, 0, 3], [1, 1, -1])]
    assert exits == [False, True, True]


def test_floats_that_fit_no_integer_convert_as_on_the_host():
    sketch = Sketch()
    x = sketch.tensor(len(SPECIAL))
    check(sketch.returns(*(sketch.cast(x, dtype) for dtype in ("int32", "int64", "bool"))), [np.array(SPECIAL, "f")])


@pytest.mark.parametrize("is_static", [True, False])
@pytest.mark.parametrize(
    ("shape", "axes"), [((1, 2_000_003), (1,)), ((48, 40_001), (0, 1)), ((200_001, 9), (0,)), ((9001, 2, 50), (0, 2))]
)
def test_long_float32_sums_do_not_drift(shape, axes, is_static):
    sketch = Sketch()
    sizes = [sketch.scalar() for _ in shape]
    x = sketch.tensor(*(shape if is_static else sizes))
    check(sketch.returns(sketch.reduce("reduce_sum", x, *axes)), [*shape, np.full(shape, 0.1, "f")], tolerance=5e-7)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_zeros_have_the_signs_that_paddle_gives(dtype):
    sketch = Sketch()
    a, b = sketch.tensor(19, dtype=dtype), sketch.tensor(19, dtype=dtype)
    column = sketch.view("reshape", a, [19, 1])
    graph = sketch.returns(
        *(sketch.maximum(a, b), sketch.minimum(a, b), sketch.maximum(a, 0.0), sketch.minimum(0.0, a)),
        *(sketch.mod(a, 3.0), sketch.mod(sketch.sub(a, 6.0), 3.0), sketch.mod(sketch.add(a, 6.0), -3.0)),
        sketch.reduce("reduce_sum", sketch.view("broadcast", column, [19, 2]), 1),
    )
    x, y = (paddle.to_tensor(np.resize(np.array(zeros, dtype), 19)) for zeros in ([0, -0.0], [0, 0, -0.0, -0.0]))
    zero = paddle.zeros_like(x)
    wanted = [paddle.maximum(x, y), paddle.minimum(x, y), paddle.maximum(x, zero), paddle.minimum(zero, x)]
    wanted += [x % 3, (x - 6) % 3, (x + 6) % -3, paddle.stack([x, x], 1).sum(1, keepdim=True)]
    for got, eager in zip(compile_native(graph)(x, y)[1:], wanted, strict=True):
        np.testing.assert_array_equal(np.signbit(got.numpy()), np.signbit(eager.numpy()))
