"""A problem for `causal_conv_transpose`."""

import dataclasses
from typing import ClassVar

from jaxconv.check.problems.base import Keywords
from jaxconv.check.problems.causal_conv import CausalProblem
from jaxconv.check.problems.conv_transpose import TransposedProblem


@dataclasses.dataclass(frozen=True, kw_only=True)
class CausalTransposedProblem(CausalProblem, TransposedProblem):
    OP: ClassVar = "causal_conv_transpose"
    NOUN: ClassVar = "a causal transposed convolution"
    UNUSED_KEYS: ClassVar = (*TransposedProblem.UNUSED_KEYS, "history_length")

    @property
    def options(self) -> Keywords:
        return {key: value for key, value in super().options.items() if key != "history_length"}

    def _outputs_of(self, inputs: int) -> int:
        return inputs * self.spec().geometry.axes[0].stride
