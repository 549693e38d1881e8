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

from jaxconv.check import data, exact_data, orders, user_function
from jaxconv.check.problems import quantization
from jaxconv.check.problems.quantization import Stated
from jaxconv.check.rows import Rows
from jaxconv.ops.quantized.arguments import as_quantized, multiplied_as, summed_formats
from jaxconv.oracle import rounding
from jaxconv.oracle.epilogues import Oracle
from jaxconv.oracle.likely import Method
from jaxconv.spec import checks, formats
from jaxconv.spec.accumulate import tensor_cores
from jaxconv.spec.numerics import PRESETS, Numerics, RoundingName, has_recipes, mode_of
from jaxconv.spec.quantization.axes import axes_of

type Arrays = dict[str, Any]  # NumPy or JAX arrays, tracers or shapes, by argument name.
type Keywords = dict[str, Any]
type PerAxis[T] = T | Sequence[T]
NUMERICS_KEYS = tuple(field.name for field in dataclasses.fields(Numerics))
# Up to this many products, the oracle's Python integers are quicker than compiling.
_FEW_PRODUCTS = 2**18
# Beyond these a check takes minutes, so by default it is of a sample.
_MOST_PRODUCTS, _MOST_ELEMENTS = 2**33, 2**24
_PART_ELEMENTS = 2**19
_DECLARATIONS = ("workspace_dtype", "allow_tf32", "fft", "gpu")
# Up to this length, the error bound on normal data is under a tenth of one term.
_MOST_NORMAL_TERMS = 2**10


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
    NOT_FROM_DEFAULTS: ClassVar[tuple[str, ...]] = ()  # Keys that `[defaults]` does not set for it.
    IS_COMPILED: ClassVar = False  # Whether `exact_result` may use jaxconv's own exact sums.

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
            ("patterns", (*data.PATTERNS, data.EXACT_SUMS)),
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
        for key in ("rtol", "atol"):
            value = getattr(self, key)
            if value is not None and not (checks.is_finite(value) and value >= 0):
                raise ValueError(f"{key}={value!r:.60}; pass a finite number of at least 0.")
        if self.gradients is not None:
            if not isinstance(self.gradients, list | tuple) or not self.gradients:
                raise TypeError(f"gradients={self.gradients!r}; pass a list, such as ['x', 'w'].")
            for name in self.gradients:
                checks.choice("gradients", name, list(self.shapes()))
        numerics = self.spec().numerics
        dtypes = {each.dtype.name for each in (*self.shapes().values(), self.output_type())}
        if "gradients" in self.checks and (narrow := dtypes & formats.READ_AS.keys()):
            raise ValueError(f"checks has 'gradients', which {min(narrow)} cannot hold; drop it.")
        if numerics.accumulator == "int32":
            if unsuited := {"gradients", "im2col"} & {*self.checks}:
                raise ValueError(
                    f"checks has {min(unsuited)!r}, which is not for integers; drop it."
                )
        elif not (numerics.is_portable or self.is_bitwise) and (
            extreme := {*data.EXTREME_PATTERNS} & {*self.patterns}
        ):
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
    def essential_keywords(self) -> list[str]:
        """Returns what a user's function must take, or it would compute something else."""

    # What a kind of problem may refine.

    def summed_axes(self) -> tuple[int | None, int | None]:
        """Returns an axis of each operand along which their elements are paired and summed."""
        return None, None

    def make_cotangent(self, pattern: str, chosen: np.ndarray) -> np.ndarray:
        """Returns seeded data like the output, which is zero outside these rows."""
        return self.cotangent_data(pattern, self.spec().out_shape, self.rows.count)

    @property
    def layer(self) -> Any:
        """The `ConvProblem` that this is, or is a gradient of, or else None."""
        return None

    @property
    def quantized(self) -> dict[str, Stated]:
        """How each of its operands and its result is quantised, for those that are."""
        return {}

    @property
    def has_scales(self) -> bool:
        """Whether it has quantised arrays, or numerics that quantise."""
        return False

    @property
    def sums_products(self) -> bool:
        """Whether its oracle has `terms`."""
        return False

    @property
    def adds_directly(self) -> bool:
        """Whether its sums are real, and their products are just added, in any order."""
        return False

    @property
    def operand_names(self) -> tuple[str, ...]:
        """The two arrays whose elements are multiplied, if there are such."""
        return tuple(self.shapes())[:2] if self.sums_products else ()

    @property
    def operand_formats(self) -> tuple[str, ...]:
        return ()

    @property
    def summed_formats(self) -> tuple[str, ...]:
        """The formats that are multiplied, once any scales inside the sums have been applied."""
        return self.operand_formats

    @property
    def sums_integers(self) -> bool:
        return bool(self.summed_formats) and all(map(formats.is_integer, self.summed_formats))

    @property
    def unit_formats(self) -> tuple[str, ...]:
        """The formats that a tensor core would be given."""
        return self.operand_formats

    @property
    def method(self) -> Method:
        """What the kernel's author has declared about its sums."""
        return Method()

    @property
    def allows_tf32(self) -> bool:
        return False

    @property
    def has_bitwise_epilogue(self) -> bool:
        """Whether the same sums always give the same output."""
        return True

    @property
    def is_bitwise(self) -> bool:
        """Whether the output has the same bits on every backend, for any data."""
        return self.spec().is_bitwise and self.has_bitwise_epilogue

    def has_exact_sums(
        self, *, with_epilogue: bool, magnitude: Callable[[], float] | None = None
    ) -> bool:
        """Returns whether, on these arrays, every order of summation gives the same sums.

        With the epilogue, that must hold even if a kernel folds it into the sum, as by starting
        from the bias. `magnitude` is as for `exactness.is_exact`.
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
        return self._split(chosen, 1)

    def oracles(self, parts: list[np.ndarray]) -> list[Any]:
        return [self.oracle(part) for part in parts]

    @property
    def layout_orders(self) -> dict[str, str]:
        """The axis order of each array that has one, as jaxconv takes or returns it."""
        return {}

    @property
    def orders(self) -> dict[str, str]:
        """The axis order of those arrays in files, and for a user's function."""
        return {}

    def as_case(self) -> "Problem":
        """Returns the case of a config that states this problem."""
        return self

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
        y, spec = self.quantized.get("y"), self.spec()
        return shaped("out_dtype", spec.out_shape, y.recipe.dtype if y else spec.numerics.out_dtype)

    @property
    def needs_x64(self) -> bool:
        dtypes = {each.dtype.name for each in (*self.shapes().values(), self.output_type())}
        return bool({*dtypes, self.spec().epilogue_dtype} & {"float64", "complex128"})

    def _split(self, chosen: np.ndarray, least_parts: float) -> list[np.ndarray]:
        parts = math.ceil(max(least_parts, len(chosen) * self.rows.columns / _PART_ELEMENTS))
        return np.array_split(chosen, max(min(parts, len(chosen)), 1))

    def to_memory(self, name: str, array: Any) -> Any:
        """Returns an array with its axes in the order of `orders`."""
        if name not in self.orders:
            return array
        return orders.moved(array, self.layout_orders[name], self.orders[name])

    def from_memory(self, name: str, array: Any) -> Any:
        if name not in self.orders or array.ndim != len(self.orders[name]):
            return array  # The judge reports a wrong number of axes.
        return orders.moved(array, self.orders[name], self.layout_orders[name])

    def user_arguments(self, arrays: Arrays) -> tuple[Keywords, Keywords]:
        """Returns the positional arguments of a user's function, by name, and its keywords."""
        raise NotImplementedError(f"{self.NOUN} has no backward kernel")

    def gradient_names(self) -> list[str]:
        """Returns the arrays whose gradients a `GradientProblem` can be about."""
        return []

    def sampled_rows(self, samples: int | None = None) -> np.ndarray:
        """Returns about this many rows. By default it is all of them, if that is quick."""
        rows = self.rows
        if samples is None:
            most = min(_MOST_PRODUCTS // max(self.terms, 1), _MOST_ELEMENTS) // rows.columns
            samples = rows.count if rows.count <= most else most // 4
        return np.arange(rows.count) if samples >= rows.count else rows.sample(samples)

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

    def with_pattern(self, pattern: str | None) -> Self:
        """Returns a copy with just this pattern. By default, long sums get data that is exact."""
        is_plain = self.adds_directly and (self.rtol, self.atol) == (None, None)
        is_long = self.terms > _MOST_NORMAL_TERMS
        pattern = pattern or (data.EXACT_SUMS if is_plain and is_long else "normal")
        return dataclasses.replace(self, patterns=[pattern])

    def make_arrays(self, pattern: str) -> dict[str, np.ndarray]:
        """Returns seeded inputs. The second operand is scaled as weights are."""
        self.require_memory()
        shapes, operands = self.shapes(), self.operand_formats
        if pattern == data.EXACT_SUMS:
            if operands and {*operands} <= formats.FORMATS.keys() and not self.has_scales:
                return self._exact_arrays(shapes, operands)
            is_plain = operands and not self.has_scales
            pattern = "dyadic" if is_plain else "normal"  # Integers and complex numbers, or no sum.
        if not self.quantized:
            return self._patterned(pattern, shapes)
        parts = quantization.array_names(*self.quantized)
        real = {k: shaped(k, v.shape, "float32") for k, v in shapes.items() if k not in parts}
        terms, source = max(self.terms, 1), data.stream(self.seed, 3)
        return quantization.made(
            self._patterned(pattern, real), shapes, self.quantized, terms, source
        )

    def _patterned(self, pattern: str, shapes: Arrays) -> dict[str, np.ndarray]:
        source, (first, second) = data.stream(self.seed), self.summed_axes()
        roles: list[Keywords] = [
            {"summed_axis": first},
            {"summed_axis": second, "terms": max(self.terms, 1)},
            *[{}] * len(shapes),
        ]
        return {
            name: data.make(pattern, shape.shape, shape.dtype.name, source, **role)
            for (name, shape), role in zip(shapes.items(), roles, strict=False)
        }

    def _exact_arrays(self, shapes: Arrays, operands: tuple[str, ...]) -> dict[str, np.ndarray]:
        stored = (each.dtype.name for each in shapes.values())
        are_rounded = tuple(name != dtype for name, dtype in zip(operands, stored, strict=False))
        if self.allows_tf32:  # Then a kernel gives the same sums, whether or not it rounds.
            operands = tuple("tf32" if name == "float32" else name for name in operands)
        wide, source = formats.widened(self.spec().numerics.accumulator), data.stream(self.seed)
        axes = self.summed_axes()
        return exact_data.make(shapes, self.terms, axes, operands, are_rounded, wide, source)

    def cotangent_data(self, pattern: str, shape: tuple[int, ...], terms: int) -> np.ndarray:
        """Returns data scaled as weights are, so that the backward sums fit in float16."""
        dtype = self.spec().numerics.out_dtype
        pattern = "dyadic" if pattern == data.EXACT_SUMS else pattern
        return data.make(pattern, shape, dtype, data.stream(self.seed, 1), terms=terms)

    @np.errstate(all="ignore")
    def with_rounded_operands(self, name: str, mode: RoundingName, nudge: float = 1.0) -> Self:
        """Returns a copy whose operands have been scaled by `nudge`, and rounded to a format."""
        operands = {key: self.arrays[key] for key in self.operand_names}
        return self.with_arrays(
            {
                key: rounding.round_to(rounding.widen(each) * nudge, name, mode).astype(each.dtype)
                for key, each in operands.items()
            }
        )

    def with_tf32_operands(self) -> list[Self]:
        """Returns copies rounded to nearest, as NVIDIA does with ties away, and toward zero."""
        ways: list[tuple[RoundingName, float]] = [("nearest", 1), ("nearest", 1 + 2.0**-40)]
        return [self.with_rounded_operands("tf32", *way) for way in (*ways, ("toward_zero", 1))]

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
    def default_keys(cls) -> list[str]:
        """Returns the keys that it takes from a config's `[defaults]`."""
        return [key for key in cls.config_keys() if key not in cls.NOT_FROM_DEFAULTS]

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

    IS_COMPILED: ClassVar = True

    stride: PerAxis[int] = 1
    padding: PerAxis[str | PerAxis[int]] = "valid"
    dilation: PerAxis[int] = 1
    numerics: str | Keywords = dataclasses.field(default_factory=dict)
    workspace_limit: int | None = None
    allow_tf32: bool | None = None
    workspace_dtype: str | None = None
    atomic_adds: int | None = None
    gpu: str | None = None
    quantization: str | Keywords | None = None
    weight_quantization: str | Keywords | None = None
    out_quantization: str | Keywords | None = None

    def __post_init__(self) -> None:
        if self.gpu is not None:
            checks.choice("gpu", self.gpu, tensor_cores.GPUS)
        super().__post_init__()
        checks.optional_integer("atomic_adds", self.atomic_adds, least=0)
        if self.allow_tf32 is not None:
            checks.boolean("allow_tf32", self.allow_tf32)
        if self.workspace_dtype is not None:
            checks.choice("workspace_dtype", self.workspace_dtype, formats.FORMATS)
        elif self.atomic_adds:
            raise ValueError(
                f"atomic_adds={self.atomic_adds} counts additions in the workspace's type; set "
                "workspace_dtype too. Additions in the accumulator's type need no declaration."
            )
        declared = [key for key in _DECLARATIONS if getattr(self, key, None)]
        if declared and (self.spec().numerics.has_one_sum or self.sums_integers):
            key = declared[0]
            raise ValueError(
                f"{key}={getattr(self, key)!r}, but these sums have one right value; leave it out, "
                "or use floats with accumulate='fast'."
            )
        _ = self.method  # Checks that the GPU has these formats.
        if self.has_scales:
            self._check_options_with_scales()

    def _check_options_with_scales(self) -> None:
        is_smooth = getattr(self, "norm", False) or getattr(self, "activation", None) not in (
            None,
            "none",
        )
        has_gradients = not self.quantized and (self.spec().numerics.is_portable or not is_smooth)
        if unsuited := {*self.checks} - {"forward", "repeat", "gradients" if has_gradients else ""}:
            raise ValueError(
                f"checks has {min(unsuited)!r}, but the problem has scales; drop it. 'gradients' "
                "needs recipes in numerics, and with fast sums no norm or activation."
            )
        for key in ("packed", "chunks", "allow_tf32", "fft"):
            if value := getattr(self, key, None):
                raise ValueError(
                    f"{key}={value!r} does not apply to a problem with scales; drop it."
                )

    @abc.abstractmethod
    def _real_spec(self) -> tuple[Spec, Arrays]:
        """Returns the spec for float32 operands with no other arrays, and those operands."""

    @functools.cached_property
    def quantized(self) -> dict[str, Stated]:
        keys = {key: getattr(self, key) for key in quantization.KEYS}
        if all(value is None for value in keys.values()):
            return {}
        spec, operands = self._real_spec()
        shapes = [*(each.shape for each in operands.values()), spec.out_shape]
        found = {}
        for (key, value), role, name, shape in zip(
            keys.items(), (*operands, "y"), "xwy", shapes, strict=True
        ):
            if value is not None:
                if shape != spec.type_of(name)[0]:
                    raise ValueError(
                        f"{key} is set, but {role} broadcasts; drop its axes of size 1."
                    )
                found[role] = Stated.parse(key, value, role, shape, axes_of(spec, name))
        return found

    @property
    def has_scales(self) -> bool:
        return bool(self.quantized) or has_recipes(self.parsed_numerics)

    def _with_scale_shapes(self, shapes: Arrays) -> Arrays:
        """Returns the shapes with the types of quantised values, and their scales at the end."""
        for own in self.quantized.values():
            shapes = shapes | own.shapes()
        return shapes

    def with_quantized_operands(self, arrays: Arrays) -> Keywords:
        """Returns the arrays as the functions take them: as `Quantized`, with any `requantize`."""
        parts = quantization.array_names(*self.quantized)
        found = {name: each for name, each in arrays.items() if name not in parts}
        for role, own in self.quantized.items():
            if role == "y":
                found["requantize"] = own.requantize(arrays)
            for name in found.keys() & ({role, "history"} if role == "x" else {role}):
                found[name] = own.joined(found[name], arrays)
        return found

    @functools.cached_property
    def summed_formats(self) -> tuple[str, ...]:
        if not self.has_scales or self.spec().numerics.accumulator == "int32":
            return self.operand_formats
        given = self.with_quantized_operands(self.shapes())
        x, w = (as_quantized(given[name]) for name in self.operand_names)
        return summed_formats({"x": x, "w": w}, self.spec())

    @property
    def sums_products(self) -> bool:
        return True

    @property
    def operand_formats(self) -> tuple[str, ...]:
        return self.spec().operand_formats if self.sums_products else ()

    @property
    def method(self) -> Method:
        method, spec = Method(self.workspace_dtype, self.atomic_adds or 0), self.spec()
        if self.gpu is None:
            return method
        accumulator = self._unit_accumulator or spec.numerics.accumulator
        unit = tensor_cores.unit_for(self.gpu, self.unit_formats, accumulator)
        return dataclasses.replace(method, unit=unit)

    @property
    def unit_formats(self) -> tuple[str, ...]:
        if self.has_scales:
            return multiplied_as(self.summed_formats)
        pairs = zip(self.spec().numerics.operands, self.spec().operand_formats, strict=True)
        return tuple(asked or format for asked, format in pairs)

    @property
    def _unit_accumulator(self) -> str | None:
        """A half-precision accumulator of the `gpu`'s, which fast sums could not have."""
        asked = self.numerics.get("accumulator") if isinstance(self.numerics, dict) else None
        if self.gpu is None or asked is None:
            return None
        name = formats.dtype_name("accumulator", asked, formats.DTYPES)
        return name if name in formats.HALF_DTYPES else None

    @property
    def allows_tf32(self) -> bool:
        is_allowed = bool(self.allow_tf32 or self.gpu) and not self.has_scales
        return is_allowed and "float32" in self.operand_formats

    @property
    def adds_directly(self) -> bool:
        numerics = self.spec().numerics
        is_plain = not (numerics.is_portable or mode_of(numerics).allows_winograd)
        is_real = self.sums_products and numerics.accumulator in formats.FORMATS
        return is_plain and is_real and not self.has_scales and self.method.keeps_exact_sums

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
        fields: Keywords = value | ({"accumulator": None} if self._unit_accumulator else {})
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
            plain = dict.fromkeys(key for key in _DECLARATIONS if hasattr(self, key))
            plain |= {"atomic_adds": None, "workspace_limit": None}
            wide = numerics.accumulator
            exact = self.changed(accumulate="exact", accumulator=wide, checks=["forward"], **plain)
        if len(chosen) * self.rows.columns * self.terms <= _FEW_PRODUCTS:
            return exact.oracle(chosen).result()
        with jax.enable_x64(self.needs_x64):
            if self.has_scales:  # A scale may depend on any row.
                return SumProblem._compiled_result(exact, chosen)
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
