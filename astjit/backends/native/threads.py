"""A parallel loop for generated code, on the OpenMP threads that Paddle and its oneDNN already share.

One pool means no oversubscription and one thread count, Paddle's. After `install()` any module may declare:

    declare i64 @astjit_thread_count()
    declare void @astjit_parallel_for(ptr %task, ptr %context, i64 %count)

The loop splits `range(count)` evenly, and calls `void task(ptr context, i64 begin, i64 end)` once for each part that
is not empty. It returns when all are done. Inside a task, or without OpenMP, there is one part.
"""

import ctypes
import os
from functools import cache

from paddle.base import libpaddle

from astjit.backends.native import jit, target

_OPENMP = ("GOMP_parallel", "omp_get_max_threads", "omp_get_num_threads", "omp_get_thread_num", "omp_in_parallel")

_PARALLEL = """
declare void @astjit_GOMP_parallel(ptr, ptr, i32, i32)
declare i32 @astjit_omp_get_max_threads()
declare i32 @astjit_omp_get_num_threads()
declare i32 @astjit_omp_get_thread_num()
declare i32 @astjit_omp_in_parallel()

%Job = type { ptr, ptr, i64 }
@serial = global i32 0

define void @stay_serial() {
  store i32 1, ptr @serial
  ret void
}

define i64 @thread_count() {
  %serial = load i32, ptr @serial
  %nested = call i32 @astjit_omp_in_parallel()
  %either = or i32 %serial, %nested
  %free = icmp eq i32 %either, 0
  %most = call i32 @astjit_omp_get_max_threads()
  %narrow = select i1 %free, i32 %most, i32 1
  %count = sext i32 %narrow to i64
  ret i64 %count
}

define internal void @run_part(ptr %shared) {
  %job = load %Job, ptr %shared
  %task = extractvalue %Job %job, 0
  %context = extractvalue %Job %job, 1
  %count = extractvalue %Job %job, 2
  %thread = call i32 @astjit_omp_get_thread_num()
  %threads = call i32 @astjit_omp_get_num_threads()
  %part = sext i32 %thread to i64
  %parts = sext i32 %threads to i64
  %before = mul i64 %count, %part
  %through = add i64 %before, %count
  %begin = sdiv i64 %before, %parts
  %end = sdiv i64 %through, %parts
  %any = icmp slt i64 %begin, %end
  br i1 %any, label %run, label %done
run:
  call void %task(ptr %context, i64 %begin, i64 %end)
  br label %done
done:
  ret void
}

define void @parallel_for(ptr %task, ptr %context, i64 %count) {
  %shared = alloca %Job
  %threads = call i64 @thread_count()
  %has_threads = icmp sgt i64 %threads, 1
  %has_parts = icmp sgt i64 %count, 1
  %split = and i1 %has_threads, %has_parts
  br i1 %split, label %parallel, label %alone
parallel:
  %with_task = insertvalue %Job poison, ptr %task, 0
  %with_context = insertvalue %Job %with_task, ptr %context, 1
  %job = insertvalue %Job %with_context, i64 %count, 2
  store %Job %job, ptr %shared
  call void @astjit_GOMP_parallel(ptr @run_part, ptr %shared, i32 0, i32 0)
  ret void
alone:
  %any = icmp sgt i64 %count, 0
  br i1 %any, label %run, label %done
run:
  call void %task(ptr %context, i64 0, i64 %count)
  br label %done
done:
  ret void
}
"""

_SERIAL = """
define i64 @thread_count() {
  ret i64 1
}

define void @parallel_for(ptr %task, ptr %context, i64 %count) {
  %any = icmp sgt i64 %count, 0
  br i1 %any, label %run, label %done
run:
  call void %task(ptr %context, i64 0, i64 %count)
  br label %done
done:
  ret void
}
"""


@cache
def install() -> jit.MachineCode:
    # Several OpenMP run-times may be loaded. Looking through Paddle's own library finds the one that it is bound to.
    paddle_symbols = ctypes.CDLL(libpaddle.__file__)
    has_openmp = all(hasattr(paddle_symbols, name) for name in _OPENMP)
    if has_openmp:
        for name in _OPENMP:
            jit.define_symbol(f"astjit_{name}", ctypes.c_void_p.from_buffer(paddle_symbols[name]).value or 0)
    code = jit.MachineCode(_PARALLEL if has_openmp else _SERIAL, target.host())
    for name in ("thread_count", "parallel_for"):
        jit.define_symbol(f"astjit_{name}", code.address(name))
    # Intel's run-time restarts its threads in a forked child; GNU's would wait for the parent's for ever.
    if has_openmp and not hasattr(paddle_symbols, "kmp_get_blocktime"):
        os.register_at_fork(after_in_child=ctypes.CFUNCTYPE(None)(code.address("stay_serial")))
    return code
