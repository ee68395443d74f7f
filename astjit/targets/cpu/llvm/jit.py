"""From LLVM IR text to machine code in this process.

Text should hold no addresses, or the disk cache never hits: name what it calls with `define_symbol`, or pass it in.

Only the compiler's worker calls LLVM. llvmlite takes its lock in Python, so a signal handler's exception on the main
thread could leave that held, and every later compilation would hang.
"""

import ctypes
import hashlib
import re
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import binding as llvm

from astjit import worker
from astjit.cache import store
from astjit.targets.cpu.llvm import target

_FORMAT = 2  # part of every key on disk: raise it when the same text is to give another object file
_METH_FASTCALL = 0x80
_SHARED = "astjit_shared_"  # with its module's key, the name of a function that other modules call

_shared: list["MachineCode"] = []  # their callers hold only names
_engines: dict["weakref.ref[MachineCode]", llvm.ExecutionEngine] = {}  # one each, as an engine frees only all its code
_dropped: list["weakref.ref[MachineCode]"] = []

worker.hold_during_fork(llvm.ffi.lib._lock._lock)  # Numba's threads take it too


class MachineCode:
    """A loaded module. Keep it for as long as an address is in use: once it is dropped, the next load frees it."""

    def __init__(self, text: str, cpu: target.Target | None = None, *, effort: int = 2) -> None:
        """Compile and load the text. `effort` is LLVM's level for code generation: 0 compiles fastest."""
        cpu = cpu or target.current()
        compiler = (_FORMAT, effort, llvm.llvm_version_info, cpu.triple, cpu.cpu, sorted(cpu.features))
        key = hashlib.sha256(f"{compiler}{text}".encode()).hexdigest()
        entry = store.load(key)
        if entry is None:
            called = re.findall(r"declare [^@\n]*@(?!llvm\.)(\w+)", text)
            store.save(key, entry := f"{' '.join(called)}\n".encode() + emit_object(text, cpu, effort))
        self._load(key, entry, cpu)

    @classmethod
    def stored(cls, key: str) -> "MachineCode | None":
        """The module that had this `key` in an earlier process, if the disk cache still holds all that it calls."""
        if (entry := store.load(key)) is None:
            return None
        for name in _called_by(entry):
            if name.startswith(_SHARED) and not llvm.address_of_symbol(name):
                if (callee := cls.stored(name.removeprefix(_SHARED))) is None:
                    return None
                callee.share()
        loaded = cls.__new__(cls)
        loaded._load(key, entry, target.current())
        return loaded

    def _load(self, key: str, entry: bytes, cpu: target.Target) -> None:
        while _dropped:
            _engines.pop(_dropped.pop()).close()
        self.key = key
        self._addresses: dict[str, int] = {}
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(cpu, 0))
        _engines[weakref.ref(self, _dropped.append)] = self._engine
        for name in _called_by(entry):
            if not llvm.address_of_symbol(name):  # the engine would link a call to address 0
                raise LookupError(f"this process has no function {name}")
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(entry.partition(b"\n")[2]))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        """Where a function or a global variable lies."""
        if not (address := self._addresses.get(name) or worker.run(self._engine.get_function_address, name)):
            raise KeyError(name)
        return self._addresses.setdefault(name, address)

    def share(self) -> str:
        """Let later modules call its function `subroutine`, by a name that is the same in every process."""
        _shared.append(self)
        define_symbol(name := f"{_SHARED}{self.key}", self.address("subroutine"))
        return name


def _called_by(entry: bytes) -> list[str]:
    """An entry of the disk cache is a line with the functions that a module calls, and then an object file."""
    return entry[: entry.index(b"\n")].decode().split()


class Method(ctypes.Structure):
    """A `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_PROTOTYPE = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.POINTER(Method), ctypes.py_object, ctypes.c_void_p)
_new_builtin = _PROTOTYPE(("PyCFunction_NewEx", ctypes.pythonapi))


def builtin(name: str, address: int, kept: object, *owned: Any, flags: int = _METH_FASTCALL) -> Callable[..., Any]:
    """A Python function that runs the code at this address. Its `__self__` is a tuple that begins with `owned`.

    It holds `kept`, which must not lead back to it, out of the cycle collector's sight. The collector finalizes and
    clears garbage in any order, which would free the code while the function can still be called, or is being freed.
    """
    method, holder = Method(name.encode(), address, flags, None), np.empty((), object)
    holder[()] = method, kept
    return _new_builtin(method, (*owned, holder), None)


def define_symbol(name: str, address: int) -> None:
    """Let every later module `declare` this name. The C library and Python's API need no defining."""
    llvm.add_symbol(name, address)


def emit_object(text: str, cpu: target.Target, effort: int = 2) -> bytes:
    """Compile text to an object file. No optimiser runs first, so it should be in SSA form and vectorised."""
    machine = _machine(cpu, effort)
    # A context never forgets a constant, so each module has its own.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple = cpu.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        return machine.emit_object(module)


def _new_machine(cpu: target.Target, effort: int) -> llvm.TargetMachine:
    _initialize()
    features = [f"+{name}" for name in sorted(cpu.features)]
    if cpu.features == target.host().features:  # a hypervisor may hide features that the CPU's name implies
        features = [llvm.get_host_cpu_features().flatten(), *features]
    # The default for a JIT is the large code model. The small one would need a module's sections to lie together, and
    # the memory manager that promises this aborts the process when it has underestimated them.
    architecture = llvm.Target.from_triple(cpu.triple)
    return architecture.create_target_machine(cpu=cpu.cpu, features=",".join(features), opt=effort, jit=True)


_machine = cache(_new_machine)


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
