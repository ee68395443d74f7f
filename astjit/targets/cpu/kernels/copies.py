"""Copying what a stage reads many times with gaps, such as a broadcast column, to where vectors read it whole."""

from astjit.ir.sizes import dense_strides, estimate, product
from astjit.targets.cpu.kernels.stages import Affine, Buffer, Instruction, Stage

_WORTH_PACKING = 8  # both for how often an element is read, and for how many lie side by side afterwards


def packed(stage: Stage) -> list[Stage]:
    """The copies, and then the stage, changed to read them."""
    along = _likely_vector_loop(stage)
    if along is None:
        return [stage]
    order = sorted(range(len(stage.loops)), key=lambda loop: loop == along)
    copies = []
    for number, load in enumerate(stage.body):
        if load.op != "load" or not load.at or load.at.strides[along] in (0, 1) or not _is_reread(stage, load):
            continue
        used = [loop for loop in order if load.at.strides[loop] != 0]
        loops = tuple(stage.loops[loop] for loop in used)
        buffer, strides = Buffer(load.dtype, product(loops)), dense_strides(loops)
        read = load._replace(at=Affine(load.at.offset, tuple(load.at.strides[loop] for loop in used)))
        write = Instruction("store", load.dtype, (0,), buffer, Affine(0, strides))
        copies.append(Stage(loops, (False,) * len(loops), [read, write]).coalesced())
        new_strides = tuple(strides[used.index(loop)] if loop in used else 0 for loop in range(len(stage.loops)))
        stage.body[number] = load._replace(detail=buffer, at=Affine(0, new_strides))
    return [*copies, stage]


def _is_reread(stage: Stage, load: Instruction) -> bool:
    assert load.at is not None
    repeats = product(extent for extent, stride in zip(stage.loops, load.at.strides) if stride == 0)
    return not load.args and estimate(repeats) >= _WORTH_PACKING


def _likely_vector_loop(stage: Stage) -> int | None:
    """The last. But where any layout can be had cheaply, as for pairwise distances, a long, unreduced one."""
    loops = list(range(len(stage.loops)))
    if all(_is_reread(stage, load) for load in stage.loads()):
        loops.sort(key=lambda loop: (estimate(stage.loops[loop]) >= _WORTH_PACKING, not stage.reduced[loop]))
    return loops[-1] if loops and estimate(stage.loops[loops[-1]]) >= _WORTH_PACKING else None
