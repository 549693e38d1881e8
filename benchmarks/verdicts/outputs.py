"""A case's output, and the file in which it passes between processes and runs."""

import pathlib
from typing import NamedTuple

import numpy as np

from benchmarks.verdicts import cases

# Where a source rounds to a type narrower than float32.
ONCE = "once"
BEFORE_BIAS = "before the bias"
PARTIAL_SUMS = "partial sums"


class Output(NamedTuple):
    y: np.ndarray
    exact: np.ndarray  # The same pass in float64.
    rounds: str = ONCE

    @property
    def error(self) -> float:
        """The RMS error against float64, over that of the correctly rounded result."""
        actual, best = (
            np.linalg.norm(each.astype(np.float64) - self.exact)
            for each in (self.y, self.exact.astype(self.y.dtype))
        )
        return float(actual / best) if best else np.inf if actual else 1.0


def path(folder: pathlib.Path, case: cases.Case) -> pathlib.Path:
    return folder / f"{case.name}.npz"


def save(
    folder: pathlib.Path, case: cases.Case, arrays: dict[str, np.ndarray], output: Output
) -> None:
    wide = output._replace(y=output.y.astype(np.float32))  # A file cannot name bfloat16.
    partial = folder / "partial.npz"  # An interrupted run must not leave half of a case's file.
    np.savez(partial, checksum=cases.checksum(arrays), **wide._asdict())
    partial.replace(path(folder, case))


def load(folder: pathlib.Path, case: cases.Case, arrays: dict[str, np.ndarray]) -> Output:
    with np.load(path(folder, case)) as file:
        if file["checksum"] != cases.checksum(arrays):
            raise ValueError(
                f"{path(folder, case)} was computed from other inputs; delete it, and use versions "
                "of NumPy that draw the same random numbers in both processes."
            )
        return Output(file["y"].astype(case.out_dtype), file["exact"], str(file["rounds"]))
