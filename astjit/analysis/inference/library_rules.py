"""The types of operators, attributes, subscripts and calls, for everything that is not the user's own code."""

import sys
from types import NoneType

import gast

from astjit.analysis.inference import numpy_rules
from astjit.analysis.inference.lattice import (
    A_NUMBER,
    A_TENSOR,
    BOOL,
    FLOAT,
    INT,
    NEVER,
    NONE,
    NUMBER,
    SLICE,
    STR,
    TENSOR,
    UNKNOWN,
    Arguments,
    Array,
    Atom,
    Container,
    Made,
    Member,
    Named,
    Plain,
    Type,
    constant,
    container,
    each,
    join,
    literal,
    only,
    record,
    single,
    without_values,
)

# The packages that inference knows by their names, and never reads.
LIBRARIES = frozenset({"astjit", "cv2", "numpy", "paddle", "scipy", *sys.stdlib_module_names}) - {"__main__"}

# Functions of `paddle`, of `paddle.nn.functional` and methods of Tensor that give one tensor, whatever they are given.
GIVES_A_TENSOR = frozenset(
    """abs acos adaptive_avg_pool1d adaptive_avg_pool2d add add_n addmm affine_grid all allclose amax amin any arange
    argmax argmin argsort asin assign astype atan atan2 avg_pool1d avg_pool2d batch_norm bernoulli binary_cross_entropy
    binary_cross_entropy_with_logits bincount bitwise_and bitwise_not bitwise_or bitwise_xor bmm broadcast_to cast ceil
    clamp clip clone concat contiguous conv1d conv2d conv2d_transpose conv3d cos cosh cosine_similarity cpu
    create_parameter cross cross_entropy cumprod cumsum detach diag diagonal divide dot dropout dropout2d elu
    embedding empty empty_like equal_all erf exp expand expand_as expm1 eye flatten flip floor floor_divide fmax fmin
    full full_like gather gather_nd gelu greater_equal greater_than grid_sample hardsigmoid hardswish hardtanh
    index_sample index_select interpolate isclose isfinite isinf isnan kl_div l1_loss layer_norm leaky_relu lerp
    less_equal less_than linear linspace log log10 log1p log2 log_sigmoid log_softmax logical_and logical_not logical_or
    logical_xor logsumexp masked_fill masked_select matmul max maximum mean min minimum mish mm mod moveaxis mse_loss
    multinomial multiply mv nan_to_num neg nll_loss norm normal normalize not_equal one_hot ones ones_like outer pad
    permute pixel_shuffle pow prelu prod put_along_axis rand randint randn randperm reciprocal relu relu6 remainder
    repeat_interleave reshape roll round rsqrt scale scatter scatter_nd scatter_nd_add searchsorted selu shape sigmoid
    sign silu sin sinh slice smooth_l1_loss softmax softplus sort sqrt square squeeze stack std subtract sum swish t
    take_along_axis tan tanh tile to_tensor transpose tril triu trunc unfold uniform unsqueeze upsample var zeros
    zeros_like""".split()
)
_GIVES_TENSORS = "chunk meshgrid split unbind unstack".split()
_TENSOR_LAYERS = frozenset(
    """AdaptiveAvgPool1D AdaptiveAvgPool2D AvgPool1D AvgPool2D BCELoss BCEWithLogitsLoss BatchNorm BatchNorm1D
    BatchNorm2D BatchNorm3D Conv1D Conv2D Conv2DTranspose Conv3D CrossEntropyLoss Dropout Dropout2D ELU Embedding
    Flatten GELU GroupNorm Hardsigmoid Hardswish InstanceNorm2D L1Loss LayerNorm LeakyReLU Linear LogSoftmax MSELoss
    Mish PReLU Pad2D PixelShuffle ReLU ReLU6 Sigmoid Silu SmoothL1Loss Softmax Softplus Swish SyncBatchNorm Tanh
    Upsample""".split()
)
_CONSTANTS = {
    "numpy.newaxis": NONE,
    **{f"{module}.{name}": FLOAT for module in ("numpy", "math") for name in ("pi", "e", "inf", "nan")},
}
_RESULTS = {
    **dict.fromkeys("builtins.int builtins.len builtins.ord math.ceil math.floor random.randint".split(), INT),
    **dict.fromkeys("builtins.float math.cos math.exp math.log math.pow math.sin math.sqrt".split(), FLOAT),
    **dict.fromkeys("random.random time.perf_counter time.time".split(), FLOAT),
    **dict.fromkeys("builtins.bool builtins.callable builtins.hasattr builtins.isinstance".split(), BOOL),
    **dict.fromkeys("builtins.format builtins.repr builtins.str".split(), STR),
    "builtins.dict": container("dict"),
    "builtins.open": only(Made("io.IOBase")),
    "builtins.print": NONE,
    "builtins.range": container("iterable", INT),
    "builtins.slice": SLICE,
    "logging.getLogger": only(Made("logging.Logger")),
    **dict.fromkeys("paddle.in_dynamic_mode paddle.framework.in_dynamic_mode".split(), literal(True)),
    "paddle.topk": record("tuple", (TENSOR, TENSOR)),
    "scipy.optimize.linear_sum_assignment": record("tuple", [only(Array(1, exact=True))] * 2),
    "scipy.spatial.distance.cdist": only(Array(2, exact=True)),
}
_CLASSES = {
    "paddle.Tensor": TENSOR,
    "numpy.ndarray": only(Array(presumed=True)),
    "numpy.typing.NDArray": only(Array(presumed=True)),
    "numpy.random.Generator": only(numpy_rules.STREAM),
    "numpy.random.RandomState": only(numpy_rules.STREAM),
    "builtins.bool": BOOL,
    "builtins.int": INT,
    "builtins.float": FLOAT,
    "builtins.str": STR,
    "types.NoneType": NONE,
    **{f"builtins.{kind}": container(kind) for kind in ("dict", "list", "set", "tuple")},
    **{f"numpy.{kind}": NUMBER for kind in "float32 float64 floating generic int32 int64 integer number".split()},
}
COMPARISONS = (gast.Eq, gast.NotEq, gast.Lt, gast.LtE, gast.Gt, gast.GtE)


