"""A parallel loop for generated code, on one pool of helper threads. After `install()` any module may declare:

    declare i64 @astjit_thread_count()
    declare void @astjit_parallel_for(ptr %task, ptr %context, i64 %count)
    declare void @astjit_count_caller(i64 %change)

The loop cuts `range(count)` into pieces, calls `void task(ptr context, i64 begin, i64 end)` once for each that is not
empty, and returns when all are done. Each thread starts on an even share of the pieces, so that from one loop to the
next it finds its data in its own cache. Then it takes what its neighbours have left, because cores seldom run equally
fast. A helper that has not come by then is not waited for, so a busy machine costs only its help.

The pool serves one loop at a time; any other, also one inside a task, is one piece. Callers that run without the GIL
count themselves in and out, and each of them takes the place of a helper. So they do not oversubscribe the cores.
"""

import ctypes
import os
from collections.abc import Callable

from astjit import cores, worker
from astjit.bridge.paddle_internals import thread_count
from astjit.targets.cpu.llvm import jit, target
from astjit.targets.cpu.llvm.assembly import Module
from astjit.targets.cpu.llvm.registers import Index, Register, Variable, is_null, word

# The pool is a table of rows, which lie in cache lines of their own: two for itself, and a *seat* for each thread.
_ROW_WORDS = 16
_POOL_WORDS = (2 + cores.MOST) * _ROW_WORDS
_IS_TAKEN, _CALLERS, _HELPERS = range(3)
_TASK, _CONTEXT, _COUNT, _SHARES = range(_ROW_WORDS, _ROW_WORDS + 4)

# The words of a seat. The first seat is the caller's. A helper sleeps by waiting for its bell, a lock that is held.
_STATE, _PIECES_TAKEN, _BELL = range(3)
_IDLE, _INVITED, _WORKING, _ASLEEP = range(4)

_PIECES = 8  # in a share
_NEIGHBOURS = 3  # whose shares a helper looks into
_SPINS = 1 << 8  # after so many looks, which take some microseconds, a waiting thread lets another have its core
_PATIENCE = 1 << 8  # so many times, and then a helper sleeps: long enough to bridge the Python between native calls
_FOR_EVER = 1 << 62


def _pool(code: Module, number: Index) -> Register:
    return word(code.constant("@pool", "ptr"), number)


def _seat(code: Module, thread: Index, number: int) -> Register:
    return _pool(code, (thread + 2) * _ROW_WORDS + number)


def _peek(address: Register) -> Register:
    return address.code.emit("int64", 1, f"load atomic i64, {address} acquire, align 8")


def _update(operation: str, address: Register, operand: Index) -> Register:
    """Change a word atomically, and give what it was."""
    code = address.code
    return code.emit("int64", 1, f"atomicrmw {operation} {address}, {code.constant(operand)} acq_rel")


def _turns(address: Register, old: int, new: int) -> Register:
    """Replace a word atomically if it is `old`, and tell whether it was."""
    code, pair = address.code, address.code.new_name("%pair")
    code.write(f"{pair} = cmpxchg {address}, i64 {old}, i64 {new} acq_rel acquire")
    return code.emit("bool", 1, f"extractvalue {{i64, i1}} {pair}, 1")


def _await_change(code: Module, address: Register, value: Register, patience: Register) -> None:
    for _ in code.loop(0, patience):
        for _ in code.loop(0, _SPINS):
            with code.when(_peek(address).compare("ne", value)):
                code.ret()
            if target.host().is_x86:
                code.call("void", "llvm.x86.sse2.pause")
        code.call("int32", "sched_yield")


