"""`dynamic=`: one warm-up serves every size, and the results stay eager's where a size is 1."""

import collections
import copy
import dataclasses
import itertools
import pickle
import threading

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from agreement import assert_same, load, ran_natively, recordings, variants
from harness import outcome
from paddle import nn

import astjit
from astjit.ir.graph import Varying
from astjit.runtime import variants as variants_module

pytestmark = pytest.mark.usefixtures("serving")


@pytest.fixture
def compilations(monkeypatch):
    graphs, usual = [], variants_module.compile_graph
    monkeypatch.setattr(variants_module, "compile_graph", lambda *args: graphs.append(args[0]) or usual(*args))
    return graphs


def network():
    net = nn.Sequential(
        nn.Conv2D(3, 8, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2D(2), nn.Flatten(), nn.Linear(32, 4)
    )
    net.eval()
    return net


def varying_axes(compiled):
    (variant,) = variants(compiled)
    tensors = [value for value in variant.graph.inputs if not value.is_weight]
    return [[axis for axis, size in enumerate(each.tensor.shape) if isinstance(size, Varying)] for each in tensors]


@pytest.mark.parametrize("dynamic", [True, {"input": [0, 2, -1]}])
@pytest.mark.parametrize("batch", [1, 2])
def test_one_call_compiles_for_every_size(dynamic, batch, compilations):
    eager = network()
    served = astjit.compile(copy.deepcopy(eager), freeze=True, dynamic=dynamic)
    served(paddle.randn([batch, 3, 8, 8]))
    assert ran_natively(served)
    compilations.clear()
    for shape in ([2, 3, 8, 12], [5, 3, 10, 12], [1, 3, 7, 5], [1, 3, 1, 1]):
        x = paddle.randn(shape)
        assert_same(eager(x), served(x))
    assert (recordings(served), compilations) == (1, [])


def test_sizes_pass_an_eager_statement(compilations):
    def divided(x, log):
        rows, columns = x.shape
        y = paddle.tanh(x * 2 + 1)[:, 1:].exp()
        print(rows, file=log)
        return (paddle.tanh(y) * 3 + 1).reshape([rows, -1]).sum(1) / columns

    with open("/dev/null", "w") as log:
        compiled = astjit.compile(divided, dynamic={"x": [0, 1]})
        for _ in range(2):
            compiled(paddle.randn([1, 6]), log)
        before, _ = recordings(compiled), compilations.clear()
        for shape in ([4, 6], [3, 9], [1, 2]):
            x = paddle.randn(shape)
            assert_same(divided(x, log), compiled(x, log))
    assert (recordings(compiled), compilations, ran_natively(compiled)) == (before, [], True)


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    inside: paddle.Tensor


def test_inputs_are_named_as_in_export():
    @paddle.no_grad()
    def nested(batch, boxes, pair, box, mask=None, **more):
        parts = batch["image"], boxes[0], boxes[1], pair.right, box.inside, more["extra"]
        return [part.exp() * 2 for part in parts]

    axes = {"batch_image": 0, "boxes_1": [-1], "pair_right": (0, 1), "box_inside": [1], "extra": [0], "mask": [0]}
    compiled, new = astjit.compile(nested, dynamic=axes), lambda: paddle.randn([2, 3])
    compiled({"image": new()}, [new(), new()], Pair(new(), new()), Box(new()), extra=new())
    assert varying_axes(compiled) == [[0], [], [1], [0, 1], [1], [0]]


def test_state_and_empty_axes_stay_fixed():
    class Anchored(nn.Layer):
        def __init__(self):
            super().__init__()
            self.anchors = paddle.ones([3])

        def forward(self, x):
            return (x.exp() + self.anchors).tanh()

    compiled = astjit.compile(Anchored(), dynamic=True)
    compiled(paddle.zeros([0, 3]))
    assert varying_axes(compiled) == [[1], []]


SENSITIVE = [
    "x.exp() + y",
    "x * y[0] + y.sum(0, keepdim=True)",
    "(x.exp().squeeze() * 2, y.squeeze().ndim)",
    "(x.squeeze(0).shape, y.squeeze(1).sum(-1))",
    "np.squeeze(x.numpy()).ndim + y.exp()",
    "x.unsqueeze(1).matmul(y.unsqueeze(2)) + 1",
    "x.expand([3, 3]) * 2 + y.sum()",
    "x.exp() * 2 if x.shape[0] == 1 else y.exp() * 3",
    "(v := x.exp(), v.t().reshape([-1]).add_(y.sum()), v * 1)[2]",
    "(v := x.exp(), v[:, :1].flatten().add_(y.sum()), v * 1)[2]",
    "F.softmax(x, 0) + x.std(0) + x[1:].sum() + y[-1, -1]",
    "x.exp() * len(x) + y.exp()[0].sum().item()",
    "x.exp() * y.squeeze().ndim",
]


@pytest.mark.filterwarnings("ignore:Degrees of freedom")
@pytest.mark.parametrize("expression", SENSITIVE)
@pytest.mark.parametrize("first", [(1, 1), (3, 3)])
def test_sizes_of_one_give_eagers_results(expression, first):
    function = load(f"def f(x, y):\n    return {expression}\n", F=F, np=np)["f"]
    compiled = astjit.compile(function, dynamic=True)
    for shapes in [(first, first), *itertools.product([(3, 3), (1, 3), (3, 1), (1, 1)], repeat=2)]:
        x, y = map(paddle.randn, shapes)
        assert_same(outcome(function, x, y), outcome(compiled, x, y))
    assert any(variant.executable for variant in variants(compiled))


def test_a_size_that_native_code_does_not_cover_is_compiled_once_it_is_common(monkeypatch):
    monkeypatch.setattr(variants_module, "SPARED_RUNS", 3)
    compiled, x = astjit.compile(lambda x, y: paddle.tanh(x + y) * 2, dynamic=True), paddle.randn([4, 4])
    compiled(x, x + 1)
    counts = [(assert_same(paddle.tanh(x + x[:1]) * 2, compiled(x, x[:1])), recordings(compiled))[1] for _ in range(6)]
    assert counts == [1, 1, 1, 2, 2, 2]


def test_other_threads_go_on_eagerly_while_one_compiles(monkeypatch, compilations):
    compiled, x, results = astjit.compile(lambda x: paddle.tanh(x) * 2 + 1), paddle.randn([4]), []
    usual = variants_module.compile_graph

    def compile_slowly(*args):
        thread = threading.Thread(target=lambda: results.append(paddle.no_grad()(compiled)(x)))
        thread.start()
        thread.join(30)
        assert results
        return usual(*args)

    monkeypatch.setattr(variants_module, "compile_graph", compile_slowly)
    assert_same([compiled(x), compiled(x)], [paddle.tanh(x) * 2 + 1, *results])
    assert (recordings(compiled), len(compilations), ran_natively(compiled)) == (1, 1, True)


@pytest.mark.parametrize("dynamic", [1, "x", [0], {0: [0]}, {"x": "0"}, {"x": [0.0]}, {"x": True}, {"x": None}])
def test_a_malformed_declaration_is_refused_at_once(dynamic):
    with pytest.raises(TypeError, match="`dynamic` must"):
        astjit.compile(dynamic=dynamic)


@pytest.mark.parametrize("target", [lambda x, n: x * n, paddle.pow])
def test_a_name_or_an_axis_that_the_call_lacks_is_refused(target):
    with pytest.raises(ValueError, match=r"names 'n', but the inputs are \['x'\]"):
        astjit.compile(target, dynamic={"n": 0})(paddle.ones([2]), 2)
    with pytest.raises(ValueError, match=r"axes \[1\] of `x`, which has 1"):
        astjit.compile(target, dynamic={"x": 1})(paddle.ones([2]), 2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies_keep_the_declaration(duplicate):
    twin = duplicate(astjit.compile(nn.Sequential(nn.Tanh(), nn.GELU()), dynamic={"input": 0}))
    twin(paddle.ones([1, 3]))
    assert varying_axes(twin) == [[0]]