def instance_of(class_: Atom | None) -> Type:
    """The type of a library class's instances. `int` admits a bool and `float` a `np.float64`, which act alike."""
    return _CLASSES.get(class_.path, UNKNOWN) if isinstance(class_, Named) else UNKNOWN


def is_known(path: str) -> bool:
    """Whether the library surely has this name."""
    module, _, name = path.rpartition(".")
    if module == "paddle.nn":
        return name in _TENSOR_LAYERS or name == "Layer"
    return path in _RESULTS or path in _CONSTANTS or numpy_rules.is_known(path.removeprefix("numpy."))


def attribute(owner: Atom, name: str) -> Type:
    if isinstance(owner, Named):
        path = f"{owner.path}.{name}"
        return _CONSTANTS.get(path) or only(Named(path))
    if isinstance(owner, Array):
        return numpy_rules.attribute(owner, name)
    if owner == A_TENSOR:
        if name in ("T", "mT", "data", "grad"):
            return TENSOR | NONE if name == "grad" else TENSOR
        if name in ("shape", "ndim"):
            return INT if name == "ndim" else container("iterable", INT)
    if owner == A_TENSOR or isinstance(owner, Made | Container | Plain):
        return only(Member(owner, name))
    return owner.attribute(name)


def call(callee: Atom, arguments: Arguments) -> Type:
    if isinstance(callee, Named):
        return _function(callee.path, arguments)
    if isinstance(callee, Member):
        return _method(callee.owner, callee.name, arguments)
    is_layer = isinstance(callee, Made) and callee.path.startswith("paddle.nn.")
    return TENSOR if is_layer and str(callee) in _TENSOR_LAYERS else UNKNOWN


def _function(path: str, arguments: Arguments) -> Type:
    if path in _RESULTS:
        return _RESULTS[path]
    module, _, name = path.rpartition(".")
    if path.startswith("numpy."):
        return numpy_rules.result(path.removeprefix("numpy."), arguments)
    if module in ("paddle", "paddle.nn.functional", "paddle.tensor"):
        return _paddle(name, arguments)
    if module in ("paddle.nn", "paddle.optimizer") and name[0].isupper():
        parts = each(join(*arguments.positional), _layers) if name in ("LayerList", "Sequential") else NEVER
        return only(Made(path, parts))
    if path == "random.Random":
        return only(Made(path))
    return _builtin(name, arguments) if module == "builtins" else UNKNOWN


def _layers(atom: Atom) -> Type:
    if isinstance(atom, Container):
        return each(atom.element, _layers)
    return atom.parts if isinstance(atom, Made) else NEVER if isinstance(atom, Plain) else only(atom)


def _paddle(name: str, arguments: Arguments) -> Type:
    if name in GIVES_A_TENSOR or (name == "where" and len(arguments.all()) == 3):
        return TENSOR
    return container("list", TENSOR) if name in _GIVES_TENSORS else UNKNOWN


def _builtin(name: str, arguments: Arguments) -> Type:
    if arguments.open or not arguments.positional:
        return container(name) if name in ("list", "set", "tuple") else UNKNOWN
    first = arguments.positional[0]
    if name in ("list", "set", "tuple", "sorted", "reversed", "iter"):
        return container({"sorted": "list", "reversed": "iterable", "iter": "iterable"}.get(name, name), element(first))
    if name == "enumerate":
        return container("iterable", record("tuple", (INT, element(first))))
    if name == "zip":
        return container("iterable", record("tuple", map(element, arguments.positional)))
    if name == "next":
        return join(element(first), *arguments.positional[1:])
    if name in ("min", "max") and not arguments.keywords:
        return without_values(join(*arguments.positional) if len(arguments.positional) > 1 else element(first))
    return unary(first) if name == "abs" else UNKNOWN


