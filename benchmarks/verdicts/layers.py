"""The 2-D convolutions in which faults are planted, one for each length of sum."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layer:
    """A convolution with a square filter, and how the kernel divides its sums.

    It states the output's size, not the input's, so that a change of stride, dilation or groups
    keeps both the number of outputs and the length of their sums.
    """

    kernel: int
    group_channels: int  # The input channels of one group.
    out_size: tuple[int, int]
    out_channels: int
    batch: int = 2
    stride: int = 1
    dilation: int = 1
    padding: tuple[int, int] = (1, 1)  # Before and after, on both axes.
    groups: int = 1
    layout: str = "channels_last"
    bias: bool = True
    residual: bool = False
    activation: str | None = None
    block: int = 32  # The terms that one step of the main loop takes.
    splits: int = 4  # The parts into which split-K divides each sum.

    @property
    def terms(self) -> int:
        return self.kernel**2 * self.group_channels

    @property
    def size(self) -> tuple[int, ...]:
        """The input's height and width."""
        window = self.dilation * (self.kernel - 1) + 1
        return tuple((n - 1) * self.stride + window - sum(self.padding) for n in self.out_size)

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments of `jaxconv.conv` that are not arrays."""
        keys = "stride", "dilation", "groups", "layout", "activation"
        return {key: getattr(self, key) for key in keys} | {"padding": [self.padding] * 2}


# No output is a whole number of tiles. Layouts and epilogues differ, as they do in real networks.
_LAYERS = (
    Layer(kernel=3, group_channels=3, out_size=(9, 10), out_channels=20, block=8, splits=2),
    Layer(kernel=3, group_channels=64, out_size=(7, 9), out_channels=20, activation="relu"),
    Layer(kernel=3, group_channels=512, out_size=(6, 7), out_channels=20, layout="channels_first"),
    Layer(kernel=3, group_channels=4096, out_size=(5, 6), out_channels=12, residual=True, splits=8),
    Layer(kernel=5, group_channels=16000, out_size=(4, 5), out_channels=12, bias=False, splits=16),
)
LAYERS = {layer.terms: layer for layer in _LAYERS}
