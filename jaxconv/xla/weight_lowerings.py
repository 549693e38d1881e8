"""Ways to compute one tile's share of the weight gradient, from x and the cotangent g."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.spec.geometry import Axis, Geometry
from jaxconv.xla import lowerings, padding, patches
from jaxconv.xla.method import Lowering, Method


def _transposed_conv(x: jax.Array, g: jax.Array, geometry: Geometry, method: Method) -> jax.Array:
    def forward(w: jax.Array) -> jax.Array:
        return lowerings.lax_conv(x, w, geometry, method)

    return jax.linear_transpose(forward, jax.ShapeDtypeStruct(geometry.w_shape, x.dtype))(g)[0]


def _split(geometry: Geometry) -> int:
    """How many leading axes shift x; the others, which need stride 1, shift g.

    dw[k] = sum_o x[o + k] g[o] = sum_i x[i] g[i - k], so an axis's taps can be made from either
    array. Sharing them out makes both matrices narrow: 9 and 3 copies for a 3x3x3 kernel, not 27.
    """

    def copied(split: int) -> int:
        x_taps = math.prod(axis.kernel for axis in geometry.axes[:split])
        return x_taps * geometry.in_channels + geometry.taps // x_taps * geometry.out_channels

    def allowed(split: int) -> bool:
        # A shifted g is as long as the padded input, and the products with its zeros are wasted.
        return all(a.stride == 1 and 4 * (a.span - 1) <= a.out for a in geometry.axes[split:])

    return min(filter(allowed, range(geometry.rank, -1, -1)), key=copied)


def _cotangent_axes(geometry: Geometry, split: int) -> list[Axis]:
    return [Axis(axis.out) for axis in geometry.axes[:split]] + [
        Axis(axis.out, axis.kernel, 1, axis.dilation, axis.span - 1, axis.span - 1)
        for axis in geometry.axes[split:]
    ]


def _patch_matmul(x: jax.Array, g: jax.Array, geometry: Geometry, method: Method) -> jax.Array:
    if geometry.groups > 1:
        columns = patches.patches(lowerings.padded_input(x, geometry), geometry.axes)
        return jnp.einsum(
            "ptgc,pgo->tcgo",
            columns.reshape(geometry.positions, geometry.taps, geometry.groups, -1),
            g.reshape(geometry.positions, geometry.groups, -1),
            **method.arithmetic,
        ).reshape(geometry.w_shape)
    split = _split(geometry)
    g_axes = _cotangent_axes(geometry, split)
    left = patches.patches(lowerings.padded_input(x, geometry), geometry.axes[:split])
    right = patches.patches(padding.pad(g, g_axes), g_axes)
    left, right = lax.collapse(left, 0, -1), lax.collapse(right, 0, -1)
    total = jnp.einsum("pa,pb->ab", left, right, **method.arithmetic)
    *kernel, in_channels, out_channels = geometry.w_shape
    total = total.reshape(*kernel[:split], in_channels, *kernel[split:], out_channels)
    # Patches of g run through its taps backwards.
    return jnp.flip(jnp.moveaxis(total, split, -2), range(split, geometry.rank))


def _patch_scratch(geometry: Geometry) -> int:
    split = _split(geometry) if geometry.groups == 1 else geometry.rank
    g_axes = _cotangent_axes(geometry, split)
    left = patches.patch_elements(geometry.padded_shape, geometry.axes[:split])
    right = patches.patch_elements(geometry.replace(axes=tuple(g_axes)).padded_shape[:-1], g_axes)
    return 2 * left + right * geometry.out_channels + math.prod(geometry.w_shape)


def _depthwise(x: jax.Array, g: jax.Array, geometry: Geometry, method: Method) -> jax.Array:
    del method  # The operands are already in the accumulator's type.
    x = jnp.repeat(x, geometry.out_channels // geometry.groups, axis=-1)
    windows = lowerings.tap_windows(lowerings.padded_input(x, geometry), geometry)
    sums = [lax.collapse(window * g, 0, -1).sum(0) for window in windows]
    return jnp.stack(sums).reshape(geometry.w_shape)


def _depthwise_scratch(geometry: Geometry) -> int:
    return lowerings.DEPTHWISE.scratch(geometry) + geometry.taps * math.prod(geometry.y_shape)


CONV = Lowering("one transposed convolution", _transposed_conv, lowerings.conv_scratch)
PATCH_MATMUL = Lowering("patches of x times patches of g", _patch_matmul, _patch_scratch)
DEPTHWISE = Lowering("a multiply and sum for each tap", _depthwise, _depthwise_scratch)
