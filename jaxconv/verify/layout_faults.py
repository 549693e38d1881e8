"""Faults that put right values in wrong places, or read them from there."""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxconv.verify import orders
from jaxconv.verify.hypothesis import Cause, Hypothesis
from jaxconv.verify.subject import ConvSubject, Subject

_SWAPPED = str.maketrans("nc", "cn")


def hypotheses(subject: Subject) -> Iterator[Hypothesis]:
    """Those that change fewer arrays come first."""
    return _of_conv(subject) if isinstance(subject, ConvSubject) else _of_contraction(subject)


def _common_orders(order: str) -> list[str]:
    spatial = "".join(axis for axis in "dhw" if axis in order)
    first, second = "nc" if "n" in order else "oi"
    blocks = ["".join(each) for each in itertools.permutations((first, second, spatial))]
    return list(dict.fromkeys([*blocks, order[::-1], order.replace(spatial, spatial[::-1])]))


def _of_conv(subject: ConvSubject) -> Iterator[Hypothesis]:
    logical = subject.orders
    stated = logical | subject.memory
    y, swapped = subject.output, stated["y"].translate(_SWAPPED)
    for written, read in ((stated["y"], swapped), (swapped, stated["y"])):
        verb = "written" if read == swapped else "indexed"
        detail = f"the values are right, but y was {verb} as {swapped}, not {stated['y']}"
        yield Hypothesis(
            Cause("batch and channel swapped", detail),
            subject.changed(orders.misread(y, logical["y"], written, read)),
        )
    arrays = {"x": subject.arrays["x"], "w": subject.arrays["w"], "y": y}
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
        yield Hypothesis(Cause("wrong layout", detail), subject.changed(found.pop("y", y), **found))


def _of_contraction(subject: Subject) -> Iterator[Hypothesis]:
    arrays = {"a": subject.arrays["a"], "b": subject.arrays["b"], "y": subject.output}
    names = [name for name, array in arrays.items() if array.ndim > 1]
    for count in range(1, len(names) + 1):
        for chosen in itertools.combinations(names, count):
            found = {name: arrays[name].reshape(arrays[name].mT.shape).mT for name in chosen}
            detail = (
                f"the last two axes of {' and '.join(chosen)} are the other way round in memory"
            )
            yield Hypothesis(
                Cause("wrong layout", detail), subject.changed(found.pop("y", None), **found)
            )
