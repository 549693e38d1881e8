"""Checks the arguments of a public convolution, and binds its primitive."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxconv.dispatch.implementations import IMPLEMENTATIONS
from jaxconv.dispatch.request import Request
from jaxconv.ops import arrays, primitive
from jaxconv.ops.fused import conv_p
from jaxconv.ops.options import Pair
from jaxconv.ops.packing import PackedWeights
from jaxconv.sharding import manual, shards, signature
from jaxconv.spec import checks, formats
from jaxconv.spec.activation import split_per_channel
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.conv_arguments import BUILDERS, STREAM_OPS
from jaxconv.spec.formats import Shaped
from jaxconv.spec.layout import parse_layout
from jaxconv.spec.norm import Norm


def check_keywords(function: Any, options: Collection[str]) -> None:
    for option in options:
        checks.choice("option", option, inspect.signature(function).parameters)


def check(
    build_spec: Callable[..., ConvSpec],
    accept: Callable[[str, object], Shaped] = arrays.as_array,
    *,
    key: object = None,
    implementation: object = None,
    **arguments: Any,
) -> tuple[Operands, ConvSpec]:
    """Returns `read`'s result, given all the arguments of a call that JAX is to run."""
    del key, implementation  # No spec holds them. `run` checks them.
    operands, spec = read(build_spec, accept, **arguments)
    arrays.require_x64_for(accumulator=spec.numerics.accumulator, out_dtype=spec.numerics.out_dtype)
    return operands, spec


def read(
    build_spec: Callable[..., ConvSpec],
    accept: Callable[[str, object], Shaped],
    x: object,
    w: object,
    bias: object = None,
    *,
    norm: object = None,
    axis_names: object = None,
    **options: Any,
) -> tuple[Operands, ConvSpec]:
    """Returns the arrays that are present, each passed through `accept`, and the call's spec."""
    packed = isinstance(w, PackedWeights)
    given: dict[str, Any] = {
        "x": accept("x", x),
        "w": accept("w", w.values if isinstance(w, PackedWeights) else w),
    }
    optional = {"bias": bias} | {name: options.pop(name, None) for name in ("residual", "history")}
    given |= {name: accept(name, each) for name, each in optional.items() if each is not None}
    given, vectors = _promoted_if_complex(given), {}
    if isinstance(norm, Norm):
        vectors["gamma"] = accept("gamma", norm.gamma)
        norm = dataclasses.replace(norm, gamma=vectors["gamma"])
    name, frequency = split_per_channel(options.get("activation"))
    if frequency is not None:
        vectors["frequency"] = accept("activation's alpha", frequency)
        options["activation"] = name, vectors["frequency"]
    if options.get("segment_ids") is not None:
        options["segment_ids"] = accept("segment_ids", options["segment_ids"])
    build = functools.partial(build_spec, norm=norm, packed=packed, **options)
    if axis_names is None:
        spec = build(**given)
        return Operands(**_with_whole_rank(given), **vectors), spec
    layout, given = parse_layout(options.get("layout", "channels_last")), _with_whole_rank(given)
    names = manual.parse(axis_names, given["x"], layout)
    spec = build(**manual.whole_shapes(given, names, layout)).replace(axis_names=names)
    manual.check(spec, is_stream=build_spec in map(BUILDERS.get, STREAM_OPS))
    return Operands(**given, **vectors), spec


def _with_whole_rank(given: dict[str, Any]) -> dict[str, Any]:
    """Returns the arrays, with as many axes in the residual as in x."""
    residual = given.get("residual", given["x"])
    if (missing := given["x"].ndim - residual.ndim) <= 0:
        return given
    shape = (*[1] * missing, *residual.shape)
    is_array = hasattr(residual, "reshape")
    return given | {
        "residual": residual.reshape(shape) if is_array else residual.update(shape=shape)
    }


def _promoted_if_complex(given: dict[str, Any]) -> dict[str, Any]:
    """Returns the arrays in one complex type, if any is complex and the rest are floats."""
    dtypes = {str(each.dtype) for each in given.values()}
    if not dtypes & {*formats.COMPLEX_DTYPES} or dtypes - {
        *formats.COMPLEX_DTYPES,
        *formats.FORMATS,
    }:
        return given
    dtype = "complex128" if dtypes & {"complex128", "float64"} else "complex64"
    return {
        name: each.astype(dtype) if hasattr(each, "astype") else each.update(dtype=dtype)
        for name, each in given.items()
    }


def run(
    operands: Operands, spec: ConvSpec, key: object, implementation: object
) -> jax.Array | Pair:
    """Returns the result, or with `return_prenorm` the result and the value before the norm."""
    operands = operands._replace(key=arrays.key_words(key, spec.numerics.rounding, spec.out_shape))
    results = _conv(
        *(getattr(operands, each) for each in spec.operand_names),
        spec=spec,
        request=Request.parse(implementation, IMPLEMENTATIONS),
    )
    return (results[0], results[1]) if spec.returns_prenorm else results[0]


@functools.partial(jax.jit, static_argnames=("spec", "request"))
def _conv(*operands: jax.Array, spec: ConvSpec, request: Request) -> Sequence[jax.Array]:
    if spec.is_empty_chunk:
        return [jnp.zeros(spec.out_shape, spec.numerics.out_dtype)] * spec.results

    def bind(*operands: jax.Array, spec: ConvSpec) -> list[jax.Array]:
        aligned = primitive.aligned(operands, signature.of_conv(spec))
        return conv_p.bind(*aligned, spec=spec, request=request)

    if not spec.axis_names:
        return bind(*operands, spec=spec)
    split = manual.split_of(spec.axis_names)
    return shards.conv(bind, operands, split, spec=spec.replace(axis_names=()))
