"""`astjit.load`, against the eager model or against Paddle's own run of the file."""

import ast
import copy
import functools
import json
import pickle
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from agreement import native_calls, ran_natively, recordings
from command_line import astjit as command
from paddle import nn
from saved_models import Reader, assert_close, image, save, save_apart, save_old, saved_net

import astjit


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    stem = tmp_path_factory.mktemp("saved") / "inference"
    return saved_net(stem), stem


@pytest.fixture
def stem(saved, tmp_path):
    """A copy of the files, to damage."""
    shutil.copytree(saved[1].parent, tmp_path, dirs_exist_ok=True)
    return tmp_path / "inference"


def test_it_compiles_to_one_native_call_for_all_sizes(saved):
    net, stem = saved
    model = astjit.compile(astjit.load(stem), full_graph=True, freeze=True, dynamic=True)
    for shape in ([2, 3, 16, 24], [3, 3, 20, 32], [1, 3, 12, 40]):
        assert_close(model(image(*shape)), net(image(*shape)))
    assert (recordings(model), native_calls(model)) == (1, 1)


@pytest.mark.parametrize("name", ["", "inference", "inference.json", "inference.pdiparams"])
def test_it_is_found_by_any_of_its_names(saved, stem, name):
    for other in ("config.json", "._inference.json", "._inference.pdiparams"):
        (stem.parent / other).write_text("{}")
    assert_close(astjit.load(str(stem.parent / name))(image(1, 3, 4, 4).numpy()), saved[0](image(1, 3, 4, 4)))


def test_a_path_may_have_spaces_dots_and_any_letters(saved, tmp_path):
    (folder := tmp_path / "模型 v1.2.json").mkdir()
    for suffix in (".json", ".pdiparams"):
        shutil.copy(f"{saved[1]}{suffix}", folder / f"det é.v4{suffix}")
    for name in ("", "det é.v4", "det é.v4.json", "det é.v4.pdiparams"):
        assert_close(astjit.load(folder / name)(image(1, 3, 4, 4)), saved[0](image(1, 3, 4, 4)))


def test_a_write_to_a_result_does_not_reach_the_model(tmp_path):
    def function(x):
        return -x, paddle.assign(np.arange(40, dtype="float32")).reshape([4, 10])

    model = astjit.compile(astjit.load(save(function, tmp_path / "model", [1])), freeze=True)
    for _ in range(4):
        assert_close(outputs := model(image(1)), function(image(1)))
        outputs[1].zero_()


def test_it_is_an_ordinary_layer(saved, tmp_path):
    (net, stem), x = saved, image(1, 3, 4, 4)
    paddle.seed(1)
    model, drawn = astjit.load(stem), paddle.rand([1])
    paddle.seed(1)
    assert drawn == paddle.rand([1]) and isinstance(model, nn.Layer) and not model.training
    assert len(model.state_dict()) == len(net.state_dict()) and model(x)[0].stop_gradient
    astjit.export(model, tmp_path / "again", [(x,)])
    twins = [copy.deepcopy(model), astjit.load(tmp_path / "again")]
    twins += [] if paddle.__version__.startswith("3.2.") else [pickle.loads(pickle.dumps(astjit.compile(model)))]
    model.set_state_dict({name: weight * 0 for name, weight in model.state_dict().items()})
    for twin in twins:
        assert_close(twin(x), net(x))
    assert float(model(x)[1]) == 0


def test_its_source_is_a_statement_for_each_operation_with_sizes_as_numbers(saved):
    text = astjit.source(astjit.load(saved[1]))
    assert re.search(r"t0 = F.conv2d\(image, self.conv2d_\w+, padding=1\)\n", text)
    assert "n0 = image.shape[0]" in text and "paddle.reshape(t1, [n0, -1, 8])" in text
    assert command("dump", saved[1].parent).stdout.strip() == command("dump", saved[1]).stdout.strip() == text
    assert command("dump", saved[1], "--diff").exit_code == command("dump", "absent.pdmodel").exit_code == 2


def halvings(x):
    steps, count = [], 0
    while x.abs().max() > 1:
        x = x / 2 if x.sum() > 0 else x / 3
        steps.append(x.mean(0))
        count += 1
    return x, paddle.stack(steps), count


