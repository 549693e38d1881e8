"""`Step`: what a rule needs to know of an equation. Equal steps share their compiled code."""

import dataclasses
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive

from jaxconv import jax_internals
from jaxconv.numerics.arithmetic import Arrays

type Rule = Callable[..., jax.Array | Arrays]  # Of a step and its operands.


class NotPortableError(NotImplementedError):
    """A rule does not cover this use of its primitive. The message completes "because"."""


@dataclasses.dataclass(frozen=True)
class Step:
    primitive: Primitive
    parameters: tuple[tuple[str, Any], ...]
    results: tuple[ShapedArray, ...]

    @classmethod
    def of(cls, equation: JaxprEqn) -> "Step":
        results = tuple(cast(ShapedArray, each.aval) for each in equation.outvars)
        return cls(equation.primitive, tuple(equation.params.items()), results)

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.parameters)

    @property
    def dtype(self) -> str:
        """The type of the first result."""
        return self.results[0].dtype.name

    def bind(self, *operands: Any, **changes: Any) -> Any:
        """Applies JAX's own primitive."""
        return jax_internals.bind(self.primitive, operands, self.params | changes)


def is_float(array: Any) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jnp.floating)


def is_complex(array: Any) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jnp.complexfloating)
