"""Runs a saved model in Paddle Inference or ONNX Runtime, in a process of its own, since either may abort on it.

The process serves one request after another, and ends when it has been idle for a while.
"""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import textwrap
import threading
from typing import IO, Any

import numpy as np

Arrays = list[np.ndarray]

ONNX = "onnx"
# Changes to Paddle Inference's default settings, each in addition to those before it, as a user would write them.
SETTINGS = {"disable_onednn": (), "switch_ir_optim": (False,)}

_IDLE_SECONDS = 30
_LONGEST_MESSAGE = 500
_processes: dict[int, Any] = {}  # by the id of their parent, which a fork changes


def run(prefix: str, runtime: int | str, names: list[str], examples: list[Arrays]) -> list[Arrays] | str:
    """The outputs for each example, or how it failed. `runtime` is ONNX, or how many of `SETTINGS` to apply.

    One thread at a time may call this. Raises ChildProcessError if no process can be started.
    """
    for _ in range(2):  # the one that is there may just have ended
        is_taken = False
        try:
            process = _processes.get(os.getpid()) or _processes.setdefault(os.getpid(), _start())
            _send(process.stdin, (os.path.abspath(prefix), runtime, names, examples))
            is_taken = pickle.load(process.stdout)
            return pickle.load(process.stdout)
        except BaseException as error:
            _stop()
            if not isinstance(error, EOFError | OSError | pickle.UnpicklingError):
                raise
            if is_taken:
                return "it kills the process"
    raise ChildProcessError(f"{sys.executable} cannot be started with Paddle")


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable or "python", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd=os.path.abspath(os.sep),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
    )


@atexit.register
def _stop() -> None:
    if process := _processes.pop(os.getpid(), None):
        with contextlib.suppress(OSError), process:
            process.kill()


def _send(pipe: IO[bytes], message: Any) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the runtimes print
    import paddle  # noqa: F401  (before a request is taken, so that a failure here is not the model's)

    while True:
        idle = threading.Timer(_IDLE_SECONDS, os._exit, [0])
        idle.daemon = True
        idle.start()
        prefix, runtime, names, examples = pickle.load(sys.stdin.buffer)
        idle.cancel()
        _send(answers, True)
        try:
            outputs = _in_onnx(prefix, names, examples) if runtime == ONNX else _in_paddle(prefix, runtime, examples)
        except (Exception, SystemExit) as error:  # paddle2onnx exits
            message = textwrap.shorten(str(error).replace(prefix, "model"), _LONGEST_MESSAGE)
            _send(answers, f"it raises {type(error).__name__}: {message}")
        else:
            _send(answers, outputs)


def _in_paddle(prefix: str, changes: int, examples: list[Arrays]) -> list[Arrays]:
    import paddle

    config = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    for method, arguments in list(SETTINGS.items())[:changes]:
        getattr(config, method)(*arguments)
    predictor = paddle.inference.create_predictor(config)
    return [[y.numpy() for y in predictor.run(list(map(paddle.to_tensor, inputs)))] for inputs in examples]


def _in_onnx(prefix: str, names: list[str], examples: list[Arrays]) -> list[Arrays]:
    import onnxruntime
    import paddle2onnx

    paddle2onnx.export(f"{prefix}.json", f"{prefix}.pdiparams", f"{prefix}.onnx", opset_version=17, optimize_tool=None)
    session = onnxruntime.InferenceSession(f"{prefix}.onnx")
    fed = [dict(zip(names, inputs)) for inputs in examples]
    return [session.run(None, {port.name: each[port.name] for port in session.get_inputs()}) for each in fed]


if __name__ == "__main__":
    _serve()
