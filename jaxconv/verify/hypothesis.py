"""`Hypothesis`: a fault, with the output that it would give."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxconv.verify.subject import Subject


@dataclasses.dataclass(frozen=True)
class Cause:
    """`kind` is a short name that stays the same, and `detail` is a sentence for a person."""

    kind: str
    detail: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


@dataclasses.dataclass(frozen=True)
class Hypothesis:
    """If it is true, the kernel's output is a correct result of `subject`.

    Attributes:
      simulate: Gives the rows instead, if no call of the oracle has the fault. It is slow.
    """

    cause: Cause
    subject: Subject
    simulate: Callable[[np.ndarray], np.ndarray] | None = None

    def predicted(self, picks: np.ndarray) -> np.ndarray:
        return (self.simulate or self.subject.predicted)(picks)
