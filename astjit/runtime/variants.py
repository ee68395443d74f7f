"""A variant: the guards, graph and effects of a region under one set of conditions, as one flat Python function."""

import itertools
import math
import os
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol

from astjit import worker
from astjit.bridge import paddle_internals
from astjit.compiler import Executable, compile_graph
from astjit.compiler.costs import eager_cost
from astjit.compiler.frozen import forms_of
from astjit.compiler.ledger import Tally
from astjit.compiler.plan import Settings
from astjit.diagnostics.diagnostic import Location
from astjit.diagnostics.errors import AstjitError, FallbackWarning
from astjit.ir.graph import Graph, Join
from astjit.ops.effects import is_call
from astjit.passes.aliases import written_owners
from astjit.passes.tidying import tidy
from astjit.runtime import events
from astjit.runtime.guards import Guards
from astjit.runtime.operands import checked_node
from astjit.runtime.preview import Preview
from astjit.runtime.recording.context import current
from astjit.runtime.recording.recorder import Options
from astjit.runtime.recording.sharing import Hazards
from astjit.runtime.warm_up import WarmUp
from astjit.signals import is_interruption, raise_if_interruption
from astjit.targets.cpu.checker import Checker, compile_checker
from astjit.watch import WATCH

ITSELF = "<variant>"  # under this name the globals of `replay` hold its variant, for a profile
LINES_OF_GUARDS = 10  # the first of `replay`
MOST_TRIAL_RUNS = 4  # as plain Paddle calls, by a graph that keeps gaining arms, before it is compiled again
SPARED_RUNS = 256  # under `dynamic=`, at sizes that the native code does not cover, before those are compiled too

_REPLAY = """\
def replay(*arguments):
    try:
        loaded = check(*arguments)
    except Exception as error:
        if is_no_miss(error):
            raise
        return None
    if loaded is None:
        tally.misfits += 1
        return None
{run}
    if results is None:
        tally.exits += 1
        return None
    tally.served += 1
"""
_RUN = "    results = run({inputs})"
_RUN_WATCHED = """\
    outer = WATCH.set([None, is_outrun, arguments, loaded])
    try:
        results = run({inputs})
    finally:
        WATCH.reset(outer)"""


class Home(Protocol):
    """The region that a variant belongs to."""

    options: Options
    location: Location
    warm_up: WarmUp

    def fault(self, error: Exception) -> None: ...

    def slip(self, fault: str) -> None: ...


