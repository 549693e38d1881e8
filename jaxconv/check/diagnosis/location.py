"""Says where the wrong elements of an output lie."""

import itertools
import math

import numpy as np

from jaxconv.check.problems import ConvProblem, Problem
from jaxconv.oracle import rounding

_MOST_RANGES = 4
_MOST_CHANCE = 1e-4  # That errors at random places would give a phrase.
NOWHERE = "in no one part of the output"


def describe(
    problem: Problem, chosen: np.ndarray, actual: np.ndarray, wrong: np.ndarray
) -> list[str]:
    """Returns phrases that are true of all the wrong elements, and that chance would not give."""
    found, count = [], wrong.sum()
    is_layer = isinstance(problem, ConvProblem) and not problem.spec().is_transposed
    if is_layer and _is_at_borders(problem, chosen, wrong.any(axis=1)):
        found.append("only at borders, where the window reads padding")
    rows = problem.rows
    for name, size, index in zip(rows.axis_names, rows.shape, rows.indices(chosen), strict=True):
        bad, checked = np.unique(index[wrong]), np.unique(index)
        subsets = math.log(math.comb(len(checked), min(len(bad), 2 * _MOST_RANGES)))
        # One small input can spare a whole row or channel, so a few spared ones need more proof.
        lines = wrong.any(axis=0 if name == "channel" else 1).sum()
        share = np.isin(index, bad).mean()
        chance = (count if share <= 0.5 else lines) * math.log(share) + subsets
        if chance < math.log(_MOST_CHANCE) and (phrase := _phrase(name, size, bad, checked)):
            found.append(phrase)
    found = found or [NOWHERE if count > 3 else "at the places below"]
    if count := (~np.isfinite(rounding.widen(actual[wrong]))).sum():
        found.append(f"{count:,} of them are inf or NaN")
    return found


def _is_at_borders(problem: Problem, chosen: np.ndarray, wrong: np.ndarray) -> bool:
    """Returns whether the wrong rows all read padding, and fill half of some side of the output."""
    sides, outputs = [], problem.rows.positions(chosen).T[1:]
    for output, axis in zip(outputs, problem.spec().geometry.axes, strict=True):
        first = output * axis.stride - axis.low
        sides += [first < 0, first + axis.span > axis.size]
    border = np.any(sides, axis=0)
    if wrong[~border].any() or border.mean() ** wrong.sum() > _MOST_CHANCE:
        return False
    return any(2 * wrong[side].sum() >= side.sum() > 0 for side in sides)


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
    period = int(np.gcd.reduce(np.diff(bad)))
    if period > 1 and 2 * len(bad) > (checked % period == bad[0] % period).sum():
        return f"only in {name}s that leave {bad[0] % period} when divided by {period}"
    return None
