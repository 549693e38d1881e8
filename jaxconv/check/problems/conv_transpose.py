"""A problem for `conv_transpose`."""

import dataclasses
import functools
from typing import ClassVar

import numpy as np

from jaxconv.check.problems.base import Keywords, PerAxis, SumProblem
from jaxconv.check.problems.conv import ConvProblem
from jaxconv.spec.conv_arguments import OpName


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransposedProblem(ConvProblem):
    NOUN: ClassVar = "a transposed convolution"
    CHECKS: ClassVar = tuple(check for check in ConvProblem.CHECKS if check != "im2col")
    OP: ClassVar[OpName] = "conv_transpose"
    UNUSED_KEYS: ClassVar[tuple[str, ...]] = ("padding_mode", "packed")
    NOT_FROM_DEFAULTS: ClassVar = ("w_order",)

    output_padding: PerAxis[int] = 0

    @property
    def geometry_options(self) -> Keywords:
        keys = ("stride", "padding", "output_padding", "dilation", "layout")
        return {key: getattr(self, key) for key in keys}

    def _weight_shape(self, kernel: tuple[int, ...]) -> tuple[int, ...]:
        if self.layout != "channels_first":
            return super()._weight_shape(kernel)
        if self.out_channels % self.groups:
            raise ValueError(
                f"groups={self.groups} does not divide out_channels={self.out_channels}; pass a "
                "common divisor of in_channels and out_channels."
            )
        return (self.in_channels, self.out_channels // self.groups, *kernel)

    def summed_axes(self) -> tuple[int | None, int | None]:
        return (1, 0) if self.layout == "channels_first" else super().summed_axes()

    @functools.cached_property
    def layout_orders(self) -> dict[str, str]:
        usual = super().layout_orders
        return self._with_orders_of_scales(usual | {"w": usual["w"].replace("oi", "io")})

    def _compiled_result(self, chosen: np.ndarray) -> np.ndarray:
        """Computes the whole output, because its rows have different numbers of terms."""
        return SumProblem._compiled_result(self, chosen)

    def _user_keywords(self) -> Keywords:
        keywords = super()._user_keywords()  # Its `padding` already counts the output padding.
        return {key: value for key, value in keywords.items() if key != "output_padding"}
