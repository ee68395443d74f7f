"""The call tree of a compiled target, and each function's partition at its place in that tree.

Host work in one `Sequential` says nothing of another, so what is learned belongs to a call path, not to the code.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import operator
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, repeat
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any, cast

import numpy as np
from paddle import Tensor
from paddle.amp import GradScaler
from paddle.optimizer import Optimizer

from astjit import worker
from astjit.analysis import forecast
from astjit.bridge.paddle_api import PADDLE_FOLDER, is_replacement, operation_of
from astjit.bridge.paddle_internals import runs_forward_only, runs_hooks
from astjit.compiler.ledger import Reserve
from astjit.diagnostics import render
from astjit.diagnostics.diagnostic import Diagnostic, Location
from astjit.diagnostics.errors import GraphBreakError
from astjit.runtime import checkpoints, events, hooks, kinds, sources
from astjit.runtime.decorators import unwrapped, wrapped_by
from astjit.runtime.hooks.places import methods_by
from astjit.runtime.interception import LAYER_CALL, call_layer
from astjit.runtime.models import dispatch, programs
from astjit.runtime.operands import checked, checked_method, quickened
from astjit.runtime.recording.context import RECORDERS, FunctionKey, Stack, current, frames, key_of
from astjit.runtime.recording.recorder import Options
from astjit.runtime.regions import Region
from astjit.runtime.scouting import Scout, is_host_work
from astjit.runtime.warm_up import WarmUp
from astjit.signals import raise_if_interruption
from astjit.targets.cpu.short_cuts import Answer, with_short_cuts
from astjit.transformers import Rewritten, Unconvertible

MAX_RECURSION = 3  # appearances of one function on a path; deeper calls share the last
_CALLED_AS_THEY_ARE: frozenset[type] = frozenset({type, np.ufunc, type(np.sum)})
_PLAIN_DATA = (np.ndarray, list, dict, tuple, str, set, deque, np.matrix)  # whose subscripts and methods need no check
_optimizers = worker.once(functools.partial(importlib.import_module, "astjit.runtime.optimizers"))
_CALL_OF_A_LAYER = None if is_replacement(LAYER_CALL) else LAYER_CALL
_STEP_OF_A_SCALER = None if is_replacement(GradScaler.step) else GradScaler.step

_Callee = tuple[CodeType, "Partition | None"]


def _is_always_itself(function: FunctionType) -> bool:
    """Whether a function that is not compiled lasts, and is no method that `callee` replaces for some owners."""
    path = function.__code__.co_filename
    return sources.belongs_to_module(function) and not path.startswith((PADDLE_FOLDER, sources.OWN_FOLDER))


class CallPath:
    """One function, as called from one chain of eager statements. The root stands for the caller of the target."""

    def __init__(self, options: Options, key: FunctionKey | None = None, parent: CallPath | None = None) -> None:
        self.options = options
        self.key = key
        self.parent = parent
        self.children: dict[FunctionKey, CallPath] = {}
        self.python_lines: dict[int, Diagnostic | str] = {}  # with the reason; mere words if nothing is to blame
        self.warm_up: WarmUp = parent.warm_up if parent else WarmUp()
        self.reserve: Reserve = parent.reserve if parent else Reserve()
        self.countdown = repeat(True)  # each call takes an item; at the end, the resting lines are tried again
        self._resting: set[int] = set()  # the lines that run as Python only because compiling them did not repay
        self._retries = 0
        self._host_lines: dict[int, Diagnostic] = {}  # those that do host work themselves, not in what they call
        self._answers: dict[int, Answer] = {}  # of `callee`, by the id of a lasting function, which each holds
        self._codes: dict[int, Answer] = {}  # the rewritten code of closures, by the id of their own
        self._own_root: Callable[[], CallPath | None] = lambda: None  # if the function is a compiled target itself
        self.partitions: dict[tuple[int, int], Partition] = {}
        self._callees: dict[int, _Callee] = {}  # by the id of the code
        # A decorator gives many functions one code, and each its own `__wrapped__`, so these are known one by one.
        self._wrappers: weakref.WeakKeyDictionary[Any, _Callee] = weakref.WeakKeyDictionary()
        self._reference = weakref.ref(self)

    def child(self, key: FunctionKey) -> CallPath:
        if key not in self.children:
            same = [path for path in self._ancestry() if path.key == key]
            self.children[key] = same[0] if len(same) >= MAX_RECURSION else CallPath(self.options, key, self)
        return self.children[key]

    def _ancestry(self) -> Iterator[CallPath]:
        path: CallPath | None = self
        while path:
            yield path
            path = path.parent

    @property
    def is_divided(self) -> bool:
        """Whether this function, or one that it is called from, has statements that run as Python."""
        return any(path.python_lines for path in self._ancestry())

    @property
    def follows_a_loss(self) -> bool:
        """Whether a function that it is called from has statements whose recordings did not repay."""
        reasons = (why for path in self._ancestry() if path is not self for why in list(path.python_lines.values()))
        return any(isinstance(why, Diagnostic) and why.code == "AJ301" for why in reasons)

    def walk(self) -> Iterator[CallPath]:
        yield self
        for child in list(self.children.values()):
            if child.parent is self:
                yield from child.walk()

    def dismantle(self) -> None:
        """Drop the rewritten code. It holds its regions as constants, a cycle that the collector cannot see."""
        for path in list(self.walk()):
            path.partitions.clear()
            path._callees.clear()
            path._wrappers.clear()
            path._answers.clear()
            path._codes.clear()

    def enter(self) -> None:
        """Make this the path of the calls that a recording leaves behind when it ends early."""
        current.path, current.is_waiting = self._reference, False

    def note_target(self, stack: Stack, key: FunctionKey, root: CallPath) -> None:
        """Note that the function called at this place is a compiled target, whose own tree has this root.

        A recording follows it like any other, but an eager statement goes to that tree. So the host work found in it
        is passed on, or the next call would be recorded only to find the same.
        """
        list(self._along(stack))[-1].child(key)._own_root = root._reference

    def _along(self, stack: Stack) -> Iterator[CallPath]:
        """The path of each function of a stack that begins with this one."""
        return accumulate((key for key, _ in stack[1:]), CallPath.child, initial=self)

    def keep_in_python(self, stack: Stack, reason: Diagnostic | str) -> None:
        """Make a statement of this function eager, and so at each level down to where the reason lies."""
        innermost, line = self._mark(stack, reason), stack[-1][1]
        if isinstance(reason, Diagnostic) and innermost._host_lines.get(line) != reason:
            if is_host_work(reason):
                innermost._host_lines[line] = reason
                self._pass_on(stack, reason)
            events.report("breaks", reason)

    def _pass_on(self, stack: Stack, work: Diagnostic) -> None:
        for depth, path in enumerate(self._along(stack)):
            if depth and (root := path._own_root()):
                root.child(stack[depth][0])._mark(stack[depth:], work)._host_lines[stack[-1][1]] = work

    def _mark(self, stack: Stack, reason: Diagnostic | str) -> CallPath:
        for depth, (path, (_, line)) in enumerate(zip(self._along(stack), stack)):
            is_passed_on = isinstance(reason, str) and depth < len(stack) - 1
            own = f"a line of `{stack[-1][0][2]}` needs Python: {reason}" if is_passed_on else reason
            known = path.python_lines.setdefault(line, own)
            if isinstance(known, str) and isinstance(own, Diagnostic):
                path.python_lines[line] = own
            path._outdate()
        return path

    def _outdate(self) -> None:
        for partition in list(self.partitions.values()):
            partition.is_stale = True

    def rest(self, statements: Iterable[Stack], reason: Diagnostic | str, calls: int | None) -> None:
        """Make statements eager for at least so many calls, and twice as many each time; with None, for good."""
        before = set(self.python_lines)
        for stack in statements:
            self._mark(stack, reason)
        if calls:
            self._resting |= self.python_lines.keys() - before
            self.countdown = repeat(True, max(operator.length_hint(self.countdown), (calls << self._retries) - 1))

    def try_again(self) -> None:
        """Give the resting lines back to the compiler."""
        lines, self._resting, self.countdown = self._resting, set(), repeat(True)
        for line in lines:
            self.python_lines.pop(line, None)
        self._retries += 1
        self._outdate()

    @functools.cached_property
    def call(self) -> Callable[[Any], Any]:
        """The hook: `callee`, behind native short cuts."""
        return with_short_cuts(self.callee, RECORDERS, _CALLED_AS_THEY_ARE, _PLAIN_DATA, self._answers, self._codes)

    def callee(self, function: Any) -> Any:
        """What an eager statement calls in place of `function`. Every call pays for this, so the usual come first."""
        if RECORDERS:
            if current.recorder:
                return dispatch.callee(function)
            if current.scout:
                self._scout(current.scout, function)
        if (answer := self._answers.get(id(function))) and not answer.conditions:
            return answer.value
        kind = type(function)
        if kind in _CALLED_AS_THEY_ARE:
            return function
        if kind is BuiltinFunctionType:
            if issubclass(owner := type(function.__self__), Tensor):
                return checked_method(function)
            if owner is ModuleType or owner is NoneType:
                return self._answers.setdefault(id(function), Answer(quickened(checked(function)))).value
            return checked(function) if function.__module__ else function
        if kind is FunctionType:
            code = function.__code__
            known = self._wrappers.get(function) if function.__dict__ else self._callees.get(id(code))
            if not known and function in checkpoints.RECOMPUTES:
                return checkpoints.compiling(function, self.callee)
            partition = known[1] if known and known[0] is code else self._meet(function)
            return self._twin(function, partition) if partition and not current.is_waiting else checked(function)
        if kind is MethodType:
            return (self._tensor_method if issubclass(type(function.__self__), Tensor) else self._method)(function)
        if kind is functools.partial:
            return functools.partial(self.callee(function.func), *function.args, **function.keywords)
        if type(method := kind.__call__) is FunctionType and not kinds.is_a(function, type):
            is_static = method is not LAYER_CALL and kinds.lookup(kind, "__call__") is not method
            return function if is_static else self.call(MethodType(method, function))
        return checked(function)

    def _twin(self, function: FunctionType, partition: Partition) -> Any:
        """The function with its partition's code. Making it takes longer than a small call, so it is kept if it may be.

        A closure's twin would keep its variables alive, so for those only the code is kept.
        """
        twin = partition.instantiate(function)
        if self.parent is None or function is LAYER_CALL:
            return twin
        countdown = partition.path.countdown
        is_current = (
            (partition, "is_stale", False),
            (partition, "code", twin.__code__),
            (partition.path, "countdown", countdown),
            (current, "is_waiting", False),
        )
        if sources.belongs_to_module(function):
            is_unchanged = (
                (function, "__code__", partition.original),
                (function, "__defaults__", twin.__defaults__),
                (function, "__kwdefaults__", twin.__kwdefaults__),
            )
            self._answers[id(function)] = Answer(twin, is_unchanged + is_current, countdown)
        elif not function.__dict__:
            self._codes[id(partition.original)] = Answer(twin.__code__, is_current, countdown)
        return twin

    def _tensor_method(self, method: MethodType) -> Any:
        stand_in, function = checked_method(method), method.__func__
        if type(function) is FunctionType and function.__code__.co_filename.startswith(PADDLE_FOLDER):
            self._answers[id(function)] = Answer(quickened(stand_in.__func__))
        return stand_in

    def _method(self, method: MethodType) -> Any:
        function, owner = LAYER_CALL if method.__func__ is call_layer else method.__func__, method.__self__
        if function is _CALL_OF_A_LAYER and runs_forward_only(owner):
            return self.call(cast(Any, owner).forward)
        if in_python := programs.in_place_of(method):
            return self.callee(in_python)
        if function is _STEP_OF_A_SCALER and type(owner) is GradScaler and not cast(Any, owner).is_enable():
            return lambda optimizer: self.call(optimizer.step)()  # all that a disabled one does, as on any CPU
        may_fuse = issubclass(type(owner), Optimizer) and not self.options.verify
        if may_fuse and (fused := _optimizers().in_place_of(method)):
            return fused
        inner = self.call(function)
        return method if inner is method.__func__ else MethodType(inner, owner)

    def _scout(self, scout: Scout, function: Any) -> None:
        """Tell the scout if this call is host work. What is compiled in its turn will speak for itself."""
        if current.is_waiting or not scout.takes_a_look():
            return
        frame = next(frames())
        if key_of(frame.f_code) == self.key and (reason := self._host_lines.get(frame.f_lineno)):
            scout.note(reason)
        elif type(function) is FunctionType and sources.can_record(function):
            child = None if self._wants(function) else self.children.get(key_of(function.__code__))
            if child and (reasons := list(filter(is_host_work, child.python_lines.values()))):
                scout.note(reasons[0])
        elif type(function) in (FunctionType, BuiltinFunctionType):
            scout.look_at(function)

    def _meet(self, function: FunctionType) -> Partition | None:
        code, is_operation = function.__code__, operation_of(function) is not None
        is_compiled = not is_operation and self._wants(function)
        partition = self.child(key_of(code)).partition(function) if is_compiled else None
        if partition is None and ((stand_in := checked(function)) is not function or _is_always_itself(function)):
            self._answers[id(function)] = Answer(quickened(stand_in))
        elif function.__dict__:
            self._wrappers[function] = code, partition
        elif not is_operation:  # another function with this code may be none
            self._callees[id(code)] = code, partition
        return partition

    def _wants(self, function: FunctionType) -> bool:
        if function.__code__.co_filename.startswith(sources.OWN_FOLDER):
            return False
        leads_to_forward = function is LAYER_CALL or runs_hooks(function)
        return self.parent is None or leads_to_forward or sources.is_worth_compiling(function)

    def partition(self, function: FunctionType) -> Partition:
        """The partition of the function's code. Two lambdas may share a line, and two wrappers their code."""
        key = id(function.__code__), id(unwrapped(function).__code__)
        return self.partitions.get(key) or self.partitions.setdefault(key, Partition(self, function))


