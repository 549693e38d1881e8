"""A `[[contraction]]` of a config."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

import jaxconv
from jaxconv.spec import checks
from jaxconv.spec.contract import ContractSpec, build_contract_spec, check_scalar
from jaxconv.sweep import user_function
from jaxconv.sweep.case import Arrays, SumCase, shaped
from jaxconv.verify.subject import ContractionSubject

_OPTIONS = (
    *("conjugate_a", "conjugate_b", "mirror_a", "mirror_b", "stride", "padding", "dilation"),
    *("packed_int8", "every", "workspace_limit"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ContractionCase(SumCase):
    CHECKS: ClassVar = ("forward", "gradients", "repeat")
    IMPLEMENTATIONS: ClassVar = ("xla",)

    subscripts: str
    a_shape: Any
    b_shape: Any
    b_dtype: str | None = None
    alpha: Any = 1
    beta: Any = 0
    conjugate_a: bool = False
    conjugate_b: bool = False
    mirror_a: str = ""
    mirror_b: str = ""
    packed_int8: bool = False
    every: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("alpha", "beta"):
            check_scalar(key, self.options[key], self.spec().epilogue_dtype)
            if not math.isfinite(abs(self.options[key])):
                raise ValueError(f"{key}={getattr(self, key)!r}; pass a finite number.")

    @property
    def _spec_options(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _OPTIONS} | {"numerics": self.parsed_numerics}

    @property
    def options(self) -> dict[str, Any]:
        """Keyword arguments for `contract` and for the oracle."""
        scalars = {key: _scalar(key, getattr(self, key)) for key in ("alpha", "beta")}
        return self._spec_options | scalars | {"key": self.key}

    def _operand_shapes(self) -> Arrays:
        return {
            "a": shaped("dtype", _shape("a_shape", self.a_shape), self.dtype),
            "b": shaped("b_dtype", _shape("b_shape", self.b_shape), self.b_dtype or self.dtype),
        }

    def shapes(self) -> Arrays:
        """There is a c, of the result's type, unless beta is zero."""
        spec = self.spec()
        c = {} if self.options["beta"] == 0 else {"c": shaped("c", *spec.type_of("y"))}
        return self._operand_shapes() | c

    def spec(self) -> ContractSpec:
        return build_contract_spec(self.subscripts, **self._operand_shapes(), **self._spec_options)

    @property
    def terms(self) -> int:
        return self.spec().sum.terms * (4 if self.packed_int8 else 1)

    @property
    def flops(self) -> int:
        per_term = 8 if self.dtype.startswith("complex") else 2
        return max(per_term * self.terms * math.prod(self.spec().out_shape), 1)

    def summed_axes(self) -> tuple[int | None, int | None]:
        problem = self.spec().sum
        for label in reversed(problem.summed):
            if label in problem.x and label in problem.w:
                return problem.x.index(label), problem.w.index(label)
        return None, None

    @property
    def can_be_verified(self) -> bool:
        return True

    def subject(self, arrays: Arrays, output: np.ndarray) -> ContractionSubject:
        return ContractionSubject(arrays, self.options | {"subscripts": self.subscripts}, output)

    def essential_keywords(self) -> list[str]:
        keys = [key for key in (*_OPTIONS, "alpha", "beta") if key != "workspace_limit"]
        return [*list(self.shapes())[2:], *(k for k in keys if not self._is_default(k))]

    def function(self, implementation: str, **changes: Any) -> Callable[[Arrays], Any]:
        options = self.options | changes
        if not user_function.is_named(implementation):
            return lambda arrays: jaxconv.contract(self.subscripts, **arrays, **options)
        return lambda arrays: user_function.call(
            implementation,
            (self.subscripts, arrays["a"], arrays["b"]),
            options | {"c": arrays.get("c")},
        )


def _shape(key: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, list):
        raise TypeError(f"{key}={value!r}; pass a list with the size of each axis.")
    return tuple(checks.integer(key, size, least=1) for size in value)


def _scalar(key: str, value: Any) -> Any:
    """TOML has no complex numbers, so they are written [real, imaginary]."""
    match value:
        case [int() | float() as real, int() | float() as imaginary]:
            return complex(real, imaginary)
        case int() | float():
            return value
    raise TypeError(f"{key}={value!r}; pass a number, or [real, imaginary].")