def writes(x):
    y = x * 1
    for row in range(paddle.shape(x)[0]):
        y[row, 1:] = y[row, 0]
    y[y > 1] = 0.5
    y[0, ::-1] = x[0]
    return y, y[-1, ::-2], x


@pytest.mark.parametrize("function", [halvings, writes])
def test_control_flow_tensor_arrays_and_writes(function, tmp_path):
    model = astjit.load(save_apart(function, tmp_path / "model", [None, 4]))
    assert "while " in astjit.source(model) and "_C_ops.array" not in astjit.source(model)
    for run in (model, astjit.compile(copy.deepcopy(model))):
        for x in [image(rows, 4, seed=rows) * 9 for rows in (2, 3, 5, 3)]:
            before = x.clone()
            assert_close(run(x), function(x))
            assert (x == before).all()


def test_what_astjit_exports_loads_with_its_branches_loops_and_checks(tmp_path):
    def function(x):
        if x.min() < -99:
            raise ValueError
        while x.max() > 1:
            x = x / 2 if x.sum() > 0 else x - 1
        return x.reshape([x.shape[0] * 2, -1])

    astjit.export(function, tmp_path / "model", [(image(2, 4) * 9 + 9,), (image(3, 4) * 9 - 5,), (image(2, 4) * 0,)])
    model = astjit.compile(astjit.load(tmp_path), full_graph=True, verify=True)
    for x in [image(rows, 4, seed=rows) * 5 for rows in (1, 4, 6, 4, 4)]:
        assert_close(model(x), function(x))
    assert ran_natively(model)
    with pytest.raises((IndexError, ValueError)):
        model(image(2, 4) - 200)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.SimpleRNN])
def test_a_recurrent_layer(kind, tmp_path):
    net = kind(4, 8, 2, "bidirect", dropout=0.5)
    net.eval()
    astjit.export(net, tmp_path / "model", [(image(2, 3, 4),), (image(3, 5, 4),)])
    model = astjit.compile(astjit.load(tmp_path), full_graph=True)
    for _ in range(3):
        assert_close(model(image(4, 6, 4)), net(image(4, 6, 4)))
    assert ran_natively(model)


def old_network(x, scale):
    y = paddle.static.nn.batch_norm(paddle.static.nn.conv2d(x, 4, 3, act="relu"), is_test=True)
    y = F.interpolate(F.max_pool2d(y, 2), paddle.shape(x)[2:], mode="bilinear")
    return paddle.static.nn.fc(paddle.mean(y, [2, 3]), 3) * scale, paddle.shape(y)


def old_operation(kind, x, slot="X", **attributes):
    """An operation as Paddle 2 wrote it, which today's functions do otherwise or not at all."""
    result = x.block.create_var(dtype=x.dtype)
    x.block.append_op(type=kind, inputs={slot: x}, outputs={"Out": result}, attrs=attributes)
    return result


def old_attributes(x, scale):
    y = paddle.static.nn.conv2d(x, 2, 1)
    picks = {"axes": [2, 3], "starts": [1, 0], "ends": [2, 99], "strides": [1, 2], "infer_flags": [1, 1]}
    picked = old_operation("strided_slice", y, "Input", decrease_axis=[2], **picks)
    return picked * scale, *(old_operation(f"reduce_{kind}", y, dim=[0], reduce_all=True) for kind in ("sum", "max"))


def old_control(x, scale):
    def body(count, x, seen):
        paddle.tensor.array_write(x, count, seen)
        return [count + 1, x * scale + 1, seen]

    start = [paddle.zeros([1], "int64"), paddle.static.nn.conv2d(x, 2, 1), paddle.tensor.create_array("float32")]
    _, x, seen = paddle.static.nn.while_loop(lambda count, x, seen: count < 3, body, start)
    first = paddle.tensor.array_read(seen, paddle.ones([1], "int64"))
    return paddle.static.nn.cond(scale > 0, lambda: x + first, lambda: x * x)


