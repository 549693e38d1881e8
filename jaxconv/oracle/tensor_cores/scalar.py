"""A tensor core's arithmetic, one number at a time and in exact fractions. It is for reading."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike

from jaxconv.oracle.rounding import format_limits, round_to, store
from jaxconv.oracle.tensor_cores.arrays import as_read, checked_arguments
from jaxconv.spec.accumulate.tensor_cores import GpuName, Unit, read_as

_TWO = Fraction(2)


def _exponent(value: float, format: str) -> int:
    """Returns a nonzero value's exponent. A subnormal has the least normal one."""
    return max(math.frexp(value)[1] - 1, format_limits(format)[1])


def add_block(
    c: float, a: Sequence[float], b: Sequence[float], formats: Sequence[str], unit: Unit
) -> float:
    """Returns c plus one block of products."""
    pairs = list(zip(a, b, strict=True))
    if not math.isfinite(plain := c + sum(x * y for x, y in pairs)):
        return plain  # inf and NaN are as in IEEE 754. Finite terms cannot overflow a float64.

    # Products are exact, and not normalised. c is one more term, and zeros take no part.
    terms = [
        (Fraction(x) * Fraction(y), _exponent(x, formats[0]) + _exponent(y, formats[1]))
        for x, y in pairs
        if x and y
    ]
    if c:
        terms.append((Fraction(c), _exponent(c, "float32")))

    # Each term is cut toward zero, at `kept_bits` below the largest exponent. The sum is exact.
    largest_exponent = max([unit.least_exponent, *(exponent for _, exponent in terms)])
    step = _TWO ** (largest_exponent - unit.kept_bits)
    total = sum(math.trunc(term / step) for term, _ in terms) * step

    # It is then rounded to the result's bits, or to a subnormal's fewer. A zero is +0.
    fraction_bits, least_exponent, largest = format_limits(unit.accumulator)
    last_bit = _exponent(float(total), "float64") - unit.result_bits
    ulp = _TWO ** max(last_bit, least_exponent - fraction_bits)
    ulps = round(total / ulp) if unit.rounding == "nearest" else math.trunc(total / ulp)
    return float(ulps * ulp) if abs(ulps * ulp) <= largest else math.copysign(math.inf, ulps)


def scalar_tensor_core_dot(a: ArrayLike, b: ArrayLike, c: ArrayLike, gpu: GpuName) -> np.ndarray:
    """Returns the result of `tensor_core_dot`, from plain Python that is far slower."""
    a, b, c, unit = checked_arguments(a, b, c, gpu)
    formats, sums = read_as([a.dtype.name, b.dtype.name]), round_to(c, None)
    a, b = (np.broadcast_to(as_read(each), (*c.shape, a.shape[-1])) for each in (a, b))
    for index in np.ndindex(c.shape):
        for first in range(0, a.shape[-1], unit.block):
            x, y = (each[index][first : first + unit.block].tolist() for each in (a, b))
            sums[index] = add_block(float(sums[index]), x, y, formats, unit)
    return store(sums, unit.accumulator)
