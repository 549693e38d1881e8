"""What every problem of a sweep has. Its fields are the keys of a config."""

import abc
import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np

from jaxconv.spec import checks, formats
from jaxconv.spec.numerics import PRESETS, Numerics
from jaxconv.sweep import user_function
from jaxconv.testing import data
from jaxconv.verify.subject import Subject

type Arrays = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case(abc.ABC):
    """Values are as TOML gives them, so that a case can be written to a result as it is."""

    CHECKS: ClassVar[tuple[str, ...]]
    IMPLEMENTATIONS: ClassVar[tuple[str, ...]]
    UNUSED_KEYS: ClassVar[tuple[str, ...]] = ()  # Inherited fields that a config may not set.

    name: str
    dtype: str = "float32"
    implementations: Any = ("xla",)
    patterns: Any = ("dyadic", "normal")
    checks: Any = ("forward",)
    seed: int = 0
    flop_share: float | None = None

    def __post_init__(self) -> None:
        for key, options in (
            ("implementations", self.IMPLEMENTATIONS),
            ("patterns", data.PATTERNS),
            ("checks", self.CHECKS),
        ):
            values = getattr(self, key)
            if not isinstance(values, list | tuple) or not values:
                raise TypeError(f"{key}={values!r}; pass a list with any of {', '.join(options)}.")
            chosen = dict.fromkeys(
                value
                if key == "implementations" and user_function.is_named(value)
                else checks.choice(key, value, options)
                for value in values
            )
            object.__setattr__(self, key, tuple(chosen))
        checks.integer("seed", self.seed, least=0)
        share = self.flop_share
        if share is not None and not (type(share) in (int, float) and 0 < share < math.inf):
            raise ValueError(f"flop_share={share!r}; pass a positive number.")
        numerics = self.spec().numerics
        if numerics.accumulator == "int32":
            if unsuited := {"gradients", "im2col"} & {*self.checks}:
                raise ValueError(
                    f"checks has {min(unsuited)!r}, which is not for integers; drop it."
                )
        elif not numerics.is_portable and (extreme := {*data.EXTREME_PATTERNS} & {*self.patterns}):
            raise ValueError(
                f"patterns has {min(extreme)!r}, on which a fast sum has no one right answer; set "
                "numerics.accumulate to 'exact' or 'sequential'."
            )

    @abc.abstractmethod
    def shapes(self) -> Arrays:
        """The two operands, and then any other arrays, by the names of their arguments."""

    @abc.abstractmethod
    def spec(self) -> Any: ...

    @property
    @abc.abstractmethod
    def terms(self) -> int: ...

    @property
    @abc.abstractmethod
    def flops(self) -> int: ...

    @abc.abstractmethod
    def summed_axes(self) -> tuple[int | None, int | None]:
        """An axis of each operand along which their elements are paired and summed."""

    @abc.abstractmethod
    def function(self, implementation: str, **changes: Any) -> Callable[[Arrays], Any]:
        """The call, as a function of what `prepared` returns."""

    @property
    def can_be_verified(self) -> bool:
        """Whether it has a `subject`, for `verify`, `generate` and diagnosis."""
        return False

    def subject(self, arrays: Arrays, output: np.ndarray) -> Subject:
        raise NotImplementedError(self.name)

    @abc.abstractmethod
    def essential_keywords(self) -> list[str]:
        """What a user's function must take, or it would compute something else."""

    def output_type(self) -> jax.ShapeDtypeStruct:
        spec = self.spec()
        return shaped("out_dtype", spec.out_shape, spec.numerics.out_dtype)

    @property
    def orders(self) -> dict[str, str]:
        """The axis order of each array that has one, in files and for a user's function."""
        return {}

    def to_memory(self, name: str, array: Any) -> Any:
        return array

    def from_memory(self, name: str, array: Any) -> Any:
        return array

    @functools.cached_property
    def is_in_jax(self) -> Callable[[str], bool]:
        """Whether an implementation returns JAX arrays. A user's is called once to find out."""

        def is_in_jax(name: str) -> bool:
            return not user_function.is_named(name) or isinstance(
                self.function(name)(self.make_arrays("ones")), jax.Array
            )

        return functools.cache(is_in_jax)

    def unchecked(self, implementation: str) -> dict[str, str]:
        """Those of `checks` that a user's function cannot be given, and why."""
        reasons = {}
        if "gradients" in self.checks and not self.is_in_jax(implementation):
            reasons["gradients"] = "it is not a JAX function"
        if user_function.is_named(implementation):
            if user_function.not_taken(implementation, ["numerics"]):
                reasons["fused"] = "it takes no numerics"
            for check in ("im2col", "prenorm", "whole"):
                reasons[check] = "that check is of jaxconv's own"
        return {check: why for check, why in reasons.items() if check in self.checks}

    def prepared(self, arrays: Arrays) -> Arrays:
        return arrays

    @functools.cached_property
    def gradient_function(self) -> Callable[[str], Callable[[Arrays, Any], Arrays]]:
        """For an implementation: the gradients, from the arrays and a cotangent. Compiled once."""

        def gradients(implementation: str, arrays: Arrays, cotangent: jax.Array) -> Arrays:
            function = self.function(implementation)
            return jax.vjp(lambda arrays: function(self.prepared(arrays)), arrays)[1](cotangent)[0]

        return functools.cache(lambda name: jax.jit(functools.partial(gradients, name)))

    def why_unsupported(self, implementation: str) -> str | None:
        if not user_function.is_named(implementation):
            return None
        if missing := user_function.not_taken(implementation, self.essential_keywords()):
            return f"it takes no {' or '.join(missing)}"
        unchecked = self.unchecked(implementation)
        return next(iter(unchecked.values())) if len(unchecked) == len(self.checks) else None

    def make_arrays(self, pattern: str) -> dict[str, np.ndarray]:
        source, (first, second) = data.stream(self.seed), self.summed_axes()
        roles: list[Any] = [
            {"summed_axis": first},
            {"summed_axis": second, "terms": max(self.terms, 1)},
        ]
        shapes = self.shapes()
        roles += [{}] * (len(shapes) - 2)
        return {
            name: data.make(pattern, shape.shape, shape.dtype.name, source, **role)
            for (name, shape), role in zip(shapes.items(), roles, strict=True)
        }

    @property
    def needs_x64(self) -> bool:
        spec = self.spec()
        dtypes = {shape.dtype.name for shape in self.shapes().values()}
        dtypes |= {spec.epilogue_dtype, spec.numerics.out_dtype}
        return not dtypes.isdisjoint(("float64", "complex128"))

    def definition(self) -> dict[str, Any]:
        """Everything that decides a result, whichever implementations are listed beside it."""
        fields = dataclasses.asdict(self)
        del fields["implementations"]
        return fields

    def _is_default(self, key: str) -> bool:
        return getattr(self, key) == self.__dataclass_fields__[key].default

    def digest(self) -> str:
        """Leaves out defaults, so that adding a key to jaxconv does not orphan stored results."""
        given = {
            key: value for key, value in self.definition().items() if not self._is_default(key)
        }
        return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:16]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SumCase(Case):
    """A case that sums products."""

    stride: Any = 1
    padding: Any = "valid"
    dilation: Any = 1
    numerics: Any = dataclasses.field(default_factory=dict)
    workspace_limit: int | None = None

    @property
    def key(self) -> np.ndarray:
        """The words of `jax.random.key(seed)`, for stochastic rounding."""
        return np.array(divmod(self.seed % 2**64, 2**32), np.uint32)

    @property
    def parsed_numerics(self) -> Numerics:
        value = self.numerics
        if isinstance(value, str):
            return Numerics.preset(checks.choice("numerics", value, PRESETS))
        if not isinstance(value, dict):
            raise TypeError(
                f"numerics={value!r}; pass a preset's name, or a table of Numerics fields."
            )
        checks.known_keys(
            value, ["preset", *(field.name for field in dataclasses.fields(Numerics))]
        )
        fields = dict(value)
        if isinstance(fields.get("operands"), list):  # TOML has no null.
            fields["operands"] = [None if each == "none" else each for each in fields["operands"]]
        if "preset" in fields:
            return Numerics.preset(fields.pop("preset"), **fields)
        return Numerics(**fields)


def shaped(key: str, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.dtype(formats.dtype_name(key, dtype, formats.DTYPES)))
