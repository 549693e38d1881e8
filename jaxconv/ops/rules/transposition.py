"""`jax.linear_transpose` of a primitive, as the transpose of its JVP."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad


def register(primitive: Primitive, check_linear: Callable[..., None]) -> None:
    ad.primitive_transposes[primitive] = functools.partial(by_jvp, primitive, check_linear)


def by_jvp(
    primitive: Primitive,
    check_linear: Callable[..., None],
    cotangents: Any,
    *operands: Any,
    **params: Any,
) -> list[jax.Array | None]:
    """Returns the cotangents of the linear operands. A term that holds none counts as zero.

    `check_linear(positions, **params)` raises unless the primitive is linear in those operands.
    """
    zeros = {
        position: ad.zeros_like_aval(each.aval)
        for position, each in enumerate(operands)
        if ad.is_undefined_primal(each)
    }
    check_linear(zeros.keys(), **params)

    def of_linear(values: dict[int, jax.Array]) -> Any:
        result = primitive.bind(*(values.get(i, each) for i, each in enumerate(operands)), **params)
        return list(result) if primitive.multiple_results else [result]

    given = cotangents if primitive.multiple_results else [cotangents]
    (found,) = jax.vjp(of_linear, zeros)[1](list(map(ad.instantiate_zeros, given)))
    found = {position: each for position, each in found.items() if each.dtype != jax.float0}
    return [found.get(position) for position in range(len(operands))]


def refuse(function: str, reason: str) -> None:
    raise TypeError(
        f"{function} cannot be transposed, because {reason}, and so is not linear; use jax.vjp for "
        "its gradient."
    )


def check_factors(function: str, linear: Collection[str], factors: dict[str, str]) -> None:
    """Raises if two `factors` of one product are `linear`. Their values are their public names."""
    if len(both := [shown for name, shown in factors.items() if name in linear]) > 1:
        refuse(function, f"it multiplies {' by '.join(both)}, which all depend on the input")
