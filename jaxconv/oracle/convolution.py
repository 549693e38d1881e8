"""The oracle's convolution."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxconv.ops import call
from jaxconv.ops.quantized.arguments import Output, is_quantized
from jaxconv.ops.quantized.array import Quantized
from jaxconv.ops.quantized.stream import keeps_values
from jaxconv.oracle.activations import activate, cotangent_of_input, snake_alpha_slope
from jaxconv.oracle.norm import Normalization
from jaxconv.oracle.quantization import arrays as quantized
from jaxconv.oracle.quantization.scaling import Scaling
from jaxconv.oracle.rounding import Key, as_numpy, finish, round_to, store, widen
from jaxconv.oracle.sums import empty_sums, multiply
from jaxconv.oracle.tensor_cores import order
from jaxconv.oracle.terms import Block, Elementwise, Terms
from jaxconv.spec import conv_arguments, formats
from jaxconv.spec.activation import Activation
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.geometry import Axis
from jaxconv.spec.numerics import (
    Numerics,
    mode_without_products,
    plain_mode,
    unit_formats,
    uses_tensor_cores,
    without_recipes,
)

type Index = tuple[np.ndarray, ...]
type Rows = np.ndarray | slice


def _segment_starts(ids: np.ndarray, frames: int) -> np.ndarray:
    """Returns the first frame of each frame's segment. Frames before the ids have the first id."""
    ids = np.pad(ids, [(0, 0), (max(frames - ids.shape[1], 0), 0)], "edge")[:, -frames:]
    starts = np.zeros(ids.shape, int)
    for frame in range(1, frames):
        starts[:, frame] = np.where(ids[:, frame] == ids[:, frame - 1], starts[:, frame - 1], frame)
    return starts


def _sources(axis: Axis) -> np.ndarray:
    """Returns the index in x of each element of the padded axis, or -1 for a zero."""
    before, after = max(axis.low, 0), max(axis.high, 0)
    index = np.arange(axis.size)
    if axis.mode == "zeros":
        index = np.pad(index, (before, after), constant_values=-1)
    else:
        mode: Any = {"replicate": "edge", "reflect": "reflect", "circular": "wrap"}[axis.mode]
        index = np.pad(index, (before, after), mode)
    return index[before - axis.low : len(index) - (after - axis.high)]


