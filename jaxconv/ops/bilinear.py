"""The bilinear core of a convolution or a contraction, with its JVP, transpose and batching rules.

The scalar sum(conv(x, w) * y) is linear in each of x, w and y. Its derivative with respect to one
of them is a bilinear function of the other two: the convolution for y, and its two gradients for x
and w. So one primitive, told which of the three to `produce`, is closed under differentiation.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from jaxconv.ops import primitive
from jaxconv.ops.implementations import IMPLEMENTATIONS, Request
from jaxconv.spec.contract import ContractSpec
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.layout import Layout
from jaxconv.spec.numerics import Numerics
from jaxconv.spec.summation import OPERANDS, Sum
from jaxconv.sums import contract, conv
from jaxconv.xla.input_gradient import input_gradient

type Spec = ConvSpec | ContractSpec


def tangent_sums(
    x: jax.Array,
    w: jax.Array,
    tangent: str,
    spec: Spec,
    request: Request = Request(),
    narrow: str | None = None,
) -> jax.Array:
    """Step 3 alone, where the operand named by `tangent` is a tangent, and so is not rounded.

    The caller promises that the result's cotangent will fit in the dtype `narrow`, which lets the
    backward sums use half-precision hardware without rounding anything.
    """
    spec = _unrounded(spec.replace(numerics=spec.numerics.for_tangents()), tangent)
    if isinstance(spec, ConvSpec):
        spec = spec.without_epilogue()
        if not conv.is_needed(spec):  # XLA's gradients read channels-last weights.
            w = w.transpose(spec.weight_layout.weight_axes(w.ndim))
            spec = spec.replace(weight_layout=Layout.CHANNELS_LAST)
    return bilinear_p.bind(x, w, produce="y", spec=spec, request=request, narrow=narrow)


def spread(
    tangent: jax.Array, axes: Sequence[str], factor: jax.Array, spec: ContractSpec
) -> jax.Array:
    """A tangent with these of the output's axes, times a factor with all of them or none.

    Transposed, it is a sum over the other axes, which follows `accumulate`.
    """
    y = spec.sum.y
    problem = Sum(
        tuple(loop for loop in spec.sum.loops if loop[0] in y), tuple(axes), y[: factor.ndim], y
    )
    numerics = Numerics(accumulate=spec.numerics.accumulate, accumulator=factor.dtype)
    plain = ContractSpec(problem, numerics, tangent.dtype.name, factor.dtype.name)
    return tangent_sums(tangent, factor, "x", plain.replace(workspace_limit=spec.workspace_limit))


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
    narrow: str | None,
    platform: str,
) -> jax.Array:
    del narrow
    shape, dtype = spec.type_of(produce)
    if 0 in (a.size, b.size, *shape):
        return jnp.zeros(shape, dtype)
    if isinstance(spec, ContractSpec):
        return contract.bilinear(a, b, produce, spec, platform)
    if conv.is_needed(spec):
        return contract.bilinear(a, b, produce, conv.as_contraction(spec), platform).reshape(shape)
    name, target = request.settle(spec, platform, backward=True)
    if produce == "w":
        return IMPLEMENTATIONS[name].weight_gradient(a, b, spec, target)

    def run(operands: Operands, inner: ConvSpec) -> list[jax.Array]:
        return IMPLEMENTATIONS[name].sums(operands, inner, target)

    return run(Operands(a, b), spec)[0] if produce == "y" else input_gradient(a, b, spec, run)


bilinear_p = primitive.define("jaxconv_bilinear", _compute)


@bilinear_p.def_effectful_abstract_eval
def _abstract_eval(a: Any, b: Any, *, produce: str, spec: Spec, request: Request, **_: Any) -> Any:
    return primitive.result_type(a, *spec.type_of(produce)), request.effects


def _jvp(position: int) -> Any:
    def rule(tangent: jax.Array, *arrays: jax.Array, spec: Spec, **params: Any) -> jax.Array:
        operands = [tangent if index == position else array for index, array in enumerate(arrays)]
        name = OPERANDS[params["produce"]][position]
        return bilinear_p.bind(*operands, spec=_unrounded(spec, name), **params)

    return rule


def _transpose(
    cotangent: Any,
    *arrays: Any,
    produce: str,
    spec: Spec,
    request: Request,
    narrow: str | None,
) -> list[jax.Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    known = dict(zip(OPERANDS[produce], arrays, strict=True))
    (wanted,) = (name for name, array in known.items() if ad.is_undefined_primal(array))
    if wanted == "y":
        spec = spec.with_numerics(out_dtype=known["y"].aval.dtype)
    known[produce] = cotangent.astype(narrow) if narrow else cotangent
    result = bilinear_p.bind(
        *(known[name] for name in OPERANDS[wanted]),
        produce=wanted,
        spec=spec,
        request=request,
        narrow=None,
    )
    return [result if name == wanted else None for name in OPERANDS[produce]]


def _batch(arrays: Any, dims: Any, **params: Any) -> tuple[jax.Array, int]:
    if isinstance(spec := params["spec"], ContractSpec):
        axes = dict(zip(OPERANDS[params["produce"]], dims, strict=True)) | {params["produce"]: 0}
        problem = spec.sum.batched(primitive.mapped_size(arrays, dims), axes)
        return bilinear_p.bind(*arrays, **params | {"spec": spec.replace(sum=problem)}), 0
    # A weight gradient sums over the batch, so mapped items cannot join it.
    merges = [params["produce"] != "w", False]
    return primitive.batch(bilinear_p, arrays, dims, merges, params)


ad.defjvp(bilinear_p, _jvp(0), _jvp(1))
ad.primitive_transposes[bilinear_p] = _transpose
batching.primitive_batchers[bilinear_p] = _batch
