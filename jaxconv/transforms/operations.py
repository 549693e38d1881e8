"""Finds and describes the convolutions and dots of a jaxpr, for filters and reports."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxconv.transforms import control_flow, replacements
from jaxconv.transforms.options import Options


@dataclasses.dataclass(frozen=True)
class Operation:
    """One convolution or dot of a function, as `with_numerics` shows it to `where`.

    Attributes:
      index: Its place among them all, from 0. The body of a loop counts once.
      kind: "convolution" or "dot".
      name: The `jax.named_scope`s and jitted functions around it, joined by "/".
      source: The file and line that called it.
      lhs, rhs, result: Their shapes and dtypes.
      is_backward: Whether it is in a backward pass.
      why_left: Why jaxconv does not run it, or None if it does.
    """

    index: int
    kind: replacements.Kind
    name: str
    source: str
    lhs: jax.ShapeDtypeStruct
    rhs: jax.ShapeDtypeStruct
    result: jax.ShapeDtypeStruct
    is_backward: bool
    why_left: str | None = None

    def __str__(self) -> str:
        lhs, rhs, result = (f"{a.dtype}{list(a.shape)}" for a in (self.lhs, self.rhs, self.result))
        place = ", ".join(filter(None, (self.name, self.source)))
        return f"{self.kind} {self.index}: {lhs} by {rhs} -> {result} ({place})"


@dataclasses.dataclass(frozen=True)
class Report:
    """The operations that `with_numerics` replaces, and those it leaves. `str` lists them."""

    replaced: tuple[Operation, ...]
    left: tuple[Operation, ...]

    def __str__(self) -> str:
        lines = [f"{len(self.replaced)} replaced, {len(self.left)} left"]
        lines += [f"replaced {each}" for each in self.replaced]
        return "\n".join(lines + [f"left {each}: {each.why_left}" for each in self.left])


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a jaxpr is in the whole function: the first index in it, and the names around it."""

    index: int = 0
    name: str = ""

    def inside(self, equation: JaxprEqn) -> "Place":
        own = equation.params["name"] if equation.primitive.name == "jit" else ""
        parts = (self.name, str(equation.source_info.name_stack), own)
        return Place(self.index, "/".join(filter(None, parts)))

    def after(self, count: int) -> "Place":
        return Place(self.index + count, self.name)


@dataclasses.dataclass(frozen=True)
class Selection:
    """Which operations to replace, and how."""

    options: Options
    where: Callable[[Operation], object] | None

    @property
    def is_whole(self) -> bool:
        """Whether every other floating-point primitive is to be made portable too."""
        return self.options.numerics.is_portable and self.where is None

    def describe(self, equation: JaxprEqn, place: Place, obstacle: str | None = None) -> Operation:
        """Returns the operation of an equation. An `obstacle` keeps jaxconv from running it."""
        kind, name = replacements.kind_of(equation), place.inside(equation).name
        assert kind is not None
        lhs, rhs, result = (
            jax.ShapeDtypeStruct(each.shape, each.dtype)
            for each in (*replacements.operand_types(equation), replacements.result_type(equation))
        )
        is_backward = "transpose(" in name and "rematted_computation" not in name
        source = source_info_util.summarize(equation.source_info)
        found = Operation(place.index, kind, name, source, lhs, rhs, result, is_backward)
        if self.where is not None and not self.where(found):
            return dataclasses.replace(found, why_left="`where` did not choose it")
        reason = replacements.why_not(equation, self.options)
        return dataclasses.replace(found, why_left=reason or obstacle)

    def operations(
        self, equations: list[JaxprEqn], place: Place, obstacle: str | None = None
    ) -> Iterator[Operation]:
        """Yields each operation of these equations, and of those inside them."""
        for equation in equations:
            own = obstacle or obstacle_of(equation)
            if replacements.kind_of(equation):
                yield self.describe(equation, place, own)
            inner = place.inside(equation)
            for body in bodies(equation):
                yield from self.operations(body.eqns, inner, own)
                inner = inner.after(count(body))
            place = place.after(count_in(equation))


def bodies(equation: JaxprEqn) -> list[Jaxpr]:
    return list(jaxprs_in_params(equation.params))


def obstacle_of(equation: JaxprEqn) -> str | None:
    """Returns why the operations that an equation is or holds cannot be rewritten, if so."""
    name = equation.primitive.name
    if replacements.is_opaque(equation):
        return f"jaxconv has no {name}"
    if replacements.kind_of(equation):
        if equation.params.get("reduction_order") is not None:
            return "it has a reduction_order, which jaxconv does not sum in"
        is_partial = replacements.result_type(equation).sharding.spec.unreduced
        return "jaxconv has no unreduced results" if is_partial else None
    return None if name in control_flow.RULES else f"it is inside {name}, which is not rewritten"


def count_in(equation: JaxprEqn) -> int:
    return bool(replacements.kind_of(equation)) + sum(map(count, bodies(equation)))


@functools.lru_cache(maxsize=1024)
def count(jaxpr: Jaxpr) -> int:
    return sum(map(count_in, jaxpr.eqns))
