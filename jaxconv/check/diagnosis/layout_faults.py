"""Faults that put right values in wrong places, or read them from there."""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxconv.check import orders
from jaxconv.check.diagnosis.hypothesis import Cause, Hypothesis
from jaxconv.check.problems import Problem

_SWAPPED = str.maketrans("nc", "cn")


def hypotheses(problem: Problem, y: np.ndarray) -> Iterator[Hypothesis]:
    """Yields those that reorder fewer arrays first."""
    return _of_conv(problem, y) if "y" in problem.orders else _of_matrices(problem, y)


def _common_orders(order: str) -> list[str]:
    spatial = "".join(axis for axis in "dhw" if axis in order)
    first, second = "nc" if "n" in order else "oi"
    blocks = ["".join(each) for each in itertools.permutations((first, second, spatial))]
    return list(dict.fromkeys([*blocks, order[::-1], order.replace(spatial, spatial[::-1])]))


def _of_conv(problem: Problem, y: np.ndarray) -> Iterator[Hypothesis]:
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
    arrays = {name: problem.arrays[name] for name in problem.operand_names} | {"y": y}
    options = {name: [stated[name], *_common_orders(stated[name])] for name in arrays}
    combinations = [
        {name: order for name, order in zip(arrays, each, strict=True) if order != stated[name]}
        for each in dict.fromkeys(itertools.product(*options.values()))
    ]
    # A kernel that has two of x, y and their gradients wrong has them in one order.
    likely = [each for each in combinations if len({o for o in each.values() if "n" in o}) < 2]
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
    arrays = {name: problem.arrays[name] for name in problem.operand_names} | {"y": y}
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
