"""From a graph to a builtin function, and which nodes such a graph may hold."""

import ctypes
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from astjit.ir.graph import Graph, Node, ScalarType, TensorType, Value, Varying
from astjit.ir.primitives import CONTRACTIONS, DTYPES, PRIMITIVES, SCALARS, TRANSCENDENTAL
from astjit.targets.cpu import support
from astjit.targets.cpu.entry import write_entry
from astjit.targets.cpu.kernels.kernel import Kernel
from astjit.targets.cpu.kernels.nests import write_kernel
from astjit.targets.cpu.llvm import jit, target
from astjit.targets.cpu.llvm.assembly import module_text
from astjit.targets.cpu.schedule import schedule, write_in_place

_METH_FASTCALL = 0x80
_NEED_FLOATS = TRANSCENDENTAL | {"sqrt", "div", "pow"}
_NEED_INTEGERS = frozenset({"not", "and", "or", "xor"})


def supports(node: Node) -> bool:
    if os.name != "posix":  # generated code calls the C library by its POSIX names
        return False
    if node.op != "library" and (node.op not in PRIMITIVES or node.op in CONTRACTIONS):
        return False
    if not all(_supports_type(value.type, node) for value in (*node.operands, *node.results)):
        return False
    if node.op in SCALARS:
        return not node.kwargs and all(isinstance(arg, Value) or _is_number(arg) for arg in node.args)
    if node.op == "library":
        return True
    dtype = node.result.tensor.dtype
    if node.op in _NEED_FLOATS or node.op in _NEED_INTEGERS:
        return dtype.startswith("float") == (node.op in _NEED_FLOATS)
    return dtype != "bool" or node.op not in ("floordiv", "mod")


def _supports_type(kind: TensorType | ScalarType, node: Node) -> bool:
    if isinstance(kind, ScalarType):
        is_filling = node.op == "full" and issubclass(kind.kind, np.signedinteger | np.float32 | np.float64 | np.bool_)
        return is_filling or kind.kind in (int, float, bool)
    is_lowered = node.op == "size" or not any(isinstance(size, Varying) for size in kind.shape)
    return is_lowered and kind.dtype in DTYPES and kind.device == "cpu"


def _is_number(constant: object) -> bool:
    return type(constant) in (float, bool) or (type(constant) is int and -(2**63) <= constant < 2**63)


def compile_native(graph: Graph, overwritten: Sequence[Value] = ()) -> Callable[..., tuple[Any, ...] | None]:
    """The function takes the graph's inputs, and gives `(return.index, *values)`, or None for an exit.

    With `overwritten`, the values replace those inputs instead. These must be dense and overlap no other, and each may
    be read only by `item`, or element by element on the way to its own replacement.
    """
    plan = schedule(graph)
    if overwritten:
        write_in_place(plan, overwritten)
    text, links, is_hot = write_entry(plan)
    support.install()
    kernels = _load_kernels(link for link in links if isinstance(link, Kernel))
    code = jit.MachineCode(text, effort=2 if is_hot else 0)
    table = (ctypes.c_void_p * len(links)).from_address(code.address("links"))
    table[:] = [kernels[link].address if isinstance(link, Kernel) else _address(link) for link in links]
    method = jit.Method(graph.name.encode(), code.address("entry"), _METH_FASTCALL, None)
    routines = [node.target for node in graph.nodes() if node.op == "library"]
    # The builtin's `__self__` is all that keeps its code and data alive.
    return jit.builtin(method, _Resources(tuple(kernels), jit.untraced(method, code, kernels, links, routines)))


@dataclass(frozen=True)
class _LoadedKernel:
    code: jit.MachineCode
    address: int


class _Resources(NamedTuple):
    kernels: tuple[Kernel, ...]
    kept: object


_loaded: WeakValueDictionary[tuple[Kernel, target.Target], _LoadedKernel] = WeakValueDictionary()


def _load_kernels(kernels: Iterable[Kernel]) -> dict[Kernel, _LoadedKernel]:
    """Those that no living graph has loaded yet are compiled together, because each module costs milliseconds."""
    cpu = target.current()
    known = {kernel: _loaded.get((kernel, cpu)) for kernel in kernels}
    found = {kernel: loaded for kernel, loaded in known.items() if loaded}
    if missing := [kernel for kernel in known if kernel not in found]:
        code = jit.MachineCode(kernels_text(missing))
        for number, kernel in enumerate(missing):
            found[kernel] = _loaded[kernel, cpu] = _LoadedKernel(code, code.address(f"kernel{number}"))
    return found


def kernels_text(kernels: list[Kernel]) -> str:
    functions = list(map(write_kernel, kernels))
    signatures = (f"void @kernel{number}(ptr %frame, i64 %begin, i64 %end)" for number in range(len(kernels)))
    return module_text([function.text(signature) for function, signature in zip(functions, signatures)], functions)


def _address(link: object) -> int:
    if isinstance(link, np.ndarray):
        return int(link.ctypes.data)
    return link if type(link) is int else id(link)
