"""Vector versions of the elementary functions, good to a few units in the last place.

Each reduces its argument to a short interval and sums a series there. They rely on comparisons being false for NaN,
which lets a NaN pass every clamp and come out at the end.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from astjit.backends.native.assembly import Operand, Register, Variable


@dataclass(frozen=True)
class _Format:
    fraction_bits: int
    bias: int
    exp_series: tuple[float, ...]  # (exp(r) - 1 - r) / r**2, where abs(r) <= log(2) / 2
    log_terms: int
    sine_terms: int
    ln2: tuple[float, float]  # the first part is short enough for its product with an exponent to be exact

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

_FORMATS = {
    "float32": _Format(23, 127, _SHORT_EXP, 4, 5, (355 / 512, math.log(2) - 355 / 512)),
    "float64": _Format(52, 1023, _LONG_EXP, 10, 9, (0.6931471803691238, 1.9082149292705877e-10)),
}

_HALF_PI = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)  # 33, 33 and 53 bits of it
_LARGEST_REDUCED = 2.0**19  # the most for which multiples of those parts are exact
_ERF_SATURATES = 4.0


def _multiply_add(a: Register, b: Operand, c: Operand) -> Register:
    return a.intrinsic("fmuladd", b, c)


def _polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    """Lowest power first."""
    total = _multiply_add(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = _multiply_add(total, x, coefficient)
    return total


def _at_most(x: Register, limit: float) -> Register:
    return (x > limit).select(limit, x)


def _at_least(x: Register, limit: float) -> Register:
    return (x < limit).select(limit, x)


def _clamped(x: Register, limit: float) -> Register:
    return _at_least(_at_most(x, limit), -limit)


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


def log(x: Register) -> Register:
    form = _FORMATS[x.dtype]
    is_subnormal = x < 2.0 ** (1 - form.bias)
    bits = is_subnormal.select(x * 2.0**form.fraction_bits, x).reinterpret()
    exponent = (bits - x.code.constant(math.sqrt(0.5), x.dtype).reinterpret()).apply("ashr", form.fraction_bits)
    f = (bits - exponent.apply("shl", form.fraction_bits)).reinterpret() - 1.0
    n = (exponent if x.dtype == "float32" else exponent.convert("trunc", "int32")).convert("sitofp", x.dtype)
    n = is_subnormal.select(n - form.fraction_bits, n)
    # log(1 + f) is 2 atanh(s), and 2s is f - sf, which keeps the leading term exact.
    s = f / (f + 2.0)
    square = s * s
    series = _polynomial(square, [2 / (2 * k + 3) for k in range(form.log_terms)])
    small = _multiply_add(s, _multiply_add(square, series, -f), n * form.ln2[1])
    result = _multiply_add(n, form.ln2[0], f + small)
    special = x.compare("eq", 0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


def log1p(x: Register) -> Register:
    rounded = x + 1.0
    lost = ((rounded > 0.0) & (rounded < math.inf)).select((x - (rounded - 1.0)) / rounded, 0.0)
    return rounded.compare("eq", 1.0).select(x, log(rounded) + lost)


@cache
def _erf_coefficients() -> list[float]:
    """A fit of -log(erfc(x)) / x, weighted by what an error in it does to erf(x)."""
    points = _ERF_SATURATES * (1 - np.cos(np.linspace(0.002, np.pi, 200))) / 2
    tails = np.array([math.erfc(point) for point in points])
    weights = points * tails / (1 - tails) + 1e-4
    return list(np.polynomial.polynomial.polyfit(points, -np.log(tails) / points, 9, w=weights))


def erf(x: Register) -> Register:
    if x.dtype == "float64":
        result = x
        for lane in range(x.lanes):
            result = result.with_lane(lane, x.code.call(x.dtype, "erf", x.lane(lane)))
        return result
    magnitude = _at_most(abs(x), _ERF_SATURATES)
    negated = [-coefficient for coefficient in _erf_coefficients()]
    return _bounded_expm1(magnitude * _polynomial(magnitude, negated)).intrinsic("copysign", x)


def _sine(x: Register, quarter_turns: int, name: str) -> Register:
    form, double = _FORMATS[x.dtype], _FORMATS["float64"]
    r = x if x.dtype == "float64" else x.convert("fpext", "float64")
    shifted = _multiply_add(r, 2 / math.pi, double.rounder)
    n = shifted - double.rounder
    for part in _HALF_PI:
        r = _multiply_add(n, -part, r)
    quadrant = shifted.reinterpret() + quarter_turns
    if x.dtype == "float32":
        r, quadrant = r.convert("fptrunc", "float32"), quadrant.convert("trunc", "int32")
    square = r * r
    sine = r * _polynomial(square, [(-1) ** k / math.factorial(2 * k + 1) for k in range(form.sine_terms)])
    cosine = _polynomial(square, [(-1) ** k / math.factorial(2 * k) for k in range(form.sine_terms + 1)])
    near = (quadrant & 1).compare("eq", 0).select(sine, cosine)
    result = Variable((quadrant & 2).compare("eq", 0).select(near, -near))
    is_large = abs(x) > _LARGEST_REDUCED
    with x.code.when(x.code.any(is_large), result):
        result.value = is_large.select(x.intrinsic(name), result.value)
    return result.value


def sin(x: Register) -> Register:
    return _sine(x, 0, "sin")


def cos(x: Register) -> Register:
    return _sine(x, 1, "cos")


def power(base: Register, exponent: Register) -> Register:
    if base.dtype == "float64":
        return base.intrinsic("pow", exponent)
    size = abs(base)
    wide = exp(log(size.convert("fpext", "float64")) * exponent.convert("fpext", "float64"))
    is_one = exponent.compare("eq", 0.0) | size.compare("eq", 1.0) & exponent.compare("ord", exponent)
    result = (is_one | base.compare("eq", 1.0)).select(1.0, wide.convert("fptrunc", "float32"))
    half = exponent * 0.5
    is_whole = exponent.intrinsic("trunc").compare("eq", exponent)
    is_odd = is_whole & half.intrinsic("trunc").compare("ne", half)
    result = is_odd.select(result.intrinsic("copysign", base), result)
    return ((base < 0.0) & (base > -math.inf) & ~is_whole).select(math.nan, result)
