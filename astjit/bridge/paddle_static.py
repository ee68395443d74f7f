"""Building and saving a program in Paddle's static IR, through its private interfaces."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import paddle
from paddle.base import framework, libpaddle
from paddle.base.libpaddle import pir

from astjit.bridge.paddle_api import callable_named

if TYPE_CHECKING:

    class Static(Any):
        """Paddle's stubs declare the methods of its values without `self`."""

else:
    Static = pir.Value

_one_program_at_a_time = threading.RLock()  # the insertion point belongs to the process
_spent_runners: list[Any] = []

# Static mode declares the results of these kernels as float32, whatever they give.
_MISDECLARED = {f"pd_op.{name}" for name in ("equal_all", "generate_proposals", "lstsq", "matrix_rank", "unique")}

# The old kernels that have a successor in `_C_ops`: how many tensors both take, and the attributes in its order.
_NMS = {"score_threshold": 0.0, "nms_top_k": -1, "keep_top_k": -1}
_DECAY = {"post_threshold": 0.0, "use_gaussian": False, "gaussian_sigma": 2.0}
_SUCCESSORS: dict[str, tuple[int, dict[str, Any]]] = {
    "multiclass_nms3": (3, {**_NMS, "nms_threshold": 0.3, "normalized": True, "nms_eta": 1.0, "background_label": 0}),
    "matrix_nms": (2, {**_NMS, **_DECAY, "background_label": 0, "normalized": True}),
    "box_coder": (3, {"code_type": "encode_center_size", "box_normalized": True, "axis": 0, "variance": []}),
}


@contextlib.contextmanager
def exclusive_use() -> Iterator[None]:
    """Reserve static mode for this thread. Left to itself, Paddle makes it the mode in which other threads start."""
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
        """Free the model but for its runner: Paddle caches by that object's id, which no later model may get."""
        if (runner := self.run._get_partial_program_layer("forward")) is not None:
            vars(runner).clear()
            _spent_runners.append(runner)


class Program:
    """A static program, to which Paddle calls add operations inside `building`. They must get no tensor or array."""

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
        """Name the outputs, and remove the operations that they do not need."""
        for index, output in enumerate(outputs):
            if any((other.dtype, other.shape) == (output.dtype, output.shape) for other in outputs[:index]):
                # Paddle Inference merges outputs that are computed alike, and then misses one. This sets them apart.
                own = paddle.full([], index, "int64")
                output = paddle.gather(output.unsqueeze(0), own - own)
            paddle._pir_ops.fetch(output, f"output_{index}", index)
        passes = paddle.pir.PassManager()
        passes.add_pass("dead_code_elimination_pass", {})
        passes.run(self._program)
        _copy_shared_operands(self._program.global_block())
        pir.set_insertion_point_to_block_end(self._program.global_block())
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


def _copy_shared_operands(block: Any) -> None:
    """Give a copy of its own to each operation that Paddle Inference would let overwrite a value which others read.

    On its way from a kernel of oneDNN's to a plain one, a value gets a second name for the same memory. The plain
    kernel is that name's last reader, and so runs in place. `assign` is a plain kernel itself, and `scale` is not.
    """
    for operation in block.ops:
        for inner in operation.blocks():
            _copy_shared_operands(inner)
        for value in operation.results() if _runs_in_onednn(operation) else ():
            if not (is_present(value) and value.is_dense_tensor_type() and value.dtype == paddle.float32):
                continue
            readers, copy = value.all_used_ops(), value
            for reader in filter(_may_run_in_place, readers if len(readers) > 1 else ()):
                for operand in (each for each in reader.operands() if each.source().is_same(value)):
                    pir.set_insertion_point_after(copy.get_defining_op())
                    copy = paddle.scale(copy, 1.0, -0.0)  # of the last copy, since equal operations would be merged
                    operand.set_source(copy)


def _may_run_in_place(operation: Any) -> bool:
    return hasattr(paddle._C_ops, f"{_kernel_of(operation)}_") and not _runs_in_onednn(operation)


