"""What cannot be exported raises, names its line, and leaves files, the Layer and the process as they were."""

import inspect
import os
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn

import astjit
from astjit.bridge.paddle_static import Program
from astjit.export import paths, static_calls
from astjit.export.control import Control
from astjit.export.signature import inputs_of

T = paddle.to_tensor
ONE, TWO = (T([1.0, 2.0]),), (T([-1.0, -2.0, -3.0]),)
calls = 0


def prints(x):
    print(x)  # here
    return x


def draws(x):
    return x + np.random.rand()  # here


def sorts_on_the_host(x):
    return T(np.median(x.numpy()))  # here


def misses_an_arm(x):
    if x.abs().sum() > 100:  # here
        return -x
    return x


def pins_a_size(x):
    return paddle.stack([x] * x.shape[0])  # here


def pins_a_count(x):
    return paddle.stack([x] * paddle.nonzero(x.abs() == 1).shape[0])  # here


def pins_a_value(x):
    return x * [2, 3, 4][int(x.argmax())]  # here


def exponentiates_a_matrix(x):
    return paddle.linalg.matrix_exp(paddle.diag(x))  # here


def hides_a_result(x):
    return x, SimpleNamespace(y=x * 2)  # here


def hides_a_result_deeply(x):
    return x, SimpleNamespace(inner=SimpleNamespace(y=x * 2))  # here


def changes_rank(x):
    if x.sum() > 0:  # here
        return x.sum()
    return x


def counts_calls(x):
    global calls  # here
    calls += 1
    return x + (calls > 1000)


def grows_a_list(x):
    seen = []
    while x.abs().sum() < 9:  # here
        x = x * 1.5
        seen.append(x)
    return seen


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (prints, "print"),
        (draws, "draws on the host"),
        (sorts_on_the_host, "numpy.median"),
        (misses_an_arm, "add an example for which it is True"),
        (pins_a_size, "to be a constant"),
        (pins_a_count, "to be a constant"),
        (pins_a_value, "to be a constant"),
        (exponentiates_a_matrix, "no static form"),
        (hides_a_result, "inside a `SimpleNamespace`"),
        (hides_a_result_deeply, "inside a `SimpleNamespace`"),
        (changes_rank, "different things"),
        (counts_calls, "keeps no state"),
        (grows_a_list, "stack or concatenate"),
    ],
)
def test_the_error_names_the_line_and_a_way_out(function, words, tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "MAX_DEPTH", 10)
    lines, start = inspect.getsourcelines(function)
    line = start + next(offset for offset, text in enumerate(lines) if "# here" in text)
    with pytest.raises(astjit.ExportError, match=words) as caught:
        astjit.export(function, tmp_path / "model", [ONE, TWO])
    assert f"{__file__}:{line}" in str(caught.value)
    assert "help:" in str(caught.value)
    assert not os.listdir(tmp_path)


def test_static_mode_may_reject_a_call_without_a_message(tmp_path, monkeypatch):
    monkeypatch.setattr(static_calls, "replay", mock.Mock(side_effect=AssertionError))
    with pytest.raises(astjit.ExportError, match="with these arguments: AssertionError"):
        astjit.export(exponentiates_a_matrix, tmp_path / "model", [ONE])


def test_an_array_with_a_nan_is_the_same_in_each_example():
    examples = [(*each, np.array([np.nan, 1])) for each in (ONE, TWO)]
    assert [each.name for each in inputs_of(["x", "table"], examples, {})] == ["x"]


def test_a_size_named_dynamic_may_not_be_pinned(tmp_path):
    with pytest.raises(astjit.ExportError, match="to be a constant"):
        astjit.export(pins_a_size, tmp_path / "model", [ONE], dynamic={"x": 0})


