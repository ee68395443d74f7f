"""Vector versions of the elementary functions, good to a few units in the last place.

Each reduces its argument to a short interval and sums a series there. They rely on comparisons being false for NaN,
which lets a NaN pass every clamp and come out at the end.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from astjit.targets.cpu.llvm import target
from astjit.targets.cpu.llvm.registers import Operand, Register, Variable


@dataclass(frozen=True)
class _Format:
    fraction_bits: int
    bias: int
    exp_series: tuple[float, ...]  # (exp(r) - 1 - r) / r**2, where abs(r) <= log(2) / 2
    log_terms: int
    sine_terms: int
    atan_terms: int
    ln2: tuple[float, float]  # both positive; the first is short enough for its multiples to be exact

    @property
    def rounder(self) -> float:
        """Adding this rounds to an integer, and leaves that integer in the low bits."""
        return 1.5 * 2.0**self.fraction_bits


# The float32 coefficients here are minimax fits for relative error; the rest are Taylor's.
_SHORT_EXP = (0.49999994, 0.16666521, 0.04166839, 0.008368711, 0.001381461)
_LONG_EXP = tuple(1 / math.factorial(k) for k in range(2, 14))
_TANH_NUMERATOR = (1.0, 0.1338398, 0.003498996, 2.0661262e-05, 1.341982e-08)
_TANH_DENOMINATOR = (1.0, 0.467173, 0.025890207, 0.00032910382, 7.804729e-07)
_TANH_SATURATES = 9.0
# log2(erfc(x)) / x, for the error of erf; and (2**r - 1) / r, where abs(r) <= 1 / 2
_ERFC_EXPONENT = (
    -1.627907,
    -0.9184447,
    -0.14832158,
    0.027852297,
    -2.6529454e-4,
    -1.8279928e-3,
    5.5727747e-4,
    -5.9741396e-5,
)
_POWER_OF_TWO = (0.6931472, 0.2402265, 0.05550367, 0.009618065, 0.0013387565, 0.00015461823)

_FORMATS = {
    "float32": _Format(23, 127, _SHORT_EXP, 4, 5, 9, (22713 / 32768, math.log(2) - 22713 / 32768)),
    "float64": _Format(52, 1023, _LONG_EXP, 10, 9, 20, (0.6931471803691238, 1.9082149292705877e-10)),
}


class _Reduction(NamedTuple):
    half_pi: tuple[float, ...]  # in parts, each rounded down
    largest: float  # of the angles for which those are long enough


# Full parts serve only where a multiply-add rounds once. Elsewhere the first two have 33 bits, so multiples are exact.
_FUSED_REDUCTIONS = {
    "float32": _Reduction((1.570796251296997, 7.549789415861596e-08, 5.390302529957765e-15), 2.0**19),
    "float64": _Reduction((1.5707963267948966, 6.123233995736765e-17, 1.0828566739219139e-32), 2.0**44),
}
_UNFUSED_REDUCTION = _Reduction((1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21), 2.0**19)
_TWO_OVER_PI = (0xA2F983, 0x6E4E44, 0x1529FC, 0x2757D1, 0xF534DD, 0xC0DB62, 0x95993C, 0x439041)  # 24 bits at a time
_ERF_SATURATES = 4.0
_POWER_SATURATES = 110.0  # the logarithm of a result beyond which float32 has only 0 and infinity


def _multiply_add(a: Register, b: Operand, c: Operand) -> Register:
    return a.intrinsic("fmuladd", b, c)


def _polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    """Horner's rule, on coefficients with the lowest power first."""
    total = _multiply_add(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = _multiply_add(total, x, coefficient)
    return total


def _at_most(x: Register, limit: float) -> Register:
    return (x > limit).select(limit, x)


def _clamped(x: Register, limit: float) -> Register:
    x = _at_most(x, limit)
    return (x < -limit).select(-limit, x)


def _split_exponential(x: Register) -> tuple[Register, Register]:
    """`r`, and an integer to add to a float's bits, such that adding it to those of exp(r) gives exp(x)."""
    form = _FORMATS[x.dtype]
    shifted = _multiply_add(x, 1 / math.log(2), form.rounder)
    n = shifted - form.rounder
    r = _multiply_add(n, -form.ln2[1], _multiply_add(n, -form.ln2[0], x))
    return r, shifted.reinterpret().apply("shl", form.fraction_bits)


def _scaled(x: Register, exponent_bits: Register) -> Register:
    return (x.reinterpret() + exponent_bits).reinterpret()


def exp(x: Register) -> Register:
    form = _FORMATS[x.dtype]
    limit = (form.bias + form.fraction_bits + 3) * math.log(2)
    underflows = x < -limit
    # Products that underflow are slow on many CPUs, and masked attention scores would be full of them.
    r, exponent_bits = _split_exponential(underflows.select(0.0, _at_most(x, limit)))
    # Scaling in two steps reaches both infinity and the subnormal numbers.
    large, small = (x.code.constant(2.0**power, x.dtype) for power in (64, -64))
    is_negative = exponent_bits < 0
    first = _scaled(is_negative.select(large, small), exponent_bits)
    second = underflows.select(0.0, is_negative.select(small, large))
    return _polynomial(r, (1.0, 1.0, *form.exp_series)) * first * second


def moderate_exp(x: Register) -> Register:
    """`exp` where its result is a normal number, or NaN."""
    r, exponent_bits = _split_exponential(x)
    scale = _scaled(x.code.constant(1.0, x.dtype), exponent_bits)
    return _polynomial(r, (1.0, 1.0, *_FORMATS[x.dtype].exp_series)) * scale


def one_plus_exp(x: Register) -> Register:
    """The sigmoid's denominator, in half the instructions of `exp`: beside 1, nothing that underflows shows."""
    form = _FORMATS[x.dtype]
    x = _at_most(x, (form.bias + 1.25) * math.log(2))
    x = (x < -form.fraction_bits).select(-form.fraction_bits, x)
    # The sum leaves the exponent of half the scale at its low end, so only the last step can overflow.
    rounder = form.rounder + form.bias - 1
    shifted = _multiply_add(x, 1 / math.log(2), rounder)
    n = shifted - rounder
    r = _multiply_add(n, -form.ln2[1], _multiply_add(n, -form.ln2[0], x))
    doubled = _polynomial(r, [2 * coefficient for coefficient in (1.0, 1.0, *form.exp_series)])
    return _multiply_add(doubled, shifted.reinterpret().apply("shl", form.fraction_bits).reinterpret(), 1.0)


def _bounded_expm1(x: Register) -> Register:
    r, exponent_bits = _split_exponential(x)
    scale = _scaled(x.code.constant(1.0, x.dtype), exponent_bits)
    near = _multiply_add(r * r, _polynomial(r, _FORMATS[x.dtype].exp_series), r)
    return _multiply_add(scale, near, scale - 1.0)


def expm1(x: Register) -> Register:
    return (x > 40.0).select(exp(x), _bounded_expm1(_clamped(x, 40.0)).intrinsic("copysign", x))


def tanh(x: Register) -> Register:
    if x.dtype == "float32":
        x = _clamped(x, _TANH_SATURATES)
        square = x * x
        return _clamped(x * _polynomial(square, _TANH_NUMERATOR) / _polynomial(square, _TANH_DENOMINATOR), 1.0)
    grown = _bounded_expm1(_at_most(abs(x), 20.0) * 2.0)
    return (grown / (grown + 2.0)).intrinsic("copysign", x)


def _split_logarithm(x: Register) -> tuple[Register, Register]:
    """`n` and `f` such that x is 2**n * (1 + f), with 1 + f between sqrt(0.5) and sqrt(2)."""
    form = _FORMATS[x.dtype]
    is_subnormal = x < 2.0 ** (1 - form.bias)
    bits = is_subnormal.select(x * 2.0**form.fraction_bits, x).reinterpret()
    exponent = (bits - x.code.constant(math.sqrt(0.5), x.dtype).reinterpret()).apply("ashr", form.fraction_bits)
    f = (bits - exponent.apply("shl", form.fraction_bits)).reinterpret() - 1.0
    n = (exponent if x.dtype == "float32" else exponent.convert("trunc", "int32")).convert("sitofp", x.dtype)
    n = is_subnormal.select(n - form.fraction_bits, n)
    # `f` is finite whatever x is, so a special value of `n` is also that of the logarithm.
    n = (x < math.inf).select(n, x)
    return x.compare("eq", 0.0).select(-math.inf, (x < 0.0).select(math.nan, n)), f


def log(x: Register) -> Register:
    form = _FORMATS[x.dtype]
    n, f = _split_logarithm(x)
    # log(1 + f) is 2 atanh(s), and 2s is f - sf, which keeps the leading term exact.
    s = f / (f + 2.0)
    square = s * s
    series = _polynomial(square, [2 / (2 * k + 3) for k in range(form.log_terms)])
    small = _multiply_add(s, _multiply_add(square, series, -f), n * form.ln2[1])
    return _multiply_add(n, form.ln2[0], f + small)


def log1p(x: Register) -> Register:
    rounded = x + 1.0
    lost = ((rounded > 0.0) & (rounded < math.inf)).select((x - (rounded - 1.0)) / rounded, 0.0)
    return rounded.compare("eq", 1.0).select(x, log(rounded) + lost)


def erf(x: Register) -> Register:
    if x.dtype == "float64":
        result = x
        for lane in range(x.lanes):
            result = result.with_lane(lane, x.code.call(x.dtype, "erf", x.lane(lane)))
        return result
    # It is 1 - 2**(n + r). The product is never rounded by itself, and the sum leaves the bits of 2**n at its low end.
    form, magnitude = _FORMATS[x.dtype], _at_most(abs(x), _ERF_SATURATES)
    slope, rounder = _polynomial(magnitude, _ERFC_EXPONENT), form.rounder + form.bias
    shifted = _multiply_add(magnitude, slope, rounder)
    r = _multiply_add(magnitude, slope, rounder - shifted)
    scale = shifted.reinterpret().apply("shl", form.fraction_bits).reinterpret()
    return _multiply_add(scale * r, _polynomial(r, _POWER_OF_TWO), scale - 1.0).intrinsic("copysign", x)


def _reduced(x: Register) -> tuple[Register, Register]:
    """`r` within pi / 4 of 0, and an integer whose low bits count the quarter turns from there to x.

    A float64 must be no larger than its `_reduction` allows.
    """
    if x.dtype == "float32" and not target.current().has_fma:
        return _reduced_in_float64(x)
    rounder, reduction = _FORMATS[x.dtype].rounder, _reduction(x.dtype)
    shifted = _multiply_add(x, 2 / math.pi, rounder)
    n, r = shifted - rounder, x
    for part in reduction.half_pi:
        r = _multiply_add(n, -part, r)
    reduced = r, shifted.reinterpret()
    return reduced if x.dtype == "float64" else _or_beyond(reduction.largest, x, reduced, _reduced_in_float64)


def _reduction(dtype: str) -> _Reduction:
    return _FUSED_REDUCTIONS[dtype] if target.current().has_fma else _UNFUSED_REDUCTION


def _or_beyond(largest: float, x: Register, usual: Sequence[Register], rare: Callable[..., Any]) -> Any:
    """The usual results, or those of `rare(x)` in the lanes where x is beyond a size, or NaN."""
    # For ARM, LLVM joins several `>` into one of their maximum, in which a signalling NaN would hide a large number.
    is_large, results = abs(x).compare("ugt", largest), list(map(Variable, usual))
    with x.code.when(x.code.any(is_large), *results, is_rare=True):
        for result, other in zip(results, rare(x)):
            result.value = is_large.select(other, result.value)
    return tuple(result.value for result in results)


def _narrowed(r: Register, quadrant: Register) -> tuple[Register, Register]:
    return r.convert("fptrunc", "float32"), quadrant.convert("trunc", "int32")


def _reduced_in_float64(x: Register) -> tuple[Register, Register]:
    reduced = _narrowed(*_reduced(x.convert("fpext", "float64")))
    return _or_beyond(_reduction("float64").largest, x, reduced, _reduced_by_parts)


def _reduced_by_parts(x: Register) -> tuple[Register, Register]:
    """`_reduced` for a float32 of any size. Its product with each part of 2 / pi is exact, and sheds whole turns."""
    code, wide, rounder = x.code, x.convert("fpext", "float64"), _FORMATS["float64"].rounder
    parts = code.vector([part * 2.0 ** (-24 * at) for at, part in enumerate(_TWO_OVER_PI, 1)], "float64")
    rest, quarters = (Variable(code.constant(start, "float64", x.lanes)) for start in (0.0, rounder))
    for at in code.loop(0, len(_TWO_OVER_PI), carried=[rest, quarters]):
        term = wide * code.emit("float64", 1, f"extractelement {parts}, {at}")
        total = rest.value + _multiply_add((term * 0.25).intrinsic("nearbyint"), -4.0, term)
        whole = total.intrinsic("nearbyint")
        rest.value, quarters.value = total - whole, quarters.value + whole
    return _narrowed(rest.value * (math.pi / 2), quarters.value.reinterpret())


def _sine(quarter_turns: int, name: str, x: Register) -> Register:
    form, (r, quadrant) = _FORMATS[x.dtype], _reduced(x)
    square = r * r
    sine = r * _polynomial(square, [(-1) ** k / math.factorial(2 * k + 1) for k in range(form.sine_terms)])
    cosine = _polynomial(square, [(-1) ** k / math.factorial(2 * k) for k in range(form.sine_terms + 1)])
    quadrant, sign_bit = quadrant + quarter_turns, 8 * x.dtype.bytes - 1
    near = (quadrant.apply("shl", sign_bit) < 0).select(cosine, sine)
    result = (near.reinterpret() ^ (quadrant & 2).apply("shl", sign_bit - 1)).reinterpret()
    if x.dtype == "float32":
        return result
    return _or_beyond(_reduction(x.dtype).largest, x, [result], lambda x: [x.intrinsic(name)])[0]


sin, cos = partial(_sine, 0, "sin"), partial(_sine, 1, "cos")


def atan(x: Register) -> Register:
    """The arc tangent, measured from whichever of 0, pi / 4 and pi / 2 is nearest."""
    size = abs(x)
    is_steep, is_sloped = size > math.tan(3 * math.pi / 8), size > math.tan(math.pi / 8)
    rise = is_steep.select(-1.0, is_sloped.select(size - 1.0, size))
    t = rise / is_steep.select(size, is_sloped.select(size + 1.0, 1.0))
    square = t * t
    series = _polynomial(square, [(-1) ** k / (2 * k + 1) for k in range(1, _FORMATS[x.dtype].atan_terms)])
    start = is_steep.select(math.pi / 2, is_sloped.select(x.code.constant(math.pi / 4, x.dtype), 0.0))
    return (start + _multiply_add(t * square, series, t)).intrinsic("copysign", x)


def _positive_power(base: Register, exponent: Register) -> Register:
    """A power of float32s, by way of float64 and of series just long enough for the result to round well."""
    n, f, exponent = (x.convert("fpext", "float64") for x in (*_split_logarithm(base), exponent))
    s = f / (f + 2.0)
    logarithm = _multiply_add(n, math.log(2), s * _polynomial(s * s, [2 / (2 * k + 1) for k in range(6)]))
    r, exponent_bits = _split_exponential(_clamped(logarithm * exponent, _POWER_SATURATES))
    scale = _scaled(base.code.constant(1.0, "float64"), exponent_bits)
    return (_polynomial(r, (1.0, 1.0, *_LONG_EXP[:6])) * scale).convert("fptrunc", "float32")


def power(base: Register, exponent: Register) -> Register:
    if base.dtype == "float64":
        return base.intrinsic("pow", exponent)
    size = abs(base)
    is_one = exponent.compare("eq", 0.0) | size.compare("eq", 1.0) & exponent.compare("ord", exponent)
    result = (is_one | base.compare("eq", 1.0)).select(1.0, _positive_power(size, exponent))
    half = exponent * 0.5
    is_whole = exponent.intrinsic("trunc").compare("eq", exponent)
    is_odd = is_whole & half.intrinsic("trunc").compare("ne", half)
    result = is_odd.select(result.intrinsic("copysign", base), result)
    return ((base < 0.0) & (base > -math.inf) & ~is_whole).select(math.nan, result)
