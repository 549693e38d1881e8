"""The table of operations that jaxconv can take over: `lax`'s, and its own."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive

from jaxconv.numerics import placement
from jaxconv.numerics.arithmetic import Arrays
from jaxconv.ops import arrays, call, contract, primitive
from jaxconv.ops.bilinear import Spec, bilinear_p
from jaxconv.ops.fused import conv_p
from jaxconv.ops.fused_contraction import contract_p
from jaxconv.ops.quantized import arguments, factors
from jaxconv.ops.rules import mapped
from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec, Operands
from jaxconv.spec.numerics import has_recipes, mode_of, sets_roundings, without_recipes
from jaxconv.spec.quantization.axes import axes_of
from jaxconv.spec.quantization.recipes import recipe_of
from jaxconv.spec.summation import OPERANDS
from jaxconv.transforms import lax_conv, lax_dot
from jaxconv.transforms.options import Options, as_operands, rounded, stored_as

type Kind = Literal["convolution", "dot"]
type Key = jax.Array | None
type Params = dict[str, Any]

_LAX: dict[Primitive, Kind] = {lax.conv_general_dilated_p: "convolution", lax.dot_general_p: "dot"}
# The names of primitives that hold dots and have no form here.
_OPAQUE = ("ragged_dot", "scaled_dot", "scaled_matmul", "dot_product_attention")


def _unmapped(equation: JaxprEqn) -> tuple[Primitive | None, Params]:
    if equation.primitive is mapped.mapped_p:
        return equation.params["call"].rules.primitive, equation.params["call"].params
    return equation.primitive, equation.params


def kind_of(equation: JaxprEqn) -> Kind | None:
    """Returns what an equation computes, or None if it is neither a convolution nor a dot."""
    found, params = _unmapped(equation)
    if found in _OWN:
        has_products = found is not contract_p or "x" in params["names"]
        kind: Kind = "convolution" if isinstance(params["spec"], ConvSpec) else "dot"
        return kind if has_products else None
    return "dot" if is_opaque(equation) else _LAX.get(equation.primitive)


def is_opaque(equation: JaxprEqn) -> bool:
    return equation.primitive.name.startswith(_OPAQUE)


def why_not(equation: JaxprEqn, options: Options) -> str | None:
    """Returns why these options do not apply to a convolution or a dot, or None if they do."""
    found, params = _unmapped(equation)
    if found in _OWN and params["spec"].has_own_numerics:
        return "it has numerics of its own"
    return options.why_not(result_type(equation).dtype)


def operand_types(equation: JaxprEqn) -> list[ShapedArray]:
    """Returns the types of the two arrays that are multiplied."""
    names = _unmapped(equation)[1].get("names", ("x", "w"))
    return [cast(ShapedArray, equation.invars[names.index(name)].aval) for name in "xw"]


def result_type(equation: JaxprEqn) -> ShapedArray:
    return cast(ShapedArray, equation.outvars[0].aval)


@primitive.with_standard_promotion
def replace(equation: JaxprEqn, operands: Arrays, options: Options, key: Key) -> Arrays:
    """Returns the results of a convolution or a dot, run by jaxconv, in the equation's types."""
    result = result_type(equation)
    if equation.primitive in _LAX:
        results: Arrays = [of_lax(equation, operands, options, key)]
    else:
        found, params = _unmapped(equation)
        assert found is not None
        own = functools.partial(_OWN[found], options=options, key=key, **params)
        levels = equation.params["call"].levels if "call" in equation.params else ()
        results = mapped.under_vmaps(own, levels)(*operands)
    return [stored_as(each, result.dtype) for each in results]


