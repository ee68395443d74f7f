"""From a `Program` to a builtin function: have its code compiled, and fill in the addresses that it needs."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import paddle

from astjit.bridge import paddle_tensors
from astjit.ir.dtypes import DType
from astjit.ir.graph import Graph, TensorType
from astjit.targets.cpu import support
from astjit.targets.cpu.abi import Symbol
from astjit.targets.cpu.caching import cached, request
from astjit.targets.cpu.kernels.kernel import Kernel
from astjit.targets.cpu.llvm import jit, target
from astjit.targets.cpu.program import Program, compile_program, kernels_text, routines_module
from astjit.targets.steps import Step


def load(program: Program) -> Callable[..., tuple[Any, ...] | None]:
    """The program as a function of its inputs and the packed weights' addresses: `(return.index, *values)` or None."""
    support.install()
    kernels = _load_kernels(program.kernels)
    code = jit.MachineCode(program.text, effort=2 if program.is_hot else 0)
    kept: list[Any] = [code, kernels]
    table = (ctypes.c_void_p * len(program.links)).from_address(code.address("links"))
    table[:] = [kernels[link].address if isinstance(link, Kernel) else address_of(link, kept) for link in program.links]
    return jit.builtin(program.name, code.address("entry"), kept)


def compile_native(graph: Graph) -> Callable[..., tuple[Any, ...] | None]:
    """`compile_program` and `load` at once. It reports no steps, so no signal's handler runs between its writes."""
    return load(cached(compile_program, graph, (), False))


def address_of(link: Any, kept: list[Any]) -> int:
    """Where a link lies in this process. What must live for as long as the address is used goes into `kept`."""
    match link:
        case None:
            return 0
        case Symbol():
            kept.append(code := _load_routine(link, target.current()))
            return code.address(link.function)
        case np.ndarray():
            kept.append(link)
            return int(link.ctypes.data)
        case Step():
            kept.append(link)
        case DType():
            kept.append(getattr(paddle, link))
        case TensorType():
            kept.append(paddle_tensors.empty(list(link.shape), getattr(paddle, link.dtype), paddle.CPUPlace()))
        case _:
            return address_of(np.array([address_of(item, kept) for item in link], np.uintp), kept)
    return id(kept[-1])


@lru_cache(256)  # there is no end to the epilogues that graphs may ask for
def _load_routine(symbol: Symbol, cpu: target.Target) -> jit.MachineCode:
    """A routine's code. The disk cache notes its key, so that the next process need not write its text to find it."""
    note = request(symbol)
    if (key := note.load()) and (code := jit.MachineCode.stored(key)):
        return code
    code = getattr(routines_module(symbol.module), symbol.function)(cpu, *symbol.arguments)
    note.save(code.key)
    return code


@dataclass(frozen=True)
class _LoadedKernel:
    code: jit.MachineCode
    name: str

    @cached_property
    def address(self) -> int:
        return self.code.address(self.name)


_loaded: WeakValueDictionary[tuple[Kernel, target.Target], _LoadedKernel] = WeakValueDictionary()
_modules: WeakValueDictionary[str, jit.MachineCode] = WeakValueDictionary()  # by their keys


def _load_kernels(kernels: list[Kernel]) -> dict[Kernel, _LoadedKernel]:
    """Find each kernel's code. Those not yet loaded are compiled together, as each module costs milliseconds.

    So which module holds a kernel depends on what the process did before, and the disk cache keeps a list of that.
    """
    cpu, directory = target.current(), request("kernels", kernels)
    known = {kernel: _loaded.get((kernel, cpu)) for kernel in kernels}
    found = {kernel: loaded for kernel, loaded in known.items() if loaded}
    places = directory.load() or []
    for kernel, (key, name) in zip(kernels, places):
        if kernel not in found and (code := _modules.get(key) or jit.MachineCode.stored(key)):
            _modules[key] = code
            found[kernel] = _loaded[kernel, cpu] = _LoadedKernel(code, name)
    if missing := [kernel for kernel in kernels if kernel not in found]:
        code = jit.MachineCode(kernels_text(missing))
        for number, kernel in enumerate(missing):
            found[kernel] = _loaded[kernel, cpu] = _LoadedKernel(code, f"kernel{number}")
    if missing or len(places) < len(kernels):
        directory.save([(found[kernel].code.key, found[kernel].name) for kernel in kernels])
    return found
