"""Merging stages into groups, each of which becomes one kernel.

A group has one loop nest. Its loops that are not reduced pick a *row*; a member either sweeps the row or computes one
value for it. A member may read what another wrote only at the very position just written, so that the value can be
handed over without leaving the row.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from astjit.ir.graph import Node
from astjit.ir.sizes import Shape, estimate, product, refine
from astjit.targets.cpu.kernels.stages import Affine, Buffer, Stage

_MOST_INSTRUCTIONS = 400  # LLVM's time grows faster than a kernel's length
_MOST_STAGES = 48
_WIDEST_STRIP = 32
_MOST_STREAMS = 32

_Item = Stage | Node | Buffer


@dataclass(eq=False)
class Group:
    """Stages that share one loop nest."""

    loops: Shape
    reduced: tuple[bool, ...]
    members: dict[Stage, bool]  # in order; True for those that compute one value for each row

    def position(self, stage: Stage, at: Affine) -> Affine:
        """A position of a member, in terms of the group's loops."""
        if not self.members[stage]:
            return at.spread(stage.loops, self.loops)
        rows = tuple(extent for extent, reduced in zip(self.loops, self.reduced) if not reduced)
        strides = iter(at.spread(stage.loops, rows).strides)
        return Affine(at.offset, tuple(0 if reduced else next(strides) for reduced in self.reduced))

    def joined(self, later: "Group") -> "Group | None":
        """This group and a later one as one, if they can share a nest."""
        stages = [*self.members, *later.members]
        if len(stages) > _MOST_STAGES or sum(len(stage.body) for stage in stages) > _MOST_INSTRUCTIONS:
            return None
        if any(stage.is_ordered for stage in stages):
            return None
        group = self._common_nest(later)
        fits = group and all(group._may_overwrite(stage) for stage in stages if stage.overwrites)
        return group if group and fits and group._hands_over(self.members, later.members) else None

    def _common_nest(self, later: "Group") -> "Group | None":
        main, other = (later, self) if any(later.reduced) and not any(self.reduced) else (self, later)
        members = self.members | later.members
        if cuts := refine(main.loops, other.loops):
            group = main._cut(cuts, members)
            if not any(other.reduced):
                return group if main._suits_maps() else None
            other_cuts = refine(other.loops, main.loops)
            return group if other_cuts and other._cut(other_cuts, members).reduced == group.reduced else None
        rows = tuple(extent for extent, reduced in zip(main.loops, main.reduced) if not reduced)
        if any(other.reduced) or (cuts := refine(rows, other.loops)) is None:
            return None
        row_cuts = iter(cuts)
        cuts = [(extent,) if reduced else next(row_cuts) for extent, reduced in zip(main.loops, main.reduced)]
        return main._cut(cuts, members | dict.fromkeys(other.members, any(main.reduced)))

    def _cut(self, cuts: list[Shape], members: dict[Stage, bool]) -> "Group":
        reduced = tuple(flag for flag, factors in zip(self.reduced, cuts) for _ in factors)
        return Group(tuple(factor for factors in cuts for factor in factors), reduced, members)

    def _suits_maps(self) -> bool:
        """Whether elementwise stages may join. Summing columns walks down strips, a slow way to write a large array."""
        if not any(self.reduced) or self.reduced[-1]:
            return True
        columns = self.loops[len(self.reduced) - self.reduced[::-1].index(True) :]
        height = product(extent for extent, reduced in zip(self.loops, self.reduced) if reduced)
        return estimate(product(columns)) <= _WIDEST_STRIP or estimate(height) <= _MOST_STREAMS

    def _may_overwrite(self, writer: Stage) -> bool:
        """Whether each element that a member replaces is read only just before, and written by no other member."""
        if any(self.reduced) or any(stage.output is writer.output for stage in self.members if stage is not writer):
            return False
        loads = ((stage, load) for stage in self.members for load in stage.loads() if load.detail is writer.output)
        place = writer.body[-1].at and self.position(writer, writer.body[-1].at)
        return all(load.at and not load.args and self.position(stage, load.at) == place for stage, load in loads)

    def _hands_over(self, writers: Iterable[Stage], readers: Iterable[Stage]) -> bool:
        written = {stage.output: stage for stage in writers}
        for reader in readers:
            for load in reader.loads():
                if writer := written.get(load.detail):
                    store = writer.body[-1]
                    assert load.at and store.at
                    rows = product(size for size, reduced in zip(writer.loops, writer.reduced) if not reduced)
                    if load.args or rows != writer.output.count:
                        return False
                    if self.position(reader, load.at) != self.position(writer, store.at):
                        return False
        return True


