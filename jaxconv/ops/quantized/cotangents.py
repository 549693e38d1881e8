"""A linear identity whose transpose quantises the cotangent."""

import functools

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxconv.numerics.arithmetic import Arrays, BatchDims
from jaxconv.ops import primitive
from jaxconv.ops.quantized import factors
from jaxconv.ops.rules import mapped
from jaxconv.spec.quantization.axes import Axes
from jaxconv.spec.quantization.recipes import Recipe


def with_quantized_cotangent(tangent: jax.Array, recipe: Recipe | None, axes: Axes) -> jax.Array:
    if recipe is None:
        return tangent
    return cotangent_p.bind(tangent, recipe=recipe, axes=axes, vmaps=0)


@primitive.with_standard_promotion
def _transpose(
    cotangent: jax.Array, _: object, *, recipe: Recipe, axes: Axes, vmaps: int
) -> Arrays:
    if isinstance(cotangent, ad.Zero):
        return [cotangent]
    simulated = functools.partial(factors.simulated, recipe=recipe, own=axes)
    return [mapped.under_vmaps(simulated, [[0]] * vmaps)(cotangent)]


def _batch(arrays: Arrays, dims: BatchDims, *, vmaps: int, **params: object) -> primitive.Batched:
    return cotangent_p.bind(jnp.moveaxis(arrays[0], dims[0] or 0, 0), vmaps=vmaps + 1, **params), 0


cotangent_p = Primitive("jaxconv_quantize_cotangent")
cotangent_p.def_impl(lambda tangent, **_: tangent)
cotangent_p.def_abstract_eval(lambda tangent, **_: tangent)
mlir.register_lowering(cotangent_p, lambda _, tangent, **__: [tangent])
batching.primitive_batchers[cotangent_p] = _batch
ad.deflinear2(cotangent_p, _transpose)
