"""What a later process is spared, and that it gets the same results."""

import json
import linecache
import os
import subprocess
import sys

import numpy as np
import paddle
import pytest
from agreement import assert_same, load, ran_natively, recordings, variants
from command_line import astjit as command

import astjit
from astjit.cache import requests, store
from astjit.cache.encoding import encode
from astjit.compiler import notes, reuse
from astjit.ops import OPS
from astjit.runtime import recall, sources
from astjit.targets.cpu.llvm import target

SCALE = "def f(x, y):\n    return paddle.tanh(x + y) * 2 + 1\n"


@pytest.fixture
def run(tmp_path, monkeypatch, serving):
    """Calls a function at some sizes as a new process would. Gives what was compiled, and how many plans were made."""
    monkeypatch.setenv("ASTJIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(requests, "is_enabled", True)
    monkeypatch.setattr(requests, "_version", lambda: "this version")
    monkeypatch.setattr(notes, "has_stepped", lambda: False)
    planned, plan_graph, usual = [], reuse.plan_graph, load(SCALE)["f"]
    monkeypatch.setattr(reuse, "plan_graph", lambda *args: planned.append(args) or plan_graph(*args))

    def run(*sizes, function=usual, script="serve.py"):
        of_script = notes.Notes(script)
        monkeypatch.setattr(notes, "of_script", lambda: of_script)
        recall._met.clear()
        planned.clear()
        paddle.seed(0)
        compiled = astjit.compile(function)
        for size in sizes:
            x, y = (paddle.randn([each]) for each in (size if isinstance(size, tuple) else (size, size)))
            assert_same(function(x.clone(), y), compiled(x, y))
        assert ran_natively(compiled)
        return compiled, len(planned)

    return run


def test_a_plan_is_found_for_code_that_has_moved_and_names_its_new_lines(run):
    moved = load(f"\n\n{SCALE}")["f"]
    assert run(8, 8)[1] == 1
    compiled, plans = run(8, 8, function=moved)
    places = {(step.location.path, step.location.line) for step in variants(compiled)[0].executable.plan.steps()}
    assert (plans, places) == (0, {(moved.__code__.co_filename, 4)})
    assert run(8, 8, function=load(SCALE.replace("2", "3"))["f"])[1] == 1


@pytest.mark.parametrize(
    "body",
    [
        "x[1:3] = y[:2].exp(); x.scale_(0.5); return (x * 0 + y).tanh().exp()",
        "while x.abs().sum() > 0.1: x = x * y.tanh() / 2\n    return x",
        "return F.relu(F.conv1d(x.reshape([1, 2, -1]), y[:6].reshape([1, 2, 3])) + (x[0] > 0).astype(paddle.float32))",
        "return np.tanh(np.exp(x.numpy()) * np.float32(2) + 1).astype(np.float64).sum() * 2 + y.exp().tanh()",
    ],
)
def test_plans_of_every_kind_are_kept(run, body):
    function = load(f"def f(x, y):\n    {body}\n", F=paddle.nn.functional, np=np)["f"]
    assert [bool(run(*[64] * 8, function=function)[1]) for _ in range(2)] == [True, False]


def test_a_callee_is_rewritten_again_only_when_its_code_or_its_file_has_changed(run, monkeypatch, tmp_path):
    def rewritings(text, edit=""):
        (path := tmp_path / "model.py").write_text(text)
        exec(compile(text, str(path), "exec"), names := {"paddle": paddle})
        path.write_text(edit or text)
        linecache.clearcache(), rewritten.clear()
        assert_same(names["f"](x, x).exp(), astjit.compile(lambda: names["f"](x, x).exp())())
        return len(rewritten)

    x, rewritten, inline = paddle.ones([2]), [], sources._inline
    monkeypatch.setattr(linecache, "cache", {})
    monkeypatch.setattr(sources, "_inline", lambda function: rewritten.append(function) or inline(function))
    other = SCALE.replace("2", "3")
    assert [rewritings(SCALE), rewritings(SCALE), rewritings(other), rewritings(other, edit=SCALE)] == [1, 0, 1, 1]


def test_sizes_that_varied_are_remembered_and_their_plan_serves_others(run):
    assert recordings(run(8, 9, 10)[0]) == 2
    compiled, plans = run(12, 11, 7)
    assert (recordings(compiled), plans) == (1, 0)
    compiled, plans = run(12, 11, 7, script="other.py")
    assert (recordings(compiled), plans) == (2, 1)


def test_a_plan_for_far_smaller_sizes_is_not_borrowed(run):
    run(8, 9, 10)
    assert run(1000, 1001)[1] == 1


def test_a_borrowed_plan_that_assumed_too_much_gives_way(run):
    def leading(x, y):
        return paddle.tanh(x + y[1:]) * 2 + 1

    run((8, 9), (9, 10), (10, 11), function=leading)
    compiled, plans = run(*[(8, 2)] * 5, function=leading)  # `y[1:]` is broadcast
    (variant,) = variants(compiled)
    assert (recordings(compiled), plans, variant.executable.plan.is_borrowed) == (2, 1, False)


@pytest.mark.parametrize("sign", ["gradients", "an optimizer"])
def test_a_script_that_trains_remembers_no_sizes(run, sign, monkeypatch):
    run(8, 9, 10)
    if sign == "gradients":
        with paddle.enable_grad():
            astjit.compile(paddle.nn.Linear(2, 2))(paddle.ones([2]))
    else:
        with monkeypatch.context() as patch:
            patch.setattr(notes, "has_stepped", lambda: True)
            notes.of_script().close_if_stepped()
    assert [recordings(run(8, 9, 10)[0]) for _ in range(2)] == [2, 2]


@pytest.mark.parametrize("contents", [b"", b"no pickle", b"cos\ngetcwd\n(tR.", encode(42, {}), encode((1, 2), {})])
def test_an_entry_that_cannot_be_read_costs_a_compilation(run, contents):
    run(8, 9, 10)
    for _, path in store.entries():
        key = os.path.basename(path).partition(".")[0]
        if b"ELF" not in store.load(key):
            store.save(key, contents)
    assert [run(8, 9, 10)[1] for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("change", ["astjit", "paddle", "llvmlite", "cpu"])
def test_a_foreign_plan_is_not_found(run, change, monkeypatch):
    run(8, 8)
    if change == "astjit":
        monkeypatch.setattr(requests, "_version", lambda: "another version")
    elif change != "cpu":
        monkeypatch.setattr(f"{change}.__version__", "3.3.99")
    with target.targeting(target.host() if change == "cpu" else target.current()):
        assert run(8, 8)[1] == 1


def test_the_version_follows_the_source_and_is_unknown_after_an_edit(tmp_path, monkeypatch):
    def version(text, edited_at):
        (tmp_path / "pass.py").write_text(text)
        os.utime(tmp_path / "pass.py", (edited_at, edited_at))
        return requests._version.__wrapped__()

    monkeypatch.setattr(requests, "_PACKAGE", tmp_path)
    monkeypatch.setattr(requests, "_LOADED_AT", 100)
    assert version("a = 1", 50) == version("a = 1", 60) != version("a = 2", 50)
    assert version("a = 1", 150) is None


def test_a_plan_with_a_fault_is_not_kept(run, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(astjit.FallbackWarning):
        patch.setattr(OPS["paddle.tanh"], "decomposition", lambda x: x.shape + 1)
        run(8, 8)
    assert run(8, 8)[1] == 1


def test_the_command_shows_the_cache_and_clears_only_its_entries(run, tmp_path):
    assert command("cache").stdout == f"{tmp_path / 'objects'}: 0 entries, 0.0 MiB of 256 MiB\n"
    run(8, 8)
    count = len(store.entries())
    mine = ["20250101.object", "mine.object", "tmp_results.object"]
    for name in mine:
        (tmp_path / "objects" / name).write_text("")
    assert f"{count} entries" in command("cache").stdout
    assert f"removed {count} entries" in command("cache", "--clear").stdout
    assert sorted(os.listdir(tmp_path / "objects")) == mine


def test_the_command_says_why_it_cannot_read_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ASTJIT_CACHE_DIR", str(tmp_path))
    (tmp_path / "objects").write_text("a file is in the way")
    result = command("cache")
    assert (result.exit_code, "cannot be read" in result.stderr) == (2, True)


TRAINING = """
import collections, hashlib, itertools, json, os, time
if os.environ["BUSY"]:  # all seems to take ages
    for name in ("perf_counter", "process_time", "monotonic"):
        setattr(time, name, lambda ticks=itertools.count(): 10.0 * next(ticks))
import paddle, astjit
from paddle import nn
from astjit.passes import lower
from astjit.runtime.optimizers import fused_steps
from astjit.targets.cpu import loading, program
from astjit.targets.cpu.llvm import jit
from astjit.targets.cpu.routines.code import Code
from agreement import ran_natively

work = collections.Counter()
stages = (lower._Lowering, "__init__"), (program, "schedule"), (loading, "kernels_text"), (jit, "emit_object")
for owner, name in (*stages, (Code, "compile")):
    setattr(owner, name, lambda *a, f=getattr(owner, name), name=name, **k: work.update([name]) or f(*a, **k))

paddle.seed(0)
teacher = astjit.compile(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)), freeze=True)
student = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1D(32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 4))
optimizer = paddle.optimizer.Adam(0.01, parameters=student.parameters())

@astjit.compile
def step(x, wanted):
    loss = (student(x) - wanted).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()

bits = hashlib.sha256()
for rows in (40, 41, 42):
    with paddle.no_grad():
        bits.update(teacher(paddle.randn([rows, 8])).numpy())
for rows in (40, 40, 40, 44, 48, 36, 44):
    x = paddle.randn([rows, 8])
    with paddle.no_grad():
        wanted = teacher(x)
    step(x, wanted)
for weight in student.parameters():
    bits.update(weight.numpy())
assert ran_natively(teacher) and ran_natively(step) and fused_steps(optimizer)
print(json.dumps([bits.hexdigest(), work]))
"""


def test_training_again_compiles_nothing_and_gives_the_same_bits(tmp_path):
    def train(cache, seed, busy=""):
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": seed, "BUSY": busy}
        environment["ASTJIT_CACHE_DIR"] = str(tmp_path / cache)
        return subprocess.Popen([sys.executable, tmp_path / "train.py"], env=environment, stdout=subprocess.PIPE)

    (tmp_path / "train.py").write_text(TRAINING)
    together = train("cache", "1"), train("other", "2", busy="1")
    (bits, work), (busy_bits, _) = (json.loads(process.communicate()[0]) for process in together)
    assert (len(work), busy_bits) == (5, bits)
    for entry in (tmp_path / "other" / "objects").iterdir():  # as if trimming had taken what the routines call
        if b"\0subroutine\0" in entry.read_bytes():
            entry.unlink()
    again, trimmed = (json.loads(process.communicate()[0]) for process in (train("cache", "3"), train("other", "4")))
    assert (again, trimmed[0], sorted(trimmed[1])) == ([bits, {}], bits, ["compile", "emit_object"])
