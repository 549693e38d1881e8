"""Problems for `rms_norm` and `group_norm`."""

import abc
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
from jaxconv.oracle.norm import NormCall
from jaxconv.spec import checks
from jaxconv.spec.accumulate.modes import AccumulateName
from jaxconv.spec.layout import parse_layout
from jaxconv.spec.norm import NormCallSpec, build_group_norm_spec, build_rms_norm_spec
from jaxconv.spec.numerics import Numerics

_FLOPS_PER_ELEMENT = 4  # The square, its sum, and two products.


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormProblem(Problem[NormCallSpec]):
    """What the two norms share."""

    CHECKS: ClassVar = ("forward", "gradients", "fused", "repeat")
    OPTIONS: ClassVar[tuple[str, ...]]  # The keys that are arguments of the function.

    size: PerAxis[int]
    channels: int
    batch: int = 1
    layout: str = "channels_last"
    gamma_dtype: str = "float32"
    out_dtype: str | None = None
    activation: PerAxis[str | float] | None = "none"
    accumulate: AccumulateName | None = None

    def __post_init__(self) -> None:
        for key in ("batch", "channels"):
            checks.integer(key, getattr(self, key), least=1)
        super().__post_init__()

    @property
    def options(self) -> Keywords:
        activation = None if self.activation == "none" else self.activation
        return {key: getattr(self, key) for key in self.OPTIONS} | {"activation": activation}

    @property
    def _arguments(self) -> Keywords:
        return self.options | {"numerics": self._numerics(self.out_dtype)}

    def _numerics(self, out_dtype: str | None) -> Numerics:
        return Numerics(accumulate=self.accumulate or "fast", out_dtype=out_dtype)

    def shapes(self) -> Arrays:
        shape = (self.batch, *sizes("size", self.size), self.channels)
        return {
            "x": shaped("dtype", parse_layout(self.layout).stored(shape), self.dtype),
            "gamma": shaped("gamma_dtype", (self.channels,), self.gamma_dtype),
        }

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

    def gradient_names(self) -> list[str]:
        return list(self.shapes())

    def make_arrays(self, pattern: str) -> dict[str, np.ndarray]:
        """Returns inputs with a pixel of zeros, and a zero and a negative gamma, if they fit."""
        arrays, spec = super().make_arrays(pattern), self.spec()
        if spec.rows > 1 and spec.norm.eps:
            rows = np.moveaxis(arrays["x"], spec.channel_axis, -1)
            rows[np.unravel_index(spec.rows // 2, rows.shape[:-1])] = 0
        if self.channels > 2:
            arrays["gamma"][1:3] = 0, -0.75
        return arrays

    def essential_keywords(self) -> list[str]:
        return [key for key in (*self.OPTIONS, "out_dtype") if not self.is_default(key)]

    def user_arguments(self, arrays: Arrays) -> tuple[Keywords, Keywords]:
        operands = {name: arrays[name] for name in self.shapes()}
        return operands, self.options | {"out_dtype": self.spec().out_dtype}

    @abc.abstractmethod
    def _call(self, implementation: str, **arguments: Any) -> Any: ...

    def function(self, implementation: str, **changes: Any) -> Callable[[Arrays], Any]:
        def call(arrays: Arrays) -> Any:
            operands, options = self.user_arguments(arrays)
            options |= changes
            if not user_function.is_named(implementation):
                return self._call(implementation, **operands, **options)
            y = user_function.call(implementation, operands.values(), options)
            return user_function.as_array(implementation, y)

        return call


@dataclasses.dataclass(frozen=True, kw_only=True)
class RmsNormProblem(NormProblem):
    NOUN: ClassVar = "a norm"
    ARRAYS: ClassVar = ("x", "gamma")
    IMPLEMENTATIONS: ClassVar = tuple(NORM_IMPLEMENTATIONS)
    OPTIONS: ClassVar = ("eps", "clamp", "activation", "layout")

    eps: float = 1e-8
    clamp: bool = False
    implementations: Sequence[str] = IMPLEMENTATIONS
    interpret: bool = False

    def __post_init__(self) -> None:
        checks.boolean("interpret", self.interpret)
        super().__post_init__()

    def _build_spec(self) -> NormCallSpec:
        return build_rms_norm_spec(**self.shapes(), **self._arguments)

    def oracle(self, chosen: np.ndarray) -> NormCall:
        return NormCall.of_rms_norm(**self.arrays, rows=chosen, **self._arguments)

    def _call(self, implementation: str, **arguments: Any) -> Any:
        arguments["implementation"] = implementation
        arguments.setdefault("numerics", self._numerics(None))
        return jaxconv.rms_norm(**arguments)

    def why_unsupported(self, implementation: str) -> str | None:
        here = target.default_target()
        return NORM_IMPLEMENTATIONS[implementation].why_unsupported(self.spec(), here)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupNormProblem(NormProblem):
    """Each of its values depends on other rows, so it is always checked whole."""

    NOUN: ClassVar = "a group norm"
    ARRAYS: ClassVar = ("x", "gamma", "bias")  # The bias is beta.
    IMPLEMENTATIONS: ClassVar = ("xla",)
    OPTIONS: ClassVar = ("groups", "eps", "axes", "activation", "layout")
    NOT_FROM_DEFAULTS: ClassVar = ("implementations", "bias")

    groups: int
    eps: float = 1e-5
    axes: PerAxis[int] | None = None
    bias: bool | str = True

    def shapes(self) -> Arrays:
        dtype = self.gamma_dtype if isinstance(self.bias, bool) else self.bias
        bias = shaped("bias", (self.channels,), dtype)
        return super().shapes() | ({} if self.bias is False else {"bias": bias})

    def _build_spec(self) -> NormCallSpec:
        return build_group_norm_spec(*self.shapes().values(), **self._arguments)

    def oracle(self, chosen: np.ndarray) -> NormCall:
        assert len(chosen) == self.rows.count
        return NormCall.of_group_norm(
            self.arrays["x"], self.arrays["gamma"], self.arrays.get("bias"), **self._arguments
        )

    def sampled_rows(self, samples: int | None = None) -> np.ndarray:
        return self.checked_rows()

    def in_parts(self, chosen: np.ndarray) -> list[np.ndarray]:
        return [chosen]

    def _call(self, implementation: str, **arguments: Any) -> Any:
        arguments.setdefault("numerics", self._numerics(arguments.pop("out_dtype")))
        return jaxconv.group_norm(beta=arguments.pop("bias", None), **arguments)
