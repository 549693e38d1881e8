"""`Layer`: a convolution as the kernels see it, with every layout reduced to strides.

A transposed convolution, and so an input gradient, is described by the phases of its stride.
Output `step * stride + phase` is a sum over only the taps that land on it, so no work is spent on
the zeros that a dilated input would hold.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxconv.cpu.codegen.views import dense_strides
from jaxconv.spec import formats
from jaxconv.spec.conv import ConvSpec
from jaxconv.spec.geometry import Axis
from jaxconv.spec.layout import Layout
from jaxconv.spec.numerics import Numerics
from jaxconv.spec.transposed import TransposedGeometry


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return cdiv(a, multiple) * multiple


class Tap(NamedTuple):
    """Adds input `step * stride + offset`, times weight `number`, to one phase of each step."""

    number: int
    phase: int
    offset: int


@dataclasses.dataclass(frozen=True)
class Slide:
    """How the filter slides along one axis. Each step makes `phases` consecutive outputs.

    Attributes:
      history: How many inputs before the first are read from a stream's history.
    """

    size: int
    outputs: int
    kernel: int = 1
    taps: tuple[Tap, ...] = (Tap(0, 0, 0),)
    stride: int = 1
    phases: int = 1
    mode: str = "zeros"
    history: int = 0

    @property
    def steps(self) -> int:
        return cdiv(self.outputs, self.phases)

    @functools.cached_property
    def offsets(self) -> list[int]:
        return sorted({tap.offset for tap in self.taps}) or [0]

    def end(self, steps: int) -> int:
        """Returns the index after the last one that this many steps read."""
        return (steps - 1) * self.stride + self.offsets[-1] + 1


def _slide(axis: Axis, is_transposed: bool, history: int) -> Slide:
    shifts = [number * axis.dilation - axis.low for number in range(axis.kernel)]
    if not is_transposed:
        taps = tuple(Tap(number, 0, shift) for number, shift in enumerate(shifts))
        return Slide(axis.size, axis.out, axis.kernel, taps, axis.stride, 1, axis.mode, history)
    every = (Tap(n, shift % axis.stride, -(shift // axis.stride)) for n, shift in enumerate(shifts))
    phases = min(axis.stride, axis.size)
    taps = tuple(tap for tap in every if tap.phase < phases)
    return Slide(axis.out, axis.size, axis.kernel, taps, phases=phases, history=history)


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    """Joins neighbouring axes along which the layer is pointwise."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1] == Axis(merged[-1].size) and axis == Axis(axis.size):
            axis = Axis(merged.pop().size * axis.size)
        merged.append(axis)
    return merged


class WeightStrides(NamedTuple):
    tap: int
    group: int
    input: int
    output: int


class Scaling(NamedTuple):
    """What a layer of integers with scales has beyond its spec, which is that of the real values.

    Attributes:
      buffers: Any of "integer_bias", "w_scale", and the scale and zero point of "x" and "y".
      format: The integer format that the result is requantised to, if it is.
      is_per_channel: Whether "w_scale" has a value for each output channel. The rest have one.
      is_folded: Whether the other scales are divided by "y_scale", rather than each result.
    """

    buffers: tuple[str, ...] = ()
    format: str | None = None
    is_per_channel: bool = False
    is_folded: bool = False


