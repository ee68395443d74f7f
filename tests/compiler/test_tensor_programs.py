"""Random programs on real numbers, compiled whole and compared with eager. `SEEDS=1000:3000` runs other seeds."""

import itertools
import os
from dataclasses import replace

import pytest
from agreement import load
from native_backward import counting_native_backwards
from native_graphs import CPUS, can_run
from rounding import difference, shaken
from tensor_programs import Program

import astjit
from astjit.compiler import placement
from astjit.targets import cpu as cpu_target
from astjit.targets.cpu.llvm import target

# Seeds take these in turn. Poison shows a lane that leaks, but zeros are what LLVM folds, so both are needed.
RUNNABLE = [cpu for cpu in CPUS.values() if can_run(cpu)]
SETTINGS = list(itertools.product(RUNNABLE, [False, True], [False, True], [False, True]))
SEEDS = range(*map(int, os.environ.get("SEEDS", "0:32").split(":")))


@pytest.fixture
def native_runs(monkeypatch):
    """Makes work native however small it is, and lists the native calls that have run to their end."""
    runs, load_program = [], cpu_target.load

    def compile_counted(*arguments):
        function = load_program(*arguments)

        def counted(*inputs):
            if results := function(*inputs):
                runs.append(function)
            return results

        return counted

    monkeypatch.setattr(placement, "unprofitable", lambda *_: ())
    monkeypatch.setattr(cpu_target, "load", compile_counted)
    return runs


@pytest.mark.parametrize("seed", SEEDS)
def test_a_program_gives_eagers_values_and_gradients(seed, native_runs):
    cpu, poisons, trains, sizes_vary = SETTINGS[seed % len(SETTINGS)]
    program = Program(seed, trains, sizes_vary)
    eager, compiled = load(program.source)["program"], astjit.compile(load(program.source)["program"])
    with target.targeting(replace(cpu, poisons=poisons)), counting_native_backwards() as native_backwards:
        for arrays in program.calls * 3:
            want, got = program.run(eager, arrays), program.run(compiled, arrays)
            if difference(want, got):
                noisy = shaken(program.source)
                assert not difference(want, got, [program.run(noisy, arrays) for _ in range(24)]), program.source
    assert native_runs, program.source
    assert native_backwards() or not trains, program.source
