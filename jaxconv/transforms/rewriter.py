"""Evaluates a jaxpr with its convolutions and dots replaced."""

import dataclasses
import functools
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


def evaluate(
    jaxpr: Jaxpr, selection: Selection, place: Place, keys: Keys, *inputs: jax.Array
) -> list[jax.Array]:
    values: dict[Var, Any] = dict(
        zip((*jaxpr.constvars, *jaxpr.invars), (*jaxpr.consts, *inputs), strict=True)
    )

    def read(atom: Var | Literal) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    readers = {a: each for each in jaxpr.eqns for a in each.invars if isinstance(a, Var)}
    kept, seen = {each for each in jaxpr.outvars if isinstance(each, Var)}, 0
    for equation in jaxpr.eqns:
        names = source_info_util.current_name_stack() + equation.source_info.name_stack
        step = _Equation(equation, selection, place.after(seen))
        with (
            source_info_util.user_context(equation.source_info.traceback, name_stack=names),
            jax_internals.settings_of(equation),
        ):
            results = step.apply(list(map(read, equation.invars)), keys, seen)
        values.update(zip(equation.outvars, results, strict=True))
        for each in equation.invars:  # An eager call frees each array after its last use.
            if isinstance(each, Var) and readers[each] is equation and each not in kept:
                values.pop(each, None)
        seen += operations.count_in(equation)
    return list(map(read, jaxpr.outvars))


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
                if each.why_left == obstacle:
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
        primitive = self.equation.primitive
        results = jax_internals.bind(primitive, operands, self.equation.params | changes)
        return list(results) if primitive.multiple_results else [results]

    def rewritten(self, jaxpr: Jaxpr) -> Callable[..., Arrays]:
        bodies = operations.bodies(self.equation)
        earlier = sum(map(operations.count, bodies[: bodies.index(jaxpr)]))
        # Only a filter reads the place. Without one, equal layers share their rewritten function.
        place = self.place.inside(self.equation) if self.selection.where else Place()
        return _rewritten(jaxpr, self.selection, place, earlier)

    def derived[T](self, function: Callable[[], T], keys: Keys) -> T:
        jaxpr, build = trace(function)
        return build(evaluate(jaxpr, self.selection, self.place.inside(self.equation), keys))


@functools.lru_cache(maxsize=256)
def _rewritten(
    jaxpr: Jaxpr, selection: Selection, place: Place, earlier: int
) -> Callable[..., Arrays]:
    """Returns the same function for the same jaxpr, so that JAX traces and compiles it once."""

    def rewritten(keys: Keys, *inputs: jax.Array) -> Arrays:
        return evaluate(jaxpr, selection, place.after(earlier), keys.after(earlier), *inputs)

    return rewritten


def _may_change(equation: JaxprEqn) -> bool:
    if replacements.kind_of(equation) or equation.primitive.name in control_flow.CUSTOM_DERIVATIVES:
        return True
    return any(map(_holds_changes, operations.bodies(equation)))


@functools.lru_cache(maxsize=1024)
def _holds_changes(jaxpr: Jaxpr) -> bool:
    return any(map(_may_change, jaxpr.eqns))
