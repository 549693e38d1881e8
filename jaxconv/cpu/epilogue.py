"""Turns a box of sums into results while it is in cache: bias, residual, norm and activation."""

import functools
import math
from collections.abc import Mapping, Sequence

import jax

from jaxconv.cpu.codegen import scalar_jax
from jaxconv.cpu.codegen.elementwise import Extent, elementwise
from jaxconv.cpu.codegen.ir import Function, Int, Module, Pointer, Type, Value
from jaxconv.cpu.codegen.views import View, dense_strides
from jaxconv.cpu.integers import epilogue as integers
from jaxconv.cpu.layer import Layer
from jaxconv.numerics import activations, arithmetic, noise, norm, rounding
from jaxconv.spec.activation import Activation
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.norm import NormSpec

RESULTS = ("y", "prenorm")
# A norm adds its squares in this many interleaved sums on every CPU, so that its bits agree.
_NORM_LANES = 16


@functools.lru_cache(maxsize=256)
def why_unsupported(activation: Activation | None) -> str | None:
    """Returns why an activation's formulas cannot be translated to IR, or None if they can."""
    with Module().function("trial", Type("float")) as f:
        try:
            scalar_jax.apply(_activate, *f.arguments, activation=activation)
            scalar_jax.apply(activations.backward, *f.arguments * 2, activation=activation)
        except NotImplementedError as error:
            return f"{error}, which the activation uses; pass implementation='xla'"
    return None


def _added(spec: ConvSpec, total: Value, *addends: Value) -> Value:
    if target := spec.numerics.round_sum:
        total = scalar_jax.apply(rounding.round_to, total, target=target)
    for addend in addends:
        total += addend
        if target := spec.numerics.round_adds:
            total = scalar_jax.apply(rounding.round_to, total, target=target)
    return total


def _rounded_at_random(
    value: jax.Array, index: jax.Array, *key: jax.Array, target: str, saturate: bool
) -> jax.Array:
    return rounding.round_to(value, target, "stochastic", saturate, noise.at(key, index))


def _rounded(spec: ConvSpec, value: Value, offset: Int, key: Sequence[Value]) -> Value:
    """Applies any rounding but the store's own. `offset` is the first lane's flat index."""
    numerics, f, lanes = spec.numerics, value.function, value.type.lanes
    options = {"target": numerics.round_result or numerics.out_dtype, "saturate": numerics.saturate}
    if numerics.rounding == "stochastic":
        first = f.typed(offset, Type("i64")).cast("trunc", "i32")
        index, *words = (each.broadcast(lanes) for each in (first, *key))
        index = index + f.vector("i32", range(lanes))
        return scalar_jax.apply(_rounded_at_random, value, index, *words, **options)
    if numerics == numerics.unrounded(numerics.out_dtype):
        return value
    return scalar_jax.apply(rounding.round_to, value, mode=numerics.rounding, **options)


def _sum_of_squares(layer: Layer, z: View, f: Function, factor: float = 1.0) -> Value:
    """Returns the sum over one position's channels, each first multiplied by `factor`."""
    runs, length = layer.groups, layer.outputs
    if layer.has_narrow_groups:  # The groups are neighbours in memory.
        runs, length, z = length, runs, z.with_strides(z.strides[::-1])
    rest, squares = length % _NORM_LANES, f.variable(0, Type("float", _NORM_LANES))
    for run in f.range(runs):
        for first, stop, count in ((0, length - rest, None), (length - rest, length, rest)):
            for channel in f.range(stop, start=first, step=_NORM_LANES):
                values = z.at(run, channel).load(1, _NORM_LANES, count) * factor
                squares.set(values.intrinsic("fma", values, squares.get()))
    return squares.get().lane_sum()


def _inverse_root(
    squares: jax.Array, shrunk: jax.Array | None = None, *, spec: NormSpec
) -> jax.Array:
    return norm.inverse_root(squares, spec, shrunk)


