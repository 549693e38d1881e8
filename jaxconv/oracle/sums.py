"""The oracle's sums: in Python's integers, in a loop that rounds each step, or in 64 bits."""

import math

import numpy as np

from jaxconv.oracle.rounding import format_limits, from_parts, round_to, widen
from jaxconv.spec.numerics import Numerics, plain_mode

_SIGNIFICAND_BITS = 53


def multiply(a: np.ndarray, b: np.ndarray, dtype: str) -> np.ndarray:
    """Returns a * b rounded to `dtype`. For complex numbers, each real operation is rounded."""
    with np.errstate(all="ignore"):
        if not dtype.startswith("complex"):
            return round_to(a * b, dtype)
        part = np.finfo(dtype).dtype.name
        real = multiply(a.real, b.real, part) - multiply(a.imag, b.imag, part)
        imaginary = multiply(a.real, b.imag, part) + multiply(a.imag, b.real, part)
        return round_to(from_parts(real, imaginary), dtype)


class Sums:
    """An array of sums of products, from +0. This class adds in 64 bits, in any order."""

    def __init__(self, shape: tuple[int, ...], numerics: Numerics) -> None:
        self.numerics = numerics
        self.index = np.arange(math.prod(shape)).reshape(shape)
        self._values = widen(np.zeros(self.index.size, numerics.accumulator))

    @np.errstate(all="ignore")
    def add(self, targets: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
        """Adds a * b to the sums at these values of `index`, in row-major order. They broadcast."""
        np.add.at(self._values, *np.broadcast_arrays(targets, a * b))

    def result(self) -> np.ndarray:
        """Returns the sums, rounded to the accumulator's type and then to `round_sum`."""
        values = round_to(self._values, self.numerics.accumulator)
        return round_to(values, self.numerics.round_sum).reshape(self.index.shape)


class SequentialSums(Sums):
    """Sums that round each product and each addition."""

    @np.errstate(all="ignore")
    def add(self, targets: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
        products = multiply(a, b, self.numerics.accumulator)
        targets, products = (each.ravel() for each in np.broadcast_arrays(targets, products))
        order = np.argsort(targets, kind="stable")
        targets, products = targets[order], products[order]
        turns = np.arange(len(targets)) - np.searchsorted(targets, targets)
        by_turn = np.argsort(turns, kind="stable")
        for now in np.split(by_turn, np.cumsum(np.bincount(turns))[:-1]):
            added = self._values[targets[now]] + products[now]
            self._values[targets[now]] = round_to(added, self.numerics.accumulator)


class ExactSums(Sums):
    """Sums in Python's integers, rounded once. The 64-bit sums collect only inf and NaN."""

    def __init__(self, shape: tuple[int, ...], numerics: Numerics) -> None:
        super().__init__(shape, numerics)
        self._integers = np.zeros(self.index.size, object)
        wide = "float64" if numerics.accumulator == "float64" else "float32"
        self._unit = 2 * (format_limits(wide)[1] - 2 * _SIGNIFICAND_BITS)

    @np.errstate(all="ignore")
    def add(self, targets: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
        (left, left_exponent), (right, right_exponent) = _integer(a), _integer(b)
        shift = np.asarray(left_exponent + right_exponent - self._unit).astype(object)
        products = np.asarray(left * right << shift, object)
        np.add.at(self._integers, *np.broadcast_arrays(targets, products))
        super().add(targets, np.where(np.isfinite(a) & np.isfinite(b), 0, a), b)

    def result(self) -> np.ndarray:
        numerics, values = self.numerics, self._values
        target = numerics.round_sum or numerics.accumulator
        if target == "float64" and numerics.accumulator != "float64":
            target = "float32"
        limits = format_limits(target)
        finite = [_rounded(total, self._unit, limits, target == "xf32") for total in self._integers]
        return round_to(np.where(values == 0, finite, values), target).reshape(self.index.shape)


WAYS_TO_SUM = {"fast": Sums, "sequential": SequentialSums, "exact": ExactSums}


def empty_sums(shape: tuple[int, ...], numerics: Numerics) -> Sums:
    """Returns sums of no terms yet, which add as `numerics.accumulate` says."""
    return WAYS_TO_SUM[plain_mode(numerics)](shape, numerics)


def _integer(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    fraction, exponent = np.frexp(np.where(np.isfinite(values), values, 0))
    significand = np.asarray(np.ldexp(fraction, _SIGNIFICAND_BITS)).astype(np.int64)
    return significand.astype(object), exponent - _SIGNIFICAND_BITS


def _rounded(total: int, unit: int, limits: tuple[int, int, float], truncates: bool) -> float:
    """Returns total * 2**unit with a format's precision. The caller deals with its range."""
    fraction_bits, least_exponent, _ = limits
    kept_unit = max(abs(total).bit_length() - 1 + unit, least_exponent) - fraction_bits
    step = 1 << (kept_unit - unit)
    whole, rest = divmod(abs(total), step)
    if not truncates and (2 * rest > step or (2 * rest == step and whole % 2)):
        whole += 1
    size = (
        float(np.ldexp(float(whole), kept_unit))
        if whole.bit_length() + kept_unit <= 1024
        else math.inf
    )
    return -size if total < 0 else size
