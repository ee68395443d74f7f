"""A parallel loop for generated code, on the OpenMP threads that Paddle and its oneDNN already share.

One pool means no oversubscription and one thread count, Paddle's. After `install()` any module may declare:

    declare i64 @astjit_thread_count()
    declare void @astjit_parallel_for(ptr %task, ptr %context, i64 %count)

The loop cuts `range(count)` into pieces, calls `void task(ptr context, i64 begin, i64 end)` once for each that is not
empty, and returns when all are done. Inside a task, or without OpenMP, there is one piece.

Each thread starts on an even share of the pieces, so that from one loop to the next it finds its data in its own cache.
Then it takes what its neighbours have left, because cores seldom run equally fast.
"""

import ctypes
import os

from astjit import worker
from astjit.bridge.paddle_internals import CORE_LIBRARY
from astjit.targets.cpu.llvm import jit, target
from astjit.targets.cpu.llvm.assembly import Module
from astjit.targets.cpu.llvm.registers import Index, Register, Variable, word

_OPENMP = ("GOMP_parallel", "omp_get_max_threads", "omp_get_num_threads", "omp_get_thread_num", "omp_in_parallel")

_PIECES = 8  # in a share
_SHARES_VISITED = 4
_COUNTER_BYTES = 128  # so that no two lie in one cache line


def _ask_openmp(code: Module, question: str) -> Register:
    return code.call("int32", f"astjit_omp_{question}").convert("sext", "int64")


def _thread_count(code: Module) -> Index:
    count = Variable(code.constant(1))
    with code.when(code.load(code.constant("@may_split", "ptr"), "bool"), count):
        count.value = _ask_openmp(code, "in_parallel").compare("eq", 0).select(_ask_openmp(code, "get_max_threads"), 1)
    return count.value


def _stay_serial(code: Module) -> None:
    code.store(code.constant("@may_split", "ptr"), code.constant(False, "bool"))


def _work(code: Module, job: Register) -> None:
    """What each thread does. A share's counter tells how many of its pieces have been taken."""
    task, context, counters = (code.load(word(job, at), "ptr") for at in range(3))
    count = code.load(word(job, 3), "int64")
    own, shares = _ask_openmp(code, "get_thread_num"), _ask_openmp(code, "get_num_threads")
    pieces = shares * _PIECES
    for visited in code.loop(own, own + code.min(shares, _SHARES_VISITED)):
        share = visited.apply("urem", shares)
        counter = code.advance(counters, "int8", share * _COUNTER_BYTES)
        taken = Variable(code.constant(0))
        for _ in code.loop(0, _PIECES, carried=[taken]):
            with code.when(taken.value < _PIECES, taken):
                taken.value = code.emit("int64", 1, f"atomicrmw add {counter}, i64 1 monotonic")
                piece = share * _PIECES + taken.value
                begin, end = count * piece // pieces, count * (piece + 1) // pieces
                with code.when((taken.value < _PIECES) & (begin < end)):
                    code.call("void", task, context, begin, end)


def _parallel_for(code: Module, task: Register, context: Register, count: Register) -> None:
    threads = code.call("int64", "astjit_thread_count")
    splits = (threads > 1) & (count > 1)
    with code.when(splits):
        counters = code.emit("ptr", 1, f"alloca [{_COUNTER_BYTES} x i8], {threads}, align 8")
        code.clear(counters, threads * _COUNTER_BYTES)
        job, default = code.stack(32), code.constant(0, "int32")
        for at, content in enumerate((task, context, counters, count)):
            code.store(word(job, at), content)
        code.call("void", "astjit_GOMP_parallel", code.constant("@work", "ptr"), job, default, default)
    with code.when(~splits & (count > 0)):
        code.call("void", task, context, 0, count)


@worker.once
def install() -> jit.MachineCode:
    """Compile the two functions, and let later modules call them."""
    # Several OpenMP run-times may be loaded. Looking through Paddle's own library finds the one that it is bound to.
    paddle_symbols = ctypes.CDLL(CORE_LIBRARY)
    has_openmp = all(hasattr(paddle_symbols, name) for name in _OPENMP)
    for name in _OPENMP:
        function = paddle_symbols[name] if has_openmp else ctypes.CDLL(None).abort  # never called, but must be linked
        jit.define_symbol(f"astjit_{name}", ctypes.c_void_p.from_buffer(function).value or 0)
    module = Module(f"@may_split = global i8 {has_openmp:d}")
    module.define("astjit_thread_count", _thread_count, "int64")
    module.define("astjit_parallel_for", _parallel_for, "void", "ptr", "ptr", "int64")
    module.define("stay_serial", _stay_serial, "void")
    module.define("work", _work, "void", "ptr")
    code = jit.MachineCode(module.text, target.host(), effort=0)
    for name in ("astjit_thread_count", "astjit_parallel_for"):
        jit.define_symbol(name, code.address(name))
    # Intel's run-time restarts its threads in a forked child; GNU's would wait for the parent's for ever.
    if has_openmp and not hasattr(paddle_symbols, "kmp_get_blocktime"):
        os.register_at_fork(after_in_child=ctypes.CFUNCTYPE(None)(code.address("stay_serial")))
    return code
