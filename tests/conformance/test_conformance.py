"""Small programs, each run once with the identity for `jit` and once with astjit. Eager is the only oracle."""

import contextlib
import functools
import importlib.util
import inspect
import io
import random
import sys
import threading
from pathlib import Path

import numpy as np
import paddle
import pytest
from harness import CASES, difference, snapshot

import astjit
from astjit.runtime import events

for path in sorted((Path(__file__).parent / "cases").glob("*.py")):
    spec = importlib.util.spec_from_file_location(f"case_{path.stem}", path)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def thrice(jit):
    """Make each call three times and keep the last, so that compiled code gives every result."""

    def decorate(target):
        compiled = jit(target)
        if not inspect.isfunction(target):
            return compiled
        inside = threading.local()

        @functools.wraps(target)
        def repeated(*args, **kwargs):
            if getattr(inside, "call", False):
                return compiled(*args, **kwargs)
            inside.call = True
            try:
                for _ in range(2):
                    with contextlib.suppress(Exception):
                        compiled(*args, **kwargs)
                return compiled(*args, **kwargs)
            finally:
                inside.call = False

        return repeated

    return decorate


def observe(case, jit):
    paddle.seed(0)
    np.random.seed(0)
    random.seed(0)
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            return snapshot({"value": case.body(jit), "stdout": printed.getvalue()})
    finally:
        paddle.set_default_dtype("float32")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name.removeprefix("case_"))
def test_matches_eager(case):
    jit = functools.partial(astjit.compile, full_graph=case.whole)
    if case.kills_eager:
        assert case.body(thrice(jit)) is True
        return
    repeat = thrice
    try:
        want = observe(case, thrice(lambda target: target))
    except Exception:  # some cannot be repeated
        repeat, want = (lambda same: same), observe(case, lambda target: target)
    seen = []
    with events.listen(seen.append):
        assert difference(want, observe(case, repeat(jit))) is None
    assert not case.whole or any(event.topic == "variants" for event in seen)
