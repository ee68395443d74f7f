"""Sampling, sorting and suppression as native code, against eager: where data decides what is read, and at ties."""

import lowering_cases as cases
import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from agreement import agree, ran_natively, variants
from lowering_edges import Joint, difference
from native_graphs import run

import astjit
from astjit.passes.outputs import separate_outputs
from astjit.passes.simplify import simplify
from astjit.targets.cpu.loading import compile_native

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape).astype("float32")


class Native:
    """An expression of named inputs, all of whose sizes are left to run time unless they are `fixed`."""

    def __init__(self, expression, fixed=False, **examples):
        self.expression, self.examples = expression, examples
        self.graph = cases.lowered(self.recorded(examples, not fixed).graph)
        assert cases.calls_left(self.graph) == []
        simplify(self.graph)
        separate_outputs(self.graph)
        self.function = compile_native(self.graph)

    def recorded(self, inputs, varies):
        reals = {name: paddle.to_tensor(x) if isinstance(x, np.ndarray) else x for name, x in inputs.items()}
        return cases.Recording(self.expression, {name: cases.track(x, varies) for name, x in reals.items()})

    def exits(self, **changes):
        return run(self.function, *(self.examples | changes).values()) is None

    def check(self, noise=0.0, **changes):
        inputs = self.examples | changes
        results = run(self.function, *inputs.values())
        assert results is not None, "the run exits"
        for got, wanted in zip(results[1:], self.recorded(inputs, False).reals, strict=True):
            assert difference(got, wanted.numpy(), noise) is None


@pytest.mark.parametrize(
    ("settings", "rank"),
    [
        ("'bilinear', 'zeros', False", 2),
        ("'bilinear', 'border', True", 2),
        ("'bilinear', 'reflection', True", 2),
        ("'nearest', 'reflection', False", 2),
        ("'nearest', 'zeros', True", 3),
        ("'bilinear', 'zeros', True", 3),
    ],
)
def test_grid_sample(settings, rank):
    def inputs(images, channels, size, points):
        grid = normal(images, *[points] * rank, rank) * 1.2
        odd = rng.choice([np.nan, np.inf, -np.inf, 1e30, -1, 1, 0, 0.25, -0.75, 3], grid.shape)
        x = normal(images, channels, *range(size, size + rank))
        x[0, 0].flat[[0, -1]] = np.nan, np.inf
        return {"x": x, "grid": np.where(rng.random(grid.shape) < 0.2, odd, grid).astype("float32")}

    native = Native(f"F.grid_sample(x, grid, {settings})", **inputs(2, 3, 4, 9))
    for sizes in [(2, 3, 4, 9), (1, 37, 1, 4), (3, 8, 5, 1)]:
        native.check(2e-5, **inputs(*sizes))


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_the_gradient_of_a_grid_is_finite_where_eagers_is(padding):
    """Its terms are added in another order, so it may be NaN where eager's is infinite."""
    joint = Joint(f"F.grid_sample(image, places, padding_mode='{padding}')", "float32")
    for trial, *inputs in joint.trials(1):
        given = [*inputs[0].values(), *inputs[1]]
        got, wanted = run(joint.native, *given)[-1], joint.eager(*inputs)["gradient of places"]
        assert difference(got, np.where(np.isinf(wanted) & np.isnan(got), got, wanted), 2e-5) is None, trial


def test_the_nearest_pixels_are_not_blended():
    compiled = agree(
        lambda x, grid: F.grid_sample(x, grid, "nearest"), [*map(paddle.randn, ([2, 1, 9, 9], [2, 30, 30, 2]))]
    )
    assert ran_natively(compiled) and "blend" not in steps(compiled)


def test_a_few_samples_of_a_large_image_are_read_where_they_lie():
    native = Native("F.grid_sample(x, grid)", True, x=normal(2, 11, 40, 50), grid=normal(2, 3, 2, 2))
    native.check(2e-5)


def deformable_attention(values, places, weights, join):
    samples = [F.grid_sample(value, places[:, :, level], align_corners=False) for level, value in enumerate(values)]
    return (join(samples) * weights).sum(-1), samples


def steps(compiled):
    return [step.label for variant in variants(compiled) for step in variant.executable.plan.steps()]


