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
