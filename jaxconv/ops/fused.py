"""The primitive for a convolution and its epilogue, which implementations can then fuse."""

import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxconv.dispatch import passes
from jaxconv.dispatch.implementations import IMPLEMENTATIONS
from jaxconv.dispatch.request import Request, supported
from jaxconv.numerics import arithmetic, epilogue, placement
from jaxconv.numerics.arithmetic import Arrays, BatchDims
from jaxconv.ops import primitive, tangents
from jaxconv.ops.norms.fused import norm_p
from jaxconv.ops.round_to import store
from jaxconv.ops.rules import batching, checkpoint, mapped, transposition
from jaxconv.ops.rules.batching import Merge
from jaxconv.ops.rules.mapped import NO_VMAP, Items
from jaxconv.sharding import explicit, manual, shards, signature
from jaxconv.sharding.lowering import Sharded
from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.norm import NormCallSpec

_supported = functools.partial(supported, IMPLEMENTATIONS)


@functools.partial(jax.jit, static_argnames=("spec", "request"))
def run(*operands: jax.Array, spec: ConvSpec, request: Request) -> Arrays:
    """Returns the results of a checked call."""
    if spec.is_empty_chunk:
        return [jnp.zeros(spec.out_shape, spec.numerics.out_dtype)] * spec.results

    def bind(*operands: jax.Array, spec: ConvSpec) -> list[jax.Array]:
        aligned = primitive.aligned(operands, signature.of_conv(spec))
        return conv_p.bind(*aligned, spec=spec, request=request)

    if not spec.axis_names:
        return bind(*operands, spec=spec)
    split = manual.split_of(spec.axis_names)
    return shards.conv(bind, operands, split, spec=spec.replace(axis_names=()))


def _named(arrays: Arrays, spec: ConvSpec) -> dict[str, jax.Array]:
    return dict(zip(spec.operand_names, arrays, strict=True))


def _compute(*arrays: jax.Array, spec: ConvSpec, request: Request, platform: str) -> Arrays:
    chosen, target = _supported(spec, request, platform)
    if not spec.geometry.is_symbolic:
        passes.plan(chosen, spec, target)
    if spec.geometry.batch == 0:
        return [jnp.zeros(spec.out_shape, spec.numerics.out_dtype)] * spec.results
    return passes.forward(chosen, Operands(**_named(arrays, spec)), spec, target)


def _sharded(spec: ConvSpec, request: Request) -> Sharded:
    return Sharded(signature.of_conv(spec), functools.partial(shards.conv, spec=spec))


def _abstract_eval(*types: ShapedArray, spec: ConvSpec, request: Request) -> primitive.Typed:
    results = [spec.type_of("y")] * spec.results
    return explicit.result_types(signature.of_conv(spec), types, results), request.effects


def _jvp(
    primals: Arrays, given: Arrays, *, spec: ConvSpec, request: Request, items: Items = NO_VMAP
) -> primitive.WithTangents:
    arrays, ops = _named(primals, spec), arithmetic.for_numerics(spec.numerics)
    nonzero = {name: t for name, t in _named(given, spec).items() if not isinstance(t, ad.Zero)}
    dgamma, dfrequency = (nonzero.pop(name, None) for name in ("gamma", "frequency"))
    (y, *_), _ = conv_p.abstract_eval(*map(jax.typeof, primals), spec=spec, request=request)
    request, first = request.as_part_of(spec), _before_norm(spec)
    is_narrow = first.numerics.out_dtype != spec.epilogue_dtype
    source = first if is_narrow else spec  # What the cotangent of the sums comes through.
    dz = tangents.before_norm(arrays, nonzero, y, source, request, items) if nonzero else None
    if spec.activation is None and spec.norm is None:
        assert dz is not None
        results = conv_p.bind(*primals, spec=spec, request=request)
        return results, [ops.convert_tangent(dz, spec.numerics.out_dtype)]
    # The derivatives of the norm and activation need their input, so the kernel stops there.
    key, gamma, frequency = (arrays.pop(name, None) for name in ("key", "gamma", "frequency"))
    (z,) = conv_p.bind(*arrays.values(), spec=first, request=request)
    z = placement.like(z, y)
    if is_narrow and dz is not None:
        dz = ops.convert_tangent(dz, first.numerics.out_dtype)
    if frequency is not None:  # Wide and whole, so that its gradient is summed as the bias's is.
        frequency = _along_channels(ops.convert(frequency, spec.epilogue_dtype), z, spec)
    if dfrequency is not None:
        dfrequency = placement.like(tangents.spread("frequency", dfrequency, y, spec, items), y)
    finish = functools.partial(normalise_and_store, key=key, spec=spec, request=request)
    return primitive.jvp_of(finish, (z, gamma, frequency), (dz, dgamma, dfrequency))


def _along_channels(vector: jax.Array, like: jax.Array, spec: ConvSpec) -> jax.Array:
    return placement.broadcast_like(vector, jax.typeof(like), (spec.channel_axis,))


def _before_norm(spec: ConvSpec) -> ConvSpec:
    """Returns the call that stops there. It stores half precision if that changes no rounding."""
    numerics, has_addend = spec.numerics, spec.bias_dtype or spec.residual_dtype
    last = numerics.round_adds if has_addend else numerics.round_sum
    is_narrow = last == numerics.cotangents and last in formats.HALF_DTYPES
    is_narrow &= bool(spec.activation or spec.norm) and not numerics.is_portable
    numerics = numerics.unrounded(last if is_narrow else spec.epilogue_dtype)
    return spec.without_norm_and_activation().replace(numerics=numerics)


