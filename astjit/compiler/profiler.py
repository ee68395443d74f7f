"""Showing each native step to `paddle.profiler` as an operator, while one is on."""

import os
import threading
from functools import cache
from typing import Any

from astjit.bridge import paddle_profiler
from astjit.targets import steps


class _Open(threading.local):
    event: Any = None  # of the step that this thread is in


_open = _Open()


@cache
def install() -> None:
    paddle_profiler.watch(_switch)


def _switch(is_on: bool) -> None:
    if is_on and _on_step not in steps.observers:
        steps.observers.append(_on_step)
    elif not is_on and _on_step in steps.observers:
        steps.observers.remove(_on_step)


def _on_step(step: steps.Step | None) -> None:
    if _open.event:
        _open.event.end()
    _open.event = paddle_profiler.begin_operator(_name(step)) if step else None


def _name(step: steps.Step) -> str:
    place = f" {os.path.basename(step.location.path)}:{step.location.line}" if step.location else ""
    return f"astjit::{step.label}{place}".encode(errors="replace").decode()
