"""CPUs with other dot products than the host's, whose instructions are spelt out as their manuals define them."""

from contextlib import contextmanager
from unittest import mock

from native_graphs import AARCH64, AVX2, AVX512
from routine_runner import Narrow, Wide

from astjit.targets.cpu.llvm import target
from astjit.targets.cpu.routines import packing
from astjit.targets.cpu.routines.code import Code
from astjit.targets.cpu.routines.products.narrow import formats
from astjit.targets.cpu.routines.products.narrow.tiles import recast


class Medium(target.Target):
    """AVX2's shapes of tile in the host's instructions."""

    vector_bytes = 32
    vector_registers = 16


def _model(name, base, *features):
    return target.Target(base.triple, name, base.features | set(features))


# Each has its instruction for int8, and for bfloat16.
CPUS = {
    "zen4": (_model("znver4", AVX512, "avx512vnni", "avx512bf16"), "vpdpbusd", "vdpbf16ps"),
    "sapphire": (_model("sapphirerapids", AVX512, "avx512vnni", "avxvnni", "avx512bf16"), "vpdpbusd", "vdpbf16ps"),
    "skylake": (_model("skylake-avx512", AVX512), "vpmaddubsw", "vfmadd"),
    "alderlake": (_model("alderlake", AVX2, "avxvnni"), "{vex}\tvpdpbusd", "vfmadd"),
    "haswell": (_model("haswell", AVX2), "vpmaddubsw", "vfmadd"),
    "core2": (_model("core2", target.BASELINE, "ssse3"), "pmaddubsw", "mulps"),
    "graviton3": (_model("neoverse-v1", AARCH64, "dotprod", "bf16"), "sdot", "bfdot"),
}


def _terms(vector, dtype, count, extension):
    """The first, second and further elements of each lane, as vectors of int32."""
    elements = recast(vector, dtype)
    return [elements.shuffle(range(first, elements.lanes, count)).convert(extension, "int32") for first in range(count)]


def _dot(x, y, dtype, count, extension="sext"):
    return sum(a * b for a, b in zip(_terms(x, dtype, count, extension), _terms(y, dtype, count, "sext")))


def _saturated_pairs(x, y):
    return _dot(x, y, "int8", 2, "zext").intrinsic("smin", 32767).intrinsic("smax", -32768).convert("trunc", "int16")


def _flushed(x):
    return (abs(x) < 2.0**-126).select(x * 0.0, x)


def _bfloat16_pairs(sums, x, y):
    """As on x86: the upper pair first, with subnormal numbers as zeros. Arm's last bit may differ."""
    for pair in zip(*(reversed(_terms(vector, "int16", 2, "zext")) for vector in (x, y))):
        a, b = (_flushed(term.apply("shl", 16).reinterpret()) for term in pair)
        sums = _flushed(a.intrinsic("fmuladd", b, _flushed(sums)))
    return sums


_MEANINGS = {
    "vpdpbusd": lambda sums, x, y: sums + _dot(x, y, "int8", 4, "zext"),
    "sdot": lambda sums, x, y: sums + _dot(x, y, "int8", 4),
    "pmadd.ub.sw": _saturated_pairs,
    "pmaddubs.w": _saturated_pairs,
    "pmadd.wd": lambda x, y: _dot(x, y, "int16", 2),
    "pmaddw.d": lambda x, y: _dot(x, y, "int16", 2),
    "dpbf16ps": _bfloat16_pairs,
    "bfdot": _bfloat16_pairs,
}
_call = Code.call


def _emulating_call(code, dtype, function, *operands, **options):
    meaning = isinstance(function, str) and next((_MEANINGS[name] for name in _MEANINGS if name in function), None)
    return meaning(*operands) if meaning else _call(code, dtype, function, *operands, **options)


@contextmanager
def emulating(name):
    """Compute as one of the `CPUS` does, or as the host."""
    if name == "host":
        yield
        return
    cpu, host = CPUS[name][0], target.host()
    shaped = {16: Narrow, 32: Medium, 64: Wide}[cpu.vector_bytes](host.triple, host.cpu, host.features, poisons=True)
    format_for = mock.patch.object(packing, "format_for", lambda _, kind: formats.format_for(cpu, kind))
    with target.targeting(shaped), format_for, mock.patch.object(Code, "call", _emulating_call):
        yield
