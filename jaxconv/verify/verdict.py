"""Judging an output: the comparison, the diagnosis, and the words for both."""

import dataclasses

import numpy as np

from jaxconv.spec import formats
from jaxconv.testing import elements, rounding
from jaxconv.verify import diagnosis, whereabouts
from jaxconv.verify.hypothesis import Cause
from jaxconv.verify.subject import Subject

# Beyond these a check takes minutes, so by default it is of a sample.
_MOST_PRODUCTS, _MOST_ELEMENTS = 2**33, 2**24


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The arrays are for the rows in `picks`."""

    subject: Subject
    picks: np.ndarray
    expected: np.ndarray
    bound: np.ndarray
    wrong: np.ndarray
    causes: list[Cause]

    @property
    def actual(self) -> np.ndarray:
        return self.subject.actual(self.picks)

    @property
    def is_vacuous(self) -> bool:
        """Whether the inputs are such that a kernel which did nothing could pass."""
        expected = rounding.widen(self.expected)
        return not (np.isfinite(expected) & (expected != 0)).any()

    @property
    def passed(self) -> bool:
        return not (self.wrong.any() or self.causes or self.is_vacuous)

    @np.errstate(all="ignore")
    def errors(self) -> np.ndarray:
        """NaN counts as inf, unless it is expected."""
        differs, error = elements.by_tolerance(
            self.actual, self.expected, *np.zeros(2), nonfinite=True
        )
        return np.where(differs, np.where(np.isnan(error), np.inf, error), 0)

    def findings(self) -> list[str]:
        if self.causes:
            return [f"Cause: {cause}." for cause in self.causes]
        if not self.wrong.any():
            return []
        where = "; ".join(whereabouts.describe(self.subject, self.picks, self.wrong))
        return ["None of the usual faults explains it.", f"The errors lie {where}."]

    def __str__(self) -> str:
        return "\n".join([self._headline(), *self.findings(), *self._worst(), *self._cautions()])

    def _headline(self) -> str:
        total, count = self.subject.output.size, self.wrong.size
        checked = f"{count:,} elements" + (f" sampled from {total:,}" if count < total else "")
        is_bitwise, wrong = self.subject.spec.is_bitwise, self.wrong.sum()
        if wrong:
            rule = "differ from the defined bits" if is_bitwise else "are outside the error bound"
            return f"FAIL: {wrong:,} of {checked} ({wrong / count:.2%}) {rule}."
        if self.is_vacuous:
            return "FAIL: the right result is all zeros, inf or NaN, so check the dumps."
        if self.causes:
            return (
                f"FAIL: all {checked} are within the error bound, but a fault fits them far better."
            )
        if is_bitwise:
            return f"PASS: all {checked} have the defined bits."
        errors = self.errors()
        used = np.divide(errors, self.bound, out=np.zeros_like(errors), where=errors > 0).max()
        return (
            f"PASS: all {checked} are within the error bound. The worst uses {used:.1%} of it, and "
            f"{(errors == 0).mean():.1%} equal the exact result."
        )

    def _worst(self) -> list[str]:
        errors = np.where(self.wrong, self.errors(), -1).ravel()
        indices, lines = self.subject.indices(self.picks), []
        for place in np.argsort(-errors, kind="stable")[: min(self.wrong.sum(), 3)]:
            at = tuple(int(index.flat[place]) for index in indices)
            got, wanted = (
                rounding.widen(each.flat[place]) for each in (self.actual, self.expected)
            )
            digits = 17 if formats.itemsize(self.expected.dtype.name) == 8 else 10
            lines.append(
                f"  at {at}: got {got:.{digits}g}, expected {wanted:.{digits}g} "
                f"+- {self.bound.flat[place]:.2g}"
            )
        return lines

    def _cautions(self) -> list[str]:
        sizes, lines = np.abs(rounding.widen(self.expected)), []
        if not self.is_vacuous and (count := (~np.isfinite(sizes)).sum()):
            lines.append(f"Note: {count:,} elements of the right result are inf or NaN.")
        if self.passed and (share := (self.bound > sizes)[sizes > 0].mean()) > 0.5:
            lines.append(
                f"Note: for {share:.0%} of the elements the bound exceeds the value, so it tells "
                "little. Small dyadic data has exact sums: see `jaxconv generate --pattern`."
            )
        return lines


def default_picks(subject: Subject) -> np.ndarray:
    most = min(_MOST_PRODUCTS // max(subject.terms, 1), _MOST_ELEMENTS) // subject.columns
    return np.arange(subject.rows) if subject.rows <= most else subject.sample(most // 4)


@np.errstate(all="ignore")
def judge(subject: Subject, picks: np.ndarray, *, compiles: bool = True) -> Verdict:
    """Unless it `compiles` an exact sum, a fast one is held to the oracle's float64."""
    expected = subject.expected(picks) if compiles else subject.predicted(picks)
    actual, bound = subject.actual(picks), subject.bound(picks)
    if subject.spec.is_bitwise:  # Hardware has its own NaN, which the contract cannot hold it to.
        both_nan = np.isnan(rounding.widen(actual)) & np.isnan(rounding.widen(expected))
        wrong = elements.by_bits(actual, expected)[0] & ~both_nan
    else:
        wrong = elements.by_tolerance(actual, expected, np.zeros(()), bound, nonfinite=True)[0]
    is_settled = subject.spec.is_bitwise and not wrong.any()
    causes = [] if is_settled else diagnosis.diagnose(subject, picks, expected, wrong)
    return Verdict(subject, picks, expected, bound, wrong, causes)