@dataclass(eq=False)
class _Job:
    work: Group | Node | None  # None only waits for the jobs that it comes after
    time: int
    after: set["_Job"] = field(default_factory=set)
    before: set["_Job"] = field(default_factory=set)


class Fuser:
    """Takes the stages and other work of one block in order, and gives them back in fewer jobs."""

    def __init__(self) -> None:
        self._jobs: dict[_Job, None] = {}
        self._clock = 0
        self._writers: dict[Buffer, list[_Item]] = {}
        self._homes: dict[_Item, _Job] = {}
        self._last_reader: dict[Buffer, Stage] = {}
        self._readers: defaultdict[Buffer, list[_Item]] = defaultdict(list)  # since it was last overwritten
        self._barrier: _Job | None = None

    def work(self) -> list[Group | Node]:
        return [job.work for job in sorted(self._jobs, key=lambda job: job.time) if job.work]

    def add_call(self, node: Node, reads: list[Buffer], writes: list[Buffer]) -> None:
        self._append(node, node, self._writing(reads), writes)
        self._note_reader(node, reads)

    def add_barrier(self, node: Node, reads: list[Buffer]) -> None:
        """Add work that whatever comes later may rely on, such as a size or a check of one."""
        self._barrier = self._append(node, node, self._writing(reads), [])

    def add_stage(self, stage: Stage) -> None:
        reads = [load.detail for load in stage.loads()]
        writers = self._writing([*reads, stage.output] if stage.overwrites else reads)
        after = [*writers, *(self._readers.pop(stage.output, ()) if stage.overwrites else ())]
        job = self._append(stage, Group(stage.loops, stage.reduced, {stage: False}), after, [stage.output])
        # Stages that read the same large buffer gain from merging too, though neither feeds the other.
        shared = [buffer for buffer in reads if buffer.count == product(stage.loops) and buffer in self._last_reader]
        candidates = [*writers, *(self._last_reader[buffer] for buffer in shared)]
        for candidate in sorted(dict.fromkeys(candidates), key=lambda other: -self._homes[other].time):
            if self._homes[candidate] is not job:
                job = self._merge(*sorted((self._homes[candidate], job), key=lambda each: each.time)) or job
        self._last_reader.update(dict.fromkeys(reads, stage))
        self._note_reader(stage, reads)

    def _note_reader(self, item: _Item, buffers: list[Buffer]) -> None:
        for buffer in buffers:
            self._readers[buffer].append(item)

    def _writing(self, buffers: list[Buffer]) -> list[_Item]:
        """What writes these buffers. One job stands for all the parts of a buffer, or reading would be quadratic."""
        for buffer in buffers:
            if len(self._writers.get(buffer, ())) > 1:
                self._append(buffer, None, self._writers.pop(buffer), [buffer])
        return [writer for buffer in buffers for writer in self._writers.get(buffer, ())]

    def _append(self, item: _Item, work: Group | Node | None, after: list[_Item], writes: list[Buffer]) -> _Job:
        self._clock += 1
        job = _Job(work, self._clock, {self._homes[writer] for writer in after})
        if self._barrier:
            job.after.add(self._barrier)
        for earlier in job.after:
            earlier.before.add(job)
        for buffer in writes:
            self._writers.setdefault(buffer, []).append(item)
        self._homes[item] = job
        self._jobs[job] = None
        return job

    def _merge(self, early: _Job, late: _Job) -> _Job | None:
        """Make one job of two if the late one can move up, or the early one down. Nothing else is reordered."""
        if not (isinstance(early.work, Group) and isinstance(late.work, Group)):
            return None
        can_rise = all(job.time <= early.time for job in late.after)
        if not (can_rise or all(job.time >= late.time for job in early.before)):
            return None
        if (group := early.work.joined(late.work)) is None:
            return None
        kept, gone = (early, late) if can_rise else (late, early)
        self._homes.update(dict.fromkeys(group.members, kept))
        kept.work = group
        for job in gone.after:
            job.before.remove(gone)
            job.before.add(kept)
        for job in gone.before:
            job.after.remove(gone)
            job.after.add(kept)
        kept.after = (kept.after | gone.after) - {kept}
        kept.before = (kept.before | gone.before) - {kept}
        del self._jobs[gone]
        return kept
