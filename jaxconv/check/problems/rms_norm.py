"""A problem for `rms_norm`."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

import jaxconv
from jaxconv.check import user_function
from jaxconv.check.problems.base import Arrays, Keywords, PerAxis, Problem, shaped, sizes
from jaxconv.check.rows import Rows
from jaxconv.dispatch import target
from jaxconv.dispatch.implementations import NORM_IMPLEMENTATIONS
from jaxconv.oracle.norm import RmsNorm
from jaxconv.spec import checks
from jaxconv.spec.layout import parse_layout
from jaxconv.spec.norm import RmsNormSpec, build_rms_norm_spec

_OPTIONS = ("eps", "clamp", "activation", "layout", "out_dtype")
_FLOPS_PER_ELEMENT = 4  # The square, its sum, and two products.


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormProblem(Problem[RmsNormSpec]):
    NOUN: ClassVar = "a norm"
    ARRAYS: ClassVar = ("x", "gamma")
    CHECKS: ClassVar = ("forward", "gradients", "fused", "repeat")
    IMPLEMENTATIONS: ClassVar = tuple(NORM_IMPLEMENTATIONS)

    size: PerAxis[int]
    channels: int
    batch: int = 1
    layout: str = "channels_last"
    gamma_dtype: str = "float32"
    out_dtype: str | None = None
    eps: float = 1e-8
    clamp: bool = False
    activation: PerAxis[str | float] | None = "none"
    implementations: Sequence[str] = IMPLEMENTATIONS
    interpret: bool = False

    def __post_init__(self) -> None:
        for key in ("batch", "channels"):
            checks.integer(key, getattr(self, key), least=1)
        checks.boolean("interpret", self.interpret)
        super().__post_init__()

    @property
    def options(self) -> Keywords:
        activation = None if self.activation == "none" else self.activation
        return {key: getattr(self, key) for key in _OPTIONS} | {"activation": activation}

    def shapes(self) -> Arrays:
        shape = (self.batch, *sizes("size", self.size), self.channels)
        return {
            "x": shaped("dtype", parse_layout(self.layout).stored(shape), self.dtype),
            "gamma": shaped("gamma_dtype", (self.channels,), self.gamma_dtype),
        }

    def _build_spec(self) -> RmsNormSpec:
        return build_rms_norm_spec(**self.shapes(), **self.options)

    @property
    def terms(self) -> int:
        return 1  # So that gamma is not made small, as weights are.

    @property
    def flops(self) -> int:
        return _FLOPS_PER_ELEMENT * math.prod(self.spec().out_shape)

    @property
    def rows(self) -> Rows:
        shape, channel = self.spec().out_shape, self.spec().channel_axis
        names = ("channel" if i == channel else f"axis {i} value" for i in range(len(shape)))
        return Rows(shape, channel, tuple(names))

    def oracle(self, chosen: np.ndarray) -> RmsNorm:
        return RmsNorm.build(**self.arrays, rows=chosen, **self.options)

    def gradient_names(self) -> list[str]:
        return list(self.ARRAYS)

    def make_arrays(self, pattern: str) -> dict[str, np.ndarray]:
        """Returns inputs with a pixel of zeros, and a zero and a negative gamma, if they fit."""
        arrays, spec = super().make_arrays(pattern), self.spec()
        if spec.rows > 1 and self.eps:
            rows = np.moveaxis(arrays["x"], spec.channel_axis, -1)
            rows[np.unravel_index(spec.rows // 2, rows.shape[:-1])] = 0
        if self.channels > 2:
            arrays["gamma"][1:3] = 0, -0.75
        return arrays

    def essential_keywords(self) -> list[str]:
        return [key for key in _OPTIONS if not self.is_default(key)]

    def user_arguments(self, arrays: Arrays) -> tuple[Keywords, Keywords]:
        operands = {name: arrays[name] for name in self.ARRAYS}
        return operands, self.options | {"out_dtype": self.spec().out_dtype}

    def function(self, implementation: str, **changes: Any) -> Callable[[Arrays], Any]:
        def call(arrays: Arrays) -> Any:
            operands, options = self.user_arguments(arrays)
            if not user_function.is_named(implementation):
                options["implementation"] = implementation
                return jaxconv.rms_norm(**operands, **options | changes)
            y = user_function.call(implementation, operands.values(), options | changes)
            return user_function.as_array(implementation, y)

        return call

    def why_unsupported(self, implementation: str) -> str | None:
        here = target.default_target()
        return NORM_IMPLEMENTATIONS[implementation].why_unsupported(self.spec(), here)
