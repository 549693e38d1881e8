"""A tensor core's addition, for a vector of outputs.

Each value is a float32 significand and a separate exponent, so that no product can overflow or be
flushed. Scaling a product and converting it to an integer is the unit's alignment.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxconv.cpu.codegen.ir import FLAG, Operand, Type, Value, select
from jaxconv.spec.accumulate.tensor_cores import Unit
from jaxconv.spec.formats import FORMATS

# An operand's exponent has this bias, and a product's or a sum's has twice as much. So a product
# with a zero, inf or NaN, whose exponent is `_UNCOUNTED`, is below all others and adds nothing.
_BIAS = 639
NO_TERM, _UNCOUNTED = 0, 1
_INFINITY, _NAN = 4.0, 8.0  # Their significands. Any other is below 2.
_SIGN = -(2**31)


class Split(NamedTuple):
    """Values as significand * 2**exponent."""

    significand: Value
    exponent: Value


type Pairs = Iterable[tuple[Split, Split]]


class Accumulator(NamedTuple):
    """Sums as `Split` has them, with whole significands. `special` is 0, or overrides them."""

    significand: Value
    exponent: Value
    special: Value


def _bits(values: Value) -> Value:
    return values.cast("bitcast", "i32")


def _floats(bits: Value) -> Value:
    return bits.cast("bitcast", "float")


def _field(values: Value) -> Value:
    return (_bits(values) >> 23) & 0xFF


def _clipped(values: Value, low: Operand, high: Operand) -> Value:
    return values.intrinsic("smax", low).intrinsic("smin", high)


def split(values: Value, format: str) -> Split:
    """Splits float32 values that fit in a format. Its subnormals are not normalised."""
    magnitude, field = _bits(values) & ~_SIGN, _field(values).intrinsic("smax", 1)
    own = field.intrinsic("smax", FORMATS[format].min_exponent + 127)
    integer = magnitude - ((field - 1) << 23)
    size = integer.cast("sitofp", "float") * _floats((field - own + (127 - 23)) << 23)
    is_zero, is_special = magnitude.equals(0), field.equals(0xFF)
    size = select(is_special, _INFINITY, select(is_zero, 0, size))
    size = select(values.differs(values), _NAN, size)
    exponent = select(is_zero | is_special, _UNCOUNTED, own + (_BIAS - 127))
    return Split(_floats(_bits(size) | (_bits(values) & _SIGN)), exponent)


def _any(flags: Value) -> Value:
    return flags.function.call(f"llvm.vector.reduce.or.{flags.type.suffix}", FLAG, flags)


def has_special(values: Split) -> Value:
    """Returns whether any lane is inf or NaN."""
    return _any(values.significand.intrinsic("fabs") >= _INFINITY)


def _kind(values: Split) -> Value:
    """Returns inf and NaN as they were, and the significand of any other value."""
    size = values.significand.intrinsic("fabs")
    kind = select(size < _INFINITY, values.significand, values.significand * np.inf)
    return select(size < _NAN, kind, np.nan)


def _leading_exponent(sums: Accumulator) -> Value:
    exponent = (_field(sums.significand) - 127 + sums.exponent).intrinsic("smax", 2 * _BIAS - 126)
    return select(sums.significand.equals(0), 0, exponent)


def _overflows(sums: Accumulator, unit: Unit) -> Value:
    return _leading_exponent(sums) > 2 * _BIAS + FORMATS[unit.accumulator].max_exponent


def _special_or_overflow(sums: Accumulator, unit: Unit) -> Value:
    infinity = sums.special.function.typed(np.inf, sums.special.type)
    infinity = infinity.intrinsic("copysign", sums.significand)
    return select(_overflows(sums, unit) & sums.special.equals(0), infinity, sums.special)


def _special_after(sums: Accumulator, pairs: Pairs, unit: Unit) -> Value:
    """Returns `sums.special` with this block's infinite and NaN products added."""
    total = _special_or_overflow(sums, unit)
    for a, b in pairs:
        is_term = a.exponent.differs(NO_TERM) & b.exponent.differs(NO_TERM)
        total += select(is_term, _kind(a) * _kind(b), 0)
    return select(total.intrinsic("fabs") < np.inf, 0, total)