def _work(code: Module, own: Register, visits: Register) -> None:
    """Take the pieces that are left in one's own share and in the next ones, so many shares in all."""
    task, context = (code.load(_pool(code, number), "ptr") for number in (_TASK, _CONTEXT))
    count, shares = (code.load(_pool(code, number), "int64") for number in (_COUNT, _SHARES))
    each = code.min((count + shares - 1) // shares, _PIECES)
    for visited in code.loop(own, own + code.min(shares, visits)):
        share = visited.apply("urem", shares)
        counter = _seat(code, share, _PIECES_TAKEN)
        for _ in code.loop(0, each):
            with code.when(_peek(counter) < each):
                taken = _update("add", counter, 1)
                begin, end = (count * (share * each + taken + side) // (shares * each) for side in (0, 1))
                with code.when((taken < each) & (begin < end)):
                    code.call("void", task, context, begin, end)


def _help(code: Module, own: Register) -> None:
    """A helper's life."""
    state = _seat(code, own, _STATE)
    for _ in code.loop(0, _FOR_EVER):
        code.call("void", "await_change", state, _IDLE, _PATIENCE)
        with code.when(_turns(state, _IDLE, _ASLEEP)):
            _take(code.load(_seat(code, own, _BELL), "ptr"))
        with code.when(_turns(state, _INVITED, _WORKING)):
            code.call("void", "work", own, 1 + _NEIGHBOURS)
            _update("xchg", state, _IDLE)


def _take(lock: Register) -> None:
    lock.code.call("int32", "PyThread_acquire_lock", lock, lock.code.constant(1, "int32"))


def _hire(code: Module, shares: Register) -> None:
    """Start the helpers that are missing. The seat of one that the system refuses stays empty."""
    helpers = _pool(code, _HELPERS)
    for own in code.loop(code.load(helpers, "int64") + 1, shares):
        code.store(helpers, own)
        code.store(_seat(code, own, _BELL), bell := code.call("ptr", "PyThread_allocate_lock"))
        with code.when(~is_null(bell)):
            _take(bell)
            code.call("int32", "pthread_create", code.stack(8), code.null, code.constant("@help", "ptr"), own)


def _thread_count(code: Module) -> Index:
    with code.when(_peek(_pool(code, _IS_TAKEN)) > 0):
        code.ret(1)
    count = Variable(_peek(code.load(code.constant("@chosen", "ptr"), "ptr")))
    if thread_count:
        with code.when(count.value < 1, count):
            count.value = code.call("int32", "astjit_paddles_thread_count").convert("sext", "int64")
    other_callers = code.max(_peek(_pool(code, _CALLERS)) - 1, 0)
    return code.max(code.min(count.value, cores.MOST) - other_callers, 1)


def _count_caller(code: Module, change: Register) -> None:
    _update("add", _pool(code, _CALLERS), change)


def _parallel_for(code: Module, task: Register, context: Register, count: Register) -> None:
    shares = code.min(code.call("int64", "astjit_thread_count"), count)
    with code.when(shares > 1), code.when(_turns(_pool(code, _IS_TAKEN), 0, 1)):
        _hire(code, shares)
        for number, content in {_TASK: task, _CONTEXT: context, _COUNT: count, _SHARES: shares}.items():
            code.store(_pool(code, number), content)
        for thread in code.loop(0, shares):
            code.store(_seat(code, thread, _PIECES_TAKEN), 0)
        for helper in code.loop(1, shares):
            with code.when(_update("xchg", _seat(code, helper, _STATE), _INVITED).compare("eq", _ASLEEP)):
                code.call("void", "PyThread_release_lock", code.load(_seat(code, helper, _BELL), "ptr"))
        code.call("void", "work", 0, shares)
        for helper in code.loop(1, shares):
            with code.when(~_turns(state := _seat(code, helper, _STATE), _INVITED, _IDLE)):
                code.call("void", "await_change", state, _WORKING, _FOR_EVER)
        _update("xchg", _pool(code, _IS_TAKEN), 0)
        code.ret()
    with code.when(count > 0):
        code.call("void", task, context, 0, count)


_PUBLIC: dict[str, tuple[Callable[..., Index | None], str, tuple[str, ...]]] = {
    "astjit_thread_count": (_thread_count, "int64", ()),
    "astjit_count_caller": (_count_caller, "void", ("int64",)),
    "astjit_parallel_for": (_parallel_for, "void", ("ptr", "ptr", "int64")),
}


@worker.once
def install() -> jit.MachineCode:
    """Compile the pool, and let later modules call it. Its threads start with the first loop that has work for them."""
    if thread_count:
        jit.define_symbol("astjit_paddles_thread_count", ctypes.c_void_p.from_buffer(thread_count).value or 0)
    module = Module(f"@pool = global [{_POOL_WORDS} x i64] zeroinitializer, align 128", "@chosen = global ptr null")
    module.define("await_change", _await_change, "void", "ptr", "int64", "int64")
    module.define("work", _work, "void", "int64", "int64")
    module.define("help", _help, "void", "int64")
    for name, (write, result, parameters) in _PUBLIC.items():
        module.define(name, write, result, *parameters)
    code = jit.MachineCode(module.text, target.host(), effort=0)
    ctypes.c_void_p.from_address(code.address("chosen")).value = ctypes.addressof(cores.chosen)
    for name in _PUBLIC:
        jit.define_symbol(name, code.address(name))
    pool = code.address("pool")
    os.register_at_fork(after_in_child=lambda: ctypes.memset(pool, 0, 8 * _POOL_WORDS))  # a child has no other thread
    return code
