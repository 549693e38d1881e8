"""The lowerings that compute one tile's part of the weight gradient, from x and the cotangent g."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.spec.geometry import Axis, Geometry
from jaxconv.xla import lowerings, padding, patches
from jaxconv.xla.method import Lowering, Method

# Unrolling more taps than this takes longer to compile than it saves.
MOST_UNROLLED_TAPS = 64


def _transposed_conv(x: jax.Array, g: jax.Array, geometry: Geometry, method: Method) -> jax.Array:
    if geometry.is_symbolic:  # `lax` pads only by fixed amounts, so leave it none to add or crop.
        read = geometry.replace(axes=tuple(axis.window(axis.out) for axis in geometry.axes))
        x, geometry = (
            padding.cropped(padding.pad(x, geometry.axes), [0] * x.ndim, read.x_shape),
            read,
        )

    axes, spatial = geometry.axes, "DHW"[-geometry.rank :]
    return lax.conv_general_dilated(
        x,
        g,
        window_strides=[axis.dilation for axis in axes],
        padding=[
            (a.low, a.window(g.shape[i]).size - a.size - a.low) for i, a in enumerate(axes, 1)
        ],
        rhs_dilation=[axis.stride for axis in axes],
        dimension_numbers=(f"C{spatial}N", f"I{spatial}O", f"{spatial}NC"),
        batch_group_count=geometry.groups,
        **method.keywords,
    )


def _axes_taken_apart(geometry: Geometry) -> int:
    """Returns how many first axes keep XLA from taking a weight gradient for backward-filter.

    It would run a forward convolution with a huge window if there is dilation, or if some axis has
    no more outputs than taps.
    """
    axes = enumerate(geometry.axes, start=1)
    return max((i for i, a in axes if a.dilation > 1 or a.out <= a.kernel), default=0)


def _backward_filter(x: jax.Array, g: jax.Array, geometry: Geometry, method: Method) -> jax.Array:
    """Takes each tap of the first axes alone, with those axes' outputs as more of the batch."""
    count = _axes_taken_apart(geometry)
    first, rest = geometry.axes[:count], geometry.axes[count:]
    if patches.count_taps(first) > MOST_UNROLLED_TAPS:
        return matmul(geometry.rank).run(x, g, geometry, method)
    # It also refuses inputs that no window reads.
    rest = tuple(
        dataclasses.replace(a, size=min(a.size, a.window(a.out).size - a.low))
        if a.low < a.span
        else a
        for a in rest
    )
    x, g = padding.pad(x, first), lax.collapse(g, 0, 1 + count)
    x = lax.slice(x, [0] * x.ndim, [*x.shape[: 1 + count], *(a.size for a in rest), x.shape[-1]])

    def of_tap(window: jax.Array) -> jax.Array:
        window = lax.collapse(window, 0, 1 + count)
        if rest:
            return _transposed_conv(window, g, geometry.replace(axes=rest), method)
        return jnp.einsum("pc,po->co", window, g, **method.keywords)

    return jnp.stack(list(map(of_tap, patches.tap_windows(x, first)))).reshape(geometry.w_shape)


def _backward_filter_scratch(geometry: Geometry) -> int:
    first = geometry.axes[: _axes_taken_apart(geometry)]
    if patches.count_taps(first) > MOST_UNROLLED_TAPS:
        return matmul(geometry.rank).scratch(geometry)
    windows = patches.patch_elements(geometry.padded_shape, first) if first else 0
    return lowerings.conv_scratch(geometry) + windows


def matmul(split: int) -> Lowering:
    """Returns a lowering of patches of x over the first `split` axes, times g's over the rest.

    With stride 1, dw[k] = sum_o x[o + k] g[o] = sum_i x[i] g[i - k].
    """

    def cotangent_axes(geometry: Geometry) -> tuple[Axis, ...]:
        return tuple(Axis(axis.out) for axis in geometry.axes[:split]) + tuple(
            Axis(axis.out, axis.kernel, 1, axis.dilation, axis.span - 1, axis.span - 1)
            for axis in geometry.axes[split:]
        )

    def run(x: jax.Array, g: jax.Array, geometry: Geometry, method: Method) -> jax.Array:
        g_axes = cotangent_axes(geometry)
        left = patches.patches(lowerings.padded_input(x, geometry), geometry.axes[:split])
        right = patches.patches(padding.pad(g, g_axes), g_axes)
        left, right = lax.collapse(left, 0, -1), lax.collapse(right, 0, -1)
        total = jnp.einsum("pa,pb->ab", left, right, **method.keywords)
        *kernel, in_channels, out_channels = geometry.w_shape
        total = total.reshape(*kernel[:split], in_channels, *kernel[split:], out_channels)
        # Patches of g run through its taps backwards.
        return jnp.flip(jnp.moveaxis(total, split, -2), range(split, geometry.rank))

    def scratch(geometry: Geometry) -> int:
        g = geometry.replace(axes=cotangent_axes(geometry), in_channels=geometry.out_channels)
        left = patches.patch_elements(geometry.padded_shape, geometry.axes[:split])
        return left + patches.patch_elements(g.padded_shape, g.axes) + math.prod(geometry.w_shape)

    return Lowering("patches of x times patches of g", run, scratch)


def _grouped_matmul(x: jax.Array, g: jax.Array, geometry: Geometry, method: Method) -> jax.Array:
    return jnp.einsum(
        "ptgc,pgo->tcgo",
        lowerings.grouped_patches(x, geometry),
        g.reshape(geometry.positions, geometry.groups, -1),
        **method.keywords,
    ).reshape(geometry.w_shape)


def _depthwise(x: jax.Array, g: jax.Array, geometry: Geometry, method: Method) -> jax.Array:
    del method  # The operands are already in the accumulator's type.
    x = jnp.repeat(x, geometry.out_channels // geometry.groups, axis=-1)
    windows = patches.tap_windows(lowerings.padded_input(x, geometry), geometry.axes)
    sums = [lax.collapse(window * g, 0, -1).sum(0) for window in windows]
    return jnp.stack(sums).reshape(geometry.w_shape)


def _depthwise_scratch(geometry: Geometry) -> int:
    return lowerings.DEPTHWISE.scratch(geometry) + geometry.taps * math.prod(geometry.y_shape)


CONV = Lowering("one transposed convolution", _transposed_conv, lowerings.conv_scratch)
BACKWARD_FILTER = Lowering("backward-filter calls", _backward_filter, _backward_filter_scratch)
GROUPED_MATMUL = Lowering("a matmul for each group", _grouped_matmul, lowerings.grouped_scratch)
DEPTHWISE = Lowering("a multiply and sum for each tap", _depthwise, _depthwise_scratch)
