import signal
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import write

CRASH = "import ctypes\nextension = ctypes.PYFUNCTYPE(None, *[ctypes.py_object] * 3)(1)\n"


def run(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "astjit", "run", *arguments], capture_output=True, text=True, timeout=120
    )


def test_arguments_output_and_status_pass_through():
    Path("job").mkdir()
    Path("job/sibling.py").write_text("STATUS = 5")
    Path("job/main.py").write_text("import sys, sibling\nprint(__name__, sys.argv)\nsys.exit(sibling.STATUS)")
    done = run("job/main.py", "--verify", "a b")
    assert (done.returncode, done.stdout) == (5, "__main__ ['job/main.py', '--verify', 'a b']\n")


def test_an_exception_shows_only_the_scripts_frames():
    Path("main.py").write_text("1 / 0")
    done = run("main.py")
    assert done.returncode == 1 and done.stderr.count("  File ") == 1 and "ZeroDivisionError" in done.stderr
    assert run("missing.py").returncode == 2


def test_the_report_and_the_limit_on_breaks():
    source = """
    @astjit.compile
    def step(x):
        y = paddle.tanh(x) * 2 + 1
        return y + np.random.rand(3)

    for _ in range(3):
        step(paddle.ones([3]))
    """
    done = run("--verify", "--max-breaks", "0", write("main.py", source))
    assert "1 region recorded, 1 compiled; 1 statement ran as Python; every call matched eager" in done.stderr
    assert "AJ204" in done.stderr and "main.py:9" in done.stderr
    assert done.returncode == 1 and "--max-breaks allows 0" in done.stderr


def test_a_native_crash_in_compiled_code_names_the_call_and_its_arguments():
    source = """
@astjit.compile
def step(x, kept):
    y = x * 2
    return abs(extension(y, kept, y.numpy()[:0]))

print("started")
step(paddle.ones([2, 4]), [])
"""
    done = run(write("main.py", CRASH + source))
    assert (done.returncode, done.stdout) == (139, "started\n")
    assert "SIGSEGV" in done.stderr and "main.py:11" in done.stderr
    if sys.version_info >= (3, 11):
        assert "y: Tensor float32[2, 4]\n  kept: empty list\n  y.numpy()[:0]: ndarray float32[0, 4]" in done.stderr


def test_an_abort_in_a_thread_and_a_plain_kill():
    Path("abort.py").write_text(
        "import os, threading\ndef work():\n    os.abort()\nthreading.Thread(target=work).start()"
    )
    done = run("abort.py")
    assert done.returncode == 134 and "SIGABRT" in done.stderr and "abort.py:3:5 in work" in done.stderr
    Path("kill.py").write_text("import os\nos.kill(os.getpid(), 9)")
    done = run("kill.py")
    assert done.returncode == 137 and "killed by SIGKILL" in done.stderr


@pytest.mark.skipif(not hasattr(signal, "SIGRTMIN"), reason="there are no real-time signals")
def test_a_signal_without_a_name():
    number = signal.SIGRTMIN + 1
    Path("kill.py").write_text(f"import os\nos.kill(os.getpid(), {number})")
    done = run("kill.py")
    assert done.returncode == 128 + number and f"killed by signal {number}" in done.stderr


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("name", ["job", "job.tool"])
def test_a_module_sees_what_it_does_under_python(name):
    shown = "__name__, __package__, __spec__.name, __file__, sys.argv, sys.path, sorted(globals()), sibling.STATUS"
    source = f"import atexit, sys\nfrom . import sibling\natexit.register(lambda: print({shown}))\nsys.exit(5)"
    Path("job").mkdir()
    Path("job/__init__.py").write_text("import sys\nprint(sys.argv)")
    Path("job/sibling.py").write_text("STATUS = 5")
    for file in ("__main__.py", "tool.py"):
        Path("job", file).write_text(source)
    want, got = python("-m", name, "--verify", "-m"), run("-m", name, "--verify", "-m")
    assert (got.returncode, got.stdout) == (5, want.stdout) and "['-m', '--verify', '-m']" in got.stdout


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("missing", "No module named missing"),
        ("missing.tool", "No module named 'missing'"),
        ("job", "'job' is a package and cannot be directly executed"),
        ("main.py", "Try using 'main' instead"),
        (".job", "Relative module names not supported"),
        ("sys", "No code object available"),
    ],
)
def test_a_module_that_cannot_run_gets_one_line(name, words):
    Path("job").mkdir()
    Path("main.py").touch()
    done = run("-m", name)
    assert done.returncode == 2 and words in done.stderr and done.stderr.count("\n") == 1


