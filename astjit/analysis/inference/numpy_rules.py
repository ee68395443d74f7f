"""What NumPy's functions, methods and indexing give: above all, whether it is an array or a number."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from types import EllipsisType, NoneType

from astjit.analysis.inference.lattice import (
    A_NUMBER,
    A_TENSOR,
    FLOAT,
    INT,
    NONE,
    NUMBER,
    UNKNOWN,
    Arguments,
    Array,
    Atom,
    Container,
    Made,
    Member,
    Plain,
    Type,
    constant,
    container,
    each,
    only,
    record,
    single,
)

ARRAY_OR_NUMBER = only(Array(sure=False))
STREAM = Made("numpy.random.Generator")
_NO_AXES = Array(0, exact=True)
_VECTOR = only(Array(1, exact=True))

_UNARY = """abs absolute arccos arccosh arcsin arcsinh arctan arctanh bool_ cbrt ceil cos cosh deg2rad degrees exp exp2
    expm1 fabs float16 float32 float64 floor int16 int32 int64 int8 invert isfinite isinf isnan log log10 log1p log2
    logical_not negative rad2deg radians reciprocal rint sign sin sinh sqrt square tan tanh trunc uint16 uint32 uint64
    uint8"""
_BINARY = """add arctan2 around bitwise_and bitwise_or bitwise_xor copysign divide equal floor_divide fmax fmin fmod gcd
    greater greater_equal hypot lcm less less_equal logaddexp logical_and logical_or logical_xor maximum minimum mod
    multiply not_equal power remainder round subtract true_divide"""

# How many operands each takes. One more argument is `out`.
ELEMENTWISE = dict.fromkeys(_UNARY.split(), 1) | dict.fromkeys(_BINARY.split(), 2) | {"clip": 3}
_REDUCTIONS = "all amax amin any argmax argmin max mean median min nanmax nanmean nanmin nansum prod ptp std sum var"

# Given anything but their own kind, these call its method of the same name: `np.sum(tensor)` is a tensor.
DELEGATING = (
    f"{_REDUCTIONS} argpartition argsort around clip cumprod cumsum moveaxis nonzero repeat reshape round squeeze "
    "swapaxes take transpose"
).split()

# The position of `size` in each draw.
_DRAWS = {
    **dict.fromkeys("random random_sample ranf sample standard_cauchy standard_exponential standard_normal".split(), 0),
    **dict.fromkeys("chisquare choice exponential geometric poisson rayleigh standard_gamma standard_t".split(), 1),
    **dict.fromkeys("beta binomial gamma gumbel integers laplace logistic lognormal normal randint uniform".split(), 2),
}

Rule = Callable[[Arguments], Type]
_RULES: dict[str, Rule] = {}


def result(name: str, arguments: Arguments) -> Type:
    """The type of `numpy.<name>(...)`."""
    if name.startswith("random."):
        return draw(name.removeprefix("random."), arguments)
    if name in DELEGATING and not _is_host_data(arguments.get(0, "a")):
        return UNKNOWN
    if name not in _RULES or writes_out(name, arguments):
        return UNKNOWN
    return _RULES[name](arguments)


def is_known(name: str) -> bool:
    return name in _RULES or name in ("random", "random.rand", "random.randn") or name.partition("random.")[2] in _DRAWS


def writes_out(name: str, arguments: Arguments) -> bool:
    """Whether the call is given an array to write into."""
    return "out" in arguments.keywords or (name in ELEMENTWISE and len(arguments.positional) > ELEMENTWISE[name])


def makes_arrays(name: str) -> bool:
    """Whether the function is known, and of no use on mere numbers."""
    return name in _RULES and name not in ELEMENTWISE and name not in _REDUCTIONS.split() and name not in _MAY_BE_SCALAR


def method_result(array: Array, name: str, arguments: Arguments) -> Type:
    if name in ("astype", "copy"):
        return only(array)
    if name == "flatten":
        return _VECTOR
    if name == "tolist" and array.rank:
        return container("list")
    if name == "reshape" and len(arguments.positional) > 1:
        return only(Array(len(arguments.positional), exact=not arguments.open))
    if name in ("dot", "ravel") or name in DELEGATING:
        return result(name, arguments.after(only(array)))
    return UNKNOWN


def attribute(array: Array, name: str) -> Type:
    if name in ("T", "real", "imag"):
        return only(array)
    if name == "shape":
        return record("tuple", [INT] * array.rank) if array.exact else container("tuple", INT)
    return INT if name in ("ndim", "size", "nbytes", "itemsize") else only(Member(array, name))


def draw(name: str, arguments: Arguments) -> Type:
    """The type of a call into `numpy.random`, or of a method of one of its generators."""
    if name in ("default_rng", "RandomState", "Generator"):
        return only(STREAM)
    if name in ("rand", "randn"):
        count = len(arguments.positional)
        if not count:
            return only(Array(sure=False, presumed=True)) | FLOAT if arguments.open else FLOAT
        return only(Array(count, exact=not arguments.open))
    if name in ("permutation", "dirichlet", "multinomial", "multivariate_normal"):
        return only(Array(1))
    if name not in _DRAWS:
        return UNKNOWN
    size = arguments.get(_DRAWS[name], "size")
    if size is not None and size != NONE:
        shaped = _of_shape(size)
        if name == "choice":  # it may pick whole rows
            shaped = replace(shaped, exact=False)
        return only(shaped) if (all(map(_is_shape, size)) and name != "choice") or shaped.rank else UNKNOWN
    if name == "choice":
        return UNKNOWN
    drawn = broadcast(arguments.positional[: _DRAWS[name]])
    if arguments.keywords and drawn == NUMBER:
        drawn = broadcast(value for key, value in arguments.keywords.items() if key not in ("dtype", "size"))
    if drawn == NUMBER:
        return INT | NUMBER if name in ("binomial", "geometric", "integers", "poisson", "randint") else FLOAT
    return drawn if as_array(drawn).rank else UNKNOWN


def as_array(type_: Type | None) -> Array:
    """What `np.asarray` makes of a value."""
    merged = single(each(type_ or UNKNOWN, lambda atom: only(_as_array(atom))))
    assert isinstance(merged, Array)
    return merged


def _as_array(atom: Atom) -> Array:
    if isinstance(atom, Array):
        return replace(atom, sure=True)
    if atom == A_NUMBER or isinstance(atom, Plain):
        return _NO_AXES
    if isinstance(atom, Container) and atom.kind in ("list", "tuple"):
        inner = as_array(atom.element)
        if not atom.items:  # it may be empty
            return Array(1, exact=atom.items == () or inner == _NO_AXES)
        return Array(inner.rank + 1, inner.exact)
    return Array(presumed=atom == A_TENSOR)


def broadcast(operands: Iterable[Type]) -> Type:
    """The type of an elementwise function of these."""
    arrays = [as_array(operand) for operand in operands]
    rank = max((array.rank for array in arrays), default=0)
    return _computed(rank, all(array.exact for array in arrays), any(array.presumed for array in arrays))


def _computed(rank: int, exact: bool, presumed: bool = False) -> Type:
    if rank > 0:
        return only(Array(rank, exact))
    return NUMBER if exact else only(Array(sure=False, presumed=presumed))


def product(left: Type, right: Type) -> Type:
    """The type of `left @ right`."""
    a, b = as_array(left), as_array(right)
    if a.exact and b.exact and a.rank == b.rank == 1:
        return NUMBER
    return only(Array(min(2, max(a.rank + b.rank - 2, 1)))) if max(a.rank, b.rank) > 1 else ARRAY_OR_NUMBER


def indexed(array: Array, index: Type) -> Type:
    """The type of `array[index]`."""
    whole = single(index)
    parts = whole.items if isinstance(whole, Container) and whole.kind == "tuple" else (index,)
    if parts is None:
        return ARRAY_OR_NUMBER
    kinds = [_index_kind(part) for part in parts]
    slices, added, dropped = kinds.count(slice), kinds.count(NoneType), kinds.count(int)
    if Array in kinds or None in kinds:
        return _computed(max(slices + added, Array in kinds), exact=False)
    rank = max(array.rank - dropped, slices) + added
    if EllipsisType in kinds and not rank:
        return only(Array(0, array.exact))
    return _computed(rank, array.exact)


def _index_kind(part: Type) -> type | None:
    if part == NUMBER:  # it may be a NumPy bool, which adds an axis
        return None
    atom = single(part)
    if isinstance(atom, Plain):
        return atom.kind if atom.kind in (int, slice, NoneType, EllipsisType) else None
    return Array if isinstance(atom, Array | Container) and as_array(part).rank else None


def _is_host_data(type_: Type | None) -> bool:
    return all(atom == A_NUMBER or isinstance(atom, Array | Plain | Container) for atom in type_ or UNKNOWN)


def _is_shape(atom: Atom) -> bool:
    return atom == A_NUMBER or isinstance(atom, Container) or (isinstance(atom, Plain) and atom.kind is int)


def _of_shape(shape: Type | None) -> Array:
    def rank(atom: Atom) -> Type:
        if isinstance(atom, Container) and atom.items is not None:
            return only(Array(len(atom.items), exact=True))
        return _VECTOR if _is_shape(atom) and not isinstance(atom, Container) else only(Array(presumed=True))

    return as_array(each(shape or UNKNOWN, rank))


def _elementwise(arguments: Arguments) -> Type:
    operands = [*arguments.positional, *(value for key, value in arguments.keywords.items() if key != "dtype")]
    return broadcast([*operands, UNKNOWN] if arguments.open else operands)


def _reduction(arguments: Arguments, axis_position: int = 1) -> Type:
    array, axis = as_array(arguments.get(0, "a")), arguments.get(axis_position, "axis")
    keepdims = arguments.get(None, "keepdims")
    if len(arguments.positional) > axis_position + 1:
        return ARRAY_OR_NUMBER
    if keepdims is not None and constant(keepdims) is not False:
        return broadcast([only(array)]) if constant(keepdims) else ARRAY_OR_NUMBER
    if axis is None or axis == NONE:
        return NUMBER
    return _computed(array.rank - 1, array.exact) if _index_kind(axis) is int else ARRAY_OR_NUMBER


def _converted(arguments: Arguments) -> Type:
    array = as_array(arguments.get(0, "object"))
    if arguments.get(None, "shape") is not None:
        return only(Array())
    ndmin = arguments.get(None, "ndmin")
    return only(array if ndmin is None else replace(array, exact=False))


def _where(arguments: Arguments) -> Type:
    if arguments.open:
        return UNKNOWN
    return container("tuple", _VECTOR) if len(arguments.positional) == 1 else only(as_array(_elementwise(arguments)))


def _unique(arguments: Arguments) -> Type:
    flags = [arguments.get(i, f"return_{name}") for i, name in enumerate(("index", "inverse", "counts"), 1)]
    if any(constant(flag) for flag in flags):
        return container("tuple", only(Array(presumed=True)))
    return only(Array(1)) if all(flag is None for flag in flags) else UNKNOWN


def _deeper(arguments: Arguments) -> Type:
    return only(Array(as_array(arguments.get(0, "a")).rank + (_index_kind(arguments.get(1, "axis") or UNKNOWN) is int)))


def _joined(extra_axes: int) -> Rule:
    def rule(arguments: Arguments) -> Type:
        axis = arguments.get(1, "axis")
        if axis is not None and _index_kind(axis) is not int:
            return only(Array(1))
        parts = arguments.get(0, "arrays") or UNKNOWN
        part = as_array(each(parts, lambda atom: atom.element if isinstance(atom, Container) else UNKNOWN))
        return only(Array(max(part.rank + extra_axes, 1), part.exact))

    return rule


def _reshaped(arguments: Arguments) -> Type:
    array = _of_shape(arguments.get(1, "shape"))
    if len(arguments.positional) > 1 and arguments.open:
        array = replace(array, exact=False)
    return _or_number(array)


def _or_number(array: Array) -> Type:
    """The array, or perhaps a NumPy number if it may lack axes: a number has such methods too, and stays a number."""
    return only(array if array.rank else Array(sure=False, presumed=array.presumed))


def _pieces(arguments: Arguments) -> Type:
    return container("list", only(Array(1)) if _is_host_data(arguments.get(0, "ary")) else UNKNOWN)


def _declare(names: str, rule: Rule | Type) -> None:
    _RULES.update(dict.fromkeys(names.split(), rule if callable(rule) else lambda arguments: rule))


_MAY_BE_SCALAR = ("dot", "interp", "linalg.norm", "percentile", "quantile", "searchsorted", "take", "where", "squeeze")
_declare(" ".join(ELEMENTWISE), _elementwise)
_declare(_REDUCTIONS, _reduction)
_declare("linalg.norm", lambda arguments: _reduction(arguments, 2))
_declare("empty full ones zeros", lambda arguments: only(_of_shape(arguments.get(0, "shape"))))
_declare("broadcast_to", lambda arguments: only(_of_shape(arguments.get(1, "shape"))))
_declare("array asarray copy empty_like full_like ones_like zeros_like", _converted)
_declare("flip moveaxis roll swapaxes transpose", lambda arguments: _or_number(as_array(arguments.get(0, "a"))))
_declare("arange bartlett bincount blackman convolve flatnonzero fromiter hamming hanning ravel", _VECTOR)
_declare("argwhere eye identity outer tri", only(Array(2, exact=True)))
_declare("column_stack dstack linalg.inv linalg.pinv tril triu vstack", only(Array(2)))
_declare(
    """append argpartition argsort ascontiguousarray cumprod cumsum delete diag fft.fft fft.ifft fft.irfft fft.rfft
    hstack insert intersect1d linalg.solve logspace partition repeat setdiff1d sort take_along_axis union1d""",
    only(Array(1)),
)
_declare("isin pad tile", only(Array(presumed=True)))
_declare("linspace", lambda arguments: only(Array(1)) if arguments.get(4, "retstep") is None else UNKNOWN)
_declare("einsum interp linalg.det percentile quantile searchsorted squeeze take trace", ARRAY_OR_NUMBER)
_declare("dot matmul", lambda arguments: product(arguments.get(0) or UNKNOWN, arguments.get(1) or UNKNOWN))
_declare("nonzero", container("tuple", _VECTOR))
_declare("meshgrid", container("tuple", only(Array(1))))
_declare("array_split hsplit split vsplit", _pieces)
_declare("concatenate", _joined(0))
_declare("stack", _joined(1))
_declare("expand_dims", _deeper)
_declare("reshape", _reshaped)
_declare("unique", _unique)
_declare("where", _where)
