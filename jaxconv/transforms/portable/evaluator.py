"""Evaluates a jaxpr with each floating-point primitive in a portable form, if it has one."""

import contextvars
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn

from jaxconv.dispatch.request import Request
from jaxconv.numerics.arithmetic import Arrays
from jaxconv.ops import primitive
from jaxconv.ops.rules.mapped import mapped_p
from jaxconv.spec.norm import NormCallSpec
from jaxconv.transforms import control_flow, rewriter, source_lines
from jaxconv.transforms.keys import Keys
from jaxconv.transforms.portable import elementwise, moves, ordering, sums
from jaxconv.transforms.portable.step import NotPortableError, Step, is_complex, is_float

RULES = elementwise.RULES | ordering.RULES | sums.RULES | moves.RULES
# The equation at hand, and then those that it is inside.
_enclosing: contextvars.ContextVar[tuple[JaxprEqn, ...]]
_enclosing = contextvars.ContextVar("enclosing", default=())


@primitive.with_standard_promotion
def evaluate(jaxpr: Jaxpr, *inputs: jax.Array) -> list[jax.Array]:
    """Returns the jaxpr's results. They are never differentiated: its derivative is evaluated."""
    return rewriter.interpret(jaxpr, [*jaxpr.consts, *inputs], _apply)


def _apply(equation: JaxprEqn, operands: Arrays) -> Arrays:
    token = _enclosing.set((equation, *_enclosing.get()))
    try:
        return _portable_form(equation, operands)
    finally:
        _enclosing.reset(token)


def _portable_form(equation: JaxprEqn, operands: Arrays) -> Arrays:
    name, own = equation.primitive.name, _Equation(equation)
    if name in control_flow.CUSTOM_DERIVATIVES:
        return evaluate(equation.params["call_jaxpr"], *operands)
    if name in control_flow.RULES:
        return control_flow.RULES[name](own, operands, Keys(), **equation.params)
    if name.startswith("jaxconv_"):
        return _of_jaxconv(own, operands)
    types: list[Any] = [each.aval for each in (*equation.invars, *equation.outvars)]
    has_floats = any(is_float(each) or is_complex(each) for each in types)
    if name in moves.UNCHANGED or not (has_floats and equation.outvars):
        return own.bind(*operands)
    try:
        if name not in RULES:
            raise NotPortableError("jaxconv has no portable form of it")
        arrays = (
            a if isinstance(a, jax.Array) else jnp.asarray(a, t.dtype)
            for a, t in zip(operands, types, strict=False)
        )
        return _run_rule(Step.of(equation), *arrays)
    except NotPortableError as error:
        raise NotImplementedError(
            f"with_numerics cannot give {own} the same bits on every backend, because {error}. "
            "Compute it outside the function, or pass where=lambda op: True to change only the "
            "convolutions and dots."
        ) from None


@functools.partial(jax.jit, static_argnums=0)
def _run_rule(step: Step, *operands: jax.Array) -> Arrays:
    return jax.tree.leaves(RULES[step.name](step, *operands))


def _portable_params(params: dict[str, Any]) -> dict[str, Any]:
    """Returns the parameters of jaxconv's own primitive, with exact sums unless it has its own."""
    spec = params.get("spec")
    if isinstance(spec, NormCallSpec):
        return params | {
            "spec": dataclasses.replace(spec, accumulate="exact"),
            "request": Request(),
        }
    if spec is None or spec.numerics.has_one_sum or spec.has_own_numerics:
        return params
    mode = "sequential" if spec.numerics.accumulator.startswith("complex") else "exact"
    return params | {"spec": spec.with_numerics(accumulate=mode, precision=None)}


def _of_jaxconv(own: "_Equation", operands: Arrays) -> Arrays:
    params = own.equation.params
    if own.equation.primitive is mapped_p:
        parameters = tuple(_portable_params(params["call"].params).items())
        call = dataclasses.replace(params["call"], parameters=parameters)
        return evaluate(_expanded(call, *map(jax.typeof, operands)), *operands)
    params = _portable_params(params)
    if "spec" in params and not params["spec"].is_bitwise:
        warnings.warn(
            f"with_numerics left {own} with bits that depend on the backend: it has fast numerics "
            "of its own, or a smooth activation in float64. Give it exact sums, in float32.",
            stacklevel=1,
        )
    return own.bind(*operands, **params)


@functools.lru_cache(maxsize=256)
def _expanded(call: Any, *types: jax.core.ShapedArray) -> Jaxpr:
    return jax.make_jaxpr(call.run)(*types)


@dataclasses.dataclass(frozen=True)
class _Equation:
    """One equation. It is a `control_flow.Bodies`."""

    equation: JaxprEqn

    def __str__(self) -> str:
        return f"{self.equation.primitive.name} (at {source_lines.users_line(_enclosing.get())})"

    def bind(self, *operands: Any, **changes: Any) -> Arrays:
        return rewriter.bind(self.equation, *operands, **changes)

    def rewritten(self, jaxpr: Jaxpr) -> Callable[..., Arrays]:
        return _rewritten(jaxpr)

    def derived[T](self, function: Callable[[], T], keys: Keys) -> T:
        raise AssertionError("Custom derivatives are taken before this evaluation.")


@functools.lru_cache(maxsize=1024)
def _rewritten(jaxpr: Jaxpr) -> Callable[..., Arrays]:
    """Returns the same function for the same jaxpr, so that JAX traces and compiles it once."""
    return lambda _, *inputs: evaluate(jaxpr, *inputs)
