"""`astjit check` reports the very lines that a run leaves to Python."""

import runpy
from pathlib import Path

import numpy as np
import paddle
import pytest
from command_line import findings, write

import astjit
from astjit.analysis import likely, replacements
from astjit.ops import CALLS
from astjit.runtime import events

PROGRAMS = {
    "numpy given a tensor": """
        def step(x):
            a = np.tile(x, 2)  # eager
            b = np.stack([x.unsqueeze(0), x.unsqueeze(0)])  # eager
            return np.tile(x.numpy(), 2), np.zeros_like(x), np.array(x), a, b
        """,
    "calls that the graph lacks": """
        import json, os, re
        def step(x):
            np.spacing(1)  # eager
            np.ndim(x.numpy())  # eager
            json.dumps(1)  # eager
            os.getcwd()  # eager
            re.sub("a", "b", "c")  # eager
            paddle.set_device("cpu")  # eager
            return x * float(np.finfo("float32").eps) * np.float32(2)
        """,
    "lists of constants and of data": """
        def offsets(sizes):
            return np.cumsum(sizes).tolist()
        def step(x):
            y = x + offsets([1, 2])[1]
            return np.cumsum(y.numpy()).tolist()  # eager
        """,
    "a matrix": """
        def step(x):
            m = np.matrix(x.numpy()[:2] + 1)  # eager
            t = m.T  # eager
            return -t * m  # eager
        """,
    "writes before and after a split": """
        def step(x, scale=2):
            early, late = np.zeros(3) * scale, np.ones(3) * scale
            early[0] = 1
            print()  # eager
            fresh = x.numpy()
            tail = fresh[1:]
            tail[0] = 2
            late[0] = 1  # eager
            return early, late, fresh
        """,
    "a split in a loop": """
        def step(x):
            out = np.zeros(2)
            for i in range(2):
                out[i] = 1  # eager
                print()  # eager
            return out
        """,
    "a split in a helper": """
        def log():
            print()  # eager
        def step(x):
            out = x.numpy()
            log()
            out += 1  # eager
            return out
        """,
    "a helper that fills its caller's array": """
        def fill(a):
            a[0] = 1
        def spoil(a):
            a[0] = 1  # eager
        KEPT = np.zeros(3)
        def step(x):
            own = x.numpy()
            fill(own)
            alias = KEPT[:2]
            spoil(alias)
            return own
        """,
    "a write through a view": """
        def step(x):
            flat = np.zeros((3, 2)).reshape(-1)
            flat[0] = 1  # eager
            return flat
        """,
    "an early exit that is not taken": """
        def checked(x):
            if len(x) == 0:
                return np.random.rand(0)  # unreached
            return x.numpy()
        def step(x):
            out = np.zeros(3)
            values = checked(x)
            out[:] = values
            return out
        """,
    "parameters that are no tensors": '''
        def move(center):
            """Args:
                center (np.ndarray): where to
            """
            center[0] = 1  # eager
            return center + np.ones(2)
        def step(x, center, sizes, height):
            half = height / 2
            return x * int(np.ceil(half)), np.cumsum(sizes), move(center)
        ''',
}


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("name", PROGRAMS)
def test_check_and_a_run_agree(name):
    path = Path(write("model.py", PROGRAMS[name])).absolute()
    lines = list(enumerate(path.read_text().splitlines(), 1))
    eager, unreached = ({n for n, line in lines if line.endswith(mark)} for mark in ("# eager", "# unreached"))
    assert {finding["line"] for finding in findings("model.py:step")} == eager | unreached

    function, left = runpy.run_path(str(path))["step"], set()
    count = function.__code__.co_argcount - len(function.__defaults__ or ())
    step = astjit.compile(function)
    with events.listen(lambda event: event.diagnostic and left.add(event.location.line)):
        for _ in range(len(eager) + 2):  # a recording finds one statement
            step(*[paddle.ones([3]), np.zeros(2), [1, 2], 5][:count])
    assert left == eager


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("scipy.optimize.linear_sum_assignment(a)", "Paddle has no replacement for `linear_sum_assignment`"),
        ("np.random.beta(1, 2)", "Paddle has no replacement for `beta`"),
        ("np.percentile(a, 5)", "`paddle.quantile`"),
        ("np.median(a)", "`paddle.median`"),
        ("np.fft.rfft(a)", "`paddle.fft.rfft`"),
        ("np.linalg.svd(a)", "`paddle.linalg.svd`"),
        ("np.tile(x, 2)", "`paddle.tile`"),
        ("a.argpartition(1)", "`paddle.topk`"),
        ("scipy.special.softmax(a)", "`paddle.nn.functional.softmax`"),
        ("scipy.spatial.distance.cdist(a, a)", "`paddle.cdist`"),
        ("cv2.resize(a, (2, 2))", "`paddle.nn.functional.interpolate`"),
        ("np.random.default_rng().integers(3)", "`paddle.randint`"),
        ("random.uniform(0, 1)", "`paddle.uniform`"),
    ],
)
def test_help_names_the_replacement_or_says_that_there_is_none(call, words):
    write("model.py", f"import cv2, random, scipy\ndef step(x):\n    a = x.numpy()\n    {call}")
    assert any(words in finding["help"] for finding in findings("model.py:step"))


def test_every_replacement_stays_in_the_graph():
    assert replacements.OTHER_NAMES.keys() <= CALLS.keys()


def test_the_other_names_that_are_taken_are_numpys():
    assert [name for name in likely._RECORDED if not hasattr(np, name)] == []
