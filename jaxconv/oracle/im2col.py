"""The oracle's `im2col`: an index gather and a cast."""

import dataclasses

import numpy as np

from jaxconv.oracle.convolution import Convolution
from jaxconv.oracle.rounding import store


@dataclasses.dataclass(frozen=True)
class Patches:
    """The windows of a convolution's input, with a row for each of its output positions."""

    call: Convolution
    dtype: str

    def result(self) -> np.ndarray:
        taps_axis = 2 if self.call.spec.layout.value == "channels_first" else 1
        windows = np.stack([window for *_, window in self.call.windows()], axis=taps_axis)
        return store(windows.reshape(len(windows), self.call.spec.geometry.terms), self.dtype)
