"""Evaluates a jaxpr with its convolutions and dots replaced."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxconv import jax_internals
from jaxconv.numerics.arithmetic import Arrays
from jaxconv.transforms import control_flow, operations, replacements
from jaxconv.transforms.keys import Keys
from jaxconv.transforms.operations import Place, Selection


def trace[T](function: Callable[[], T]) -> tuple[Jaxpr, Callable[[Arrays], T]]:
    """Returns a function's jaxpr, and what builds its result from the jaxpr's outputs.

    Whatever it reads is a constant of the jaxpr, so that can be any Python object.
    """
    leaves: list[object] = []
    trees: list[Any] = []

    def computed() -> list[jax.Array]:
        flat, tree = jax.tree.flatten(function())
        leaves.extend(None if isinstance(each, jax.core.Tracer) else each for each in flat)
        trees.append(tree)
        return [each for each in flat if isinstance(each, jax.core.Tracer)]

    def build(outputs: Arrays) -> T:
        remaining = iter(outputs)
        return trees[0].unflatten(next(remaining) if each is None else each for each in leaves)

    return jax.make_jaxpr(computed)(), build


def interpret(
    jaxpr: Jaxpr, inputs: Arrays, apply: Callable[[JaxprEqn, Arrays], Arrays]
) -> list[jax.Array]:
    """Returns a jaxpr's results, with `apply` run for each equation. Its constants come first."""
    values: dict[Var, Any] = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs, strict=True))

    def read(atom: Var | Literal) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    readers = {a: each for each in jaxpr.eqns for a in each.invars if isinstance(a, Var)}
    kept = {each for each in jaxpr.outvars if isinstance(each, Var)}
    for equation in jaxpr.eqns:
        names = source_info_util.current_name_stack() + equation.source_info.name_stack
        with (
            source_info_util.user_context(equation.source_info.traceback, name_stack=names),
            jax_internals.settings_of(equation),
        ):
            results = apply(equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
        for each in equation.invars:  # An eager call frees each array after its last use.
            if isinstance(each, Var) and readers[each] is equation and each not in kept:
                values.pop(each, None)
    return list(map(read, jaxpr.outvars))


def bind(equation: JaxprEqn, *operands: Any, **changes: Any) -> Arrays:
    """Applies an equation's primitive, with any parameters changed."""
    results = jax_internals.bind(equation.primitive, operands, equation.params | changes)
    return list(results) if equation.primitive.multiple_results else [results]


def evaluate(
    jaxpr: Jaxpr, selection: Selection, place: Place, keys: Keys, inputs: Arrays
) -> list[jax.Array]:
    """As `interpret`, with the chosen convolutions and dots replaced."""
    counts = itertools.accumulate(map(operations.count_in, jaxpr.eqns), initial=0)

    def apply(equation: JaxprEqn, operands: Arrays) -> Arrays:
        seen = next(counts)
        return _Equation(equation, selection, place.after(seen)).apply(operands, keys, seen)

    return interpret(jaxpr, inputs, apply)


@dataclasses.dataclass(frozen=True)
class _Equation:
    """One equation, at its place in the whole function. It is a `control_flow.Bodies`."""

    equation: JaxprEqn
    selection: Selection
    place: Place

    def apply(self, operands: Arrays, keys: Keys, seen: int) -> Arrays:
        equation, selection = self.equation, self.selection
        if not _may_change(equation):
            return self.bind(*operands)
        if obstacle := operations.obstacle_of(equation):
            for each in selection.operations([equation], self.place):
                if each.why_left == obstacle and not selection.is_whole:  # That raises instead.
                    fix = "Leave it out with where= to silence this."
                    warnings.warn(f"with_numerics left {each}: {obstacle}. {fix}", stacklevel=1)
            return self.bind(*operands)
        if not replacements.kind_of(equation):
            rule = control_flow.RULES[equation.primitive.name]
            return rule(self, operands, keys.after(seen), **equation.params)
        if selection.describe(equation, self.place).why_left:
            return self.bind(*operands)
        key = keys.after(seen).for_result(replacements.result_type(equation))
        return replacements.replace(equation, operands, selection.options, key)

    def bind(self, *operands: Any, **changes: Any) -> Arrays:
        return bind(self.equation, *operands, **changes)

    def rewritten(self, jaxpr: Jaxpr) -> Callable[..., Arrays]:
        bodies = operations.bodies(self.equation)
        earlier = sum(map(operations.count, bodies[: bodies.index(jaxpr)]))
        # Only a filter reads the place. Without one, equal layers share their rewritten function.
        place = self.place.inside(self.equation) if self.selection.where else Place()
        return _rewritten(jaxpr, self.selection, place, earlier)

    def derived[T](self, function: Callable[[], T], keys: Keys) -> T:
        jaxpr, build = trace(function)
        place = self.place.inside(self.equation)
        return build(evaluate(jaxpr, self.selection, place, keys, jaxpr.consts))


@functools.lru_cache(maxsize=256)
def _rewritten(
    jaxpr: Jaxpr, selection: Selection, place: Place, earlier: int
) -> Callable[..., Arrays]:
    """Returns the same function for the same jaxpr, so that JAX traces and compiles it once."""

    def rewritten(keys: Keys, *inputs: jax.Array) -> Arrays:
        given = [*jaxpr.consts, *inputs]
        return evaluate(jaxpr, selection, place.after(earlier), keys.after(earlier), given)

    return rewritten


def _may_change(equation: JaxprEqn) -> bool:
    if replacements.kind_of(equation) or equation.primitive.name in control_flow.CUSTOM_DERIVATIVES:
        return True
    return any(map(_holds_changes, operations.bodies(equation)))


@functools.lru_cache(maxsize=1024)
def _holds_changes(jaxpr: Jaxpr) -> bool:
    return any(map(_may_change, jaxpr.eqns))
