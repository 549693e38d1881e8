"""`Sum`: y = Σ x·w over labelled indices. Each convolution, contraction or gradient is one.

Some labels are looped over. The others follow from those by rules.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from jaxconv.spec import symbolic
from jaxconv.spec.geometry import INDEX_LIMIT, Axis

# The two arrays that each of the three is computed from, in order.
OPERANDS = {"y": ("x", "w"), "x": ("y", "w"), "w": ("x", "y")}


@dataclasses.dataclass(frozen=True)
class Across:
    """The devices that a sum's terms are split between. Each of them gets the whole sum.

    Attributes:
      uneven: Each label whose last shards are padded, with its mesh axes and its whole size.
      trimmed: Each window whose shards hold padding that is no term, with its mesh axes, the
        distance between its shards, and its whole axis.
    """

    mesh_axes: tuple[str, ...] = ()
    devices: int = 1
    uneven: tuple[tuple[str, tuple[str, ...], int], ...] = ()
    trimmed: tuple[tuple[str, tuple[str, ...], int, Axis], ...] = ()

    def __add__(self, other: "Across") -> "Across":
        return Across(
            self.mesh_axes + other.mesh_axes,
            self.devices * other.devices,
            self.uneven + other.uneven,
            self.trimmed + other.trimmed,
        )


@dataclasses.dataclass(frozen=True)
class Rule:
    """Defines the label `name`, whose values lie in range(size), from the labels `inputs`."""

    name: str
    size: int
    inputs: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Mirror(Rule):
    """An index that runs through its one input backwards."""


@dataclasses.dataclass(frozen=True)
class Window(Rule):
    """The input element that (output, tap) reads. Zero padding is multiplied like any value.

    Without `has_padding`, a read outside the axis is no term at all.
    """

    axis: Axis
    has_padding: bool = True


@dataclasses.dataclass(frozen=True)
class Reader(Rule):
    """The inverse of `Window`: the output that reads (element, tap, copy), if any does.

    Padding may hold copies of an element. They count from its first place in the padded axis.
    """

    axis: Axis


@dataclasses.dataclass(frozen=True)
class Sum:
    """Which elements of x and w are multiplied for each element of y.

    Attributes:
      loops: Each looped label with its size, outermost first. Those that y lacks are summed.
      x, w, y: The label of each axis. No label repeats within an array.
      taps: In a convolution, the label of each spatial axis's tap.
    """

    loops: tuple[tuple[str, int], ...]
    x: tuple[str, ...]
    w: tuple[str, ...]
    y: tuple[str, ...]
    rules: tuple[Rule, ...] = ()
    taps: tuple[str, ...] = ()

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        return dict(self.loops) | {rule.name: rule.size for rule in self.rules}

    @property
    def summed(self) -> tuple[str, ...]:
        return tuple(label for label, _ in self.loops if label not in self.y)

    @property
    def terms(self) -> int:
        return math.prod(self.shape(self.summed))

    @property
    def is_symbolic(self) -> bool:
        return symbolic.is_any(*self.sizes.values())

    def at_most(self) -> "Sum":
        """Returns the sum with each symbolic loop as long as a loop may be."""
        loops = ((label, INDEX_LIMIT if symbolic.is_any(n) else n) for label, n in self.loops)
        return dataclasses.replace(self, loops=tuple(loops))

    def shape(self, labels: Iterable[str]) -> tuple[int, ...]:
        return tuple(map(self.sizes.__getitem__, labels))

    def rule(self, label: str) -> Rule | None:
        return next((rule for rule in self.rules if rule.name == label), None)

    def looped(self, labels: Iterable[str]) -> tuple[str, ...]:
        """Returns the looped labels that these labels are derived from."""
        found: list[str] = []
        for label in labels:
            rule = self.rule(label)
            found += self.looped(rule.inputs) if rule else [label]
        return tuple(dict.fromkeys(found))

    def producing(self, name: str) -> "Sum":
        """Returns the sum that gives "y", or the cotangent of "x" or "w", from its `OPERANDS`."""
        loops, rules = dict(self.loops), {rule.name: rule for rule in self.rules}
        for label in getattr(self, name):
            if (rule := rules.pop(label, None)) is None:
                continue
            # The array's own axis is now looped over, so the rule is solved for its first input.
            solved, size = rule.inputs[0], loops.pop(rule.inputs[0])
            loops[label] = rule.size
            if isinstance(rule, Window):
                copy = f"copy of {label}"
                loops[copy] = rule.axis.copies
                rules[solved] = Reader(solved, size, (label, rule.inputs[1], copy), rule.axis)
            else:
                rules[solved] = Mirror(solved, size, (label,))
        first, second = (getattr(self, operand) for operand in OPERANDS[name])
        arrays = first, second, getattr(self, name)
        return Sum(tuple(loops.items()), *arrays, tuple(rules.values()), self.taps)

    def batched(self, size: int, axes: Mapping[str, int | None]) -> "Sum":
        """Returns the sum with a batch label at these axes of "x", "w" and "y". None skips one."""
        label = f"batch {len(self.loops)}"
        changes: dict[str, Any] = {
            name: (*getattr(self, name)[:axis], label, *getattr(self, name)[axis:])
            for name, axis in axes.items()
            if axis is not None
        }
        return dataclasses.replace(self, loops=((label, size), *self.loops), **changes)
