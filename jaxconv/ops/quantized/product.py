"""A quantised convolution or contraction, with its derivative."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxconv.numerics import arithmetic, bits, placement
from jaxconv.ops import fused, fused_contraction, primitive
from jaxconv.ops.quantized import array, cotangents, factors, forward, kernel, ordinary
from jaxconv.ops.quantized.array import Quantized
from jaxconv.ops.quantized.factors import Factor
from jaxconv.ops.quantized.forward import Call
from jaxconv.ops.quantized.ordinary import Named
from jaxconv.ops.rules import mapped, transposition
from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.quantization.axes import Spec, axes_of
from jaxconv.spec.quantization.recipes import Recipe, recipe_of

# "x" and "w" are arrays or `Quantized`, which may come with "x_carrier" and "w_carrier".
type Inputs = dict[str, Any]


def _recipe(name: str, spec: Spec) -> Recipe | None:
    return recipe_of(spec.numerics.operands["xw".index(name)])


def _factor(operand: Any, name: str, spec: Spec) -> Factor:
    if isinstance(operand, Quantized):
        return factors.of_quantized(operand, name, spec)
    recipe = _recipe(name, spec)
    return Factor(operand) if recipe is None else factors.of_recipe(operand, recipe, name, spec)


def summed(inputs: Inputs, spec: Spec) -> tuple[Named, Spec]:
    """Returns `forward.operands`' result for the inputs."""
    x, w = (_factor(inputs[name], name, spec) for name in "xw")
    return forward.operands(x, w, spec)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@primitive.with_standard_promotion
def _results(call: Call, inputs: Inputs) -> list[jax.Array]:
    inputs = bits.unfolded(inputs)
    named, spec = summed(inputs, call.spec)
    named |= {name: each for name, each in inputs.items() if name[:2] not in ("x", "w", "x_", "w_")}
    call = dataclasses.replace(call, spec=spec)
    found = list(kernel.run(named, call))
    return found + [jnp.zeros_like(found[0], spec.epilogue_dtype)] * (call.out is not None)


def _real(inputs: Inputs, name: str, produce: str, spec: Spec) -> jax.Array:
    """Returns an operand as the pass that produces the other's gradient reads it."""
    operand, wide = inputs[name], formats.widened(spec.numerics.accumulator)
    if isinstance(operand, Quantized):
        return array.dequantized(operand, inputs.get(f"{name}_carrier"), dtype=wide)
    if (recipe := _recipe(name, spec)) is None:
        return operand
    return factors.simulated(operand, recipe=recipe, own=axes_of(spec, name, produce))


def _tangent(function: Any, inputs: Inputs, tangents: Inputs, *names: str) -> jax.Array | None:
    """Returns the tangent of `function(inputs)` from those of some inputs, unless all are zero."""
    names = tuple(name for name in names if name in inputs)
    leaves, tree = jax.tree.flatten([inputs[name] for name in names])
    given = jax.tree.leaves([tangents[name] for name in names])
    given = [None if isinstance(t, SymbolicZero) or t.dtype == jax.float0 else t for t in given]
    if all(each is None for each in given):
        return None

    def of_leaves(*leaves: jax.Array) -> jax.Array:
        return function(inputs | dict(zip(names, jax.tree.unflatten(tree, leaves), strict=True)))

    return primitive.jvp_of(of_leaves, leaves, given)[1]


def _tangent_before_norm(inputs: Inputs, tangents: Inputs, call: Call) -> jax.Array | None:
    """Returns that of an ordinary call on the real values. Only tangents are ever computed."""
    spec, recipe = call.spec, recipe_of(call.spec.numerics.cotangents)

    def plain(own: Inputs, produce: str, addends: tuple[str, ...] = ("alpha",)) -> jax.Array:
        named = {name: _real(own, name, produce, spec) for name in "xw"}
        named |= {name: own[name] for name in addends if name in own}
        return ordinary.run(named, spec, call.request)

    terms = []
    for name in "xw":
        function = functools.partial(plain, produce=name)
        if (term := _tangent(function, inputs, tangents, name, f"{name}_carrier")) is not None:
            axes = axes_of(spec, "y", name)
            terms.append(cotangents.with_quantized_cotangent(term, recipe, axes))
    function = functools.partial(plain, produce="y", addends=ordinary.ADDENDS)
    if (term := _tangent(function, inputs, tangents, *ordinary.ADDENDS)) is not None:
        terms.append(term)
    return functools.reduce(arithmetic.for_numerics(spec.numerics).add, terms) if terms else None


@primitive.with_standard_promotion
def _jvp(call: Call, primals: tuple[Inputs], given: tuple[Inputs]) -> tuple[Any, Any]:
    (inputs,), (tangents,), spec = primals, given, call.spec
    dz = _tangent_before_norm(inputs, tangents, call)
    first = spec.replace(numerics=spec.numerics.unrounded(spec.epilogue_dtype))
    if isinstance(first, ConvSpec):
        first = first.without_norm_and_activation()
    later = ("gamma", "frequency", "key", "y_scale", "y_zero_point")
    (z,) = _results(Call(first, call.request), {k: v for k, v in inputs.items() if k not in later})
    vectors = [inputs.get(name) for name in later[:2]]
    slopes = [None if isinstance(t := tangents.get(n), SymbolicZero) else t for n in later[:2]]
    dz = None if dz is None else placement.like(dz, jax.typeof(z))
    finish = functools.partial(forward.finish, key=inputs.get("key"), call=call)
    ys, dys = primitive.jvp_of(finish, (z, *vectors), (dz, *slopes))
    if call.out is None:
        return ys, dys
    values, carrier = _results(call, inputs)
    return [values, carrier], [zero_from_primal(values), *dys]


_results.defjvp(_jvp, symbolic_zeros=True)


def _check_linear(flags: Inputs, call: Call) -> None:
    linear = {name.removesuffix("_carrier") for name in flags if any(jax.tree.leaves(flags[name]))}
    for name in "xw":
        if isinstance(flags[name], Quantized):
            array.check_linear(flags[name], flags.get(f"{name}_carrier"))
    if linear & {"integer_bias", "y_scale", "y_zero_point"}:
        reason = "its integer bias or its result's scale depends on the input"
        transposition.refuse("This quantised call", reason)
    if isinstance(call.spec, ConvSpec):
        fused.check_linear(linear, call.spec)
    else:
        fused_contraction.check_linear(linear)


@functools.partial(mapped.transposable, check_linear=_check_linear)
def results(inputs: Inputs, *, call: Call) -> list[jax.Array]:
    """Returns the results. Requantised integers are followed by their carrier."""
    return _results(call, inputs)
