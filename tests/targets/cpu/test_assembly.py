"""The builder's loops, conditionals and nested functions, by running what it writes."""

import ctypes

import pytest

from astjit.targets.cpu.llvm import jit
from astjit.targets.cpu.llvm.assembly import Module
from astjit.targets.cpu.llvm.registers import Variable, word


def loaded(module, write, arity):
    module.define("main", write, *["int64"] * (1 + arity))
    code = jit.MachineCode(module.text)
    return lambda *args: ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + arity))(code.address("main"))(*args)


@pytest.mark.parametrize("rotates", [False, True])
def test_a_loop_counts_as_range_does(rotates):
    def sum_of_odd(code, start, stop):
        total = Variable(code.constant(100))
        for number in code.loop(start, stop, 3, [total]):
            with code.when((number & 1) > 0, total):
                total.value += number
        return total.value

    module = Module()
    module.rotates_loops = rotates
    function = loaded(module, sum_of_odd, 2)
    for start, stop in (0, 0), (5, 2), (1, 2), (-4, 20):
        assert function(start, stop) == 100 + sum(number for number in range(start, stop, 3) if number % 2)


def test_an_inner_function_captures_just_what_it_uses():
    def outer(code, a, b):
        total, factor = Variable(code.constant(0)), b + 1
        for number in code.loop(0, a, carried=[total]):
            with code.function("inner", "int64", "ptr") as (frame,):
                code.ret(factor * number)
                captured = code.load_captured(frame)
            assert captured == [factor, number]
            frame = code.stack(16)
            for slot, register in enumerate(captured):
                code.store(word(frame, slot), register)
            total.value += code.call("int64", "inner", frame)
        return total.value

    assert loaded(Module(), outer, 2)(5, 6) == 70
