"""Says where the wrong elements of an output lie."""

import itertools

import numpy as np

from jaxconv.check.problems import ConvProblem, Problem
from jaxconv.oracle import rounding

_MOST_RANGES = 4


def describe(
    problem: Problem, chosen: np.ndarray, actual: np.ndarray, wrong: np.ndarray
) -> list[str]:
    """Returns phrases that are true of all the wrong elements, and not of all the checked ones."""
    found = []
    if isinstance(problem, ConvProblem) and not problem.spec().is_transposed:
        border = _reads_padding(problem, chosen)
        if not wrong[~border].any() and not border.all():
            found.append("only at borders, where the window reads padding")
    shape = problem.rows.shape
    for name, size, index in zip(
        problem.rows.axis_names, shape, problem.rows.indices(chosen), strict=True
    ):
        bad, checked = np.unique(index[wrong]), np.unique(index)
        # A few scattered errors miss some indices by chance.
        is_confined = (len(bad) / len(checked)) ** wrong.sum() * len(checked) <= 1
        if (
            len(bad) < len(checked)
            and is_confined
            and (phrase := _phrase(name, size, bad, checked))
        ):
            found.append(phrase)
    found = found or ["in no one part of the output"]
    if count := (~np.isfinite(rounding.widen(actual[wrong]))).sum():
        found.append(f"{count:,} of them are inf or NaN")
    return found


def _reads_padding(problem: ConvProblem, chosen: np.ndarray) -> np.ndarray:
    reads, outputs = np.zeros(len(chosen), bool), problem.rows.positions(chosen).T[1:]
    for output, axis in zip(outputs, problem.spec().geometry.axes, strict=True):
        first = output * axis.stride - axis.low
        reads |= (first < 0) | (first + axis.span > axis.size)
    return reads


def _phrase(name: str, size: int, bad: np.ndarray, checked: np.ndarray) -> str | None:
    places = np.searchsorted(checked, bad)
    runs = [
        [int(checked[place]) for _, place in run]
        for _, run in itertools.groupby(enumerate(places), key=lambda pair: pair[1] - pair[0])
    ]
    if len(runs) == 1 and len(bad) > 1 and bad[-1] == size - 1:
        return f"only in the last {size - bad[0]:,} of {size:,} {name}s"
    if len(runs) <= _MOST_RANGES:
        listed = ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)
        return f"only in {name}{'s' if len(bad) > 1 else ''} {listed} (of {size:,})"
    if (period := int(np.gcd.reduce(np.diff(bad)))) > 1:
        return f"only in {name}s that leave {bad[0] % period} when divided by {period}"
    return None
