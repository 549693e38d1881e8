"""The bilinear core of a convolution or a contraction, with its JVP, transpose and batching rules.

The scalar sum(conv(x, w) * y) is linear in each of x, w and y. Its derivative with respect to one
of them is a bilinear function of the other two: the convolution for y, and its two gradients for x
and w. So one primitive, told which of the three to `produce`, is closed under differentiation.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxconv.dispatch import passes
from jaxconv.dispatch.implementations import IMPLEMENTATIONS
from jaxconv.dispatch.request import Request
from jaxconv.numerics import placement, rounding
from jaxconv.numerics.arithmetic import Arrays, BatchDims, mapped_size
from jaxconv.ops import primitive
from jaxconv.ops.rules import batching, checkpoint
from jaxconv.ops.rules.batching import Merge
from jaxconv.sharding import explicit, shards, signature
from jaxconv.sharding.lowering import Sharded
from jaxconv.spec import formats
from jaxconv.spec.contract import ContractSpec
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.numerics import Numerics, mode_without_products, with_tangents_rounded
from jaxconv.spec.summation import OPERANDS, Across, Sum
from jaxconv.sums import contract, conv
from jaxconv.sums.summer import KernelFor

type Spec = ConvSpec | ContractSpec
type Hint = tuple[tuple[str, placement.Entry], ...]


def bind(a: jax.Array, b: jax.Array, **params: Any) -> jax.Array:
    """Binds the primitive. It needs `produce`, `spec` and `request`; the rest are optional.

    Args:
      narrow: See `tangent_sums`.
      across: The manual mesh axes that the result is also summed over.
      hint: How explicit mesh axes split labels that only the result has.
    """
    return bilinear_p.bind(a, b, **{"narrow": None, "across": Across(), "hint": ()} | params)


def tangent_sums(
    x: jax.Array,
    w: jax.Array,
    tangent: str,
    spec: Spec,
    request: Request = Request(),
    narrow: str | None = None,
    hint: Hint = (),
) -> jax.Array:
    """Returns the sums of products, where the operand that `tangent` names is not rounded.

    The caller promises that the result's cotangent will fit in the dtype `narrow`, which lets the
    backward sums use half-precision hardware without rounding anything.
    """
    spec = _unrounded(spec.replace(numerics=spec.numerics.for_tangents()), tangent)
    if isinstance(spec, ConvSpec):
        spec = spec.without_epilogue()
    return bind(x, w, produce="y", spec=spec, request=request, narrow=narrow, hint=hint)


def narrow_dtype(spec: Spec, cotangent_format: str) -> str | None:
    """Returns a half-precision type that holds such a cotangent, if the sums can use one."""
    if spec.numerics.is_portable or cotangent_format not in formats.FORMATS:
        return None
    names = cotangent_format, *spec.operand_formats
    return formats.half_dtype(*names) or formats.half_dtype(cotangent_format)


def spread(
    tangent: jax.Array,
    axes: Sequence[str],
    factor: jax.Array,
    result: ShapedArray,
    spec: ContractSpec,
) -> jax.Array:
    """Returns a tangent with some output `axes`, broadcast and multiplied by `factor`.

    `factor` is a scalar or has the output's shape. The transpose sums over the other axes, as
    `accumulate` says. The product is sharded like the type `result`.
    """
    y = spec.sum.y
    problem = Sum(
        tuple(loop for loop in spec.sum.loops if loop[0] in y), tuple(axes), y[: factor.ndim], y
    )
    numerics = Numerics(accumulate=mode_without_products(spec.numerics), accumulator=factor.dtype)
    plain = ContractSpec(problem, numerics, tangent.dtype.name, factor.dtype.name)
    plain = plain.replace(workspace_limit=spec.workspace_limit, has_own_numerics=True)
    hint = tuple(zip(y, placement.entries(result), strict=False))
    factor = placement.varied(factor, placement.varying(result))
    return tangent_sums(tangent, factor, "x", plain, hint=hint)


def _unrounded(spec: Spec, operand: str) -> Spec:
    formats = zip("xw", spec.numerics.operands, strict=True)
    return spec.with_numerics(operands=[None if name == operand else to for name, to in formats])


def _compute(
    a: jax.Array,
    b: jax.Array,
    *,
    produce: str,
    spec: Spec,
    request: Request,
    across: Across,
    platform: str,
    **_: object,
) -> jax.Array:
    shape, dtype = spec.type_of(produce)
    if 0 in (a.size, b.size, *shape):
        return jnp.zeros(shape, dtype)
    spec = spec.replace(numerics=with_tangents_rounded(spec.numerics, a.dtype.name, b.dtype.name))
    if isinstance(spec, ContractSpec) or conv.is_needed(spec):
        problem = spec if isinstance(spec, ContractSpec) else conv.as_contraction(spec)
        if across != Across():  # Devices add unrounded limbs.
            kernel = None
        elif isinstance(spec, ContractSpec):
            dtypes = {"x_dtype": a.dtype.name, "w_dtype": b.dtype.name}
            own = spec.replace(sum=spec.sum.producing(produce), **dtypes)
            kernel = request.contraction_kernel(own, platform)
        else:
            kernel = _portable_kernel(spec, request, platform, a.dtype.name, b.dtype.name)
        total = contract.bilinear(
            a, b, produce, problem.replace(across=across), platform, 0, kernel
        )
        return total.reshape(shape)
    name, target = request.resolve(IMPLEMENTATIONS, spec, platform, backward=True)
    if across.mesh_axes and produce != "y":  # Devices add their sums before they are rounded.
        spec = spec.replace(**{f"{produce}_dtype": spec.numerics.accumulator})
    elif across.mesh_axes:
        spec = spec.with_numerics(out_dtype=spec.numerics.accumulator)
    sums = passes.bilinear(IMPLEMENTATIONS[name], produce, a, b, spec, target)
    return rounding.cast(jax.lax.psum(sums, across.mesh_axes), dtype)


def _portable_kernel(spec: ConvSpec, request: Request, platform: str, *dtypes: str) -> KernelFor:
    """Returns the chosen back end's kernel, if it can also read operands of these types."""
    typed = spec.replace(x_dtype=dtypes[0], w_dtype=dtypes[1])
    name, target = request.resolve(IMPLEMENTATIONS, typed, platform, backward=True)
    row = IMPLEMENTATIONS[name]
    return row.portable_kernel if row.why_unsupported(typed, target) is None else None


