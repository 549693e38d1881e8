"""The instructions that add several integer products to each 32-bit lane. None saturates."""

import enum

from jaxconv.cpu.codegen.ir import Type, Value


class Dot(enum.Enum):
    """The integers in one 32-bit word. Its value is their number."""

    BYTES = 4  # VNNI's: uint8 x by int8 w.
    PAIRS = 2  # int16, which holds any value less its zero point.


def add(dot: Dot, x: Value, w: Value, total: Value) -> Value:
    """Returns the total, plus the products of the integers in each word of x and w."""
    lanes = total.type.lanes
    if dot is Dot.BYTES:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
        return total.function.call(name, total.type, total, x, w)
    # LLVM finds `pmaddwd` in this, or with VNNI `vpdpwssd`.
    left, right = (a.cast("bitcast", Type("i16", 2 * lanes)).cast("sext", "i32") for a in (x, w))
    products = left * right
    even, odd = (products.shuffle(range(first, 2 * lanes, 2)) for first in (0, 1))
    return total + (even + odd)
