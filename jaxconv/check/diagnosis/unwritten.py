"""Output that was never written: a tile still holds what the buffer was filled with."""

import numpy as np

from jaxconv.check.diagnosis.hypothesis import Cause
from jaxconv.check.expectation import Expectation
from jaxconv.check.problems import Problem
from jaxconv.oracle import rounding

_FEWEST_IN_A_TILE = 8


def _runs(problem: Problem) -> dict[str, tuple[int, ...]]:
    """Returns the axes that a kernel may flatten into one, and then cut into tiles."""
    names = problem.rows.axis_names
    runs: dict[str, tuple[int, ...]] = {f"{name}s": (axis,) for axis, name in enumerate(names)}
    in_memory = tuple(range(len(names)))
    if order := problem.layout_orders.get("y"):
        spatial = tuple(order.index(axis) for axis in order if axis in "dhw")
        if "n" in order:
            runs |= {"positions of each item": spatial, "positions of the batch": (0, *spatial)}
        in_memory = tuple(order.index(axis) for axis in problem.orders["y"])
    return runs | {"elements in memory": in_memory}


def find(stated: Expectation, output: np.ndarray, wrong: np.ndarray) -> Cause | None:
    """Returns the cause if the wrong elements are in a tile or a tail that holds one value."""
    problem, chosen = stated.problem, stated.chosen
    values, expected = problem.rows.gather(output, chosen)[wrong], stated.expected[wrong]
    fill = rounding.widen(values[0])

    def holds_fill(array: np.ndarray) -> np.ndarray:
        return array != array if np.isnan(fill) else array == values[0]

    is_blank = fill == 0 or not np.isfinite(fill)
    # Few values may be equal by chance, and any fault gives equal ones where the right ones are.
    is_chance = len(values) < 4 or (expected == expected[0]).all()
    if not holds_fill(values).all() or (is_chance and not is_blank):
        return None
    filled = holds_fill(np.atleast_1d(output))
    if len(values) < 4 and fill == 0 and getattr(problem, "activation", None) == "relu":
        return None  # Any error can take a few elements below zero.
    if filled.all():
        return Cause("nothing written", f"every element is {fill:g}") if filled.size > 1 else None
    indices, tails = [each[wrong] for each in problem.rows.indices(chosen)], {}
    for name, axes in _runs(problem).items():
        front = np.moveaxis(filled, axes, range(len(axes)))
        whole = front.all(axis=tuple(range(len(axes), filled.ndim)))
        count = int(whole.ravel()[::-1].argmin())
        flat = np.ravel_multi_index([indices[axis] for axis in axes], whole.shape)
        tails[f"the last {count:,} of {whole.size:,} {name}"] = flat >= whole.size - count
    left, found = np.ones(len(values), bool), []
    while left.any():
        best = max(tails, key=lambda name: (tails[name] & left).sum())
        if not (tails[best] & left).any():
            return _one_tile(problem, filled, indices, fill)
        left &= ~tails[best]
        found.append(best)
    return Cause("unwritten tail tile", f"{' and '.join(found)} hold only {fill:g}")


def _one_tile(
    problem: Problem, filled: np.ndarray, indices: list[np.ndarray], fill: np.ndarray
) -> Cause | None:
    """Returns the cause if the smallest box around the wrong elements holds only that value."""
    if len(indices[0]) < _FEWEST_IN_A_TILE:
        return None
    for axes in _runs(problem).values():
        others = [axis for axis in range(filled.ndim) if axis not in axes]
        sizes = [filled.shape[axis] for axis in axes]
        flat = np.ravel_multi_index([indices[axis] for axis in axes], sizes)
        merged = filled.transpose(*axes, *others).reshape(-1, *(filled.shape[a] for a in others))
        box = merged[*(slice(i.min(), i.max() + 1) for i in (flat, *(indices[a] for a in others)))]
        if box.all():
            return Cause("unwritten tile", f"{box.size:,} elements hold only {fill:g}", True)
    return None
