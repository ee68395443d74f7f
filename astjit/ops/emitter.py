"""Turns what is done to symbolic tensors and numbers into primitive nodes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from astjit.diagnostics.diagnostic import Location
from astjit.ir.dtypes import dtype_named
from astjit.ir.graph import Block, Graph, Node, Return, ScalarType, TensorType, Value
from astjit.ir.primitives import DTYPES, SCALARS
from astjit.ir.rewrite import size_values
from astjit.ops.assumptions import Numbers
from astjit.ops.builder import BUILDER, check
from astjit.ops.scalars import Scalar, Shape, Size, example, same_shape
from astjit.ops.strided_places import Write, updated
from astjit.ops.tensors import Source, Tensor

Predicate = Callable[[Node], bool]


class Emitter:
    """Collects the nodes that decompositions write. They find it in `BUILDER`."""

    def __init__(self, supported: Predicate, is_old_paddle: bool) -> None:
        self.supported = supported
        self.is_old_paddle = is_old_paddle  # 3.2, whose kernels round a few things otherwise
        self.dtype = dtype_named("float32")  # of the call's first recorded result
        self.shape: tuple[int, ...] = ()  # likewise, as it was when recorded
        self.differentiable = False  # whether a recorded result requires a gradient
        self.takes_empty = False  # whether a size that varies may have been recorded as 0
        self.takes_gradients = False  # whether the graph calls `paddle.grad`, which may ask about any tensor in it
        self.numbers = Numbers(self.add)
        self.compute = self.numbers.compute
        self.resolve = self.numbers.resolve
        self.expect = self.numbers.expect
        self.nodes: list[Node] = []  # of the block being built
        self.location: Location | None = None  # of the call that they stand for
        self.grad_enabled = False
        self.renamed_late = False  # whether a computed tensor had to be given new names for its sizes

    @contextmanager
    def building(self) -> Iterator[None]:
        token = BUILDER.set(self)
        try:
            yield
        finally:
            BUILDER.reset(token)

    def check_supported(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            check(node.op in SCALARS or self.supported(node), f"native code lacks this form of `{node.op}`")

    def emit(
        self, op: str, args: Sequence[Any], attributes: dict[str, Any], dtype: str, shape: Shape, detach: bool = False
    ) -> Tensor:
        """Add a primitive that gives a tensor."""
        tensors = [arg for arg in args if type(arg) is Tensor]
        # Paddle treats empty tensors operation by operation, and there is no time to be saved on them.
        # But padding is empty by chance, and nothing to a concatenation.
        unchecked = [x for x in tensors if x.source is None or (x.source.op == "full" and op != "concat")]
        is_padding = op == "full" and not any(isinstance(size, int) and not size for size in shape)
        shapes = (*[shape] * (not is_padding), *(x.shape for x in unchecked))
        check(dtype in DTYPES, "native code lacks its dtype")
        is_filled = (lambda size: isinstance(size, Scalar) or size) if self.takes_empty else example
        check(all(all(map(is_filled, sizes)) for sizes in shapes), "a tensor is empty")
        flows = self.differentiable and not detach and dtype_named(dtype).is_float
        return self.primitive(op, args, attributes, dtype, shape, flows and any(x.requires_grad for x in tensors))

    def item(self, x: Tensor, example: Any) -> Scalar:
        """The one element of a tensor."""
        element = Value(ScalarType(type(example)), example)
        self.add(Node("item", (x.value,), result=element))
        return self.numbers.atom(element)

    def scan(self, step: Callable[[Scalar, Tensor], Tensor], initial: Tensor, count: Size) -> Tensor:
        """`initial`, and each of the `count` states that `step(index, state)` makes of the one before, stacked."""
        index = Value(ScalarType(int), 0)
        state = Value(TensorType(initial.dtype, self.operand(initial.shape), self.differentiable))
        around, mark, self.nodes = self.nodes, self.numbers.mark(), []
        try:
            before = Tensor(state, initial.dtype, initial.shape, self.differentiable)
            after = step(self.numbers.atom(index, natural=True), before)
            check(after.dtype == initial.dtype and same_shape(after.shape, initial.shape), "its state changes its type")
            body = Block(self.nodes, Return(0, (self.operand(after),)))
            self.check_supported(body.nodes)
        finally:
            self.nodes = around
            self.numbers.forget_since(mark)
        made = [value for node in body.nodes for value in node.results]
        read = [value for node in body.nodes for value in node.operands] + [after.value]
        sizes = [size for value in (state, *read, *made) for size in size_values(value)]
        inner = {index, state, *made}
        captured = [value for value in dict.fromkeys((*read, *sizes)) if value not in inner]
        attributes = {"step": Graph([index, state, *captured], body, "step")}
        shape = (count + 1, *initial.shape)
        return self.primitive("scan", [initial, count, *captured], attributes, initial.dtype, shape, after.needs_grad)

    def overwrite(self, given: Value, version: Tensor, write: Write) -> Tensor:
        """The next version of an input, after a write into a view of its latest."""
        result, node = updated(version, write), self.nodes[-1]
        node.args, node.writes = (version.value, *node.args[1:]), (given,)  # the version itself, and not `renamed`
        return result

    def primitive(
        self, op: str, args: Sequence[Any], attributes: dict[str, Any], dtype: str, shape: Shape, requires_grad: bool
    ) -> Tensor:
        """Add a node without the checks of `emit`."""
        result = Value(TensorType(dtype, self.operand(tuple(shape)), requires_grad))
        keywords = {name: self.operand(attribute) for name, attribute in attributes.items()}
        self.add(Node(op, tuple(map(self.operand, args)), keywords, result))
        tensor = Tensor(result, dtype, shape, requires_grad)
        tensor.source = Source(op, args, attributes)
        return tensor

    def operand(self, term: Any) -> Any:
        if isinstance(term, Tensor):
            return self.renamed(term)
        if isinstance(term, tuple):
            return tuple([item if type(item) is int else self.operand(item) for item in term])
        return self.numbers.argument(term) if isinstance(term, Scalar) else term

    def renamed(self, tensor: Tensor) -> Value:
        """The tensor's Value, reshaped where a size has since been found equal to another, whose name it takes."""
        value: Value = tensor.value
        shape = tensor.shape
        for axis, size in enumerate(value.tensor.shape):
            if type(size) is int:
                continue
            current = self.numbers.argument(shape[axis])
            if current is not size:
                # One axis at a time, so that a back end sees at once that no element moves.
                sizes = (*value.tensor.shape[:axis], current, *value.tensor.shape[axis + 1 :])
                self.renamed_late |= tensor.source is not None
                source, value = value, Value(TensorType(tensor.dtype, sizes, tensor.needs_grad))
                self.add(Node("reshape", (source,), result=value))
        return value

    def add(self, node: Node) -> None:
        node.location, node.grad_enabled = self.location, self.grad_enabled
        self.nodes.append(node)
