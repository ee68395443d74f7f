"""Make a native forward and backward an ordinary part of eager autograd.

A `PyLayer` cannot serve: Paddle frees its context after one backward, and crashes on the next even under
`retain_graph=True`. So the output is joined to the inputs by a few of Paddle's own operations on dummy numbers, whose
hooks swap in the real gradients:

    input --------> tap -+
    small inputs -> tap -+-> concat -> view = output

A tap is a view of one input, or a concatenation of several, which costs less than a node and a hook for each.
So Paddle itself sums the gradients, calls the user's hooks and frees the graph. To learn whether an unusual pass is an
error, it is *rehearsed*: run as Paddle calls on tensors of our own.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from astjit.autograd import eager_autograd, engine
from astjit.autograd.bundles import SMALL
from astjit.bridge import paddle_setup, paddle_tensors
from astjit.bridge.paddle_tensors import add_gradient_hook, concat, inplace_version, lend_contents, reshape
from astjit.ir.graph import Graph, Value

Function = Callable[..., Any]

_CHANGED = "a tensor needed for this gradient has been modified by an in-place operation"


@dataclass(eq=False)
class Differentiated:
    """A native function whose output joins autograd. The positions are those of `differentiate.Split`."""

    forward: Function
    graph: Graph  # as it was recorded
    outputs: Sequence[Value | None]
    output_position: int
    output_is_read: bool
    read_inputs: list[int]
    reached_inputs: list[int]
    copied_inputs: list[int]
    shield: Function  # see `engine.install`
    replay: Function  # takes what the forward saved and then every input, and runs the same path as Paddle calls
    # Each of these compiles its function when it is first asked for.
    native_backward: Callable[[], Function]  # gives the gradient of each tap
    paddle_backward: Callable[[], Function]  # takes the output's gradient and every input
    paddle_forward: Callable[[], Function]
    stays_in_paddle: bool = False  # as after `create_graph`, whose backward would have to run the forward again
    native_backward_runs: int = 0

    def __post_init__(self) -> None:
        output = self.outputs[self.output_position]
        assert output
        self.rehearsed: set[tuple[int, ...]] = {(False, *self.reached_inputs)}  # the forms of `paddle.grad` that work
        self.takes_none_for_zeros = eager_autograd.takes_none_for_zeros(self.graph, output)
        # Autograd casts a gradient to the dtype that its tensor had, so the dummies have that of the output.
        self.tap_dummy, self.joint_dummy = (
            paddle_tensors.tensor_from_numpy(np.ones(count, output.tensor.dtype)) for count in (1, len(self.bundles))
        )

    def __call__(self, *inputs: Any) -> Sequence[Any] | None:
        if self.stays_in_paddle or not self.can_join(inputs):
            return self.paddle_forward()(*inputs)
        results = self.forward(*inputs)
        return results and self.joined(inputs, *keep(inputs, self.copied_inputs), results)

    def can_join(self, inputs: Sequence[Any]) -> bool:
        """Whether each input takes a gradient. The graph may have stopped one, and autograd drops an empty one."""
        is_stopped = any(inputs[at].stop_gradient for at in self.reached_inputs)
        return not (is_stopped or any(0 in inputs[at].shape for at in self.varying_inputs))

    @cached_property
    def varying_inputs(self) -> list[int]:
        return [at for at in self.reached_inputs if not self.graph.inputs[at].tensor.is_static]

    @cached_property
    def bundles(self) -> list[list[int]]:
        """The positions of the inputs that share each tap."""
        alike: dict[object, list[int]] = {}
        for position in self.reached_inputs:
            kind = self.graph.inputs[position].tensor
            is_small = kind.is_static and kind.shape and 0 < math.prod(kind.example_shape) <= SMALL
            alike.setdefault((kind.dtype, kind.shape[1:]) if is_small else position, []).append(position)
        return list(alike.values())

    def bundled(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """The gradient of each tap, from those of the reached inputs."""
        at = dict(zip(self.reached_inputs, gradients)).__getitem__
        return [concat(list(map(at, bundle)), 0) if len(bundle) > 1 else at(bundle[0]) for bundle in self.bundles]

    def joined(self, inputs: Sequence[Any], stand_ins: list[Any], kept: list[Any], results: Sequence[Any]) -> list[Any]:
        """The forward's results for its caller: without what it saved, and with a history for the output."""
        count = 1 + len(self.outputs)
        outputs = list(results[:count])
        run = _Run(self, stand_ins, kept, results[1:count], results[count:])
        outputs[1 + self.output_position] = run.attach(inputs)
        return outputs


