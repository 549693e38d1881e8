"""The shape of a convolution, with each axis's padding normalised to (low, high) and a mode."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, TypeGuard, get_args

from jaxconv.spec import checks, symbolic

type PaddingName = Literal["valid", "same", "causal"]
type PaddingMode = Literal["zeros", "replicate", "reflect", "circular"]

PADDING_NAMES: tuple[PaddingName, ...] = get_args(PaddingName.__value__)
PADDING_MODES: tuple[PaddingMode, ...] = get_args(PaddingMode.__value__)
INDEX_LIMIT = 2**31 - 1


class KernelTooLargeError(ValueError):
    """The input is too short for the kernel, so that `stream` must trace a longer one."""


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
        count = (self.padded - self.span) // self.stride + 1
        return symbolic.larger(count, 0) if symbolic.is_any(count) else count

    @property
    def is_padded(self) -> bool:
        return symbolic.may_be_positive(self.low, self.high)

    @property
    def copies(self) -> int:
        """The most times that one input element appears in the padded axis."""
        if self.mode == "zeros":
            return 1
        if symbolic.is_any(self.low, self.high):  # Only "same" is, and it pads by under a span.
            return self.span
        low, high = max(self.low, 0), max(self.high, 0)
        if self.size == 1 or symbolic.is_any(self.size):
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
    def is_symbolic(self) -> bool:
        return symbolic.is_any(*self.x_shape, *self.w_shape)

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
            axis, low=low, high=high, mode=mode if symbolic.may_be_positive(low, high) else "zeros"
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
    if not isinstance(value, list | tuple) or len(value) != 2:
        return False
    return all(checks.is_integer(each) or symbolic.is_any(each) for each in value)


def padding_amounts(entry: object, axis: Axis) -> tuple[int, int]:
    if checks.is_integer(entry):
        return int(entry), int(entry)
    if is_pair(entry):
        low, high = (each if symbolic.is_any(each) else int(each) for each in entry)
        return low, high
    if not isinstance(entry, str):
        raise TypeError(
            f"padding has the entry {entry!r}; each entry must be an int, a (low, high) pair of "
            "ints, 'valid', 'same' or 'causal'."
        )
    name = checks.choice("padding", entry, PADDING_NAMES)
    if name == "same":
        total = axis.window(symbolic.ceil_div(axis.size, axis.stride)).size - axis.size
        if axis.span < axis.stride:  # Otherwise it is never negative.
            total = symbolic.larger(total, 0) if axis.span > 1 else 0
        return total // 2, total - total // 2
    return (axis.span - 1 if name == "causal" else 0), 0


def check_extent(axis: Axis, array: str, where: str) -> None:
    if axis.size == 0:
        raise ValueError(f"{array} has size 0 on {where}; a kernel needs something to slide over.")
    if axis.kernel == 0:
        raise ValueError(f"The kernel has no taps on {where} of {array}; it needs at least one.")
    if symbolic.surely_above(axis.span, axis.padded):
        raise KernelTooLargeError(
            f"The kernel is larger than the padded input on {where}: {axis.kernel} taps "
            f"at dilation={axis.dilation} span {axis.span}, but {array} has size {axis.size} with "
            f"padding=({axis.low}, {axis.high}). Pad by {axis.span - axis.padded} more, or use a "
            "smaller kernel or dilation."
        )
    reach = axis.size + sum(symbolic.larger(each, -each) for each in (axis.low, axis.high))
    most = INDEX_LIMIT // 2  # Reflection computes with twice the size.
    if any(symbolic.surely_above(each, most) for each in (reach, axis.stride, axis.dilation)):
        raise ValueError(
            f"{where.capitalize()} (size {axis.size}, padding=({axis.low}, {axis.high}), stride="
            f"{axis.stride}, dilation={axis.dilation}) reaches 2**30, too far for 32-bit indices; "
            f"split {array} along that axis."
        )