def _runs_in_onednn(operation: Any) -> bool:
    return _kernel_of(operation) in _onednn_kernels()


def _kernel_of(operation: Any) -> str:
    return str(operation.name().removeprefix("pd_op.").removesuffix("_"))


@functools.cache
def _onednn_kernels() -> frozenset[str]:
    kernels = paddle.base.core._get_registered_phi_kernels()
    return frozenset(name for name, kinds in kernels.items() if any("ONEDNN" in kind for kind in kinds))


def checkpoint() -> Callable[[], None]:
    """A function that removes the operations added to the current block from here on, except parameters."""
    block = pir.get_current_insertion_point().block()
    last = block.back().id() if len(block) else None

    def take_back() -> None:
        while len(block) and block.back().id() != last and block.back().name() != "builtin.parameter":
            block.remove_op(block.back())

    return take_back


def branch(
    condition: Static, if_true: Callable[[], list[Static]], if_false: Callable[[], list[Static]]
) -> list[Static]:
    """Add an `if` operation, whose arms the two functions build."""
    operation = pir.build_if_op(condition)
    for block, build in ((operation.true_block(), if_true), (operation.false_block(), if_false)):
        with block:
            pir.cf_yield(_copies(build()))
    operation.update_output()
    return list(operation.results())


def loop(
    initial: Sequence[Static], shapes: Sequence[list[int]], body: Callable[[list[Static]], tuple[Static, list[Static]]]
) -> list[Static]:
    """Add a `while` operation that runs at least once. `body` gives whether to go on, and the next values."""
    copies = _copies(initial)
    for copy, shape in zip(copies, shapes):  # -1 is any size
        copy.set_type(pir.create_shaped_type(copy.type(), shape))
    operation = pir.build_while_op(paddle.full([1], True, "bool"), copies)
    with operation.body() as block:
        goes_on, values = body(block.args())
        pir.cf_yield([paddle.reshape(goes_on, [1]), *_copies(values)])
    return list(operation.as_operation().results())


def _copies(values: Sequence[Static]) -> list[Static]:
    """Copies to cross a block's border: the executor overwrites what crosses, and leaves it in oneDNN's layout."""
    return [paddle.assign(value) for value in values]


def call_legacy(name: str, args: Sequence[Any]) -> Any:
    """Call the successor of a kernel in `_legacy_C_ops`, which takes its attributes as names followed by values."""
    if name not in _SUCCESSORS:
        raise NotImplementedError("it has no static form")
    return callable_named(f"_C_ops.{name}")(*in_order(name, args))


def in_order(name: str, args: Sequence[Any]) -> list[Any]:
    """The arguments of such a kernel, as its successor takes them."""
    tensors, defaults = _SUCCESSORS[name]
    given = defaults | dict(zip(args[tensors::2], args[tensors + 1 :: 2]))
    return [*args[:tensors], *(given[attribute] for attribute in defaults)]


def is_present(result: Any) -> bool:
    """Whether a call's result is a value, and not the empty one that stands for an output which was not asked for."""
    return isinstance(result, Static) and result.initialized()


def mend_dtype(value: Static, dtype: str) -> None:
    """Declare the true dtype of a value, if it comes from a kernel that misdeclares its results."""
    if (operation := value.get_defining_op()) and operation.name() in _MISDECLARED:
        value.set_type(pir.create_shaped_type(paddle.full([], 0, dtype).type(), value.shape))


def fail() -> None:
    """Add an operation that raises whenever it runs."""
    paddle.static.nn.control_flow.Assert(paddle.full([], False, "bool"))


def share_memory(first: paddle.Tensor, second: paddle.Tensor) -> bool:
    return bool(first._is_shared_buffer_with(second))


def attribute_tables(layer: paddle.nn.Layer) -> list[dict[str, Any]]:
    """The dicts in which a Layer keeps its attributes, parameters aside."""
    return [vars(layer), layer._buffers, layer._sub_layers]
