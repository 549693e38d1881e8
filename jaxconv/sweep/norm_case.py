"""An `[[rms_norm]]` of a config."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

import jaxconv
from jaxconv.dispatch import target
from jaxconv.dispatch.implementations import NORM_IMPLEMENTATIONS
from jaxconv.spec import checks
from jaxconv.spec.layout import parse_layout
from jaxconv.spec.norm import RmsNormSpec, build_rms_norm_spec
from jaxconv.sweep import user_function
from jaxconv.sweep.case import Arrays, Case, shaped

_OPTIONS = ("eps", "clamp", "activation", "layout", "out_dtype")
_FLOPS_PER_ELEMENT = 4  # The square, its sum, and two products.


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormCase(Case):
    CHECKS: ClassVar = ("forward", "gradients", "fused", "repeat")
    IMPLEMENTATIONS: ClassVar = tuple(NORM_IMPLEMENTATIONS)

    size: Any
    channels: int
    batch: int = 1
    layout: str = "channels_last"
    gamma_dtype: str = "float32"
    out_dtype: str | None = None
    eps: float = 1e-8
    clamp: bool = False
    activation: Any = "none"
    implementations: Any = IMPLEMENTATIONS
    interpret: bool = False

    def __post_init__(self) -> None:
        for key in ("batch", "channels"):
            checks.integer(key, getattr(self, key), least=1)
        checks.boolean("interpret", self.interpret)
        super().__post_init__()

    @property
    def options(self) -> dict[str, Any]:
        activation = None if self.activation == "none" else self.activation
        return {key: getattr(self, key) for key in _OPTIONS} | {"activation": activation}

    def shapes(self) -> Arrays:
        sizes = self.size if isinstance(self.size, list) else [self.size]
        shape = (self.batch, *(checks.integer("size", n, least=1) for n in sizes), self.channels)
        return {
            "x": shaped("dtype", parse_layout(self.layout).stored(shape), self.dtype),
            "gamma": shaped("gamma_dtype", (self.channels,), self.gamma_dtype),
        }

    def spec(self) -> RmsNormSpec:
        return build_rms_norm_spec(**self.shapes(), **self.options)

    @property
    def terms(self) -> int:
        return 1  # So that gamma is not made small, as weights are.

    @property
    def flops(self) -> int:
        return _FLOPS_PER_ELEMENT * math.prod(self.spec().out_shape)

    def summed_axes(self) -> tuple[int | None, int | None]:
        return None, None

    def make_arrays(self, pattern: str) -> dict[str, np.ndarray]:
        """One pixel is zeros, and gamma has a zero and a negative value, where there is room."""
        arrays, spec = super().make_arrays(pattern), self.spec()
        if spec.rows > 1 and self.eps:
            rows = np.moveaxis(arrays["x"], spec.channel_axis, -1)
            rows[np.unravel_index(spec.rows // 2, rows.shape[:-1])] = 0
        if self.channels > 2:
            arrays["gamma"][1:3] = 0, -0.75
        return arrays

    def essential_keywords(self) -> list[str]:
        return [key for key in _OPTIONS if not self._is_default(key)]

    def unchecked(self, implementation: str) -> dict[str, str]:
        reasons = super().unchecked(implementation)
        if "fused" in reasons and not user_function.not_taken(implementation, ["out_dtype"]):
            del reasons["fused"]
        elif "fused" in reasons:
            reasons["fused"] = "it takes no out_dtype"
        return reasons

    def function(self, implementation: str, **changes: Any) -> Callable[[Arrays], Any]:
        options: Any = self.options | {"out_dtype": self.spec().out_dtype} | changes
        if user_function.is_named(implementation):
            return lambda a: user_function.call(implementation, (a["x"], a["gamma"]), options)
        return lambda arrays: jaxconv.rms_norm(**arrays, **options, implementation=implementation)

    def why_unsupported(self, implementation: str) -> str | None:
        if user_function.is_named(implementation):
            return super().why_unsupported(implementation)
        here = target.default_target()
        return NORM_IMPLEMENTATIONS[implementation].why_unsupported(self.spec(), here)
