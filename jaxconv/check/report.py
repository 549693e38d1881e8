"""`ValidationReport`: compares arrays, and says how they differ."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxconv.check import elements, scanning
from jaxconv.check.elements import Array
from jaxconv.spec import checks, formats

type Summary = tuple[Array, Array, list[tuple[Array, ...]]]
_WORST_KEPT = 5


class WrongElement(NamedTuple):
    at: tuple[int, ...]
    actual: Array
    expected: Array


@dataclasses.dataclass(frozen=True)
class CheckError:
    """One failed check.

    Attributes:
      max_error: The largest absolute difference among the wrong elements. NaN counts as inf.
      worst_index: Where that is.
      both_all_zero: Both arrays are all zeros, which usually means that nothing was computed.
      mismatch: Set if the shapes or dtypes differ, and no element was compared.
      worst: Up to five of the wrong elements, the worst first.
      note: What else the check measured.
    """

    name: str
    wrong_elements: int
    total_elements: int
    max_error: float
    both_all_zero: bool = False
    worst_index: tuple[int, ...] | None = None
    mismatch: str | None = None
    # Not fields, so that `asdict` stays plain data, in the form that results files hold.
    worst: dataclasses.InitVar[tuple[WrongElement, ...]] = ()
    note: dataclasses.InitVar[str] = ""

    def __post_init__(self, worst: tuple[WrongElement, ...], note: str) -> None:
        vars(self).update(worst=worst, note=note)

    def __str__(self) -> str:
        if self.mismatch:
            return f"{self.name}: {self.mismatch}"
        if not self.wrong_elements:
            return f"{self.name}: both arrays are all zeros (allow_all_zero=True accepts that)"
        share, note = self.wrong_elements / self.total_elements, vars(self)["note"]
        return (
            f"{self.name}: {self.wrong_elements:,} of {self.total_elements:,} elements wrong "
            f"({share:.2%}), largest error {self.max_error:.6g} at {self.worst_index}"
            f"{note and f'; {note}'}"
        )


class ValidationReport:
    """Collects checks. `errors` holds the failures, in order. Each returns whether it passed.

    A check never broadcasts or converts: another shape or dtype is a failure. So are two arrays of
    zeros, unless `allow_all_zero` is set. An inf or a NaN is wrong, unless `allow_nonfinite` is set
    and the other array has the same. Arrays are compared in blocks, on the device that holds them.
    """

    def __init__(self) -> None:
        self.errors: list[CheckError] = []
        self.checks = 0

    @property
    def ok(self) -> bool:
        return not self.errors

    def check(
        self,
        name: str,
        actual: ArrayLike,
        expected: ArrayLike,
        *,
        rtol: ArrayLike = 1e-3,
        atol: ArrayLike = 1e-3,
        allow_all_zero: bool = False,
        allow_nonfinite: bool = False,
    ) -> bool:
        """Requires `|actual - expected| <= atol + rtol * |expected|`. Either may be an array."""
        tolerances = {"rtol": _tolerance("rtol", rtol), "atol": _tolerance("atol", atol)}
        if not (pair := self._pair(name, actual, expected)):
            return False
        for argument, tolerance in tolerances.items():
            _check_broadcasts(argument, tolerance.shape, pair[1].shape)
        summary = _summariser(elements.by_tolerance, nonfinite=allow_nonfinite)
        return self._record(_compare(name, summary, *pair, *tolerances.values()), allow_all_zero)

    def check_by_accumulations(
        self,
        name: str,
        actual: ArrayLike,
        expected: ArrayLike,
        n: int,
        *,
        compute: DTypeLike | None = None,
        accumulator: DTypeLike | None = None,
        **allowances: bool,
    ) -> bool:
        """Requires Composable Kernel's tolerance for sums of `n` terms. It can be very loose.

        `rtol = max(u_compute, u_expected, n * u_accumulator)`, with u half the ULP of 1 in each
        type, and `atol = rtol * max(|expected|)`. `compute` defaults to the arrays' dtype, and
        `accumulator` to `compute`. Integers must be equal.
        """
        n, expected = checks.integer("n", n, least=0), scanning.as_array("expected", expected)
        own = _unit("expected", expected.dtype)
        operands = own if compute is None else _unit("compute", compute)
        summed = operands if accumulator is None else _unit("accumulator", accumulator)
        rtol = max(own, operands, n * summed) if own else 0.0
        atol = rtol * _largest_finite(expected)
        return self.check(name, actual, expected, rtol=rtol, atol=atol, **allowances)

    def check_bitwise(
        self, name: str, actual: ArrayLike, expected: ArrayLike, *, allow_all_zero: bool = False
    ) -> bool:
        """Requires the same bits: -0 differs from +0, and a NaN equals only the same NaN."""
        if not (pair := self._pair(name, actual, expected)):
            return False
        return self._record(_compare(name, _summariser(elements.by_bits), *pair), allow_all_zero)

    def check_ulps(
        self,
        name: str,
        actual: ArrayLike,
        expected: ArrayLike,
        ulps: int = 1,
        *,
        allow_all_zero: bool = False,
        allow_nonfinite: bool = False,
    ) -> bool:
        """Requires each value, or each part of a complex one, within `ulps` steps of its type."""
        most = np.asarray(float(checks.integer("ulps", ulps, least=0)))
        if not (pair := self._pair(name, actual, expected)):
            return False
        if pair[0].dtype.name in ("float128", "complex256"):
            raise TypeError(f"actual has dtype {pair[0].dtype}; count ULPs in 64 bits or fewer.")
        summary = _summariser(elements.by_ulps, nonfinite=allow_nonfinite)
        error = _compare(name, summary, *pair, most, note=f"the limit is {ulps} ULPs")
        return self._record(error, allow_all_zero)

    def check_nmse(
        self,
        name: str,
        actual: ArrayLike,
        expected: ArrayLike,
        nmse: float = 1e-7,
        *,
        allow_all_zero: bool = False,
    ) -> bool:
        """Requires `sum(|actual - expected|**2) / sum(|expected|**2) <= nmse`, as ggml does.

        If that fails, the wrong elements are those with more than their share of the error.
        """
        limit = float(_tolerance("nmse", nmse))
        if not (pair := self._pair(name, actual, expected)):
            return False
        scale = _largest_finite(pair[1]) or 1.0  # Keeps the squares within range.
        blocks = [each for _, each in scanning.scan(_squares, [*pair, np.asarray(scale)])]
        errors, signal = (sum(float(block[i]) for block in blocks) for i in (0, 1))
        passed = errors <= limit * signal < math.inf
        share = scale * math.sqrt(limit * signal / max(pair[1].size, 1))
        atol = np.asarray(math.inf if passed or math.isnan(share) else share)
        note = f"the NMSE is {errors / signal if signal else math.inf:.3g}, over {limit:g}"
        summary = _summariser(elements.by_tolerance, nonfinite=False)
        error = _compare(name, summary, *pair, np.zeros(()), atol, note=note)
        return self._record(error, allow_all_zero)

    def raise_if_failed(self) -> None:
        if self.errors:
            raise AssertionError(str(self))

    def __str__(self) -> str:
        summary = f"{len(self.errors)} of {self.checks} checks failed"
        return "\n  ".join([summary, *map(str, self.errors)])

    def _pair(
        self, name: str, actual: ArrayLike, expected: ArrayLike
    ) -> tuple[Array, Array] | None:
        """Returns the two arrays, if they can be compared."""
        pair = scanning.as_array("actual", actual), scanning.as_array("expected", expected)
        self.checks += 1
        got, wanted = (f"{each.dtype.name}{list(each.shape)}" for each in pair)
        if got == wanted:
            return pair
        size, mismatch = pair[1].size, f"got {got}, expected {wanted}"
        self.errors.append(CheckError(name, size, size, np.inf, mismatch=mismatch))
        return None

    def _record(self, error: CheckError, allow_all_zero: bool) -> bool:
        failed = bool(error.wrong_elements) or (error.both_all_zero and not allow_all_zero)
        if failed:
            self.errors.append(error)
        return not failed


def _tolerance(name: str, value: ArrayLike) -> Array:
    array = scanning.as_array(name, value)
    if array.dtype.kind == "c" or (array < 0).any():
        raise ValueError(f"{name}={value!r} is negative or complex; pass zero or more.")
    return array


def _check_broadcasts(name: str, shape: tuple[int, ...], target: tuple[int, ...]) -> None:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    if len(shape) > len(target) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(f"{name} has shape {shape}; pass a number, or the arrays' shape {target}.")


def _unit(name: str, dtype: DTypeLike) -> float:
    """Returns half the ULP of 1, or 0 for integers."""
    if isinstance(dtype, str) and dtype in formats.FORMATS:
        return 2.0 ** -(formats.FORMATS[dtype].fraction_bits + 1)
    try:
        return 2.0 ** -(ml_dtypes.finfo(dtype).nmant + 1) if elements.is_float(dtype) else 0.0
    except TypeError:
        raise TypeError(f"{name}={dtype!r} is not a dtype; pass one like 'float32'.") from None


def _block_largest(block: Array) -> Array:
    xp = block.__array_namespace__()
    sizes = xp.abs(elements.widen(block))
    return xp.where(xp.isfinite(sizes), sizes, 0).max()


def _largest_finite(array: Array) -> float:
    return max((float(each) for _, each in scanning.scan(_block_largest, [array])), default=0.0)


def _squares(actual: Array, expected: Array, scale: Array) -> tuple[Array, Array]:
    sizes = elements.distance(actual, expected), abs(elements.widen(expected))
    errors, signal = (((each / scale) ** 2).sum() for each in sizes)
    return errors, signal


@functools.cache  # One function for each kind of check, so that JAX compiles it once.
def _summariser(
    compare: Callable[..., elements.Comparison], **options: bool
) -> Callable[..., Summary]:
    def summary(actual: Array, expected: Array, *limits: Array) -> Summary:
        """Returns the count of wrong elements, whether any is not zero, and the worst few."""
        xp = actual.__array_namespace__()
        wrong, error = compare(actual, expected, *limits, **options)
        nonzero = (elements.widen(actual) != 0).any() | (elements.widen(expected) != 0).any()
        error = xp.where(wrong, xp.where(xp.isnan(error), np.inf, error), -1)
        places = []
        for _ in range(min(_WORST_KEPT, error.size) if xp is not np or wrong.any() else 0):
            place = error.argmax()
            places.append((error[place], place, actual[place], expected[place]))
            error = xp.where(xp.arange(error.size) == place, -1, error)
        return wrong.sum(), nonzero, places

    return summary


def _compare(
    name: str, summary: Callable[..., Summary], *arrays: Array, note: str = ""
) -> CheckError:
    shape, size = arrays[0].shape, arrays[0].size
    wrong, all_zero, worst = 0, size > 0, list[tuple[float, int, Array, Array]]()
    for first, (count, nonzero, places) in scanning.scan(summary, arrays):
        wrong, all_zero = wrong + int(count), all_zero and not nonzero
        worst += [(float(error), first + int(at), a, b) for error, at, a, b in places if error >= 0]
        worst = sorted(worst, key=lambda each: -each[0])[:_WORST_KEPT]
    found = tuple(
        WrongElement(
            tuple(map(int, np.unravel_index(at, shape))), np.asarray(a)[()], np.asarray(b)[()]
        )
        for _, at, a, b in worst
    )
    largest, where = (worst[0][0], found[0].at) if worst else (0.0, None)
    return CheckError(name, wrong, size, largest, all_zero, where, worst=found, note=note)
