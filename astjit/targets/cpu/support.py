"""The run-time functions that every entry function calls: all that touches Python objects, the GIL or the heap.

They share a *run*, a few words on the entry function's stack. A run takes an arena from a pool and puts it back when
it ends, so no two threads ever have the same one, and neither has a signal handler that calls compiled code.

A large arena stays in the pool only while large requests keep coming, which is measured in runs and not by the clock.
"""

import ctypes
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from astjit import watch, worker
from astjit.bridge import paddle_tensors
from astjit.targets import steps
from astjit.targets.cpu import growth
from astjit.targets.cpu.kernels.kernel import LARGE_WORK
from astjit.targets.cpu.llvm import jit, target, threads
from astjit.targets.cpu.llvm.assembly import Module
from astjit.targets.cpu.llvm.objects import item as item_of
from astjit.targets.cpu.llvm.registers import Index, Register, Variable, is_null, required, word

# The words of a run. The thread's state is saved there while the GIL is released.
_THREAD_STATE, _ARENA, _IS_INTERRUPTED, WORK_DONE = range(4)
RUN_WORDS = 4

# An arena is these words, and then an address and a capacity for each slot.
_NEXT_IN_POOL, _SLOT_COUNT, _TOTAL_BYTES, _LARGEST_BYTES, _IS_NEEDED, _SLOTS = range(6)

_LARGE_ARENA_BYTES = 32 << 20
_MOST_KEPT_BYTES = 1 << 30
_PATIENCE = 128  # runs; a power of two
LEAST_MAPPED_BYTES = 32 << 20  # from this size on, glibc gives every block fresh pages
_SAMPLES = 8
WORK_BETWEEN_POLLS = 1 << 28  # some milliseconds

# How a word relates to a Python object.
KINDS = {"unused": 0, "tensor": 1, "written": 2, "int64": 3, "float64": 4, "bool": 5, "object": 6}

_OBJECTS = {
    "none": None,
    "true": True,
    "zero": 0,
    "exception": Exception,
    "shape": "shape",
    "data_ptr": paddle.Tensor.data_ptr,
    "is_contiguous": paddle.Tensor.is_contiguous,
    "clone": paddle.Tensor.clone,  # `contiguous` works in place, and would part the caller's view from its base
    "empty": paddle_tensors.empty,  # DLPack would be faster, but Paddle deadlocks freeing a tensor imported twice over
    "copy_to": paddle_tensors.copy_to,
    "lengthened": growth.lengthened,
    "place": paddle.CPUPlace(),
    "is_outdated": watch.is_outdated,
    "observers": steps.observers,
    "report": steps.report,
}

_FUNCTIONS: dict[str, tuple[Any, ...]] = {}  # the arguments of `Module.define` for each name


def _function(*dtypes: str) -> Callable[[Callable[..., Index | None]], None]:
    """Register the writer of `astjit_<name>`, with the dtypes of its result and parameters. It fails with 0 or null."""
    return lambda write: _FUNCTIONS.update({f"astjit{write.__name__}": (write, *dtypes)})


def call(code: Module, name: str, *operands: Index) -> Register:
    """Write a call of the function that `_<name>` below writes."""
    return code.call(_FUNCTIONS[f"astjit_{name}"][1], f"astjit_{name}", *operands)


def _object(code: Module, name: str) -> Register:
    return code.load(word(code.constant("@objects", "ptr"), list(_OBJECTS).index(name)), "ptr")


def _call_python(code: Module, name: str, *arguments: Register) -> Register:
    vector = code.stack(8 * len(arguments))
    for number, argument in enumerate(arguments):
        code.store(word(vector, number), argument)
    return code.call("ptr", "PyObject_VectorcallDict", _object(code, name), vector, len(arguments), code.null)


def _release(reference: Register) -> None:
    reference.code.call("void", "Py_DecRef", reference)