def of_lax(equation: JaxprEqn, operands: Arrays, options: Options, key: Key) -> jax.Array:
    """Returns the result of one of `lax`'s equations, in the type that the numerics store."""
    result, params = result_type(equation), equation.params
    lhs, rhs = as_operands(jnp.asarray(operands[0]), jnp.asarray(operands[1]), result.dtype)
    numerics = options.numerics_for_lax(result.dtype, params["precision"])
    if 0 in (*lhs.shape, *rhs.shape, *result.shape):
        y = jnp.zeros(result.shape, numerics.out_dtype or result.dtype)
    elif equation.primitive is lax.dot_general_p:
        y = lax_dot.dot(lhs, rhs, numerics, key, **params)
    else:
        more: Params = {"implementation": options.implementation, "shape": result.shape}
        y = lax_conv.convolution(lhs, rhs, numerics, key, **more, **params)
    return placement.like(y, result)


def _with_numerics[S: Spec](spec: S, options: Options) -> S:
    numerics = options.numerics_for(spec.numerics.out_dtype, spec.numerics.precision)
    resolved = numerics.resolved(spec.x_dtype, spec.w_dtype)
    arrays.require_x64_for(accumulator=resolved.accumulator, out_dtype=resolved.out_dtype)
    return dataclasses.replace(
        spec, numerics=resolved, has_own_numerics=sets_roundings(options.numerics)
    )


def _needs_more_than_a_primitive(spec: Spec) -> bool:
    if has_recipes(spec.numerics):
        arguments.check_options(vars(spec) | {"axis_names": None}, spec.numerics, None)
    return has_recipes(spec.numerics) or spec.numerics.out_dtype in formats.READ_AS


def _words(key: Key, spec: Spec, shape: Sequence[int]) -> list[jax.Array]:
    words = arrays.key_words(key, spec.numerics.rounding, shape)
    return [] if words is None else [words]


def _conv(*operands: jax.Array, options: Options, key: Key, spec: ConvSpec, request: Any) -> Arrays:
    spec = _with_numerics(spec, options)
    if request.name is None:
        request = options.request
    given = [*operands, *_words(key, spec, spec.out_shape)]
    if _needs_more_than_a_primitive(spec):
        named = Operands(**dict(zip(spec.operand_names, given, strict=True)))
        return call.run_checked(named, spec, request)
    return conv_p.bind(*given, spec=spec, request=request)


def _contraction(
    *operands: jax.Array, options: Options, key: Key, names: tuple[str, ...], spec: Any
) -> Arrays:
    spec = _with_numerics(spec, options)
    given = [
        stored_as(each, spec.epilogue_dtype) if name in ("alpha", "beta") else each
        for name, each in zip(names, operands, strict=True)
    ]
    words = _words(key, spec, spec.whole_shape)
    named = dict(zip((*names, "key"), (*given, *words), strict=False))
    if _needs_more_than_a_primitive(spec):
        return [contract.run(named, spec)]
    return [contract_p.bind(*named.values(), names=tuple(named), spec=spec)]


def _derivative(
    *operands: jax.Array, options: Options, key: Key, spec: Spec, **params: Any
) -> Arrays:
    """Returns the sums of a derivative of jaxconv's own call. They have no result to round."""
    numerics, produce, given = without_recipes(options.numerics), params["produce"], []
    for each, name, to in zip(operands, OPERANDS[produce], options.numerics.operands, strict=True):
        if recipe := recipe_of(to):
            narrow = factors.simulated(each, recipe=recipe, own=axes_of(spec, name, produce))
        else:
            narrow = rounded(each, to)
        given.append(stored_as(narrow, each.dtype))
    precision = None if numerics.is_portable else numerics.precision or spec.numerics.precision
    if mode_of(numerics).emulates_gpu:
        own = numerics.resolved(spec.w_dtype, spec.w_dtype).for_tangents()
        spec = spec.replace(numerics=own.unrounded(spec.numerics.out_dtype))
    spec = spec.with_numerics(accumulate=numerics.accumulate, precision=precision)
    spec = spec.replace(has_own_numerics=sets_roundings(options.numerics))
    return [bilinear_p.bind(*given, spec=spec, **params)]


_OWN: dict[Primitive | None, Callable[..., Arrays]] = {
    conv_p: _conv,
    contract_p: _contraction,
    bilinear_p: _derivative,
}
