"""Moving bfloat16 and fp8 arrays as integers, because XLA's CPU backend mishandles them.

It slices or updates an fp8 array by converting all of it to float16, which costs memory and time
and changes the bits of a NaN. And on x86, LLVM may copy bfloat16 values with a conversion that
flushes subnormals.
"""

import functools
from collections.abc import Callable

import jax
from jax import lax

from jaxconv.numerics import arithmetic, bits
from jaxconv.spec.formats import FP8_DTYPES
from jaxconv.spec.numerics import Numerics

_MISHANDLED = ("bfloat16", *FP8_DTYPES)


def read[T](copy: Callable[[jax.Array, T], jax.Array], array: jax.Array, where: T) -> jax.Array:
    """Returns `copy(array, where)`, for a function that only copies elements or zeroes them."""
    if array.dtype.name not in _MISHANDLED:
        return copy(array, where)
    # Tied to the loop's index, the bitcast stays in the loop and fuses with the copy.
    array, where = lax.optimization_barrier((array, where))
    return lax.bitcast_convert_type(copy(bits.of(array), where), array.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def rearranged(copy: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Returns `copy(*arrays)`, as `read` does, for arrays of one dtype. It has a gradient."""
    if arrays[0].dtype.name not in _MISHANDLED:
        return copy(*arrays)
    return lax.bitcast_convert_type(copy(*map(bits.of, arrays)), arrays[0].dtype)


@rearranged.defjvp
def _(
    copy: Callable[..., jax.Array], arrays: arithmetic.Arrays, tangents: arithmetic.Arrays
) -> tuple[jax.Array, jax.Array]:
    return rearranged(copy, *arrays), rearranged_tangent(copy, *tangents)


def rearranged_if_needed(copy: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Returns what `rearranged` does. For most types it is quicker to trace."""
    return rearranged(copy, *arrays) if arrays[0].dtype.name in _MISHANDLED else copy(*arrays)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def rearranged_by(
    copy: Callable[..., jax.Array], where: jax.Array, *arrays: jax.Array
) -> jax.Array:
    """Returns `copy(where, *arrays)`, as `rearranged` does, for traced indices or a mask."""
    return rearranged_if_needed(functools.partial(copy, where), *arrays)


@rearranged_by.defjvp
def _(
    copy: Callable[..., jax.Array], arrays: arithmetic.Arrays, tangents: arithmetic.Arrays
) -> tuple[jax.Array, jax.Array]:
    tangent = rearranged_tangent(functools.partial(copy, arrays[0]), *tangents[1:])
    return rearranged_by(copy, *arrays), tangent


def rearranged_tangent(copy: Callable[..., jax.Array], *tangents: jax.Array) -> jax.Array:
    """Returns `copy(*tangents)`, by way of float32 because a bitcast has no transpose."""
    if tangents[0].dtype.name not in _MISHANDLED:
        return copy(*tangents)
    wide = (arithmetic.convert(each, "float32") for each in tangents)
    return arithmetic.convert(copy(*wide), tangents[0].dtype.name)


def moved(
    copy: Callable[[jax.Array], jax.Array], array: jax.Array, numerics: Numerics
) -> jax.Array:
    """Returns `copy(array)`, with a transpose. It keeps subnormals if the numerics are portable."""
    return rearranged_tangent(copy, array) if numerics.is_portable else copy(array)


def written_out(array: jax.Array) -> jax.Array:
    """Returns the array behind a barrier, so that XLA materialises it.

    The extra axis keeps XLA's CPU backend from making two passes of a transpose before it.
    """
    if array.dtype.name in _MISHANDLED:
        return lax.optimization_barrier(array)
    return lax.optimization_barrier(array[None])[0]
