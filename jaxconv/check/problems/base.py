"""`Problem`: one call to check, whether it came from a config, flags, another tool or Python."""

import abc
import copy
import dataclasses
import functools
import hashlib
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxconv.check import data, user_function
from jaxconv.check.rows import Rows
from jaxconv.oracle.bounds import Oracle
from jaxconv.spec import checks, formats
from jaxconv.spec.numerics import PRESETS, Numerics

type Arrays = dict[str, Any]  # NumPy or JAX arrays, tracers or shapes, by argument name.
type Keywords = dict[str, Any]
type PerAxis[T] = T | Sequence[T]
NUMERICS_KEYS = tuple(field.name for field in dataclasses.fields(Numerics))
# Up to this many products, the oracle's Python integers are quicker than compiling.
_FEW_PRODUCTS = 2**18


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem[Spec: Any](abc.ABC):
    """A call's sizes, types and options, and once `with_arrays` has added them, its inputs.

    Every other field is a key of a config, which docs/sweeps.md describes. Values stay as TOML
    gives them, so that they can be stored as they are.
    """

    NOUN: ClassVar[str]
    ARRAYS: ClassVar[tuple[str, ...]]  # The inputs that it can have.
    CHECKS: ClassVar[tuple[str, ...]]
    IMPLEMENTATIONS: ClassVar[tuple[str, ...]]
    UNUSED_KEYS: ClassVar[tuple[str, ...]] = ()  # Inherited fields that a config may not set.

    name: str
    dtype: str = "float32"
    implementations: Sequence[str] = ("xla",)
    patterns: Sequence[str] = ("dyadic", "normal")
    checks: Sequence[str] = ("forward",)
    seed: int = 0
    flop_share: float | None = None
    gradients: Sequence[str] | None = None
    rtol: float | None = None
    atol: float | None = None
    arrays: Arrays = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        for key, options in (
            ("implementations", self.IMPLEMENTATIONS),
            ("patterns", data.PATTERNS),
            ("checks", self.CHECKS),
        ):
            values = getattr(self, key)
            if not isinstance(values, list | tuple) or not values:
                raise TypeError(f"{key}={values!r}; pass a list with any of {', '.join(options)}.")
            for value in values:
                if key != "implementations" or not user_function.is_named(value):
                    checks.choice(key, value, options)
            object.__setattr__(self, key, tuple(dict.fromkeys(values)))
        checks.integer("seed", self.seed, least=0)
        share = self.flop_share
        if share is not None and not (type(share) in (int, float) and 0 < share < 1e300):
            raise ValueError(f"flop_share={share!r:.60}; pass a positive number.")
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

    # What each kind of problem defines.

    @abc.abstractmethod
    def shapes(self) -> Arrays:
        """Returns the shapes of the two operands, and then of any other inputs."""

    @abc.abstractmethod
    def _build_spec(self) -> Spec: ...

    @property
    @abc.abstractmethod
    def rows(self) -> Rows:
        """The output's rows."""

    @property
    @abc.abstractmethod
    def terms(self) -> int:
        """The length of each sum."""

    @property
    @abc.abstractmethod
    def flops(self) -> int: ...

    @abc.abstractmethod
    def function(self, implementation: str, **changes: Any) -> Callable[[Arrays], Any]:
        """Returns the call, as a function of what `prepared` returns."""

    @abc.abstractmethod
    def oracle(self, chosen: np.ndarray) -> Oracle:
        """Returns the oracle for these rows of the output."""

    @abc.abstractmethod
    def make_cotangent(self, pattern: str, chosen: np.ndarray) -> np.ndarray:
        """Returns seeded data like the output, which is zero outside these rows."""

    @abc.abstractmethod
    def essential_keywords(self) -> list[str]:
        """Returns what a user's function must take, or it would compute something else."""

    # What a kind of problem may refine.

    def summed_axes(self) -> tuple[int | None, int | None]:
        """Returns an axis of each operand along which their elements are paired and summed."""
        return None, None

    def has_exact_sums(self, *, with_epilogue: bool) -> bool:
        """Returns whether, on these arrays, every order of summation gives the same output.

        With the epilogue, that must hold even if a kernel folds it into the sum, as by starting
        from the bias.
        """
        return False

    def has_exact_gradients(self, cotangent: np.ndarray) -> bool:
        """As `has_exact_sums`, for the gradients, given rows of the cotangent."""
        return False

    def exact_result(self, chosen: np.ndarray) -> np.ndarray:
        """Returns these rows, from sums that are exact unless a portable mode defines others."""
        return self.oracle(chosen).result()

    def in_parts(self, chosen: np.ndarray) -> list[np.ndarray]:
        """Splits rows into parts that the oracle can compute in bounded memory."""
        return [chosen]

    @property
    def orders(self) -> dict[str, str]:
        """The axis order of each array that has one, in files and for a user's function."""
        return {}

    def to_memory[T](self, name: str, array: T) -> T:
        """Returns an array with its axes in the order of `orders`."""
        return array

    def from_memory[T](self, name: str, array: T) -> T:
        return array

    def prepared(self, arrays: Arrays) -> Arrays:
        """Returns the inputs as a model would hold them, with any weights packed."""
        return arrays

    def why_unsupported(self, implementation: str) -> str | None:
        """Returns why one of jaxconv's implementations cannot run it here, if it cannot."""
        return None

    # What all kinds share.

    @functools.cached_property
    def _spec(self) -> Spec:
        return self._build_spec()

    def spec(self) -> Spec:
        return self._spec

    def output_type(self) -> jax.ShapeDtypeStruct:
        return shaped("out_dtype", self.spec().out_shape, self.spec().numerics.out_dtype)

    @property
    def needs_x64(self) -> bool:
        dtypes = {each.dtype.name for each in (*self.shapes().values(), self.output_type())}
        return bool({*dtypes, self.spec().epilogue_dtype} & {"float64", "complex128"})

    def checked_rows(self) -> np.ndarray:
        """Returns the rows that a sweep compares with the oracle."""
        return np.arange(self.rows.count)

    @functools.cached_property
    def gradient_function(self) -> Callable[[str], Callable[[Arrays, Any], Arrays]]:
        """For an implementation, the jitted gradients as a function of inputs and a cotangent."""

        def gradients(implementation: str, arrays: Arrays, cotangent: jax.Array) -> Arrays:
            function = self.function(implementation)
            return jax.vjp(lambda arrays: function(self.prepared(arrays)), arrays)[1](cotangent)[0]

        return functools.cache(lambda name: jax.jit(functools.partial(gradients, name)))

    def require_memory(self, bytes_per_element: int = 1) -> None:
        """Raises MemoryError, before anything is allocated, if the arrays cannot fit."""
        shapes = (*self.shapes().values(), self.output_type())
        elements = sum(math.prod(each.shape) for each in shapes)
        if hasattr(os, "sysconf"):
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            if elements * bytes_per_element > memory:
                raise MemoryError(
                    f"{self.name!r} has {elements:,} elements, too many for "
                    f"{memory / 2**30:.0f} GiB; give it a smaller batch or size."
                )

    def make_arrays(self, pattern: str) -> dict[str, np.ndarray]:
        """Returns seeded inputs. The second operand is scaled as weights are."""
        self.require_memory()
        source, (first, second) = data.stream(self.seed), self.summed_axes()
        roles: list[Keywords] = [
            {"summed_axis": first},
            {"summed_axis": second, "terms": max(self.terms, 1)},
        ]
        shapes = self.shapes()
        roles += [{}] * (len(shapes) - 2)
        return {
            name: data.make(pattern, shape.shape, shape.dtype.name, source, **role)
            for (name, shape), role in zip(shapes.items(), roles, strict=True)
        }

    def _cotangent_data(self, pattern: str, shape: tuple[int, ...], terms: int) -> np.ndarray:
        """Returns data scaled as weights are, so that the backward sums fit in float16."""
        dtype = self.spec().numerics.out_dtype
        return data.make(pattern, shape, dtype, data.stream(self.seed, 1), terms=terms)

    def with_arrays(self, arrays: Mapping[str, Any]) -> Self:
        """Returns a copy with these inputs added or replaced."""
        result = copy.copy(self)
        object.__setattr__(result, "arrays", self.arrays | dict(arrays))
        return result

    def changed(self, **keys: object) -> Self:
        """Returns a copy with other keys or fields of `numerics`, and no inputs that it lacks."""
        result = dataclasses.replace(self, **self.nested(keys, self.definition()), arrays={})
        dropped = self.shapes().keys() - result.shapes().keys()
        return result.with_arrays({k: v for k, v in self.arrays.items() if k not in dropped})

    @classmethod
    def nested(cls, keys: Keywords, base: Keywords) -> Keywords:
        """Returns `keys`, with any fields of `Numerics` merged into its table, or else `base`'s."""
        return keys

    @classmethod
    def config_keys(cls) -> list[str]:
        """Returns the keys that a config may set."""
        names = (field.name for field in dataclasses.fields(cls))
        return [name for name in names if name not in ("arrays", *cls.UNUSED_KEYS)]

    @classmethod
    def required_keys(cls) -> list[str]:
        fields = dataclasses.fields(cls)
        return [f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING]

    def definition(self) -> Keywords:
        """Returns the keys that decide a result, which are all but `implementations`."""
        names = (field.name for field in dataclasses.fields(self))
        return {
            key: getattr(self, key) for key in names if key not in ("arrays", "implementations")
        }

    def is_default(self, key: str) -> bool:
        field = self.__dataclass_fields__[key]
        default = field.default_factory() if callable(field.default_factory) else field.default
        return getattr(self, key) == default

    def digest(self) -> str:
        """Returns what identifies it in stored results. A new key at its default changes nothing.

        Stored digests include `numerics` even where that is empty.
        """
        keys = self.definition().items()
        given = {key: value for key, value in keys if key == "numerics" or not self.is_default(key)}
        return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:16]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SumProblem[Spec: Any](Problem[Spec]):
    """A problem that sums products: a convolution or a contraction."""

    stride: PerAxis[int] = 1
    padding: PerAxis[str | PerAxis[int]] = "valid"
    dilation: PerAxis[int] = 1
    numerics: str | Keywords = dataclasses.field(default_factory=dict)
    workspace_limit: int | None = None
    allow_tf32: bool | None = None
    workspace_dtype: str | None = None
    atomic_adds: int | None = None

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
        checks.known_keys(value, ["preset", *NUMERICS_KEYS])
        fields = dict(value)
        if isinstance(fields.get("operands"), list):  # TOML has no null.
            fields["operands"] = [None if each == "none" else each for each in fields["operands"]]
        if "preset" in fields:
            return Numerics.preset(fields.pop("preset"), **fields)
        return Numerics(**fields)

    @classmethod
    def nested(cls, keys: Keywords, base: Keywords) -> Keywords:
        table = (base | keys).get("numerics", {})
        if isinstance(table, Numerics):
            table = dataclasses.asdict(table)
        table = table if isinstance(table, dict) else {"preset": table}
        fields = {key: value for key, value in keys.items() if key in NUMERICS_KEYS}
        return {key: keys[key] for key in keys if key not in fields} | {"numerics": table | fields}

    def exact_result(self, chosen: np.ndarray) -> np.ndarray:
        numerics = self.spec().numerics
        if numerics.accumulator not in formats.FORMATS:  # Integers are exact; complex cannot be.
            return super().exact_result(chosen)
        exact = self
        if not numerics.is_portable:
            exact = self.changed(accumulate="exact", checks=["forward"], workspace_limit=None)
        if len(chosen) * self.rows.columns * self.terms <= _FEW_PRODUCTS:
            return exact.oracle(chosen).result()
        with jax.enable_x64(self.needs_x64):
            return exact._compiled_result(chosen)

    def _compiled_result(self, chosen: np.ndarray) -> np.ndarray:
        """Returns these rows from jaxconv's own portable sums."""
        return self.rows.gather(self.function("xla", workspace_limit=None)(self.arrays), chosen)


def shaped(key: str, shape: tuple[int, ...], dtype: object) -> jax.ShapeDtypeStruct:
    """Returns an array's shape and type. An error in the type names the key that gave it."""
    return jax.ShapeDtypeStruct(shape, np.dtype(formats.dtype_name(key, dtype, formats.DTYPES)))


def sizes(key: str, value: object) -> tuple[int, ...]:
    """Returns a key's one size, or list of sizes, as a tuple."""
    values = value if isinstance(value, list | tuple) else [value]
    return tuple(checks.integer(key, size, least=1) for size in values)
