"""The checks of a sweep: one case on one pattern of data, for any implementation."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxconv.sweep import digests
from jaxconv.sweep.case import Arrays, Case
from jaxconv.testing import data
from jaxconv.testing.report import ValidationReport
from jaxconv.verify.verdict import Verdict, judge

_DIAGNOSED_PRODUCTS = 2**28


class Trial(abc.ABC):
    """Holds the data and what the oracle makes of it, so that implementations share them.

    Attributes:
      digests: Of the inputs, and of each output that the last `run` compared.
    """

    def __init__(self, case: Case, pattern: str, transform: Callable = lambda call: call) -> None:
        """`transform` wraps each forward call, in `jax.jit` for example."""
        self.transform = transform
        self.case, self.pattern, self.spec = case, pattern, case.spec()
        self.digests: dict[str, str] = {}

    @abc.abstractmethod
    def _has_exact_epilogue(self, backward: bool) -> bool: ...

    @abc.abstractmethod
    def _result(self) -> np.ndarray:
        """The oracle's output."""

    @abc.abstractmethod
    def _bound(self) -> np.ndarray: ...

    @abc.abstractmethod
    def _expect_gradients(self) -> tuple[np.ndarray, Arrays, Arrays | None]:
        """A cotangent, the oracle's gradients, and their bounds unless they are exact."""

    def _compared(self, y: np.ndarray) -> np.ndarray:
        """The part of an output that the oracle computes."""
        return y

    @functools.cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        return self.case.make_arrays(self.pattern)

    @functools.cached_property
    def _input_digest(self) -> str:
        return digests.of(*self.arrays.values())

    def run(self, implementation: str, report: ValidationReport) -> np.ndarray:
        """Adds the case's checks to `report`, and returns the output."""
        self.digests = {"inputs": self._input_digest}
        y = self._call(implementation, self.arrays)
        self.digests["output"] = digests.of(self._compared(y))
        unchecked = self.case.unchecked(implementation)
        for check in (check for check in self.case.checks if check not in unchecked):
            getattr(self, f"_check_{check}")(f"{self.pattern} {check}", implementation, y, report)
        return y

    def verdict(self, y: np.ndarray) -> Verdict | None:
        """The diagnosis of an output, if it has the right shape and type."""
        wanted = self.case.output_type()
        if not self.case.can_be_verified or (y.shape, y.dtype) != (wanted.shape, wanted.dtype):
            return None
        subject = self.case.subject(self.arrays, y)
        count = _DIAGNOSED_PRODUCTS // (subject.columns * subject.terms)
        picks = np.arange(subject.rows) if subject.rows <= count else subject.sample(count)
        return judge(subject, picks, compiles=subject.numerics.is_portable)

    def expected_digests(self) -> dict[str, str]:
        """What `digests` should be, from the oracle alone."""
        gradients = self._expected_gradients[1] if "gradients" in self.case.checks else {}
        outputs = {"output": self._result()} | {
            f"gradient of {key}": each for key, each in gradients.items()
        }
        return {"inputs": self._input_digest} | {
            name: digests.of(each) for name, each in outputs.items()
        }

    def _call(self, implementation: str, arrays: Arrays, **changes: Any) -> np.ndarray:
        call = self.transform(self.case.function(implementation, **changes))
        return np.asarray(call(self.case.prepared(arrays)))

    @property
    def is_exact(self) -> bool:
        """Whether every correct implementation gives the oracle's very values."""
        return self._is_exact(0, backward=False)

    def _is_exact(self, terms: int, *, backward: bool) -> bool:
        return self.spec.is_bitwise or (
            self.pattern in ("dyadic", "ones")
            and max(terms, self.case.terms) <= data.DYADIC_EXACT_TERMS
            and self._has_exact_epilogue(backward)
        )

    def _cotangent(self, shape: tuple[int, ...], terms: int) -> np.ndarray:
        """Made like weights, so that the backward sums do not overflow float16."""
        source = data.stream(self.case.seed, 1)
        return data.make(self.pattern, shape, self.spec.numerics.out_dtype, source, terms=terms)

    @functools.cached_property
    def _expected(self) -> tuple[np.ndarray, np.ndarray | None]:
        return self._result(), None if self.is_exact else self._bound()

    @functools.cached_property
    def _expected_gradients(self) -> tuple[np.ndarray, Arrays, Arrays | None]:
        return self._expect_gradients()

    def _compare(
        self, name: str, actual: Any, expected: np.ndarray, atol: Any, report: ValidationReport
    ) -> None:
        """An `atol` of None asks for equal values, and for equal bits where those are defined."""
        # The oracle is independent, so zeros that it agrees with are right, and so is an overflow.
        if atol is None and self.spec.is_bitwise:
            report.check_bitwise(name, actual, expected, allow_all_zero=True)
            return
        atol = 0 if atol is None else atol
        report.check(
            name, actual, expected, rtol=0, atol=atol, allow_all_zero=True, allow_nonfinite=True
        )

    def _check_forward(self, name: str, _: str, y: np.ndarray, report: ValidationReport) -> None:
        self._compare(name, self._compared(y), *self._expected, report)

    def _check_gradients(
        self, name: str, implementation: str, _: Any, report: ValidationReport
    ) -> None:
        cotangent, expected, bounds = self._expected_gradients
        for key, actual in self.case.gradient_function(implementation)(
            self.arrays, cotangent
        ).items():
            actual = np.asarray(actual)
            self.digests[f"gradient of {key}"] = digests.of(actual)
            self._compare(f"{name} of {key}", actual, expected[key], bounds and bounds[key], report)

    def _check_repeat(
        self, name: str, implementation: str, y: np.ndarray, report: ValidationReport
    ) -> None:
        for _ in range(2):
            report.check_bitwise(
                name, self._call(implementation, self.arrays), y, allow_all_zero=True
            )
