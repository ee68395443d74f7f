"""Functions that several routines call, so that each is compiled once in a process."""

import hashlib
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from astjit.targets.cpu.llvm import jit, target
from astjit.targets.cpu.llvm.assembly import Index
from astjit.targets.cpu.routines.code import Code, Pointer


def call(code: Code, write: Callable[..., None], *arguments: Index | Pointer | None) -> None:
    """Call the function whose body is `write(code, *arguments)`. It is specialised on which of them are None."""
    kinds = tuple(item.dtype if isinstance(item, Pointer) else None if item is None else int for item in arguments)
    code.invoke(load(code.cpu, code.dtype, write, kinds).name, *(item for item in arguments if item is not None))


class Subroutine(NamedTuple):
    name: str
    address: int
    code: jit.MachineCode


_linked: list[Subroutine] = []  # two threads may both miss the cache, and callers hold only a name


@cache
def load(cpu: target.Target, dtype: str, write: Callable[..., None], kinds: tuple[Any, ...]) -> Subroutine:
    """A kind is `int`, the dtype that a pointer points to, or None."""
    code = Code(dtype)
    with code.function("subroutine", *("int64" if kind is int else "ptr" for kind in kinds if kind)) as parameters:
        given = iter(parameters)
        write(code, *(kind and (next(given) if kind is int else Pointer(next(given), kind)) for kind in kinds))
    machine_code = code.compile()
    # Named by its text, so that the text of its callers is the same in every process, and found in the disk cache.
    digest = hashlib.sha256(f"{cpu.cpu}{sorted(cpu.features)}{code.module}".encode()).hexdigest()
    subroutine = Subroutine(f"astjit_subroutine_{digest[:16]}", machine_code.address("subroutine"), machine_code)
    jit.define_symbol(subroutine.name, subroutine.address)
    _linked.append(subroutine)
    return subroutine
