"""`View`: a strided array in memory that is read and written as float32 or int32 vectors."""

import dataclasses
import math
from collections.abc import Sequence

from jaxconv.cpu.codegen import ir
from jaxconv.cpu.codegen.ir import Element, Int, Pointer, Value

ELEMENTS: dict[str, Element] = {"float32": "float", "float16": "i16", "bfloat16": "i16"}
WITH_FP8: dict[str, Element] = ELEMENTS | {"float8_e4m3fn": "i8", "float8_e5m2": "i8"}
INTEGERS: dict[str, Element] = {"int8": "i8", "uint8": "i8", "int16": "i16", "int32": "i32"}
READABLE = WITH_FP8 | INTEGERS


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _from_float16(stored: Value) -> Value:
    """Widens with integer operations, as LLVM 22 miscompiles `fpext` of a masked, shuffled load."""
    bits = stored.cast("zext", "i32")
    magnitude, rebias = bits & 0x7FFF, (127 - 15) << 23
    normal = (magnitude << 13) + rebias
    subnormal = (magnitude.cast("sitofp", "float") * 2.0**-24).cast("bitcast", "i32")
    finite = ir.select(magnitude < 0x400, subnormal, normal)
    widened = ir.select(magnitude < 0x7C00, finite, normal + rebias)
    return (widened | ((bits ^ magnitude) << 16)).cast("bitcast", "float")


def _from_float8_e4m3fn(stored: Value) -> Value:
    """Widens by way of the float16 that has the same fields, and so is 256 times smaller."""
    bits = stored.cast("zext", "i16")
    half = ir.select((bits & 0x7F).equals(0x7F), 0x7E00, ((bits & 0x7F) << 7) | (bits >> 7 << 15))
    return _from_float16(half) * 256


def _narrow(value: Value, dtype: str) -> Value:
    """Rounds to nearest, with ties to even."""
    if dtype in ("float32", "int32"):
        return value
    if dtype in INTEGERS:
        return value.cast("trunc", INTEGERS[dtype])
    if dtype == "float16":
        return value.cast("fptrunc", "half").cast("bitcast", "i16")
    # The hardware's conversion to bfloat16 would flush subnormals.
    bits = value.cast("bitcast", "i32")
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return ir.select(value.equals(value), rounded, 0x7FC0).cast("trunc", "i16")


@dataclasses.dataclass(frozen=True)
class View:
    """A strided array in memory. Its strides and offset count elements."""

    base: Pointer
    strides: tuple[int, ...]
    offset: Int = 0
    dtype: str = "float32"

    @classmethod
    def of(cls, address: Value, dtype: str, strides: Sequence[int]) -> "View":
        return cls(Pointer(address, READABLE[dtype]), tuple(strides), 0, dtype)

    @property
    def pointer(self) -> Pointer:
        return self.base + self.offset

    def moved(self, *indices: Int) -> "View":
        """Returns the view that starts at these indices of the first axes."""
        return self.shifted(ir.dot(indices, self.strides[: len(indices)]))

    def shifted(self, elements: Int) -> "View":
        return View(self.base, self.strides, self.offset + elements, self.dtype)

    def at(self, *indices: Int) -> "View":
        """Returns the view at these indices of the first axes, without those axes."""
        return self.moved(*indices).with_strides(self.strides[len(indices) :])

    def with_strides(self, strides: Sequence[int]) -> "View":
        return View(self.base, tuple(strides), self.offset, self.dtype)

    def widen(self, stored: Value) -> Value:
        if self.dtype in INTEGERS and self.dtype != "int32":
            return stored.cast("zext" if self.dtype == "uint8" else "sext", "i32")
        if self.dtype == "float16":
            return _from_float16(stored)
        if self.dtype == "bfloat16":
            return (stored.cast("zext", "i32") << 16).cast("bitcast", "float")
        if self.dtype == "float8_e5m2":
            return _from_float16(stored.cast("zext", "i16") << 8)
        return _from_float8_e4m3fn(stored) if self.dtype == "float8_e4m3fn" else stored

    def load(self, stride: int, lanes: int, count: Int | None = None) -> Value:
        """Reads elements that lie `stride` apart, and touches none from `count` on."""
        if stride == 0 or lanes == 1:
            return self.widen(self.pointer.load()).broadcast(lanes)
        if stride == 1:
            return self.widen(self.pointer.load(lanes, count))
        if stride == 2:
            both = self.pointer.load(2 * lanes, 2 * (lanes if count is None else count) - 1)
            return self.widen(both.shuffle(range(0, 2 * lanes, 2)))
        return self.widen(self.pointer.gather(stride, lanes, count))

    def store(self, value: Value, count: Int | None = None) -> None:
        self.pointer.store(_narrow(value, self.dtype), count)