def keep(inputs: Sequence[Any], copied: Iterable[int]) -> tuple[list[Any], list[Any]]:
    """A stand-in for each input, and what a backward reads of each: the stand-in, or a copy."""
    stand_ins = list(map(_stand_in, inputs))
    kept = stand_ins.copy()
    for at in copied:
        kept[at] = paddle_tensors.copy_of(inputs[at])
    return stand_ins, kept


def _stand_in(thing: Any) -> Any:
    """What to keep of an input: its memory and its history as they are now.

    The input itself may be written into with the output, which would close a cycle that no collector sees.
    """
    if type(thing) is not Tensor:  # a parameter, or a number
        return thing
    if thing.stop_gradient:
        return thing.detach()
    if thing.is_leaf:
        return thing
    alias = reshape(thing, thing.shape)
    lend_contents(thing, alias)  # or it might be a copy, which misses changes
    return alias


def _is_alias(stand_in: Tensor) -> bool:
    return type(stand_in) is Tensor and not stand_in.is_leaf


def _address(node: Any) -> int | None:
    return None if node is None else node.node_ptr()


def _origin(stand_in: Tensor) -> int | None:
    """The node that the input's gradient goes to."""
    node = paddle_tensors.node_of(stand_in)
    return _address(paddle_tensors.nodes_after(node)[0] if _is_alias(stand_in) else node)


