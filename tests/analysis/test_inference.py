"""What inference concludes from files, and which host work it finds among live objects."""

import builtins
import inspect
import logging
import subprocess
import sys
import textwrap
from random import random as uniform_draw

import gast
import numpy as np
import paddle
import pytest
from numpy.random import normal as draw
from scipy.optimize import linear_sum_assignment

from astjit.analysis.entries import functions, infer_converted
from astjit.analysis.forecast import find_host_work, numpy_calls
from astjit.analysis.inference.lattice import describe
from astjit.analysis.inference.project import Project

HEADER = "import numpy as np\nimport paddle\nfrom typing import Optional\n"


def returned(folder, source, **modules):
    for name, text in {"main": source, **modules}.items():
        file = folder / f"{name.replace('_', '/').replace('INIT', '__init__')}.py"
        file.parent.mkdir(exist_ok=True)
        file.write_text(HEADER + textwrap.dedent(text))
    found = [one for one in functions(Project().load(str(folder / "main.py"))) if one.node.name == "f"]
    return describe(infer_converted(found[-1]).returns)


LAYER = "class A(paddle.nn.Layer):\n def __init__(self):\n  {}\n def f(self): return self.t\n"
CASES = {
    "import numpy as xp\ndef f(): return xp.ones((2, 3))": "ndarray[2d]",
    "from numpy import linspace as ramp\ndef f(): return ramp(0, 1)": "ndarray[1+d]",
    "from numpy import *\ndef f(): return zeros(3)": "ndarray[1d]",
    "def f(np=1): return np.ones(3)": "unknown",
    "def f(x): return np.sqrt(x.shape[-1]), np.prod(x.shape)": "tuple[NumPy number, NumPy number]",
    "def f(x): return np.sum(x)": "unknown",
    "def f(): return np.random.rand(), np.random.rand(2)": "tuple[float, ndarray[1d]]",
    "def f(x): return np.ones(3) * x": "Tensor",
    "def f(a: 'np.ndarray', b: Optional[paddle.Tensor]): return a, b": "tuple[ndarray, None | Tensor]",
    "def g(x) -> np.ndarray: return x.value\ndef f(x): return g(x)": "ndarray",
    "T = np.eye(3)\ndef f(): return T[0], T[0, 0]": "tuple[ndarray[1d], NumPy number]",
    "T = np.eye(3)\nT = paddle.to_tensor(T)\ndef f(): return T": "Tensor",
    "T = np.eye(3)\ndef g():\n global T\n T = 1\ndef f(): return T": "unknown",
    "T = [np.eye(3)]\ndef f(): return T[0]": "unknown",
    "def f():\n a = [np.eye(3)]\n b = a\n b[0] = 1\n return a[0]": "unknown",
    "def f():\n a = []\n for i in range(3): a.append(np.ones(i))\n return a": "list[ndarray[1d]]",
    "def f():\n d = {'a': np.ones(2), 'b': 1}\n return d['a']": "ndarray[1d]",
    "def f(x):\n v = 1\n a = v\n v = np.ones(2)\n b = v\n v = x\n return a, b, v": "tuple[int, ndarray[1d], Tensor]",
    "def f(x):\n v = 0\n while x.any(): v = v + x\n return v": "Tensor | int",
    "def f(x):\n v = np.ones(2) if x else x\n if isinstance(v, np.ndarray): v = x + v\n return v": "Tensor",
    "def f():\n a = np.ones(2)\n def g():\n  nonlocal a\n  a = 1\n g()\n return a": "unknown",
    "def f():\n a = np.ones(2)\n return (lambda: a * 2)()": "ndarray[1d]",
    "def g(x):\n yield x\ndef f(x): return g(x)": "generator[Tensor]",
    "def same(v): return v\ndef f(x): return same(x), same(np.ones(2))": "tuple[Tensor, ndarray[1d]]",
    "def f(x): return f(x)": "unknown",
    "import lib\n@lib.wrap\ndef g(): return np.ones(2)\ndef f(): return g()": "unknown",
    LAYER.format("self.u = np.ones(2); self.t = self.u * 2"): "ndarray[1d]",
    LAYER.format("self.t = np.ones(2); self.t = paddle.to_tensor(self.t)"): "Tensor",
    LAYER.format("self.register_buffer('t', paddle.ones([2]))"): "Tensor",
    LAYER.format("self.t = self.create_parameter([2])"): "Tensor",
    LAYER.format("self.t = np.ones(2)\n def g(self, x): self.t = x"): "unknown",
    LAYER.format("self.t = np.ones(2)") + "def g(a): a.t = 1": "unknown",
    LAYER.format("self.t = np.ones(2)") + "class B(A):\n def f(self): return super().f()[None]": "ndarray[2d]",
}


@pytest.mark.parametrize("source", CASES)
def test_conclusions(tmp_path, source):
    assert returned(tmp_path, source) == CASES[source]


def test_helpers_are_followed_through_packages_that_import_each_other(tmp_path):
    modules = {
        "pkg_INIT": "from .boxes import *\nfrom . import boxes",
        "pkg_boxes": "from . import sizes\ndef area(b): return b.numpy()[:, None] * sizes.UNIT",
        "pkg_sizes": "from .boxes import area\nUNIT = 2.0",
    }
    assert returned(tmp_path, "from pkg import area\ndef f(x): return area(x)", **modules) == "ndarray[2+d]"