def _write_scales(f: Function, layer: Layer, scales: View, z: View, counts: Sequence[Int]) -> None:
    """Finds what the norm multiplies each position by."""
    scale_of = functools.partial(scalar_jax.apply, _inverse_root, spec=layer.spec.norm)
    for position in f.grid(counts):
        squares = _sum_of_squares(layer, z.at(*position), f)
        scales.at(*position).store(scale_of(squares))
        with f.when(squares.equals(math.inf)):
            shrunk = _sum_of_squares(layer, z.at(*position), f, norm.SHRINK["float32"])
            scales.at(*position).store(scale_of(squares, shrunk))


def _activate(z: jax.Array, *frequency: jax.Array, activation: Activation | None) -> jax.Array:
    return activations.activate(z, activation, arithmetic.NATIVE, *frequency)


def finish(
    layer: Layer,
    buffers: Mapping[str, Value],
    sums: View,
    scratch: Mapping[str, Pointer],
    first: Sequence[Int],
    extents: Sequence[Extent],
    lanes: int,
) -> None:
    """Stores the results for a block of the output. With a norm, it must have every channel.

    Args:
      scratch: A norm's "scales" for each position, and integers' "factors" for each channel.
      first, extents: Along each of the layer's slides, then its groups and their channels.
    """
    spec, f = layer.spec, scratch["scales"].address.function
    per_channel = (*[0] * len(layer.slides), layer.outputs, 1)
    dtypes = dict.fromkeys(RESULTS, layer.out_dtype) | {"integer_bias": "int32"}

    def views(**wanted: Sequence[int]) -> list[View]:
        """Returns those of the buffers that the layer has, given their strides."""
        present = {n: dtypes.get(n) or getattr(spec, f"{n}_dtype") for n in wanted if n in buffers}
        return [View.of(buffers[n], dtype, wanted[n]).moved(*first) for n, dtype in present.items()]

    results, frequency = (
        views(y=layer.y_strides, prenorm=layer.y_strides),
        views(frequency=per_channel),
    )
    addends, total, scaling = views(bias=per_channel, residual=layer.residual_strides), sums, {}
    if layer.is_integer:
        total = View(sums.base.to("i32"), sums.strides, sums.offset, "int32")
        scaling = dict(zip(["integer_bias"], views(integer_bias=per_channel), strict=False))
        if factors := integers.write_factors(
            layer, buffers, scratch["factors"], first[-2:], extents[-2:], lanes
        ):
            scaling["scale"] = factors
    sources = [total, *scaling.values(), *addends]
    if layer.out_dtype == "int32":
        return elementwise(
            f, results, sources, extents, lanes, lambda v, _: [integers.in_int32(spec, *v)]
        )
    key = [(Pointer(buffers["key"], "i32") + i).load() for i in (0, 1)] if "key" in buffers else []
    requantize = integers.Requantizer(layer, buffers) if layer.scaling.format else None

    def before_norm(values: list[Value]) -> Value:
        value, *others = values
        if layer.is_integer:
            value = integers.scaled(value, **{name: others.pop(0) for name in scaling})
        return _added(spec, value, *others)

    def stored(z: Value, normalised: Value, offset: Int, *alpha: Value) -> list[Value]:
        if spec.activation:
            normalised = scalar_jax.apply(_activate, normalised, *alpha, activation=spec.activation)
        if requantize:
            return [requantize(normalised)]
        return [_rounded(spec, each, offset, key) for each in (normalised, z)[: spec.results]]

    def without_norm(values: list[Value], offset: Int) -> list[Value]:
        z = before_norm(values[: len(sources)])
        return stored(z, z, offset, *values[len(sources) :])

    def with_norm(values: list[Value], offset: Int) -> list[Value]:
        z, scale, gamma = values
        return stored(z, z * scale * gamma, offset)

    if spec.norm is None:
        return elementwise(f, results, [*sources, *frequency], extents, lanes, without_norm)
    if addends or spec.numerics.round_sum or layer.is_integer:
        elementwise(f, [sums], sources, extents, lanes, lambda values, _: [before_norm(values)])
    scale = View(
        scratch["scales"], (*dense_strides([extent.most for extent in extents[:-2]]), 0, 0)
    )
    _write_scales(f, layer, scale, sums, [extent.length for extent in extents[:-2]])
    elementwise(f, results, [sums, scale, *views(gamma=per_channel)], extents, lanes, with_norm)
