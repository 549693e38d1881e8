"""Faults that put right values in wrong places, or read them from there."""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxconv.check import orders
from jaxconv.check.diagnosis.hypothesis import Cause, Hypothesis
from jaxconv.check.problems import ConvProblem, Problem

_SWAPPED = str.maketrans("nc", "cn")


def hypotheses(problem: Problem, y: np.ndarray) -> Iterator[Hypothesis]:
    """Yields those that reorder fewer arrays first."""
    if isinstance(problem, ConvProblem) and "x" in problem.arrays:
        return _of_conv(problem, y)
    return _of_matrices(problem, y)


def _common_orders(order: str) -> list[str]:
    spatial = "".join(axis for axis in "dhw" if axis in order)
    first, second = "nc" if "n" in order else "oi"
    blocks = ["".join(each) for each in itertools.permutations((first, second, spatial))]
    return list(dict.fromkeys([*blocks, order[::-1], order.replace(spatial, spatial[::-1])]))


def _of_conv(problem: ConvProblem, y: np.ndarray) -> Iterator[Hypothesis]:
    logical, stated = problem.layout_orders, problem.orders
    swapped = stated["y"].translate(_SWAPPED)
    for written, read in ((stated["y"], swapped), (swapped, stated["y"])):
        verb = "written" if read == swapped else "indexed"
        detail = f"the values are right, but y was {verb} as {swapped}, not {stated['y']}"
        yield Hypothesis(
            Cause("batch and channel swapped", detail),
            problem,
            output=orders.misread(y, logical["y"], written, read),
        )
    arrays = {"x": problem.arrays["x"], "w": problem.arrays["w"], "y": y}
    options = {name: [stated[name], *_common_orders(stated[name])] for name in arrays}
    combinations = [
        {name: order for name, order in zip(arrays, each, strict=True) if order != stated[name]}
        for each in dict.fromkeys(itertools.product(*options.values()))
    ]
    # A kernel that has both x and y wrong has them in one order.
    likely = [each for each in combinations if len({each.get(n) for n in "xy"} - {None}) < 2]
    memory = {
        name: np.ascontiguousarray(orders.moved(array, logical[name], stated[name]))
        for name, array in arrays.items()
    }
    for changes in sorted(filter(None, likely), key=len):
        found = {
            name: orders.moved(
                orders.misread(memory[name], stated[name], stated[name], order),
                stated[name],
                logical[name],
            )
            for name, order in changes.items()
        }
        detail = "; ".join(
            f"{name} was {'written' if name == 'y' else 'read'} as {order}, not {stated[name]}"
            for name, order in changes.items()
        )
        yield _wrong_layout(problem, detail, found)


def _of_matrices(problem: Problem, y: np.ndarray) -> Iterator[Hypothesis]:
    arrays = {name: problem.arrays[name] for name in problem.ARRAYS[:2]} | {"y": y}
    names = [name for name, array in arrays.items() if array.ndim > 1]
    for count in range(1, len(names) + 1):
        for chosen in itertools.combinations(names, count):
            found = {name: arrays[name].reshape(arrays[name].mT.shape).mT for name in chosen}
            detail = (
                f"the last two axes of {' and '.join(chosen)} are the other way round in memory"
            )
            yield _wrong_layout(problem, detail, found)


def _wrong_layout(problem: Problem, detail: str, reordered: dict[str, np.ndarray]) -> Hypothesis:
    y = reordered.pop("y", None)
    return Hypothesis(Cause("wrong layout", detail), problem.with_arrays(reordered), output=y)