def _add_to(address: Register, amount: Register) -> None:
    address.code.store(address, address.code.load(address, "int64") + amount)


@_function("void", "ptr")
def _hold_gil(code: Module, run: Register) -> None:
    state = code.load(word(run, _THREAD_STATE), "ptr")
    with code.when(~is_null(state)):
        code.call("void", "astjit_count_caller", -1)
        code.call("void", "PyEval_RestoreThread", state)
        code.store(word(run, _THREAD_STATE), 0)


@_function("void", "ptr", "int64")
def _spend(code: Module, run: Register, work: Register) -> None:
    """Announces work. If there is much, other threads run from now until Python is needed again."""
    _add_to(word(run, WORK_DONE), work)
    with code.when((work > LARGE_WORK - 1) & is_null(code.load(word(run, _THREAD_STATE), "ptr"))):
        code.store(word(run, _THREAD_STATE), code.call("ptr", "PyEval_SaveThread"))
        code.call("void", "astjit_count_caller", 1)


@_function("void", "ptr", "ptr", "ptr", "int64", "int64")
def _launch(code: Module, run: Register, kernel: Register, frame: Register, count: Register, work: Register) -> None:
    call(code, "spend", run, work)
    with code.when(work < LARGE_WORK):
        code.call("void", kernel, frame, 0, count)
    with code.when(work > LARGE_WORK - 1):
        code.call("void", "astjit_parallel_for", kernel, frame, count)


@_function("bool", "ptr")
def _poll(code: Module, run: Register) -> Index:
    """Lets a long loop be interrupted, and other threads run beside it and change what it was started for."""
    call(code, "hold_gil", run)
    code.store(word(run, _IS_INTERRUPTED), 1)
    code.exit_if(code.call("int32", "PyErr_CheckSignals") < 0)
    _release(is_outdated := required(code.call("ptr", "PyObject_CallNoArgs", _object(code, "is_outdated"))))
    code.store(word(run, _IS_INTERRUPTED), 0)
    code.exit_if(is_outdated.compare("eq", _object(code, "true")))
    code.store(word(run, WORK_DONE), 0)
    call(code, "spend", run, LARGE_WORK)
    return True


@_function("bool")
def _is_observed(code: Module) -> Index:
    return code.call("int64", "PyList_Size", _object(code, "observers")) > 0


@_function("bool", "ptr", "ptr")
def _report(code: Module, run: Register, step: Register) -> Index:
    """Tells the observers that a step begins, or with null that the run ends. A signal's handler may raise there."""
    call(code, "hold_gil", run)
    code.exit_if(~is_null(code.call("ptr", "PyErr_Occurred")))
    code.store(word(run, _IS_INTERRUPTED), 1)
    _release(required(_call_python(code, "report", is_null(step).select(_object(code, "none"), step))))
    code.store(word(run, _IS_INTERRUPTED), 0)
    return True


@_function("ptr", "ptr")
def _data(code: Module, tensor: Register) -> Register:
    """The address of a tensor's elements. An empty one may have no memory, and then any address will do."""
    boxed = required(_call_python(code, "data_ptr", tensor))
    data = Variable(code.null)
    with code.when(boxed.compare("ne", _object(code, "none")), data):
        data.value = code.call("ptr", "PyLong_AsVoidPtr", boxed)
    _release(boxed)
    with code.when(is_null(data.value), data):
        shape = required(code.call("ptr", "PyObject_GetAttr", tensor, _object(code, "shape")))
        is_empty = code.call("int32", "PySequence_Contains", shape, _object(code, "zero"))
        _release(shape)
        code.exit_if(is_empty < 1)
        data.value = tensor
    return data.value


@_function("bool", "ptr")
def _is_dense(code: Module, tensor: Register) -> Register:
    answer = required(_call_python(code, "is_contiguous", tensor))
    _release(answer)
    return answer.compare("eq", _object(code, "true"))


