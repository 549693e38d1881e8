"""A `[[conv_transpose]]` of a config."""

import dataclasses
from typing import Any, ClassVar

from jaxconv.sweep.conv_case import ConvCase


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransposedCase(ConvCase):
    CHECKS: ClassVar = tuple(check for check in ConvCase.CHECKS if check != "im2col")
    OP: ClassVar = "conv_transpose"
    UNUSED_KEYS: ClassVar = ("padding_mode", "packed", "w_order")

    output_padding: Any = 0

    @property
    def geometry_options(self) -> dict[str, Any]:
        keys = ("stride", "padding", "output_padding", "dilation", "layout")
        return {key: getattr(self, key) for key in keys}

    def _weight_shape(self, kernel: list[int]) -> tuple[int, ...]:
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

    def _user_keywords(self) -> dict[str, Any]:
        """`padding` has the output padding taken off its high side."""
        keywords = super()._user_keywords()
        return {key: value for key, value in keywords.items() if key != "output_padding"}
