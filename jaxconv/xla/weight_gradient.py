"""The gradient with respect to the weights, summed over tiles of the output."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv.numerics import rounding
from jaxconv.spec.conv import ConvSpec
from jaxconv.xla import tiles, untiled, windows, workspace
from jaxconv.xla.method import Strategy


def weight_gradient(
    x: jax.Array, g: jax.Array, spec: ConvSpec, platform: str, strategy: Strategy
) -> jax.Array:
    """Returns the channels-last gradient of w, from the cotangent `g` of the sums."""
    geometry = spec.geometry
    method = strategy.weight_gradient(spec, g.dtype.name, platform)
    if workspace.is_untiled(spec, method):
        return untiled.weight_gradient(x, g, spec, method)
    # A tile gives only a part of each sum, which must not be rounded.
    arithmetic = dataclasses.replace(method.arithmetic, rounded_to=None)
    method = dataclasses.replace(method, arithmetic=arithmetic)
    # The running sum is as large as w whatever the tile, so the limit is for the rest.
    limit = workspace.budget(spec.workspace_limit, strategy.default_workspace)
    if not geometry.is_symbolic:
        smallest = workspace.smallest_tile(geometry, split_channels=False)
        limit += workspace.tile_bytes(geometry, smallest, method)
    tile = workspace.choose_tile(geometry, method, limit, split_channels=False)
    channels = tiles.Box((np.int32(0),), (geometry.out_channels,))

    def add_tile(positions: tiles.Box, total: jax.Array) -> jax.Array:
        window = windows.read_window(x, positions, geometry, spec.layout)
        window = rounding.round_operand(window, spec.numerics.operands[0], arithmetic.dtype_of(0))
        cotangent = windows.read(g, positions + channels, spec.layout)
        cotangent = cotangent.astype(arithmetic.dtype_of(1))
        window, cotangent = lax.optimization_barrier((window, cotangent))
        part = windows.tile_geometry(geometry, positions.sizes)
        return total + method.run(window, cotangent, part)

    total = jnp.zeros(geometry.w_shape, method.accumulator)
    total = tiles.for_each_box(geometry.y_shape[:-1], tile[:-1], add_tile, total)
    return rounding.cast(total, spec.w_dtype)