def _aligned(value: Value, exponent: Value, base: Value) -> Value:
    """Returns value * 2**(exponent - base - 127), truncated to an integer."""
    # One instruction subtracts and stops at zero, but only in 16-bit lanes.
    halves = Type("i16", 2 * exponent.type.lanes)
    field = exponent.cast("bitcast", halves).intrinsic("usub.sat", base.cast("bitcast", halves))
    return (value * _floats(field.cast("bitcast", exponent.type) << 23)).cast("fptosi", "i32")


def _largest(values: Sequence[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    return _largest(values[::2]).intrinsic("smax", _largest(values[1::2]))


def add_block(
    sums: Accumulator, read: Callable[[], Pairs], may_be_special: Value, unit: Unit
) -> Accumulator:
    """Returns the sums with one block of products added.

    `read` loads the block's factors. It is called where they are used, or they would be spilled.
    """
    f = sums.special.function
    special = f.variable(sums.special, sums.special.type)
    with f.when(may_be_special | _any(_overflows(sums, unit))):
        special.set(_special_after(sums, read(), unit))
    exponents = [a.exponent + b.exponent for a, b in read()]
    least = f.typed(2 * _BIAS + unit.least_exponent, sums.exponent.type)
    exponent = _largest([least, *exponents, _leading_exponent(sums)]) - unit.kept_bits
    terms = [
        _aligned(a.significand * b.significand, own, exponent - 127)
        for (a, b), own in zip(read(), exponents, strict=True)
    ]
    terms.append(_aligned(sums.significand, sums.exponent, exponent - 127))
    # The sum can need 33 bits with its sign, but each half fits.
    even, odd = (functools.reduce(operator.add, terms[i::2]) for i in (0, 1))
    is_negative = even < 0 - odd
    size = _rounded(select(is_negative, 0 - (even + odd), even + odd), exponent, unit)
    significand = select(is_negative, _floats(_bits(size) | _SIGN), size)
    return Accumulator(significand, select(size.equals(0), 0, exponent), special.get())


def _truncated(word: Value) -> Value:
    """Returns an unsigned integer as a float32. Clearing its rounding bit makes it round down."""
    return (word & ((word >> 24) ^ -1)).cast("uitofp", "float")


def _rounded(word: Value, exponent: Value, unit: Unit) -> Value:
    """Returns the unsigned significand of a sum, rounded to the unit's result."""
    accumulator = FORMATS[unit.accumulator]
    below_subnormals = 2 * _BIAS + accumulator.unit_exponent - exponent
    if unit.rounding == "nearest":
        extra = _field(_truncated(word)) - (127 + unit.result_bits)
        dropped = _clipped(extra.intrinsic("smax", below_subnormals), 0, 31)
        half = word.function.typed(1, word.type) << dropped >> 1
        word += select(dropped.equals(0), 0, half - 1 + ((word >> dropped) & 1))
        return (word >> dropped << dropped).cast("uitofp", "float")
    if 2 * min(FORMATS[name].unit_exponent for name in unit.operands) < accumulator.unit_exponent:
        dropped = _clipped(below_subnormals, 0, 31)
        word = word >> dropped << dropped
    return _floats(_bits(_truncated(word)) & -(2 ** (23 - unit.result_bits)))


def as_float32(sums: Accumulator, unit: Unit) -> Value:
    exponent, bits = sums.exponent - 2 * _BIAS, _bits(sums.significand)
    units = sums.significand.intrinsic("fabs") * _floats((exponent + (149 + 127)) << 23)
    subnormal = units.cast("fptosi", "i32") | (bits & _SIGN)
    finite = select(_field(sums.significand) + exponent > 0, bits + (exponent << 23), subnormal)
    special = _special_or_overflow(sums, unit)
    return select(
        special.equals(0), select(sums.significand.equals(0), 0, _floats(finite)), special
    )
