"""`rms_norm` and `group_norm` in pure JAX."""

import functools
import operator

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv.numerics import activations, arithmetic, norm
from jaxconv.numerics.arithmetic import Arrays
from jaxconv.numerics.portable import norm as portable_norm
from jaxconv.spec import symbolic
from jaxconv.spec.norm import NormCallSpec
from jaxconv.xla import tiles, workspace

# A row this short cannot fill a vector, so the sum is vectorised across rows.
_MOST_UNROLLED_CHANNELS = 32
_TILE_ELEMENTS = 2**19
_MOST_UNTILED_ELEMENTS = 2**24  # Forward tiles save memory, but copying them costs time.


def _unrounded(x: jax.Array, gamma: jax.Array, *beta: jax.Array, spec: NormCallSpec) -> jax.Array:
    value = norm.normalise(x, gamma, spec.norm, (spec.channel_axis,), *beta)
    return activations.activate(value, spec.activation)


def straight_through(*operands: jax.Array, spec: NormCallSpec) -> jax.Array:
    """Returns the norm in the form that JAX differentiates."""
    convert = arithmetic.NATIVE.convert_tangent
    wide = (convert(each, spec.epilogue_dtype) for each in operands)
    return convert(_unrounded(*wide, spec=spec), spec.out_dtype)


def derivative(*arrays: jax.Array, backward: bool, spec: NormCallSpec) -> list[jax.Array]:
    """Returns the JVP from the operands and their tangents, or the VJP from them and dy."""
    value, count = functools.partial(straight_through, spec=spec), len(spec.operand_names)
    if backward:
        return list(jax.vjp(value, *arrays[:count])[1](arrays[count]))
    return [jax.jvp(value, arrays[:count], arrays[count:])[1]]


def plain(*operands: jax.Array, spec: NormCallSpec) -> jax.Array:
    if spec.numerics.is_portable:
        return _finish_portably(_normalise_portably(operands, spec), spec)
    value = _unrounded(*(each.astype(spec.epilogue_dtype) for each in operands), spec=spec)
    return arithmetic.NATIVE.convert(value, spec.out_dtype)


def _normalise_portably(operands: Arrays, spec: NormCallSpec) -> jax.Array:
    channels, wide = (spec.channel_axis,), spec.epilogue_dtype
    return portable_norm.normalise(operands[0], operands[1:], spec.norm, channels, wide)


def _finish_portably(value: jax.Array, spec: NormCallSpec) -> jax.Array:
    activated = activations.activate(value, spec.activation, arithmetic.PORTABLE)
    return arithmetic.convert(activated, spec.out_dtype)


def portable_derivative(
    *arrays: jax.Array, backward: bool, spec: NormCallSpec, mesh_axes: tuple[str, ...]
) -> Arrays:
    """As `derivative`, with fixed bits. The gradients of gamma and beta span `mesh_axes` too."""
    count, channels, wide = len(spec.operand_names), (spec.channel_axis,), spec.epilogue_dtype
    (x, *vectors), given = arrays[:count], arrays[count:]
    value = (
        _normalise_portably(arrays[:count], spec) if spec.activation else jnp.zeros_like(x, wide)
    )
    finish = functools.partial(_finish_portably, spec=spec)
    if backward:
        (dy,) = jax.vjp(finish, value)[1](given[0])
        return portable_norm.gradients(x, vectors, dy, spec.norm, channels, mesh_axes)
    tangent = portable_norm.tangent(x, vectors[0], given, spec.norm, channels, wide)
    return [jax.jvp(finish, (value,), (tangent,))[1]]


def _tile(spec: NormCallSpec, platform: str) -> tuple[int, ...]:
    """Returns the shape of the rows to take at once. Only a CPU stores the values in between."""
    if platform != "cpu" or symbolic.is_any(*spec.out_shape):
        return spec.out_shape
    tile, rows = list(spec.out_shape), max(_TILE_ELEMENTS // spec.norm.channels, 1)
    for axis in reversed(range(len(tile))):
        if axis != spec.channel_axis:
            tile[axis] = workspace.tile_size(tile[axis], functools.partial(operator.ge, rows))
            rows = max(rows // tile[axis], 1)
    return tuple(tile)


def tuned(x: jax.Array, gamma: jax.Array, spec: NormCallSpec, platform: str) -> jax.Array:
    if platform != "cpu":
        return plain(x, gamma, spec=spec)
    if not symbolic.is_any(*x.shape) and x.size <= _MOST_UNTILED_ELEMENTS:
        return _in_two_passes(x, gamma, spec)
    outputs = tiles.Outputs(spec.out_shape, spec.out_dtype)

    def one_tile(box: tiles.Box, ys: list[jax.Array]) -> list[jax.Array]:
        return outputs.write(ys, [_in_two_passes(box.of(x), gamma, spec)], box)

    ys = tiles.for_each_box(spec.out_shape, _tile(spec, platform), one_tile, outputs.allocate())
    return outputs.results(ys)[0]


def tuned_backward(
    x: jax.Array, gamma: jax.Array, dy: jax.Array, spec: NormCallSpec, platform: str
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


def _in_two_passes(x: jax.Array, gamma: jax.Array, spec: NormCallSpec) -> jax.Array:
    """Returns the norm, in the form that avoids XLA's wide copies on a CPU."""
    wide, axis = spec.epilogue_dtype, spec.channel_axis
    if spec.norm.channels <= _MOST_UNROLLED_CHANNELS:
        channels = jnp.split(x, spec.norm.channels, axis)
        squares = functools.reduce(operator.add, (c.astype(wide) ** 2 for c in channels))
    else:
        squares = jnp.sum(x.astype(wide) ** 2, axis, keepdims=True)

    def shrunk_squares() -> jax.Array:
        return jnp.sum((x.astype(wide) * norm.SHRINK[wide]) ** 2, axis, keepdims=True)

    shrunk = lax.cond(jnp.isinf(squares).any(), shrunk_squares, lambda: squares)
    x, scale = lax.optimization_barrier((x, norm.inverse_root(squares, spec.norm, shrunk)))
    value = x.astype(wide) * scale * lax.broadcast_in_dim(gamma.astype(wide), x.shape, (axis,))
    return arithmetic.NATIVE.convert(activations.activate(value, spec.activation), spec.out_dtype)
