"""A tensor core's arithmetic in float64, which holds each product and each block's sum exactly."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxconv.oracle.rounding import format_limits, least_normal, round_to, store
from jaxconv.spec import checks, formats
from jaxconv.spec.accumulate.tensor_cores import GPUS, GpuName, Unit, read_as, unit_for

_EXPONENT_FIELD = 0x7FF << 52


class Operand(NamedTuple):
    """Float64 values, and 2 to the exponent of each. That is 0 for zeros, inf and NaN."""

    values: np.ndarray
    powers: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, format: str) -> "Operand":
        """Subnormals are not normalised: they have the format's least normal exponent."""
        powers = (values.view(np.int64) & _EXPONENT_FIELD).view(np.float64)
        is_counted = np.isfinite(values) & (values != 0)
        return cls(values, np.where(is_counted, np.maximum(powers, least_normal(format)), 0))

    def at(self, index: object) -> "Operand":
        return Operand(self.values[index], self.powers[index])  # type: ignore[call-overload]


@np.errstate(all="ignore")
def add_block(
    c: np.ndarray, a: Operand, b: Operand, unit: Unit, is_term: np.ndarray | None = None
) -> np.ndarray:
    """Returns c plus the products along the first axis, or just those that are terms."""
    products = a.values * b.values if is_term is None else np.where(is_term, a.values * b.values, 0)
    top = (a.powers * b.powers).max(axis=0, initial=2.0**unit.least_exponent)
    step = np.maximum(top, Operand.of(c, "float32").powers) * 2.0**-unit.kept_bits
    total = np.asarray((np.trunc(products / step).sum(axis=0) + np.trunc(c / step)) * step)
    fraction_bits, least_exponent, largest = format_limits(unit.accumulator)
    ulp = Operand.of(total, "float64").powers * 2.0**-unit.result_bits
    ulp = np.maximum(ulp, 2.0 ** (least_exponent - fraction_bits))
    total = (np.rint if unit.rounding == "nearest" else np.trunc)(total / ulp) * ulp
    return np.where(np.abs(total) > largest, total * np.inf, total + 0.0)


def add_products(c: np.ndarray, a: Operand, b: Operand, unit: Unit) -> np.ndarray:
    """Returns c plus the products along the first axis, which go in blocks from its start."""
    for first in range(0, len(a.values), unit.block):
        block = np.s_[first : first + unit.block]
        c = add_block(c, a.at(block), b.at(block), unit)
    return c


def as_read(operand: np.ndarray) -> np.ndarray:
    """Returns an operand in float64, less the bits that a tensor core ignores in a float32."""
    return round_to(np.ascontiguousarray(operand), "xf32" if operand.dtype == np.float32 else None)


def checked_arguments(
    a: ArrayLike, b: ArrayLike, c: ArrayLike, gpu: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray, Unit]:
    """Returns a dot's arrays, broadcast to its shape, and the unit that their types select."""
    a, b = np.asarray(a), np.asarray(b)
    c = np.asarray(c, np.float32 if type(c) in (int, float) else None)
    if not a.ndim or a.shape[-1:] != b.shape[-1:]:
        raise ValueError(
            f"a has shape {a.shape} and b has {b.shape}; pass arrays whose last axes, which are "
            "summed, have one size."
        )
    names = [formats.array_dtype(name, each) for name, each in (("a", a), ("b", b))]
    accumulator = formats.array_dtype("c", c, ("float32", "float16"))
    unit = unit_for(checks.choice("gpu", gpu, GPUS), names, accumulator)
    shape = np.broadcast_shapes(a.shape[:-1], b.shape[:-1], c.shape)
    a, b = (np.expand_dims(each, tuple(range(len(shape) + 1 - each.ndim))) for each in (a, b))
    return a, b, np.broadcast_to(c, shape), unit


def tensor_core_dot(a: ArrayLike, b: ArrayLike, c: ArrayLike, gpu: GpuName) -> np.ndarray:
    """Returns c + sum(a * b) over the last axis, as a GPU's tensor cores compute it.

    Args:
      a, b: float16, bfloat16, fp8, or float32, whose last 13 bits are ignored to make tf32.
      c: The accumulator, float32 or float16. The result has its type. All three broadcast.
      gpu: "v100", "a100", "ada", "h100" or "b200".
    """
    a, b, c, unit = checked_arguments(a, b, c, gpu)
    left, right = (
        Operand.of(as_read(np.moveaxis(each, -1, 0)), format)
        for each, format in zip((a, b), read_as([a.dtype.name, b.dtype.name]), strict=True)
    )
    return store(add_products(round_to(c, None), left, right, unit), unit.accumulator)