@dataclasses.dataclass(frozen=True)
class Convolution:
    """One call's arrays, channels-last. Outputs are rows of shape (P, Cout), in float64."""

    spec: ConvSpec
    x: np.ndarray
    w: np.ndarray
    positions: np.ndarray
    sampled: bool = False
    bias: np.ndarray | None = None
    residual: np.ndarray | None = None
    norm: Normalization | None = None
    key: Key = None
    is_stream: bool = False
    frequency: np.ndarray | None = None
    segments: tuple[np.ndarray, str] | None = None  # Where each frame's starts, and their padding.
    scaling: Scaling | None = None  # If it is quantised. x and w are then the real values.

    @classmethod
    def build(
        cls,
        x: Any,
        w: Any,
        bias: ArrayLike | None,
        positions: ArrayLike | None,
        op: str = "conv",
        **options: Any,
    ) -> Self:
        options.pop("implementation", None)
        key = options.pop("key", None)
        if op in conv_arguments.STREAM_OPS and isinstance(x, Quantized) and not keeps_values(x):
            x = quantized.dequantize(x, "float32").astype(np.float32)
        arrays, spec = call.read(conv_arguments.BUILDERS[op], as_numpy, x, w, bias, **options)
        x, w, added, residual, gamma, history, frequency, _ = arrays
        if residual is not None:
            residual = np.moveaxis(residual, spec.channel_axis, -1)
        if history is not None:
            x = _after_history(history, x, spec.time_axis)
            spec = cls._joined(spec, history.shape[spec.time_axis])
        output, scaling = Output.parse(options.get("requantize"), spec, as_numpy), None
        if spec.numerics.accumulator == "int32" and isinstance(x, Quantized):
            x, w = (quantized.centred(each).astype(np.int64) for each in (x, w))
        elif is_quantized([x, w], spec.numerics, output):
            scaling = Scaling.of(x, w, added, spec, output)
            x, w = (each.real for each in scaling.factors)
            spec = spec.replace(numerics=without_recipes(spec.numerics))
            added = added if scaling.integer_bias is None else None
        x, w = cls._channels_last(x, w, spec)
        extents = spec.geometry.y_shape[:-1]
        if positions is None:
            rows = np.indices(extents).reshape(len(extents), math.prod(extents)).T
        else:
            rows = _checked_positions(positions, extents)
        is_portable = spec.numerics.is_portable
        norm = None if spec.norm is None else Normalization(spec.norm, widen(gamma), is_portable)
        sampled, is_stream = positions is not None, op in conv_arguments.STREAM_OPS
        found = cls(spec, x, w, rows, sampled, added, residual, norm, key, is_stream, frequency)
        found = dataclasses.replace(found, scaling=scaling)
        if options.get("segment_ids") is None:
            return found
        mode = np.ravel(options.get("padding_mode", "zeros"))[0]
        starts = _segment_starts(np.asarray(options["segment_ids"]), x.shape[1])
        return dataclasses.replace(found, segments=(starts, mode))

    @classmethod
    def _channels_last(cls, x: np.ndarray, w: np.ndarray, spec: ConvSpec) -> list[np.ndarray]:
        if spec.weight_layout.value == "channels_first":
            w = cls._weights_last(w, spec.geometry.groups)
        return [np.moveaxis(x, spec.channel_axis, -1), w]

    def with_operands(self, x: np.ndarray, w: np.ndarray, spec: ConvSpec) -> Self:
        """Returns an unquantised copy with other operands, which are in the caller's layout."""
        x, w = self._channels_last(x, w, spec)
        return dataclasses.replace(self, x=x, w=w, spec=spec, scaling=None)

    @property
    def flat_index(self) -> np.ndarray:
        """The place of each element of the rows in the whole output."""
        coordinates = (*self.positions.T[:, :, None], np.arange(self.w.shape[-1]))
        return np.ravel_multi_index(self.spec.layout.stored(coordinates), self.spec.out_shape)

    @staticmethod
    def _joined(spec: ConvSpec, frames: int) -> ConvSpec:
        """Returns the spec for an x that begins with this many frames of history."""
        time, *others = spec.geometry.axes
        time = dataclasses.replace(time, size=time.size + frames, low=time.low - frames)
        return spec.replace(geometry=spec.geometry.replace(axes=(time, *others)), has_history=False)

    @property
    def activation(self) -> Activation | None:
        """The spec's, with Snake's alpha for each channel if it has those."""
        if self.spec.activation is None or self.frequency is None:
            return self.spec.activation
        return dataclasses.replace(self.spec.activation, parameter=widen(self.frequency))

    @staticmethod
    def _weights_last(w: np.ndarray, groups: int) -> np.ndarray:
        return np.moveaxis(w, (0, 1), (-1, -2))

    def _weights_first(self, w: np.ndarray) -> np.ndarray:
        return np.moveaxis(w, (-1, -2), (0, 1))

    def dtype_of(self, name: str) -> str:
        return getattr(self.spec, f"{name}_dtype")

    def reads(self) -> Iterator[tuple[tuple[int, ...], Rows, Index]]:
        """Yields each tap's index, the rows that have a term for it, and where they read x.

        A place in zero padding is -1.
        """
        axes = self.spec.geometry.axes
        sources = [_sources(axis) for axis in axes]
        batch, *outputs = self.positions.T
        for tap in itertools.product(*map(range, self.w.shape[:-2])):
            where = (
                source[output * axis.stride + offset * axis.dilation]
                for source, output, offset, axis in zip(sources, outputs, tap, axes, strict=True)
            )
            time, *others = where
            if self.segments is not None:
                last = outputs[0] * axes[0].stride + axes[0].span - 1 - axes[0].low
                start, mode = self.segments[0][batch, last], self.segments[1]
                time = np.where(time < start, start if mode == "replicate" else -1, time)
            index = (batch, time, *others)
            rows = slice(None) if self.spec.has_padding else np.min(index, axis=0) >= 0
            yield tap, rows, tuple(each[rows] for each in index)

    def windows(self) -> Iterator[tuple[tuple[int, ...], Rows, Index, np.ndarray]]:
        """Yields what `reads` does, and the rounded values of x there."""
        for tap, rows, where in self.reads():
            values = round_to(self.x[where], self.spec.numerics.operands[0])
            values[np.min(where, axis=0) < 0] = 0
            yield tap, rows, where, values

    def _groups(self) -> Iterator[tuple[slice, slice]]:
        inputs, outputs = self.w.shape[-2], self.w.shape[-1] // self.spec.geometry.groups
        for group in range(self.spec.geometry.groups):
            yield (
                slice(group * inputs, (group + 1) * inputs),
                slice(group * outputs, (group + 1) * outputs),
            )

    def _weights(self, tap: tuple[int, ...]) -> np.ndarray:
        return round_to(self.w[tap], self.spec.numerics.operands[1])

    def _zeros(self, shape: tuple[int, ...], of: Elementwise) -> np.ndarray:
        return of(np.zeros(shape, complex if np.iscomplexobj(self.x) else float))

    def tap_weights(self, tap: tuple[int, ...]) -> np.ndarray:
        """Returns one tap's rounded weights, as (group, input channel, output channel)."""
        return self._by_group(self._weights(tap)).swapaxes(0, 1)

    def terms(self) -> Terms:
        def blocks() -> Iterator[Block]:
            for tap, rows, _, window in self.windows():
                yield Block(rows, self._by_group(window), self.tap_weights(tap), tap)

        rows, columns, geometry = len(self.positions), self.w.shape[-1], self.spec.geometry
        return Terms(
            blocks,
            (rows, geometry.groups, columns // geometry.groups),
            np.arange(rows * columns).reshape(rows, columns),
            np.dtype(complex if np.iscomplexobj(self.x) else float),
            self.spec.operand_formats,
            geometry.terms,
            geometry.taps,
        )

    def input_blocks(self, dy: np.ndarray, used: np.ndarray) -> Iterator[Block]:
        """Yields the terms of dx at some positions: by tap, the rows of dy that read them."""
        numbers = np.full(math.prod(self.x.shape[:-1]), -1)
        numbers[used] = np.arange(len(used))
        for tap, rows, where in self.reads():
            right = self.tap_weights(tap).swapaxes(1, 2)
            targets = numbers.reshape(self.x.shape[:-1])[where]
            is_read = (targets >= 0) & (np.min(where, axis=0) >= 0)
            readers, targets = np.arange(len(dy))[rows][is_read], targets[is_read]
            while True:  # Padding that copies x lets one tap read a position several times.
                distinct, first = np.unique(targets, return_index=True)
                yield Block(distinct, dy[readers[first]], right, tap)
                readers, targets = np.delete(readers, first), np.delete(targets, first)
                if not len(targets):
                    break

    def channels_last_index(self, name: str, elements: np.ndarray) -> np.ndarray:
        """Returns flat indices in `self.x` or `self.w`, from those in the caller's layout."""
        if name == "x":
            shape = self._in_layout(self.x).shape
            where, axes = np.unravel_index(elements, shape), self.spec.layout.data_axes(len(shape))
            return np.ravel_multi_index([where[axis] for axis in axes], self.x.shape)
        return self._weights_in_layout(np.arange(self.w.size).reshape(self.w.shape)).flat[elements]

    def _weights_in_layout(self, w: np.ndarray) -> np.ndarray:
        return self._weights_first(w) if self.spec.weight_layout.value == "channels_first" else w

    def _by_group(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(
            *array.shape[:-1],
            self.spec.geometry.groups,
            array.shape[-1] // self.spec.geometry.groups,
        )

    @functools.cached_property
    def rounded_sums(self) -> np.ndarray:
        """Returns the sums as `accumulate` and `round_sum` define them."""
        numerics = self.spec.numerics
        if self.scaling:
            total = self.scaling.scaled(self._unscaled_sums, self.flat_index)
            return total - sum(self._integer_bias(), 0.0)
        if plain_mode(numerics) == "fast":
            total = self.terms().total()
            total = total.astype(np.int64) if numerics.accumulator == "int32" else total
            return round_to(round_to(total, numerics.accumulator), numerics.round_sum)
        if uses_tensor_cores(numerics):
            return round_to(order.sums_of_terms(self.terms(), numerics), numerics.round_sum)
        sums = empty_sums((len(self.positions), self.w.shape[-1]), numerics)
        taps = [
            (sums.index[rows], window, self._weights(tap))
            for tap, rows, _, window in self.windows()
        ]
        for channel, tap in itertools.product(range(self.w.shape[-2]), taps):
            targets, window, weights = map(self._by_group, tap)
            sums.add(targets, window[:, :, channel, None], weights[channel])
        return sums.result()

    @functools.cached_property
    def _unscaled_sums(self) -> np.ndarray:
        assert self.scaling is not None
        return self.scaling.unscaled_sums(self.with_operands)

    def _integer_bias(self) -> list[np.ndarray]:
        """Returns the real value of a bias that is added before the scales, if there is one."""
        bias = self.scaling.real_bias(self.flat_index) if self.scaling else None
        return [] if bias is None else [bias]

    def addends(self) -> list[np.ndarray]:
        return self._integer_bias() + self._real_addends()

    def _real_addends(self) -> list[np.ndarray]:
        residual = self.residual
        if residual is not None:
            residual = np.broadcast_to(residual, self.spec.geometry.y_shape)[*self.positions.T]
        return [widen(each) for each in (self.bias, residual) if each is not None]

    def with_addends(self, sums: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            for addend in self._integer_bias():
                sums = round_to(sums + addend, self.spec.epilogue_dtype)
            for addend in self._real_addends():
                sums = round_to(sums + addend, self.spec.epilogue_dtype)
                sums = round_to(sums, self.spec.numerics.round_adds)
        return sums

    def _normalised(self, z: np.ndarray) -> np.ndarray:
        if self.norm is None:
            return z
        return round_to(self.norm(z), self.spec.epilogue_dtype if self.norm.is_portable else None)

    def result(self, sums: np.ndarray | None = None) -> np.ndarray:
        """Returns the stored result, from these rounded sums or else from its own."""
        wide, spec, index, scaling = (
            self.spec.epilogue_dtype,
            self.spec,
            self.flat_index,
            self.scaling,
        )
        is_plain = sums is None and spec.only_masks and not (self.norm or self._real_addends())
        if scaling and scaling.may_fold and is_plain:
            steps = scaling.scaled(self._unscaled_sums, index, is_folded=True)
            return scaling.requantized(activate(steps, self.activation, wide), index, self.key)
        z = self._normalised(self.with_addends(self.rounded_sums if sums is None else sums))
        y = round_to(activate(z, self.activation, wide), wide)
        return (
            scaling.finish(y, index, self.key)
            if scaling
            else finish(y, spec.numerics, self.key, index)
        )

    def gradients(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the gradients, in their arrays' dtypes, from the cotangent of the output."""
        spec, wide = self.spec, self.spec.epilogue_dtype
        z = self.with_addends(self.rounded_sums) if self.norm or spec.activation else rows
        is_portable, unrounded = spec.numerics.is_portable, {}
        if self.frequency is not None:
            slope = round_to(snake_alpha_slope(z, widen(self.frequency), wide), wide)
            terms = multiply(rows, slope, wide)
            unrounded["frequency"] = self._portable_sum(terms) if is_portable else terms.sum(0)
        rows = cotangent_of_input(rows, self._normalised(z), self.activation, wide, is_portable)
        if self.norm is not None:
            unrounded = self.norm.gradients(rows, z)
            rows = round_to(unrounded.pop("x"), wide if is_portable else None)
        if spec.numerics.cotangents:
            rows = round_to(round_to(rows, wide), spec.numerics.cotangents)
        if self.scaling is None:
            unrounded |= self._sums_of_gradients(rows)
        for name, (plain, own) in self.backward_passes(rows).items():
            found = plain._sums_of_gradients(own)
            unrounded |= {name: round_to(found[name], formats.widened(spec.numerics.accumulator))}
        return {name: store(value, self.dtype_of(name)) for name, value in unrounded.items()}

    def _sums_of_gradients(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return (self._portable_adjoint if self.spec.numerics.is_portable else self.adjoint)(rows)

    def backward_passes(self, rows: np.ndarray) -> dict[str, tuple[Self, np.ndarray]]:
        """Returns, if it is quantised, the plain call and the cotangent that give each gradient."""
        passes: dict[str, tuple[Self, np.ndarray]] = {}
        if self.scaling is None:
            return passes
        for name in "xw":
            x, w, dy, spec = self.scaling.backward(name, self.scatter(rows))
            assert isinstance(spec, ConvSpec)
            passes[name] = self.with_operands(x, w, spec), widen(self.gather(dy))
        added = (name for name in ("bias", "residual") if getattr(self, name) is not None)
        return passes | dict.fromkeys(added, (passes["x"][0], rows))

    def _portable_sum(self, terms: np.ndarray) -> np.ndarray:
        """Returns the sum of each column, as `accumulate` says."""
        mode, wide = mode_without_products(self.spec.numerics), self.spec.epilogue_dtype
        sums = empty_sums(terms.shape[1:], Numerics(accumulate=mode, accumulator=wide))
        sums.add(sums.index, terms, np.ones(()))
        return sums.result()

    def by_residual_element(self, rows: np.ndarray) -> np.ndarray:
        """Returns a column for each element of the residual, of the values that it is added to."""
        axes = self.spec.residual_broadcasts
        order = [a for a in self.spec.layout.data_axes(len(self.spec.out_shape)) if a in axes]
        first = np.moveaxis(self.scatter(rows), order, range(len(order)))
        return first.reshape(-1, math.prod(self.spec.residual_shape))

    def _portable_adjoint(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """As `adjoint`, but each sum follows `accumulate`, in the order that the manual gives."""
        operands = self._portable_operand_gradients(rows)
        gradients = self._named_gradients(*operands, self._portable_sum(rows), rows)
        if self.spec.residual_broadcasts:
            sums = self._portable_sum(self.by_residual_element(rows))
            gradients["residual"] = sums.reshape(self.spec.residual_shape)
        return gradients

    def _portable_operand_gradients(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        numerics = self.spec.numerics.for_tangents()
        if uses_tensor_cores(numerics):
            (x_format, w_format), narrow = numerics.operands, numerics.cotangents
            dy = self._by_group(round_to(round_to(rows, numerics.accumulator), narrow))
            return (
                self._tensor_core_dx(
                    dy, dataclasses.replace(numerics, operands=(narrow, w_format))
                ),
                self._tensor_core_dw(
                    dy, dataclasses.replace(numerics, operands=(x_format, narrow))
                ),
            )
        dx, dw = empty_sums(self.x.shape, numerics), empty_sums(self.w.shape, numerics)
        cotangent, taps = self._by_group(round_to(rows, numerics.accumulator)), list(self.windows())
        for tap, used, _, window in taps:
            by_input = self._by_group(window).swapaxes(1, 2)[..., None]
            dw.add(self._by_group(dw.index[tap]), by_input, cotangent[used][:, None])
        for channel, (tap, used, where, _) in itertools.product(range(cotangent.shape[-1]), taps):
            real = np.min(where, axis=0) >= 0
            weights = self._by_group(self._weights(tap))[:, :, channel].T
            dx.add(
                self._by_group(dx.index[where][real]),
                cotangent[used][real][:, :, channel, None],
                weights,
            )
        return dx.result(), dw.result()

    def _tensor_core_dx(self, dy: np.ndarray, numerics: Numerics) -> np.ndarray:
        every, groups = np.arange(self.x.size).reshape(self.x.shape), self.spec.geometry.groups
        blocks = functools.partial(self.input_blocks, dy, np.arange(every[..., 0].size))
        shape = every[..., 0].size, groups, self.x.shape[-1] // groups
        terms = Terms(blocks, shape, every, dy.dtype, unit_formats(numerics), self.w.size)
        return order.sums_of_terms(terms, numerics)

    def _tensor_core_dw(self, dy: np.ndarray, numerics: Numerics) -> np.ndarray:
        extents, dw = self.spec.geometry.y_shape[:-1], np.zeros(self.w.shape)
        numbers = np.ravel_multi_index(tuple(self.positions.T), extents)
        for tap, used, _, window in self.windows():
            left, right = self._by_group(window).swapaxes(1, 2)[..., None], dy[used][:, None]
            factors = order.Factors.without_taps(left, right).among(
                numbers[used], math.prod(extents)
            )
            dw[tap] = order.sums_of(factors, numerics).reshape(dw[tap].shape)
        return dw

    def adjoint(self, rows: np.ndarray, of: Elementwise = np.positive) -> dict[str, np.ndarray]:
        """Returns unrounded gradients in the caller's layouts, from the cotangent of the sums."""
        dx, dw = self._zeros(self.x.shape, of), self._zeros(self.w.shape, of)
        for tap, used, where, window in self.windows():
            window, weights, cotangent = of(window), of(self._weights(tap)), rows[used]
            spread = np.empty_like(window)
            for inputs, outputs in self._groups():
                dw[tap][:, outputs] += window[:, inputs].T @ cotangent[:, outputs]
                spread[:, inputs] = cotangent[:, outputs] @ weights[:, outputs].T
            real = np.min(where, axis=0) >= 0
            np.add.at(dx, tuple(index[real] for index in where), spread[real])
        return self._named_gradients(dx, dw, rows.sum(0), rows)

    def _named_gradients(
        self, dx: np.ndarray, dw: np.ndarray, bias: np.ndarray, rows: np.ndarray
    ) -> dict[str, np.ndarray]:
        gradients = {"x": self._in_layout(dx), "w": self._weights_in_layout(dw)}
        if self.bias is not None:
            gradients["bias"] = bias
        if self.residual is not None:
            gradients["residual"] = self.scatter(rows)
            if axes := self.spec.residual_broadcasts:
                gradients["residual"] = gradients["residual"].sum(axes, keepdims=True)
        return gradients

    def _in_layout(self, array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, -1, 1) if self.spec.layout.value == "channels_first" else array

    def as_output(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.sampled else self._in_layout(rows.reshape(self.spec.geometry.y_shape))

    def as_rows(self, output: ArrayLike) -> np.ndarray:
        """Returns the float64 rows of an array that `as_output` could have made."""
        output = np.asarray(output)
        shape = (len(self.positions), self.w.shape[-1]) if self.sampled else self.spec.out_shape
        if output.shape != shape:
            raise ValueError(f"cotangent has shape {output.shape}; pass the result's, {shape}.")
        return widen(output if self.sampled else self.gather(output))

    def gather(self, output: ArrayLike) -> np.ndarray:
        """Returns the chosen rows of a whole output."""
        channels = 1 if self.spec.layout.value == "channels_first" else -1
        return np.moveaxis(np.asarray(output), channels, -1)[*self.positions.T]

    def scatter(self, rows: np.ndarray) -> np.ndarray:
        """Returns a whole output that is zero outside these rows."""
        return self._in_layout(self.scattered(rows))

    def scattered(self, rows: np.ndarray) -> np.ndarray:
        """As `scatter`, but channels-last."""
        whole = np.zeros(self.spec.geometry.y_shape, rows.dtype)
        if self.sampled:  # A position may be repeated.
            np.add.at(whole, tuple(self.positions.T), rows)
        else:
            whole = rows.reshape(whole.shape)
        return whole


def _after_history(history: Any, x: Any, axis: int) -> Any:
    if not isinstance(x, Quantized):
        return np.concatenate([history, x], axis)
    return dataclasses.replace(x, values=np.concatenate([history.values, x.values], axis))


def _checked_positions(positions: ArrayLike, extents: tuple[int, ...]) -> np.ndarray:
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
