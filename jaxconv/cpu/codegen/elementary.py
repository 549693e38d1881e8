"""Elementary functions on float32 vectors, with the same bits at any vector width."""

import math
from collections.abc import Sequence

from jaxconv.cpu.codegen.ir import Value, select

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_PI_HIGH = 13176795 / 2**22  # The nearest float32.
_PI_LOW = math.pi - _PI_HIGH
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


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """Returns a power of two and a small r whose product with exp(r) is exp(x), for x <= 0."""
    x = select(x < -88.0, -88.0, x)  # The power is then zero.
    shifted = x.intrinsic("fma", 1 / math.log(2), _ROUNDER)
    exponent = shifted - _ROUNDER
    rest = exponent.intrinsic("fma", -_LN2_LOW, exponent.intrinsic("fma", -_LN2_HIGH, x))
    return ((shifted.cast("bitcast", "i32") + 127) << 23).cast("bitcast", "float"), rest


def _exp_of_negative(x: Value) -> Value:
    power_of_two, rest = _exp_parts(x)
    return _polynomial(rest, [1 / math.factorial(n) for n in range(7)]) * power_of_two


def exp(x: Value) -> Value:
    small = _exp_of_negative(0.0 - x.intrinsic("fabs"))
    return select(x > 0.0, 1.0 / small, small)


def tanh(x: Value) -> Value:
    power_of_two, rest = _exp_parts(x.intrinsic("fabs") * -2.0)
    growth = _polynomial(rest, [1 / math.factorial(n) for n in range(1, 8)]) * rest
    expm1 = growth.intrinsic("fma", power_of_two, power_of_two - 1.0)
    return (expm1 / (expm1 + 2.0)).intrinsic("copysign", x)


def sin(x: Value) -> Value:
    """Returns the sine, within a few ULPs of x. That is as well as a rounded x defines it."""
    shifted = x.intrinsic("fma", 1 / math.pi, _ROUNDER)
    turns = shifted - _ROUNDER
    rest = turns.intrinsic("fma", -_PI_LOW, turns.intrinsic("fma", -_PI_HIGH, x))
    rest = select(rest.intrinsic("fabs") > 2.0, 0.0, rest)  # Past 2**22 turns, none is resolved.
    series = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
    value = (rest * _polynomial(rest * rest, series)).cast("bitcast", "i32")
    return (value ^ shifted.cast("bitcast", "i32") << 31).cast("bitcast", "float")


def cos(x: Value) -> Value:
    return sin(x + math.pi / 2)


def logistic(x: Value) -> Value:
    small = _exp_of_negative(0.0 - x.intrinsic("fabs"))
    return select(x < 0.0, small, 1.0) / (small + 1.0)


def erf(x: Value) -> Value:
    t = 1.0 / x.intrinsic("fabs").intrinsic("fma", _ERF_SCALE, 1.0)
    tail = t * _polynomial(t, _ERF_SERIES) * _exp_of_negative(0.0 - x * x)
    return (1.0 - tail).intrinsic("copysign", x)
