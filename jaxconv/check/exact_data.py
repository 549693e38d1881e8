"""The `exact_sums` pattern: data with as many bits as still leave every partial sum exact.

Values are integers times a power of two. In units of the smallest product, the products' sizes add
up to at most half of what the accumulator can count. A few long values get another quarter, so that
a kernel which rounds its operands shows it, and the addends get the last quarter.
"""

import math
from collections.abc import Mapping

import jax
import numpy as np

from jaxconv.check import data
from jaxconv.oracle.rounding import format_limits
from jaxconv.spec import formats

_LONG_PER_SUM = 2
_LONG_ROOM = 16  # A sum has room for this many of the largest products with a long value.
# More significant bits than the next narrower format has.
_LONG_BITS = {"float64": 26, "float32": 13, "tf32": 10, "xf32": 10, "float16": 10, "bfloat16": 6}
_MOST_BITS, _MOST_ROUNDED = 9, 13


def make(
    shapes: Mapping[str, jax.ShapeDtypeStruct],
    terms: int,
    summed_axes: tuple[int | None, int | None],
    operand_formats: tuple[str, ...],
    are_rounded: tuple[bool, ...],
    accumulator: str,
    source: np.random.PCG64,
) -> dict[str, np.ndarray]:
    """Returns the arrays. The first two are the operands, and a "history" is like the first.

    An operand that the kernel must round to its format gets long values which that format lacks.
    """
    first, second, *others = shapes
    capacity, terms = 2 ** (format_limits(accumulator)[0] + 1), max(terms, 1)
    long_bits = [
        min(format_limits(name)[0] + 3, format_limits(shapes[key].dtype.name)[0] + 1, _MOST_ROUNDED)
        if is_rounded
        else _LONG_BITS.get(name, 0)
        for key, name, is_rounded in zip(shapes, operand_formats, are_rounded, strict=False)
    ]
    # How large an integer may be: in its format, beside a long one, and in a sum this long.
    most = [
        min(2 ** min(format_limits(name)[0] + 1, _MOST_BITS), capacity // 4 // _LONG_ROOM >> bits)
        for name, bits in zip(operand_formats, long_bits[::-1], strict=True)
    ]
    most[0] = max(min(most[0], math.isqrt(capacity // 2 // terms)), 1)
    most[1] = max(min(most[1], capacity // 2 // terms // most[0]), 1)
    typical = math.sqrt(min(terms, capacity)) * most[0] * most[1] / 3
    typical = math.hypot(typical, 2 ** max(long_bits) * max(most) / 2)
    # Sums come to about 1, where an activation bends, as far as the formats' ranges allow.
    least = [format_limits(name)[1] for name in operand_formats]
    exponents = [max(-(most[0] - 1).bit_length(), least[0])]
    exponents.append(max(-int(typical).bit_length() - exponents[0], least[1]))

    def operand(side: int, shape: tuple[int, ...]) -> np.ndarray:
        values = _integers(shape, most[side], source)
        if side == 0:
            values *= data.kept(source.random_raw(shape), capacity / 2 / terms)
        if long_bits[side]:
            is_long = data.kept(source.random_raw(shape), min(_LONG_PER_SUM / terms, 1 / 4))
            is_long &= _may_be_long(side, shape, summed_axes, shapes[first], shapes[second])
            odd = 2 * _integers((is_long.sum(),), 2 ** (long_bits[side] - 2), source)
            values[is_long] = odd + np.sign(odd) * (2 ** (long_bits[side] - 1) - 1)
        return np.ldexp(values, exponents[side])

    arrays = {first: operand(0, shapes[first].shape), second: operand(1, shapes[second].shape)}
    for name in others:
        shape, dtype = shapes[name].shape, shapes[name].dtype.name
        if name == "history":
            arrays[name] = np.ldexp(_integers(shape, most[0], source), exponents[0])
        elif name in ("gamma", "frequency") or dtype not in formats.FORMATS:
            arrays[name] = data.make("normal", shape, dtype, source)
        else:
            arrays[name] = _addend(
                shape, dtype, min(typical, capacity / 32), sum(exponents), source
            )
    return {name: each.astype(shapes[name].dtype) for name, each in arrays.items()}


def _integers(shape: tuple[int, ...], most: int, source: np.random.PCG64) -> np.ndarray:
    """Returns integers of either sign from 1 to `most`. None is zero, so every term counts."""
    steps = (source.random_raw(shape) % (2 * most)).astype(np.float64) - most
    return steps + (steps >= 0)


def _may_be_long(
    side: int,
    shape: tuple[int, ...],
    summed_axes: tuple[int | None, int | None],
    *operands: jax.ShapeDtypeStruct,
) -> np.ndarray:
    """Returns the even places of the summed axis for one operand, and the odd for the other.

    Two long values then never meet in a product. With no such axis, only the first operand has any.
    """
    axis, other = summed_axes[side], summed_axes[1 - side]
    if axis is None or other is None:
        return np.array(side == 0)
    period = min(operands[side].shape[axis], operands[1 - side].shape[other])  # Within a group.
    places = np.arange(shape[axis]) % period % 2 == side
    return places.reshape([-1 if each == axis else 1 for each in range(len(shape))])


def _addend(
    shape: tuple[int, ...], dtype: str, typical: float, exponent: int, source: np.random.PCG64
) -> np.ndarray:
    """Returns multiples of 2**exponent that `dtype` holds, of about `typical` times that size."""
    fraction_bits, least_exponent, _ = format_limits(dtype)
    bits = max(int(typical).bit_length(), 1)
    kept = min(bits, fraction_bits + 1)
    scale = max(exponent + bits - kept, least_exponent - fraction_bits)
    return np.ldexp(_integers(shape, 2**kept, source), scale)
