"""The CPU that code is generated for: the host, or the host with features masked so that other paths can be tested."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from llvmlite import binding as llvm

from astjit import worker

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_CPU_INFO = Path("/proc/cpuinfo")


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: frozenset[str]
    poisons: bool = False  # for tests: idle lanes and fresh memory hold NaN, so that a use of them shows
    # The data caches. Where the system does not tell, these are small enough for any recent CPU.
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    l3_bytes: int = 8 << 20  # shared with other cores

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        if "avx512f" in self.features:
            return 64
        return 32 if "avx2" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and "avx512f" not in self.features else 32

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features or not self.is_x86

    @property
    def has_spare_adders(self) -> bool:
        """Whether it can start as many vector additions as multiply-adds beside those, as AMD's can since Zen 3."""
        return self.cpu.startswith("znver") and self.cpu not in ("znver1", "znver2") and self.has_fma

    @property
    def prefers_one_stream(self) -> bool:
        """Whether it reads memory faster as one prefetched stream than a line at a time from several, as Zen 5 does."""
        return self.cpu == "znver5" and self.vector_bytes == 64


BASELINE = Target("x86_64-unknown-linux-gnu", "x86-64", frozenset())

_overrides: list[Target] = []


@worker.once
def host() -> Target:
    features = frozenset(name for name, enabled in llvm.get_host_cpu_features().items() if enabled)
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        features |= arm_features(_CPU_INFO)
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features, False, **cache_sizes(_CACHES))


def arm_features(description: Path) -> set[str]:
    """The dot products in Linux's description of an ARM CPU, which LLVM leaves out. Apple's all have those of int8."""
    words = description.read_text().split() if description.exists() else ["asimddp"] * (sys.platform == "darwin")
    return {feature for word, feature in (("asimddp", "dotprod"), ("bf16", "bf16")) if word in words}


def cache_sizes(folder: Path) -> dict[str, int]:
    """The fields of `Target` that Linux's description of a core's caches gives."""
    sizes = {}
    for entry in folder.glob("index*"):
        with suppress(OSError, ValueError):
            level, kind, size = ((entry / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction" and level in ("1", "2", "3") and (kilobytes := int(size.removesuffix("K"))) >= 16:
                sizes[f"l{level}_bytes"] = kilobytes << 10
    return sizes


def current() -> Target:
    return _overrides[-1] if _overrides else host()


@contextmanager
def targeting(target: Target) -> Iterator[None]:
    """Generate code for another CPU meanwhile. Whatever caches code must have `current()` in its key."""
    _overrides.append(target)
    try:
        yield
    finally:
        _overrides.pop()
