"""Applies each of JAX's equations that hold a function again, with that function rewritten.

A rule takes the `Bodies` of the equation, its operands, the keys, and its parameters. It passes the
keys as an operand, because a derivative's rule may be traced after they have gone out of scope.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr
from jax.interpreters import ad

from jaxconv import jax_internals
from jaxconv.numerics.arithmetic import Arrays
from jaxconv.ops import primitive
from jaxconv.transforms.keys import Keys


class Bodies(Protocol):
    def rewritten(self, jaxpr: Jaxpr) -> Callable[..., Arrays]:
        """Returns one of the equation's jaxprs, as a function of the keys and its inputs."""

    def derived[T](self, function: Callable[[], T], keys: Keys) -> T:
        """Returns the result of a function that differentiates the equation, rewritten too."""

    def bind(self, *operands: Any, **changes: Any) -> Arrays:
        """Applies the equation's primitive, with any parameters changed."""


def _traced(bodies: Bodies, jaxpr: Jaxpr, keys: Keys) -> Jaxpr:
    """Returns the rewritten jaxpr, whose first inputs are the leaves of the keys."""
    return jax.make_jaxpr(bodies.rewritten(jaxpr))(keys, *jaxpr.in_avals)


def _jit(bodies: Bodies, operands: Arrays, keys: Keys, *, jaxpr: Jaxpr, **params: Any) -> Arrays:
    changes = {}
    if extra := jax.tree.leaves(keys):
        (plain,) = jax.make_jaxpr(jax.jit(lambda *a: [~each for each in a]))(*extra).eqns
        names = ("in_shardings", "in_layouts", "donated_invars")
        changes = {name: plain.params[name] + params[name] for name in names}
    return bodies.bind(*extra, *operands, jaxpr=_traced(bodies, jaxpr, keys), **changes)


def _checkpoint(
    bodies: Bodies, operands: Arrays, keys: Keys, *, jaxpr: Jaxpr, prevent_cse: Any, **_: object
) -> Arrays:
    extra = jax.tree.leaves(keys)
    if isinstance(prevent_cse, tuple):
        prevent_cse = (False,) * len(extra) + prevent_cse
    changes = {"jaxpr": _traced(bodies, jaxpr, keys), "prevent_cse": prevent_cse}
    return bodies.bind(*extra, *operands, **changes)


def _cond(
    bodies: Bodies, operands: Arrays, keys: Keys, *, branches: Sequence[Jaxpr], **_: object
) -> Arrays:
    rewritten = tuple(_traced(bodies, branch, keys) for branch in branches)
    return bodies.bind(operands[0], *jax.tree.leaves(keys), *operands[1:], branches=rewritten)


def _scan(bodies: Bodies, operands: Arrays, keys: Keys, *, jaxpr: Jaxpr, **params: Any) -> Arrays:
    constants, first, xs = jax_internals.scan_operands(operands, params)
    body = bodies.rewritten(jaxpr)

    def step(carry: Arrays, inputs: tuple[jax.Array | None, Arrays]) -> tuple[Arrays, Arrays]:
        results = body(keys.for_step(inputs[0]), *constants, *carry, *inputs[1])
        return list(results[: len(carry)]), results[len(carry) :]

    steps = None if keys.words is None else lax.iota(jnp.uint32, params["length"])
    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry: Arrays = first
    inputs: tuple[jax.Array | None, Arrays] = steps, xs
    last, ys = lax.scan(step, carry, inputs, **options)
    return [*last, *ys]


def _while(
    bodies: Bodies,
    operands: Arrays,
    keys: Keys,
    *,
    cond_jaxpr: Jaxpr,
    body_jaxpr: Jaxpr,
    cond_nconsts: int,
    body_nconsts: int,
) -> Arrays:
    type State = tuple[jax.Array | None, Arrays]
    end = cond_nconsts + body_nconsts

    def goes_on(state: State) -> jax.Array:
        constants = operands[:cond_nconsts]
        return bodies.rewritten(cond_jaxpr)(keys.for_step(state[0]), *constants, *state[1])[0]

    def step(state: State) -> State:
        (count, carry), constants = state, operands[cond_nconsts:end]
        carry = bodies.rewritten(body_jaxpr)(keys.for_step(count), *constants, *carry)
        return None if count is None else count + 1, list(carry)

    first: State = None if keys.words is None else jnp.uint32(0), list(operands[end:])
    return lax.while_loop(goes_on, step, first)[1]


def _shard_map(
    bodies: Bodies, operands: Arrays, keys: Keys, *, jaxpr: Jaxpr, **params: Any
) -> Arrays:
    return jax.shard_map(
        lambda *inputs: tuple(bodies.rewritten(jaxpr)(*inputs)),
        mesh=params["mesh"],
        in_specs=(jax.P(), *params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(keys, *operands)


def _custom_jvp(
    bodies: Bodies, operands: Arrays, keys: Keys, *, call_jaxpr: Jaxpr, **_: object
) -> Arrays:
    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Arrays, Arrays]:
        given = [None if isinstance(each, SymbolicZero) else each for each in tangents[1:]]
        original = functools.partial(primitive.jvp_of, bodies.bind, primals[1:], given)
        return bodies.derived(original, primals[0])

    function = jax.custom_jvp(bodies.rewritten(call_jaxpr))
    function.defjvp(jvp, symbolic_zeros=True)
    return function(keys, *operands)


def _custom_vjp(
    bodies: Bodies, operands: Arrays, keys: Keys, *, call_jaxpr: Jaxpr, **_: object
) -> Arrays:
    count = len(operands)

    def forward(*inputs: Any) -> tuple[Arrays, Any]:
        keys, *values = jax.custom_derivatives.custom_vjp_primal_tree_values(inputs)
        varied = {i: values[i] for i, each in enumerate(inputs[1:]) if each.perturbed}

        def original(own: dict[int, jax.Array]) -> Arrays:
            return bodies.bind(*(own.get(i, value) for i, value in enumerate(values)))

        results, pullback = bodies.derived(lambda: jax.vjp(original, varied), keys)
        return results, (keys, pullback)

    def backward(residuals: Any, cotangents: Sequence[Any]) -> tuple[jax.Array | None, ...]:
        keys, pullback = residuals
        given = [
            ad.zeros_like_aval(each.aval) if isinstance(each, SymbolicZero) else each
            for each in cotangents
        ]
        (found,) = bodies.derived(lambda: pullback(given), keys)
        return None, *map(found.get, range(count))

    function = jax.custom_vjp(bodies.rewritten(call_jaxpr))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function(keys, *operands)


def _call(bodies: Bodies, operands: Arrays, keys: Keys, **params: Any) -> Arrays:
    (jaxpr,) = (each for each in params.values() if isinstance(each, Jaxpr))
    return bodies.rewritten(jaxpr)(keys, *operands)


RULES: dict[str, Callable[..., Arrays]] = {
    "jit": _jit,
    "remat2": _checkpoint,
    "cond": _cond,
    "scan": _scan,
    "while": _while,
    "shard_map": _shard_map,
    "custom_jvp_call": _custom_jvp,
    "custom_vjp_call": _custom_vjp,
    "closed_call": _call,
    "eval_jaxpr": _call,
    "jaxconv_portable": lambda bodies, operands, keys, **_: bodies.bind(*operands),
}
# Their rules are traced later, and may hold operations that the function itself does not.
CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
