"""From a graph of primitives to a `Program`: its LLVM text, and what that text refers to, as plain data."""

import importlib
import os
import sys
from collections.abc import Collection
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from astjit.ir.dtypes import Layout
from astjit.ir.graph import Graph, Node, ScalarType, TensorType, Value, Varying
from astjit.ir.primitives import CONTRACTIONS, DTYPES, LOOKUPS, PRIMITIVES, SCALARS, TRANSCENDENTAL
from astjit.targets.cpu.entry import write_entry
from astjit.targets.cpu.kernels.kernel import Kernel
from astjit.targets.cpu.kernels.nests import write_kernel
from astjit.targets.cpu.llvm.assembly import Module
from astjit.targets.cpu.scans import expand_scans
from astjit.targets.cpu.schedule import schedule
from astjit.targets.steps import Step

_NEED_FLOATS = TRANSCENDENTAL | {"sqrt", "div", "pow"}
_NEED_INTEGERS = frozenset({"not", "and", "or", "xor"})


@dataclass(frozen=True, eq=False)
class Program:
    """A compiled graph. `text` defines a function `entry`, and a table `links` for the addresses of the `links`.

    A link is a Kernel, a Symbol, an array (its data), a DType or a TensorType (Paddle's object, or a tensor, of that
    type), a Step, None, or a tuple of links (a table of their addresses).
    """

    name: str
    text: str
    links: tuple[Any, ...]
    is_hot: bool  # whether it loops, and is short enough for its own instructions to matter beside what it calls
    steps: tuple[Step, ...]
    arena_bytes: int  # for the buffers of static size
    packed: tuple[tuple[int, Layout], ...]  # the inputs after the graph's own: one of those, by position, laid out anew

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(link for link in self.links if isinstance(link, Kernel)))


def compile_program(
    graph: Graph, frozen: Collection[int] = (), reports: bool = True, precision: str = "float32", halves: bool = False
) -> Program:
    """Choose routines, fuse the rest into kernels, plan memory, and write the function that calls them all.

    `frozen` gives the positions of the inputs that may be packed ahead. An input that is written must overlap no other,
    and a run exits unless it is contiguous. An exit undoes no write; see `with_log`. With `reports`, a run tells
    any observers of its steps. Products with frozen inputs may be computed in `precision`. With `halves`, those
    that are coarse are packed in 16 bits, which `pack` refuses unless that loses nothing.
    """
    graph, packed = expand_scans(graph), []
    if any(node.op in CONTRACTIONS for node in graph.nodes()):
        graph, packed = routines_module("selection").select_routines(graph, frozen, precision, halves)
    if any(node.op in LOOKUPS for node in graph.nodes()):  # last, so that they read images in the layout chosen
        graph = routines_module("lookups.calls").select_lookups(graph)
    steps = schedule(graph, lengthens=bool(frozen))
    text, links, is_hot, arena_bytes = write_entry(steps, reports)
    return Program(graph.name, text, tuple(links), is_hot, tuple(steps.listed()), arena_bytes, tuple(packed))


def pack(weight: np.ndarray, layout: Layout) -> np.ndarray | None:
    """A weight in a layout, or None if that cannot hold it. A dotted name begins with its packer's module."""
    module, _, name = layout.name.rpartition(".")
    return routines_module(module or "packing").PACKERS[name](weight, *layout.parameters)


def routines_module(module: str) -> ModuleType:
    """A module of `routines`. Importing them early would add a tenth to the warm-up of a graph that needs none."""
    return importlib.import_module(f"astjit.targets.cpu.routines.{module}")


def supports(node: Node) -> bool:
    """Whether a primitive can run natively, with these types and attributes."""
    if os.name != "posix":  # generated code calls the C library by its POSIX names
        return False
    if node.op in CONTRACTIONS:
        return bool(routines_module("selection").supports(node))
    if node.op == "order" and sys.platform != "linux":  # another C++ library leaves equal elements in another order
        return bool(node.kwargs["method"] == "stable_sort")
    if node.op not in PRIMITIVES:
        return False
    if not all(_supports_type(value.type, node) for value in (*node.operands, *node.results)):
        return False
    if node.op in SCALARS:
        return not node.kwargs and all(isinstance(arg, Value) or _is_number(arg) for arg in node.args)
    dtype = node.result.tensor.dtype
    if node.op in _NEED_FLOATS or node.op in _NEED_INTEGERS:
        return dtype.is_float == (node.op in _NEED_FLOATS)
    return dtype != "bool" or node.op not in ("floordiv", "mod")


def _supports_type(kind: TensorType | ScalarType, node: Node) -> bool:
    if isinstance(kind, ScalarType):
        is_filling = node.op == "full" and issubclass(kind.kind, np.signedinteger | np.float32 | np.float64 | np.bool_)
        return is_filling or kind.kind in (int, float, bool)
    is_lowered = node.op == "size" or not any(isinstance(size, Varying) for size in kind.shape)
    return is_lowered and kind.dtype in DTYPES and kind.device == "cpu"


def _is_number(constant: object) -> bool:
    return type(constant) in (float, bool) or (type(constant) is int and -(2**63) <= constant < 2**63)


def kernels_text(kernels: list[Kernel]) -> str:
    """A module that defines `kernel0`, `kernel1` and so on."""
    code = Module()
    for number, kernel in enumerate(kernels):
        write_kernel(code, f"kernel{number}", kernel)
    return code.text