@dataclasses.dataclass(frozen=True)
class Layer:
    """A convolution or a transposed one. Make one with `of` or `of_input_gradient`."""

    spec: ConvSpec
    w_strides: WeightStrides
    scaling: Scaling = dataclasses.field(default_factory=Scaling)

    @classmethod
    def of(cls, spec: ConvSpec) -> "Layer":
        geometry, taps = spec.geometry, spec.geometry.taps
        inputs = geometry.in_channels // geometry.groups
        outputs = geometry.out_channels // geometry.groups
        if spec.weight_layout is Layout.CHANNELS_LAST:
            row = geometry.out_channels
            return cls(spec, WeightStrides(inputs * row, outputs, row, 1))
        channels = (outputs * taps, taps) if spec.is_transposed else (taps, inputs * taps)
        return cls(spec, WeightStrides(1, inputs * outputs * taps, *channels))

    @classmethod
    def of_input_gradient(cls, spec: ConvSpec, g_dtype: str) -> "Layer":
        """Returns the layer that takes the cotangent of a zero-padded convolution to that of x."""
        forward, (tap, group, input, output) = spec.geometry, cls.of(spec).w_strides
        geometry = TransposedGeometry(
            forward.batch, forward.axes, forward.out_channels, forward.in_channels, forward.groups
        )
        numerics = Numerics(
            (None, spec.numerics.operands[1]),
            spec.numerics.accumulate,
            spec.numerics.accumulator,
            out_dtype=spec.x_dtype,
        )
        adjoint = spec.replace(geometry=geometry, numerics=numerics, x_dtype=g_dtype)
        return cls(adjoint, WeightStrides(tap, group, output, input))

    @functools.cached_property
    def slides(self) -> tuple[Slide, ...]:
        """The slide of the batch axis, and then of each spatial axis."""
        spec, batch = self.spec, self.spec.geometry.batch
        # A residual that is repeated along just one of two axes has no stride along both.
        axes = spec.geometry.axes if spec.residual_broadcasts else _merged(spec.geometry.axes)
        history = spec.history_length if spec.has_history else 0
        spatial = (
            _slide(axis, spec.is_transposed, history if index == 0 else 0)
            for index, axis in enumerate(axes)
        )
        return (Slide(batch, batch), *spatial)

    @property
    def groups(self) -> int:
        return self.spec.geometry.groups

    @property
    def inputs(self) -> int:
        """The input channels of one group."""
        return self.spec.geometry.in_channels // self.groups

    @property
    def outputs(self) -> int:
        """The output channels of one group."""
        return self.spec.geometry.out_channels // self.groups

    @property
    def has_narrow_groups(self) -> bool:
        """Whether vectors are better filled with groups than with one group's channels."""
        if self.inputs == self.outputs == 1:
            return self.groups > 1
        return self.groups >= 8 and max(self.inputs, self.outputs) <= 4

    @property
    def is_integer(self) -> bool:
        return formats.is_integer(self.spec.x_dtype)

    @property
    def out_dtype(self) -> str:
        return formats.read_as(self.scaling.format or self.spec.numerics.out_dtype)

    @property
    def has_bfloat16_operands(self) -> bool:
        return all(formats.fits(each, "bfloat16") for each in self.spec.operand_formats)

    def _strides(self, sizes: Sequence[int], channels: int) -> tuple[int, ...]:
        """Returns the strides of the slides' axes, the group and the channel."""
        if self.spec.layout is Layout.CHANNELS_LAST:
            return dense_strides((*sizes, self.groups, channels))
        item, group, channel, *rest = dense_strides((sizes[0], self.groups, channels, *sizes[1:]))
        return (item, *rest, group, channel)

    @property
    def x_strides(self) -> tuple[int, ...]:
        return self._strides([slide.size for slide in self.slides], self.inputs)

    @property
    def history_strides(self) -> tuple[int, ...]:
        return self._strides([slide.history or slide.size for slide in self.slides], self.inputs)

    @property
    def y_strides(self) -> tuple[int, ...]:
        return self._strides([slide.outputs for slide in self.slides], self.outputs)

    @property
    def residual_strides(self) -> tuple[int, ...]:
        spec = self.spec
        if not spec.residual_broadcasts:
            return self.y_strides
        dense = enumerate(dense_strides(spec.residual_shape))
        stored = [0 if axis in spec.residual_broadcasts else stride for axis, stride in dense]
        *positions, channel = (stored[axis] for axis in spec.layout.data_axes(len(stored)))
        return (*positions, channel * self.outputs, channel)

    @property
    def steps(self) -> int:
        return math.prod(slide.steps for slide in self.slides)
