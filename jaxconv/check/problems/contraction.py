"""A problem for `contract`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

import jaxconv
from jaxconv.check import exactness, user_function
from jaxconv.check.problems import quantization
from jaxconv.check.problems.base import Arrays, Keywords, PerAxis, SumProblem, shaped, sizes
from jaxconv.check.rows import Rows
from jaxconv.numerics import activations, arithmetic, epilogue, noise
from jaxconv.ops.arrays import as_operand
from jaxconv.ops.contract import read
from jaxconv.ops.quantized.arguments import as_quantized
from jaxconv.ops.round_to import store
from jaxconv.oracle.contraction import Contraction
from jaxconv.spec import checks, formats
from jaxconv.spec.activation import Activation, parse_activation
from jaxconv.spec.contract import ContractSpec, build_contract_spec, check_scalar
from jaxconv.spec.contract_types import TABLE, WITH_MIXED_FLOATS

_OPTIONS = (
    *("conjugate_a", "conjugate_b", "mirror_a", "mirror_b", "stride", "padding", "dilation"),
    *("packed_int8", "every", "workspace_limit"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ContractionProblem(SumProblem[ContractSpec]):
    NOUN: ClassVar = "a contraction"
    ARRAYS: ClassVar = ("a", "b", "c", "bias", *quantization.array_names(*"aby"))
    CHECKS: ClassVar = ("forward", "gradients", "repeat")
    IMPLEMENTATIONS: ClassVar = ("xla",)
    NOT_FROM_DEFAULTS: ClassVar = ("bias", "activation")

    subscripts: str
    a_shape: Sequence[int]
    b_shape: Sequence[int]
    b_dtype: str | None = None
    alpha: PerAxis[float] = 1
    beta: PerAxis[float] = 0
    conjugate_a: bool = False
    conjugate_b: bool = False
    mirror_a: str = ""
    mirror_b: str = ""
    packed_int8: bool = False
    every: int | None = None
    bias: bool | str = False
    bias_index: str | None = None
    activation: PerAxis[str | float] | None = "none"

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("alpha", "beta"):
            check_scalar(key, self.options[key], self.spec().epilogue_dtype)
        for key in ("bias", "activation"):
            if getattr(self, key) in (False, None, "none"):
                continue
            if self.spec().epilogue_dtype not in formats.FLOAT_DTYPES or self.every is not None:
                raise ValueError(
                    f"{key}={getattr(self, key)!r} is for real floating-point sums without "
                    "`every`; leave it out."
                )
            has_gradient = key == "bias" and not self.spec().numerics.is_portable
            if "gradients" in self.checks and not has_gradient:
                raise ValueError(
                    f"checks has 'gradients', but {key}={getattr(self, key)!r}; drop one, or state "
                    "the GEMM as a [[case]] with kernel = 1."
                )
        if self.bias_index is not None:
            checks.choice("bias_index", self.bias_index, self.spec().sum.y)
        _ = self.shapes(), self.parsed_activation  # Checks them.

    @property
    def parsed_activation(self) -> Activation | None:
        return parse_activation(None if self.activation == "none" else self.activation)

    @property
    def bias_axis(self) -> int:
        """The axis of the output that the bias runs along."""
        if not (labels := self.spec().sum.y):
            raise ValueError(f"bias={self.bias!r} needs an output with an index; use beta.")
        return labels.index(checks.choice("bias_index", self.bias_index or labels[-1], labels))

    @property
    def _bias_shape(self) -> tuple[int, ...]:
        along, sizes = self.bias_axis, enumerate(self.spec().whole_shape)
        return tuple(size if axis == along else 1 for axis, size in sizes)

    @property
    def _spec_options(self) -> Keywords:
        return {key: getattr(self, key) for key in _OPTIONS} | {"numerics": self.parsed_numerics}

    @property
    def options(self) -> Keywords:
        """Keyword arguments for `contract` and for the oracle."""
        scalars = {key: _scalar(key, getattr(self, key)) for key in ("alpha", "beta")}
        return self._spec_options | scalars | {"key": self.key}

    def _operand_shapes(self) -> Arrays:
        return {
            "a": shaped("dtype", _shape("a_shape", self.a_shape), self.dtype),
            "b": shaped("b_dtype", _shape("b_shape", self.b_shape), self.b_dtype or self.dtype),
        }

    def shapes(self) -> Arrays:
        spec = self.spec()
        c = {} if self.options["beta"] == 0 else {"c": shaped("c", *spec.type_of("y"))}
        if self.bias is False:
            return self._with_scale_shapes(self._operand_shapes() | c)
        dtype = spec.numerics.out_dtype if self.bias is True else self.bias
        bias = shaped("bias", (math.prod(self._bias_shape),), dtype)
        return self._with_scale_shapes(self._operand_shapes() | c | {"bias": bias})

    def _build_spec(self) -> ContractSpec:
        given = self.with_quantized_operands(self._with_scale_shapes(self._operand_shapes()))
        requantize, options = (
            given.pop("requantize", None),
            self._spec_options | {"types": WITH_MIXED_FLOATS},
        )
        return read(self.subscripts, given | {"c": None}, lambda _, a: a, requantize, **options)[1]

    def _real_spec(self) -> tuple[ContractSpec, Arrays]:
        shapes = {k: shaped(k, v.shape, "float32") for k, v in self._operand_shapes().items()}
        options: Keywords = self._spec_options | {"numerics": jaxconv.Numerics()}
        return build_contract_spec(self.subscripts, shapes["a"], shapes["b"], **options), shapes

    @property
    def terms(self) -> int:
        return self.spec().sum.terms * (4 if self.packed_int8 else 1)

    @property
    def flops(self) -> int:
        per_term = 8 if self.dtype.startswith("complex") else 2
        return max(per_term * self.terms * math.prod(self.spec().out_shape), 1)

    def summed_axes(self) -> tuple[int | None, int | None]:
        loops = self.spec().sum
        for label in reversed(loops.summed):
            if label in loops.x and label in loops.w:
                return loops.x.index(label), loops.w.index(label)
        return None, None

    @property
    def rows(self) -> Rows:
        labels = self.spec().sum.y if self.every is None else ()
        names = tuple(f"{label} value" for label in labels) or ("element",)
        return Rows(self.spec().out_shape or (1,), None, names)

    def oracle(self, chosen: np.ndarray) -> Contraction:
        arrays = self.with_quantized_operands(self.arrays)
        bias = arrays.pop("bias").reshape(self._bias_shape) if "bias" in arrays else None
        call = Contraction.build(self.subscripts, **arrays, **self.options, types=WITH_MIXED_FLOATS)
        return dataclasses.replace(
            call, chosen=chosen[:, None], bias=bias, activation=self.parsed_activation
        )

    @property
    def _backward_terms(self) -> int:
        return max(self.spec().sum.producing(name).terms for name in "xw")

    def make_cotangent(self, pattern: str, chosen: np.ndarray) -> np.ndarray:
        return self.cotangent_data(pattern, self.spec().out_shape, self._backward_terms)

    @property
    def sums_products(self) -> bool:
        return self.terms > 0 and self.options["alpha"] != 0

    @property
    def has_bitwise_epilogue(self) -> bool:
        spec, activation = self.spec(), self.parsed_activation
        return not activation or activation.is_bitwise(
            spec.numerics.is_portable, spec.epilogue_dtype
        )

    def has_exact_sums(
        self, *, with_epilogue: bool, magnitude: Callable[[], float] | None = None
    ) -> bool:
        arrays, options, accumulator = self.arrays, self.options, self.spec().numerics.accumulator
        if self.has_scales:
            is_plain = not (with_epilogue or "c" in arrays or "bias" in arrays)
            return is_plain and self.sums_integers and self.has_bitwise_epilogue
        if accumulator == "int32":
            return False
        terms: list[exactness.Terms] = [(self.terms, [arrays["a"], arrays["b"]])]
        if with_epilogue or accumulator.startswith("complex"):  # A complex product may use an FMA.
            terms[0][1].append(options["alpha"])
            if "c" in arrays:
                terms.append((1, [arrays["c"], options["beta"]]))
            if "bias" in arrays:
                terms.append((1, [arrays["bias"]]))
        operands = self.spec().operand_formats
        return exactness.is_exact(
            accumulator, *terms, operand_formats=operands, magnitude=magnitude
        )

    def has_exact_gradients(self, cotangent: np.ndarray) -> bool:
        alpha, beta = self.options["alpha"], self.options["beta"]
        sums = [(self._backward_terms, [cotangent, alpha, self.arrays[name]]) for name in "ab"]
        return not self.has_scales and all(
            exactness.is_exact(self.spec().numerics.accumulator, each)
            for each in (
                *sums,
                (1, [cotangent, beta]),
                (cotangent.size * bool(self.bias), [cotangent]),
            )
        )

    def _compiled_result(self, chosen: np.ndarray) -> np.ndarray:
        if not self._is_one_call:
            return super()._compiled_result(chosen)
        step = max(int(np.gcd.reduce(chosen)), 1)
        every = step * (self.every or 1)
        call = self.function("xla", every=every if every > 1 else None, workspace_limit=None)
        return np.asarray(call(self.arrays)).ravel()[chosen[:, None] // step]

    def essential_keywords(self) -> list[str]:
        keys = [
            key for key in (*_OPTIONS, "alpha", "beta", "activation") if key != "workspace_limit"
        ]
        if self.bias is not False and self.bias_axis < len(self.spec().whole_shape) - 1:
            keys.append("bias_index")
        return [*list(self.shapes())[2:], *(k for k in keys if not self.is_default(k))]

    def function(self, implementation: str, **changes: Any) -> Callable[[Arrays], Any]:
        options = self.options | changes
        if user_function.is_named(implementation):
            return functools.partial(self._call_user, implementation, changes)
        if self.has_scales:
            return functools.partial(self._contract_with_scales, options)
        if self._is_one_call:
            return lambda arrays: jaxconv.contract(self.subscripts, **arrays, **options)
        return functools.partial(self._contract_then_finish, options)

    def gradient_names(self) -> list[str]:
        spec = self.spec()
        is_plain = not (spec.sum.rules or any(spec.conjugate) or self.parsed_activation)
        if not (is_plain and self.sums_products and self.every is None) or self.has_scales:
            return []
        return (
            [] if spec.numerics.accumulator == "int32" else [n for n in self.shapes() if n != "c"]
        )

    def user_arguments(self, arrays: Arrays) -> tuple[Keywords, Keywords]:
        operands = {"subscripts": self.subscripts, "a": arrays["a"], "b": arrays["b"]}
        return operands, self.options | {
            **{name: arrays[name] for name in arrays.keys() & quantization.array_names(*"aby")},
            "c": arrays.get("c"),
            "bias": arrays.get("bias"),
            "bias_index": self.bias_index,
            "activation": None if self.activation == "none" else self.activation,
        }

    def _call_user(self, name: str, changes: Keywords, arrays: Arrays) -> Any:
        operands, keywords = self.user_arguments(arrays)
        y = user_function.call(name, operands.values(), keywords | changes)
        return user_function.as_array(name, y)

    @property
    def _is_one_call(self) -> bool:
        """Whether `contract` takes it as it is."""
        spec = self.spec()
        types = spec.x_dtype, spec.w_dtype, spec.numerics.accumulator, spec.numerics.out_dtype
        is_fused = self.bias is not False or self.parsed_activation
        return not is_fused and any(
            row.takes(*map(formats.read_as, (*types, types[-1]))) for row in TABLE
        )

    def _contract_with_scales(self, options: Keywords, arrays: Arrays) -> jax.Array:
        given = self.with_quantized_operands(arrays)
        if self.bias is False and not self.parsed_activation:
            y = jaxconv.contract(self.subscripts, **given, **options)
            return y.values if "y" in self.quantized else y
        numerics, wide = options["numerics"], self.spec().epilogue_dtype
        bias, requantize = given.pop("bias", None), given.pop("requantize", None)
        bare = options | {"numerics": numerics.unrounded(wide)}
        if self.sums_integers and not any(
            name.endswith("scale") and name[0] != "y" for name in arrays
        ):
            given["a"] = dataclasses.replace(as_quantized(given["a"]), scale=np.float32(1))
        z = self._with_bias_and_activation(jaxconv.contract(self.subscripts, **given, **bare), bias)
        if requantize is None:
            return store(
                z,
                jnp.asarray(self.key) if numerics.rounding == "stochastic" else None,
                self.spec().numerics,
            )
        recipe, scale, zero_point = requantize
        how = {"rounding": numerics.rounding, "key": self.key}
        return jaxconv.quantize(z, recipe, scale=scale, zero_point=zero_point, **how).values

    def _with_bias_and_activation(self, z: jax.Array, bias: jax.Array | None) -> jax.Array:
        ops = arithmetic.for_numerics(self.spec().numerics)
        if bias is not None:
            wide = ops.convert_tangent(jnp.asarray(bias), z.dtype.name)
            z = ops.add(z, wide.reshape(self._bias_shape))
        return activations.activate(z, self.parsed_activation, ops)

    def _contract_then_finish(self, options: Keywords, arrays: Arrays) -> jax.Array:
        """Contracts to the epilogue's type, adds the bias, applies the activation, and stores."""
        spec, wide = self.spec(), self.spec().epilogue_dtype
        numerics = options["numerics"].resolved(spec.x_dtype, spec.w_dtype)
        ops = arithmetic.for_numerics(numerics)
        arrays = {
            name: ops.convert_tangent(as_operand(name, each), wide)
            if name not in ("a", "b") or spec.numerics.accumulator == wide
            else each
            for name, each in arrays.items()
        }
        bias = arrays.pop("bias", None)
        bare = options | {"numerics": numerics.unrounded(wide)}
        z = self._with_bias_and_activation(
            jaxconv.contract(self.subscripts, **arrays, **bare), bias
        )
        bits = None
        if numerics.rounding == "stochastic":
            bits = noise.for_array(jnp.asarray(self.key), spec.whole_shape)
            bits = bits.ravel()[:: options["every"]] if bits is not None and z.ndim == 1 else bits
        return epilogue.straight_through_store(z, bits, spec.numerics)


def _shape(key: str, value: object) -> tuple[int, ...]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{key}={value!r}; pass a list with the size of each axis.")
    return sizes(key, value)


def _scalar(key: str, value: object) -> complex:
    """Returns alpha or beta. TOML has no complex numbers, so they are [real, imaginary]."""
    match value:
        case [real, imaginary] if checks.is_finite(real) and checks.is_finite(imaginary):
            return complex(real, imaginary)
        case int() | float() | complex() if checks.is_finite(abs(value)):
            return value
    raise TypeError(f"{key}={value!r:.60}; pass a finite number, or [real, imaginary].")
