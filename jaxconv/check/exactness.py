"""Finds out from the data whether a sum is exact in any order, so that it has one right value."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from jaxconv.oracle.rounding import format_limits, least_normal, widen
from jaxconv.spec import formats

type Terms = tuple[int, list[ArrayLike]]  # A number of terms, each a product of these factors.
_BLOCK = 2**16


def is_exact(
    accumulator: str,
    *groups: Terms,
    operand_formats: tuple[str, ...] = (),
    magnitude: Callable[[], float] | None = None,
) -> bool:
    """Returns whether the accumulator holds every partial sum of these terms without rounding.

    It does if all terms are multiples of one power of two, and their sizes add up to no more such
    units than its significand can count. Dyadic test data is made for this.

    Args:
      operand_formats: Those that the first group's first factors are rounded to.
      magnitude: Returns the most that the sizes of those factors' products add up to in one sum.
        It is called only if a count of the largest factors is too much.
    """
    part = np.finfo(accumulator).dtype.name if accumulator.startswith("complex") else accumulator
    fraction_bits, least_exponent, largest = format_limits(part)
    capacity, unit = 2.0 ** (fraction_bits + 1), math.inf
    totals, scales = list[float](), list[float]()
    for count, factors in groups:
        units, sizes = map(list, zip(*(_unit_and_size(f, capacity) for f in factors), strict=True))
        for place, name in enumerate(() if totals else operand_formats):
            if name in formats.FORMATS and sizes[place]:  # A subnormal counts as this large.
                sizes[place] = max(sizes[place], least_normal(name))
        unit = min(unit, math.prod(units))
        totals.append(count * math.prod(sizes))
        scales.append(math.prod(sizes[2:]))
    if not unit >= 2.0**least_exponent:
        return False
    room = min(capacity * unit, largest) - sum(totals[1:])
    return totals[0] <= room or (magnitude is not None and magnitude() * scales[0] <= room)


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
