"""The tangent of a convolution plus its bias and residual. Roundings are straight-through."""

import functools

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jaxconv.dispatch.request import Request
from jaxconv.numerics import arithmetic, placement
from jaxconv.ops import bilinear
from jaxconv.ops.round_to import round_to
from jaxconv.ops.rules.mapped import Items
from jaxconv.sharding import signature
from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.geometry import Axis, Geometry
from jaxconv.spec.layout import Layout
from jaxconv.sums import conv as sums
from jaxconv.xla import history, storage, transposed

type Arrays = dict[str, jax.Array]


def before_norm(
    primals: Arrays,
    tangents: Arrays,
    y: ShapedArray,
    spec: ConvSpec,
    request: Request,
    items: Items,
) -> jax.Array:
    """Returns the tangent of the norm's input from the nonzero `tangents`. `y` types the result.

    Under `vmap`, a shared tangent meets a factor that is mapped, so that its gradient is one sum.
    """
    wide, ops = spec.epilogue_dtype, arithmetic.for_numerics(spec.numerics)
    x, w, terms = primals["x"], primals["w"], []
    products = _transposed_sums if spec.is_transposed else _sums
    inputs = [["history", "x"]]
    if spec.has_history:
        x = history.joined(primals["history"], x, spec)
        if items.sharing("history") != items.sharing("x"):
            inputs = [["history"], ["x"]]
    for names in inputs:
        if given := {name: tangents[name] for name in names if name in tangents}:
            dx = history.joined_tangent(primals, given, spec) if spec.has_history else given["x"]
            terms.append(products(dx, items.repeated(w, *names, "w"), "x", spec.joined(), request))
    if "w" in tangents:
        x = items.repeated(x, "history", "x", "w")
        terms.append(products(x, tangents["w"], "w", spec.joined(), request))
    terms = [ops.convert(term, wide) for term in terms]
    for name in ("bias", "residual"):
        if name in tangents:
            terms.append(spread(name, tangents[name], y, spec, items))
    total = functools.reduce(ops.add, (placement.like(term, y) for term in terms))
    known = spec.unrounded_cotangent_format
    return arithmetic.with_rounded_cotangent(total, spec.numerics.cotangents, known)


def _sums(x: jax.Array, w: jax.Array, tangent: str, spec: ConvSpec, request: Request) -> jax.Array:
    narrow = bilinear.narrow_dtype(spec, spec.cotangent_format)
    return bilinear.tangent_sums(x, w, tangent, spec, request, narrow)


def _transposed_sums(
    x: jax.Array, w: jax.Array, tangent: str, spec: ConvSpec, request: Request
) -> jax.Array:
    """Returns a transposed convolution's tangent sums. The primitive does not round x here."""
    x_format, w_format = spec.numerics.operands
    if tangent == "w" and x_format and not formats.fits(spec.x_dtype, spec.operand_formats[0]):
        x = round_to(arithmetic.convert(x, formats.widened(spec.x_dtype)), x_format)
    numerics = spec.numerics.for_tangents()
    if tangent == "w" and numerics.cotangents in formats.FP8_DTYPES:
        # Its type then tells the tensor cores which fp8 format it has.
        x = arithmetic.convert(x, spec.operand_formats[0])
    narrow = bilinear.narrow_dtype(spec, spec.cotangent_format)
    adjoint = spec.replace(numerics=numerics, x_dtype=x.dtype.name).adjoint()
    adjoint = adjoint.with_numerics(operands=(None, w_format if tangent == "x" else None))
    if spec.weight_layout is Layout.CHANNELS_FIRST:  # These are the adjoint's weights as they are.
        adjoint = adjoint.replace(weight_layout=Layout.CHANNELS_FIRST)
        return bilinear.bind(x, w, produce="x", spec=adjoint, request=request, narrow=narrow)
    arrange = storage.rearranged_tangent if tangent == "w" else storage.rearranged
    own = signature.of_conv(spec).operands[1]
    entries = dict(zip(own, placement.entries(jax.typeof(w)), strict=True))
    wanted = [*[None] * spec.geometry.rank, entries.get("out"), entries.get("group")]
    to_adjoint = functools.partial(transposed.adjoint_weights, spec=spec)
    w = placement.left_to_xla(functools.partial(arrange, to_adjoint), wanted, w)
    return bilinear.bind(x, w, produce="x", spec=adjoint, request=request, narrow=narrow)


def spread(
    name: str, tangent: jax.Array, y: ShapedArray, spec: ConvSpec, items: Items
) -> jax.Array:
    """Returns a vector's or the residual's tangent, broadcast so its transpose sums as asked."""
    # Widening first makes the transpose sum the gradient in the wide type.
    tangent = arithmetic.for_numerics(spec.numerics).convert_tangent(tangent, spec.epilogue_dtype)
    axes, is_portable = [spec.channel_axis], spec.numerics.is_portable
    if name == "residual":
        if not (spec.residual_broadcasts or (is_portable and items.sharing(name))):
            return tangent
        tangent = tangent.squeeze(spec.residual_broadcasts)
        axes = [axis for axis in range(y.ndim) if axis not in spec.residual_broadcasts]
    if not is_portable:
        return placement.broadcast_like(tangent, y, axes)
    batch, *sizes, channels = spec.geometry.y_shape
    pointwise = Geometry(batch, tuple(map(Axis, sizes)), channels, channels)
    contraction = sums.as_contraction(spec.replace(geometry=pointwise))
    one = items.repeated(jnp.ones((), tangent.dtype), name)
    return bilinear.spread(tangent, [contraction.sum.y[axis] for axis in axes], one, y, contraction)
