"""Requests to the disk cache for work whose result depends on the CPU, on LLVM and on Paddle."""

from collections.abc import Callable
from typing import Any, TypeVar

import llvmlite
import paddle

from astjit.cache.requests import Request
from astjit.targets.cpu.llvm import target

T = TypeVar("T")


def request(*data: Any) -> Request:
    return Request(target.current(), llvmlite.__version__, paddle.__version__, paddle.version.commit, *data)


def cached(make: Callable[..., T], *arguments: Any) -> T:
    """`make(*arguments)`, or what that gave in an earlier process. It must read nothing else that can change."""
    return request(make, *arguments).answer(make, *arguments)
