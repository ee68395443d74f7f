"""Adding a batch's share to running statistics in one step, so that threads lose none of each other's."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from astjit.bridge.callees import function_of
from astjit.ir.graph import Graph, Node, TensorType, Value
from astjit.ops.scalars import single
from astjit.passes.lower import build_update
from astjit.targets import cpu
from astjit.targets.cpu.llvm import target


def compile_store(node: Node) -> Callable[..., Any]:
    """The function that runs a `STORE` node: a kernel so small that it keeps the GIL, which Paddle gives up."""
    kind, momentum, in_paddle = node.args[0].tensor, node.args[2], function_of(node)
    if isinstance(momentum, Value) or not kind.is_static:
        return in_paddle
    blend = _blend(TensorType(kind.dtype, kind.shape), momentum, target.current())

    def store(statistic: Any, share: Any, momentum: float) -> None:
        if not blend(statistic, share):
            in_paddle(statistic, share, momentum)

    return store


@lru_cache(64)
def _blend(kind: TensorType, momentum: float, _: target.Target) -> Callable[..., Any]:
    return cpu.compile_native(cpu.cached(_blending, kind, momentum))


def _blending(kind: TensorType, momentum: float) -> Graph:
    inputs = [Value(kind), Value(kind)]
    return build_update(inputs, lambda old, share: [(old, old * single(momentum) + share)], "blend")