def normalise_and_store(
    z: jax.Array,
    gamma: jax.Array | None,
    frequency: jax.Array | None,
    key: jax.Array | None,
    spec: ConvSpec,
    request: Request,
) -> list[jax.Array]:
    """Returns the results, from the value before the norm. It is differentiable."""
    numerics, wide = spec.numerics, spec.epilogue_dtype
    widened = z.astype(wide)
    if spec.norm is None or not (numerics.is_portable or request.has_norm_backward):
        channels = (spec.channel_axis,)
        values = epilogue.normalise_and_activate(widened, gamma, channels, spec, frequency)
        return [store(value, key, numerics) for value in values]
    if numerics.is_portable and spec.returns_prenorm:
        z, widened = arithmetic.two_copies(z)
    stores = numerics == numerics.unrounded(numerics.out_dtype)
    dtype = numerics.out_dtype if stores else wide
    norm = NormCallSpec(
        z.shape, spec.layout, z.dtype.name, spec.norm, spec.activation, dtype, numerics.accumulate
    )
    y = norm_p.bind(z, gamma, spec=norm, request=request.for_norm)
    prenorm = [store(widened, key, numerics)] if spec.returns_prenorm else []
    return [y if stores else store(y, key, numerics), *prenorm]


def _merge(arrays: Arrays, dims: BatchDims, spec: ConvSpec, request: Request) -> Merge | None:
    """Returns how one call can hold all of a `vmap`'s items, epilogue included, if it can."""
    names = spec.operand_names
    varied = {name for name, dim in zip(names, dims, strict=True) if dim is not None}
    if "key" in names or spec.residual_broadcasts:  # Each item has its own indices in those.
        return None
    if not varied & {"w", "bias", "gamma", "frequency"}:
        sums = "xy"
    elif "w" in varied and spec.norm is None and spec.workspace_limit is None:
        sums = "xwy" if varied & {"x", "history"} else "wy"
    else:
        return None
    merge = Merge.of(spec, set(sums), arithmetic.mapped_size(arrays, dims))
    return merge if batching.can_merge(merge, request, names, arrays, dims) else None


def _for_items(arrays: Arrays, dims: BatchDims, *, spec: ConvSpec, request: Request) -> Arrays:
    """Returns the results of each item of a `vmap`, along a new first axis."""
    if merge := _merge(arrays, dims, spec, request):
        joined = map(merge.join, spec.operand_names, arrays, dims)
        return [
            merge.split("y", y) for y in conv_p.bind(*joined, spec=merge.merged, request=request)
        ]
    # The sums of all the items would take more than a limit, and a named kernel has the epilogue.
    only_sums = set(spec.operand_names) <= {"x", "w", "history"}
    if only_sums or spec.workspace_limit is not None or request.names_a_kernel:
        return batching.by_loop(conv_p, arrays, dims, {"spec": spec, "request": request})

    def unfused(*operands: jax.Array) -> Arrays:
        named = _named(operands, spec)
        bare = _before_norm(spec.with_numerics(cotangents=None)).without_epilogue()
        (total,) = conv_p.bind(*map(named.get, bare.operand_names), spec=bare, request=request)
        for name in named.keys() & {"bias", "frequency"}:
            named[name] = _along_channels(named[name], total, spec)
        z = epilogue.add(total, named.get("bias"), named.get("residual"), spec)
        gamma, frequency, key = map(named.get, ("gamma", "frequency", "key"))
        return normalise_and_store(z, gamma, frequency, key, spec, request)

    return jax.vmap(unfused, tuple(dims))(*arrays)


def _batch(
    arrays: Arrays, dims: BatchDims, *, spec: ConvSpec, request: Request
) -> primitive.Batched:
    has_batch = [name in ("x", "residual", "history") for name in spec.operand_names]
    # A larger batch, with nothing copied, already has the right gradients.
    if has_batch == [dim is not None for dim in dims] and _merge(arrays, dims, spec, request):
        return batching.mapped_first(_for_items(arrays, dims, spec=spec, request=request))
    return batching.mapped_first(mapped.bind(_RULES, arrays, dims, spec=spec, request=request))


def check_linear(linear: Collection[str], spec: ConvSpec) -> None:
    """Raises unless the convolution is linear in the operands with these names."""
    if spec.activation or spec.norm:
        transposition.refuse("This convolution", "it has a norm or an activation")
    for data in ("x", "history"):
        transposition.check_factors("This convolution", linear, {data: data, "w": "w"})


def _check_linear(positions: Collection[int], *, spec: ConvSpec, **_: object) -> None:
    check_linear([spec.operand_names[position] for position in positions], spec)


conv_p = primitive.define(
    "jaxconv_conv",
    _compute,
    _sharded,
    _abstract_eval,
    _jvp,
    _batch,
    check=_supported,
    multiple_results=True,
)
_RULES = mapped.Rules(
    conv_p.bind, _jvp, _for_items, lambda spec, **_: spec.operand_names, _check_linear, conv_p
)
transposition.register(conv_p, _check_linear)
checkpoint.register(conv_p, lambda spec, **_: spec)
