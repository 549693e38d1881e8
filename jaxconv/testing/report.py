"""Comparing arrays, and saying how they differ."""

import dataclasses
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class CheckError:
    """One failed check.

    Attributes:
      max_error: The largest absolute difference among the wrong elements. NaN counts as inf.
      worst_index: Where that is.
      both_all_zero: Both arrays are all zeros, which usually means that nothing was computed.
      mismatch: Set if the shapes or dtypes differ, and no element was compared.
    """

    name: str
    wrong_elements: int
    total_elements: int
    max_error: float
    both_all_zero: bool = False
    worst_index: tuple[int, ...] | None = None
    mismatch: str | None = None

    def __str__(self) -> str:
        if self.mismatch:
            return f"{self.name}: {self.mismatch}"
        if not self.wrong_elements:
            return f"{self.name}: both arrays are all zeros (allow_all_zero=True accepts that)"
        share = self.wrong_elements / self.total_elements
        return (
            f"{self.name}: {self.wrong_elements:,} of {self.total_elements:,} elements wrong "
            f"({share:.2%}), largest error {self.max_error:.6g} at {self.worst_index}"
        )


class ValidationReport:
    """Collects checks. `errors` holds the failures, in order. Each check returns if it passed."""

    def __init__(self) -> None:
        self.errors: list[CheckError] = []
        self.checks = 0

    @property
    def ok(self) -> bool:
        return not self.errors

    def check(
        self,
        name: str,
        actual: Any,
        expected: Any,
        *,
        rtol: float = 1e-3,
        atol: Any = 1e-3,
        allow_all_zero: bool = False,
        allow_nonfinite: bool = False,
    ) -> bool:
        """Requires `|actual - expected| <= atol + rtol * |expected|`. `atol` may be an array.

        An inf or a NaN is wrong, unless `allow_nonfinite` is set and the other array has the same.
        """
        for argument, tolerance in (("rtol", rtol), ("atol", atol)):
            if np.any(np.asarray(tolerance) < 0):
                raise ValueError(f"{argument}={tolerance!r} is negative; pass zero or more.")
        actual, expected = np.asarray(actual), np.asarray(expected)
        if not self._comparable(name, actual, expected):
            return False
        with np.errstate(all="ignore"):
            a, b = _widen(actual), _widen(expected)
            right = _distance(actual, expected) <= atol + rtol * np.abs(b)
            right &= np.isfinite(a) & np.isfinite(b)
            if allow_nonfinite:
                right |= (np.isinf(b) & (a == b)) | (np.isnan(a) & np.isnan(b))
        return self._record(name, actual, expected, ~right, allow_all_zero)

    def check_bitwise(
        self, name: str, actual: Any, expected: Any, *, allow_all_zero: bool = False
    ) -> bool:
        """Requires the same bits: -0 differs from +0, and a NaN equals only the same NaN."""
        actual, expected = np.asarray(actual), np.asarray(expected)
        if not self._comparable(name, actual, expected):
            return False
        raw = f"V{actual.dtype.itemsize}"
        wrong = np.asarray(actual.view(raw) != expected.view(raw))
        return self._record(name, actual, expected, wrong, allow_all_zero)

    def raise_if_failed(self) -> None:
        if self.errors:
            raise AssertionError(str(self))

    def __str__(self) -> str:
        summary = f"{len(self.errors)} of {self.checks} checks failed"
        return "\n  ".join([summary, *map(str, self.errors)])

    def _comparable(self, name: str, actual: np.ndarray, expected: np.ndarray) -> bool:
        self.checks += 1
        if (actual.shape, actual.dtype) == (expected.shape, expected.dtype):
            return True
        mismatch = (
            f"got {actual.dtype}{list(actual.shape)}, "
            f"expected {expected.dtype}{list(expected.shape)}"
        )
        self.errors.append(
            CheckError(name, expected.size, expected.size, np.inf, mismatch=mismatch)
        )
        return False

    def _record(
        self, name: str, actual: np.ndarray, expected: np.ndarray, wrong: Any, allow_all_zero: bool
    ) -> bool:
        all_zero = bool(actual.size and not (actual != 0).any() and not (expected != 0).any())
        if wrong.any():
            with np.errstate(all="ignore"):
                errors = _distance(actual[wrong], expected[wrong])
            errors = np.where(np.isnan(errors), np.inf, errors)
            worst = np.unravel_index(np.flatnonzero(wrong)[errors.argmax()], actual.shape)
            where = tuple(map(int, worst))
            error = CheckError(name, errors.size, actual.size, float(errors.max()), all_zero, where)
        elif all_zero and not allow_all_zero:
            error = CheckError(name, 0, actual.size, 0.0, both_all_zero=True)
        else:
            return True
        self.errors.append(error)
        return False


def _widen(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind in "iu":  # float64 cannot tell large integers apart.
        return (np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)) * 1.0
    return np.abs(_widen(a) - _widen(b))
