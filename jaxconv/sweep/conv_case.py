"""A `[[case]]` of a config: one convolution."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np

import jaxconv
from jaxconv.dispatch.implementations import IMPLEMENTATIONS
from jaxconv.spec import checks, conv_arguments
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.layout import parse_layout
from jaxconv.sweep import user_function
from jaxconv.sweep.case import Arrays, SumCase, shaped
from jaxconv.verify import orders
from jaxconv.verify.subject import ConvSubject

_CHECKS = ("forward", "gradients", "fused", "repeat", "batch", "im2col", "prenorm")
_GEOMETRY_OPTIONS = ("stride", "padding", "padding_mode", "dilation", "layout")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvCase(SumCase):
    CHECKS: ClassVar[tuple[str, ...]] = _CHECKS
    OP: ClassVar = "conv"
    IMPLEMENTATIONS: ClassVar = tuple(IMPLEMENTATIONS)

    size: Any
    in_channels: int
    out_channels: int
    kernel: Any
    batch: int = 1
    padding_mode: Any = "zeros"
    groups: int = 1
    layout: str = "channels_last"
    weight_dtype: str | None = None
    packed: bool = False
    bias: bool | str = False
    residual: bool | str = False
    norm: Any = False
    activation: Any = "none"
    implementations: Any = IMPLEMENTATIONS
    samples: int | None = None
    interpret: bool = False
    x_order: str | None = None
    w_order: str | None = None
    y_order: str | None = None

    def __post_init__(self) -> None:
        for key in ("batch", "in_channels", "out_channels", "groups"):
            checks.integer(key, getattr(self, key), least=1)
        if self.samples is not None:
            checks.integer("samples", self.samples, least=0)
        for key in ("packed", "interpret"):
            checks.boolean(key, getattr(self, key))
        if self.in_channels % self.groups:
            raise ValueError(
                f"groups={self.groups} does not divide in_channels={self.in_channels}; pass a "
                "common divisor of in_channels and out_channels."
            )
        super().__post_init__()
        if "prenorm" in self.checks and self.norm is False:
            raise ValueError("checks has 'prenorm', but norm=false; set norm = true, or drop it.")
        for name in "xwy":
            self._order(name)

    @property
    def geometry_options(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _GEOMETRY_OPTIONS}

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that are not arrays."""
        return self.geometry_options | {
            "groups": self.groups,
            "activation": None if self.activation == "none" else self.activation,
            "numerics": self.parsed_numerics,
            "workspace_limit": self.workspace_limit,
        }

    @property
    def _norm_table(self) -> dict[str, Any]:
        if not isinstance(self.norm, bool | dict):
            raise TypeError(f"norm={self.norm!r}; pass true, or a table of eps, clamp and dtype.")
        table = self.norm if isinstance(self.norm, dict) else {}
        checks.known_keys(table, ("eps", "clamp", "dtype"))
        return {"dtype": self.dtype} | table

    def arguments(self, arrays: Arrays) -> dict[str, Any]:
        """Keyword arguments for the function, `explain` and the oracle. A gamma brings the norm."""
        arguments = arrays | self.options
        if "gamma" in arrays:
            fields = {key: value for key, value in self._norm_table.items() if key != "dtype"}
            arguments["norm"] = jaxconv.Norm(arguments.pop("gamma"), **fields)
        return arguments

    def _weight_shape(self, kernel: list[int]) -> tuple[int, ...]:
        shape = (*kernel, self.in_channels // self.groups, self.out_channels)
        return parse_layout(self.layout).stored_weights(shape)

    def shapes(self) -> dict[str, Any]:
        """x, w, and any bias, residual and gamma, in the case's layout."""
        sizes = self.size if isinstance(self.size, list) else [self.size]
        if not 1 <= len(sizes) <= 3:
            raise ValueError(f"size={self.size!r}; pass the sizes of 1 to 3 spatial axes.")
        sizes = [checks.integer("size", size, least=1) for size in sizes]
        taps = checks.per_axis("kernel", self.kernel, len(sizes))
        kernel = [checks.integer("kernel", count, least=1) for count in taps]
        layout, dtype = parse_layout(self.layout), self.dtype
        w_dtype = dtype if self.weight_dtype is None else self.weight_dtype
        shapes: dict[str, Any] = {
            "x": shaped("dtype", layout.stored((self.batch, *sizes, self.in_channels)), dtype),
            "w": shaped("weight_dtype", self._weight_shape(kernel), w_dtype),
        }
        out_shape = conv_arguments.BUILDERS[self.OP](**shapes, **self.options).out_shape
        for key, shape in (("bias", (self.out_channels,)), ("residual", out_shape)):
            if (value := getattr(self, key)) is not False:
                shapes[key] = shaped(key, shape, dtype if value is True else value)
        if self.norm is not False:
            shapes["gamma"] = shaped("norm.dtype", (self.out_channels,), self._norm_table["dtype"])
        return shapes

    def spec(self) -> ConvSpec:
        return conv_arguments.BUILDERS[self.OP](**self.arguments(self.shapes()))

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
    def _layout_orders(self) -> dict[str, str]:
        return orders.of_layout(parse_layout(self.layout), self.spec().geometry.rank)

    def _order(self, name: str) -> str:
        key, usual = f"{'y' if name == 'residual' else name}_order", self._layout_orders[name]
        return usual if getattr(self, key) is None else orders.parse(key, getattr(self, key), usual)

    @property
    def orders(self) -> dict[str, str]:
        return {name: self._order(name) for name in self._layout_orders}

    def to_memory(self, name: str, array: Any) -> Any:
        if name not in self._layout_orders:
            return array
        return orders.moved(array, self._layout_orders[name], self._order(name))

    def from_memory(self, name: str, array: Any) -> Any:
        """An array with too few or too many axes is left for a check to report."""
        if name not in self._layout_orders or array.ndim != len(self._order(name)):
            return array
        return orders.moved(array, self._order(name), self._layout_orders[name])

    @property
    def can_be_verified(self) -> bool:
        return self.OP == "conv" and self.norm is False

    def subject(self, arrays: Arrays, output: np.ndarray) -> ConvSubject:
        return ConvSubject(arrays, self.options | {"key": self.key}, output, self.orders)

    def _user_keywords(self) -> dict[str, Any]:
        """Each in one form, so that a user's function has nothing to parse."""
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
            "activation": self.activation != "none",
        }
        return [*list(self.shapes())[2:], *filter(needs.get, needs)]

    def _call_user(self, name: str, changes: dict[str, Any], arrays: Arrays) -> Any:
        keywords = {"bias": None} | {key: self.to_memory(key, each) for key, each in arrays.items()}
        operands = keywords.pop("x"), keywords.pop("w")
        y = user_function.call(name, operands, keywords | self._user_keywords() | changes)
        return self.from_memory("y", y)

    def function(self, implementation: str, **changes: Any) -> Callable[[Arrays], Any]:
        if user_function.is_named(implementation):
            return functools.partial(self._call_user, implementation, changes)
        changes = {"key": self.key, "implementation": implementation} | changes
        return lambda arrays: self._call(self.arguments(arrays) | changes)

    def _call(self, arguments: dict[str, Any]) -> Any:
        return getattr(jaxconv, self.OP)(**arguments)

    def explain(self, implementation: str | None, **changes: Any) -> jaxconv.Explanation:
        arguments = self.arguments(jax.eval_shape(self.prepared, self.shapes())) | changes
        return jaxconv.explain(**arguments, op=self.OP, implementation=implementation)

    def why_unsupported(self, implementation: str) -> str | None:
        if user_function.is_named(implementation):
            if self.packed:
                return "only jaxconv reads packed weights"
            return super().why_unsupported(implementation)
        return self.explain(implementation).why_not.get(implementation)
