"""Straight-through gradients for quantised arrays.

Integers have no tangents in JAX, and those of fp8 are fp8. So a traced `Quantized` also holds a
*carrier*: float zeros, which are never computed, whose tangent is that of its real values. It is
not a leaf, or a `Quantized` that `jit` returned would be larger than the array that it came from.
Flattening therefore drops it, and a guard on the scale then reports the lost gradient.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxconv.numerics import arithmetic, placement
from jaxconv.numerics.arithmetic import Arrays


def _converted(tangent: jax.Array, like: jax.Array) -> jax.Array:
    if tangent.dtype != like.dtype:
        tangent = arithmetic.convert(tangent, like.dtype.name)
    return placement.like(tangent, jax.typeof(like))


@jax.custom_jvp
def with_tangent_of(array: jax.Array, carrier: jax.Array) -> jax.Array:
    """Returns the array, with the carrier's tangent in place of its own."""
    return placement.varied(array, placement.varying(jax.typeof(carrier)))


@with_tangent_of.defjvp
def _(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    result = with_tangent_of(*primals)
    return result, _converted(tangents[1], result)


def carrying(array: jax.Array) -> jax.Array:
    """Returns a carrier of the array's tangent."""
    return with_tangent_of(jnp.zeros_like(array), array)


def _refuse(cotangent: object, _: object) -> list[None]:
    if not isinstance(cotangent, ad.Zero):
        raise TypeError(
            "A Quantized lost its straight-through gradient: it was flattened by jit, vmap, scan, "
            "checkpoint or jax.tree.map, or its scale was used alone. Pass the floats across, and "
            "quantize beside the call that reads the result; or use lax.stop_gradient on it."
        )
    return [None]


def _not_a_number(_: jax.Array) -> jax.Array:
    return jnp.full((), np.nan, np.float32)


# The tangent of a guard. It is NaN, and has no transpose.
lost_p = Primitive("jaxconv_lost_tangent")
lost_p.def_impl(_not_a_number)
lost_p.def_abstract_eval(lambda _: ShapedArray((), np.float32))
mlir.register_lowering(lost_p, mlir.lower_fun(_not_a_number, multiple_results=False))
batching.primitive_batchers[lost_p] = lambda arrays, _: (lost_p.bind(*arrays), None)
ad.deflinear2(lost_p, _refuse)


@jax.custom_jvp
def guarded(scale: jax.Array, carrier: jax.Array) -> jax.Array:
    """Returns the scale. While the carrier has a tangent, no gradient may go through the result."""
    return scale


@guarded.defjvp
def _(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    scale = primals[0]
    return scale, _converted(jnp.broadcast_to(lost_p.bind(tangents[1]), scale.shape), scale)