@_function("bool", "ptr", "ptr", "int64", "ptr", "ptr")
def _unbox(code: Module, args: Register, kinds: Register, count: Register, words: Register, owned: Register) -> Index:
    """Put each argument's number or address in `words`. A strided tensor is copied into `owned`, if only read."""
    for number in code.loop(0, count):
        argument, kind = code.load(word(args, number), "ptr"), code.load(code.advance(kinds, "int8", number), "int8")
        with code.when((kind > KINDS["unused"]) & (kind <= KINDS["written"])):
            dense = Variable(argument)
            with code.when(~call(code, "is_dense", argument), dense):
                code.exit_if(~is_null(code.call("ptr", "PyErr_Occurred")) | kind.compare("eq", KINDS["written"]))
                dense.value = required(_call_python(code, "clone", argument))
                code.store(word(owned, number), dense.value)
                code.exit_if(~call(code, "is_dense", dense.value))
            code.store(word(words, number), required(call(code, "data", dense.value)))
        with code.when(kind > KINDS["written"]):
            for dtype, function in (("int64", "PyLong_AsLongLong"), ("float64", "PyFloat_AsDouble")):
                with code.when(kind.compare("eq", KINDS[dtype])):
                    code.store(word(words, number), code.call(dtype, function, argument))
            with code.when(kind.compare("eq", KINDS["bool"])):
                code.store(word(words, number), code.call("int32", "PyObject_IsTrue", argument) > 0)
            code.exit_if(~is_null(code.call("ptr", "PyErr_Occurred")))
    return True


@_function("ptr", "ptr", "ptr", "int64")
def _member(code: Module, run: Register, items: Register, index: Register) -> Register:
    """An item of a tuple, which keeps it alive."""
    call(code, "hold_gil", run)
    place = (index < 0).select(index + code.call("int64", "PyTuple_Size", items), index)
    return code.call("ptr", "PyTuple_GetItem", items, place)


@_function("bool", "ptr", "int64", "ptr")
def _measure(code: Module, tensor: Register, axis: Register, size: Register) -> Register:
    shape = required(code.call("ptr", "PyObject_GetAttr", tensor, _object(code, "shape")))
    boxed = code.call("ptr", "PyList_GetItem", shape, axis)
    with code.when(~is_null(boxed)):
        code.store(size, code.call("int64", "PyLong_AsLongLong", boxed))
    _release(shape)
    return ~is_null(boxed)


@_function("ptr", "ptr", "ptr", "int64", "ptr", "ptr")
def _allocate(code: Module, run: Register, sizes: Register, rank: Register, dtype: Register, owner: Register) -> Index:
    """Leaves a new tensor in `owner`, and gives its memory."""
    shape = _new_shape(code, run, sizes, rank, owner)
    tensor = _call_python(code, "empty", shape, dtype, _object(code, "place"))
    code.store(owner, tensor)
    _release(shape)
    return call(code, "data", required(tensor))


def _new_shape(code: Module, run: Register, sizes: Register, rank: Register, owner: Register) -> Register:
    """A list of the sizes, which is left in `owner` in case of an exit."""
    call(code, "hold_gil", run)
    shape = required(code.call("ptr", "PyList_New", rank))
    code.store(owner, shape)
    for axis in code.loop(0, rank):
        size = required(code.call("ptr", "PyLong_FromLongLong", code.load(word(sizes, axis), "int64")))
        code.call("int32", "PyList_SetItem", shape, axis, size)
    return shape


