"""`Plan`: all that compiling has decided about a graph, as plain data. Linking it gives something that runs."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from astjit.autograd.differentiate import Split
from astjit.ir.graph import Graph, Loop, Node, Switch
from astjit.ops import effects
from astjit.targets.cpu import Program
from astjit.targets.steps import Step


@dataclass(frozen=True)
class Settings:
    """The options that a plan is made under."""

    native: bool = True
    frozen: frozenset[int] = frozenset()  # the positions of the inputs that are worth packing ahead
    grad_enabled: bool = False  # the mode that the graph is entered in
    however_small: bool = False  # make native calls even where they cost more than they save
    lowers_arrays: bool = True  # NumPy's calls may run natively
    lowers_writes: bool = True  # native code may write into its inputs
    lowers_floats: bool = True  # a function may run natively with a changing float, which lowering may take for fixed
    halves: bool = True  # a frozen input that `is_coarse` may be packed without the bits that are all zero
    precision: str = "float32"  # of products with frozen inputs, where narrowing pays


@dataclass(eq=False)
class NativeBlock:
    """What is compiled as one function: a whole segment, or one piece of a segment that keeps a tape."""

    recorded: Graph
    primitives: Graph  # the forward
    program: Program
    halves: Split | None = None  # if it has a backward
    backwards: list[Program] = field(default_factory=list)  # made when first needed


@dataclass(eq=False)
class NativeCall:
    """A compiled segment. Its recorded graph serves the runs that native code cannot."""

    recorded: Graph
    blocks: dict[Node, NativeBlock]  # by the first node of each
    is_taped: bool

    @property
    def programs(self) -> list[Program]:
        return [program for block in self.blocks.values() for program in (block.program, *block.backwards)]


@dataclass(eq=False)
class Plan:
    """How a graph runs: a graph of Python calls, some of which are calls of native code."""

    recorded: Graph  # from which the plans for unusual runs are made when first needed
    settings: Settings
    graph: Graph  # what runs from Python: calls, branches, loops, and a node for each of the `natives`
    natives: dict[Node, NativeCall]
    reasons: dict[Node, str]  # why each call in `graph` is not native
    faults: list[str]  # the compiler's own failures, each of which left a call to Paddle
    is_one_call: bool  # whether the only native call takes the graph's inputs and gives its results
    is_borrowed: bool = False  # from an earlier process, where the varying sizes had other examples

    def steps(self) -> Iterator[Step]:
        """All that a run may do, in order. Backward passes are there once they have been compiled."""
        for block in self.graph.blocks():
            for node in block.nodes:
                if node in self.natives:
                    steps = (step for program in self.natives[node].programs for step in program.steps)
                    yield from (step._replace(location=step.location or node.location) for step in steps)
                elif effects.is_call(node):
                    yield Step("call", node.op, node.location, self.reasons.get(node, ""))
            if isinstance(block.end, Switch | Loop) and block.end.location:
                yield Step("loop" if isinstance(block.end, Loop) else "branch", "in Python", block.end.location)

    @property
    def narrowed(self) -> list[int]:
        """The positions of the inputs that some product takes at the narrow precision."""
        blocks = (block for call in self.natives.values() for block in call.blocks.values())
        forms = ((block.recorded.inputs[at], layout) for block in blocks for at, layout in block.program.packed)
        weights = {weight for weight, layout in forms if layout.name.endswith(self.settings.precision)}
        return [at for at, value in enumerate(self.recorded.inputs) if value in weights]

    @property
    def operations(self) -> int:
        """How many calls of Paddle and NumPy were recorded."""
        return sum(map(effects.is_recorded, self.recorded.nodes()))

    @property
    def native_operations(self) -> int:
        """How many of the recorded calls run natively."""
        return self.operations - sum(map(effects.is_recorded, self.graph.nodes())) if self.natives else 0

    @property
    def native_calls(self) -> int:
        return len(self.natives)

    @property
    def kernels(self) -> int:
        programs = (program for call in self.natives.values() for program in call.programs)
        return sum(len(program.kernels) + sum(step.kind == "routine" for step in program.steps) for program in programs)
