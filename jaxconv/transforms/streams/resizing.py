"""Applies an equation at any length of its time axis, given its forms at two lengths.

Every size that differs between the two is linear in the length. `fraction` says where the wanted
length is: 0 at the first, and 1 at the second.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxconv.numerics.arithmetic import Arrays
from jaxconv.ops import primitive
from jaxconv.transforms import operations, rewriter

type Pair[T] = Sequence[T]  # One for each of the two lengths.

# The primitives that only call their jaxpr.
CALLS = ("jit", "remat2", "closed_call", "eval_jaxpr")


class DependsOnLengthError(ValueError):
    """Something other than a size differs between the two lengths."""

    def __init__(self) -> None:
        super().__init__("it depends on the length of the whole signal")


def are_equal(arrays: Pair[Any]) -> bool:
    first, second = arrays
    if first is second or any(isinstance(each, jax.core.Tracer) for each in arrays):
        return first is second
    return (
        np.shape(first) == np.shape(second) and len({np.asarray(a).tobytes() for a in arrays}) == 1
    )


def have_same_primitives(jaxprs: Pair[Jaxpr]) -> bool:
    first, second = (
        (len(each.consts), [(e.primitive, len(e.invars), len(e.outvars)) for e in each.eqns])
        for each in jaxprs
    )
    return first == second


def types_of(atoms: Sequence[Any]) -> list[ShapedArray]:
    return [each.aval for each in atoms]


def between(first: Any, second: Any, fraction: Fraction | None) -> Any:
    """Returns a parameter at another length. With no `fraction`, the two must be the same."""
    if isinstance(first, Jaxpr):
        return _jaxpr_between((first, second), fraction)
    if isinstance(first, dict):
        return {name: between(first[name], second[name], fraction) for name in first}
    if isinstance(first, tuple | list) and len(first) == len(second):
        items = [between(*pair, fraction) for pair in zip(first, second, strict=True)]
        return first._make(items) if hasattr(first, "_make") else type(first)(items)
    if first == second or callable(first) or (first != first and second != second):  # Or NaN.
        return first
    if isinstance(first, ShapedArray):
        return first.update(shape=between(first.shape, second.shape, fraction))
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        names = [field.name for field in dataclasses.fields(first)]
        changes = {n: between(getattr(first, n), getattr(second, n), fraction) for n in names}
        return dataclasses.replace(first, **changes)
    if fraction is None or not isinstance(first, int | np.integer):
        raise DependsOnLengthError
    return int(first + (second - first) * fraction)


def _jaxpr_between(jaxprs: Pair[Jaxpr], fraction: Fraction | None) -> Jaxpr:
    first, second = jaxprs
    if first is second or str(first) == str(second):
        return first
    if fraction is None:
        raise DependsOnLengthError
    pairs = zip(first.in_avals, second.in_avals, strict=True)
    types = [a.update(shape=between(a.shape, b.shape, fraction)) for a, b in pairs]
    return jax.make_jaxpr(functools.partial(_evaluate, jaxprs, fraction))(*types)


def _evaluate(jaxprs: Pair[Jaxpr], fraction: Fraction, *inputs: jax.Array) -> Arrays:
    first, second = jaxprs
    constants = zip(first.consts, second.consts, strict=False)
    if not (have_same_primitives(jaxprs) and all(map(are_equal, constants))):
        raise DependsOnLengthError
    others = iter(second.eqns)

    def of_equation(equation: JaxprEqn, operands: Arrays) -> Arrays:
        other = next(others)
        for atoms in zip(equation.invars, other.invars, strict=True):
            if not are_equal([each.val if isinstance(each, Literal) else None for each in atoms]):
                raise DependsOnLengthError
        return apply((equation, other), fraction, *operands)

    return rewriter.interpret(first, [*first.consts, *inputs], of_equation)


def apply(equations: Pair[JaxprEqn], fraction: Fraction, *operands: Any) -> Arrays:
    """Returns the equation's results. It keeps a custom derivative."""
    first, second = equations
    name = first.primitive.name
    if name not in (*CALLS, *_CUSTOM):
        return rewriter.bind(first, *operands, **between(first.params, second.params, fraction))
    body = functools.partial(
        _evaluate, [operations.bodies(each)[0] for each in equations], fraction
    )
    return (body if name in CALLS else _CUSTOM[name](body, equations, fraction))(*operands)


def _custom_jvp(body: Callable[..., Arrays], equations: Pair[JaxprEqn], fraction: Fraction) -> Any:
    def jvp(primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        given = [None if isinstance(each, SymbolicZero) else each for each in tangents]

        def traced(equation: JaxprEqn) -> Jaxpr:
            types = types_of(equation.invars)
            pairs = zip(types, given, strict=True)
            varied = [None if each is None else own.to_tangent_aval() for own, each in pairs]
            original = functools.partial(rewriter.bind, equation)
            return jax.make_jaxpr(functools.partial(primitive.jvp_of, original))(types, varied)

        flat = _evaluate(list(map(traced, equations)), fraction, *primals, *jax.tree.leaves(given))
        return flat[: len(flat) // 2], flat[len(flat) // 2 :]

    function = jax.custom_jvp(body)
    function.defjvp(jvp, symbolic_zeros=True)
    return function


def _custom_vjp(body: Callable[..., Arrays], equations: Pair[JaxprEqn], fraction: Fraction) -> Any:
    def forward(*inputs: Any) -> tuple[Arrays, Any]:
        values = list(jax.custom_derivatives.custom_vjp_primal_tree_values(inputs))
        return body(*values), (values, {i: None for i, each in enumerate(inputs) if each.perturbed})

    def backward(residuals: Any, cotangents: Arrays) -> tuple[jax.Array | None, ...]:
        values, varied = residuals
        given = {i: each for i, each in enumerate(cotangents) if not isinstance(each, SymbolicZero)}

        def traced(equation: JaxprEqn) -> Jaxpr:
            def pulled_back(values: Arrays, given: dict[int, jax.Array]) -> Any:
                def original(own: dict[int, jax.Array]) -> dict[int, jax.Array]:
                    results = rewriter.bind(equation, *(dict(enumerate(values)) | own).values())
                    return {i: results[i] for i in given}

                return jax.vjp(original, {i: values[i] for i in varied})[1](given)

            results = {i: types_of(equation.outvars)[i] for i in given}
            return jax.make_jaxpr(pulled_back)(types_of(equation.invars), results)

        found = _evaluate(list(map(traced, equations)), fraction, *values, *given.values())
        return tuple(map(dict(zip(varied, found, strict=True)).get, range(len(values))))

    function = jax.custom_vjp(body)
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function


_CUSTOM = {"custom_jvp_call": _custom_jvp, "custom_vjp_call": _custom_vjp}