def _sharded(produce: str, spec: Spec, across: Across, hint: Hint, **_: object) -> Sharded:
    on_shard = functools.partial(shards.bilinear, produce=produce, spec=spec, across=across)
    return Sharded(signature.of_bilinear(produce, spec), on_shard, hint)


def _abstract_eval(*types: ShapedArray, produce: str, spec: Spec, **params: Any) -> primitive.Typed:
    found, results = signature.of_bilinear(produce, spec), [spec.type_of(produce)]
    (y,) = explicit.result_types(found, types, results, params["hint"], params["across"].mesh_axes)
    return y, params["request"].effects


def _jvp(primals: Arrays, tangents: Arrays, *, spec: Spec, **params: Any) -> primitive.WithTangents:
    (a, b), (da, db), y = primals, tangents, bilinear_p.bind(*primals, spec=spec, **params)
    terms = [
        bilinear_p.bind(*pair, spec=_unrounded(spec, name), **params)
        for name, pair in zip(OPERANDS[params["produce"]], ((da, b), (a, db)), strict=True)
        if not any(isinstance(each, ad.Zero) for each in pair)
    ]
    return y, functools.reduce(ad.add_jaxvals, terms)


def _transpose(
    cotangent: jax.Array,
    *arrays: Any,
    produce: str,
    spec: Spec,
    request: Request,
    narrow: str | None,
    **_: object,
) -> list[jax.Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    known = dict(zip(OPERANDS[produce], arrays, strict=True))
    (wanted,) = (name for name, array in known.items() if ad.is_undefined_primal(array))
    own = known[wanted].aval
    if wanted == "y":
        spec = spec.with_numerics(out_dtype=own.dtype)
    if narrow and produce == "x":
        spec = spec.replace(x_dtype=narrow)
    known[produce] = cotangent.astype(narrow) if narrow else cotangent
    operands = [known[name] for name in OPERANDS[wanted]]
    # Inside shard_map, an array that devices share gets the sum of their cotangents.
    shared = sorted(placement.varying(*map(jax.typeof, operands)) - placement.varying(own))
    across = Across(tuple(shared), math.prod(map(jax.lax.axis_size, shared)))
    result = bind(*operands, produce=wanted, spec=spec, request=request, across=across)
    result = placement.like(result, own)
    return [result if name == wanted else None for name in OPERANDS[produce]]


def _batch(arrays: Arrays, dims: BatchDims, **params: Any) -> primitive.Batched:
    spec, produce, size = params["spec"], params["produce"], mapped_size(arrays, dims)
    axes = dict(zip(OPERANDS[produce], dims, strict=True)) | {produce: 0}
    if isinstance(spec, ContractSpec):
        problem = spec.sum.batched(size, axes)
        return bilinear_p.bind(*arrays, **params | {"spec": spec.replace(sum=problem)}), 0
    merge = Merge.of(spec, {name for name, axis in axes.items() if axis is not None}, size)
    if batching.can_merge(merge, params["request"], OPERANDS[produce], arrays, dims):
        joined = map(merge.join, OPERANDS[produce], arrays, dims)
        return merge.split(produce, bilinear_p.bind(*joined, **params | {"spec": merge.merged})), 0
    if None not in dims or size == 0:  # No gradient adds up the items.
        return batching.by_loop(bilinear_p, arrays, dims, params), 0
    return _as_contraction(arrays, dims, params), 0


def _as_contraction(arrays: Arrays, dims: BatchDims, params: dict[str, Any]) -> jax.Array:
    """Returns mapped sums as a contraction's, whose items have an axis that a mesh may split."""
    spec, produce = params["spec"], params["produce"]
    contraction = conv.as_contraction(spec)

    def one(*operands: jax.Array) -> jax.Array:
        shapes = (contraction.type_of(name)[0] for name in OPERANDS[produce])
        reshaped = map(jnp.reshape, operands, shapes)
        total = bilinear_p.bind(*reshaped, **params | {"spec": contraction})
        return total.reshape(spec.type_of(produce)[0])

    return jax.vmap(one, tuple(dims))(*arrays)


bilinear_p = primitive.define("jaxconv_bilinear", _compute, _sharded, _abstract_eval, _jvp, _batch)
ad.primitive_transposes[bilinear_p] = _transpose
checkpoint.register(bilinear_p, lambda spec, **_: spec)