@dataclass(eq=False, repr=False)
class Variant:
    """`replay(*inputs)` gives how the region was left, its return value and its outputs, or else None."""

    guards: Guards
    recorded: Graph  # as later recordings follow it
    endings: list[list[str]]  # the lines that follow each of the graph's Returns
    hazards: Hazards
    grad_enabled: bool
    home: Home
    may_borrow: bool  # a plan that an earlier process made for other examples

    def __post_init__(self) -> None:
        self.location = self.home.location
        self.graph = tidy(self.recorded) if self.recorded.targets() else self.recorded
        self.operations = sum(map(is_call, self.graph.nodes()))
        self.tally = Tally(eager_cost(self.graph))
        self.executable: Executable | None = None
        self.lowers_floats = True
        self.extensions = 0  # how many variants it has grown from
        self._trial_runs = 0
        self._compilers: dict[int, int] = {}  # the thread at work on it, by process, as a fork leaves that behind
        self._namespace: dict[str, Any] = {
            ITSELF: self,
            "constants": self.guards.constants,
            "check": self._compile_and_check,
            "is_no_miss": _is_no_miss,
            "is_outrun": self._is_outrun,
            "WATCH": WATCH,
            "tally": self.tally,
            "run": self._compile_and_run,
        }
        exec(compile("\n".join(self._lines()), f"<astjit variant of {self.location}>", "exec"), self._namespace)
        self.replay: Callable[..., Any] = self._namespace["replay"]

    @property
    def source(self) -> str:
        """All that runs, as far as it has been compiled."""
        lines = ["# check(*arguments):", *(f"#   {line}" for line in self.guards.listing()), *self._lines()]
        return "\n".join([*lines, "", self.executable.source] if self.executable else lines)

    @property
    def paths(self) -> int:
        """How many ways there are to its end or round a loop, where those that meet again count as one."""
        return sum(not block.successors for block in self.graph.blocks())

    @property
    def arms(self) -> int:
        """The most paths that meet at one join."""
        return max(Counter(b.target for b in self.graph.blocks() if isinstance(b.target, Join)).values(), default=0)

    def add_safety_net(self, most_runs: float = math.inf) -> Callable[[], Executable]:
        """Have runs that the optimised graph gives up tried once more as plain Paddle calls. Gives what makes those."""
        optimised, plain, runs = self._namespace["run"], self._plain, itertools.count()
        self._namespace["run"] = lambda *inputs: (
            optimised(*inputs) or (plain().run(*inputs) if next(runs) < most_runs else None)
        )
        return plain

    @cached_property
    def _plain(self) -> Callable[[], Executable]:
        """Gives the graph as plain Paddle calls."""
        settings = Settings(native=False, grad_enabled=self.grad_enabled)
        return worker.once(partial(compile_graph, self.graph, settings, checked_node))

    @cached_property
    def exact(self) -> Executable:
        """The graph with no weight packed or narrowed, for `verify`."""
        settings = replace(self.compiled().plan.settings, frozen=frozenset())
        return self.home.warm_up.compile(compile_graph, self.graph, settings, checked_node)

    def drop_borrowed_plan(self) -> bool:
        """Have the next run make a plan from this graph's own examples, if it has another. Tell whether it had."""
        if self.executable is None or not self.executable.plan.is_borrowed:
            return False
        self.may_borrow, self.executable = False, None
        self._namespace["run"] = self._compile_and_run
        return True

    def compile_ahead(self) -> None:
        """Compile all that a later call could wait for, even at a size for which lowering assumed too much."""
        self._made("check", self._checker)
        if self._runner() is not _never_fits and self.compiled().plan.natives:
            self._made("run", self.add_safety_net(SPARED_RUNS))

    def _is_outrun(self, arguments: tuple[Any, ...], loaded: tuple[Any, ...]) -> bool:
        has_changed = self.guards.have_changed(arguments, loaded)
        self.hazards.was_outrun |= has_changed
        return has_changed

    def _lines(self) -> list[str]:
        inputs = ", ".join(slot.name for slot in self.guards.inputs)
        run = _RUN_WATCHED if self.hazards.loops else _RUN
        lines = _REPLAY.format(run=run.format(inputs=inputs)).splitlines()
        for index, ending in enumerate(self.endings[:-1]):
            lines += [f"    if results[0] == {index}:", *(f"        {line}" for line in ending)]
        return [*lines, *(f"    {line}" for line in self.endings[-1])]

    def compiled(self) -> Executable:
        """The executable, compiled when first asked for, as much of what is recorded is never seen again."""
        if self.executable is None:
            is_native = not paddle_internals.HAS_DEVICES or paddle_internals.device_state()[:2] == ("cpu", 0)
            self.home.warm_up.compile(self._compile_graph, is_native)
        return self.executable or self.compiled()  # another thread may have dropped it

    def _compile_graph(self, is_native: bool) -> None:
        if self.executable is not None:  # by another thread, or for a call that was interrupted
            return
        settings = Settings(
            is_native,
            self._frozen_weights(),
            self.grad_enabled,
            however_small=self.home.options.verify,
            lowers_floats=self.lowers_floats,
            precision=self.home.options.precision,
        )
        self.executable = compile_graph(self.graph, settings, checked_node, self.may_borrow)
        self._namespace["run"] = self.executable.run
        events.emit(events.Event("graphs", self.location, "compiled", variant=self))

    def _frozen_weights(self) -> frozenset[int]:
        """The positions of the weights to pack. One that is written or trained would be packed again for every call."""
        weights = {value for value in self.graph.inputs if value.is_weight and self.home.options.freeze}
        written = set(written_owners(self.graph).values())
        frozen = {value for value in weights - written if not (self.grad_enabled and value.tensor.requires_grad)}
        return frozenset(at for at, value in enumerate(self.graph.inputs) if value in frozen)

    def _compile_checker(self) -> Checker:
        self._namespace["check"] = check = compile_checker(self.guards.rows, self.guards.constants)
        return check

    def _compile_and_check(self, *arguments: Any) -> Any:
        return self._made("check", self._checker)(*arguments)

    def _compile_and_run(self, *inputs: Any) -> Any:
        if self._preview.would_exit(inputs):
            return None
        if self._trial_runs < min(self.extensions - 1, MOST_TRIAL_RUNS):  # the next call is likely to need one more arm
            self._trial_runs += 1
            return self._made("run", lambda: self._plain().run)(*inputs)
        for value, thing in zip(self.graph.inputs, inputs if self.home.options.freeze else ()):
            value.packed_as = forms_of(thing) if value.is_weight else ()  # some may be newer than the recording
        return self._runner()(*inputs)

    @cached_property
    def _preview(self) -> Preview:
        return Preview(self.graph)

    def _checker(self) -> Checker:
        return self.home.warm_up.compile(self._compile_checker)

    def _runner(self) -> Callable[..., Any]:
        run = self._made("run", lambda: self.compiled().run)
        for fault in self.executable.plan.faults if self.executable else ():
            self.home.slip(fault)
        return run

    def _made(self, name: str, make: Callable[[], Any]) -> Any:
        """One of the two functions that `replay` calls. While another thread makes it, or if none can, nothing fits."""
        process, thread = os.getpid(), threading.get_ident()
        try:
            if self._compilers.setdefault(process, thread) == thread:
                return make()
            current.met_compiler = True
        except RecursionError:  # the user's own recursion has used up the stack
            pass
        except Exception as error:
            raise_if_interruption(error)
            self._namespace[name] = _never_fits
            self.home.fault(error)
        finally:
            if self._compilers.get(process) == thread:
                del self._compilers[process]
        return _never_fits


def _never_fits(*arguments: Any) -> None:
    return None


def _is_no_miss(error: Exception) -> bool:
    """Whether a guard's exception is a signal handler's or reports a fault. Any other means that a value is gone."""
    return isinstance(error, AstjitError | FallbackWarning) or is_interruption(error)
