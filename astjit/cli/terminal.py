"""What the commands share: output, usage errors, and room for deep trees."""

import gc
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import TextIO, TypeVar

T = TypeVar("T")

_STACK_BYTES = 256 << 20
_RECURSION_LIMIT = 30_000


class UsageError(Exception):
    """Ends the command with one line and status 2."""


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def print_source(source: str, language: str = "python") -> None:
    if not wants_colour(sys.stdout):
        print(source)
        return
    from rich.console import Console
    from rich.syntax import Syntax

    highlighted = Syntax(source, language, theme="ansi_dark", background_color="default").highlight(source)
    Console().print(highlighted, soft_wrap=True, end="")


def with_progress(items: Sequence[T], description: str) -> Iterable[T]:
    if len(items) < 10 or not sys.stderr.isatty():
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, description, console=Console(stderr=True), transient=True)


def shown(path: str) -> str:
    """A path as the user would type it."""
    inside = os.path.abspath(path).startswith(os.path.join(os.getcwd(), ""))
    return os.path.relpath(path) if inside else os.path.abspath(path)


def with_deep_stack(work: Callable[[], T]) -> T:
    """Run on a stack that holds the deepest file allowed, with no collector, as the work leaves little garbage."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    limit, size = sys.getrecursionlimit(), threading.stack_size(_STACK_BYTES)
    sys.setrecursionlimit(_RECURSION_LIMIT)
    gc.disable()
    try:
        threading.Thread(target=run, daemon=True).start()
        return result.result()
    finally:
        gc.freeze()
        gc.enable()
        threading.stack_size(size)
        sys.setrecursionlimit(limit)
