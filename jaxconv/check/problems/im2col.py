"""A problem for `im2col`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np

import jaxconv
from jaxconv.check.problems import quantization
from jaxconv.check.problems.base import Arrays, Keywords
from jaxconv.check.problems.conv import ConvProblem
from jaxconv.check.rows import Rows
from jaxconv.oracle.im2col import Patches
from jaxconv.spec import conv_arguments, formats
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.numerics import Numerics, sets_roundings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Im2colProblem(ConvProblem):
    """Its spec is that of a convolution with the same windows and one output channel."""

    NOUN: ClassVar = "im2col"
    ARRAYS: ClassVar = ("x",)
    CHECKS: ClassVar = ("forward", "repeat")
    IMPLEMENTATIONS: ClassVar = ("xla",)
    IS_COMPILED: ClassVar = False
    UNUSED_KEYS: ClassVar = (
        *("out_channels", "groups", "weight_dtype", "packed", "bias", "residual", "norm"),
        *("activation", "residual_shape", "interpret", "w_order", "y_order", "workspace_limit"),
        *("gradients", *quantization.KEYS),
        *("allow_tf32", "workspace_dtype", "atomic_adds", "fft", "gpu"),
    )

    out_channels: int = 1
    implementations: Sequence[str] = IMPLEMENTATIONS

    def shapes(self) -> Arrays:
        return {"x": super().shapes()["x"]}

    def _build_spec(self) -> ConvSpec:
        formats.dtype_name("dtype", self.dtype)
        if sets_roundings(numerics := self.parsed_numerics):
            raise ValueError(f"numerics={self.numerics!r}, but im2col only casts; set out_dtype.")
        numerics = Numerics(out_dtype=numerics.out_dtype or self.dtype)
        options: Keywords = self.geometry_options | {"numerics": numerics}
        return conv_arguments.build_conv_spec(**super().shapes(), **options)

    def output_type(self) -> jax.ShapeDtypeStruct:
        shape = (*self.spec().geometry.y_shape[:-1], self.terms)
        return jax.ShapeDtypeStruct(shape, super().output_type().dtype)

    @property
    def rows(self) -> Rows:
        shape, names = self.output_type().shape, super().rows.axis_names
        names = tuple(name for name in names if name != "channel")
        return Rows(shape, len(names), (*names, "patch element"))

    @functools.cached_property
    def layout_orders(self) -> dict[str, str]:
        return {"x": super().layout_orders["x"]}

    @property
    def is_bitwise(self) -> bool:
        return True

    @property
    def sums_products(self) -> bool:
        return False

    def gradient_names(self) -> list[str]:
        return []

    def oracle(self, chosen: np.ndarray) -> Any:
        w = super().shapes()["w"]
        layer = self.with_arrays({"w": np.zeros(w.shape, w.dtype)})
        return Patches(ConvProblem.oracle(layer, chosen), self.output_type().dtype.name)

    @property
    def _own_keywords(self) -> Keywords:
        kernel = tuple(axis.kernel for axis in self.spec().geometry.axes)
        return {"kernel_shape": kernel, "out_dtype": self.output_type().dtype.name}

    def user_arguments(self, arrays: Arrays) -> tuple[Keywords, Keywords]:
        keywords = self._user_keywords()
        keywords = {key: keywords[key] for key in self.geometry_options} | self._own_keywords
        x = self.to_memory("x", arrays["x"])
        return {"x": x, "kernel_shape": keywords.pop("kernel_shape")}, keywords

    def essential_keywords(self) -> list[str]:
        casts = self.output_type().dtype != self.dtype
        return [*super().essential_keywords(), *(["out_dtype"] if casts else [])]

    def _call(self, arguments: Keywords) -> Any:
        return jaxconv.im2col(arguments["x"], **self._own_keywords, **self.geometry_options)

    def why_unsupported(self, implementation: str) -> str | None:
        return None
