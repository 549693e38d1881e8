"""Finds out from the data whether a sum is exact in any order, so that it has one right value."""

import math

import numpy as np
from numpy.typing import ArrayLike

from jaxconv.oracle.rounding import format_limits, widen

type Terms = tuple[int, list[ArrayLike]]  # A number of terms, each a product of these factors.
_BLOCK = 2**16


def is_exact(accumulator: str, *groups: Terms) -> bool:
    """Returns whether the accumulator holds every partial sum of these terms without rounding.

    It does if all terms are multiples of one power of two, and their sizes add up to no more such
    units than its significand can count. Dyadic test data is made for this.
    """
    part = np.finfo(accumulator).dtype.name if accumulator.startswith("complex") else accumulator
    fraction_bits, least_exponent, largest = format_limits(part)
    capacity, unit, total = 2.0 ** (fraction_bits + 1), math.inf, 0.0
    for count, factors in groups:
        units, sizes = zip(*(_unit_and_size(each, capacity) for each in factors), strict=True)
        unit, total = min(unit, math.prod(units)), total + count * math.prod(sizes)
    return unit >= 2.0**least_exponent and total <= min(capacity * unit, largest)


def _unit_and_size(array: ArrayLike, capacity: float) -> tuple[float, float]:
    """Returns a power of two that divides every value, and one that no value exceeds.

    Both still hold after the values are rounded to a narrower format.
    """
    flat, unit, size = np.ravel(array, "K"), math.inf, 0.0
    for start in range(0, flat.size, _BLOCK):
        values = widen(flat[start : start + _BLOCK])
        values = np.abs(values.view(float) if values.dtype.kind == "c" else values.astype(float))
        if not (values := values[values != 0]).size:
            continue
        if not (size := np.maximum(size, values.max()).item()) < 2.0**1000:  # Also inf and NaN.
            return 0.0, math.inf
        fraction, exponent = np.frexp(values)
        significand = np.ldexp(fraction, 53).astype(np.int64)
        unit = min(unit, np.ldexp(significand & -significand, exponent - 53).min().item())
        if size > capacity * unit:
            return 0.0, math.inf
    parts = 2 if flat.dtype.kind == "c" else 1
    return unit, size and parts * 2.0 ** math.ceil(math.log2(size))