def _method(owner: Atom, name: str, arguments: Arguments) -> Type:
    if owner == A_TENSOR:
        if name == "numpy":
            return only(Array(presumed=True))
        if name == "item":
            return BOOL | INT | FLOAT | only(Plain(complex))
        return _RESULTS["paddle.topk"] if name == "topk" else _paddle(name, arguments.after(TENSOR))
    if isinstance(owner, Array):
        return numpy_rules.method_result(owner, name, arguments)
    if owner == numpy_rules.STREAM:
        return numpy_rules.draw(name, arguments)
    if isinstance(owner, Made) and owner.path.startswith("paddle.nn."):
        if name in ("add_parameter", "add_sublayer"):
            return arguments.get(1, name.removeprefix("add_")) or UNKNOWN
        return TENSOR if name == "create_parameter" else UNKNOWN
    if isinstance(owner, Container) and owner.kind == "dict":
        if name == "get":
            return join(owner.element, arguments.get(1) or NONE)
        if name in ("values", "items"):
            item = record("tuple", (UNKNOWN, owner.element)) if name == "items" else owner.element
            return container("iterable", item)
    return STR if isinstance(owner, Plain) and owner.kind is str and name in ("format", "join") else UNKNOWN


def _is_scalar(atom: Atom) -> bool:
    return isinstance(atom, Plain) and atom.kind in (bool, int, float, complex)


def unary(operand: Type) -> Type:
    """The type of `-x`, `+x`, `~x` and `abs(x)`."""

    def rule(atom: Atom) -> Type:
        if isinstance(atom, Plain) and atom.kind in (bool, int, float):
            return FLOAT if atom.kind is float else INT
        if isinstance(atom, Array):
            return numpy_rules.broadcast([only(atom)])
        return only(atom) if atom in (A_TENSOR, A_NUMBER) else UNKNOWN

    return each(operand, rule)


def binary(operator: gast.AST, left: Type, right: Type) -> Type:
    """The type of an arithmetic operator or of a comparison of values."""
    return each(left, lambda a: each(right, lambda b: _binary(operator, a, b)))


def _binary(operator: gast.AST, a: Atom, b: Atom) -> Type:
    comparing = isinstance(operator, COMPARISONS)
    if any(isinstance(atom, Plain) and atom.kind is NoneType for atom in (a, b)):
        return UNKNOWN if comparing or not (_is_numeric(a) or _is_numeric(b)) else NEVER
    if a == A_TENSOR:
        return TENSOR if _is_numeric(b) or not comparing else UNKNOWN
    if b == A_TENSOR:
        return TENSOR if _is_numeric(a) else UNKNOWN
    if isinstance(a, Plain) and isinstance(b, Plain):
        return BOOL if comparing else _arithmetic(operator, a.kind, b.kind)
    listed = [isinstance(atom, Container) and atom.kind in ("list", "tuple") for atom in (a, b)]
    arrays = any(isinstance(atom, Array) and atom.sure for atom in (a, b))
    if all(_is_numeric(atom) or (is_list and arrays) for atom, is_list in zip((a, b), listed)):
        if isinstance(operator, gast.MatMult):
            return numpy_rules.product(only(a), only(b))
        return numpy_rules.broadcast([only(a), only(b)])
    if isinstance(a, Container) and listed[0]:
        if isinstance(operator, gast.Add) and isinstance(b, Container):
            return container(a.kind, join(a.element, b.element))
        if isinstance(operator, gast.Mult) and _is_scalar(b):
            return container(a.kind, a.element)
    return UNKNOWN


def _is_numeric(atom: Atom) -> bool:
    return atom in (A_TENSOR, A_NUMBER) or isinstance(atom, Array) or _is_scalar(atom)


def _arithmetic(operator: gast.AST, a: type, b: type) -> Type:
    if not {a, b} <= {bool, int, float}:
        return STR if a is str else UNKNOWN
    if isinstance(operator, gast.Pow):
        return (FLOAT if a is float else INT | FLOAT) if b is not float else FLOAT | only(Plain(complex))
    if float in (a, b) or isinstance(operator, gast.Div):
        return FLOAT
    return INT | BOOL if a is b is bool else INT


def subscript(owner: Type, index: Type) -> Type:
    key = constant(index)

    def rule(atom: Atom) -> Type:
        if atom == A_TENSOR:
            return UNKNOWN if isinstance(key, str) else TENSOR
        if isinstance(atom, Array):
            return numpy_rules.indexed(atom, index)
        if isinstance(atom, Made) and str(atom) in ("LayerList", "Sequential", "Layer"):
            return only(Made("paddle.nn.Layer", atom.parts))
        if not isinstance(atom, Container):
            return UNKNOWN
        if atom.kind == "dict":
            return atom.items[atom.keys.index(key)] if atom.items and atom.keys and key in atom.keys else atom.element
        if atom.items and isinstance(key, int) and -len(atom.items) <= key < len(atom.items):
            return atom.items[key]
        if index == SLICE:
            return container(atom.kind, atom.element)
        position = single(index)
        return atom.element if position is not None and _is_numeric(position) else UNKNOWN

    return each(owner, rule)


def element(iterable: Type) -> Type:
    """The type of what iteration gives."""

    def rule(atom: Atom) -> Type:
        if isinstance(atom, Container):
            return UNKNOWN if atom.kind == "dict" else atom.element
        return subscript(only(atom), INT)

    return each(iterable, rule)