@pytest.mark.parametrize(
    ("body", "growth"),
    [
        (lambda n: "".join(f" if x: v{i} = np.ones(2)\n" for i in range(n)), 5),
        (lambda n: " while x:\n" + "".join(f"  v{i} = v{i + 1}\n" for i in range(n)) + f"  v{n} = x\n", 5),
        (lambda n: "".join(f"{' ' * i}while x:\n{' ' * i} v{i} = x + i\n" for i in range(1, n // 20)), 16),
    ],
)
def test_work_is_linear_in_length_and_no_worse_than_quadratic_in_depth(tmp_path, body, growth):
    def calls(size):
        count = 0

        def profile(*event):
            nonlocal count
            count += 1

        sys.setprofile(profile)
        try:
            returned(tmp_path, f"def f(x):\n{body(size)}")
        finally:
            sys.setprofile(None)
        return count

    assert calls(400) < growth * calls(100)


WEIGHTS = np.ones(3, "float32")
LOG = logging.getLogger(__name__)


def window(size):
    return np.hanning(size)


def tree_and_live(function, **arguments):
    tree = gast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    return tree, vars(builtins) | function.__globals__ | inspect.getclosurevars(function).nonlocals | arguments


def assert_finds_what_the_comments_say(function, **arguments):
    tree, live = tree_and_live(function, **arguments)
    lines = enumerate(inspect.getsource(function).splitlines(), 1)
    expected = {(number, code) for number, line in lines for code in line.partition("# ")[2].split()}
    assert {(found.location.line, found.code) for found in find_host_work(tree, "", live)} == expected


def test_a_bare_backward_of_an_unknown_object_is_taken_for_a_tensors():
    def step(model, batch, gradient):
        loss = model(batch)["loss"]
        loss.backward()  # AJ206
        model.backward(gradient)
        return model.backward()

    assert_finds_what_the_comments_say(step)


def test_host_work_among_live_objects():
    rng, optimizer = np.random.default_rng(), paddle.optimizer.SGD(parameters=paddle.nn.Linear(1, 1).parameters())

    class Double(paddle.autograd.PyLayer):
        pass

    def step(x, gain, table, other):
        x = x * gain / np.sqrt(x.shape[0]) + x.mean().item() + other
        x = x + paddle.to_tensor(WEIGHTS)
        x = WEIGHTS * x  # AJ202
        x += table  # AJ202
        x = paddle.concat([x, table])  # AJ202
        x = x + window(3)  # AJ202
        maybe = table if other else x
        x = x * maybe * table[other]
        draw(size=3)  # AJ204
        rng.integers(3)  # AJ204
        uniform_draw()  # AJ204
        linear_sum_assignment(table)  # AJ201
        np.percentile(table, 5)  # AJ201
        table[0] = 1  # AJ208
        print(x.tolist())  # AJ203 AJ205
        LOG.info(f"{x}")  # AJ203 AJ205
        Double.apply(x)  # AJ206
        x.backward()  # AJ206
        optimizer.step()  # AJ206
        raise ValueError(f"{x}")

    assert_finds_what_the_comments_say(step, x=paddle.ones([3]), gain=np.float32(2), table=WEIGHTS)


def test_attributes_are_read_without_running_anything():
    class Net(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.table, self.head, self.gain = WEIGHTS, paddle.nn.Linear(3, 3), self.create_parameter([3])

        @property
        def computed(self):
            pytest.fail("a property ran")

        def forward(self, x):
            self.head(x) + self.table  # AJ202
            self.gain * self.table  # AJ202
            return x * self.computed * self.missing

    assert_finds_what_the_comments_say(Net.forward, self=Net(), x=paddle.ones([3]))


def test_numpy_calls_hold_for_any_arguments():
    def step(x, library):
        return np.sqrt(2), draw(), library.ones(3), paddle.ones([3])

    calls = numpy_calls(*tree_and_live(step, library=np))
    assert {gast.unparse(call) for call in calls} == {"np.sqrt(2)", "draw()"}
    assert numpy_calls(tree_and_live(step)[0], {}) == set()


def test_a_first_call_that_names_only_paddle_loads_no_inference(tmp_path):
    script = """
import sys, astjit, paddle
class Net(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.body, self.gain = paddle.nn.Sequential(paddle.nn.Linear(2, 2), paddle.nn.ReLU()), 2.0
    def forward(self, input):
        return paddle.tanh(self.body(input)) * self.gain * len(input)
astjit.compile(Net())(paddle.ones([2, 2]))
unwanted = "astjit.analysis.inference", "astjit.diagnostics.rules", "astjit.export", "astjit.explanation", "ruff"
print("astjit.transformers" in sys.modules, [name for name in unwanted if name in sys.modules])
"""
    (tmp_path / "script.py").write_text(script)
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True).strip() == "True []"


def test_an_array_in_a_layer_is_enough_to_start_inference():
    class Net(paddle.nn.Layer):
        def forward(self, x):
            return x * self.prior  # AJ202

    net = Net()
    net.prior = WEIGHTS
    assert_finds_what_the_comments_say(Net.forward, self=net, x=paddle.ones([3]))
