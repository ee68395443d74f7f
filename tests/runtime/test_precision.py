"""The option `precision`, as a user meets it."""

import copy
import dataclasses
import pickle

import numpy as np
import paddle
import pytest
from agreement import ran_natively, variants
from paddle import nn

import astjit
from astjit.cache import requests
from astjit.compiler import frozen
from astjit.targets.cpu.routines.products.narrow import weights

pytestmark = pytest.mark.usefixtures("serving")
BOUNDS = {"float32": (0, 1e-5), "bfloat16": (1e-4, 6e-3), "int8": (6e-3, 0.04)}


def network():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 5))


def assert_at(precision, compiled, x, wanted):
    got = [compiled(x) for _ in range(3)]
    least, most = BOUNDS[precision]
    assert least <= float((got[1] - wanted).norm() / wanted.norm()) < most
    assert got[1].dtype == wanted.dtype and got[1].equal_all(got[2]) and ran_natively(compiled)


def test_errors_say_what_to_write():
    with pytest.raises(ValueError, match='write `freeze=True, precision="int8"`'):
        astjit.compile(precision="int8")
    for wrong, error in ("int4", ValueError), ("bf16", ValueError), (paddle.int8, TypeError), (None, TypeError):
        with pytest.raises(error, match='must be "float32", "bfloat16" or "int8"'):
            astjit.compile(network(), freeze=True, precision=wrong)


def test_each_precision_has_its_own_plan_in_the_cache(monkeypatch):
    monkeypatch.setattr(requests, "is_enabled", True)
    model, x = network(), paddle.randn([2, 9, 64])
    wanted = model(x)
    for precision in [*BOUNDS, "int8"]:
        assert_at(precision, astjit.compile(model, freeze=True, precision=precision), x, wanted)
    assert_at("float32", astjit.compile(model, freeze=True), x, wanted)


def test_a_declared_model_is_narrow_from_its_second_call():
    model, x = network(), paddle.randn([40, 64])
    wanted = model(x)
    astjit.compile(model, freeze=True, precision="int8", dynamic=True)
    assert model(x).equal_all(wanted)
    for rows in 40, 1, 7:
        assert 1e-3 < float((model(x[:rows]) - wanted[:rows]).norm() / wanted[:rows].norm()) < 0.1


def test_copies_and_pickles_keep_it():
    model, x = network(), paddle.randn([9, 64])
    wanted = model(x)
    astjit.compile(model, freeze=True, precision="int8")
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_at("int8", twin, x, wanted)


def test_a_pickled_method_keeps_it():
    model, x = network(), paddle.randn([9, 64])
    method = astjit.compile(model.forward, freeze=True, precision="int8")
    assert_at("int8", pickle.loads(pickle.dumps(method)), x, model(x))


def test_a_narrow_model_is_exported_in_float32(tmp_path):
    model, x = network(), paddle.randn([9, 64])
    wanted = model(x)
    assert_at("int8", astjit.compile(model, freeze=True, precision="int8"), x, wanted)
    astjit.export(model, tmp_path / "model", [(x,)])
    np.testing.assert_allclose(astjit.load(tmp_path / "model")(x).numpy(), wanted.numpy(), atol=1e-5)
    assert_at("int8", model, x, wanted)


def test_a_loaded_model_takes_it(tmp_path):
    model, x = network(), paddle.randn([9, 64])
    astjit.export(model, tmp_path / "model", [(x,)])
    assert_at("int8", astjit.compile(astjit.load(tmp_path / "model"), freeze=True, precision="int8"), x, model(x))


def test_convolutions_are_narrow_where_that_pays():
    layers = (
        nn.Conv2D(3, 64, 3),
        nn.Conv2D(64, 128, 1),
        nn.BatchNorm2D(128),
        nn.ReLU(),
        nn.Conv2D(128, 128, 3, groups=128),
    )
    model, x = nn.Sequential(*layers), paddle.randn([2, 3, 24, 24])
    model.eval()
    wanted = model(x)
    assert_at("int8", astjit.compile(model, freeze=True, precision="int8"), x, wanted)
    assert astjit.explain(model, x).narrowing.weights == ("self.1.weight",)