@_function("ptr", "ptr", "ptr", "int64", "ptr", "ptr")
def _allocate_longer(
    code: Module, run: Register, words: Register, rank: Register, dtype: Register, owner: Register
) -> Index:
    """As `allocate`, for `words` of an input, its bytes and the sizes. The first becomes the bytes that are kept."""
    old, sizes = code.load(words, "ptr"), word(words, 2)
    code.store(words, 0)
    with code.when(code.load(word(words, 1), "int64") < growth.LEAST_BYTES):
        code.ret(call(code, "allocate", run, sizes, rank, dtype, owner))
    shape = _new_shape(code, run, sizes, rank, owner)
    code.store(word(run, _IS_INTERRUPTED), 1)  # a signal's handler may raise there
    pair = required(_call_python(code, "lengthened", old, shape, dtype))
    code.store(word(run, _IS_INTERRUPTED), 0)
    code.call("void", "Py_IncRef", tensor := item_of(pair, 0))
    code.store(owner, tensor)
    code.store(words, code.call("int64", "PyLong_AsLongLong", item_of(pair, 1)))
    _release(pair)
    _release(shape)
    return call(code, "data", tensor)


@_function("void", "ptr", "ptr", "int64", "int64")
def _complete(code: Module, new: Register, old: Register, kept: Register, size: Register) -> None:
    """Copy so many bytes, but for those `kept`. Samples show if all were written through a raw pointer."""
    start = Variable(code.min(kept, size))
    for at in code.loop(0, start.value - 7, (start.value // _SAMPLES) | 8, carried=[start]):
        ours, theirs = (code.load(code.advance(memory, "int8", at), "int64") for memory in (new, old))
        start.value = ours.compare("eq", theirs).select(start.value, 0)
    code.copy(code.advance(new, "int8", start.value), code.advance(old, "int8", start.value), size - start.value)


@_function("void", "ptr", "int64")
def _prefer_huge_pages(code: Module, memory: Register, size: Register) -> None:
    """Ask for huge pages for a large block: small ones take ten times as long to fault in as to fill."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with code.when(size >= LEAST_MAPPED_BYTES):
            skipped = -memory.convert("ptrtoint", "int64") & (mmap.PAGESIZE - 1)
            start, advice = code.advance(memory, "int8", skipped), code.constant(mmap.MADV_HUGEPAGE, "int32")
            code.call("int32", "madvise", start, (size - skipped) & -mmap.PAGESIZE, advice)


@_function("ptr", "ptr", "ptr", "ptr")
def _allocate_like(code: Module, run: Register, model: Register, owner: Register) -> Index:
    call(code, "hold_gil", run)
    tensor = _call_python(code, "copy_to", model, _object(code, "place"), _object(code, "true"))
    code.store(owner, tensor)
    return call(code, "data", required(tensor))


@_function("ptr", "ptr", "ptr", "ptr", "int64")
def _pack(code: Module, run: Register, words: Register, kinds: Register, count: Register) -> Register:
    """Box the words of a result as a tuple."""
    call(code, "hold_gil", run)
    result = required(code.call("ptr", "PyTuple_New", count))
    for number in code.loop(0, count):
        kind, source = code.load(code.advance(kinds, "int8", number), "int8"), word(words, number)
        item = Variable(_object(code, "none"))
        with code.when(kind.compare("eq", KINDS["object"]), item):
            item.value = code.load(source, "ptr")
        with code.when(kind.compare("eq", KINDS["object"]) | kind.compare("eq", KINDS["unused"])):
            code.call("void", "Py_IncRef", item.value)
        for dtype, function in (("int64", "PyLong_FromLongLong"), ("float64", "PyFloat_FromDouble")):
            with code.when(kind.compare("eq", KINDS[dtype]), item):
                item.value = code.call("ptr", function, code.load(source, dtype))
        with code.when(kind.compare("eq", KINDS["bool"]), item):
            item.value = code.call("ptr", "PyBool_FromLong", code.load(source, "bool").convert("zext", "int64"))
        with code.when(is_null(item.value)):
            _release(result)
        code.call("int32", "PyTuple_SetItem", result, number, required(item.value))
    return result


@_function("bool", "ptr", "ptr", "ptr", "ptr")
def _log(code: Module, run: Register, log: Register, tensor: Register, parts: Register) -> Index:
    """Append three runs of memory and a tensor to a list. Each part is an address and a size."""
    call(code, "hold_gil", run)
    for part in code.loop(0, 6, 2):
        start, size = code.load(word(parts, part), "ptr"), code.load(word(parts, part + 1), "int64")
        contents = required(code.call("ptr", "PyBytes_FromStringAndSize", start, size))
        status = code.call("int32", "PyList_Append", log, contents)
        _release(contents)
        code.exit_if(status < 0)
    return code.call("int32", "PyList_Append", log, tensor) >= 0


@_function("void", "ptr")
def _free_arena(code: Module, arena: Register) -> None:
    for slot in code.loop(0, code.load(word(arena, _SLOT_COUNT), "int64")):
        code.call("void", "free", code.load(word(arena, slot * 2 + _SLOTS), "ptr"))
    code.call("void", "free", arena)


@_function("bool", "ptr", "int64")
def _take_arena(code: Module, run: Register, slots: Register) -> Index:
    pool = code.constant("@pool", "ptr")
    arena = Variable(code.load(pool, "ptr"))
    with code.when(~is_null(arena.value), arena):
        code.store(pool, code.load(word(arena.value, _NEXT_IN_POOL), "ptr"))
        with code.when(code.load(word(arena.value, _SLOT_COUNT), "int64") < slots, arena):
            call(code, "free_arena", arena.value)
            arena.value = code.null
    with code.when(is_null(arena.value), arena):
        arena.value = required(code.call("ptr", "calloc", slots * 2 + _SLOTS, 8))
        code.store(word(arena.value, _SLOT_COUNT), slots)
    code.store(word(run, _ARENA), arena.value)
    return True


@_function("ptr", "ptr", "int64", "int64")
def _reserve(code: Module, run: Register, slot: Register, size: Register) -> Register:
    """The memory of a slot of the run's arena, grown to this size."""
    arena = code.load(word(run, _ARENA), "ptr")
    address, capacity = word(arena, slot * 2 + _SLOTS), word(arena, slot * 2 + (_SLOTS + 1))
    code.exit_if(size.compare("ugt", 1 << 56))
    old, largest = code.load(capacity, "int64"), word(arena, _LARGEST_BYTES)
    with code.when(size.compare("ge", old)):
        code.call("void", "free", code.load(address, "ptr"))
        wanted = (size | 63) + 1
        memory = code.call("ptr", "aligned_alloc", 64, wanted)
        new = is_null(memory).select(0, wanted)
        code.store(address, memory)
        code.store(capacity, new)
        _add_to(word(arena, _TOTAL_BYTES), new - old)
        code.store(largest, code.max(code.load(largest, "int64"), new))
        call(code, "prefer_huge_pages", memory, new)
    with code.when(size * 4 >= code.load(largest, "int64")):
        code.store(word(arena, _IS_NEEDED), 1)
    return code.load(address, "ptr")


@_function("ptr", "ptr", "int64", "int64", "int64")
def _extend(code: Module, run: Register, slot: Register, used: Register, more: Register) -> Register:
    """The memory of a slot, with what is `used` of it kept, and room for `more`."""
    address = word(code.load(word(run, _ARENA), "ptr"), slot * 2 + _SLOTS)
    code.exit_if((used | more).compare("ugt", 1 << 54))
    with code.when((used + more).compare("ge", code.load(word(address, 1), "int64"))):
        old = code.load(address, "ptr")
        code.store(address, 0)
        new = call(code, "reserve", run, slot, (used + more) * 2)
        with code.when(~is_null(new) & (used > 0)):
            code.copy(new, old, used)
        code.call("void", "free", old)
        code.exit_if(is_null(new))
    return call(code, "reserve", run, slot, used + more)


@_function("void", "ptr", "int64")
def _return_arena(code: Module, arena: Register, now: Register) -> None:
    """Puts an arena back in the pool, or frees it if it is large and no recent run had a large one."""
    pool, last_large = code.constant("@pool", "ptr"), code.constant("@last_large", "ptr")
    size = code.load(word(arena, _TOTAL_BYTES), "int64")
    is_steady = (now - code.load(last_large, "int64") <= _PATIENCE) & (size < _MOST_KEPT_BYTES)
    is_kept = is_steady | (size < _LARGE_ARENA_BYTES)
    with code.when(size >= _LARGE_ARENA_BYTES):
        code.store(last_large, now)
    with code.when(is_kept):
        code.store(word(arena, _NEXT_IN_POOL), code.load(pool, "ptr"))
        code.store(pool, arena)
    with code.when(~is_kept):
        call(code, "free_arena", arena)


@_function("void", "ptr")
def _sweep_pool(code: Module, link: Register) -> None:
    """From `link` on, frees each large arena that has served only far smaller requests since the last sweep."""
    arena = required(code.load(link, "ptr"))
    call(code, "sweep_pool", word(arena, _NEXT_IN_POOL))
    was_needed = code.load(word(arena, _IS_NEEDED), "int64") > 0
    code.store(word(arena, _IS_NEEDED), 0)
    with code.when(~was_needed & (code.load(word(arena, _TOTAL_BYTES), "int64") >= _LARGE_ARENA_BYTES)):
        code.store(link, code.load(word(arena, _NEXT_IN_POOL), "ptr"))
        call(code, "free_arena", arena)


@_function("ptr", "ptr", "ptr", "int64", "ptr")
def _finish(code: Module, run: Register, owned: Register, count: Register, result: Register) -> Register:
    """Ends a run. Without a `result` it is an exit, unless a signal handler raised or Python is being stopped."""
    call(code, "hold_gil", run)
    arena, runs = code.load(word(run, _ARENA), "ptr"), code.constant("@runs", "ptr")
    code.store(runs, now := code.load(runs, "int64") + 1)
    with code.when(~is_null(arena)):
        call(code, "return_arena", arena, now)
    with code.when((now & _PATIENCE - 1).compare("eq", 0)):
        call(code, "sweep_pool", code.constant("@pool", "ptr"))
    for number in code.loop(0, count):
        reference = code.load(word(owned, number), "ptr")
        with code.when(~is_null(reference)):
            _release(reference)
    with code.when(~is_null(code.call("ptr", "PyErr_Occurred"))):
        code.exit_if(code.load(word(run, _IS_INTERRUPTED), "int64").compare("ne", 0))
        code.exit_if(code.call("int32", "PyErr_ExceptionMatches", _object(code, "exception")) < 1)
        code.call("void", "PyErr_Clear")
    with code.when(is_null(result)):
        code.call("void", "Py_IncRef", _object(code, "none"))
    return is_null(result).select(_object(code, "none"), result)


def _keep_freed_pages() -> None:
    """Make glibc reuse the pages of large results, by freeing one untouched block of nearly the most that it adapts to.

    It maps afresh any block larger than the largest it has freed, which each aligned result of one size is. Faulting
    those pages in takes several times as long as a kernel takes to fill them.
    """
    np.empty(31 << 20, "uint8")


@worker.once
def install() -> jit.MachineCode:
    """Compile the functions above, and let later modules call them."""
    threads.install()
    _keep_freed_pages()
    pool = "@pool = global ptr null", "@runs = global i64 0", f"@last_large = global i64 {-_PATIENCE}"
    code = Module(f"@objects = global [{len(_OBJECTS)} x ptr] zeroinitializer", *pool)
    for name, definition in _FUNCTIONS.items():
        code.define(name, *definition)
    loaded = jit.MachineCode(code.text, target.host(), effort=0)  # their time goes into what they call
    (ctypes.c_void_p * len(_OBJECTS)).from_address(loaded.address("objects"))[:] = list(map(id, _OBJECTS.values()))
    for name in _FUNCTIONS:
        jit.define_symbol(name, loaded.address(name))
    return loaded
