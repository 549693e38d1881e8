"""The tangent of a convolution plus its bias and residual. Roundings are straight-through."""

import functools

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jaxconv.dispatch.request import Request
from jaxconv.numerics import arithmetic, placement
from jaxconv.ops import bilinear
from jaxconv.ops.round_to import round_to
from jaxconv.sharding import signature
from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.geometry import Axis, Geometry
from jaxconv.spec.layout import Layout
from jaxconv.sums import conv as sums
from jaxconv.xla import history, storage, transposed

type Arrays = dict[str, jax.Array]


def before_norm(
    primals: Arrays, tangents: Arrays, y: ShapedArray, spec: ConvSpec, request: Request
) -> jax.Array:
    """Returns the tangent of the norm's input from the nonzero `tangents`. `y` types the result."""
    if spec.has_history:
        primals, tangents, spec = *history.join_tangents(primals, tangents, spec), spec.joined()
    wide, ops = spec.epilogue_dtype, arithmetic.for_numerics(spec.numerics)
    terms = []
    for operand, tangent in tangents.items():
        if operand in ("x", "w"):
            arrays = primals | {operand: tangent}
            products = _transposed_sums if spec.is_transposed else _sums
            term = products(arrays["x"], arrays["w"], operand, spec, request)
            terms.append(ops.convert(term, wide))
        else:
            # Widening first makes the transpose sum the bias's gradient in the wide type.
            term = ops.convert_tangent(tangent, wide)
            terms.append(_spread_bias(term, y, spec) if operand == "bias" else term)
    return functools.reduce(ops.add, (placement.like(term, y) for term in terms))


def _sums(x: jax.Array, w: jax.Array, tangent: str, spec: ConvSpec, request: Request) -> jax.Array:
    only_masks = spec.activation is None or spec.activation.definition.only_masks
    is_narrow = only_masks and not spec.norm and spec.numerics.out_dtype in formats.HALF_DTYPES
    narrow = spec.numerics.out_dtype if is_narrow and not spec.numerics.is_portable else None
    return bilinear.tangent_sums(x, w, tangent, spec, request, narrow)


def _transposed_sums(
    x: jax.Array, w: jax.Array, tangent: str, spec: ConvSpec, request: Request
) -> jax.Array:
    """Returns a transposed convolution's tangent sums. The primitive does not round x here."""
    x_format, w_format = spec.numerics.operands
    if tangent == "w" and x_format and not formats.fits(spec.x_dtype, spec.operand_formats[0]):
        x = round_to(arithmetic.convert(x, formats.widened(spec.x_dtype)), x_format)
    numerics = spec.numerics.for_tangents()
    adjoint = spec.replace(numerics=numerics, x_dtype=x.dtype.name).adjoint()
    adjoint = adjoint.with_numerics(operands=(None, w_format if tangent == "x" else None))
    if spec.weight_layout is Layout.CHANNELS_FIRST:  # These are the adjoint's weights as they are.
        adjoint = adjoint.replace(weight_layout=Layout.CHANNELS_FIRST)
        return bilinear.bind(x, w, produce="x", spec=adjoint, request=request)
    arrange = storage.rearranged_tangent if tangent == "w" else storage.rearranged
    own = signature.of_conv(spec).operands[1]
    entries = dict(zip(own, placement.entries(jax.typeof(w)), strict=True))
    wanted = [*[None] * spec.geometry.rank, entries.get("out"), entries.get("group")]
    to_adjoint = functools.partial(transposed.adjoint_weights, spec=spec)
    w = placement.left_to_xla(functools.partial(arrange, to_adjoint), wanted, w)
    return bilinear.bind(x, w, produce="x", spec=adjoint, request=request)


def _spread_bias(tangent: jax.Array, y: ShapedArray, spec: ConvSpec) -> jax.Array:
    if not spec.numerics.is_portable:
        return placement.broadcast_like(tangent, y, (spec.channel_axis,))
    batch, *sizes, channels = spec.geometry.y_shape
    pointwise = Geometry(batch, tuple(map(Axis, sizes)), channels, channels)
    contraction = sums.as_contraction(spec.replace(geometry=pointwise))
    labels, one = sums.channel_labels(contraction.sum), jnp.ones((), tangent.dtype)
    return bilinear.spread(tangent, labels, one, y, contraction)