@pytest.mark.parametrize(
    ("join", "is_fused"),
    [
        (lambda samples: paddle.stack(samples, -2).flatten(-2), True),
        (lambda samples: paddle.concat(samples, -1), True),
        (lambda samples: paddle.stack(samples, -1).flatten(-2), False),
        (lambda samples: paddle.concat([samples[0], samples[1].detach()], -1), True),
    ],
)
def test_a_weighted_sum_of_samples_is_a_blend(join, is_fused):
    arrays = normal(2, 5, 4, 6), normal(2, 5, 2, 3), normal(2, 900, 2, 3, 2) * 0.7, normal(2, 1, 900, 6)

    def model(first, second, places, weights):
        return deformable_attention([first, second], places, weights, join)[0]

    def derivatives(function):
        inputs = [paddle.to_tensor(array, stop_gradient=False) for array in arrays]
        (result := function(*inputs)).sin().sum().backward()
        return [result, *(x.grad for x in inputs)]

    compiled = astjit.compile(model, full_graph=True)
    for _ in range(3):
        for got, wanted in zip(derivatives(compiled), derivatives(model)):
            assert got is wanted is None or difference(got.numpy(), wanted.numpy(), 2e-5) is None
    assert {"blend", "blend_table_grad", "blend_weight_grad"} <= set(steps(compiled))
    served = agree(model, list(map(paddle.to_tensor, arrays)))
    assert any("reduce_sum" in label for label in steps(served)) != is_fused


def test_an_infinite_weight_of_samples_is_left_to_paddle():
    weights = normal(2, 1, 7, 3)
    call = "(w * F.grid_sample(x, grid)).sum(3)"
    native = Native(call, x=normal(2, 5, 4, 6), grid=normal(2, 7, 3, 2), w=weights)
    native.check(2e-5, w=np.where(weights > 1, np.nan, weights))
    assert native.exits(w=np.where(weights > 1, np.inf, weights))


def test_paddle_grad_finds_the_samples_under_a_weighted_sum():
    def slope(x, grid, weights):
        total, samples = deformable_attention([x], grid, weights, lambda samples: samples[0])
        return paddle.grad(total.square().sum(), samples)[0]

    arrays = normal(2, 5, 4, 6), normal(2, 7, 1, 3, 2), normal(2, 1, 7, 3)
    assert "blend" in steps(agree(slope, [paddle.to_tensor(array, stop_gradient=False) for array in arrays]))


def boxes_in(*shape, reach=60.0):
    corners = rng.uniform(-0.2, 1, (*shape, 2)) * reach
    return np.concatenate([corners, corners + rng.uniform(0.01, 0.7, corners.shape) * reach], -1).astype("float32")


@pytest.mark.parametrize("settings", ["(3, 2), 0.25", "2, 0.3, 2, False"])
def test_roi_align(settings):
    def inputs(channels, size, *counts):
        x = normal(len(counts), channels, size, size + 3)
        x[0, 0, -1, -1] = np.nan
        return {"x": x, "boxes": boxes_in(sum(counts)), "counts": np.array(counts, "int32")}

    native = Native(f"paddle.vision.ops.roi_align(x, boxes, counts, {settings})", **(given := inputs(3, 12, 5, 9)))
    for sizes in [(3, 12, 5, 9), (35, 9, 2, 0, 3), (8, 1, 4), (2, 5, 0, 0)]:
        native.check(2e-5, **inputs(*sizes))
    assert native.exits(counts=np.array([5, 8], "int32")) and native.exits(counts=np.array([15, -1], "int32"))
    assert native.exits(boxes=given["boxes"] * np.nan) and native.exits(x=given["x"] * np.inf)


def test_a_level_of_a_pyramid_may_have_no_boxes_when_it_is_recorded_or_later():
    def levels(*counts):
        boxes = {name: boxes_in(count) for name, count in zip("ab", counts)}
        return boxes | {name: np.array([count], "int32") for name, count in zip("mn", counts)}

    aligned = "paddle.vision.ops.roi_align(x, {}, 2, 0.25)".format
    native = Native(f"paddle.concat([{aligned('a, m')}, {aligned('b, n')}])", x=normal(1, 5, 9, 9), **levels(0, 4))
    for counts in [(0, 4), (3, 0), (2, 1), (0, 0)]:
        native.check(2e-5, **levels(*counts))