@pytest.mark.parametrize(
    ("examples", "dynamic", "kind", "words"),
    [
        ([], None, ValueError, "empty"),
        (ONE, None, TypeError, "argument tuples"),
        ([(*ONE, 1)], {"z": [0]}, ValueError, "'z'"),
        ([(*ONE, 1)], {"x": [1]}, ValueError, "axes"),
        ([(*ONE, 1)], {"x": "batch"}, ValueError, "'batch'"),
        ([(*ONE, 1)], {"x": None}, ValueError, "None"),
        ([(*ONE, 1), (*ONE, 2)], None, astjit.ExportError, "`y` differs"),
        ([(*ONE, 1), (T(1.0), 1)], None, astjit.ExportError, "rank"),
        ([(*ONE, SimpleNamespace(real=T(1.0)))], None, astjit.ExportError, "inside an object"),
    ],
)
def test_bad_arguments(examples, dynamic, kind, words, tmp_path):
    with pytest.raises(kind, match=words):
        astjit.export(lambda x, y: x + y.real, tmp_path / "model", examples, dynamic=dynamic)


def test_the_layer_and_the_modes_are_left_as_they_were(tmp_path):
    class Net(nn.Layer):
        def __init__(self):
            super().__init__()
            self.norm, self.cache = nn.BatchNorm1D(2), None

        def forward(self, x):
            if self.cache is None:
                self.cache = paddle.arange(2.0)
            return self.norm(x) + self.cache + paddle.rand([2])

    net, examples = Net(), [(paddle.rand([3, 2]),)]
    paddle.seed(3)
    with pytest.raises(astjit.ExportError, match=r"eval\(\)"):
        astjit.export(net, tmp_path / "model", examples)
    net.eval()
    astjit.export(net, tmp_path / "model", examples)
    drawn = paddle.rand([1])
    paddle.seed(3)
    assert drawn == paddle.rand([1])
    assert net.cache is None
    assert net.norm._mean.tolist() == [0, 0]
    assert paddle.in_dynamic_mode()
    assert paddle.is_grad_enabled()


def test_a_thread_that_starts_meanwhile_stays_eager(tmp_path, monkeypatch):
    seen, block = [], Control.block

    def with_a_thread(*args):
        thread = threading.Thread(target=lambda: seen.append((paddle.ones([1]) * 2).tolist()))
        thread.start()
        thread.join()
        return block(*args)

    monkeypatch.setattr(Control, "block", with_a_thread)
    astjit.export(paddle.abs, tmp_path / "model", [ONE])
    assert seen == [[2.0]]


@pytest.mark.parametrize("fault", ["full disk", "wrong model", "failed move"])
def test_a_failure_leaves_the_earlier_export_whole(fault, tmp_path, monkeypatch):
    astjit.export(nn.Linear(2, 2), tmp_path / "model", [ONE])
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    save, replace = Program.save, os.replace

    def save_half(program, model_path, parameters_path):
        save(program, model_path, parameters_path)
        os.truncate(parameters_path, 20)

    def save_zeros(program, *paths):
        for tensor in program._parameters.values():
            tensor.get_tensor().set(np.zeros(tensor.shape, "float32"), paddle.CPUPlace())
        save(program, *paths)

    def replace_all_but_one(source, destination):
        if source.endswith("new.json"):
            raise OSError("cannot move")
        replace(source, destination)

    if fault == "failed move":
        monkeypatch.setattr(os, "replace", replace_all_but_one)
    else:
        monkeypatch.setattr(Program, "save", save_half if fault == "full disk" else save_zeros)
    with pytest.raises(OSError if fault == "failed move" else astjit.ExportError):
        astjit.export(nn.Linear(2, 3), tmp_path / "model", [ONE])
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("use", [lambda old: old, lambda old: old.shape[0]])
def test_a_stored_tensor_that_the_next_call_uses_is_state(use, tmp_path):
    class Net(nn.Layer):
        def forward(self, x):
            self.last = x + use(self.last)
            return self.last

    net = Net()
    net.last = T([0.0, 0.0])
    with pytest.raises(astjit.ExportError, match="keeps no state"):
        astjit.export(net, tmp_path / "model", [ONE])
