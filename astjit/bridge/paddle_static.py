"""Building and saving a program in Paddle's static IR, through its private interfaces."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import paddle
from paddle.base import framework, libpaddle
from paddle.base.libpaddle import pir

if TYPE_CHECKING:

    class Static(Any):
        """Paddle's stubs declare the methods of its values without `self`."""

else:
    Static = pir.Value

_one_program_at_a_time = threading.RLock()  # the insertion point belongs to the process
_spent_runners: list[Any] = []


@contextlib.contextmanager
def exclusive_use() -> Iterator[None]:
    """Static mode may be entered inside this. Paddle would also make it the mode in which other threads start."""
    state, thread = framework.GlobalThreadLocal, threading.get_ident()

    def set_state(self: Any, name: str, value: Any) -> None:
        if name == "_dygraph_tracer_" and threading.get_ident() == thread:
            libpaddle._switch_tracer(value)  # type: ignore[attr-defined]
            vars(self)[name] = value
        else:
            original(self, name, value)

    with _one_program_at_a_time:
        original, state.__setattr__ = state.__setattr__, set_state
        try:
            yield
        finally:
            state.__setattr__ = original


class Trial:
    """A saved model, loaded to be tried."""

    def __init__(self, prefix: str) -> None:
        self.run = paddle.jit.load(prefix)

    def close(self) -> None:
        """Paddle caches what it has run under an object's id, so no model that is loaded later may get that id."""
        if (runner := self.run._get_partial_program_layer("forward")) is not None:
            vars(runner).clear()
            _spent_runners.append(runner)


class Program:
    """Inside `building`, Paddle calls add operations to it. No eager tensor and no array may reach such a call."""

    def __init__(self) -> None:
        self._program = paddle.static.Program()
        self._eager_tracer = framework._dygraph_tracer()
        self._parameters: dict[str, paddle.Tensor] = {}

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        with framework._dygraph_guard(None), paddle.static.program_guard(self._program, paddle.static.Program()):
            yield

    def eagerly(self) -> contextlib.AbstractContextManager[None]:
        return framework._dygraph_guard(self._eager_tracer)

    def parameter(self, tensor: Any) -> Static:
        """A tensor or an array as a value that is saved with the program."""
        with self.eagerly():
            is_readable = not isinstance(tensor, paddle.Tensor) or tensor._is_initialized()
            stored = paddle.to_tensor(tensor).contiguous() if is_readable else paddle.zeros([1], tensor.dtype)
        name = f"constant_{len(self._parameters):05}"  # readers take the file to be in the order of the names
        self._parameters[name] = stored
        ignored = paddle.nn.initializer.Constant(0)
        value = paddle.pir.core.create_parameter(stored.dtype, stored.shape, name, initializer=ignored, trainable=False)
        if (first := self._program.global_block().front()).id() != value.get_defining_op().id():
            value.get_defining_op().move_before(first)  # readers look for parameters only at the top level
        return value

    def finish(self, outputs: Sequence[Static]) -> None:
        for index, output in enumerate(outputs):
            if any((other.dtype, other.shape) == (output.dtype, output.shape) for other in outputs[:index]):
                # Paddle Inference merges outputs that are computed alike, and then misses one. This sets them apart.
                own = paddle.full([], index, "int64")
                output = paddle.gather(output.unsqueeze(0), own - own)
            paddle._pir_ops.fetch(output, f"output_{index}", index)
        passes = paddle.pir.PassManager()
        passes.add_pass("dead_code_elimination_pass", {})
        passes.run(self._program)
        if not self._parameters_in_use():
            self.parameter(False)  # Paddle Inference insists on a file of parameters

    def save(self, model_path: str, parameters_path: str) -> None:
        libpaddle.serialize_pir_program(self._program, model_path, True, False, True)
        names = self._parameters_in_use()
        tensors = [self._parameters[name].get_tensor() for name in names]
        libpaddle.save_combine_func(tensors, names, parameters_path, True, False, False)

    def _parameters_in_use(self) -> list[str]:
        operations = self._program.global_block().ops
        return sorted(op.attrs()["parameter_name"] for op in operations if op.name() == "builtin.parameter")


def checkpoint() -> Callable[[], None]:
    """Gives a function that takes back the operations added to the current block since now, except parameters."""
    block = pir.get_current_insertion_point().block()
    last = block.back().id() if len(block) else None

    def take_back() -> None:
        while len(block) and block.back().id() != last and block.back().name() != "builtin.parameter":
            block.remove_op(block.back())

    return take_back


def branch(
    condition: Static, if_true: Callable[[], list[Static]], if_false: Callable[[], list[Static]]
) -> list[Static]:
    operation = pir.build_if_op(condition)
    for block, build in ((operation.true_block(), if_true), (operation.false_block(), if_false)):
        with block:
            pir.cf_yield(_copies(build()))
    operation.update_output()
    return list(operation.results())


def loop(
    initial: Sequence[Static], shapes: Sequence[list[int]], body: Callable[[list[Static]], tuple[Static, list[Static]]]
) -> list[Static]:
    """Run `body`, which gives whether to go on and the next values, at least once. In `shapes`, -1 is any size."""
    copies = _copies(initial)
    for copy, shape in zip(copies, shapes):
        copy.set_type(pir.create_shaped_type(copy.type(), shape))
    operation = pir.build_while_op(paddle.full([1], True, "bool"), copies)
    with operation.body() as block:
        goes_on, values = body(block.args())
        pir.cf_yield([paddle.reshape(goes_on, [1]), *_copies(values)])
    return list(operation.as_operation().results())


def _copies(values: Sequence[Static]) -> list[Static]:
    """Only copies may cross a block's border: the executor overwrites what does, and leaves it in oneDNN's layout."""
    return [paddle.assign(value) for value in values]


def maker_of(value: Static) -> str:
    operation = value.get_defining_op()
    return str(operation.name()).removeprefix("pd_op.") if operation else ""


def declare_dtype(value: Static, dtype: str) -> None:
    value.set_type(pir.create_shaped_type(paddle.full([], 0, dtype).type(), value.shape))


def fail() -> None:
    paddle.static.nn.control_flow.Assert(paddle.full([], False, "bool"))