def test_a_narrow_weight_has_no_other_copy_and_follows_its_source():
    model, other, x = nn.Linear(128, 64), nn.Linear(128, 64), paddle.randn([9, 128])
    astjit.compile(model, freeze=True, precision="int8")
    for rows in 9, 9, 1, 1, 3:
        model(x[:rows])
    assert [layout.name for layout in frozen._packs[id(model.weight)].forms] == ["int8"]
    model.set_state_dict(other.state_dict())
    assert_at("int8", model, x, other(x))


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_what_is_not_finite_lands_where_it_does_in_eager(precision, value):
    model, x = nn.Linear(64, 64), paddle.randn([4, 64])
    compiled = astjit.compile(lambda x: model(x), freeze=True, precision=precision)
    assert_at(precision, compiled, x, model(x))
    for spoilt in x, model.weight:
        spoilt[1, 2] = value
        np.testing.assert_allclose(compiled(x).numpy(), model(x).numpy(), atol=0.1)
        spoilt[1, 2] = 0


def test_a_pixel_that_is_not_finite_spoils_no_other():
    model, x = nn.Conv2D(128, 256, 1), paddle.randn([1, 128, 16, 16])
    compiled = astjit.compile(lambda x: model(x), freeze=True, precision="int8")
    assert_at("int8", compiled, x, model(x))
    x[0, 0, 1, 1] = np.inf  # one of those that the image's centre is made from
    np.testing.assert_allclose(compiled(x).numpy(), model(x).numpy(), atol=0.2)


def test_training_and_float64_stay_exact():
    model, x = network(), paddle.randn([40, 64])
    with paddle.enable_grad():
        compiled = astjit.compile(lambda x: model(x), freeze=True, precision="int8")
        assert_at("float32", compiled, x, model(x))
        assert "int8: nothing was narrowed" in str(astjit.explain(compiled, x))
    model.to(dtype="float64")
    assert_at("float32", compiled, x.astype("float64"), model(x.astype("float64")))


def test_explain_lists_the_weights_and_the_error(tmp_path):
    model, x = network(), paddle.randn([9, 64])
    wanted = model(x)
    assert astjit.explain(model, x).narrowing is None

    def noisy(x):
        return model(x), paddle.rand([3])

    compiled = astjit.compile(noisy, freeze=True, precision="int8")
    report = astjit.explain(compiled, x)
    error = float((compiled(x)[0] - wanted).norm() / wanted.norm())
    assert report.narrowing.weights == ("model.0.weight", "model.2.weight")
    assert report.narrowing.errors == (pytest.approx(error, rel=1e-3), 0)
    report.save(tmp_path / "report.html")
    for text in str(report), (tmp_path / "report.html").read_text():
        assert "int8: 2 weights narrowed" in text and f"{error:.2%}" in text and "2 x model.*.weight" in text


def test_explain_finds_the_error_of_any_result_even_around_a_narrow_model():
    model, x = network(), paddle.randn([9, 64])
    wanted, box = model(x), dataclasses.make_dataclass("Box", ["content"])
    assert_at("int8", astjit.compile(model, freeze=True, precision="int8"), x, wanted)

    def packaged(x):
        y = model(x)
        return {"boxed": box(y), 1: y.flatten().tolist()}

    errors = astjit.explain(astjit.compile(packaged, freeze=True, precision="int8"), x).narrowing.errors
    assert errors == pytest.approx([float((model(x) - wanted).norm() / wanted.norm())] * 2, rel=1e-3)


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_verify_allows_the_precisions_error_and_no_more(precision, monkeypatch):
    model, x = network(), paddle.randn([500, 64])
    options = {"freeze": True, "precision": precision, "verify": True}
    with_ties = astjit.compile(lambda x: (model(x).argmax(1), model(x)), **options)
    compiled = astjit.compile(lambda x: model(x), **options)
    for function in with_ties, compiled:
        function(x)
        assert variants(function)[0].executable.plan.narrowed

    packed = weights.packed
    monkeypatch.setattr(weights, "packed", lambda weight, *rest: packed(weight * 1.2, *rest))
    frozen.forget_packed_weights()
    with pytest.raises(astjit.MismatchError, match=f"away from eager's, and {precision} is allowed"):
        compiled(x)
