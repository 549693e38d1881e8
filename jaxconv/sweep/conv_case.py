"""A `[[case]]` of a config: one convolution."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax

import jaxconv
from jaxconv.ops.implementations import IMPLEMENTATIONS
from jaxconv.spec import checks
from jaxconv.spec.conv import ConvSpec, build_conv_spec
from jaxconv.spec.layout import inverse, parse_layout
from jaxconv.sweep.case import Arrays, Case, shaped

_GEOMETRY_OPTIONS = ("stride", "padding", "padding_mode", "dilation", "layout")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvCase(Case):
    CHECKS: ClassVar = ("forward", "gradients", "fused", "repeat", "batch", "im2col")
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
    activation: Any = "none"
    implementations: Any = IMPLEMENTATIONS
    samples: int | None = None
    interpret: bool = False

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

    @property
    def geometry_options(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _GEOMETRY_OPTIONS}

    @property
    def options(self) -> dict[str, Any]:
        """Keyword arguments for `conv` and for the oracle."""
        return self.geometry_options | {
            "groups": self.groups,
            "activation": None if self.activation == "none" else self.activation,
            "numerics": self.parsed_numerics,
            "workspace_limit": self.workspace_limit,
        }

    def shapes(self) -> dict[str, Any]:
        """x, w, and bias and residual if the case has them, in the case's layout."""
        sizes = self.size if isinstance(self.size, list) else [self.size]
        if not 1 <= len(sizes) <= 3:
            raise ValueError(f"size={self.size!r}; pass the sizes of 1 to 3 spatial axes.")
        sizes = [checks.integer("size", size, least=1) for size in sizes]
        taps = checks.per_axis("kernel", self.kernel, len(sizes))
        kernel = [checks.integer("kernel", count, least=1) for count in taps]
        layout, dtype = parse_layout(self.layout), self.dtype
        w_shape = (*kernel, self.in_channels // self.groups, self.out_channels)
        w_dtype = dtype if self.weight_dtype is None else self.weight_dtype
        shapes: dict[str, Any] = {
            "x": shaped("dtype", layout.stored((self.batch, *sizes, self.in_channels)), dtype),
            "w": shaped(
                "weight_dtype",
                tuple(w_shape[axis] for axis in inverse(layout.weight_axes(len(w_shape)))),
                w_dtype,
            ),
        }
        out_shape = build_conv_spec(**shapes, **self.options).out_shape
        for key, shape in (("bias", (self.out_channels,)), ("residual", out_shape)):
            if (value := getattr(self, key)) is not False:
                shapes[key] = shaped(key, shape, dtype if value is True else value)
        return shapes

    def spec(self) -> ConvSpec:
        return build_conv_spec(**self.shapes(), **self.options)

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

    def function(self, implementation: str, **changes: Any) -> Callable[[Arrays], jax.Array]:
        options: Any = self.options | {"key": self.key, "implementation": implementation} | changes
        return lambda arrays: jaxconv.conv(**arrays, **options)

    def why_unsupported(self, implementation: str) -> str | None:
        arrays = jax.eval_shape(self.prepared, self.shapes())
        explanation = jaxconv.explain(**arrays, **self.options, implementation=implementation)
        return explanation.why_not.get(implementation)
