"""The logistic and error functions on float32 vectors, with the same bits at any vector width."""

import math
from collections.abc import Sequence

from jaxconv.cpu.codegen.ir import Value, select

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds a small float32 to an integer, which its low bits then hold.
_ROUNDER = 1.5 * 2**23
# Formula 7.1.26 of Abramowitz and Stegun, whose absolute error is 1.5e-7.
_ERF_SCALE = 0.3275911
_ERF_SERIES = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Returns a polynomial of x, given its coefficients from the constant term up."""
    total = x.function.typed(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = total.intrinsic("fma", x, coefficient)
    return total


def _exp_of_negative(x: Value) -> Value:
    """Returns exp(x) for x <= 0, and zero below the normal range."""
    x = select(x < -88.0, -88.0, x)
    shifted = x.intrinsic("fma", 1 / math.log(2), _ROUNDER)
    exponent = shifted - _ROUNDER
    rest = exponent.intrinsic("fma", -_LN2_LOW, exponent.intrinsic("fma", -_LN2_HIGH, x))
    power_of_two = ((shifted.cast("bitcast", "i32") + 127) << 23).cast("bitcast", "float")
    return _polynomial(rest, [1 / math.factorial(n) for n in range(7)]) * power_of_two


def logistic(x: Value) -> Value:
    small = _exp_of_negative(0.0 - x.intrinsic("fabs"))
    return select(x < 0.0, small, 1.0) / (small + 1.0)


def erf(x: Value) -> Value:
    t = 1.0 / x.intrinsic("fabs").intrinsic("fma", _ERF_SCALE, 1.0)
    tail = t * _polynomial(t, _ERF_SERIES) * _exp_of_negative(0.0 - x * x)
    return (1.0 - tail).intrinsic("copysign", x)
