"""Convolutions and contractions in NumPy, by the numerics contract, sharing no arithmetic with it.

They share only the reading of arguments with `jaxconv`, and take the same ones. Exact sums are in
Python's integers. Fast sums are in float64: exact for dyadic data, and far more accurate than
float32 for any other.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxconv.ops.packing import PackedWeights
from jaxconv.spec.activation import Activation
from jaxconv.spec.conv import ConvSpec, build_conv_spec
from jaxconv.spec.geometry import Axis
from jaxconv.testing.contraction import contract, contract_gradients
from jaxconv.testing.rounding import finish, round_to, store, widen
from jaxconv.testing.sums import Sums, multiply

__all__ = ["contract", "contract_gradients", "conv", "conv_gradients", "im2col"]

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def conv(x: Any, w: Any, bias: Any = None, *, positions: Any = None, **options: Any) -> np.ndarray:
    """The result of `jaxconv.conv(x, w, bias, **options)`.

    Args:
      positions: An integer array of shape (P, 1 + rank), each row a batch index and then a spatial
        position of the output. Only those are computed, and the result is (P, Cout).
    """
    problem = Problem.build(x, w, bias, positions, **options)
    return problem.as_output(problem.result())


def conv_gradients(
    cotangent: Any, x: Any, w: Any, bias: Any = None, *, positions: Any = None, **options: Any
) -> dict[str, np.ndarray]:
    """The cotangents of "x", "w", "bias" and "residual", for those that are given.

    `cotangent` has the shape that `conv` returns. With `positions`, it is zero everywhere else.
    """
    problem = Problem.build(x, w, bias, positions, **options)
    return problem.gradients(problem.as_rows(cotangent))


def im2col(
    x: Any, kernel_shape: tuple[int, ...], *, out_dtype: Any = None, **options: Any
) -> np.ndarray:
    """The result of `jaxconv.im2col`, by an index gather and a cast."""
    x = np.asarray(x)
    first = options.get("layout") == "channels_first"
    shape = (1, x.shape[1], *kernel_shape) if first else (*kernel_shape, x.shape[-1], 1)
    problem = Problem.build(x, np.zeros(shape, x.dtype), None, None, **options)
    columns = np.stack([window for _, _, window in problem.windows()], axis=2 if first else 1)
    columns = columns.reshape(*problem.spec.geometry.y_shape[:-1], problem.spec.geometry.terms)
    return store(columns, np.dtype(x.dtype if out_dtype is None else out_dtype).name)


def activate(z: np.ndarray, activation: Activation | None, dtype: str) -> np.ndarray:
    if activation is None:
        return z
    with np.errstate(all="ignore"):
        if activation.name == "silu":
            return z / (1 + np.exp(-z))
        if activation.name == "gelu":
            return z * _erfc(-z / math.sqrt(2)) / 2
        if activation.name == "relu":
            return np.where(z <= 0, 0, z)
        return np.where(z > 0, z, z * round_to(activation.negative_slope, dtype))


def activation_slope(z: np.ndarray, activation: Activation | None) -> np.ndarray:
    if activation is None:
        return np.ones_like(z)
    with np.errstate(all="ignore"):
        if activation.name == "silu":
            return (1 + z / (1 + np.exp(z))) / (1 + np.exp(-z))
        if activation.name == "gelu":
            return _erfc(-z / math.sqrt(2)) / 2 + z * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
        if activation.name == "relu":
            return np.where(z <= 0, 0.0, 1.0)
        return np.where(z > 0, 1.0, activation.negative_slope)


def _sources(axis: Axis) -> np.ndarray:
    """For each element of the padded axis, the element of x that it holds, or -1 for zero."""
    before, after = max(axis.low, 0), max(axis.high, 0)
    index = np.arange(axis.size)
    if axis.mode == "zeros":
        index = np.pad(index, (before, after), constant_values=-1)
    else:
        mode: Any = {"replicate": "edge", "reflect": "reflect", "circular": "wrap"}[axis.mode]
        index = np.pad(index, (before, after), mode)
    return index[before - axis.low : len(index) - (after - axis.high)]


@dataclasses.dataclass(frozen=True)
class Problem:
    """One call's arrays, channels-last. Outputs are rows of shape (P, Cout), in float64."""

    spec: ConvSpec
    x: np.ndarray
    w: np.ndarray
    bias: np.ndarray | None
    residual: np.ndarray | None
    positions: np.ndarray
    sampled: bool
    key: Any

    @classmethod
    def build(cls, x: Any, w: Any, bias: Any, positions: Any, **options: Any) -> "Problem":
        packed = isinstance(w, PackedWeights)
        x, w = np.asarray(x), np.asarray(w.values if packed else w)
        bias, residual = (
            None if addend is None else np.asarray(addend)
            for addend in (bias, options.pop("residual", None))
        )
        options.pop("implementation", None)
        key = options.pop("key", None)
        spec = build_conv_spec(x, w, bias, residual=residual, packed=packed, **options)
        if spec.layout.value == "channels_first":
            x = np.moveaxis(x, 1, -1)
            residual = None if residual is None else np.moveaxis(residual, 1, -1)
            w = w if packed else np.moveaxis(w, (0, 1), (-1, -2))
        extents = spec.geometry.y_shape[:-1]
        if positions is None:
            rows = np.indices(extents).reshape(len(extents), math.prod(extents)).T
        else:
            rows = _checked_positions(positions, extents)
        return cls(spec, x, w, bias, residual, rows, positions is not None, key)

    def dtype_of(self, name: str) -> str:
        return getattr(self.spec, f"{name}_dtype")

    def windows(self) -> Iterator[tuple[tuple[int, ...], tuple[np.ndarray, ...], np.ndarray]]:
        """For each tap: its index, where each row reads x (-1 in zero padding), and the values."""
        axes = self.spec.geometry.axes
        sources = [_sources(axis) for axis in axes]
        batch, *outputs = self.positions.T
        for tap in itertools.product(*map(range, self.w.shape[:-2])):
            where = tuple(
                source[output * axis.stride + offset * axis.dilation]
                for source, output, offset, axis in zip(sources, outputs, tap, axes, strict=True)
            )
            values = round_to(self.x[batch, *where], self.spec.numerics.operands[0])
            values[np.min(where, axis=0) < 0] = 0
            yield tap, (batch, *where), values

    def _groups(self) -> Iterator[tuple[slice, slice]]:
        inputs, outputs = self.w.shape[-2], self.w.shape[-1] // self.spec.geometry.groups
        for group in range(self.spec.geometry.groups):
            yield (
                slice(group * inputs, (group + 1) * inputs),
                slice(group * outputs, (group + 1) * outputs),
            )

    def _weights(self, tap: tuple[int, ...]) -> np.ndarray:
        return round_to(self.w[tap], self.spec.numerics.operands[1])

    def sums(self, of: Any = np.positive) -> np.ndarray:
        """Steps 1 to 3 in float64, with `of` applied to both operands."""
        total = self._by_group(np.zeros((len(self.positions), self.w.shape[-1])))
        with np.errstate(all="ignore"):
            for tap, _, window in self.windows():
                left, right = (
                    self._by_group(of(each)).swapaxes(0, 1) for each in (window, self._weights(tap))
                )
                total += (left @ right).swapaxes(0, 1)
        return total.reshape(len(self.positions), self.w.shape[-1])

    def products(self) -> np.ndarray:
        """Every term of every sum, as (P, Cout, input channel, tap)."""
        with np.errstate(all="ignore"):
            by_tap = [
                self._by_group(window)[:, :, None]
                * self._by_group(self._weights(tap)).transpose(1, 2, 0)
                for tap, _, window in self.windows()
            ]
        return np.stack(by_tap, axis=-1).reshape(
            len(self.positions), self.w.shape[-1], -1, len(by_tap)
        )

    def _by_group(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(
            *array.shape[:-1],
            self.spec.geometry.groups,
            array.shape[-1] // self.spec.geometry.groups,
        )

    @functools.cached_property
    def rounded_sums(self) -> np.ndarray:
        """Steps 1 to 4."""
        numerics = self.spec.numerics
        if not numerics.is_portable:
            total = self.sums()
            total = total.astype(np.int64) if numerics.accumulator == "int32" else total
            return round_to(round_to(total, numerics.accumulator), numerics.round_sum)
        sums = Sums((len(self.positions), self.w.shape[-1]), numerics)
        taps = [
            (self._by_group(window), self._by_group(self._weights(tap)))
            for tap, _, window in self.windows()
        ]
        for channel, (window, weights) in itertools.product(range(self.w.shape[-2]), taps):
            sums.add(self._by_group(sums.index), window[:, :, channel, None], weights[channel])
        return sums.result()

    def addends(self) -> list[np.ndarray]:
        residual = None if self.residual is None else self.residual[*self.positions.T]
        return [widen(each) for each in (self.bias, residual) if each is not None]

    def before_activation(self, sums: np.ndarray) -> np.ndarray:
        """Step 5."""
        with np.errstate(all="ignore"):
            for addend in self.addends():
                sums = round_to(sums + addend, self.spec.epilogue_dtype)
        return sums

    def result(self, sums: np.ndarray | None = None) -> np.ndarray:
        """Steps 5 to 8 on these rounded sums, or else on its own."""
        wide, spec = self.spec.epilogue_dtype, self.spec
        z = self.before_activation(self.rounded_sums if sums is None else sums)
        coordinates = (*self.positions.T[:, :, None], np.arange(self.w.shape[-1]))
        index = np.ravel_multi_index(spec.layout.stored(coordinates), spec.out_shape)
        return finish(
            round_to(activate(z, spec.activation, wide), wide), spec.numerics, self.key, index
        )

    def gradients(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """The gradients, in their arrays' dtypes, from the cotangent of the output."""
        spec, wide = self.spec, self.spec.epilogue_dtype
        if spec.activation is not None:
            slope = activation_slope(self.before_activation(self.rounded_sums), spec.activation)
            if spec.activation.name == "relu":
                rows = np.where(slope == 0, 0, rows)
            else:
                rows = (
                    multiply(rows, round_to(slope, wide), wide)
                    if spec.numerics.is_portable
                    else rows * slope
                )
        unrounded = (
            self._portable_adjoint(rows) if spec.numerics.is_portable else self.adjoint(rows)
        )
        return {name: store(value, self.dtype_of(name)) for name, value in unrounded.items()}

    def _portable_adjoint(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """As `adjoint`, but each sum follows `accumulate`, in the order that the manual gives."""
        numerics = self.spec.numerics.for_tangents()
        dx, dw = Sums(self.x.shape, numerics), Sums(self.w.shape, numerics)
        cotangent, taps = self._by_group(round_to(rows, numerics.accumulator)), list(self.windows())
        for tap, _, window in taps:
            by_input = self._by_group(window).swapaxes(1, 2)[..., None]
            dw.add(self._by_group(dw.index[tap]), by_input, cotangent[:, None])
        for channel, (tap, where, _) in itertools.product(range(cotangent.shape[-1]), taps):
            real = np.min(where, axis=0) >= 0
            weights = self._by_group(self._weights(tap))[:, :, channel].T
            dx.add(
                self._by_group(dx.index[where][real]), cotangent[real][:, :, channel, None], weights
            )
        bias = Sums(
            rows.shape[1:], dataclasses.replace(numerics, accumulator=self.spec.epilogue_dtype)
        )
        bias.add(bias.index, rows, np.ones(()))
        return self._named_gradients(dx.result(), dw.result(), bias.result(), rows)

    def adjoint(self, rows: np.ndarray, of: Any = np.positive) -> dict[str, np.ndarray]:
        """Unrounded gradients from the cotangent of step 5, in the caller's layouts."""
        dx, dw = np.zeros(self.x.shape), np.zeros(self.w.shape)
        for tap, where, window in self.windows():
            window, weights = of(window), of(self._weights(tap))
            spread = np.empty_like(window)
            for inputs, outputs in self._groups():
                dw[tap][:, outputs] = window[:, inputs].T @ rows[:, outputs]
                spread[:, inputs] = rows[:, outputs] @ weights[:, outputs].T
            real = np.min(where, axis=0) >= 0
            np.add.at(dx, tuple(index[real] for index in where), spread[real])
        return self._named_gradients(dx, dw, rows.sum(0), rows)

    def _named_gradients(
        self, dx: np.ndarray, dw: np.ndarray, bias: np.ndarray, rows: np.ndarray
    ) -> dict[str, np.ndarray]:
        if self.spec.weight_layout.value == "channels_first":
            dw = np.moveaxis(dw, (-1, -2), (0, 1))
        gradients = {"x": self._in_layout(dx), "w": dw}
        if self.bias is not None:
            gradients["bias"] = bias
        if self.residual is not None:
            gradients["residual"] = self.scatter(rows)
        return gradients

    def _in_layout(self, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, -1, 1) if self.spec.layout.value == "channels_first" else array

    def as_output(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.sampled else self._in_layout(rows.reshape(self.spec.geometry.y_shape))

    def as_rows(self, output: Any) -> np.ndarray:
        """The inverse of `as_output`."""
        output = np.asarray(output)
        shape = (len(self.positions), self.w.shape[-1]) if self.sampled else self.spec.out_shape
        if output.shape != shape:
            raise ValueError(f"cotangent has shape {output.shape}; pass the result's, {shape}.")
        return widen(output if self.sampled else self.gather(output))

    def gather(self, output: Any) -> np.ndarray:
        """The rows of a whole output."""
        channels = 1 if self.spec.layout.value == "channels_first" else -1
        return np.moveaxis(np.asarray(output), channels, -1)[*self.positions.T]

    def scatter(self, rows: np.ndarray) -> np.ndarray:
        """A whole output that is zero outside these rows."""
        whole = np.zeros(self.spec.geometry.y_shape, rows.dtype)
        if self.sampled:  # A position may be repeated.
            np.add.at(whole, tuple(self.positions.T), rows)
        else:
            whole = rows.reshape(whole.shape)
        return self._in_layout(whole)


def _checked_positions(positions: Any, extents: tuple[int, ...]) -> np.ndarray:
    rows = np.asarray(positions)
    if rows.ndim != 2 or rows.shape[1] != len(extents) or rows.dtype.kind not in "iu":
        raise ValueError(
            f"positions is {rows.dtype}{list(rows.shape)}; pass integers of shape "
            f"(P, {len(extents)}), each row a batch index and then a spatial position."
        )
    outside = ((rows < 0) | (rows >= extents)).any(axis=1)
    if outside.any():
        raise ValueError(
            f"positions has the row {rows[outside][0].tolist()}, outside the output; each index "
            f"must be at least 0 and below {extents}."
        )
    return rows.astype(np.int64)
