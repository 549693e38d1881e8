"""The oracle's RMS and group norms, on float64 rows of channels."""

import dataclasses
import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxconv.oracle.activations import activate, cotangent_of_input
from jaxconv.oracle.rounding import round_to, store, widen
from jaxconv.spec.activation import Activation
from jaxconv.spec.norm import NormCallSpec, NormSpec, build_group_norm_spec, build_rms_norm_spec


def _exact_sum(values: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Returns sums that are rounded once, with their axes kept."""
    plain = values.sum(axes, keepdims=True)
    last = np.moveaxis(values, axes, range(-len(axes), 0))
    rows = last.reshape(plain.size, -1 if plain.size else 0)
    sums = np.array([math.fsum(row) for row in np.where(np.isfinite(rows), rows, 0).tolist()])
    return np.where(np.isfinite(plain), sums.reshape(plain.shape) + 0.0, plain)


@dataclasses.dataclass(frozen=True)
class Normalization:
    """Divides each row or group by its root mean square, and scales it by gamma.

    Attributes:
      is_portable: Whether its sums are exact.
      positions: For a group norm, the shape that the rows make.
      spanned: The axes of that shape that a group spans.
    """

    spec: NormSpec
    gamma: np.ndarray
    is_portable: bool = False
    beta: np.ndarray | None = None
    positions: tuple[int, ...] = ()
    spanned: tuple[int, ...] = ()

    @property
    def count(self) -> int:
        """How many values are normalised together."""
        sizes = (self.positions[axis] for axis in self.spanned)
        return math.prod(sizes) * self.spec.channels // (self.spec.groups or 1)

    @property
    def least_divisor(self) -> float:
        eps = self.spec.eps
        return eps / math.sqrt(self.spec.channels) if self.spec.clamp else math.sqrt(eps)

    def _sum(self, values: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        return _exact_sum(values, axes) if self.is_portable else values.sum(axes, keepdims=True)

    def total(self, rows: np.ndarray) -> np.ndarray:
        """Returns, for each value, the sum of those that it is normalised with. It broadcasts."""
        if (groups := self.spec.groups) is None:
            return self._sum(rows, (rows.ndim - 1,))
        split = rows.reshape(*self.positions, groups, self.spec.channels // groups)
        sums = self._sum(split, (*self.spanned, split.ndim - 1))
        return np.broadcast_to(sums, split.shape).reshape(rows.shape)

    def mean(self, rows: np.ndarray) -> np.ndarray:
        return self.total(rows) / self.count

    def root_mean_square(self, rows: np.ndarray) -> np.ndarray:
        return np.sqrt(self.mean(rows * rows))

    def centred(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.spec.groups is None else rows - self.mean(rows)

    def divisor(self, centred: np.ndarray) -> np.ndarray:
        square, eps = self.mean(centred * centred), self.spec.eps
        if self.spec.clamp:
            return np.sqrt(np.maximum(square, eps * eps / self.spec.channels))
        return np.sqrt(square + eps)

    def is_unclamped(self, centred: np.ndarray) -> np.ndarray:
        """Returns whether each row's divisor depends on the row."""
        least = self.spec.eps * self.spec.eps / self.spec.channels
        return ~(self.mean(centred * centred) < least) if self.spec.clamp else np.array(True)

    @np.errstate(all="ignore")
    def __call__(self, z: np.ndarray) -> np.ndarray:
        centred = self.centred(z)
        value = centred * (1 / self.divisor(centred)) * self.gamma
        return value if self.beta is None else value + self.beta

    @np.errstate(all="ignore")
    def gradients(self, cotangent: np.ndarray, z: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the gradients of z, as "x", of "gamma" and of any beta, as "bias"."""
        centred, scaled = self.centred(z), cotangent * self.gamma
        unit = centred * (scale := 1 / self.divisor(centred))
        along = np.where(self.is_unclamped(centred), self.mean(scaled * unit), 0)
        terms = {"gamma": cotangent * unit} | ({} if self.beta is None else {"bias": cotangent})
        sums = {name: self._sum(each, (0,))[0] for name, each in terms.items()}
        return {"x": (self.centred(scaled) - unit * along) * scale} | sums


@dataclasses.dataclass(frozen=True)
class NormCall:
    """One call of a norm. `x` holds the chosen rows; gradients and group norms need them all."""

    spec: NormCallSpec
    x: np.ndarray
    norm: Normalization

    @classmethod
    def of_rms_norm(
        cls, x: ArrayLike, gamma: ArrayLike, rows: np.ndarray | slice = np.s_[:], **options: Any
    ) -> Self:
        options.pop("implementation", None)
        spec = build_rms_norm_spec(np.asarray(x), np.asarray(gamma), **options)
        norm = Normalization(spec.norm, widen(gamma), spec.numerics.is_portable)
        return cls(spec, widen(_rows(x, spec)[rows]), norm)

    @classmethod
    def of_group_norm(
        cls, x: ArrayLike, gamma: ArrayLike | None, beta: ArrayLike | None = None, **options: Any
    ) -> Self:
        vectors = (None if each is None else np.asarray(each) for each in (gamma, beta))
        spec = build_group_norm_spec(np.asarray(x), *vectors, **options)
        norm = Normalization(
            spec.norm,
            np.ones(spec.norm.channels) if gamma is None else widen(gamma),
            spec.numerics.is_portable,
            None if beta is None else widen(beta),
            tuple(np.delete(spec.out_shape, spec.channel_axis).tolist()),
            tuple(axis - (axis > spec.channel_axis) for axis in spec.norm.axes),
        )
        return cls(spec, widen(_rows(x, spec)), norm)

    @property
    def activation(self) -> Activation | None:
        return self.spec.activation

    def dtype_of(self, name: str) -> str:
        norm = self.spec.norm
        return str(
            {"x": self.spec.x_dtype, "gamma": norm.gamma_dtype, "bias": norm.beta_dtype}[name]
        )

    def as_rows(self, cotangent: ArrayLike) -> np.ndarray:
        if (shape := np.shape(cotangent)) != self.spec.out_shape:
            raise ValueError(f"cotangent has shape {shape}; pass x's, {self.spec.out_shape}.")
        return widen(_rows(cotangent, self.spec))

    def as_output(self, rows: np.ndarray) -> np.ndarray:
        axis = self.spec.channel_axis
        others = np.delete(self.spec.out_shape, axis)
        return np.moveaxis(rows.reshape(*others, rows.shape[-1]), -1, axis)

    def _rounded(self, rows: np.ndarray) -> np.ndarray:
        return round_to(rows, self.spec.epilogue_dtype if self.norm.is_portable else None)

    def result(self) -> np.ndarray:
        value = self._rounded(self.norm(self.x))
        rows = self._rounded(activate(value, self.activation, self.spec.epilogue_dtype))
        return store(rows, self.spec.out_dtype)

    def gradients(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        value, wide = self._rounded(self.norm(self.x)), self.spec.epilogue_dtype
        rows = cotangent_of_input(
            self._rounded(rows), value, self.activation, wide, self.norm.is_portable
        )
        found = {
            k: store(v, self.dtype_of(k)) for k, v in self.norm.gradients(rows, self.x).items()
        }
        return found | {"x": self.as_output(found["x"])}


def _rows(array: ArrayLike, spec: NormCallSpec) -> np.ndarray:
    return np.moveaxis(np.asarray(array), spec.channel_axis, -1).reshape(-1, spec.norm.channels)
