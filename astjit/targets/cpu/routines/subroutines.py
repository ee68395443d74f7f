"""Functions that several routines call, so that each is compiled once in a process."""

import hashlib
from collections.abc import Callable
from functools import cache
from typing import Any

from astjit.targets.cpu.llvm import jit, target
from astjit.targets.cpu.llvm.registers import Index
from astjit.targets.cpu.routines.code import Code, Pointer


def call(code: Code, write: Callable[..., None], *arguments: Index | Pointer | None) -> None:
    """Call the function whose body is `write(code, *arguments)`. It is specialised on which of them are None."""
    kinds = tuple(item.dtype if isinstance(item, Pointer) else None if item is None else int for item in arguments)
    name, _ = load(code.cpu, code.dtype, write, kinds)
    code.invoke(name, *(item for item in arguments if item is not None))


_linked: list[jit.MachineCode] = []  # two threads may both miss the cache, and callers hold only a name


@cache
def load(cpu: target.Target, dtype: str, write: Any, kinds: tuple[Any, ...]) -> tuple[str, jit.MachineCode]:
    """Compile a subroutine, and give its name and code. A kind is `int`, the dtype of a pointer, or None."""
    code = Code(dtype)
    dtypes = ["int64" if kind is int else "ptr" for kind in kinds if kind]
    with code.function("subroutine", "int32", *dtypes) as parameters:
        given = iter(parameters)
        write(code, *(kind and (next(given) if kind is int else Pointer(next(given), kind)) for kind in kinds))
    _linked.append(machine_code := code.compile())
    # Named by its text, so that the text of its callers is the same in every process, and found in the disk cache.
    digest = hashlib.sha256(f"{cpu.cpu}{sorted(cpu.features)}{code.text}".encode()).hexdigest()
    jit.define_symbol(name := f"astjit_subroutine_{digest[:16]}", machine_code.address("subroutine"))
    return name, machine_code