@pytest.mark.parametrize("count", [1, 40])
def test_roi_align_reads_what_frozen_convolutions_give(count, serving):
    layers = paddle.nn.Sequential(paddle.nn.Conv2D(16, 32, 3), paddle.nn.ReLU(), paddle.nn.Conv2D(32, 32, 1))
    layers.eval()

    def model(x, boxes, counts):
        return paddle.vision.ops.roi_align(layers(x), boxes, counts, 2, 0.5)

    arrays = normal(1, 16, 30, 30), boxes_in(count), np.array([count], "int32")
    assert "outer_blend" in steps(agree(model, list(map(paddle.to_tensor, arrays)), freeze=True))


def hardest_for_quicksort(length):
    """Numbers for which the median of three is always among the least, so that a heap takes over."""
    values, places = np.full(length, length), list(range(length))
    for first in range(0, length - 4, 2):
        middle = first + (length - first) // 2
        values[places[first + 1]], values[places[middle]] = first, first + 1
        places[first], places[middle] = places[middle], places[first]
    return np.minimum(values, length // 2)


def rows_of(dtype):
    """Rows with few ties, with little else, and with special values."""
    for length in (1, 2, 3, 4, 16, 17, 40, 333, 2000):
        spread = rng.standard_normal((4, length)) * [[1e6], [30], [2], [0.3]]
        spread = np.vstack([spread.round(), np.sort(spread.round()), hardest_for_quicksort(length)]).astype(dtype)
        limits = [np.nan, -np.nan, np.inf, -np.inf, -0.0, 1e-40] if "float" in dtype else [np.iinfo(dtype).min, -1]
        odd = rng.choice(np.array(limits, dtype), spread.shape)
        yield np.vstack([spread, np.where(rng.random(spread.shape) < 0.3, odd, spread)])


@pytest.mark.parametrize(("dtype", "stable"), [("float32", False), ("int64", False), ("float64", True)])
def test_sorting_leaves_ties_where_eager_does(dtype, stable):
    calls = f"x.argsort(stable={stable}), x.argsort(-1, True, {stable}), x.T.sort(0, True, {stable})"
    native = Native(calls, x=np.zeros((2, 3), dtype))
    for x in rows_of(dtype):
        native.check(x=x)
    if not paddle.__version__.startswith("3.2."):  # where an empty operand is left to Paddle
        native.check(x=np.zeros((2, 0), dtype))


@pytest.mark.parametrize(("dtype", "settings"), [("float32", ""), ("int32", "largest=False, sorted=False")])
def test_top_k_picks_among_ties_as_eager_does(dtype, settings):
    native = Native(f"x.topk(k, {settings})", x=np.zeros((2, 3), dtype), k=2)
    for x in rows_of(dtype):
        length = x.shape[1]
        for k in {1, 2, 5, 6, 31, length // 2, length} & set(range(1, length + 1)):
            native.check(x=x, k=k)
    assert native.exits(k=4) and native.exits(k=0)


@pytest.mark.parametrize(
    "call",
    [
        "_C_ops.multiclass_nms3(boxes, scores, paddle.ones([1], 'int32'), 0.3, 40, 9, 0.4, True, 1.0, -1)",
        "_legacy_C_ops.multiclass_nms3(boxes, scores, None, 'score_threshold', 0.3, 'nms_top_k', -1, 'keep_top_k', -1,"
        " 'normalized', False)",
    ],
)
def test_multiclass_suppression(call):
    def inputs(images, classes, count, reach=60.0):
        boxes, scores = boxes_in(images, count, reach=reach).round(), rng.random((images, classes, count), "float32")
        boxes[:, ::7], scores[:, :, ::5] = boxes[:, ::7, ::-1], scores[:, :, ::5].round(1)
        boxes[0, -1, 0] = scores[0, -1, 0] = np.nan
        return {"boxes": boxes, "scores": scores}

    native = Native(f"paddle.{call}", **(given := inputs(2, 3, 20)))
    for sizes in [(2, 3, 20), (1, 1, 3), (3, 5, 900), (2, 2, 400, 3.0), (1, 30, 150, 1.0)]:
        native.check(**inputs(*sizes))
    native.check(scores=given["scores"] * 0)
    native.check(scores=given["scores"] * np.float32([0, 1])[:, None, None])
