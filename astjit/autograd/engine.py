"""Wrappers around the entry points of Paddle's autograd engine, for `backward` and for `paddle.grad`.

The engine tells a hook nothing of the pass that runs it, turns a hook's exception into an `OSError`, and prunes a
`paddle.grad` only between nodes of its own. The wrappers make up for all three.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

from paddle import Tensor

from astjit.bridge import paddle_internals
from astjit.bridge.paddle_tensors import node_of, nodes_after
from astjit.ir.rewrite import reachable

Hook = Callable[[Tensor], Tensor]


class Pass(NamedTuple):
    """One run of the engine."""

    is_partial: bool = False  # whether it is a `paddle.grad`, which runs on copies of the nodes and so frees nothing
    frees_graph: bool = False
    creates_graph: bool = False


class Join(Protocol):
    """A run of a segment that is waiting for its backward."""

    taps: list[Tensor]  # what lies between its inputs and its output
    gradients: dict[int, Tensor]  # those that the engine has yet to fetch

    def prepare(self, needed: set[int], excluded: Sequence[Tensor], creates_graph: bool) -> list[Tensor]:
        """The tensors that a `paddle.grad` must stop at, given the nodes leading to its inputs, and `no_grad_vars`."""


class _Running(threading.local):
    current = Pass()
    error: BaseException | None = None  # the last that a hook raised in this pass


running = _Running()
_joins: dict[int, weakref.ref[Join]] = {}  # by the node of the first tap
_unplaced: dict[int, weakref.ref[Join]] = {}  # by id, those that are newer than the last `paddle.grad`
_BACKWARD = {retains: Pass(frees_graph=not retains) for retains in (False, True)}


@cache
def install(retrying: Callable[[], Callable[..., Any]]) -> Callable[[Hook], Hook]:
    """Wrap the engine. Gives a wrapper for hooks, with which an exception reaches the pass's caller unchanged.

    Eager's pass runs no Python, so a signal's handler runs only after it, with all gradients in place. Hence a hook
    that raises is run once more, and must bear that. If it raises again, the pass ends there. `retrying` makes
    the native function that does so.
    """
    shield = partial(partial, retrying(), partial(setattr, running, "error"))
    paddle_internals.wrap_engine(_backward, _grad)
    return shield


def watch(join: Join) -> None:
    """While the join lives, prepare it for each `paddle.grad` whose outputs come from it."""
    _file(_unplaced, id(join), join)


def _file(table: dict[int, weakref.ref[Join]], key: int, join: Join) -> None:
    table[key] = weakref.ref(join, partial(table.pop, key))  # a callback in Python could swallow a Ctrl-C


def _place_joins() -> None:
    """File each new join under its node. Doing so when it is made would slow every step of ordinary training."""
    for key, reference in _unplaced.copy().items():
        if join := reference():
            _file(_joins, node_of(join.taps[0]).node_ptr(), join)
            _unplaced.pop(key, None)


def _backward(engine: Callable[..., Any], outputs: Any, seeds: Any, retain_graph: Any, *rest: Any) -> Any:
    return _run(_BACKWARD[bool(retain_graph)], engine, outputs, seeds, retain_graph, *rest)


def _grad(engine: Callable[..., Any], *arguments: Any) -> Any:
    outputs, inputs, _, _, creates_graph, _, _, excluded, *rest = arguments
    _place_joins()
    readers = _readers(outputs) if _joins else {}
    joins = [join for node in readers if (reference := _joins.get(node)) and (join := reference())]
    targets = [node.node_ptr() for node in map(node_of, inputs) if node is not None]
    needed = reachable(targets, lambda node: readers.get(node, ()))
    barred = [tensor for join in joins for tensor in join.prepare(needed, excluded, creates_graph)]
    try:
        partial_pass = Pass(is_partial=True, creates_graph=creates_graph)
        return _run(partial_pass, engine, *arguments[:7], [*excluded, *barred], *rest)
    finally:
        for join in joins:
            join.gradients.clear()


def _run(new: Pass, engine: Callable[..., Any], *arguments: Any) -> Any:
    outer = running.current, running.error
    try:
        running.current, running.error = new, None
        try:
            result = engine(*arguments)
        except Exception:
            if running.error is None:
                raise
        if running.error is not None:
            raise running.error
        return result
    finally:
        running.current, running.error = outer


def _readers(outputs: Iterable[Tensor]) -> dict[int, list[int]]:
    """For each node in the history of the outputs, those that pass a gradient to it."""
    readers: dict[int, list[int]] = defaultdict(list)
    roots = {node.node_ptr(): node for node in map(node_of, outputs) if node is not None}
    pending = list(roots.items())
    while pending:
        address, node = pending.pop()
        for earlier in nodes_after(node):
            if (key := earlier.node_ptr()) not in readers and key not in roots:
                pending.append((key, earlier))
            readers[key].append(address)
    return readers