@pytest.mark.parametrize("build", [old_network, old_attributes, old_control])
def test_the_old_format(build, tmp_path):
    with mock.patch("paddle.logical_not", functools.partial(old_operation, "logical_not")):  # for `cond`
        in_paddle = save_old(build, tmp_path / "model", x=[-1, 3, -1, -1], scale=[1])
    model = astjit.compile(astjit.load(tmp_path / "model.pdmodel"))
    for number, scale in enumerate([0.5, -0.5, 2.0, 1.0]):
        inputs = image(2, 3, 12, 16, seed=number), paddle.to_tensor([scale])
        assert_close(model(*inputs), in_paddle(*inputs))
    assert build is old_control or ran_natively(model)


def test_a_size_that_the_file_declares_is_not_believed(tmp_path):
    save_old(lambda x: x.reshape([paddle.shape(x)[1], -1]) + 1, tmp_path / "model", x=[2, 3])
    assert astjit.load(tmp_path)(image(2, 5)).shape == [5, 2]


NAMES = ["__import__('os').mkdir('ran')", "a'''\n\"\"\"\nimport ran #", "paddle", "self", "class", "forward", "t0", ""]


def test_names_and_strings_in_the_file_stay_data(saved, stem, monkeypatch):
    monkeypatch.chdir(stem.parent)
    Path("inference.pdiparams.info").write_bytes(b"cos\nmkdir\n(S'ran'\ntR.")
    original = Path("inference.json").read_text()
    last = sorted(re.findall(r'"((?:conv2d|linear|batch_norm2d)_[^"]*)"', original))[-1]
    for name in NAMES:
        text = original.replace('"image"', json.dumps(name)).replace(json.dumps(last), json.dumps(f"z{name}"))
        Path("inference.json").write_text(text)
        assert_close(astjit.load(stem)(image(1, 3, 4, 4)), saved[0](image(1, 3, 4, 4)))
    padded = Path(save(nn.Pad2D(1, "reflect"), "padded", [1, 3, 4, 4]) + ".json")
    padded.write_text(padded.read_text().replace('"reflect"', json.dumps(NAMES[1])))
    model = astjit.load(padded)
    assert NAMES[1] in [getattr(node, "value", None) for node in ast.walk(ast.parse(astjit.source(model)))]
    with pytest.raises(AssertionError, match="mode"):
        model(image(1, 3, 4, 4))
    assert not Path("ran").exists()


def test_a_model_that_reads_a_file_or_keeps_state_is_refused(tmp_path):
    class Counter(nn.Layer):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", paddle.zeros([1]))

        def forward(self, x):
            self.seen[0] = self.seen[0] + x[0]
            return self.seen + x

    with pytest.raises(astjit.AstjitError, match=r"counter\.json.*keeps state"):
        astjit.load(save(Counter(), tmp_path / "counter", [1]))
    with pytest.raises(astjit.AstjitError, match=r"reader\.json.*'read_file'"):
        astjit.load(save(Reader(1, 1), tmp_path / "reader", [1]))


@pytest.mark.parametrize("suffix", [".json", ".pdiparams"])
def test_a_missing_or_truncated_file_is_named(stem, suffix):
    path = stem.with_suffix(suffix)
    whole = path.read_bytes()
    for length in (0, 1, 14, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=re.escape(str(path))):
            astjit.load(stem)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=path.name):
        astjit.load(stem)


def test_a_truncated_old_program_is_named(tmp_path):
    save_old(lambda x: x + 1, tmp_path / "model", x=[2])
    whole = (path := tmp_path / "model.pdmodel").read_bytes()
    for length in range(0, len(whole) * 3 // 4, 37):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"model\.pdmodel"):
            astjit.load(tmp_path)


def test_another_models_files_are_named(stem, tmp_path):
    for name, width in (("narrow", 3), ("wide", 4)):
        save(nn.Linear(2, width), tmp_path / name, [1, 2])
    with pytest.raises(ValueError, match="several models; name one of inference, narrow, wide"):
        astjit.load(tmp_path)
    for victim, problem in (("inference", "holds 2 tensors"), ("narrow", r"float32\[4\], not float32\[3\]")):
        shutil.copy(tmp_path / "wide.pdiparams", tmp_path / f"{victim}.pdiparams")
        with pytest.raises(ValueError, match=rf"{victim}\.pdiparams.*{problem}"):
            astjit.load(tmp_path / victim)
    stem.with_suffix(".json").write_text('{"architectures": []}')
    with pytest.raises(ValueError, match=r"inference\.json.*another kind"):
        astjit.load(stem)
