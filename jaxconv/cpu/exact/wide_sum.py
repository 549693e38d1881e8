"""`WideSum`: one sum of products in integers, and its rounding to float32."""

import numpy as np

from jaxconv.cpu.codegen import ir
from jaxconv.cpu.codegen.ir import Function, Type, Value

DOUBLE = Type("double")
# A product of float32 values has 48 bits, and a float64 exponent field from 725 to 1279.
_FIRST_FIELD, _LIMBS = 720, 88
_TOP_UNIT = 2.0 ** (_FIRST_FIELD - 1023 - 47 + 8 * (_LIMBS - 1))
_FRACTION = 2.0**40  # Far more bits than float32 keeps, which still fit beside a byte in float64.


class WideSum:
    """A fixed-point sum of under 2**31 products. Limb k is an int64 whose unit grows as 256**k."""

    def __init__(self, f: Function) -> None:
        self._f, self._limbs = f, f.stack("i64", _LIMBS)
        self._limbs.clear(_LIMBS)
        self._special = f.variable(0, DOUBLE)  # The sum of the products that are inf or NaN.

    def add(self, product: Value) -> None:
        bits = product.cast("bitcast", "i64")
        field = (bits >> 52) & 0x7FF
        with self._f.when(field.equals(0x7FF)):
            self._special.set(self._special.get() + product)
        with self._f.when(field.differs(0x7FF) & field.differs(0)):
            magnitude = ((bits & (2**52 - 1) | 2**52) >> 5) << (field & 7)
            value = ir.select(bits < 0, 0 - magnitude, magnitude)
            limb = self._limbs + ((field - _FIRST_FIELD) >> 3)
            for place, part in ((limb, value & 0xFFFFFF), (limb + 3, value.binary("ashr", 24))):
                place.store(place.load() + part)

    def total(self) -> Value:
        """Returns the sum in float64, rounded to odd at 38 bits or more. An exact zero is +0.

        Carries make digits from -128 to 127, so no digit can cancel those below it.
        """
        f = self._f
        carry, value = f.variable(0), f.variable(0, DOUBLE)
        for index in f.range(_LIMBS):
            limb = (self._limbs + index).load() + carry.get()
            digit, below = ((limb + 128) & 255) - 128, value.get() * (1 / 256)
            carry.set((limb - digit).binary("ashr", 8))
            value.set(below)
            with f.when(digit.differs(0)):
                fraction = _to_odd(below * _FRACTION).cast("sitofp", "double") * (1 / _FRACTION)
                value.set(digit.cast("sitofp", "double") + fraction)
        special = self._special.get()
        return ir.select(special.equals(0), value.get() * _TOP_UNIT, special)


def _to_odd(value: Value) -> Value:
    """Returns a whole number as an integer, and any other as its odd neighbour."""
    floor = value.intrinsic("floor")
    return floor.cast("fptosi", "i64") | floor.differs(value).cast("zext", "i64")


def narrowed(value: Value, to_odd: bool) -> Value:
    """Returns a float64 as a float32, with subnormals kept. `to_odd` avoids double rounding."""
    size = value.intrinsic("fabs")
    is_subnormal = size < 2.0**-126
    units = ir.select(is_subnormal, size, 0) * 2.0**149
    if to_odd:
        largest, dropped = float(np.finfo(np.float32).max), 2**29 - 1
        bits = ir.select((size > largest) & (size < np.inf), largest, size).cast("bitcast", "i64")
        size = ((bits | (bits & dropped) + dropped) & ~dropped).cast("bitcast", "double")
    small = _to_odd(units) if to_odd else units.intrinsic("roundeven").cast("fptosi", "i64")
    normal = size.cast("fptrunc", "float").cast("bitcast", "i32")
    sign = (value.cast("bitcast", "i64") >> 63).cast("trunc", "i32") << 31
    magnitude = ir.select(is_subnormal, small.cast("trunc", "i32"), normal)
    return (magnitude | sign).cast("bitcast", "float")
