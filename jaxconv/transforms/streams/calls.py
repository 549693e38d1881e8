"""Equations that hold another function."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jaxconv import jax_internals
from jaxconv.numerics.arithmetic import Arrays
from jaxconv.ops import primitive
from jaxconv.ops.quantized import kernel
from jaxconv.transforms import operations
from jaxconv.transforms.streams import graph, moves, pointwise
from jaxconv.transforms.streams.equation import Equation, NotStreamableError, Operand
from jaxconv.transforms.streams.graph import Edge, Kind, Node, Reach, Signal

_MOST_ITERATIONS = 1000


def call(equation: Equation, **changes: Any) -> list[Operand]:
    bodies = [operations.bodies(each)[0] for each in equation.pair]
    return equation.inside(bodies, equation.operands, **changes)


def portable(equation: Equation) -> list[Operand]:
    return call(equation, is_portable=True)


def mapped(equation: Equation) -> list[Operand]:
    @primitive.with_standard_promotion
    def run(trace: int, *operands: jax.Array) -> Arrays:
        return equation.pair[trace].params["call"].run(*operands)

    return equation.as_function(run)


def scaled_conv(equation: Equation) -> list[Operand]:
    """Follows its steps one by one, as a stream's zeros are not those of x's values."""

    @primitive.with_standard_promotion
    def run(trace: int, *operands: jax.Array) -> Arrays:
        return kernel.unfused(*operands, **equation.pair[trace].params)

    return equation.as_function(run)


def _keeps_steps_apart(equation: Equation, results: Sequence[Operand]) -> bool:
    nodes = [each.node for each in results]
    inner = graph.upstream(nodes, equation.nodes)
    signals = [each for each in (*inner, *equation.nodes) if isinstance(each, Signal)]
    return (
        all(isinstance(each, Signal) for each in nodes)
        and all(each.kind is Kind.POINTWISE for each in inner if isinstance(each, Signal))
        and not any(isinstance(each, Edge) for each in inner)
        and len({(each.rate, each.extra) for each in signals if not each.is_uniform}) == 1
    )


def custom_derivative(equation: Equation) -> Sequence[Node | Operand]:
    results = call(equation)
    if _keeps_steps_apart(equation, results):
        return pointwise.nodes(equation)

    # Its rule is for the whole signal, and JAX's own derivative of the body may be another.
    @jax.custom_jvp
    def without_derivative(array: jax.Array) -> jax.Array:
        return array

    @without_derivative.defjvp
    def _(*_: object) -> Any:
        raise NotImplementedError(
            f"stream cannot differentiate {equation}, whose custom rule works along the time axis. "
            "Use the function without its custom_jvp or custom_vjp."
        )

    def guarded(signal: Signal) -> Signal:
        def compute(run: Any, start: int, stop: int) -> Arrays:
            return [without_derivative(run.window(signal, start, stop))]

        return moves.view_of(signal, compute=compute, reads=((signal, Reach()),))

    return [guarded(each.found) if isinstance(each.found, Signal) else each for each in results]


def cond(equation: Equation) -> list[Node]:
    for branches in zip(*(each.params["branches"] for each in equation.pair), strict=True):
        if not _keeps_steps_apart(equation, equation.inside(branches, equation.operands[1:])):
            raise NotStreamableError(
                "a branch works along the time axis, where jnp.where could choose"
            )
    return pointwise.nodes(equation)


def scan(equation: Equation) -> list[Operand]:
    """Unrolls a loop over layers, as each iteration needs a state of its own."""
    length = equation.params["length"]
    if length != equation.pair[1].params["length"]:
        raise NotStreamableError("it is a loop over time, whose carry only you can pass on")
    if not 0 < length <= _MOST_ITERATIONS:
        raise NotStreamableError(
            f"it has {length} iterations, and 1 to {_MOST_ITERATIONS} are unrolled"
        )

    def unrolled(trace: int, *operands: jax.Array) -> Arrays:
        params = equation.pair[trace].params
        constants, carry, xs = jax_internals.scan_operands(operands, params)
        body, ys = functools.partial(jaxpr_as_fun(params["jaxpr"]), *constants), {}
        for i in range(length)[:: -1 if params["reverse"] else 1]:
            results = body(*carry, *(each[i] for each in xs))
            carry, ys[i] = results[: len(carry)], results[len(carry) :]
        return [*carry, *map(jnp.stack, zip(*map(ys.__getitem__, range(length)), strict=True))]

    return equation.as_function(unrolled)
