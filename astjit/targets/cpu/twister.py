"""The 64-bit Mersenne twister of C++, in vectors. It works on Paddle's own engine, so the two share one stream."""

import ctypes
from collections.abc import Callable
from functools import cache

from astjit.bridge.paddle_layout import ENGINE_WORD, STATE_WORDS
from astjit.targets.cpu.llvm import jit, target
from astjit.targets.cpu.llvm.assembly import Module
from astjit.targets.cpu.llvm.registers import Register, Variable, word

# The parameters of `std::mt19937_64`. An engine is so many words, and then the position of the next to be used.
_WORDS, _MIDDLE = 312, 156
_LOW_BITS = (1 << 31) - 1
_MATRIX = 0xB5026F5AA96619E9
_TEMPERING = ("lshr", 29, 0x5555555555555555), ("shl", 17, 0x71D67FFFEDA60000), ("shl", 37, 0xFFF7EEE000000000)
_LAST_SHIFT = 43

_RENEWED_AT_ONCE, _TESTED_AT_ONCE = 4, 8  # each divides the words that it passes over


@cache
def comparing_draws(cpu: target.Target) -> Callable[[int, int, int, int], None]:
    """A function of `(generator, flags, count, least)` that draws numbers, and notes whether each is at least `least`.

    The first two are addresses. It keeps the GIL, without which `set_state` could free the engine.
    """
    module = Module()
    module.define("draw", _draw, "void", "ptr", "ptr", "int64", "int64")
    code = jit.MachineCode(module.text, cpu, effort=1)
    prototype = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_uint64)
    function = prototype(code.address("draw"))
    vars(function)["code"] = code
    return function


def _draw(code: Module, generator: Register, flags: Register, count: Register, least: Register) -> None:
    current, states = code.load(generator, "int64"), code.load(word(generator, 1), "ptr")
    engine = code.load(word(states, current * STATE_WORDS + ENGINE_WORD), "ptr")
    position, length = Variable(code.load(word(engine, _WORDS), "int64")), Variable(code.constant(0))
    for done in code.loop(0, count, length, carried=[position]):
        with code.when(position.value.compare("uge", _WORDS), position):
            _renew(code, engine)
            position.value = code.constant(0)
        length.value = code.min(count - done, _WORDS - position.value)
        whole = length.value & -_TESTED_AT_ONCE
        for start, stop, lanes in ((0, whole, _TESTED_AT_ONCE), (whole, length.value, 1)):
            for at in code.loop(start, stop, lanes):
                numbers = _tempered(code.load(word(engine, position.value + at), "int64", lanes))
                code.store(code.advance(flags, "bool", done + at), numbers.compare("uge", least))
        position.value += length.value
    code.store(word(engine, _WORDS), position.value)


def _renew(code: Module, engine: Register) -> None:
    """Replace each word by one made of itself, the next, and the one half-way round."""
    lanes = _RENEWED_AT_ONCE

    def words(at: Register | int) -> Register:
        return code.load(word(engine, at), "int64", lanes)

    def replace(at: Register | int, following: Register, opposite: Register) -> None:
        mixed = (words(at) & ~_LOW_BITS) | (following & _LOW_BITS)
        code.store(word(engine, at), opposite ^ mixed.apply("lshr", 1) ^ (-(following & 1) & _MATRIX))

    last = _WORDS - lanes
    for start, stop, distance in ((0, _MIDDLE, _MIDDLE), (_MIDDLE, last, -_MIDDLE)):
        for at in code.loop(start, stop, lanes):
            replace(at, words(at + 1), words(at + distance))
    replace(last, words(last).shuffle(range(1, lanes + 1), words(0)), words(last - _MIDDLE))


def _tempered(number: Register) -> Register:
    for direction, distance, mask in _TEMPERING:
        number ^= number.apply(direction, distance) & mask
    return number ^ number.apply("lshr", _LAST_SHIFT)
