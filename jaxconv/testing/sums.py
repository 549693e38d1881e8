"""The oracle's sums: in Python's integers, in a loop that rounds each step, or in 64 bits."""

import math
from typing import Any

import numpy as np

from jaxconv.spec.numerics import Numerics, plain_mode
from jaxconv.testing.rounding import format_limits, from_parts, round_to, widen

_SIGNIFICAND_BITS = 53


def multiply(a: Any, b: Any, dtype: str) -> np.ndarray:
    """A product rounded to `dtype`. A complex one rounds each of its four products and two sums."""
    with np.errstate(all="ignore"):
        if not dtype.startswith("complex"):
            return round_to(a * b, dtype)
        part = np.finfo(dtype).dtype.name
        real = multiply(a.real, b.real, part) - multiply(a.imag, b.imag, part)
        imaginary = multiply(a.real, b.imag, part) + multiply(a.imag, b.real, part)
        return round_to(from_parts(real, imaginary), dtype)


class Sums:
    """An array of sums of products, from +0, by `numerics.accumulate`."""

    def __init__(self, shape: tuple[int, ...], numerics: Numerics) -> None:
        self.numerics = numerics
        self.mode = plain_mode(numerics)
        self.index = np.arange(math.prod(shape)).reshape(shape)
        # In exact mode this holds only the inf and NaN.
        self._values = widen(np.zeros(self.index.size, numerics.accumulator))
        self._integers = np.zeros(self.index.size if self.mode == "exact" else 0, object)
        wide = "float64" if numerics.accumulator == "float64" else "float32"
        self._unit = 2 * (format_limits(wide)[1] - 2 * _SIGNIFICAND_BITS)

    def add(self, targets: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
        """Adds a * b to the sums at these values of `index`, in row-major order. They broadcast."""
        with np.errstate(all="ignore"):
            if self.mode == "sequential":
                products = multiply(a, b, self.numerics.accumulator)
                self._add_in_order(
                    *(each.ravel() for each in np.broadcast_arrays(targets, products))
                )
                return
            products = a * b
            if self.mode == "exact":
                products = np.where(np.isfinite(a) & np.isfinite(b), 0, products)
                (left, left_exponent), (right, right_exponent) = _integer(a), _integer(b)
                shift = np.asarray(left_exponent + right_exponent - self._unit).astype(object)
                np.add.at(
                    self._integers,
                    *np.broadcast_arrays(targets, np.asarray(left * right << shift, object)),
                )
            np.add.at(self._values, *np.broadcast_arrays(targets, products))

    def _add_in_order(self, targets: np.ndarray, products: np.ndarray) -> None:
        order = np.argsort(targets, kind="stable")
        targets, products = targets[order], products[order]
        turns = np.arange(len(targets)) - np.searchsorted(targets, targets)
        by_turn = np.argsort(turns, kind="stable")
        for now in np.split(by_turn, np.cumsum(np.bincount(turns))[:-1]):
            added = self._values[targets[now]] + products[now]
            self._values[targets[now]] = round_to(added, self.numerics.accumulator)

    def result(self) -> np.ndarray:
        """Steps 3 and 4."""
        numerics, values = self.numerics, self._values
        if self.mode != "exact":
            values = round_to(values, numerics.accumulator)
            return round_to(values, numerics.round_sum).reshape(self.index.shape)
        target = numerics.round_sum or numerics.accumulator
        if target == "float64" and numerics.accumulator != "float64":
            target = "float32"
        limits = format_limits(target)
        finite = [_rounded(total, self._unit, limits, target == "xf32") for total in self._integers]
        return round_to(np.where(values == 0, finite, values), target).reshape(self.index.shape)


def _integer(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    fraction, exponent = np.frexp(np.where(np.isfinite(values), values, 0))
    significand = np.asarray(np.ldexp(fraction, _SIGNIFICAND_BITS)).astype(np.int64)
    return significand.astype(object), exponent - _SIGNIFICAND_BITS


def _rounded(total: int, unit: int, limits: tuple[int, int, float], truncates: bool) -> float:
    """total * 2**unit with a format's precision. The caller deals with its range."""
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