def test_a_modules_own_failure_is_a_traceback():
    Path("main.py").write_text("import missing")
    done = run("-m", "main")
    assert done.returncode == 1 and done.stderr.count("  File ") == 1 and "ModuleNotFoundError" in done.stderr


FIT = """
import pickle
import numpy as np
import paddle
from paddle import nn
from paddle.static import InputSpec

class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1D(16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 3))

    def forward(self, x):
        return self.body(x)

class Data(paddle.io.Dataset):
    squash = nn.Sequential(nn.Tanh(), nn.Softsign(), nn.Sigmoid())

    def __len__(self):
        return 40

    def __getitem__(self, index):
        x = np.random.default_rng(index).normal(size=8).astype("float32")
        return self.squash(paddle.to_tensor(x)).numpy() + x, np.array([index % 3])

class Losses(paddle.callbacks.Callback):
    def on_train_batch_end(self, step, logs):
        print("result", *logs["loss"])

paddle.seed(0)
net = Net()
model = paddle.Model(net, InputSpec([None, 8], name="x"), InputSpec([None, 1], "int64", "label"))
model.prepare(paddle.optimizer.SGD(0.1, parameters=net.parameters()), nn.CrossEntropyLoss(), paddle.metric.Accuracy())
model.summary()
model.fit(Data(), batch_size=8, epochs=2, shuffle=False, verbose=0, num_workers=1, callbacks=[Losses()])
print("result", *model.evaluate(Data(), batch_size=8, verbose=0, num_workers=1)["loss"])
print("result", *model.predict(Data(), batch_size=8, verbose=0, num_workers=1)[0][-1][0])
model.save("checkpoint")
model.save("inference", training=False)
print("result", *paddle.jit.load("inference")(paddle.ones([1, 8])).numpy()[0])
print("result", int(b"astjit" in pickle.dumps(net)))
"""


def results(done):
    assert done.returncode == 0, done.stderr
    return [float(word) for line in done.stdout.splitlines() if line.startswith("result") for word in line.split()[1:]]


def test_compile_gives_an_unchanged_script_the_same_results(monkeypatch):
    Path("fit.py").write_text(FIT)
    monkeypatch.setenv("ASTJIT_LOG", "graphs")
    want, done = results(python("fit.py")), run("--compile", "-m", "fit")
    assert len(want) == 18 and results(done) == pytest.approx(want, rel=1e-4, abs=1e-5)
    assert "fit.py:14 in forward: 2 variants, 2 compiled" in done.stderr  # for training, and for the rest
    # The others are the loss, and the loaded model, which is called only once.
    assert "3 regions recorded, 2 compiled; 0 statements ran as Python" in done.stderr
    assert " = native(" in done.stderr and "Warning: AJ" not in done.stderr


def test_compile_obeys_the_switch_that_turns_astjit_off(monkeypatch):
    monkeypatch.setenv("ASTJIT_DISABLE", "1")
    done = run("--compile", write("main.py", "print(paddle.nn.Linear(2, 3)(paddle.ones([2])).shape[0])"))
    assert (done.returncode, done.stdout) == (0, "3\n") and "0 regions recorded" in done.stderr
