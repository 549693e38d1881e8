"""The primitive for a scaled convolution of integers, whose steps a CPU kernel can fuse."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jaxconv.cpu import conv as cpu
from jaxconv.cpu.layer import Scaling
from jaxconv.dispatch.request import Request
from jaxconv.dispatch.target import target_for
from jaxconv.numerics import placement
from jaxconv.numerics.arithmetic import Arrays, BatchDims
from jaxconv.ops import primitive
from jaxconv.ops.quantized import forward
from jaxconv.ops.quantized.forward import Call
from jaxconv.ops.quantized.ordinary import Named
from jaxconv.sharding.lowering import Sharded
from jaxconv.sharding.signature import Signature
from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.numerics import without_recipes

_VECTORS = ("bias", "integer_bias", "gamma", "frequency", "key")
_SCALARS = ("x_scale", "x_zero_point", "y_scale", "y_zero_point")


def _suits_a_kernel(named: Named, call: Call) -> bool:
    spec = call.spec
    if not (isinstance(spec, ConvSpec) and formats.is_integer(named["x"].dtype.name)):
        return False
    sizes = enumerate(named["w_scale"].shape if "w_scale" in named else ())
    return (
        all(size == 1 or axis == spec.channel_axis for axis, size in sizes)
        and all(named[name].size == 1 for name in named.keys() & _SCALARS)
        and call.request.name in (None, "cpu")
        and not (spec.numerics.is_portable or spec.is_circular_transposed)
        and not (call.out and spec.numerics.rounding != "nearest")
        and not spec.geometry.is_symbolic
        and math.prod(spec.out_shape) > 0
        and placement.mesh_of(*map(jax.typeof, named.values())).empty
    )


def run(named: Named, call: Call) -> Arrays:
    """Returns `forward.unfused`'s results."""
    if not _suits_a_kernel(named, call):
        return forward.unfused(named, call)
    return scaled_conv_p.bind(*named.values(), names=tuple(named), **vars(call))


def unfused(*arrays: jax.Array, names: tuple[str, ...], **call: Any) -> Arrays:
    return forward.unfused(dict(zip(names, arrays, strict=True)), Call(**call))


def _compute(
    *arrays: jax.Array,
    names: tuple[str, ...],
    spec: ConvSpec,
    request: Request,
    platform: str,
    out: Any,
) -> Arrays:
    named, call = dict(zip(names, arrays, strict=True)), Call(spec, Request(request.name), out)
    typed = call.unrounded if out else spec.replace(numerics=without_recipes(spec.numerics))
    typed = typed.replace(x_dtype=named["x"].dtype.name, w_dtype=named["w"].dtype.name)
    assert isinstance(typed, ConvSpec)
    if cpu.why_not_default(typed, target_for(platform, None, request.why_portable), False):
        return forward.unfused(named, call)
    scaling = Scaling(
        tuple(name for name in names if name not in typed.operand_names),
        out and out.format,
        "w_scale" in named and named["w_scale"].size > 1,
        forward.is_folded(named, call),
    )
    return cpu.scaled_conv(named, typed, scaling)


def _abstract_eval(*_: ShapedArray, spec: ConvSpec, out: Any, **__: object) -> primitive.Typed:
    dtype = formats.read_as(out.format) if out else spec.numerics.out_dtype
    return [ShapedArray(spec.out_shape, jnp.dtype(dtype))] * spec.results, frozenset()


def _sharded(names: tuple[str, ...], spec: ConvSpec, **_: object) -> Sharded:
    """On several devices it is run unfused, and the ordinary convolution is split."""
    whole = (None,) * len(spec.out_shape)
    operands = tuple(whole[:1] if name in _VECTORS else whole for name in names)
    return Sharded(Signature(operands, (whole,) * spec.results), None)


def _jvp(*_: object, **__: object) -> primitive.WithTangents:
    raise AssertionError("The quantised call around this primitive has its own derivative.")


def _batch(arrays: Arrays, dims: BatchDims, **params: Any) -> primitive.Batched:
    results = jax.vmap(functools.partial(unfused, **params), tuple(dims))(*arrays)
    return results, [0] * len(results)


scaled_conv_p = primitive.define(
    "jaxconv_scaled_conv", _compute, _sharded, _abstract_eval, _jvp, _batch, multiple_results=True
)
