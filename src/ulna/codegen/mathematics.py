"""Float32 functions on vectors, without calls into a library.

`exp`, `log`, `tanh`, `logistic`, `erf`, `sin` and `cos` stay within 5 units in the last place. Results below the
smallest normal float, 1.2e-38, may be 0.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ulna.codegen.kernel import Kernel
from ulna.codegen.values import Value

# Each first part has few bits, so it multiplies exactly.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4
_PI_HIGH, _PI_LOW = 3.1415926534682512, 1.2154201013012384e-10
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the low bits of a float.

# Fits, highest power first: (exp(r) - 1 - r) / r² and exp(-r) within ±ln(2)/2, and erf(x) / x in x² up to 3.92.
_EXP_TAIL = (0.00139411041, 0.00836679097, 0.0416663529, 0.166665409, 0.500000005)
_EXP_OF_MINUS = (-0.00829030631, 0.0418979768, -0.166676366, 0.499991492, -0.999999707, 1.0)
_ERF_TOP = (2.05010156e-06, 0.000284881058, 0.00376554184, 0.0527484948, 0.190404711, 1.12837915)
_ERF_BOTTOM = (3.80917747e-05, 0.00116251726, 0.0149690675, 0.114108389, 0.502074523, 1.0)
_SIN_TAIL = tuple((-1) ** (power // 2) / math.factorial(power) for power in (13, 11, 9, 7, 5, 3))


def clamp(k: Kernel, x: Value, low: Value | float, high: Value | float) -> Value:
    """NaN stays NaN."""
    return k.smaller(high, k.larger(low, x))


def _polynomial(k: Kernel, x: Value, coefficients: Sequence[float]) -> Value:
    total = k.multiply_add(x, coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        total = k.multiply_add(total, x, coefficient)
    return total


def _power_of_two(shifted: Value) -> Value:
    """Moves the low bits, which `_ROUNDER` left there, into the exponent."""
    return (shifted.bits_as("i32") << 23).bits_as("f32")


def _exp_parts(k: Kernel, x: Value) -> tuple[Value, Value]:
    """`2 ** n` and `p`, where `exp(x) = 2 ** n * (1 + p)`."""
    shifted = k.multiply_add(x, 1 / math.log(2), _ROUNDER + 127)
    n = shifted - (_ROUNDER + 127)
    r = k.multiply_add(n, -_LN2_LOW, k.multiply_add(n, -_LN2_HIGH, x))
    return _power_of_two(shifted), k.multiply_add(_polynomial(k, r, _EXP_TAIL), r * r, r)


def exp_of_negative(k: Kernel, x: Value) -> Value:
    """`exp` for `x <= 88`. At the lower bound the power of two has no exponent bits, so the result is 0."""
    power, p = _exp_parts(k, k.larger(-88.0, x))
    return k.multiply_add(power, p, power)


def exp(k: Kernel, x: Value) -> Value:
    # Just below overflow, 2 ** n is itself too large. So large arguments build half of it, and double the result.
    is_large = x > 1.0
    power, p = _exp_parts(k, clamp(k, x, -88.0, 89.0))
    half = (power.bits_as("i32") - (is_large.to("i32") << 23)).bits_as("f32")
    result = k.multiply_add(half, p, half)
    return k.select(is_large, result + result, result)


def expm1(k: Kernel, x: Value) -> Value:
    """`exp(x) - 1`, up to `x = 40`."""
    power, p = _exp_parts(k, clamp(k, x, -40.0, 40.0))
    return k.multiply_add(power, p, power - 1.0)


def tanh(k: Kernel, x: Value) -> Value:
    grown = expm1(k, x + x)
    return grown / (grown + 2.0)


def logistic(k: Kernel, x: Value) -> Value:
    """Far below 0 the power of two is infinite, and so the result is 0."""
    bounded = clamp(k, x, -88.7, 30.0)
    shifted = k.multiply_add(bounded, -1 / math.log(2), _ROUNDER + 127)
    n = shifted - (_ROUNDER + 127)
    r = k.multiply_add(n, _LN2_LOW, k.multiply_add(n, _LN2_HIGH, bounded))
    return 1.0 / k.multiply_add(_power_of_two(shifted), _polynomial(k, r, _EXP_OF_MINUS), 1.0)


def erf(k: Kernel, x: Value) -> Value:
    x = clamp(k, x, -3.92, 3.92)
    square = x * x
    ratio = x * _polynomial(k, square, _ERF_TOP) / _polynomial(k, square, _ERF_BOTTOM)
    # The tails must be exactly ±1, since GELU multiplies what is left of them by any large number.
    return clamp(k, k.select(square > 15.36, x, ratio), -1.0, 1.0)


def log(k: Kernel, x: Value) -> Value:
    is_tiny = x < 2.0**-126
    bits = k.select(is_tiny, x * 2.0**24, x).bits_as("i32")
    exponent = (bits - 0x3F3504F3) >> 23  # so that the mantissa lies between sqrt(1/2) and sqrt(2)
    mantissa = (bits - (exponent << 23)).bits_as("f32")
    s = (mantissa - 1.0) / (mantissa + 1.0)
    series = k.multiply_add(_polynomial(k, s * s, [2 / 9, 2 / 7, 2 / 5, 2 / 3]), s * s * s, s + s)
    n = k.select(is_tiny, exponent - 24, exponent).to("f32")
    result = k.multiply_add(n, _LN2_HIGH, k.multiply_add(n, _LN2_LOW, series))
    special = k.select(x.equals(0.0), -math.inf, k.select(x < 0.0, math.nan, x))
    return k.select((x > 0.0) & (x < math.inf), result, special)


def sin(k: Kernel, x: Value, quarter_turns: int = 0) -> Value:
    """With one quarter turn it is the cosine. The bound holds up to `|x| = 1e6`, and the error grows past that."""
    wide = x.to("f64")
    whole = k.isa.round_even(k, wide * (1 / math.pi) + quarter_turns / 2)
    n = whole - quarter_turns / 2
    r = (wide - n * _PI_HIGH - n * _PI_LOW).to("f32")
    result = k.multiply_add(_polynomial(k, r * r, _SIN_TAIL), r * r * r, r)
    is_odd = (k.isa.round_even(k, whole * 0.5) * 2.0).differs(whole)
    return k.select(is_odd, -result, result)
