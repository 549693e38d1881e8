"""Right values in wrong places: tiles of the output that are swapped, or that repeat another."""

import math

import numpy as np

from jaxconv.check.diagnosis import implied_sums
from jaxconv.check.diagnosis.hypothesis import Cause
from jaxconv.check.expectation import Expectation, Range
from jaxconv.oracle.rounding import widen

_PROBES, _MOST_DISTANCES = 64, 16


def find(stated: Expectation, actual: np.ndarray, wrong: np.ndarray, limits: Range) -> Cause | None:
    """Returns the cause if each wrong element holds a value from one fixed distance away."""
    problem = stated.problem
    if len(stated.chosen) < problem.rows.count or np.iscomplexobj(actual):
        return None

    def in_memory(rows: np.ndarray) -> np.ndarray:
        return problem.to_memory("y", problem.rows.assemble(rows)).ravel()

    for flatten in (in_memory, np.ravel):  # Tiles of positions are also runs of whole rows.
        values, is_wrong, low, high = map(flatten, (widen(actual), wrong, *limits))
        if cause := _by_distance(values, is_wrong, low, high):
            return cause
    return None


def _by_distance(
    values: np.ndarray, is_wrong: np.ndarray, low: np.ndarray, high: np.ndarray
) -> Cause | None:
    def belongs(places: np.ndarray | np.integer, distance: np.ndarray | int) -> np.ndarray:
        source = (places + distance) % len(values)
        return (values[places] >= low[source]) & (values[places] <= high[source])

    places = np.flatnonzero(is_wrong)
    probes = np.random.default_rng(0).permutation(places)[:_PROBES]
    distances = np.arange(1, len(values) // 2 + 1)
    for probe in probes:
        distances = distances[belongs(probe, distances) | belongs(probe, -distances)]
    if not 0 < len(distances) <= _MOST_DISTANCES:
        return None
    # A common value, such as a ReLU's zero, is little evidence, and no more if it comes again.
    chances = (2 * ((each >= low) & (each <= high)).mean() for each in np.unique(values[probes]))
    bits = -sum(math.log2(min(chance, 1)) for chance in chances)
    if not implied_sums.is_believable(bits, len(values)):
        return None
    for distance in distances.tolist():
        from_after, from_before = belongs(places, distance), belongs(places, -distance)
        if from_after.all() or from_before.all():
            side, step = ("later", distance) if from_after.all() else ("earlier", -distance)
            detail = f"the wrong elements hold the values that belong {distance:,} elements {side}"
            if 2 * distance == len(values) and is_wrong[(places + step) % len(values)].mean() > 0.5:
                return _swapped(distance)
            is_shifted = is_wrong.mean() > 0.75 and distance < len(values) / 8
            return Cause("shifted output" if is_shifted else "stale tile", detail, is_local=True)
        if (from_after | from_before).all():
            partners = np.where(from_after, places + distance, places - distance) % len(values)
            if is_wrong[partners].mean() > 0.5:
                return _swapped(distance)
    return None


def _swapped(distance: int) -> Cause:
    detail = f"right values have changed places with those {distance:,} elements away"
    return Cause("swapped tiles", detail, is_local=True)
