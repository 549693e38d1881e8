"""`Verdict`: what the judge found in an output, and its wording."""

import dataclasses
import functools

import numpy as np

from jaxconv.check import elements
from jaxconv.check.diagnosis import location, tensor_cores
from jaxconv.check.diagnosis.hypothesis import Cause
from jaxconv.check.expectation import ELEMENT_DEVIATIONS, Comparison, Expectation, TestName
from jaxconv.check.problems import Problem
from jaxconv.check.report import CheckError
from jaxconv.oracle.rounding import widen

_FAILURES = {
    "bits": "differ from the defined bits",
    "equality": "differ from the exact result, though no sum of this data needs rounding",
    "tolerance": "are outside the stated tolerance",
    "bound": "are outside the error bound",
    "element": "are outside the probabilistic bound, so rounding does not explain them",
}
_SMALL_ERROR = 0.05  # As a share of the RMS result. Another algorithm could explain this much.


@dataclasses.dataclass(frozen=True, repr=False)
class Verdict:
    """Whether an output is right, and if not, why. `str` gives the report, and `bool` gives `ok`.

    The arrays hold the rows that were checked.
    """

    stated: Expectation
    actual: np.ndarray
    comparison: Comparison
    causes: list[Cause]

    @property
    def ok(self) -> bool:
        """Whether it passed every test, and those could have shown an error."""
        return self.failed_test is None and self.is_conclusive

    @property
    def cause(self) -> str | None:
        """The name of the fault that explains the output, such as "dropped tail"."""
        return self.causes[0].kind if self.causes else None

    @property
    def failed_test(self) -> TestName | None:
        return self.comparison.failed_test or ("fault" if self.causes else None)

    @functools.cached_property
    def match(self) -> tensor_cores.Match | None:
        """Told a `gpu`, the unit and the order that give a right output's bits, if one is found."""
        return self._search.match if self._search else None

    @functools.cached_property
    def _search(self) -> tensor_cores.Outcome | None:
        is_told = self.ok and self.stated.method.unit and not self.problem.has_scales
        return tensor_cores.search_as_told(self.stated, self.actual) if is_told else None

    @functools.cached_property
    def is_conclusive(self) -> bool:
        """Whether it failed, or else a kernel that computed nothing would have."""
        if self.failed_test:
            return True
        stated, expected = self.stated, widen(self.expected)
        if not (np.isfinite(expected) & (expected != 0)).any():
            return False
        blank = np.zeros_like(self.expected)
        if self.problem.sums_products:
            blank = stated.result_from(np.zeros(expected.shape, stated.sums.dtype))
        return stated.compare(blank).failed_test is not None

    @property
    def problem(self) -> Problem:
        return self.stated.problem

    @property
    def chosen(self) -> np.ndarray:
        return self.stated.chosen

    @property
    def expected(self) -> np.ndarray:
        return self.stated.expected

    @property
    def wrong(self) -> np.ndarray:
        return self.comparison.wrong

    @functools.cached_property
    @np.errstate(all="ignore")
    def allowed(self) -> np.ndarray:
        """How far each element may be from the expected one, under the tests that were reached."""
        stated = self.stated
        if stated.is_exact or self.comparison.failed_test == "bound" or stated.has_tolerance:
            return stated.bound
        ends = stated.element_range(self.comparison.truncation)
        low, high = (np.abs(each - widen(self.expected)) for each in ends)
        return np.fmin(stated.bound, np.maximum(low, high))

    @np.errstate(all="ignore")
    def errors(self) -> np.ndarray:
        """Returns each element's absolute error. NaN counts as inf, unless it is expected."""
        zero = np.zeros(())
        differs, error = elements.by_tolerance(
            self.actual, self.expected, zero, zero, nonfinite=True
        )
        return np.where(differs, np.where(np.isnan(error), np.inf, error), 0)

    def findings(self) -> list[str]:
        """Returns sentences that give the causes, and say where the errors lie."""
        lines = [f"Cause: {cause}." for cause in self.causes]
        if not self.wrong.any() or (self.causes and not self.causes[0].is_local):
            return lines
        where = "; ".join(location.describe(self.problem, self.chosen, self.actual, self.wrong))
        if self.causes and where == location.NOWHERE:
            return lines
        return [*(lines or ["None of the usual faults explains it."]), f"The errors lie {where}."]

    def as_error(self, name: str) -> CheckError:
        """Returns a failure as a report holds it."""
        errors = self.errors()
        wrong = self.wrong if self.wrong.any() else errors > 0
        place = int(np.where(wrong, errors, -1).argmax())
        largest, at = float(errors.flat[place]), self._coordinates(place)
        note = f"it fails the {self.failed_test} test"
        return CheckError(name, int(wrong.sum()), wrong.size, largest, False, at, note=note)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return f"<Verdict {self._headline()}{f' Cause: {self.cause}.' if self.cause else ''}>"

    def __str__(self) -> str:
        lines = [self._headline(), *map(str, filter(None, [self._search])), *self.findings()]
        return "\n".join([*lines, *self._worst(), *self._cautions()])

    def _coordinates(self, place: int) -> tuple[int, ...]:
        return tuple(int(index.flat[place]) for index in self.problem.rows.indices(self.chosen))

    def _headline(self) -> str:
        total, count = self.problem.output_type().size, self.wrong.size
        checked = f"{count:,} elements" + (f" sampled from {total:,}" if count < total else "")
        wrong, test = self.wrong.sum(), self.failed_test
        if test == "whole":
            return (
                f"FAIL: the whole output's error is more than rounding gives. {wrong:,} of "
                f"{checked} are off by two standard deviations, against at most "
                f"{self.comparison.most_wrong:,.1f} in a right one."
            )
        if test == "fault":
            return f"FAIL: all {checked} are within the bounds, but a fault fits them far better."
        if test:
            return f"FAIL: {wrong:,} of {checked} ({wrong / count:.2%}) {_FAILURES[test]}."
        if not self.is_conclusive:
            return f"INCONCLUSIVE: no test could have seen an error, because {self._why_blind()}."
        if self.stated.has_tolerance:
            return f"PASS: all {checked} are within the stated tolerance."
        if self.problem.is_bitwise:
            return f"PASS: all {checked} have the defined bits."
        if self.stated.is_exact:
            return f"PASS: of {checked}, 100.0% equal the exact result, as they must on this data."
        return (
            f"PASS: all {checked} are within the probabilistic bound, and "
            f"{(self.errors() == 0).mean():.1%} equal the exact result."
        )

    def _why_blind(self) -> str:
        expected = widen(self.expected)
        if not (np.isfinite(expected) & (expected != 0)).any():
            return "the right result is all zeros, inf or NaN. Check the inputs"
        if self.stated.has_tolerance:
            return "a kernel that computes nothing is within the tolerance too. Lower it"
        return (
            "a kernel that computes nothing would pass too: the sums are lost in their rounding "
            "errors or in the epilogue. Use the data of `jaxconv generate`"
        )

    def _worst(self) -> list[str]:
        errors, lines = np.where(self.wrong, self.errors(), -1).ravel(), []
        digits = 17 if self.expected.itemsize == 8 else 10
        for place in np.argsort(-errors, kind="stable")[: min(self.wrong.sum(), 3)]:
            got, wanted = (widen(each.flat[place]) for each in (self.actual, self.expected))
            lines.append(
                f"  at {self._coordinates(place)}: got {got:.{digits}g}, expected "
                f"{wanted:.{digits}g} +- {self.allowed.flat[place]:.2g}"
            )
        return lines

    @np.errstate(all="ignore")
    def _cautions(self) -> list[str]:
        stated, sizes, lines = self.stated, np.abs(widen(self.expected)), []
        if self.is_conclusive and (count := (~np.isfinite(sizes)).sum()):
            lines.append(f"Note: {count:,} elements of the right result are inf or NaN.")
        if stated.has_tolerance or self.problem.is_bitwise or not self.problem.sums_products:
            return lines
        if self.ok and self.comparison.truncation:
            lines.append(
                "Note: the errors are too large for sums that round to nearest. Sums that "
                "truncate, as tensor cores do, could give them."
            )
        if self.ok and not stated.is_exact:
            allowed = ELEMENT_DEVIATIONS * np.median(stated.deviation(self.comparison.truncation))
            if (terms := allowed / self._typical_term()) > 1:
                lines.append(
                    f"Note: an error the size of {terms:,.0f} of a sum's terms could go unseen in "
                    "one element. On the data of `jaxconv generate`, any change is seen."
                )
        is_small = self.errors().max() < _SMALL_ERROR * np.sqrt(np.nanmean(sizes**2))
        if is_small and not self.causes and self.wrong.mean() > 0.01:
            lines.append(
                "Note: the errors are small. If the kernel uses Winograd's method, an FFT or a "
                "narrow workspace, declare it with accumulate, fft or workspace_dtype."
            )
        return lines

    def _typical_term(self) -> float:
        terms = self.stated.oracles[0].terms()
        products = np.abs(terms.products(np.linspace(0, terms.places.size - 1, 8).astype(int)))
        return np.sqrt(np.mean(products[products > 0] ** 2)) if products.any() else np.inf
