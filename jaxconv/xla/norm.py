"""`rms_norm` in pure JAX."""

import functools
import operator

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.numerics import arithmetic, epilogue, norm
from jaxconv.numerics.arithmetic import Arrays
from jaxconv.spec import symbolic
from jaxconv.spec.norm import RmsNormSpec
from jaxconv.xla import tiles, workspace

# A row this short cannot fill a vector, so the sum is vectorised across rows.
_MOST_UNROLLED_CHANNELS = 32
_TILE_ELEMENTS = 2**19


def _unrounded(x: jax.Array, gamma: jax.Array, spec: RmsNormSpec) -> jax.Array:
    value = norm.normalise(x, gamma, spec.norm, (spec.channel_axis,))
    return epilogue.activate(value, spec.activation)


def straight_through(*operands: jax.Array, spec: RmsNormSpec) -> jax.Array:
    """Returns the norm of (x, gamma) in the form that JAX differentiates."""
    convert = arithmetic.NATIVE.convert_tangent
    x, gamma = (convert(each, spec.epilogue_dtype) for each in operands)
    return convert(_unrounded(x, gamma, spec), spec.out_dtype)


def derivative(*arrays: jax.Array, backward: bool, spec: RmsNormSpec) -> list[jax.Array]:
    """Returns the JVP from (x, gamma, dx, dgamma), or the VJP from (x, gamma, dy)."""
    value = functools.partial(straight_through, spec=spec)
    if backward:
        return list(jax.vjp(value, *arrays[:2])[1](arrays[2]))
    return [jax.jvp(value, arrays[:2], arrays[2:])[1]]


def plain(x: jax.Array, gamma: jax.Array, spec: RmsNormSpec) -> jax.Array:
    wide = spec.epilogue_dtype
    value = _unrounded(x.astype(wide), gamma.astype(wide), spec)
    return arithmetic.NATIVE.convert(value, spec.out_dtype)


def _tile(spec: RmsNormSpec, platform: str) -> tuple[int, ...]:
    """Returns the shape of the rows to take at once. Only a CPU stores the values in between."""
    if platform != "cpu" or symbolic.is_any(*spec.out_shape):
        return spec.out_shape
    tile, rows = list(spec.out_shape), max(_TILE_ELEMENTS // spec.norm.channels, 1)
    for axis in reversed(range(len(tile))):
        if axis != spec.channel_axis:
            tile[axis] = workspace.tile_size(tile[axis], functools.partial(operator.ge, rows))
            rows = max(rows // tile[axis], 1)
    return tuple(tile)


def tuned(x: jax.Array, gamma: jax.Array, spec: RmsNormSpec, platform: str) -> jax.Array:
    if platform != "cpu":
        return plain(x, gamma, spec)
    outputs = tiles.Outputs(spec.out_shape, spec.out_dtype)

    def one_tile(box: tiles.Box, ys: list[jax.Array]) -> list[jax.Array]:
        return outputs.write(ys, [_in_two_passes(box.of(x), gamma, spec)], box)

    ys = tiles.for_each_box(spec.out_shape, _tile(spec, platform), one_tile, outputs.allocate())
    return outputs.results(ys)[0]


def tuned_backward(
    x: jax.Array, gamma: jax.Array, dy: jax.Array, spec: RmsNormSpec, platform: str
) -> list[jax.Array]:
    """Returns the gradients of x and gamma. Each tile of x's is written over x's own."""
    wide_gamma = gamma.astype(spec.epilogue_dtype)

    def one_tile(box: tiles.Box, sums: Arrays) -> Arrays:
        rows = lax.optimization_barrier(box.of(sums[0]))
        dx, dgamma = lax.optimization_barrier(
            derivative(rows, wide_gamma, box.of(dy), backward=True, spec=spec)
        )
        return lax.dynamic_update_slice(sums[0], dx, box.starts), sums[1] + dgamma

    first: Arrays = x, jnp.zeros_like(wide_gamma)
    dx, dgamma = tiles.for_each_box(spec.out_shape, _tile(spec, platform), one_tile, first)
    return [dx, arithmetic.NATIVE.convert(dgamma, gamma.dtype.name)]


def _in_two_passes(x: jax.Array, gamma: jax.Array, spec: RmsNormSpec) -> jax.Array:
    """Returns the norm, in the form that avoids XLA's wide copies on a CPU."""
    wide, axis = spec.epilogue_dtype, spec.channel_axis
    if spec.norm.channels <= _MOST_UNROLLED_CHANNELS:
        channels = jnp.split(x, spec.norm.channels, axis)
        squares = functools.reduce(operator.add, (c.astype(wide) ** 2 for c in channels))
    else:
        squares = jnp.sum(x.astype(wide) ** 2, axis, keepdims=True)
    x, scale = lax.optimization_barrier((x, norm.inverse_root(squares, spec.norm)))
    value = x.astype(wide) * scale * lax.broadcast_in_dim(gamma.astype(wide), x.shape, (axis,))
    return arithmetic.NATIVE.convert(epilogue.activate(value, spec.activation), spec.out_dtype)
