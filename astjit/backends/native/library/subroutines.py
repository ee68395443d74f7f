"""Functions that several routines call, so that each is compiled once in a process."""

import hashlib
from collections.abc import Callable
from functools import cache
from typing import Any

from astjit.backends.native import jit, target
from astjit.backends.native.assembly import Index
from astjit.backends.native.library.code import Code, Pointer

_linked: list[jit.MachineCode] = []  # routines call these by name, so none is ever released


def call(code: Code, write: Callable[..., None], *arguments: Index | Pointer | None) -> None:
    """Call the function whose body is `write(code, *arguments)`. It is specialised on which of them are None."""
    kinds = tuple(item.dtype if isinstance(item, Pointer) else None if item is None else int for item in arguments)
    code.invoke(_symbol(code.cpu, code.dtype, write, kinds), *(item for item in arguments if item is not None))


@cache
def _symbol(cpu: target.Target, dtype: str, write: Callable[..., None], kinds: tuple[Any, ...]) -> str:
    """A kind is `int`, the dtype that a pointer points to, or None."""
    code = Code(dtype)
    with code.function("subroutine", *("int64" if kind is int else "ptr" for kind in kinds if kind)) as parameters:
        given = iter(parameters)
        write(code, *(kind and (next(given) if kind is int else Pointer(next(given), kind)) for kind in kinds))
    machine_code = code.compile()
    _linked.append(machine_code)
    # Named by its text, so that the text of its callers is the same in every process, and found in the disk cache.
    digest = hashlib.sha256(f"{cpu.cpu}{sorted(cpu.features)}{code.module}".encode()).hexdigest()
    name = f"astjit_subroutine_{digest[:16]}"
    jit.define_symbol(name, machine_code.address("subroutine"))
    return name
