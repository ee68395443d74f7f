"""Memory for packed weights, which lie one after another in huge pages.

A product of a few rows reads each weight once, and in small pages it would wait for the translation of their addresses.
Most weights are smaller than a huge page, so they share regions, and each gives its own pages back when it is freed.
"""

import math
import mmap
import sys
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from astjit.targets.cpu.routines.code import round_up

_HUGE_PAGE_BYTES = 2 << 20
_REGION_BYTES = 256 << 20  # of addresses; only what is handed out takes memory
_LEAST_SHARED_BYTES = 128 << 10  # so a small model takes no huge page
_HUGE, _POPULATE = 14, 23  # Linux's MADV_HUGEPAGE and MADV_POPULATE_WRITE

# A region, and where its unused part begins. A thread takes one out to use it.
_rooms: list[tuple[mmap.mmap, int]] = []


def fresh_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An aligned array, whose pages Linux is asked for all at once: a fault for each takes longer than filling it."""
    count = math.prod(shape)
    size = round_up(max(count * np.dtype(dtype).itemsize, 1), mmap.PAGESIZE)
    region, start = _take(size) if size >= _LEAST_SHARED_BYTES else (mmap.mmap(-1, size, mmap.MAP_PRIVATE), 0)
    _advise(region, _POPULATE, start, size)
    array = np.frombuffer(region, dtype, count, start)
    weakref.finalize(array, region.madvise, mmap.MADV_DONTNEED, start, size).atexit = False
    return array.reshape(shape)


def _take(size: int) -> tuple[mmap.mmap, int]:
    """A region, and the start of so many bytes in it that have never been used."""
    try:
        region, start = _rooms.pop()
    except IndexError:
        region, start = _new_region(size)
    if start + size > len(region):
        region, start = _new_region(size)
    _rooms.append((region, start + size))
    return region, start


def _new_region(size: int) -> tuple[mmap.mmap, int]:
    region = mmap.mmap(-1, max(size, _REGION_BYTES) + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    _advise(region, _HUGE, 0, len(region))
    return region, -np.frombuffer(region, np.uint8).ctypes.data % _HUGE_PAGE_BYTES


def _advise(region: mmap.mmap, advice: int, start: int, size: int) -> None:
    if sys.platform == "linux":
        with suppress(OSError):
            region.madvise(advice, start, size)
