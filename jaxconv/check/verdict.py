"""`Verdict`: what the judge found in an output, and its wording."""

import dataclasses

import numpy as np

from jaxconv.check import elements
from jaxconv.check.diagnosis import location
from jaxconv.check.diagnosis.hypothesis import Cause
from jaxconv.check.problems import Problem
from jaxconv.check.report import CheckError
from jaxconv.oracle.rounding import widen


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The comparison of one output with the oracle. The arrays hold the `chosen` rows."""

    problem: Problem
    chosen: np.ndarray
    actual: np.ndarray
    expected: np.ndarray
    bound: np.ndarray
    wrong: np.ndarray
    causes: list[Cause]

    @property
    def is_right(self) -> bool:
        return not (self.wrong.any() or self.causes)

    @property
    def is_vacuous(self) -> bool:
        """Whether the inputs are such that a kernel which did nothing could be right."""
        expected = widen(self.expected)
        return not (np.isfinite(expected) & (expected != 0)).any()

    @property
    def ok(self) -> bool:
        """Whether it is right, on inputs that could have shown an error."""
        return self.is_right and not self.is_vacuous

    def errors(self) -> np.ndarray:
        """Returns each element's absolute error. NaN counts as inf, unless it is expected."""
        return _errors(self.actual, self.expected)

    def findings(self) -> list[str]:
        """Returns sentences that give the causes, or else say where the errors lie."""
        if self.causes:
            return [f"Cause: {cause}." for cause in self.causes]
        if not self.wrong.any():
            return []
        where = "; ".join(location.describe(self.problem, self.chosen, self.actual, self.wrong))
        return ["None of the usual faults explains it.", f"The errors lie {where}."]

    def as_error(self, name: str) -> CheckError:
        """Returns a failure as a report holds it."""
        errors = self.errors()
        wrong = self.wrong if self.wrong.any() else errors > 0
        place = int(np.where(wrong, errors, -1).argmax())
        note = "" if self.wrong.any() else "all within the bound, but a fault fits better"
        largest, at = float(errors.flat[place]), self._coordinates(place)
        return CheckError(name, int(wrong.sum()), wrong.size, largest, False, at, note=note)

    def __str__(self) -> str:
        return "\n".join([self._headline(), *self.findings(), *self._worst(), *self._cautions()])

    def _coordinates(self, place: int) -> tuple[int, ...]:
        return tuple(int(index.flat[place]) for index in self.problem.rows.indices(self.chosen))

    def _headline(self) -> str:
        total, count = self.problem.output_type().size, self.wrong.size
        checked = f"{count:,} elements" + (f" sampled from {total:,}" if count < total else "")
        if self.problem.spec().is_bitwise:
            failure, success = "differ from the defined bits", "have the defined bits"
        elif not self.bound.any():
            failure = "differ from the exact result, though no sum of this data needs rounding"
            success = "equal the exact result, as they must on this data"
        else:
            failure, success = "are outside the error bound", "are within the error bound"
        if wrong := self.wrong.sum():
            return f"FAIL: {wrong:,} of {checked} ({wrong / count:.2%}) {failure}."
        if self.is_vacuous:
            return "FAIL: the right result is all zeros, inf or NaN, so check the dumps."
        if self.causes:
            return f"FAIL: all {checked} {success}, but a fault fits them far better."
        if not self.bound.any():
            return f"PASS: all {checked} {success}."
        errors = self.errors()
        used = np.divide(errors, self.bound, out=np.zeros_like(errors), where=errors > 0).max()
        equal = (_errors(self.actual, self.problem.exact_result(self.chosen)) == 0).mean()
        return (
            f"PASS: all {checked} {success}. The worst uses {used:.1%} of it, and {equal:.1%} "
            "equal the exact result."
        )

    def _worst(self) -> list[str]:
        errors, lines = np.where(self.wrong, self.errors(), -1).ravel(), []
        digits = 17 if self.expected.itemsize == 8 else 10
        for place in np.argsort(-errors, kind="stable")[: min(self.wrong.sum(), 3)]:
            got, wanted = (widen(each.flat[place]) for each in (self.actual, self.expected))
            lines.append(
                f"  at {self._coordinates(place)}: got {got:.{digits}g}, expected "
                f"{wanted:.{digits}g} +- {self.bound.flat[place]:.2g}"
            )
        return lines

    def _cautions(self) -> list[str]:
        sizes, lines = np.abs(widen(self.expected)), []
        if not self.is_vacuous and (count := (~np.isfinite(sizes)).sum()):
            lines.append(f"Note: {count:,} elements of the right result are inf or NaN.")
        if self.ok and (share := (self.bound > sizes)[sizes > 0].mean()) > 0.5:
            lines.append(
                f"Note: for {share:.0%} of the elements the bound exceeds the value, so it tells "
                "little. Small dyadic data has exact sums: see `jaxconv generate --pattern`."
            )
        return lines


@np.errstate(all="ignore")
def _errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    differs, error = elements.by_tolerance(actual, expected, *np.zeros(2), nonfinite=True)
    return np.where(differs, np.where(np.isnan(error), np.inf, error), 0)
