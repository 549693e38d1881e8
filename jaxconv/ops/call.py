"""Checks the arguments of a public convolution, and binds its primitive."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

from jax import ShapeDtypeStruct

from jaxconv.dispatch.implementations import IMPLEMENTATIONS
from jaxconv.dispatch.request import Request
from jaxconv.ops import arrays, fused
from jaxconv.ops.packing import PackedWeights
from jaxconv.ops.quantized import arguments, stream
from jaxconv.ops.quantized import call as quantized
from jaxconv.ops.quantized.arguments import Output
from jaxconv.ops.quantized.array import Quantized
from jaxconv.sharding import manual
from jaxconv.spec import checks, formats
from jaxconv.spec.activation import split_per_channel
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.conv_arguments import BUILDERS, STREAM_OPS
from jaxconv.spec.formats import Shaped
from jaxconv.spec.layout import parse_layout
from jaxconv.spec.norm import Norm
from jaxconv.spec.numerics import Numerics, in_readable_type
from jaxconv.xla import history as histories


def check_keywords(function: Any, options: Collection[str]) -> None:
    for option in options:
        checks.choice("option", option, inspect.signature(function).parameters)


def check(
    build_spec: Callable[..., ConvSpec],
    accept: Callable[[str, object], Shaped] = arrays.as_operand,
    *,
    key: object = None,
    implementation: object = None,
    **options: Any,
) -> tuple[Operands, ConvSpec]:
    """Returns `read`'s result, given all the arguments of a call that JAX is to run."""
    del key, implementation  # No spec holds them. `run` checks them.
    operands, spec = read(build_spec, accept, **options)
    arrays.require_x64_for(accumulator=spec.numerics.accumulator, out_dtype=spec.numerics.out_dtype)
    return operands, spec


def read(
    build_spec: Callable[..., ConvSpec],
    accept: Callable[[str, Any], Shaped],
    x: object,
    w: object,
    bias: object = None,
    *,
    norm: object = None,
    axis_names: object = None,
    requantize: object = None,
    **options: Any,
) -> tuple[Operands, ConvSpec]:
    """Returns the arrays that are present, each passed through `accept`, and the call's spec."""
    packed = isinstance(w, PackedWeights)
    either = arguments.accept_either(accept)
    given: dict[str, Any] = {
        "x": either("x", x),
        "w": either("w", w.values if isinstance(w, PackedWeights) else w),
    }
    optional = {"bias": bias, "residual": options.pop("residual", None)}
    given |= {name: accept(name, each) for name, each in optional.items() if each is not None}
    if (history := options.pop("history", None)) is not None:
        given["history"] = either("history", history)
    stream.check_history(given["x"], given.get("history"))
    numerics = options.get("numerics", Numerics())
    if arguments.is_quantized([given["x"], given["w"]], numerics, requantize):
        arguments.check_options(options | {"axis_names": axis_names}, numerics, requantize)
        given, described, options["numerics"] = _with_stand_ins(given, numerics, requantize)
    else:
        given = described = _promoted_if_complex(given)
    vectors = {}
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
        spec = build(**described)
        return Operands(**_with_whole_rank(given), **vectors), spec
    layout, given = parse_layout(options.get("layout", "channels_last")), _with_whole_rank(given)
    names = manual.parse(axis_names, given["x"], layout)
    spec = build(**manual.whole_shapes(given, names, layout)).replace(axis_names=names)
    manual.check(spec, is_stream=build_spec in map(BUILDERS.get, STREAM_OPS))
    return Operands(**given, **vectors), spec


def _with_stand_ins(
    given: dict[str, Any], numerics: Numerics, requantize: object
) -> tuple[dict[str, Any], dict[str, Any], Numerics]:
    """Returns a quantised call's arrays, and the arrays and numerics that its spec is made from."""
    streamed = ("x", "w", "history")
    given = {k: arguments.as_quantized(v) if k in streamed else v for k, v in given.items()}
    x, w, numerics = arguments.stand_ins(given["x"], given["w"], numerics, requantize)
    described = given | {"x": x, "w": w}
    if isinstance(history := given.get("history"), Quantized):
        described["history"] = ShapeDtypeStruct(history.shape, x.dtype)
    is_real = not formats.is_integer(str(x.dtype))
    if is_real and "bias" in given and formats.is_integer(str(given["bias"].dtype)):
        described["bias"] = ShapeDtypeStruct(given["bias"].shape, "float32")
    return given, described, numerics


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
    operands: Operands,
    spec: ConvSpec,
    key: object,
    implementation: object,
    requantize: object = None,
) -> Any:
    """Returns the result, or with `return_prenorm` the result and the value before the norm."""
    operands = operands._replace(key=arrays.key_words(key, spec.numerics.rounding, spec.out_shape))
    output = Output.parse(requantize, spec, arrays.as_readable)
    results = run_checked(operands, spec, Request.parse(implementation, IMPLEMENTATIONS), output)
    return (results[0], results[1]) if spec.returns_prenorm else results[0]


def run_checked(
    operands: Operands, spec: ConvSpec, request: Request, output: Output | None = None
) -> Sequence[Any]:
    dtype, spec = spec.numerics.out_dtype, spec.replace(numerics=in_readable_type(spec.numerics))
    if arguments.is_quantized(operands[:2], spec.numerics, output):
        if spec.has_history:
            operands, spec = _joined(operands, spec), spec.joined()
        inputs = {name: getattr(operands, name) for name in spec.operand_names}
        results = quantized.run(inputs, spec, request, output)
    else:
        given = (getattr(operands, name) for name in spec.operand_names)
        results = fused.run(*given, spec=spec, request=request)
    return results if output else [arrays.stored(each, dtype) for each in results]


def _joined(operands: Operands, spec: ConvSpec) -> Operands:
    if not isinstance(operands.x, Quantized):
        return histories.join(operands, spec)
    x = stream.with_checked_scales(operands.x, operands.history)
    joined = stream.moved(lambda x, past: histories.joined(past, x, spec), x, operands.history)
    return operands._replace(x=joined, history=None)