class Partition:
    """One code object, divided into regions and eager statements by what its call path has learned so far."""

    def __init__(self, path: CallPath, function: FunctionType) -> None:
        self.path = path
        self.original = function.__code__
        self.innermost = unwrapped(function).__code__  # held, since its id is a part of this partition's key
        self.code = self.original
        self.regions: list[Region] = []
        self.is_stale = True
        self.reason: Diagnostic | None = None  # why the function runs as it was written
        self._is_inferred = False
        self._runtime = ModuleType("rt")
        call, on, view = path.call, methods_by(path.call), with_short_cuts(hooks.__call__, RECORDERS, _PLAIN_DATA)
        vars(self._runtime).update(vars(hooks), __call__=view, call=call, call_numpy=call, on=on, numpy=on)

    def instantiate(self, function: FunctionType, arguments: dict[str, Any] | None = None) -> Any:
        """The function with the rewritten code, which is brought up to date first."""
        if not next(self.path.countdown, False):
            self.path.try_again()
        if self.is_stale:
            self._refresh(function, arguments or {})
        return function if self.code is self.original else sources.instantiate(self.code, function)

    def rewritten(self, function: FunctionType, arguments: dict[str, Any]) -> Rewritten:
        """The tree for what is known so far. The first time, inference adds the host work that it can foresee."""
        original, live = sources.original_of(function), sources.live_names(function)
        if not self._is_inferred and not self.path.options.full_graph:
            self._is_inferred = True
            for found in forecast.find_host_work(original.tree(), self.original.co_filename, live | arguments):
                self.path.keep_in_python(((key_of(self.original), found.location.line),), found)
        self.is_stale = False
        try:
            return original.rewritten(live, eager_lines=set(self.path.python_lines))
        except Unconvertible as reason:
            if reason.code != "AJ102" or self.path.options.full_graph:
                raise
            # It reads its own frame, so all its statements are eager. What they call can still be compiled.
            place = Location(self.original.co_filename, reason.line, function=self.original.co_name)
            if self.reason is None:
                self.reason = Diagnostic(reason.code, str(reason), place)
                events.report("breaks", self.reason)
            return original.rewritten(live, eager_lines=range(sys.maxsize))

    def _divide_anew(self, function: FunctionType, arguments: dict[str, Any]) -> None:
        if not self.is_stale:  # another thread was first
            return
        key, original = key_of(self.original), sources.original_of(function)
        rewritten = self.rewritten(function, arguments)
        earlier = {region.plan: region for region in self.regions if region.variants or not region.is_closed}
        regions = [
            earlier.pop(plan) if plan in earlier else Region(self.path, key, plan, wrapped_by(function, plan), original)
            for plan in rewritten.regions
        ]
        named = {f"region_{number}": region for number, region in enumerate(regions)}
        code = original.compile(rewritten, {"rt": self._runtime, **named})
        self.code = self.original if code == self.original else code  # with nothing to check, it needs no twin
        self.regions = regions

    def _refresh(self, function: FunctionType, arguments: dict[str, Any]) -> None:
        key = key_of(self.original)
        try:
            self.path.warm_up.compile(self._divide_anew, function, arguments)
        except RecursionError:  # the user's own recursion has used up the stack
            self.is_stale = True
        except Unconvertible as reason:
            is_async = self.original.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
            code, message = ("AJ102", "a coroutine runs as it was written") if is_async else (reason.code, str(reason))
            self._give_up(Diagnostic(code, message, Location(key[0], reason.line, function=key[2])), None)
        except Exception as error:
            raise_if_interruption(error)
            place = Location(key[0], key[1], function=key[2])
            self._give_up(Diagnostic("AJ901", f"internal fault while rewriting: {error!r}", place), error)

    def _give_up(self, reason: Diagnostic, cause: Exception | None) -> None:
        if self.path.options.full_graph:
            self.is_stale = True
            raise GraphBreakError(render.text(reason)) from cause
        self.code, self.regions, self.is_stale = self.original, [], False
        is_new, self.reason = self.reason is None, reason
        if is_new and reason.code in ("AJ302", "AJ303", "AJ901"):
            events.warn(reason)
        elif is_new:
            events.report("breaks", reason)
