"""The shape of a convolution, with each axis's padding normalised to (low, high) and a mode."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, TypeGuard, get_args

from jaxconv.spec import checks

type PaddingName = Literal["valid", "same", "causal"]
type PaddingMode = Literal["zeros", "replicate", "reflect", "circular"]

PADDING_NAMES: tuple[PaddingName, ...] = get_args(PaddingName.__value__)
PADDING_MODES: tuple[PaddingMode, ...] = get_args(PaddingMode.__value__)
INDEX_LIMIT = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Axis:
    """One spatial axis. Output o reads input `o * stride + tap * dilation - low`."""

    size: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    low: int = 0
    high: int = 0
    mode: str = "zeros"

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def padded(self) -> int:
        return self.low + self.size + self.high

    @property
    def out(self) -> int:
        return (self.padded - self.span) // self.stride + 1

    @property
    def copies(self) -> int:
        """The most times that one input element appears in the padded axis."""
        low, high = max(self.low, 0), max(self.high, 0)
        if self.mode == "zeros":
            return 1
        if self.size == 1:
            return 1 + low + high
        if self.mode == "replicate":
            return 1 + max(low, high)
        period = self.size - (self.mode == "reflect")
        return 1 + -(-low // period) + -(-high // period)

    def window(self, outputs: int) -> "Axis":
        """Returns the part of the padded input that this many consecutive outputs read."""
        size = (outputs - 1) * self.stride + self.span
        return Axis(size, self.kernel, self.stride, self.dilation)

    def prepadded(self) -> "Axis":
        """Returns this axis with its padding counted as input."""
        return Axis(self.padded, self.kernel, self.stride, self.dilation)


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The sizes of a convolution. All of its shapes are channels-last."""

    batch: int
    axes: tuple[Axis, ...]
    in_channels: int
    out_channels: int
    groups: int = 1

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def taps(self) -> int:
        return math.prod(axis.kernel for axis in self.axes)

    @property
    def terms(self) -> int:
        """The number of products in each output."""
        return self.taps * self.in_channels // self.groups

    @property
    def positions(self) -> int:
        return math.prod(self.y_shape[:-1])

    @property
    def flops(self) -> int:
        return 2 * self.positions * self.terms * self.out_channels

    @property
    def x_shape(self) -> tuple[int, ...]:
        return (self.batch, *(axis.size for axis in self.axes), self.in_channels)

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return (self.batch, *(axis.padded for axis in self.axes), self.in_channels)

    @property
    def w_shape(self) -> tuple[int, ...]:
        kernel = (axis.kernel for axis in self.axes)
        return (*kernel, self.in_channels // self.groups, self.out_channels)

    @property
    def y_shape(self) -> tuple[int, ...]:
        return (self.batch, *(axis.out for axis in self.axes), self.out_channels)

    def replace(self, **changes: Any) -> "Geometry":
        return dataclasses.replace(self, **changes)


def build_axes(
    sizes: Sequence[int],
    kernel: Sequence[int],
    *,
    stride: object = 1,
    padding: object = "valid",
    padding_mode: object = "zeros",
    dilation: object = 1,
    array: str = "x",
    first_axis: int | None = None,
) -> tuple[Axis, ...]:
    """Returns the spatial axes for `conv`'s stride, padding and dilation arguments.

    Errors name `array`, and count its axes from `first_axis`, or else count spatial axes.
    """
    rank, axes = len(sizes), []
    for index, (axis, entry, mode) in enumerate(
        zip(
            unpadded_axes(sizes, kernel, stride, dilation),
            padding_entries(padding, rank),
            checks.per_axis("padding_mode", padding_mode, rank),
            strict=True,
        )
    ):
        low, high = padding_amounts(entry, axis)
        mode = checks.choice("padding_mode", mode, PADDING_MODES)
        axis = dataclasses.replace(
            axis, low=low, high=high, mode=mode if max(low, high) > 0 else "zeros"
        )
        where = f"spatial axis {index}" if first_axis is None else f"axis {first_axis + index}"
        check_extent(axis, array, where)
        axes.append(axis)
    return tuple(axes)


def unpadded_axes(
    sizes: Sequence[int], kernel: Sequence[int], stride: object, dilation: object
) -> tuple[Axis, ...]:
    strides, dilations = (
        [checks.integer(name, each, least=1) for each in checks.per_axis(name, value, len(sizes))]
        for name, value in (("stride", stride), ("dilation", dilation))
    )
    return tuple(Axis(*fields) for fields in zip(sizes, kernel, strides, dilations, strict=True))


def padding_entries(padding: object, rank: int) -> tuple[object, ...]:
    if isinstance(padding, str) and padding == "causal":
        return ("causal", *("same",) * (rank - 1))
    if rank == 1 and is_pair(padding):  # With one axis, a bare pair can only be (low, high).
        return (padding,)
    return checks.per_axis("padding", padding, rank)


def is_pair(value: object) -> TypeGuard[Sequence[int]]:
    return (
        isinstance(value, list | tuple) and len(value) == 2 and all(map(checks.is_integer, value))
    )


def padding_amounts(entry: object, axis: Axis) -> tuple[int, int]:
    if checks.is_integer(entry):
        return int(entry), int(entry)
    if is_pair(entry):
        return int(entry[0]), int(entry[1])
    if not isinstance(entry, str):
        raise TypeError(
            f"padding has the entry {entry!r}; each entry must be an int, a (low, high) pair of "
            "ints, 'valid', 'same' or 'causal'."
        )
    name = checks.choice("padding", entry, PADDING_NAMES)
    if name == "same":
        outputs = -(-axis.size // axis.stride)
        total = max(axis.window(outputs).size - axis.size, 0)
        return total // 2, total - total // 2
    return (axis.span - 1 if name == "causal" else 0), 0


def check_extent(axis: Axis, array: str, where: str) -> None:
    if axis.size == 0:
        raise ValueError(f"{array} has size 0 on {where}; a kernel needs something to slide over.")
    if axis.kernel == 0:
        raise ValueError(f"The kernel has no taps on {where} of {array}; it needs at least one.")
    if axis.span > axis.padded:
        raise ValueError(
            f"The kernel is larger than the padded input on {where}: {axis.kernel} taps "
            f"at dilation={axis.dilation} span {axis.span}, but {array} has size {axis.size} with "
            f"padding=({axis.low}, {axis.high}). Pad by {axis.span - axis.padded} more, or use a "
            "smaller kernel or dilation."
        )
    if max(axis.size + abs(axis.low) + abs(axis.high), axis.stride, axis.dilation) > (
        INDEX_LIMIT // 2  # Reflection computes with twice the size.
    ):
        raise ValueError(
            f"{where.capitalize()} (size {axis.size}, padding=({axis.low}, {axis.high}), stride="
            f"{axis.stride}, dilation={axis.dilation}) reaches 2**30, too far for 32-bit indices; "
            f"split {array} along that axis."
        )