@dataclass(eq=False)
class _Run:
    """One run of the forward: what its backward needs, and the state that this was in."""

    segment: Differentiated
    stand_ins: list[Any]
    kept: list[Any]
    outputs: Sequence[Any]
    values: Sequence[Any]

    def __post_init__(self) -> None:
        self.watched = [thing for thing in (*self.stand_ins, *self.outputs) if isinstance(thing, Tensor)]
        self.versions = list(map(inplace_version, self.watched))
        self.read = [self.kept[at] for at in self.segment.read_inputs]
        self.addresses = self.addresses_now()
        self.taps: list[Tensor] = []
        self.gradients: dict[int, Tensor] = {}  # by the number of the tap, until that takes it

    def addresses_now(self) -> list[int]:
        return [thing.data_ptr() for thing in self.read if isinstance(thing, Tensor)]

    def attach(self, inputs: Sequence[Any]) -> Tensor:
        """Give the differentiable output a history that leads to the inputs."""
        segment, output = self.segment, self.outputs[self.segment.output_position]
        for number, bundle in enumerate(segment.bundles):
            first = inputs[bundle[0]]
            tap = concat([self.stand_ins[at] for at in bundle], 0) if len(bundle) > 1 else reshape(first, first.shape)
            add_gradient_hook(tap, partial(self.gradients.pop, number))  # the dummy that arrives is `pop`'s default
            lend_contents(segment.tap_dummy, tap)
            self.taps.append(tap)
        engine.watch(self)
        joint = concat(self.taps, 0)
        add_gradient_hook(joint, segment.shield(_Hook(self).on_seed))

        # One more node lets the caller's hooks run before ours. Given no gradient, `unbind` passes zeros on, at the
        # price of a copy in every backward, and `reshape` raises.
        self.shape, self.dtype = output.shape, output.dtype
        if segment.takes_none_for_zeros:
            lend_contents(reshape(output, [1, *self.shape]), joint)
            (view,) = paddle_tensors.unbind(joint, 0)
        else:
            lend_contents(output, joint)
            view = reshape(joint, self.shape)
        lend_contents(output, view)
        return view

    def changed(self) -> set[int]:
        """The ids of the stand-ins and outputs that have been written in place."""
        now = list(map(inplace_version, self.watched))
        if now == self.versions:
            return set()
        return {id(tensor) for tensor, new, old in zip(self.watched, now, self.versions) if new != old}

    def prepare(self, needed: set[int], excluded: Sequence[Tensor], creates_graph: bool) -> list[Tensor]:
        """See `astjit.autograd.engine.Join`."""
        segment, variables = self.segment, self.segment.graph.inputs
        named = {(_address(paddle_tensors.node_of(tensor)), tensor.data_ptr()) for tensor in excluded}
        origins = {at: _origin(self.stand_ins[at]) for at in segment.reached_inputs}
        barred = {at for at, origin in origins.items() if (origin, self.stand_ins[at].data_ptr()) in named}
        wanted = [at for at, origin in origins.items() if origin in needed and at not in barred]
        # Some of Paddle's operations have no second derivative, and some cannot give only part of their gradients.
        if wanted and ((form := (creates_graph, *wanted)) not in segment.rehearsed or self.changed()):
            grad = partial(paddle.grad, create_graph=creates_graph, allow_unused=True)
            self.rehearse(lambda y, inputs: grad(y, [inputs[at] for at in wanted]))
            segment.rehearsed.add(form)
        if not needed.isdisjoint(origins.values()):  # or else the pass comes here only where it prunes nothing
            visited = eager_autograd.visited_with(segment.graph, (variables[at] for at in wanted))
            barred.update(at for at in origins if variables[at] not in visited)

        tensors = []
        for tap, bundle in zip(self.taps, segment.bundles):
            if barred.issuperset(bundle):
                tensors.append(tap)
            else:  # a leaf needs no bar: it has no history, and `paddle.grad` calls none of its hooks
                tensors += filter(_is_alias, (self.stand_ins[at] for at in barred.intersection(bundle)))
        return tensors

    def rehearse(self, run_pass: Callable[[Tensor, list[Any]], object]) -> None:
        """Raise what eager would, by running the forward as Paddle calls on tensors of our own, and then a pass."""
        inputs = [paddle_tensors.twin_of(x, not x.stop_gradient) if isinstance(x, Tensor) else x for x in self.kept]
        changed = self.changed()
        with paddle.enable_grad():
            results = self.segment.replay(self.values, *inputs)
        if results is None:
            raise RuntimeError(_CHANGED)
        for original, twin in zip((*self.stand_ins, *self.outputs), (*inputs, *results[1:])):
            if id(original) in changed:
                paddle_tensors.bump_inplace_version(twin)
        run_pass(results[1 + self.segment.output_position], inputs)

    def backward(self, seed: Tensor, current: engine.Pass) -> Sequence[Tensor]:
        """Compute the gradient of each tap: natively, or as Paddle calls if the pass is unusual."""
        segment, output = self.segment, self.outputs[self.segment.output_position]
        if segment.takes_none_for_zeros:
            seed = reshape(seed, seed.shape[1:])
        is_native = not current.creates_graph and seed.shape == self.shape and self.addresses_now() == self.addresses
        is_native &= seed.dtype is self.dtype or seed.dtype == self.dtype
        is_intact = True
        if changed := self.changed():
            if not current.is_partial:  # one `paddle.grad` cannot run inside another, so `prepare` has done this
                self.rehearse(lambda y, inputs: y.backward())
            is_native &= not (segment.output_is_read and id(output) in changed)
            is_intact = changed.isdisjoint(map(id, self.kept))
        if is_intact and engine.running.error is not None and not segment.native_backward_runs:
            is_native = False  # an interruption is waiting, and should not wait for the compiler
        is_native = is_native and not paddle_setup.current().needs_eager  # a flag may have been set since the forward
        operands = (seed, *self.read, *self.values, *[output] * segment.output_is_read)
        if is_native and (results := segment.native_backward()(*operands)):
            segment.native_backward_runs += 1
            return results[1:]

        segment.stays_in_paddle |= current.creates_graph
        if not is_intact:
            raise RuntimeError(_CHANGED)
        with paddle.set_grad_enabled(current.creates_graph):
            results = segment.paddle_backward()(seed, *self.kept)
            if results is None:
                raise RuntimeError("a tensor needed for this gradient has changed its shape or dtype")
            copies = list(map(paddle_tensors.copy_of, results[1:]))  # autograd adds to a gradient in place
            return segment.bundled(copies)


class _Hook:
    """The hook that runs a backward. Autograd keeps it while the output lives, so it drops a finished run."""

    __slots__ = ("dummy", "run")

    def __init__(self, run: _Run) -> None:
        self.run: _Run | None = run
        self.dummy = run.segment.joint_dummy

    def on_seed(self, seed: Tensor) -> Tensor:
        """Compute the taps' gradients from the output's. It may be interrupted anywhere, and called again."""
        if run := self.run:
            current = engine.running.current
            run.gradients.update(enumerate(run.backward(seed, current)))
            if current.frees_graph:
                self.run = None
        return self.dummy
