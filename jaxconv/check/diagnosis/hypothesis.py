"""`Hypothesis`: a fault, with the output that it would give."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxconv.check.problems import Problem


@dataclasses.dataclass(frozen=True)
class Cause:
    """A named fault. `kind` is a short, stable name, and `detail` is a sentence for a person.

    A fault that `is_local` may affect only a part of the output.
    """

    kind: str
    detail: str
    is_local: bool = False

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


@dataclasses.dataclass(frozen=True)
class Hypothesis:
    """The claim that a kernel's output is a correct result of another problem.

    Attributes:
      simulate: Returns chosen rows in place of the oracle, which cannot make every mistake.
      output: The kernel's output put in the right order, if the fault is in how it was written.
      reads_unknown: Whether a NaN that it predicts stands for a read from outside an array.
    """

    cause: Cause
    problem: Problem
    simulate: Callable[[np.ndarray], np.ndarray] | None = None
    output: np.ndarray | None = None
    reads_unknown: bool = False

    def where_known(self, actual: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Returns the actual rows, with NaN where this fault could have given anything."""
        return np.where(predicted != predicted, predicted, actual) if self.reads_unknown else actual

    def predicted(self, chosen: np.ndarray) -> np.ndarray:
        return self.simulate(chosen) if self.simulate else self.problem.oracle(chosen).result()
