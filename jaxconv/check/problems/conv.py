"""A problem for `conv`, which is a `[[case]]` in a config."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

import jaxconv
from jaxconv.check import exactness, orders, user_function
from jaxconv.check.problems import quantization
from jaxconv.check.problems.base import Arrays, Keywords, PerAxis, SumProblem, shaped, sizes
from jaxconv.check.rows import Rows
from jaxconv.dispatch.implementations import IMPLEMENTATIONS
from jaxconv.ops import call
from jaxconv.ops.quantized.stream import keeps_values
from jaxconv.oracle import activations, rounding, winograd
from jaxconv.oracle.convolution import Convolution
from jaxconv.oracle.likely import Method
from jaxconv.oracle.transposed import convolution_of
from jaxconv.spec import checks, conv_arguments, formats
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.conv_arguments import OpName
from jaxconv.spec.layout import LayoutName, parse_layout

_CHECKS = ("forward", "gradients", "fused", "repeat", "batch", "im2col", "prenorm")
_GEOMETRY_OPTIONS = ("stride", "padding", "padding_mode", "dilation", "layout")
_ORDERED_LIKE = {"residual": "y", "history": "x"}
_PATCH_ELEMENTS = 2**24
PER_CHANNEL = ("snake", "per_channel")  # The `activation` whose alpha is the array "frequency".


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvProblem(SumProblem[ConvSpec]):
    NOUN: ClassVar = "a convolution"
    ARRAYS: ClassVar[tuple[str, ...]] = (
        *("x", "w", "bias", "residual", "gamma", "frequency"),
        *quantization.array_names(*"xwy"),
    )
    CHECKS: ClassVar[tuple[str, ...]] = _CHECKS
    IMPLEMENTATIONS: ClassVar = tuple(IMPLEMENTATIONS)
    OP: ClassVar[OpName] = "conv"

    size: PerAxis[int]
    in_channels: int
    out_channels: int
    kernel: PerAxis[int]
    batch: int = 1
    padding_mode: PerAxis[str] = "zeros"
    groups: int = 1
    layout: LayoutName = "channels_last"
    weight_dtype: str | None = None
    packed: bool = False
    bias: bool | str = False
    residual: bool | str = False
    norm: bool | Keywords = False
    activation: PerAxis[str | float] | None = "none"
    implementations: Sequence[str] = IMPLEMENTATIONS
    samples: int | None = None
    interpret: bool = False
    x_order: str | None = None
    w_order: str | None = None
    y_order: str | None = None
    fft: bool | None = None
    residual_shape: Sequence[int] | None = None

    def __post_init__(self) -> None:
        for key in ("batch", "in_channels", "out_channels", "groups"):
            checks.integer(key, getattr(self, key), least=1)
        if self.samples is not None:
            checks.integer("samples", self.samples, least=0)
        for key in ("packed", "interpret"):
            checks.boolean(key, getattr(self, key))
        if self.fft is not None:
            checks.boolean("fft", self.fft)
        if self.in_channels % self.groups:
            raise ValueError(
                f"groups={self.groups} does not divide in_channels={self.in_channels}; pass a "
                "common divisor of in_channels and out_channels."
            )
        super().__post_init__()
        if "prenorm" in self.checks and self.norm is False:
            raise ValueError("checks has 'prenorm', but norm=false; set norm = true, or drop it.")
        _ = self.orders  # Checks them.

    @property
    def geometry_options(self) -> Keywords:
        return {key: getattr(self, key) for key in _GEOMETRY_OPTIONS}

    @property
    def _has_frequency(self) -> bool:
        return isinstance(self.activation, list | tuple) and tuple(self.activation) == PER_CHANNEL

    @property
    def options(self) -> Keywords:
        """The keyword arguments that are not arrays."""
        activation = "snake" if self._has_frequency else self.activation
        return self.geometry_options | {
            "groups": self.groups,
            "activation": None if activation == "none" else activation,
            "numerics": self.parsed_numerics,
            "workspace_limit": self.workspace_limit,
        }

    @property
    def _norm_table(self) -> Keywords:
        if not isinstance(self.norm, bool | dict):
            raise TypeError(f"norm={self.norm!r}; pass true, or a table of eps, clamp and dtype.")
        table = self.norm if isinstance(self.norm, dict) else {}
        checks.known_keys(table, ("eps", "clamp", "dtype"))
        return {"dtype": self.dtype} | table

    def arguments(self, arrays: Arrays) -> Keywords:
        """Returns the keyword arguments of the function, `explain` and the oracle."""
        arguments = self.with_quantized_operands(arrays) | self.options
        if "gamma" in arrays:
            fields = {key: value for key, value in self._norm_table.items() if key != "dtype"}
            arguments["norm"] = jaxconv.Norm(arguments.pop("gamma"), **fields)
        if "frequency" in arrays:
            arguments["activation"] = "snake", arguments.pop("frequency")
        return arguments

    def _weight_shape(self, kernel: tuple[int, ...]) -> tuple[int, ...]:
        shape = (*kernel, self.in_channels // self.groups, self.out_channels)
        return parse_layout(self.layout).stored_weights(shape)

    def _real_spec(self) -> tuple[ConvSpec, Arrays]:
        shapes = self._operand_shapes("float32", "float32")
        return conv_arguments.BUILDERS[self.OP](
            **shapes, **self.options | {"numerics": jaxconv.Numerics()}
        ), shapes

    def _operand_shapes(self, dtype: str, w_dtype: str) -> Arrays:
        size = sizes("size", self.size)
        if not 1 <= len(size) <= 3:
            raise ValueError(f"size={self.size!r}; pass the sizes of 1 to 3 spatial axes.")
        kernel = sizes("kernel", checks.per_axis("kernel", self.kernel, len(size)))
        layout = parse_layout(self.layout)
        return {
            "x": shaped("dtype", layout.stored((self.batch, *size, self.in_channels)), dtype),
            "w": shaped("weight_dtype", self._weight_shape(kernel), w_dtype),
        }

    def shapes(self) -> Arrays:
        dtype = self.dtype
        shapes = self._operand_shapes(
            dtype, dtype if self.weight_dtype is None else self.weight_dtype
        )
        out_shape = self._real_spec()[0].out_shape
        if self.residual_shape is not None:
            given = sizes("residual_shape", self.residual_shape)
            out_shape = (*[1] * (len(out_shape) - len(given)), *given)
        for key, shape in (("bias", (self.out_channels,)), ("residual", out_shape)):
            if (value := getattr(self, key)) is not False:
                shapes[key] = shaped(key, shape, dtype if value is True else value)
        if self.norm is not False:
            shapes["gamma"] = shaped("norm.dtype", (self.out_channels,), self._norm_table["dtype"])
        if self._has_frequency:
            shapes["frequency"] = shaped("dtype", (self.out_channels,), dtype)
        return self._with_scale_shapes(shapes)

    def _build_spec(self) -> ConvSpec:
        return self._spec_of(self.shapes())

    def _spec_of(self, shapes: Arrays) -> ConvSpec:
        build, arguments = conv_arguments.BUILDERS[self.OP], self.arguments(shapes)
        if not self.has_scales:
            return build(**arguments)
        if self.OP in conv_arguments.STREAM_OPS and not keeps_values(arguments["x"]):
            raise ValueError("quantization varies within a chunk; state the layer as a [[case]].")
        return call.read(build, lambda _, shape: shape, **arguments)[1]

    @property
    def terms(self) -> int:
        return self.spec().geometry.terms

    @property
    def flops(self) -> int:
        return self.spec().geometry.flops

    def summed_axes(self) -> tuple[int | None, int | None]:
        spec = self.spec()
        ndim = spec.geometry.rank + 2
        return spec.layout.data_axes(ndim)[-1], spec.layout.weight_axes(ndim)[-2]

    def prepared(self, arrays: Arrays) -> Arrays:
        if not self.packed:
            return arrays
        return arrays | {"w": jaxconv.pack_weights(arrays["w"], layout=self.layout)}

    @functools.cached_property
    def layout_orders(self) -> dict[str, str]:
        return self._with_orders_of_scales(
            orders.of_layout(parse_layout(self.layout), self.spec().geometry.rank)
        )

    def _with_orders_of_scales(self, usual: dict[str, str]) -> dict[str, str]:
        parts = quantization.array_names(*self.quantized)
        return usual | {name: usual[name[0]] for name in parts}

    @functools.cached_property
    def orders(self) -> dict[str, str]:
        found = {}
        for name, usual in self.layout_orders.items():
            given = getattr(self, key := f"{_ORDERED_LIKE.get(name, name[0])}_order")
            found[name] = usual if given is None else orders.parse(key, given, usual)
        return found

    @property
    def rows(self) -> Rows:
        spec, rank = self.spec(), self.spec().geometry.rank
        spatial = ("position",) if rank == 1 else ("frame", "row", "column")[-rank:]
        names = spec.layout.stored(("batch item", *spatial, "channel"))
        return Rows(spec.out_shape, spec.channel_axis, names)

    def checked_rows(self) -> np.ndarray:
        if self.samples is None:
            return super().checked_rows()
        return self.rows.sample(self.samples, self.seed, 2)

    def oracle(self, chosen: np.ndarray) -> Convolution:
        is_whole = len(chosen) == self.rows.count and self.samples is None
        positions = None if is_whole else self.rows.positions(chosen)
        arguments: Keywords = {"bias": None} | self.arguments(self.arrays)
        return convolution_of(**arguments, positions=positions, op=self.OP, key=self.key)

    def in_parts(self, chosen: np.ndarray) -> list[np.ndarray]:
        return self._split(chosen, len(chosen) * self.terms * self.groups / _PATCH_ELEMENTS)

    def make_cotangent(self, pattern: str, chosen: np.ndarray) -> np.ndarray:
        rows = self.cotangent_data(pattern, (len(chosen), self.out_channels), len(chosen))
        return self.oracle(chosen).scatter(rows)

    @property
    def layer(self) -> "ConvProblem":
        return self

    @property
    def method(self) -> Method:
        return dataclasses.replace(super().method, fft=bool(self.fft))

    @property
    def has_bitwise_epilogue(self) -> bool:
        return self.spec().has_bitwise_epilogue

    def gradient_names(self) -> list[str]:
        is_plain = self.spec().numerics.accumulator != "int32" and not self.has_scales
        return list(self.shapes()) if is_plain else []

    def has_exact_sums(
        self, *, with_epilogue: bool, magnitude: Callable[[], float] | None = None
    ) -> bool:
        spec, arrays, x = self.spec(), self.arrays, self.arrays["x"]
        if self.has_scales:
            return self.sums_integers and self.has_bitwise_epilogue and not with_epilogue
        if winograd.axis_counts(spec) or spec.numerics.accumulator == "int32":
            return False
        x = np.append(x, arrays["history"]) if "history" in arrays else x
        terms: list[exactness.Terms] = [(self.terms, [x, arrays["w"]])]
        if with_epilogue:
            terms += [(1, [arrays[name]]) for name in ("bias", "residual") if name in arrays]
        accumulator, operands = spec.numerics.accumulator, spec.operand_formats
        return exactness.is_exact(
            accumulator, *terms, operand_formats=operands, magnitude=magnitude
        )

    def has_exact_gradients(self, cotangent: np.ndarray) -> bool:
        spec, geometry = self.spec(), self.spec().geometry
        if self.has_scales:
            return False
        scaled = [cotangent, activations.activation_slope(np.array([-1.0, 1.0]), spec.activation)]
        copies = (1 + abs(a.low) + abs(a.high) for a in geometry.axes if a.mode != "zeros")
        sums: list[exactness.Terms] = [
            (geometry.taps * self.out_channels * math.prod(copies), [*scaled, self.arrays["w"]]),
            (len(cotangent), [*scaled, self.arrays["x"]]),
            (cotangent.size if spec.residual_broadcasts else len(cotangent), [*scaled]),
        ]
        is_exact = self.has_bitwise_epilogue and self.has_exact_sums(with_epilogue=False)
        return is_exact and all(
            exactness.is_exact(spec.numerics.accumulator, each) for each in sums
        )

    def _compiled_result(self, chosen: np.ndarray) -> np.ndarray:
        """Computes only these rows: each one's window becomes a batch item with one output."""
        spec, results = self.spec(), []
        bare = spec.numerics.unrounded(formats.widened(spec.numerics.accumulator))
        dtype = formats.widened(spec.operand_formats[0])
        for part in self.in_parts(chosen):
            own = self.oracle(part)
            windows = np.stack([window.astype(dtype) for *_, window in own.windows()], axis=1)
            windows = windows.reshape(len(part), *own.w.shape[:-2], -1)
            sums = jaxconv.conv(windows, own.w, groups=self.groups, numerics=bare)
            results.append(own.result(rounding.widen(sums).reshape(len(part), -1)))
        return np.concatenate(results)

    def _user_keywords(self) -> Keywords:
        """Returns the options with an entry for each axis, so that a user has nothing to parse."""
        axes, norm = self.spec().geometry.axes, self.spec().norm
        return {key: value for key, value in self.options.items() if key != "workspace_limit"} | {
            **({"eps": norm.eps, "clamp": norm.clamp} if norm else {}),
            "stride": tuple(axis.stride for axis in axes),
            "dilation": tuple(axis.dilation for axis in axes),
            "padding": tuple((axis.low, axis.high) for axis in axes),
            "padding_mode": tuple(axis.mode for axis in axes),
            "key": self.key,
        }

    def essential_keywords(self) -> list[str]:
        axes = self.spec().geometry.axes
        needs = {
            "stride": any(axis.stride > 1 for axis in axes),
            "dilation": any(axis.dilation > 1 for axis in axes),
            "padding": any(axis.low or axis.high for axis in axes),
            "padding_mode": any(axis.mode != "zeros" for axis in axes),
            "groups": self.groups > 1,
            "eps": isinstance(self.norm, dict) and "eps" in self.norm,
            "clamp": self._norm_table.get("clamp", False),
            "activation": self.spec().activation is not None,
        }
        return [*list(self.shapes())[2:], *filter(needs.get, needs)]

    def user_arguments(self, arrays: Arrays) -> tuple[Keywords, Keywords]:
        keywords = {"bias": None} | {key: self.to_memory(key, each) for key, each in arrays.items()}
        return {name: keywords.pop(name) for name in "xw"}, keywords | self._user_keywords()

    def _call_user(self, name: str, changes: Keywords, arrays: Arrays) -> Any:
        operands, keywords = self.user_arguments(arrays)
        y = user_function.call(name, operands.values(), keywords | changes)
        return self.from_memory("y", user_function.as_array(name, y))

    def function(self, implementation: str, **changes: Any) -> Callable[[Arrays], Any]:
        if user_function.is_named(implementation):
            return functools.partial(self._call_user, implementation, changes)
        changes = {"key": self.key, "implementation": implementation} | changes
        return lambda arrays: self._call(self.arguments(arrays) | changes)

    def _call(self, arguments: Keywords) -> Any:
        results = getattr(jaxconv, self.OP)(**arguments)
        if "y" not in self.quantized:
            return results
        return (results[0].values, results[1]) if isinstance(results, tuple) else results.values

    def explain(self, implementation: str | None, **changes: Any) -> jaxconv.Explanation:
        shapes = jax.eval_shape(self.prepared, self.shapes()) if self.packed else self.shapes()
        arguments = self.arguments(shapes) | changes
        return jaxconv.explain(**arguments, op=self.OP, implementation=implementation)

    def why_unsupported(self, implementation: str) -> str | None:
        return self.explain(implementation).why_not.get(implementation)
