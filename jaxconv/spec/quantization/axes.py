"""Which axes of an array are summed in each pass, and which go on into its result."""

import dataclasses
from collections.abc import Sequence

from jaxconv.spec.contract import ContractSpec
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.layout import Layout

type Spec = ConvSpec | ContractSpec


@dataclasses.dataclass(frozen=True)
class Axes:
    """The axes of "x", "w" or "y" in one pass, with any grouped channels split into two.

    Attributes:
      summed: The axes that blocks run along, as if they were one.
      kept: The axes whose index is the same for all the terms of a sum.
      split: The axis that is split into the groups and their channels, if there is one.
    """

    labels: tuple[str, ...]
    summed: tuple[int, ...]
    kept: tuple[int, ...]
    split: int | None = None
    groups: int = 1

    def split_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape of the array, or of one that broadcasts to it, once it is split."""
        if (axis := self.split) is None:
            return tuple(shape)
        parts = (1, 1) if shape[axis] == 1 else (self.groups, shape[axis] // self.groups)
        return (*shape[:axis], *parts, *shape[axis + 1 :])

    @property
    def summed_last(self) -> tuple[int, ...]:
        """An order of the split axes that ends with `summed`."""
        return (*(a for a in range(len(self.labels)) if a not in self.summed), *self.summed)

    def is_constant_in_sums(self, shape: Sequence[int]) -> bool:
        """Returns whether scales of this unsplit shape are the same for every term of a sum."""
        sizes = enumerate(self.split_shape(shape))
        return all(size == 1 or axis in self.kept for axis, size in sizes)


def axes_of(spec: Spec, name: str, produce: str = "y") -> Axes:
    """Returns the axes of an array in the pass that produces "y", or the gradient "x" or "w"."""
    if isinstance(spec, ContractSpec):
        labels, problem = getattr(spec.sum, name), spec.sum.producing(produce)
        return _axes(labels, problem.summed, problem.y)
    rank = spec.geometry.rank
    positions = ("item", *(f"position {axis}" for axis in range(rank)))
    taps = [f"tap {axis}" for axis in range(rank)]
    stored = spec.layout.stored((*positions, "in" if name == "x" else "out"))
    grouped = stored[spec.channel_axis]
    if name == "w":
        is_swapped = spec.is_transposed and spec.weight_layout is Layout.CHANNELS_FIRST
        channels = ("out", "in") if is_swapped else ("in", "out")
        stored, grouped = spec.weight_layout.stored_weights((*taps, *channels)), channels[1]
    split = stored.index(grouped)
    labels = (*stored[:split], "group", *stored[split:])
    summed = {"y": ("in",), "x": ("out",), "w": positions}[produce]
    of_weights = name == "w" or produce == "w"
    kept = {"group", "in", "out"} - {*summed} if of_weights else {"item"}
    return dataclasses.replace(
        _axes(labels, summed, tuple(kept)), split=split, groups=spec.geometry.groups
    )


def _axes(labels: tuple[str, ...], summed: Sequence[str], kept: Sequence[str]) -> Axes:
    along = tuple(labels.index(label) for label in summed if label in labels)
    return Axes(labels, along, tuple(axis for axis, label in enumerate(labels) if label in kept))
