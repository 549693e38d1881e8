"""The shape of a transposed convolution, which is the input gradient of another."""

import dataclasses
import math
from collections.abc import Sequence

from jaxconv.spec import checks, geometry, symbolic
from jaxconv.spec.geometry import Axis, Geometry


@dataclasses.dataclass(frozen=True)
class TransposedGeometry(Geometry):
    """The sizes of a transposed convolution. Each axis's `size` is the output's, `out` x's."""

    @property
    def adjoint(self) -> Geometry:
        return Geometry(self.batch, self.axes, self.out_channels, self.in_channels, self.groups)

    @property
    def terms(self) -> int:
        """The most products that one output has."""
        periods = (axis.stride // math.gcd(axis.stride, axis.dilation) for axis in self.axes)
        taps = (-(-axis.kernel // period) for axis, period in zip(self.axes, periods, strict=True))
        copies = math.prod(axis.copies for axis in self.axes)
        return math.prod(taps) * copies * self.in_channels // self.groups

    @property
    def flops(self) -> int:
        return self.adjoint.flops

    @property
    def x_shape(self) -> tuple[int, ...]:
        return self.adjoint.y_shape

    @property
    def y_shape(self) -> tuple[int, ...]:
        return self.adjoint.x_shape


def build_axes(
    sizes: Sequence[int],
    kernel: Sequence[int],
    *,
    stride: object = 1,
    padding: object = 0,
    padding_mode: object = "zeros",
    output_padding: object = 0,
    dilation: object = 1,
) -> tuple[Axis, ...]:
    """Returns the axes for `conv_transpose`'s arguments. What it trims, its adjoint pads."""
    rank, axes = len(sizes), []
    for index, (axis, entry, mode, extra) in enumerate(
        zip(
            geometry.unpadded_axes(sizes, kernel, stride, dilation),
            geometry.padding_entries(padding, rank),
            checks.per_axis("padding_mode", padding_mode, rank),
            checks.per_axis("output_padding", output_padding, rank),
            strict=True,
        )
    ):
        where = f"spatial axis {index}"
        extra = checks.integer("output_padding", extra, least=0)
        if extra >= max(axis.stride, axis.dilation):
            raise ValueError(
                f"output_padding={extra} on {where} is not below stride={axis.stride} or "
                f"dilation={axis.dilation}; pass a smaller one, or lengthen the output with a "
                "negative padding."
            )
        if axis.size == 0:
            raise ValueError(f"x has size 0 on {where}; pass at least one position.")
        whole = axis.window(outputs=axis.size)
        low, high = _trimmed(entry, whole)
        length = whole.size - low - high + extra
        if symbolic.surely_above(1, length):
            raise ValueError(
                f"padding=({low}, {high}) trims away all {whole.size + extra} outputs on {where}; "
                f"trim at least {1 - length} fewer."
            )
        if not symbolic.surely_at_least(length, 0):
            raise ValueError(
                f"padding=({low}, {high}) leaves {length} outputs on {where}, which may be "
                f'negative; pass constraints=["{length} >= 1"] to jax.export.symbolic_shape.'
            )
        axis = dataclasses.replace(whole, size=length, low=low, high=high - extra)
        mode = checks.choice("padding_mode", mode, ("zeros", "circular"))
        axes.append(dataclasses.replace(axis, mode=mode if axis.is_padded else "zeros"))
        geometry.check_extent(axes[-1], "the output", where)
    return tuple(axes)


def _trimmed(entry: object, whole: Axis) -> tuple[int, int]:
    if not isinstance(entry, str) or entry not in ("same", "causal"):
        return geometry.padding_amounts(entry, whole)
    overlap = whole.span - whole.stride
    low = max(overlap, 0) // 2 if entry == "same" else 0
    return low, overlap - low
