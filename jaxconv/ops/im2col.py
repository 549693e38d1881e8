"""`im2col`: the patch matrix of a convolution's input."""

from collections.abc import Sequence

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxconv.ops import arrays
from jaxconv.ops.options import Padding
from jaxconv.ops.rules import mapped
from jaxconv.spec import checks, formats, symbolic
from jaxconv.spec.conv_arguments import spatial_rank
from jaxconv.spec.geometry import INDEX_LIMIT, Geometry, PaddingMode, build_axes
from jaxconv.spec.layout import LayoutName, parse_layout
from jaxconv.xla.im2col import patch_matrix

_patch_matrix = mapped.straight_through(patch_matrix)


def im2col(
    x: ArrayLike,
    kernel_shape: int | Sequence[int],
    *,
    stride: int | Sequence[int] = 1,
    padding: Padding = "valid",
    padding_mode: PaddingMode | Sequence[PaddingMode] = "zeros",
    dilation: int | Sequence[int] = 1,
    layout: LayoutName = "channels_last",
    out_dtype: DTypeLike | None = None,
) -> jax.Array:
    """Returns the input of each output position as a row. Other arguments are as for `conv`.

    Values are moved and never multiplied, so inf and NaN stay where they are.

    Args:
      kernel_shape: The number of taps: one value, or one for each spatial axis.
      out_dtype: A floating-point type to round to, to nearest. By default x's.

    Returns:
      (N, *out, columns). Columns are in the order of that layout's flattened weights: (*K, C) for
      channels-last and (C, *K) for channels-first.
    """
    x, order = arrays.as_operand("x", x), parse_layout(layout)
    dtype = formats.array_dtype("x", x)
    if out_dtype is not None:
        dtype = formats.dtype_name("out_dtype", out_dtype)
        arrays.require_x64_for(out_dtype=dtype)
    kernel = [
        checks.integer("kernel_shape", taps, least=1)
        for taps in checks.per_axis("kernel_shape", kernel_shape, spatial_rank("x", x, order))
    ]
    batch, *sizes, channels = (x.shape[axis] for axis in order.data_axes(x.ndim))
    axes = build_axes(
        sizes, kernel, stride=stride, padding=padding, padding_mode=padding_mode, dilation=dilation
    )
    geometry = Geometry(batch, axes, channels, 1)
    if symbolic.surely_above(geometry.positions * geometry.terms, INDEX_LIMIT):
        raise ValueError(
            f"The patch matrix of x with shape {x.shape} and kernel_shape={kernel_shape} would "
            f"have {geometry.positions * geometry.terms:,} elements, over 2**31 - 1; split x, or "
            "call conv(..., implementation='im2col'), which works in tiles."
        )
    moved_as = x.dtype.name if dtype in formats.READ_AS else dtype
    return arrays.stored(_patch_matrix(x, geometry=geometry, layout=order, dtype=moved_as), dtype)
