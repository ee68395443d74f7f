"""Joining the stages of a group into one body, in which what one writes reaches the next in a register."""

from typing import NamedTuple

from astjit.targets.cpu.kernels.expansions import COMBINERS
from astjit.targets.cpu.kernels.fusion import Group
from astjit.targets.cpu.kernels.stages import INDEXED, Body, Buffer, Instruction, Stage

_CHEAP = 3  # a value of at most so many instructions is computed again in a later sweep rather than kept


class Phase(NamedTuple):
    """The instructions to run for their effect: once for the row, and then for each element of it."""

    once: tuple[int, ...]
    sweep: tuple[int, ...]


def link(group: Group, needed: set[Buffer]) -> tuple[list[Instruction], tuple[Phase, ...], list[Buffer]]:
    """The group's body, its phases, and the buffers that one sweep leaves for another. Just `needed` outlive it."""
    return _Linker(group).link(needed)


class _Result(NamedTuple):
    number: int
    phase: int  # the first in which it can be read
    is_swept: bool


class _Linker:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._body = Body()
        self._costs: list[int] = []
        self._results: dict[Buffer, _Result] = {}
        self._spilled: dict[Buffer, None] = {}
        self._effects: list[tuple[int, bool, Instruction]] = []

    def link(self, needed: set[Buffer]) -> tuple[list[Instruction], tuple[Phase, ...], list[Buffer]]:
        for stage in self._group.members:
            self._add_stage(stage)
        phases: dict[tuple[int, bool], dict[int, None]] = {}
        for phase, is_swept, effect in self._effects:
            if effect.op != "store" or effect.detail in needed or effect.detail in self._spilled:
                phases.setdefault((phase, is_swept), {})[self._body.add(effect)] = None
        count = 1 + max((phase for phase, _ in phases), default=-1)
        listed = (Phase(*(tuple(phases.get((phase, swept), ())) for swept in (False, True))) for phase in range(count))
        return self._body, tuple(listed), list(self._spilled)

    def _add_stage(self, stage: Stage) -> None:
        is_swept = any(self._group.reduced) and not self._group.members[stage]
        phase = max(
            (self._results[load.detail].phase for load in stage.loads() if load.detail in self._results), default=0
        )
        numbers: list[int] = []
        for op, dtype, args, detail, at in stage.body:
            at = at and self._group.position(stage, at)
            instruction = Instruction(op, dtype, tuple(numbers[arg] for arg in args), detail, at)
            if instruction.may_exit or op in COMBINERS or op in ("store", *INDEXED):
                self._effects.append((phase, is_swept, instruction))
            if op in COMBINERS:
                phase, is_swept = phase + 1, False
            if op == "store":
                self._results[detail] = _Result(numbers[-1], phase, is_swept)
            elif op not in INDEXED:
                numbers.append(self._add(instruction, phase, is_swept))

    def _add(self, instruction: Instruction, phase: int, is_swept: bool) -> int:
        if instruction.op == "load" and (result := self._results.get(instruction.detail)):
            if result.phase == phase or not result.is_swept or self._costs[result.number] <= _CHEAP:
                return result.number
            self._spilled[instruction.detail] = None
        number = self._body.add(instruction)
        if number == len(self._costs):
            cost = instruction.cost + sum(self._costs[arg] for arg in set(instruction.args))
            self._costs.append(min(cost, _CHEAP + 1) if is_swept else 0)
        return number
